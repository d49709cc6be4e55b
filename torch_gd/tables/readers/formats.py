"""Open files of any tabular format as a sequence of table chunks. The format is detected from the first bytes."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from torch_gd.config.data import Data
from torch_gd.data.dataset import split_range
from torch_gd.errors import DataError
from torch_gd.system.limits import get_limits
from torch_gd.tables.memory import limit_to_free_memory
from torch_gd.tables.names import make_target_names
from torch_gd.tables.readers.arrow import convert_numpy_column
from torch_gd.tables.readers.context import ReadContext
from torch_gd.tables.readers.delimited import concatenate_chunks, read_delimited
from torch_gd.tables.readers.npy import NpyFile, is_npy, open_npy
from torch_gd.tables.readers.opening import prefix_errors, read_first_bytes, translate_read_errors
from torch_gd.tables.readers.parquet import ParquetFile
from torch_gd.tables.readers.shards import align_columns, append_partition_columns, drop_empty_files
from torch_gd.tables.readers.target_files import TargetFiles
from torch_gd.tables.readers.text_file import TextFile
from torch_gd.tables.readers.totals import drop_footer, drop_non_data_rows
from torch_gd.tables.table import Table

STREAM_THRESHOLD_BYTES = 256 * 2**20  # a smaller table is read into memory by default
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass
class TableReader:
    """An open table."""

    read_chunks: Callable[[], Iterator[Table]]  # yields at least one chunk, even if there are no rows
    nbytes: int  # the estimated size of the values
    npy_files: Sequence[NpyFile] = ()  # numeric arrays whose columns, concatenated, are the table's
    appended_target_count: int = 0  # the number of last columns that come from target files
    is_sharded: bool = False
    is_streamable: bool = True


def open_table(paths: Sequence[Path], context: ReadContext) -> TableReader:
    """Open one file, or several shards with the same columns."""
    if len(paths) == 1:
        return _open_file(paths[0], context)
    root = Path(os.path.commonpath([path.absolute() for path in paths]))
    shards = []
    for path in drop_empty_files(paths):
        relative_path = path.absolute().relative_to(root if root.is_dir() else root.parent)
        with prefix_errors(relative_path):
            shards.append((relative_path, _open_file(path, context)))

    def read_chunks() -> Iterator[Table]:
        template = None  # the first chunk without its rows
        for relative_path, shard in shards:
            with prefix_errors(relative_path):
                for chunk in shard.read_chunks():
                    table = replace(append_partition_columns(chunk, relative_path), shard_name=str(relative_path))
                    if template is None:
                        template = replace(table, columns=[np.empty(0)] * len(table.columns), row_numbers=range(0))
                    yield align_columns(table, template)

    return TableReader(read_chunks, sum(shard.nbytes for _, shard in shards), is_sharded=True)


def append_targets(reader: TableReader, paths: Sequence[Path], targets: TargetFiles) -> TableReader:
    """Return `reader`, which was opened from `paths`, with `targets` as its last columns."""
    paths = drop_empty_files(paths)
    if not all(map(is_npy, paths)):
        raise DataError("Targets in .npy files need inputs in .npy or .npz files. Set data.target to a column.")
    targets.check_row_counts(paths, [open_npy(path).row_count for path in paths])

    def read_chunks() -> Iterator[Table]:
        start = 0
        for table in reader.read_chunks():
            header = [*(table.header or table.names), *make_target_names(targets.column_count)]
            target_columns = map(convert_numpy_column, targets.read_rows(start, start + len(table)).T)
            yield replace(table, header=header, columns=[*table.columns, *target_columns])
            start += len(table)

    npy_files = [*reader.npy_files, *targets.files] if len(reader.npy_files) == len(targets.files) == 1 else []
    return replace(reader, read_chunks=read_chunks, npy_files=npy_files, appended_target_count=targets.column_count)


def _open_file(path: Path, context: ReadContext) -> TableReader:
    if is_npy(path):
        return _open_npy_table(open_npy(path))
    signature = read_first_bytes(path, 8)
    if signature.startswith(b"PAR1") and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return _open_parquet(path, context)

    def read_chunks() -> Iterator[Table]:
        read_tables = _read_workbook if signature.startswith(_WORKBOOK_SIGNATURES) else _read_text
        with translate_read_errors("The text", pa.ArrowInvalid):
            tables = (_apply_options(table, context.data) for table in read_tables(path, context))
            if context.is_prediction:
                yield from _drop_last_footer(tables)
            else:
                yield from (drop_non_data_rows(table, context.rules.verify_footers) for table in tables)

    return TableReader(read_chunks, path.stat().st_size * (4 if path.suffix == ".gz" else 1), is_streamable=False)


def _apply_options(table: Table, data: Data) -> Table:
    return replace(table, allowed_decimal_marks=data.decimal or ".,", day_first=data.day_first)


def _read_text(path: Path, context: ReadContext) -> Iterator[Table]:
    file = TextFile(path, context.data.encoding, context.encoding.text_encoding if context.encoding else None)
    tables = read_delimited(iter(file) if context.is_prediction else limit_to_free_memory(file), context)
    for table in tables if context.is_prediction else [concatenate_chunks(list(tables))]:
        text_encoding = context.data.encoding or (file.encoding if file.notices else None)
        yield replace(table, text_encoding=text_encoding, notices=file.notices + table.notices)


def _read_workbook(path: Path, context: ReadContext) -> Iterator[Table]:
    from torch_gd.tables.readers.workbook import read_workbook

    yield read_workbook(path, context)


def _drop_last_footer(tables: Iterator[Table]) -> Iterator[Table]:
    """Yield `tables`, without the blank rows and footer text at the end of the last one."""
    previous = next(tables)
    for table in tables:
        yield previous
        previous = table
    yield drop_footer(previous, is_prediction=True) if len(previous.columns) > 1 else previous


def _get_chunk_rows(values_per_row: int) -> int:
    if not values_per_row:
        raise DataError("The table has no columns.")
    return max(64, min(get_limits().table_chunk_cells // values_per_row, 2**18))


def _open_npy_table(file: NpyFile) -> TableReader:
    header = list(file.fields) if file.fields else None
    words_per_row = file.nbytes // max(1, 8 * file.row_count)
    chunk_rows = _get_chunk_rows(file.column_count and max(file.column_count, words_per_row))

    def read_chunks() -> Iterator[Table]:
        for start, stop in split_range(file.row_count, chunk_rows):
            yield Table(header, file.read_columns(start, stop), range(start + 1, stop + 1))

    return TableReader(read_chunks, file.nbytes, () if file.fields else [file])


def _open_parquet(path: Path, context: ReadContext) -> TableReader:
    file = ParquetFile(path, context.rules.int96_timestamp_unit)
    chunk_rows = _get_chunk_rows(file.values_per_row)
    if file.nbytes <= STREAM_THRESHOLD_BYTES and not (context.is_prediction or context.data.stream):
        chunk_rows = max(chunk_rows, file.row_count)  # a single chunk saves a copy

    def read_chunks() -> Iterator[Table]:
        return (_apply_options(table, context.data) for table in file.read_chunks(chunk_rows))

    return TableReader(read_chunks, file.nbytes)
