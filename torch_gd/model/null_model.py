"""The intercept-only model of a `GlmLoss`, and the mean curvature of that loss, estimated on the dataset's sample."""

import numpy as np
import torch
from numpy import ndarray

from torch_gd.model.glm import GlmLoss
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_sample_predictions
from torch_gd.system.devices import to_host

MIN_RELATIVE_CURVATURE = 1e-12  # of the null model's; on separable classes the curvature vanishes


def get_glm_loss(problem: Problem) -> GlmLoss:
    """Return the loss of a problem that is known to be a generalized linear model."""
    assert isinstance(problem.loss, GlmLoss)
    return problem.loss


def estimate_null_phi(problem: Problem) -> ndarray:
    """Return the φ that predicts the mean target for every row; 0 without an intercept."""
    phi = np.zeros((problem.n_params, problem.n_outputs))
    if problem.intercept:
        phi[0] = get_glm_loss(problem).link(_estimate_target_mean(problem)).numpy()
    return phi


def estimate_null_curvature(problem: Problem) -> float:
    """Return the second derivative of the loss at the prediction of the mean target, averaged over the columns."""
    loss, mean = get_glm_loss(problem), _estimate_target_mean(problem)[None]
    return problem.loss_scale * float(loss.compute_curvatures(loss.link(mean), mean).mean())


def estimate_mean_curvature(problem: Problem, phi: ndarray) -> ndarray:
    """Return the mean second derivative of the loss at `phi`, for each column."""
    predictions = torch.from_numpy(compute_sample_predictions(problem, phi))
    curvatures = get_glm_loss(problem).compute_curvatures(predictions, problem.dataset.sample.y)
    mean = problem.loss_scale * _average_rows(problem, curvatures.numpy())
    return np.fmax(mean, MIN_RELATIVE_CURVATURE * estimate_null_curvature(problem))


def _estimate_target_mean(problem: Problem) -> torch.Tensor:
    """Return the mean of each encoded target, kept half a row away from the values where the link is infinite."""
    loss, y = get_glm_loss(problem), problem.dataset.sample.y
    mean = _average_rows(problem, to_host(loss.encode_targets(y)))
    half_row = 0.5 / len(y)
    if loss.is_classification:
        mean = np.where(mean < 1, mean, 1 - half_row)
    return torch.from_numpy(np.where(mean > 0, mean, half_row))


def _average_rows(problem: Problem, values: ndarray) -> ndarray:
    weight = problem.dataset.sample.weight
    if weight is None or not weight.any():
        return values.mean(0)
    row_mask = weight.numpy() > 0
    return np.average(values[row_mask], 0, to_host(weight)[row_mask])
