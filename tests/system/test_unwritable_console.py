"""A closed or full console does not abort a run."""

import os
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

import torch_gd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")
@pytest.mark.parametrize(
    "redirection", [">&-", ">&- 2>&-", "2>&1", ">/dev/full"], ids=["closed", "both_closed", "broken_pipe", "full"]
)
def test_unwritable_console_does_not_abort_run(tmp_path, redirection):
    # The missing target gives a notice on stderr before training.
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,4\n3,6\n4,8\n5,\n")
    arguments = ["fit", "data.csv", "--target", "y", "--out", "run", "output.plots=false", "output.tensorboard=false"]
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "torch_gd", *arguments]
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        process = subprocess.run(command, cwd=tmp_path, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    assert "Exception" not in process.stderr
    assert ("Cannot write to <stdout>" in process.stderr) == (redirection == ">/dev/full")
    assert_allclose(torch_gd.load(tmp_path / "run").theta, [0, 2], atol=1e-12)
