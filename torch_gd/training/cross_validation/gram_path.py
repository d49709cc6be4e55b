"""The regularization path of a quadratic loss, from the moments of each fold. It takes one pass for all strengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.errors import DataError
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS, ColumnStatistics
from torch_gd.solvers.lasso import solve_lasso
from torch_gd.system.arrays import Array, get_namespace, to_device_array, to_numpy
from torch_gd.system.limits import get_limits
from torch_gd.system.threads import parallel_map
from torch_gd.training.cross_validation.fold_moments import FoldMoments, Moments
from torch_gd.training.cross_validation.folds import NO_TRAINING_WEIGHT_MESSAGE
from torch_gd.training.cross_validation.path_solver import PathFunction, PathProblem, PathSolver
from torch_gd.training.cross_validation.ridge import RidgeSpectrum, ValidationCurve, assemble_theta

MAX_WIDE_COLUMNS = 512  # with fewer rows than columns
MAX_SPARSE_GRAM_FLOPS = 1e11  # sparse rows are densified for the Gram matrix
MIN_RELATIVE_VARIANCE = 1e-12  # relative to the mean square; a column with less is constant on the fold
MAX_VARIANCE_RATIO = 100  # among the columns, for a direct eigendecomposition of their covariance
LASSO_TOLERANCE = 1e-8  # relative to the optimality violation at the warm start


class _TrainingSet(NamedTuple):
    """The covariances of one training set, where z is the standardized features. Constant columns are set to 0."""

    feature_mean: Array  # (n_features,); 0 without an intercept
    target_mean: Array  # (n_targets,); 0 without an intercept
    covariance: Array  # (n_features, n_features)
    target_covariance: Array  # (n_features, n_targets)
    penalty_scales: Array  # (n_features,): the factor on each coefficient of z inside the penalty

    def copy_to_host(self) -> "_TrainingSet":
        return _TrainingSet(*map(to_numpy, self))


def supports_gram_path(problem: Problem) -> bool:
    """Return whether the loss is quadratic and the Gram matrix is affordable."""
    n, d = problem.dataset.n_samples, problem.dataset.n_features
    is_cheap = problem.dataset.matrix_type in DENSE_MATRIX_TYPES or n * d * d <= MAX_SPARSE_GRAM_FLOPS
    max_columns = get_limits().max_cv_gram_columns if n >= d else MAX_WIDE_COLUMNS
    return problem.loss.quadratic and is_cheap and d <= max_columns


class _GramPathSolver(PathSolver):
    """Inside, strengths are relative to the curvature of the loss, so that the Hessian is the covariance."""

    def __init__(self, path_problem: PathProblem, statistics: ColumnStatistics) -> None:
        self.path_problem = path_problem
        self.problem = problem = path_problem.problem
        self.device = problem.dataset.device
        self.standardizer = statistics.build_standardizer()
        self.moments = FoldMoments(replace(problem, preconditioner=self.standardizer), path_problem.folds)

    def build_path_function(self, strengths: ndarray) -> PathFunction:
        training_set = self._build_training_set(self.moments.get_total_moments()).copy_to_host()
        training_set = training_set._replace(target_mean=training_set.target_mean + self.moments.target_shift)
        l1, l2 = self._get_relative_strengths(strengths)
        return partial(_compute_path, training_set, self.standardizer, self.problem.intercept, l1, l2)

    def _get_relative_strengths(self, strengths: ndarray) -> tuple[ndarray, ndarray]:
        l1, l2 = self.path_problem.get_l1_and_l2(strengths)
        return l1 / self.problem.curvature, l2 / self.problem.curvature

    def _map_folds(self, function: Callable[[int], Any]) -> Iterator[Any]:
        map_folds: Callable[..., Iterator[Any]] = parallel_map if self.device.type == "cpu" else map
        return map_folds(function, range(self.path_problem.folds.count))

    def _prepare_fold(self, fold: int) -> tuple[_TrainingSet, Moments]:
        """Return the training set, and the validation moments about its means."""
        training_set = self._build_training_set(self.moments.get_training_moments(fold))
        moments = self.moments.get_validation_moments(fold)
        return training_set, moments.center(training_set.feature_mean, training_set.target_mean)

    def _build_training_set(self, moments: Moments) -> _TrainingSet:
        weight_sum, xp = float(moments.weight_sum[0]), get_namespace(moments.gram)
        if not weight_sum > 0:
            raise DataError(NO_TRAINING_WEIGHT_MESSAGE)
        feature_mean = moments.feature_sums / weight_sum * self.problem.intercept
        target_mean = moments.target_sums / weight_sum * self.problem.intercept
        centered = moments.center(feature_mean, target_mean)  # uncentered without an intercept, unlike `variance`
        mean_square = moments.gram.diagonal() / weight_sum
        variance = mean_square - (moments.feature_sums / weight_sum) ** 2
        is_kept = centered.gram.diagonal() / weight_sum > MIN_RELATIVE_VARIANCE * mean_square
        is_standardized = to_device_array(self.path_problem.is_standardized, self.device)
        uses_std = is_standardized & (variance > MIN_RELATIVE_VARIANCE * mean_square)
        scales = xp.where(uses_std, xp.sqrt(abs(variance)), to_device_array(self.standardizer.scale, self.device))
        row_factors = xp.asarray(is_kept, dtype=xp.float64)[:, None] / weight_sum
        covariance, target_covariance = centered.gram * row_factors * is_kept, centered.target_products * row_factors
        return _TrainingSet(feature_mean, target_mean, covariance, target_covariance, scales * is_kept)

    def _to_theta(self, intercepts: Array, coef: Array) -> ndarray:
        theta = assemble_theta(intercepts, coef, self.standardizer, self.problem.intercept)
        theta[: self.problem.intercept] += self.moments.target_shift
        return theta


class RidgeGramSolver(_GramPathSolver):
    """One eigendecomposition per fold, on the device of the data."""

    folds: list[tuple[RidgeSpectrum, ValidationCurve]] | None = None  # decomposed when the grid is known

    def sum_losses(self, strengths: ndarray, target_mask: ndarray) -> ndarray:
        l2 = strengths[:, 0] / self.problem.curvature
        if self.folds is None:
            self.folds = list(self._map_folds(partial(self._decompose_fold, float(l2[len(l2) // 2]))))
        errors = sum(curve.evaluate(to_device_array(l2, self.device)) for _, curve in self.folds)
        return self.problem.loss.curvature / 2 * np.asarray(errors)

    def solve_folds(self, strengths: ndarray) -> Iterator[ndarray]:
        folds, l2 = self.folds, to_device_array(strengths / self.problem.curvature, self.device)
        assert folds is not None
        return self._map_folds(lambda fold: self._to_theta(*folds[fold][0].solve(l2)))

    def _decompose_fold(self, reference_l2: float, fold: int) -> tuple[RidgeSpectrum, ValidationCurve]:
        training_set, moments = self._prepare_fold(fold)
        spectrum = _decompose_covariance(training_set, reference_l2)
        basis = spectrum.basis
        gram, target_products = basis.T @ moments.gram @ basis, basis.T @ moments.target_products
        return spectrum, ValidationCurve(spectrum, gram, target_products, moments.target_squares)


class LassoGramSolver(_GramPathSolver):
    """Coordinate descent for each fold and target. It is sequential, so it runs on the host, on a copy of the sums."""

    def __init__(self, path_problem: PathProblem, statistics: ColumnStatistics) -> None:
        super().__init__(path_problem, statistics)
        self.folds = [
            (training_set.copy_to_host(), Moments(*map(to_numpy, moments)))
            for training_set, moments in self._map_folds(self._prepare_fold)
        ]
        self.last_coefs = [np.zeros_like(training_set.target_covariance) for training_set, _ in self.folds]

    def compute_max_l1(self) -> ndarray:
        training_set = self._build_training_set(self.moments.get_total_moments()).copy_to_host()
        scales = np.where(training_set.penalty_scales > 0, training_set.penalty_scales, np.inf)
        return (abs(training_set.target_covariance) / scales[:, None]).max(0) * self.problem.curvature

    def sum_losses(self, strengths: ndarray, target_mask: ndarray) -> ndarray:
        l1, l2 = self._get_relative_strengths(strengths)

        def sum_fold_errors(fold: int) -> ndarray:
            (training_set, moments), errors = self.folds[fold], np.zeros(strengths.shape)
            for target in np.flatnonzero(target_mask).tolist():
                start = self.last_coefs[fold][:, target]
                coefs = _solve_elastic_net_path(training_set, target, l1[:, target], l2[:, target], start)
                start[:] = coefs[-1]
                errors[:, target] = ((coefs @ moments.gram - 2 * moments.target_products[:, target]) * coefs).sum(1)
            return errors + moments.target_squares

        return self.problem.loss.curvature / 2 * np.asarray(sum(parallel_map(sum_fold_errors, range(len(self.folds)))))

    def solve_folds(self, strengths: ndarray) -> Iterator[ndarray]:
        l1, l2 = self._get_relative_strengths(strengths[None])

        def solve_fold(training_set: _TrainingSet) -> ndarray:
            intercepts, coefs = _solve_elastic_net_paths(training_set, l1, l2, slice(None))
            return self._to_theta(intercepts[0], coefs[0])

        return parallel_map(solve_fold, [training_set for training_set, _ in self.folds])


def _compute_path(
    training_set: _TrainingSet, standardizer: Preconditioner, intercept: bool, l1: ndarray, l2: ndarray, targets: slice
) -> ndarray:
    """The `PathFunction` of both solvers."""
    if l1.any():
        intercepts, coefs = _solve_elastic_net_paths(training_set, l1, l2, targets)
    else:
        intercepts, coefs = _decompose_covariance(training_set, l2[len(l2) // 2, 0]).solve(l2[:, targets], targets)
    return assemble_theta(intercepts, coefs, standardizer, intercept)


def _solve_elastic_net_paths(
    training_set: _TrainingSet, l1: ndarray, l2: ndarray, targets: slice
) -> tuple[ndarray, ndarray]:
    """Return the intercepts and the coefficients of `targets`, for strengths of shape (n_strengths, n_targets)."""
    zeros = np.zeros_like(training_set.feature_mean)
    paths = [
        _solve_elastic_net_path(training_set, target, l1[:, target], l2[:, target], zeros)
        for target in range(l1.shape[1])[targets]
    ]
    coefs = np.stack(paths, -1)
    return training_set.target_mean[targets] - training_set.feature_mean @ coefs, coefs


def _solve_elastic_net_path(
    training_set: _TrainingSet, target: int, l1: ndarray, l2: ndarray, coef: ndarray
) -> ndarray:
    """Return one target's coefficients at each pair of strengths, by warm starts that begin at `coef`."""
    scales, hessian = training_set.penalty_scales, training_set.covariance
    coefs = np.empty((len(l1), len(coef)))
    for index in range(len(l1)):
        if l2[index] != (l2[index - 1] if index else 0):
            hessian = training_set.covariance + np.diag(l2[index] * scales**2)
        gradient = hessian @ coef - training_set.target_covariance[:, target]
        coefs[index] = coef = solve_lasso(hessian, gradient, coef, l1[index] * scales, LASSO_TOLERANCE)
    return coefs


def _decompose_covariance(training_set: _TrainingSet, reference_l2: float) -> RidgeSpectrum:
    """Diagonalize the covariance and the penalty together."""
    xp, is_kept = get_namespace(training_set.covariance), training_set.penalty_scales > 0
    inverse_scales = 1 / xp.where(is_kept, training_set.penalty_scales, 1.0)
    covariance = training_set.covariance * inverse_scales * inverse_scales[:, None]  # the penalty is then isotropic
    variances = covariance.diagonal()[is_kept]
    if len(variances) and variances.max() > MAX_VARIANCE_RATIO * variances.min():
        eigenvalues, vectors = _decompose_graded_matrix(covariance, reference_l2)
    else:
        eigenvalues, vectors = xp.linalg.eigh(covariance)
        eigenvalues = eigenvalues.clip(min=MIN_RELATIVE_VARIANCE * (float(variances.max()) if len(variances) else 1))
    basis = (inverse_scales * is_kept)[:, None] * vectors
    projections = basis.T @ training_set.target_covariance
    return RidgeSpectrum(eigenvalues, basis, projections, training_set.feature_mean, training_set.target_mean)


def _decompose_graded_matrix(covariance: Array, l2: float) -> tuple[Array, Array]:
    """Like `eigh`, but precise for columns in very different units: whiten covariance + l2·I, then diagonalize l2·I."""
    xp, variances = get_namespace(covariance), covariance.diagonal()
    scale = 1 / xp.sqrt(variances + l2)
    hessian = (covariance + xp.diag(l2 + MIN_RELATIVE_VARIANCE * variances)) * scale * scale[:, None]
    whitening_matrix = scale[:, None] * xp.linalg.inv(xp.linalg.cholesky(hessian)).T
    penalty_fractions, rotation = xp.linalg.eigh(l2 * (whitening_matrix.T @ whitening_matrix))
    penalty_fractions = penalty_fractions.clip(EPS**2, 1 - EPS)
    vectors = whitening_matrix @ (rotation * xp.sqrt(l2 / penalty_fractions))
    return l2 * (1 - penalty_fractions) / penalty_fractions, vectors
