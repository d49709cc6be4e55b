"""Load the data that a config's `data` section describes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from torch_gd.config.data import Data, Synthetic
from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.errors import ConfigError, DataError
from torch_gd.inputs.classes import Classes, check_class_count, encode_classes
from torch_gd.inputs.conversion import (
    Inputs,
    as_inputs,
    get_column_names,
    get_target_names,
    keeps_all_levels,
    make_request,
    move_to_device,
    select_dtype,
    select_target_dtype,
)
from torch_gd.inputs.row_keys import encode_groups
from torch_gd.inputs.synthetic import describe_data, generate_dataset, generate_true_theta, get_classes
from torch_gd.system import devices
from torch_gd.system.distributed import Shard, get_local_range, run_on_all_ranks
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.fingerprint import compute_fingerprint
from torch_gd.tables.loaded import LoadedTable, ModelRequest

MIN_GPU_VALUES = 10**7  # for less synthetic data, the kernel launches cost more than the full run on the CPU
MAX_MEMORY_FRACTION = 0.9  # of the device's memory, with data.stream=false

MoveFunction = Callable[[Dataset, torch.dtype, torch.dtype, torch.device, bool | None], Dataset]
LoadFunction = Callable[[Data, bool], LoadedTable]


@dataclass(frozen=True)
class Source:
    """A run's data."""

    inputs: Inputs
    fingerprint: str  # changes if the data changes
    true_theta: np.ndarray | None = None  # of synthetic data


def open_source(
    data: Data,
    options: Options,
    distributed: bool,
    track_dataset: Callable[[Dataset], Dataset],
    load_training_table: LoadFunction,
) -> Source:
    """Load `data` with the dtype and device of `options`. In a distributed run, each rank keeps only its shard.

    Args:
        track_dataset: wraps a dataset so that its reads are reported as progress.
        load_training_table: takes `data`, and whether every level gets a column.
    """
    move_dataset = partial(_move_dataset, distributed=distributed, track_dataset=track_dataset)

    def open_local_source() -> Source:
        if options.formula is not None and data.path is None:
            raise ConfigError("model.formula needs a table with named columns. Set data.path, or remove the formula.")
        if data.synthetic:
            return _open_synthetic(data.synthetic, data.stream, options, move_dataset)
        if data.path is None:
            return _open_inline(data, options, move_dataset)
        return _open_files(data, options, move_dataset, load_training_table, distributed)

    return run_on_all_ranks(open_local_source, distributed)


def load_evaluation_data(data: Data, encoding: Encoding, classes: Classes | None) -> tuple[Dataset, list[str]]:
    """Return the rows of `data.path` for a model that was trained with `encoding` and `classes`, and notices."""
    from torch_gd.tables.files import load_table

    table = load_table(data, encoding, request=ModelRequest(has_labels=classes is not None))
    if classes is None:
        return table.dataset, table.notices
    return encode_classes(table.dataset, table.labels, "", classes, prefers_integers=True)[0], table.notices


def _open_synthetic(settings: Synthetic, stream: bool | None, options: Options, move_dataset: MoveFunction) -> Source:
    dtype = select_dtype(options, torch.float64)
    prefers_gpu = torch.cuda.is_available() and settings.rows * settings.features >= MIN_GPU_VALUES
    device = devices.select_device(options.device, torch.device("cuda") if prefers_gpu else devices.CPU)
    dataset = move_dataset(generate_dataset(settings, dtype, device), dtype, dtype, device, stream)
    classes = get_classes(settings) if options.is_classification else None
    if classes:
        check_class_count(classes, options.loss)
    elif options.is_classification:
        raise ConfigError(
            f"loss={options.loss!r} needs class labels, but data.synthetic.target={settings.target!r} draws numbers. "
            f"Set data.synthetic.target={options.loss}."
        )
    return Source(_add_default_names(dataset, classes), describe_data(settings, device), generate_true_theta(settings))


def _open_inline(data: Data, options: Options, move_dataset: MoveFunction) -> Source:
    inputs = as_inputs(data.x, data.y, None, options)
    dataset = inputs.dataset
    dataset = move_dataset(dataset, dataset.dtype, dataset.target_dtype, devices.select_device(options.device), False)
    return Source(_add_default_names(dataset, inputs.classes), str(zlib.crc32(repr((data.x, data.y)).encode())))


def _open_files(
    data: Data, options: Options, move_dataset: MoveFunction, load_training_table: LoadFunction, distributed: bool
) -> Source:
    from torch_gd.tables.files import load_table

    device = devices.select_device(options.device)
    stream = data.stream
    if stream and device.type != "cpu":  # any table can be streamed from the host, text too
        data = data.model_copy(update={"stream": None})
    request = make_request(options)
    if request.formula is None and not request.has_labels:
        table = load_training_table(data, keeps_all_levels(options))
    else:  # no earlier stored format has such a run
        table = load_table(data, None, keeps_all_levels(options), request=request)
    training, classes = table.dataset, None
    if request.has_labels:
        training, classes = encode_classes(training, table.labels, options.loss, prefers_integers=True)
    dtype = select_dtype(options, training.dtype)
    target_dtype = select_target_dtype(options, training, dtype)

    def move_table(dataset: Dataset) -> Dataset:
        # A file that is streamed on the host may still fit in the GPU's memory.
        host_stream = dataset.in_memory_block is None or None
        return move_dataset(dataset, dtype, target_dtype, device, host_stream if device.type == "cpu" else stream)

    local_rows = slice(*get_local_range(training.n_samples, distributed))
    groups = None if table.groups is None else encode_groups(table.groups, distributed=False)[local_rows]
    order_keys = None if table.order_keys is None else table.order_keys[local_rows]
    inputs = Inputs(
        move_table(training), table.encoding, table.notices, classes=classes, groups=groups, order_keys=order_keys
    )
    fingerprint = compute_fingerprint(training)
    if data.validation_data is None:
        return Source(inputs, fingerprint)
    validation, validation_notices = load_evaluation_data(data.copy_for_validation(), table.encoding, classes)
    notices = table.notices + [f"In the validation data: {notice}" for notice in validation_notices]
    inputs = replace(inputs, notices=notices, validation=move_table(validation))
    return Source(inputs, fingerprint + compute_fingerprint(validation))


def _add_default_names(dataset: Dataset, classes: Classes | None) -> Inputs:
    names = get_column_names(dataset.n_features)
    return Inputs(dataset, Encoding.from_numeric_columns(names, get_target_names(dataset.n_targets)), classes=classes)


def _move_dataset(
    dataset: Dataset,
    dtype: torch.dtype,
    target_dtype: torch.dtype,
    device: torch.device,
    stream: bool | None,
    distributed: bool,
    track_dataset: Callable[[Dataset], Dataset],
) -> Dataset:
    """Move this rank's shard of `dataset` to `device`. See `move_to_device`."""
    if dataset.in_memory_block and not distributed:
        return move_to_device(dataset, dtype, target_dtype, device, stream)
    offset, end = get_local_range(dataset.n_local_samples, distributed)
    local = replace(
        dataset,
        n_local_samples=end - offset,
        read_rows=lambda start, stop: dataset.read_rows(offset + start, offset + stop),
        shard=Shard(offset, dataset.n_local_samples, distributed),
        in_memory_block=None,
    )
    nbytes = local.n_local_samples * (local.values_per_row + 1) * dtype.itemsize
    if stream is False and nbytes > MAX_MEMORY_FRACTION * devices.get_total_memory(device):
        raise DataError(f"The rows need {nbytes / 1e9:,.1f} GB, more than {device} has. Remove data.stream=false.")
    return move_to_device(track_dataset(local), dtype, target_dtype, device, stream)
