"""Copy a table to CSV chunk by chunk, with a prediction appended to each row."""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_gd.config.data import Data
from torch_gd.data.dataset import split_range
from torch_gd.data.sparse import SparseMatrix
from torch_gd.system.limits import get_limits
from torch_gd.tables.cells import MISSING_NUMBER_MARKERS, is_number
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.encoding.encoder import Encoder
from torch_gd.tables.encoding.matrix import BASELINE, Features, assemble_features, should_use_sparse
from torch_gd.tables.encoding.parsing import parse_chunks
from torch_gd.tables.encoding.sparse_files import encode_sparse_files
from torch_gd.tables.readers.context import ReadContext
from torch_gd.tables.readers.formats import open_table
from torch_gd.tables.readers.opening import prefix_errors
from torch_gd.tables.readers.shards import find_shards
from torch_gd.tables.readers.sparse_files import detect_sparse_format
from torch_gd.tables.schema.levels import UNKNOWN
from torch_gd.tables.schema.matching import match_columns
from torch_gd.tables.table import Column, Table
from torch_gd.tables.text_column import ArrowArray, TextColumn, make_string_array

PredictFunction = Callable[[Features], np.ndarray]

SPARSE_CHUNK_ROWS = 2**16
MIN_CHUNK_ROWS = 256
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_NEEDS_ESCAPING = r'^[\s\pZ]*[=+\-@]|[",\x00-\x1f\x7f-\x9f]'


def write_predictions(
    path: str | Path | Sequence[str],
    data: Data,
    encoding: Encoding,
    predict: PredictFunction,
    output: BinaryIO,
    output_names: Sequence[str] = ("prediction",),
    predictions_only: bool = False,
    labels: Sequence[str] = (),
) -> list[str]:
    """Write the rows of `path` to `output` with the columns `output_names` appended, and return notices.

    `predict` maps X of n rows to shape (n,) or (n, len(output_names)). If there are `labels`, the first output
    column has indices into them.
    """
    is_terminal = output.isatty()
    with prefix_errors(path), ThreadPoolExecutor(1) as writer:
        paths, notices = find_shards(path)
        predict_chunks = _predict_sparse_files if detect_sparse_format(paths[0], data) else _predict_table
        pending_write = None
        for table, predictions in predict_chunks(paths, data, encoding, predict, len(output_names), notices):
            if predictions_only:
                table = replace(table, header=[], columns=[])
            if pending_write is None:
                names = [*_rename_inputs(table, output_names), *output_names]
                output.write((",".join(_escape_cell(name, is_terminal) for name in names) + "\n").encode())
            else:
                pending_write.result()
            columns: list[Column] = [*table.columns, *predictions.T]
            if labels:
                codes = np.nan_to_num(predictions[:, 0], nan=len(labels)).astype(np.int64)
                columns[len(table.columns)] = TextColumn.from_codes([*labels, ""], codes)
            pending_write = writer.submit(_write_rows, output, columns, is_terminal)
        if pending_write is not None:
            pending_write.result()
    return notices


def flag_unseen_levels(encoding: Encoding, predict: PredictFunction) -> tuple[Encoding, PredictFunction]:
    """Return an equivalent encoding and function whose cost per row is independent of the level count.

    An unseen level is normally encoded as the frequencies of all levels of its column. Here it sets one flag
    column instead, and the function adds the column's average effect. `predict` must be affine.
    """
    if encoding.formula or encoding.missing == "drop" or encoding.one_hot_mask.sum() <= get_limits().max_dense_levels:
        return encoding, predict
    flag_count = len(encoding.levels)
    numbers = np.zeros((flag_count + 1, int((~encoding.one_hot_mask).sum())))
    codes = np.where(np.eye(flag_count + 1, flag_count, -1, dtype=bool), UNKNOWN, BASELINE).astype(np.int32)
    probes = np.asarray(predict(assemble_features(numbers, codes, encoding, use_sparse=True)))
    average_effects = probes[1:] - probes[0]

    def predict_flagged(X: Features) -> np.ndarray:
        assert isinstance(X, SparseMatrix)
        unflagged = replace(
            X,
            dense_values=X.dense_values[:, :-flag_count].contiguous(),
            dense_columns=X.dense_columns[:-flag_count],
            n_features=encoding.n_features,
        )
        return np.asarray(predict(unflagged)) + X.dense_values[:, -flag_count:].numpy() @ average_effects

    return replace(encoding, flags_unseen_levels=True), predict_flagged


def _predict_table(
    paths: list[Path], data: Data, encoding: Encoding, predict: PredictFunction, output_count: int, notices: list[str]
) -> Iterator[tuple[Table, np.ndarray]]:
    """Yield each chunk with its predictions (n, output_count), NaN for dropped rows. Finally extend `notices`."""
    encoder = Encoder(encoding, drops_unseen_levels=True)
    context = ReadContext(data, encoding.sources, encoding, encoding.rules, is_prediction=True)
    tables = open_table(paths, context).read_chunks()
    first_chunk = next(tables)
    column_indices, match_notices = match_columns(first_chunk, encoding)
    for table in _limit_chunk_rows(chain([first_chunk], tables), _get_max_rows(output_count)):
        [chunk] = parse_chunks([table], column_indices, encoding)
        numbers, codes = encoder.encode_chunk(chunk, np.float64)
        use_sparse = should_use_sparse(len(codes), encoding)
        # One-hot columns and unseen levels can make X far larger than the chunk, so it is built in slices.
        row_sizes = np.full(len(codes), numbers.shape[1] + codes.shape[1] if use_sparse else encoding.n_features)
        if use_sparse and encoding.formula:
            row_sizes[(codes == UNKNOWN).any(1)] = encoding.n_features
        elif use_sparse and not encoding.flags_unseen_levels:
            row_sizes += (codes == UNKNOWN) @ np.array(
                [len(encoding.levels[name]) for name in encoding.categorical_slices]
            )
        slice_ids = row_sizes.cumsum() // get_limits().table_chunk_cells
        bounds = [0, *(np.flatnonzero(np.diff(slice_ids)) + 1), len(codes)]
        predictions = np.full((len(table), output_count), np.nan)
        kept_rows = np.flatnonzero(chunk.keep_mask)
        for start, stop in pairwise(bounds if len(codes) else []):
            values = np.asarray(
                predict(assemble_features(numbers[start:stop], codes[start:stop], encoding, use_sparse))
            )
            predictions = predictions.astype(np.result_type(values, np.float32), copy=False)
            predictions[kept_rows[start:stop]] = values.reshape(-1, output_count)
        yield table, predictions
    notices += match_notices + encoder.format_notices("No prediction for")


def _predict_sparse_files(
    paths: list[Path], data: Data, encoding: Encoding, predict: PredictFunction, output_count: int, notices: list[str]
) -> Iterator[tuple[Table, np.ndarray]]:
    """Yield chunks like `_predict_table`. Their only columns are the targets."""
    X, y, _, read_notices = encode_sparse_files(paths, data, encoding, requires_targets=False)
    notices += read_notices
    for start, stop in split_range(len(y), min(SPARSE_CHUNK_ROWS, _get_max_rows(output_count))) if len(y) else ():
        table = Table(list(encoding.targets[: y.shape[1]]), list(y[start:stop].T), range(start, stop))
        yield table, np.asarray(predict(X.slice_rows(start, stop))).reshape(-1, output_count)


def _get_max_rows(output_count: int) -> int:
    """Return the rows per chunk that bound the memory of the predictions, which may have thousands of columns."""
    return max(MIN_CHUNK_ROWS, get_limits().table_chunk_cells // output_count)


def _limit_chunk_rows(tables: Iterator[Table], max_rows: int) -> Iterator[Table]:
    for table in tables:
        row_ranges = split_range(len(table), max_rows)
        yield from [table] if len(row_ranges) == 1 else (table[start:stop] for start, stop in row_ranges)


def _rename_inputs(table: Table, output_names: Sequence[str]) -> Iterator[str]:
    """Yield the table's column names, with a suffix on those that collide with `output_names`."""
    names = table.header or table.names
    for name in names:
        if name.strip() in output_names:
            name = f"{name.strip()} (input)"
            while name in names:
                name += "'"
        yield name


def _escape_cell(cell: str, is_terminal: bool) -> str:
    """Return `cell` as a CSV field. A leading apostrophe prevents formula injection in a spreadsheet."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    stripped = cell.strip()
    if stripped.startswith(("=", "+", "-", "@")) and stripped not in MISSING_NUMBER_MARKERS and not is_number(stripped):
        cell = "'" + cell
    if is_terminal:
        cell = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], cell)
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",\n]', cell) else cell


def _format_column(column: Column, is_terminal: bool, suffix: str = "") -> ArrowArray:
    """Return the cells as CSV fields. `suffix` is appended to those of a float vector."""
    if isinstance(column, TextColumn):
        if column.is_known_numeric or not column.find_matches(_NEEDS_ESCAPING).any():
            return column.array
        return make_string_array(_escape_cell(cell, is_terminal) for cell in column.cells).take(column.codes)
    if column.ndim == 2:
        return make_string_array("" if np.isnan(row).all() else f'"{row.tolist()}"' for row in column)
    missing_mask = np.isnan(column)
    if column.dtype.kind == "M":
        return make_string_array(np.where(missing_mask, "", np.datetime_as_string(column, "auto")).tolist())
    fields = pa.array(column.astype(np.float32) if column.dtype == np.float16 else column).cast(pa.string())
    if column.dtype.kind != "f":
        return fields
    # Arrow formats 2.0 as 2, from which a reader would infer an integer column.
    endings = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(fields, "-")), f".0{suffix}", suffix)
    return pc.binary_join_element_wise(pc.if_else(missing_mask, "", fields), endings, "")


def _write_rows(output: BinaryIO, values: list[Column], is_terminal: bool) -> None:
    """Write the rows of the columns `values`, of which the last has floats."""
    if not len(values[-1]):
        return
    columns = [_format_column(column, is_terminal) for column in values[:-1]]
    columns.append(_format_column(values[-1], is_terminal, "\n"))
    lines = pc.binary_join_element_wise(*(column.cast(pa.string()) for column in columns), ",", null_handling="replace")
    if len(columns) == 1:  # CSV readers skip a blank line, which would shift the later rows
        lines = pc.replace_substring_regex(lines, "^\n", '""\n')
    for array in getattr(lines, "chunks", [lines]):
        _, offset_buffer, characters = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32)
        output.write(characters[offsets[array.offset] : offsets[array.offset + len(array)]])
