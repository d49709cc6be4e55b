"""The passes over sparse matrices, compared with the same passes over their dense form."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd.backends import passes


def make_sparse_data(n_targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 12)) * (rng.random((90, 12)) < 0.2)
    X[:, 0] = 100 + rng.normal(size=90)  # it is stored densely
    X[-3:, 1:] = 0
    return X, rng.normal(size=(90, n_targets))


@pytest.mark.parametrize(("n_targets", "n_points"), [(1, 3), (3, 7), (20, 1)])
def test_losses_at_many_points_match_dense_losses(n_targets, n_points):
    X, Y = make_sparse_data(n_targets)
    options = {
        "loss": "huber",
        "precondition": "standardize",
        "lr": 0.1,
        "epochs": 1,
        "sample_weight": np.arange(90) % 3,
    }
    problems = [torch_gd.fit(data, Y, **options).diagnostics.evaluator.problem for data in (sparse.csr_array(X), X)]
    thetas = np.random.default_rng(1).normal(size=(n_points, 13, n_targets))
    assert_allclose(*(passes.compute_losses(problem, thetas) for problem in problems), rtol=1e-12)


def test_rare_value_in_first_row_needs_no_second_statistics_pass():
    X = sparse.csr_array((np.ones(3), ([0, 1, 2], [0, 1, 1])), shape=(20_000, 2))
    with mock.patch.object(passes, "compute_moments", wraps=passes.compute_moments) as compute_moments:
        torch_gd.fit(X, np.arange(20_000.0), precondition="standardize", lr=0.1, epochs=1)
    assert compute_moments.call_count == 1
