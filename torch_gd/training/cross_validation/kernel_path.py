"""The ridge path of wide data in its dual form, from the kernel matrix ZZᵀ of shape (n_samples, n_samples)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import split_range
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.errors import DataError
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import EPS, ColumnStatistics, compute_column_statistics
from torch_gd.system.arrays import Array, find_nonzero_indices, get_namespace, to_device_array, to_numpy
from torch_gd.system.devices import fits_in_memory
from torch_gd.system.limits import get_limits
from torch_gd.system.threads import parallel_map
from torch_gd.training.cross_validation.folds import NO_TRAINING_WEIGHT_MESSAGE
from torch_gd.training.cross_validation.gram_path import MAX_SPARSE_GRAM_FLOPS
from torch_gd.training.cross_validation.path_solver import PathFunction, PathProblem, PathSolver
from torch_gd.training.cross_validation.ridge import RidgeSpectrum, ValidationCurve, assemble_theta

MAX_STD_RATIO = 1e4  # of the largest column to the median one; the kernel matrix loses its square in precision
KERNEL_TASK_COUNT = 4  # fixed, so that the sum does not depend on the thread count
MAX_KERNEL_VALUES = 2**28  # in the bases of all folds


def supports_kernel_path(path_problem: PathProblem, statistics: ColumnStatistics) -> bool:
    """Return whether this is a ridge on wide data in memory, whose kernel matrix is affordable and precise."""
    dataset = path_problem.problem.dataset
    n, d = dataset.n_samples, dataset.n_features
    if not path_problem.is_ridge or dataset.in_memory_block is None or dataset.shard.is_distributed:
        return False
    is_small = n < d and n <= 2 * get_limits().max_cv_gram_columns
    is_cheap = dataset.values_per_row >= d or n * n * d <= 2 * MAX_SPARSE_GRAM_FLOPS
    fits = fits_in_memory(8 * n * d, dataset.device) and path_problem.folds.count * n * n <= MAX_KERNEL_VALUES
    std = np.where(path_problem.is_standardized, 1.0, statistics.std)[statistics.std > 0]
    return is_small and is_cheap and fits and len(std) > 0 and bool(std.max() <= MAX_STD_RATIO * np.median(std))


class KernelPathSolver(PathSolver):
    """The folds share one kernel matrix, so they all scale the columns by their std on all rows.

    Each fold is a `RidgeSpectrum` whose features are the columns of the kernel matrix: Zᵀ times its coefficients
    gives those on Z.
    """

    def __init__(self, path_problem: PathProblem, statistics: ColumnStatistics) -> None:
        self.problem = problem = path_problem.problem
        dataset, folds = problem.dataset, path_problem.folds
        self.device = dataset.device
        std = statistics.std if problem.intercept else compute_column_statistics(replace(problem, intercept=True)).std
        penalty_scales = np.where(path_problem.is_standardized & (std > 0), std, 1.0)
        self.scaler = Preconditioner(statistics.mean, (statistics.std > 0) / penalty_scales)
        X, y, weight = dataset.read_rows(0, dataset.n_samples)
        self.Z = to_device_array(
            passes.transform_features(replace(problem, preconditioner=self.scaler), X), self.device
        )
        self.xp = xp = get_namespace(self.Z)
        map_tasks: Callable[..., Iterator[Any]] = parallel_map if self.device.type == "cpu" else map
        column_ranges = split_range(dataset.n_features, -(-dataset.n_features // KERNEL_TASK_COUNT))
        panels = [self.Z[:, start:stop] for start, stop in column_ranges]
        self.kernel = reduce(iadd, map_tasks(lambda panel: panel @ panel.T, panels))
        self.y = xp.asarray(to_device_array(y, self.device), dtype=xp.float64)
        if not xp.isfinite((self.y * self.y).sum()):
            raise NonFiniteError
        sample_weight = 1.0 if weight is None else to_device_array(weight, self.device)

        def get_weights(partition_counts: ndarray) -> Array:
            return folds.get_row_counts(dataset, partition_counts, 0, dataset.n_samples) * sample_weight

        row_sets = [np.ones_like(folds.training[0]), *folds.training]
        self.spectrum, *self.fold_spectra = map_tasks(
            lambda counts: self._compute_spectrum(get_weights(counts)), row_sets
        )
        self.curves = [
            self._build_curve(spectrum, get_weights(counts))
            for spectrum, counts in zip(self.fold_spectra, folds.validation, strict=True)
        ]

    def sum_losses(self, strengths: ndarray, target_mask: ndarray) -> ndarray:
        l2 = self._to_relative_l2(strengths[:, 0])
        return self.problem.loss.curvature / 2 * np.asarray(sum(curve.evaluate(l2) for curve in self.curves))

    def solve_folds(self, strengths: ndarray) -> Iterator[ndarray]:
        for spectrum in self.fold_spectra:
            intercepts, dual_coef = spectrum.solve(self._to_relative_l2(strengths))
            yield assemble_theta(intercepts, self.Z.T @ dual_coef, self.scaler, self.problem.intercept)

    def build_path_function(self, strengths: ndarray) -> PathFunction:
        spectrum, l2, intercept = self.spectrum, self._to_relative_l2(strengths), self.problem.intercept
        if strengths.size <= len(spectrum.eigenvalues):  # the path is smaller than the basis
            intercepts, dual_coefs = spectrum.solve(l2)
            coefs = (dual_coefs.swapaxes(1, 2).reshape(strengths.size, -1) @ self.Z).reshape(*strengths.shape, -1)
            return partial(_assemble_path, to_numpy(intercepts), to_numpy(coefs).swapaxes(1, 2), self.scaler, intercept)
        # On all rows, the weighted mean of Z is 0.
        spectrum = spectrum._replace(basis=self.Z.T @ spectrum.basis, feature_mean=0 * self.Z[0])
        return partial(_compute_path, RidgeSpectrum(*map(to_numpy, spectrum)), self.scaler, intercept, to_numpy(l2))

    def _to_relative_l2(self, strengths: ndarray) -> Array:
        return to_device_array(strengths / self.problem.curvature, self.device)

    def _compute_spectrum(self, weight: Array) -> RidgeSpectrum:
        xp, indices = self.xp, find_nonzero_indices(weight)
        if not len(indices):
            raise DataError(NO_TRAINING_WEIGHT_MESSAGE)
        weight = weight / weight.sum()
        centering = weight * self.problem.intercept
        kernel_mean, target_mean = self.kernel @ centering, centering @ self.y
        means, root_weights = kernel_mean[indices], xp.sqrt(weight[indices])[:, None]
        centered_kernel = self.kernel[indices][:, indices] - means - means[:, None] + centering @ kernel_mean
        eigenvalues, vectors = xp.linalg.eigh(root_weights * centered_kernel * root_weights.T)
        is_significant = eigenvalues > 16 * EPS * (weight @ self.kernel.diagonal())
        eigenvalues, vectors = eigenvalues[is_significant], root_weights * vectors[:, is_significant]
        basis = xp.zeros((len(weight), len(eigenvalues)), dtype=xp.float64, device=weight.device)
        basis[indices] = vectors / xp.sqrt(eigenvalues)
        basis -= centering[:, None] * basis.sum(0)
        projections = xp.sqrt(eigenvalues)[:, None] * (vectors.T @ (self.y[indices] - target_mean))
        return RidgeSpectrum(eigenvalues, basis, projections, kernel_mean, target_mean)

    def _build_curve(self, spectrum: RidgeSpectrum, weight: Array) -> ValidationCurve:
        indices = find_nonzero_indices(weight)
        root_weights = self.xp.sqrt(weight[indices])[:, None]
        features = root_weights * (self.kernel[indices] - spectrum.feature_mean) @ spectrum.basis
        targets = root_weights * (self.y[indices] - spectrum.target_mean)
        return ValidationCurve(spectrum, features.T @ features, features.T @ targets, (targets * targets).sum(0))


def _assemble_path(
    intercepts: ndarray, coefs: ndarray, scaler: Preconditioner, intercept: bool, targets: slice
) -> ndarray:
    """The `PathFunction` of a stored path on the scaled features."""
    return assemble_theta(intercepts[..., targets], coefs[..., targets], scaler, intercept)


def _compute_path(
    spectrum: RidgeSpectrum, scaler: Preconditioner, intercept: bool, l2: ndarray, targets: slice
) -> ndarray:
    """The `PathFunction` of a spectrum on the scaled features."""
    return assemble_theta(*spectrum.solve(l2[:, targets], targets), scaler, intercept)
