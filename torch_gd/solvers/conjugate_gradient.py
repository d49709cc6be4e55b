"""The conjugate gradient method (Hestenes and Stiefel) for a quadratic loss on standardized features.

A small gradient proves little on an ill-conditioned problem. The solver therefore continues until the gradient bounds
the optimality gap even for the smallest possible eigenvalue, or until it is only rounding error. The bound on that
eigenvalue comes from an `EigenvalueProbe` that shares the passes, from the l2 penalty, or from the data's precision.

The gradient is updated by the recurrence and measured only occasionally, so that rounding error in the residuals
cannot mask a direction of low curvature. If the Hessian is singular, no step removes the gradient's rounding error in
the null space, and the iteration would follow it without bound. So a step that rounding error could explain is first
checked against the objective.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.engines.base import Engine
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS, round_up_to_power_of_two
from torch_gd.solvers.base import StepContext
from torch_gd.solvers.certified import LARGE_PROBLEM_VALUES, BestIterate, CertifiedSolver
from torch_gd.solvers.eigenvalue_probe import EigenvalueProbe, search_exact_line
from torch_gd.solvers.newton import (
    LARGE_PROBLEM_TOL,
    LossAndGradient,
    QuadraticState,
    build_step_trajectory,
    divide_by_hessian_diagonal,
    measure_gradient,
)
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

DEFAULT_TOL = 1e-9
MIN_UPDATED_GRADIENT = 1e-11  # relative to the last measured gradient: the recurrence is trusted down to this
GRADIENT_ROUNDING = 8 * EPS  # relative to the largest gradient that the residuals could cause
MIN_UPDATED_LOSS = 1e-6  # relative to the last measured loss: a smaller updated loss has lost its digits
EXACT_FIT_LOSS = 1e-26  # relative to the loss of residuals as large as the predictions
ROUNDING_LOSS = (8 * EPS) ** 2  # on the same scale; a float64 exact fit continues to it while its loss decreases
MIN_TRIAL_EPOCHS = 4  # before the rate of convergence is assessed
MIN_RELATIVE_EIGENVALUE = 1e-4  # a probe that cannot rule out a smaller eigenvalue is discarded
PROBE_BOUND_FACTOR = 10  # a probe's bound is at least this many times the true gap

# Hessian-vector products in float32.
MIN_FLOAT32_GRADIENT = 5e-7  # relative to the initial gradient: they are accurate down to this
MAX_FLOAT32_OFFSET = 100.0  # of a feature's mean, in standard deviations
MAX_FLOAT32_SCALE = 1e12  # of a feature's standard deviation, and of its inverse


@dataclass(frozen=True, kw_only=True, eq=False)
class ConjugateGradientState(QuadraticState):
    """`loss` and `gradient` follow the recurrence. A restart replaces the direction by the measured gradient."""

    direction: ndarray | None = None
    best: BestIterate
    measured_loss: ndarray  # at the last measurement
    restart_gradient_norm: ndarray  # at the last restart
    decrease_since_restart: ndarray  # of the loss
    initial_log_gradient: float = np.nan  # the log of the relative gradient norm after the first step
    probe: EigenvalueProbe | None
    uses_float32: bool  # for Hessian-vector products
    min_float32_gradient: ndarray  # the gradient norm at which those change to float64


class ConjugateGradient(CertifiedSolver[ConjugateGradientState]):
    """One pass over the data per step.

    Args:
        engine: holds φ and computes gradients.
        tol: the relative optimality gap at which to stop.
        known_at_zero: the loss and the gradient at φ = 0, if preconditioning has measured them.
        whitening_cost: in passes. If given, the solver abandons a problem on which whitening is cheaper or needed.
    """

    def __init__(
        self,
        engine: Engine,
        tol: float | None,
        known_at_zero: LossAndGradient | None = None,
        whitening_cost: float | None = None,
    ) -> None:
        super().__init__(engine, tol)
        self.known_at_zero, self.whitening_cost = known_at_zero, whitening_cost
        self.is_memory_bound = _is_memory_bound(self.problem)
        self.has_strong_penalty = _has_strong_penalty(self.problem)
        self.initial_probe = (
            _create_probe(self.problem) if self.is_memory_bound and not self.has_strong_penalty else None
        )

    def init_state(self) -> ConjugateGradientState:
        zeros = np.zeros(self.engine.theta.shape[1])
        return ConjugateGradientState(
            loss=zeros + np.nan,
            gap=zeros + np.nan,
            stalled_mask=zeros.astype(bool),
            best=BestIterate.create_empty(self.engine.theta.shape),
            measured_loss=zeros + np.inf,
            restart_gradient_norm=zeros + np.inf,
            decrease_since_restart=zeros,
            probe=self.initial_probe,
            uses_float32=self._bounds_eigenvalues(self.initial_probe) and _suits_float32(self.problem),
            min_float32_gradient=zeros,
        )

    def load_state(self, values: dict[str, Any]) -> ConjugateGradientState:
        state = super().load_state(values)
        return replace(state, best=BestIterate(*state.best), probe=state.probe and EigenvalueProbe(*state.probe))

    def step(self, state: ConjugateGradientState, context: StepContext) -> tuple[ConjugateGradientState, Trajectory]:
        if state.gradient is None:
            loss, gradient = measure_gradient(self.engine, self.known_at_zero)
            state = replace(state, loss=loss, gradient=gradient, measured_loss=loss)
        assert state.gradient is not None
        start, start_phi, gradient = state, to_host(self.engine.theta), state.gradient
        scaled_gradient = divide_by_hessian_diagonal(self.problem, gradient)
        direction = (scaled_gradient if state.direction is None else state.direction) * ~state.stalled_mask
        half_curvature, hessian_product, probe = self._multiply_by_hessian(state, direction)
        null_mask = self._detect_null_direction(state, direction, half_curvature)
        lr, new_gradient = search_exact_line(gradient, direction, half_curvature * ~null_mask, hessian_product)
        new_scaled_gradient = divide_by_hessian_diagonal(self.problem, new_gradient)
        momentum = np.vecdot(new_gradient.T, new_scaled_gradient.T) / np.vecdot(gradient.T, scaled_gradient.T)
        self.engine.step(direction * lr, 1.0)
        decrease = lr * (gradient * direction).sum(0) / 2
        min_float32_gradient = MIN_FLOAT32_GRADIENT * np.linalg.norm(gradient, axis=0)
        state = replace(
            state,
            loss=state.loss - decrease,
            gradient=new_gradient,
            direction=new_scaled_gradient + np.nan_to_num(momentum) * direction,
            decrease_since_restart=state.decrease_since_restart + decrease,
            probe=probe,
            min_float32_gradient=np.fmax(state.min_float32_gradient, min_float32_gradient),
        )
        state = self._check_progress(self._verify_gradient(state, null_mask))
        state = replace(state, epoch=state.epoch + 1, step=state.step + 1)

        trajectory = build_step_trajectory(start, state, (start_phi, to_host(self.engine.theta)), float(lr.mean()))
        if state.epoch >= context.last_epoch and not state.is_finished and np.isfinite(state.best.loss).all():
            # The run ends on an updated loss, which cannot show that the objective has increased.
            measured_loss = self.engine.compute_losses(trajectory.phi[-1:])[0]
            best, worse_mask = state.best.merge_iterate(self.problem, trajectory.phi[-1], measured_loss)
            trajectory.phi[-1], trajectory.loss[-1] = best.phi, np.where(worse_mask, best.loss, state.loss)
        return state, trajectory

    def describe_steps(self, state: ConjugateGradientState) -> str:
        return "conjugate gradient steps"

    @cached_property
    def _zero_target_problem(self) -> Problem:
        """Its gradient at v is Hv, and its loss is ½vᵀHv."""
        return self.problem.with_zero_target()

    def _bounds_eigenvalues(self, probe: EigenvalueProbe | None) -> bool:
        """Return whether the passes are memory-bound, and `probe` or the penalty excludes small eigenvalues."""
        return self.is_memory_bound and (probe is not None or self.has_strong_penalty)

    def _multiply_by_hessian(
        self, state: ConjugateGradientState, direction: ndarray
    ) -> tuple[ndarray, ndarray, EigenvalueProbe | None]:
        """Return ½vᵀHv and Hv for v = `direction`, and the probe after a step that shares the same pass."""
        probe, n_targets = state.probe, direction.shape[1]
        vectors = direction if probe is None or probe.is_proven else np.c_[direction, probe.direction]
        problem, scale = self._zero_target_problem, np.ones(vectors.shape[1])
        if state.uses_float32:
            problem = problem.with_dtype(torch.float32)
            scale = round_up_to_power_of_two(np.abs(vectors, order="F").max(0))
        engine = self.engine.create_for_problem(problem, vectors.shape[1])
        half_curvature, product = engine.compute_gradient(vectors / scale)
        half_curvature, product = half_curvature * scale * scale, product * scale
        if probe is not None and not probe.is_proven:
            probe = probe.apply_step(half_curvature[n_targets:], product[:, n_targets:])
            if not MIN_RELATIVE_EIGENVALUE * problem.curvature < probe.min_eigenvalue < np.inf:
                probe = None
        return half_curvature[:n_targets], product[:, :n_targets], probe

    def _detect_null_direction(
        self, state: ConjugateGradientState, direction: ndarray, half_curvature: ndarray
    ) -> ndarray:
        """Return the mask of the targets whose derivative along `direction` is only the gradient's rounding error.

        That error depends on the row order. A central difference of the objective does not contain it, is exact for
        a quadratic, and gains precision as the curvature decreases, because its step can be longer.
        """
        assert state.gradient is not None
        curvature, scale = self.problem.curvature, self._compute_gradient_scale(state)
        length, derivative = np.linalg.norm(direction, axis=0), (state.gradient * direction).sum(0)
        suspect_mask = (
            (2 * half_curvature < MIN_RELATIVE_EIGENVALUE * curvature * length**2)
            & (derivative <= (MIN_UPDATED_GRADIENT + EPS * self.problem.dataset.n_samples) * scale * length)
            # The rounding error of the residuals explains a smaller derivative, and lies outside the null space.
            & (derivative > GRADIENT_ROUNDING * scale * np.sqrt(2 * half_curvature / curvature))
        )
        if not suspect_mask.any():
            return suspect_mask
        step_size = np.sqrt(abs(state.loss) / np.maximum(half_curvature, EPS * curvature * length**2))
        phi, offset = to_host(self.engine.theta), np.where(suspect_mask, step_size * direction, 0)
        forward_loss, backward_loss = self.engine.compute_losses(np.stack([phi + offset, phi - offset]))
        measured_derivative = (forward_loss - backward_loss) / (2 * step_size)
        min_derivative = np.minimum(derivative / 2, self._compute_gradient_floor(state) * length)
        return suspect_mask & ~(measured_derivative > min_derivative)

    def _verify_gradient(self, state: ConjugateGradientState, null_mask: ndarray) -> ConjugateGradientState:
        """When the recurrence is exhausted, measure the gradient, and restart from it or finish.

        The rounding error of large terms may exceed the gradient along a direction of low curvature. It only shifts
        the optimum slightly, so the steps remove it like any other gradient. A target is finished when a restart that
        reached that level has gained nothing.
        """
        assert state.gradient is not None and state.direction is not None
        curvature, scale = self.problem.curvature, self._compute_gradient_scale(state)
        updated_norm = np.linalg.norm(state.gradient, axis=0)
        floor = np.where(null_mask, np.inf, self._compute_gradient_floor(state))
        min_norm = np.maximum(floor, MIN_UPDATED_GRADIENT * np.minimum(state.restart_gradient_norm, scale))
        restart_mask = state.stalled_mask | (updated_norm <= min_norm) | self._is_within_tolerance(state)
        is_loss_stale = (~state.stalled_mask & (state.loss <= MIN_UPDATED_LOSS * state.measured_loss)).any()
        ends_float32 = state.uses_float32 and (
            not self._bounds_eigenvalues(state.probe) or (updated_norm <= state.min_float32_gradient).all()
        )
        if not (restart_mask.all() or is_loss_stale or ends_float32):
            return state

        loss, gradient = measure_gradient(self.engine)
        is_improving = (loss < state.measured_loss / 4) & (self.problem.dataset.dtype == torch.float64)
        exact_mask = loss <= np.where(is_improving, ROUNDING_LOSS, EXACT_FIT_LOSS) * scale**2 / curvature
        scaled_gradient = divide_by_hessian_diagonal(self.problem, gradient)
        direction = np.where(restart_mask | state.uses_float32, scaled_gradient, state.direction)
        if state.uses_float32:  # stalling in float32 says nothing about float64
            restart_mask = np.zeros_like(restart_mask)
        state = replace(
            state, loss=loss, gradient=gradient, direction=direction, measured_loss=loss, uses_float32=False
        )

        norm, decrease = np.linalg.norm(gradient, axis=0), state.decrease_since_restart
        has_gained = decrease > np.maximum(DEFAULT_TOL / 4 * loss, (GRADIENT_ROUNDING * scale) ** 2 / curvature)
        is_rounding_error = (updated_norm <= floor) | (norm > state.restart_gradient_norm / 2)
        floor_mask = restart_mask & ~has_gained & ~state.stalled_mask & is_rounding_error
        gap_at_floor = np.where(norm <= MIN_UPDATED_GRADIENT * scale, decrease + norm**2 / curvature / 2, np.nan)
        bounded_mask = self._is_within_tolerance(state)
        bound = np.minimum(self._bound_gap_by_penalty_or_precision(state), self._bound_gap_by_probe(state))
        gap = np.select([exact_mask, bounded_mask, floor_mask], [loss, bound, gap_at_floor], state.gap)
        stalled_mask = state.stalled_mask | exact_mask | bounded_mask | floor_mask

        best, worse_mask = state.best.merge_iterate(self.problem, to_host(self.engine.theta), loss)
        if worse_mask.any():
            self.engine.move_to(best.phi)
            loss, gradient = measure_gradient(self.engine)
            stalled_mask, gap = stalled_mask | worse_mask, np.where(worse_mask, np.nan, gap)
        return replace(
            state,
            loss=loss,
            gradient=gradient,
            gap=gap,
            best=best,
            restart_gradient_norm=np.where(restart_mask, norm, state.restart_gradient_norm),
            decrease_since_restart=np.where(restart_mask, 0, decrease),
            stalled_mask=stalled_mask,
            is_finished=bool(stalled_mask.all()),
        )

    def _check_progress(self, state: ConjugateGradientState) -> ConjugateGradientState:
        """Abandon the problem if whitening is cheaper than the remaining steps, or needed for a bound on the gap."""
        if self.whitening_cost is None:
            return state
        assert state.gradient is not None
        relative_norm = np.linalg.norm(state.gradient, axis=0) / self._compute_gradient_scale(state)
        log_gradient = float(np.nanmax(np.log(relative_norm), initial=np.log(GRADIENT_ROUNDING)))
        if np.isnan(state.initial_log_gradient):
            state = replace(state, initial_log_gradient=log_gradient)
        # Only whitening can tell a small eigenvalue from the rounding error of X, unless a penalty bounds them all.
        is_unproven = state.probe is None or (state.is_finished and not state.probe.is_proven)
        is_ill_conditioned = self.initial_probe is not None and is_unproven and self.problem.decay is None
        if state.is_finished and not np.isnan(state.gap).any() and not is_ill_conditioned:
            return state

        final_gradient = GRADIENT_ROUNDING
        if self._bounds_eigenvalues(state.probe):
            final_gradient = np.sqrt(LARGE_PROBLEM_TOL[self.problem.dataset.dtype] * MIN_RELATIVE_EIGENVALUE)
        progress_per_epoch = (state.initial_log_gradient - log_gradient) / max(state.epoch, 1)
        is_slow = log_gradient - np.log(final_gradient) > progress_per_epoch * self.whitening_cost
        if state.is_finished or is_ill_conditioned or (state.epoch >= MIN_TRIAL_EPOCHS and is_slow):
            return replace(state, is_abandoned=True, is_finished=False, gap=np.full_like(state.gap, np.nan))
        return state

    def _compute_gradient_scale(self, state: ConjugateGradientState) -> ndarray:
        """Return the gradient norm that residuals as large as the terms of a prediction would cause."""
        curvature, phi = self.problem.curvature, to_host(self.engine.theta)
        return np.sqrt(curvature * (2 * abs(state.loss) + curvature * (phi**2).sum(0)))

    def _compute_gradient_floor(self, state: ConjugateGradientState) -> ndarray:
        """Return the smallest gradient norm that is distinguishable from 0."""
        return GRADIENT_ROUNDING * np.sqrt(2 * self.problem.curvature * abs(state.loss))

    def _bound_gap_by_penalty_or_precision(self, state: ConjugateGradientState) -> ndarray:
        """Every eigenvalue is at least the l2 strength, and a significant one exceeds the rounding error of X."""
        assert state.gradient is not None
        problem = self.problem
        min_eigenvalue = np.full((problem.n_params, 1), problem.curvature * torch.finfo(problem.dataset.dtype).eps ** 2)
        if problem.decay is not None:
            min_eigenvalue = np.maximum(min_eigenvalue, problem.decay)
        min_eigenvalue[: problem.intercept] = problem.curvature / 2
        return (state.gradient**2 / min_eigenvalue).sum(0) / 2

    def _bound_gap_by_probe(self, state: ConjugateGradientState) -> ndarray:
        assert state.gradient is not None
        if state.probe is None or not state.probe.is_proven:
            return np.full(len(state.loss), np.inf)
        return (state.gradient**2).sum(0) / state.probe.min_eigenvalue / 2

    def _is_within_tolerance(self, state: ConjugateGradientState) -> ndarray:
        probe_tol = self.tol or PROBE_BOUND_FACTOR * LARGE_PROBLEM_TOL[self.problem.dataset.dtype]
        within_mask = self._bound_gap_by_penalty_or_precision(state) <= (self.tol or DEFAULT_TOL) / 2 * state.loss
        return within_mask | (self._bound_gap_by_probe(state) <= probe_tol / 2 * state.loss)


def _is_memory_bound(problem: Problem) -> bool:
    """Return whether the data is large, tall, dense and preconditioned, so that more columns in a pass cost little."""
    dataset = problem.dataset
    is_large = dataset.n_samples > problem.n_params and dataset.n_samples * dataset.n_features > LARGE_PROBLEM_VALUES
    return is_large and dataset.matrix_type in DENSE_MATRIX_TYPES and problem.preconditioner is not None


def _has_strong_penalty(problem: Problem) -> bool:
    """Return whether the l2 penalty bounds every eigenvalue as well as a probe could."""
    min_decay = MIN_RELATIVE_EIGENVALUE * problem.curvature
    return problem.decay is not None and bool((problem.decay[problem.intercept :] >= min_decay).all())


def _create_probe(problem: Problem) -> EigenvalueProbe | None:
    """Return None if the targets have different Hessians."""
    assert problem.preconditioner is not None
    if problem.decay is not None and problem.decay.shape[1] > 1:
        return None
    return EigenvalueProbe.create(np.r_[[True] * problem.intercept, problem.preconditioner.scale > 0])


def _suits_float32(problem: Problem) -> bool:
    assert problem.preconditioner is not None
    shift, scale = problem.preconditioner.shift, problem.preconditioner.scale
    has_small_offsets = (abs(shift * scale) < MAX_FLOAT32_OFFSET).all()
    has_moderate_scales = (abs(np.log(scale[scale > 0])) < np.log(MAX_FLOAT32_SCALE)).all()
    is_plain_float32 = problem.dataset.dtype == torch.float32 and not problem.dataset.is_weighted
    return bool(is_plain_float32 and has_small_offsets and has_moderate_scales)
