"""The validation split, and the rules that it shares with the folds: groups, time order and stratification."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.data.dataset import Block, Dataset
from torch_gd.errors import ConfigError, DataError, warn
from torch_gd.model.orders import SPLIT_STREAM, draw_row_order
from torch_gd.system.arrays import Array, find_nonzero_indices, get_namespace, to_device_array, to_numpy
from torch_gd.system.devices import CPU, from_host
from torch_gd.system.distributed import Shard


class SplitKeys(NamedTuple):
    """What constrains a split. The arrays have one value per local row, as in `Inputs`."""

    groups: ndarray | None = None
    order_keys: ndarray | None = None
    n_classes: int = 0  # if positive, y has class indices and the split is stratified

    def take_rows(self, row_mask: Array) -> "SplitKeys":
        """Return the keys of the rows in `row_mask`."""
        groups, order_keys = (None if keys is None else keys[to_numpy(row_mask)] for keys in self[:2])
        return SplitKeys(groups, order_keys, self.n_classes)


class RowGroups(NamedTuple):
    """Sets of rows that a split keeps together, numbered alike on all ranks."""

    indices: ndarray  # the group of each local row
    sizes: ndarray  # the rows of each group, on all ranks


class ValidationSplit(NamedTuple):
    """Both datasets keep the original order of the rows."""

    training: Dataset
    validation: Dataset
    training_mask: Array  # of the local rows


def split_dataset(dataset: Dataset, keys: SplitKeys, fraction: float, seed: int) -> ValidationSplit:
    """Hold out about `fraction` of the rows: the latest with `order_keys`, else random groups, else random rows.

    Raises:
        ConfigError: if either side would have no rows.
        DataError: if there is only one group, or one time.
    """
    validation_count = round(dataset.n_samples * fraction)
    if not 0 < validation_count < dataset.n_samples:
        raise ConfigError(
            f"validation_fraction={fraction} of {dataset.n_samples:,} rows leaves no row on one side. Change it."
        )
    shard, option = dataset.shard, f"validation_fraction={fraction}"
    if keys.order_keys is not None:
        validation_mask = partition_by_time(keys, shard, [dataset.n_samples - validation_count], option) == 1
    elif keys.groups is not None:
        validation_mask = _draw_groups(dataset, keys, validation_count, seed, option)
    elif keys.n_classes:
        validation_mask = _draw_stratified_rows(dataset, keys.n_classes, fraction, seed)
    else:
        permutation = _draw_permutation(dataset.n_samples, seed)
        validation_mask = permutation[shard.offset : shard.offset + dataset.n_local_samples] < validation_count
    training_mask = ~validation_mask
    return ValidationSplit(_take_subset(dataset, training_mask), _take_subset(dataset, validation_mask), training_mask)


def partition_by_time(keys: SplitKeys, shard: Shard, row_offsets: list[int], option: str) -> ndarray:
    """Sort the rows in time, cut them near `row_offsets`, and return the partition of each local row.

    Rows with equal times stay together. So do the rows of a group, which is sorted by its latest row.

    Raises:
        DataError: if there are too few distinct times. `option` names the option that needs them.
    """
    times, subject = keys.order_keys, "order_by has"
    assert times is not None
    if keys.groups is not None:
        times, subject = _find_group_end_times(times, keys.groups, shard), "The groups end at"
    periods = find_row_groups(times, shard)
    if len(periods.sizes) <= len(row_offsets):
        raise DataError(
            f"{subject} {len(periods.sizes):,} distinct time(s), but {option} needs at least "
            f"{len(row_offsets) + 1:,}, to train on earlier rows than it validates on. Check order_by and groups."
        )
    return np.searchsorted(_find_boundaries(periods.sizes, row_offsets), periods.indices, side="right")


def find_row_groups(values: ndarray, shard: Shard) -> RowGroups:
    """Group the rows by `values`, in ascending order. This is a collective call."""
    local_values, local_indices, local_sizes = np.unique(values, return_inverse=True, return_counts=True)
    if not shard.is_distributed:
        return RowGroups(local_indices, local_sizes)
    all_values, all_sizes = map(np.concatenate, zip(*shard.all_gather((local_values, local_sizes)), strict=True))
    distinct_values, indices = np.unique(all_values, return_inverse=True)
    return RowGroups(np.searchsorted(distinct_values, values), np.bincount(indices, all_sizes).astype(np.int64))


def find_group_strata(dataset: Dataset, groups: RowGroups, n_classes: int) -> ndarray:
    """Return an integer for the rarest class in each group; all equal without classes."""
    strata = np.full(len(groups.sizes), n_classes)
    if n_classes:
        labels = read_labels(dataset)
        local_pairs = get_namespace(labels).unique(to_device_array(groups.indices, dataset.device) * n_classes + labels)
        pairs = np.unique(np.concatenate(dataset.shard.all_gather(to_numpy(local_pairs))))
        group_indices, class_indices = np.divmod(pairs, n_classes)
        frequency_ranks = np.bincount(class_indices, minlength=n_classes).argsort(kind="stable").argsort()
        np.minimum.at(strata, group_indices, frequency_ranks[class_indices])
    return strata


def sort_by_class(dataset: Dataset, n_classes: int) -> tuple[Array, ndarray]:
    """Return each local row's position in a stable sort of all rows by class, on the device, and the class sizes."""
    labels, shard = read_labels(dataset), dataset.shard
    xp = get_namespace(labels)
    local_sizes = to_numpy(xp.bincount(labels, minlength=n_classes))
    sizes_by_rank = shard.all_gather((shard.offset, local_sizes))
    class_sizes = np.sum([sizes for _, sizes in sizes_by_rank], 0)
    earlier_sizes = sum(sizes for offset, sizes in sizes_by_rank if offset < shard.offset)
    shifts = (class_sizes.cumsum() - class_sizes) + earlier_sizes - (local_sizes.cumsum() - local_sizes)
    local_positions = xp.argsort(xp.argsort(labels, stable=True))
    return local_positions + to_device_array(shifts, dataset.device)[labels], class_sizes


def read_labels(dataset: Dataset) -> Array:
    """Return the class index of each local row, on the device."""
    labels = read_row_values(dataset, lambda block: block.y[:, 0])
    xp = get_namespace(labels)
    return xp.asarray(labels, dtype=xp.int64)


def read_row_values(dataset: Dataset, select: Callable[[Block], Any]) -> Array:
    """Return the vector that `select` takes from each chunk, for all local rows and on the device."""
    # The addition makes a copy, since a view could keep a streamed chunk in memory.
    chunks = list(dataset.map_chunks(lambda block: to_device_array(select(block), dataset.device) + 0))
    return get_namespace(chunks[0]).concatenate(chunks)


def _find_group_end_times(times: ndarray, group_codes: ndarray, shard: Shard) -> ndarray:
    """Return, for each local row, the rank of the latest time in its group. Warn if groups overlap in time."""
    groups, periods = find_row_groups(group_codes, shard), find_row_groups(times, shard)
    starts, ends = np.full(len(groups.sizes), len(periods.sizes)), np.full(len(groups.sizes), -1)
    np.minimum.at(starts, groups.indices, periods.indices)
    np.maximum.at(ends, groups.indices, periods.indices)
    starts, ends = np.min(shard.all_gather(starts), 0), np.max(shard.all_gather(ends), 0)
    distinct_ends = np.unique(ends)
    if (np.searchsorted(distinct_ends, starts) < np.searchsorted(distinct_ends, ends)).any():
        warn(
            "Some groups overlap in order_by. Each stays together and is sorted by its latest row, so a held-out row "
            "can be earlier than a training row. For a strict time order, omit groups."
        )
    return ends[groups.indices]


def _find_boundaries(sizes: ndarray, row_offsets: list[int]) -> list[int]:
    """Return the number of groups before the boundary nearest to each row offset. No partition is empty."""
    cumulative_sizes = sizes.cumsum()
    midpoints = cumulative_sizes - sizes / 2
    boundaries = [0]
    for index, nearest in enumerate(np.searchsorted(midpoints, row_offsets).tolist()):
        boundaries.append(min(max(nearest, boundaries[-1] + 1), len(sizes) - len(row_offsets) + index))
    return boundaries[1:]


def _draw_groups(dataset: Dataset, keys: SplitKeys, row_count: int, seed: int, option: str) -> ndarray:
    """Return a mask of random groups with about `row_count` rows, and about the same fraction of each stratum."""
    assert keys.groups is not None
    groups = find_row_groups(keys.groups, dataset.shard)
    if len(groups.sizes) < 2:
        raise DataError(f"groups has 1 distinct value, but {option} needs at least 2. Check groups, or omit it.")
    strata = find_group_strata(dataset, groups, keys.n_classes)
    order = np.lexsort((_draw_permutation(len(strata), seed), strata))
    sizes, strata = groups.sizes[order], strata[order]
    stratum_sizes = np.bincount(strata, sizes)
    stratum_offsets = stratum_sizes.cumsum() - stratum_sizes
    quantiles = (sizes.cumsum() - sizes / 2 - stratum_offsets[strata]) / stratum_sizes[strata]
    order = order[quantiles.argsort(kind="stable")]
    return order.argsort()[groups.indices] < _find_boundaries(groups.sizes[order], [row_count])[0]


def _draw_stratified_rows(dataset: Dataset, n_classes: int, fraction: float, seed: int) -> Array:
    """Return a mask of a random `fraction` of each class. Every class keeps a training row."""
    positions, class_sizes = sort_by_class(dataset, n_classes)
    class_ends = class_sizes.cumsum()
    counts = np.minimum(np.diff(np.round(class_ends * fraction), prepend=0), class_sizes - 1)
    if not (counts > 0).any():
        raise ConfigError(f"validation_fraction={fraction} holds out no row, as each class needs a training row.")
    permutations = np.split(_draw_permutation(dataset.n_samples, seed), class_ends[:-1])
    masks = [permutation.argsort().argsort() < count for permutation, count in zip(permutations, counts, strict=True)]
    return to_device_array(np.concatenate(masks), dataset.device)[positions]


def _draw_permutation(count: int, seed: int) -> ndarray:
    return draw_row_order("shuffle", count, seed, range(1), CPU, SPLIT_STREAM)[0].numpy()


def _take_subset(dataset: Dataset, row_mask: Array) -> Dataset:
    """Return the rows in `row_mask`: a copy if they are in memory and a GPU has space for it, else a streamed view."""
    indices = find_nonzero_indices(row_mask)
    shard = Shard.from_local_count(len(indices), dataset.shard.is_distributed)
    subset = replace(dataset, n_local_samples=len(indices), shard=shard, in_memory_block=None)
    if dataset.in_memory_block is not None and (dataset.device.type == "cpu" or subset.fits_in_memory()):
        take_rows = dataset.in_memory_block.take_rows if isinstance(indices, torch.Tensor) else dataset.take_rows
        return Dataset.from_block(take_rows(indices), shard)

    host_indices = to_numpy(indices)
    max_read_rows = max(1, dataset.get_chunk_ranges()[0][1])

    def read_source_rows(source_indices: ndarray) -> Block:
        start, stop = int(source_indices[0]), int(source_indices[-1]) + 1
        return dataset.read_rows(start, stop).take_rows(from_host(source_indices - start, dataset.device))

    def read_rows(start: int, stop: int) -> Block:
        if start == stop:
            return dataset.read_rows(0, 0)
        source_indices = host_indices[start:stop]
        chunks = np.split(source_indices, np.flatnonzero(np.diff(source_indices // max_read_rows)) + 1)
        return Block.concatenate([read_source_rows(chunk) for chunk in chunks])

    return replace(subset, read_rows=read_rows)
