"""The GPU's memory budget, out-of-memory errors, the device of NCCL collectives, and the TF32 flags."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers.cuda_mock import mock_cuda
from helpers.oracle import make_regression_data, to_float64_array

import torch_gd
from torch_gd.inputs.arrays import as_tensor
from torch_gd.inputs.synthetic import describe_data
from torch_gd.system import devices

GPU = torch.device("cuda", 0)
TF32_SCRIPT = """
import torch
from torch_gd.system.settings import use_standard_settings

backends = torch.backends
leaves = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
torch.cuda.is_initialized = lambda: True

def get_settings():
    return [backend.fp32_precision for backend in (backends, backends.cudnn, *leaves)]

def check_settings():
    expected = get_settings()
    with use_standard_settings():
        assert not backends.cuda.matmul.allow_tf32 and not backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
        assert set(get_settings()) <= {"none", "ieee"}, get_settings()
    assert get_settings() == expected, (get_settings(), expected)

check_settings()
assert backends.cudnn.allow_tf32
backends.fp32_precision = "tf32"
check_settings()
backends.fp32_precision = "none"
backends.cuda.matmul.allow_tf32 = True
check_settings()
assert backends.cuda.matmul.allow_tf32
torch.set_float32_matmul_precision("medium")
check_settings()
assert torch.get_float32_matmul_precision() == "medium"
"""


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def current_devices(monkeypatch):
    """Return the stack of current CUDA devices. It starts with another GPU than that of the data."""
    stack = [torch.device("cuda", 1)]

    @contextmanager
    def use_device(device):
        stack.append(device)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", use_device)
    return stack


def test_gpu_budget_follows_free_memory():
    with mock_cuda(total_bytes=1000):
        assert devices.fits_in_memory(300, GPU)
        other_tensor = torch.empty(500, dtype=torch.uint8, device=GPU)
        assert not devices.fits_in_memory(300, GPU)
        with mock.patch("torch.cuda.memory_allocated", return_value=0):  # freed, but cached by torch's allocator
            assert devices.fits_in_memory(300, GPU)
        del other_tensor


def test_fit_streams_host_data_if_gpu_is_occupied(set_limits):
    set_limits(io_block_rows=64)
    X, y = make_regression_data(2000, 10)
    with mock_cuda(total_bytes=10 * X.nbytes) as gpu:
        other_tensor = torch.empty(int(9.2 * X.size), dtype=torch.float64, device=GPU)
        theta = to_float64_array(torch_gd.fit(X, y, device="cuda", lr=0.1, epochs=2).theta)
        assert gpu.peak_bytes - other_tensor.nbytes < X.nbytes
    assert theta == pytest.approx(to_float64_array(torch_gd.fit(X, y, lr=0.1, epochs=2).theta))


def test_out_of_memory_error_names_data_stream():
    X, y = make_regression_data(1000)
    with mock_cuda() as gpu:
        X_gpu = torch.tensor(X, device=GPU)
        gpu.total_bytes = gpu.allocated_bytes
        with pytest.raises(torch_gd.RunError, match=r"allocation of \d+ bytes failed.*data\.stream=true") as caught:
            torch_gd.fit(X_gpu, y)
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_out_of_memory_in_collective_does_not_blame_another_rank(process_group):
    with (
        mock.patch.object(dist, "all_reduce", side_effect=torch.OutOfMemoryError),
        pytest.raises(devices.GpuMemoryError),
    ):
        torch_gd.fit(np.arange(5.0), np.arange(5.0), distributed=True)


def test_collectives_use_gpu_of_data(process_group, current_devices):
    collective_devices = set()

    def record_device(collective):
        def run_collective(*args):
            collective_devices.add((collective.__name__, current_devices[-1]))
            with torch._C.DisableTorchFunction():
                collective(*args)

        return run_collective

    collectives = {name: record_device(getattr(dist, name)) for name in ("all_reduce", "all_gather_object")}
    X, y = make_regression_data(20)
    with mock_cuda(), mock.patch.multiple(dist, **collectives):
        torch_gd.fit(torch.tensor(X, device=GPU), y, distributed=True, lr=0.1, epochs=1)
    assert collective_devices == {("all_reduce", GPU), ("all_gather_object", GPU)}


def test_inference_tensor_is_converted_on_its_own_gpu(current_devices):
    dlpack_devices = []

    def from_dlpack(tensor):
        dlpack_devices.append(current_devices[-1])
        return tensor

    with mock_cuda(), mock.patch("torch.from_dlpack", from_dlpack):
        with torch.inference_mode():
            X = torch.ones(3, device=GPU)
        as_tensor(X, "X")
    assert dlpack_devices == [GPU]


def test_stored_run_on_data_from_torch_cuda_generator_is_not_resumed(cli):
    argv = ("train", Path(__file__).parents[2] / "configs/quadratic.yaml", "train.device=cuda", "output.plots=false")
    with mock_cuda():
        with mock.patch(
            "torch_gd.runs.sources.describe_data", lambda settings, _: describe_data(settings, devices.CPU)
        ):
            cli.run(*argv, "train.epochs=1")
        assert "The data is not the data" in cli.run_and_get_error(*argv, "--resume", "--out", "run")


def test_tf32_flags_are_off_and_readable_during_fit():
    subprocess.run([sys.executable, "-c", TF32_SCRIPT], check=True)
