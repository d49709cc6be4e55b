"""Select the preconditioner. Each strategy is one function that adds it to a `Parameterization`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import ConfigError
from torch_gd.model.glm import GlmLoss
from torch_gd.model.hypotheses import Polynomial
from torch_gd.model.null_model import estimate_null_curvature
from torch_gd.model.penalties import ElasticNet, parse_strength
from torch_gd.model.problem import Problem
from torch_gd.model.robust import compute_median_deviation, estimate_curvature
from torch_gd.preconditioning.collinearity import Collinearity, estimate_rounding_errors
from torch_gd.preconditioning.parameterization import FeatureAnalysis, Parameterization
from torch_gd.preconditioning.statistics import ColumnStatistics, compute_column_statistics, round_up_to_power_of_two
from torch_gd.preconditioning.whitening import (
    Whitening,
    compute_whitening,
    estimate_whitening_cost,
    transform_ridge_factor,
)
from torch_gd.system.devices import NUMPY_DTYPES, to_host
from torch_gd.system.limits import get_limits

# Passes that conjugate gradient needs on independent columns, times |ln(n_samples / n_features)|.
CG_PASSES = 100
CG_PASSES_WITH_PROBES = 30  # where random probes shorten the convergence proof
PROBE_SETUP_PASSES = 3
TARGETS_PER_PASS = 8  # this many more targets double the cost of a pass
CORRELATION_SAMPLE_ROWS = 256
MAX_SQUARED_CORRELATION = 0.05  # of an uncorrelated column, summed over all other columns
MAX_CHEAP_WHITENED_COLUMNS = 256  # for partial whitening, and for whitening that is repeated in many fits
MAX_EIGH_PENALTY_TRACE = 1e6  # relative to the curvature; a larger penalty is diagonalized by the more accurate SVD
MIN_DENSE_FRACTION = 0.5  # a sparse column that is stored in more of the rows is treated as dense


class Ridge(NamedTuple):
    """The `l2` penalty on target j, as multipliers[j] · curvature · ‖factor @ coef‖² / 2."""

    factor: ndarray | None  # see `whitening`; None without the penalty
    curvature: float  # of the loss along a column of unit variance
    multipliers: ndarray = np.ones(1)  # one per target, or one for all
    is_in_preconditioner: bool = True  # whether the targets' shared preconditioner includes it, at a multiplier of 1

    @property
    def shared_factor(self) -> ndarray | None:
        """The part of the penalty that the preconditioner includes."""
        return self.factor if self.is_in_preconditioner else None

    @property
    def shared_diagonal(self) -> ndarray | float:
        """`shared_factor` if that is a vector, and otherwise 0."""
        return 0.0 if self.shared_factor is None or self.shared_factor.ndim > 1 else self.shared_factor


NO_RIDGE = Ridge(None, np.nan)


def get_precondition_mode(options: Options) -> str:
    """Return `options.precondition`, where "auto" means "none" with an explicit lr."""
    return "none" if options.precondition == "auto" and not options.has_automatic_lr else options.precondition


def select_preconditioner(
    parameterization: Parameterization,
    dataset: Dataset,
    problem: Problem,
    penalty_scales: ndarray | None,
    is_smooth: bool,
    statistics: ColumnStatistics | None,
) -> Parameterization:
    """Apply the strategy that `precondition` names; for "auto", whitening unless it is infeasible or slower.

    Whitening also sets the ridge penalty on φ. `is_smooth` is False for a penalty that whitening would not preserve.
    `preparation.add_preconditioner` describes the other arguments.
    """
    options = parameterization.options
    mode = get_precondition_mode(options)
    if mode == "none":
        return parameterization
    if mode == "standardize":
        return standardize_columns(parameterization, compute_column_statistics(problem), NO_RIDGE)

    n, d = problem.dataset.n_samples, problem.dataset.n_features
    ridge = _build_ridge(parameterization, problem, penalty_scales)
    is_costly_refit = statistics is not None and d > MAX_CHEAP_WHITENED_COLUMNS
    cost = estimate_whitening_cost(problem, ridge.shared_factor) if is_smooth and not is_costly_refit else np.inf
    is_feasible = cost < np.inf
    if mode == "whiten":
        if not is_feasible:
            raise ConfigError(
                f"precondition='whiten' on {n:,} rows of {d:,} columns needs a matrix of {8 * d * d / 1e9:,.1f} GB; "
                f"the limit is {get_limits().max_whitened_columns:,} columns. Use fit with precondition=auto."
            )
        return whiten_columns(parameterization, dataset, problem, ridge)

    prefers_cg = _prefers_conjugate_gradient(parameterization, problem, ridge, cost)
    is_sparse = problem.dataset.matrix_type is SparseMatrix
    # SGD steps on a whitened copy of the rows, which is dense.
    must_stay_sparse = is_sparse and options.method != "batch" and n * d > get_limits().max_densified_values
    # Whitening wide rows would also take longer than all the sparse passes of a generalized linear model.
    is_wide_glm = isinstance(problem.loss, GlmLoss) and n < d and n * n * d > get_limits().cheap_whitening_flops
    if is_feasible and not prefers_cg and not must_stay_sparse and not (is_sparse and is_wide_glm):
        return whiten_columns(parameterization, dataset, problem, ridge)

    statistics = statistics or compute_column_statistics(problem, targets=prefers_cg)
    defers_whitening = prefers_cg and is_feasible
    if is_sparse and not defers_whitening:
        return whiten_dense_columns(parameterization, problem, statistics, ridge, is_smooth)
    return standardize_columns(parameterization, statistics, ridge, defers_whitening)


# Strategies


def standardize_columns(
    parameterization: Parameterization, statistics: ColumnStatistics, ridge: Ridge, defers_whitening: bool = False
) -> Parameterization:
    """Center each column, and scale it so that the Hessian of the loss and `ridge` has a constant diagonal."""
    standardizer = statistics.build_standardizer(ridge.shared_diagonal)
    # Rounded as in the steps, so that φ converts to θ exactly.
    shift = statistics.mean.astype(NUMPY_DTYPES[parameterization.dtype]).astype(np.float64)
    return replace(
        parameterization,
        preconditioner=Preconditioner(shift, standardizer.scale),
        analysis=FeatureAnalysis(statistics, defers_whitening=defers_whitening),
    )


def whiten_columns(
    parameterization: Parameterization, dataset: Dataset, problem: Problem, ridge: Ridge
) -> Parameterization:
    """Whiten all columns, and drop the directions that are not significant."""
    options = parameterization.options
    rounding_errors = None
    if parameterization.power_matrix is not None:
        rounding_errors = _estimate_term_rounding_errors(parameterization, dataset, problem)
    whitening = compute_whitening(
        problem, ridge.shared_factor, rounding_errors, allow_approximate=options.precondition == "auto"
    )
    statistics = replace(whitening.statistics, correlation=None)
    if not _spans_all_optima(whitening, ridge):
        return standardize_columns(parameterization, statistics, ridge)
    preconditioner, decay = _diagonalize_ridge(whitening, ridge)
    return replace(
        parameterization,
        preconditioner=preconditioner,
        penalty=None if decay is None else _build_ridge_penalty(decay, options.intercept),
        analysis=FeatureAnalysis(statistics, whitening.collinearity, whitening.is_approximate),
    )


def whiten_dense_columns(
    parameterization: Parameterization, problem: Problem, statistics: ColumnStatistics, ridge: Ridge, is_smooth: bool
) -> Parameterization:
    """For sparse data, whiten the dense columns among themselves if the penalty `is_smooth`, and scale the others."""
    options = parameterization.options
    ridge_diagonal = ridge.shared_diagonal
    standardizer = statistics.build_standardizer(ridge_diagonal)
    columns = _find_dense_columns(problem.dataset)
    if options.method == "batch":
        shift = standardizer.shift.copy()
        scale = standardizer.scale.copy()
    else:
        # A step must touch only the columns that its rows store. That needs a zero shift, and few distinct scales.
        magnitude = np.hypot(statistics.rms * (standardizer.scale > 0), ridge_diagonal)
        shift = np.zeros_like(standardizer.shift)
        scale = (magnitude > 0) / round_up_to_power_of_two(magnitude)
        shift[columns] = standardizer.shift[columns]
        scale[columns] = standardizer.scale[columns]

    whitening_matrix = np.eye(len(columns))
    collinearity = Collinearity()
    penalty = None
    if is_smooth and len(columns):
        device_columns = problem.to_tensor(columns)
        dense_dataset = problem.dataset.map_blocks(
            lambda block: block._replace(X=DenseMatrix(block.X.select_columns(device_columns)))
        )
        dense_ridge = ridge._replace(factor=None if ridge.factor is None else ridge.factor[columns])
        whitening = compute_whitening(replace(problem, dataset=dense_dataset), dense_ridge.shared_factor)
        if not _spans_all_optima(whitening, dense_ridge):
            return whiten_dense_columns(parameterization, problem, statistics, ridge, is_smooth=False)
        whitener, dense_decay = _diagonalize_ridge(whitening, dense_ridge)
        dropped_count = len(columns) - whitener.n_outputs
        whitening_matrix = np.pad(whitener.whitening_matrix, ((0, 0), (0, dropped_count)))
        shift[columns] = whitener.shift
        scale[columns] = whitener.scale
        collinearity = replace(whitening.collinearity, columns=columns[whitening.collinearity.columns].tolist())
        if dense_decay is not None:
            decay = np.outer(ridge.curvature * (ridge.factor * scale) ** 2, ridge.multipliers)
            decay[columns] = np.pad(dense_decay, ((0, dropped_count), (0, 0)))
            penalty = _build_ridge_penalty(decay, options.intercept)
    return replace(
        parameterization,
        preconditioner=Preconditioner(shift, scale, whitening_matrix, columns),
        penalty=penalty,
        analysis=FeatureAnalysis(statistics, collinearity),
    )


def _find_dense_columns(dataset: Dataset) -> ndarray:
    """Return the columns that are stored densely, and those of the others that are mostly nonzero in a sample."""
    X = dataset.sample.X
    assert isinstance(X, SparseMatrix)
    entry_counts = X.count_stored_entries().numpy()
    densest = np.argsort(-entry_counts, kind="stable")[:MAX_CHEAP_WHITENED_COLUMNS]
    return np.union1d(X.dense_columns.numpy(), densest[entry_counts[densest] > MIN_DENSE_FRACTION * len(X)])


def _estimate_term_rounding_errors(parameterization: Parameterization, dataset: Dataset, problem: Problem) -> ndarray:
    """Return the rounding error that each polynomial term, computed in float64, inherits from its columns."""
    model = parameterization.term_model
    assert isinstance(model, Polynomial)
    column_rms = np.hypot.reduce(to_host(dataset.sample.X.to_dense())) / np.sqrt(len(dataset.sample.y))
    column_errors = estimate_rounding_errors(dataset, column_rms) / to_host(model.scale[0])
    term_errors = np.array([column_errors[list(term)].sum() for term in model.products.factors])
    term_rms = np.sqrt(np.mean(to_host(problem.dataset.sample.X.to_dense()) ** 2, 0))
    return term_errors * term_rms.clip(max=1)


# Cost model


def _prefers_conjugate_gradient(
    parameterization: Parameterization, problem: Problem, ridge: Ridge, whitening_cost: float
) -> bool:
    """Return whether conjugate gradient applies, and is likely to need fewer passes than `whitening_cost`."""
    if parameterization.options.method != "batch" or not problem.loss.quadratic:
        return False
    dataset = problem.dataset
    n, d = dataset.n_samples, dataset.n_features
    is_wide_ridge = ridge.factor is not None and n < d
    is_whitening_cheap = n * d * min(n, d) <= get_limits().cheap_whitening_flops
    if parameterization.power_matrix is not None or is_wide_ridge or is_whitening_cheap or len(ridge.multipliers) > 1:
        return False
    cost_factor = max(1.0, dataset.n_targets / TARGETS_PER_PASS) / max(abs(np.log(n / d)), 0.1)
    if whitening_cost > CG_PASSES * cost_factor:
        return True
    is_dense_in_memory = dataset.in_memory_block is not None and dataset.matrix_type in DENSE_MATRIX_TYPES
    can_probe = n > d and dataset.n_targets == 1 and is_dense_in_memory
    cost_with_probes = PROBE_SETUP_PASSES + CG_PASSES_WITH_PROBES * cost_factor
    return can_probe and whitening_cost > cost_with_probes and _is_sample_uncorrelated(dataset)


def _is_sample_uncorrelated(dataset: Dataset) -> bool:
    """Test a sample: for standardized rows a and b, the mean of (a·b)² is the sum of all squared correlations."""
    X = to_host(dataset.sample_evenly(CORRELATION_SAMPLE_ROWS).X.to_dense())
    X = X - X.mean(0)
    std = np.sqrt(np.einsum("ij,ij->j", X, X) / len(X))
    Z = (X / np.where(std > 0, std, 1)).astype(np.float32)
    products = Z @ Z.T
    np.fill_diagonal(products, 0)
    mean_square = np.vdot(products, products) / (len(Z) * (len(Z) - 1))
    return bool(mean_square < (1 + MAX_SQUARED_CORRELATION) * np.count_nonzero(std))


# The ridge penalty


def estimate_ridge_curvature(problem: Problem) -> float:
    """Return the loss curvature that `l2` is relative to. With linear tails, it falls as the scale of y grows."""
    if problem.loss.quadratic:
        return problem.curvature
    if isinstance(problem.loss, GlmLoss):
        return estimate_null_curvature(problem)
    y_scale = np.median(compute_median_deviation(to_host(problem.dataset.sample.y)), keepdims=True)
    return float(estimate_curvature(problem, np.where(y_scale > 0, y_scale, 1.0))[0])


def _build_ridge(parameterization: Parameterization, problem: Problem, penalty_scales: ndarray | None) -> Ridge:
    """Return the `l2` penalty on the coefficients of the problem's columns."""
    options = parameterization.options
    strengths = parse_strength(options.l2)
    if strengths is None or penalty_scales is None:
        return NO_RIDGE
    # The certificates of lr="auto" need a lower bound on every target's Hessian, and a stable lr needs an upper bound.
    shared_strength = strengths.min() if options.has_automatic_lr else strengths.max()
    unit_strength = shared_strength or strengths.max()
    curvature = estimate_ridge_curvature(problem)
    factor = np.sqrt(unit_strength / curvature) * penalty_scales
    if parameterization.penalizes_monomials:
        assert parameterization.power_matrix is not None
        factor = factor[:, None] * parameterization.power_matrix[options.intercept :, options.intercept :]
    return Ridge(factor, curvature, strengths / unit_strength, bool(shared_strength))


def _spans_all_optima(whitening: Whitening, ridge: Ridge) -> bool:
    """Return False if whitening has dropped a direction that a target with a larger `l2` could use."""
    if ridge.factor is None or (ridge.is_in_preconditioner and ridge.multipliers.max() == 1):
        return True
    # Unless the penalty is diagonal, even the coefficient of a constant column can reduce it.
    drops_coupled_column = ridge.factor.ndim > 1 and not whitening.preconditioner.scale.all()
    return not (whitening.is_rank_deficient or drops_coupled_column)


def _diagonalize_ridge(whitening: Whitening, ridge: Ridge) -> tuple[Preconditioner, ndarray | None]:
    """Rotate the whitened columns so that the ridge penalty is diagonal. Also return that diagonal for each multiplier.

    The Hessian is then diagonal too at every strength, so one decomposition serves all targets.
    """
    whitener, factor = whitening.preconditioner, whitening.ridge_factor
    if not ridge.is_in_preconditioner:
        factor = transform_ridge_factor(whitener, ridge.factor)
    if factor is None:
        return whitener, None
    if np.count_nonzero(factor) == np.count_nonzero(factor.diagonal()):  # it is diagonal already
        return whitener, np.outer(ridge.curvature * factor.diagonal() ** 2, ridge.multipliers)
    if ridge.multipliers.max() * np.vdot(factor, factor) < MAX_EIGH_PENALTY_TRACE:
        _, rotation = np.linalg.eigh(factor.T @ factor)
    else:
        rotation = np.linalg.svd(factor, full_matrices=False)[2].T
    # The eigenvalues are accurate only relative to the largest; these sums have full relative accuracy.
    decay = np.outer(ridge.curvature * ((factor @ rotation) ** 2).sum(0), ridge.multipliers)
    return replace(whitener, whitening_matrix=whitener.whitening_matrix @ rotation), decay


def _build_ridge_penalty(decay: ndarray, intercept: bool) -> ElasticNet:
    """Return the penalty on φ with each column of `decay` as a diagonal Hessian. The intercept is unpenalized."""
    return ElasticNet(l2=np.concatenate([np.zeros((int(intercept), decay.shape[1])), decay]))
