"""Ridge regression with more columns than rows, which is whitened in the row space of X."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torch_gd


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("has_duplicate_row", [False, True])
def test_wide_ridge_matches_dual_solution_and_needs_qr_only_if_singular(has_duplicate_row, intercept):
    rng = np.random.default_rng(0)
    X, y, weight = rng.normal(size=(20, 1100)) + 0.3, rng.normal(size=20), 1.0 + np.arange(20) % 3
    if has_duplicate_row:
        X[1] = X[0]
    with mock.patch.object(np.linalg, "qr", wraps=np.linalg.qr) as qr:
        result = torch_gd.fit(X, y, loss="half_sse", l2=3.0, sample_weight=weight, intercept=intercept)
    X, y = X - intercept * np.average(X, 0, weight), y - intercept * np.average(y, 0, weight)
    assert result.converged
    assert qr.called == has_duplicate_row
    assert_allclose(result.theta[int(intercept) :], X.T @ np.linalg.solve(X @ X.T + np.diag(3 / weight), y), atol=1e-13)
