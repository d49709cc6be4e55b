"""Ridge regression in a basis that diagonalizes it, where one factorization serves every strength and target."""

from typing import NamedTuple

from numpy import ndarray

from torch_gd.data.preconditioner import Preconditioner
from torch_gd.system.arrays import Array, get_namespace, to_numpy

# Eigenvalues with a smaller relative gap count as equal. That errs by its square, and cancellation by eps over it.
MIN_RELATIVE_GAP = 1e-5


class RidgeSpectrum(NamedTuple):
    """One training set. Along column i of `basis`, the covariance is `eigenvalues[i]` and the penalty is l2."""

    eigenvalues: Array  # (rank,), positive
    basis: Array  # (n_features, rank)
    projections: Array  # (rank, n_targets): the covariance of the targets with each direction
    feature_mean: Array  # (n_features,); 0 without an intercept
    target_mean: Array  # (n_targets,); 0 without an intercept

    def solve(self, l2: Array, targets: slice = slice(None)) -> tuple[Array, Array]:
        """Return the intercepts and the coefficients, for `l2` of shape (..., n_selected_targets)."""
        coef = self.basis @ (self.projections[:, targets] / (self.eigenvalues[:, None] + l2[..., None, :]))
        return self.target_mean[targets] - self.feature_mean @ coef, coef


class ValidationCurve:
    """The squared validation error of a `RidgeSpectrum` as a function of l2, at O(rank) per strength and target.

    With fᵢ = 1 / (sᵢ + l2) for the eigenvalues s, the error of one target is

        c − 2 Σᵢ uᵢpᵢfᵢ + Σᵢⱼ Mᵢⱼpᵢpⱼfᵢfⱼ,

    where p is the projections, and M, u and c are the moments of the validation rows. The double sum would cost a
    matrix product per strength. The partial fractions fᵢfⱼ = (fᵢ − fⱼ) / (sⱼ − sᵢ), or (fᵢ² + fⱼ²) / 2 for equal
    eigenvalues, reduce the error to c + Σᵢ (aᵢfᵢ + bᵢfᵢ²), where a and b do not depend on the strength.
    """

    def __init__(self, spectrum: RidgeSpectrum, gram: Array, target_products: Array, target_squares: Array) -> None:
        """Take M, u and c: weighted sums over the validation rows, centered as in training, in the spectrum's basis."""
        eigenvalues, projections = spectrum.eigenvalues, spectrum.projections
        xp = get_namespace(eigenvalues)
        gaps = eigenvalues - eigenvalues[:, None]
        is_distinct = abs(gaps) > MIN_RELATIVE_GAP * (eigenvalues + eigenvalues[:, None])
        self.eigenvalues = eigenvalues
        self.constant = target_squares
        self.linear = 2 * projections * ((gram / xp.where(is_distinct, gaps, xp.inf)) @ projections - target_products)
        if int((~is_distinct).sum()) == len(eigenvalues):  # the usual case, which saves a matrix product
            self.quadratic = gram.diagonal()[:, None] * projections**2
        else:
            self.quadratic = projections * ((gram * ~is_distinct) @ projections)

    def evaluate(self, l2: Array) -> ndarray:
        """Return the errors of shape (n_strengths, n_targets), for `l2` of shape (n_strengths,)."""
        inverses = 1 / (l2[:, None] + self.eigenvalues)
        return to_numpy(self.constant + inverses @ self.linear + inverses**2 @ self.quadratic)


def assemble_theta(intercepts: Array, coef: Array, scaler: Preconditioner, intercept: bool) -> ndarray:
    """Return θ on the host, from intercepts (..., k) and coefficients (..., n_features, k) on the scaled features."""
    phi = get_namespace(coef).concatenate([intercepts[..., None, :], coef], -2) if intercept else coef
    return scaler.to_theta(to_numpy(phi), intercept)
