"""The regularization path for any loss and data: a warm-started fit for each fold and strength."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.config.options import Options
from torch_gd.engines.selection import create_linear_engine
from torch_gd.errors import DataError
from torch_gd.model.glm import GlmLoss
from torch_gd.model.null_model import estimate_null_curvature
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import sum_weights
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.preparation import Objective, add_preconditioner
from torch_gd.preconditioning.statistics import ColumnStatistics, compute_column_statistics
from torch_gd.solvers.glm import GlmSolver
from torch_gd.solvers.optimum import solve_without_history
from torch_gd.solvers.selection import select_batch_solver
from torch_gd.system.threads import get_thread_count, parallel_map
from torch_gd.training.cross_validation.folds import NO_TRAINING_WEIGHT_MESSAGE
from torch_gd.training.cross_validation.path_solver import PathFunction, PathProblem, PathSolver
from torch_gd.training.cross_validation.simplex import SimplexFit

PATH_TOLERANCE = 1e-4  # enough to rank the strengths; the selected one is then fitted to the full tolerance
MAX_EPOCHS_PER_STRENGTH = 300
MAX_WHITENED_COLUMNS = 1024  # for a GLM, whose folds each keep a whitening matrix
INFINITE_L1 = 1e200  # sets every coefficient to 0
SMOOTHED_GRADIENT_MARGIN = 1.02  # covers the error of the gradient of a smoothed loss
SIMPLEX_BATCH_SIZE = 10  # its fits are cheaper than the set-up of a validation pass


class DescentPathSolver(PathSolver):
    """The targets of a ridge share their passes. For any other objective, each target has its own fits."""

    def __init__(
        self, path_problem: PathProblem, statistics: ColumnStatistics, options: Options, uses_simplex: bool
    ) -> None:
        self.path_problem = path_problem
        self.problem = problem = path_problem.problem
        self.options = options
        self.uses_simplex = uses_simplex
        if uses_simplex:
            self.batch_size = SIMPLEX_BATCH_SIZE
        elif path_problem.is_ridge or not problem.loss.quadratic:  # a lasso fit needs so few passes that it runs on
            self.batch_size = 1
        folds, n_targets = path_problem.folds, problem.dataset.n_targets
        self.target_ranges = [slice(target, target + 1) for target in range(n_targets)]
        if path_problem.is_ridge:
            self.target_ranges = [slice(0, n_targets)]

        # Each list is indexed by target range. The first fit of a range is on all rows, and the others are the folds.
        self.fits: list[list[Any]] = [[] for _ in self.target_ranges]
        self.validation_problems: list[list[Problem]] = [[] for _ in self.target_ranges]
        self.thetas: list[dict[float, ndarray]] = [{} for _ in self.target_ranges]  # on all rows, by strength
        target_problems = [problem] if path_problem.is_ridge else list(map(problem.select_target, range(n_targets)))
        self._add_fits(target_problems, statistics)
        for training, validation in zip(folds.training, folds.validation, strict=True):
            datasets = [folds.weight_rows(target_problem.dataset, training) for target_problem in target_problems]
            try:
                weight_sum = sum_weights(datasets[0])
            except DataError:
                raise DataError(NO_TRAINING_WEIGHT_MESSAGE) from None
            fold_problems = [replace(problem, dataset=dataset, weight_sum=weight_sum) for dataset in datasets]
            self._add_fits(fold_problems, compute_column_statistics(fold_problems[0]))
            for problems, target_problem in zip(self.validation_problems, target_problems, strict=True):
                problems.append(replace(problem, dataset=folds.weight_rows(target_problem.dataset, validation)))

    def compute_max_l1(self) -> ndarray:
        margin = 1 if self.problem.loss.quadratic else SMOOTHED_GRADIENT_MARGIN
        return margin * np.array([fits[0].compute_max_l1() for fits in self.fits])

    def sum_losses(self, strengths: ndarray, target_mask: ndarray) -> ndarray:
        losses = np.zeros(strengths.shape)
        l1, l2 = self.path_problem.get_l1_and_l2(strengths)
        for index, targets in enumerate(self.target_ranges):
            if not target_mask[targets].any():
                continue
            solve_path = partial(_solve_path, l1[:, targets.start].tolist(), l2[:, targets.start].tolist())
            thetas, *fold_thetas = self._map_fits(solve_path, self.fits[index])
            self.thetas[index].update(zip(strengths[:, targets.start].tolist(), thetas, strict=True))
            for problem, fold_theta in zip(self.validation_problems[index], fold_thetas, strict=True):
                column_losses = passes.compute_losses(problem, fold_theta)  # softmax has several columns per target
                losses[:, targets] += column_losses.reshape(len(losses), problem.dataset.n_targets, -1).sum(2)
        return losses / self.problem.loss.get_scale(self.problem.weight_sum)

    def solve_folds(self, strengths: ndarray) -> Iterator[ndarray]:
        l1, l2 = self.path_problem.get_l1_and_l2(strengths)
        start = self._collect_thetas(strengths[None])[0]

        def solve_fold(fold: int) -> ndarray:
            thetas = []
            for fits, targets in zip(self.fits, self.target_ranges, strict=True):
                if not self.uses_simplex:
                    fits[1 + fold].restart_from(start[:, targets])
                ridge = l2[targets].tolist() if len(l2[targets]) > 1 else float(l2[targets.start])
                thetas.append(fits[1 + fold].solve(float(l1[targets.start]), ridge))
            return np.concatenate(thetas, 1)

        return self._map_fits(solve_fold, range(self.path_problem.folds.count))

    def build_path_function(self, strengths: ndarray) -> PathFunction:
        return partial(_select_targets, self._collect_thetas(strengths))

    def _collect_thetas(self, strengths: ndarray) -> ndarray:
        """Return θ on all rows at `strengths`, of shape (n_strengths, n_targets); NaN where it was not fitted."""
        problem, is_ridge = self.problem, self.path_problem.is_ridge
        thetas = np.full((len(strengths), problem.n_params, problem.n_outputs), np.nan)
        for (row, target), strength in np.ndenumerate(strengths):
            if (theta := self.thetas[0 if is_ridge else target].get(strength)) is not None:
                columns = slice(target, target + 1) if strengths.shape[1] > 1 else slice(None)
                thetas[row, :, columns] = theta[:, columns] if is_ridge else theta
        return thetas

    def _add_fits(self, problems: list[Problem], statistics: ColumnStatistics) -> None:
        """Add a fit on one training set for each target range. The penalty uses the std on that set alone."""
        std = statistics.std
        if not self.problem.intercept:  # `statistics` is then uncentered
            std = compute_column_statistics(replace(problems[0], intercept=True)).std
        penalty_scales = np.where(self.path_problem.is_standardized & (std > 0), std, 1.0)
        for fits, problem in zip(self.fits, problems, strict=True):
            if self.uses_simplex:
                fits.append(SimplexFit(problem, statistics, penalty_scales))
            else:
                # A summed loss on a fraction of the rows gets the same fraction of the penalty.
                penalty_fraction = problem.loss_scale / self.problem.loss_scale
                is_glm_ridge = isinstance(problem.loss, GlmLoss) and self.path_problem.penalty_name == "l2"
                fit_class = (
                    _GlmRidgeFit if is_glm_ridge and not self.path_problem.fixed_strengths.any() else _WarmStartedFit
                )
                fits.append(fit_class(problem, statistics, penalty_scales, penalty_fraction, self.options))

    def _map_fits(self, function: Callable[[Any], ndarray], items: Any) -> Iterator[ndarray]:
        """A fit parallelizes its passes but not its linear solves, so one thread per fit is faster with enough fits."""
        dataset = self.problem.dataset
        is_local = dataset.in_memory_block is not None and not dataset.shard.is_distributed
        is_cpu_manual = dataset.device.type == "cpu" and self.options.engine == "manual" and not self.uses_simplex
        is_parallel = is_local and is_cpu_manual and get_thread_count() <= self.path_problem.folds.count
        return parallel_map(function, items) if is_parallel else map(function, items)


class _WarmStartedFit:
    """Successive fits on one training set by a batch solver, preconditioned with the statistics of that set."""

    def __init__(
        self,
        problem: Problem,
        statistics: ColumnStatistics,
        penalty_scales: ndarray,
        penalty_fraction: float,
        options: Options,
    ) -> None:
        self.problem = problem
        self.statistics = statistics
        self.penalty_scales = penalty_scales
        self.penalty_fraction = penalty_fraction
        self.options = options
        self.restart_from(np.zeros((problem.n_params, problem.n_outputs)))

    def restart_from(self, theta: ndarray) -> None:
        """Start the next fit at `theta`."""
        self.theta = theta
        self.last_solution: tuple[Any, Problem] | None = None  # the final solver state, and its problem
        self.last_l2: Any = None  # the preconditioner depends on l2, so that state is valid only while it is equal

    def compute_max_l1(self) -> float:
        """Return the smallest l1 at which every coefficient is 0."""
        self._solve_to_tolerance(INFINITE_L1, 0.0, None)
        assert self.last_solution is not None
        state, problem = self.last_solution
        assert problem.preconditioner is not None
        gradients = abs(state.gradient[problem.intercept :]).max(1)
        scales = self.penalty_scales * problem.preconditioner.scale
        return float(np.max(gradients[scales > 0] / scales[scales > 0], initial=0))

    def solve(self, l1: float, l2: float | list[float]) -> ndarray:
        """Return θ at these strengths, starting from the previous θ."""
        return self._solve_to_tolerance(l1, l2, PATH_TOLERANCE)

    def _solve_to_tolerance(self, l1: float, l2: float | list[float], tol: float | None) -> ndarray:
        parameterization = self._build_parameterization(l1, l2, self.statistics)
        phi = self._run_solver(parameterization, parameterization.to_phi(self.theta), l2, tol)
        self.theta = parameterization.to_theta(phi)
        return self.theta

    def _build_parameterization(self, l1: float, l2: Any, statistics: ColumnStatistics | None) -> Parameterization:
        problem, dataset = self.problem, self.problem.dataset
        strengths = {"l1": l1 * self.penalty_fraction, "l2": np.multiply(l2, self.penalty_fraction).tolist()}
        options = self.options.model_copy(update=strengths)
        parameterization = Parameterization(options, problem.loss, dataset.n_features, dataset.n_targets, problem.dtype)
        return add_preconditioner(
            parameterization, dataset, problem, self.penalty_scales, Objective(problem.loss), statistics
        )

    def _run_solver(self, parameterization: Parameterization, phi: ndarray, l2: Any, tol: float | None) -> ndarray:
        problem = parameterization.apply_preconditioner(self.problem)
        solver = select_batch_solver(create_linear_engine(self.options.engine, problem, phi), parameterization, tol)
        if isinstance(solver, GlmSolver):
            solver.needs_proof = tol is None
        if self.last_solution is not None and not problem.is_smooth and l2 == self.last_l2:
            state = solver.warm_start(*self.last_solution)
        else:
            state = solver.init_state()
        state, trajectory = solve_without_history(solver, state, MAX_EPOCHS_PER_STRENGTH)
        self.last_solution = state, problem
        self.last_l2 = l2
        return trajectory.phi[-1]


class _GlmRidgeFit(_WarmStartedFit):
    """Preconditions once. In that basis the covariance and the penalty are diagonal, so another l2 only rescales it."""

    base: tuple[Parameterization, float] | None = None  # and its l2

    def restart_from(self, theta: ndarray) -> None:
        super().restart_from(theta)
        self.base_phi: ndarray | None = None

    def solve(self, l1: float, l2: Any) -> ndarray:
        if self.base is None:
            is_wide = self.problem.dataset.n_features > MAX_WHITENED_COLUMNS  # given statistics prevent whitening
            self.base = self._build_parameterization(0.0, l2, self.statistics if is_wide else None), l2
        base, base_l2 = self.base
        assert base.preconditioner is not None and base.penalty is not None
        if self.base_phi is None:
            self.base_phi = base.to_phi(self.theta)
        # The base scales each variance, times the curvature, and its penalty so that they add up to the curvature.
        relative_decay = base.penalty.decay / estimate_null_curvature(self.problem)
        scale = 1 / np.sqrt(np.maximum(1 - relative_decay, 0) + relative_decay * (l2 / base_l2))
        parameterization = replace(
            base,
            preconditioner=base.preconditioner.scale_outputs(scale[self.problem.intercept :, 0]),
            penalty=ElasticNet(l2=base.penalty.decay * (l2 / base_l2) * scale**2),
        )
        self.base_phi = scale * self._run_solver(parameterization, self.base_phi / scale, l2, PATH_TOLERANCE)
        return base.to_theta(self.base_phi)


def _select_targets(thetas: ndarray, targets: slice) -> ndarray:
    """The `PathFunction` of a stored path."""
    return thetas[..., targets]


def _solve_path(l1: list[float], l2: list[float], fit: _WarmStartedFit | SimplexFit) -> ndarray:
    return np.array([fit.solve(*strengths) for strengths in zip(l1, l2, strict=True)])
