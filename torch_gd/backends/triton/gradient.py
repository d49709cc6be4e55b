"""The loss and its gradient in one read of X, over all rows or over one large batch."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gd.backends.triton import tiles
from torch_gd.backends.triton.formulas import compile_formula, evaluate_formula, make_loss_parameters
from torch_gd.backends.triton.launch import launch_kernel
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.backends.triton.primitives import (
    accumulate_sums,
    apply_weights,
    get_param_indices,
    load_design,
    load_scaling,
    load_targets,
    make_column_indices,
    make_row_indices,
    matmul,
)
from torch_gd.backends.triton.tiles import KernelData, Tile
from torch_gd.model.problem import Problem

# With this many columns of θ, tensor cores are faster than one program per column with X shared through the cache.
MIN_DOT_THETA_COLUMNS = 4
MAX_DOT_WIDTH = 128  # columns of X that fit in shared memory together with θ


class GradientReduction:
    """Computes Σw·value and Zᵀ(w·derivative) over `n_rows` rows of `data`, for k columns of θ, in a reused buffer."""

    def __init__(
        self, problem: Problem, data: KernelData, n_rows: int, k: int, limits: TileLimits, with_gradient: bool = True
    ) -> None:
        self.data = data
        self.n_rows = n_rows
        self.tile = _select_tile(problem, k, limits)
        self.loss_arguments = (
            make_loss_parameters(problem),
            compile_formula(problem.loss.value),
            compile_formula(problem.loss.derivative) if with_gradient else None,
            problem.loss.is_residual_based,
        )
        n_groups = triton.cdiv(k, self.tile.n_theta_columns)
        n_tiles = triton.cdiv(n_rows, self.tile.n_rows)
        n_sums = 1 + problem.intercept + data.n_features if with_gradient else 1
        self.sums = tiles.allocate_partial_sums(data.X, n_tiles, n_groups, (k, n_sums))
        self.grid = (n_groups, len(self.sums))

    def compute_partial_sums(self, theta: Tensor, row_order: Tensor | None = None, start: int = 0) -> Tensor:
        """Return the loss and then the gradient, of shape (n_partitions, k, 1 + n_params). The next call overwrites it.

        Args:
            theta: contiguous, of shape (n_params, k).
            row_order: row indices, with −1 for padding. By default the rows of `data` are read in order.
            start: the index in `row_order` of the first row.
        """
        _, k, n_sums = self.sums.shape
        arguments = (row_order, start, self.n_rows, theta, k, n_sums, self.sums, *self.loss_arguments)
        launch_kernel(gradient_kernel, self.grid, self.data, *arguments, tile=self.tile)
        return self.sums


def _select_tile(problem: Problem, k: int, limits: TileLimits) -> Tile:
    padded_width = tiles.get_padded_width(problem)
    if k < MIN_DOT_THETA_COLUMNS:
        width = padded_width if tiles.can_hold_full_row(problem, limits) else limits.slice_width
        return tiles.make_tile(problem, tiles.get_tile_rows(problem, width, limits), width)
    # A row that is read in slices keeps two of them in shared memory.
    width = max(tiles.MIN_DOT_SIZE, padded_width) if padded_width <= MAX_DOT_WIDTH else MAX_DOT_WIDTH // 2
    n_rows = max(tiles.MIN_DOT_SIZE, min(tiles.get_tile_rows(problem, width, limits), tiles.MAX_DOT_ROWS))
    return tiles.make_tile(problem, n_rows, width, n_theta_columns=tiles.MIN_DOT_SIZE, n_stages=2)


@triton.jit
def _load_theta(
    data: tl.tuple, theta: tl.tensor, k: tl.tensor, theta_columns: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Load a tile of θᵀ, of shape (n_theta_columns, width)."""
    params, param_mask = get_param_indices(data, columns, TILE)
    return tl.load(theta + params * k + theta_columns, param_mask & (theta_columns < k), 0.0)


@triton.jit
def _compute_predictions(z: tl.tensor, theta_tile: tl.tensor) -> tl.tensor:
    return tl.sum(z * theta_tile, 1, keep_dims=True) if theta_tile.shape[0] == 1 else matmul(z, tl.trans(theta_tile))


@triton.jit
def _compute_gradient_terms(z: tl.tensor, derivatives: tl.tensor) -> tl.tensor:
    """Return derivativesᵀ @ z, or for one column of θ its terms: the sum over rows would synchronize the warps."""
    return z * derivatives if derivatives.shape[1] == 1 else matmul(tl.trans(derivatives), z)


@triton.jit
def _sum_gradient_terms(terms: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.sum(terms, 0, keep_dims=True) if TILE.n_theta_columns == 1 else terms


@triton.jit(do_not_specialize=["start", "n_rows", "k", "n_sums"])
def gradient_kernel(
    data: tl.tuple,
    row_order: tl.tensor,
    start: tl.int64,
    n_rows: tl.int64,
    theta: tl.tensor,
    k: tl.int32,
    n_sums: tl.int32,
    sums: tl.tensor,
    loss_parameters: tl.tuple,
    VALUE: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    IS_RESIDUAL_BASED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program (g, p) handles group g of θ's columns and the row tiles p, p + n_partitions, and so on.

    A tile of full rows stays in registers from the prediction to the gradient. Wider rows are read in slices twice,
    the second time from the cache if they fit in it.
    """
    partition = tl.program_id(1)
    first_theta_column = tl.program_id(0) * TILE.n_theta_columns
    theta_columns = make_row_indices(first_theta_column, TILE.n_theta_columns)  # the rows of θᵀ
    columns = make_column_indices(0, TILE.width)
    sums += (tl.cast(partition, tl.int64) * k + theta_columns) * n_sums
    parameters = [tl.load(pointer) for pointer in loss_parameters]
    scaling = load_scaling(data, columns, TILE)
    theta_tile = _load_theta(data, theta, k, theta_columns, columns, TILE)
    loss = tl.full((TILE.n_rows, TILE.n_theta_columns), 0, tl.float64)  # float32 would drop terms from a long sum
    gradient = tl.full(
        (TILE.n_rows if TILE.n_theta_columns == 1 else TILE.n_theta_columns, TILE.width), 0, TILE.float_dtype
    )

    for tile_index in tl.range(partition, tl.cdiv(n_rows, TILE.n_rows), tl.num_programs(1), num_stages=TILE.n_stages):
        rows = make_row_indices(tile_index * TILE.n_rows, TILE.n_rows)
        row_mask = rows < n_rows
        if row_order is not None:
            rows = tl.load(row_order + start + rows, row_mask, -1)
            row_mask = rows >= 0
        z = load_design(data, rows, row_mask, columns, scaling, TILE)
        predictions = _compute_predictions(z, theta_tile)
        if not TILE.has_full_rows:
            for offset in range(TILE.width, data.n_features + TILE.intercept, TILE.width):
                slice_scaling = load_scaling(data, offset + columns, TILE)
                z_slice = load_design(data, rows, row_mask, offset + columns, slice_scaling, TILE)
                theta_slice = _load_theta(data, theta, k, theta_columns, offset + columns, TILE)
                predictions += _compute_predictions(z_slice, theta_slice)

        targets = load_targets(
            data, rows, row_mask, make_column_indices(first_theta_column, TILE.n_theta_columns), TILE
        )
        row_losses = evaluate_formula(VALUE, IS_RESIDUAL_BASED, predictions, targets, parameters)
        loss += apply_weights(data, rows, row_mask, row_losses, TILE).to(tl.float64)
        if DERIVATIVE is not None:
            derivatives = evaluate_formula(DERIVATIVE, IS_RESIDUAL_BASED, predictions, targets, parameters)
            derivatives = apply_weights(data, rows, row_mask, derivatives, TILE)
            gradient += _compute_gradient_terms(z, derivatives)
            if not TILE.has_full_rows:
                for offset in range(TILE.width, data.n_features + TILE.intercept, TILE.width):
                    slice_scaling = load_scaling(data, offset + columns, TILE)
                    z_slice = load_design(data, rows, row_mask, offset + columns, slice_scaling, TILE)
                    slice_params, slice_mask = get_param_indices(data, offset + columns, TILE)
                    terms = _sum_gradient_terms(_compute_gradient_terms(z_slice, derivatives), TILE)
                    is_initialized = tile_index != partition
                    accumulate_sums(sums + 1 + slice_params, terms, slice_mask & (theta_columns < k), is_initialized)

    tl.store(sums, tl.sum(loss, 0)[:, None], theta_columns < k)
    if DERIVATIVE is not None:
        params, param_mask = get_param_indices(data, columns, TILE)
        gradient_sums = _sum_gradient_terms(gradient.to(tl.float64), TILE)
        tl.store(sums + 1 + params, gradient_sums, param_mask & (theta_columns < k))
