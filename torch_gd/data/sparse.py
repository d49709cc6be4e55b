"""CSR storage, for sparse input and for tables with high-cardinality categorical columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from torch_gd.data.matrix import Matrix
from torch_gd.system import devices
from torch_gd.system.jit import jit_cached

# Relative to the total weight. A smaller weight of the implicit zeros is rounding error from the summation order.
WEIGHT_ROUNDING = 1e-12


class _CsrArrays(NamedTuple):
    indptr: Tensor
    indices: Tensor
    values: Tensor | None


@dataclass(eq=False)
class SparseMatrix(Matrix):
    """A matrix with a few dense columns, and the others in compressed sparse row (CSR) format.

    Row i has the entries `indptr[i]:indptr[i + 1]` of `indices` and `values`. Products preserve sparsity: they
    subtract the effect of a shift from the result, and not the shift from the rows.
    """

    dense_values: Tensor  # (n, m): the dense columns
    dense_columns: Tensor  # (m,) int64: their indices among all `n_features` columns
    indptr: Tensor  # (n + 1,) int64; it does not start at 0 in a slice of a larger matrix
    indices: Tensor  # int32 column indices, unique within a row
    values: Tensor | None  # None if all are 1, as for one-hot columns
    n_features: int

    def __post_init__(self) -> None:
        self.shape = (len(self.dense_values), self.n_features)
        self.dtype = self.dense_values.dtype
        self.device = self.dense_values.device

    @property
    def values_per_row(self) -> int:
        start, stop = self._entry_range
        return self.dense_values.shape[1] + 1 + (stop - start) // max(len(self), 1)

    def take_rows(self, indices: Tensor) -> "SparseMatrix":
        row_starts = self.indptr[indices]
        counts = self.indptr[indices + 1] - row_starts
        indptr = pad(counts.cumsum(0), (1, 0))
        entries = (row_starts - indptr[:-1]).repeat_interleave(counts)
        entries += torch.arange(len(entries), device=self.device)
        values = None if self.values is None else self.values[entries]
        return SparseMatrix(
            self.dense_values[indices], self.dense_columns, indptr, self.indices[entries], values, self.n_features
        )

    def to(self, dtype: torch.dtype, device: torch.device) -> "SparseMatrix":
        if (dtype, device) == (self.dtype, self.device):
            return self
        indptr, indices, values = self._entries
        return SparseMatrix(
            devices.cast_tensor(self.dense_values, dtype, device),
            self.dense_columns.to(device),
            indptr.to(device),
            indices.to(device),
            None if values is None else devices.cast_tensor(values, dtype, device),
            self.n_features,
        )

    def to_dense(self) -> Tensor:
        X = self.dense_values.new_zeros(self.shape)
        X[self._get_entry_rows(), self._entries.indices] = self._get_entry_values()
        X[:, self.dense_columns] = self.dense_values
        return X

    def get_stored_values(self) -> Tensor:
        return torch.cat([self.dense_values.flatten(), self._get_entry_values()])

    def slice_rows(self, start: int, stop: int) -> "SparseMatrix":
        return replace(self, dense_values=self.dense_values[start:stop], indptr=self.indptr[start : stop + 1])

    def select_columns(self, columns: Tensor) -> Tensor:
        # All other columns are scattered to one extra column, which is then dropped.
        destinations = columns.new_full((self.n_features,), len(columns))
        destinations[columns] = torch.arange(len(columns), device=self.device)
        if self.device.type == "cpu":
            return self._select_columns_on_cpu(destinations, len(columns))
        X = self.dense_values.new_zeros(len(self), len(columns) + 1)
        X[self._get_entry_rows(), destinations[self._entries.indices]] = self._get_entry_values()
        X[:, destinations[self.dense_columns]] = self.dense_values
        return X[:, :-1].contiguous()

    def replace_dense_columns(self, dense_columns: Tensor, dense_values: Tensor, scale: Tensor) -> "SparseMatrix":
        """Store `dense_values` as `dense_columns`, which include the current ones, and multiply the rest by `scale`."""
        indptr, columns, _ = self._entries
        is_sparse = torch.ones(self.n_features, dtype=torch.bool, device=self.device)
        kept = is_sparse.index_fill(0, dense_columns, False)[columns]
        values = (self._get_entry_values() * scale[columns])[kept].to(dense_values.dtype)
        indptr = pad(kept.cumsum(0), (1, 0))[indptr]
        return SparseMatrix(dense_values, dense_columns, indptr, columns[kept], values, self.n_features)

    def count_stored_entries(self) -> Tensor:
        """Return the number of rows that store each column, of shape (n_features,)."""
        return self._entries.indices.bincount(minlength=self.n_features).index_fill(0, self.dense_columns, len(self))

    @classmethod
    def concatenate(cls, matrices: Sequence["SparseMatrix"]) -> "SparseMatrix":
        first = matrices[0]
        counts = torch.cat([matrix.indptr.diff() for matrix in matrices])
        is_one_hot = all(matrix.values is None for matrix in matrices)
        return SparseMatrix(
            torch.cat([matrix.dense_values for matrix in matrices]),
            first.dense_columns,
            pad(counts.cumsum(0), (1, 0)),
            torch.cat([matrix._entries.indices for matrix in matrices]),
            None if is_one_hot else torch.cat([matrix._get_entry_values() for matrix in matrices]),
            first.n_features,
        )

    def matmul(self, coef: Tensor, shift: Tensor | None) -> Tensor:
        indptr, columns, values = self._entries
        product = embedding_bag(columns.long(), coef, indptr[:-1], mode="sum", per_sample_weights=values)
        if shift is None:
            return product + self.dense_values @ coef[self.dense_columns]
        dense_shift, sparse_shift = self._split_shift(shift)
        return product - sparse_shift @ coef + (self.dense_values - dense_shift) @ coef[self.dense_columns]

    def transposed_matmul(self, values: Tensor, shift: Tensor | None) -> Tensor:
        product = self._sum_by_column(values[self._get_entry_rows()] * self._get_entry_values()[:, None])
        if shift is None:
            return product.index_copy(0, self.dense_columns, self.dense_values.T @ values)
        dense_shift, sparse_shift = self._split_shift(shift)
        product -= sparse_shift[:, None] * values.sum(0)
        return product.index_copy(0, self.dense_columns, (self.dense_values - dense_shift).T @ values)

    def sum_moments(self, shift: Tensor, scale: Tensor, weight: Tensor | None) -> Tensor:
        weight = self.dense_values.new_ones(len(self)) if weight is None else weight
        columns = self._entries.indices
        powers = torch.arange(3, device=self.device)
        stored = ((self._get_entry_values() - shift[columns]) * scale[columns])[:, None] ** powers
        sums = self._sum_by_column(weight[self._get_entry_rows(), None] * stored)
        dense = (self.dense_values - shift[self.dense_columns]) * scale[self.dense_columns]
        sums[self.dense_columns] = torch.tensordot(weight, dense[..., None] ** powers, 1)
        return torch.stack(add_implicit_zeros(sums.T, weight.sum(), -shift * scale))

    def compute_squared_row_norms(self, shift: Tensor | None, scale: Tensor | None) -> Tensor:
        squares = replace(
            self,
            dense_values=self.dense_values.square(),
            indptr=self._entries.indptr,
            indices=self._entries.indices,
            values=self._get_entry_values().square(),
        )
        weights = self.dense_values.new_ones(self.n_features, 1) if scale is None else scale[:, None].square()
        squared_norms = squares.matmul(weights, None)[:, 0]
        if shift is None:
            return squared_norms
        return squared_norms - 2 * self.matmul(weights * shift[:, None], None)[:, 0] + weights[:, 0] @ shift.square()

    @cached_property
    def _entry_range(self) -> tuple[int, int]:
        return int(self.indptr[0]), int(self.indptr[-1])

    @cached_property
    def _entries(self) -> _CsrArrays:
        """The CSR arrays of these rows alone, with `indptr` starting at 0."""
        start, stop = self._entry_range
        values = None if self.values is None else self.values[start:stop]
        return _CsrArrays(self.indptr - start, self.indices[start:stop], values)

    def _get_entry_rows(self) -> Tensor:
        """Return the row index of each entry."""
        return torch.repeat_interleave(self.indptr.diff())

    def _get_entry_values(self) -> Tensor:
        _, columns, values = self._entries
        return self.dense_values.new_ones(len(columns)) if values is None else values

    def _sum_by_column(self, entries: Tensor) -> Tensor:
        """Sum the rows of `entries`, one per stored entry, by column. Unlike CUDA `index_add`, it is deterministic."""
        sums = entries.new_zeros(self.n_features, entries.shape[1])
        if self.device.type == "cpu":
            return sums.index_add_(0, self._entries.indices.long(), entries)
        return sums.index_put_((self._entries.indices.long(),), entries, accumulate=True)

    def _select_columns_on_cpu(self, destinations: Tensor, column_count: int) -> Tensor:
        dense_values = self.dense_values.numpy()
        destination_array = destinations.numpy().astype(np.int32)
        X = np.zeros((len(self), column_count + 1), dense_values.dtype)
        values = np.empty(0, X.dtype) if self.values is None else self.values.numpy()
        _scatter_entries(self.indptr.numpy(), self.indices.numpy(), values, destination_array, X)
        X[:, destination_array[self.dense_columns.numpy()]] = dense_values
        return torch.from_numpy(np.ascontiguousarray(X[:, :-1]))

    def _split_shift(self, shift: Tensor) -> tuple[Tensor, Tensor]:
        return shift[self.dense_columns], shift.index_fill(0, self.dense_columns, 0)


@jit_cached
def _scatter_entries(
    indptr: np.ndarray, columns: np.ndarray, values: np.ndarray, destinations: np.ndarray, X: np.ndarray
) -> None:
    for row in range(len(X)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            X[row, np.uint32(destinations[np.uint32(columns[entry])])] = values[entry] if len(values) else 1


def add_implicit_zeros(sums: Any, weight_sum: Any, z_at_zero: Any) -> list[Any]:
    """Return Σwz and Σwz² over all rows, from the `sums` Σw, Σwz and Σwz² over the stored entries."""
    zero_weight = weight_sum - sums[0]
    zero_weight = zero_weight * (zero_weight > WEIGHT_ROUNDING * weight_sum)
    return [sums[1] + zero_weight * z_at_zero, sums[2] + zero_weight * z_at_zero * z_at_zero]
