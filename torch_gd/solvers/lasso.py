"""The lasso on a quadratic model with an explicit Hessian, and the elastic net's duality gap."""

from contextlib import suppress

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.scalars import soft_threshold
from torch_gd.preconditioning.statistics import EPS
from torch_gd.system.jit import jit_cached

JITTER = 1e-13  # relative to the diagonal; keeps the Hessian of collinear columns invertible
MIN_SWEEPS_PER_ROUND = 30  # coordinate descent sweeps before an active-set solve is considered
SWEEPS_PER_NONZERO = 0.05  # the approximate cost of an active-set solve, in sweeps per nonzero coefficient
MAX_ROUNDS = 200


def solve_lasso(hessian: ndarray, gradient: ndarray, start: ndarray, l1: ndarray, rtol: float = 1e-13) -> ndarray:
    """Return the θ that minimizes gᵀΔ + ½ΔᵀHΔ + Σ l1·|θ|, where Δ = θ − start.

    Coordinate descent identifies the support. Where it converges slowly, as on correlated columns, an active-set
    method solves exactly on that support. It stops when a sweep's largest update is `rtol` times that of the first.
    """
    theta, gradient = start.copy(), gradient.copy()
    column_norms = np.sqrt(abs(hessian.diagonal()))
    max_update = _run_coordinate_descent(hessian, gradient, theta, l1, 1, 0.0)
    tol = max(rtol * max_update, 4 * EPS * np.linalg.norm(column_norms * start))
    for _ in range(MAX_ROUNDS):
        previous_max_update = max_update
        max_sweeps = max(MIN_SWEEPS_PER_ROUND, int(SWEEPS_PER_NONZERO * np.count_nonzero(theta)))
        max_update = _run_coordinate_descent(hessian, gradient, theta, l1, max_sweeps, tol)
        tol = max(tol, 4 * EPS * np.linalg.norm(column_norms * theta))  # the rounding error of θ
        if max_update <= tol:
            break
        if max_update**2 > tol * previous_max_update:  # at this rate, another round would not reach `tol`
            _solve_on_support(hessian, gradient, theta, l1)
    return theta


def compute_subgradient(phi: ndarray, gradient: ndarray, l1: ndarray) -> ndarray:
    """Return the shortest subgradient of the objective, given the `gradient` of its smooth part."""
    return gradient + np.where(phi == 0, np.clip(-gradient, -l1, l1), l1 * np.sign(phi))


def factorize_with_jitter(hessian: ndarray) -> ndarray | None:
    """Return the lower Cholesky factor, with a diagonal that is increased as little as possible; None on failure."""
    diagonal = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1 / JITTER)  # a zero column gets no step
    for jitter in JITTER * 100.0 ** np.arange(7):  # rounding error can make a singular matrix indefinite
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(hessian + np.diag(jitter * diagonal))
    return None


def _solve_on_support(hessian: ndarray, gradient: ndarray, theta: ndarray, l1: ndarray) -> None:
    """Minimize over the nonzero coefficients without changing a sign. Updates `theta` and `gradient` in place."""
    support = np.flatnonzero(((theta != 0) | (l1 == 0)) & (hessian.diagonal() > 0))
    matrix, old, strength = hessian[np.ix_(support, support)], theta[support], l1[support]
    subgradient = gradient[support] + strength * np.sign(old)
    new = old.copy()
    if (factor := factorize_with_jitter(matrix)) is not None:
        active, step = np.arange(len(new)), np.empty_like(new)
        _run_active_set(np.ascontiguousarray(factor.T), subgradient.copy(), new, strength > 0, active, step)
    change = new - old
    if change @ (subgradient + matrix @ change / 2) <= 0:
        theta[support] = new
        gradient += change @ hessian[support]


@jit_cached
def _run_active_set(
    factor: ndarray, subgradient: ndarray, theta: ndarray, is_penalized: ndarray, active: ndarray, step: ndarray
) -> None:
    """Take Newton steps in place. Each stops at the first zero crossing and removes that coefficient.

    `factor` is the Hessian's upper Cholesky factor. A removal updates it in O(size²) by Givens rotations.
    `active` starts as the indices of `theta`, and `step` is a scratch buffer of the same length.
    """
    for size in range(len(theta), 0, -1):
        for i in range(size):
            step[i] = -subgradient[active[i]]
        for i in range(size):
            step[i] /= factor[i, i]
            for j in range(i + 1, size):
                step[j] -= factor[i, j] * step[i]
        fraction, removed = 1.0, -1
        for i in range(size - 1, -1, -1):
            remainder = step[i]
            for j in range(i + 1, size):
                remainder -= factor[i, j] * step[j]
            step[i] = remainder / factor[i, i]
            value = theta[active[i]]
            if is_penalized[active[i]] and (value == 0 or value * (value + fraction * step[i]) < 0):
                fraction = -value / step[i] if value else 0.0
                removed = i
        for i in range(size):
            theta[active[i]] += fraction * step[i]
            subgradient[active[i]] *= 1 - fraction
        if removed < 0:
            return
        theta[active[removed]] = 0.0
        for j in range(removed, size - 1):
            active[j] = active[j + 1]
        for i in range(size):
            for j in range(max(removed, i - 1), size - 1):
                factor[i, j] = factor[i, j + 1]
        for i in range(removed, size - 1):
            radius = np.hypot(factor[i, i], factor[i + 1, i])
            cosine, sine = factor[i, i] / radius, factor[i + 1, i] / radius
            for j in range(i, size - 1):
                upper, lower = factor[i, j], factor[i + 1, j]
                factor[i, j], factor[i + 1, j] = cosine * upper + sine * lower, cosine * lower - sine * upper


@jit_cached
def _run_coordinate_descent(
    hessian: ndarray, gradient: ndarray, theta: ndarray, l1: ndarray, max_sweeps: int, tol: float
) -> float:
    """Update `theta` and `gradient` in place. Return the last sweep's largest update, scaled to unit curvature."""
    max_update = 0.0
    for _ in range(max_sweeps):
        max_update = 0.0
        for j in range(len(theta)):
            curvature = hessian[j, j]
            if curvature <= 0:
                continue
            change = soft_threshold(theta[j] - gradient[j] / curvature, l1[j] / curvature) - theta[j]
            if change:
                theta[j] += change
                max_update = max(max_update, abs(change) * np.sqrt(curvature))
                for m in range(len(theta)):
                    gradient[m] += change * hessian[j, m]
        if max_update <= tol:
            break
    return max_update


def compute_duality_gap(
    theta: ndarray,
    gradient: ndarray,
    l1: ndarray,
    l2: ndarray,
    *,
    loss: float,
    is_quadratic: bool,
    gradient_error: float,
) -> float:
    """Return an upper bound on the suboptimality of the elastic net's objective.

    Args:
        theta: the coefficients, without the intercept.
        gradient: the gradient of the loss plus the l2 penalty.
        l1: the l1 strength of each coefficient.
        l2: the l2 strength of each coefficient.
        loss: the loss without the penalty.
        is_quadratic: whether the loss is quadratic.
        gradient_error: a bound on the rounding error of each component of `gradient`.
    """
    # Within the rounding error, use the loss gradient that is closest to the optimality conditions.
    loss_gradient = gradient - l2 * theta
    optimal_gradient = np.where(theta == 0, np.clip(loss_gradient, -l1, l1), -l1 * np.sign(theta) - l2 * theta)
    loss_gradient = loss_gradient + np.clip(optimal_gradient - loss_gradient, -gradient_error, gradient_error)

    # The residuals are a feasible dual point once they are scaled so that no gradient component exceeds l1.
    smooth_gradient = loss_gradient + l2 * theta
    is_infeasible = abs(smooth_gradient) > l1
    dual_scale = np.min(l1[is_infeasible] / abs(smooth_gradient)[is_infeasible], initial=1.0)
    l2_penalty = l2 @ theta**2 / 2  # equivalent to additional rows of a quadratic loss
    gap = (1 - dual_scale) ** (2 if is_quadratic else 1) * loss + (1 - dual_scale) ** 2 * l2_penalty
    gap += (l1 * abs(theta) + dual_scale * smooth_gradient * theta).sum()
    if l2.any():  # the penalty's conjugate is then finite, so the unscaled residuals give a second bound
        excess = np.maximum(abs(loss_gradient) - l1, 0)
        conjugate = np.divide(excess**2, 2 * l2, out=np.zeros_like(l2), where=excess > 0)
        penalty = (l1 + l2 * abs(theta) / 2) * abs(theta)
        gap = min(gap, (penalty + loss_gradient * theta + conjugate).sum())
    return max(float(gap), 0.0)
