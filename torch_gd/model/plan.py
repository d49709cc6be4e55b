"""The sampling plan: the rows and the learning rate of each step. SGD is the case `batch_size=1`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset, RowRange, get_io_block_rows, split_range
from torch_gd.errors import ConfigError
from torch_gd.model import orders
from torch_gd.system.devices import CPU, from_host
from torch_gd.system.limits import get_limits
from torch_gd.system.threads import get_thread_count, parallel_map

T = TypeVar("T")

MAX_MERGED_ROWS = 2**20  # short epochs are merged into one plan up to this many rows
MAX_CONCURRENT_SHUFFLES = 4  # each allocates 4 bytes per row
MIN_PARALLEL_BATCH_SIZE = 512  # a batch of this size may use every thread
# A plan on a GPU needs up to 64 bytes per row. With one row per this many values of X, that is 3% of a float32 X.
VALUES_PER_GPU_PLAN_ROW = 512
MAX_GPU_PLAN_ROWS = 2**22

# A constant, or a function of (rows drawn before the step, rows in the step), two arrays that broadcast together.
LearningRate = float | Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Plan:
    """A sequence of steps. Each row of `row_indices` is split into batches, of which the last may be short."""

    block: Block
    row_indices: Tensor  # (n_epochs, n_rows) indices into `block`; -1 for a row on another rank
    batch_size: int
    steps_per_batch: int
    learning_rates: Tensor  # (n_epochs, n_batches), float64
    is_distributed: bool = False  # whether other ranks have some of the rows
    lr_multipliers: Tensor | None = None  # (k,), float64: the factor of the learning rate for each column of θ

    @property
    def n_steps(self) -> int:
        """The number of updates."""
        return self.learning_rates.numel() * self.steps_per_batch

    def iterate_batches(self) -> Iterator[tuple[Tensor, int]]:
        """Yield each batch's row indices on this rank, and its size over all ranks."""
        n_epochs, n_rows = self.row_indices.shape
        batch_sizes = [stop - start for start, stop in split_range(n_rows, self.batch_size)] * n_epochs
        indices = self.row_indices.flatten()
        local_sizes = batch_sizes
        if self.is_distributed:
            local_positions = (indices >= 0).nonzero()[:, 0]
            batch_offsets = torch.tensor([0, *batch_sizes], device=indices.device).cumsum(0)
            local_sizes = torch.searchsorted(local_positions, batch_offsets).diff().tolist()
            indices = indices[local_positions]
        return zip(indices.split(local_sizes), batch_sizes, strict=True)


def record_trajectory(steps: Iterable[Any], record_at: np.ndarray, get_theta: Callable[[], Tensor]) -> Tensor:
    """Exhaust `steps`, and return θ after each step whose 1-based number is in `record_at`, stacked."""
    initial_theta = get_theta()
    index_by_step = {step: index for index, step in enumerate(record_at.tolist())}
    trajectory = initial_theta.new_empty((len(record_at), *initial_theta.shape), dtype=torch.float64)
    for step, _ in enumerate(steps, 1):
        if step in index_by_step:
            trajectory[index_by_step[step]] = get_theta()
    return trajectory


class Planner:
    """Splits epochs into plans of at most about `max_steps` steps, which bounds the duration of a kernel call."""

    def __init__(self, dataset: Dataset, options: Options, max_steps: int) -> None:
        self.dataset = dataset
        self.sampling = options.sampling
        self.seed = options.seed
        self.max_steps = max_steps
        self.is_lr_on_host = dataset.device.type == "cpu" or callable(options.lr)  # a user's function takes floats
        self.is_streamed = dataset.is_streamed_on_any_rank()
        self.rows_per_epoch = dataset.n_samples
        if isinstance(self.sampling, list):
            self.rows_per_epoch = len(self.sampling)
            if self.is_streamed:
                raise ConfigError(
                    "sampling is a list of row indices, but the rows are streamed. "
                    "Set sampling=shuffle or sampling=sequential."
                )
            if max(self.sampling) >= dataset.n_samples:
                raise ConfigError(
                    f"sampling contains the row index {max(self.sampling)}, but the valid indices are 0 to "
                    f"{dataset.n_samples - 1}."
                )
        is_minibatch = options.method == "minibatch"
        self.batch_size = min(options.batch_size, self.rows_per_epoch) if is_minibatch else 1
        self.steps_per_batch = options.steps_per_batch if is_minibatch else 1
        self.steps_per_epoch = self._count_batches(self.rows_per_epoch) * self.steps_per_batch

    def iterate_plans(self, epochs: range, rows_drawn: int, lr: LearningRate) -> Iterator[Plan]:
        """Yield the plans of `epochs` in order. `rows_drawn` is the number of rows drawn in earlier epochs."""
        rows_per_plan = self.batch_size * max(1, self.max_steps // self.steps_per_batch)
        if self.dataset.device.type != "cpu":
            rows_per_plan = min(rows_per_plan, self._max_gpu_plan_rows)
        iterate_orders = self._iterate_streamed_orders if self.is_streamed else self._iterate_in_memory_orders
        for block, order in iterate_orders(epochs):
            build_plan = partial(self._build_plan, block, order, rows_drawn, lr)
            row_ranges = split_range(order.shape[1], rows_per_plan)
            plans = self._map_with_prefetch(build_plan, row_ranges) if callable(lr) else map(build_plan, row_ranges)
            for plan in plans:
                if self.steps_per_batch <= self.max_steps:
                    yield plan
                else:  # the steps of a single batch exceed `max_steps`
                    for start, stop in split_range(self.steps_per_batch, self.max_steps):
                        yield replace(plan, steps_per_batch=stop - start)
            rows_drawn += order.numel()

    @property
    def _has_idle_thread(self) -> bool:
        return self.dataset.device.type == "cpu" and self.batch_size < MIN_PARALLEL_BATCH_SIZE

    @property
    def _max_gpu_plan_rows(self) -> int:
        """A multiple of `batch_size` that bounds the working memory of a plan."""
        row_count = min(self.dataset.n_samples * self.dataset.n_features // VALUES_PER_GPU_PLAN_ROW, MAX_GPU_PLAN_ROWS)
        return self.batch_size * self._count_batches(max(row_count, get_limits().max_uploaded_order_rows))

    def _count_batches(self, n_rows: int) -> int:
        return (n_rows + self.batch_size - 1) // self.batch_size

    def _map_with_prefetch(self, function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
        """Map `function` over `items`. An idle thread, if there is one, computes the next result in advance."""
        return parallel_map(function, items, prefetch_count=1) if self._has_idle_thread else map(function, items)

    def _build_plan(self, block: Block, order: Tensor, rows_drawn: int, lr: LearningRate, row_range: RowRange) -> Plan:
        start, stop = row_range
        n_epochs, n_rows = order.shape
        learning_rates = self._compute_learning_rates(n_epochs, stop - start, rows_drawn + start, lr)
        row_indices = order if stop - start == n_rows else order[:, start:stop]
        is_distributed = self.dataset.shard.is_distributed
        return Plan(block, row_indices, self.batch_size, self.steps_per_batch, learning_rates, is_distributed)

    def _compute_learning_rates(self, n_epochs: int, n_rows: int, rows_drawn: int, lr: LearningRate) -> Tensor:
        """Return the learning rate of each batch, of shape (n_epochs, n_batches)."""
        device = self.dataset.device
        xp: Any = np if self.is_lr_on_host else torch  # the array namespace
        factory_kwargs = {"dtype": xp.float64, "device": "cpu" if xp is np else device}
        learning_rates = xp.empty((n_epochs, self._count_batches(n_rows)), **factory_kwargs)
        if callable(lr):
            epoch_offsets = xp.arange(rows_drawn, rows_drawn + n_epochs * n_rows, n_rows, **factory_kwargs)
            batch_offsets = xp.arange(0, n_rows, self.batch_size, **factory_kwargs)
            batch_sizes = (n_rows - batch_offsets).clip(max=self.batch_size) if self.batch_size > 1 else 1.0
            learning_rates[:] = lr(epoch_offsets[:, None] + batch_offsets, batch_sizes)
        else:
            learning_rates[:] = lr
        return from_host(learning_rates, device) if xp is np else learning_rates

    def _iterate_in_memory_orders(self, epochs: range) -> Iterator[tuple[Block, Tensor]]:
        """Yield the in-memory block with the row order of each group of epochs, or on a GPU of part of an epoch."""
        dataset, sampling = self.dataset, self.sampling
        n_samples, device = dataset.n_samples, dataset.device
        assert dataset.in_memory_block is not None

        def to_local_indices(order: Tensor) -> Tensor:
            if dataset.shard.is_distributed:
                order = order - dataset.shard.offset
                order.masked_fill_((order < 0) | (order >= dataset.n_local_samples), -1)
            return order

        def draw_order(epoch_group: range) -> Tensor:
            return to_local_indices(orders.draw_row_order(sampling, n_samples, self.seed, epoch_group, device))

        if isinstance(sampling, str) and not orders.is_drawn_on_host(n_samples, device):
            for epoch, row_range in product(epochs, split_range(n_samples, self._max_gpu_plan_rows)):
                order = orders.draw_order_slice(sampling, n_samples, self.seed, epoch, range(*row_range), device)
                yield dataset.in_memory_block, to_local_indices(order[None])
            return
        max_rows = MAX_MERGED_ROWS if device.type == "cpu" else self._max_gpu_plan_rows
        epochs_per_plan = max(1, min(self.max_steps // self.steps_per_epoch, max_rows // self.rows_per_epoch))
        epoch_groups = [epochs[start:stop] for start, stop in split_range(len(epochs), epochs_per_plan)]
        if self._has_idle_thread or device.type != "cpu":
            for order in self._map_with_prefetch(draw_order, epoch_groups):
                yield dataset.in_memory_block, order
            return
        # The steps use every thread, so the threads alternate: each draws one order, and then all take the steps.
        for start, stop in split_range(len(epoch_groups), min(get_thread_count(), MAX_CONCURRENT_SHUFFLES)):
            for order in list(parallel_map(draw_order, epoch_groups[start:stop])):
                yield dataset.in_memory_block, order

    def _iterate_streamed_orders(self, epochs: range) -> Iterator[tuple[Block, Tensor]]:
        """Yield this rank's rows of each shuffle window, with their row order."""
        dataset = self.dataset
        device = dataset.device
        for epoch in epochs:
            epoch_range = range(epoch, epoch + 1)
            for stream, window in enumerate(self._iterate_shuffle_windows(epoch_range), orders.FIRST_WINDOW_STREAM):
                row_count = sum(stop - start for start, stop in window)
                order = orders.draw_row_order(self.sampling, row_count, self.seed, epoch_range, device, stream)
                shifted = [(start - dataset.shard.offset, stop - dataset.shard.offset) for start, stop in window]
                if dataset.shard.is_distributed:
                    indices = torch.cat([torch.arange(start, stop, device=device) for start, stop in shifted])
                    is_local = (indices >= 0) & (indices < dataset.n_local_samples)
                    order = (is_local.cumsum(0) * is_local - 1)[order]
                local_ranges = [(max(start, 0), min(stop, dataset.n_local_samples)) for start, stop in shifted]
                yield dataset.gather_ranges([(start, stop) for start, stop in local_ranges if start < stop]), order

    def _iterate_shuffle_windows(self, epoch_range: range) -> Iterator[list[RowRange]]:
        """Group the shuffled I/O blocks into windows. Each but the last has a multiple of `batch_size` rows."""
        block_rows = get_io_block_rows(self.dataset.values_per_row, self.dataset.device)
        block_ranges = split_range(self.dataset.n_samples, block_rows)
        sampling = "sequential" if self.sampling == "sequential" else "shuffle"
        block_order = orders.draw_row_order(
            sampling, len(block_ranges), self.seed, epoch_range, CPU, orders.IO_BLOCK_STREAM
        )
        capacity = self.batch_size * max(1, get_limits().shuffle_window_blocks * block_rows // self.batch_size)
        window: list[RowRange] = []
        remaining_capacity = capacity
        for block_index in block_order[0].tolist():
            start, stop = block_ranges[block_index]
            while start < stop:
                row_count = min(remaining_capacity, stop - start)
                window.append((start, start + row_count))
                start += row_count
                remaining_capacity -= row_count
                if not remaining_capacity:
                    yield window
                    window = []
                    remaining_capacity = capacity
        if window:
            yield window
