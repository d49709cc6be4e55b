"""Encode pandas, polars and pyarrow frames, and dicts, under the same column rules as files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch

from torch_gd.config.data import Columns
from torch_gd.config.expressions import parse_expression
from torch_gd.config.formula import parse_formula
from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.encoding.building import ColumnSelection, encode_chunks, select_training_columns
from torch_gd.tables.encoding.encoder import Encoder
from torch_gd.tables.encoding.matrix import BASELINE, Features, assemble_features, select_float_dtype, should_use_sparse
from torch_gd.tables.encoding.parsing import parse_chunks
from torch_gd.tables.formulas.selection import resolve_targets
from torch_gd.tables.labels import MISSING_CODE, Labels, factorize_labels
from torch_gd.tables.leaks import SCREENING_ROW_COUNT, get_column_labels, match_targets
from torch_gd.tables.loaded import DEFAULT_REQUEST, LoadedTable, ModelRequest
from torch_gd.tables.names import check_row_count, make_target_names
from torch_gd.tables.readers.arrow import convert_numpy_column
from torch_gd.tables.readers.frames import get_frame_column, read_frame
from torch_gd.tables.rules import DEFAULT_RULES
from torch_gd.tables.schema.matching import match_columns
from torch_gd.tables.schema.numbers import parse_leniently
from torch_gd.tables.table import Table, as_text, find_column_indices, find_empty_rows, scatter_rows
from torch_gd.tables.text_column import TextColumn

# The non-empty strings that pandas.read_csv converts to NaN by default.
PANDAS_MISSING_MARKERS = frozenset(
    {"None", "NA", "N/A", "n/a", "<NA>", "NULL", "null", "NaN", "nan", "-NaN", "-nan"}
    | {"#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)


def encode_frame(
    frame: Any,
    y: Any,
    weight: Any = None,
    all_levels: bool = False,
    columns: Columns | None = None,
    encoding: Encoding | None = None,
    target_labels: Sequence[Any] = (),
    request: ModelRequest = DEFAULT_REQUEST,
    groups: Any = None,
    order_by: Any = None,
) -> LoadedTable:
    """Encode the usable rows of `frame`. X may be column-major, and may share the frame's memory.

    Args:
        frame: a data frame, a series or a dict of columns.
        y: an array (n,) or (n, k), a column label, a list of labels, or None for the targets of `encoding`.
        weight: an array (n,), a column label or None.
        all_levels: keep the first level of each categorical column, unless `columns.levels` overrides it.
        columns: the options under which an encoding is learned.
        encoding: a trained encoding to apply. If None, one is learned from the frame.
        target_labels: the labels that an array `y` had in its original container.
        request: what the model needs from the frame.
        groups: an array of group labels, a column label or None.
        order_by: an array of numbers or dates, a column label or None.
    """
    frame_table = read_frame(frame, encoding)
    if request.formula is not None:
        frame_table = _label_booleans(frame, frame_table, request.formula)
    labels = list(frame) if isinstance(frame, Mapping) else get_column_labels(frame)
    if y is None and encoding is None and request.formula is None:
        raise DataError("y is None. Pass the targets, or the name of their column.")
    if request.has_labels and not (y is None or isinstance(y, str | Integral) or _is_column_list(y, frame_table)):
        y = factorize_labels(y, "y")
    table, target_indices = _resolve_columns(frame_table, labels, y, "y")
    table, weight_indices = _resolve_columns(table, labels, weight, "sample_weight")
    if len(weight_indices) > 1:
        raise DataError(f"sample_weight has {len(weight_indices)} columns; expected one weight per row.")
    if encoding is None:
        target_indices = resolve_targets(table, request, target_indices)
        if not (groups is None or isinstance(groups, str | Integral)):
            groups = factorize_labels(groups, "groups")
        table, groups_index = _resolve_column(table, labels, groups, "groups")
        table, order_index = _resolve_column(table, labels, order_by, "order_by")
        columns = columns or Columns()
        if order_index is not None and order_index >= len(frame_table.columns):  # only a column of X is a feature
            columns = columns.model_copy(update={"exclude": [*columns.exclude, order_index + 1]})
        unused_indices = weight_indices if groups_index is None else [*weight_indices, groups_index]
        leaks, notices = _find_leaks(
            frame_table, labels, table, target_indices, target_labels, columns, unused_indices, request
        )
        columns = columns.model_copy(update={"exclude": [*columns.exclude, *(index + 1 for index in leaks)]})
        # An array is named "y" by default. An excluded copy with that name must not rename it to "y (2)".
        copies = {frame_table.names[index]: index for index, is_copy in leaks.items() if is_copy}
        if len(target_indices) == 1 and target_indices[0] >= len(frame_table.columns) and "y" in copies:
            header = ["" if index == copies["y"] else name for index, name in enumerate(table.header or ())]
            table = replace(table, header=header)
        try:
            selection = select_training_columns(
                table,
                lambda: [table],
                columns,
                target_indices,
                weight_indices,
                all_levels,
                DEFAULT_RULES,
                request,
                groups_index,
                order_index,
            )
        except DataError as error:
            raise DataError(" ".join([str(error), *notices])) from None
        encoding = replace(selection.encoding, columns=tuple(frame_table.names))
        selection = replace(selection, encoding=encoding, notices=notices + selection.notices)
    else:
        column_indices, notices = match_columns(frame_table, encoding, encoding.targets if y is None else ())
        notices += _describe_lost_levels(frame, frame_table, column_indices, encoding)
        if y is not None and len(target_indices) != len(encoding.targets):
            raise DataError(
                f"y has {len(target_indices)} columns, but the model predicts {format_names(encoding.targets)}."
            )
        weights = {table.names[index]: index for index in weight_indices}
        column_indices |= dict(zip(encoding.targets, target_indices, strict=False)) | weights
        selection = ColumnSelection(
            encoding, column_indices, list(weights), notices, is_training=False, request=request
        )
    class_labels: list[Any] = []
    if request.has_labels:
        index = selection.column_indices[encoding.targets[0]]
        y = y if isinstance(y, Labels) else factorize_labels(get_frame_column(frame, index), "y")
        class_labels = y.values
        table = replace(table, columns=[*table.columns[:index], _as_text_column(y), *table.columns[index + 1 :]])
    dtypes = selection.select_dtypes([table])
    loaded = encode_chunks(lambda: [table], selection, dtypes, stream=False, column_major=True)
    labels_by_text = {str(label): label for label in class_labels}
    return loaded._replace(labels=loaded.labels and [labels_by_text.get(text, text) for text in loaded.labels])


def encode_frame_features(frame: Any, encoding: Encoding) -> tuple[Features, list[str]]:
    """Return X with one row per row of `frame`, and notices. `frame` may also be a dict of one row.

    With missing="drop", a row with a missing cell contains NaN, and an unseen level raises a `DataError`.
    """
    table = read_frame(frame, encoding)
    column_indices, notices = match_columns(table, encoding)
    notices += _describe_lost_levels(frame, table, column_indices, encoding)
    [chunk] = parse_chunks([table], column_indices, encoding)
    encoder = Encoder(encoding)
    input_columns = (table.columns[index] for index in column_indices.values())
    dtype = np.float64 if encoding.levels or encoding.formula else select_float_dtype(input_columns)
    numbers, codes = encoder.encode_chunk(chunk, dtype, column_major=not encoding.levels)
    notices += encoder.format_notices("No prediction for")
    keep_mask = chunk.keep_mask
    use_sparse = should_use_sparse(len(keep_mask), encoding)
    if keep_mask.all():
        return assemble_features(numbers, codes, encoding, use_sparse), notices
    codes = scatter_rows(codes, keep_mask, BASELINE)
    # A dropped sparse row needs a stored entry for its NaN.
    if encoding.formula:
        codes[~keep_mask, :] = [len(encoding.levels[name]) - 1 for name in encoding.categorical_inputs]
    else:
        spans = encoding.categorical_slices.values()
        codes[~keep_mask, :] = [span.start if span.stop > span.start else BASELINE for span in spans]
    X = assemble_features(scatter_rows(numbers, keep_mask, np.nan), codes, encoding, use_sparse)
    if isinstance(X, SparseMatrix):
        values = np.repeat(np.where(keep_mask, 1, np.nan), np.diff(X.indptr.numpy()))
        return replace(X, values=torch.from_numpy(values if X.values is None else values * X.values.numpy())), notices
    X[~keep_mask] = np.nan
    return X, notices


def _label_booleans(frame: Any, table: Table, formula: str) -> Table:
    """Return `table` with the labels False and True in each Boolean column that `formula` has inside C()."""
    expressions = map(parse_expression, parse_formula(formula).expressions)
    names = {expression.columns[0] for expression in expressions if expression.function == "C"}
    columns = list(table.columns)
    for index in map(table.names.index, names.intersection(table.names)):
        values = get_frame_column(frame, index)
        if str(getattr(values, "dtype", getattr(values, "type", ""))).startswith("bool"):
            text = as_text(columns[index])
            cells = [cell and str(cell in ("1", "true")) for cell in text.cells]
            columns[index] = TextColumn.from_codes(cells, text.codes)
    return replace(table, columns=columns)


def _describe_lost_levels(frame: Any, table: Table, column_indices: dict[str, int], encoding: Encoding) -> list[str]:
    """Return a notice for each pandas column whose missing cells may have been a level such as "None"."""
    if not hasattr(frame, "iloc"):
        return []
    notices = []
    for name, lookup in encoding.level_lookups.items():
        candidates = {marker for marker in PANDAS_MISSING_MARKERS if marker in lookup.indices}
        if not candidates or not find_empty_rows(column := table.columns[column_indices[name]]).any():
            continue
        if lost_levels := sorted(candidates - set(as_text(column).labels)):
            notices.append(
                f"Column {quote_text(name)} has missing cells, and the model has the level "
                f"{format_names(lost_levels)} there, which pandas reads as missing. "
                "If the frame came from a file, read it with keep_default_na=False."
            )
    return notices


def _find_leaks(
    frame_table: Table,
    labels: Sequence[Any],
    table: Table,
    target_indices: Sequence[int],
    target_labels: Sequence[Any],
    columns: Columns,
    unused_indices: Sequence[int],
    request: ModelRequest,
) -> tuple[dict[int, bool], list[str]]:
    """Return the index of each column that leaks a target, with whether it is a copy, and the notices.

    `table` is `frame_table` with any targets and weights that came as arrays. Columns that `features` or a
    formula names are not checked.
    """
    formula = None if request.formula is None else parse_formula(request.formula)
    if columns.features is not None or (formula and not formula.has_dot):
        return {}, []
    target = table.columns[target_indices[0]]
    class_codes = {}  # text labels are compared by their codes
    if isinstance(target, TextColumn) and request.has_labels and parse_leniently(table, target).invalid_mask.any():
        class_codes = {cell: float(code) for code, cell in enumerate(target.cells)} | {"": np.nan}

    def read_column(index: int, row_count: int | None = None) -> np.ndarray:
        column = table.columns[index] if row_count is None else table.columns[index][:row_count]
        if class_codes:
            if not isinstance(column, TextColumn):
                return np.full(len(column), np.nan)
            return np.array([class_codes.get(cell, -1.0) for cell in column.cells])[column.codes]
        if not isinstance(column, TextColumn):
            return column if column.ndim == 1 and column.dtype.kind in "fiu" else np.full(len(column), np.nan)
        numbers = column.cast_to_numbers(".")
        return parse_leniently(table, column).values[column.codes] if numbers is None else numbers

    skipped = {*find_column_indices(table, columns.exclude, "data.exclude"), *target_indices, *unused_indices}
    skipped.update(map(table.names.index, formula.named_columns if formula else ()))
    indices = [index for index in range(len(frame_table.columns)) if index not in skipped]
    if not indices or not len(table):
        return {}, []
    matches = match_targets(
        np.column_stack([read_column(index, SCREENING_ROW_COUNT) for index in indices]),
        lambda position: read_column(indices[position]),
        [labels[index] for index in indices] if labels else [],
        list(map(read_column, target_indices)),
        target_labels,
    )
    # Without another column, y = f(x) is the requested fit, as in fit(frame[["x"]], 2 * frame.x + 1).
    has_other_input = len(indices) > sum(kind != "label" for kind in matches.values())
    leaks = {}
    notices = []
    for position, kind in matches.items():
        name = frame_table.names[indices[position]]
        if kind == "copy" or (kind == "monotonic" and has_other_input):
            leaks[indices[position]] = kind == "copy"
            relation = "is the target" if kind == "copy" else "has the target's name and is monotonic in it"
            notices.append(f"{name!r} {relation}, so it is not an input. To use it anyway, list it in features.")
        elif isinstance(labels[indices[position]], str):
            notices.append(f"{name!r} is an input, and y has its name. If y is made from it, set exclude={name!r}.")
    return leaks, notices


def _is_column_list(y: Any, table: Table) -> bool:
    """Return whether a classifier's `y` is a list of column labels, and not of one class label per row."""
    return isinstance(y, list | tuple) and len(y) != len(table) and set(map(str, y)) <= set(table.names)


def _as_text_column(labels: Labels) -> TextColumn:
    codes = np.where(labels.codes == MISSING_CODE, len(labels.values), labels.codes)
    return TextColumn.from_codes([*map(str, labels.values), ""], codes, is_categorical=True)


def _resolve_column(table: Table, labels: list[Any], argument: Any, parameter: str) -> tuple[Table, int | None]:
    """As `_resolve_columns`, for an argument that is one column or None."""
    table, indices = _resolve_columns(table, labels, argument, parameter)
    if len(indices) > 1:
        raise DataError(f"{parameter} has {len(indices)} columns; expected one value per row.")
    return table, indices[0] if indices else None


def _resolve_columns(table: Table, labels: list[Any], argument: Any, parameter: str) -> tuple[Table, list[int]]:
    """Return the table and the indices of the columns that `argument` names. An array is appended to the table.

    An integer is one of the frame's `labels`, or if those contain no integer, a 1-based column number.
    A list of integers contains labels only if it is not one value per row.
    """
    if argument is None:
        return table, []
    requested = [argument] if isinstance(argument, str | Integral) else argument
    if isinstance(requested, list | tuple) and requested and not isinstance(argument, Labels):
        has_integer_labels = any(isinstance(label, Integral) for label in labels)
        is_label_list = has_integer_labels and len(requested) != len(table) and set(requested) <= set(labels)
        if requested is not argument or is_label_list or isinstance(requested[0], str):
            keys = [_resolve_label(label, labels, parameter) if has_integer_labels else label for label in requested]
            return table, find_column_indices(table, keys, parameter)
    values = argument.codes if isinstance(argument, Labels) else np.asarray(argument)
    if values.ndim not in (1, 2) or not np.prod(values.shape[1:]):
        raise DataError(f"{parameter} has shape {values.shape}; expected (n_samples,) or (n_samples, n_targets).")
    check_row_count(len(table), len(values), parameter)
    new_columns = list(map(convert_numpy_column, values.T if values.ndim == 2 else [values]))
    if isinstance(argument, Labels):
        new_columns = [_as_text_column(argument)]
    new_names = make_target_names(len(new_columns)) if parameter == "y" else [parameter]
    extended = replace(table, header=[*(table.header or table.names), *new_names], columns=table.columns + new_columns)
    return extended, list(range(len(table.columns), len(extended.columns)))


def _resolve_label(label: Any, labels: list[Any], parameter: str) -> Any:
    """Return the 1-based column number of an integer label. A name is returned unchanged."""
    if isinstance(label, str):
        return label
    if labels.count(label) != 1:
        raise DataError(
            f"{parameter}={label} matches {labels.count(label)} column labels; expected 1. "
            f"The labels are {format_names(list(map(str, labels)), 40)}."
        )
    return labels.index(label) + 1
