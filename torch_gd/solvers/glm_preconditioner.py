"""The initial Hessian of L-BFGS for a generalized linear model.

A row's curvature depends only on its predictions. On whitened features, the Hessian is therefore nearly diagonal,
except within the span of the intercept and the columns of φ. That small block is measured on the dataset's sample.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_sample_predictions
from torch_gd.solvers.glm_hessian import compute_hessian, solve_factorized
from torch_gd.solvers.lasso import factorize_with_jitter

SHRINKAGE = 0.1  # toward the diagonal model, against the sampling noise
MIN_RELATIVE_SINGULAR_VALUE = 1e-8  # of φ; the columns of a softmax are dependent


class SubspaceHessian(NamedTuple):
    """A Hessian that is dense on the span of `basis`, and diagonal outside it."""

    basis: ndarray  # (n_params, rank), orthonormal
    factor: ndarray  # the Cholesky factor, of size rank·k
    diagonal: ndarray  # in the shape of φ

    def solve(self, vector: ndarray) -> ndarray:
        """Return H⁻¹·vector, in the shape of φ."""
        coordinates = self.basis.T @ vector
        outside = (vector - self.basis @ coordinates) / self.diagonal
        inside = solve_factorized(self.factor, coordinates.ravel()).reshape(coordinates.shape)
        return outside + self.basis @ (inside - self.basis.T @ outside)


def measure_subspace_hessian(
    problem: Problem, phi: ndarray, loss_diagonal: ndarray, l2: ndarray
) -> SubspaceHessian | None:
    """Return the Hessian on the span of φ. `loss_diagonal` and `l2`, in its shape, are the diagonal model."""
    _, y, weight = problem.dataset.sample
    weight_sum = float(len(y) if weight is None else weight.sum())
    vectors, singular_values, _ = np.linalg.svd(np.c_[np.eye(len(phi), int(problem.intercept)), phi], False)
    basis = vectors[:, singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]]
    if not (weight_sum and basis.size):
        return None
    features = DenseMatrix(torch.from_numpy(compute_sample_predictions(problem, basis)))
    dataset = Dataset.from_block(Block(features, y, weight))
    projected = replace(problem, dataset=dataset, intercept=False, weight_sum=weight_sum, preconditioner=None)

    rank, k = basis.shape[1], phi.shape[1]
    zeros = np.zeros(rank * k)
    hessian = (1 - SHRINKAGE) * compute_hessian(projected, basis.T @ phi, np.arange(rank * k), zeros, zeros)
    for column, diagonal in enumerate((SHRINKAGE * loss_diagonal + l2).T):
        hessian[column::k, column::k] += basis.T @ (diagonal[:, None] * basis)
    factor = factorize_with_jitter(hessian)
    if factor is None or not np.isfinite(factor).all():
        return None
    return SubspaceHessian(basis, factor, loss_diagonal + l2)
