"""The optimum of a problem, and the relative suboptimality of any other point."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray

from torch_gd.engines.base import Engine
from torch_gd.model.glm import GlmLoss
from torch_gd.model.null_model import estimate_mean_curvature, estimate_null_curvature
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_residual, estimate_curvature
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.statistics import EPS, EPS32
from torch_gd.solvers.base import Solver, State, StepContext
from torch_gd.solvers.loop import run_solver
from torch_gd.solvers.selection import MAX_BATCH_EPOCHS, select_batch_solver
from torch_gd.solvers.tolerance import compute_exact_fit_loss, compute_glm_reference_loss, compute_trimmed_loss
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

# The data lies exactly on the model if the residuals are within this many rounding errors of the data, and if the
# loss is at most this fraction of the loss that the coefficients explain.
EXACT_FIT_ROUNDINGS = 16
EXACT_FIT_FRACTION = 1e-8
TARGET_ROUNDINGS = 4  # a prediction may be off by this many rounding errors of y


@dataclass(frozen=True, eq=False)
class Optimum:
    """The solution of a batch solver. Each array has one entry or column per target, in the solver's units."""

    parameterization: Parameterization  # in which it was found
    problem: Problem
    phi: ndarray
    loss: ndarray
    gap: ndarray  # a bound on the distance of `loss` from the true optimum; NaN if unproven, inf if there is none
    data_eps: float  # the machine epsilon of the dtype of X

    @classmethod
    def create(
        cls, parameterization: Parameterization, problem: Problem, end: Trajectory, gap: ndarray, dtype: torch.dtype
    ) -> "Optimum":
        """Return the optimum at the last point of `end`, with the solver's bound `gap`, for X of this `dtype`."""
        if parameterization.analysis.collinearity.is_unresolved:
            gap = np.full_like(gap, np.nan)
        optimum_class = GlmOptimum if isinstance(problem.loss, GlmLoss) else Optimum
        return optimum_class(parameterization, problem, end.phi[-1], end.loss[-1], gap, torch.finfo(dtype).eps)

    @property
    def is_unattained(self) -> bool:
        """Whether the objective has no minimizer, as for separable classes."""
        return bool(np.isinf(self.gap).any())

    @cached_property
    def theta(self) -> ndarray:
        """The optimum in the user's units."""
        return self.parameterization.to_theta(self.phi)

    @cached_property
    def curvature(self) -> ndarray:
        """The curvature of the loss along a whitened feature."""
        if self.problem.loss.quadratic:
            return np.full(len(self.loss), self.problem.curvature)
        residual = np.maximum(compute_median_residual(self.problem, self.phi), EPS**0.25 * self._prediction_std)
        return estimate_curvature(self.problem, np.where(residual > 0, residual, 1.0))

    @cached_property
    def is_exact_fit(self) -> ndarray:
        """Whether the data lies on the model, up to rounding error."""
        term_loss = self._term_loss + self.curvature * self.parameterization.target_shift**2
        rounding_loss = (EXACT_FIT_ROUNDINGS * self.data_eps) ** 2 * term_loss
        return self.loss <= np.minimum(rounding_loss, EXACT_FIT_FRACTION * self._explained_loss)

    @cached_property
    def reference_loss(self) -> ndarray:
        """The denominator of the relative suboptimality: the optimal loss without its outliers, and never 0."""
        problem, loss = self.problem, self.loss
        if not problem.loss.quadratic:
            trimmed_loss = compute_trimmed_loss(problem, self.phi)  # 0 if no sampled row has a positive loss
            loss = np.where(trimmed_loss > 0, np.minimum(loss, trimmed_loss), loss)
        if problem.loss.curvature == np.inf:  # all rows but the outliers may lie on the model
            loss = np.maximum(loss, compute_exact_fit_loss(problem))
        if self.is_exact_fit.any():
            floor = compute_exact_fit_loss(problem)
            loss = np.maximum(loss, self.is_exact_fit * np.where(floor > 0, floor, np.sqrt(EPS) * self._explained_loss))
        return np.maximum(loss, np.finfo(np.float64).tiny)

    @cached_property
    def loss_rounding(self) -> ndarray:
        """The rounding error of a loss near the optimum."""
        loss = np.minimum(self.loss, self.reference_loss)
        return 8 * EPS * (self.loss + np.sqrt(self._term_loss * loss / self.problem.dataset.n_samples))

    @cached_property
    def prediction_excess(self) -> ndarray:
        """The relative suboptimality that float64 cancellation adds in `predict`, beyond the rounding error of y."""
        parameterization, statistics = self.parameterization, self.parameterization.analysis.statistics
        assert statistics is not None
        term_rms = np.concatenate([[1.0] * self.problem.intercept, statistics.rms])[:, None]
        term_norm = np.hypot.reduce(parameterization.to_model_theta(self.phi) / parameterization.target_unit * term_rms)
        allowed_square = TARGET_ROUNDINGS**2 * (self._compute_mean_square() + parameterization.target_shift**2)
        squared_error = (EPS / 2) ** 2 * np.maximum(term_norm**2 - allowed_square, 0)
        reference_loss = np.maximum(self.reference_loss, np.where(self.is_exact_fit, self._explained_loss, 0))
        return self.curvature * squared_error / 2 / reference_loss

    def estimate_float32_rounding(self) -> ndarray:
        """Return the relative change of the loss if the preconditioned features are rounded to float32."""
        added_loss = EPS32**2 * self.curvature * self._prediction_std**2 / 2 / self.reference_loss
        return added_loss + 2 * np.sqrt(added_loss / self.problem.dataset.n_samples)

    def compute_excess(self, loss_difference: ndarray, dtype: torch.dtype = torch.float64) -> ndarray:
        """Return a bound on the relative suboptimality of a θ whose loss is `self.loss + loss_difference`.

        The loss that one rounding of θ to `dtype` adds is not counted.
        """
        min_optimal_loss = np.where(self.gap < self.reference_loss, self.reference_loss - self.gap, np.nan)
        rounding_loss = (2 * torch.finfo(dtype).eps) ** 2 * self._term_loss
        return np.maximum(loss_difference + self.gap - rounding_loss, 0) / min_optimal_loss

    def _compute_mean_square(self) -> ndarray:
        """Return the mean square of the predictions, which is ‖φ‖² on whitened features."""
        mean_square = (self.phi**2).sum(0)
        if self.problem.is_whitened:
            return mean_square
        return np.minimum(mean_square, (to_host(self.problem.dataset.sample.y) ** 2).max(0))

    @cached_property
    def _prediction_std(self) -> ndarray:
        """Approximated by the norm of the coefficients on standardized or whitened features."""
        return np.linalg.norm(self.phi[self.problem.intercept :], axis=0)

    @cached_property
    def _term_loss(self) -> ndarray:
        """The loss of a residual as large as the centered terms of a prediction, which may cancel."""
        preconditioner, statistics = self.parameterization.preconditioner, self.parameterization.analysis.statistics
        assert preconditioner is not None and statistics is not None
        terms = preconditioner.to_coefficients(self.phi[self.problem.intercept :]) * statistics.std[:, None]
        return self.curvature * ((self.phi**2).sum(0) + (terms**2).sum(0)) / 2

    @cached_property
    def _explained_loss(self) -> ndarray:
        """Approximately the loss that the coefficients remove."""
        return np.maximum(self.curvature * self._prediction_std**2 / 2, EPS * self._term_loss)


class GlmOptimum(Optimum):
    """The optimum of a generalized linear model, whose loss is not on the scale of a residual."""

    @cached_property
    def curvature(self) -> ndarray:
        return estimate_mean_curvature(self.problem, self.phi)

    @cached_property
    def is_exact_fit(self) -> ndarray:
        return self.reference_loss > self.loss

    @cached_property
    def reference_loss(self) -> ndarray:
        return compute_glm_reference_loss(self.loss, estimate_null_curvature(self.problem))

    @cached_property
    def loss_rounding(self) -> ndarray:
        term_size = estimate_null_curvature(self.problem) * (1 + np.linalg.norm(self.phi, axis=0))
        return 8 * EPS * (abs(self.loss) + term_size)

    def _compute_mean_square(self) -> ndarray:
        return (self.phi**2).sum(0)


def find_optimum(engine: Engine, parameterization: Parameterization, problem: Problem, dtype: torch.dtype) -> Optimum:
    """Solve `problem` from φ = 0 by batch descent, on a new engine of the same kind. `dtype` is that of X."""
    solver = select_batch_solver(engine.create_for_problem(problem, problem.n_outputs), parameterization)
    state, end = solve_without_history(solver, solver.init_state(), MAX_BATCH_EPOCHS)
    return Optimum.create(parameterization, problem, end, solver.get_optimality_gap(state), dtype)


def solve_without_history(solver: Solver[State], state: State, max_epochs: int) -> tuple[State, Trajectory]:
    """Run `solver` from `state`, and return its final state and the iterates of its last step."""
    last_trajectory: list[Trajectory] = []

    def keep_trajectory(state: State, trajectory: Trajectory) -> bool:
        last_trajectory[:] = [trajectory]
        return False

    state = run_solver(solver, state, StepContext(max_epochs), keep_trajectory)
    return state, last_trajectory[0]
