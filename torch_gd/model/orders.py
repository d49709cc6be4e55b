"""The order in which an epoch visits the rows. It depends only on the seed and the epoch."""

from math import isqrt

import numpy as np
import torch
from torch import Tensor

from torch_gd.model.counter_random import draw_integers
from torch_gd.system.devices import from_host
from torch_gd.system.jit import jit_cached, jit_inline
from torch_gd.system.limits import get_limits

# Independent random streams of one seed: for the rows, the I/O blocks, the validation split and the shuffle windows.
# Shuffle window i uses the stream WINDOWS + i.
ROW_STREAM, IO_BLOCK_STREAM, SPLIT_STREAM, FIRST_WINDOW_STREAM = range(4)
FEISTEL_ROUND_PAIRS = 3  # two pairs make any two rows independent, up to a relative error of 1 / √row_count


def draw_row_order(
    sampling: str | list[int], row_count: int, seed: int, epochs: range, device: torch.device, stream: int = ROW_STREAM
) -> Tensor:
    """Return each epoch's row indices on `device`, of shape (len(epochs), row_count or len(sampling))."""
    if isinstance(sampling, list):
        return torch.tensor(sampling, dtype=_select_index_dtype(row_count), device=device).repeat(len(epochs), 1)
    if not is_drawn_on_host(row_count, device):
        positions = range(row_count)
        return torch.stack([draw_order_slice(sampling, row_count, seed, e, positions, device, stream) for e in epochs])
    orders = np.empty((len(epochs), row_count), np.int32 if row_count < 2**31 else np.int64)
    if sampling == "sequential":
        orders[:] = np.arange(row_count, dtype=orders.dtype)
    else:
        _fill_random_orders(orders, sampling == "shuffle", seed, stream, epochs.start)
    return from_host(orders, device)


def is_drawn_on_host(row_count: int, device: torch.device) -> bool:
    """Return whether the order is that of the CPU. Otherwise `draw_order_slice` defines it."""
    return device.type == "cpu" or row_count <= get_limits().max_uploaded_order_rows


def draw_order_slice(
    sampling: str,
    row_count: int,
    seed: int,
    epoch: int,
    positions: range,
    device: torch.device,
    stream: int = ROW_STREAM,
) -> Tensor:
    """Return the row indices at `positions` of one epoch's order, in O(len(positions) + √row_count) memory."""
    dtype = _select_index_dtype(row_count)
    key = int(_compute_epoch_key(seed, stream, epoch))
    if sampling == "replacement":
        return draw_integers(key + positions.start, len(positions), row_count, device).to(dtype)
    indices = torch.arange(positions.start, positions.stop, dtype=dtype, device=device)
    return _permute_indices(indices, row_count, key) if sampling == "shuffle" else indices


def _permute_indices(indices: Tensor, count: int, key: int) -> Tensor:
    """Apply a keyed bijection of range(count): a Feistel network whose round functions are random tables.

    The indices fill a square grid row by row, so its last row may be short. The rounds alternately rotate each grid
    row and each grid column by a random offset, modulo its own length, so no index leaves the range.
    """
    width = isqrt(count - 1) + 1
    grid_indices = torch.arange(width, device=indices.device)
    row_lengths = (count - grid_indices * width).clamp(1, width).to(indices.dtype)
    column_lengths = ((count - 1 - grid_indices) // width + 1).to(indices.dtype)
    offsets = draw_integers(key, FEISTEL_ROUND_PAIRS * 2 * width, 2**30, indices.device).to(indices.dtype)
    rows, columns = indices // width, indices % width
    for row_offsets, column_offsets in offsets.view(FEISTEL_ROUND_PAIRS, 2, width):
        columns.add_(row_offsets.index_select(0, rows)).remainder_(row_lengths.index_select(0, rows))
        rows.add_(column_offsets.index_select(0, columns)).remainder_(column_lengths.index_select(0, columns))
    return columns.add_(rows, alpha=width)


def _select_index_dtype(row_count: int) -> torch.dtype:
    return torch.int32 if row_count < 2**31 else torch.int64


@jit_inline
def _hash_counter(counter: np.uint64) -> np.uint64:
    """Return the SplitMix64 hash. Consecutive counters give independent, uniform 64-bit values."""
    z = np.uint64(counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit_inline
def _draw_index(counter: np.uint64, bound: int) -> int:
    """Return a uniform integer in [0, bound), from the top 53 bits of the hash of `counter`."""
    return int(np.int64(_hash_counter(counter) >> np.uint64(11)) * 2.0**-53 * bound)


@jit_cached
def _compute_epoch_key(seed: int, stream: int, epoch: int) -> np.uint64:
    stream_key = _hash_counter(_hash_counter(np.uint64(seed)) + np.uint64(stream))
    return _hash_counter(stream_key + np.uint64(epoch))


@jit_cached
def _fill_random_orders(orders: np.ndarray, shuffle: bool, seed: int, stream: int, first_epoch: int) -> None:
    """Fill each row of `orders` with a permutation if `shuffle`, and otherwise with a sample with replacement."""
    row_count = orders.shape[1]
    for epoch_offset in range(len(orders)):
        order = orders[epoch_offset]
        key = _compute_epoch_key(seed, stream, first_epoch + epoch_offset)
        if shuffle:  # inside-out Fisher–Yates
            for i in range(row_count):
                j = np.uint64(_draw_index(key + np.uint64(i), i + 1))
                order[i] = order[j]
                order[j] = i
        else:
            for i in range(row_count):
                order[i] = _draw_index(key + np.uint64(i), row_count)
