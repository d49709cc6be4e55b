"""Locate the table among the rows of a text file or a sheet: its title rows, header and column count."""

from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_count, format_names
from torch_gd.tables.cells import fold_text, is_number, is_word, normalize_text
from torch_gd.tables.table import check_column_count

Grid = list[list[str]]  # rows of cells, of any lengths


class Layout(NamedTuple):
    """The position and the column names of a table."""

    header: list[str] | None
    first_data_row: int
    column_count: int
    notices: list[str]


def detect_layout(rows: Grid, has_header: bool | None, expected_names: Collection[str]) -> Layout:
    """Return the layout of `rows`. If `has_header` is None, a row with one of `expected_names` is the header."""
    check_column_count(max(map(len, rows[:200]), default=0))
    head: dict[int, list[str]] = {}  # the first non-blank rows, normalized
    for index, row in enumerate(rows):
        if any(row) and any(labels := [normalize_text(cell) for cell in row]):
            head[index] = labels
            if len(head) >= (200 if len(row) < 500 else 20):
                break
    if not head:
        raise DataError("The file has no rows.")
    top, has_expected_name = _find_first_row(head, has_header, expected_names)
    body = [row for index, row in head.items() if index > top and not _has_comment_prefix(row)]
    if has_header is None:
        has_header = has_expected_name or _is_header(head[top], body, top)
    notices = []
    if titles := [" ".join(filter(None, row)) for index, row in head.items() if index < top]:
        notices.append(f"Skipped {format_count(len(titles), 'row')} above the table: {format_names(titles, 2)}.")
    if not has_header:
        return Layout(None, top, Counter(map(len, [head[top], *body])).most_common(1)[0][0], notices)
    names = list(rows[top])
    if names[0].startswith("# ") and fold_text(names[0]) not in map(fold_text, expected_names):  # numpy.savetxt
        names[0] = names[0][2:]
    elif names[0] == "#" and body and all(len(row) == len(names) - 1 for row in body):
        del names[0]
    if body and all(get_trimmed_length(row) == len(names) + 1 for row in body) and _has_row_names(body):
        names.insert(0, "")
    return Layout(names, top + 1, len(names), notices)


def get_trimmed_length(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next((length for length in range(len(row), 0, -1) if normalize_text(row[length - 1])), 0)


def is_comment_row(row: list[str], column_count: int, has_delimiter: bool) -> bool:
    """Return whether a row without `column_count` cells is a comment. An order #1001 or a //path is data."""
    if not row[0].startswith(("#", "//", "```")):
        return False
    if not has_delimiter and row[0] in ("#", "//"):
        return True
    if _has_comment_prefix(row) and len(row) > column_count:
        return True
    may_be_prose = _has_comment_prefix(row) or len(row) == 1 or len(row) > column_count or not has_delimiter
    return may_be_prose and not any(is_number(normalize_text(cell)) for cell in row[1:])


def pad_row(row: list[str], row_number: int, column_count: int, has_delimiter: bool) -> list[str]:
    """Return `row` with `column_count` cells.

    With whitespace instead of a delimiter, the position of an empty cell is unknown, so a short data row is an error.
    """
    if len(row) == column_count:
        return row
    is_short_without_delimiter = not has_delimiter and len(row) < column_count
    if get_trimmed_length(row) > column_count or (is_short_without_delimiter and any(map(is_number, row))):
        raise DataError(
            f"Row {row_number} has {format_count(get_trimmed_length(row), 'cell')} ({format_names(row, 6)}), but the "
            f"table has {format_count(column_count, 'column')}. Correct the row, quote cells that contain the "
            "separator, or set data.separator."
        )
    if is_short_without_delimiter:  # a line of prose
        row = [" ".join(row)]
    return (row + [""] * column_count)[:column_count]


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _has_comment_prefix(row: list[str]) -> bool:
    return bool(row) and row[0].startswith(("# ", "// ", "```"))


def _find_first_row(
    head: dict[int, list[str]], has_header: bool | None, expected_names: Collection[str]
) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row contains an expected name."""
    median_filled = sorted(map(_count_filled, head.values()))[len(head) // 2]
    # A short number may be a column number, which says nothing about the header. A year does.
    names = {
        fold_text(name) for name in expected_names if not name.isdecimal() or len(name) > len(str(median_filled)) + 1
    }
    candidates = list(head.items())[:50]
    if has_header is not False:
        hits = {index: len(names & {fold_text(cell.removeprefix("# ")) for cell in row}) for index, row in candidates}
        if named := [index for index, row in candidates if hits[index] and 2 * _count_filled(row) > median_filled]:
            return max(named, key=lambda index: (hits[index], sum(map(is_word, head[index])))), True
    modal_length = Counter(map(get_trimmed_length, head.values())).most_common(1)[0][0]
    for index, row in candidates:
        first_cell = next(filter(None, row))
        filled_count = _count_filled(row)
        is_sparse = 2 * filled_count <= median_filled or (filled_count < median_filled and first_cell.endswith(":"))
        is_detached = get_trimmed_length(row) != modal_length and not any(map(is_number, head.get(index + 1, [])))
        is_title = (is_sparse or is_detached) and is_word(first_cell)
        if not (is_title or _has_comment_prefix(row) or row[0] == "#"):
            return index, False
    return candidates[0][0], False


def _is_header(row: list[str], body: Grid, row_index: int) -> bool:
    """Return whether `row` has words above the numeric columns of `body`. Raise a `DataError` if it is ambiguous."""
    above_numbers = []
    for index, cell in enumerate(row):
        column = [body_row[index] for body_row in body[:20] if index < len(body_row)]
        if cell and sum(map(is_number, column)) > sum(map(is_word, column)):
            above_numbers.append(cell)
    has_words = any(map(is_word, above_numbers))
    numbers = [cell for cell in above_numbers if is_number(cell)]
    if not numbers:
        return has_words or (any(map(is_word, row)) and not any(map(is_number, row)))
    # pandas names columns 0, 1, 2, …, and wide tables name them by year.
    is_range = (
        len(numbers) > 2 and _are_consecutive(numbers) and not (body and _are_consecutive(body[0][-len(numbers) :]))
    )
    if has_words or (is_range and (numbers[0] == "0" or len(numbers[0]) == 4)):
        raise DataError(
            f"Row {row_index + 1} ({format_names(row, 6)}) may be names or data. "
            "Set data.header=true if it names the columns, or data.header=false."
        )
    return False


def _are_consecutive(cells: list[str]) -> bool:
    are_integers = all(cell.isdecimal() and len(cell) < 19 for cell in cells)
    return are_integers and all(int(right) == int(left) + 1 for left, right in pairwise(cells))


def _has_row_names(rows: Grid) -> bool:
    """Return whether the first column contains row names, for which R writes no header cell."""
    cells = [row[0] for row in rows]
    return len(set(cells)) == len(cells) > 2 and (_are_consecutive(cells) or all(map(is_word, cells)))
