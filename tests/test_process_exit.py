"""Interpreter shutdown after a successful command writes nothing to standard error."""

import subprocess
import sys

import pytest


def test_exit_is_silent_with_triton_imported():
    pytest.importorskip("triton")  # `torch.optim` imports it; its bindings report objects that outlive shutdown
    source = "import triton; from torch_gd.cli import program; program('--help')"
    process = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)
    assert process.returncode == 0
    assert process.stderr == ""
