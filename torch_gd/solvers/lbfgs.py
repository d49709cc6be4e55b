"""L-BFGS (Liu and Nocedal): gradient steps, corrected by the curvature that the recent steps have revealed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import Block
from torch_gd.preconditioning.whitening import COLUMNS_PER_PASS
from torch_gd.solvers.continuation import ILL_CONDITIONING_FACTOR, ContinuationSolver, ContinuationState
from torch_gd.solvers.lasso import JITTER
from torch_gd.solvers.line_search import search_line

# The number of stored curvature pairs depends on the size of φ.
MIN_PAIRS, MAX_PAIRS = 10, 100
MAX_PAIR_VALUES = 200_000
MIN_SQUARED_STEP = 1e-28  # relative to ‖φ‖²: a shorter step is rounding error
# On whitened features, the optimum is assumed to lie within this many Newton steps, and within a typical residual.
MAX_NEWTON_STEPS_TO_OPTIMUM = 1e3
# After this many steps on smoothed losses, the Hessian is measured periodically.
STEPS_BEFORE_HESSIAN = 60
HESSIAN_INTERVAL = 5
MAX_HESSIAN_PARAMS = 1000

CurvaturePairs = tuple[tuple[ndarray, ndarray], ...]  # recent changes of φ and of the gradient, oldest first


def add_curvature_pair(pairs: CurvaturePairs, phi: ndarray, step: ndarray, gradient_change: ndarray) -> CurvaturePairs:
    """Return `pairs` with a step at `phi`, unless it is rounding error. A failed step, of length 0, clears them."""
    if step @ gradient_change > 0 and step @ step > MIN_SQUARED_STEP * (phi @ phi):
        max_pairs = max(MIN_PAIRS, min(MAX_PAIRS, MAX_PAIR_VALUES // len(phi)))
        return (*pairs, (step, gradient_change))[-max_pairs:]
    return pairs if step.any() else ()


def apply_two_loop_recursion(
    pairs: CurvaturePairs, gradient: ndarray, apply_initial_inverse: Callable[[ndarray], ndarray]
) -> ndarray:
    """Return H⁻¹·gradient, where H is an initial estimate of the Hessian after a BFGS update for each pair."""
    vector, alphas = gradient, []
    for step, gradient_change in reversed(pairs):
        alphas.append(step @ vector / (step @ gradient_change))
        vector = vector - alphas[-1] * gradient_change
    vector = apply_initial_inverse(vector)
    for (step, gradient_change), alpha in zip(pairs, reversed(alphas), strict=True):
        vector = vector + (alpha - gradient_change @ vector / (step @ gradient_change)) * step
    return vector


@dataclass(frozen=True, kw_only=True, eq=False)
class LbfgsState(ContinuationState):
    """The curvature model."""

    curvature_pairs: CurvaturePairs = ()
    inverse_hessian: ndarray | None = None  # measured at a recent iterate; the pairs correct it


class Lbfgs(ContinuationSolver[LbfgsState]):
    """For one target with a smooth penalty, or none."""

    def init_state(self) -> LbfgsState:
        return LbfgsState(phi=self.initial_phi, gap=np.nan)

    def describe_steps(self, state: LbfgsState) -> str:
        return "L-BFGS steps"

    def update_iterate(self, state: LbfgsState) -> tuple[LbfgsState, float, float]:
        phi, start, step_number = state.phi, state.current, state.step + 1
        is_slow = self.is_smoothed(state) and step_number > STEPS_BEFORE_HESSIAN and len(phi) <= MAX_HESSIAN_PARAMS
        if is_slow and step_number % (HESSIAN_INTERVAL + len(phi) // COLUMNS_PER_PASS) == 0:
            state = replace(state, inverse_hessian=np.linalg.inv(self._measure_hessian(state)), curvature_pairs=())
        direction = -self._apply_inverse_hessian(state, start.gradient)
        step_size, end = search_line(lambda t: self.evaluate_objective(state, phi + t * direction), direction, start)

        step = step_size * direction
        pairs = add_curvature_pair(state.curvature_pairs, phi, step, end.gradient - start.gradient)
        decrease = float(-(start.gradient + end.gradient) @ step / 2)
        return replace(state, phi=phi + step, evaluation=end, curvature_pairs=pairs), step_size, decrease

    def estimate_gap(self, state: LbfgsState) -> tuple[float, float]:
        """By convexity, the gap is at most ‖gradient‖ times the distance to the optimum."""
        problem, (loss, gradient) = self.problem, state.current
        curvature, gradient_norm = self.estimate_local_curvature(state), float(np.linalg.norm(gradient))
        newton_step = self._apply_inverse_hessian(state, gradient)
        step_length = max(gradient_norm / curvature, float(np.linalg.norm(newton_step)))
        whitened_distance = min(MAX_NEWTON_STEPS_TO_OPTIMUM * step_length, state.typical_residual)
        distance = whitened_distance if problem.is_whitened else ILL_CONDITIONING_FACTOR * state.typical_residual
        bound = gradient_norm * distance
        if problem.decay is not None:  # the l2 penalty makes the objective strongly convex in the coefficients
            first_coef = int(problem.intercept)
            coef_bound = np.nansum(gradient[first_coef:] ** 2 / problem.decay[first_coef:, 0]) / 2
            bound = min(bound, coef_bound + abs(gradient[:first_coef]).sum() * whitened_distance)
        return max(gradient_norm**2 / curvature, float(gradient @ newton_step)) / 2, min(bound, loss)

    def _apply_inverse_hessian(self, state: LbfgsState, gradient: ndarray) -> ndarray:
        """Return an estimate of H⁻¹·gradient."""

        def apply_initial_inverse(vector: ndarray) -> ndarray:
            if state.inverse_hessian is not None:
                return state.inverse_hessian @ vector
            if not state.curvature_pairs:
                return vector / self.estimate_local_curvature(state)
            step, gradient_change = state.curvature_pairs[-1]
            return vector * (step @ gradient_change / (gradient_change @ gradient_change))

        return apply_two_loop_recursion(state.curvature_pairs, gradient, apply_initial_inverse)

    def _measure_hessian(self, state: LbfgsState) -> ndarray:
        """Return the Hessian of the smoothed loss, with the rows near its quadratic region counted in part.

        Only the few rows inside that region have any curvature, but one step may move nearby rows into it.
        """
        problem, loss = self.problem, self.problem.loss.rounded(state.smoothing_curvature)
        assert loss is not None
        phi, curvature = problem.to_tensor(state.phi[:, None]), loss.smoothing_curvature

        def weight_by_proximity(block: Block) -> Block:
            Z, y, weight = problem.build_design(block)
            residual = (Z @ phi - y)[:, 0]
            slope = curvature * (residual - residual.clamp(-loss.epsilon, loss.epsilon))
            distance = (slope - slope.clamp(loss.low, loss.high)).abs()
            distance = distance + curvature * (loss.epsilon - residual.abs()).clamp(min=0)
            proximity = 1 / (1 + distance / (loss.high - loss.low)) ** 2
            return block._replace(weight=(proximity if weight is None else proximity * weight).to(block.y.dtype))

        gram = passes.compute_gram(replace(problem, dataset=problem.dataset.map_blocks(weight_by_proximity)))
        hessian = problem.loss_scale * curvature * gram
        ridge = 0 if problem.decay is None else problem.decay[:, 0]
        return hessian + np.diag(ridge + JITTER * hessian.trace() * np.ones(len(hessian)))
