"""Kernels for passes and steps over sparse rows. θ is one column: the coefficients, and then the intercept."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.formulas import compute_derivative, compute_loss
from torch_gd.backends.numba.scalars import apply_momentum, apply_weight, soft_threshold
from torch_gd.backends.numba.simd import CACHE_LINE_BYTES, LANES, load, prefetch_element, splat, store
from torch_gd.backends.numba.step_loops import PlanArrays, Recording, StateArrays, get_batch, is_recorded_step
from torch_gd.system.jit import jit_cached, jit_inline

PREFETCH_DISTANCE = 8  # in rows
# A wide θ exceeds the L2 cache, so the coefficients of later entries are prefetched too.
COEF_PREFETCH_ENTRIES = 48  # in a pass
COEF_PREFETCH_ROWS = 2  # in steps
MIN_DECAY_PRODUCT = 1e-4  # dividing θ by a smaller product would lose significant digits of `theta_sum`


class SparseArrays(NamedTuple):
    """The arrays of a `SparseMatrix`, y and the weights. `values` and `weight` are empty if all entries are 1."""

    dense_values: ndarray
    dense_columns: ndarray
    indptr: ndarray
    indices: ndarray
    values: ndarray
    y: ndarray
    weight: ndarray
    target_index: int


class PendingUpdates(NamedTuple):
    """The deferred penalty and averaging updates. Coefficients with the same l2 strength form a group.

    A coefficient is stored divided by its group's `decay_product`. Its sum over all steps is `theta_sum` plus the
    stored value times `decay_product_sum`. Soft thresholds are additive, so a coefficient applies them when it is read.
    """

    group_indices: ndarray  # per coefficient; empty if there is only one group
    l2: ndarray  # per group, in ascending order
    decay_product: ndarray  # per group: the product of 1 − lr·l2 over the steps since the last flush
    decay_product_sum: ndarray  # per group: the sum of those products
    threshold: ndarray  # per group: the sum of lr / decay_product
    applied_threshold: ndarray  # per coefficient: the part of `threshold` that it already reflects


@jit_inline
def get_value(data: SparseArrays, entry: Any) -> Any:
    """Return the value of a stored entry."""
    return data.values[entry] if len(data.values) else data.values.dtype.type(1)


@jit_inline
def _get_prefetch_column(data: SparseArrays, entry: Any, offset: Any = COEF_PREFETCH_ENTRIES) -> Any:
    """Return the column of the entry at `entry + offset`, or of the last entry."""
    return np.int64(data.indices[min(entry + np.uint64(offset), np.uint64(len(data.indices) - 1))])


@jit_inline
def _compute_row_derivative(loss: Any, data: SparseArrays, row: Any, prediction: Any) -> Any:
    """Return w·loss′ of one row."""
    return apply_weight(compute_derivative(loss, prediction, data.y[row, data.target_index]), data.weight, row)


@jit_cached
def sum_gradient(loss: Any, data: SparseArrays, dense_shift: ndarray, theta: ndarray, sums: ndarray) -> float:
    """Return Σ w·loss, and add Σ w·loss′·x to `sums` unless it is empty. Only the dense columns are shifted."""
    loss_sum = 0.0
    for i in range(len(data.y)):
        prediction = theta[-1]
        for m in range(len(dense_shift)):
            prediction += (data.dense_values[i, m] - dense_shift[m]) * theta[data.dense_columns[m]]
        for entry in range(data.indptr[i], data.indptr[i + 1]):
            prefetch_column = _get_prefetch_column(data, entry)
            prefetch_element(theta, prefetch_column)
            if len(sums):
                prefetch_element(sums, prefetch_column)
            prediction += get_value(data, entry) * theta[data.indices[entry]]
        loss_sum += apply_weight(compute_loss(loss, prediction, data.y[i, data.target_index]), data.weight, i)
        if len(sums):
            derivative = _compute_row_derivative(loss, data, i, prediction)
            sums[-1] += derivative
            for m in range(len(dense_shift)):
                sums[data.dense_columns[m]] += derivative * (data.dense_values[i, m] - dense_shift[m])
            for entry in range(data.indptr[i], data.indptr[i + 1]):
                sums[data.indices[entry]] += derivative * get_value(data, entry)
    return loss_sum


@jit_cached
def sum_losses(
    loss: Any, data: SparseArrays, dense_shift: ndarray, thetas: ndarray, sums: ndarray, predictions: ndarray
) -> None:
    """Add Σ w·loss of column k of `thetas`, which has shape (n_features + 1, LANES), to `sums[k]`.

    Column k belongs to target `(target_index + k) % n_targets`. `predictions` is a scratch buffer of `LANES` values.
    """
    dtype = thetas.dtype.type
    for i in range(len(data.y)):
        vector = load(thetas, thetas.size - LANES)
        for m in range(len(dense_shift)):
            value = dtype(data.dense_values[i, m] - dense_shift[m])
            vector = vector + splat(value) * load(thetas, np.int64(data.dense_columns[m]) * LANES)
        for entry in range(data.indptr[i], data.indptr[i + 1]):
            prefetch_element(thetas, _get_prefetch_column(data, entry) * LANES)
            vector = vector + splat(dtype(get_value(data, entry))) * load(thetas, np.int64(data.indices[entry]) * LANES)
        store(predictions, 0, vector)
        target = data.target_index
        for k in range(len(sums)):
            sums[k] += apply_weight(compute_loss(loss, predictions[k], data.y[i, target]), data.weight, i)
            target = target + 1 if target + 1 < data.y.shape[1] else 0


@jit_inline
def _accumulate_moments(sums: ndarray, j: Any, z: float, weight: float) -> None:
    sums[j, 0] += weight
    sums[j, 1] += weight * z
    sums[j, 2] += weight * z * z


@jit_cached
def sum_moments(data: SparseArrays, scaling: ndarray, sums: ndarray) -> None:
    """Add Σw, Σwz and Σwz² over the stored entries of column j to `sums[j]`, for z = (x − shift)·scale.

    `scaling[j]` is the shift and the scale of column j, which then share a cache line.
    """
    for i in range(len(data.y)):
        weight = apply_weight(1.0, data.weight, i)
        for m in range(len(data.dense_columns)):
            j = data.dense_columns[m]
            _accumulate_moments(sums, j, (data.dense_values[i, m] - scaling[j, 0]) * scaling[j, 1], weight)
        for entry in range(data.indptr[i], data.indptr[i + 1]):
            prefetch_column = _get_prefetch_column(data, entry)
            prefetch_element(scaling, 2 * prefetch_column)
            prefetch_element(sums, 3 * prefetch_column + 1)
            column = data.indices[entry]
            z = (get_value(data, entry) - scaling[column, 0]) * scaling[column, 1]
            _accumulate_moments(sums, column, z, weight)


@jit_inline
def _prefetch_row(data: SparseArrays, row_indices: ndarray, position: int) -> None:
    """Prefetch a later row. Its entries depend on `indptr`, which is prefetched at twice the distance."""
    last = len(row_indices) - 1
    stride = CACHE_LINE_BYTES // data.values.itemsize
    dense_count = data.dense_values.shape[1]
    prefetch_element(data.indptr, row_indices[min(position + 2 * PREFETCH_DISTANCE, last)])
    row = row_indices[min(position + PREFETCH_DISTANCE, last)]
    prefetch_element(data.y, row * data.y.shape[1])
    if len(data.weight):
        prefetch_element(data.weight, row)
    for offset in range(row * dense_count, (row + 1) * dense_count, stride):
        prefetch_element(data.dense_values, offset)
    for offset in range(np.int64(data.indptr[row]), np.int64(data.indptr[row + 1]) + stride - 1, stride):
        prefetch_element(data.indices, offset)
        if len(data.values):
            prefetch_element(data.values, offset)


@jit_inline
def _get_group(pending: PendingUpdates, j: Any) -> Any:
    return pending.group_indices[j] if len(pending.group_indices) else np.uint16(0)


@jit_inline
def read_coef(state: StateArrays, pending: PendingUpdates, j: Any) -> Any:
    """Apply the pending soft threshold to coefficient `j`, and return its current value."""
    group = _get_group(pending, j)
    if len(state.l1):
        threshold = pending.threshold[group] - pending.applied_threshold[j]
        state.theta[j] = soft_threshold(np.float64(state.theta[j]), state.l1[j] * threshold)
        pending.applied_threshold[j] = pending.threshold[group]
    return state.theta[j] * state.theta.dtype.type(pending.decay_product[group])


@jit_inline
def add_to_coef(state: StateArrays, pending: PendingUpdates, j: Any, change: Any) -> None:
    """Add `change` to the current value of coefficient `j`."""
    group = _get_group(pending, j)
    if len(state.l2):
        change /= type(change)(pending.decay_product[group])
    previous = state.theta[j]
    state.theta[j] = previous + change
    if len(state.theta_sum):
        state.theta_sum[j] -= (np.float64(state.theta[j]) - previous) * pending.decay_product_sum[group]


@jit_inline
def decay_coefficients(pending: PendingUpdates, penalty_lr: float) -> None:
    """Apply the l2 gradient of one step to every coefficient."""
    for group in range(len(pending.l2)):
        pending.decay_product[group] *= 1 - penalty_lr * pending.l2[group]


@jit_inline
def advance_pending_updates(state: StateArrays, pending: PendingUpdates, penalty_lr: float) -> None:
    """Complete one step for every coefficient: its soft threshold, and its term of the average."""
    for group in range(len(pending.l2)):
        pending.decay_product_sum[group] += pending.decay_product[group]
        if len(state.l1):
            pending.threshold[group] += penalty_lr / pending.decay_product[group]


@jit_cached
def flush_pending_updates(state: StateArrays, pending: PendingUpdates) -> None:
    """Apply every deferred update, so that `state` holds the current values."""
    for j in range(len(state.theta) - 1):
        if len(state.theta_sum):
            state.theta_sum[j] += state.theta[j] * pending.decay_product_sum[_get_group(pending, j)]
        state.theta[j] = read_coef(state, pending, j)
    for j in range(len(pending.applied_threshold)):
        pending.applied_threshold[j] = 0
    for group in range(len(pending.l2)):
        pending.decay_product[group] = 1.0
        pending.decay_product_sum[group] = 0.0
        pending.threshold[group] = 0.0


@jit_inline
def record_state(recording: Recording, index: int, state: StateArrays) -> None:
    """Copy `Iterate.recorded` to row `index` of the recording."""
    for j in range(len(state.theta)):
        recording.thetas[index, j] = state.theta_sum[j] if len(state.theta_sum) else state.theta[j]


@jit_cached
def run_lazy_steps(
    loss: Any,
    data: SparseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    has_intercept: bool,
    derivatives: ndarray,
    pending: PendingUpdates,
) -> None:
    """Run steps that access only the coefficients of their rows' stored entries.

    `derivatives` is a scratch buffer of shape (batch_size,).
    """
    theta = state.theta
    dtype = theta.dtype.type
    has_pending_updates = len(state.l1) + len(state.l2) + len(state.theta_sum) > 0
    step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            start, stop, loss_scale, lr, penalty_scale = get_batch(plan, epoch, batch)
            for _ in range(plan.steps_per_batch):
                for position in range(start, stop):
                    _prefetch_row(data, plan.row_indices, position)
                    i = plan.row_indices[position]
                    prediction = theta[-1]
                    for m in range(len(data.dense_columns)):
                        prediction += data.dense_values[i, m] * read_coef(state, pending, data.dense_columns[m])
                    prefetch_row = plan.row_indices[min(position + COEF_PREFETCH_ROWS, len(plan.row_indices) - 1)]
                    prefetch_offset = data.indptr[prefetch_row] - data.indptr[i]  # modulo 2⁶⁴
                    if has_pending_updates:
                        for entry in range(data.indptr[i], data.indptr[i + 1]):
                            prefetch_element(theta, _get_prefetch_column(data, entry, prefetch_offset))
                            prediction += get_value(data, entry) * read_coef(state, pending, data.indices[entry])
                    else:  # the same, without several branches per entry
                        for entry in range(data.indptr[i], data.indptr[i + 1]):
                            prefetch_element(theta, _get_prefetch_column(data, entry, prefetch_offset))
                            prediction += get_value(data, entry) * theta[data.indices[entry]]
                    derivatives[position - start] = loss_scale * _compute_row_derivative(loss, data, i, prediction)
                decay_coefficients(pending, lr * penalty_scale)
                for position in range(start, stop):
                    i = plan.row_indices[position]
                    factor = -dtype(lr) * derivatives[position - start]
                    if has_intercept:
                        theta[-1] += factor
                    for m in range(len(data.dense_columns)):
                        add_to_coef(state, pending, data.dense_columns[m], factor * dtype(data.dense_values[i, m]))
                    if has_pending_updates:
                        for entry in range(data.indptr[i], data.indptr[i + 1]):
                            add_to_coef(state, pending, data.indices[entry], factor * dtype(get_value(data, entry)))
                    else:
                        for entry in range(data.indptr[i], data.indptr[i + 1]):
                            theta[data.indices[entry]] += factor * dtype(get_value(data, entry))
                advance_pending_updates(state, pending, lr * penalty_scale)
                if len(state.theta_sum):
                    state.theta_sum[-1] += theta[-1]
                step += 1
                is_recorded = is_recorded_step(recording, record_count, step)
                if is_recorded or pending.decay_product[-1] < MIN_DECAY_PRODUCT:
                    flush_pending_updates(state, pending)
                if is_recorded:
                    record_state(recording, record_count, state)
                    record_count += 1
    flush_pending_updates(state, pending)


@jit_cached
def run_eager_steps(
    loss: Any,
    data: SparseArrays,
    plan: PlanArrays,
    state: StateArrays,
    recording: Recording,
    has_intercept: bool,
    shift: ndarray,
    scale: ndarray,
    sums: ndarray,
) -> None:
    """Run steps that update all of θ, on the features (x − shift)·scale. `sums` is a zeroed buffer of θ's shape."""
    theta = state.theta
    n_features = len(shift)
    step = record_count = 0
    for epoch in range(plan.learning_rates.shape[0]):
        for batch in range(plan.learning_rates.shape[1]):
            start, stop, loss_scale, lr, penalty_scale = get_batch(plan, epoch, batch)
            for _ in range(plan.steps_per_batch):
                offset = np.float64(theta[-1])
                for j in range(n_features):
                    offset -= shift[j] * scale[j] * theta[j]
                derivative_sum = 0.0
                for position in range(start, stop):
                    i = plan.row_indices[position]
                    prediction = offset
                    for m in range(len(data.dense_columns)):
                        dense_column = data.dense_columns[m]
                        prediction += data.dense_values[i, m] * scale[dense_column] * theta[dense_column]
                    for entry in range(data.indptr[i], data.indptr[i + 1]):
                        column = data.indices[entry]
                        prediction += get_value(data, entry) * scale[column] * theta[column]
                    derivative = loss_scale * _compute_row_derivative(loss, data, i, prediction)
                    derivative_sum += derivative
                    for m in range(len(data.dense_columns)):
                        sums[data.dense_columns[m]] += derivative * data.dense_values[i, m]
                    for entry in range(data.indptr[i], data.indptr[i + 1]):
                        sums[data.indices[entry]] += derivative * get_value(data, entry)
                for j in range(n_features):
                    sums[j] = (sums[j] - shift[j] * derivative_sum) * scale[j]
                sums[n_features] = derivative_sum if has_intercept else 0.0
                for j in range(n_features + 1):
                    gradient = sums[j] + (penalty_scale * state.l2[j] * theta[j] if len(state.l2) else 0.0)
                    sums[j] = 0
                    if state.momentum:
                        state.velocity[j], gradient = apply_momentum(
                            gradient, state.velocity[j], state.momentum, state.nesterov
                        )
                    updated = theta[j] - lr * gradient
                    theta[j] = soft_threshold(updated, lr * penalty_scale * state.l1[j]) if len(state.l1) else updated
                    if len(state.theta_sum):
                        state.theta_sum[j] += theta[j]
                step += 1
                if is_recorded_step(recording, record_count, step):
                    record_state(recording, record_count, state)
                    record_count += 1
