"""Read rows of a `.npy` file. It is not memory-mapped, because truncating a mapped file raises SIGBUS."""

import os
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.system.limits import get_limits
from torch_gd.tables.readers.arrow import convert_numpy_column
from torch_gd.tables.readers.opening import read_first_bytes, translate_read_errors
from torch_gd.tables.table import Column, check_column_count


class NpyFile:
    """A numeric or structured array on disk. Reads are thread-safe, and raise a `DataError` if the file changes."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._version = _get_file_version(path.stat())
        array = np.load(path, mmap_mode="r", allow_pickle=False)  # only the header is read
        if not isinstance(array, np.memmap):
            raise DataError(f"{path.name} is not a .npy file. Save it with numpy.save.")
        self.dtype = array.dtype
        self.fields = array.dtype.names
        if array.ndim not in ((1,) if self.fields else (1, 2)):
            raise DataError(f"The array has shape {array.shape}; expected (n_samples, n_columns).")
        if not self.fields and self.dtype.kind not in "fiub":
            raise DataError(f"The array has dtype {self.dtype}; expected real numbers.")
        for name in self.fields or ():
            # With a zero-size field, the header could claim any number of rows.
            if self.dtype[name].base.names is not None or not self.dtype[name].itemsize:
                raise DataError(f"The field {quote_text(name)} is nested or empty. Save numbers, dates or text.")
        self.row_count = len(array)
        self._items_per_row = array.shape[1] if array.ndim == 2 else 1
        self.column_count = len(self.fields) if self.fields else self._items_per_row
        check_column_count(self.column_count)
        self.nbytes = array.nbytes
        self._data_offset = array.offset
        self._is_column_major = not array.flags.c_contiguous
        self._row_bytes = self._items_per_row * self.dtype.itemsize
        # A multiple of 8 rows allows a checksum over uint64. A column-major file needs one read per column.
        min_groups = 512 if self._is_column_major else 1
        self._buffer_rows = 8 * max(min_groups, get_limits().npy_buffer_bytes // (8 * max(1, self._row_bytes)))
        self._checksums: dict[int, int] = {}

    def iterate_buffers(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows `start` to `stop` in chunks: a slice relative to `start`, and a buffer that is reused."""
        buffer = np.empty(min(self._buffer_rows, stop - start) * self._row_bytes, np.uint8)
        try:
            with self.path.open("rb", buffering=0) as file:
                first = start
                while first < stop:
                    last = min(stop, (first // self._buffer_rows + 1) * self._buffer_rows)
                    content = buffer[: (last - first) * self._row_bytes]
                    rows = self._read_into(file, content, first, last)
                    if last - first == self._buffer_rows:  # a write through a memory map may not update the mtime
                        checksum = int(content.view(np.uint64).sum())
                        self._check_unchanged(self._checksums.setdefault(first, checksum) == checksum)
                    yield slice(first - start, last - start), rows
                    first = last
                self._check_unchanged(_get_file_version(os.fstat(file.fileno())) == self._version)
        except OSError as error:
            raise DataError(f"{self.path} can no longer be read: {error.strerror}. Restore it.") from error

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return a column-major array of shape (n, column_count), or (n, 1) of a structured dtype."""
        array = np.empty((stop - start, self._items_per_row), self.dtype, order="F")
        for rows, buffer in self.iterate_buffers(start, stop):
            array[rows] = buffer
        return array

    def read_columns(self, start: int, stop: int) -> list[Column]:
        """Return the rows `start` to `stop` as table columns."""
        array = self.read_rows(start, stop)
        return list(map(convert_numpy_column, [array[name][:, 0] for name in self.fields] if self.fields else array.T))

    def _read_into(self, file: IO[bytes], content: np.ndarray, first: int, last: int) -> np.ndarray:
        is_column_major = self._is_column_major
        for index, segment in enumerate(content.reshape(self._items_per_row if is_column_major else 1, -1)):
            item_offset = index * self.row_count + first if is_column_major else first * self._items_per_row
            file.seek(self._data_offset + self.dtype.itemsize * item_offset)
            self._check_unchanged(file.readinto(segment) == len(segment))  # type: ignore[attr-defined]
        return content.view(self.dtype).reshape(
            (last - first, self._items_per_row), order="F" if is_column_major else "C"
        )

    def _check_unchanged(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise DataError(f"{self.path} changed while it was being read. Start again once it is complete.")


def open_npy(path: Path) -> NpyFile:
    """Open `path`, and convert NumPy's errors for a corrupted header to a `DataError`."""
    error_types = (OSError, ValueError, EOFError, SyntaxError, TypeError, ArithmeticError, tokenize.TokenError)
    with translate_read_errors(f"The .npy file {quote_text(path.name)}", *error_types), np.errstate(over="raise"):
        return NpyFile(path)


def is_npy(path: Path) -> bool:
    """Return whether the file starts with the `.npy` signature."""
    return read_first_bytes(path, 6) == b"\x93NUMPY"


def _get_file_version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
