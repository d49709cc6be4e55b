"""The counters of the mock GPU, on which the tests of transfers and memory depend."""

import pytest
import torch
from helpers.cuda_mock import mock_cuda

from torch_gd.system.devices import to_host


@pytest.mark.parametrize(
    ("operation", "expected_bytes"),
    [
        (torch.Tensor.cpu, 40),
        (torch.Tensor.tolist, 40),
        (to_host, 40),
        (lambda values: values.to("cpu", torch.float64), 80),
        (lambda values: torch.empty(10).copy_(values), 40),
        (lambda values: torch.as_tensor(values, device="cpu"), 40),
        (lambda values: float(values.sum()), 4),
        (lambda values: values.double() + torch.ones(10).cuda(), 0),
    ],
)
def test_mock_counts_bytes_copied_to_host(operation, expected_bytes):
    with mock_cuda() as gpu:
        operation(torch.ones(10, device="cuda"))
    assert gpu.bytes_to_host == expected_bytes


def test_mock_tracks_live_and_peak_memory():
    with mock_cuda(total_bytes=100) as gpu:
        values = torch.ones(10, device="cuda")
        view = values[:5]
        (values + 1).numel()
        assert (gpu.allocated_bytes, gpu.peak_bytes) == (40, 80)
        with pytest.raises(torch.OutOfMemoryError):
            values.double()
        del values, view
        assert gpu.allocated_bytes == 0
