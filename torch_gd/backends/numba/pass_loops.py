"""Kernels for passes over dense rows in storage order. θ, `shift`, `scale` and the sums use `PackedLayout`.

Conventions:
    data: the tuple (X, y, weight). `weight` is empty if all weights are 1.
    rows: the indices of four rows, which share each load of θ.
    prefetch_offset: the flat offset in X from which a helper prefetches while it computes.
    in_bounds: whether a helper handles the vectors that lie entirely inside a row of X, or the remaining ones.

Indices are cast to `np.uint64` to remove Numba's check for negative indices.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.backends.numba.formulas import compute_derivative, compute_loss
from torch_gd.backends.numba.scalars import apply_weight
from torch_gd.backends.numba.simd import (
    CACHE_LINE_BYTES,
    HAS_AVX512,
    LANES,
    load,
    load_shifted,
    prefetch_into_l2,
    prefetch_two_vectors,
    prefetch_vector,
    splat,
    store,
    sum_lanes_x4,
)
from torch_gd.system.jit import jit_cached, jit_inline

PREFETCH_DISTANCE = 1024  # in elements of X
LOSS_TILE_ROWS = 64  # rows whose predictions are buffered, so that their losses are summed in one vectorized loop
GRADIENT_TILE_ROWS = 16  # rows per tile of `sum_gradient_x4`; they stay in the cache for their second read
REGISTER_TILE_ROWS = 4 if HAS_AVX512 else 2  # rows whose accumulators for four θs fit in the registers
PARTIAL_SUM_ROWS = 256  # rows per partial sum, which bounds the rounding error in float32

PassData = tuple[ndarray, ndarray, ndarray]


@jit_inline
def _get_four_rows(i: int, n_samples: int) -> tuple[int, int, int, int]:
    """Return four consecutive row indices from `i`, clamped to the last row."""
    return i, min(i + 1, n_samples - 1), min(i + 2, n_samples - 1), min(i + 3, n_samples - 1)


@jit_inline
def _get_vector_offsets(X: ndarray, shift: ndarray, in_bounds: bool) -> range:
    boundary = X.shape[1] // LANES * LANES
    return range(0 if in_bounds else boundary, boundary if in_bounds else len(shift), LANES)


@jit_inline
def _multiply_add_x4(sums: Any, factor: Any, vectors: Any) -> Any:
    """Return `sums[k] + factor * vectors[k]` for k from 0 to 3."""
    return (
        sums[0] + factor * vectors[0],
        sums[1] + factor * vectors[1],
        sums[2] + factor * vectors[2],
        sums[3] + factor * vectors[3],
    )


@jit_inline
def _load_x4(matrix: ndarray, j: int) -> Any:
    """Return the vector at column `j` of each of the first four rows."""
    width = matrix.shape[1]
    return load(matrix, j), load(matrix, j + width), load(matrix, j + 2 * width), load(matrix, j + 3 * width)


@jit_inline
def _accumulate_dots(
    sums: Any, X: ndarray, rows: Any, shift: ndarray, theta: ndarray, prefetch_offset: int, in_bounds: bool
) -> Any:
    for j in _get_vector_offsets(X, shift, in_bounds):
        prefetch_two_vectors(X, prefetch_offset + 2 * j)
        sums = _multiply_add_x4(sums, load(theta, j), load_shifted(X, rows, j, shift, in_bounds))
    return sums


@jit_inline
def _predict_rows(X: ndarray, rows: Any, shift: ndarray, theta: ndarray, prefetch_offset: int) -> Any:
    """Return the predictions of one θ for four rows, and prefetch two rows."""
    zero = splat(shift.dtype.type(0))
    sums = _accumulate_dots((zero, zero, zero, zero), X, rows, shift, theta, prefetch_offset, True)
    sums = _accumulate_dots(sums, X, rows, shift, theta, prefetch_offset, False)
    return sum_lanes_x4(sums[0], sums[1], sums[2], sums[3])


@jit_inline
def _accumulate_dots_x4(
    sums: Any, X: ndarray, rows: Any, shift: ndarray, thetas: ndarray, prefetch_offset: int, in_bounds: bool
) -> Any:
    """Add the products of `REGISTER_TILE_ROWS` rows with four θs to `sums`, which has four vectors per row."""
    sums0, sums1, sums2, sums3 = sums
    for j in _get_vector_offsets(X, shift, in_bounds):
        prefetch_vector(X, prefetch_offset + j)
        x = load_shifted(X, rows, j, shift, in_bounds)
        theta_vectors = _load_x4(thetas, j)
        sums0 = _multiply_add_x4(sums0, x[0], theta_vectors)
        sums1 = _multiply_add_x4(sums1, x[1], theta_vectors)
        if REGISTER_TILE_ROWS == 4:
            prefetch_vector(X, prefetch_offset + X.shape[1] + j)
            sums2 = _multiply_add_x4(sums2, x[2], theta_vectors)
            sums3 = _multiply_add_x4(sums3, x[3], theta_vectors)
    return sums0, sums1, sums2, sums3


@jit_inline
def _predict_rows_x4(
    X: ndarray, rows: Any, shift: ndarray, thetas: ndarray, first: int, prefetch_offset: int, out: ndarray, index: int
) -> None:
    """Write the predictions of `thetas[first : first + 4]` to `out[first : first + 4, index : index + 4]`."""
    zero = splat(shift.dtype.type(0))
    zeros = zero, zero, zero, zero
    for m in range(0, 4, REGISTER_TILE_ROWS):
        tile_rows = (rows[2], rows[3], rows[0], rows[1]) if m else rows
        sums = (zeros, zeros, zeros, zeros)
        sums = _accumulate_dots_x4(sums, X, tile_rows, shift, thetas[first:], prefetch_offset, True)
        sums = _accumulate_dots_x4(sums, X, tile_rows, shift, thetas[first:], prefetch_offset, False)
        for row in range(REGISTER_TILE_ROWS):
            row_sums = sums[row]
            for k, prediction in enumerate(sum_lanes_x4(row_sums[0], row_sums[1], row_sums[2], row_sums[3])):
                out[np.uint64(first + k), np.uint64(index + m + row)] = prediction
        prefetch_offset += X.shape[1]


@jit_inline
def _accumulate_rows(
    X: ndarray, rows: Any, shift: ndarray, factors: ndarray, sums: ndarray, prefetch_offset: int, in_bounds: bool
) -> None:
    """Add `factors[:4] @ (X[rows] - shift)` to `sums`."""
    a, b, c, d = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
    for j in _get_vector_offsets(X, shift, in_bounds):
        prefetch_two_vectors(X, prefetch_offset + 2 * j)
        x = load_shifted(X, rows, j, shift, in_bounds)
        store(sums, j, load(sums, j) + ((a * x[0] + b * x[1]) + (c * x[2] + d * x[3])))


@jit_cached
def sum_gradient(
    loss: Any,
    data: PassData,
    shift: ndarray,
    theta: ndarray,
    sums: ndarray,
    partial_sums: ndarray,
    derivatives: ndarray,
) -> float:
    """Add Σ w·loss′·(x − shift) to the float64 `sums` and return Σ w·loss, in one read of X.

    `partial_sums` and `derivatives` are zeroed scratch buffers of shape (width,).
    """
    X, y, weight = data
    n_samples, n_features = X.shape
    loss_sum = 0.0
    for start in range(0, n_samples, PARTIAL_SUM_ROWS):
        for i in range(start, min(start + PARTIAL_SUM_ROWS, n_samples), 4):
            rows = _get_four_rows(i, n_samples)
            prefetch_offset = (i + 4) * n_features + PREFETCH_DISTANCE
            predictions = _predict_rows(X, rows, shift, theta, prefetch_offset)
            for k in range(4):
                row, prediction = rows[k], predictions[k]
                target = y[np.uint64(row), 0]
                is_valid = i + k < n_samples
                loss_sum += apply_weight(compute_loss(loss, prediction, target), weight, row) if is_valid else 0.0
                derivatives[k] = (
                    apply_weight(compute_derivative(loss, prediction, target), weight, row) if is_valid else 0
                )
            _accumulate_rows(X, rows, shift, derivatives, partial_sums, prefetch_offset + 2 * n_features, True)
            _accumulate_rows(X, rows, shift, derivatives, partial_sums, prefetch_offset + 2 * n_features, False)
        for j in range(len(theta)):
            sums[j] += partial_sums[j]
            partial_sums[j] = 0
    return loss_sum


@jit_inline
def _accumulate_tile(
    X: ndarray,
    tile: tuple[int, int],
    offsets: tuple[int, int],
    shift: ndarray,
    factors: ndarray,
    sums: ndarray,
    prefetch_offset: int,
    in_bounds: bool,
) -> None:
    """Add `factors @ (X - shift)` to `sums`, for a `tile` (first row, row count) and two vectors at `offsets`."""
    first_row, row_count = tile
    left, right = offsets
    left_sums, right_sums = _load_x4(sums, left), _load_x4(sums, right)
    for m in range(row_count):
        prefetch_vector(X, prefetch_offset + m * LANES)
        row = (first_row + m,)
        row_factors = splat(factors[0, m]), splat(factors[1, m]), splat(factors[2, m]), splat(factors[3, m])
        left_sums = _multiply_add_x4(left_sums, load_shifted(X, row, left, shift, in_bounds)[0], row_factors)
        right_sums = _multiply_add_x4(right_sums, load_shifted(X, row, right, shift, in_bounds)[0], row_factors)
    for k in range(4):
        store(sums, k * len(shift) + left, left_sums[k])
        store(sums, k * len(shift) + right, right_sums[k])


@jit_inline
def predict_tile_x4(X: ndarray, first_row: int, row_count: int, shift: ndarray, thetas: ndarray, out: ndarray) -> None:
    """Write the predictions of the first four `thetas` to `out`, and prefetch the first half of the next tile."""
    for m in range(0, row_count, 4):
        prefetch_offset = (first_row + GRADIENT_TILE_ROWS + m // 2) * X.shape[1] + PREFETCH_DISTANCE
        _predict_rows_x4(X, _get_four_rows(first_row + m, len(X)), shift, thetas, 0, prefetch_offset, out, m)


@jit_inline
def accumulate_tile_x4(
    X: ndarray, first_row: int, row_count: int, shift: ndarray, factors: ndarray, sums: ndarray
) -> None:
    """Add `factors[:4] @ (X - shift)` of a tile to `sums[:4]`, and prefetch the second half of the next tile."""
    tile, width, boundary = (first_row, row_count), len(shift), X.shape[1] // (2 * LANES) * 2 * LANES
    prefetch_offset = (first_row + GRADIENT_TILE_ROWS + row_count // 2) * X.shape[1] + PREFETCH_DISTANCE
    for j in range(0, boundary, 2 * LANES):
        _accumulate_tile(X, tile, (j, j + LANES), shift, factors, sums, prefetch_offset + j // 2 * row_count, True)
    for j in range(boundary, width, 2 * LANES):
        offsets = j, min(j + LANES, width - LANES)
        _accumulate_tile(X, tile, offsets, shift, factors, sums, prefetch_offset + j // 2 * row_count, False)


@jit_cached
def sum_gradient_x4(
    loss: Any,
    data: PassData,
    first_target: int,
    shift: ndarray,
    thetas: ndarray,
    sums: ndarray,
    partial_sums: ndarray,
    buffer: ndarray,
) -> None:
    """Compute `sum_gradient` for four θs, which belong to the targets from `first_target` on.

    `sums` has shape (4, width + 1), with Σ w·loss in the last column. `buffer`, of shape (4, GRADIENT_TILE_ROWS),
    receives a tile's predictions and then their weighted derivatives.
    """
    X, y, weight = data
    n_samples, width = len(X), len(shift)
    for start in range(0, n_samples, PARTIAL_SUM_ROWS):
        for first_row in range(start, min(start + PARTIAL_SUM_ROWS, n_samples), GRADIENT_TILE_ROWS):
            row_count = min(GRADIENT_TILE_ROWS, n_samples - first_row)
            predict_tile_x4(X, first_row, row_count, shift, thetas, buffer)
            for k in range(4):
                loss_sum = 0.0
                target_index = np.uint64((first_target + k) % y.shape[1])
                for m in range(row_count):
                    prediction, target = buffer[k, m], y[np.uint64(first_row + m), target_index]
                    loss_sum += apply_weight(compute_loss(loss, prediction, target), weight, first_row + m)
                    buffer[k, m] = apply_weight(compute_derivative(loss, prediction, target), weight, first_row + m)
                sums[k, width] += loss_sum
            accumulate_tile_x4(X, first_row, row_count, shift, buffer, partial_sums)
        for k in range(4):
            for j in range(width):
                sums[k, j] += partial_sums[k, j]
                partial_sums[k, j] = 0


@jit_cached
def sum_losses(loss: Any, data: PassData, shift: ndarray, thetas: ndarray, sums: ndarray, predictions: ndarray) -> None:
    """Add Σ w·loss of `thetas[k]` on target `k % n_targets` to `sums[k]`, in one read of X.

    `predictions` is a scratch buffer of shape (len(thetas), LOSS_TILE_ROWS).
    """
    X, y, weight = data
    n_samples, n_features = X.shape
    group_count = len(thetas) // 4
    for start in range(0, n_samples, LOSS_TILE_ROWS):
        row_count = min(LOSS_TILE_ROWS, n_samples - start)
        for i in range(0, row_count, 4):
            rows = _get_four_rows(start + i, n_samples)
            next_rows_offset = (start + i + 4) * n_features + PREFETCH_DISTANCE
            for group in range(group_count):  # successive calls prefetch alternate halves of the next four rows
                prefetch_offset = next_rows_offset + group % 2 * 2 * n_features
                _predict_rows_x4(X, rows, shift, thetas, 4 * group, prefetch_offset, predictions, i)
            for k in range(4 * group_count, len(thetas)):
                prefetch_offset = next_rows_offset + (k + group_count) % 2 * 2 * n_features
                row_predictions = _predict_rows(X, rows, shift, thetas[k], prefetch_offset)
                for m in range(4):
                    predictions[k, np.uint64(i + m)] = row_predictions[m]
        for k in range(len(thetas)):
            loss_sum = 0.0
            target_index = np.uint64(k % y.shape[1])
            for i in range(row_count):
                target = y[np.uint64(start + i), target_index]
                loss_sum += apply_weight(compute_loss(loss, predictions[k, i], target), weight, start + i)
            sums[k] += loss_sum


@jit_cached
def differentiate_predictions(
    loss: Any, predictions: ndarray, y: ndarray, weight: ndarray, sums: ndarray, targets: ndarray
) -> None:
    """Replace each prediction by w·loss′, and add Σ w·loss of column k to `sums[k]`.

    Column k belongs to target `k % n_targets`. `targets` is a scratch buffer for one row's target in each column.
    """
    n_samples, n_columns = predictions.shape
    n_targets = y.shape[1]
    for i in range(n_samples):
        if n_targets == 1:
            for k in range(n_columns):
                targets[k] = y[i, 0]
        else:
            for first in range(0, n_columns, n_targets):
                for k in range(n_targets):
                    targets[np.uint64(first + k)] = y[i, k]
        row = predictions[i]
        for k in range(n_columns):
            prediction, target = row[k], targets[k]
            sums[k] += apply_weight(compute_loss(loss, prediction, target), weight, i)
            row[k] = apply_weight(compute_derivative(loss, prediction, target), weight, i)


@jit_cached
def standardize_rows(X: ndarray, weight: ndarray, shift: ndarray, scale: ndarray, out: ndarray) -> None:
    """Write √w·(x − shift)·scale to the packed rows of `out`."""
    dtype = out.dtype.type
    width = out.shape[1]
    for i in range(len(X)):
        sqrt_weight = splat(dtype(np.sqrt(dtype(weight[i])) if len(weight) else 1))
        for j in range(0, width, LANES):
            prefetch_vector(X, i * X.shape[1] + j + PREFETCH_DISTANCE)
            store(out, i * width + j, sqrt_weight * load_shifted(X, (i,), j, shift, False)[0] * load(scale, j))


@jit_cached
def write_targets(y: ndarray, weight: ndarray, first_column: int, n_targets: int, out: ndarray) -> None:
    """Write √w·y[:, :n_targets] to the columns of `out` from `first_column` on."""
    for i in range(len(y)):
        sqrt_weight = np.sqrt(np.float64(weight[i])) if len(weight) else 1.0
        row = out[i, first_column:]
        for k in range(n_targets):
            row[k] = sqrt_weight * y[i, k]


@jit_inline
def _accumulate_outer_product(sums: Any, row: ndarray, first: int, z: Any) -> Any:
    """Return `sums[k] + row[first + k] * z` for k from 0 to 3. With `_multiply_add_x4`, float32 is twice as slow."""
    k = np.uint64(first)
    return (
        sums[0] + splat(row[k]) * z,
        sums[1] + splat(row[k + np.uint64(1)]) * z,
        sums[2] + splat(row[k + np.uint64(2)]) * z,
        sums[3] + splat(row[k + np.uint64(3)]) * z,
    )


@jit_cached
def sum_gram(
    data: PassData, n_params: int, n_targets: int, shift: ndarray, scale: ndarray, Z: ndarray, sums: ndarray
) -> None:
    """Add the upper triangle of ZᵀZ to `sums`, in tiles that stay in the registers.

    The scratch buffer `Z` receives the standardized rows, with `n_targets` columns of y after the first `n_params`.
    """
    X, y, weight = data
    width = Z.shape[1]
    zero = splat(Z.dtype.type(0))
    tile_height = 8 if HAS_AVX512 or isinstance(Z.dtype.type(0), np.float32) else 4  # float64 needs more registers
    for start in range(0, len(X), len(Z)):
        row_count = min(len(Z), len(X) - start)
        stop = start + row_count
        standardize_rows(X[start:stop], weight[start:stop], shift, scale, Z)
        write_targets(y[start:stop], weight[start:stop], n_params, n_targets, Z)
        prefetch_offset = stop * X.shape[1]
        prefetch_stop = (stop + row_count) * X.shape[1]
        for first in range(0, n_params + n_targets, tile_height):
            for j in range(first // LANES * LANES, width, LANES):
                upper_sums = lower_sums = zero, zero, zero, zero
                for i in range(row_count):
                    if i % 2 and prefetch_offset < prefetch_stop:
                        prefetch_into_l2(X, prefetch_offset)
                        prefetch_offset += CACHE_LINE_BYTES // X.itemsize
                    z = load(Z, i * width + j)
                    upper_sums = _accumulate_outer_product(upper_sums, Z[i], first, z)
                    if tile_height == 8:
                        lower_sums = _accumulate_outer_product(lower_sums, Z[i], first + 4, z)
                for k, vector in enumerate(upper_sums + lower_sums):
                    if k < tile_height:
                        store(sums, (first + k) * width + j, load(sums, (first + k) * width + j) + vector)


@jit_cached
def sum_moments(data: PassData, shift: ndarray, scale: ndarray, sums: ndarray) -> None:
    """Write Σwz, Σwz² and Σwzy to the rows of the zeroed `sums`, for z = (x − shift)·scale and the first target."""
    X, y, weight = data
    dtype = shift.dtype.type
    n_samples, n_features = X.shape
    width = len(shift)
    if n_features == 1:  # as for y itself: LLVM vectorizes this loop along the column
        linear_sum = square_sum = product_sum = 0.0
        for i in range(n_samples):
            value = (X[i, 0] - shift[0]) * scale[0]
            weighted_value = apply_weight(value, weight, i)
            linear_sum += weighted_value
            square_sum += weighted_value * value
            product_sum += weighted_value * y[i, 0]
        sums[0, 0], sums[1, 0], sums[2, 0] = linear_sum, square_sum, product_sum
        return
    for start in range(0, n_samples, 8):
        for j in range(0, width, LANES):
            linear = square = product = splat(dtype(0))
            for i in range(start, min(start + 8, n_samples)):
                prefetch_vector(X, (start + 8) * n_features + 8 * j + (i - start) * LANES + PREFETCH_DISTANCE)
                z = load_shifted(X, (i,), j, shift, False)[0] * load(scale, j)
                weighted = splat(dtype(weight[np.uint64(i)])) * z if len(weight) else z
                linear = linear + weighted
                square = square + weighted * z
                product = product + weighted * splat(dtype(y[np.uint64(i), 0]))
            store(sums, j, load(sums, j) + linear)
            store(sums, width + j, load(sums, width + j) + square)
            store(sums, 2 * width + j, load(sums, 2 * width + j) + product)
