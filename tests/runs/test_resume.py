"""An interrupted run that is resumed is bitwise equal to an uninterrupted run."""

import errno
import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torch_gd.report.tensorboard_logger import TensorBoardLogger
from torch_gd.solvers.gradient_descent import GradientDescent

CONFIG = "data: {synthetic: {rows: 60, features: 3}}\noutput: {plots: false}\n"
TRAIN_SECTIONS = [
    "{lr: 0.01, momentum: 0.5, epochs: 30, dtype: float32}",
    "{loss: huber, huber_delta: 0.1}",
    "{loss: quantile, l1: 0.01}",
    "{precondition: none}",
    "{method: sgd, sampling: replacement, tol: 1e-3}",
    "{method: sgd, lr: {schedule: cosine, start: 0.01}, average: 2, epochs: 9, record: step}",
    "{method: minibatch, batch_size: 7, lr: 0.01, momentum: 0.9, validation_fraction: 0.3, patience: 20}",
]


@pytest.fixture(autouse=True)
def write_config(cli):
    Path("c.yaml").write_text(CONFIG)


def read_outputs(run_directory):
    """Return the bytes of θ and of the history, and the TensorBoard loss curve."""
    events = EventAccumulator(str(next(Path(run_directory, "tensorboard").iterdir()))).Reload()
    history = {name: values.tobytes() for name, values in load_file(f"{run_directory}/history.safetensors").items()}
    return (
        load_file(f"{run_directory}/model.safetensors")["theta"].tobytes(),
        history,
        [(event.step, event.value) for event in events.Scalars("loss/train")],
    )


def schedule_interrupt(monkeypatch, set_limits, group_count):
    """Raise `KeyboardInterrupt` once, after TensorBoard has logged `group_count` groups and before the checkpoint."""
    original = TensorBoardLogger.on_epochs_end
    call_numbers = itertools.count(1)

    def log_and_interrupt(self, event):
        original(self, event)
        if next(call_numbers) == group_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(TensorBoardLogger, "on_epochs_end", log_and_interrupt)
    set_limits(max_epochs_per_group=2)


@pytest.mark.parametrize("group_count", [1, 3])
@pytest.mark.parametrize("train", [*TRAIN_SECTIONS, "{lr: 0.1, optimizer: Adam, epochs: 9}"])
def test_resumed_run_equals_uninterrupted_run(train, group_count, engine, cli, monkeypatch, set_limits, device):
    argv = ("train", "c.yaml", f"train={train}", f"train.device={device}")
    argv += (f"train.engine={'autograd' if 'Adam' in train else engine}",)
    schedule_interrupt(monkeypatch, set_limits, group_count)
    assert cli(*argv, "--out", "resumed").code == 130
    assert "--out resumed --resume" in cli.err
    assert ("resumes from the checkpoint of epoch" in cli.err) == (group_count > 1)
    assert Path("resumed/checkpoint.safetensors").exists() == (group_count > 1)
    cli.run(*argv, "--resume", out="resumed")
    cli.run(*argv, out="uninterrupted")
    assert read_outputs("resumed") == read_outputs("uninterrupted")
    cli.run(*argv, "--resume", out="resumed")
    assert read_outputs("resumed") == read_outputs("uninterrupted")


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_run_resumes_after_signal(signal_name, cli):
    argv = ["train", "c.yaml", "train={method: sgd, engine: autograd, lr: 0.001, epochs: 120}"]
    process = subprocess.Popen(
        [sys.executable, "-m", "torch_gd", *argv, "output.checkpoint_seconds=0", "--out", "resumed"]
    )
    while process.poll() is None and not Path("resumed/checkpoint.safetensors").exists():
        time.sleep(0.01)
    process.send_signal(getattr(signal, signal_name))
    assert process.wait() in (130, -9)
    cli.run(*argv, "--resume", out="resumed")
    cli.run(*argv, out="uninterrupted")
    assert read_outputs("resumed") == read_outputs("uninterrupted")


def test_resume_rejects_all_changes_except_more_epochs(cli):
    Path("t.csv").write_text("x,y\n1,2\n2,5\n3,6\n")
    argv = ("fit", "t.csv", "--target", "y", "output.plots=false", "train={method: sgd, lr: 0.01, epochs: 5}")
    cli.run(*argv)
    resume_argv = (*argv, "--resume", "--out", "run")
    assert "lr is 0.02" in cli.run_and_get_error(*resume_argv, "train.lr=0.02")
    assert "epochs is 4" in cli.run_and_get_error(*resume_argv, "train.epochs=4")
    assert "--out" in cli.run_and_get_error(*argv, "--resume")
    extended_result = cli.run(*argv, "--resume", "train.epochs=9")
    assert extended_result["theta"] == cli.run(*argv, "train.epochs=9", out="uninterrupted")["theta"]
    Path("t.csv").write_text("x,y\n2,5\n1,2\n3,6\n")
    assert "not the data" in cli.run_and_get_error(*resume_argv, "train.epochs=9")


def test_corrupted_checkpoint_leaves_outputs_unchanged(cli):
    cli.run("train", "c.yaml")
    original_outputs = read_outputs("run")
    Path("run/checkpoint.safetensors").write_bytes(Path("run/checkpoint.safetensors").read_bytes()[:-1])
    assert "Delete that file" in cli.run_and_get_error("train", "c.yaml", "--out", "run", "--resume")
    assert read_outputs("run") == original_outputs


@pytest.mark.parametrize("successful_writes", range(7))
def test_run_resumes_after_disk_full_error(successful_writes, cli, monkeypatch):
    argv = ("train", "c.yaml", "train={method: sgd, lr: 0.01, epochs: 5}")
    cli.run(*argv)
    remaining_writes = iter(range(successful_writes))

    def fsync_until_full(file):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync_until_full)
        assert "No space left" in cli.run_and_get_error(*argv, "train.epochs=9", "--resume", "--out", "run")
    assert not list(Path("run").glob(".*.partial"))
    cli.run(*argv, "train.epochs=9", "--resume")
    cli.run(*argv, "train.epochs=9", out="uninterrupted")
    assert read_outputs("run")[0] == read_outputs("uninterrupted")[0]


@pytest.mark.parametrize("step_count", [1, 3])
def test_out_of_memory_error_suggests_streaming_and_keeps_checkpoint(step_count, cli, monkeypatch, set_limits):
    set_limits(max_epochs_per_group=2)
    argv = ("train", "c.yaml", "train={lr: 0.1, epochs: 9}", "--out", "run")
    original, call_numbers = GradientDescent.step, itertools.count(1)

    def step_until_memory_is_full(*args):
        if next(call_numbers) == step_count:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return original(*args)

    monkeypatch.setattr(GradientDescent, "step", step_until_memory_is_full)
    assert "data.stream=true" in cli.run_and_get_error(*argv)
    has_checkpoint = step_count > 1
    assert ("checkpoint of epoch 4" in cli.err) == Path("run").exists() == has_checkpoint
    resumed = cli.run(*argv[:3], "--resume", "data.stream=true")
    assert resumed["theta"] == pytest.approx(cli.run(*argv[:3], out="uninterrupted")["theta"])
