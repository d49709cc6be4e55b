"""The interface of the feature matrix X, and its dense implementation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gd.system import devices


class Matrix(ABC):
    """A feature matrix of shape (n, d), without the intercept's column of ones.

    A subclass implements `take_rows`, `to` and `to_dense`. It may override the other methods to make them faster.
    """

    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def values_per_row(self) -> int:
        """The approximate number of values that a row stores."""
        return self.shape[1]

    @abstractmethod
    def take_rows(self, indices: Tensor) -> "Matrix":
        """Return the rows at `indices`, in that order."""

    @abstractmethod
    def to(self, dtype: torch.dtype, device: torch.device) -> "Matrix":
        """Return the matrix in `dtype` on `device`, copying only if necessary."""

    @abstractmethod
    def to_dense(self) -> Tensor:
        """Return all values as a tensor of shape (n, d)."""

    def get_stored_values(self) -> Tensor:
        """Return the stored values, in any order."""
        return self.to_dense()

    def slice_rows(self, start: int, stop: int) -> "Matrix":
        """Return the rows in [start, stop)."""
        return self.take_rows(torch.arange(start, stop, device=self.device))

    def select_columns(self, columns: Tensor) -> Tensor:
        """Return the columns at the ascending indices `columns` as a dense tensor."""
        return self.to_dense()[:, columns]

    @classmethod
    def concatenate(cls, matrices: Sequence[Any]) -> "Matrix":
        """Stack the rows of `matrices`, which all have this type."""
        return DenseMatrix(torch.cat([matrix.to_dense() for matrix in matrices]))

    def matmul(self, coef: Tensor, shift: Tensor | None) -> Tensor:
        """Return (X − shift) @ coef, of shape (n, k) for coef of shape (d, k)."""
        return self._subtract_shift(shift) @ coef

    def transposed_matmul(self, values: Tensor, shift: Tensor | None) -> Tensor:
        """Return (X − shift)ᵀ @ values, of shape (d, k) for values of shape (n, k)."""
        return self._subtract_shift(shift).T @ values

    def sum_moments(self, shift: Tensor, scale: Tensor, weight: Tensor | None) -> Tensor:
        """Return Σwz and Σwz² for each column of z = (x − shift)·scale, of shape (2, d)."""
        Z = self._subtract_shift(shift) * scale
        weighted = Z if weight is None else Z * weight[:, None]
        return torch.stack([weighted.sum(0), (weighted * Z).sum(0)])

    def compute_squared_row_norms(self, shift: Tensor | None, scale: Tensor | None) -> Tensor:
        """Return ‖z‖² for each row z of (X − shift)·scale, of shape (n,)."""
        return (self._subtract_shift(shift) * (1 if scale is None else scale)).square().sum(1)

    def _subtract_shift(self, shift: Tensor | None) -> Tensor:
        return self.to_dense() if shift is None else self.to_dense() - shift


class DenseMatrix(Matrix):
    """A matrix that stores every value in one tensor."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.dtype = values.dtype
        self.device = values.device
        self.shape = (values.shape[0], values.shape[1])

    def take_rows(self, indices: Tensor) -> "DenseMatrix":
        return DenseMatrix(self.values.index_select(0, indices))

    def to(self, dtype: torch.dtype, device: torch.device) -> "DenseMatrix":
        return DenseMatrix(devices.cast_tensor(self.values, dtype, device))

    def to_dense(self) -> Tensor:
        return self.values

    def slice_rows(self, start: int, stop: int) -> "DenseMatrix":
        return DenseMatrix(self.values[start:stop])

    def select_columns(self, columns: Tensor) -> Tensor:
        if self.values.is_cpu:  # NumPy is several times faster than torch here
            return torch.from_numpy(self.values.numpy().take(columns.numpy(), axis=1))
        return self.values.index_select(1, columns)
