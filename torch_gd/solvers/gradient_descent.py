"""Batch gradient descent with an explicit learning rate: θ ← θ − η·gradient, on all rows."""

from dataclasses import replace

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.engines.base import Engine
from torch_gd.model import schedules
from torch_gd.solvers.base import Solver, SolverState, StepContext
from torch_gd.solvers.stability import compute_max_eigenvalue
from torch_gd.solvers.trajectory import Trajectory

# The first epochs run in small groups, so that divergence is detected early.
INITIAL_EPOCHS = 256
INITIAL_GROUP_EPOCHS = 16
# The cost of a step on the cached Hessian: per step, and per multiplication.
HESSIAN_STEP_SECONDS = 1e-8
HESSIAN_VALUE_SECONDS = 3e-10


class GradientDescent(Solver[SolverState]):
    """One step per epoch. Column c of θ uses `options.lr` times `lr_multipliers[c]`, if those are given."""

    def __init__(self, engine: Engine, options: Options, lr_multipliers: ndarray | None = None) -> None:
        super().__init__(engine)
        self.options = options
        self.lr_multipliers = lr_multipliers

    def init_state(self) -> SolverState:
        return SolverState()

    def step(self, state: SolverState, context: StepContext) -> tuple[SolverState, Trajectory]:
        epochs = self._select_group(state.epoch, context.last_epoch)
        offsets = np.arange(len(epochs) + 1.0)  # point 0 is the start
        rows_drawn = state.rows_drawn + self.rows_per_epoch * np.maximum(offsets - 1, 0)
        learning_rates = schedules.evaluate_lr(
            self.options.lr, rows_drawn, (self.options.epochs or 1) * self.rows_per_epoch
        )
        step_rates = learning_rates[1:]
        if self.lr_multipliers is not None:
            step_rates = np.outer(step_rates, self.lr_multipliers)
        path = self.engine.run_batch_steps(step_rates)

        steps = epochs.start + offsets
        trajectory = Trajectory.create(steps, steps, path.theta, path.loss, learning_rates, path.gradient_norm)
        rows_drawn = state.rows_drawn + self.rows_per_epoch * len(epochs)
        return replace(state, epoch=epochs.stop, step=epochs.stop, rows_drawn=rows_drawn), trajectory

    def describe_steps(self, state: SolverState) -> str:
        return self.engine.describe_update()

    def compute_lr_limit(self) -> float:
        """Return 2(1 + μ) / λ_max for momentum μ. On a quadratic loss, every larger learning rate diverges."""
        momentum = self.options.momentum
        max_eigenvalue = compute_max_eigenvalue(self.engine, self.problem.curvature)
        return 2 * (1 + momentum) / (1 + 2 * momentum * self.options.nesterov) / max_eigenvalue

    def _select_group(self, epoch: int, last_epoch: int) -> range:
        may_stop_early = bool(self.options.tol or self.options.patience)
        if self.engine.uses_hessian:
            multiplication_count = self.problem.n_params * self.engine.theta.numel()
            epoch_seconds = HESSIAN_STEP_SECONDS + multiplication_count * HESSIAN_VALUE_SECONDS
            return self.select_epochs(epoch, last_epoch, epoch_seconds, may_stop_early)
        max_epochs = INITIAL_GROUP_EPOCHS if epoch < INITIAL_EPOCHS else INITIAL_EPOCHS
        return self.select_epochs(epoch, last_epoch, self.estimate_pass_seconds(), may_stop_early, max_epochs)
