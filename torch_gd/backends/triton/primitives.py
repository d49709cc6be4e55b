"""Device functions that load, weight and accumulate tiles.

`rows` holds row indices in the shape (n, 1), and `row_mask` is false for padding rows. `columns` holds column indices
of X in the shape (1, n). X loads as 0 beyond its last column, so a shift of −1 at index `n_features` produces the
intercept's column of ones, and each row of X keeps its alignment.
"""

import triton
import triton.language as tl


@triton.jit
def make_row_indices(start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return COUNT indices from `start`, of shape (COUNT, 1). They are int64, because offsets can exceed 2³¹."""
    return tl.cast(start, tl.int64) + tl.arange(0, COUNT)[:, None]


@triton.jit
def make_column_indices(start: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return COUNT indices from `start`, of shape (1, COUNT)."""
    return start + tl.arange(0, COUNT)[None, :]


@triton.jit
def get_param_indices(data: tl.tuple, columns: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Return the row of θ that multiplies each column, and the mask of those that exist. The intercept is row 0."""
    indices = tl.where(columns < data.n_features, columns + TILE.intercept, 0).to(tl.int64)
    return indices, columns < data.n_features + TILE.intercept


@triton.jit
def load_optional(
    pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Load `pointer[offsets]`, with DEFAULT where `mask` is false, or everywhere if `pointer` is None."""
    if pointer is None:
        loaded = tl.full(offsets.shape, DEFAULT, DTYPE)
    else:
        loaded = tl.load(pointer + offsets, mask, DEFAULT).to(DTYPE)
    return loaded


@triton.jit
def load_scaling(data: tl.tuple, columns: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Load the shift and the scale of `columns`."""
    mask = columns < data.n_features
    shift = load_optional(data.shift, columns, mask, 0.0, TILE.float_dtype)
    scale = load_optional(data.scale, columns, mask, 1.0, TILE.float_dtype)
    return tl.where(columns == data.n_features, -TILE.intercept, shift), scale


@triton.jit
def load_design(
    data: tl.tuple, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, scaling: tl.tuple, TILE: tl.constexpr
) -> tl.tensor:
    """Load a tile of Z = (X − shift)·scale, with 0 in padding rows."""
    n_features = data.n_features // TILE.alignment * TILE.alignment
    x = tl.load(data.X + rows * n_features + columns, row_mask & (columns < n_features), 0.0)
    if x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
        if TILE.float_dtype == tl.float64:
            # Triton 3.7 cannot compile a float64 `tl.dot` of a 16-bit load. This one-term sum separates the two.
            x = tl.sum(x[:, :, None], 2)
    shift, scale = scaling
    return tl.where(row_mask, (x.to(TILE.float_dtype) - shift) * scale, 0.0)


@triton.jit
def load_targets(
    data: tl.tuple, rows: tl.tensor, row_mask: tl.tensor, theta_columns: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Load the target of each of `theta_columns`, with 0 in padding rows."""
    offsets = rows * data.n_targets + theta_columns % data.n_targets
    return tl.load(data.y + offsets, row_mask, 0.0).to(TILE.float_dtype)


@triton.jit
def apply_weights(
    data: tl.tuple, rows: tl.tensor, row_mask: tl.tensor, terms: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Multiply `terms` by the sample weights. Padding rows become 0, even where a term is infinite or NaN."""
    weight = load_optional(data.weight, rows, row_mask, 1.0, TILE.float_dtype)
    return tl.where(row_mask, terms.to(TILE.float_dtype) * weight, 0.0)


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return `left @ right` on tensor cores. Triton's default for float32, TF32, would keep only three digits."""
    if left.dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)
    return product


@triton.jit
def accumulate_sums(sums: tl.tensor, terms: tl.tensor, mask: tl.tensor, is_initialized: tl.tensor) -> None:
    """Add `terms` to this program's `sums` in global memory, or overwrite those unless `is_initialized`."""
    total = terms.to(tl.float64)
    if is_initialized:
        total += tl.load(sums, mask, 0.0)
    tl.debug_barrier()  # an element may be loaded and stored by different threads
    tl.store(sums, total, mask)
    tl.debug_barrier()
