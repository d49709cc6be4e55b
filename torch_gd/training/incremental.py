"""`partial_fit`: training on data that arrives in batches."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Options, Power
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import ConfigError
from torch_gd.inputs.arrays import as_matrix
from torch_gd.inputs.conversion import Inputs, move_to_device
from torch_gd.model.losses import build_loss
from torch_gd.preconditioning.moments import build_moment_rows
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.training.fitting import finish_run, start_run
from torch_gd.training.preparation import RunSpec, prepare_problem
from torch_gd.training.run import TrainingRun

# The options that must not change between calls.
FIXED_OPTIONS = (
    *("method", "engine", "loss", "huber_delta", "quantile", "epsilon", "degree", "intercept", "precondition"),
    *("l1", "l2", "standardize_penalty", "optimizer"),
)
NO_EARLY_STOPPING: dict[str, Any] = {"validation_fraction": 0.0, "patience": None, "tol": None}
SCHEDULE_DECAY_ROWS = 100.0  # t1 of the automatic schedule
MIN_VARIANCE = 1e-12  # along a whitened direction whose curvature comes almost entirely from the penalty


@dataclass(frozen=True, eq=False)
class IncrementalState:
    """What `continue_fit` needs from the earlier calls. It holds none of their rows."""

    options: Options
    parameterization: Parameterization
    phi: ndarray  # (n_params, n_targets)
    engine_state: dict[str, Any]
    solver_state: dict[str, Any]
    initial_loss: float
    dtype: torch.dtype  # of X
    weight_sum: float
    curvature: float
    epochs: int  # over all calls
    automatic_schedule: Power | None = None  # with lr="auto", the learning rates of a classifier's `partial_fit`


def start_fit(inputs: Inputs, options: Options) -> tuple[Result, IncrementalState]:
    """Run a complete fit, and return its result and the state from which `continue_fit` can go on."""
    return _finish_batch(start_run(prepare_problem(inputs, RunSpec(options))), options)


def continue_fit(
    inputs: Inputs, options: Options, state: IncrementalState | None, theta: ndarray | None = None
) -> tuple[Result, IncrementalState]:
    """Run one epoch on `inputs`; or for a regression with lr="auto", find the optimum of all rows so far.

    Args:
        inputs: the new rows.
        options: the same as in the previous call.
        state: from the previous call, or None for the first.
        theta: replaces the previous θ as the starting point of the epoch, of shape (n_params, n_targets).

    Raises:
        ConfigError: if the options have changed, or do not support incremental training.
    """
    if options.cv_penalty_name:
        raise ConfigError(f"partial_fit cannot cross-validate. Give {options.cv_penalty_name} a number.")
    if state is not None:
        _check_unchanged(inputs, options, state)
    if options.has_automatic_lr and options.is_classification:
        return _run_automatic_epoch(inputs, options, state, theta)
    if options.has_automatic_lr:
        return _solve_with_past_rows(inputs, options, state)
    return _run_one_epoch(inputs, options, state, theta)


def _check_unchanged(inputs: Inputs, options: Options, state: IncrementalState) -> None:
    names = [*FIXED_OPTIONS, "lr"] if options.has_automatic_lr != state.options.has_automatic_lr else FIXED_OPTIONS
    for name in names:
        value, previous_value = getattr(options, name), getattr(state.options, name)
        if value != previous_value:
            raise ConfigError(
                f"partial_fit got {name}={value!r}, but the previous call used {name}={previous_value!r}. "
                "Call fit() to restart."
            )
    n_targets, previous_n_targets = inputs.dataset.n_targets, state.parameterization.n_targets
    if n_targets != previous_n_targets:
        raise ConfigError(f"y has {n_targets} columns, and had {previous_n_targets}. Call fit() to restart.")


def _run_one_epoch(
    inputs: Inputs, options: Options, state: IncrementalState | None, theta: ndarray | None
) -> tuple[Result, IncrementalState]:
    # A column that is 0 or 1 in the first rows may take other values later, so it keeps its powers.
    spec = RunSpec(options.model_copy(update=NO_EARLY_STOPPING | {"binary_powers": True}))
    if state is None:
        run = start_run(prepare_problem(inputs, spec), is_incremental=True)
    else:
        parameterization, dataset = state.parameterization, inputs.dataset
        _check_full_rank(parameterization, options)
        dtype = state.dtype
        if parameterization.dtype == torch.float64:
            dtype = torch.promote_types(dataset.dtype, dtype)
        inputs = replace(inputs, dataset=move_to_device(dataset, dtype, parameterization.dtype, dataset.device, False))
        run = start_run(prepare_problem(inputs, spec, parameterization), is_incremental=True)
        phi = state.engine_state["theta"] if theta is None else torch.tensor(parameterization.to_phi(theta))
        run.solver.engine.load_state_dict(state.engine_state | {"theta": phi})
        run.state = run.solver.load_state(state.solver_state)
        run.detector.initial_loss = state.initial_loss
    run.last_epoch = run.state.epoch + 1
    return _finish_batch(run, options)


def _run_automatic_epoch(
    inputs: Inputs, options: Options, state: IncrementalState | None, theta: ndarray | None
) -> tuple[Result, IncrementalState]:
    """Run one epoch of SGD on the raw features, with a learning rate that decays as 1 / √t."""
    if options.degree > 1:
        raise ConfigError(f"With degree={options.degree}, partial_fit cannot select a learning rate. Give lr.")
    changes: dict[str, Any] = {"method": "sgd", "precondition": "none"}
    past_epochs = 0
    if state is not None and state.automatic_schedule is not None:
        schedule = state.automatic_schedule
    else:
        schedule = _select_schedule(inputs, options, state.weight_sum if state else 0.0)
        if state is not None:  # of `fit`, whose solver and preconditioner do not apply to SGD
            changes["init"] = (state.parameterization.to_theta(state.phi) if theta is None else theta).tolist()
            past_epochs = state.epochs
        state = None
    result, new_state = _run_one_epoch(inputs, options.model_copy(update=changes | {"lr": schedule}), state, theta)
    epochs = (past_epochs if state is None else state.epochs) + 1
    return result, replace(new_state, options=options, automatic_schedule=schedule, epochs=epochs)


def _select_schedule(inputs: Inputs, options: Options, past_row_count: float) -> Power:
    """Return the schedule that starts at the inverse curvature of a typical row, from t = `past_row_count` on."""
    X = inputs.dataset.sample.X
    mean_square_norm = 1 + float(np.nansum(to_host(X.get_stored_values()).astype(float) ** 2)) / len(X)
    curvature = build_loss(options, inputs.classes).curvature * mean_square_norm + float(np.max(options.l2))
    decay_rows = SCHEDULE_DECAY_ROWS + past_row_count
    start = (SCHEDULE_DECAY_ROWS / decay_rows) ** 0.5 / curvature
    return Power(schedule="power", start=start, power=0.5, t1=decay_rows)


def _check_full_rank(parameterization: Parameterization, options: Options) -> None:
    preconditioner = parameterization.preconditioner
    if preconditioner and (not preconditioner.scale.all() or preconditioner.n_outputs < len(preconditioner.scale)):
        raise ConfigError(
            f"precondition={options.precondition} was fitted on the first rows, in which some columns "
            "are constant or collinear. Start again with more rows, or scale the columns beforehand."
        )


def _solve_with_past_rows(
    inputs: Inputs, options: Options, state: IncrementalState | None
) -> tuple[Result, IncrementalState]:
    is_standardized = options.standardize_penalty not in (False, "auto")
    if not build_loss(options).quadratic or options.degree > 1 or options.l1 or is_standardized:
        raise ConfigError("Without lr, partial_fit needs a squared loss, degree=1, and at most a plain l2. Give lr.")
    shared_options = options.model_dump(include={"engine", "loss", "intercept", "l2", "epochs", "kernel"})
    spec = RunSpec(Options(**shared_options, precondition="whiten"))
    if state is None:
        return _finish_batch(start_run(prepare_problem(inputs, spec)), options)
    inputs = replace(inputs, dataset=_prepend_past_rows(inputs.dataset, state))
    return _finish_batch(start_run(prepare_problem(inputs, spec)), options, state.epochs)


def _finish_batch(run: TrainingRun, options: Options, past_epochs: int = 0) -> tuple[Result, IncrementalState]:
    result = finish_run(run)
    phi, engine = result.diagnostics.final_point.phi[0], run.solver.engine
    engine_state = engine.state_dict()
    if run.stop_reason is not None:  # the engine may have gone past the reported point
        engine_state["theta"] = torch.tensor(phi)
    return result, IncrementalState(
        options=options,
        parameterization=run.prepared.parameterization,
        phi=phi,
        engine_state=engine_state,
        solver_state=run.state.to_dict(),
        initial_loss=run.detector.initial_loss,
        dtype=run.prepared.inputs.dataset.dtype,
        weight_sum=engine.problem.weight_sum,
        curvature=engine.problem.curvature,
        epochs=past_epochs + result.epochs,
    )


def _summarize_past_rows(state: IncrementalState) -> tuple[ndarray, ndarray]:
    """Return a few rows [X, y] and their weights, on which every θ has the past rows' loss up to a constant.

    They have the mean and the covariance of the past X, and lie on the past optimum.
    """
    parameterization, phi = state.parameterization, state.phi
    preconditioner, first_coef = parameterization.preconditioner, int(state.options.intercept)
    if preconditioner is None or not parameterization.is_whitened:
        raise ConfigError("Without lr, partial_fit can follow only a fit with precondition=whiten.")
    variance = np.ones(preconditioner.n_outputs)
    if parameterization.penalty:
        decay = parameterization.penalty.decay[first_coef:] / state.curvature  # whitening includes the smallest
        variance = np.maximum(1 - decay.min(1), MIN_VARIANCE)
        phi = np.r_[phi[:first_coef], phi[first_coef:] * (1 + decay - decay.min(1, keepdims=True))]
    std, scale = np.sqrt(variance)[:, None], preconditioner.scale
    inverse_scale = np.divide(1, scale, where=scale > 0, out=np.zeros_like(scale))
    feature_factor = std * np.linalg.pinv(preconditioner.whitening_matrix, rcond=0) * inverse_scale
    target_factor = phi[first_coef:] / std * parameterization.target_unit
    mean = np.r_[preconditioner.shift, phi[:first_coef].sum(0) * parameterization.target_unit]
    return build_moment_rows(mean, np.c_[feature_factor, target_factor], state.weight_sum)


def _prepend_past_rows(dataset: Dataset, state: IncrementalState) -> Dataset:
    past_rows, past_weight = _summarize_past_rows(state)
    block, device = dataset.read_rows(0, dataset.n_local_samples), dataset.device
    dtype = torch.promote_types(state.dtype, dataset.dtype)
    past_X = torch.from_numpy(past_rows[:, : dataset.n_features]).to(device)
    y = np.r_[past_rows[:, dataset.n_features :], to_host(block.y)]
    weight = np.r_[past_weight, np.ones(len(block.y)) if block.weight is None else to_host(block.weight)]
    # The past rows are dense, so densifying a smaller batch at most doubles the memory.
    if isinstance(block.X, SparseMatrix) and len(block.X) > len(past_rows):
        matrices = [as_matrix(past_X.to_sparse()), block.X]
    else:
        matrices = [DenseMatrix(past_X), DenseMatrix(block.X.to_dense())]
    X = type(matrices[0]).concatenate([matrix.to(dtype, device) for matrix in matrices])
    return Dataset.from_block(Block(X, torch.from_numpy(y).to(device), torch.from_numpy(weight).to(device)))
