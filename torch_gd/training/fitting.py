"""One fit: `prepare_problem`, `select_solver`, `run_solver` and `build_result`, in that order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_gd.errors import ConfigError, ConvergenceWarning, warn
from torch_gd.inputs.conversion import Inputs
from torch_gd.model.glm import GlmLoss
from torch_gd.preconditioning.parameterization import to_output_tensor
from torch_gd.results.diagnostics import Diagnostics
from torch_gd.results.notices import explain_nonconvergence, report_collinearity
from torch_gd.results.result import History, Result
from torch_gd.solvers.annealing import AnnealedSgd
from torch_gd.solvers.base import Solver, SolverState
from torch_gd.solvers.glm_annealing import GlmAnnealedSgd
from torch_gd.solvers.loop import run_solver
from torch_gd.solvers.optimum import Optimum
from torch_gd.solvers.selection import (
    MAX_BATCH_EPOCHS,
    NO_CERTIFICATE_MESSAGE,
    select_batch_solver,
    select_explicit_lr_solver,
)
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import from_host
from torch_gd.training.preparation import PreparedProblem, RunSpec, prepare_problem, use_training_context
from torch_gd.training.run import TrainingRun

EPOCH_SEED_STRIDE = 1_000_003  # keeps the seeds of different epochs apart for nearby values of `seed`


def fit_model(inputs: Inputs, spec: RunSpec) -> Result:
    """Train on `inputs` as `spec` describes, without callbacks.

    Raises:
        ConfigError, DataError: for a bad option or bad data.
        DivergenceError: if the learning rate is too large.
    """
    return finish_run(start_run(prepare_problem(inputs, spec)))


def start_run(prepared: PreparedProblem, is_incremental: bool = False) -> TrainingRun:
    """Return a run at epoch 0, into which a checkpoint can be loaded."""
    with use_training_context(prepared.inputs):
        return TrainingRun(prepared, select_solver(prepared), is_incremental)


def select_solver(prepared: PreparedProblem) -> Solver[Any]:
    """Return the solver for the options `method` and `lr`, the loss and the penalty."""
    options, engine, evaluator = prepared.spec.options, prepared.engine, prepared.evaluator
    if not options.has_automatic_lr:
        return select_explicit_lr_solver(engine, options)
    if options.method == "batch":
        return select_batch_solver(engine, prepared.parameterization, options.tol)
    if evaluator.optimum is None:
        raise ConfigError(NO_CERTIFICATE_MESSAGE)
    arguments = engine, options, evaluator.optimum, evaluator.compute_excess, evaluator.stopping_tolerance
    if isinstance(engine.problem.loss, GlmLoss):
        return GlmAnnealedSgd(*arguments, evaluator.optimal_phi)
    return AnnealedSgd(*arguments)


def finish_run(run: TrainingRun) -> Result:
    """Run the remaining epochs, and return the result.

    Raises:
        DivergenceError: if the run diverges.
    """
    run_remaining_epochs(run)
    if run.divergence is not None:
        with use_training_context(run.prepared.inputs):
            dtype = run.prepared.inputs.dataset.dtype
            run.divergence.history = _build_history(run.prepared, run.history.to_trajectory(), dtype)
        raise run.divergence
    return build_result(run)


def run_remaining_epochs(run: TrainingRun, on_step: Callable[[], None] = lambda: None) -> None:
    """Step the solver until `run` ends, and call `on_step` after each step. Divergence is stored in `run`."""
    inputs, customization = run.prepared.inputs, run.prepared.spec.customization

    def record_step(state: SolverState, trajectory: Trajectory) -> bool:
        has_ended = run.record_step(state, trajectory)
        on_step()
        return has_ended

    # A module's generators are seeded for each epoch, so that a resumed run draws the same dropout masks. A callback
    # may change what a schedule function returns for the next epoch.
    is_stepwise = customization.module is not None or (run.epoch_callbacks is not None and callable(run.options.lr))
    with use_training_context(inputs):
        if run.record_pending_points():
            on_step()
        for last_epoch in range(run.state.epoch + 1, run.last_epoch + 1) if is_stepwise else [run.last_epoch]:
            if not run.is_running:
                break
            seed = (run.options.seed + EPOCH_SEED_STRIDE * run.state.epoch) % 2**63
            with customization.use_seed(seed, inputs.dataset.device):
                run_solver(run.solver, run.state, run.step_context._replace(last_epoch=last_epoch), record_step)


def build_result(run: TrainingRun) -> Result:
    """Return the result of a run that has ended. Warn if it was meant to converge and has not."""
    prepared, options = run.prepared, run.options
    with use_training_context(prepared.inputs):
        _store_solver_optimum(run)
        result = _assemble_result(run)
        diagnostics, has_stopped = result.diagnostics, run.stop_reason is not None
        is_stopped_early = (options.patience and has_stopped) or run.stop_reason == "callback"
        expects_convergence = (options.has_automatic_lr or options.tol) and not (is_stopped_early or result.diverged)
        if expects_convergence and not result.converged:
            prefix = f"{result.label}: " if result.label else ""
            warn(prefix + explain_nonconvergence(result, prepared.evaluator, has_stopped), ConvergenceWarning)
        report_collinearity(prepared.parameterization, prepared.inputs)
        if prepared.inputs.is_borrowed:
            diagnostics.guard_against_modification(describes_distance=bool(expects_convergence))
    return result


def _store_solver_optimum(run: TrainingRun) -> None:
    """Give the evaluator the solver's own certificate, which saves it from solving the problem again."""
    prepared, gap = run.prepared, run.solver.get_optimality_gap(run.state)
    if gap is None or not run.options.has_automatic_preconditioner or run.divergence is not None:
        return
    last_point = run.history.last_point
    assert last_point is not None
    if last_point.epoch[0] != run.state.epoch:  # early stopping discarded the iterate to which `gap` applies
        return
    # A solver that was stopped early may have no bound yet. The evaluator then finds the optimum itself.
    has_terminated = run.solver.check_termination(run.state) is not None or run.state.epoch >= MAX_BATCH_EPOCHS
    if has_terminated or not np.isnan(gap).any():
        prepared.evaluator.known_optimum = Optimum.create(
            prepared.parameterization, run.solver.problem, last_point, gap, prepared.inputs.dataset.dtype
        )


def _assemble_result(run: TrainingRun) -> Result:
    prepared, engine, diverged = run.prepared, run.solver.engine, run.divergence is not None
    parameterization, customization = prepared.parameterization, prepared.spec.customization
    dataset, encoding = prepared.evaluator.dataset, prepared.inputs.encoding

    trajectory = run.history.to_trajectory()
    if diverged:  # the history ends at the first overflow, if there is one
        finite_count = np.isfinite(trajectory.loss).all(1).cumprod().sum()
        trajectory = trajectory.select_points(slice(finite_count + 1))
    final_point = trajectory.select_points(slice(-1, None))
    if run.best_point is not None and not diverged:
        final_point = run.best_point

    if customization.is_opaque or diverged:
        dtype = engine.problem.dtype
    else:
        dtype = prepared.evaluator.select_output_dtype(final_point)
    theta = to_output_tensor(parameterization.to_theta(final_point.phi[0]), dtype, dataset.device)
    if customization.module is None:
        model: torch.nn.Module = parameterization.build_model(final_point.phi[0], dtype, dataset.device)
    else:
        model = engine.export_module(theta)

    loss = float(parameterization.to_total_loss(final_point.loss)[0])
    validation_loss = None
    if prepared.validation_problem is not None:
        validation_loss = float(parameterization.to_total_loss(final_point.validation_loss)[0])
    result = Result(
        theta,
        model,
        dataset.n_features,
        encoding,
        targets=dataset.n_targets,
        classes=prepared.inputs.classes,
        loss_function=customization.loss_function or parameterization.loss,
        history=_build_history(prepared, trajectory, dtype),
        options=run.options,
        rows=dataset.n_samples,
        epochs=int(trajectory.epoch[-1]),
        steps=int(trajectory.step[-1]),
        seconds=run.seconds,
        loss=loss,
        validation_loss=validation_loss,
        validation_scores=None,
        solver=run.solver.describe_steps(run.state),
        backend=engine.backend_selection,
        path=prepared.penalty_path,
        diagnostics=Diagnostics(
            evaluator=None if customization.is_opaque else prepared.evaluator,
            final_point=final_point,
            loss=loss,
            n_targets=dataset.n_targets,
            has_diverged=diverged,
            imputes=encoding is not None and encoding.missing == "fill",
            target_transform=encoding.target_transform if encoding else None,
        ),
        label=prepared.spec.label,
        diverged=diverged,
    )
    if not diverged:
        result.measure_held_out_rows(prepared.validation_dataset)
    return result


def _build_history(prepared: PreparedProblem, trajectory: Trajectory, dtype: torch.dtype) -> History:
    """Convert `trajectory` to the user's units, on the device of the data."""
    parameterization, device = prepared.parameterization, prepared.inputs.dataset.device

    def to_tensor(values: np.ndarray) -> torch.Tensor:
        return from_host(np.ascontiguousarray(values), device)

    validation_loss = None
    if prepared.validation_problem is not None:
        validation_loss = to_tensor(parameterization.to_total_loss(trajectory.validation_loss))
    return History(
        theta=to_output_tensor(parameterization.to_theta(trajectory.phi), dtype, device),
        loss=to_tensor(parameterization.to_total_loss(trajectory.loss)),
        epoch=to_tensor(trajectory.epoch),
        step=to_tensor(trajectory.step.astype(np.int64)),
        lr=to_tensor(trajectory.lr),
        validation_loss=validation_loss,
    )
