"""A probabilistic lower bound on the smallest Hessian eigenvalue, from conjugate gradient steps on random vectors.

Conjugate gradient multiplies the gradient's component along an eigenvector with eigenvalue λ by a polynomial p(λ)
with p(0) = 1, so it hardly reduces the components with small λ. The true gradient may have almost no such component,
but a random vector has one along every eigenvector. If the steps make random vectors vanish, no eigenvalue is small.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

PROBE_COUNT = 3
# Three standard normal numbers have a norm below this once in 10⁹ draws: the probability of missing an eigenvalue.
IMPROBABLE_NORM = 1.5e-3
RETAINED_FRACTION = 0.5  # of its component, at least, for an eigenvalue below `EigenvalueProbe.min_eigenvalue`


class EigenvalueProbe(NamedTuple):
    """The conjugate gradient state of `PROBE_COUNT` random gradients, one per column."""

    gradient: ndarray
    direction: ndarray
    polynomial_slope: ndarray  # −p′(0); p(λ) ≥ 1 − polynomial_slope·λ wherever that is positive
    direction_gain: ndarray  # for λ = 0: the component of `direction` over that of the initial gradient

    @classmethod
    def create(cls, nonconstant_mask: ndarray) -> "EigenvalueProbe":
        """Return the initial state, with random values in the components of `nonconstant_mask`."""
        gradient = np.random.default_rng(0).standard_normal((len(nonconstant_mask), PROBE_COUNT))
        gradient = gradient * nonconstant_mask[:, None]
        return cls(gradient, gradient, np.zeros(PROBE_COUNT), np.ones(PROBE_COUNT))

    def apply_step(self, half_curvature: ndarray, hessian_product: ndarray) -> "EigenvalueProbe":
        """Return the state after one more step. The arguments are those of `search_exact_line`."""
        lr, gradient = search_exact_line(self.gradient, self.direction, half_curvature, hessian_product)
        momentum = np.nan_to_num(np.vecdot(gradient.T, gradient.T) / np.vecdot(self.gradient.T, self.gradient.T))
        return EigenvalueProbe(
            gradient=gradient,
            direction=gradient + momentum * self.direction,
            polynomial_slope=self.polynomial_slope + lr * self.direction_gain,
            direction_gain=1 + momentum * self.direction_gain,
        )

    @property
    def min_eigenvalue(self) -> float:
        """A lower bound on the eigenvalues, once `is_proven`."""
        return float((1 - RETAINED_FRACTION) / self.polynomial_slope.max())

    @property
    def is_proven(self) -> bool:
        """Whether the gradients are too small to contain a component with a smaller eigenvalue."""
        return bool(np.linalg.norm(self.gradient) <= RETAINED_FRACTION * IMPROBABLE_NORM)


def search_exact_line(
    gradient: ndarray, direction: ndarray, half_curvature: ndarray, hessian_product: ndarray
) -> tuple[ndarray, ndarray]:
    """Take an exact line search step along each column v of `direction`, given ½vᵀHv and Hv.

    Returns:
        The step size and the new gradient.
    """
    derivative = np.vecdot(gradient.T, direction.T)
    lr = np.divide(derivative, 2 * half_curvature, out=np.zeros_like(derivative), where=half_curvature > 0)
    return lr, gradient - lr * hessian_product
