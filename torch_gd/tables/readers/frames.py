"""Convert pandas, polars and pyarrow frames, and dicts, to a `Table`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from torch_gd.errors import DataError
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.readers.arrow import (
    MAX_EXACT_INTEGER,
    convert_arrow_column,
    convert_arrow_table,
    convert_numpy_column,
    convert_python_column,
    format_cell,
)
from torch_gd.tables.table import Column, Table, check_column_count
from torch_gd.tables.text_column import TextColumn


def read_frame(frame: Any, encoding: Encoding | None) -> Table:
    """Convert `frame`. A trained `encoding` tells whether a series is one row, and whether a list is one vector."""
    is_pandas = hasattr(frame, "iloc")
    if is_pandas and frame.ndim == 1 and encoding and all(name in frame.index for name in encoding.sources):
        frame = dict(frame)  # one row, as `iloc` returns it
    if isinstance(frame, Mapping):
        return _read_dict(frame, encoding)
    if is_pandas:
        return _read_pandas(frame)
    if isinstance(frame, pa.Array | pa.ChunkedArray):
        return Table(None, [convert_arrow_column(frame)], range(1, len(frame) + 1))
    if hasattr(frame, "to_frame"):
        frame = frame.to_frame()
    try:
        table = convert_arrow_table(frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame))
    except (TypeError, ValueError) as error:
        raise DataError(f"X, a {type(frame).__name__}, cannot be read as a table: {error}") from error
    return replace(table, header=None) if table.header == [""] else table


def get_frame_column(frame: Any, index: int) -> Any:
    """Return column `index` of a data frame or a dict in its original dtype, which a `Table` does not keep."""
    if isinstance(frame, Mapping):
        values = list(frame.values())[index]
        return [values] if np.isscalar(values) else values
    if hasattr(frame, "iloc"):
        return frame.iloc[:, index] if frame.ndim == 2 else [frame.iloc[index]]
    return (frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)).column(index)


def _read_pandas(frame: Any) -> Table:
    if frame.ndim == 1:
        labels = [frame.name]
        series = [frame]
    else:
        check_column_count(frame.shape[1])
        labels = list(frame.columns)
        series = [column for _, column in frame.items()]
    has_default_labels = labels in ([None], list(range(len(labels))))
    if set(labels) == set(range(len(labels))):
        labels = [f"column {label + 1}" for label in labels]
    header = None if has_default_labels else list(map(str, labels))
    return Table(header, list(map(_convert_series, series)), range(1, len(frame) + 1))


def _read_dict(values_by_name: Mapping[Any, Any], encoding: Encoding | None) -> Table:
    def is_column(name: Any, value: Any) -> bool:
        is_sequence = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
        is_one_vector = is_sequence and encoding and name in encoding.vectors and all(map(np.isscalar, value))
        return is_sequence and not is_one_vector

    is_one_row = not all(is_column(name, value) for name, value in values_by_name.items())
    columns: list[Column] = []
    for value in values_by_name.values():
        if is_one_row:
            columns.append(convert_python_column([value]))
        elif hasattr(value, "iloc"):
            columns.append(_convert_series(value))
        elif isinstance(value, np.ndarray):
            columns.append(convert_numpy_column(value))
        else:
            columns.append(convert_python_column(list(value)))
    if len(lengths := set(map(len, columns))) != 1:
        raise DataError(f"The dict's columns have the lengths {sorted(lengths)}; expected one length.")
    return Table(list(map(str, values_by_name)), columns, range(1, lengths.pop() + 1))


def _convert_series(series: Any) -> Column:
    kind = series.dtype.kind
    if kind == "c":
        raise DataError(f"Column {series.name!r} has the complex dtype {series.dtype}; expected real numbers.")
    if isinstance(series.dtype, np.dtype) and kind in "fiubmM":
        return convert_numpy_column(series.to_numpy())
    if hasattr(series.dtype, "pyarrow_dtype"):
        return convert_arrow_column(pa.array(series))
    if kind in "fiub":
        values = series.to_numpy(np.float32 if str(series.dtype).lower() == "float32" else float, na_value=np.nan)
        if kind == "f" or not (abs(values) >= MAX_EXACT_INTEGER).any():
            return values
    try:
        codes, values = series.factorize()
    except TypeError:  # lists and arrays are not hashable
        return convert_python_column(series.tolist())
    if len(values) and isinstance(values[0], tuple):
        return convert_python_column(series.tolist())
    cells = list(map(format_cell, values.tolist()))
    if (codes < 0).any():
        codes = np.where(codes < 0, len(cells), codes)
        cells.append("")
    return TextColumn.from_codes(cells, codes, series.dtype.name == "category")
