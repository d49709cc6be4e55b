"""The result of cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class PenaltyPath:
    """The penalty strengths that cross-validation tried, largest first.

    With several targets, each has its own strengths, and `values`, `validation_loss` and `theta` have a last axis
    for the targets. `validation_loss` is NaN at the strengths that the search for a target did not need.
    """

    penalty: str  # "l1" or "l2"
    values: Tensor
    validation_loss: Tensor  # on the held-out rows of all folds, without the penalty
    best: float | list[float]  # the strength with the lowest validation loss; for several targets, one per target
    # Pearson residuals at `best`, on at most a few thousand held-out rows, of shape (n_rows, n_targets).
    held_out_residuals: ndarray | None = field(repr=False)  # None for a classifier
    path_function: Callable[[slice], ndarray] = field(repr=False)  # computes `theta` for a range of targets

    @cached_property
    def theta(self) -> Tensor:
        """θ on all rows, with one row per value. It is computed on first use, since it is large with many targets."""
        return torch.from_numpy(self._compute_thetas(slice(None)))

    def compute_theta(self, target_index: int) -> ndarray:
        """Return `theta` for one target alone."""
        return self._compute_thetas(slice(target_index, target_index + 1))

    def _compute_thetas(self, targets: slice) -> ndarray:
        thetas = self.path_function(targets)
        return np.ascontiguousarray(thetas[..., 0] if thetas.shape[-1] == 1 else thetas)
