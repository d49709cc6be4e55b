"""Convert the arguments X, y and sample_weight to a `Dataset` with the training dtype and device."""

import os
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_gd.config.data import Columns
from torch_gd.config.expressions import QUOTED_NAME
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import keep_half_precision
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import ConfigError, DataError
from torch_gd.inputs.arrays import as_matrix, as_targets, as_tensor, as_weights, encode_text_labels, is_frame
from torch_gd.inputs.classes import encode_classes
from torch_gd.inputs.loaders import is_loader, read_loader
from torch_gd.inputs.row_keys import as_group_labels, as_order_keys, encode_groups
from torch_gd.system import devices
from torch_gd.system.distributed import Shard, gather_from_ranks, run_on_all_ranks, set_rank_device
from torch_gd.system.limits import get_limits
from torch_gd.tables.cells import normalize_text
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.labels import LabelCoder, Labels
from torch_gd.tables.leaks import get_target_labels
from torch_gd.tables.loaded import ModelRequest
from torch_gd.tables.names import check_row_count, make_target_names

# With dtype=float32, y stays float64 if max |y| exceeds its range by this factor.
MAX_TARGET_OFFSET_RATIO = 100


@dataclass(frozen=True)
class Inputs:
    """A dataset with the encoding of its columns."""

    dataset: Dataset
    encoding: Encoding | None = None  # None for unnamed columns
    notices: list[str] = field(default_factory=list)
    is_borrowed: bool = False  # whether the dataset may share memory that the caller can modify after the fit
    validation: Dataset | None = None  # from `validation_data`, with the same columns
    classes: tuple[Any, ...] | None = None  # the sorted labels of a classifier; y then has their indices
    groups: np.ndarray | None = None  # an int64 code for the group of each local row
    order_keys: np.ndarray | None = None  # sorts the local rows in time


class _Arguments(NamedTuple):
    X: Any
    y: Any
    weight: Any
    groups: Any
    order_by: Any


class _LocalData(NamedTuple):
    """The fields of a `LoadedTable`, for data whose columns may have no names."""

    dataset: Dataset
    encoding: Encoding | None
    notices: list[str]
    labels: list[Any] | None
    groups: Labels | None
    order_keys: np.ndarray | None


def get_column_names(n_features: int, encoding: Encoding | None = None) -> list[str]:
    """Return the name of each column of X."""
    if encoding:
        return encoding.names
    return ["x"] if n_features == 1 else [f"x{index + 1}" for index in range(n_features)]


def get_target_names(n_targets: int, encoding: Encoding | None = None) -> list[str]:
    """Return the name of each column of y."""
    return list(encoding.targets) if encoding else make_target_names(n_targets)


def keeps_all_levels(options: Options) -> bool:
    """Return whether the fit would depend on which level is dropped: with a penalty, or without an intercept.

    The terms of a formula span the constant without an intercept too.
    """
    return bool(options.l1 or options.l2 or not (options.intercept or options.formula))


def make_request(options: Options) -> ModelRequest:
    """Return what a model with `options` needs from its training table."""
    # A table's column names are normalized, so a name that is copied from its header must be too.
    formula = options.formula and QUOTED_NAME.sub(lambda match: f"`{normalize_text(match[1])}`", options.formula)
    return ModelRequest(options.is_classification, formula, options.intercept)


def as_inputs(
    X: Any,
    y: Any,
    weight: Any,
    options: Options,
    distributed: bool = False,
    like: Inputs | None = None,
    columns: Columns | None = None,
    groups: Any = None,
    order_by: Any = None,
) -> Inputs:
    """Convert and validate the data arguments of `fit`.

    Args:
        X: an array, tensor, sparse matrix, data frame, torch Dataset or DataLoader.
        y: the targets, or their column labels if X is a frame.
        weight: the sample weights, their column label, or None.
        options: selects the dtype, the device and the encoding of levels.
        distributed: whether X is this rank's shard.
        like: earlier inputs whose columns, dtypes and device the result must have.
        columns: the column options for a frame.
        groups: the group label of each row, their column label, or None.
        order_by: the time of each row, its column label, or None.
    """
    if distributed:
        data_device = like.dataset.device if like else getattr(X, "device", None)
        set_rank_device(data_device if like or options.device == "auto" else torch.device(options.device))
    trained_classes = like.classes if like else None
    request = ModelRequest(has_labels=trained_classes is not None) if like else make_request(options)
    arguments = _Arguments(X, y, weight, groups, order_by)
    local = run_on_all_ranks(lambda: _read_local(arguments, options, request, like, columns), distributed)
    if distributed and request.formula is not None:
        # Learning the bases is a collective call, which is safe once every rank has read its rows without an error.
        request = replace(request, is_distributed=True)
        local = run_on_all_ranks(lambda: _read_local(arguments, options, request, like, columns), distributed)
    run_on_all_ranks(lambda: _check_shape(local.dataset, distributed, like), distributed)
    dataset, classes = local.dataset, None
    if request.has_labels:
        dataset, classes = encode_classes(dataset, local.labels, options.loss, trained_classes, distributed)
    must_stream = dataset.in_memory_block is None or (isinstance(X, np.memmap) and not dataset.fits_in_memory())
    dataset, is_borrowed = run_on_all_ranks(lambda: _move_local(dataset, options, like, must_stream), distributed)
    if len(set(gather_from_ranks((groups is None, order_by is None), distributed))) > 1:
        raise DataError("Only some ranks have groups or order_by. Pass the same arguments on each rank.")
    group_codes = None if local.groups is None else encode_groups(local.groups, distributed)
    inputs = Inputs(dataset, local.encoding, local.notices, is_borrowed, None, classes, group_codes, local.order_keys)
    if not distributed:
        return inputs
    names = get_column_names(dataset.n_features, inputs.encoding)
    schemas = gather_from_ranks((names, dataset.n_targets, dataset.dtype, dataset.is_weighted), distributed)
    if any(schema != schemas[0] for schema in schemas) or (inputs.encoding and inputs.encoding.indicator_columns):
        raise DataError(
            "The ranks differ in their columns, categories, dtype, use of sample_weight or means for missing cells. "
            "Pass data of the same schema on each rank, and for missing values set missing='drop'."
        )
    shard = Shard.from_local_count(dataset.n_local_samples, distributed)
    if not shard.n_samples:
        raise DataError("No rank has any rows. Pass at least one.")
    if torch.float64 in gather_from_ranks(dataset.target_dtype, distributed) and dataset.target_dtype != torch.float64:
        dataset = move_to_device(dataset, dataset.dtype, torch.float64, dataset.device, dataset.in_memory_block is None)
    return replace(inputs, dataset=replace(dataset, shard=shard))


def _read_local(
    arguments: _Arguments, options: Options, request: ModelRequest, like: Inputs | None, columns: Columns | None
) -> _LocalData:
    """Read this rank's data, in its own dtypes and on its own device. See `as_inputs`."""
    X, y, weight, groups, order_by = arguments
    if columns and like is None and not is_frame(X):
        raise ConfigError(f"{min(columns.model_fields_set)} names columns, but X has no names. Pass a data frame.")
    if isinstance(X, str | os.PathLike):
        raise DataError(f"X is the path {str(X)!r}. Read it into an array or a frame, or run torch-gd fit on it.")
    for name, values in zip(("y", "sample_weight", "groups", "order_by"), arguments[1:], strict=True):
        _check_index_order(X, values, name)
    encoding = like.encoding if like else None
    if is_frame(X) and (like is None or encoding):
        from torch_gd.tables.frames import encode_frame

        target_labels = get_target_labels(y)
        y = y if request.has_labels else _as_labels_or_array(y, "y")
        weight = _as_labels_or_array(weight, "sample_weight")
        if not (order_by is None or isinstance(order_by, str | Integral)):
            order_by = as_order_keys(order_by)
        all_levels = keeps_all_levels(options)
        return _LocalData(
            *encode_frame(X, y, weight, all_levels, columns, encoding, target_labels, request, groups, order_by)
        )
    if request.formula is not None:
        raise ConfigError("formula names columns, but X has no names. Pass a data frame.")
    coder = LabelCoder() if request.has_labels else None
    if is_loader(X):
        dataset = read_loader(X, y, weight, coder)
    else:
        dataset = _wrap_arrays(X, y, weight, like.dataset.n_features if like else None, coder)
    if encoding and encoding.target_transform:
        dataset = _transform_targets(dataset, encoding.target_transform)
    group_labels = None if groups is None else as_group_labels(groups)
    order_keys = None if order_by is None else as_order_keys(order_by)
    for name, keys in (("groups", group_labels and group_labels.codes), ("order_by", order_keys)):
        if keys is not None:
            check_row_count(dataset.n_local_samples, len(keys), name)
    return _LocalData(dataset, encoding, [], (coder and coder.values) or None, group_labels, order_keys)


def _move_local(dataset: Dataset, options: Options, like: Inputs | None, must_stream: bool) -> tuple[Dataset, bool]:
    """Return `dataset` with the training dtypes and device, and whether it may share the caller's memory."""
    dtype = like.dataset.dtype if like else select_dtype(options, dataset.dtype)
    device = like.dataset.device if like else devices.select_device(options.device, dataset.device)
    target_dtype = like.dataset.target_dtype if like else select_target_dtype(options, dataset, dtype)
    uses_triton = options.kernel == "triton" or (options.kernel == "auto" and device.type == "cuda")
    if uses_triton and options.engine == "manual" and dtype == torch.float32:
        dataset = keep_half_precision(dataset)
    is_small = (
        dataset.matrix_type is DenseMatrix
        and dataset.n_local_samples * dataset.n_features <= get_limits().max_copied_input_values
        and dataset.fits_in_memory()
    )
    if is_small and dataset.in_memory_block and not must_stream and device == devices.CPU:
        block = dataset.in_memory_block.copy_to_host(dtype, target_dtype)
        return Dataset.from_block(block, dataset.shard), False
    return move_to_device(dataset, dtype, target_dtype, device, stream=True if must_stream else None), True


def _as_labels_or_array(values: Any, name: str) -> Any:
    """Return column labels unchanged, and any other targets or weights as a NumPy array."""
    if values is None or isinstance(values, str | Integral):
        return values
    if isinstance(values, list | tuple) and values and all(isinstance(value, str | Integral) for value in values):
        return values
    tensor = as_tensor(values, name).cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _wrap_arrays(X: Any, y: Any, weight: Any, n_features: int | None, coder: LabelCoder | None) -> Dataset:
    if isinstance(y, str):
        raise DataError(f"y is the name {y!r}, but X has no names. Pass a data frame, or the target values.")
    y = as_targets(encode_text_labels(y, coder))
    weight = None if weight is None else as_weights(weight)
    X = as_matrix(X, n_features)
    check_row_count(len(X), y.shape[0], "y")
    if weight is not None:
        check_row_count(len(X), weight.shape[0], "sample_weight")
    return Dataset.from_block(Block(X, y, weight))


def _transform_targets(dataset: Dataset, transform: str) -> Dataset:
    """Return `dataset` with the function `transform` of a trained formula applied to y."""

    def transform_block(block: Block) -> Block:
        y = getattr(torch, transform)(block.y.double())
        if not y.isfinite().all():
            raise DataError(f"y has a value that is missing or outside the domain of the formula's {transform}.")
        return block._replace(y=y)

    return dataset.map_blocks(transform_block, eager=True)


def _check_shape(dataset: Dataset, may_be_empty: bool, like: Inputs | None) -> None:
    if not dataset.n_features or not (dataset.n_local_samples or may_be_empty):
        shape = dataset.n_local_samples, dataset.n_features
        raise DataError(f"X is empty: its shape is {shape}. Pass at least one row and one column.")
    if like and (dataset.n_features, dataset.n_targets) != (like.dataset.n_features, like.dataset.n_targets):
        raise DataError(
            f"The data has {dataset.n_features:,} columns and {dataset.n_targets:,} targets, but the model has "
            f"{like.dataset.n_features:,} and {like.dataset.n_targets:,}. Pass the same columns."
        )


def _check_index_order(X: Any, values: Any, name: str) -> None:
    """Raise a `DataError` if two pandas objects have the same index in different orders: rows pair by position."""
    if not (hasattr(X, "iloc") and hasattr(values, "iloc")) or X.index.equals(values.index):
        return
    if len(X) == len(values) and X.index.isin(values.index).all():
        raise DataError(
            f"X and {name} have the same index labels in different orders. To pair rows by label, pass "
            f"{name}.loc[X.index]; to pair them by position, pass {name}.to_numpy()."
        )


def select_dtype(options: Options, input_dtype: torch.dtype) -> torch.dtype:
    """Return the training dtype of X. With dtype="auto", it is float32 for floats of at most 32 bits."""
    if options.dtype == "auto":
        return torch.float32 if input_dtype.is_floating_point and input_dtype.itemsize <= 4 else torch.float64
    return torch.float32 if options.dtype == "float32" else torch.float64


def select_target_dtype(options: Options, dataset: Dataset, dtype: torch.dtype) -> torch.dtype:
    """Return the training dtype of y: `dtype`, that of X, unless float32 would lose precision."""
    is_single_precision = dataset.target_dtype.is_floating_point and dataset.target_dtype.itemsize <= 4
    if dtype == torch.float64 or is_single_precision or not dataset.n_local_samples:
        return dtype
    block = dataset.in_memory_block
    if options.dtype == "float32":
        y = (block or dataset.sample_evenly(256)).y
        low, high = devices.to_host([y.amin(0), y.amax(0)]) if not y.is_cpu else _find_range(devices.to_host(y))
        return dtype if (np.maximum(-low, high) <= MAX_TARGET_OFFSET_RATIO * (high - low)).all() else torch.float64
    is_exact = block and _is_exact_in_float32(block.y[:64]) and _is_exact_in_float32(block.y)
    return dtype if is_exact else torch.float64


def _find_range(values: np.ndarray) -> np.ndarray:
    return np.array([values.min(0), values.max(0)])


def _is_exact_in_float32(y: torch.Tensor) -> bool:
    if y.is_cpu:  # with NumPy, because torch's thread pool deadlocks after a fork
        values = devices.to_host(y)
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)
    return bool(((y.float().to(y.dtype) == y) | y.isnan()).all())


def move_to_device(
    dataset: Dataset, dtype: torch.dtype, target_dtype: torch.dtype, device: torch.device, stream: bool | None
) -> Dataset:
    """Return `dataset` with contiguous blocks on `device`.

    The rows are converted on each read if `stream` is True, and once if it is False. None decides by their size.
    """

    def read_rows(start: int, stop: int) -> Block:
        return dataset.read_rows(start, stop).to(dtype, target_dtype, device)

    if not stream and dataset.in_memory_block:
        X = dataset.in_memory_block.X
        if (X.dtype, X.device) == (dtype, device) and (not isinstance(X, DenseMatrix) or X.values.is_contiguous()):
            return Dataset.from_block(read_rows(0, dataset.n_local_samples), dataset.shard)
    moved = replace(dataset, dtype=dtype, target_dtype=target_dtype, device=device, in_memory_block=None)
    if stream is None:
        stream = not moved.fits_in_memory()
    return replace(moved, read_rows=read_rows) if stream else moved.load_into_memory()
