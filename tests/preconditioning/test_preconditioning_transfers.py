"""Polynomial terms and sample weights are prepared on the GPU, without a copy of their rows to the host."""

import numpy as np
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from numpy.testing import assert_allclose

import torch_gd


@pytest.mark.parametrize("options", [{"degree": 3}, {"degree": 2, "lr": 0.01, "epochs": 2}], ids=str)
def test_bytes_copied_to_host_do_not_grow_with_row_count(options):
    byte_counts = []
    for n_samples in (5000, 20_000):
        rng = np.random.default_rng(0)
        X = np.c_[rng.normal(size=n_samples), rng.integers(2, size=n_samples)]
        y, weight = X[:, 0] ** 2 + rng.normal(size=n_samples), np.arange(n_samples) % 3.0
        expected = torch_gd.fit(X, y, sample_weight=weight, **options).theta
        with mock_cuda() as gpu:
            X, y, weight = (torch.from_numpy(values).cuda() for values in (X, y, weight))
            result = torch_gd.fit(X, y, sample_weight=weight, kernel="plain", **options)
            byte_counts.append(gpu.bytes_to_host)
            assert_allclose(result.theta.cpu(), expected, atol=1e-12)
    assert byte_counts[1] < byte_counts[0] + 5000, gpu.transfers
