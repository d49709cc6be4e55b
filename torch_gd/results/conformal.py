"""Conformal prediction: the half-width of an interval is a quantile of the absolute residuals of held-out rows."""

from collections.abc import Callable
from math import ceil
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import Matrix
from torch_gd.errors import ConfigError
from torch_gd.model.glm import Gamma, Poisson
from torch_gd.results.prediction import apply_inverse_link
from torch_gd.system.devices import to_host

MAX_RESIDUAL_ROWS = 4096  # the coverage of a 95% interval then has a standard deviation of 0.3 points
RANK_ROUNDING = 1e-9  # level · (row count + 1) may exceed an integer by its rounding error


def compute_noise_scale(loss: Any, prediction: Any) -> Any:
    """Return the standard deviation of y at `prediction`, up to a constant factor. It is 1 except for two losses."""
    if isinstance(loss, Poisson):
        return prediction**0.5
    return prediction if isinstance(loss, Gamma) else 1.0


def compute_pearson_residuals(loss: Any, y: Any, prediction: Any) -> Any:
    """Return y − prediction divided by `compute_noise_scale`, for arrays or tensors."""
    return (y - prediction) / compute_noise_scale(loss, prediction)


def sample_residuals(dataset: Dataset, compute_z: Callable[[Matrix], Tensor], loss: Any) -> ndarray:
    """Return the Pearson residuals of evenly drawn rows with a positive weight, of shape (m, n_targets).

    This is a collective call.
    """
    fraction = min(1.0, MAX_RESIDUAL_ROWS / dataset.n_samples)

    def sample_chunk(block: Block) -> ndarray:
        row_count = len(block.y)
        indices = torch.arange(ceil(fraction * row_count), dtype=torch.float64, device=block.y.device)
        X, y, weight = block.take_rows((indices / fraction).long().clamp(max=row_count - 1))
        prediction = apply_inverse_link(loss, compute_z(X).double()).view_as(y)
        residuals = to_host(compute_pearson_residuals(loss, y, prediction))
        return residuals if weight is None else residuals[to_host(weight) > 0]

    local_residuals = np.concatenate(list(dataset.map_chunks(sample_chunk, parallel=False)))
    return np.concatenate(dataset.shard.all_gather(local_residuals))


def compute_conformal_quantile(residuals: ndarray, level: float) -> ndarray:
    """Return the ⌈(m + 1)·level⌉-th smallest of the m absolute `residuals`, of shape (n_targets,).

    Raises:
        ConfigError: if there are too few residuals for `level`.
    """
    rank = max(1, ceil((len(residuals) + 1) * level - RANK_ROUNDING))
    if rank > len(residuals):
        raise ConfigError(
            f"A conformal interval with level={level} needs at least {ceil(level / (1 - level) - RANK_ROUNDING):,} "
            f"held-out rows, and the model has {len(residuals):,}. Lower the level, or hold out more rows."
        )
    return np.partition(abs(residuals), rank - 1, axis=0)[rank - 1]
