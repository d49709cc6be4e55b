"""Assemble X from numeric columns and level codes."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from torch_gd.data.sparse import SparseMatrix
from torch_gd.system.limits import get_limits
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.matrix import assemble_terms
from torch_gd.tables.memory import check_free_memory
from torch_gd.tables.schema.levels import UNKNOWN
from torch_gd.tables.sparse import make_sparse_matrix

Features = np.ndarray | SparseMatrix

BASELINE = -1  # the code of a dropped first level, which has no column
CACHE_BLOCK_VALUES = 2**16  # a block of this size stays in a core's cache


def select_float_dtype(columns: Iterable[object]) -> type:
    """Return float32 if every column is float32 or float16, and otherwise float64."""
    is_single = all(getattr(column, "dtype", None) in (np.float32, np.float16) for column in columns)
    return np.float32 if is_single else np.float64


def allocate_matrix(row_count: int, column_count: int, dtype: type, column_major: bool = False) -> np.ndarray:
    """Return an uninitialized matrix, or raise a `DataError` if it does not fit in memory."""
    check_free_memory(
        row_count * column_count * np.dtype(dtype).itemsize,
        f"The inputs, {row_count:,} rows by {column_count:,} columns,",
        "Use fewer columns, or stream them from Parquet, .npy or shards (data.stream=true).",
    )
    return np.empty((row_count, column_count), dtype, "F" if column_major else "C")


def stack_columns(columns: Sequence[np.ndarray], row_count: int, dtype: type, column_major: bool = False) -> np.ndarray:
    """Stack arrays of shape (row_count,) or (row_count, k). With `column_major`, the result may be a view."""
    if column_major and _are_evenly_spaced_views(columns, dtype):
        strides = columns[0].strides[0], columns[1].ctypes.data - columns[0].ctypes.data
        return as_strided(columns[0], (row_count, len(columns)), strides, writeable=False)
    columns = [column[:, None] if column.ndim == 1 else column for column in columns]
    matrix = allocate_matrix(row_count, sum(column.shape[1] for column in columns), dtype, column_major)
    # Writing full columns into a row-major matrix would miss the cache at every cell.
    block_rows = max(1, row_count) if column_major else max(256, CACHE_BLOCK_VALUES // max(1, matrix.shape[1]))
    for start in range(0, row_count if columns else 0, block_rows):
        rows = slice(start, start + block_rows)
        np.concatenate([column[rows] for column in columns], axis=1, out=matrix[rows], casting="unsafe")
    return matrix


def _are_evenly_spaced_views(columns: Sequence[np.ndarray], dtype: type) -> bool:
    """Return whether `columns` form one strided view, as the columns of one dtype in a pandas frame do."""
    if len(columns) < 2 or (first := columns[0]).base is None or first.ndim > 1:
        return False
    have_same_layout = all(
        column.base is first.base and column.dtype == dtype and column.strides == first.strides for column in columns
    )
    return have_same_layout and len(np.unique(np.diff([column.ctypes.data for column in columns]))) == 1


def should_use_sparse(row_count: int, encoding: Encoding) -> bool:
    """Return whether the one-hot columns of `row_count` rows exceed both limits for dense storage."""
    limits = get_limits()
    level_count = sum(span.stop - span.start for span in encoding.categorical_slices.values())
    if encoding.formula:
        level_count = encoding.n_features - len(encoding.formula.dense_columns)
    is_large = level_count > limits.max_dense_levels and row_count * level_count > limits.max_dense_table_values
    return is_large and encoding.rules.allow_sparse_levels


def assemble_features(numbers: np.ndarray, codes: np.ndarray, encoding: Encoding, use_sparse: bool) -> Features:
    """Return X for the output of `Encoder.encode_chunk`. An unknown level becomes its column's level frequencies."""
    if encoding.formula:
        return assemble_terms(numbers, codes, encoding, use_sparse)
    if not encoding.levels:
        return numbers
    numeric_columns = np.flatnonzero(~encoding.one_hot_mask)
    unknown_mask = codes == UNKNOWN
    n_features = encoding.n_features
    spans = list(encoding.categorical_slices.values())
    if encoding.flags_unseen_levels:
        numbers = np.hstack([numbers, unknown_mask])
        numeric_columns = np.r_[numeric_columns, n_features : n_features + len(spans)]
        n_features += len(spans)
    elif not use_sparse:
        X = allocate_matrix(len(numbers), n_features, numbers.dtype.type)
        X.fill(0)
        X[:, numeric_columns] = numbers
        X[np.nonzero(codes >= 0)[0], codes[codes >= 0]] = 1
        for index in np.flatnonzero(unknown_mask.any(0)):
            X[unknown_mask[:, index], spans[index]] = _get_level_frequencies(encoding)[spans[index]]
        return X
    entry_counts = codes >= 0  # per row and categorical input
    if encoding.flags_unseen_levels or not unknown_mask.any():
        indices = codes[entry_counts]
        values = None
    else:
        entry_counts = np.where(unknown_mask, [span.stop - span.start for span in spans], entry_counts)
        first_indices = np.where(unknown_mask, [span.start for span in spans], codes).ravel()
        counts = entry_counts.ravel()
        check_free_memory(32 * int(counts.sum()), "The rows with unseen levels", "Pass fewer rows at a time.")
        indices = np.repeat(first_indices - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        frequencies = _get_level_frequencies(encoding)[indices]
        values = np.where(np.repeat(unknown_mask.ravel(), counts), frequencies, 1).astype(numbers.dtype)
    indptr = np.concatenate([[0], entry_counts.ravel().cumsum(dtype=np.int64)[len(spans) - 1 :: len(spans)]])
    return make_sparse_matrix(numbers, numeric_columns, indptr, indices, values, n_features)


def _get_level_frequencies(encoding: Encoding) -> np.ndarray:
    """Return the training frequency of each one-hot column of X, and 0 for the other columns."""
    frequencies = np.zeros(encoding.n_features)
    for name, span in encoding.categorical_slices.items():
        frequencies[span] = encoding.shares[name][encoding.drop_first :]
    return frequencies
