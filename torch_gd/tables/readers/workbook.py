"""Read one sheet of a workbook as a table."""

import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.cells import fold_text, is_number
from torch_gd.tables.memory import check_archive_size, check_free_memory
from torch_gd.tables.readers.context import ReadContext
from torch_gd.tables.readers.layout import Grid, detect_layout, pad_row
from torch_gd.tables.readers.opening import open_decompressed, translate_read_errors
from torch_gd.tables.table import Column, Table, find_column_index
from torch_gd.tables.text_column import TextColumn

BYTES_PER_CELL = 100  # an estimate for calamine, the Python lists and Arrow together
MAX_SCANNED_BYTES = 2**22  # of a sheet's XML; scanning larger sheets would slow down every large workbook
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]*><(?:v|is|f)\b')
_READ_ERRORS = (
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
)


@translate_read_errors("The workbook (or zip archive, which must be unpacked first)", *_READ_ERRORS)
def read_workbook(path: Path, context: ReadContext) -> Table:
    """Read the sheet `data.sheet`, or else the only non-empty one, or else the only one with an expected name."""
    data = context.data
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive_size(archive)
            if data.sheet is None:  # otherwise the oversized sheet may be one that is never read
                _check_small_sheets(archive)
    with open_decompressed(path) as file:
        workbook = CalamineWorkbook.from_filelike(file)
    names = workbook.sheet_names
    if data.sheet is not None:
        try:
            names = [names[find_column_index(names, data.sheet, "")]]
        except DataError:
            raise DataError(
                f"data.sheet={data.sheet!r} matches no sheet. The sheets are {format_names(names)}."
            ) from None
    sheets = {name: _read_sheet(workbook, name, data.decimal or ".", context.rules.fill_merged_cells) for name in names}
    names = [name for name in names if sheets[name]]
    notices = []
    if len(names) > 1:
        expected = set(map(fold_text, context.expected_names))
        matches = [name for name in names if any(expected & set(map(fold_text, row)) for row in sheets[name][:50])]
        if len(matches) != 1:
            raise DataError(f"The workbook has the sheets {format_names(names)}. Choose one with data.sheet.")
        names = matches
        notices.append(f"Read the sheet {quote_text(names[0])}. Set data.sheet for another.")
    rows = sheets[names[0]] if names else []
    layout = detect_layout(rows, data.header, context.expected_names)
    row_numbers = range(layout.first_data_row + 1, len(rows) + 1)
    body = [pad_row(rows[number - 1], number, layout.column_count, has_delimiter=True) for number in row_numbers]
    cells_by_column = zip(*body, strict=True) if body else [()] * layout.column_count
    columns: list[Column] = list(map(TextColumn.from_cells, cells_by_column))
    return Table(layout.header, columns, row_numbers, is_text_or_workbook=True, notices=notices + layout.notices)


def _check_small_sheets(archive: zipfile.ZipFile) -> None:
    """Check each sheet's extent in its XML, because calamine allocates all empty cells before it reports one."""
    for member in archive.infolist():
        if member.filename.startswith("xl/worksheets/") and member.file_size <= MAX_SCANNED_BYTES:
            cells = _FILLED_CELL.findall(archive.read(member))
            row_count = max((int(row) for _, row in cells), default=0)
            column_count = max(map(_parse_column_letters, {letters for letters, _ in cells}), default=0)
            _check_extent(row_count, column_count, Path(member.filename).name)


def _parse_column_letters(letters: bytes) -> int:
    """Return 1 for A, 26 for Z and 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _check_extent(row_count: int, column_count: int, sheet_name: str) -> None:
    """Raise a `DataError` if the sheet does not fit in memory: one distant cell can imply millions of empty ones."""
    check_free_memory(
        BYTES_PER_CELL * row_count * column_count,
        f"The {row_count:,} rows by {column_count:,} columns of the sheet {quote_text(sheet_name)}",
        "Delete stray cells outside the table, or save it as CSV.",
    )


def _read_sheet(workbook: CalamineWorkbook, name: str, decimal_mark: str, fill_merged_cells: bool) -> Grid:
    """Return the cells as text. A merged cell fills each of its rows, and a merged number each column too."""

    def format_value(value: Any) -> str:
        return repr(value).removesuffix(".0").replace(".", decimal_mark) if isinstance(value, float) else str(value)

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=fill_merged_cells)
    except MergedCellsNotSupported:  # OpenDocument
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    row_count, column_count = (last + 1 for last in sheet.end or (-1, -1))
    _check_extent(row_count, column_count, name)
    blank = [""] * column_count
    rows = [blank if row == blank else list(map(format_value, row)) for row in sheet.to_python(skip_empty_area=False)]
    filled_counts = [column_count - row.count("") for row in rows]
    for (top, left), (bottom, right) in (fill_merged_cells and sheet.merged_cell_ranges) or []:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value = rows[top][left]
        fills_columns = is_number(value) and filled_counts[top] > 1  # a title that spans the table stays one cell
        stop = min(right + 1, len(rows[top])) if fills_columns else left + 1
        for index in range(top, min(bottom + 1, len(rows))):
            if filled_counts[index]:  # an otherwise blank row is only the lower part of a tall row
                rows[index][left:stop] = [value] * (stop - left)
    return rows
