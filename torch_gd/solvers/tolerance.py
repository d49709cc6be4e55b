"""The default tolerances, and the reference losses that make a suboptimality relative."""

import numpy as np
from numpy import ndarray

from torch_gd.model.losses import PointwiseLoss
from torch_gd.model.problem import Problem
from torch_gd.model.robust import (
    compute_median_deviation,
    compute_nonzero_median,
    compute_residual_loss,
    compute_sample_residuals,
)
from torch_gd.preconditioning.statistics import EPS
from torch_gd.system.devices import to_host

TRIM_FACTOR = 10.0  # times the median row's loss: no row counts for more in the trimmed loss
# Relative to the deviation of y: an exact fit is measured against residuals of this size, and not against 0.
EXACT_FIT_RESIDUAL = EPS**0.25
EXACT_GLM_FIT_ROUNDINGS = 1e3  # a smaller loss is mostly the rounding error of its terms, which cancel


def get_default_tolerance(loss: PointwiseLoss, is_batch: bool) -> float:
    """Return the relative suboptimality that counts as converged. A non-smooth loss converges more slowly."""
    if not loss.is_smooth:
        return 1e-6 if is_batch else 1e-3
    return 1e-9 if is_batch else 1e-4


def compute_glm_reference_loss(loss: ndarray, curvature: float | ndarray) -> ndarray:
    """Return the loss of a generalized linear model, or that of a small error in z if the data lies on the model."""
    return np.where(loss > EXACT_GLM_FIT_ROUNDINGS * EPS * curvature, loss, curvature * EXACT_FIT_RESIDUAL**2 / 2)


def compute_trimmed_loss(problem: Problem, phi: ndarray) -> ndarray:
    """Return the objective at each column of `phi`, with the loss of each outlier capped.

    One extreme y makes the optimal Huber loss so large that every θ would be within a small fraction of it.
    """
    loss = problem.loss
    row_losses = compute_residual_loss(loss, compute_sample_residuals(problem, phi))
    # The optimum of a non-smooth loss interpolates one row per parameter, and the median must ignore those rows.
    descending_losses = np.sort(row_losses, axis=0)[::-1]
    median_index = np.maximum((row_losses > 0).sum(0) - problem.n_params, 0) // 2
    median_loss = descending_losses[median_index, np.arange(len(median_index))]
    cap = TRIM_FACTOR * np.where(median_index > 0, median_loss, compute_nonzero_median(row_losses))
    if loss.curvature < np.inf and (smoothed_loss := loss.rounded(loss.curvature)):
        cap = np.maximum(cap, smoothed_loss.high**2 / loss.curvature / 2)  # the quadratic region has no outliers

    sample_weight = problem.dataset.sample.weight
    weight = None if sample_weight is None or not sample_weight.any() else to_host(sample_weight[sample_weight > 0])
    trimmed_loss = problem.loss_scale * np.average(np.minimum(row_losses, cap), 0, weight) + problem.compute_penalty(
        phi
    )
    return np.maximum(trimmed_loss, compute_exact_fit_loss(problem)) if loss.curvature == np.inf else trimmed_loss


def compute_exact_fit_loss(problem: Problem) -> ndarray:
    """Return the reference loss of each target for data that lies on the model."""
    loss, smoothed_loss = problem.loss, problem.loss.rounded(problem.loss.curvature)
    residual = EXACT_FIT_RESIDUAL * compute_median_deviation(to_host(problem.dataset.sample.y))
    linear_loss = np.inf if smoothed_loss is None else (smoothed_loss.high - smoothed_loss.low) / 2 * residual
    return problem.loss_scale * np.fmin(loss.curvature * residual**2 / 2, linear_loss)
