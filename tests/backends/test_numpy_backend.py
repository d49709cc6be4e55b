"""Small dense data runs on NumPy, which matches the compiled kernels and needs no compilation."""

import numpy as np
import pytest
from helpers.oracle import make_regression_data
from numba.core.registry import CPUDispatcher
from numpy.testing import assert_allclose

import torch_gd

X, Y = make_regression_data(60)
WEIGHT = np.arange(60) % 3
FIT_OPTIONS = [
    {"y": Y},
    {"y": np.c_[Y, Y**2], "degree": 3, "l2": 0.1, "sample_weight": WEIGHT},
    {"y": Y, "loss": "huber", "intercept": False, "precondition": "standardize"},
    {"y": np.quantile(Y, 0.3) < Y, "loss": "logistic", "l2": 0.1, "sample_weight": WEIGHT},
    {"y": np.c_[Y, -Y], "loss": "quantile", "lr": 0.1, "epochs": 5, "validation_fraction": 0.2},
]


@pytest.mark.parametrize("options", FIT_OPTIONS, ids=" ".join)
def test_numpy_passes_match_compiled_passes(options, set_limits):
    actual = torch_gd.fit(X, **options)
    set_limits(max_uncompiled_values=0)
    expected = torch_gd.fit(X, **options)
    assert (actual.backend.name, expected.backend.name) == ("numpy", "numba")
    assert_allclose(actual.theta, expected.theta, atol=1e-8)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-12)
    assert (actual.validation_loss or 0) == pytest.approx(expected.validation_loss or 0, rel=1e-12)


@pytest.mark.parametrize("options", FIT_OPTIONS[:4], ids=" ".join)
def test_small_fit_calls_no_compiled_kernel(options, monkeypatch):
    def fail_on_call(dispatcher, *args):
        raise AssertionError(f"{dispatcher.py_func.__name__} was called")

    monkeypatch.setattr(CPUDispatcher, "__call__", fail_on_call)
    result = torch_gd.fit(X, **options)
    assert result.converged
