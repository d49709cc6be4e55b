"""Read LIBSVM or `.npz` shards into one sparse matrix in memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np

from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.memory import limit_to_free_memory
from torch_gd.tables.readers.libsvm import is_libsvm, read_libsvm
from torch_gd.tables.readers.npz import is_npz, read_npz
from torch_gd.tables.readers.opening import prefix_errors, read_first_bytes
from torch_gd.tables.readers.text_file import TextFile


def detect_sparse_format(path: Path, data: Data) -> Literal["npz", "libsvm"] | None:
    """Return the sparse format of the file, or None if it is tabular."""
    if is_npz(path):
        return "npz"
    head = read_first_bytes(path, 2**16).removeprefix(b"\xef\xbb\xbf").decode("latin-1")
    return "libsvm" if data.separator is None and is_libsvm(head) else None


def read_sparse_files(paths: Sequence[Path], data: Data) -> tuple[Any, np.ndarray | None, list[int]]:
    """Return a `csr_array`, the LIBSVM labels or None for `.npz`, and the row count of each file."""
    from scipy import sparse

    has_labels = detect_sparse_format(paths[0], data) == "libsvm"
    matrices = []
    labels = []
    for path in paths:
        with prefix_errors(path.name) if len(paths) > 1 else nullcontext():
            if has_labels:
                matrix, shard_labels = read_libsvm(limit_to_free_memory(TextFile(path, data.encoding)))
                labels.append(shard_labels)
            else:
                matrix = read_npz(path)
        matrices.append(matrix)
    column_counts = {matrix.shape[1] for matrix in matrices}
    if not has_labels and len(column_counts) > 1:
        raise DataError(
            f"The shards have {min(column_counts):,} to {max(column_counts):,} columns; expected one count."
        )
    for matrix in matrices:
        matrix.resize((matrix.shape[0], max(column_counts)))
    stacked = matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, "csr")
    return stacked, np.concatenate(labels) if has_labels else None, [matrix.shape[0] for matrix in matrices]
