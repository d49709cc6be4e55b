"""The Gram matrix from the stored entries equals that of the dense design."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse

from torch_gd.backends.numba.sparse import _get_arrays
from torch_gd.backends.numba.sparse_gram import sum_sparse_gram
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.losses import build_loss
from torch_gd.model.problem import Problem
from torch_gd.tables.sparse import make_sparse_matrix

ROW_COUNT, COLUMN_COUNT = 300, 120


def make_problem(X, dense_count, y, weight, preconditioner, intercept=True):
    csr = sparse.csr_array(X * (np.arange(COLUMN_COUNT) >= dense_count))
    matrix = make_sparse_matrix(
        X[:, :dense_count], np.arange(dense_count), csr.indptr, csr.indices, csr.data, COLUMN_COUNT
    )
    dataset = Dataset.from_block(
        Block(matrix, torch.from_numpy(y), None if weight is None else torch.from_numpy(weight))
    )
    weight_sum = ROW_COUNT if weight is None else weight.sum()
    return Problem(
        dataset=dataset,
        loss=build_loss(Options()),
        intercept=intercept,
        dtype=torch.float64,
        weight_sum=weight_sum,
        preconditioner=preconditioner,
    )


@pytest.mark.parametrize("dense_count", [0, 2])
@pytest.mark.parametrize(("is_weighted", "intercept"), [(False, True), (True, True), (True, False)])
def test_sparse_gram_matches_dense_product(small_io_blocks, dense_count, is_weighted, intercept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) * (rng.random((ROW_COUNT, COLUMN_COUNT)) < 0.02)
    X[:, :2] = 1e8 * intercept + rng.normal(size=(ROW_COUNT, 2))
    y, weight = rng.normal(size=(ROW_COUNT, 2)), rng.random(ROW_COUNT) if is_weighted else None
    preconditioner = Preconditioner(X[0] * intercept, rng.random(COLUMN_COUNT))
    Z = np.c_[np.ones((ROW_COUNT, int(intercept))), preconditioner.transform_features(X), y]
    actual = sum_sparse_gram(make_problem(X, dense_count, y, weight, preconditioner, intercept), 2, _get_arrays)
    assert_allclose(actual, Z.T * (1 if weight is None else weight) @ Z, atol=1e-11)


def test_sparse_gram_is_none_after_cancellation():
    X = np.zeros((ROW_COUNT, COLUMN_COUNT))
    X[:10, 0] = 1e8 + np.arange(10)
    weight = (X[:, 0] > 0).astype(float)
    problem = make_problem(X, 0, np.ones((ROW_COUNT, 1)), weight, Preconditioner(X[0], np.ones(COLUMN_COUNT)))
    assert sum_sparse_gram(problem, 0, _get_arrays) is None
