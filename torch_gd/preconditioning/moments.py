"""Sufficient statistics of a quadratic loss: the weighted mean and covariance of [X, y].

One pass over streamed data measures them. They are then presented as a small weighted dataset with the same mean and
covariance, on which every back end and engine computes the same loss, gradient and Hessian as on the source.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.model.losses import MSE
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import compute_column_statistics
from torch_gd.system import devices
from torch_gd.system.distributed import Shard

MIN_CORRELATION_EIGENVALUE = 1e-5  # along a direction with less variance, the loss would keep too few digits
MAX_MEAN_TO_STD = 1e3  # beyond this ratio, the rounding error of the moment rows would be significant


class SufficientStatistics(NamedTuple):
    """The moments of the columns of [X, y]."""

    mean: ndarray  # (n_columns,)
    covariance_factor: ndarray  # F of shape (rank, n_columns), where FᵀF is the covariance


@dataclass(frozen=True, kw_only=True)
class _MomentDataset(Dataset):
    """The moment rows of `source`. Passes read those rows, but `n_samples` and samples are those of `source`."""

    source: Dataset

    @classmethod
    def wrap(cls, moment_rows: Dataset, source: Dataset) -> "_MomentDataset":
        return cls(**{field.name: getattr(moment_rows, field.name) for field in fields(Dataset)}, source=source)

    def sample_evenly(self, row_count: int) -> Block:
        return self.source.sample_evenly(row_count)

    def map_targets(self, function: Callable[[Tensor], Tensor]) -> Dataset:
        """Replace y with `function(y)`. Only an affine function preserves the equality of the moments."""
        return self.wrap(super().map_targets(function), self.source.map_targets(function))


def compress_to_moments(dataset: Dataset, total_weight: float) -> Dataset:
    """Return a small in-memory dataset with the moments of a dense `dataset`, or `dataset` if it is ill-conditioned."""
    statistics = _compute_sufficient_statistics(dataset, total_weight)
    if statistics is None:
        return dataset
    rows, weights = map(torch.from_numpy, build_moment_rows(*statistics, total_weight))
    block = Block(DenseMatrix(rows[:, : dataset.n_features]), rows[:, dataset.n_features :], weights)
    block = block.to(torch.float64, torch.float64, dataset.device)
    return _MomentDataset.wrap(Dataset.from_block(block, Shard(0, dataset.n_samples)), dataset)


def build_moment_rows(mean: ndarray, covariance_factor: ndarray, total_weight: float) -> tuple[ndarray, ndarray]:
    """Return 2·rank + 1 rows with these `SufficientStatistics`, and equal weights that sum to `total_weight`."""
    offsets = np.sqrt(len(covariance_factor) + 0.5) * covariance_factor
    rows = mean + np.r_[offsets, -offsets, np.zeros((1, len(mean)))]
    return rows, np.full(len(rows), total_weight / len(rows))


def _compute_sufficient_statistics(dataset: Dataset, total_weight: float) -> SufficientStatistics | None:
    """Measure the moments in one pass. Return None if a loss computed from them would lose precision."""
    dtype = torch.promote_types(dataset.dtype, dataset.target_dtype)
    n_features = dataset.n_features

    def append_targets(block: Block) -> Block:
        columns = devices.allocate_tensor((len(block.y), n_features + dataset.n_targets), dtype, dataset.device)
        devices.copy_into(block.X.to_dense(), columns[:, :n_features])
        devices.copy_into(block.y, columns[:, n_features:])
        return block._replace(X=DenseMatrix(columns))

    problem = Problem(dataset.map_blocks(append_targets), MSE(), True, torch.float64, total_weight)
    statistics = compute_column_statistics(problem, correlation=True)
    assert statistics.correlation is not None
    nonconstant = statistics.std > 0
    eigenvalues, eigenvectors = np.linalg.eigh(statistics.correlation[np.ix_(nonconstant, nonconstant)])
    has_large_mean = abs(statistics.mean) > MAX_MEAN_TO_STD * statistics.std
    if (eigenvalues < MIN_CORRELATION_EIGENVALUE).any() or has_large_mean[nonconstant].any():
        return None
    factor = np.zeros((len(eigenvalues), len(nonconstant)))
    factor[:, nonconstant] = np.sqrt(eigenvalues)[:, None] * eigenvectors.T * statistics.std[nonconstant]
    return SufficientStatistics(statistics.mean, factor)
