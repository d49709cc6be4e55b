"""`fit`, `compare` and `normal_equation`: arrays and options in, results out."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from torch_gd.config.data import Columns
from torch_gd.config.options import EngineName, Method, Options
from torch_gd.config.run import DEFAULT_CHECKPOINT_SECONDS, Output
from torch_gd.config.validation import validate_section
from torch_gd.config.vary import expand_variants
from torch_gd.errors import ConfigError, warn
from torch_gd.inputs.arrays import is_frame
from torch_gd.inputs.conversion import Inputs, as_inputs
from torch_gd.model.hypotheses import FeatureMap
from torch_gd.model.losses import LossFunction, PointwiseLoss, build_loss
from torch_gd.model.penalties import Penalty
from torch_gd.results.comparison import Comparison
from torch_gd.results.result import Result
from torch_gd.runs.execution import RunRequest, cache_sources, train_single_run, train_sweep
from torch_gd.runs.identity import compute_inputs_fingerprint
from torch_gd.runs.outputs import write_result, write_sweep_result
from torch_gd.runs.sources import Source
from torch_gd.runs.workspace import Destination, open_workspace
from torch_gd.system.settings import use_standard_settings
from torch_gd.training.callbacks import EpochCallback
from torch_gd.training.customization import Customization
from torch_gd.training.normal_equations import solve_normal_equations
from torch_gd.training.preparation import RunSpec

Directory = str | os.PathLike[str]
Strength = float | Sequence[float] | Literal["cv"]

CUSTOM_OBJECT_ARGUMENTS = ("module", "feature_map", "penalty")
COLUMN_OPTIONS = tuple(Columns.model_fields)
DATA_ARGUMENTS = ("X", "y", "sample_weight", "groups", "order_by", "validation_data")


@use_standard_settings()
def fit(
    X: Any,
    y: Any = None,
    *,
    formula: str | None = None,
    degree: int = 1,
    intercept: bool = True,
    loss: str | PointwiseLoss | LossFunction = "mse",
    l1: Strength = 0.0,
    l2: Strength = 0.0,
    method: Method = "batch",
    engine: EngineName = "manual",
    lr: float | Literal["auto"] | Mapping[str, Any] | Callable[[float], Any] = "auto",
    epochs: int | None = None,
    batch_size: int = 32,
    momentum: float = 0.0,
    tol: float | None = None,
    validation_fraction: float = 0.0,
    patience: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    sample_weight: Any = None,
    groups: Any = None,
    order_by: Any = None,
    validation_data: Any = None,
    module: nn.Module | None = None,
    feature_map: FeatureMap | None = None,
    penalty: Penalty | None = None,
    callbacks: Sequence[EpochCallback] = (),
    output_directory: Directory | None = None,
    resume: bool = False,
    checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS,
    label: str = "",
    tensorboard: Directory | bool | None = None,
    plots: bool = True,
    progress: bool = False,
    distributed: bool = False,
    **options: Any,
) -> Result:
    """Fit a linear or generalized linear model by gradient descent.

    Without `lr`, the fit preconditions the features, selects a solver, and stops at the optimum. With `lr`, it applies
    θ ← θ − lr·gradient to the unscaled features.

    Args:
        X: a tensor, array, list, sparse matrix or data frame of shape (n, d) or (n,); or, without y, a torch
            `Dataset` or `DataLoader` of (X, y).
        y: the targets, of shape (n,), or (n, k) for several. With a frame, also a column label or a list of labels.
            A column of the frame that is a copy of y is excluded, with a `Notice`.
        formula: the target and the terms of a frame, in place of y, as in `log(price) ~ log(area) * grade`.
        degree: the degree of the polynomial in the features.
        intercept: whether to fit θ₀.
        loss: a name, such as `mse`, `huber`, `quantile`, `logistic`, `softmax`, `poisson` or `gamma`; a
            `torch_gd.losses.Loss`; or, for the autograd engine, a function of (prediction, target).
        l1: the strength of L1 (lasso) regularization, one strength per target, or "cv" to cross-validate it.
        l2: likewise for L2 (ridge) regularization.
        method: the rows of a step: all (`batch`), one (`sgd`) or `batch_size` (`minibatch`).
        engine: `manual` for hand-derived gradients, or `autograd`.
        lr: the learning rate: "auto", a number, a schedule such as `{"schedule": "cosine", "start": 0.1}`, or a
            function of the number of rows drawn.
        epochs: the number of epochs with an explicit `lr` (by default 100); with "auto" or `tol`, the maximum.
        batch_size: the number of rows in a mini-batch.
        momentum: as in `torch.optim.SGD`.
        tol: the relative suboptimality of the loss at which to stop.
        validation_fraction: the fraction of the rows to hold out for validation.
        patience: the number of epochs without a lower validation loss before early stopping.
        seed: the random seed of the row orders, the splits and a random initialization.
        device: where to train; by default, on the device of X.
        sample_weight: the weight of each row, of shape (n,). With a frame, also a column label.
        groups: the group label of each row, or a frame's column label. Validation and folds never split a group.
        order_by: the time of each row, or a frame's column label. Validation and folds then use later rows.
        validation_data: (X, y), (X, y, sample_weight), or a data frame that contains the target.
        module: a custom model, for the autograd engine. A copy of it is trained.
        feature_map: custom terms: a function from (n, d) to (n, n_terms) tensors that maps each row independently.
        penalty: a custom `torch_gd.penalties.Penalty` on the coefficients.
        callbacks: functions that are called with an `EpochEvent` for each epoch. Returning True stops the run.
        output_directory: a new or empty directory for the checkpoint, the model, the metrics, the plots and the
            TensorBoard events.
        resume: whether to continue the run in `output_directory`, if there is one.
        checkpoint_seconds: the minimum time between two checkpoints.
        label: the run's name in legends and in TensorBoard.
        tensorboard: a directory in which each call creates a new TensorBoard run, or False for no events. By
            default they go to `output_directory`, if that is given.
        plots: whether the output directory and the TensorBoard run include plots.
        progress: whether to show a progress bar.
        distributed: whether X and y are this rank's shard, inside a `torch.distributed` process group.
        **options: the other keys of a config's `model` and `train` sections, such as `optimizer`, `init` and
            `folds`; and for a frame, the keys that select its columns, such as `exclude`. See docs/options.md.

    Returns:
        The trained model and its history. θ has the shape (1 + d,), or (1 + d, k), with the intercept first.

    Raises:
        ConfigError: for an invalid option.
        DataError: for invalid data.
        DivergenceError: if `lr` is too large.
        RunError: if `output_directory` cannot be written or contains another run, or if the GPU is out of memory.
    """
    if not isinstance(label, str):
        raise ConfigError(f"label cannot be {label!r}. It takes text.")
    columns = _pop_column_options(options)
    options |= {"formula": formula, "degree": degree, "intercept": intercept, "loss": loss, "l1": l1, "l2": l2}
    options |= {"method": method, "engine": engine, "lr": lr, "epochs": epochs, "batch_size": batch_size}
    options |= {"momentum": momentum, "tol": tol, "validation_fraction": validation_fraction, "patience": patience}
    options |= {"seed": seed, "device": device, "module": module, "feature_map": feature_map, "penalty": penalty}
    spec = _build_spec(options, label)
    destination, output = _build_output(output_directory, resume, checkpoint_seconds, tensorboard, plots)
    inputs = _read_inputs(X, y, sample_weight, validation_data, spec.options, columns, distributed, groups, order_by)
    source = _make_source(inputs, destination)
    with open_workspace(destination, output, distributed, progress, _validate_callbacks(callbacks)) as workspace:
        result = train_single_run(workspace, RunRequest(spec, source))
        if distributed:  # a later request from one rank alone would wait for the others forever
            result.diagnostics.compute_all()
        if workspace.directory is not None:
            write_result(workspace, workspace.directory, result, source)
        workspace.write_plots([result])
    return result


@use_standard_settings()
def compare(
    X: Any,
    y: Any = None,
    *,
    vary: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    labels: Sequence[str] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    order_by: Any = None,
    validation_data: Any = None,
    callbacks: Sequence[EpochCallback] = (),
    output_directory: Directory | None = None,
    resume: bool = False,
    checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS,
    tensorboard: Directory | bool | None = None,
    plots: bool = True,
    progress: bool = False,
    distributed: bool = False,
    **options: Any,
) -> Comparison:
    """Run a sweep: fit the same data with several settings. Each run equals `fit` with its options.

    Args:
        vary: options with the values to try, as in `{"lr": [0.01, 0.1], "momentum": [0, 0.9]}`, for one run per
            combination, with the last key changing fastest; or a list of each run's options. `module`,
            `feature_map` and `penalty` may vary too. By default, the three methods.
        labels: a name for each run. By default they list the options that differ, as in `lr=0.1, momentum=0.9`.
        output_directory: as for `fit`. It gets the best run's model, and a directory for each run in `runs/`.
        **options: the options of all runs, unless `vary` overrides them. These and the other arguments are those
            of `fit`.

    Returns:
        One result per run. A run that diverges has `diverged` set, keeps its history, and stops no other run.

    Raises:
        ConfigError: for an invalid option, or more than 1,000 runs.
        DataError: for invalid data.
        RunError: as for `fit`.
    """
    if vary is None and isinstance(options.get("lr"), list | tuple):
        raise ConfigError(f"lr takes one value. Pass several in vary, as in vary={{'lr': {list(options['lr'])}}}.")
    columns = _pop_column_options(options)
    variants = expand_variants({"method": get_args(Method)} if vary is None else vary, labels)
    for variant in variants:
        for name in variant.changes:
            if name in COLUMN_OPTIONS or name in DATA_ARGUMENTS:
                raise ConfigError(f"{name} chooses the data, which all runs share. Call fit for each, with a label.")
    specs = [_build_spec(options | variant.changes, variant.label) for variant in variants]
    destination, output = _build_output(output_directory, resume, checkpoint_seconds, tensorboard, plots)

    @cache_sources
    def read_source(run_options: Options) -> Source:
        inputs = _read_inputs(X, y, sample_weight, validation_data, run_options, columns, distributed, groups, order_by)
        return _make_source(inputs, destination)

    requests = [RunRequest(spec, read_source(spec.options)) for spec in specs]
    with open_workspace(destination, output, distributed, progress, _validate_callbacks(callbacks)) as workspace:
        comparison = Comparison.from_outcomes(train_sweep(workspace, requests))
        if distributed:  # as in `fit`
            comparison.compute_all()
        if workspace.directory is not None:
            write_sweep_result(workspace, comparison, [request.source for request in requests])
        workspace.write_plots(comparison)
    return comparison


@use_standard_settings()
def normal_equation(
    X: Any,
    y: Any,
    *,
    degree: int = 1,
    intercept: bool = True,
    sample_weight: Any = None,
    l2: float = 0.0,
    loss: str = "mse",
) -> Tensor:
    """Solve XᵀXθ = Xᵀy, as a reference for `fit`.

    The equations are solved on whitened features, where XᵀX is close to the identity however the columns are scaled.
    For collinear columns, θ is the solution with the smallest norm in standardized units.

    Args:
        X, y, degree, intercept, sample_weight, l2: as for `fit`.
        loss: a squared loss. It matters only for the scale of `l2`.

    Returns:
        θ, of shape (1 + d,), or (1 + d, k) for k targets, with the intercept first.

    Raises:
        ConfigError: for an invalid option, or a loss that is not quadratic.
        DataError: for invalid data.
    """
    values = {"degree": degree, "intercept": intercept, "l2": l2, "loss": loss, "precondition": "whiten"}
    options = validate_section(Options, values)
    if not build_loss(options).quadratic:
        raise ConfigError(f"The loss {loss} has no normal equation. Use fit(X, y, loss={loss!r}).")
    return solve_normal_equations(_read_inputs(X, y, sample_weight, None, options, None, False), options)


def _pop_column_options(options: dict[str, Any]) -> Columns | None:
    """Remove the options that select a frame's columns from `options`, and return them."""
    values = {name: options.pop(name) for name in COLUMN_OPTIONS if name in options}
    return validate_section(Columns, values) if values else None


def _build_spec(arguments: dict[str, Any], label: str) -> RunSpec:
    """Separate the custom objects among `arguments` from the options, and validate the options."""
    custom_objects = {
        name: value
        for name, value in arguments.items()
        if name in CUSTOM_OBJECT_ARGUMENTS or (name == "loss" and callable(value))
    }
    option_values = {name: value for name, value in arguments.items() if name not in custom_objects}
    return RunSpec(validate_section(Options, option_values), Customization(**custom_objects), label)


def _read_inputs(
    X: Any,
    y: Any,
    sample_weight: Any,
    validation_data: Any,
    options: Options,
    columns: Columns | None,
    distributed: bool,
    groups: Any = None,
    order_by: Any = None,
) -> Inputs:
    """Convert the data arguments of `fit`. Whatever is excluded gives a `Notice`."""
    inputs = as_inputs(X, y, sample_weight, options, distributed, columns=columns, groups=groups, order_by=order_by)
    notices = inputs.notices
    if validation_data is not None:
        if is_frame(validation_data):
            validation_data = validation_data, None
        if not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
            raise ConfigError("validation_data takes (X, y), (X, y, sample_weight), or a data frame with the target.")
        X_val, y_val, weight_val = (*validation_data, None)[:3]
        validation = as_inputs(X_val, y_val, weight_val, options, distributed, like=inputs)
        notices = notices + [f"In validation_data: {notice}" for notice in validation.notices]
        inputs = replace(inputs, validation=validation.dataset)
    for notice in notices:
        warn(notice)
    return inputs


def _make_source(inputs: Inputs, destination: Destination) -> Source:
    """Add the checksum of the data, which takes a pass and which only a run directory needs."""
    return Source(inputs, "" if destination.directory is None else compute_inputs_fingerprint(inputs))


def _build_output(
    output_directory: Any, resume: Any, checkpoint_seconds: Any, tensorboard: Any, plots: bool
) -> tuple[Destination, Output]:
    """Validate the arguments of `fit` that select what it writes."""
    if not isinstance(resume, bool):
        raise ConfigError(f"resume cannot be {resume!r}. It takes True or False; the path goes in output_directory.")
    if tensorboard is True and output_directory is None:
        raise ConfigError("tensorboard=True needs output_directory. Add it, or set tensorboard to a directory.")
    directory = _convert_to_path(output_directory, "output_directory")
    tensorboard_directory = None if isinstance(tensorboard, bool) else _convert_to_path(tensorboard, "tensorboard")
    has_plots = bool(plots and (directory or tensorboard_directory))
    values = {"tensorboard": tensorboard is not False, "plots": has_plots, "checkpoint_seconds": checkpoint_seconds}
    return Destination(directory, resume, "", tensorboard_directory), validate_section(Output, values)


def _convert_to_path(directory: Any, name: str) -> Path | None:
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise ConfigError(f"{name} cannot be {directory!r}. It takes the path of a directory.")
    return None if directory is None else Path(directory).expanduser()


def _validate_callbacks(callbacks: Any) -> Sequence[EpochCallback]:
    if callbacks is not None and not (isinstance(callbacks, list | tuple) and all(map(callable, callbacks))):
        raise ConfigError(f"callbacks cannot be {callbacks!r}. It takes a list of functions of one EpochEvent.")
    return callbacks or ()
