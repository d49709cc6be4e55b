"""Products of the design matrix Z with many targets, on the CPU. No array has the shape (n_targets, n_targets)."""

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba import pass_loops
from torch_gd.backends.numba.dense import NumbaDenseBackend, reduce_chunks
from torch_gd.backends.numba.packing import PackedLayout, get_target_and_weight, precondition_gradient
from torch_gd.backends.selection import select_backend
from torch_gd.data.dataset import Block, split_range
from torch_gd.model.problem import Problem

MAX_APPENDED_TARGETS = 64  # as columns of a Gram matrix, whose cost is quadratic in their number
TILE_VALUES = 2**21  # of X and y; it amortizes the accumulation of Zᵀy
MIN_TILE_ROWS = 32


def uses_target_products(problem: Problem) -> bool:
    """Return whether the targets are too many for a Gram matrix, and the data is dense and on the CPU."""
    has_many_targets = problem.dataset.n_targets > MAX_APPENDED_TARGETS
    return has_many_targets and type(select_backend(problem).backend) is NumbaDenseBackend


def compute_target_products(problem: Problem) -> tuple[ndarray, ndarray]:
    """Return the weighted means of y², of shape (n_targets,), and of z·y, of shape (n_params, n_targets)."""
    layout, n_targets = PackedLayout(problem), problem.dataset.n_targets
    unit_scale = np.ones(layout.width, layout.dtype)
    tile_rows = max(MIN_TILE_ROWS, TILE_VALUES // (layout.width + n_targets))

    def sum_chunk(block: Block) -> ndarray:
        X, (y, weight) = block.X.to_dense().numpy(), get_target_and_weight(block)
        sums = np.zeros((1 + layout.n_params, n_targets))
        buffer = layout.allocate_zeros(min(len(X), tile_rows) or 1)
        for start, stop in split_range(len(X), tile_rows):
            pass_loops.standardize_rows(X[start:stop], weight[start:stop], layout.shift, unit_scale, buffer)
            targets = y[start:stop].astype(layout.dtype, copy=False)
            if len(weight):
                targets = targets * np.sqrt(weight[start:stop, None], dtype=layout.dtype)
            sums[0] += np.einsum("ij,ij->j", targets, targets)
            sums[1:] += buffer[: stop - start, : layout.n_params].T @ targets
        return sums

    means = reduce_chunks(problem, sum_chunk) / problem.weight_sum
    return means[0], precondition_gradient(problem, layout.unpack_theta(means[1:].T))
