"""A text column: an Arrow array that is dictionary-encoded on demand, so that each distinct cell is parsed once."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_gd.tables.cells import MISSING_NUMBER_MARKERS, normalize_text

ArrowArray: TypeAlias = pa.Array | pa.ChunkedArray

PROBE_CELL_COUNT = 50  # a failing cast is slow, so it is tried on this many cells first


def make_string_array(cells: Iterable[str]) -> pa.Array:
    """Return `cells` as an Arrow array, with lone surrogates replaced."""
    return pa.array([cell.encode(errors="replace") for cell in cells], pa.large_string())


def combine_chunks(array: ArrowArray) -> pa.Array:
    """Return `array` as one chunk. A single chunk is not copied."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _set_nulls(array: ArrowArray, mask: ArrowArray) -> ArrowArray:
    # With a null scalar instead of a null array, pyarrow 17 to 23 corrupts the strings of a sliced array.
    return pc.if_else(mask, pa.nulls(len(array), array.type), array)


class TextColumn:
    """A column of unparsed text. A null is an empty cell."""

    def __init__(self, array: ArrowArray | None, is_categorical: bool = False) -> None:
        if array is not None:
            self.array = array
        self.is_categorical = is_categorical  # whether the source had a categorical dtype
        self.parse_cache: dict[str, Any] = {}  # by decimal mark; see `schema.numbers`
        self._cast_cache: dict[str, np.ndarray | None] = {}

    @classmethod
    def from_cells(cls, cells: Iterable[str]) -> Self:
        """Create a column from one cell per row."""
        return cls(make_string_array(cells))

    @classmethod
    def from_codes(cls, cells: list[str], codes: np.ndarray, is_categorical: bool = False) -> Self:
        """Create a column from its distinct cells and each row's index into them."""
        column = cls(None, is_categorical)
        column._dictionary = cells, codes
        return column

    @cached_property
    def array(self) -> ArrowArray:
        """One cell per row."""
        return make_string_array(self.cells).take(self.codes)

    @cached_property
    def _dictionary(self) -> tuple[list[str], np.ndarray]:
        encoded = combine_chunks(self.array.cast(pa.large_string())).dictionary_encode(null_encoding="encode")
        return [cell or "" for cell in encoded.dictionary.to_pylist()], np.asarray(encoded.indices)

    @property
    def cells(self) -> list[str]:
        """The distinct cells."""
        return self._dictionary[0]

    @property
    def codes(self) -> np.ndarray:
        """Each row's index into `cells`."""
        return self._dictionary[1]

    @cached_property
    def labels(self) -> list[str]:
        """The distinct cells, normalized."""
        return [normalize_text(cell) for cell in self.cells]

    @cached_property
    def characters(self) -> str:
        """The distinct cells concatenated, which is faster to search than each cell."""
        return "".join(self.cells)

    @property
    def is_known_numeric(self) -> bool:
        """Whether `cast_to_numbers` has succeeded with a decimal point."""
        return self._cast_cache.get(".") is not None

    def count_cells(self) -> np.ndarray:
        """Return the row count of each distinct cell."""
        return np.bincount(self.codes, minlength=len(self.cells))

    def find_empty_rows(self) -> np.ndarray:
        """Return the mask of rows that contain only whitespace."""
        return np.asarray(pc.binary_length(pc.utf8_trim_whitespace(self.array)).fill_null(0)) == 0

    def find_matches(self, pattern: str) -> np.ndarray:
        """Return the mask of rows that contain the RE2 `pattern`."""
        return np.asarray(pc.match_substring_regex(self.array, pattern).fill_null(False))

    def cast_to_numbers(self, decimal_mark: str) -> np.ndarray | None:
        """Return float64 values if every cell is missing or a literal such as -1.5e3, and otherwise None.

        This is the vectorized equivalent of `cells.parse_number` for such cells.
        """
        if decimal_mark not in self._cast_cache:
            probe = self[:PROBE_CELL_COUNT].array
            may_succeed = len(self) <= PROBE_CELL_COUNT or _cast_to_float(probe, decimal_mark) is not None
            self._cast_cache[decimal_mark] = _cast_to_float(self.array, decimal_mark) if may_succeed else None
        return self._cast_cache[decimal_mark]

    def clear_rows(self, row_mask: np.ndarray) -> "TextColumn":
        """Return a copy with empty cells in `row_mask`."""
        return TextColumn(_set_nulls(self.array, pa.array(row_mask)), self.is_categorical)

    def __len__(self) -> int:
        return len(self.array if "array" in vars(self) else self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> "TextColumn":
        """Select rows by a slice or a mask."""
        if "array" not in vars(self):
            used_codes, codes = np.unique(self.codes[rows], return_inverse=True)
            return TextColumn.from_codes([self.cells[code] for code in used_codes.tolist()], codes, self.is_categorical)
        array = self.array[rows] if isinstance(rows, slice) else self.array.filter(rows)
        column = TextColumn(array, self.is_categorical)
        column._cast_cache = {mark: values[rows] for mark, values in self._cast_cache.items() if values is not None}
        return column


@cache
def _get_missing_markers() -> pa.Array:
    cases = (str.lower, str.upper, str.title)
    return make_string_array(change_case(marker) for marker in MISSING_NUMBER_MARKERS for change_case in cases)


def _cast_to_float(array: ArrowArray, decimal_mark: str) -> np.ndarray | None:
    if decimal_mark == ",":
        if pc.any(pc.match_substring(array, ".")).as_py():
            return None
        array = pc.replace_substring(array, ",", ".")
    with suppress(pa.ArrowInvalid):
        array[:PROBE_CELL_COUNT].cast(pa.float64())
        return np.asarray(array.cast(pa.float64()))
    array = pc.ascii_trim(array, " ")
    array = _set_nulls(array, pc.is_in(array, _get_missing_markers().cast(array.type)))
    with suppress(pa.ArrowInvalid):
        return np.asarray(array.cast(pa.float64()))
    return None
