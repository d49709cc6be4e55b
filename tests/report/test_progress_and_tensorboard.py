"""The progress bar and the TensorBoard logger, as `fit` sets them up."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_gd
from torch_gd.report import progress

X, Y = make_regression_data(50)


def test_fit_logs_scalars_images_and_hparams(method, tmp_path):
    for with_plots in (False, True):
        result = torch_gd.fit(X, Y, method=method, lr=0.01, epochs=5, tensorboard=tmp_path, plots=with_plots)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{method}-manual", f"{method}-manual-2"]
    events = EventAccumulator(str(tmp_path / f"{method}-manual-2")).Reload()

    def read_scalars(tag):
        return [event.value for event in events.Scalars(tag)]

    design = np.c_[np.ones(50), X]
    assert_allclose(read_scalars("loss/train"), result.history.loss, rtol=1e-6)
    assert_allclose(read_scalars("theta/3"), result.history.theta[:, 3], rtol=1e-6)
    assert read_scalars("descent/gradient_norm")[0] == pytest.approx(np.linalg.norm(2 * design.T @ Y / 50))
    assert read_scalars("descent/lr")[-1] == pytest.approx(0.01)
    assert min(read_scalars("descent/rows_per_second")) > 0
    assert sorted(events.Tags()["images"]) == ["contour", "fit", "loss"]
    assert method.encode() in b"".join(events.PluginTagToContent("hparams").values())


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_appears_only_after_initial_delay(is_terminal, capsys, monkeypatch):
    def fit_with_clock(seconds_per_reading):
        clock = itertools.count(step=seconds_per_reading)
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        torch_gd.fit(X, Y, lr=0.1, progress=True)
        return capsys.readouterr().err

    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert fit_with_clock(seconds_per_reading=0) == ""
    assert "batch, manual: epoch 100" in fit_with_clock(seconds_per_reading=60)


def test_piped_progress_omits_finished_pass_over_rows(cli, monkeypatch, set_limits):
    set_limits(io_block_rows=16, max_epochs_per_group=1)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    cli.run("demo", "train.epochs=2", "output.plots=false", "output.tensorboard=false")
    lines = cli.err.splitlines()
    assert "reading 100 rows (16%)" in lines
    assert {line.split(",")[0] for line in lines if "epoch" in line} == {"batch", "sgd", "minibatch"}
    assert not any("epoch" in line and "rows" in line for line in lines)
