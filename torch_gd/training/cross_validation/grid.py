"""The grid of penalty strengths, and the search that extends it while the best strength is at an end."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.preconditioning.selection import estimate_ridge_curvature
from torch_gd.training.cross_validation.path_solver import PathProblem, PathSolver

GRID_SIZE = 50  # before any extension
# The ratio of the smallest l1 to the largest.
L1_RANGE = 1e-4
WIDE_L1_RANGE = 1e-2  # with no more rows than parameters, smaller strengths usually interpolate the noise
L1_MARGIN = 1 + 1e-9  # keeps every coefficient at 0 for the largest l1, despite rounding
# Limits on l2, relative to the curvature of the loss along a column.
MAX_RELATIVE_L2 = 1e3  # shrinks every coefficient almost to 0
MIN_L2_MEDIAN_COLUMN = 1e-6
MIN_L2_RARE_COLUMN = 1e-2  # barely shrinks the smallest column, or a level with one row

MAX_STRENGTHS_AFTER_BEST = 10  # a solver with a `batch_size` stops early after this many
EXTENSION_SIZE = 10  # strengths per extension, for a solver without one
MAX_EXTENSION_FACTOR = 1e8  # beyond either end
MIN_LOSS_CHANGE = 1e-5  # relative; a smaller change between adjacent strengths is a plateau
# The loss of noise-free targets or of separable classes falls without limit. Below this fraction of the loss at the
# largest strength, it counts as 0.
MIN_REGRESSION_LOSS = 1e-10
MIN_CLASSIFICATION_LOSS = 1.0


class Grid(NamedTuple):
    """Descending strengths in geometric progression, for any integer index. 0 to GRID_SIZE − 1 is the initial grid."""

    largest: ndarray  # (n_targets,): the strength at index 0
    ratio: float  # of the last strength of the initial grid to the first

    def get_strengths(self, indices: range) -> ndarray:
        """Return the strengths at `indices`, of shape (len(indices), n_targets)."""
        return np.outer([self.ratio ** (index / (GRID_SIZE - 1)) for index in indices], self.largest)


def build_grid(path_problem: PathProblem, solver: PathSolver, column_std: ndarray, is_shared: bool) -> Grid:
    """Return each target's grid as for a fit of that target alone, or with `is_shared`, one for all targets."""
    problem, n_targets = path_problem.problem, path_problem.problem.dataset.n_targets
    if path_problem.penalty_name == "l1":
        max_l1 = solver.compute_max_l1()
        max_l1 = np.full(n_targets, max_l1.max()) if is_shared else max_l1
        ratio = L1_RANGE if problem.dataset.n_samples > problem.n_params else WIDE_L1_RANGE
        return Grid(np.where(max_l1 > 0, L1_MARGIN * max_l1, 1.0), ratio)

    # The l2 strengths cover the variances of the columns as the penalty sees them.
    variances = column_std[~path_problem.is_standardized & (column_std > 0)] ** 2
    if path_problem.is_standardized.any() or not len(variances):
        variances = np.append(variances, 1.0)
    largest = MAX_RELATIVE_L2 * variances.max()
    smallest = min(
        MIN_L2_MEDIAN_COLUMN * np.median(variances),
        MIN_L2_RARE_COLUMN * variances.min(),
        MIN_L2_RARE_COLUMN / problem.dataset.n_samples * variances.max(),
    )
    if is_shared or problem.loss.quadratic:
        curvatures = np.full(n_targets, estimate_ridge_curvature(problem))
    else:
        curvatures = np.array([estimate_ridge_curvature(problem.select_target(target)) for target in range(n_targets)])
    return Grid(largest * curvatures, float(max(smallest, 1e-12 * variances.min()) / largest))


def search_grid(path_problem: PathProblem, solver: PathSolver, grid: Grid, extends: bool) -> tuple[range, ndarray]:
    """Return the visited indices of `grid`, and the sums of the validation loss, of shape (len(indices), n_targets).

    Each target stops and extends as it would alone, and has NaN at the indices that only other targets needed.
    """
    n_targets = len(grid.largest)
    losses = np.empty((0, n_targets))

    def append_losses(indices: range, target_mask: ndarray) -> None:
        nonlocal losses
        new_losses = solver.sum_losses(grid.get_strengths(indices), target_mask)
        new_losses = np.where(target_mask, np.where(np.isfinite(new_losses), new_losses, np.inf), np.nan)
        losses = np.concatenate([losses, new_losses])

    is_active = np.ones(n_targets, bool)
    while is_active.any() and len(losses) < GRID_SIZE:
        append_losses(range(len(losses), len(losses) + (solver.batch_size or GRID_SIZE)), is_active)
        if solver.batch_size:
            is_active &= ~_has_passed_minimum(losses if extends else losses.sum(1, keepdims=True))
    if not extends:
        return range(len(losses)), losses

    is_classification = path_problem.problem.loss.is_classification
    min_loss = (MIN_CLASSIFICATION_LOSS if is_classification else MIN_REGRESSION_LOSS) * losses[0]
    step = solver.batch_size or EXTENSION_SIZE
    max_extension = (GRID_SIZE - 1) * np.log(MAX_EXTENSION_FACTOR) / -np.log(grid.ratio)
    while (is_active := _is_still_falling(losses, min_loss)).any() and len(losses) < GRID_SIZE + max_extension:
        append_losses(range(len(losses), len(losses) + step), is_active)
    start, stop, losses = 0, len(losses), losses[::-1]
    if path_problem.penalty_name == "l2":  # a larger l1 than the first gives the same model
        while (is_active := _is_still_falling(losses, min_loss)).any() and -start < max_extension:
            append_losses(range(start - 1, start - 1 - step, -1), is_active)
            start -= step
    return range(start, stop), losses[::-1]


def find_best_indices(losses: ndarray) -> ndarray:
    """Return the row with the lowest loss for each target, ignoring NaN. The first row wins a tie."""
    return np.where(np.isnan(losses), np.inf, losses).argmin(0)


def _has_passed_minimum(losses: ndarray) -> ndarray:
    is_far = len(losses) - 1 - find_best_indices(losses) >= MAX_STRENGTHS_AFTER_BEST
    return is_far & (losses[-1] > (1 + MIN_LOSS_CHANGE) * np.nanmin(losses, 0))


def _is_still_falling(losses: ndarray, min_loss: ndarray) -> ndarray:
    """Return, for each target, whether the last row is the best one and is not on a plateau."""
    is_last_best = find_best_indices(losses) == len(losses) - 1
    return is_last_best & (losses[-2] - losses[-1] > MIN_LOSS_CHANGE * np.maximum(losses[-1], min_loss))
