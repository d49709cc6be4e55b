"""Regularization. A step follows the gradient of a penalty's smooth part, and then applies its proximal operator.

θ has the shape (n_params, k), with a column for each target. The formulas accept tensors and NumPy arrays.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


class Penalty(ABC):
    """A convex, separable function of the coefficients, minimal at 0. A subclass defines `value` and `prox`."""

    @property
    def is_smooth(self) -> bool:
        """Whether the penalty equals ½Σ decay·θ². Only such a penalty is compatible with whitening."""
        return False

    @property
    def decay(self) -> Any:
        """The diagonal of the Hessian of the smooth part, of shape (n_params, 1) or (n_params, n_targets), or None."""
        return None

    @property
    def excess_decay(self) -> Any:
        """Each target's `decay` minus that of the smallest l2 strength; None if all targets have the same strength."""
        decay = self.decay
        return None if decay is None or decay.shape[1] == 1 else decay - decay.min(1, keepdims=True)

    def select_target(self, target_index: int) -> "Penalty":
        """Return the penalty of one column of θ."""
        return self

    @abstractmethod
    def value(self, theta: Any) -> Any:
        """Evaluate the penalty.

        Args:
            theta: the coefficients, of shape (n_params, k).

        Returns:
            The penalty of each column, of shape (k,).
        """

    @abstractmethod
    def prox(self, theta: Any, lr: Any, /) -> Any:
        """Apply the proximal operator of the non-smooth part g.

        Args:
            theta: the coefficients after the gradient step, of shape (n_params, k).
            lr: the learning rate, which broadcasts to `theta`.

        Returns:
            The u that minimizes (u − θ)² / (2·lr) + g(u), in the shape of `theta`.
        """

    def compute_gradient_mapping(self, theta: Any, gradient: Any, lr: Any) -> Any:
        """Return the proximal gradient step divided by `lr`, which is 0 at the optimum."""
        return (theta - self.prox(theta - lr * gradient, lr)) / lr

    def rescale(self, scale: np.ndarray) -> "Penalty":
        """Return the penalty on φ, where θ = scale·φ. A component of scale 0, like the intercept, is unpenalized."""
        return ScaledPenalty(self, scale[:, None], 1.0 * (scale[:, None] == 0))

    def convert_arrays(self, convert: Callable[[np.ndarray], Any]) -> "Penalty":
        """Return this penalty with `convert` applied to each of its arrays, for example to move them to a device."""
        return self


@dataclass(frozen=True, eq=False)
class ElasticNet(Penalty):
    """Σ l1·|θ| + ½Σ l2·θ². Each strength is None, or broadcasts to θ. `value` also accepts a stack of θs.

    After `rescale`, a strength has the shape (n_params, 1), or (n_params, n_targets) if it differs between targets.
    """

    l1: Any = None
    l2: Any = None

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None

    @property
    def decay(self) -> Any:
        return self.l2

    def value(self, theta: Any) -> Any:
        lasso = 0 if self.l1 is None else (self.l1 * abs(theta)).sum(-2)
        ridge = 0 if self.l2 is None else (self.l2 * theta * theta).sum(-2) / 2
        return lasso + ridge

    def prox(self, theta: Any, lr: Any) -> Any:
        """Apply soft thresholding: move each component by lr·l1 toward 0, without crossing it."""
        if self.l1 is None:
            return theta
        return theta - theta.clip(-lr * self.l1, lr * self.l1)

    def select_target(self, target_index: int) -> "ElasticNet":
        return self.convert_arrays(lambda strength: strength[:, [target_index % strength.shape[1]]])

    def rescale(self, scale: np.ndarray) -> "ElasticNet":
        column = scale[:, None]
        return ElasticNet(
            None if self.l1 is None else self.l1 * column,
            None if self.l2 is None else self.l2 * column * column,
        )

    def convert_arrays(self, convert: Callable[[np.ndarray], Any]) -> "ElasticNet":
        return ElasticNet(*(None if strength is None else convert(strength) for strength in (self.l1, self.l2)))


def parse_strength(value: Any) -> np.ndarray | None:
    """Convert the option `l1` or `l2` to an array with one entry per target, or one for all; None if all are 0."""
    strengths = np.array(value, np.float64, ndmin=1)
    if not strengths.any():
        return None
    return strengths[:1] if (strengths == strengths[0]).all() else strengths


@dataclass(frozen=True, eq=False)
class ScaledPenalty(Penalty):
    """A penalty on θ = scale·φ, as a function of φ."""

    penalty: Penalty
    scale: Any  # (n_params, 1)
    unpenalized_mask: Any  # 1.0 where `scale` is 0, and 0.0 elsewhere

    def value(self, theta: Any) -> Any:
        return self.penalty.value(self.scale * theta)

    def prox(self, theta: Any, lr: Any) -> Any:
        scaled_prox = self.penalty.prox(self.scale * theta, lr * self.scale**2)
        return scaled_prox / (self.scale + self.unpenalized_mask) + self.unpenalized_mask * theta

    def convert_arrays(self, convert: Callable[[np.ndarray], Any]) -> "ScaledPenalty":
        return ScaledPenalty(self.penalty.convert_arrays(convert), convert(self.scale), convert(self.unpenalized_mask))
