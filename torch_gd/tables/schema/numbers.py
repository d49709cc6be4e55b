"""Parse a column as numbers, with decimal marks, units and the user's missing-value markers."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.cells import (
    BOOLEAN_VALUES,
    MISSING_NUMBER_MARKERS,
    fold_text,
    is_number,
    parse_number,
    parse_quantity,
)
from torch_gd.tables.table import Column, Table, as_text, format_list_override
from torch_gd.tables.text_column import TextColumn

MAX_MARKER_LENGTH = 30  # longer text is not suggested as a missing-value marker
_UNSPLIT_NUMBERS = re.compile(r"[-+]?[\d.,]+(?:[ ;|]+(?:[-+]?[\d.,]+|\?))+")


class ParsedNumbers(NamedTuple):
    """The distinct cells of a text column, parsed with one decimal mark."""

    decimal_mark: str
    values: np.ndarray  # NaN for a missing or invalid cell
    invalid_mask: np.ndarray
    units: dict[str, int]  # the index of the first cell with each unit; 0 needs no unit


def parse_leniently(table: Table, column: TextColumn) -> ParsedNumbers:
    """Parse `column` with the decimal mark that leaves the fewest invalid rows. A tie goes to the likelier mark."""
    marks = table.allowed_decimal_marks
    if len(marks) > 1 and table.decimal_mark in ("", ".") and "," not in column.characters:
        marks = "."
    elif len(marks) > 1 and table.decimal_mark in ("?", ","):
        marks = ",."
    for mark in set(marks) - column.parse_cache.keys():
        column.parse_cache[mark] = _parse_cells(column, mark)
    candidates = [column.parse_cache[mark] for mark in marks]
    return min(candidates, key=lambda parsed: column.count_cells()[parsed.invalid_mask].sum())


def _parse_cells(column: TextColumn, decimal_mark: str) -> ParsedNumbers:
    values = np.full(len(column.cells), np.nan)
    invalid_mask = np.zeros(len(column.cells), bool)
    units: dict[str, int] = {}
    labels = {
        index: label for index, label in enumerate(column.labels) if label.casefold() not in MISSING_NUMBER_MARKERS
    }
    if all(label.lower() in BOOLEAN_VALUES for label in labels.values()):
        values[list(labels)] = [BOOLEAN_VALUES[label.lower()] for label in labels.values()]
        return ParsedNumbers(decimal_mark, values, invalid_mask, units)
    for index, label in labels.items():
        if quantity := parse_quantity(label, decimal_mark):
            values[index] = quantity[0]
            if any(quantity):
                units.setdefault(quantity[1], index)
        else:
            invalid_mask[index] = True
    if len(units) == 1:
        for index in np.flatnonzero(invalid_mask).tolist():
            invalid_mask[index] = not is_bare_unit(labels[index], next(iter(units)))
    return ParsedNumbers(decimal_mark, values, invalid_mask, units)


def is_bare_unit(label: str, unit: str) -> bool:
    """Return whether `label` is a missing number with `unit`, such as "null bhp"."""
    return len(unit) > 1 and label.endswith(unit) and fold_text(label.removesuffix(unit)) in MISSING_NUMBER_MARKERS


def is_unsplit_numbers(label: str) -> bool:
    """Return whether `label` is several numbers with separators, and not a telephone number."""
    return bool(_UNSPLIT_NUMBERS.fullmatch(label)) and not re.match(r"\+|0\d", label)


def parse_numeric_column(table: Table, index: int) -> np.ndarray:
    """Return one number per row, NaN for a missing cell. Raise a `DataError` that names the first invalid cell."""
    column = table.cast_columns[index]
    if not isinstance(column, TextColumn):
        if column.ndim > 1 or column.dtype.kind == "M":
            raise DataError(f"{table.describe_cell(index, np.ones(len(table), bool))} is not a number.")
        return column
    parsed = parse_leniently(table, column)
    invalid_mask = parsed.invalid_mask.copy()
    if "" in parsed.units:  # among numbers without a unit, 1o is a typo
        invalid_mask[[code for code in parsed.units.values() if not is_number(column.labels[code])]] = True
    if invalid_mask.any():
        row_mask = invalid_mask[column.codes]
        hint = _get_invalid_cell_hint(column.labels[column.codes[row_mask.argmax()]], parsed.decimal_mark)
        raise DataError(f"{table.describe_cell(index, row_mask)} is not a number. Correct the cell.{hint}")
    if len(table.allowed_decimal_marks) > 1:
        _check_thousands_separator(table, index, column, parsed.decimal_mark)
    units = parsed.units.keys() if "%" in parsed.units else parsed.units.keys() - {""}
    if len(units) > 1:
        unit_counts = Counter(_get_row_units(table, index))
        raise make_mixed_units_error(table, index, units, max(sorted(units), key=lambda unit: unit_counts[unit]))
    return parsed.values[column.codes]


def _get_invalid_cell_hint(label: str, decimal_mark: str) -> str:
    if is_number(label):
        return " Its decimal mark differs from that of the other cells or of data.decimal."
    if _UNSPLIT_NUMBERS.fullmatch(label):
        return " If these are several cells, set data.separator, as in data.separator=whitespace."
    if parse_quantity(label, decimal_mark):
        return " Other cells have no unit."
    if len(label) <= MAX_MARKER_LENGTH and label.isprintable():
        return f" If it means a missing value, fit with {format_list_override('data.missing_values', [label])}."
    return ""


def _get_row_units(table: Table, index: int) -> list[str | None]:
    """Return the unit of each row, or None where there is no number or a 0 without a unit."""
    column = as_text(table.columns[index])
    decimal_mark = parse_leniently(table, column).decimal_mark
    quantities = [parse_quantity(label, decimal_mark) for label in column.labels]
    units = [quantity[1] if quantity and any(quantity) else None for quantity in quantities]
    return [units[code] for code in column.codes]


def make_mixed_units_error(table: Table, index: int, units: Collection[str], expected_unit: str) -> DataError:
    """Return the error for a column with several `units`. It names the first cell without `expected_unit`."""
    row_mask = np.array([unit in units and unit != expected_unit for unit in _get_row_units(table, index)])
    unit_names = format_names(sorted(unit or "none" for unit in units))
    return DataError(
        f"Column {quote_text(table.names[index])} mixes units: {unit_names}. "
        f"The first mismatch is in {table.describe_row(index, row_mask)}. Convert them to one unit."
    )


def get_column_unit(table: Table, index: int) -> str:
    """Return "%", a currency or a word such as kg, or "" for numbers without a unit."""
    column = table.cast_columns[index]
    return max(parse_leniently(table, column).units, default="") if isinstance(column, TextColumn) else ""


def _check_thousands_separator(table: Table, index: int, column: TextColumn, decimal_mark: str) -> None:
    """Accept 1,234 as 1234 only with evidence: 1,234.5 in its column, or 1.5 in another column."""
    separator = ".,".replace(decimal_mark, "")
    if separator not in column.characters:
        return
    numbers = [re.sub(r"\D+$", "", label) if parse_quantity(label, decimal_mark) else "" for label in column.labels]
    if any(number.count(separator) + (decimal_mark in number) > 1 for number in numbers):
        return
    ambiguous_mask = np.array([separator in number for number in numbers])
    if ambiguous_mask.any() and (
        table.decimal_mark != decimal_mark or any(decimal_mark in number for number in numbers)
    ):
        raise DataError(
            f"{table.describe_cell(index, ambiguous_mask[column.codes])} may have a decimal mark or a thousands "
            "separator. Set data.decimal='.' or data.decimal=','."
        )


def clear_missing_values(table: Table, markers: Sequence[float | str]) -> Table:
    """Return `table` with every cell emptied that equals one of `markers`, the option missing_values."""
    if not markers:
        return table
    text_markers = {fold_text(marker) for marker in markers if isinstance(marker, str)}
    numeric_markers = [marker for marker in markers if not isinstance(marker, str)]
    numeric_markers += [number[0] for marker in text_markers if (number := parse_number(marker, "."))]
    decimal_mark = "," if table.decimal_mark in ("?", ",") else "."

    def is_marker(label: str) -> bool:
        quantity = parse_quantity(label, decimal_mark) if numeric_markers else None
        return label.casefold() in text_markers or (quantity is not None and quantity[0] in numeric_markers)

    def clear_column(column: Column, cast_column: Column) -> Column:
        if isinstance(cast_column, TextColumn):
            row_mask = np.array([is_marker(label) for label in cast_column.labels], bool)[cast_column.codes]
        elif cast_column.dtype.kind == "M":
            return column
        else:
            dtype = cast_column.dtype if cast_column.dtype.kind == "f" else float  # -99.9 is rounded like the column
            with np.errstate(over="ignore"):
                row_mask = np.isin(cast_column, np.array(numeric_markers, dtype))
        if not row_mask.any():
            return column
        return column.clear_rows(row_mask) if isinstance(column, TextColumn) else np.where(row_mask, np.nan, column)

    return replace(table, columns=list(map(clear_column, table.columns, table.cast_columns)))
