"""The base of the single-target solvers for an objective that is not quadratic.

A non-smooth loss, or a Huber loss whose quadratic region is far narrower than the residuals, is solved by
continuation: through a sequence of Moreau-smoothed losses of increasing curvature, each warm-started from the last.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.engines.base import Engine
from torch_gd.model.elementwise import clip
from torch_gd.model.losses import Loss
from torch_gd.model.robust import compute_median_residual, estimate_curvature
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import EPS
from torch_gd.solvers.base import StepContext
from torch_gd.solvers.certified import LARGE_PROBLEM_VALUES, CertifiedSolver, CertifiedState
from torch_gd.solvers.line_search import Evaluation
from torch_gd.solvers.tolerance import compute_trimmed_loss, get_default_tolerance
from torch_gd.solvers.trajectory import Trajectory

NONSMOOTH_CURVATURE = 1e300  # stands for the infinite curvature of a non-smooth loss
INITIAL_SMOOTHING_FACTOR = 4.0  # times the secant curvature: about a third of the rows lie in the quadratic region
MIN_CURVATURE_GROWTH = 10.0  # from one smoothed loss to the next
MAX_CURVATURE_GROWTH = 1e4
STAGE_GAP_FRACTION = 0.1  # a smoothed loss is solved when its own gap is this fraction of the smoothing gap
# Multiples of the default tolerance at which a smooth problem stops, so that θ is accurate too.
LARGE_PROBLEM_TOL_FACTOR = 1e-3
SMALL_PROBLEM_TOL_FACTOR = 1e-13
MAX_STALLED_STEPS = 10  # with more steps without progress, rounding error has stopped the solver
# Without whitening, a small change of the predictions may be this many times longer in φ.
ILL_CONDITIONING_FACTOR = 1e4


@dataclass(frozen=True)
class SmoothingGap(Loss):
    """The excess of a loss over the tangent that its `SmoothedLoss` defines; 0 outside the quadratic region.

    The tangents add up to a lower bound on the loss at every θ, and that bound is constant at the smoothed optimum.
    The mean excess there is therefore a duality gap.
    """

    low: float
    high: float
    epsilon: float
    smoothing_curvature: float
    true_curvature: float

    @staticmethod
    def value(r: Any, low: float, high: float, epsilon: float, curvature: float, true_curvature: float) -> Any:
        excess = r - clip(r, -epsilon, epsilon)
        true_slope = clip(true_curvature * excess, low, high)
        smoothed_slope = clip(curvature * excess, low, high)
        return (true_slope - smoothed_slope) * (excess - (true_slope + smoothed_slope) / (2 * true_curvature))

    derivative = value  # never used: only the value matters


@dataclass(frozen=True, kw_only=True, eq=False)
class ContinuationState(CertifiedState):
    """The state for one target. `gap` is a float."""

    phi: ndarray  # (n_params,)
    evaluation: Evaluation | None = None  # of the smoothed objective at `phi`; None before the first pass
    smoothing_curvature: float = np.nan  # equals the loss's own curvature if there is no smoothing
    smoothing_gap: float = 0.0
    best_bound: float = np.inf  # on the gap of the current smoothed objective
    stalled_steps: int = 0
    typical_residual: float = np.nan
    reference_loss: float = np.nan  # the denominator of the relative gap

    @property
    def current(self) -> Evaluation:
        """`evaluation`, after the first pass."""
        assert self.evaluation is not None
        return self.evaluation


State = TypeVar("State", bound=ContinuationState)


class ContinuationSolver(CertifiedSolver[State]):
    """Handles smoothing and termination. A subclass implements `update_iterate` and `estimate_gap`.

    The iterate is in the state, and starts at `initial_phi`. The engine only evaluates gradients.
    """

    def __init__(self, engine: Engine, tol: float | None, initial_phi: ndarray) -> None:
        super().__init__(engine, tol)
        self.initial_phi = initial_phi
        self._engine_cache = (self.problem.loss.curvature, engine)  # for one smoothing curvature

    @abstractmethod
    def update_iterate(self, state: State) -> tuple[State, float, float]:
        """Return the state with a new `phi` and `evaluation`, the step size, and the approximate decrease."""

    @abstractmethod
    def estimate_gap(self, state: State) -> tuple[float, float]:
        """Return an estimate of the optimality gap of the smoothed objective, and an upper bound on it."""

    def finalize_iterate(self, state: State) -> State:
        """Return the state to report, once the solver has finished."""
        return state

    def load_state(self, values: dict[str, Any]) -> State:
        state = super().load_state(values)
        return replace(state, evaluation=state.evaluation and Evaluation(*state.evaluation))

    def step(self, state: State, context: StepContext) -> tuple[State, Trajectory]:
        start = state if state.evaluation is not None else self._evaluate_initial_point(state)
        state, step_size, decrease = self.update_iterate(start)
        if not state.is_abandoned:
            state = self._check_gap(self._measure_residuals(state), decrease)
            state = replace(state, epoch=state.epoch + 1, step=state.step + 1)

        # The trajectory holds the true objective, which is unknown while the loss is smoothed.
        points, epochs = (start, state), [start.epoch, state.epoch]
        phi = np.array([point.phi[:, None] for point in points])
        loss = np.array([[np.nan if self.is_smoothed(point) else point.current.loss] for point in points])
        norm = np.array([[np.linalg.norm(point.current.gradient)] for point in points])
        return state, Trajectory.create(epochs, epochs, phi, loss, [np.nan, step_size], norm)

    def is_smoothed(self, state: State) -> bool:
        """Return whether a smoothed loss replaces the true one."""
        return state.smoothing_curvature < self.problem.loss.curvature

    def estimate_local_curvature(self, state: State) -> float:
        """Return the curvature along a whitened feature, at the current residuals."""
        curvature = float(estimate_curvature(self.problem, np.array([state.typical_residual]))[0])
        return min(curvature, self.problem.loss_scale * state.smoothing_curvature)

    def evaluate_objective(self, state: State, phi: ndarray) -> Evaluation:
        """Evaluate the smoothed objective of `state` at `phi`, by one pass over the data."""
        if state.smoothing_curvature != self._engine_cache[0]:
            loss = (
                self.problem.loss.rounded(state.smoothing_curvature) if self.is_smoothed(state) else self.problem.loss
            )
            assert loss is not None
            engine = self.engine.create_for_problem(replace(self.problem, loss=loss))
            self._engine_cache = state.smoothing_curvature, engine
        value, gradient = self._engine_cache[1].compute_gradient(phi[:, None])
        return Evaluation(float(value[0]), gradient[:, 0])

    def _evaluate_initial_point(self, state: State) -> State:
        state = self._measure_residuals(state)
        state = self._set_smoothing(state, self._select_smoothing_curvature(state))
        if not np.isfinite(state.current.loss + state.current.gradient.sum()):
            raise NonFiniteError
        return state

    def _check_gap(self, state: State, decrease: float) -> State:
        """Bound the optimality gap, and then continue, reduce the smoothing, or finish."""
        loss, (estimate, bound) = self.problem.loss, self.estimate_gap(state)
        curvature = self.problem.loss_scale * min(state.smoothing_curvature, NONSMOOTH_CURVATURE)
        min_decrease = max(EPS * state.reference_loss, curvature * (4 * EPS * np.linalg.norm(state.phi)) ** 2)
        has_progressed = bound < state.best_bound / 2 or decrease > min_decrease
        stalled_steps = 0 if has_progressed else state.stalled_steps + 1
        state = replace(state, best_bound=min(state.best_bound, bound), stalled_steps=stalled_steps)
        is_stalled, target_gap = stalled_steps > MAX_STALLED_STEPS, self._compute_target_gap(state)

        is_stage_solved = estimate <= STAGE_GAP_FRACTION * state.smoothing_gap
        if self.is_smoothed(state) and (is_stalled or bound <= target_gap or is_stage_solved):
            state = replace(state, smoothing_gap=self._measure_smoothing_gap(state))
            is_stage_solved = estimate <= STAGE_GAP_FRACTION * state.smoothing_gap
            is_too_smooth = state.smoothing_gap > target_gap / 2 and (is_stalled or is_stage_solved)
            # A smooth true loss has a tighter certificate than its smoothed forms.
            tol = self.tol or get_default_tolerance(loss, is_batch=True)
            needs_true_loss = is_stalled and loss.curvature < np.inf and bound > tol * state.reference_loss
            if (is_too_smooth or needs_true_loss) and (next_state := self._reduce_smoothing(state)) is not None:
                return next_state

        gap = bound + state.smoothing_gap
        state = replace(state, gap=gap, is_finished=bool(is_stalled or gap <= target_gap))
        return self.finalize_iterate(state) if state.is_finished else state

    def _measure_residuals(self, state: State) -> State:
        """Update `typical_residual` and `reference_loss`."""
        problem, column = self.problem, state.phi[:, None]
        if problem.loss.quadratic:
            reference_loss = np.nan if state.evaluation is None else state.evaluation.loss
            residual = float(np.sqrt(2 * reference_loss / problem.curvature))
        else:
            exact_fit_residual = EPS * float(np.linalg.norm(state.phi)) or 1.0
            residual = float(compute_median_residual(problem, column)[0]) or exact_fit_residual
            reference_loss = float(compute_trimmed_loss(problem, column)[0])
        return replace(state, typical_residual=residual, reference_loss=reference_loss)

    def _compute_target_gap(self, state: State) -> float:
        problem, default_tol = self.problem, get_default_tolerance(self.problem.loss, is_batch=True)
        if self.tol or problem.loss.curvature == np.inf:
            return (self.tol or default_tol) / 4 * state.reference_loss
        is_small = problem.is_smooth and problem.dataset.n_samples * problem.n_params <= LARGE_PROBLEM_VALUES
        factor = SMALL_PROBLEM_TOL_FACTOR if is_small else LARGE_PROBLEM_TOL_FACTOR
        return default_tol * factor * state.reference_loss

    def _select_smoothing_curvature(self, state: State) -> float:
        """Return the smoothing that suits the current residuals, or the loss's own curvature if it needs none."""
        problem, loss = self.problem, self.problem.loss
        if loss.rounded(1.0) is None:
            return loss.curvature
        secant_curvature = float(estimate_curvature(problem, np.array([state.typical_residual]))[0])
        curvature = INITIAL_SMOOTHING_FACTOR * secant_curvature / problem.loss_scale
        return loss.curvature if MIN_CURVATURE_GROWTH * curvature >= loss.curvature else curvature

    def _reduce_smoothing(self, state: State) -> State | None:
        """Return the state for the next smoothed loss; None if rounding error exceeds its quadratic region."""
        loss, current = self.problem.loss, state.smoothing_curvature
        suggested = min(self._select_smoothing_curvature(state), MAX_CURVATURE_GROWTH * current)
        curvature = min(max(MIN_CURVATURE_GROWTH * current, suggested), loss.curvature)
        smoothed_loss = loss.rounded(curvature)
        assert smoothed_loss is not None
        if (smoothed_loss.high - smoothed_loss.low) / curvature < EPS * np.linalg.norm(state.phi):
            return None
        return self._set_smoothing(replace(state, best_bound=np.inf, stalled_steps=0, gap=np.nan), curvature)

    def _set_smoothing(self, state: State, curvature: float) -> State:
        state = replace(state, smoothing_curvature=curvature)
        evaluation = self.evaluate_objective(state, state.phi)
        return replace(state, evaluation=evaluation, smoothing_gap=self._measure_smoothing_gap(state))

    def _measure_smoothing_gap(self, state: State) -> float:
        loss = self.problem.loss
        smoothed = loss.rounded(state.smoothing_curvature) if self.is_smoothed(state) else None
        if smoothed is None:
            return 0.0
        true_curvature = min(loss.curvature, NONSMOOTH_CURVATURE)
        gap = SmoothingGap(smoothed.low, smoothed.high, smoothed.epsilon, smoothed.smoothing_curvature, true_curvature)
        return float(passes.compute_unpenalized_loss(replace(self.problem, loss=gap), state.phi[:, None])[0])
