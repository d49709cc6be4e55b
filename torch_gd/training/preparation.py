"""The first stage of a fit: from data and options to a preconditioned problem on an engine."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options, Train
from torch_gd.data.dataset import Dataset
from torch_gd.data.sparse import SparseMatrix
from torch_gd.engines.base import Engine
from torch_gd.engines.custom import CustomEngine
from torch_gd.engines.selection import create_linear_engine
from torch_gd.errors import ConfigError, warn
from torch_gd.inputs.conversion import Inputs, get_column_names
from torch_gd.inputs.imputation import reimpute_after_split
from torch_gd.model.glm import GlmLoss
from torch_gd.model.losses import PointwiseLoss, build_loss
from torch_gd.model.null_model import estimate_null_phi
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError, check_finite, check_target_domain
from torch_gd.preconditioning.parameterization import Parameterization
from torch_gd.preconditioning.preparation import Objective, parameterize_problem
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.results.penalty_path import PenaltyPath
from torch_gd.solvers.selection import MAX_BATCH_EPOCHS
from torch_gd.system.arrays import to_numpy
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings
from torch_gd.training.cross_validation.folds import (
    Folds,
    convert_splits,
    create_folds,
    create_interleaved_folds,
    exclude_unseen_classes,
    exclude_zero_count_folds,
)
from torch_gd.training.cross_validation.selection import cross_validate
from torch_gd.training.customization import Customization, validate_customization
from torch_gd.training.splitting import SplitKeys, split_dataset

RANDOM_INIT_STD = 0.01
CV_VERSION = 2  # version 1 interleaved the folds, never extended the grid, and gave all targets one strength

# Defaults of `epochs`.
EXPLICIT_LR_EPOCHS = 100  # an explicit lr without tol
MAX_EXPLICIT_LR_BATCH_EPOCHS = 100_000  # batch descent with an explicit lr and tol
# Gradient noise falls with the number of rows drawn, so small tables need many more epochs of SGD.
STOCHASTIC_ROW_BUDGET = 50_000_000
STOCHASTIC_EPOCH_RANGE = (200, 1_000_000)


class RunSpec(NamedTuple):
    """Everything that defines a run, apart from the data."""

    options: Options
    customization: Customization = Customization()
    label: str = ""  # its name among other runs
    cv_version: int = CV_VERSION  # a resumed run keeps the cross-validation rules with which it began


@dataclass(frozen=True, eq=False)
class PreparedProblem:
    """The result of `prepare_problem`."""

    spec: RunSpec  # with the defaults resolved, and the penalty strength that cross-validation selected
    requested_options: Options  # as `spec.options`, but with "cv" where the user gave it
    inputs: Inputs  # before the validation split
    parameterization: Parameterization  # converts between the solver's φ and the user's θ
    engine: Engine  # holds the training problem and the initial φ
    evaluator: FitEvaluator  # measures the distance to the optimum
    validation_dataset: Dataset | None
    validation_problem: Problem | None  # in the same parameterization, without the penalty
    penalty_path: PenaltyPath | None
    seconds: float  # spent on the preparation


def prepare_problem(inputs: Inputs, spec: RunSpec, parameterization: Parameterization | None = None) -> PreparedProblem:
    """Split off the validation rows, cross-validate the penalty, precondition the features and create the engine.

    Args:
        inputs: the data.
        spec: the options, and the user's own objects.
        parameterization: that of an earlier fit, to continue it; by default it is derived from the data.

    Raises:
        ConfigError: if the options cannot be combined, or do not suit the data.
        DataError: if the data has a value that is not finite.
    """
    start_time = time.perf_counter()
    customization, is_legacy = spec.customization, spec.cv_version < CV_VERSION
    validate_customization(spec.options, customization, inputs.dataset, inputs.validation is not None)
    _validate_strength_lists(spec.options, inputs.dataset.n_targets)
    with use_training_context(inputs):
        dataset, validation_dataset, folds = _split_rows(inputs, spec.options, is_legacy)
        encoding = inputs.encoding
        if spec.options.validation_fraction and encoding and encoding.indicator_columns and not encoding.formula:
            assert validation_dataset is not None
            encoding, dataset, validation_dataset = reimpute_after_split(encoding, dataset, validation_dataset)
            inputs = replace(inputs, encoding=encoding)

        options = _resolve_options(spec.options, dataset.n_samples)
        indicator_mask = encoding.one_hot_mask if encoding else None
        options, indicator_mask = _resolve_standardization(options, dataset, indicator_mask, is_legacy)
        requested_options, loss = options, customization.loss
        if not isinstance(loss, PointwiseLoss):
            loss = build_loss(options, inputs.classes)
        check_target_domain(inputs.dataset, loss)
        if inputs.validation is not None:
            check_target_domain(inputs.validation, loss, "In validation_data, ")
        objective = Objective(loss, customization.feature_map, customization.penalty, indicator_mask)
        penalty_path = None
        if folds is not None:
            penalty_path = cross_validate(dataset, options, objective, folds, is_legacy)
            options = options.model_copy(update={penalty_path.penalty: penalty_path.best})
        spec = spec._replace(options=options)

        if parameterization is None:
            parameterization, problem = parameterize_problem(dataset, options, objective)
        else:
            problem = parameterization.build_problem(dataset)
        engine = create_engine(problem, parameterization, spec)
        evaluator = FitEvaluator(dataset, parameterization, objective, engine)
        if evaluator.needs_float64_copy():
            engine = create_engine(parameterization.build_problem(dataset, float64_copy=True), parameterization, spec)
            evaluator = FitEvaluator(dataset, parameterization, objective, engine)

        evaluator.validation_dataset = validation_dataset
        validation_problem = None
        if validation_dataset is not None:
            validation_problem = replace(parameterization.build_problem(validation_dataset), penalty=None)
    return PreparedProblem(
        spec=spec,
        requested_options=requested_options,
        inputs=inputs,
        parameterization=parameterization,
        engine=engine,
        evaluator=evaluator,
        validation_dataset=validation_dataset,
        validation_problem=validation_problem,
        penalty_path=penalty_path,
        seconds=time.perf_counter() - start_time,
    )


def create_engine(problem: Problem, parameterization: Parameterization, spec: RunSpec) -> Engine:
    """Return the engine that `spec` selects, at the initial φ."""
    options, customization = spec.options, spec.customization
    if customization.module is None:
        initial_phi = _compute_initial_phi(problem, parameterization, options)
        return create_linear_engine(options.engine, problem, initial_phi, options, customization.loss_function)
    problem = problem.with_dtype(problem.dataset.dtype)  # a module computes in the dtype of X, whatever that of y
    module = copy.deepcopy(customization.module).to(problem.dataset.device, problem.dtype).train()
    return CustomEngine(problem, module, options, customization.loss_function, 1)


@contextmanager
def use_training_context(inputs: Inputs) -> Iterator[None]:
    """Apply the standard torch settings, and trace a non-finite sum back to the cell of `inputs` that caused it."""
    with use_standard_settings():
        try:
            yield
        except NonFiniteError:
            column_names = get_column_names(inputs.dataset.n_features, inputs.encoding)
            check_finite(inputs.dataset, column_names)
            if inputs.validation is not None:
                check_finite(inputs.validation, column_names, "In validation_data, ")
            raise


def _validate_strength_lists(options: Options, n_targets: int) -> None:
    for name, strengths in (("l1", options.l1), ("l2", options.l2)):
        if isinstance(strengths, list) and len(strengths) != n_targets:
            raise ConfigError(
                f"{name} has {len(strengths):,} values, but y has {n_targets:,} target(s). "
                "Give one value per target, a single number, or cv."
            )


def _split_rows(inputs: Inputs, options: Options, is_legacy: bool) -> tuple[Dataset, Dataset | None, Folds | None]:
    """Return the training rows, the validation rows, and the cross-validation folds of the training rows."""
    dataset, validation_dataset, folds = inputs.dataset, inputs.validation, None
    keys = SplitKeys(inputs.groups, inputs.order_keys, len(inputs.classes or ()))
    if not (options.cv_penalty_name or options.validation_fraction):
        for name, values in (("groups", keys.groups), ("order_by", keys.order_keys)):
            if values is not None:
                warn(f"{name} is not used without validation_fraction or a penalty set to cv.")
    if options.cv_penalty_name and not isinstance(options.folds, int):  # its indices count all rows
        folds = convert_splits(dataset, keys, options.folds)
    if options.validation_fraction:
        dataset, validation_dataset, row_mask = split_dataset(dataset, keys, options.validation_fraction, options.seed)
        keys, folds = keys.take_rows(row_mask), folds and folds.take_rows(row_mask)
    if options.cv_penalty_name and isinstance(options.folds, int):
        if is_legacy:
            return dataset, validation_dataset, create_interleaved_folds(dataset, options.folds, options.seed)
        folds = create_folds(dataset, keys, options.folds)
    if folds and keys.n_classes:
        folds = exclude_unseen_classes(dataset, folds, keys.n_classes)
    if folds and options.loss == "poisson":
        folds = exclude_zero_count_folds(dataset, folds)
    return dataset, validation_dataset, folds


def _resolve_standardization(
    options: Options, dataset: Dataset, one_hot_mask: ndarray | None, is_legacy: bool
) -> tuple[Options, ndarray | None]:
    """Return the options with the value of `standardize_penalty` that cv uses, and the columns that it leaves unscaled.

    That value is "centered", or a Boolean where one gives the same penalty.
    """
    mode, unscaled_mask = options.standardize_penalty, one_hot_mask
    is_automatic = mode == "auto" and options.cv_penalty_name is not None
    has_sparse_values = False
    if (mode == "centered" or (is_automatic and not is_legacy)) and dataset.matrix_type is SparseMatrix:
        X = dataset.read_rows(0, min(dataset.n_local_samples, 1)).X
        assert isinstance(X, SparseMatrix)
        sparse_mask = ~np.isin(np.arange(dataset.n_features), to_numpy(X.dense_columns))
        unscaled_mask = sparse_mask if one_hot_mask is None else sparse_mask | one_hot_mask
        has_sparse_values = not np.array_equal(unscaled_mask, one_hot_mask)  # type: ignore[arg-type]
    if is_automatic or (mode is True and options.cv_penalty_name and dataset.matrix_type is not SparseMatrix):
        mode = "centered" if (has_sparse_values or options.degree > 1) and not is_legacy else True
        if has_sparse_values and np.all(unscaled_mask):
            mode = False
        options = options.model_copy(update={"standardize_penalty": mode})
    return options, unscaled_mask


def _resolve_options(options: Options, n_samples: int) -> Options:
    """Fill in the defaults that depend on other options, and reset the options that have no effect."""
    changes = {}
    for name, reason in options.find_unused_options().items():
        warn(f"{name} is not used with {reason}.")
        changes[name] = Train.model_fields[name].default
    if options.epochs is None:
        if not (options.has_automatic_lr or options.tol):
            changes["epochs"] = EXPLICIT_LR_EPOCHS
        elif options.method == "batch":
            changes["epochs"] = MAX_BATCH_EPOCHS if options.has_automatic_lr else MAX_EXPLICIT_LR_BATCH_EPOCHS
        else:
            changes["epochs"] = int(np.clip(STOCHASTIC_ROW_BUDGET // n_samples, *STOCHASTIC_EPOCH_RANGE))
    return options.model_copy(update=changes) if changes else options


def _compute_initial_phi(problem: Problem, parameterization: Parameterization, options: Options) -> ndarray:
    """Return the starting point that `options.init` describes, of shape (n_params, n_targets)."""
    n_targets = problem.n_outputs
    phi = np.zeros((problem.n_params, n_targets))
    if options.init == "random":
        return phi + np.random.default_rng(options.seed).normal(0, RANDOM_INIT_STD, (problem.n_params, 1))
    if options.init == "zeros":
        if options.has_automatic_lr and isinstance(problem.loss, GlmLoss):
            return estimate_null_phi(problem)
        is_lr_capped = options.has_automatic_lr and options.method != "batch" and problem.penalty
        if is_lr_capped and options.intercept and not problem.loss.quadratic:
            # The gradient is bounded and the penalty caps the learning rate, so a distant intercept converges slowly.
            phi[0] = np.median(to_host(problem.dataset.sample.y), axis=0)
        return phi

    theta = np.array(options.init, np.float64).reshape(len(options.init), -1)
    n_params = parameterization.n_params
    if len(theta) != n_params or theta.shape[1] not in (1, n_targets):
        order_hint = ", intercept first" if options.intercept else ""
        shape_hint = f", each a number or a list of {n_targets}" if theta.shape[1] > 1 else ""
        raise ConfigError(
            f"init has {len(theta)} values, but θ has {n_params}. Give {n_params}{order_hint}{shape_hint}."
        )
    return parameterization.to_phi(theta.repeat(n_targets // theta.shape[1], 1))
