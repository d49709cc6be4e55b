"""`Preconditioner`: the one interface to standardization and whitening."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.system.threads import parallel_map

MIN_PARALLEL_MULTIPLICATIONS = 2**25  # per task; about a millisecond
MAX_PARALLEL_TASKS = 4


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """An affine map of the features that reduces the condition number: z = ((x − shift) · scale) @ W.

    The solver fits φ on z, and `to_theta` returns the θ on x that makes the same predictions. The strategies in
    `preconditioning.selection` differ only in W:

        standardization     `whitening_matrix` is None, and W is the identity.
        whitening           W is `whitening_matrix`. It has fewer columns than rows if X is rank-deficient.
        partial whitening   `whitening_matrix` is square and acts on `whitened_columns`; W is the identity elsewhere.

    Contract, for X of shape (n, n_features) and c of shape (n_outputs, k):

        transform_features(X) @ c == (X − shift) @ to_coefficients(c), so a pass never has to materialize z.
        transform_gradient is the transpose of the linear map to_coefficients.
        to_theta(to_phi(θ)) makes the same predictions as θ on the training data.

    The fields are float64 NumPy arrays, or tensors after `convert_arrays`. The methods take the same kind of array,
    except that `to_theta` and `to_phi` need NumPy. No method modifies its argument.
    """

    shift: Any  # (n_features,); zero without an intercept
    scale: Any  # (n_features,); 0 drops a constant column
    whitening_matrix: Any = None  # (n_features, n_outputs), or square for `whitened_columns`
    whitened_columns: Any = None  # ascending column indices; None for all columns

    @property
    def n_outputs(self) -> int:
        """The number of columns of z."""
        return self.whitening_matrix.shape[1] if self.whitens_all_columns else len(self.scale)

    @property
    def whitens_all_columns(self) -> bool:
        """Whether `whitening_matrix` exists and acts on every column."""
        return self.whitening_matrix is not None and self.whitened_columns is None

    def convert_arrays(self, convert: Callable[[ndarray], Any]) -> "Preconditioner":
        """Return a copy with `convert` applied to each array, for example to move it to a device."""
        arrays = self.shift, self.scale, self.whitening_matrix, self.whitened_columns
        return Preconditioner(*(None if array is None else convert(array) for array in arrays))

    def scale_outputs(self, factors: ndarray) -> "Preconditioner":
        """Return the preconditioner whose z is this one's times `factors`, of shape (n_outputs,)."""
        if self.whitens_all_columns:
            return replace(self, whitening_matrix=self.whitening_matrix * factors)
        scale, matrix, columns = self.scale * factors, self.whitening_matrix, self.whitened_columns
        if columns is not None:
            scale[columns], matrix = self.scale[columns], matrix * factors[columns]
        return replace(self, scale=scale, whitening_matrix=matrix)

    def transform_features(self, X: Any) -> Any:
        """Return z for each row of a dense X."""
        return self.whiten_rows((X - self.shift) * self.scale)

    def whiten_rows(self, standardized: Any) -> Any:
        """Return z for each row of (X − shift) · scale."""
        if self.whitens_all_columns:
            return standardized @ self.whitening_matrix
        return self.multiply_whitening(standardized.T, transposed=True).T

    def to_coefficients(self, phi_coef: Any) -> Any:
        """Convert coefficients on z, of shape (..., n_outputs, k), to coefficients on x − shift."""
        return self.scale[:, None] * self.multiply_whitening(phi_coef)

    def transform_gradient(self, gradient: Any) -> Any:
        """Convert a gradient with respect to the coefficients on x − shift to one with respect to those on z."""
        return self.multiply_whitening(self.scale[:, None] * gradient, transposed=True)

    def to_theta(self, phi: ndarray, intercept: bool) -> ndarray:
        """Convert φ of shape (..., intercept + n_outputs, k) to θ. The intercept comes first in both."""
        coef = self.to_coefficients(phi[..., intercept:, :])
        if not intercept:
            return coef
        return np.concatenate([phi[..., :1, :] - self.shift[None] @ coef, coef], axis=-2)

    def to_phi(self, theta: ndarray, intercept: bool) -> ndarray:
        """Convert θ of shape (intercept + n_features, k) to φ, dropping the components that change no prediction."""
        coef = theta[intercept:]
        scale = self.scale[:, None]
        phi = np.divide(coef, scale, out=np.zeros_like(coef), where=scale != 0)
        if self.whitened_columns is not None:
            phi[self.whitened_columns] = self._solve(phi[self.whitened_columns])
        elif self.whitening_matrix is not None:
            phi = self._solve(phi)
        return np.concatenate([theta[:1] + self.shift[None] @ coef, phi]) if intercept else phi

    def multiply_whitening(self, values: Any, transposed: bool = False) -> Any:
        """Return W @ values, or Wᵀ @ values."""
        if self.whitening_matrix is None:
            return values
        matrix = self.whitening_matrix.T if transposed else self.whitening_matrix
        if self.whitened_columns is None:
            return _multiply_in_parallel(matrix, values) if isinstance(values, ndarray) else matrix @ values
        values = values.copy() if isinstance(values, ndarray) else values.clone()
        values[..., self.whitened_columns, :] = matrix @ values[..., self.whitened_columns, :]
        return values

    def _solve(self, values: ndarray) -> ndarray:
        """Return the least-squares solution of whitening_matrix @ solution = values."""
        norms = np.linalg.norm(self.whitening_matrix, axis=0)
        nonzero = norms > 0
        normalized = self.whitening_matrix[:, nonzero] / norms[nonzero]
        solution = np.zeros((len(norms), values.shape[1]))
        solution[nonzero] = np.linalg.lstsq(normalized, values, rcond=0)[0] / norms[nonzero, None]
        return solution


def _multiply_in_parallel(matrix: ndarray, values: ndarray) -> ndarray:
    """Return `matrix @ values`. BLAS is limited to one thread, so a large product is split across the thread pool."""
    task_count = min(len(matrix) * values.size // MIN_PARALLEL_MULTIPLICATIONS, MAX_PARALLEL_TASKS)
    if task_count < 2:
        return matrix @ values
    return np.concatenate(list(parallel_map(lambda rows: rows @ values, np.array_split(matrix, task_count))), axis=-2)
