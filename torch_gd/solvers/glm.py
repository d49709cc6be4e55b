"""The batch solver for generalized linear models: Newton steps where the Hessian is cheap, and otherwise L-BFGS.

With l1 they become proximal Newton steps on a working set, and OWL-QN (Andrew and Gao). φ is flattened as in
`glm_hessian`, so that softmax is one problem in all of its columns.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_gd.engines.base import Engine
from torch_gd.model.null_model import estimate_mean_curvature, estimate_null_curvature, estimate_null_phi
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import EPS, EPS32
from torch_gd.solvers.base import StepContext
from torch_gd.solvers.certified import CertifiedSolver, CertifiedState
from torch_gd.solvers.glm_certificate import GlmCertificate
from torch_gd.solvers.glm_hessian import compute_hessian, estimate_hessian_cost, solve_factorized
from torch_gd.solvers.glm_preconditioner import SubspaceHessian, measure_subspace_hessian
from torch_gd.solvers.glm_separation import separates_all_rows, separates_one_class
from torch_gd.solvers.lasso import compute_subgradient, factorize_with_jitter, solve_lasso
from torch_gd.solvers.lbfgs import CurvaturePairs, add_curvature_pair, apply_two_loop_recursion
from torch_gd.solvers.line_search import MAX_TRIALS, Evaluation, make_l1_derivative, search_line
from torch_gd.solvers.tolerance import compute_glm_reference_loss, get_default_tolerance
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.limits import get_limits

HESSIAN_AMORTIZATION = 3  # a Hessian is measured once the passes since the last have taken this many times as long
L1_HESSIAN_AMORTIZATION = 0.5  # without whitening, first-order steps gain less
MAX_NEWTON_COMPONENTS = 1500
MAX_SUBSPACE_PASSES = 3  # the cost up to which a `SubspaceHessian` saves time
MIN_WORKING_SET = 30  # rows of φ; otherwise twice the number of those with a nonzero coefficient
PRECISE_TOLERANCE = 1e-20  # where Newton steps are cheap, they continue to this relative gap, so that θ is accurate
MAX_STALLED_STEPS = 5
MIN_DECREASE = 1e-13  # relative to the loss; rounding errors in the gradient can imitate a smaller one
MIN_FLOAT32_DECREASE = 1e-7
# Without a proof, the gap is taken to be below its estimate times this, and below the last decrease divided by this.
UNPROVEN_GAP_FACTOR = 10

# First-order steps approach an infimum slowly, so below this relative decrease they periodically test for separation.
SLOW_DECREASE = 1e-5
SEPARATION_CHECK_INTERVAL = 20  # steps


@dataclass(frozen=True, kw_only=True, eq=False)
class GlmState(CertifiedState):
    """`gap` is a float, which is infinite if the objective has no minimizer."""

    phi: ndarray  # (n_params·k,)
    column_count: int  # k
    evaluation: Evaluation | None = None  # at `phi`; None before the first pass
    is_approximate: bool = False  # whether the passes are in float32
    curvature_pairs: CurvaturePairs = ()
    working_set: ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the components of `hessian`
    hessian: ndarray | None = None  # from a recent iterate: with l1 the matrix, and otherwise its Cholesky factor
    hessian_age: int = 0  # in steps
    subspace_hessian: SubspaceHessian | None = None  # used without `hessian`
    best_estimate: float = np.inf  # of the gap, updated each time that it halves
    next_check: float = np.inf  # the estimate at which to try the certificate again
    stalled_steps: int = 0

    @property
    def current(self) -> Evaluation:
        """`evaluation`, after the first pass."""
        assert self.evaluation is not None
        return self.evaluation

    @property
    def gradient(self) -> ndarray:
        """Of the smooth part of the objective, of shape (n_params, k)."""
        return self.current.gradient.reshape(-1, self.column_count)


class GlmSolver(CertifiedSolver[GlmState]):
    """For one target. From φ = 0, it starts at the intercept-only model.

    A softmax pass is compute-bound, so on well-conditioned float32 data it runs in float32 while that makes progress.
    The certificate always rests on a float64 pass.
    """

    def __init__(
        self, engine: Engine, tol: float | None, initial_phi: ndarray, is_well_conditioned_float32: bool = False
    ) -> None:
        super().__init__(engine, tol)
        problem = self.problem
        self.shape = problem.n_params, problem.n_outputs
        self.initial_phi = initial_phi.ravel()
        self.needs_proof = True  # a regularization path needs only an estimate of the gap
        self.allows_float32 = is_well_conditioned_float32 and problem.loss.couples_columns
        strengths = getattr(problem.penalty, "l1", None), problem.decay
        self.l1, self.l2 = (np.broadcast_to(0.0 if s is None else s, self.shape).ravel() for s in strengths)

    def init_state(self) -> GlmState:
        return GlmState(
            phi=self.initial_phi, column_count=self.shape[1], gap=np.nan, is_approximate=self.allows_float32
        )

    def load_state(self, values: dict[str, Any]) -> GlmState:
        state = super().load_state(values)
        return replace(
            state,
            evaluation=state.evaluation and Evaluation(*state.evaluation),
            subspace_hessian=state.subspace_hessian and SubspaceHessian(*state.subspace_hessian),
        )

    def warm_start(self, state: GlmState, previous_problem: Problem) -> GlmState:
        model = {name: getattr(state, name) for name in ("working_set", "hessian", "hessian_age", "curvature_pairs")}
        return replace(self.init_state(), **model)

    def get_optimality_gap(self, state: GlmState) -> ndarray:
        return np.full(self.shape[1], state.gap / self.shape[1])

    def describe_steps(self, state: GlmState) -> str:
        if self.problem.is_smooth:
            return "L-BFGS steps" if state.hessian is None else "Newton and L-BFGS steps"
        return "OWL-QN steps" if state.hessian is None else "proximal Newton steps on a working set"

    def step(self, state: GlmState, context: StepContext) -> tuple[GlmState, Trajectory]:
        start = state if state.evaluation is not None else self._evaluate_initial_point(state)
        state = self._update_subspace_hessian(self._update_hessian(start))
        direction = self._compute_direction(state)
        l1_derivative = None if self.problem.is_smooth else make_l1_derivative(start.phi, direction, self.l1)
        step_size, end = search_line(
            lambda t: self._evaluate_objective(start.phi + t * direction, start.is_approximate),
            direction,
            start.current,
            l1_derivative,
            EPS32 if start.is_approximate else EPS,
        )
        phi = start.phi + step_size * direction
        pairs = add_curvature_pair(state.curvature_pairs, phi, phi - start.phi, end.gradient - start.current.gradient)
        state = replace(state, phi=phi, evaluation=end, curvature_pairs=pairs, hessian_age=state.hessian_age + 1)
        state = self._check_gap(replace(state, epoch=state.epoch + 1, step=state.step + 1), start)
        self.engine.move_to(phi.reshape(self.shape))

        points, epochs, k = (start, state), [start.epoch, state.epoch], self.shape[1]
        phis = np.array([point.phi.reshape(self.shape) for point in points])
        losses = np.array([[point.current.loss / k] * k for point in points])
        norms = np.array([np.linalg.norm(point.gradient, axis=0) for point in points])
        return state, Trajectory.create(epochs, epochs, phis, losses, [np.nan, step_size], norms)

    # Steps

    @cached_property
    def _float32_engine(self) -> Engine:
        return self.engine.create_for_problem(self.problem.with_dtype(torch.float32), self.shape[1])

    def _evaluate_objective(self, phi: ndarray, in_float32: bool) -> Evaluation:
        losses, gradient = (self._float32_engine if in_float32 else self.engine).compute_gradient(
            phi.reshape(self.shape)
        )
        return Evaluation(float(losses.sum()), self._center_classes(gradient.ravel()))

    def _evaluate_initial_point(self, state: GlmState) -> GlmState:
        phi = self._center_classes(state.phi) if state.phi.any() else estimate_null_phi(self.problem).ravel()
        state = replace(state, phi=phi, evaluation=self._evaluate_objective(phi, state.is_approximate))
        if not np.isfinite(state.current.loss + state.current.gradient.sum()):
            raise NonFiniteError
        return state

    def _center_classes(self, values: ndarray) -> ndarray:
        """Make each row without l1 sum to 0. For softmax, that changes no probability and minimizes the l2 penalty."""
        if not self.problem.loss.couples_columns:
            return values
        matrix = values.reshape(self.shape)
        return (matrix - matrix.mean(1, keepdims=True) * (self.l1.reshape(self.shape) == 0)).ravel()

    def _update_hessian(self, state: GlmState) -> GlmState:
        """Measure the Hessian if that is cheap compared with the steps since the last time."""
        working_set = self._select_working_set(state)
        if len(working_set) > min(MAX_NEWTON_COMPONENTS, get_limits().max_working_set):
            return replace(state, hessian=None)
        amortization = HESSIAN_AMORTIZATION if self.problem.is_smooth else L1_HESSIAN_AMORTIZATION
        if state.hessian_age + 1 < amortization * estimate_hessian_cost(self.problem, len(working_set)):
            return state if working_set is state.working_set else replace(state, hessian=None)
        hessian = compute_hessian(self.problem, state.phi, working_set, self.l1, self.l2)
        model = factorize_with_jitter(hessian) if self.problem.is_smooth else hessian
        return replace(state, working_set=working_set, hessian=model, hessian_age=0, curvature_pairs=())

    def _update_subspace_hessian(self, state: GlmState) -> GlmState:
        """Measure it after 1, 2, 4, … steps, since φ changes less and less."""
        problem, k = self.problem, self.shape[1]
        if state.hessian is not None or not problem.is_whitened or state.step.bit_count() != 1:
            return state
        if estimate_hessian_cost(problem, k * (k + 1), len(problem.dataset.sample.y)) > MAX_SUBSPACE_PASSES:
            return state
        phi, l2 = state.phi.reshape(self.shape), self.l2.reshape(self.shape)
        return replace(state, subspace_hessian=measure_subspace_hessian(problem, phi, self._estimate_diagonal(phi), l2))

    def _select_working_set(self, state: GlmState) -> ndarray:
        """Keep the working set while it has every nonzero coefficient and every violation of optimality."""
        priority = np.where((state.phi != 0) | (self.l1 == 0), np.inf, abs(state.current.gradient) / self.l1)
        if len(state.working_set) and np.delete(priority, state.working_set).max(initial=0) <= 1:
            return state.working_set
        size = max(2 * int(np.isinf(priority).sum()), MIN_WORKING_SET * self.shape[1])
        return np.arange(len(priority)) if size >= len(priority) else np.sort(np.argpartition(-priority, size)[:size])

    def _compute_direction(self, state: GlmState) -> ndarray:
        phi, gradient, indices = state.phi, state.current.gradient, state.working_set
        if self.problem.is_smooth:
            return -self._apply_inverse_hessian(state, gradient)
        if state.hessian is not None:
            direction = np.zeros_like(phi)
            direction[indices] = solve_lasso(state.hessian, gradient[indices], phi[indices], self.l1[indices])
            direction[indices] -= phi[indices]
            return direction

        # OWL-QN: a quasi-Newton step that takes no penalized coefficient out of its orthant.
        subgradient = compute_subgradient(phi, gradient, self.l1)
        orthant = np.sign(np.where(phi == 0, -subgradient, phi))
        is_free = (orthant != 0) | (self.l1 == 0)
        pairs = tuple((step * is_free, change * is_free) for step, change in state.curvature_pairs)
        state = replace(state, curvature_pairs=tuple(pair for pair in pairs if pair[0] @ pair[1] > 0))
        unconstrained = -self._apply_inverse_hessian(state, subgradient)
        for _ in range(MAX_TRIALS):
            direction = np.where(((phi + unconstrained) * orthant > 0) | (self.l1 == 0), unconstrained, -phi)
            if subgradient @ direction <= subgradient @ unconstrained / 10:
                break
            unconstrained /= 2
        return direction

    def _apply_inverse_hessian(self, state: GlmState, gradient: ndarray) -> ndarray:
        """Return an estimate of H⁻¹·gradient: from the last Hessian or else its diagonal, corrected by the pairs."""
        pairs = state.curvature_pairs
        if state.hessian is not None and self.problem.is_smooth:
            return apply_two_loop_recursion(pairs, gradient, partial(solve_factorized, state.hessian))
        model = state.subspace_hessian
        diagonal = None if model else self._estimate_diagonal(state.phi.reshape(self.shape)).ravel() + self.l2

        def apply_model_inverse(vector: ndarray) -> ndarray:
            return self._center_classes(model.solve(vector.reshape(self.shape)).ravel() if model else vector / diagonal)

        scale = 1.0
        if pairs:  # match the curvature along the last step
            step, gradient_change = pairs[-1]
            scale = (step @ gradient_change) / (gradient_change @ apply_model_inverse(gradient_change))
        return apply_two_loop_recursion(pairs, gradient, lambda vector: scale * apply_model_inverse(vector))

    def _estimate_diagonal(self, phi: ndarray) -> ndarray:
        """Return the approximate diagonal of the Hessian of the loss, in the shape of φ."""
        # The preconditioner scales each column so that its variance and l2 add up to the null model's curvature.
        variances = np.maximum(1 - self.l2 / self._null_curvature, 0).reshape(self.shape)
        return variances * estimate_mean_curvature(self.problem, phi)

    @cached_property
    def _null_curvature(self) -> float:
        return estimate_null_curvature(self.problem)

    # Termination

    def _check_gap(self, state: GlmState, start: GlmState) -> GlmState:
        """Estimate the optimality gap, and once it is small, try to prove it."""
        problem, (loss, gradient), curvature = self.problem, state.current, self._null_curvature
        phi = state.phi.reshape(self.shape)
        is_slow = (
            state.hessian_age % SEPARATION_CHECK_INTERVAL == 0 and start.current.loss - loss < SLOW_DECREASE * loss
        )
        if separates_all_rows(problem, phi, loss) or (is_slow and separates_one_class(problem, phi)):
            return replace(state, gap=np.inf, is_finished=True)
        subgradient = compute_subgradient(state.phi, gradient, self.l1)
        estimate = float(subgradient @ subgradient) / curvature
        reference_loss = float(compute_glm_reference_loss(np.array(loss), curvature))
        # The losses at the two ends differ by less than their rounding errors long before the gradients do.
        smooth_decrease = -(start.current.gradient + gradient) @ (state.phi - start.phi) / 2
        decrease = smooth_decrease - self.l1 @ (abs(state.phi) - abs(start.phi))
        is_converging = estimate < state.best_estimate / 2
        stalled_steps = 0 if is_converging or decrease > MIN_DECREASE * reference_loss else state.stalled_steps + 1
        if state.is_approximate and not (is_converging or decrease > MIN_FLOAT32_DECREASE * reference_loss):
            return self._switch_to_float64(state, start)
        best_estimate = estimate if is_converging else state.best_estimate
        state = replace(state, best_estimate=best_estimate, stalled_steps=stalled_steps)

        # First-order steps that took long to get here also take long to halve the estimate.
        max_stalled_steps = max(10 * MAX_STALLED_STEPS, state.step // 3)
        is_stalled = stalled_steps > (MAX_STALLED_STEPS if state.hessian_age == 1 else max_stalled_steps)
        target = (self.tol or get_default_tolerance(problem.loss, is_batch=True)) / 4 * reference_loss
        if not self.needs_proof:
            is_close = max(UNPROVEN_GAP_FACTOR * estimate, decrease / UNPROVEN_GAP_FACTOR) <= target
            return replace(state, is_finished=bool(is_close or is_stalled))
        is_cheap = HESSIAN_AMORTIZATION * estimate_hessian_cost(problem, len(gradient)) <= 1
        is_precise = is_cheap and is_converging and not self.tol
        threshold = min(state.next_check, PRECISE_TOLERANCE * reference_loss if is_precise else target)
        if estimate > threshold and not is_stalled:
            return state
        distance = max(float(np.linalg.norm(state.phi - start.phi)), float(np.linalg.norm(subgradient)) / curvature)
        certificate = GlmCertificate(problem, state.phi, state.current, self.l1, self.l2, curvature)
        gap = certificate.bound_gap(distance, target, is_stalled)
        if is_stalled or gap <= target or np.isinf(gap):
            if state.is_approximate:
                return self._switch_to_float64(state, start)
            return replace(state, gap=gap, is_finished=True)
        next_check = estimate * float(np.clip(np.nan_to_num(target / gap, nan=0.1), 0.01, 0.5))
        return replace(state, gap=np.nan if state.is_approximate else gap, next_check=next_check)

    def _switch_to_float64(self, state: GlmState, start: GlmState) -> GlmState:
        evaluation = self._evaluate_objective(state.phi, in_float32=False)
        state = replace(state, evaluation=evaluation, is_approximate=False, best_estimate=np.inf, next_check=np.inf)
        return self._check_gap(state, start)
