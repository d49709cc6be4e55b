"""Generalized linear models whose Hessian is too large to measure, as for sparse token counts."""

import numpy as np
import pytest
from scipy import sparse, special

import torch_gd


@pytest.fixture(autouse=True)
def disable_hessian(set_limits):
    set_limits(max_working_set=2, max_whitened_columns=0)


def make_token_counts(row_count, token_count, tokens_per_row):
    """Return Zipf-distributed counts, and a target for each loss."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, token_count + 1)
    tokens = rng.choice(token_count, row_count * tokens_per_row, p=frequencies / frequencies.sum())
    rows = np.arange(row_count).repeat(tokens_per_row)
    X = sparse.csr_array((np.ones(len(rows)), (rows, tokens)), shape=(row_count, token_count))
    z = 0.4 * X @ rng.normal(size=token_count)
    z -= np.median(z)
    labels = rng.random(row_count) < special.expit(z)
    counts = rng.poisson(np.exp(z / 3))
    return X, {"logistic": labels, "softmax": counts.clip(max=2), "poisson": counts}


def test_slow_owl_qn_steps_are_not_reported_as_stalled():
    X, targets = make_token_counts(2000, 8000, 30)
    assert torch_gd.fit(X, targets["logistic"], loss="logistic", l1=1e-4).converged


@pytest.mark.parametrize("loss", ["logistic", "softmax", "poisson"])
def test_rare_token_with_one_outcome_is_reported_as_separation(loss):
    X, targets = make_token_counts(600, 200, 3)
    with pytest.warns(torch_gd.ConvergenceWarning, match="separate.*l2"):
        result = torch_gd.fit(X, targets[loss], loss=loss)
    assert result.epochs < 200


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_column_with_both_signs_is_not_reported_as_separation(loss):
    X, targets = make_token_counts(200, 4, 3)
    y = targets[loss]
    is_nonzero = y == (0 if loss == "poisson" else np.bincount(y).argmax())
    column = is_nonzero * (-1.0) ** np.arange(200)
    assert torch_gd.fit(np.c_[X.toarray()[:, 1:], column], y, loss=loss).converged


def test_separable_rare_class_is_reported_as_separation():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 5)), rng.integers(0, 3, 200)
    y[np.linalg.norm(X, axis=1).argsort()[-3:]] = [3, 4, 5]
    with pytest.warns(torch_gd.ConvergenceWarning, match="separate the classes.*l2"):
        result = torch_gd.fit(X, y, loss="softmax")
    assert result.epochs <= 60
