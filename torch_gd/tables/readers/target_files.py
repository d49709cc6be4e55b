"""Read targets from `.npy` files or shards that are separate from the inputs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.tables.cells import fold_text
from torch_gd.tables.names import check_row_count
from torch_gd.tables.readers.npy import is_npy, open_npy
from torch_gd.tables.readers.npz import is_npz
from torch_gd.tables.readers.opening import prefix_errors
from torch_gd.tables.readers.shards import drop_empty_files, find_shards, get_partition_keys


class TargetFiles:
    """The concatenated rows of one or more arrays."""

    def __init__(self, paths: Sequence[Path], notices: Sequence[str] = ()) -> None:
        self.paths = paths
        self.notices = notices
        self.files = [open_npy(path) for path in drop_empty_files(paths)]
        self.column_count = self.files[0].column_count
        for file in self.files:
            if file.fields:
                raise DataError(f"{_format_path(file.path)} contains a structured array. Save the targets as numbers.")
            if file.column_count != self.column_count:
                raise DataError(
                    f"The target shards have different column counts: {_format_path(self.files[0].path)} has "
                    f"{self.column_count:,} and {_format_path(file.path)} has {file.column_count:,}."
                )
        self._dtype = np.result_type(*{file.dtype for file in self.files})
        self._row_offsets = np.cumsum([0, *(file.row_count for file in self.files)]).tolist()

    def check_row_counts(self, input_paths: Sequence[Path], row_counts: Sequence[int]) -> None:
        """Raise a `DataError` unless there is one target row for each row of `input_paths`."""
        if len(input_paths) == len(self.files) > 1:  # equal totals could hide misaligned shards
            for path, row_count, file in zip(input_paths, row_counts, self.files, strict=True):
                if row_count != file.row_count:
                    raise DataError(
                        f"{_format_path(path)} has {row_count:,} rows, but its targets in {_format_path(file.path)} "
                        f"have {file.row_count:,}. Shards are paired in name order, and each pair needs equal rows."
                    )
        name = self.paths[0].name if len(self.paths) == 1 else f"the target, in {len(self.paths):,} shards,"
        check_row_count(sum(row_counts), self._row_offsets[-1], name)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the rows `start` to `stop`, of shape (n, column_count)."""
        rows = np.empty((stop - start, self.column_count), self._dtype, order="F")
        for file, offset in zip(self.files, self._row_offsets, strict=False):
            first = max(start, offset)
            last = min(stop, offset + file.row_count)
            if first < last:
                rows[first - start : last - start] = file.read_rows(first - offset, last - offset)
        return rows

    def exclude_from(self, input_paths: list[Path]) -> list[Path]:
        """Return `input_paths` without the target files, which may be in the same directory."""
        target_paths = {path.resolve() for path in self.paths}
        return [path for path in input_paths if path.resolve() not in target_paths] or input_paths


def find_target_files(input_paths: Sequence[Path], data: Data) -> TargetFiles | None:
    """Return the files that `data.target` names, or None if it names columns."""
    input_path = drop_empty_files(input_paths)[0]
    if data.target_file:
        sibling = input_path.parent / data.target_file
        pattern = sibling if sibling.is_file() else Path(data.target_file)
    elif directory := _find_target_directory(input_path, data):
        pattern = directory
    else:
        return None
    with prefix_errors(pattern):
        paths, notices = find_shards(pattern)
        return TargetFiles(paths, notices)


def _find_target_directory(input_path: Path, data: Data) -> Path | None:
    """Search the working directory, and the two directories above `input_path`, for one named `data.target`."""
    name = data.targets[0] if len(data.targets) == 1 else None
    if not isinstance(name, str) or not name:
        return None
    parents = [Path(), *input_path.absolute().parents[:2]]
    # Unlike Path.is_dir, os.path.isdir does not raise for a name that is too long for a file.
    matches = sorted({(parent / name).resolve() for parent in parents if os.path.isdir(parent / name)})  # noqa: PTH112
    if not matches or not (is_npy(input_path) or is_npz(input_path)) or _is_column_name(name, input_path):
        return None
    if len(matches) > 1:
        raise DataError(f"The target {quote_text(name)} may be {matches[0]} or {matches[1]}. Use the full path.")
    return matches[0]


def _is_column_name(name: str, input_path: Path) -> bool:
    """Return whether `name` is a column number, a field of the array, or a partition key."""
    fields = open_npy(input_path).fields if is_npy(input_path) else None
    is_column_number = bool(re.fullmatch(r"(column )?\d+", fold_text(name)))
    return is_column_number or fold_text(name) in map(fold_text, [*(fields or ()), *get_partition_keys(input_path)])


def _format_path(path: Path) -> str:
    """Include the parent directory, because input and target shards often have the same file names."""
    return quote_text(str(Path(path.parent.name, path.name)))
