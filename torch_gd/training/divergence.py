"""Distinguish divergence from a transient overshoot of the loss."""

from functools import cached_property
from math import ceil, floor, isfinite, isnan, log10
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.errors import DivergenceError
from torch_gd.model import schedules
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.solvers.base import Solver, SolverState
from torch_gd.solvers.trajectory import Trajectory

# Multiples of the initial loss that count as divergence.
DIVERGENCE_FACTOR = 1e12  # at any epoch
FINAL_DIVERGENCE_FACTOR = 10.0  # at the last epoch
MAX_ROUNDING_INCREASE = 1e-4  # a relative increase of the loss that float32 rounding cannot cause


class DivergenceDetector:
    """Checks each new segment of a trajectory.

    Args:
        solver: supplies the stability limit of the learning rate.
        options: of the run.
        has_standard_update: whether the update rule is SGD with momentum, for which that limit holds.
        is_incremental: whether the data is one batch of an open-ended run, in which one bad epoch proves nothing.
    """

    def __init__(self, solver: Solver[Any], options: Options, has_standard_update: bool, is_incremental: bool) -> None:
        self.solver, self.options = solver, options
        self.has_standard_update, self.is_incremental = has_standard_update, is_incremental
        # For batch descent on a quadratic loss, every learning rate above the limit diverges.
        is_quadratic_batch = options.method == "batch" and solver.problem.loss.quadratic
        self.is_limit_exact = is_quadratic_batch and has_standard_update and not is_incremental
        self.initial_loss = self.lowest_loss = np.nan

    def check_trajectory(self, trajectory: Trajectory, state: SolverState, last_epoch: int) -> None:
        """Check the points that led to `state`, in a run that ends at `last_epoch`.

        Raises:
            NonFiniteError: if the loss is not finite before any step.
            DivergenceError: if the loss overflowed, or grows and will not recover.
        """
        loss = trajectory.loss.sum(1)
        if isnan(self.initial_loss):
            self.initial_loss = self.lowest_loss = float(loss[0])
        if not isfinite(self.initial_loss) or (self.is_incremental and not np.isfinite(loss[0])):
            raise NonFiniteError
        if not self.is_limit_exact and loss.max() <= self.initial_loss:
            return
        running_minimum = np.fmin.accumulate(np.fmin(loss, self.lowest_loss))
        self.lowest_loss = float(running_minimum[-1])
        is_monotone = self.is_limit_exact and not self.options.momentum  # at any stable learning rate
        increase_mask = ~(loss <= (running_minimum * (1 + MAX_ROUNDING_INCREASE) if is_monotone else self.initial_loss))
        if not increase_mask.any():
            return

        has_overflowed = not np.isfinite(loss).all()
        if self.options.has_automatic_lr and not has_overflowed:
            return
        divergence_mask = ~(loss <= DIVERGENCE_FACTOR * self._reference_loss)
        if has_overflowed and (self.options.has_automatic_lr or not self.is_limit_exact):
            self._raise_divergence(trajectory, divergence_mask)

        first_lr, current_lr, final_lr = self._evaluate_schedule(state, last_epoch)
        if self.is_limit_exact and increase_mask[-1] and final_lr > self._lr_limit:
            self._raise_divergence(trajectory, increase_mask)
        if has_overflowed or (divergence_mask[-1] and final_lr >= current_lr / 2 and current_lr > self._lr_limit):
            self._raise_divergence(trajectory, divergence_mask)
        if state.epoch >= last_epoch and not self.is_incremental:
            unusable_mask = loss > FINAL_DIVERGENCE_FACTOR * self._reference_loss
            if unusable_mask[-1] and first_lr > self._lr_limit:
                self._raise_divergence(trajectory, unusable_mask)

    def _evaluate_schedule(self, state: SolverState, last_epoch: int) -> ndarray:
        """Return the learning rate at the start, at `state`, and in the last epoch."""
        rows_per_epoch = self.solver.rows_per_epoch
        final_rows_drawn = state.rows_drawn + max(last_epoch - state.epoch - 1, -1) * rows_per_epoch
        rows_drawn = np.array([0.0, state.rows_drawn, final_rows_drawn])
        return schedules.evaluate_lr(self.options.lr, rows_drawn, (self.options.epochs or 1) * rows_per_epoch)

    @cached_property
    def _reference_loss(self) -> float:
        """The larger of the initial loss and that at φ = 0: from a start at the optimum, noise looks like growth."""
        engine = self.solver.engine
        loss_at_zero = engine.compute_losses(np.zeros((1, *engine.theta.shape))).sum()
        return float(np.fmax(abs(self.initial_loss), abs(loss_at_zero)))

    @cached_property
    def _lr_limit(self) -> float:
        if not self.has_standard_update or self.solver.problem.curvature == np.inf:
            return 0.0
        return self.solver.compute_lr_limit()

    def _raise_divergence(self, trajectory: Trajectory, divergence_mask: ndarray) -> NoReturn:
        index = int(divergence_mask.argmax())
        epoch, stable_lr = ceil(trajectory.epoch[index]), None
        if self.options.has_automatic_lr:
            hint = "Set dtype=float64, or rescale the data."
        elif self._lr_limit > 0:
            stable_lr = _round_down(self._lr_limit / 2 if self.is_limit_exact else self._lr_limit)
            hint = f"Try lr={stable_lr:g}, or leave lr out to have it chosen."
            if self.is_limit_exact:
                hint = (
                    f"The learning rate is too large. Rates below {self._lr_limit:.4g} are stable on this data. {hint}"
                )
        else:
            hint = "Try an lr that is ten times smaller."
        loss = trajectory.loss[index].sum()
        outcome = f"rose to {loss:.4g}" if np.isfinite(loss) else "overflowed"
        message = (
            f"Descent diverged in epoch {epoch}: the loss, {self.initial_loss:.4g} at the start, {outcome}. {hint}"
        )
        raise DivergenceError(message, epoch, stable_lr)


def _round_down(value: float) -> float:
    """Round a positive `value` down to two significant digits."""
    unit = 10.0 ** (floor(log10(value)) - 1)
    return float(f"{floor(value / unit) * unit:.2g}")
