"""Whitening: a preconditioner under which the Hessian of a quadratic loss is a multiple of the identity.

`compute_whitening` uses the cheapest method that is accurate for the data:

    Cholesky factor of the covariance    well-conditioned columns; one pass
    principal axes                       ill-conditioned or collinear columns; further passes, and rank detection
    XXᵀ, or SVD or QR of the rows        fewer rows than columns; no matrix of shape (n_features, n_features)

A ridge penalty enters as `ridge_factor`: the penalty is ‖ridge_factor @ coef‖², in units of variance. A vector
represents a diagonal matrix. Below, "Hessian" means the covariance plus ridge_factorᵀ·ridge_factor.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.backends.numba import sparse_gram
from torch_gd.backends.numba.target_products import uses_target_products
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.losses import HalfMSE
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.collinearity import (
    RANK_TOLERANCE,
    Collinearity,
    PrincipalAxes,
    select_significant_directions,
)
from torch_gd.preconditioning.statistics import EPS, EPS32, ColumnStatistics, center_gram, compute_column_statistics
from torch_gd.system.devices import to_host
from torch_gd.system.limits import get_limits

MAX_CHEAP_COVARIANCE_COLUMNS = 1024  # up to this many, ridge uses the covariance even with fewer rows than columns
# Limits on the column norms of a whitening matrix from a Cholesky factor.
MAX_WHITENING_NORM = 1e4  # loses at most half the digits of a float64 covariance
MAX_WHITENING_NORM_FLOAT32 = 30.0  # keeps the error of a float32 covariance below 1e-3
MIN_FLOAT32_GRAM_FLOPS = 1e8  # a smaller Gram matrix is always summed in float64
MIN_RELATIVE_EIGENVALUE = 1e-13  # a covariance does not resolve smaller eigenvalues
MIN_ROW_GRAM_EIGENVALUE = 1e-4  # relative; the eigenvectors of XXᵀ then give directions that are accurate to 1e-12
COLLINEAR_PIVOT = 1e-3  # a column with a smaller Cholesky pivot depends on the earlier columns
CHOLESKY_JITTER = 1e-11
COLUMNS_PER_PASS = 40  # the Gram matrix of this many columns costs about one pass
SPARSE_VALUE_COST = 8  # cost of a sparse entry in a pass, relative to a dense value


@dataclass(frozen=True, eq=False)
class Whitening:
    """A preconditioner under which the Hessian is the identity."""

    preconditioner: Preconditioner
    statistics: ColumnStatistics
    ridge_factor: ndarray | None = None  # on the whitened columns
    collinearity: Collinearity = field(default_factory=Collinearity)
    is_approximate: bool = False  # the covariance was summed in float32
    is_rank_deficient: bool = False  # directions were dropped because the Hessian is singular along them


def compute_whitening(
    problem: Problem,
    ridge_factor: ndarray | None,
    rounding_errors: ndarray | None = None,
    allow_approximate: bool = False,
) -> Whitening:
    """Whiten the problem's columns.

    Args:
        problem: without a preconditioner.
        ridge_factor: of shape (n_features,) or (n_features, n_features); None without a ridge penalty.
        rounding_errors: a bound for each column; by default it is estimated from the column's values.
        allow_approximate: whether the covariance of float32 data may be summed in float32.
    """
    if _should_factorize_rows(problem, ridge_factor):
        if ridge_factor is None:
            return _whiten_by_svd(problem, rounding_errors)
        return _whiten_row_space(problem, ridge_factor)

    dataset = problem.dataset
    with_targets = allow_approximate and problem.loss.quadratic  # their moments replace the solver's first pass
    # With many targets, float64 moments cost less than the pass that would verify a solution from float32 ones.
    prefers_float64 = with_targets and uses_target_products(problem) and dataset.n_features < 4 * dataset.n_targets
    if (
        allow_approximate
        and not prefers_float64
        and dataset.n_samples * dataset.n_features**2 > MIN_FLOAT32_GRAM_FLOPS
        and not dataset.is_streamed_on_any_rank()  # a streamed pass is bound by I/O, so float32 gains nothing
        and dataset.dtype == dataset.target_dtype == torch.float32
    ):
        with suppress(NonFiniteError):  # the sums may overflow only in float32
            float32_problem = replace(problem, dtype=torch.float32)
            statistics = compute_column_statistics(float32_problem, correlation=True, targets=with_targets)
            if whitening := _whiten_by_cholesky(statistics, ridge_factor, MAX_WHITENING_NORM_FLOAT32):
                return replace(whitening, is_approximate=True)
    statistics = compute_column_statistics(problem, correlation=True, targets=with_targets)
    whitening = _whiten_by_cholesky(statistics, ridge_factor, MAX_WHITENING_NORM, rounding_errors)
    return whitening or _whiten_by_principal_axes(problem, statistics, ridge_factor, rounding_errors)


def estimate_whitening_cost(problem: Problem, ridge_factor: ndarray | None) -> float:
    """Return the approximate cost of `compute_whitening` in passes, or infinity if it exceeds the resource limits."""
    dataset = problem.dataset
    n, d = dataset.n_samples, dataset.n_features
    max_columns = get_limits().max_whitened_columns
    dense_pass_cost = max(1.0, d / (SPARSE_VALUE_COST * max(dataset.values_per_row, 1)))
    if _should_factorize_rows(problem, ridge_factor):
        is_feasible = n <= max_columns and (dense_pass_cost == 1 or n * d <= max_columns**2)
        return dense_pass_cost * n / 2 if is_feasible else np.inf
    if d > max_columns:
        return np.inf
    return dense_pass_cost * d / COLUMNS_PER_PASS * (sparse_gram.estimate_relative_cost(dataset) + 6 * d / n)


# Whitening from the covariance


def _whiten_by_cholesky(
    statistics: ColumnStatistics, ridge_factor: ndarray | None, max_norm: float, rounding_errors: ndarray | None = None
) -> Whitening | None:
    """Whiten with a Cholesky factor. Return None if a direction is too small for that, or may be rounding error."""
    standardizer, hessian = _standardize_hessian(statistics, ridge_factor)
    try:
        matrix = _invert_lower_triangular(np.linalg.cholesky(hessian)).T
    except np.linalg.LinAlgError:
        return None
    if not (np.linalg.norm(matrix, axis=0) < max_norm).all():
        return None
    if ridge_factor is None:
        if rounding_errors is None:  # values of any dtype may have been rounded to float32 earlier
            rounding_errors = EPS32 * statistics.rms
        scaled_errors = (rounding_errors * standardizer.scale)[standardizer.scale > 0]
        if (4 * scaled_errors @ np.abs(matrix) > 1).any():
            return None
    whitener = _attach_matrix(standardizer, matrix)
    return Whitening(whitener, statistics, transform_ridge_factor(whitener, ridge_factor))


def _whiten_by_principal_axes(
    problem: Problem, statistics: ColumnStatistics, ridge_factor: ndarray | None, rounding_errors: ndarray | None
) -> Whitening:
    """Whiten along the significant principal axes."""
    standardizer, hessian = _standardize_hessian(statistics, ridge_factor)
    axes = None
    if ridge_factor is None and len(hessian) > get_limits().max_full_decomposition_columns:
        axes = _compute_smallest_axes(problem, statistics, standardizer, hessian, rounding_errors)
    axes = axes or _compute_principal_axes(problem, standardizer, hessian, ridge_factor)
    whitener, collinearity = select_significant_directions(
        problem, statistics, axes, rounding_errors, is_penalized=ridge_factor is not None
    )
    whitened_ridge = transform_ridge_factor(whitener, ridge_factor)
    is_rank_deficient = whitener.n_outputs < len(hessian)
    return Whitening(whitener, statistics, whitened_ridge, collinearity, is_rank_deficient=is_rank_deficient)


def _compute_principal_axes(
    problem: Problem,
    standardizer: Preconditioner,
    hessian: ndarray,
    ridge_factor: ndarray | None,
    subspace: ndarray | None = None,
) -> PrincipalAxes:
    """Return the principal axes of the nonconstant columns, or of the orthonormal `subspace` that `hessian` is on.

    A covariance resolves only half the digits. A second pass on the approximately whitened columns resolves the rest,
    which gives the accuracy of a QR decomposition.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    stds = np.sqrt(np.maximum(eigenvalues, MIN_RELATIVE_EIGENVALUE * max(eigenvalues[-1], EPS**2)))
    directions = eigenvectors if subspace is None else subspace @ eigenvectors
    first_whitener = _attach_matrix(standardizer, directions / stds)

    second_hessian = _compute_covariance(problem, first_whitener)
    if (whitened_ridge := transform_ridge_factor(first_whitener, ridge_factor)) is not None:
        second_hessian += whitened_ridge.T @ whitened_ridge
    norms = np.sqrt(np.maximum(second_hessian.diagonal(), EPS**2))
    eigenvalues, rotation = np.linalg.eigh(second_hessian / np.outer(norms, norms))
    hessian_factor = (np.sqrt(np.maximum(eigenvalues, 0))[:, None] * rotation.T * (norms * stds)) @ eigenvectors.T
    _, singular_values, right_vectors = np.linalg.svd(hessian_factor)
    directions = right_vectors.T if subspace is None else subspace @ right_vectors.T
    return PrincipalAxes(_attach_matrix(standardizer, directions), singular_values, singular_values[0])


def _compute_smallest_axes(
    problem: Problem,
    statistics: ColumnStatistics,
    standardizer: Preconditioner,
    hessian: ndarray,
    rounding_errors: ndarray | None,
) -> PrincipalAxes | None:
    """Decompose only the subspace of the collinear columns. Return None unless they are a separable minority."""
    nonconstant_columns = np.flatnonzero(standardizer.scale > 0)
    try:  # each pivot is the norm of a column's residual on the earlier columns
        pivots = np.linalg.cholesky(hessian + CHOLESKY_JITTER * np.eye(len(hessian))).diagonal()
    except np.linalg.LinAlgError:
        return None
    is_collinear = pivots < COLLINEAR_PIVOT
    if not 0 < is_collinear.sum() < len(hessian) / 2:
        return None
    independent_std = statistics.std.copy()
    independent_std[nonconstant_columns[is_collinear]] = 0
    whitening = _whiten_by_cholesky(replace(statistics, std=independent_std), None, MAX_WHITENING_NORM, rounding_errors)
    if whitening is None:
        return None
    complement = whitening.preconditioner.whitening_matrix
    independent = complement[nonconstant_columns]

    # Regress each collinear column on the independent ones: from the covariance, then with two refinement passes.
    residual_directions = -independent @ (independent.T @ hessian[:, is_collinear])
    residual_directions[is_collinear] = np.eye(is_collinear.sum())
    hessian_problem = replace(problem, loss=HalfMSE(), preconditioner=standardizer, penalty=None).with_zero_target()
    for _ in range(2):
        coef = _attach_matrix(standardizer, residual_directions).whitening_matrix
        _, gradient = passes.compute_gradient(hessian_problem, np.pad(coef, ((problem.intercept, 0), (0, 0))))
        residual_directions -= independent @ (independent.T @ gradient[problem.intercept :][nonconstant_columns])

    subspace = np.linalg.qr(residual_directions).Q
    subspace_hessian = _compute_covariance(problem, _attach_matrix(standardizer, subspace))
    axes = _compute_principal_axes(problem, standardizer, subspace_hessian, None, subspace)
    return axes._replace(max_singular_value=float(np.sqrt(abs(hessian).sum(0).max())), complement=complement)


def _standardize_hessian(statistics: ColumnStatistics, ridge_factor: ndarray | None) -> tuple[Preconditioner, ndarray]:
    """Return the preconditioner that gives the Hessian a unit diagonal, and that Hessian on the columns it keeps."""
    assert statistics.correlation is not None
    if ridge_factor is None:
        standardizer = statistics.build_standardizer()
    else:
        column_norms = ridge_factor if ridge_factor.ndim == 1 else np.hypot.reduce(ridge_factor)
        standardizer = statistics.build_standardizer(column_norms)
    scaled_std = statistics.std * standardizer.scale
    hessian = statistics.correlation * (scaled_std[:, None] * scaled_std)
    if ridge_factor is not None:
        scaled_ridge = ridge_factor * standardizer.scale
        hessian += np.diag(scaled_ridge**2) if ridge_factor.ndim == 1 else scaled_ridge.T @ scaled_ridge
    is_kept = standardizer.scale > 0
    return standardizer, hessian if is_kept.all() else hessian[np.ix_(is_kept, is_kept)]


def _attach_matrix(standardizer: Preconditioner, matrix: ndarray) -> Preconditioner:
    """Return `standardizer` followed by `matrix`, which has one row per column with a positive scale."""
    whitening_matrix = np.zeros((len(standardizer.scale), matrix.shape[1]))
    whitening_matrix[standardizer.scale > 0] = matrix
    return Preconditioner(standardizer.shift, standardizer.scale, whitening_matrix)


def transform_ridge_factor(whitener: Preconditioner, ridge_factor: ndarray | None) -> ndarray | None:
    """Return the ridge factor on the whitened columns."""
    if ridge_factor is None:
        return None
    scaled = ridge_factor * whitener.scale
    if ridge_factor.ndim == 1:
        return scaled[:, None] * whitener.whitening_matrix
    return scaled @ whitener.whitening_matrix


def _compute_covariance(problem: Problem, preconditioner: Preconditioner) -> ndarray:
    """Return the covariance of the preconditioned columns, in one pass."""
    gram = passes.compute_gram(replace(problem, preconditioner=preconditioner, penalty=None))
    return center_gram(gram, problem.intercept)[1]


def _invert_lower_triangular(matrix: ndarray) -> ndarray:
    """Invert by recursive halving, which takes a quarter of the work of a general inverse."""
    if len(matrix) <= 64:
        return np.linalg.inv(matrix)
    half = len(matrix) // 2
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = _invert_lower_triangular(matrix[:half, :half])
    inverse[half:, half:] = _invert_lower_triangular(matrix[half:, half:])
    inverse[half:, :half] = -inverse[half:, half:] @ matrix[half:, :half] @ inverse[:half, :half]
    return inverse


# Whitening from the rows


def _should_factorize_rows(problem: Problem, ridge_factor: ndarray | None) -> bool:
    """Return whether to factorize X itself instead of its covariance."""
    dataset = problem.dataset
    if dataset.in_memory_block is None or dataset.shard.is_distributed or dataset.n_samples >= dataset.n_features:
        return False
    return ridge_factor is None or (ridge_factor.ndim == 1 and dataset.n_features > MAX_CHEAP_COVARIANCE_COLUMNS)


def _whiten_by_svd(problem: Problem, rounding_errors: ndarray | None) -> Whitening:
    """Whiten wide data without a penalty."""
    statistics = compute_column_statistics(problem)
    standardizer = statistics.build_standardizer()
    directions, singular_values, _ = np.linalg.svd(_build_weighted_rows(problem, standardizer).T, full_matrices=False)
    axes = PrincipalAxes(replace(standardizer, whitening_matrix=directions), singular_values, singular_values[0])
    whitener, collinearity = select_significant_directions(
        problem, statistics, axes, rounding_errors, is_penalized=False
    )
    is_rank_deficient = whitener.n_outputs < np.count_nonzero(standardizer.scale)
    return Whitening(whitener, statistics, collinearity=collinearity, is_rank_deficient=bool(is_rank_deficient))


def _whiten_row_space(problem: Problem, ridge_factor: ndarray) -> Whitening:
    """Whiten wide data with a ridge penalty. In units that make the penalty isotropic, θ is in the row space of X."""
    statistics = compute_column_statistics(problem)
    scale = np.divide(1, ridge_factor, out=np.zeros_like(ridge_factor), where=statistics.std > 0)
    scaler = Preconditioner(statistics.mean, scale)
    Z = _build_weighted_rows(problem, scaler)
    if np.isfinite(row_gram := Z @ Z.T).all():
        eigenvalues, eigenvectors = np.linalg.eigh(row_gram)
        kept = slice(int(problem.intercept), None)  # centering makes the smallest eigenvalue 0
        eigenvalues, eigenvectors = eigenvalues[kept], eigenvectors[:, kept]
        if len(eigenvalues) and eigenvalues[0] > max(MIN_ROW_GRAM_EIGENVALUE * eigenvalues[-1], EPS**2):
            ridge_diagonal = 1 / np.sqrt(1 + eigenvalues)
            matrix = Z.T @ (eigenvectors * (ridge_diagonal / np.sqrt(eigenvalues)))
            return Whitening(replace(scaler, whitening_matrix=matrix), statistics, np.diag(ridge_diagonal))

    # With the largest columns first, QR keeps the precision of the smallest, whatever the ratio of their units.
    order = np.argsort(-statistics.std * scale, kind="stable")
    row_space, data_factor = np.linalg.qr(Z.T[order])
    stacked_factors = np.concatenate([data_factor.T, np.eye(len(data_factor))])
    norms = np.hypot.reduce(stacked_factors)
    hessian_factor = np.asarray(np.linalg.qr(stacked_factors / norms, "r"))
    whitened_ridge = _invert_lower_triangular(hessian_factor.T).T / norms[:, None]
    collinearity = Collinearity()
    if np.abs(hessian_factor.diagonal()).min() < RANK_TOLERANCE:
        # Two duplicate columns of large magnitude leave a rounding error that exceeds the penalty.
        collinearity = Collinearity(order[:2].tolist(), is_unresolved=True)
    whitener = replace(scaler, whitening_matrix=(row_space @ whitened_ridge)[np.argsort(order)])
    return Whitening(whitener, statistics, whitened_ridge, collinearity)


def _build_weighted_rows(problem: Problem, preconditioner: Preconditioner) -> ndarray:
    """Return Z of shape (n_samples, n_features), for which ZᵀZ is the covariance of the preconditioned columns."""
    X, _, weight = problem.dataset.read_rows(0, problem.dataset.n_local_samples)
    Z = preconditioner.transform_features(to_host(X.to_dense()))
    normalized_weights = (np.ones(len(Z)) if weight is None else to_host(weight)) / problem.weight_sum
    Z -= normalized_weights @ Z * problem.intercept  # the rounding error of the mean would add a spurious direction
    Z *= np.sqrt(normalized_weights)[:, None]
    return Z
