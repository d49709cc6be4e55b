"""Rank detection: which directions of X are significant, and which are only rounding error.

Celsius and Kelvin columns in float32 differ only by rounding error, and fitting that difference gives huge
coefficients. A start time and an end time may differ by as little, and determine y. So a direction at the level of
the rounding error is kept only if a significance test shows that it explains y.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.glm import GlmLoss
from torch_gd.model.losses import MSE
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_deviation, compute_median_residual, compute_nonzero_median
from torch_gd.preconditioning.statistics import EPS, EPS32, ColumnStatistics
from torch_gd.system.devices import to_host

RANK_TOLERANCE = 32 * EPS  # relative to the largest singular value; float64 cannot distinguish a smaller one from 0
FLOAT32_INTEGER_LIMIT = 2**24  # float32 represents every integer below this
SIGNIFICANCE_LEVEL = 1e-3  # probability of keeping a direction that is pure rounding error
MIN_LOADING = 0.01  # relative weight in a direction from which a column is reported as collinear
OUTLIER_DOMINANCE = 1e-4  # below this ratio of median deviation to std, a few outliers determine a column's std
CLIP_FACTOR = 4.0  # the robust test clips residuals at this multiple of their median
MAX_RMS_TO_MEDIAN = 100  # beyond this ratio, a few outliers determine a column's root mean square
MAX_ERROR_ACCUMULATION = 2.5  # bound on a sum of many rounding errors, relative to their root sum of squares
MAX_LEAST_SQUARES_ITERATIONS = 3
MAX_ROBUST_ITERATIONS = 40
R2_TOLERANCE = 1e-9  # a fit has converged when its columns explain less of the residuals than this


@dataclass
class Collinearity:
    """The columns that make up the dropped directions."""

    columns: list[int] = field(default_factory=list)
    is_unresolved: bool = False  # a dropped direction is significant, but is lost in the rounding error of outliers


class PrincipalAxes(NamedTuple):
    """Principal directions of the standardized columns: all of them, or only the smallest."""

    preconditioner: Preconditioner  # the orthonormal columns of its whitening matrix are the directions
    singular_values: ndarray  # the standard deviation along each direction
    max_singular_value: float  # over all directions; it may be an upper bound
    complement: ndarray | None = None  # whitening matrix of the remaining, well-conditioned directions


def estimate_rounding_errors(dataset: Dataset, column_rms: ndarray) -> ndarray:
    """Return a bound on each column's rounding error, from its magnitude and the precision of its sampled values.

    The dtype is not enough: one int64 column converts a whole float32 frame to float64.
    """
    X = to_host(dataset.sample.X.to_dense())
    is_float32 = (X.astype(np.float32) == X).all(0)
    is_integer = ((np.round(X) == X) & (np.abs(X) < FLOAT32_INTEGER_LIMIT)).all(0)
    eps = np.where(is_float32 & ~is_integer, EPS32, EPS)
    # The rounding error of an outlier affects only its own row.
    max_magnitude = MAX_RMS_TO_MEDIAN * compute_nonzero_median(np.abs(X))
    return eps / 2 * np.where(max_magnitude > 0, np.minimum(column_rms, max_magnitude), column_rms)


def select_significant_directions(
    problem: Problem,
    statistics: ColumnStatistics,
    axes: PrincipalAxes,
    rounding_errors: ndarray | None,
    is_penalized: bool,
) -> tuple[Preconditioner, Collinearity]:
    """Return the whitening preconditioner of the significant directions, and the columns of the dropped ones."""
    directions = axes.preconditioner.whitening_matrix
    is_resolved = axes.singular_values > RANK_TOLERANCE * axes.max_singular_value
    whitening_matrix = directions[:, is_resolved] / axes.singular_values[is_resolved]
    whitener = replace(axes.preconditioner, whitening_matrix=whitening_matrix)
    null_space = directions[:, ~is_resolved]
    columns = _find_loaded_columns(null_space)
    if len(columns):
        # The resolved directions, restricted to the collinear columns.
        if axes.complement is None:
            resolved_span = directions[columns][:, is_resolved]
        else:
            resolved_span = np.eye(len(columns)) - null_space[columns] @ null_space[columns].T
        if _has_unresolved_direction(problem.dataset, statistics, resolved_span, columns):
            return _add_complement(whitener, axes), Collinearity(columns.tolist(), is_unresolved=True)

    if problem.dataset.n_samples <= problem.n_params:  # collinearity is then inevitable, and is not reported
        columns = columns[:0]
    if not is_penalized:  # a penalty already bounds the coefficients
        if rounding_errors is None:
            rounding_errors = estimate_rounding_errors(problem.dataset, statistics.rms)
        scaled_errors = rounding_errors * whitener.scale
        whitener, dropped_columns = _drop_rounding_directions(problem, whitener, scaled_errors, axes.complement)
        columns = np.union1d(columns, dropped_columns)
    return _add_complement(whitener, axes), Collinearity(columns.tolist())


def _add_complement(whitener: Preconditioner, axes: PrincipalAxes) -> Preconditioner:
    """Prepend `axes.complement`, orthogonalized against the dropped directions so that θ has minimum norm."""
    if axes.complement is None:
        return whitener
    directions = axes.preconditioner.whitening_matrix
    kept = directions.T @ (whitener.whitening_matrix / np.linalg.norm(whitener.whitening_matrix, axis=0))
    dropped = directions @ np.linalg.qr(kept, "complete").Q[:, whitener.n_outputs :]
    complement = axes.complement - dropped @ (dropped.T @ axes.complement)
    return replace(whitener, whitening_matrix=np.c_[complement, whitener.whitening_matrix])


def _find_loaded_columns(directions: ndarray) -> ndarray:
    """Return the indices of the columns of X that have a loading above `MIN_LOADING` in any of `directions`."""
    return np.flatnonzero((np.abs(directions) > MIN_LOADING * np.linalg.norm(directions, axis=0)).any(1))


def _drop_rounding_directions(
    problem: Problem, whitener: Preconditioner, rounding_errors: ndarray, complement: ndarray | None
) -> tuple[Preconditioner, ndarray]:
    """Drop the directions that are within their rounding error and do not explain y. Also return their columns."""
    errors = rounding_errors[:, None] * whitener.whitening_matrix
    if np.linalg.norm(errors) < 1 / (2 * MAX_ERROR_ACCUMULATION):
        return whitener, np.empty(0, int)
    # Whitening is invariant under rotation. This rotation concentrates the error in the fewest directions.
    rotation = np.linalg.svd(errors, full_matrices=False)[2].T
    rotated = whitener.whitening_matrix @ rotation
    errors = np.abs(errors @ rotation)
    # A sum of columns was rounded at each addition. A few errors may add up in full; many partly cancel.
    is_ambiguous = 2 * np.minimum(errors.sum(0), MAX_ERROR_ACCUMULATION * np.linalg.norm(errors, axis=0)) >= 1
    if not is_ambiguous.any():
        return whitener, np.empty(0, int)

    all_directions = rotated if complement is None else np.c_[rotated, complement]
    test_problem = replace(problem, preconditioner=replace(whitener, whitening_matrix=all_directions), penalty=None)
    is_tested = np.pad(is_ambiguous, (0, all_directions.shape[1] - len(is_ambiguous)))
    is_dropped = ~_test_significance(test_problem, is_tested)[: len(is_ambiguous)]
    # Columns that cancel each other share their effect. A column that is itself pure rounding error gets none.
    cancels = np.linalg.norm(rotated[:, is_dropped], axis=0) > 1 / MIN_LOADING
    normals = np.where(cancels, whitener.whitening_matrix.T @ rotated[:, is_dropped], rotation[:, is_dropped])
    kept = np.linalg.qr(normals, "complete").Q[:, is_dropped.sum() :]
    columns = _find_loaded_columns(np.where(cancels, rotated[:, is_dropped], errors[:, is_dropped]))
    return replace(whitener, whitening_matrix=whitener.whitening_matrix @ kept), columns


def _test_significance(problem: Problem, is_tested: ndarray) -> ndarray:
    """Return a mask of the whitened columns that are not tested, or that explain a target better than chance."""
    if isinstance(problem.loss, GlmLoss):
        problem = _linearize_targets(problem, problem.loss)
    is_fitted = np.r_[[True] * problem.intercept, ~is_tested].astype(bool)
    test_count = is_tested.sum()
    degrees_of_freedom = problem.dataset.n_samples - is_fitted.sum() - 1
    # Tail bounds of the χ² distribution, for one direction and for all of them jointly.
    log_odds = np.log(test_count * problem.dataset.n_targets / SIGNIFICANCE_LEVEL)
    single_threshold = 2 * log_odds
    joint_threshold = test_count + 2 * np.sqrt(test_count * log_odds) + 2 * log_odds

    def compute_chi_square(r2: ndarray) -> ndarray:
        return -degrees_of_freedom * np.log1p(-np.minimum(r2, 1 - EPS))

    is_kept = ~is_tested
    # One outlier in y hides any effect from a least-squares test, so a robust loss also gets a robust test.
    for is_robust in (False, True) if problem.loss.is_residual_based and not problem.loss.quadratic else (False,):
        r2 = _compute_partial_r2(problem, is_fitted, is_robust)[~is_fitted]
        chi_square = compute_chi_square(r2)
        is_significant = (chi_square > single_threshold).any(1)
        remaining_chi_square = compute_chi_square(r2.sum(0)) - chi_square[is_significant].sum(0)
        is_kept[is_tested] |= is_significant | (remaining_chi_square > joint_threshold).any()
    return is_kept


def _linearize_targets(problem: Problem, loss: GlmLoss) -> Problem:
    """Return a least-squares problem that detects the same effects: on class indicators, or on the logarithm of y."""
    if loss.is_classification:
        return replace(problem, loss=MSE(), dataset=problem.dataset.map_targets(loss.encode_targets))
    y = to_host(problem.dataset.sample.y)
    offset = float(y[y > 0].min()) / 2 if y.any() else 1.0  # a count may be 0
    return replace(problem, loss=MSE(), dataset=problem.dataset.map_targets(lambda y: (y + offset).log()))


def _compute_partial_r2(problem: Problem, is_fitted: ndarray, is_robust: bool) -> ndarray:
    """Return each whitened column's R² on the residuals of the fitted columns, of shape (n_params, n_targets)."""
    phi = np.zeros((problem.n_params, problem.dataset.n_targets))
    for _ in range(MAX_ROBUST_ITERATIONS if is_robust else MAX_LEAST_SQUARES_ITERATIONS):
        limit = CLIP_FACTOR * compute_median_residual(problem, phi) if is_robust else np.full(phi.shape[1], np.inf)
        moments = _compute_residual_moments(problem, phi, limit)
        r2 = np.nan_to_num(moments[1:] ** 2 / moments[0])
        if r2[is_fitted].sum(0).max() < R2_TOLERANCE:
            break
        phi[is_fitted] -= moments[1:][is_fitted]
    return r2


def _compute_residual_moments(problem: Problem, phi: ndarray, limit: ndarray) -> ndarray:
    """Return the weighted mean of r², followed by that of each column times r, with r clipped at ±`limit`."""
    device_phi = problem.to_tensor(phi)
    device_limit = problem.to_tensor(limit)

    def reduce_chunk(block: Block) -> torch.Tensor:
        Z, y, weight = problem.build_design(block)
        residuals = (Z @ device_phi - y).clamp(-device_limit, device_limit)
        weighted = residuals if weight is None else residuals * weight[:, None]
        return torch.cat([(weighted * residuals).sum(0, keepdim=True), Z.T @ weighted])

    return problem.dataset.reduce_chunks(reduce_chunk, parallel=False) / problem.weight_sum


def _has_unresolved_direction(
    dataset: Dataset, statistics: ColumnStatistics, resolved_span: ndarray, columns: ndarray
) -> bool:
    """Return whether a sample of `columns`, robustly scaled by row and column, has a higher rank than was resolved."""
    X, _, weight = dataset.sample
    values = to_host(X.select_columns(torch.from_numpy(columns)))
    if weight is not None:
        values = values[to_host(weight) > 0]
    if not values.size:
        return False
    deviation = compute_median_deviation(values)
    if not ((deviation > 0) & (deviation < OUTLIER_DOMINANCE * statistics.std[columns])).any():
        return False
    is_centered = statistics.mean.any()
    Z = (values - np.median(values, 0) * is_centered) / np.where(deviation > 0, deviation, 1)
    Z = np.c_[Z, np.full(len(Z), float(is_centered))]  # the intercept's column
    Z /= np.maximum(np.abs(Z).max(1, keepdims=True), 1)
    rank = np.linalg.matrix_rank(Z, rtol=OUTLIER_DOMINANCE) - is_centered
    return bool(rank > np.linalg.matrix_rank(resolved_span, tol=0.5))
