"""The interface between the search over strengths and the algorithms that fit the folds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.model.problem import Problem
from torch_gd.training.cross_validation.folds import Folds

# From a range of targets to θ on all rows, of shape (n_strengths, n_params, n_columns). It is picklable, and has no
# reference to the data.
PathFunction = Callable[[slice], ndarray]


class PathProblem(NamedTuple):
    """What is cross-validated."""

    problem: Problem  # on the hypothesis's terms, without a penalty or a preconditioner
    folds: Folds
    is_standardized: ndarray  # marks the columns whose coefficients are penalized in units of their std
    penalty_name: str  # "l1" or "l2": the penalty whose strength varies
    fixed_strengths: ndarray  # (n_targets,): of the other penalty

    @property
    def is_ridge(self) -> bool:
        """Whether the objective is quadratic. All targets then have the same grid."""
        return self.problem.loss.quadratic and self.penalty_name == "l2" and not self.fixed_strengths.any()

    def get_l1_and_l2(self, strengths: ndarray) -> tuple[ndarray, ndarray]:
        """Return both penalties in the shape of `strengths`, whose last axis is the targets."""
        fixed_strengths = np.broadcast_to(self.fixed_strengths, strengths.shape)
        return (strengths, fixed_strengths) if self.penalty_name == "l1" else (fixed_strengths, strengths)


class PathSolver(ABC):
    """Fits every fold at a sequence of strengths. θ is on the hypothesis's terms."""

    batch_size: int | None = None  # strengths per call of `sum_losses`, if stopping early saves time

    def compute_max_l1(self) -> ndarray:
        """Return, for each target, the smallest l1 at which every coefficient is 0."""
        raise NotImplementedError

    @abstractmethod
    def sum_losses(self, strengths: ndarray, target_mask: ndarray) -> ndarray:
        """Return the weighted sum of the loss's `value` over the validation rows of all folds.

        `strengths` and the result have the shape (n_strengths, n_targets). Targets outside `target_mask` may be
        skipped. Each call may be warm-started from the previous one.
        """

    @abstractmethod
    def solve_folds(self, strengths: ndarray) -> Iterator[ndarray]:
        """Yield θ of each fold, for one of the evaluated strengths per target."""

    @abstractmethod
    def build_path_function(self, strengths: ndarray) -> PathFunction:
        """Return the function that gives θ on all rows at `strengths`, of shape (n_strengths, n_targets)."""
