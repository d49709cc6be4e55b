"""`Table`, the common output of all readers: named columns of numbers, dates, vectors or text."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.system.quota import get_core_count
from torch_gd.tables.cells import fold_text, normalize_text
from torch_gd.tables.text_column import TextColumn

T = TypeVar("T")

MAX_COLUMNS = 100_000  # a wider table is probably transposed
MIN_THREADED_ROWS = 2_000  # for shorter columns, the thread overhead exceeds the work

# An array contains numbers (n,), vectors (n, k) or datetime64 (n,). NaN and NaT are missing values.
Column = np.ndarray | TextColumn


@dataclass
class Table:
    """A table, or one chunk of its rows."""

    header: list[str] | None  # not normalized
    columns: list[Column]
    row_numbers: range | np.ndarray  # as a spreadsheet shows them
    allowed_decimal_marks: str = ".,"
    decimal_mark: str = ""  # resolves 1.234 and 1,234; "" if unknown, and "?" if even 1.234 is ambiguous
    day_first: bool | None = None  # the option data.day_first
    is_text_or_workbook: bool = False  # such a source may have blank rows and footers
    text_encoding: str | None = None  # None if it is Unicode and was detected
    index_columns: tuple[str, ...] = ()  # the columns that were a data frame's index
    shard_name: str = ""
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_column_count(len(self.columns))

    @cached_property
    def names(self) -> list[str]:
        """A unique name for each column."""
        names = []
        counts = Counter[str]()
        for column_number, cell in enumerate(self.header or [""] * len(self.columns), 1):
            name = base_name = normalize_text(cell) or f"column {column_number}"
            while counts[name]:
                counts[base_name] += 1
                name = f"{base_name} ({counts[base_name]})"
            counts[name] += 1
            names.append(name)
        return names

    @cached_property
    def cast_columns(self) -> list[Column]:
        """`columns`, with each text column that contains only numeric literals cast to an array."""
        decimal_mark = "," if self.decimal_mark in ("?", ",") or self.allowed_decimal_marks == "," else "."

        def cast_column(column: Column) -> Column:
            if not isinstance(column, TextColumn) or column.is_categorical:
                return column
            numbers = column.cast_to_numbers(decimal_mark)
            return column if numbers is None else numbers

        if not any(isinstance(column, TextColumn) for column in self.columns):
            return list(self.columns)
        return map_columns(len(self), cast_column, self.columns)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> "Table":
        row_numbers = self.row_numbers[rows] if isinstance(rows, slice) else np.asarray(self.row_numbers)[rows]
        return replace(self, columns=[column[rows] for column in self.columns], row_numbers=row_numbers)

    def find_blank_rows(self) -> np.ndarray:
        """Return the mask of rows in which every cell is empty."""
        blank_mask = np.ones(len(self), bool)
        for column in self.columns:
            blank_mask &= find_empty_rows(column)
            if not blank_mask.any():
                break
        return blank_mask

    def describe_cell(self, index: int, row_mask: np.ndarray) -> str:
        """Format the column name, row number and value of the first cell of column `index` in `row_mask`."""
        return f"Column {quote_text(self.names[index])}, {self.describe_row(index, row_mask)}"

    def describe_row(self, index: int, row_mask: np.ndarray) -> str:
        """Format the row number and value of the first cell of column `index` in `row_mask`."""
        row = int(row_mask.argmax())
        cell = self.columns[index][row : row + 1]
        value = cell.labels[0] if isinstance(cell, TextColumn) else str(cell[0])
        shard = f" of {quote_text(self.shard_name)}" if self.shard_name else ""
        return f"row {self.row_numbers[row]}{shard}: {quote_text(value)}"


def map_columns(row_count: int, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """Apply `function` like `map`, on threads if `row_count` is large."""
    if row_count < MIN_THREADED_ROWS:
        return list(map(function, *columns))
    with ThreadPoolExecutor(get_core_count()) as pool:
        return list(pool.map(function, *columns))


def find_empty_rows(column: Column) -> np.ndarray:
    """Return the mask of the empty cells of `column`."""
    if isinstance(column, TextColumn):
        return column.find_empty_rows()
    return np.isnan(column) if column.ndim == 1 else np.asarray(np.isnan(column).all(1))


def scatter_rows(values: np.ndarray, row_mask: np.ndarray, fill_value: float) -> np.ndarray:
    """Return a matrix with `values` in the rows of `row_mask`, and `fill_value` in the others."""
    result = np.full((len(row_mask), values.shape[1]), fill_value, values.dtype)
    result[row_mask] = values
    return result


def as_text(column: Column) -> TextColumn:
    """Convert any column to text. Integer values get no decimal mark."""
    if isinstance(column, TextColumn):
        return column
    if column.ndim == 1 and column.dtype.kind in "iu":  # hashing is several times as fast as sorting
        encoded = pa.array(column).dictionary_encode()
        values, codes = np.asarray(encoded.dictionary), np.asarray(encoded.indices)
    else:
        values, codes = np.unique(column, return_inverse=True, axis=0 if column.ndim == 2 else None)
    cells = ["" if cell in ("nan", "NaT") else cell.removesuffix(".0") for cell in map(str, values)]
    return TextColumn.from_codes(cells, codes.reshape(-1))


def check_column_count(count: int) -> None:
    """Raise a `DataError` if `count` exceeds MAX_COLUMNS."""
    if count > MAX_COLUMNS:
        raise DataError(
            f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that each row is one observation."
        )


def find_column_index(names: Sequence[str], requested: str | int, option_name: str) -> int:
    """Return the index of a column that is requested by its case-insensitive name or its 1-based number."""
    text = normalize_text(str(requested))
    is_column_number = text.isdecimal() and len(text) < 9 and 1 <= int(text) <= len(names)
    if is_column_number and isinstance(requested, int):
        return int(text) - 1
    matches = [index for index, name in enumerate(names) if name == text]
    matches = matches or [index for index, name in enumerate(names) if fold_text(name) == fold_text(text)]
    if len(matches) > 1 or (matches and f"{names[matches[0]]} (2)" in names):
        raise DataError(f"{option_name}: several columns are named {quote_text(text)}. Use the 1-based column number.")
    if matches or is_column_number:
        return matches[0] if matches else int(text) - 1
    suggestions = get_close_matches(text, names[:1000], 1)
    hint = f" Did you mean {quote_text(suggestions[0])}?" if suggestions else ""
    raise DataError(
        f"{option_name}: there is no column {quote_text(text)}.{hint} The columns are {format_names(names, 40)}."
    )


def find_column_indices(table: Table, requested_columns: Iterable[str | int], option_name: str) -> list[int]:
    """Apply `find_column_index` to each requested column, and add hints about the file to its error."""
    try:
        return [find_column_index(table.names, requested, option_name) for requested in requested_columns]
    except DataError as error:
        raise make_column_error(table, str(error)) from None


def make_column_error(table: Table, message: str, replacement: str = "the 1-based column number") -> DataError:
    """Return the error for a column that was not found, with hints. `replacement` names a column without a header."""
    hints = list(table.notices)
    if table.is_text_or_workbook and (len(table.columns) < 3 or any(mark in table.names[0] for mark in ",;|")):
        hints.append("If the columns were split incorrectly, set data.separator, as in data.separator=whitespace.")
    elif table.header is None:
        alternative = " or set data.header" if table.is_text_or_workbook else ""
        hints.append(f"There is no header, so use {replacement}{alternative}.")
    return DataError(" ".join([message, *hints]))


def format_list_override(key: str, texts: Sequence[str]) -> str:
    """Return the shell argument that sets the option `key` to the list `texts`."""
    items = [text if text.isidentifier() else json.dumps(text, ensure_ascii=False) for text in texts]
    override = f"{key}=[{','.join(items)}]"
    return override if all(map(str.isidentifier, items)) else f"'{override}'"
