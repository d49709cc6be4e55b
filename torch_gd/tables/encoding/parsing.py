"""Parse the columns that an encoding uses as numbers or labels, and find their missing cells."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_count, quote_text
from torch_gd.tables.cells import MISSING_MARKERS, MISSING_NUMBER_MARKERS, is_number
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.schema.dates import compute_date_part
from torch_gd.tables.schema.numbers import clear_missing_values, get_column_unit, parse_numeric_column
from torch_gd.tables.table import Column, Table, as_text, format_list_override
from torch_gd.tables.text_column import TextColumn

MAX_REPORTED_ERRORS = 10
TARGET_HINT = " The target must be a column of numbers. For class labels, use the loss logistic or softmax."


@dataclass
class ParsedChunk:
    """The values of a chunk's n rows, by the name of the input, target or weight."""

    table: Table
    column_indices: dict[str, int]
    keep_mask: np.ndarray  # (n,): the usable rows
    values: dict[str, Column] = field(default_factory=dict)  # NaN or "" for a missing cell
    missing_masks: dict[str, np.ndarray] = field(default_factory=dict)  # (n,), only for columns with missing cells
    units: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    groups: TextColumn | None = None
    order_keys: np.ndarray | None = None  # (n,)
    required_masks: dict[str, np.ndarray] = field(default_factory=dict)  # the missing cells that drop their row

    def drop_rows(self, name: str, missing_mask: np.ndarray) -> None:
        """Drop the rows of `missing_mask`, in which the required column `name` has no value."""
        self.required_masks[name] = missing_mask
        self.keep_mask &= ~missing_mask

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the values of a numeric column in the kept rows."""
        values = self.values[name]
        assert isinstance(values, np.ndarray)
        return values if self.keep_mask.all() else values[self.keep_mask]

    def get_labels(self, name: str) -> TextColumn:
        """Return the labels of a categorical column in all rows."""
        return as_text(self.values[name])


def parse_chunks(
    tables: Iterable[Table],
    column_indices: dict[str, int],
    encoding: Encoding,
    output_names: Sequence[str] = (),
    is_training: bool = False,
    has_labels: bool = False,
) -> Iterator[ParsedChunk]:
    """Parse the inputs, and the targets and weights in `output_names`.

    If `is_training`, `encoding` is a draft. If `has_labels`, the targets are class labels.

    Raises:
        DataError: one error for all columns that cannot be parsed.
    """
    errors: dict[str, str] = {}
    for table in tables:
        chunk = ParsedChunk(
            clear_missing_values(table, encoding.missing_values), column_indices, np.ones(len(table), bool)
        )
        for name in dict.fromkeys([*output_names, *encoding.inputs]):
            is_weight = name in output_names and name not in encoding.targets
            try:
                if has_labels and name in encoding.targets:
                    column = chunk.table.columns[column_indices[name]]
                    chunk.values[name], chunk.missing_masks[name] = parse_label_column(column)
                else:
                    _parse_column(chunk, name, encoding, is_weight, is_training)
            except DataError as error:
                hint = TARGET_HINT if name in encoding.targets else ""
                errors.setdefault(encoding.get_source(name), f"{error}{hint}")
        if errors and not is_training:
            break
        if not errors:
            for name, missing_mask in chunk.missing_masks.items():
                if encoding.missing == "drop" or name in output_names:
                    chunk.drop_rows(encoding.get_source(name), missing_mask)
            yield chunk
    if errors:
        raise DataError(_format_errors(errors, [name for name in errors if is_training and name not in output_names]))


def parse_label_column(column: Column) -> tuple[TextColumn, np.ndarray]:
    """Return a column of class or group labels, and the mask of its missing cells. Categories are used verbatim."""
    if isinstance(column, np.ndarray) and column.ndim > 1:
        raise DataError(f"A column of labels has vectors of length {column.shape[1]}; expected one label per row.")
    text = as_text(column)
    if not text.is_categorical:
        labels = ["" if label.casefold() in MISSING_MARKERS else label for label in text.labels]
        text = TextColumn.from_codes(labels, text.codes)
    return text, np.array([not cell for cell in text.cells], bool)[text.codes]


def describe_kept_cells(chunk: ParsedChunk, names: Sequence[str], row_mask: np.ndarray) -> str:
    """Describe the cells of the columns `names` in the first row of `row_mask`, a mask of the kept rows."""
    table_mask = chunk.keep_mask.copy()
    table_mask[chunk.keep_mask] = row_mask
    return " with ".join(chunk.table.describe_cell(chunk.column_indices[name], table_mask) for name in names)


def make_domain_error(chunk: ParsedChunk, names: Sequence[str], row_mask: np.ndarray, code: str) -> DataError:
    """Return the error for the kept rows of `row_mask`, in which the formula's expression `code` is not finite."""
    hint = " log needs positive values; log1p and sqrt also allow 0." if "log" in code or "sqrt" in code else ""
    return DataError(
        f"{describe_kept_cells(chunk, names, row_mask)} is outside the domain of {quote_text(code)}, "
        f"which is not finite in {format_count(int(row_mask.sum()), 'row')}.{hint} "
        "Change the formula, or list the value under data.missing_values."
    )


def _format_errors(errors: dict[str, str], excludable_names: list[str]) -> str:
    lines = list(errors.values())[:MAX_REPORTED_ERRORS]
    if len(errors) > 1:
        lines.insert(0, f"{len(errors)} columns cannot be read.")
    if excludable_names:
        override = format_list_override("data.exclude", excludable_names)
        pronoun = "them" if len(excludable_names) > 1 else "it"
        lines.append(f"To exclude {pronoun}, set {override}. List categorical columns under data.categorical.")
    return ("\n" if len(errors) > 1 else " ").join(lines)


def _parse_column(chunk: ParsedChunk, name: str, encoding: Encoding, is_weight: bool, is_training: bool) -> None:
    """Add the values, the missing mask and the unit of `name` to `chunk`."""
    table = chunk.table
    index = chunk.column_indices[encoding.get_source(name)]
    column = table.columns[index]
    if name in encoding.dates:
        column = compute_date_part(table, index, encoding.dates[name])
    elif name in encoding.vectors:
        column = _parse_vectors(table, index, encoding.vectors[name])
    elif name not in encoding.levels:
        column = parse_numeric_column(table, index)
        if unit := get_column_unit(table, index):
            chunk.units[name] = unit
        is_input = not is_weight and name not in encoding.targets
        if not is_training and (is_input or name in encoding.units):
            chunk.notices += _check_unit(table, index, column, encoding.units.get(name, ""))
        if is_weight and (negative_mask := column < 0).any():
            raise DataError(f"{table.describe_cell(index, negative_mask)} is a weight below 0. Correct it.")
    if name in encoding.levels:
        labels = chunk.values[name] = _parse_labels(as_text(column), name, encoding, is_training)
        if "" in labels.cells:
            chunk.missing_masks[name] = np.array([not label for label in labels.cells])[labels.codes]
        return
    assert isinstance(column, np.ndarray)
    chunk.values[name] = column
    if column.dtype.kind == "f" and not np.isfinite(column).all():
        if (infinite_mask := _reduce_to_rows(np.isinf(column))).any():
            raise DataError(f"{table.describe_cell(index, infinite_mask)} is not finite. Correct or empty the cell.")
        chunk.missing_masks[name] = _reduce_to_rows(np.isnan(column))


def _reduce_to_rows(mask: np.ndarray) -> np.ndarray:
    return np.asarray(mask.any(1)) if mask.ndim == 2 else mask


def _parse_labels(column: TextColumn, name: str, encoding: Encoding, is_training: bool) -> TextColumn:
    """Return the labels, with "" for missing cells. In a declared categorical column of words, NA is a level."""
    markers = {label for label in column.labels if label.casefold() in MISSING_MARKERS}
    if not is_training:
        markers = {label for label in markers if label not in encoding.level_lookups[name].indices}
    elif name in encoding.exact and not any(map(is_number, column.labels[:20])):
        markers = set()
    return TextColumn.from_codes(["" if label in markers else label for label in column.labels], column.codes)


def _parse_vectors(table: Table, index: int, length: int) -> np.ndarray:
    column = table.columns[index]
    if isinstance(column, np.ndarray) and column.shape[1:] == (length,):
        return column
    text = as_text(column)
    invalid_mask = np.array([label.casefold() not in MISSING_NUMBER_MARKERS for label in text.labels], bool)[text.codes]
    if invalid_mask.any():
        raise DataError(f"{table.describe_cell(index, invalid_mask)}: each cell must be a vector of {length} numbers.")
    return np.full((len(table), length), np.nan, np.float32)


def _check_unit(table: Table, index: int, values: np.ndarray, trained_unit: str) -> list[str]:
    """Raise a `DataError` if the column's unit is incompatible with `trained_unit`, and otherwise return notices.

    A unit may be omitted, but % only from values in [-1, 1]. A currency may be added.
    """
    unit = get_column_unit(table, index)
    is_currency = bool(unit) and unit != "%" and is_number(f"1{unit}")
    if unit == trained_unit or (not unit and trained_unit != "%") or (is_currency and not trained_unit):
        return []
    if not unit and not (abs(values) > 1).any():
        name = quote_text(table.names[index])
        return [f"Read {name} as fractions, since the model was trained on percentages: 0.5 is 50%."]
    unit_names = {"": "plain numbers", "%": "percentages"}
    text = as_text(table.columns[index])
    row_mask = np.array([unit in label for label in text.labels])[text.codes] if unit else abs(values) > 1
    raise DataError(
        f"{table.describe_cell(index, row_mask & ~np.isnan(values))} is in {unit_names.get(unit, unit)}, but the model "
        f"was trained on {unit_names.get(trained_unit, trained_unit)}. Use the unit of the training table."
    )
