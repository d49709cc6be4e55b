"""The Gram matrix and the column moments, without a centered copy of X. Neither applies a whitening matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gd.backends.triton import tiles
from torch_gd.backends.triton.launch import launch_kernel
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.backends.triton.primitives import (
    accumulate_sums,
    apply_weights,
    load_design,
    load_scaling,
    make_column_indices,
    make_row_indices,
    matmul,
)
from torch_gd.backends.triton.tiles import KernelData
from torch_gd.data.dataset import Block
from torch_gd.model.problem import Problem

MAX_GRAM_TILE_ROW_BYTES = 512  # of the largest square accumulator that fits in registers
GRAM_COLUMNS_PER_WARP = 16
MAX_MOMENTS_WIDTH = 128  # enough contiguous values per row to read at full bandwidth


def can_append_targets(problem: Problem) -> bool:
    """Return whether y fits in the padding of the Gram kernel's tiles, so that it adds no further tile."""
    return -problem.n_params % _get_max_gram_width(problem) >= problem.dataset.n_targets


def sum_block_gram(problem: Problem, block: Block, limits: TileLimits, with_targets: bool = False) -> Tensor:
    """Return ZᵀWZ in float64, of shape (n_params, n_params); `with_targets`, the same for the columns of [Z, y]."""
    data = KernelData.from_block(problem, block)
    n_rows = len(block.y)
    n_targets = data.n_targets if with_targets else 0
    n_columns = problem.n_params + n_targets
    width = max(tiles.MIN_DOT_SIZE, min(triton.next_power_of_2(n_columns), _get_max_gram_width(problem)))
    n_slices = triton.cdiv(n_columns, width)
    # An off-diagonal program reads two tiles of X at a time.
    tile_rows = tiles.MAX_DOT_ROWS if n_slices == 1 else tiles.MAX_DOT_ROWS // 2
    tile = tiles.make_tile(problem, tile_rows, width, n_stages=2, n_warps=max(4, width // GRAM_COLUMNS_PER_WARP))

    n_chunks = triton.cdiv(n_rows, limits.gram_chunk_rows)
    n_upper_tiles = n_slices * (n_slices + 1) // 2
    sums = tiles.allocate_partial_sums(data.X, n_chunks, n_upper_tiles, (n_columns, n_columns))
    arguments = (n_rows, sums, limits.gram_chunk_rows, n_targets)
    launch_kernel(gram_kernel, (n_slices, n_slices, len(sums)), data, *arguments, tile=tile)
    upper = sums.sum(0).triu_()
    order = torch.arange(n_columns, device=upper.device)
    # The kernel has the intercept after the features, and θ has it first.
    order[: problem.n_params] = order[: problem.n_params].roll(tile.intercept)
    return (upper + upper.triu(1).T)[order[:, None], order]


def sum_block_moments(problem: Problem, block: Block, limits: TileLimits) -> Tensor:
    """Return Σwz and Σwz² in float64, of shape (2, n_features)."""
    data = KernelData.from_block(problem, block)
    n_rows = len(block.y)
    width = min(tiles.get_padded_width(problem), MAX_MOMENTS_WIDTH)
    tile = tiles.make_tile(problem, tiles.get_tile_rows(problem, width, limits), width)
    n_slices = triton.cdiv(data.n_features, width)
    sums = tiles.allocate_partial_sums(data.X, triton.cdiv(n_rows, tile.n_rows), n_slices, (2, data.n_features))
    launch_kernel(moments_kernel, (n_slices, len(sums)), data, n_rows, sums, tile=tile)
    return sums.sum(0)


def _get_max_gram_width(problem: Problem) -> int:
    return MAX_GRAM_TILE_ROW_BYTES // problem.dtype.itemsize


@triton.jit
def _load_gram_operand(
    data: tl.tuple,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    scaling: tl.tuple,
    N_TARGETS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Load a tile of Z followed by N_TARGETS columns of y: none or all."""
    z = load_design(data, rows, row_mask, columns, scaling, TILE)
    if N_TARGETS > 0:
        targets = columns - (data.n_features + TILE.intercept)
        target_mask = (targets >= 0) & (targets < N_TARGETS)
        if N_TARGETS == 1:  # one value per row needs less shared memory than a second tile
            y = tl.load(data.y + rows, row_mask, 0.0)
        else:
            y = tl.load(data.y + rows * N_TARGETS + targets, row_mask & target_mask, 0.0)
        z = tl.where(target_mask, y.to(TILE.float_dtype), z)
    return z


@triton.jit(do_not_specialize=["n_rows"])
def gram_kernel(
    data: tl.tuple,
    n_rows: tl.int64,
    sums: tl.tensor,
    CHUNK_ROWS: tl.constexpr,
    N_TARGETS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program (a, b, p) sums tile (a, b) of the upper triangle over the row chunks p, p + n_partitions, and so on."""
    left_start = tl.program_id(0) * TILE.width
    right_start = tl.program_id(1) * TILE.width
    partition = tl.program_id(2)
    if left_start <= right_start:
        n_columns = data.n_features + TILE.intercept + N_TARGETS
        left_columns = make_column_indices(left_start, TILE.width)
        right_columns = make_column_indices(right_start, TILE.width)
        left_scaling = load_scaling(data, left_columns, TILE)
        right_scaling = load_scaling(data, right_columns, TILE)
        gram_rows = make_row_indices(left_start, TILE.width)
        sums += tl.cast(partition, tl.int64) * n_columns * n_columns
        for chunk in range(partition, tl.cdiv(n_rows, CHUNK_ROWS), tl.num_programs(2)):
            gram = tl.full((TILE.width, TILE.width), 0, TILE.float_dtype)
            stop = tl.minimum(n_rows, (chunk + 1) * CHUNK_ROWS)
            for start in tl.range(chunk * CHUNK_ROWS, stop, TILE.n_rows, num_stages=TILE.n_stages):
                rows = make_row_indices(start, TILE.n_rows)
                row_mask = rows < n_rows
                left = _load_gram_operand(data, rows, row_mask, left_columns, left_scaling, N_TARGETS, TILE)
                if TILE.has_full_rows:
                    right = left
                else:
                    right = _load_gram_operand(data, rows, row_mask, right_columns, right_scaling, N_TARGETS, TILE)
                gram += matmul(tl.trans(apply_weights(data, rows, row_mask, left, TILE)), right)
            gram_mask = (gram_rows < n_columns) & (right_columns < n_columns)
            accumulate_sums(sums + gram_rows * n_columns + right_columns, gram, gram_mask, chunk != partition)


@triton.jit(do_not_specialize=["n_rows"])
def moments_kernel(data: tl.tuple, n_rows: tl.int64, sums: tl.tensor, TILE: tl.constexpr) -> None:
    """Program (s, p) sums slice s of the columns over the row tiles p, p + n_partitions, and so on."""
    columns = make_column_indices(tl.program_id(0) * TILE.width, TILE.width)
    partition = tl.program_id(1)
    scaling = load_scaling(data, columns, TILE)
    first_moments = tl.full((TILE.n_rows, TILE.width), 0, TILE.float_dtype)
    second_moments = tl.full((TILE.n_rows, TILE.width), 0, TILE.float_dtype)
    for tile_index in tl.range(partition, tl.cdiv(n_rows, TILE.n_rows), tl.num_programs(1), num_stages=TILE.n_stages):
        rows = make_row_indices(tile_index * TILE.n_rows, TILE.n_rows)
        row_mask = rows < n_rows
        z = load_design(data, rows, row_mask, columns, scaling, TILE)
        weighted_z = apply_weights(data, rows, row_mask, z, TILE)
        first_moments += weighted_z
        second_moments += weighted_z * z
    sums += tl.cast(partition, tl.int64) * 2 * data.n_features + columns
    column_mask = columns < data.n_features
    tl.store(sums, tl.sum(first_moments.to(tl.float64), 0, keep_dims=True), column_mask)
    tl.store(sums + data.n_features, tl.sum(second_moments.to(tl.float64), 0, keep_dims=True), column_mask)
