"""Run directories, callbacks and validation metrics on two ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_gd

pytestmark = pytest.mark.xdist_group("processes")

X, Y = make_regression_data(50)
OPTIONS = {"loss": "huber", "epochs": 6, "validation_fraction": 0.3, "plots": False}


def run_rank(rank, directory):
    """Stop each call from rank 1 alone, and then resume it."""
    dist.init_process_group("gloo", init_method=(directory / "store").as_uri(), rank=rank, world_size=2)
    rows = slice(20) if rank == 0 else slice(20, None)
    for callbacks, expected_epochs in (([lambda event: event.epoch == 2] * rank, 2), ([], 6)):
        arguments = OPTIONS | {"X": X[rows], "y": Y[rows], "distributed": True, "resume": True, "callbacks": callbacks}
        result = torch_gd.fit(lr=0.2, output_directory=directory / "run", **arguments)
        runs = torch_gd.compare(
            vary={"lr": [0.1, 0.2], "seed": [0, 1]}, output_directory=directory / "sweep", **arguments
        )
        assert {run.epochs for run in (result, *runs)} == {expected_epochs}
    dist.destroy_process_group()


def test_distributed_run_stops_and_resumes_on_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = torch_gd.fit(X, Y, lr=0.2, **OPTIONS)
    for directory in ("run", "sweep/runs/lr=0.2, seed=0"):
        assert_allclose(torch_gd.load(tmp_path / directory).theta, expected.theta, rtol=1e-10)
    points = EventAccumulator(str(tmp_path / "run/tensorboard/batch-manual")).Reload().Scalars("metrics/validation_r2")
    assert [point.step for point in points] == list(range(7))
    assert points[-1].value == pytest.approx(expected.validation_scores["r2"], rel=1e-5)
