"""The directory of a sweep: each run's model, resuming, varied synthetic data, and comparing finished runs."""

import itertools
import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_gd
from torch_gd.training.run import TrainingRun

CONFIG = "data: {synthetic: {rows: 60, features: 3}}\noutput: {plots: false}\n"


@pytest.fixture(autouse=True)
def write_config(cli):
    Path("c.yaml").write_text(CONFIG)


def read_sweep(directory):
    """Return each run's report without its time, the bytes of its history, and its TensorBoard loss curve."""
    outputs = {}
    for path in Path(directory, "runs").iterdir():
        history = {name: values.tobytes() for name, values in load_file(path / "history.safetensors").items()}
        events = EventAccumulator(str(Path(directory, "tensorboard", path.name))).Reload()
        curve = [(event.step, event.value) for event in events.Scalars("loss/train")]
        outputs[path.name] = json.loads((path / "result.json").read_text()) | {"seconds": 0}, history, curve
    return outputs


def test_sweep_keeps_model_and_config_of_each_run(cli):
    runs = cli.run("compare", "c.yaml", "vary.lr=0.1,9", "vary.model.degree=1,2")["runs"]
    for run in runs:
        directory = Path("run/runs", run["label"])
        assert (directory / "model.json").exists() != run["diverged"]
        if not run["diverged"]:
            assert torch_gd.load(directory).theta.tolist() == run["theta"]
    repeated = cli.run("train", "run/runs/lr=0.1, degree=2/config.yaml", out="repeated")
    assert repeated["theta"] == pytest.approx(runs[1]["theta"], rel=1e-9)
    assert [run["diverged"] for run in runs] == [False, False, True, True]


@pytest.mark.parametrize("record_count", [2, 9, 14, 22])
@pytest.mark.parametrize("train", ["{epochs: 20}", "{method: sgd, average: 3, epochs: 10, validation_fraction: 0.2}"])
def test_interrupted_sweep_resumes_with_printed_command(train, record_count, cli, monkeypatch, set_limits):
    set_limits(max_epochs_per_group=2)
    argv = ("compare", "c.yaml", f"train={train}", "vary.momentum=0,0.5", "vary.lr=0.01,9,0.02")
    original, call_numbers = TrainingRun.record_step, itertools.count(1)

    def record_and_interrupt(*args):
        has_ended = original(*args)
        if next(call_numbers) == record_count:  # possibly between two columns of one step
            raise KeyboardInterrupt
        return has_ended

    monkeypatch.setattr(TrainingRun, "record_step", record_and_interrupt)
    assert cli(*argv).code == 130
    command = shlex.split(cli.err.partition("To continue: ")[2])
    directory = command[command.index("--out") + 1]
    assert f"run directory is {directory}" in cli.err
    assert cli(*command[command.index("compare") :]).code == 0
    cli.run(*argv)
    assert read_sweep(directory) == read_sweep("run")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sweep_resumes_after_sigkill(cli):
    argv = ["compare", "c.yaml", "train={method: sgd, lr: 0.001, epochs: 60}", "output.checkpoint_seconds=0"]
    argv += ["vary=[{lr: 0.01}, {lr: 0.02}, {engine: autograd}, {momentum: 0.5}]"]
    process = subprocess.Popen([sys.executable, "-m", "torch_gd", *argv, "--out", "killed"])
    while process.poll() is None and not Path("killed/checkpoints/engine=autograd.safetensors").exists():
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -9
    finished_report = Path("killed/runs/lr=0.01/result.json").read_text()
    assert not Path("killed/result.json").exists()
    cli.run(*argv, "--resume", out="killed")
    cli.run(*argv)
    assert read_sweep("killed") == read_sweep("run")
    assert Path("killed/runs/lr=0.01/result.json").read_text() == finished_report  # `seconds` too: it was not rerun


def test_sweep_resume_accepts_only_more_epochs(cli):
    argv = ("compare", "c.yaml", "train={method: sgd, epochs: 3}", "vary.lr=0.01,0.02", "--resume")
    cli.run(*argv)
    config_text = Path("run/config.yaml").read_text()
    assert "momentum is 0.5" in cli.run_and_get_error(*argv, "train.momentum=0.5", "--out", "run")
    assert "lr=0.03" in cli.run_and_get_error(*argv, "vary.lr=0.01,0.03", "--out", "run")
    assert "written by compare" in cli.run_and_get_error("train", "c.yaml", "--resume", "--out", "run")
    assert Path("run/config.yaml").read_text() == config_text
    extended, expected = (cli.run(*argv, "train.epochs=6", out=name)["runs"] for name in ("run", "uninterrupted"))
    assert [run["theta"] for run in extended] == [run["theta"] for run in expected]


def test_sweep_varies_synthetic_data(cli):
    Path("sweep.yaml").write_text("extends: c.yaml\nvary: {data: {synthetic: {noise: [0.01, 2]}}, train.lr: [0.1]}")
    argv = ("train.validation_fraction=0.2", "vary.data.synthetic.rows=50,100")
    runs = cli.run("compare", "sweep.yaml", *argv)["runs"]
    assert runs[1]["label"] == "data.synthetic.noise=0.01, data.synthetic.rows=100"
    assert [run["rows"] for run in runs] == [40, 80, 40, 80]
    assert runs[1]["recovery_error"] < 0.01 < runs[3]["recovery_error"]
    assert "not comparable" in cli.out
    overrides = ("data.synthetic.noise=2", "data.synthetic.rows=100", "train.lr=0.1", argv[0])
    assert cli.run("train", "c.yaml", *overrides, out="single")["theta"] == runs[3]["theta"]


def test_finished_runs_are_labeled_by_differing_settings(cli):
    first = cli.run("train", "c.yaml", "train.lr=0.1", out="first")
    cli.run("compare", "c.yaml", "vary.lr=0.01,9", "data.synthetic.noise=2", out="sweep")
    assert cli("compare", "first", "sweep", "--out", "report").code == 0
    header, _, *rows = cli.out.splitlines()
    assert header.split()[:3] == ["run", "loss", "(mse)"]
    assert [row.split("  ")[0] for row in rows[:3]] == [
        "lr=0.1, data.synthetic.noise=1.0",
        "lr=0.01, data.synthetic.noise=2.0",
        "lr=9.0, data.synthetic.noise=2.0",
    ]
    assert f"{first['loss']:.8g}" in rows[0]
    assert "diverged" in rows[2]
    assert Path("report/plots/loss.png").exists()
    assert "not empty" in cli.run_and_get_error("compare", "first", "sweep", "--out", "first")
    assert "not a run directory" in cli.run_and_get_error("compare", "first", "report")
    assert "pass sweep/runs/*" in cli.run_and_get_error("compare", "sweep/runs")
    assert "Did you mean first/config.yaml" in cli.run_and_get_error("train", "first", "--resume")


def test_finished_runs_omit_inapplicable_options_and_plot_short_labels(cli, monkeypatch):
    cli.run("train", "c.yaml", out="first")
    cli.run("train", "c.yaml", "train={method: minibatch, batch_size: 8, lr: 0.01, momentum: 0.5}", out="second")
    plotted_labels = []
    monkeypatch.setattr(
        "torch_gd.report.gallery.render_default_plots", lambda runs: plotted_labels.extend(runs.labels) or {}
    )
    assert cli("compare", "first", "second", "--out", "report").code == 0
    assert cli.out.splitlines()[2].split("  ")[0] == "method=batch, lr=auto"
    assert plotted_labels == ["first", "second"]


def test_finished_runs_of_all_formats_can_be_compared(cli):
    root = Path(__file__).parents[1]
    directories = [root / "format_1/run", root / "format_2/lasso", root / "format_3/solvers/annealing/finished"]
    copies = [shutil.copytree(directory, f"run-{index}") for index, directory in enumerate(directories)]
    assert cli("compare", *copies).code == 0, cli.err
    for copy, row in zip(copies, cli.out.splitlines()[2:], strict=True):
        assert f"{json.loads(Path(copy, 'result.json').read_text())['loss']:.8g}" in row
    assert "has not finished" in cli.run_and_get_error("compare", root / "format_3/solvers/annealing/interrupted")


def test_resume_accepts_changed_streaming(cli):
    argv = ("train", "c.yaml", "train.lr=0.1", "--resume")
    cli.run(*argv, "train.epochs=5")
    resumed = cli.run(*argv, "train.epochs=9", "data.stream=true")
    assert "row order" in cli.err
    assert resumed["theta"] == pytest.approx(cli.run(*argv, "train.epochs=9", out="uninterrupted")["theta"])


def test_method_table_names_loss(cli):
    cli.run("demo", "train.epochs=2", "output.plots=false", "output.tensorboard=false")
    assert "loss (half_mse)" in cli.out.splitlines()[0]
