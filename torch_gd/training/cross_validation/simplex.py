"""Exact lasso fits for a piecewise-linear loss on small data, by the simplex method of Barrodale and Roberts.

The objective is Σᵢ ρᵢ(aᵢᵀφ − bᵢ), where ρᵢ has the slope `low[i]` below 0 and `high[i]` above. The first rows of A are
the identity and express the l1 penalty. At a vertex, the residuals of n_params rows are 0: those are the basis. A new
strength changes only the slopes, so the previous vertex is a few pivots from the optimum.
"""

import numpy as np
from numpy import ndarray

from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_deviation
from torch_gd.preconditioning.statistics import ColumnStatistics
from torch_gd.system.devices import to_host

MAX_VALUES = 2**18  # of the design matrix; a descent step is cheaper than the pivots on more
MAX_PARAMS = 100
PERTURBATION = 1e-9  # of y, relative to its median deviation; it removes the ties that cause degenerate vertices
DUAL_TOLERANCE = 1e-11  # relative to the sum of the slopes
MAX_PIVOTS_PER_PARAM = 50


def supports_simplex(problem: Problem) -> bool:
    """Return whether the loss is piecewise linear and the problem is small."""
    loss, smoothed_loss = problem.loss, problem.loss.rounded(1.0)
    if not loss.is_residual_based or loss.curvature < np.inf or smoothed_loss is None:
        return False
    is_builtin = type(loss).__module__ == type(smoothed_loss).__module__  # a custom loss may be curved
    return is_builtin and problem.n_params <= MAX_PARAMS and problem.dataset.n_samples * problem.n_params <= MAX_VALUES


class SimplexFit:
    """Successive fits of one target on one training set, each started from the vertex of the last."""

    def __init__(self, problem: Problem, statistics: ColumnStatistics, penalty_scales: ndarray) -> None:
        self.intercept, self.n_params = problem.intercept, problem.n_params
        self.standardizer = statistics.build_standardizer()
        self.penalty_scales = np.r_[[0.0] * self.intercept, penalty_scales * self.standardizer.scale]
        X, y_tensor, weight_tensor = problem.dataset.sample_evenly(problem.dataset.n_samples)
        weight = np.ones(len(X)) if weight_tensor is None else to_host(weight_tensor)
        Z = self.standardizer.transform_features(to_host(X.to_dense())[weight > 0])
        Z, y = np.c_[np.ones((len(Z), int(self.intercept))), Z], to_host(y_tensor)[weight > 0]
        y_scale = compute_median_deviation(y)[0] or abs(y).max() or 1.0
        y = y[:, 0] + PERTURBATION * y_scale * np.random.default_rng(0).uniform(-1, 1, len(y))
        weight = weight[weight > 0] * problem.loss.get_scale(problem.weight_sum)

        loss = problem.loss.rounded(1.0)
        assert loss is not None
        kinks = [(0.0, loss.low, loss.high)]  # the residual at which the slope changes, and the two slopes
        if loss.epsilon:
            kinks = [(-loss.epsilon, loss.low, 0.0), (loss.epsilon, 0.0, loss.high)]
        zeros = np.zeros(self.n_params)
        self.A = np.asfortranarray(np.vstack([np.eye(self.n_params), *[Z] * len(kinks)]))
        self.b = np.concatenate([zeros, *(y + residual for residual, _, _ in kinks)])
        self.low = np.concatenate([zeros, *(weight * low for _, low, _ in kinks)])
        self.high = np.concatenate([zeros, *(weight * high for _, _, high in kinks)])
        self.tolerance = DUAL_TOLERANCE * (self.high - self.low).sum()
        self.basis = np.arange(self.n_params)
        self._evaluate_vertex()

    def compute_max_l1(self) -> float:
        """Return the smallest l1 at which every coefficient is 0."""
        self.solve(1e200, 0.0)
        gradient = np.zeros(len(self.b))
        gradient[self.basis] = abs(self._compute_duals())
        is_penalized = self.penalty_scales > 0
        return float(np.max(gradient[: self.n_params][is_penalized] / self.penalty_scales[is_penalized], initial=0))

    def solve(self, l1: float, l2: float) -> ndarray:
        """Return θ of shape (n_params, 1). `l2` must be 0."""
        self.high[: self.n_params] = l1 * self.penalty_scales
        self.low[: self.n_params] = -self.high[: self.n_params]
        for _ in range(MAX_PIVOTS_PER_PARAM * self.n_params):
            duals = self._compute_duals()
            excess = duals - duals.clip(self.low[self.basis], self.high[self.basis])
            if abs(excess).max() <= self.tolerance:
                break
            self._pivot_basis(excess)
        return self.standardizer.to_theta(self.phi[:, None], self.intercept)

    def _evaluate_vertex(self) -> None:
        self.inverse = np.linalg.inv(self.A[self.basis])
        self.phi = self.inverse @ self.b[self.basis]
        self.phi[self.basis[self.basis < self.n_params]] = 0
        self.residuals = self.A @ self.phi - self.b
        self.residuals[self.basis] = 0

    def _compute_duals(self) -> ndarray:
        """Return the slopes of the basis rows that make the gradient 0. The vertex is optimal if all are in range."""
        slopes = np.where(self.residuals > 0, self.high, self.low)
        slopes[self.basis] = 0
        return -(slopes @ self.A) @ self.inverse

    def _pivot_basis(self, excess: ndarray) -> None:
        """Release the basis row of the steepest edge, and minimize along that edge: a weighted median of the kinks."""
        leaving = (excess**2 / (self.inverse**2).sum(0)).argmax()
        rates = self.A @ (np.sign(excess[leaving]) * self.inverse[:, leaving])
        rates[self.basis] = 0
        crossing = np.flatnonzero(np.where(self.residuals > 0, rates < 0, rates > 0))
        crossing = crossing[(-self.residuals[crossing] / rates[crossing]).argsort()]
        slope_increases = (abs(rates) * (self.high - self.low))[crossing].cumsum()
        self.basis[leaving] = crossing[slope_increases.searchsorted(abs(excess[leaving]) - self.tolerance / 2)]
        self._evaluate_vertex()
