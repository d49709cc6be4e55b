"""The checksum by which a resumed run verifies that its table is unchanged."""

import hashlib
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.dataset import Dataset, split_range
from torch_gd.data.matrix import Matrix
from torch_gd.data.sparse import SparseMatrix
from torch_gd.system.threads import parallel_map

# Stored fingerprints depend on these block sizes.
DENSE_BLOCK_VALUES = 2**19
SPARSE_BLOCK_ROWS = 2**14


def compute_fingerprint(dataset: Dataset) -> str:
    """Return a checksum of the shape, values and row order of a dataset. Its rows stay on their device."""
    block_rows = max(1, DENSE_BLOCK_VALUES // max(1, dataset.n_features))
    if dataset.matrix_type is SparseMatrix:
        block_rows = SPARSE_BLOCK_ROWS

    def compute_checksums(row_range: tuple[int, int]) -> list[int]:
        X, y, weight = dataset.read_rows(*row_range)
        tensors = [*_get_tensors(X), y, weight]
        return [_compute_checksum(tensor) for tensor in tensors if tensor is not None]

    map_ranges: Callable[..., Iterator[list[int]]] = parallel_map if dataset.device.type == "cpu" else map
    checksums = np.array(list(map_ranges(compute_checksums, split_range(dataset.n_samples, block_rows))), "<u4")
    return f"{dataset.n_samples}x{dataset.n_features}-{hashlib.sha256(checksums.data).hexdigest()[:16]}"


def _compute_checksum(tensor: Tensor) -> int:
    """Return a 32-bit checksum of the bits of `tensor`, computed on its device."""
    if tensor.is_cpu:
        return zlib.crc32(np.ravel(tensor.numpy()).data)
    words = tensor.contiguous().flatten().view(torch.int16).long()
    return int((words * torch.arange(1, len(words) + 1, device=words.device)).sum()) % (2**32 - 5)


def _get_tensors(X: Matrix) -> list[Tensor | None]:
    if not isinstance(X, SparseMatrix):
        return [X.to_dense()]
    entries = slice(int(X.indptr[0]), int(X.indptr[-1]))
    values = None if X.values is None else X.values[entries]
    return [X.dense_values, X.indptr - entries.start, X.indices[entries], values]
