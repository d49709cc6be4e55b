"""The base of the solvers for a non-smooth penalty such as l1: the optimality certificate and exact zeros."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy import ndarray

from torch_gd.model.penalties import ElasticNet, Penalty
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS
from torch_gd.solvers.continuation import ILL_CONDITIONING_FACTOR, ContinuationSolver, State
from torch_gd.solvers.lasso import JITTER, compute_duality_gap
from torch_gd.solvers.line_search import Evaluation

GRADIENT_ROUNDING = 8 * EPS  # relative to the largest gradient that the predictions could cause
MIN_EFFECTIVE_L1 = 1e3  # times the gradient's rounding error: a weaker l1 does not constrain its coefficient


class ProximalSolver(ContinuationSolver[State]):
    """For one target on standardized features. A coefficient that is 0 at the optimum ends exactly at 0."""

    @property
    def penalty(self) -> Penalty:
        """The penalty on φ."""
        assert self.problem.penalty is not None
        return self.problem.penalty

    @cached_property
    def l1(self) -> ndarray:
        """The elastic net's l1 strength on each component of φ."""
        return self._get_strength("l1")

    @cached_property
    def l2(self) -> ndarray:
        """The elastic net's l2 strength on each component of φ."""
        return self._get_strength("l2")

    def warm_start(self, state: State, previous_problem: Problem) -> State:
        """Reuse the last evaluation of a quadratic loss, which saves a pass."""
        initial_state = self.init_state()
        if not self.problem.loss.quadratic or state.evaluation is None:
            return initial_state
        column, (loss, gradient) = state.phi[:, None], state.evaluation
        penalty_change = self.problem.compute_penalty(column) - previous_problem.compute_penalty(column)
        evaluation = Evaluation(loss + float(penalty_change[0]), gradient)
        return replace(
            initial_state, phi=state.phi, evaluation=evaluation, smoothing_curvature=state.smoothing_curvature
        )

    def apply_proximal_step(self, phi: ndarray, gradient: ndarray, lr: float) -> ndarray:
        """Return prox(φ − lr·gradient)."""
        return self.penalty.prox((phi - lr * gradient)[:, None], lr)[:, 0]

    def estimate_gap(self, state: State) -> tuple[float, float]:
        problem, phi, (loss, gradient) = self.problem, state.phi, state.current
        curvature, residual = self.estimate_local_curvature(state), state.typical_residual
        violation = self.penalty.compute_gradient_mapping(phi[:, None], gradient[:, None], 1 / curvature)[:, 0]
        estimate = float(violation @ violation) / curvature / 2
        if type(self.penalty) is not ElasticNet:
            return estimate, float(np.linalg.norm(violation)) * ILL_CONDITIONING_FACTOR * residual

        lipschitz = curvature
        if self.is_smoothed(state):  # about one row per parameter lies in the quadratic region
            lipschitz += problem.loss_scale * state.smoothing_curvature * min(1.0, len(phi) / problem.dataset.n_samples)
        gradient_error = GRADIENT_ROUNDING * (lipschitz * float(np.linalg.norm(phi)) + curvature * residual)
        bound = self.bound_gap(state, phi, gradient, violation, gradient_error)
        if self.is_smoothed(state) and loss > 0:  # the bounds below do not combine with the smoothing gap
            return estimate, bound
        return estimate, min(self.refine_gap_bound(state, bound), loss)  # the optimal objective is nonnegative

    def bound_gap(
        self, state: State, phi: ndarray, gradient: ndarray, violation: ndarray, gradient_error: float
    ) -> float:
        """Return a bound on the optimality gap at `phi`, whose `gradient` is accurate to `gradient_error`."""
        problem, coef = self.problem, slice(int(self.problem.intercept), None)
        unpenalized_loss = max(state.reference_loss - float(self.penalty.value(phi[:, None])[0]), 0.0)
        duality_gap = compute_duality_gap(
            phi[coef],
            gradient[coef],
            self.l1[coef],
            self.l2[coef],
            loss=unpenalized_loss,
            is_quadratic=problem.loss.quadratic,
            gradient_error=gradient_error,
        )
        # The duality gap ignores the components whose penalty is lost in the gradient's rounding error.
        unpenalized_mask = self.l1 < MIN_EFFECTIVE_L1 * gradient_error
        return duality_gap + self.bound_decrease(state, unpenalized_mask, np.maximum(abs(violation), gradient_error))

    def bound_decrease(self, state: State, component_mask: ndarray, gradient_bound: ndarray) -> float:
        """Return what these components could still gain if their gradient lies along the smallest eigenvector."""
        min_eigenvalue = self.compute_min_eigenvalue(state, component_mask)
        min_eigenvalue = min_eigenvalue if min_eigenvalue > JITTER else EPS**2
        whitened_norm = float(np.linalg.norm(gradient_bound[component_mask])) / np.sqrt(min_eigenvalue)
        if self.problem.loss.quadratic:
            return whitened_norm * (whitened_norm / self.estimate_local_curvature(state) / 2)
        return whitened_norm * state.typical_residual

    def compute_min_eigenvalue(self, state: State, component_mask: ndarray) -> float:
        """Return the smallest eigenvalue of the Hessian on these components, relative to the curvature."""
        return 1.0

    def refine_gap_bound(self, state: State, bound: float) -> float:
        """Return a bound that is at least as tight as `bound`."""
        return bound

    def finalize_iterate(self, state: State) -> State:
        """Zero the coefficients that a shortened step has left close to 0."""
        start = state.current
        stepped_phi = self.apply_proximal_step(state.phi, start.gradient, 1 / self.estimate_local_curvature(state))
        phi = np.where(stepped_phi == 0, 0.0, state.phi)
        if (phi == state.phi).all():
            return state
        end = self.evaluate_objective(state, phi)
        penalty_increase = np.diff(self.penalty.value(np.c_[state.phi, phi]))[0]
        increase = (start.gradient + end.gradient) @ (phi - state.phi) / 2 + penalty_increase
        return replace(state, phi=phi, evaluation=end, gap=state.gap + max(float(increase), 0.0))

    def _get_strength(self, name: str) -> ndarray:
        strength = getattr(self.penalty, name)
        return np.zeros(self.problem.n_params) if strength is None else strength[:, 0]
