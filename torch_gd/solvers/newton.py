"""Newton's method for a quadratic loss on whitened features.

There the Hessian is a multiple of the identity, so one gradient step of the right length reaches the optimum. The
later steps are iterative refinement: they only remove rounding error. With an l2 strength per target, each target's
Hessian is diagonal, and the step divides by it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends.numba.target_products import uses_target_products
from torch_gd.engines.base import Engine
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import EPS32
from torch_gd.solvers.base import StepContext
from torch_gd.solvers.certified import LARGE_PROBLEM_VALUES, CertifiedSolver, CertifiedState
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

# Relative optimality gaps at which to stop if `tol` is not given.
LARGE_PROBLEM_TOL = {torch.float32: 1e-10, torch.float64: 1e-16}  # θ has all the digits that the data has
SMALL_PROBLEM_TOL = 1e-30  # a prediction is off by the last digit of its residual
MIN_GAP_REDUCTION = 4  # a step that divides the gap by less has stalled on rounding error
FLOAT32_PREDICTION_ERROR = 4 * EPS32  # relative to the terms of a prediction
MIN_FLOAT32_LOSS = 1e-20  # below it, float32 products may have underflowed
MOMENT_ERROR = 1e-12  # of a float64 covariance, relative to the standard deviations; it allows for cancellation
MAX_LOSS_CANCELLATION = 1e4  # the ratio of the terms of a loss that is computed from moments to their sum

LossAndGradient = tuple[ndarray, ndarray]  # of shapes (n_targets,) and (n_params, n_targets)


@dataclass(frozen=True, kw_only=True, eq=False)
class QuadraticState(CertifiedState):
    """The state of a solver for a quadratic objective. Each array has one entry or column per target."""

    loss: ndarray
    gradient: ndarray | None = None  # None before the first pass
    stalled_mask: ndarray  # the targets that can make no further progress


def measure_gradient(engine: Engine, known_at_zero: LossAndGradient | None = None) -> LossAndGradient:
    """Return the loss and the gradient at the engine's φ, by one pass unless `known_at_zero` applies.

    Raises:
        NonFiniteError: if either is not finite.
    """
    phi = to_host(engine.theta)
    loss, gradient = known_at_zero if known_at_zero is not None and not phi.any() else engine.compute_gradient(phi)
    if not np.isfinite(loss.sum() + gradient.sum()):
        raise NonFiniteError
    return loss, gradient


def divide_by_hessian_diagonal(problem: Problem, gradient: ndarray) -> ndarray:
    """Divide `gradient` by the Hessian's diagonal over the curvature, which is 1 for the smallest l2 strength."""
    excess_decay = problem.penalty.excess_decay if problem.penalty else None
    return gradient if excess_decay is None else gradient / (1 + excess_decay / problem.curvature)


def build_step_trajectory(
    before: QuadraticState, after: QuadraticState, phi: tuple[ndarray, ndarray], lr: float
) -> Trajectory:
    """Return the two points of one epoch, whose iterates are `phi`."""
    assert before.gradient is not None and after.gradient is not None
    epochs, losses = [before.epoch, after.epoch], np.array([before.loss, after.loss])
    norms = np.array([np.linalg.norm(before.gradient, axis=0), np.linalg.norm(after.gradient, axis=0)])
    return Trajectory.create(epochs, epochs, np.array(phi), losses, [np.nan, lr], norms)


class Newton(CertifiedSolver[QuadraticState]):
    """φ ← φ − H⁻¹·gradient.

    Args:
        engine: holds φ and computes gradients.
        tol: the relative optimality gap at which to stop.
        known_at_zero: the loss and the gradient at φ = 0, if preconditioning has measured them.
        get_whitening_matrix: for features that are only standardized, returns M with MMᵀ = curvature·H⁻¹.
        is_well_conditioned_float32: whether float32 sums were accurate enough to whiten the features.
    """

    def __init__(
        self,
        engine: Engine,
        tol: float | None,
        known_at_zero: LossAndGradient | None = None,
        get_whitening_matrix: Callable[[], ndarray] | None = None,
        is_well_conditioned_float32: bool = False,
    ) -> None:
        super().__init__(engine, tol)
        self.allows_float32 = is_well_conditioned_float32 and self.problem.dataset.n_targets > 1 and not tol
        self.known_at_zero, self.get_whitening_matrix = known_at_zero, get_whitening_matrix
        has_float64_moments = known_at_zero is not None and self.problem.is_whitened and not is_well_conditioned_float32
        self.allows_moments = has_float64_moments and self._is_large() and uses_target_products(self.problem)

    def init_state(self) -> QuadraticState:
        unknown = np.full(self.engine.theta.shape[1], np.nan)
        return QuadraticState(loss=unknown, gap=unknown, stalled_mask=np.zeros(len(unknown), bool))

    def take_over(self, abandoned_state: CertifiedState) -> QuadraticState:
        """Restart from φ = 0, so that nothing remains in the directions that whitening discards."""
        self.engine.move_to(np.zeros(self.engine.theta.shape))
        return replace(self.init_state(), epoch=abandoned_state.epoch, step=abandoned_state.step)

    def step(self, state: QuadraticState, context: StepContext) -> tuple[QuadraticState, Trajectory]:
        if state.gradient is None:
            loss, gradient = measure_gradient(self.engine, self.known_at_zero)
            state = replace(state, loss=loss, gradient=gradient)
        assert state.gradient is not None
        start_phi, lr = to_host(self.engine.theta), 1 / self.problem.curvature
        self.engine.step(self._precondition_gradient(state.gradient), lr)

        measurement = None
        if (self.allows_float32 or self.allows_moments) and state.epoch == 0 and not start_phi.any():
            measurement = self._measure_in_float32(state) if self.allows_float32 else self._measure_by_moments(state)
        if measurement is None:
            loss, gradient = measure_gradient(self.engine)
            measurement = loss, gradient, self._compute_gap(gradient)
        loss, gradient, gap = measurement
        gap = np.minimum(gap, loss)
        stalled_mask = state.stalled_mask | (gap >= state.gap / MIN_GAP_REDUCTION)
        new_state = replace(
            state,
            epoch=state.epoch + 1,
            step=state.step + 1,
            loss=loss,
            gradient=gradient,
            gap=gap,
            stalled_mask=stalled_mask,
            is_finished=bool((stalled_mask | (gap <= self._get_relative_tolerance() * loss)).all()),
        )
        return new_state, build_step_trajectory(state, new_state, (start_phi, to_host(self.engine.theta)), lr)

    def describe_steps(self, state: QuadraticState) -> str:
        return "Newton's method on whitened features, with iterative refinement"

    def _compute_gap(self, gradient: ndarray) -> ndarray:
        """Return ½·gradientᵀ·H⁻¹·gradient, the decrease of a Newton step."""
        return (gradient * self._precondition_gradient(gradient)).sum(0) / self.problem.curvature / 2

    def _measure_in_float32(self, start: QuadraticState) -> tuple[ndarray, ndarray, ndarray] | None:
        """Return the loss, the gradient and the gap after the first step from φ = 0, by a float32 pass.

        With several targets that pass is compute-bound, so float32 halves its time. The rounding error of the
        predictions is added to the gap. Return None unless it is negligible next to the noise in y.
        """
        problem, phi = self.problem, to_host(self.engine.theta)
        assert start.gradient is not None and problem.preconditioner is not None
        decrease = self._compute_gap(start.gradient)
        coef = problem.preconditioner.whitening_matrix @ phi[problem.intercept :]
        rounding_loss = FLOAT32_PREDICTION_ERROR**2 * (decrease + problem.curvature * (coef**2).sum(0) / 2)
        if not (rounding_loss <= LARGE_PROBLEM_TOL[torch.float32] / 4 * (start.loss - decrease)).all():
            return None
        engine = self.engine.create_for_problem(problem.with_dtype(torch.float32), phi.shape[1])
        loss, gradient = engine.compute_gradient(phi)
        if not (np.isfinite(loss.sum() + gradient.sum()) and (loss > MIN_FLOAT32_LOSS).all()):
            return None
        return loss, gradient, (np.sqrt(self._compute_gap(gradient)) + np.sqrt(rounding_loss)) ** 2

    def _measure_by_moments(self, start: QuadraticState) -> tuple[ndarray, ndarray, ndarray] | None:
        """Return the same as `_measure_in_float32` without a pass, which with many targets costs twice the moments.

        The gradient is then only the effect of the moments' rounding error. Return None unless that is negligible.
        """
        problem, phi = self.problem, to_host(self.engine.theta)
        assert start.gradient is not None and problem.preconditioner is not None
        matrix, curvature = problem.preconditioner.whitening_matrix, problem.curvature
        coef = problem.preconditioner.multiply_whitening(phi[problem.intercept :])  # on the standardized features
        loss = start.loss + (start.gradient * phi).sum(0) / 2
        gradient_error = MOMENT_ERROR * (abs(coef).sum(0) + np.sqrt(2 * start.loss / curvature))  # of each component
        gap = curvature / 2 * gradient_error**2 * (1 + len(matrix) * np.vdot(matrix, matrix))
        is_loss_accurate = start.loss + curvature / 2 * (coef**2).sum(0) <= MAX_LOSS_CANCELLATION * loss
        if not (is_loss_accurate & (gap <= self._get_relative_tolerance() * loss)).all():
            return None
        return loss, np.zeros_like(phi), gap

    def _precondition_gradient(self, gradient: ndarray) -> ndarray:
        """Return curvature·H⁻¹·gradient."""
        if self.get_whitening_matrix is None:
            return divide_by_hessian_diagonal(self.problem, gradient)
        matrix, first_coef = self.get_whitening_matrix(), int(self.problem.intercept)
        return np.concatenate([gradient[:first_coef], matrix @ (matrix.T @ gradient[first_coef:])])

    def _get_relative_tolerance(self) -> float:
        if self.tol:
            return self.tol / 2
        if self.allows_moments:  # that bound is far above the actual gap, so it cannot show float64's precision
            return LARGE_PROBLEM_TOL[torch.float32]
        return LARGE_PROBLEM_TOL[self.problem.dataset.dtype] if self._is_large() else SMALL_PROBLEM_TOL

    def _is_large(self) -> bool:
        return self.problem.dataset.n_samples * self.problem.n_params > LARGE_PROBLEM_VALUES
