"""Column means, standard deviations and correlations, accurate for any offset and any unit."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.backends.numba.target_products import MAX_APPENDED_TARGETS, compute_target_products, uses_target_products
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.data.sparse import SparseMatrix
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.system.devices import CPU, NUMPY_DTYPES, to_host

EPS = float(np.finfo(np.float64).eps)
EPS32 = float(np.finfo(np.float32).eps)
# Limits on the leading rows that give the initial estimate of each column's shift and unit.
MAX_HEAD_ROWS = 32
MAX_HEAD_VALUES = 2**18
MAX_SQUARED_MEAN_TO_VARIANCE = 1e4  # at this ratio, the variance loses four digits to cancellation
MAX_PASSES = 6  # the unit may change once for overflow and once for underflow, and the shift three times
RESCALE_FACTOR = 2.0**560  # maps any value whose square overflows or underflows to one whose square does not
UNDERFLOW_THRESHOLD = 1e-250  # a smaller mean square may have lost terms to underflow
MAX_NUMPY_VALUES = 2**15  # up to this many values, NumPy measures y faster than a pass can be set up


class TargetMoments(NamedTuple):
    """The moments that determine a quadratic loss and its gradient at θ = 0."""

    mean: ndarray  # (n_targets,); 0 without an intercept
    mean_square: ndarray  # (n_targets,)
    covariance: ndarray  # (n_features, n_targets)


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """Weighted statistics of each column. Without an intercept, `mean` is 0 and the others are uncentered."""

    mean: ndarray
    std: ndarray  # exactly 0 for a constant column
    correlation: ndarray | None = None
    targets: TargetMoments | None = None  # if the same pass measured them

    @property
    def rms(self) -> ndarray:
        """The root mean square of each column."""
        return np.hypot(self.mean, self.std)

    def build_standardizer(self, ridge_factor: ndarray | float = 0.0) -> Preconditioner:
        """Return the preconditioner that centers each column and scales std² + ridge_factor² to 1."""
        return Preconditioner(self.mean, _invert_positive(np.hypot(self.std, ridge_factor)))


def compute_column_statistics(problem: Problem, correlation: bool = False, targets: bool = False) -> ColumnStatistics:
    """Measure the columns of the problem's dataset, usually in one pass.

    The pass sums (x − shift) / unit, with both estimated from the leading rows. It is repeated with better estimates
    after overflow, underflow or cancellation.

    Args:
        problem: the data, the dtype of the sums, and whether there is an intercept.
        correlation: whether to compute the correlation matrix.
        targets: whether to compute `TargetMoments`, if the back end can do so in the same pass.

    Raises:
        NonFiniteError: if a sum is NaN or infinite in any unit.
    """
    dataset = problem.dataset
    head_count = max(1, min(MAX_HEAD_ROWS, MAX_HEAD_VALUES // dataset.n_features))
    local_head = to_host(dataset.read_rows(0, min(dataset.n_local_samples, head_count)).X.to_dense())
    head = np.concatenate(dataset.shard.all_gather(local_head))[:head_count]
    shift = head[0] * problem.intercept
    if dataset.matrix_type is SparseMatrix and isinstance(sample := dataset.sample.X, SparseMatrix):
        # The mean of a rare feature is far from its nonzero values, so that shift would need a second pass.
        shift[sample.count_stored_entries().numpy() < len(sample) / 2] = 0
    max_deviation = np.abs(head - shift).max(0)
    unit = round_up_to_power_of_two(np.where(max_deviation > 0, max_deviation, np.abs(shift)))
    may_underflow = (max_deviation == 0) & (shift == 0) & (dataset.dtype == torch.float64)
    may_overflow = dataset.dtype == torch.float64
    measure = _compute_covariance if correlation else _compute_variances

    for _ in range(MAX_PASSES):
        shift = shift.astype(NUMPY_DTYPES[problem.dtype]).astype(np.float64)  # rounded as in the pass
        rescaled = replace(problem, preconditioner=Preconditioner(shift, 1 / unit), penalty=None)
        offset, covariance, target_moments = measure(rescaled, targets)
        variance = covariance.diagonal() if correlation else covariance
        if not (is_finite := np.isfinite(variance)).all():
            if not may_overflow:
                raise NonFiniteError
            unit = np.where(is_finite, unit, unit * RESCALE_FACTOR)
            may_overflow = False
            continue
        if (underflows := may_underflow & (variance < UNDERFLOW_THRESHOLD)).any():
            may_underflow[:] = False
            magnified = replace(rescaled, preconditioner=Preconditioner(shift, RESCALE_FACTOR * underflows))
            underflows &= passes.compute_moments(magnified)[1] > 0
            if underflows.any():
                unit = np.where(underflows, 1 / RESCALE_FACTOR, unit)
                continue
        variance = np.maximum(variance, 0)
        shift = shift + offset * unit
        if (offset**2 <= MAX_SQUARED_MEAN_TO_VARIANCE * variance).all():
            break

    std = np.sqrt(variance)
    valid_target_moments = None
    if passes.are_squares_in_range(target_moments.mean_square, problem):
        valid_target_moments = target_moments._replace(covariance=target_moments.covariance * unit[:, None])
    if not correlation:
        return ColumnStatistics(shift, std * unit, targets=valid_target_moments)
    inverse_std = _invert_positive(std)
    return ColumnStatistics(shift, std * unit, covariance * inverse_std * inverse_std[:, None], valid_target_moments)


def compute_target_statistics(problem: Problem) -> ColumnStatistics:
    """Return the mean and the standard deviation of each target."""
    dataset = problem.dataset
    n_samples = dataset.n_local_samples
    is_simple = not dataset.is_weighted and not dataset.shard.is_distributed and dataset.device == CPU
    if dataset.in_memory_block is not None and is_simple and n_samples * dataset.n_targets <= MAX_NUMPY_VALUES:
        y = to_host(dataset.in_memory_block.y).T
        shifted = y - y[:, :1] * problem.intercept
        offset = shifted.sum(1) / n_samples * problem.intercept
        variance = np.square(shifted - offset[:, None]).sum(1) / n_samples
        if ((variance > UNDERFLOW_THRESHOLD) & (variance < np.inf)).all():  # otherwise y needs rescaling
            return ColumnStatistics(y[:, 0] * problem.intercept + offset, np.sqrt(variance))
    targets = dataset.map_blocks(lambda block: block._replace(X=DenseMatrix(block.y)), eager=True)
    return compute_column_statistics(replace(problem, dataset=targets, dtype=torch.float64, preconditioner=None))


def center_gram(gram: ndarray, intercept: bool) -> tuple[ndarray, ndarray]:
    """Return the column means and the covariance, from the Gram matrix of the design."""
    mean = gram[0, intercept:] * intercept
    return mean, gram[intercept:, intercept:] - mean[:, None] * mean


def round_up_to_power_of_two(values: ndarray) -> ndarray:
    """Return the next power of two above each value, and 1 for 0. Division by it is exact."""
    return np.ldexp(1.0, np.minimum(np.maximum(np.frexp(values)[1], -1000), 1000))


def _compute_covariance(problem: Problem, targets: bool) -> tuple[ndarray, ndarray, TargetMoments]:
    """Return the means, the covariance, and the target moments, which are empty if the pass excluded the targets."""
    d = problem.dataset.n_features
    appends_targets = targets and problem.dataset.n_targets <= MAX_APPENDED_TARGETS
    gram = passes.compute_gram_with_targets(problem) if appends_targets else passes.compute_gram(problem)
    means, covariance = center_gram(gram, problem.intercept)
    target_moments = TargetMoments(means[d:], gram.diagonal()[problem.n_params :], covariance[:d, d:])
    if targets and uses_target_products(problem):
        mean_square, products = compute_target_products(problem)
        mean = products[0] * problem.intercept
        target_moments = TargetMoments(mean, mean_square, products[problem.intercept :] - np.outer(means, mean))
    return means[:d], covariance[:d, :d], target_moments


def _compute_variances(problem: Problem, targets: bool) -> tuple[ndarray, ndarray, TargetMoments]:
    """Return the same as `_compute_covariance`, with only the diagonal of the covariance."""
    d = problem.dataset.n_features
    moments = passes.compute_moments_with_target(problem) if targets else passes.compute_moments(problem)
    means = moments[0] * problem.intercept
    mean_squares = moments[1]
    target_moments = TargetMoments(means[d:], mean_squares[d:], moments[2:, :d].T - means[:d, None] * means[d:])
    return means[:d], mean_squares[:d] - means[:d] ** 2, target_moments


def _invert_positive(values: ndarray) -> ndarray:
    """Return 1 / values where they are positive, and 0 elsewhere."""
    return np.divide(1, values, out=np.zeros(len(values)), where=values > 0)
