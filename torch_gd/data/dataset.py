"""`Dataset`: the one interface to the training data, in memory or streamed (out-of-core)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import iadd
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.system import devices
from torch_gd.system.distributed import Shard
from torch_gd.system.limits import get_limits
from torch_gd.system.threads import parallel_map

T = TypeVar("T")
RowRange = tuple[int, int]  # (start, stop)

SAMPLE_ROWS = 2048  # enough to estimate a median
SAMPLE_RANGES = 32  # a sample consists of contiguous ranges, so that streamed data needs few reads
MAX_SAMPLE_VALUES = 2**20  # reduces the sample size for wide data
MIN_CHUNK_COUNT = 16  # per pass, before chunks exceed one I/O block; it balances the load of the threads
MIN_GPU_CHUNK_COUNT = 128  # keeps the temporary copies of a chunk under 10% of X
CHUNK_IO_BLOCKS = 8  # default limit on the I/O blocks per chunk


class Block(NamedTuple):
    """Consecutive rows in memory."""

    X: Matrix  # (n_rows, n_features)
    y: Tensor  # (n_rows, n_targets)
    weight: Tensor | None = None  # (n_rows,), in the dtype of y

    def take_rows(self, indices: Tensor) -> "Block":
        """Return the rows at `indices`, in that order."""
        weight = None if self.weight is None else self.weight.index_select(0, indices)
        return Block(self.X.take_rows(indices), self.y.index_select(0, indices), weight)

    def slice_rows(self, start: int, stop: int) -> "Block":
        """Return a view of the rows in [start, stop)."""
        if stop - start == self.y.shape[0]:
            return self
        weight = None if self.weight is None else self.weight[start:stop]
        return Block(self.X.slice_rows(start, stop), self.y[start:stop], weight)

    def to(self, dtype: torch.dtype, target_dtype: torch.dtype, device: torch.device) -> "Block":
        """Return a contiguous block on `device`, with X in `dtype`, and y and the weights in `target_dtype`."""
        weight = None if self.weight is None else devices.cast_tensor(self.weight, target_dtype, device)
        return Block(self.X.to(dtype, device), devices.cast_tensor(self.y, target_dtype, device), weight)

    def copy_to_host(self, dtype: torch.dtype, target_dtype: torch.dtype) -> "Block":
        """Return a dense copy on the CPU, with the dtypes as in `to`."""
        X = DenseMatrix(devices.copy_tensor(self.X.to_dense(), dtype))
        weight = None if self.weight is None else devices.copy_tensor(self.weight, target_dtype)
        return Block(X, devices.copy_tensor(self.y, target_dtype), weight)

    @classmethod
    def concatenate(cls, blocks: list["Block"]) -> "Block":
        """Copy the rows of `blocks` into one block."""
        matrices, targets, weights = zip(*blocks, strict=True)
        weight = None if weights[0] is None else torch.cat(weights)
        return cls(type(matrices[0]).concatenate(matrices), torch.cat(targets), weight)


def get_io_block_rows(n_features: int, device: torch.device) -> int:
    """Return the number of rows per I/O block for `n_features` columns on `device`.

    The result is a power of two, so block boundaries align across datasets with different `n_features`.
    """
    if (io_block_rows := get_limits().io_block_rows) is not None:
        return io_block_rows
    value_count = 2**19 if device == devices.CPU else 2**22  # fits a CPU core's cache, or saturates a GPU
    return 1 << max(0, (value_count // max(n_features, 1)).bit_length() - 1)


def split_range(count: int, size: int) -> list[RowRange]:
    """Split `range(count)` into ranges of at most `size` rows. A `count` of 0 gives one empty range."""
    return [(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


@dataclass(frozen=True)
class Dataset:
    """This rank's rows of X, y and the sample weights.

    `read_rows` is the only primitive. A pass over the data is `reduce_chunks`, whether the rows are in memory,
    streamed or sharded across ranks. The `map_*` methods for blocks, features and targets derive new datasets.
    """

    n_local_samples: int
    n_features: int
    n_targets: int
    dtype: torch.dtype  # of X
    target_dtype: torch.dtype  # of y and the weights; float64 wherever float32 would round y
    device: torch.device
    is_weighted: bool
    matrix_type: type[Matrix]
    values_per_row: int  # approximate number of values that a row of X stores; it determines the chunk size
    read_rows: Callable[[int, int], Block]  # returns the local rows in [start, stop), contiguous and on `device`
    shard: Shard
    in_memory_block: Block | None = None  # all local rows; None if they are streamed

    @staticmethod
    def from_block(block: Block, shard: Shard | None = None) -> "Dataset":
        """Create an in-memory dataset. Without `shard`, it is not distributed."""
        X, y, weight = block
        return Dataset(
            n_local_samples=X.shape[0],
            n_features=X.shape[1],
            n_targets=y.shape[1],
            dtype=X.dtype,
            target_dtype=y.dtype,
            device=X.device,
            is_weighted=weight is not None,
            matrix_type=type(X),
            values_per_row=X.values_per_row,
            read_rows=block.slice_rows,
            shard=shard or Shard(0, X.shape[0]),
            in_memory_block=block,
        )

    @property
    def n_samples(self) -> int:
        """The number of rows on all ranks."""
        return self.shard.n_samples

    def is_streamed_on_any_rank(self) -> bool:
        """Return whether any rank streams its rows. This is a collective call."""
        return any(self.shard.all_gather(self.in_memory_block is None))

    def fits_in_memory(self) -> bool:
        """Return whether a copy of the local rows would leave enough working memory."""
        nbytes = self.n_local_samples * (self.values_per_row + self.n_targets + 1) * self.dtype.itemsize
        return devices.fits_in_memory(nbytes, self.device)

    # Passes over the data

    def get_chunk_ranges(self, max_io_blocks: int = CHUNK_IO_BLOCKS) -> list[RowRange]:
        """Return the chunks of one pass. They bound the working memory, and do not depend on the thread count."""
        block_rows = self._io_block_rows
        chunk_count = MIN_GPU_CHUNK_COUNT if self.device.type == "cuda" else MIN_CHUNK_COUNT
        if self.in_memory_block is None:  # align the reads with the I/O blocks
            chunk_rows = block_rows * (1 + self.n_local_samples // (chunk_count * block_rows))
        else:
            chunk_rows = max(block_rows, -(-self.n_local_samples // chunk_count))
        return split_range(self.n_local_samples, min(chunk_rows, block_rows * max_io_blocks))

    def map_chunks(
        self, function: Callable[[Block], T], parallel: bool = True, max_io_blocks: int = CHUNK_IO_BLOCKS
    ) -> Iterator[T]:
        """Yield `function(chunk)` for each local chunk, in order. `parallel` allows the thread pool on the CPU."""
        if self.in_memory_block is not None and self.n_local_samples <= self._io_block_rows:
            return map(function, [self.in_memory_block])
        row_ranges = self.get_chunk_ranges(max_io_blocks)
        return self._map(lambda row_range: function(self.read_rows(*row_range)), row_ranges, parallel)

    def reduce_chunks(
        self, function: Callable[[Block], Any], parallel: bool = True, max_io_blocks: int = CHUNK_IO_BLOCKS
    ) -> np.ndarray:
        """Return the float64 sum of `function(chunk)` over all ranks, added in a fixed order.

        This is a collective call. `function` returns a new array or tensor, and the options are those of `map_chunks`.
        """
        total = reduce(iadd, self.map_chunks(function, parallel, max_io_blocks))
        if isinstance(total, np.ndarray) and not self.shard.is_distributed:
            return total.astype(np.float64, copy=False)
        return devices.to_host(self.shard.all_reduce(torch.as_tensor(total)))

    # Derived datasets

    def map_blocks(self, function: Callable[[Block], Block], eager: bool = False) -> "Dataset":
        """Return a dataset that applies `function` at each read; with `eager`, once if the rows are in memory."""
        if eager and self.in_memory_block is not None:
            return Dataset.from_block(function(self.in_memory_block), self.shard)

        def read_rows(start: int, stop: int) -> Block:
            # `function` may drop columns, so a range that is small after it can be too large to read at once.
            max_rows = CHUNK_IO_BLOCKS * self._io_block_rows
            if self.in_memory_block is not None or stop - start <= max_rows:
                return function(self.read_rows(start, stop))
            offsets = split_range(stop - start, max_rows)
            return Block.concatenate([function(self.read_rows(start + low, start + high)) for low, high in offsets])

        template = Dataset.from_block(read_rows(0, min(self.n_local_samples, 2)), self.shard)
        values_per_row = template.values_per_row if template.matrix_type is DenseMatrix else self.values_per_row
        if self.in_memory_block is None:  # each chunk still reads all columns of the source
            values_per_row = max(values_per_row, self.values_per_row)
        return replace(
            template,
            n_local_samples=self.n_local_samples,
            values_per_row=values_per_row,
            read_rows=read_rows,
            in_memory_block=None,
        )

    def map_features(self, function: Callable[[Matrix], Matrix], dtype: torch.dtype, chunked: bool = True) -> "Dataset":
        """Replace X with `function(X)` in `dtype`: at once if the result fits in memory, and otherwise at each read.

        With `chunked=False`, `function` may receive all rows, which suits one that allocates only its result.
        """
        target_dtype = torch.promote_types(dtype, self.target_dtype)
        mapped = self.map_blocks(lambda block: block._replace(X=function(block.X)).to(dtype, target_dtype, self.device))
        if self.in_memory_block is None or not mapped.fits_in_memory():
            return mapped
        if chunked:
            return mapped.load_into_memory()
        return Dataset.from_block(mapped.read_rows(0, self.n_local_samples), self.shard)

    def map_targets(self, function: Callable[[Tensor], Tensor]) -> "Dataset":
        """Replace y with `function(y)`."""

        def map_block(block: Block) -> Block:
            return block._replace(y=devices.cast_tensor(function(block.y), self.target_dtype, self.device))

        return self.map_blocks(map_block, eager=True)

    def load_into_memory(self) -> "Dataset":
        """Return an in-memory copy."""
        return Dataset.from_block(self.gather_ranges(self.get_chunk_ranges()), self.shard)

    # Subsets of the rows

    def gather_ranges(self, row_ranges: list[RowRange]) -> Block:
        """Copy the local rows in `row_ranges` into one block."""
        if self.matrix_type is not DenseMatrix:
            blocks = [self.read_rows(*row_range) for row_range in row_ranges or [(0, 0)]]
            return Block.concatenate([block.to(self.dtype, self.target_dtype, self.device) for block in blocks])

        offsets = np.cumsum([0, *(stop - start for start, stop in row_ranges)]).tolist()
        row_count = offsets[-1]
        X = devices.allocate_tensor((row_count, self.n_features), self.dtype, self.device)
        y = devices.allocate_tensor((row_count, self.n_targets), self.target_dtype, self.device)
        weight = devices.allocate_tensor((row_count,), self.target_dtype, self.device) if self.is_weighted else None

        def copy_range(index: int) -> None:
            block = self.read_rows(*row_ranges[index])
            destination = slice(offsets[index], offsets[index + 1])
            devices.copy_into(block.X.to_dense(), X[destination])
            devices.copy_into(block.y, y[destination])
            if weight is not None and block.weight is not None:
                devices.copy_into(block.weight, weight[destination])

        list(self._map(copy_range, range(len(row_ranges)), parallel=True))
        return Block(DenseMatrix(X), y, weight)

    def take_rows(self, indices: np.ndarray) -> Block:
        """Return the rows at `indices` of an in-memory dataset."""
        assert self.in_memory_block is not None
        if not self._is_dense_on_cpu:
            return self.in_memory_block.take_rows(torch.from_numpy(indices).to(self.device))

        def take(values: Tensor) -> Tensor:  # with NumPy, because torch's thread pool deadlocks after a fork
            return torch.from_numpy(values.numpy().take(indices, 0))

        X, y, weight = self.in_memory_block
        return Block(DenseMatrix(take(X.to_dense())), take(y), None if weight is None else take(weight))

    @cached_property
    def sample(self) -> Block:
        """The result of `sample_evenly` at the default size."""
        row_count = min(SAMPLE_ROWS, MAX_SAMPLE_VALUES // max(self.values_per_row, 1))
        return self.sample_evenly(max(2 * SAMPLE_RANGES, row_count))

    def sample_evenly(self, row_count: int) -> Block:
        """Return about `row_count` rows from evenly spaced ranges, or all rows if there are no more.

        This is a collective call. The result is on the CPU, and is the same on every rank.
        """
        global_ranges = [(0, self.n_samples)]
        if self.n_samples > row_count + SAMPLE_RANGES:
            length = -(-row_count // SAMPLE_RANGES)
            starts = np.linspace(0, self.n_samples - length, SAMPLE_RANGES).astype(int)
            global_ranges = [(start, start + length) for start in starts.tolist()]
        offset = self.shard.offset
        clipped = [(max(start - offset, 0), min(stop - offset, self.n_local_samples)) for start, stop in global_ranges]
        local_ranges = [(start, stop) for start, stop in clipped if start < stop]

        if self.in_memory_block is not None and local_ranges == [(0, self.n_local_samples)]:
            block = self.in_memory_block
        elif self.in_memory_block is not None and self._is_dense_on_cpu and local_ranges:
            # One indexing operation is faster than a pool task per range.
            block = self.take_rows(np.concatenate([np.arange(*row_range) for row_range in local_ranges]))
        else:
            block = self.gather_ranges(local_ranges)
        blocks = self.shard.all_gather(block.to(self.dtype, self.target_dtype, devices.CPU))
        return blocks[0] if len(blocks) == 1 else Block.concatenate(blocks)

    @property
    def _io_block_rows(self) -> int:
        return get_io_block_rows(self.values_per_row, self.device)

    @property
    def _is_dense_on_cpu(self) -> bool:
        return self.matrix_type is DenseMatrix and self.device.type == "cpu"

    def _map(self, function: Callable[[Any], T], items: Sequence[Any], parallel: bool) -> Iterator[T]:
        return parallel_map(function, items) if parallel and self.device.type == "cpu" else map(function, items)
