"""Split delimited text into cells with pyarrow, block by block. No cell is converted."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_count
from torch_gd.tables.cells import detect_decimal_mark, fold_text
from torch_gd.tables.readers.context import ReadContext
from torch_gd.tables.readers.dialect import Dialect, detect_dialect
from torch_gd.tables.readers.layout import Grid, Layout, detect_layout, get_trimmed_length, is_comment_row, pad_row
from torch_gd.tables.readers.text_file import MAX_ROW_LENGTH
from torch_gd.tables.readers.totals import describe_skipped_rows
from torch_gd.tables.table import Column, Table, as_text, check_column_count
from torch_gd.tables.text_column import TextColumn

# The dialect and the layout are detected from this much of the file.
HEAD_LINES = 300
HEAD_BYTES = 2**20
_LINE_END = re.compile(rb"\r\n?|\n")
_BLANK_LINE = re.compile(rb"(?:\A|(?<=\n)|(?<=\r)(?!\n))(?=[\r\n])")

RaggedRows = dict[int, tuple[int, str]]  # by row index: the cell count and text of a row with an unexpected count


def read_delimited(blocks: Iterator[bytes], context: ReadContext) -> Iterator[Table]:
    """Yield one table for each of `blocks`, which consist of complete lines in UTF-8."""
    first_block = next(blocks, b"")
    if not first_block or first_block.isspace():
        raise DataError("The file is empty.")
    dialect, layout, decimal_mark = _detect_format(_get_head(first_block), context)
    quote = dialect.quote.encode()
    row_offset = 0
    unclosed_row = b""
    for block in chain([first_block], blocks):
        text = _strip_padding(unclosed_row + block, dialect) or b"\n"
        regular, ragged, unclosed_row = _parse_complete_rows(text, dialect, layout.column_count)
        row_count = len(regular) + len(ragged)
        ragged_cells = {
            index: [""] if row[0].startswith(context.rules.comment_prefixes) else row
            for index, row in _split_ragged_rows(ragged, dialect).items()
        }
        table = _merge_rows(regular, ragged_cells, row_offset, layout, dialect.separator != " ")
        # Blank lines are not copied to the output, and later they are indistinguishable from rows of empty cells.
        if context.is_prediction and layout.column_count > 1 and table.find_blank_rows().any():
            _, marked_rows = _parse_csv(_BLANK_LINE.sub(b"\0", text), dialect, layout.column_count)
            blank_numbers = [row_offset + 1 + index for index, (_, line) in marked_rows.items() if line == "\0"]
            table = table[~np.isin(table.row_numbers, blank_numbers)]
        row_offset += row_count
        if quote in text and text.count(b"\n") > row_count:
            _check_quotes(table, dialect.separator)
        yield replace(table, decimal_mark=decimal_mark, is_text_or_workbook=True)
        if len(unclosed_row) > MAX_ROW_LENGTH:
            break
    if unclosed_row:
        raise DataError(f"Row {row_offset + 1} has a quote that is never closed. Close its quote.")


def concatenate_chunks(chunks: list[Table]) -> Table:
    """Return the chunks of one text file as one table."""
    columns: list[Column] = [
        TextColumn(
            pa.chunked_array([array for segment in segments for array in as_text(segment).array.chunks], pa.string())
        )
        for segments in zip(*(chunk.columns for chunk in chunks), strict=True)
    ]
    row_numbers = np.concatenate([chunk.row_numbers for chunk in chunks])
    notices = list(dict.fromkeys(notice for chunk in chunks for notice in chunk.notices))
    return replace(chunks[-1], columns=columns, row_numbers=row_numbers, notices=notices)


def _get_head(block: bytes) -> bytes:
    for line_count, match in enumerate(_LINE_END.finditer(block), 1):
        if line_count >= HEAD_LINES or (match.end() > HEAD_BYTES and line_count > 5):
            return block[: match.end()]
    return block


def _detect_format(head: bytes, context: ReadContext) -> tuple[Dialect, Layout, str]:
    """Return the dialect, the layout and the `Table.decimal_mark` of a file that starts with `head`."""
    separator = context.data.separator
    first_line = head.splitlines()[0].decode().strip('"')
    if context.is_prediction and [fold_text(first_line)] == list(map(fold_text, context.expected_names)):
        separator = "\x1f"  # the file has only the model's single input, so spaces and commas are part of the cells
    dialect = detect_dialect(head, separator, context.expected_names)
    regular, ragged, _ = _parse_complete_rows(_strip_padding(head, dialect) or b"\n", dialect, 1)
    multi_cell_rows = _split_ragged_rows(ragged, dialect)
    single_cell_rows = iter(_to_grid(regular))
    rows = [
        multi_cell_rows.get(index, [""]) if index in ragged else next(single_cell_rows)
        for index in range(len(regular) + len(ragged))
    ]
    if not any(map(any, rows)) and dialect.quote.encode() in head:
        raise DataError("The first row has a quote that is never closed. Close its quote.")
    layout = detect_layout(rows, context.data.header, context.expected_names)
    cells = list(islice(chain.from_iterable(rows[layout.first_data_row :]), 5000))
    # Decimal commas, semicolons and euros indicate a locale in which 1.234 often means 1234.
    is_ambiguous = (
        (context.encoding and context.encoding.decimal_comma)
        or dialect.separator == ";"
        or any("€" in cell or "EUR" in cell for cell in cells)
    )
    return dialect, layout, context.data.decimal or detect_decimal_mark(cells) or ("?" if is_ambiguous else "")


def _parse_csv(text: bytes, dialect: Dialect, column_count: int) -> tuple[pa.Table, RaggedRows]:
    """Return the rows with `column_count` cells, including blank lines, and the other rows."""
    names = list(map(str, range(column_count)))
    ragged: RaggedRows = {}

    def record_ragged_row(row: arrow_csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.actual_columns, row.text
        return "skip"

    def read_csv(use_threads: bool) -> pa.Table:
        block_size = max(2**19, 2**12 * column_count) if use_threads else len(text) + 1
        return arrow_csv.read_csv(
            pa.BufferReader(text),
            arrow_csv.ReadOptions(column_names=names, use_threads=use_threads, block_size=min(block_size, 2**31 - 1)),
            arrow_csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote,
                escape_char=dialect.escape or False,
                newlines_in_values=dialect.quote.encode() in text,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else record_ragged_row,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    with suppress(pa.ArrowInvalid):
        return read_csv(use_threads=True), ragged
    return read_csv(use_threads=False), ragged  # pyarrow reports row numbers only on a single thread


def _parse_complete_rows(text: bytes, dialect: Dialect, column_count: int) -> tuple[pa.Table, RaggedRows, bytes]:
    """Return the result of `_parse_csv`, and the text of a last row whose quote is still open."""
    if dialect.quote.encode() not in text:
        return *_parse_csv(text, dialect, column_count), b""
    # Outside a quote, the probe is one more regular row. Inside a quote, it makes the open row too long.
    probe = (
        f"{dialect.quote}{dialect.separator * column_count}\0{dialect.quote}{dialect.separator * (column_count - 1)}"
    )
    line_end = "" if text.endswith((b"\r", b"\n")) else "\n"
    regular, ragged = _parse_csv(text + (line_end + probe).encode(), dialect, column_count)
    last_index = len(regular) + len(ragged) - 1
    if last_index in ragged:
        return regular, ragged, ragged.pop(last_index)[1].removesuffix(probe).encode()
    return regular.slice(0, len(regular) - 1), ragged, b""


def _to_grid(table: pa.Table) -> Grid:
    columns = (column.to_pylist() for column in table.columns)
    return [[cell or "" for cell in row] for row in zip(*columns, strict=True)]


def _split_ragged_rows(ragged: RaggedRows, dialect: Dialect) -> dict[int, list[str]]:
    """Return the cells of each ragged row, in row order. Rows of equal length are parsed together."""
    indices_by_length = defaultdict(list)
    for index, (length, _) in ragged.items():
        indices_by_length[length].append(index)
    rows: dict[int, list[str]] = {}
    for length, indices in indices_by_length.items():
        check_column_count(length)
        text = "".join(f"{ragged[index][1]}\n" for index in indices).encode()
        rows.update(zip(indices, _to_grid(_parse_csv(text, dialect, length)[0]), strict=False))
    return dict(sorted(rows.items()))


def _strip_padding(text: bytes, dialect: Dialect) -> bytes:
    """Remove alignment spaces, which pyarrow would parse as cells or as cell content."""
    if dialect.separator == " ":
        text = text.replace(b"\t", b" ").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        while b"  " in text:
            text = text.replace(b"  ", b" ")
        return text.replace(b"\n ", b"\n").replace(b" \n", b"\n").strip(b" ")
    if dialect.is_padded:
        quote = dialect.quote
        padded_cell = rf"(?<![^{re.escape(dialect.separator)}\r\n]) *({quote}(?:[^{quote}]|{quote}{quote})*+{quote}?)"
        return re.sub(padded_cell.encode(), rb"\1", text)
    return text


def _merge_rows(
    regular: pa.Table, ragged: dict[int, list[str]], row_offset: int, layout: Layout, has_delimiter: bool
) -> Table:
    """Return a block's data rows in file order. `row_offset` rows precede the block."""
    row_numbers = np.delete(np.arange(len(regular) + len(ragged)), list(ragged)) + row_offset + 1
    skipped_count = int(np.searchsorted(row_numbers, layout.first_data_row, side="right"))
    arrays = regular.slice(skipped_count).columns
    row_numbers = row_numbers[skipped_count:]
    named_count = get_trimmed_length(layout.header) if layout.header else layout.column_count
    padded_rows = {}
    comment_numbers = []
    short_numbers = []
    for index, row in ragged.items():
        row_number = row_offset + 1 + index
        if row_number <= layout.first_data_row or not "".join(row).strip():
            continue
        if is_comment_row(row, layout.column_count, has_delimiter):
            comment_numbers.append(row_number)
            continue
        padded_rows[row_number] = pad_row(row, row_number, layout.column_count, has_delimiter)
        if has_delimiter and 1 < len(row) < named_count:
            short_numbers.append(row_number)
    if padded_rows:
        row_numbers = np.concatenate([row_numbers, list(padded_rows)])
        order = row_numbers.argsort()
        row_numbers = row_numbers[order]
        arrays = [
            pa.chunked_array([*array.chunks, pa.array(cells, pa.string())]).take(order)
            for array, cells in zip(arrays, zip(*padded_rows.values(), strict=True), strict=True)
        ]
    notices = list(layout.notices)
    if comment_numbers:
        notices.append(describe_skipped_rows("comment", comment_numbers))
    if short_numbers:
        count = format_count(len(short_numbers), "short row")
        notices.append(f"Treated the last cells of {count} as empty, from row {short_numbers[0]}.")
    return Table(layout.header, [TextColumn(array) for array in arrays], row_numbers, notices=notices)


def _check_quotes(table: Table, separator: str) -> None:
    """Raise a `DataError` if an unmatched quote has merged several rows into one cell."""
    separator_count = len(table.columns) - 1

    def contains_rows(cell: str) -> bool:
        lines = cell.splitlines()[1:]
        row_lines = [line for line in lines if line.count(separator) == separator_count and re.search(r"\d", line)]
        return 2 * len(row_lines) >= len(lines) > 0

    for index, column in enumerate(map(as_text, table.columns)):
        if column.find_matches("\n").any():
            row_mask = np.array([contains_rows(cell) for cell in column.cells])[column.codes]
            if row_mask.any():
                raise DataError(f"{table.describe_cell(index, row_mask)} spans several rows. Close its quote.")
