"""Convert Arrow arrays, NumPy arrays and Python sequences to table columns."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_gd.errors import DataError
from torch_gd.tables.readers.opening import translate_read_errors
from torch_gd.tables.table import Column, Table, check_column_count, scatter_rows
from torch_gd.tables.text_column import ArrowArray, TextColumn, combine_chunks

MAX_EXACT_INTEGER = 2**53  # larger integers collide in float64, and may be category codes


def convert_arrow_table(table: pa.Table | pa.RecordBatch, row_offset: int = 0) -> Table:
    """Convert `table`, with the index and categorical dtypes of its pandas metadata. `row_offset` rows precede it."""
    check_column_count(table.num_columns)
    index_columns: tuple[str, ...] = ()
    categorical = set()
    with suppress(KeyError, TypeError, ValueError):  # the metadata is absent or malformed
        metadata = json.loads((table.schema.metadata or {})[b"pandas"])
        index_columns = tuple(name for name in metadata["index_columns"] if isinstance(name, str))
        categorical = {item["field_name"] for item in metadata["columns"] if item["pandas_type"] == "categorical"}
    names = table.schema.names
    columns = [
        convert_arrow_column(array, name in categorical) for name, array in zip(names, table.columns, strict=True)
    ]
    return Table(names, columns, range(row_offset + 1, row_offset + table.num_rows + 1), index_columns=index_columns)


def convert_arrow_column(array: ArrowArray, is_categorical: bool = False) -> Column:
    """Convert an Arrow array. Durations become seconds, and numeric lists of one length become vectors."""
    array = combine_chunks(array)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    dtype = array.type
    is_categorical = is_categorical or pa.types.is_dictionary(dtype)
    if not is_categorical:
        if _is_numeric_type(dtype):
            values = np.asarray(array)
            if not (pa.types.is_integer(dtype) and array.null_count and (abs(values) >= MAX_EXACT_INTEGER).any()):
                return values
        elif pa.types.is_duration(dtype) or (pa.types.is_timestamp(dtype) and dtype.tz is None):
            return convert_numpy_column(np.asarray(array))
        elif (vectors := _convert_arrow_vectors(array)) is not None:
            return vectors
    try:
        return TextColumn(array.cast(pa.large_string()), is_categorical)
    except pa.ArrowException:  # other lists, structs and binary data
        return TextColumn.from_cells("" if cell is None else str(cell) for cell in array.to_pylist())


def _is_numeric_type(dtype: pa.DataType) -> bool:
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype)


def _convert_arrow_vectors(array: pa.Array) -> np.ndarray | None:
    if not _is_numeric_type(getattr(array.type, "value_type", pa.null())):
        return None
    lengths = np.asarray(pc.list_value_length(array).fill_null(0))
    present_mask = lengths > 0
    if not present_mask.any() or (lengths[present_mask] != lengths.max()).any():
        return None
    return _insert_missing_rows(np.asarray(array.flatten()).reshape(-1, lengths.max()), present_mask)


def _insert_missing_rows(vectors: np.ndarray, present_mask: np.ndarray) -> np.ndarray:
    if present_mask.all():
        return vectors
    return scatter_rows(vectors.astype(np.result_type(vectors, np.float32), copy=False), present_mask, np.nan)


def convert_numpy_column(values: np.ndarray) -> Column:
    """Convert an array of shape (n,), or (n, k) for vectors."""
    kind = values.dtype.kind
    if kind == "c":
        raise DataError(f"A column has the complex dtype {values.dtype}; expected real numbers.")
    if kind == "m":
        if np.datetime_data(values.dtype)[0] in ("Y", "M", "as"):
            raise DataError(f"A column has dtype {values.dtype}, which NumPy cannot convert to seconds. Use numbers.")
        return values / np.timedelta64(1, "s")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if kind == "f" and values.itemsize > 8:  # Arrow and torch have no long double
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(np.float64)
    if kind in "fiuM" and values.ndim <= 2:
        return values
    if kind == "b" and values.ndim <= 2:
        return values.astype(np.uint8)
    if kind == "S":
        with translate_read_errors("A column of bytes", UnicodeError):
            values = np.strings.decode(values, "utf-8")
    elif kind == "U" and (np.ascontiguousarray(values).view(np.uint32) > sys.maxunicode).any():
        raise DataError("A text column contains code points that are not Unicode. Save it again.")
    return convert_python_column(values.tolist())


def convert_python_column(values: Sequence[Any]) -> Column:
    """Convert a sequence of Python objects to vectors or text."""
    vector_mask = np.array([_is_vector(value) for value in values])
    if vector_mask.any():
        with suppress(ValueError):  # the vectors have different lengths
            vectors = np.array([value for value, is_vector in zip(values, vector_mask, strict=True) if is_vector])
            if vectors.ndim == 2 and vectors.size and vectors.dtype.kind in "fiu":
                return _insert_missing_rows(vectors, vector_mask)
    return TextColumn.from_cells(map(format_cell, values))


def _is_vector(value: Any) -> bool:
    return np.ndim(value) > 0 if hasattr(value, "shape") else isinstance(value, list | tuple)


def format_cell(value: Any) -> str:
    """Return a Python object as the text of a cell."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if hasattr(value, "detach"):  # a scalar tensor
        value = value.tolist()
    return "" if value is None or (isinstance(value, float) and np.isnan(value)) else str(value)
