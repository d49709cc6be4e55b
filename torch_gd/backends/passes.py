"""Passes over the whole dataset on the selected back end. θ and the results are float64 NumPy arrays.

θ has shape (n_params, k), and z is a row of the preconditioned design matrix.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.selection import select_backend
from torch_gd.data.matrix import Matrix
from torch_gd.model.problem import Problem


def compute_gradient(problem: Problem, theta: ndarray) -> tuple[ndarray, ndarray]:
    """Return the penalized loss, of shape (k,), and the analytic gradient of its smooth part."""
    sums = select_backend(problem).backend.sum_gradient(problem, theta) * problem.loss.get_scale(problem.weight_sum)
    gradient = sums[1:] if problem.decay is None else sums[1:] + problem.decay * theta
    # The memory layout determines the summation order of later products, so it must not depend on the back end.
    return sums[0] + problem.compute_penalty(theta), np.ascontiguousarray(gradient)


def compute_losses(problem: Problem, thetas: ndarray) -> ndarray:
    """Return the penalized losses, of shape (n_points, k), for `thetas` of shape (n_points, n_params, k)."""
    sums = select_backend(problem).backend.sum_losses(problem, thetas)
    return sums * problem.loss.get_scale(problem.weight_sum) + problem.compute_penalty(thetas)


def compute_unpenalized_loss(problem: Problem, theta: ndarray) -> ndarray:
    """Return the loss without the penalty, of shape (k,)."""
    return compute_losses(replace(problem, penalty=None), theta[None])[0]


def compute_gram(problem: Problem) -> ndarray:
    """Return the Gram matrix: the weighted mean of zzᵀ."""
    return select_backend(problem).backend.sum_gram(problem) / problem.weight_sum


def compute_gram_with_targets(problem: Problem) -> ndarray:
    """Return the Gram matrix of [z, y] if the back end computes it in one pass, and otherwise that of z."""
    sums = select_backend(problem).backend.sum_gram_with_targets(problem)
    return compute_gram(problem) if sums is None else sums / problem.weight_sum


def compute_hessian(problem: Problem, gram: ndarray | None = None) -> ndarray:
    """Return the Hessian of a quadratic loss plus the penalty's smooth part. Passing `gram` saves the pass."""
    hessian = problem.curvature * (compute_gram(problem) if gram is None else gram)
    return hessian if problem.decay is None else hessian + np.diag(problem.decay[:, 0])


def compute_moments(problem: Problem) -> ndarray:
    """Return the weighted means of z and z², of shape (2, n_features), for a preconditioner without whitening."""
    return select_backend(problem).backend.sum_moments(problem) / problem.weight_sum


def compute_moments_with_target(problem: Problem) -> ndarray:
    """Return the means of `sum_moments_with_target` if the back end supports it, and otherwise `compute_moments`."""
    sums = select_backend(problem).backend.sum_moments_with_target(problem)
    return compute_moments(problem) if sums is None else sums / problem.weight_sum


def are_squares_in_range(mean_squares: ndarray, problem: Problem) -> bool:
    """Return whether `mean_squares` is non-empty and unaffected by overflow and underflow in the problem's dtype."""
    limits = torch.finfo(problem.dtype)
    minimum = limits.tiny / limits.eps
    return len(mean_squares) > 0 and all(minimum < value < np.inf for value in mean_squares.tolist())


def transform_features(problem: Problem, X: Matrix) -> Tensor:
    """Return the preconditioned X as a dense tensor."""
    return select_backend(problem).backend.transform_features(problem, X)
