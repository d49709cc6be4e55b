"""Upper bounds on the optimality gap of a generalized linear model. docs/mathematics.md derives them."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy import ndarray

from torch_gd.data.dataset import Dataset
from torch_gd.model.problem import Problem
from torch_gd.solvers.continuation import ILL_CONDITIONING_FACTOR
from torch_gd.solvers.glm_hessian import (
    compute_hessian,
    compute_max_prediction_change,
    estimate_hessian_cost,
    multiply_loss_hessian,
    solve_factorized,
)
from torch_gd.solvers.glm_separation import has_separating_column
from torch_gd.solvers.lasso import compute_duality_gap, compute_subgradient
from torch_gd.solvers.lbfgs import MAX_NEWTON_STEPS_TO_OPTIMUM
from torch_gd.solvers.line_search import Evaluation
from torch_gd.solvers.proximal import GRADIENT_ROUNDING, MIN_EFFECTIVE_L1
from torch_gd.system.limits import get_limits

MAX_PREDICTION_CHANGE = 0.5  # of the Newton step. Its bound holds up to 1, and separable classes give at least 1.
MIN_RELATIVE_EIGENVALUE = 1e-14  # of the norm of the Hessian; a smaller eigenvalue is rounding error
MIN_EFFECTIVE_L2 = 1e-14  # relative to the curvature
SEPARATION_TOLERANCE = 1e-11  # relative to the loss: the decrease of a Newton step that only widens a margin
MAX_UNPENALIZED_COMPONENTS = 1000  # for a duality gap, which needs their Hessian
CHEAP_HESSIAN_PASSES = 5
MAX_HESSIAN_PASSES = 300  # a costlier Hessian is used only if it is small
SMALL_HESSIAN_MULTIPLICATIONS = 1e10


class GlmCertificate:
    """Bounds the gap at one iterate.

    Args:
        problem: the objective.
        phi: the iterate, flattened as in `glm_hessian`.
        evaluation: the objective and its gradient at `phi`.
        l1, l2: the strength on each component.
        curvature: the typical second derivative of the loss.
    """

    def __init__(
        self, problem: Problem, phi: ndarray, evaluation: Evaluation, l1: ndarray, l2: ndarray, curvature: float
    ) -> None:
        self.problem, self.phi, self.evaluation, self.curvature = problem, phi, evaluation, curvature
        self.shape = problem.n_params, problem.n_outputs
        self.gradient_error = GRADIENT_ROUNDING * curvature * (1 + float(np.linalg.norm(phi)))
        # An l1 that is lost in the gradient's rounding error is omitted, and its value is added to the gap.
        self.l1, self.l2 = np.where(l1 > MIN_EFFECTIVE_L1 * self.gradient_error, l1, 0.0), l2
        self.omitted_penalty = float((l1 - self.l1) @ abs(phi))
        self.subgradient = compute_subgradient(phi, evaluation.gradient, self.l1)
        self.is_penalized = self._is_used & ((self.l1 > 0) | (l2 > MIN_EFFECTIVE_L2 * curvature))
        self.unpenalized = np.flatnonzero(self._is_used & ~self.is_penalized)
        self.has_free_coefficients = len(self.unpenalized) > problem.intercept * problem.n_outputs

    def bound_gap(self, distance: float, target: float, is_final: bool) -> float:
        """Return a bound on the gap; NaN if there is none, and infinity if the objective has no minimizer.

        Args:
            distance: the estimated distance to the optimum.
            target: a bound up to this value needs no tightening.
            is_final: whether the solver can make no further progress, so that a costly bound is worthwhile.
        """
        problem, sample_problem = self.problem, self._sample_problem
        has_duality_gap = self.is_penalized.any() and len(self.unpenalized) <= MAX_UNPENALIZED_COMPONENTS
        has_duality_gap &= not (problem.is_smooth and self.has_free_coefficients)  # these may be whitened
        bound = self.omitted_penalty + self._compute_duality_gap() if has_duality_gap else np.nan
        if bound <= target:
            return bound
        if not self._can_compute_hessian():
            if has_duality_gap:
                return bound
            if has_separating_column(problem):
                return np.inf
            # By convexity, the gap is at most the norm of the subgradient times the distance to the optimum.
            distance = MAX_NEWTON_STEPS_TO_OPTIMUM * distance if problem.is_whitened else ILL_CONDITIONING_FACTOR
            return self.omitted_penalty + float(np.linalg.norm(self.subgradient)) * distance

        is_necessary = is_final or np.isnan(bound)
        sample_rows, components = sample_problem.dataset.n_samples, np.arange(len(self.phi))
        if not is_necessary and estimate_hessian_cost(problem, len(components), sample_rows) > CHEAP_HESSIAN_PASSES:
            return bound
        step, is_valid = self._compute_newton_step(sample_problem, components)
        if not is_valid and has_separating_column(problem):
            return np.inf
        is_insufficient = not is_valid or (is_final and self.subgradient @ step > target)
        if is_insufficient and is_necessary and sample_rows < problem.dataset.n_samples:
            step, is_valid = self._compute_newton_step(problem, components)
        decrement = float(self.subgradient @ step)
        if is_valid:
            return float(np.fmin(bound, self.omitted_penalty + decrement))
        is_negligible = decrement <= SEPARATION_TOLERANCE * max(self.evaluation.loss, self.curvature)
        may_be_unattained = np.isnan(bound) or (is_final and self.has_free_coefficients)
        return np.inf if is_negligible and may_be_unattained else bound

    @cached_property
    def _is_used(self) -> ndarray:
        """The mask of the components whose column of the design is not all 0."""
        problem, preconditioner = self.problem, self.problem.preconditioner
        if preconditioner is None or preconditioner.whitens_all_columns:
            return np.ones(len(self.phi), bool)
        is_used = preconditioner.scale > 0
        if preconditioner.whitened_columns is not None and problem.is_smooth:
            is_used[preconditioner.whitened_columns] = preconditioner.whitening_matrix.any(0)
        return np.repeat(np.r_[np.ones(int(problem.intercept), bool), is_used], self.shape[1])

    @cached_property
    def _sample_problem(self) -> Problem:
        """The terms of the objective that belong to the sampled rows. Its Hessian is a lower bound."""
        return replace(self.problem, dataset=Dataset.from_block(self.problem.dataset.sample))

    def _can_compute_hessian(self) -> bool:
        problem, size = self.problem, len(self.phi)
        is_small = problem.dataset.n_samples * size**2 <= SMALL_HESSIAN_MULTIPLICATIONS
        is_affordable = is_small or estimate_hessian_cost(problem, size) <= MAX_HESSIAN_PASSES
        return is_affordable and size <= get_limits().max_working_set

    def _compute_newton_step(self, problem: Problem, components: ndarray) -> tuple[ndarray, bool]:
        """Return H⁻¹·subgradient on `components`, and whether its product with the subgradient bounds their gain."""
        is_used = self._is_used[components]
        hessian = compute_hessian(problem, self.phi, components, self.l1, self.l2)[np.ix_(is_used, is_used)]
        rounding_error = MIN_RELATIVE_EIGENVALUE * abs(hessian).sum(0).max(initial=0)
        try:
            factor = np.linalg.cholesky(hessian - rounding_error * np.eye(len(hessian)))
        except np.linalg.LinAlgError:
            return np.full_like(self.phi, np.nan), False
        step = np.zeros_like(self.phi)
        step[components[is_used]] = solve_factorized(factor, self.subgradient[components[is_used]])
        return step, compute_max_prediction_change(problem, step.reshape(self.shape)) <= MAX_PREDICTION_CHANGE

    def _compute_duality_gap(self) -> float:
        """Return the elastic net's duality gap, after a Newton step on the unpenalized components."""
        phi, (loss, gradient), unpenalized_gain = self.phi, self.evaluation, 0.0
        if len(self.unpenalized):
            step, is_valid = self._compute_newton_step(self._sample_problem, self.unpenalized)
            if not is_valid:
                return np.nan
            unpenalized_gain = float(self.subgradient @ step)
            change = multiply_loss_hessian(self._sample_problem, phi.reshape(self.shape), step.reshape(self.shape))
            gradient = gradient - change.ravel()
        mask = self.is_penalized
        return unpenalized_gain + compute_duality_gap(
            phi[mask],
            gradient[mask],
            self.l1[mask],
            self.l2[mask],
            loss=max(loss - self.l1 @ abs(phi) - self.l2 @ phi**2 / 2, 0.0),
            is_quadratic=False,
            gradient_error=self.gradient_error,
        )
