"""Select the algorithm for the folds, search the grid, and collect the result."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.errors import DataError
from torch_gd.preconditioning.checks import sum_weights
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.preparation import Objective, create_parameterization, find_standardized_terms
from torch_gd.preconditioning.statistics import ColumnStatistics, compute_column_statistics
from torch_gd.results.conformal import compute_pearson_residuals
from torch_gd.results.penalty_path import PenaltyPath
from torch_gd.system.devices import CPU, to_host
from torch_gd.training.cross_validation.descent_path import DescentPathSolver
from torch_gd.training.cross_validation.folds import Folds
from torch_gd.training.cross_validation.gram_path import LassoGramSolver, RidgeGramSolver, supports_gram_path
from torch_gd.training.cross_validation.grid import build_grid, find_best_indices, search_grid
from torch_gd.training.cross_validation.kernel_path import KernelPathSolver, supports_kernel_path
from torch_gd.training.cross_validation.path_solver import PathFunction, PathProblem, PathSolver
from torch_gd.training.cross_validation.simplex import supports_simplex

RESIDUAL_ROW_RANGE = (512, 4096)  # of `held_out_residuals`
MAX_RESIDUAL_VALUES = 2**21  # in X and y of those rows, within that range


def cross_validate(
    dataset: Dataset, options: Options, objective: Objective, folds: Folds, is_legacy: bool = False
) -> PenaltyPath:
    """Return the path of the penalty that `options` sets to "cv", with a strength for each target.

    With `is_legacy`, it follows `cv_version` 1: the grid does not extend, and all targets share one strength.

    Raises:
        DataError: if the folds need too much memory, or have no weight to train or to validate on.
    """
    name, n_targets = options.cv_penalty_name, dataset.n_targets
    assert name is not None
    fixed_strengths = np.full(n_targets, options.l2 if name == "l1" else options.l1, np.float64)
    options = options.model_copy(update={"lr": "auto", "method": "batch", "precondition": "auto", name: 1.0})
    parameterization = create_parameterization(dataset, options, objective, allow_newton_form=False)
    problem = parameterization.build_term_problem(dataset)
    is_standardized = find_standardized_terms(parameterization, objective) & bool(options.standardize_penalty)
    path_problem = PathProblem(problem, folds, is_standardized, name, fixed_strengths)
    validation_weight = _sum_validation_weights(path_problem)

    statistics = compute_column_statistics(problem)
    solver = _select_path_solver(path_problem, statistics, options, is_legacy)
    grid = build_grid(path_problem, solver, statistics.std, is_shared=is_legacy)
    indices, loss_sums = search_grid(path_problem, solver, grid, extends=not is_legacy)
    strengths = grid.get_strengths(indices)
    best_indices = find_best_indices(loss_sums.sum(1, keepdims=True) if is_legacy else loss_sums)
    best = strengths[best_indices, np.arange(n_targets)]

    # Rounding error can make the loss of an exact fit negative.
    losses = loss_sums.clip(min=0) * problem.loss_scale / validation_weight * parameterization.target_unit**2
    residuals = None
    if not problem.loss.is_classification:
        residuals = _compute_held_out_residuals(path_problem, solver, best) * parameterization.target_unit
    columns = slice(None) if n_targets > 1 else 0
    path_function = solver.build_path_function(strengths)
    return PenaltyPath(
        penalty=name,
        values=torch.from_numpy(np.ascontiguousarray(strengths[:, columns])),
        validation_loss=torch.from_numpy(np.ascontiguousarray(losses[:, columns])),
        best=best.tolist() if n_targets > 1 and not is_legacy else float(best[0]),
        held_out_residuals=residuals,
        path_function=partial(_compute_user_thetas, replace(parameterization, term_model=None), path_function),
    )


def _select_path_solver(
    path_problem: PathProblem, statistics: ColumnStatistics, options: Options, is_legacy: bool
) -> PathSolver:
    if supports_gram_path(path_problem.problem):
        return (RidgeGramSolver if path_problem.is_ridge else LassoGramSolver)(path_problem, statistics)
    if not is_legacy and supports_kernel_path(path_problem, statistics):
        return KernelPathSolver(path_problem, statistics)
    is_lasso = path_problem.penalty_name == "l1" and not path_problem.fixed_strengths.any()
    uses_simplex = not is_legacy and is_lasso and supports_simplex(path_problem.problem)
    return DescentPathSolver(path_problem, statistics, options, uses_simplex)


def _sum_validation_weights(path_problem: PathProblem) -> float:
    """Return the weight of the validation rows of all folds."""
    problem, counts = path_problem.problem, path_problem.folds.validation.sum(0)
    if (counts == 1).all():
        return problem.weight_sum
    try:
        return sum_weights(path_problem.folds.weight_rows(problem.dataset, counts))
    except DataError:
        raise DataError(
            "No cross-validation fold has a validation row with a positive sample_weight. Change folds, or add rows."
        ) from None


def _compute_held_out_residuals(path_problem: PathProblem, solver: PathSolver, strengths: ndarray) -> ndarray:
    """Return the Pearson residuals of a sample of the rows, each predicted by the first fold that validates on it."""
    problem, folds, dataset = path_problem.problem, path_problem.folds, path_problem.problem.dataset

    def binarize_weight(block: Block) -> Block:
        return block if block.weight is None else block._replace(weight=block.weight.sign())

    # The weights carry each row's fold through the sampling: its index plus 1, or 0 for none.
    fold_numbers = ((folds.validation > 0).argmax(0) + 1) * folds.validation.any(0)
    numbered_dataset = folds.weight_rows(dataset.map_blocks(binarize_weight, eager=True), fold_numbers)
    row_count = np.clip(MAX_RESIDUAL_VALUES // (dataset.values_per_row + dataset.n_targets), *RESIDUAL_ROW_RANGE)
    X, y, row_fold_numbers = numbered_dataset.sample_evenly(int(row_count))
    assert row_fold_numbers is not None
    row_folds = to_host(row_fold_numbers) - 1

    predictions = np.zeros(y.shape)
    for fold, theta in enumerate(solver.solve_folds(strengths)):
        indices, coef = np.flatnonzero(row_folds == fold), theta[problem.intercept :]
        if isinstance(X, DENSE_MATRIX_TYPES):  # NumPy, because torch's threads would hang in a forked process
            product = X.to_dense().numpy()[indices] @ coef
        else:
            rows = X.take_rows(torch.from_numpy(indices)).to(torch.float64, CPU)
            product = rows.matmul(torch.tensor(coef), None).numpy()
        predictions[indices] = product + theta[: problem.intercept].sum(0)
    predictions = problem.loss.inverse_link(torch.from_numpy(predictions)).numpy()
    return compute_pearson_residuals(problem.loss, y.numpy(), predictions)[row_folds >= 0]


def _compute_user_thetas(parameterization: Parameterization, path_function: PathFunction, targets: slice) -> ndarray:
    """Convert the solver's path from the hypothesis's terms to the user's θ."""
    n_targets = parameterization.n_targets
    shift, unit = (
        np.broadcast_to(values, n_targets)[targets]
        for values in (parameterization.target_shift, parameterization.target_unit)
    )
    thetas = path_function(targets if n_targets > 1 else slice(None))  # softmax has several columns for its target
    return replace(parameterization, target_shift=shift, target_unit=unit).to_theta(thetas)
