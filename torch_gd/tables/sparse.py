"""Conversion of SciPy sparse matrices and NumPy arrays to the package's matrix types, without copies if possible."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import DataError

MAX_SPARSE_COLUMNS = 2**31 - 1  # column indices are int32


def wrap_array(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the memory of `array`, unless torch does not support its byte order or strides."""
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays, but nothing writes to them
        return torch.from_numpy(array)


def make_sparse_matrix(
    dense_values: np.ndarray,
    dense_columns: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    n_features: int,
) -> SparseMatrix:
    """Create a `SparseMatrix` from NumPy arrays, which are made contiguous and given its index dtypes."""
    return SparseMatrix(
        wrap_array(np.ascontiguousarray(dense_values)),
        wrap_array(np.ascontiguousarray(dense_columns, np.int64)),
        wrap_array(np.ascontiguousarray(indptr, np.int64)),
        wrap_array(np.ascontiguousarray(indices, np.int32)),
        None if values is None else wrap_array(np.ascontiguousarray(values)),
        n_features,
    )


def convert_scipy_matrix(matrix: Any) -> SparseMatrix:
    """Convert any SciPy sparse matrix or array. See `to_canonical_csr`."""
    csr = to_canonical_csr(matrix)
    dense_values = np.empty((csr.shape[0], 0), csr.dtype)
    return make_sparse_matrix(dense_values, np.empty(0), csr.indptr, csr.indices, csr.data, int(csr.shape[1]))


def to_canonical_csr(matrix: Any) -> Any:
    """Return a validated `csr_array` with sorted indices and duplicates summed. `matrix` is never modified.

    float32 is kept, and other dtypes become float64. The result shares the memory of a canonical CSR input.
    """
    if matrix.dtype.kind not in "fiub" or matrix.ndim > 2 or matrix.shape[-1] > MAX_SPARSE_COLUMNS:
        raise DataError(
            f"The sparse matrix has dtype={matrix.dtype} and shape={matrix.shape}; "
            f"expected real numbers in two axes, with at most {MAX_SPARSE_COLUMNS:,} columns."
        )
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    try:
        validated = _rebuild_validated(matrix, dtype)
        if validated.ndim == 1:
            validated = validated.tocoo().reshape((-1, 1))
        csr = validated if validated.format == "csr" else _rebuild_validated(validated.tocsr(), dtype)
    except (ValueError, ZeroDivisionError) as error:
        raise DataError(
            f"The sparse matrix of shape={matrix.shape} is corrupted: an index is out of range, or its arrays are "
            f"inconsistent ({error}). Build it again."
        ) from None
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def _rebuild_validated(matrix: Any, dtype: type) -> Any:
    """Wrap the arrays of `matrix` in a new object for SciPy to validate: its conversions do not check bounds.

    The new object has no stale `has_canonical_format` flag, and sums duplicates in `dtype`.
    """
    from scipy import sparse

    if matrix.format == "coo":
        return sparse.coo_array((matrix.data.astype(dtype, copy=False), matrix.coords), matrix.shape)
    if matrix.format == "lil" and list(map(len, matrix.rows)) != list(map(len, matrix.data)):
        raise ValueError("rows and data have different lengths")
    if matrix.format not in ("csr", "csc", "bsr"):
        return matrix
    if (matrix.indptr[1:] < matrix.indptr[:-1]).any():  # check_format skips this if the last entry is 0
        raise ValueError("indptr must be non-decreasing")
    arrays = matrix.data.astype(dtype, copy=False), matrix.indices, matrix.indptr
    rebuilt = getattr(sparse, f"{matrix.format}_array")(arrays, matrix.shape)
    rebuilt.check_format(full_check=True)
    return rebuilt
