"""Conversions between the package's θ and the memory layout of the kernels."""

from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.simd import CACHE_LINE_BYTES, LANES
from torch_gd.data.dataset import Block
from torch_gd.model.problem import Problem
from torch_gd.system.devices import NUMPY_DTYPES


class PackedLayout:
    """Stores a column of θ as a row of `width` values: the coefficients, the intercept, and zero padding.

    `width` is a multiple of `LANES` that leaves at least `extra_columns` of padding. The kernels read X as 0 beyond
    its last column, so a `shift` of −1 at the intercept's index produces the column of ones.
    """

    def __init__(self, problem: Problem, extra_columns: int = 0) -> None:
        self.n_features = problem.dataset.n_features
        self.n_intercepts = int(problem.intercept)
        self.n_params = self.n_features + self.n_intercepts
        self.dtype: Any = NUMPY_DTYPES[problem.dtype]
        self.width = max(1, (self.n_params + extra_columns + LANES - 1) // LANES) * LANES
        self.shift, self.scale = self.allocate_zeros(2)
        self.shift[self.n_features : self.n_params] = -1
        self.scale[:] = 1
        if problem.preconditioner:
            self.shift[: self.n_features] = problem.preconditioner.shift
            self.scale[: self.n_features] = problem.preconditioner.scale

    def allocate_zeros(self, row_count: int, dtype: Any = None) -> ndarray:
        """Return zeros of shape (row_count, width), aligned so that no vector load straddles two cache lines."""
        memory = np.zeros(self.width * row_count + CACHE_LINE_BYTES, dtype or self.dtype)
        start = -memory.ctypes.data % CACHE_LINE_BYTES // memory.itemsize
        return memory[start : start + self.width * row_count].reshape(row_count, self.width)

    def pack_theta(self, theta: ndarray | None, dtype: Any = None, row_count: int | None = None) -> ndarray:
        """Convert (n_params, k) to (k, width), or zero-padded to (row_count, width). None becomes (0, width)."""
        if theta is None:
            return np.empty((0, self.width), dtype or self.dtype)
        n_columns = theta.shape[1]
        packed = self.allocate_zeros(row_count or n_columns, dtype)
        packed[:n_columns, : self.n_features] = theta[self.n_intercepts :].T
        packed[:n_columns, self.n_features : self.n_params] = theta[: self.n_intercepts].T
        return packed

    def unpack_theta(self, packed: ndarray) -> ndarray:
        """Convert (..., k, width) to (..., n_params, k)."""
        columns = packed.swapaxes(-1, -2)
        intercept = columns[..., self.n_features : self.n_params, :]
        return np.concatenate([intercept, columns[..., : self.n_features, :]], axis=-2)


def convert_to_shifted_theta(problem: Problem, theta: ndarray) -> ndarray:
    """Return the θ on the features x − shift that predicts the same as `theta` on the preconditioned features."""
    if not problem.preconditioner:
        return theta
    n_intercepts = int(problem.intercept)
    return np.concatenate([theta[:n_intercepts], problem.preconditioner.to_coefficients(theta[n_intercepts:])])


def precondition_gradient(problem: Problem, gradient: ndarray) -> ndarray:
    """Convert a gradient for the features x − shift to the gradient for the preconditioned features."""
    if not problem.preconditioner:
        return gradient
    n_intercepts = int(problem.intercept)
    return np.concatenate([gradient[:n_intercepts], problem.preconditioner.transform_gradient(gradient[n_intercepts:])])


def get_target_and_weight(block: Block) -> tuple[ndarray, ndarray]:
    """Return y and the sample weights as arrays. The weights are empty if the block has none."""
    y = block.y.numpy()
    return y, np.empty(0, y.dtype) if block.weight is None else block.weight.numpy()
