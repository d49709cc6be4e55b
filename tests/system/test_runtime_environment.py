"""Independence from torch's global modes and from the JIT cache, and the peak memory of a fit."""

import tracemalloc

import numba
import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data

import torch_gd
from torch_gd.system.jit import jit_cached


def test_jit_cached_compiles_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert jit_cached(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize("options", [{"engine": "autograd"}, {"kernel": "scan"}])
def test_global_torch_modes_do_not_change_theta(options, device):
    X, y = (values.astype(np.float32) for values in make_regression_data(900, 40))

    def fit_theta():
        return torch_gd.fit(X, y, method="minibatch", lr=0.01, epochs=1, device=device, **options).theta

    expected = fit_theta()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device), torch.inference_mode():
            assert torch.equal(fit_theta(), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    with torch.no_grad():
        assert torch.equal(fit_theta(), expected)


@pytest.mark.parametrize("options", [{}, {"lr": 0.1}, {"method": "sgd", "lr": 1e-4, "precondition": "standardize"}])
def test_fit_does_not_copy_features(options):
    X = np.random.default_rng(0).random((100_000, 100), np.float32) - 0.5
    torch_gd.fit(X[:200], X[:200, 0], epochs=20, **options)  # compile the kernels first
    tracemalloc.start()
    torch_gd.fit(X, X[:, 0], epochs=20, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 4
