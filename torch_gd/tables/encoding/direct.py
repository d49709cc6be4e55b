"""The fast path for numeric `.npy` files without missing values, whose rows are read without a `Table`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from torch_gd.data.dataset import Block, Dataset, split_range
from torch_gd.system.threads import parallel_map
from torch_gd.tables.encoding.building import ColumnSelection, make_block, make_dataset
from torch_gd.tables.encoding.matrix import allocate_matrix
from torch_gd.tables.encoding.row_keys import KeyColumns
from torch_gd.tables.loaded import LoadedTable
from torch_gd.tables.ranges import estimate_ranges
from torch_gd.tables.readers.npy import NpyFile
from torch_gd.tables.schema.sentinels import describe_sentinels, get_sample_size

SCAN_BLOCK_VALUES = 2**20
JOINED_ROW_VALUES = 1024


def load_npy_directly(
    files: Sequence[NpyFile], selection: ColumnSelection, dtypes: list[type], stream: bool
) -> LoadedTable | None:
    """Load the table whose columns are those of one or two `files`. Return None if it needs the general path."""
    encoding = selection.encoding
    row_count = files[0].row_count
    if not encoding.is_identity or encoding.missing_values or encoding.units or not row_count:
        return None
    if selection.keys != KeyColumns():
        return None
    groups = selection.column_groups
    copy_plans = []  # for X, y and the weights: the source file and the runs of columns to copy
    for names in groups:
        columns = np.array([selection.column_indices[name] for name in names], int)
        in_second_file = columns >= files[0].column_count
        if in_second_file.any() and not in_second_file.all():
            return None
        runs = _find_column_runs(columns - files[0].column_count * in_second_file)
        copy_plans.append((files[int(in_second_file.any())], runs))

    def read_rows(start: int, stop: int) -> Block:
        stop = min(stop, row_count)
        arrays = [allocate_matrix(stop - start, len(names), dtype) for names, dtype in zip(groups, dtypes, strict=True)]
        for file in files:
            for rows, buffer in file.iterate_buffers(start, stop):
                for array, (source_file, runs) in zip(arrays, copy_plans, strict=True):
                    for destination, source in runs if source_file is file else ():
                        array[rows, destination] = buffer[:, source]
        return make_block(*arrays)

    dataset = make_dataset(read_rows, row_count, stream)
    sums, extremes, sample = _scan_dataset(dataset)
    if not np.isfinite(sums).all() or not sums[-1]:
        return None
    notices = selection.notices
    if selection.is_training:
        notices = notices + describe_sentinels(zip([*encoding.inputs, *encoding.targets], sample, strict=True), ())
        extremes_by_name, samples = (dict(zip(encoding.inputs, values, strict=False)) for values in (extremes, sample))
        encoding = replace(encoding, ranges=estimate_ranges(extremes_by_name, samples, row_count))
        if encoding.missing == "fill":
            encoding = replace(encoding, means=dict(zip(encoding.inputs, (sums[:-2] / sums[-1]).tolist(), strict=True)))
    return LoadedTable(dataset, encoding, notices)


def _find_column_runs(columns: np.ndarray) -> list[tuple[slice, slice]]:
    """Return the destination and source slices of each run of consecutive `columns`."""
    bounds = [0, *(np.flatnonzero(np.diff(columns) != 1) + 1), len(columns)]
    return [
        (slice(start, stop), slice(columns[start], columns[start] + stop - start))
        for start, stop in pairwise(bounds)
        if stop > start
    ]


def _reduce_rows(operation: np.ufunc, X: np.ndarray) -> np.ndarray:
    """Return `operation.reduce(X)`. NumPy is several times faster on long rows, so adjacent rows are joined first."""
    group_size = max(1, min(len(X), JOINED_ROW_VALUES // X.shape[1]))
    stop = len(X) // group_size * group_size
    groups = operation.reduce(X[:stop].reshape(-1, group_size * X.shape[1])).reshape(group_size, -1)
    return operation.reduce(np.concatenate([groups, X[stop:]]))


def _scan_dataset(dataset: Dataset) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return [Σwx for each column, Σy, Σw], [min, max] for each column, and a row sample of each column of X and y.

    A sum is not finite if a value is missing or infinite, or a weight is negative.
    """
    row_count = dataset.n_samples
    sample_size = min(row_count, get_sample_size(dataset.n_features + dataset.n_targets))
    sample_indices = np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))

    def scan_block(row_range: tuple[int, int]) -> tuple[np.ndarray, ...]:
        block = dataset.read_rows(*row_range)
        X = block.X.to_dense().numpy()
        y = block.y.numpy()
        weight = np.ones(len(y)) if block.weight is None else block.weight.numpy().astype(np.float64)
        weight[weight < 0] = np.nan
        indices = sample_indices[slice(*sample_indices.searchsorted(row_range))] - row_range[0]
        with np.errstate(all="ignore"):
            sums = np.r_[np.einsum("i,ij->j", weight, X), y.sum(dtype=np.float64), weight.sum()]
        return sums, _reduce_rows(np.minimum, X), _reduce_rows(np.maximum, X), X[indices], y[indices]

    row_ranges = split_range(row_count, max(1, SCAN_BLOCK_VALUES // dataset.n_features))
    total = np.zeros(1)
    minima, maxima = np.full(1, np.inf), np.full(1, -np.inf)
    samples = []
    with np.errstate(all="ignore"):
        for sums, block_minima, block_maxima, *sample in parallel_map(scan_block, row_ranges):
            total = total + sums
            minima, maxima = np.minimum(minima, block_minima), np.maximum(maxima, block_maxima)
            samples.append(sample)
    X, y = map(np.concatenate, zip(*samples, strict=True))
    return total, np.c_[minima, maxima], [*X.T, *y.T]
