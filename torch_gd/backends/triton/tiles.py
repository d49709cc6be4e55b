"""The arguments that all kernels share: the data, the compile-time tile shape, and buffers for partial sums."""

from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gd.backends.triton.launch import get_multiprocessor_count
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.data.dataset import Block
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.model.problem import Problem

TILE_BYTES_PER_WARP = 2048  # 16 registers per thread; the others hold θ and the accumulators
MAX_WARPS = 8  # per program; more warps would reduce the registers per thread
MAX_TILE_ROWS = 256  # each row's index, target and weight also need shared memory
MIN_DOT_SIZE = 16  # the smallest dimension of a matrix product on tensor cores
MAX_DOT_ROWS = 32  # with more rows, the operands of a product exceed 99 kB of shared memory
MAX_VECTOR_LENGTH = 8  # half-precision values in one 16-byte load
PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to hide memory latency
MAX_TILES_PER_PARTITION = 4096  # bounds the length of a float32 sum, and so its rounding error
MAX_PARTITIONS = 65_535  # CUDA's limit on the second and third axis of a grid
# The partial sums of one pass may take this fraction of X's bytes, or this many bytes if that is more.
PARTIAL_SUMS_FRACTION = 0.02
MIN_PARTIAL_SUMS_BYTES = 2**22


class KernelData(NamedTuple):
    """A contiguous block with its preconditioner's shift and scale. The code for a None field is not compiled."""

    X: Tensor  # (n, n_features), in any floating-point dtype
    y: Tensor  # (n, n_targets)
    weight: Tensor | None  # (n,)
    shift: Tensor | None  # (n_features,)
    scale: Tensor | None  # (n_features,)
    n_features: int
    n_targets: int

    @classmethod
    def from_block(cls, problem: Problem, block: Block) -> "KernelData":
        """Wrap `block` without copying it. The caller must apply the whitening matrix, if there is one."""
        assert isinstance(block.X, DENSE_MATRIX_TYPES)
        preconditioner = problem.device_preconditioner
        return cls(
            X=block.X.values.contiguous(),
            y=block.y.contiguous(),
            weight=None if block.weight is None else block.weight.contiguous(),
            shift=preconditioner.shift if preconditioner else None,
            scale=preconditioner.scale if preconditioner else None,
            n_features=block.X.values.shape[1],
            n_targets=block.y.shape[1],
        )


class Tile(NamedTuple):
    """The compile-time constants of a kernel. The first three are powers of two."""

    n_rows: int
    width: int  # columns of X
    n_theta_columns: int
    has_full_rows: bool  # whether `width` covers all features and the intercept
    n_stages: int  # of the software pipeline that prefetches tiles into shared memory
    n_warps: int
    intercept: int  # 0 or 1
    alignment: int  # a divisor of n_features, which lets the compiler vectorize loads
    float_dtype: Any  # of the arithmetic


def make_tile(
    problem: Problem, n_rows: int, width: int, n_theta_columns: int = 1, n_stages: int = 3, n_warps: int | None = None
) -> Tile:
    """Return the constants for a tile of this shape, by default with enough warps to hold it in registers."""
    if n_warps is None:
        n_warps = max(1, min(MAX_WARPS, n_rows * width * problem.dtype.itemsize // TILE_BYTES_PER_WARP))
    return Tile(
        n_rows=n_rows,
        width=width,
        n_theta_columns=n_theta_columns,
        has_full_rows=width >= get_padded_width(problem),
        n_stages=n_stages,
        n_warps=n_warps,
        intercept=int(problem.intercept),
        alignment=gcd(problem.dataset.n_features, MAX_VECTOR_LENGTH),
        float_dtype=tl.float32 if problem.dtype == torch.float32 else tl.float64,
    )


def get_padded_width(problem: Problem) -> int:
    """Return the smallest tile width that covers all features and the intercept."""
    return int(triton.next_power_of_2(problem.dataset.n_features + problem.intercept))


def can_hold_full_row(problem: Problem, limits: TileLimits) -> bool:
    """Return whether a row fits in the registers of one program."""
    return get_padded_width(problem) * problem.dtype.itemsize <= limits.max_row_bytes


def get_tile_rows(problem: Problem, width: int, limits: TileLimits) -> int:
    """Return the number of rows of `width` columns that fill a tile."""
    return max(1, min(MAX_TILE_ROWS, limits.tile_bytes // (width * problem.dtype.itemsize)))


def allocate_partial_sums(X: Tensor, n_tiles: int, programs_per_partition: int, shape: tuple[int, ...]) -> Tensor:
    """Return float64 zeros of shape (n_partitions, *shape), with enough partitions of the rows to occupy the GPU.

    No two programs write the same element, so the order of summation is deterministic.

    Args:
        n_tiles: the number of row tiles, which bounds the number of partitions.
        programs_per_partition: the number of programs that read the same rows.
    """
    n_programs = PROGRAMS_PER_MULTIPROCESSOR * get_multiprocessor_count(X.device)
    max_bytes = int(max(PARTIAL_SUMS_FRACTION * X.nbytes, MIN_PARTIAL_SUMS_BYTES))
    max_partitions = min(n_tiles, max_bytes // (torch.float64.itemsize * prod(shape)), MAX_PARTITIONS)
    min_partitions = max(triton.cdiv(n_programs, programs_per_partition), triton.cdiv(n_tiles, MAX_TILES_PER_PARTITION))
    n_partitions = max(1, min(min_partitions, max_partitions))
    return X.new_zeros((n_partitions, *shape), dtype=torch.float64)
