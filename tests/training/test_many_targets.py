"""Hundreds of targets: the solution from moments, and memory that is linear in their number."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.backends import passes


def make_data(n_samples, n_features, n_targets, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_samples, n_features)) + rng.normal(size=(n_samples, 1)) + 3
    return X, X @ rng.normal(size=(n_features, n_targets)) / 10 + noise * rng.normal(size=(n_samples, n_targets))


def solve_ridge(X, Y, weight, l2, intercept):
    """Return θ and the optimal `half_sse` objective, for one strength per target."""
    design = np.c_[np.ones((len(X), int(intercept))), X]
    penalty = np.diag(np.r_[[0.0] * intercept, np.ones(X.shape[1])])
    weighted = design * weight[:, None]
    theta = np.linalg.solve(weighted.T @ design + l2[:, None, None] * penalty, (Y.T @ weighted)[..., None])[..., 0].T
    return theta, (weight @ (design @ theta - Y) ** 2 + l2 * (penalty @ theta**2).sum(0)).sum() / 2


@pytest.mark.parametrize(
    ("dtype", "noise", "is_plain", "needs_gradient_pass"),
    [("f4", 1.0, True, False), ("f8", 1.0, False, False), ("f8", 1e-5, True, True)],
)
def test_many_targets_skip_gradient_pass_unless_moments_cancel(dtype, noise, is_plain, needs_gradient_pass):
    X, Y = (values.astype(dtype) for values in make_data(17_000, 60, 70, noise))
    weight = np.ones(len(X)) if is_plain else 1.0 + np.arange(len(X)) % 3
    l2 = np.zeros(70) if is_plain else np.geomspace(1, 1e5, 70)
    options = {} if is_plain else {"sample_weight": weight, "l2": l2, "intercept": False}
    with mock.patch.object(passes, "compute_gradient", wraps=passes.compute_gradient) as compute_gradient:
        result = torch_gd.fit(X, Y, loss="half_sse", **options)
    expected_theta, expected_loss = solve_ridge(X.astype(float), Y.astype(float), weight, l2, is_plain)
    assert result.converged
    assert compute_gradient.called == needs_gradient_pass
    assert result.loss == pytest.approx(expected_loss, rel=1e-10)
    assert_allclose(result.theta, expected_theta, atol=1e-7 if dtype == "f4" else 1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.1}, {"lr": 0.001, "epochs": 10}, {"lr": 0.001, "epochs": 2, "method": "minibatch"}],
    ids=str,
)
def test_memory_is_linear_in_target_count(options):
    X, Y = make_data(50, 4, 5000)
    expected_theta = torch_gd.fit(X, Y[:, -100:], **options).theta  # excludes compilation from the measurement
    tracemalloc.start()
    try:
        result = torch_gd.fit(X, Y, **options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * Y.nbytes  # a matrix of targets × targets has 100 times the size of Y
    assert_allclose(result.theta[:, -100:], expected_theta, atol=1e-12)
