"""The Gram matrix of a sparse design on the CPU, at a cost that depends on the stored entries only."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.dense import reduce_chunks
from torch_gd.backends.numba.scalars import apply_weight
from torch_gd.backends.numba.sparse_loops import SparseArrays, get_value
from torch_gd.data.dataset import Block, Dataset, split_range
from torch_gd.data.sparse import SparseMatrix
from torch_gd.model.problem import Problem
from torch_gd.system.jit import jit_cached

ENTRY_COST = 8  # of a stored entry in a sparse product, relative to a value in a dense one
TILE_ROWS = 2048
MAX_CANCELLATION = 1e3  # centering after the sum may lose three digits


def estimate_relative_cost(dataset: Dataset) -> float:
    """Return the cost of the Gram matrix relative to dense tiles. This is a collective call."""
    if dataset.matrix_type is not SparseMatrix or dataset.device.type != "cpu":
        return 1.0
    return min(1.0, (ENTRY_COST * dataset.sample.X.values_per_row / dataset.n_features) ** 2)


def sum_sparse_gram(problem: Problem, n_targets: int, get_arrays: Callable[[Block], SparseArrays]) -> ndarray | None:
    """Return Σ w·zzᵀ with the first `n_targets` columns of y appended to z. This is a collective call.

    Centering would fill in the zeros, so the mostly zero columns are centered after the sum. The result is None, and
    the caller must use dense tiles, if that loses precision, if the columns are whitened, or if the rows are too full.
    """
    dataset, preconditioner = problem.dataset, problem.preconditioner
    if (preconditioner and preconditioner.whitening_matrix is not None) or estimate_relative_cost(dataset) == 1:
        return None
    d = dataset.n_features
    shift, scale = (preconditioner.shift, preconditioner.scale) if preconditioner else (np.zeros(d), np.ones(d))
    sample = dataset.sample.X
    assert isinstance(sample, SparseMatrix)
    is_dense = sample.count_stored_entries().numpy() > len(sample) / 2
    dense_indices = np.r_[0, 1 + np.flatnonzero(is_dense), 1 + d : 1 + d + n_targets]  # in [1, z, y]
    positions = (is_dense.cumsum() * is_dense).astype(np.uint64)
    zero_row = np.r_[1, -(shift * scale)[is_dense]]

    def sum_chunk(block: Block) -> ndarray:
        gram = np.zeros((1 + d + n_targets, 1 + d + n_targets))
        dense_products = np.zeros((len(gram), len(dense_indices)))
        buffer = np.empty((TILE_ROWS, len(dense_indices)))
        for start, stop in split_range(len(block.y), TILE_ROWS):
            data = get_arrays(block.slice_rows(start, stop))
            _sum_sparse_products(data, positions, shift, scale, zero_row, buffer, dense_products, gram)
            dense_products[dense_indices] += buffer[: stop - start].T @ buffer[: stop - start]
        gram[:, dense_indices] = dense_products
        gram[dense_indices] = dense_products.T
        return gram

    with np.errstate(all="ignore"):
        gram = reduce_chunks(problem, sum_chunk)
        offsets = np.r_[0, np.where(is_dense, 0, shift * scale), np.zeros(n_targets)]
        magnitudes = gram.diagonal() + gram[0, 0] * offsets**2
        gram -= np.outer(offsets, gram[0])
        gram -= np.outer(gram[:, 0], offsets)
        is_accurate = (magnitudes <= MAX_CANCELLATION * gram.diagonal()) & np.isfinite(magnitudes)
    first_index = int(not problem.intercept)
    return gram[first_index:, first_index:] if is_accurate[offsets != 0].all() else None


@jit_cached
def _sum_sparse_products(
    data: SparseArrays,
    positions: ndarray,
    shift: ndarray,
    scale: ndarray,
    zero_row: ndarray,
    buffer: ndarray,
    dense_products: ndarray,
    gram: ndarray,
) -> None:
    """Write √w·[1, dense columns, y] to `buffer`, and sum the products of the uncentered sparse columns.

    Args:
        positions: each column's index in a row of `buffer`, or 0 for a sparse column.
        zero_row: [1, dense columns] for a row of zeros.
        dense_products: row 1 + j accumulates the products of sparse column j with the columns of `buffer`.
        gram: entry (1 + j, 1 + k) accumulates the products of the sparse columns j and k.
    """
    for i in range(len(data.y)):
        root_weight = np.sqrt(apply_weight(1.0, data.weight, i))
        for m in range(len(zero_row)):
            buffer[i, m] = root_weight * zero_row[m]
        for k in range(buffer.shape[1] - len(zero_row)):
            buffer[i, len(zero_row) + k] = root_weight * data.y[i, k]
        for m in range(len(data.dense_columns)):
            j = data.dense_columns[m]
            buffer[i, positions[j]] = (data.dense_values[i, m] - shift[j]) * scale[j] * root_weight
        for entry in range(data.indptr[i], data.indptr[i + 1]):
            column = data.indices[entry]
            if positions[column]:
                buffer[i, positions[column]] = (get_value(data, entry) - shift[column]) * scale[column] * root_weight
        for entry in range(data.indptr[i], data.indptr[i + 1]):
            column = data.indices[entry]
            if positions[column]:
                continue
            value = get_value(data, entry) * scale[column] * root_weight
            for m in range(buffer.shape[1]):
                dense_products[1 + column, m] += value * buffer[i, m]
            for other_entry in range(data.indptr[i], data.indptr[i + 1]):
                other = data.indices[other_entry]
                gram[1 + column, 1 + other] += value * (get_value(data, other_entry) * scale[other] * root_weight)
