"""Drop the rows of a text file or sheet that are not observations: totals, comments and footers."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torch_gd.system.formatting import format_count, format_names
from torch_gd.tables.cells import is_word, parse_quantity
from torch_gd.tables.schema.numbers import parse_leniently
from torch_gd.tables.table import Column, Table, as_text
from torch_gd.tables.text_column import TextColumn

MAX_FOOTER_ROWS = 20
MAX_TOTAL_ROWS = 1000  # with more labeled rows, the word is part of the data
_SUM_WORDS = r"(?:sub)?total[se]?|sum|(?:zwischen)?summe|(?:ins)?gesamt"
_TOTAL_LABEL = re.compile(rf"\b(?:{_SUM_WORDS})\b", re.IGNORECASE)
_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    **dict.fromkeys(["average", "avg", "mean"], np.mean),
    "median": np.median,
    "minimum": np.min,
    "maximum": np.max,
}
_STATISTIC_LABEL = re.compile(rf"(?:grand )?({_SUM_WORDS}|{'|'.join(_STATISTICS)})(?: ?:)?", re.IGNORECASE)
_FRACTION_AND_EXPONENT = re.compile(r"(?:[.,](\d+))?(?:[eE]([-+]?\d{1,3}))?\D*$")


def drop_non_data_rows(table: Table, verify_statistics: bool) -> Table:
    """Return `table` without its footer, totals and comments. `verify_statistics` is passed to `drop_footer`."""
    table = drop_footer(table, verify_statistics=verify_statistics)
    columns = [values for column in table.cast_columns if (values := _get_numbers(table, column)) is not None]
    total_rows = _find_labeled_totals(table, columns)
    total_rows += _find_unlabeled_total(table, columns, total_rows)
    keep_mask = np.ones(len(table), bool)
    notices = []
    for kind, rows in {"total": sorted(total_rows), "comment": _find_comments(table)}.items():
        if rows:
            keep_mask[rows] = False
            notices.append(describe_skipped_rows(kind, [table.row_numbers[row] for row in rows]))
    return replace(table[keep_mask], notices=table.notices + notices) if notices else table


def drop_footer(table: Table, is_prediction: bool = False, verify_statistics: bool = False) -> Table:
    """Return `table` without its trailing blank rows, statistics and footer text.

    If `is_prediction`, a row that could be data is kept. If `verify_statistics`, a row labeled like a statistic is
    dropped only if its numbers are that statistic.
    """
    keep_mask = ~table.find_blank_rows()
    labels: dict[int, str] = {}
    for row in np.flatnonzero(keep_mask)[::-1][:MAX_FOOTER_ROWS].tolist():
        if (label := _get_footer_label(table, row, is_prediction)) is None:
            break
        labels = {row: label} | labels
    statistics = {
        row: match[1].lower() for row, label in labels.items() if (match := _STATISTIC_LABEL.fullmatch(label))
    }
    for row, name in statistics.items() if verify_statistics else ():
        # The data may end at any earlier row with such a label.
        if not any(_is_statistic(table, row, name, stop) for stop in statistics if stop <= row):
            del labels[row]
    keep_mask[list(labels)] = False
    end = int(np.flatnonzero(keep_mask).max(initial=-1)) + 1
    trimmed = table if end == len(table) else table[:end]
    if not labels:
        return trimmed
    if min(labels) < end:
        trimmed = trimmed[~np.isin(np.arange(end), list(labels))]
    notice = f"Skipped {format_count(len(labels), 'row')} below the table: {format_names(list(labels.values()), 2)}."
    return replace(trimmed, notices=[*table.notices, notice])


def describe_skipped_rows(kind: str, row_numbers: list[int]) -> str:
    """Return the notice for skipped rows of one `kind`."""
    listed = ", ".join(map(str, row_numbers[:8])) + (", …" if len(row_numbers) > 8 else "")
    return f"Skipped {format_count(len(row_numbers), f'{kind} row')}, at row {listed}."


def _get_numbers(table: Table, column: Column) -> np.ndarray | None:
    if not isinstance(column, TextColumn):
        return column
    return parse_leniently(table, column).values[column.codes] if _has_numbers(column) else None


def _has_numbers(column: TextColumn) -> bool:
    return any(parse_quantity(label, mark) for label in column[:20].labels for mark in ".,")


def _find_comments(table: Table) -> list[int]:
    """Return the commented-out rows, which have the regular number of cells."""
    first_column = table.cast_columns[0]
    if not isinstance(first_column, TextColumn):
        return []
    rows = np.flatnonzero(first_column.find_matches("^# "))
    return rows.tolist() if 2 * len(rows) < len(table) else []


def _find_total_labels(table: Table) -> np.ndarray:
    """Return the mask of rows that contain a word such as "total" or "sum"."""
    label_mask = np.zeros(len(table), bool)
    for column in table.cast_columns:
        if isinstance(column, TextColumn) and column.find_matches(f"(?i){_SUM_WORDS}").any():
            label_mask |= np.array([bool(_TOTAL_LABEL.search(cell)) for cell in column.cells])[column.codes]
    return label_mask


def _find_labeled_totals(table: Table, columns: list[np.ndarray]) -> list[int]:
    """Return the labeled rows in which at least half of the numbers are sums. A company may be called Total."""
    label_mask = _find_total_labels(table)
    if not (columns and 0 < label_mask.sum() <= MAX_TOTAL_ROWS):
        return []
    total_rows = []
    bounds = [-1, *np.flatnonzero(label_mask).tolist(), len(table)]
    grand_totals = [np.nansum(column[~label_mask]) for column in columns]
    for previous_row, row, next_row in zip(bounds, bounds[1:], bounds[2:], strict=False):
        # A subtotal may follow or precede its group.
        groups = [
            slice(start, stop) for start, stop in ((previous_row + 1, row), (row + 1, next_row)) if stop - start > 1
        ]
        sums = [grand_totals, *([np.nansum(column[group]) for column in columns] for group in groups)]
        values = np.array([column[row] for column in columns])
        if 2 * _is_close(values, np.array(sums)).sum(1).max() >= max(1, np.isfinite(values).sum()):
            total_rows.append(row)
    return total_rows


def _find_unlabeled_total(table: Table, columns: list[np.ndarray], labeled_rows: list[int]) -> list[int]:
    """Return the last or the first row if it is the sum of every column, and that is unlikely to be chance."""

    def is_sum(value: float, terms: np.ndarray) -> bool:
        return _is_close(value, np.nansum(terms)) and not (abs(terms) >= abs(value)).any()

    rows = np.delete(np.arange(len(table)), labeled_rows)
    if len(rows) <= 3:
        return []
    text_columns = [column for column in table.cast_columns if isinstance(column, TextColumn)]
    for row, other_rows in ((rows[-1], rows[:-1]), (rows[0], rows[1:])):
        filled = [column for column in columns if not np.isnan(column[row])]
        has_empty_label = any(not column.cells[column.codes[row]].strip() for column in text_columns)
        is_testable = len(filled) > 1 and (has_empty_label or len(other_rows) > 4)
        if is_testable and all(is_sum(column[row], column[other_rows]) for column in filled):
            return [int(row)]
    return []


def _is_close(value: Any, expected: Any) -> Any:
    """Compare elementwise, up to the rounding of a printed number."""
    return abs(expected - value) < 1e-3 * abs(value)


def _is_statistic(table: Table, row: int, name: str, stop: int) -> bool:
    """Return whether each number in `row` is the statistic `name` of the rows before `stop`, as it is rounded."""
    compute_statistic = _STATISTICS.get(name, np.sum)
    columns = zip((_get_numbers(table, column) for column in table.cast_columns), table.columns, strict=True)
    numeric = [(values, cells) for values, cells in columns if values is not None and np.isfinite(values[row])]
    data_mask = np.arange(len(table)) < stop
    data_mask[_find_comments(table)] = False

    def is_match(values: np.ndarray, cells: Column, row_mask: np.ndarray) -> bool:
        data = values[row_mask & np.isfinite(values)]
        expected = compute_statistic(data) if len(data) else np.nan
        tolerance = _get_rounding_error(as_text(cells[row : row + 1]).labels[0])
        return bool(_is_close(values[row], expected) or abs(values[row] - expected) <= tolerance)

    row_masks = (data_mask, data_mask & ~_find_total_labels(table))  # "Total" may label data or a subtotal
    return any(all(is_match(values, cells, row_mask) for values, cells in numeric) for row_mask in row_masks)


def _get_rounding_error(label: str) -> float:
    """Return half a unit in the last digit of the number `label`."""
    match = _FRACTION_AND_EXPONENT.search(label)
    assert match is not None
    return float(f"0.500001e{int(match[2] or 0) - len(match[1] or '') - 2 * ('%' in label)}")


def _get_footer_label(table: Table, row: int, is_prediction: bool) -> str | None:
    """Return the text of `row` if it is footer text or labels a statistic, and otherwise None."""
    cells = [(column, as_text(column[row : row + 1]).labels[0]) for column in table.columns]
    filled = [(column, label) for column, label in cells if label]
    words = [(column, label) for column, label in filled if is_word(label) and not parse_quantity(label, ".")]
    if len(words) != 1 or len(cells) == 1:
        return None
    column, label = words[0]
    if not isinstance(column, TextColumn) or (is_prediction and not _has_numbers(column)):
        return None
    # A word that other rows contain too, such as the rating "average", is data.
    is_unique = column.count_cells()[column.codes[row]] == 1
    return label if is_unique and (len(filled) == 1 or _STATISTIC_LABEL.fullmatch(label)) else None
