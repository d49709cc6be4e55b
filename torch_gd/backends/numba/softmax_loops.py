"""Kernels for the softmax loss, whose derivative needs the predictions of all k classes of a row at once.

Dense kernels use `PackedLayout`. For sparse rows, θ is flattened from the shape (n_features + 1, k), with the
intercepts last, so that one stored entry reads k adjacent coefficients.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.pass_loops import (
    GRADIENT_TILE_ROWS,
    PARTIAL_SUM_ROWS,
    PassData,
    accumulate_tile_x4,
    predict_tile_x4,
)
from torch_gd.backends.numba.scalars import apply_weight
from torch_gd.backends.numba.simd import LANES, load, load_shifted, prefetch_vector, splat, store, sum_lanes
from torch_gd.backends.numba.sparse_loops import (
    MIN_DECAY_PRODUCT,
    PendingUpdates,
    SparseArrays,
    add_to_coef,
    advance_pending_updates,
    decay_coefficients,
    flush_pending_updates,
    get_value,
    read_coef,
)
from torch_gd.backends.numba.sparse_loops import record_state as record_sparse_state
from torch_gd.backends.numba.step_loops import (
    DenseArrays,
    PlanArrays,
    Recording,
    StateArrays,
    get_batch,
    is_recorded_step,
    record_state,
    update_vector,
)
from torch_gd.system.jit import jit_cached, jit_inline

PREFETCH_DISTANCE = 4  # in rows


@jit_inline
def _differentiate_row(z: ndarray, label: Any, factor: Any) -> float:
    """Replace the predictions `z` by `factor` times softmax(z) − onehot(label), and return the loss."""
    maximum = z[0]
    for k in range(len(z)):
        maximum = max(maximum, z[k])
    index = np.uint64(label)
    margin = np.float64(maximum) - z[index]
    total = z.dtype.type(0)
    for k in range(len(z)):
        z[k] = np.exp(z[k] - maximum)
        total += z[k]
    for k in range(len(z)):
        z[k] *= factor / total
    z[index] -= factor
    return np.log(np.float64(total)) + margin


@jit_cached
def differentiate_predictions(predictions: ndarray, y: ndarray, weight: ndarray, sums: ndarray, k: int) -> None:
    """Like `pass_loops.differentiate_predictions`. Each `k` adjacent columns belong to one θ."""
    one = predictions.dtype.type(1)
    for first in range(0, predictions.shape[1], k):
        loss_sum = 0.0
        for i in range(len(predictions)):
            row_weight = apply_weight(one, weight, i)
            loss_sum += row_weight * _differentiate_row(predictions[i, first : first + k], y[i, 0], row_weight)
        for column in range(first, first + k):
            sums[column] += loss_sum / k


@jit_cached
def sum_dense_gradient(
    data: PassData, shift: ndarray, thetas: ndarray, sums: ndarray, partial_sums: ndarray, buffer: ndarray, z: ndarray
) -> None:
    """Like `pass_loops.sum_gradient_x4`, for `thetas` padded to a multiple of four. `z` is a buffer of shape (k,)."""
    X, y, weight = data
    for start in range(0, len(X), PARTIAL_SUM_ROWS):
        loss_sum = 0.0
        for first_row in range(start, min(start + PARTIAL_SUM_ROWS, len(X)), GRADIENT_TILE_ROWS):
            row_count = min(GRADIENT_TILE_ROWS, len(X) - first_row)
            for k in range(0, len(thetas), 4):
                predict_tile_x4(X, first_row, row_count, shift, thetas[k:], buffer[k:])
            for m in range(row_count):
                for k in range(len(z)):
                    z[k] = buffer[k, m]
                row_weight = apply_weight(z.dtype.type(1), weight, first_row + m)
                loss_sum += row_weight * _differentiate_row(z, y[first_row + m, 0], row_weight)
                for k in range(len(z)):
                    buffer[k, m] = z[k]
            for k in range(0, len(thetas), 4):
                accumulate_tile_x4(X, first_row, row_count, shift, buffer[k:], partial_sums[k:])
        for k in range(len(z)):
            sums[k, len(shift)] += loss_sum / len(z)
            for j in range(len(shift)):
                sums[k, j] += partial_sums[k, j]
                partial_sums[k, j] = 0


@jit_cached
def run_dense_steps(
    data: DenseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    gradient: ndarray,
    z: ndarray,
    derivatives: ndarray,
) -> None:
    """Run a plan. The zeroed scratch buffers have the shapes (k, width), (1, width) and (k,)."""
    n_classes, width = state.theta.shape
    dtype = z.dtype.type
    step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            start, stop, loss_scale, lr, penalty_scale = get_batch(plan, epoch, batch)
            for _ in range(plan.steps_per_batch):
                for position in range(start, stop):
                    row = plan.row_indices[position]
                    prefetch_row = plan.row_indices[min(position + PREFETCH_DISTANCE, len(plan.row_indices) - 1)]
                    for j in range(0, width, LANES):
                        prefetch_vector(data.X, prefetch_row * data.X.shape[1] + j)
                        store(z, j, load_shifted(data.X, (row,), j, data.shift, False)[0] * load(data.scale, j))
                    for k in range(n_classes):
                        dot = splat(dtype(0))
                        for j in range(0, width, LANES):
                            dot = dot + load(z, j) * load(state.theta, k * width + j)
                        derivatives[k] = sum_lanes(dot)
                    _differentiate_row(derivatives, data.y[row, 0], apply_weight(loss_scale, data.weight, row))
                    for k in range(n_classes):
                        for j in range(0, width, LANES):
                            sums = load(gradient, k * width + j) + splat(derivatives[k]) * load(z, j)
                            if position == stop - 1:  # the batch is complete
                                update_vector(state, k * width, j, sums, dtype(lr), penalty_scale)
                                sums = splat(dtype(0))
                            store(gradient, k * width + j, sums)
                step += 1
                if is_recorded_step(recording, record_count, step):
                    record_state(recording, record_count, state)
                    record_count += 1


@jit_inline
def _get_entry(data: SparseArrays, row: Any, index: int) -> tuple[Any, Any]:
    """Return the column and the value of a row's stored entry. Its dense columns come first."""
    dense_count = len(data.dense_columns)
    if index < dense_count:
        return np.int64(data.dense_columns[index]), data.dense_values[row, index]
    entry = np.int64(data.indptr[row]) + index - dense_count
    return np.int64(data.indices[entry]), data.dense_values.dtype.type(get_value(data, entry))


@jit_inline
def _count_entries(data: SparseArrays, row: Any) -> Any:
    return len(data.dense_columns) + np.int64(data.indptr[row + 1] - data.indptr[row])


@jit_cached
def sum_sparse_gradient(data: SparseArrays, dense_shift: ndarray, theta: ndarray, sums: ndarray, z: ndarray) -> float:
    """Like `sparse_loops.sum_gradient`, for `theta` and `sums` of shape (n_features + 1, k). `z` is a buffer."""
    loss_sum = 0.0
    for i in range(len(data.y)):
        for k in range(len(z)):
            z[k] = theta[-1, k]
        for index in range(_count_entries(data, i)):
            column, value = _get_entry(data, i, index)
            shifted = value - (dense_shift[index] if index < len(dense_shift) else 0)
            for k in range(len(z)):
                z[k] += shifted * theta[column, k]
        row_weight = apply_weight(z.dtype.type(1), data.weight, i)
        loss_sum += row_weight * _differentiate_row(z, data.y[i, 0], row_weight)
        if len(sums):
            for k in range(len(z)):
                sums[-1, k] += z[k]
            for index in range(_count_entries(data, i)):
                column, value = _get_entry(data, i, index)
                shifted = value - (dense_shift[index] if index < len(dense_shift) else 0)
                for k in range(len(z)):
                    sums[column, k] += shifted * z[k]
    return loss_sum


@jit_cached
def run_sparse_steps(
    data: SparseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    has_intercept: bool,
    derivatives: ndarray,
    pending: PendingUpdates,
) -> None:
    """Like `sparse_loops.run_lazy_steps`, with `derivatives` of shape (batch_size, k).

    The intercepts are coefficients without a penalty, and θ ends with one unused entry.
    """
    dtype = state.theta.dtype.type
    n_classes = derivatives.shape[1]
    first_intercept = len(state.theta) - 1 - n_classes
    step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            start, stop, loss_scale, lr, penalty_scale = get_batch(plan, epoch, batch)
            for _ in range(plan.steps_per_batch):
                for position in range(start, stop):
                    i, z = plan.row_indices[position], derivatives[position - start]
                    for k in range(n_classes):
                        z[k] = state.theta[first_intercept + k]
                    for index in range(_count_entries(data, i)):
                        column, value = _get_entry(data, i, index)
                        for k in range(n_classes):
                            z[k] += value * read_coef(state, pending, column * n_classes + k)
                    _differentiate_row(z, data.y[i, 0], apply_weight(-dtype(lr) * loss_scale, data.weight, i))
                decay_coefficients(pending, lr * penalty_scale)
                for position in range(start, stop):
                    i, changes = plan.row_indices[position], derivatives[position - start]
                    for k in range(n_classes * has_intercept):
                        add_to_coef(state, pending, first_intercept + k, changes[k])
                    for index in range(_count_entries(data, i)):
                        column, value = _get_entry(data, i, index)
                        for k in range(n_classes):
                            add_to_coef(state, pending, column * n_classes + k, changes[k] * dtype(value))
                advance_pending_updates(state, pending, lr * penalty_scale)
                step += 1
                is_recorded = is_recorded_step(recording, record_count, step)
                if is_recorded or pending.decay_product[-1] < MIN_DECAY_PRODUCT:
                    flush_pending_updates(state, pending)
                if is_recorded:
                    record_sparse_state(recording, record_count, state)
                    record_count += 1
    flush_pending_updates(state, pending)
