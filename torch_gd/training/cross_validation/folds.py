"""The assignment of rows to cross-validation folds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Splitter
from torch_gd.data.dataset import Block, Dataset
from torch_gd.errors import ConfigError, DataError, warn
from torch_gd.model.orders import SPLIT_STREAM, draw_row_order
from torch_gd.system.arrays import Array, get_namespace, to_device_array, to_numpy
from torch_gd.system.devices import CPU
from torch_gd.training.splitting import (
    SplitKeys,
    find_group_strata,
    find_row_groups,
    partition_by_time,
    read_labels,
    read_row_values,
    sort_by_class,
)

BLOCKS_PER_FOLD = 4  # few enough to keep adjacent replicates together, and enough to balance sorted rows
MAX_FOLDS = 10_000
MAX_PATTERN_ROWS = 2**16  # interleaved folds repeat after about this many rows
NO_TRAINING_WEIGHT_MESSAGE = (
    "A cross-validation fold has no training row with a positive sample_weight. Change folds, or do not use cv."
)

Split = tuple[ndarray, ndarray]  # the training indices and the validation indices


@dataclass(frozen=True, eq=False)
class Folds:
    """The rows are divided into partitions. Each fold trains on some of them, and validates on others.

    `training` and `validation` have the shape (n_folds, n_partitions), and count how often a fold uses each row of a
    partition. Only a splitter that repeats indices has counts above 1.
    """

    get_partitions: Callable[[int, int], Array]  # the partition of each local row in [start, stop)
    training: ndarray
    validation: ndarray

    @property
    def count(self) -> int:
        """The number of folds."""
        return len(self.training)

    def get_row_counts(self, dataset: Dataset, partition_counts: ndarray, start: int, stop: int) -> Array:
        """Return `partition_counts` for each local row in [start, stop), as float64 on the dataset's device."""
        partitions = to_device_array(self.get_partitions(start, stop), dataset.device)
        return to_device_array(partition_counts.astype(np.float64), dataset.device)[partitions]

    def weight_rows(self, dataset: Dataset, partition_counts: ndarray) -> Dataset:
        """Return `dataset` with each row's weight multiplied by the count of its partition. X and y are shared."""

        def read_rows(start: int, stop: int) -> Block:
            block = dataset.read_rows(start, stop)
            weight = self.get_row_counts(dataset, partition_counts, start, stop)
            if block.weight is not None:
                weight *= to_device_array(block.weight, dataset.device)
            xp = get_namespace(weight)
            weight = xp.asarray(weight, dtype=to_device_array(block.y, dataset.device).dtype)
            return block._replace(weight=torch.as_tensor(weight))

        if dataset.in_memory_block is None:
            return replace(dataset, is_weighted=True, read_rows=read_rows)
        return Dataset.from_block(read_rows(0, dataset.n_local_samples), dataset.shard)

    def take_rows(self, row_mask: Array) -> "Folds":
        """Return the folds of the local rows in `row_mask`."""
        partitions = self.get_partitions(0, len(row_mask))[to_numpy(row_mask)]
        return replace(self, get_partitions=lambda start, stop: partitions[start:stop])


def create_folds(dataset: Dataset, keys: SplitKeys, count: int) -> Folds:
    """Return `count` folds: in time order, of whole groups, or of contiguous blocks. Classes are stratified.

    Raises:
        ConfigError: if there are too many folds for the rows.
        DataError: if there are too few groups or distinct times.
    """
    n_samples, shard = dataset.n_samples, dataset.shard
    if count > n_samples:
        raise ConfigError(f"folds is {count:,}, but there are only {n_samples:,} rows. Use fewer folds.")
    _check_fold_count(count)
    validation = np.eye(count, count + 1, dtype=bool)  # the last partition only trains
    training = ~validation
    if keys.order_keys is not None:  # an expanding window
        offsets = [n_samples - (count - fold) * (n_samples // (count + 1)) for fold in range(count)]
        partitions = partition_by_time(keys, shard, offsets, f"folds={count}")
        training, validation = np.tri(count, count + 1, dtype=bool), np.eye(count, count + 1, 1, dtype=bool)
    elif keys.groups is not None:
        partitions = _assign_groups(dataset, keys, count)
    elif keys.n_classes:
        partitions = _assign_stratified_blocks(dataset, keys.n_classes, count)
    else:  # computed on demand, so that out-of-core data needs no array of all rows

        def get_partitions(start: int, stop: int) -> ndarray:
            return _assign_blocks(shard.offset + np.arange(start, stop), n_samples, count)

        return Folds(get_partitions, training[:, :-1], validation[:, :-1])
    return Folds(lambda start, stop: partitions[start:stop], training, validation)


def create_interleaved_folds(dataset: Dataset, count: int, seed: int) -> Folds:
    """Return the folds of `cv_version` 1: each run of `count` rows gives one row to each fold at random."""
    run_count = -(-min(dataset.n_samples, MAX_PATTERN_ROWS) // count)
    pattern = draw_row_order("shuffle", count, seed, range(run_count), CPU, SPLIT_STREAM).numpy().ravel()
    validation, offset = np.eye(count, dtype=bool), dataset.shard.offset
    return Folds(lambda start, stop: pattern[(offset + np.arange(start, stop)) % len(pattern)], ~validation, validation)


def convert_splits(dataset: Dataset, keys: SplitKeys, source: Splitter | list[Any]) -> Folds:
    """Return the folds of a scikit-learn splitter, or of a list of index pairs. Indices count the rows of all ranks.

    Raises:
        ConfigError: if the splitter fails, or a split is malformed or has an index out of range.
    """
    n_samples, shard = dataset.n_samples, dataset.shard
    splits = _parse_splits(source, n_samples) if isinstance(source, list) else _run_splitter(dataset, keys, source)

    def count_rows(indices: ndarray) -> ndarray:
        return np.bincount(indices, minlength=n_samples)

    # Two rows share a partition if every split uses them alike.
    partitions = np.zeros(n_samples, np.int64)
    for indices in (indices for split in splits for indices in split):
        counts = count_rows(indices)
        codes = partitions * (counts.max() + 1) + counts
        partitions = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    first_rows = np.unique(partitions, return_index=True)[1]
    training, validation = (
        np.array([count_rows(indices)[first_rows] for indices in side], np.int32) for side in zip(*splits, strict=True)
    )
    return Folds(lambda start, stop: partitions[shard.offset + start : shard.offset + stop], training, validation)


def exclude_unseen_classes(dataset: Dataset, folds: Folds, n_classes: int) -> Folds:
    """Validate each fold only on the classes that it trains on, and drop a fold that trains on just one.

    The loss on any other row is infinite at every strength.

    Raises:
        DataError: if no validation row remains.
    """
    row_codes = to_device_array(folds.get_partitions(0, dataset.n_local_samples), dataset.device) * n_classes
    row_codes += read_labels(dataset)
    xp = get_namespace(row_codes)
    if dataset.is_weighted:
        row_codes = xp.where(read_row_values(dataset, lambda block: block.weight) > 0, row_codes, -1)
    codes = np.unique(np.concatenate(dataset.shard.all_gather(to_numpy(xp.unique(row_codes)))))
    partitions, classes = np.divmod(codes, n_classes)
    training, validation = (counts[:, partitions] * (codes >= 0) for counts in (folds.training, folds.validation))
    is_seen = np.array([np.bincount(classes, counts, n_classes) > 0 for counts in training])
    kept_validation = validation * is_seen[:, classes] * (is_seen.sum(1, keepdims=True) > 1)
    if np.array_equal(kept_validation, validation):
        return folds
    if not (is_kept := kept_validation.any(1)).any():
        raise DataError(
            "No cross-validation fold trains on two classes and validates on one of them. "
            "Check folds, groups and order_by, or give the penalty a number."
        )
    warn("Some folds have no training row of a class, so cross-validation does not score their rows of that class.")
    row_partitions = xp.searchsorted(to_device_array(codes, dataset.device), row_codes)
    return Folds(lambda start, stop: row_partitions[start:stop], training[is_kept], kept_validation[is_kept])


def exclude_zero_count_folds(dataset: Dataset, folds: Folds) -> Folds:
    """Drop the folds in which a Poisson target is 0 on every training row, unless that would leave none.

    Their intercept is −∞, and so their validation loss is infinite at every strength.
    """

    def sum_counts(block: Block) -> Array:
        y, weight = (to_device_array(values, dataset.device) for values in block[1:])
        return weight @ y

    is_kept = np.array([folds.weight_rows(dataset, row).reduce_chunks(sum_counts).all() for row in folds.training])
    if is_kept.all() or not is_kept.any():
        return folds
    warn(f"Cross-validation skips {np.count_nonzero(~is_kept)} fold(s) in which y is 0 on every training row.")
    return replace(folds, training=folds.training[is_kept], validation=folds.validation[is_kept])


def _assign_blocks(row_indices: ndarray, row_count: int, fold_count: int) -> ndarray:
    """Cut the rows into contiguous blocks, the longer ones first, and assign those to the folds in turn."""
    block_rows, remainder = divmod(row_count, min(BLOCKS_PER_FOLD * fold_count, row_count))
    return np.maximum(row_indices // (block_rows + 1), (row_indices - remainder) // block_rows) % fold_count


def _assign_stratified_blocks(dataset: Dataset, n_classes: int, fold_count: int) -> Array:
    """Assign the blocks of each class separately. A class with a single row is never held out."""
    positions, class_sizes = sort_by_class(dataset, n_classes)
    partitions = [
        (_assign_blocks(np.arange(size), size, fold_count) + offset) % fold_count if size > 1 else [fold_count]
        for size, offset in zip(class_sizes, class_sizes.cumsum() - class_sizes, strict=True)
        if size
    ]
    return to_device_array(np.concatenate(partitions), dataset.device)[positions]


def _assign_groups(dataset: Dataset, keys: SplitKeys, fold_count: int) -> ndarray:
    """Assign the groups of each stratum to the folds in turn, from the largest to the smallest."""
    assert keys.groups is not None
    groups = find_row_groups(keys.groups, dataset.shard)
    if len(groups.sizes) < fold_count:
        raise DataError(
            f"folds is {fold_count:,}, but groups has only {len(groups.sizes):,} distinct value(s) in the training "
            "rows. Each fold needs a group: use fewer folds, or finer groups."
        )
    order = np.lexsort((-groups.sizes, find_group_strata(dataset, groups, keys.n_classes)))
    return (order.argsort() % fold_count)[groups.indices]


def _run_splitter(dataset: Dataset, keys: SplitKeys, splitter: Splitter) -> list[Split]:
    """Call the splitter on all rows, in time order if there is one. It gets a single y, and a placeholder for X."""
    n_samples, shard = dataset.n_samples, dataset.shard

    def gather_rows(values: ndarray) -> ndarray:
        return np.concatenate(shard.all_gather(values))

    order = np.arange(n_samples) if keys.order_keys is None else gather_rows(keys.order_keys).argsort(kind="stable")
    y = None
    if dataset.n_targets == 1:
        y = gather_rows(to_numpy(read_row_values(dataset, lambda block: block.y[:, 0])))[order]
    groups = None if keys.groups is None else gather_rows(keys.groups)[order]
    try:
        splits = _parse_splits(splitter.split(np.zeros((n_samples, 1)), y, groups), n_samples)
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(f"folds={splitter!r} cannot split the {n_samples:,} rows: {error}") from error
    splits = [(order[training], order[validation]) for training, validation in splits]
    return shard.all_gather(None if shard.offset else splits)[0] or splits  # an unseeded splitter differs by rank


def _parse_splits(pairs: Iterable[Any], n_samples: int) -> list[Split]:
    splits = []
    for fold, pair in enumerate(pairs):
        _check_fold_count(fold + 1)
        if not isinstance(pair, list | tuple | ndarray) or len(pair) != 2:
            raise ConfigError(f"Split {fold} of folds is not a pair of (train indices, validation indices).")
        training = _parse_indices(pair[0], n_samples, f"The train indices in split {fold} of folds")
        validation = _parse_indices(pair[1], n_samples, f"The validation indices in split {fold} of folds")
        splits.append((training, validation))
    if not splits:
        raise ConfigError("folds gives no split; expected at least one pair of (train indices, validation indices).")
    return splits


def _parse_indices(values: Any, n_samples: int, subject: str) -> ndarray:
    """Return row indices, from integers or from a Boolean mask of all rows."""
    try:
        indices = np.asarray(to_numpy(values))
    except ValueError:  # a ragged list
        indices = np.empty(0)
    if indices.dtype == bool and indices.shape == (n_samples,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not len(indices):
        raise ConfigError(f"{subject} must be a non-empty list of integers, or a Boolean mask of {n_samples:,} rows.")
    if len(invalid := indices[(indices < 0) | (indices >= n_samples)]):
        raise ConfigError(
            f"{subject} have the index {invalid[0]}, which is out of range; expected 0 to {n_samples - 1}. "
            "Indices count the rows that remain after any are dropped for missing values."
        )
    return indices.astype(np.int64, copy=False)


def _check_fold_count(count: int) -> None:
    if count > MAX_FOLDS:
        raise ConfigError(f"folds gives more than {MAX_FOLDS:,} folds, which needs too much memory. Use fewer folds.")
