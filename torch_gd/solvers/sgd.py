"""Stochastic and mini-batch gradient descent: θ ← θ − η·gradient, on one row or one batch per step."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.engines.base import Engine
from torch_gd.model import schedules
from torch_gd.model.plan import LearningRate, Planner
from torch_gd.solvers.base import Solver, SolverState, StepContext
from torch_gd.solvers.stability import compute_max_eigenvalue, compute_stable_lr
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import take_to_host, to_host
from torch_gd.system.limits import get_limits

# A plan is short enough for Ctrl-C to act at once, and long enough to amortize the cost of building it.
PLAN_SECONDS = 0.05
GPU_PLAN_FACTOR = 16  # plans are longer on a GPU, where each launch costs more


@dataclass(frozen=True, kw_only=True, eq=False)
class StochasticState(SolverState):
    """The state of SGD and mini-batch descent."""

    averaged_steps: int = 0  # the number of iterates in the running mean of θ


State = TypeVar("State", bound=StochasticState)


class StochasticSolver(Solver[State]):
    """Runs epochs of mini-batch steps. A subclass supplies the learning rate."""

    def __init__(self, engine: Engine, options: Options) -> None:
        super().__init__(engine)
        self.options = options
        dataset = self.problem.dataset
        n_params, n_columns = engine.theta.shape
        batch_size = min(options.batch_size, dataset.n_samples) if options.method == "minibatch" else 1
        values_per_step = batch_size * (dataset.values_per_row + 1)
        if options.momentum or self.problem.preconditioner or options.average:  # even sparse steps update all of θ
            values_per_step = max(values_per_step, n_params)
        step_seconds = engine.step_seconds + values_per_step * n_columns * engine.value_seconds

        plan_steps = min(int(PLAN_SECONDS / step_seconds), get_limits().max_plan_steps)
        if engine.theta.is_cuda:
            plan_steps *= GPU_PLAN_FACTOR
        self.planner = Planner(dataset, options, max(1, plan_steps))
        self.rows_per_epoch = self.planner.rows_per_epoch
        self.epoch_seconds = step_seconds * self.planner.steps_per_epoch

    def run_epochs(
        self, state: State, context: StepContext, lr: LearningRate, lr_multipliers: ndarray | None
    ) -> tuple[State, Trajectory]:
        """Run the next group of epochs. Column c of θ uses `lr` times `lr_multipliers[c]`, if those are given."""
        options, steps_per_epoch = self.options, self.planner.steps_per_epoch
        last_epoch, is_averaging = context.last_epoch, False
        if options.average is not False:
            first_averaged_epoch = 0 if options.average is True else options.average
            is_averaging = state.epoch >= first_averaged_epoch
            if not is_averaging:
                last_epoch = min(last_epoch, first_averaged_epoch)
            elif state.averaged_steps == 0:
                self.engine.start_averaging()

        may_stop_early = bool(options.tol or options.patience or options.has_automatic_lr)
        epochs = self.select_epochs(state.epoch, last_epoch, self.epoch_seconds, may_stop_early)
        step_count = len(epochs) * steps_per_epoch
        recorded_steps = np.arange(steps_per_epoch, step_count + 1, steps_per_epoch)
        if context.history is not None and context.history.by_step:
            stride = context.history.reserve_until(state.step + step_count)
            recorded_steps = np.union1d(recorded_steps, np.arange(stride - state.step % stride, step_count, stride))

        steps, phi, learning_rates = self._run_plans(state, context, epochs, recorded_steps, lr, lr_multipliers)
        if is_averaging:  # the engine returned running sums
            phi[1:] /= (state.averaged_steps + steps[1:])[:, None, None]
        losses = self.engine.compute_losses(phi)
        trajectory = Trajectory.create(
            state.step + steps, state.epoch + steps / steps_per_epoch, phi, losses, learning_rates
        )
        state = replace(
            state,
            epoch=epochs.stop,
            step=state.step + step_count,
            rows_drawn=state.rows_drawn + len(epochs) * self.rows_per_epoch,
            averaged_steps=state.averaged_steps + (step_count if is_averaging else 0),
        )
        return state, trajectory

    def _run_plans(
        self,
        state: State,
        context: StepContext,
        epochs: range,
        recorded_steps: ndarray,
        lr: LearningRate,
        lr_multipliers: ndarray | None,
    ) -> tuple[ndarray, ndarray, ndarray]:
        """Return the step offsets, φ and the learning rate at the start and after each of `recorded_steps`."""
        engine, completed_steps = self.engine, 0
        iterates, learning_rates = [to_host(engine.theta)[None]], [np.array([np.nan])]
        multipliers = None if lr_multipliers is None else torch.tensor(lr_multipliers, device=engine.theta.device)
        for plan in self.planner.iterate_plans(epochs, state.rows_drawn, lr):
            start, stop = recorded_steps.searchsorted([completed_steps, completed_steps + plan.n_steps], "right")
            recorded_in_plan = recorded_steps[start:stop] - completed_steps
            if multipliers is not None:
                plan = replace(plan, lr_multipliers=multipliers)
            recorded_iterates = engine.run_plan(plan, recorded_in_plan)
            if len(recorded_in_plan):
                iterates.append(to_host(recorded_iterates))
                batch_indices = (recorded_in_plan - 1) // plan.steps_per_batch
                learning_rates.append(take_to_host(plan.learning_rates, batch_indices))
            completed_steps += plan.n_steps
            if context.on_progress is not None:
                context.on_progress(state.epoch + completed_steps / self.planner.steps_per_epoch)
            if completed_steps < recorded_steps[-1]:
                phi = to_host(engine.theta)
                if not np.isfinite(phi).all(0).any():  # every column overflowed, so the trajectory ends here
                    recorded_steps = np.append(recorded_steps[:stop], completed_steps)
                    iterates.append(phi[None])
                    learning_rates.append(np.array([np.nan]))
                    break
        steps = np.concatenate([[0], recorded_steps])
        return steps, np.ascontiguousarray(np.concatenate(iterates)), np.concatenate(learning_rates)


class StochasticGradientDescent(StochasticSolver[StochasticState]):
    """Follows the explicit learning rate or schedule `options.lr`."""

    def __init__(self, engine: Engine, options: Options, lr_multipliers: ndarray | None = None) -> None:
        super().__init__(engine, options)
        self.lr_multipliers = lr_multipliers

    def init_state(self) -> StochasticState:
        return StochasticState()

    def step(self, state: StochasticState, context: StepContext) -> tuple[StochasticState, Trajectory]:
        lr = self.options.lr if isinstance(self.options.lr, float) else self._evaluate_schedule
        return self.run_epochs(state, context, lr, self.lr_multipliers)

    def describe_steps(self, state: StochasticState) -> str:
        return self.engine.describe_update()

    def compute_lr_limit(self) -> float:
        curvature, batch_size = self.problem.curvature, self.planner.batch_size
        max_eigenvalue = compute_max_eigenvalue(self.engine, curvature)
        last_batch_size = self.rows_per_epoch % batch_size or batch_size
        stable_lr = min(
            compute_stable_lr(self.problem, size, max_eigenvalue, curvature) for size in {batch_size, last_batch_size}
        )
        return (1 - self.options.momentum) * stable_lr

    def _evaluate_schedule(self, rows_drawn: ndarray, batch_size: ndarray) -> ndarray:
        return schedules.evaluate_lr(self.options.lr, rows_drawn, (self.options.epochs or 1) * self.rows_per_epoch)
