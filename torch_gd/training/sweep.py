"""Several runs. Those that differ only in a constant learning rate train together, as columns of one θ."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torch_gd.config.options import Train
from torch_gd.engines.base import Engine
from torch_gd.inputs.conversion import Inputs
from torch_gd.solvers.base import SolverState
from torch_gd.solvers.loop import run_solver
from torch_gd.solvers.selection import select_explicit_lr_solver
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.training.customization import validate_customization
from torch_gd.training.fitting import run_remaining_epochs, start_run
from torch_gd.training.preparation import PreparedProblem, RunSpec, create_engine, prepare_problem, use_training_context
from torch_gd.training.run import TrainingRun

MAX_VECTORIZED_RUNS = 32  # with more columns, θ no longer stays in the cache


def start_run_groups(specs: Sequence[RunSpec], inputs: Sequence[Inputs]) -> Iterator[dict[int, TrainingRun]]:
    """Yield the runs at epoch 0 by their index in `specs`, in groups for `train_run_group`.

    Args:
        specs: one per run.
        inputs: the data of each run.

    Raises:
        ConfigError: before the first group, if a spec has options that cannot be combined.
    """
    specs = _reset_options_of_other_runs(specs)
    for spec, run_inputs in zip(specs, inputs, strict=True):
        validate_customization(spec.options, spec.customization, run_inputs.dataset, run_inputs.validation is not None)
    for indices in _group_by_lr(specs, inputs):
        # These runs share the preconditioner and the optimum.
        prepared = prepare_problem(inputs[indices[0]], specs[indices[0]])
        prepared = replace(prepared, seconds=prepared.seconds / len(indices))
        # With several targets or classes, the columns of θ are in use already.
        is_vectorized = prepared.spec.options.engine == "manual" and prepared.engine.problem.n_outputs == 1
        group_size = MAX_VECTORIZED_RUNS if is_vectorized else 1
        for start in range(0, len(indices), group_size):
            yield {
                index: start_run(prepared if index == indices[0] else _replace_lr(prepared, specs[index]))
                for index in indices[start : start + group_size]
            }


def train_run_group(runs: list[TrainingRun], on_step: Callable[[], None]) -> None:
    """Train `runs` until all have ended. When `on_step` is called, each of them can build a checkpoint."""
    if len(runs) == 1:
        run_remaining_epochs(runs[0], on_step)
        return
    with use_training_context(runs[0].prepared.inputs):
        for run in runs:
            if run.record_pending_points():
                on_step()
        while epochs := [run.state.epoch for run in runs if run.is_running]:
            # The runs are at different epochs only if they resume after a callback stopped some of them.
            active_runs = [run for run in runs if run.is_running and run.state.epoch == min(epochs)]
            first_run, engine = active_runs[0], _stack_engines([run.solver.engine for run in active_runs])
            learning_rates = np.array([run.options.lr for run in active_runs])
            solver = select_explicit_lr_solver(engine, first_run.options.model_copy(update={"lr": 1.0}), learning_rates)
            record_step = partial(_record_columns, active_runs, engine, learning_rates, on_step)
            run_solver(solver, first_run.state, first_run.step_context, record_step)


def _reset_options_of_other_runs(specs: Sequence[RunSpec]) -> list[RunSpec]:
    """Reset each option that a run ignores but another run uses, such as `batch_size`, so that it gives no notice."""
    unused_names = [set(spec.options.find_unused_options()) for spec in specs]
    unused_by_all = set.intersection(*unused_names)
    reset_specs = []
    for spec, names in zip(specs, unused_names, strict=True):
        defaults = {name: Train.model_fields[name].default for name in names - unused_by_all}
        reset_specs.append(spec._replace(options=spec.options.model_copy(update=defaults)))
    return reset_specs


def _group_by_lr(specs: Sequence[RunSpec], inputs: Sequence[Inputs]) -> list[list[int]]:
    """Return the indices of `specs`, in groups that differ at most in a constant learning rate."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, spec in enumerate(specs):
        if isinstance(spec.options.lr, float):
            folds = spec.options.folds  # compared by identity, since the repr of a long array is abbreviated
            objects = (
                inputs[index],
                *vars(spec.customization).values(),
                *(folds if isinstance(folds, list) else [folds]),
            )
            groups[repr(dict(spec.options) | {"lr": None}), *map(id, objects)].append(index)
        else:
            groups[index].append(index)
    return list(groups.values())


def _replace_lr(prepared: PreparedProblem, spec: RunSpec) -> PreparedProblem:
    """Return `prepared` with the learning rate and the label of `spec`, on a new engine."""
    change = {"lr": spec.options.lr}
    spec = spec._replace(options=prepared.spec.options.model_copy(update=change))
    with use_training_context(prepared.inputs):
        engine = create_engine(prepared.engine.problem, prepared.parameterization, spec)
    requested_options = prepared.requested_options.model_copy(update=change)
    return replace(prepared, spec=spec, requested_options=requested_options, engine=engine)


def _stack_engines(engines: list[Engine]) -> Engine:
    """Return an engine with one column of θ for each of `engines`, which are manual engines with one column."""
    states = [engine.state_dict() for engine in engines]
    stacked_engine = engines[0].select_columns([0] * len(engines))
    stacked_engine.load_state_dict(
        {
            key: None if first is None else torch.cat([state[key] for state in states], 1)
            for key, first in states[0].items()
        }
    )
    return stacked_engine


def _record_columns(
    runs: list[TrainingRun],
    engine: Engine,
    learning_rates: np.ndarray,
    on_step: Callable[[], None],
    state: SolverState,
    trajectory: Trajectory,
) -> bool:
    """Pass each run its column of `engine` and of `trajectory`. Return whether any run has ended."""
    for column, run in enumerate(runs):
        run.time_share = 1 / len(runs)
        run.solver.engine.load_state_dict(engine.select_columns([column]).state_dict())
        run.record_step(state, trajectory.select_column(column, learning_rates[column]))
    on_step()
    return not all(run.is_running for run in runs)
