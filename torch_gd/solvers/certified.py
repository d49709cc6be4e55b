"""What the batch solvers for lr="auto" share: a bound on the optimality gap, and the best iterate."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from torch_gd.engines.base import Engine
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS
from torch_gd.solvers.base import Solver, SolverState, Termination

# Up to this many values of X, passes are cheap, so a solver continues until rounding error stops it.
LARGE_PROBLEM_VALUES = 1e6
SUM_ROUNDING = 64 * EPS  # relative rounding error of a float64 prediction or objective


@dataclass(frozen=True, kw_only=True, eq=False)
class CertifiedState(SolverState):
    """The state of a solver that bounds its own distance to the optimum."""

    gap: Any  # a bound on loss − optimal loss, per target; NaN until known
    is_finished: bool = False
    is_abandoned: bool = False
    is_fallback: bool = False  # whether it belongs to the second solver of a `FallbackSolver`


State = TypeVar("State", bound=CertifiedState)


class CertifiedSolver(Solver[State]):
    """Minimizes the objective to within the relative tolerance `tol`; None means as far as is worthwhile."""

    def __init__(self, engine: Engine, tol: float | None) -> None:
        super().__init__(engine)
        self.tol = tol

    def check_termination(self, state: State) -> Termination | None:
        if state.is_abandoned:
            return Termination.ABANDONED
        return Termination.FINISHED if state.is_finished else None

    def get_optimality_gap(self, state: State) -> ndarray:
        return state.gap

    def warm_start(self, state: State, previous_problem: Problem) -> State:
        """Return an initial state that reuses the final `state` of a problem that differs only in the l1 strength."""
        return self.init_state()

    def take_over(self, abandoned_state: Any) -> State:
        """Return the state in which this solver continues a run that another solver has abandoned."""
        raise NotImplementedError


class BestIterate(NamedTuple):
    """For each target, the iterate with the lowest measured objective."""

    phi: ndarray  # (n_params, n_targets)
    loss: ndarray  # (n_targets,); infinite before the first measurement

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> "BestIterate":
        """Return the value before any measurement, for a φ of this `shape`."""
        return cls(np.zeros(shape), np.full(shape[1], np.inf))

    def merge_iterate(self, problem: Problem, phi: ndarray, loss: ndarray) -> tuple["BestIterate", ndarray]:
        """Return the better of this iterate and `phi` for each target, and the mask of those where `phi` is worse.

        A difference within rounding error favors `phi`.
        """
        worse_mask = ~(loss <= self.loss)
        if worse_mask.any():
            worse_mask = ~(loss <= self.loss + self._estimate_loss_error(problem))
        return BestIterate(np.where(worse_mask, self.phi, phi), np.where(worse_mask, self.loss, loss)), worse_mask

    def _estimate_loss_error(self, problem: Problem) -> ndarray:
        """Return a bound on the rounding error of `loss`."""
        preconditioner, term_sum = problem.preconditioner, abs(self.phi).sum(0)
        if preconditioner is not None and preconditioner.whitening_matrix is not None:
            # Whitening can amplify the terms of a prediction.
            coef = self.phi[problem.intercept :]
            if preconditioner.whitened_columns is not None:
                coef = coef[preconditioner.whitened_columns]
            term_sum = term_sum + abs(preconditioner.whitening_matrix @ coef).sum(0)
        prediction_error = SUM_ROUNDING * term_sum
        derivative = np.sqrt(2 * problem.curvature * abs(self.loss)) + problem.curvature * prediction_error
        if (smoothed_loss := problem.loss.rounded(1.0)) is not None:
            derivative = np.fmin(derivative, problem.loss_scale * (smoothed_loss.high - smoothed_loss.low))
        return SUM_ROUNDING * abs(self.loss) + derivative * prediction_error
