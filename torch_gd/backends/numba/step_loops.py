"""Kernels for SGD and mini-batch steps over dense rows. θ, `shift`, `scale` and the sums use `PackedLayout`.

A disabled option is an empty array, so one compilation per loss serves every combination of options. Column k of θ
uses the learning rate times `lr_multipliers[k]`, and each row is read from memory once for all columns.

Indices are cast to `np.uint64` to remove Numba's check for negative indices.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.atomics import compare_and_increment, store_release, wait_until_reached
from torch_gd.backends.numba.formulas import compute_derivative
from torch_gd.backends.numba.scalars import apply_weight
from torch_gd.backends.numba.simd import (
    HAS_AVX512,
    LANES,
    clip_lanes,
    load,
    load_shifted,
    prefetch_element,
    prefetch_vector,
    promote_to_float64,
    splat,
    store,
    sum_lanes,
    sum_lanes_x4,
)
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Problem
from torch_gd.system.jit import jit_cached, jit_inline

COUNTER_STRIDE = 16  # between shared counters, to avoid false sharing
PREFETCH_BYTES = 12_000  # of shuffled rows in flight
MAX_PREFETCH_ROWS = 150 if HAS_AVX512 else 18  # on Zen 3, a longer distance makes narrow rows 10% slower
ROW_OVERHEAD_BYTES = 80  # a row's target, and the rest of its last cache line

Quad = tuple[Any, Any, Any, Any]  # one value for each of four rows, which share each load and store of θ


class DenseArrays(NamedTuple):
    """The data of a step kernel. The features are z = (x − shift)·scale."""

    X: ndarray
    y: ndarray
    weight: ndarray
    shift: ndarray
    scale: ndarray


class PlanArrays(NamedTuple):
    """A `Plan` as a kernel argument. Each epoch is `epoch_length` consecutive entries of `row_indices`."""

    row_indices: ndarray
    learning_rates: ndarray  # (epochs, batches)
    epoch_length: int
    batch_size: int
    steps_per_batch: int
    loss_scales: ndarray  # for a full batch, and for an epoch's last batch
    penalty_scales: ndarray  # likewise


class StateArrays(NamedTuple):
    """An `Iterate` and the penalty strengths, as a kernel argument."""

    theta: ndarray
    velocity: ndarray
    theta_sum: ndarray
    l1: ndarray
    l2: ndarray
    momentum: float
    nesterov: bool


class Recording(NamedTuple):
    """The steps to record, counted from 1, and the output buffer for `Iterate.recorded` after each of them."""

    steps: ndarray
    thetas: ndarray


class ThreadGroup(NamedTuple):
    """One thread's view of the threads that sum a batch. The chunks of a batch do not depend on the thread count."""

    chunk_gradients: ndarray  # (chunk_count, k, width), where chunk_count is a power of two
    counters: ndarray  # the completed steps; then for each chunk, how often it was claimed and how often finished
    first_chunk: int  # this thread's chunks are `range(first_chunk, stop_chunk)`
    stop_chunk: int


def convert_plan(problem: Problem, plan: Plan, dtype: Any) -> PlanArrays:
    """Return `plan` as the argument of a kernel that computes in `dtype`."""
    epoch_length = plan.row_indices.shape[1]
    batch_sizes = plan.batch_size, epoch_length % plan.batch_size or plan.batch_size
    return PlanArrays(
        plan.row_indices.numpy().ravel(),
        plan.learning_rates.numpy(),
        epoch_length,
        plan.batch_size,
        plan.steps_per_batch,
        np.array([problem.get_batch_scale(batch_size) for batch_size in batch_sizes], dtype),
        np.array([problem.get_penalty_scale(batch_size) for batch_size in batch_sizes], dtype),
    )


@jit_inline
def get_batch(plan: PlanArrays, epoch: int, batch: int) -> Any:
    """Return a batch's start and stop in `row_indices`, its loss scale, its learning rate and its penalty scale."""
    start = epoch * plan.epoch_length + batch * plan.batch_size
    stop = min(start + plan.batch_size, (epoch + 1) * plan.epoch_length)
    is_short = np.uint64(stop - start < plan.batch_size)
    return start, stop, plan.loss_scales[is_short], plan.learning_rates[epoch, batch], plan.penalty_scales[is_short]


@jit_inline
def is_recorded_step(recording: Recording, record_count: int, step: int) -> bool:
    """Return whether `step` is the next one to record, after `record_count` earlier records."""
    return record_count < len(recording.steps) and step == recording.steps[np.uint64(record_count)]


@jit_inline
def record_state(recording: Recording, index: int, state: StateArrays) -> None:
    """Copy `Iterate.recorded` to row `index` of the recording."""
    thetas = recording.thetas
    for k in range(thetas.shape[1]):
        for j in range(thetas.shape[2]):
            thetas[index, k, j] = state.theta_sum[k, j] if len(state.theta_sum) else state.theta[k, j]


@jit_inline
def _get_prefetch_distance(X: ndarray) -> int:
    """Return the distance in rows. Shuffled access is bound by memory latency."""
    return max(4, min(MAX_PREFETCH_ROWS, PREFETCH_BYTES // (X.shape[1] * X.itemsize + ROW_OVERHEAD_BYTES)))


@jit_inline
def _prefetch_targets_and_row_ends(data: DenseArrays, rows: Quad) -> None:
    for i in rows:
        prefetch_element(data.y, i * data.y.shape[1])
        # A masked load waits even for a cache line whose lanes are all masked.
        prefetch_element(data.X, i * data.X.shape[1] + len(data.shift) - 1)
        if len(data.weight):
            prefetch_element(data.weight, i)


@jit_inline
def _get_row(row_indices: ndarray, position: int, stop: int) -> int:
    """Return `row_indices[position]`, with `position` clamped to below `stop`."""
    return row_indices[np.uint64(min(position, stop - 1))]


@jit_inline
def _get_four_rows(row_indices: ndarray, position: int, stop: int) -> Quad:
    return (
        _get_row(row_indices, position, stop),
        _get_row(row_indices, position + 1, stop),
        _get_row(row_indices, position + 2, stop),
        _get_row(row_indices, position + 3, stop),
    )


@jit_inline
def _compute_row_derivative(loss: Any, data: DenseArrays, row: int, column: int, prediction: Any, scale: Any) -> Any:
    """Return scale·w·loss′, the factor of `row` in the gradient of one `column` of θ."""
    target = data.y[np.uint64(row), np.uint64(min(column, data.y.shape[1] - 1))]
    return apply_weight(scale * compute_derivative(loss, prediction, target), data.weight, row)


@jit_inline
def update_vector(state: StateArrays, column_offset: int, j: int, gradient: Any, lr: Any, penalty_scale: Any) -> None:
    """Apply the l2 gradient and `reference.apply_update` to the vector at `j` of one column of θ."""
    offset = column_offset + j
    theta = load(state.theta, offset)
    if len(state.l2):
        gradient = gradient + splat(penalty_scale) * load(state.l2, offset) * theta
    if state.momentum:
        velocity = splat(state.momentum) * load(state.velocity, offset) + gradient
        store(state.velocity, offset, velocity)
        gradient = gradient + splat(state.momentum) * velocity if state.nesterov else velocity
    theta = theta - splat(lr) * gradient
    if len(state.l1):
        theta = theta - clip_lanes(theta, splat(lr * penalty_scale) * load(state.l1, offset))
    store(state.theta, offset, theta)
    if len(state.theta_sum):
        store(state.theta_sum, offset, load(state.theta_sum, offset) + promote_to_float64(theta))


@jit_cached
def run_sgd_steps(
    loss: Any,
    data: DenseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    lr_multipliers: ndarray,
    z: ndarray,
) -> None:
    """Run a plan with one row per batch. `z` is a scratch buffer for the standardized row."""
    row_indices = plan.row_indices
    n_columns, width = state.theta.shape
    dtype = z.dtype.type
    loss_scale, penalty_scale = plan.loss_scales[0], plan.penalty_scales[0]
    prefetch_distance = _get_prefetch_distance(data.X)
    has_options = state.momentum != 0 or len(state.l1) + len(state.l2) + len(state.theta_sum) > 0
    position = step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            row = row_indices[np.uint64(position)]
            prefetch_position = position + prefetch_distance
            prefetch_offset = _get_row(row_indices, prefetch_position, len(row_indices)) * data.X.shape[1]
            if position % 4 == 0:  # the TLB misses of adjacent prefetches overlap
                _prefetch_targets_and_row_ends(data, _get_four_rows(row_indices, prefetch_position, len(row_indices)))
            for _ in range(plan.steps_per_batch):
                for k in range(n_columns):
                    dot = splat(dtype(0))
                    for j in range(0, width, LANES):
                        prefetch_vector(data.X, prefetch_offset + j // 2)  # the update prefetches the second half
                        x = load_shifted(data.X, (row,), j, data.shift, False)[0] * load(data.scale, j)
                        store(z, j, x)
                        dot = dot + x * load(state.theta, k * width + j)
                    derivative = _compute_row_derivative(loss, data, row, k, sum_lanes(dot), loss_scale)
                    lr = dtype(plan.learning_rates[epoch, batch] * lr_multipliers[k])
                    if has_options:
                        for j in range(0, width, LANES):
                            prefetch_vector(data.X, prefetch_offset + (width + j) // 2)
                            update_vector(state, k * width, j, splat(derivative) * load(z, j), lr, penalty_scale)
                    else:  # the same update, without four branches per vector
                        factor = splat(lr * derivative)
                        for j in range(0, width, LANES):
                            prefetch_vector(data.X, prefetch_offset + (width + j) // 2)
                            store(state.theta, k * width + j, load(state.theta, k * width + j) - factor * load(z, j))
                step += 1
                if is_recorded_step(recording, record_count, step):
                    record_state(recording, record_count, state)
                    record_count += 1
            position += 1


@jit_cached
def run_minibatch_steps(
    loss: Any,
    data: DenseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    lr_multipliers: ndarray,
    group: ThreadGroup,
) -> None:
    """Run a plan with several rows per batch, as one thread of `group`.

    The thread with chunk 0 is the leader, which updates θ. It also takes every chunk that no other thread has
    claimed, so a thread that starts late or never delays no step.
    """
    gradients, counters = group.chunk_gradients, group.counters
    chunk_count, n_columns, width = gradients.shape
    dtype = gradients.dtype.type
    batch_size = plan.batch_size
    is_leader = group.first_chunk == 0
    log2_chunk_count = int(np.log2(chunk_count))  # a division would cost 10% of a small step
    local_stop = batch_size * group.stop_chunk // chunk_count
    skipped_rows = batch_size - local_stop + batch_size * group.first_chunk // chunk_count
    step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            start, stop, loss_scale, lr, penalty_scale = get_batch(plan, epoch, batch)
            skipped = start + local_stop, skipped_rows
            for _ in range(plan.steps_per_batch):
                wait_until_reached(counters, 0, step)
                for chunk in range(group.first_chunk, chunk_count if is_leader else group.stop_chunk):
                    if chunk_count == 1 or compare_and_increment(counters, (2 * chunk + 1) * COUNTER_STRIDE, step):
                        chunk_start = start + (batch_size * chunk >> log2_chunk_count)
                        chunk_stop = min(start + (batch_size * (chunk + 1) >> log2_chunk_count), stop)
                        bounds = chunk_start, chunk_stop
                        compute_batch_gradient(
                            loss, data, plan.row_indices, bounds, skipped, state.theta, loss_scale, gradients[chunk]
                        )
                        store_release(counters, (2 * chunk + 2) * COUNTER_STRIDE, step + 1)
                step += 1
                if not is_leader:
                    continue
                for chunk in range(chunk_count):
                    wait_until_reached(counters, (2 * chunk + 2) * COUNTER_STRIDE, step)
                for k in range(n_columns):
                    for j in range(0, width, LANES):
                        gradient = load(gradients, k * width + j)
                        for chunk in range(1, chunk_count):
                            gradient = gradient + load(gradients, (chunk * n_columns + k) * width + j)
                        update_vector(state, k * width, j, gradient, dtype(lr * lr_multipliers[k]), penalty_scale)
                if is_recorded_step(recording, record_count, step):
                    record_state(recording, record_count, state)
                    record_count += 1
                store_release(counters, 0, step)


@jit_inline
def _load_features(data: DenseArrays, rows: Quad, j: int) -> Quad:
    """Return the vector of z at column `j`, for each of `rows`."""
    x = load_shifted(data.X, rows, j, data.shift, False)
    scale = load(data.scale, j)
    return x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale


@jit_inline
def _predict_rows(data: DenseArrays, rows: Quad, prefetch_rows: Quad, theta: ndarray, column_offset: int) -> Quad:
    """Return the predictions of one column of θ, and prefetch the first two of `prefetch_rows`."""
    a = b = c = d = splat(theta.dtype.type(0))
    for j in range(0, len(data.shift), LANES):
        prefetch_vector(data.X, prefetch_rows[0] * data.X.shape[1] + j)
        prefetch_vector(data.X, prefetch_rows[1] * data.X.shape[1] + j)
        z = _load_features(data, rows, j)
        coef = load(theta, column_offset + j)
        a, b, c, d = a + z[0] * coef, b + z[1] * coef, c + z[2] * coef, d + z[3] * coef
    return sum_lanes_x4(a, b, c, d)


@jit_inline
def _accumulate_rows(
    data: DenseArrays, rows: Quad, prefetch_rows: Quad, factors: Quad, out: ndarray, column_offset: int
) -> None:
    """Add `factors @ z[rows]` to one column of `out`, and prefetch the last two of `prefetch_rows`."""
    a, b, c, d = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
    for j in range(0, len(data.shift), LANES):
        prefetch_vector(data.X, prefetch_rows[2] * data.X.shape[1] + j)
        prefetch_vector(data.X, prefetch_rows[3] * data.X.shape[1] + j)
        z = _load_features(data, rows, j)
        store(out, column_offset + j, load(out, column_offset + j) + a * z[0] + b * z[1] + c * z[2] + d * z[3])


@jit_inline
def _keep_first(values: Quad, count: int) -> Quad:
    """Return `values` with 0 from the index `count` on, where `count` is at least 1."""
    zero = type(values[0])(0)
    return (
        values[0],
        values[1] if count > 1 else zero,
        values[2] if count > 2 else zero,
        values[3] if count > 3 else zero,
    )


@jit_cached
def compute_batch_gradient(
    loss: Any,
    data: DenseArrays,
    row_indices: ndarray,
    bounds: tuple[int, int],
    skipped: tuple[int, int],
    theta: ndarray,
    loss_scale: float,
    out: ndarray,
) -> None:
    """Set `out` to loss_scale·Σ w·loss′·z over the range `bounds` of `row_indices`.

    `skipped` is the position and the count of the following rows that other threads read. Prefetching skips them.
    """
    start, stop = bounds
    skipped_start, skipped_rows = skipped
    n_columns, width = theta.shape
    prefetch_distance = _get_prefetch_distance(data.X)
    for j in range(0, n_columns * width, LANES):
        store(out, j, splat(out.dtype.type(0)))
    for position in range(start, stop, 4):
        rows = _get_four_rows(row_indices, position, stop)
        prefetch_position = position + prefetch_distance
        if prefetch_position >= skipped_start:
            prefetch_position += skipped_rows
        prefetch_rows = _get_four_rows(row_indices, prefetch_position, len(row_indices))
        _prefetch_targets_and_row_ends(data, prefetch_rows)
        for k in range(n_columns):
            predictions = _predict_rows(data, rows, prefetch_rows, theta, k * width)
            derivatives = (
                _compute_row_derivative(loss, data, rows[0], k, predictions[0], loss_scale),
                _compute_row_derivative(loss, data, rows[1], k, predictions[1], loss_scale),
                _compute_row_derivative(loss, data, rows[2], k, predictions[2], loss_scale),
                _compute_row_derivative(loss, data, rows[3], k, predictions[3], loss_scale),
            )
            _accumulate_rows(data, rows, prefetch_rows, _keep_first(derivatives, stop - position), out, k * width)
