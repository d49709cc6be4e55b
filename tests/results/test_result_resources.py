"""A result's methods copy no rows from a GPU to the host, and their memory is linear in the number of targets."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from helpers.oracle import to_float64_array
from helpers.sample_data import make_arrays
from numpy.testing import assert_allclose

import torch_gd

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")

ROW_COUNTS = (33_000, 66_000)  # both exceed every sample of bounded size


def compute_outputs(result, X, y, weight):
    """Return the outputs of the methods that apply to `result`, each as a tensor or an array."""
    outputs = [result.predict(X), list(result.evaluate(X, y, weight).values()), list(result.training_scores.values())]
    outputs.append(result.predict_proba(X) if result.classes else torch.stack(result.predict_interval(X)))
    return [*outputs, result.to_frame().to_numpy(copy=True)]


@pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "HC3", "degree": 2},
        {"l2": 0.1, "validation_fraction": 0.5},
        {"loss": "logistic", "cov_type": "HC1"},
        {"loss": "softmax"},
        {"loss": "gamma", "validation_fraction": 0.5},
    ],
    ids=str,
)
def test_bytes_to_host_do_not_grow_with_rows(options):
    transferred_bytes = []
    for row_count in ROW_COUNTS:
        X, y = make_arrays(row_count)
        y = {"logistic": y > 1, "softmax": np.digitize(y, [0, 2]), "gamma": np.exp(y / 4)}.get(options.get("loss"), y)
        arrays = np.c_[X, 2 * X[:, 1]], y, 1.0 + np.arange(row_count) % 3
        with mock_cuda() as gpu:
            tensors = [torch.tensor(values, device="cuda") for values in arrays]
            result = torch_gd.fit(*tensors[:2], sample_weight=tensors[2], **options)
            gpu.reset_counters()
            outputs = compute_outputs(result, *tensors)
            transferred_bytes.append(gpu.bytes_to_host)
            assert outputs[0].is_cuda
            outputs = list(map(to_float64_array, outputs))
    assert transferred_bytes[1] < transferred_bytes[0] + 1000, gpu.transfers
    expected_outputs = compute_outputs(torch_gd.fit(*arrays[:2], sample_weight=arrays[2], **options), *arrays)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_allclose(actual, to_float64_array(expected), rtol=1e-6, atol=1e-8)


def test_interval_of_imputed_rows_matches_cpu_without_copying_rows(tmp_path):
    X, y = make_arrays(2000)
    frame = pd.DataFrame(X, columns=["a", "b"])
    result, new_rows = torch_gd.fit(frame, y, degree=2), frame.assign(a=np.nan)
    result.save(tmp_path / "model")
    with mock_cuda() as gpu:
        bounds = torch.stack(torch_gd.load(tmp_path / "model", "cuda").predict_interval(new_rows))
        assert gpu.bytes_to_host < 1000
        assert bounds.is_cuda
        actual = to_float64_array(bounds)
    assert_allclose(actual, np.array(result.predict_interval(new_rows)))


def test_to_linear_is_on_device_of_model():
    X, y = make_arrays()
    with mock_cuda():
        assert torch_gd.fit(X, y, device="cuda").to_linear()(torch.tensor(X, device="cuda")).is_cuda


@pytest.mark.parametrize("options", [{"cov_type": "HC3"}, {"l2": 0.1, "validation_fraction": 0.5}], ids=str)
def test_memory_is_linear_in_target_count(options):
    X, _ = make_arrays(40)
    Y = np.random.default_rng(1).normal(size=(40, 2000))
    compute_outputs_of_targets = [
        lambda result: result.to_frame(),
        lambda result: result.evaluate(X, Y),
        lambda result: result.predict_interval(X),
    ]
    result = torch_gd.fit(X, Y, **options)
    for compute in compute_outputs_of_targets:
        tracemalloc.start()
        try:
            compute(result)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak_bytes < 10 * Y.nbytes  # a matrix of targets × targets has 50 times the size of Y
