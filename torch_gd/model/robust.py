"""Outlier-resistant estimates of scale and curvature, from the dataset's sample. Each has one value per column of θ.

They evaluate ρ(r), which only a residual-based `Loss` defines. `compute_residual_loss` enforces that for all of them.
"""

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import ConfigError
from torch_gd.model.losses import PointwiseLoss
from torch_gd.model.problem import Problem
from torch_gd.system.devices import CPU, to_host

# Multiples of the median residual at which the secant curvature is evaluated: one for the bulk, two for the tail.
SECANT_MULTIPLES = (2.0, 2e2, 2e4)
MAX_TILE_VALUES = 2**16  # of the sample, so that its shifted copy stays in the cache


def compute_residual_loss(loss: PointwiseLoss, residuals: ndarray) -> ndarray:
    """Return ρ(r) for each element of `residuals`.

    Raises:
        ConfigError: if `loss` is not residual-based.
    """
    if not loss.is_residual_based:
        raise ConfigError(
            f"loss={type(loss).__name__} is not a function of the residual, which lr=auto, a penalty set to cv, and "
            "l2 with precondition=whiten require. Give lr without those options, or derive the loss from `Loss`."
        )
    return loss.value(torch.from_numpy(np.asarray(residuals, np.float64)), *loss.parameters).numpy()


def compute_symmetric_loss(loss: PointwiseLoss, magnitudes: ndarray) -> ndarray:
    """Return the mean of ρ at `magnitudes` and at `-magnitudes`."""
    return (compute_residual_loss(loss, magnitudes) + compute_residual_loss(loss, -magnitudes)) / 2


def compute_sample_residuals(problem: Problem, theta: ndarray) -> ndarray:
    """Return f(X) − y on the sampled rows of positive weight, of shape (n_rows, k)."""
    _, y, weight = problem.dataset.sample
    residuals = compute_sample_predictions(problem, theta) - to_host(y)
    return residuals if weight is None or not weight.any() else residuals[weight.numpy() > 0]


def compute_sample_predictions(problem: Problem, theta: ndarray) -> ndarray:
    """Return the linear predictor of each sampled row, of shape (n_rows, k)."""
    X = problem.dataset.sample.X
    n_intercepts = int(problem.intercept)
    coef = theta[n_intercepts:]
    shift = np.zeros(X.shape[1])
    if problem.preconditioner:
        coef = problem.preconditioner.to_coefficients(coef)
        shift = problem.preconditioner.shift
    if isinstance(X, DenseMatrix):  # NumPy, because torch's threads would hang in a forked process
        tiles = np.array_split(X.values.numpy(), 1 + X.values.numel() // MAX_TILE_VALUES)
        product = np.concatenate([(tile - shift) @ coef for tile in tiles])
    else:
        product = X.to(torch.float64, CPU).matmul(torch.tensor(coef), torch.tensor(shift)).numpy()
    return product + theta[:n_intercepts].sum(0)


def compute_median_residual(problem: Problem, theta: ndarray) -> ndarray:
    """Return the median |r| of the rows with a positive loss, or the largest |r| if there are none."""
    residuals = compute_sample_residuals(problem, theta)
    magnitudes = np.abs(residuals)
    median = compute_nonzero_median(magnitudes * (compute_residual_loss(problem.loss, residuals) > 0))
    return np.where(median > 0, median, magnitudes.max(0))


def estimate_curvature(problem: Problem, residual_scale: ndarray) -> ndarray:
    """Return the secant curvature along a whitened column. With linear tails it decreases with `residual_scale`."""
    loss = problem.loss
    if loss.quadratic:
        return np.full(len(residual_scale), problem.curvature)
    magnitudes = np.outer(SECANT_MULTIPLES, residual_scale)
    secants = (2 * compute_symmetric_loss(loss, magnitudes) / magnitudes**2).max(0)
    return problem.loss_scale * np.fmin(np.where(secants > 0, secants, np.nan), loss.curvature)


def compute_median_deviation(values: ndarray) -> ndarray:
    """Return the median absolute deviation of each column, excluding the values that equal its median."""
    median = np.sort(values, axis=0)[len(values) // 2]
    return compute_nonzero_median(np.abs(values - median))


def compute_nonzero_median(magnitudes: ndarray) -> ndarray:
    """Return the median of the positive entries of each column, or 0 if there are none."""
    n_rows, n_columns = magnitudes.shape
    positive_counts = (magnitudes > 0).sum(0)
    return np.sort(magnitudes, axis=0)[n_rows - 1 - positive_counts // 2, np.arange(n_columns)]
