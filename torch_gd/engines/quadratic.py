"""Evaluate a quadratic loss from its Hessian, without passes over the data.

    L(θ) = L₀ + g₀ᵀΔ + ½ ΔᵀHΔ,    ∇L(θ) = g₀ + HΔ,    Δ = θ − θ₀

Far from the expansion point θ₀ these terms cancel. Each value is checked for that, and recomputed by a pass if needed.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.backends.numba.scalars import apply_momentum, soft_threshold
from torch_gd.backends.numba.target_products import MAX_APPENDED_TARGETS
from torch_gd.backends.reference import get_unsupported_penalty_reason
from torch_gd.engines.base import BatchPath
from torch_gd.model.problem import Iterate, Problem
from torch_gd.system.devices import NUMPY_DTYPES, to_host
from torch_gd.system.jit import jit_cached

MAX_HESSIAN_PARAMS = 4096  # a Hessian of 134 MB
MAX_CANCELLATION = {torch.float32: 1e2, torch.float64: 1e3}  # ratio of the magnitude of the terms to their sum
THETAS_PER_PASS = 8  # evaluating this many more θs in a pass doubles its cost
NEGLIGIBLE_PASS_RESIDUALS = 100_000  # a pass with fewer residuals has negligible cost


class ExpansionPoint(NamedTuple):
    """A point θ₀ at which the loss and its gradient were computed from the data."""

    theta: ndarray  # (k, n_params)
    loss: ndarray  # (k,), without the penalty
    gradient: ndarray  # (k, n_params)


class QuadraticModel:
    """The manual engine's fast path for many batch steps, or for the losses at many points."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.max_cancellation = MAX_CANCELLATION[problem.dtype]

    @cached_property
    def gram(self) -> ndarray:
        """The Gram matrix of the design, with the targets as further columns if the same pass can include them."""
        preconditioner = self.problem.preconditioner
        is_whitened = preconditioner is not None and preconditioner.whitening_matrix is not None
        if is_whitened or self.problem.dataset.n_targets > MAX_APPENDED_TARGETS:
            return passes.compute_gram(self.problem)
        return passes.compute_gram_with_targets(self.problem)

    @cached_property
    def hessian(self) -> ndarray:
        """The Hessian of the loss, without the penalty."""
        n_params = self.problem.n_params
        return self.problem.curvature * self.gram[:n_params, :n_params]

    def is_cheaper_than(self, pass_count: int) -> bool:
        """Return whether the Hessian describes the objective, and costs at most `pass_count` passes."""
        problem = self.problem
        dataset = problem.dataset
        cost = (8 + problem.n_params // 32) * max(1, dataset.n_features // max(dataset.values_per_row, 1))
        is_small = problem.n_params <= min(MAX_HESSIAN_PARAMS, max(dataset.n_samples, 64))
        return (
            problem.loss.quadratic and is_small and pass_count >= cost and not get_unsupported_penalty_reason(problem)
        )

    def compute_losses(self, thetas: ndarray) -> ndarray:
        """Return the loss at a stack of θs, from the Hessian or by a pass, whichever is cheaper."""
        is_pass_negligible = len(thetas) * self.problem.dataset.n_samples < NEGLIGIBLE_PASS_RESIDUALS
        if is_pass_negligible or not self.is_cheaper_than(len(thetas) // THETAS_PER_PASS):
            return passes.compute_losses(self.problem, thetas)
        origin = self._expand_at(thetas[-1])
        deltas = thetas.swapaxes(1, 2) - origin.theta
        gradient_changes = (deltas.reshape(-1, deltas.shape[2]) @ self.hessian).reshape(deltas.shape)
        losses = origin.loss + (deltas * (origin.gradient + gradient_changes / 2)).sum(2)
        magnitudes = origin.loss + deltas**2 @ self.hessian.diagonal()
        losses += self.problem.compute_penalty(thetas)
        is_inaccurate = ~(magnitudes <= self.max_cancellation * losses).all(1)
        if is_inaccurate.any():
            losses[is_inaccurate] = passes.compute_losses(self.problem, thetas[is_inaccurate])
        return losses

    def run_batch_steps(self, state: Iterate, learning_rates: ndarray) -> BatchPath:
        """Implement `Engine.run_batch_steps`, updating `state` in place."""
        theta = to_host(state.theta).T.copy()
        velocity = to_host(state.velocity).T.copy()
        n_columns, n_params = theta.shape
        n_points = len(learning_rates) + 1
        path = BatchPath(np.full((n_points, n_columns, n_params), np.nan), *np.full((2, n_points, n_columns), np.nan))
        learning_rates = learning_rates.reshape(len(learning_rates), -1) * np.ones(n_columns)
        l1, l2 = (self._expand_strength(name, n_columns) for name in ("l1", "l2"))
        model = self.hessian, l1, l2, self.max_cancellation
        iterate = theta, velocity, state.momentum, state.nesterov
        scratch = np.empty((1 + n_columns, n_params))
        next_point = 0
        while next_point < n_points:
            next_point = _run_steps(model, self._expand_at(theta.T), iterate, learning_rates, next_point, path, scratch)
        state.theta = self.problem.to_tensor(theta.T)
        state.velocity = self.problem.to_tensor(velocity.T)
        return path._replace(theta=path.theta.swapaxes(1, 2))

    def _expand_strength(self, name: str, n_columns: int) -> ndarray:
        """Return the penalty's `l1` or `l2` on each parameter, of shape (n_columns, n_params)."""
        strength = getattr(self.problem.penalty, name, None)
        return np.full((n_columns, self.problem.n_params), 0.0 if strength is None else strength.T)

    def _expand_at(self, theta: ndarray) -> ExpansionPoint:
        """Evaluate the loss at `theta`, rounded to the problem's dtype. It takes one pass, except possibly at 0."""
        if not theta.any() and (origin := self._expand_at_zero(theta.shape[1])):
            return origin
        rounded = theta.astype(NUMPY_DTYPES[self.problem.dtype]).astype(np.float64)
        loss, gradient = passes.compute_gradient(replace(self.problem, penalty=None), rounded)
        return ExpansionPoint(rounded.T.copy(), loss, gradient.T.copy())

    def _expand_at_zero(self, n_columns: int) -> ExpansionPoint | None:
        """Read the loss and the gradient at θ = 0 from `gram`. Return None if it has no usable target columns."""
        n_params = self.problem.n_params
        curvature = self.problem.curvature
        squares = self.gram.diagonal()[n_params:]
        products = self.gram[n_params:, :n_params]
        if not (passes.are_squares_in_range(squares, self.problem) and np.isfinite(products).all()):
            return None
        zeros = np.zeros((n_columns, n_params))  # broadcasts one target to several columns of θ
        return ExpansionPoint(zeros, zeros[:, 0] + curvature * squares / 2, zeros - curvature * products)


@jit_cached
def _run_steps(
    model: tuple[ndarray, ndarray, ndarray, float],
    origin: ExpansionPoint,
    iterate: tuple[ndarray, ndarray, float, bool],
    learning_rates: ndarray,
    first_point: int,
    path: BatchPath,
    scratch: ndarray,
) -> int:
    """Fill `path` from `first_point` on. Return the index of the first point that needs a new expansion point."""
    hessian, l1, l2, max_cancellation = model
    theta, velocity, momentum, nesterov = iterate
    n_columns, n_params = theta.shape
    delta, gradient = scratch[0], scratch[1:]
    for point in range(first_point, len(learning_rates) + 1):
        any_finite = False
        for c in range(n_columns):
            loss = magnitude = origin.loss[c]
            squared_norm = penalty = 0.0
            for j in range(n_params):
                delta[j] = theta[c, j] - origin.theta[c, j]
            for j in range(n_params):
                gradient_change = 0.0
                for m in range(n_params):
                    gradient_change += hessian[j, m] * delta[m]
                gradient[c, j] = origin.gradient[c, j] + gradient_change + l2[c, j] * theta[c, j]
                loss += delta[j] * (origin.gradient[c, j] + gradient_change / 2)
                magnitude += hessian[j, j] * delta[j] ** 2
                squared_norm += gradient[c, j] ** 2
                penalty += l1[c, j] * abs(theta[c, j]) + l2[c, j] * theta[c, j] * theta[c, j] / 2
                path.theta[point, c, j] = theta[c, j]
            if point > first_point and magnitude > max_cancellation * (loss + penalty):
                return point
            path.loss[point, c] = loss + penalty
            path.gradient_norm[point, c] = np.sqrt(squared_norm)
            any_finite |= np.isfinite(loss)
        if point == len(learning_rates) or not any_finite:
            break
        for c in range(n_columns):
            lr = learning_rates[point, c]
            for j in range(n_params):
                velocity[c, j], direction = apply_momentum(gradient[c, j], velocity[c, j], momentum, nesterov)
                theta[c, j] = soft_threshold(theta[c, j] - lr * direction, lr * l1[c, j])
    return len(learning_rates) + 1
