"""The design matrix Z as a linear operator: `Z @ theta` and `Z.T @ values`, without materializing Z."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_gd.data.matrix import Matrix
from torch_gd.data.preconditioner import Preconditioner


@dataclass(frozen=True, eq=False)
class DesignOperator:
    """A column of ones if `intercept` is set, followed by the preconditioned columns of X."""

    X: Matrix
    preconditioner: Preconditioner | None  # with tensors on the device of X
    intercept: bool
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of Z."""
        n_features = self.preconditioner.n_outputs if self.preconditioner else self.X.shape[1]
        return len(self.X), self.intercept + n_features

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of X and of the products."""
        return self.X.dtype

    @property
    def T(self) -> "DesignOperator":
        """The transposed operator."""
        return replace(self, is_transposed=not self.is_transposed)

    def __matmul__(self, other: Tensor) -> Tensor:
        if other.dim() == 1:
            return (self @ other[:, None])[:, 0]
        return self._transposed_matmul(other) if self.is_transposed else self._matmul(other)

    def _matmul(self, theta: Tensor) -> Tensor:
        coef = theta[self.intercept :]
        if self.preconditioner is None:
            product = self.X.matmul(coef, None)
        else:
            product = self.X.matmul(self.preconditioner.to_coefficients(coef), self.preconditioner.shift)
        return product + theta[0] if self.intercept else product

    def _transposed_matmul(self, values: Tensor) -> Tensor:
        if self.preconditioner is None:
            product = self.X.transposed_matmul(values, None)
        else:
            product = self.X.transposed_matmul(values, self.preconditioner.shift)
            product = self.preconditioner.transform_gradient(product)
        return torch.cat([values.sum(0, keepdim=True), product]) if self.intercept else product
