"""Select the features and targets of LIBSVM and `.npz` files. Their values are used unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from torch_gd.config.data import Columns, Data
from torch_gd.data.dataset import Dataset
from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import DataError
from torch_gd.system.formatting import format_count
from torch_gd.tables.encoding.building import make_block
from torch_gd.tables.encoding.matrix import select_float_dtype
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.loaded import LoadedTable
from torch_gd.tables.memory import check_free_memory
from torch_gd.tables.names import make_numbered_names, make_target_names
from torch_gd.tables.readers.sparse_files import read_sparse_files
from torch_gd.tables.readers.target_files import TargetFiles
from torch_gd.tables.schema.matching import get_positional_names
from torch_gd.tables.sparse import convert_scipy_matrix
from torch_gd.tables.table import find_column_index

BYTES_PER_COLUMN = 400  # an estimate for the column's name and a few copies of θ


def load_sparse_files(
    paths: Sequence[Path], target_files: TargetFiles | None, data: Data, encoding: Encoding | None
) -> LoadedTable:
    """Load sparse files for training or, with a trained `encoding`, for evaluation."""
    for name in (*Columns.model_fields, "sample_weight", "groups", "order_by", "stream"):
        if name not in ("missing", "levels", "dates") and (value := getattr(data, name)):
            raise DataError(f"data.{name}={value!r} is not supported for sparse files. Remove it.")
    X, y, encoding, notices = encode_sparse_files(paths, data, encoding, True, target_files)
    if not (len(y) and X.n_features) or y.shape[1] != len(encoding.targets):
        raise DataError(f"There are {len(y):,} rows, {X.n_features:,} inputs and {y.shape[1]} targets. Check the file.")
    if not (finite_mask := np.isfinite(y).all(1)).all():
        raise DataError(f"Row {finite_mask.argmin() + 1} has no target, or a non-finite one. Correct or remove it.")
    y = np.ascontiguousarray(y, select_float_dtype([y]) if X.dtype == torch.float32 else np.float64)
    return LoadedTable(Dataset.from_block(make_block(X, y, np.empty((len(y), 0)))), encoding, notices)


def encode_sparse_files(
    paths: Sequence[Path],
    data: Data,
    encoding: Encoding | None,
    requires_targets: bool,
    target_files: TargetFiles | None = None,
) -> tuple[SparseMatrix, np.ndarray, Encoding, list[str]]:
    """Return X, y of shape (n, k), the encoding and notices. Unless `requires_targets`, k may be 0 and y NaN."""
    if encoding and not encoding.is_identity:
        raise DataError("The model was trained on text, dates, vectors or missing values, which a sparse file lacks.")
    matrix, labels, row_counts = read_sparse_files(paths, data)
    if encoding is None:
        column_count = matrix.shape[1]
        check_free_memory(BYTES_PER_COLUMN * column_count, f"{column_count:,} columns", "Check the largest index.")
    if labels is None:
        if target_files:
            target_files.check_row_counts(paths, row_counts)
        matrix, y, encoding = _select_npz_columns(matrix, target_files, data, encoding, requires_targets)
        return convert_scipy_matrix(matrix), y, encoding, []
    if encoding is None and data.targets not in ([1], ["1"], ["y"]):
        raise DataError("The target of a LIBSVM file is the label that begins each line. Set data.target=1.")
    matrix, encoding, notices = _select_libsvm_columns(matrix, encoding)
    return convert_scipy_matrix(matrix), labels[:, None], encoding, notices


def _select_libsvm_columns(matrix: Any, encoding: Encoding | None) -> tuple[Any, Encoding, list[str]]:
    """Shift the indices to 0-based. They are 1-based unless the training file contains the index 0."""
    notices = []
    first_index: Literal[0, 1] = 0 if (matrix.indices == 0).any() else 1
    if encoding is None:
        names = [f"x{index}" for index in range(first_index, matrix.shape[1])]
        encoding = replace(Encoding.from_numeric_columns(names, ["y"]), first_index=first_index)
    elif encoding.first_index is None:
        notices.append(f"Used the index {first_index} for the model's first input.")
    elif first_index < encoding.first_index:
        raise DataError("The file contains the index 0, but the training file was 1-based. Use 1-based indices.")
    else:
        first_index = encoding.first_index
    if ignored_count := int(np.count_nonzero(matrix.indices >= first_index + encoding.n_features)):
        notices.append(f"Ignored {format_count(ignored_count, 'value')} with an index past the model's last.")
    matrix.resize((matrix.shape[0], first_index + encoding.n_features))
    matrix.indices -= first_index
    arrays = matrix.data, matrix.indices, matrix.indptr
    return type(matrix)(arrays, (matrix.shape[0], encoding.n_features)), encoding, notices


def _select_npz_columns(
    matrix: Any, target_files: TargetFiles | None, data: Data, encoding: Encoding | None, requires_targets: bool
) -> tuple[Any, np.ndarray, Encoding]:
    """Return X, y and the encoding. The targets are in `target_files`, or else are columns of `matrix`."""
    row_count, column_count = matrix.shape
    if encoding is None:
        names = make_numbered_names(column_count)
        if target_files:
            encoding = Encoding.from_numeric_columns(names, make_target_names(target_files.column_count))
        else:
            targets = tuple(names[find_column_index(names, target, "data.target")] for target in data.targets)
            encoding = Encoding(tuple(name for name in names if name not in targets), targets, tuple(names))
    indices = {name: index for index, name in enumerate(get_positional_names(column_count, encoding))}
    y = matrix[:, [indices[name] for name in encoding.targets if name in indices]].toarray()
    if target_files:
        y = target_files.read_rows(0, row_count)
    elif requires_targets and not y.shape[1]:
        raise DataError("The matrix has no column for the target. Pass the targets with --target FILE.npy.")
    input_indices = [indices[name] for name in encoding.inputs]
    return matrix if input_indices == list(range(column_count)) else matrix[:, input_indices], y, encoding
