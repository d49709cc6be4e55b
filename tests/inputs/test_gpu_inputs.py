"""Inputs on the mock GPU: inference tensors, fingerprints, and text files that are streamed from the host."""

from contextlib import contextmanager

import torch
from helpers.cuda_mock import mock_cuda

from torch_gd.config.data import Data
from torch_gd.config.options import Options
from torch_gd.inputs.arrays import as_tensor
from torch_gd.inputs.conversion import as_inputs
from torch_gd.runs.migration import RunOrigin
from torch_gd.runs.sources import open_source
from torch_gd.tables.fingerprint import compute_fingerprint


def test_inference_tensor_is_exported_with_its_device_current(monkeypatch):
    current_devices = []

    @contextmanager
    def use_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    def from_dlpack(tensor):
        if current_devices != [tensor.device]:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        return tensor.clone()

    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    with mock_cuda():
        with torch.inference_mode():
            values = torch.ones(3, device="cuda")
        assert values.is_inference()
        actual = as_tensor(values, "X")
        assert actual.is_cuda and not actual.is_inference()


def test_fingerprint_detects_row_swap_without_host_copy():
    with mock_cuda() as gpu:
        X, y = torch.arange(20_000.0, device="cuda").reshape(-1, 2), torch.ones(10_000, device="cuda")
        swapped = torch.cat([X[[1, 0]], X[2:]])
        gpu.reset_counters()
        first, copy, other = (
            compute_fingerprint(as_inputs(rows, y, None, Options()).dataset) for rows in (X, X.clone(), swapped)
        )
        assert gpu.bytes_to_host < 1000
    assert first == copy != other


def test_text_file_is_streamed_to_gpu(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,2\n3,5\n")
    data = Data(path=str(tmp_path / "t.csv"), target="y", stream=True)
    with mock_cuda():
        source = open_source(data, Options(device="cuda"), False, lambda dataset: dataset, RunOrigin().load_table)
        dataset = source.inputs.dataset
        assert dataset.in_memory_block is None
        assert dataset.read_rows(0, 2).y.is_cuda
        assert dataset.read_rows(0, 2).y.tolist() == [[2], [5]]
