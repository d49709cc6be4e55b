"""Fixtures that all test directories share."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_gd.cli import main
from torch_gd.system.limits import get_limits, use_limits

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture(params=["manual", "autograd"])
def engine(request):
    return request.param


@pytest.fixture(params=["batch", "sgd", "minibatch"])
def method(request):
    return request.param


class CliRunner:
    """Runs `torch-gd` in this process, and stores the exit `code`, stdout (`out`) and stderr (`err`) of each call."""

    def __init__(self, capsys, working_directory):
        self.capsys = capsys
        self.working_directory = working_directory

    def __call__(self, *argv):
        self.code = main([str(argument) for argument in argv])
        self.out, self.err = self.capsys.readouterr()
        return self

    def run(self, *argv, out="run"):
        """Assert that the command succeeds with `--out out`, and return the contents of its result.json."""
        assert self(*argv, "--out", out).code == 0, self.err
        return json.loads((self.working_directory / out / "result.json").read_text())

    def run_and_get_error(self, *argv):
        """Assert that the command exits with code 1, and return its stderr."""
        assert self(*argv).code == 1, self.out
        return self.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Change to a temporary directory, and return a `CliRunner`."""
    monkeypatch.chdir(tmp_path)
    return CliRunner(capsys, tmp_path)


@pytest.fixture
def exit_stack():
    """Return an `ExitStack` that is closed at the end of the test."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def set_limits(exit_stack):
    """Return a function that overrides fields of `ResourceLimits` until the end of the test."""
    return lambda **overrides: exit_stack.enter_context(use_limits(replace(get_limits(), **overrides)))


@pytest.fixture
def small_io_blocks(set_limits):
    """Make a few hundred rows span several I/O blocks and shuffle windows."""
    set_limits(io_block_rows=16, shuffle_window_blocks=4)


@pytest.fixture
def compiled_passes(set_limits):
    """Run the passes over small data on the Numba kernels, as for large data."""
    set_limits(max_uncompiled_values=0)
