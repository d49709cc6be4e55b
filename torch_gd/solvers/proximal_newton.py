"""The proximal Newton method (Lee, Sun and Saunders) for the elastic net, on a working set.

Each step minimizes the penalty plus a quadratic model of the loss over the working set: the nonzero coefficients,
and those that violate the optimality conditions the most.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import Block
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS
from torch_gd.solvers.continuation import MAX_STALLED_STEPS, ContinuationState
from torch_gd.solvers.lasso import JITTER, compute_subgradient, solve_lasso
from torch_gd.solvers.line_search import make_l1_derivative, search_line
from torch_gd.solvers.proximal import GRADIENT_ROUNDING, ProximalSolver
from torch_gd.system.limits import get_limits

MAX_FULL_WORKING_SET = 512  # up to this many parameters, the working set on tall data is all of them
MIN_WORKING_SET = 100  # otherwise it has at least this size, and twice the number of nonzero coefficients
MAX_GRAM_FLOPS = 3e10  # for the working set's Gram matrix
MAX_SUPPORT_FRACTION = 0.8  # of the largest working set: a larger support leaves too little capacity for new columns
REFINEMENT_STEPS = 3
DIFFERENCE_STEP = 8 * EPS  # relative to the predictions: the step of the central difference for ρ″
MAX_CACHED_EIGENVALUES = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class ProximalNewtonState(ContinuationState):
    """The working set and the quadratic model on it."""

    working_set: ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # indices into φ
    gram: ndarray = field(default_factory=lambda: np.empty((0, 0)))
    hessian: ndarray = field(default_factory=lambda: np.empty((0, 0)))  # exact for a quadratic loss, else from BFGS


class ProximalNewton(ProximalSolver[ProximalNewtonState]):
    """Abandons the problem if the working set becomes too large for its Gram matrix."""

    def init_state(self) -> ProximalNewtonState:
        return ProximalNewtonState(phi=self.initial_phi, gap=np.nan)

    def warm_start(self, state: ProximalNewtonState, previous_problem: Problem) -> ProximalNewtonState:
        initial_state = super().warm_start(state, previous_problem)
        return replace(initial_state, working_set=state.working_set, gram=state.gram, hessian=state.hessian)

    def describe_steps(self, state: ProximalNewtonState) -> str:
        return "proximal Newton steps on a working set"

    def update_iterate(self, state: ProximalNewtonState) -> tuple[ProximalNewtonState, float, float]:
        state = self._update_working_set(state)
        if state.is_abandoned:
            return state, 0.0, 0.0
        start_phi, start, indices, l1 = state.phi, state.current, state.working_set, self.l1
        model_optimum = start_phi.copy()
        model_optimum[indices] = solve_lasso(state.hessian, start.gradient[indices], start_phi[indices], l1[indices])
        direction = model_optimum - start_phi

        def get_iterate(step_size: float) -> ndarray:
            return model_optimum if step_size == 1 else start_phi + step_size * direction

        if self.problem.loss.quadratic:  # the model is exact
            step_size, end, hessian = 1.0, self.evaluate_objective(state, model_optimum), state.hessian
        else:
            step_size, end = search_line(
                lambda t: self.evaluate_objective(state, start_phi + t * direction),
                direction,
                start,
                make_l1_derivative(start_phi, direction, l1),
            )
            gradient_change = end.gradient - start.gradient
            hessian = self._apply_bfgs_update(state, step_size * direction[indices], gradient_change[indices])
        phi = get_iterate(step_size)
        smooth_decrease = -(start.gradient + end.gradient) @ (phi - start_phi) / 2
        decrease = float(smooth_decrease - l1 @ (abs(phi) - abs(start_phi)))
        return replace(state, phi=phi, evaluation=end, hessian=hessian), step_size, decrease

    def _update_working_set(self, state: ProximalNewtonState) -> ProximalNewtonState:
        """Select a new working set if a coefficient outside the current one violates the optimality conditions."""
        problem, n_params, n_samples = self.problem, self.problem.n_params, self.problem.dataset.n_samples
        priority = np.where(state.phi != 0, np.inf, abs(state.current.gradient) / np.maximum(self.l1, 1e-300))
        priority[: problem.intercept] = np.inf
        if len(state.working_set) and np.delete(priority, state.working_set).max(initial=0) <= 1:
            return state

        support_size = int(np.isinf(priority).sum())
        max_size = min(get_limits().max_working_set, max(MIN_WORKING_SET, int(np.sqrt(MAX_GRAM_FLOPS / n_samples))))
        size = min(max(2 * support_size, MIN_WORKING_SET), max_size, n_params)
        if n_params <= min(MAX_FULL_WORKING_SET, n_samples):
            size = n_params
        if support_size > MAX_SUPPORT_FRACTION * max_size and size < n_params:
            return replace(state, is_abandoned=True)
        working_set = np.sort(np.argpartition(-priority, size - 1)[:size])
        gram = passes.compute_gram(problem if size == n_params else _select_components(problem, working_set))
        state = replace(state, working_set=working_set, gram=gram)
        return replace(state, hessian=self._build_initial_hessian(state))

    def _build_initial_hessian(self, state: ProximalNewtonState) -> ndarray:
        return self.estimate_local_curvature(state) * state.gram + np.diag(self.l2[state.working_set])

    def _apply_bfgs_update(self, state: ProximalNewtonState, step: ndarray, gradient_change: ndarray) -> ndarray:
        """Return the updated Hessian. Powell's damping keeps it positive definite where the loss is linear."""
        predicted_change = state.hessian @ step
        predicted_curvature = step @ predicted_change
        if not predicted_curvature > 0:
            return self._build_initial_hessian(state)
        if step @ gradient_change < predicted_curvature / 5:
            damping = 0.8 * predicted_curvature / (predicted_curvature - step @ gradient_change)
            gradient_change = damping * gradient_change + (1 - damping) * predicted_change
        hessian = state.hessian - np.outer(predicted_change, predicted_change) / predicted_curvature
        return hessian + np.outer(gradient_change, gradient_change) / (step @ gradient_change)

    def bound_gap(
        self, state: ProximalNewtonState, phi: ndarray, gradient: ndarray, violation: ndarray, gradient_error: float
    ) -> float:
        bound = super().bound_gap(state, phi, gradient, violation, gradient_error)
        if self.problem.loss.quadratic or np.delete(violation, state.working_set).any():
            return bound
        gradient_bound = np.maximum(abs(violation), gradient_error)
        return min(bound, self.bound_decrease(state, np.ones(len(phi), bool), gradient_bound))

    @cached_property
    def _eigenvalue_cache(self) -> dict[tuple[bytes, float], float]:
        """By component indices and curvature. Most steps ask about the same components."""
        return {}

    def compute_min_eigenvalue(self, state: ProximalNewtonState, component_mask: ndarray) -> float:
        mask = component_mask[state.working_set] & (state.gram.diagonal() > 0)
        if not mask.any():
            return 1.0
        indices, curvature = state.working_set[mask], self.estimate_local_curvature(state)
        cache, key = self._eigenvalue_cache, (indices.tobytes(), curvature)
        if key not in cache:
            if len(cache) >= MAX_CACHED_EIGENVALUES:
                cache.clear()
            matrix = state.gram[np.ix_(mask, mask)] + np.diag(self.l2[indices] / curvature)
            cache[key] = float(np.linalg.eigvalsh(matrix)[0])
        return cache[key]

    def refine_gap_bound(self, state: ProximalNewtonState, bound: float) -> float:
        """Tighten `bound` by iterative refinement, if the precision of φ keeps the gradient large.

        Newton steps on the support solve for a correction, with the residuals at φ as targets. The correction is
        never added to φ for a prediction, so it can be smaller than φ's last digit. The gap at φ is at most the gap
        at the corrected point plus the decrease on the way, which convexity bounds.
        """
        if state.stalled_steps not in (1, MAX_STALLED_STEPS):
            return bound
        phi, l1, l2 = state.phi, self.l1, self.l2
        problem = _build_residual_problem(self.problem, phi)
        engine, hessian = self.engine.create_for_problem(problem), self._measure_hessian(state, problem)
        support_mask = ((phi != 0) | (l1 == 0))[state.working_set]
        support = state.working_set[support_mask]
        inverse = np.linalg.pinv(hessian[np.ix_(support_mask, support_mask)], JITTER, hermitian=True)
        gradient_error = GRADIENT_ROUNDING * self.estimate_local_curvature(state) * state.typical_residual
        correction = np.zeros_like(phi)
        initial_subgradient = engine.compute_gradient(correction[:, None])[1][:, 0] + l2 * phi + l1 * np.sign(phi)
        violation = initial_subgradient
        for _ in range(REFINEMENT_STEPS):
            correction[support] -= inverse @ violation[support]
            corrected = phi + correction
            gradient = engine.compute_gradient(correction[:, None])[1][:, 0] + l2 * corrected
            violation = compute_subgradient(corrected, gradient, l1)
            decrease = abs(float(initial_subgradient @ correction))
            bound = min(bound, decrease + self.bound_gap(state, corrected, gradient, violation, gradient_error))
        return bound

    def _measure_hessian(self, state: ProximalNewtonState, problem: Problem) -> ndarray:
        """Return the Hessian on the working set, with the ridge term, of the residual `problem` at 0."""
        if problem.loss.quadratic:
            return state.hessian
        step = DIFFERENCE_STEP * (float(np.linalg.norm(state.phi)) + state.typical_residual)

        def weight_by_curvature(block: Block) -> Block:
            _, y, weight = problem.cast_block(block)
            upper, lower = (
                problem.loss.compute_weighted_derivatives(y.new_full((len(y),), prediction), y[:, 0], weight)
                for prediction in (step, -step)
            )
            return block._replace(weight=(upper - lower).clamp(min=0) / (2 * step))

        weighted_problem = replace(problem, dataset=problem.dataset.map_blocks(weight_by_curvature))
        gram = passes.compute_gram(_select_components(weighted_problem, state.working_set))
        return problem.loss_scale * gram + np.diag(self.l2[state.working_set])


def _select_components(problem: Problem, indices: ndarray) -> Problem:
    """Return the unpenalized problem on these components of φ, which include the intercept."""
    columns = indices[problem.intercept :] - problem.intercept
    device_columns, preconditioner = problem.to_tensor(columns), problem.preconditioner
    dataset = problem.dataset.map_blocks(
        lambda block: block._replace(X=DenseMatrix(block.X.select_columns(device_columns)))
    )
    if preconditioner is not None:
        preconditioner = Preconditioner(preconditioner.shift[columns], preconditioner.scale[columns])
    return replace(problem, dataset=dataset, preconditioner=preconditioner, penalty=None)


def _build_residual_problem(problem: Problem, phi: ndarray) -> Problem:
    """Return the unpenalized problem with y − Zφ as its target."""
    device_phi = problem.to_tensor(phi[:, None])

    def subtract_predictions(block: Block) -> Block:
        Z, y, _ = problem.build_design(block)
        return block._replace(y=y - Z @ device_phi)

    return replace(problem, dataset=problem.dataset.map_blocks(subtract_predictions), penalty=None)
