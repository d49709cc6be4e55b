"""Infer the type of each column: numeric, categorical, date or vector, or a reason to exclude it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from torch_gd.config.data import Columns
from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.system.limits import get_limits
from torch_gd.tables.cells import (
    BOOLEAN_VALUES,
    MISSING_MARKERS,
    MISSING_NUMBER_MARKERS,
    fold_text,
    is_number,
    normalize_text,
    parse_quantity,
)
from torch_gd.tables.encoding.spec import POSIX_CENTURY_START, DateInput, Encoding
from torch_gd.tables.rules import DEFAULT_RULES, TableRules
from torch_gd.tables.schema.dates import choose_century_start, find_day_orders, find_years, is_date
from torch_gd.tables.schema.numbers import is_bare_unit, is_unsplit_numbers, parse_leniently
from torch_gd.tables.table import Table, as_text, find_column_indices, find_empty_rows
from torch_gd.tables.text_column import TextColumn

SAMPLE_CELL_COUNT = 500  # distinct cells from which a type is inferred
MIN_CELLS_PER_UNIT = 4  # among mixed units, a rarer suffix is not a unit: 1A, 2A, 1B, 2B are categories

# The usable column types. Any other string in their place is the reason to exclude the column.
NUMERIC = "numbers"
CATEGORICAL = "categories"
DATE = "dates"
VECTOR = "vectors"
AMBIGUOUS_DATES = "dates whose day and month are ambiguous; write them year first, or set data.day_first"
_PLACEHOLDER_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")


@dataclass
class ColumnProfile:
    """Counts of one column's contents, over the chunks of a table."""

    cell_counts: Counter[str] = field(default_factory=Counter)  # of text chunks, up to `max_levels` distinct cells
    array_value_count: int = 0  # the non-missing values in array chunks
    first_array: np.ndarray | None = None  # the first array chunk with such a value
    is_categorical: bool = False  # whether the source has a categorical dtype

    def add_chunk(self, table: Table, index: int) -> bool:
        """Count column `index` of `table`, and return whether its dtype makes further chunks unnecessary."""
        column = table.cast_columns[index]
        if isinstance(column, TextColumn):
            self.is_categorical = column.is_categorical and any(column.labels)
            if len(self.cell_counts) <= get_limits().max_levels and not self.is_categorical:
                self.cell_counts.update(dict(zip(column.cells, column.count_cells().tolist(), strict=True)))
            return self.is_categorical
        # The first value determines the type of a typed column, so only text needs an exact count.
        is_typed = not isinstance(table.columns[index], TextColumn)
        if is_typed and not find_empty_rows(column[:1]).any():
            value_count = len(column)
        else:
            value_count = int(np.count_nonzero(~find_empty_rows(column)))
        if value_count and self.first_array is None:
            self.first_array = column
        self.array_value_count += value_count
        return bool(value_count) and is_typed


def infer_schema(
    first_chunk: Table,
    chunks: Iterable[Table],
    options: Columns,
    target_indices: Sequence[int],
    weight_indices: Sequence[int],
    rules: TableRules,
    optional_indices: Collection[int] = (),
    option_name: str = "data.features",
) -> tuple[Encoding, list[str]]:
    """Return a draft encoding, which has the inputs and their types but no learned values, and notices.

    An unusable column of `options.features` raises an error about `option_name`, unless it is in `optional_indices`.
    """
    names = first_chunk.names
    candidates, declared = find_candidates(first_chunk, options, target_indices, weight_indices)
    profiles = {index: ColumnProfile(is_categorical=index in declared) for index in candidates}
    row_count = _fill_profiles(profiles, chunks)

    inputs: list[str] = []
    categorical: list[str] = []
    vectors: dict[str, int] = {}
    dates: dict[str, DateInput] = {}
    excluded: dict[str, list[str]] = defaultdict(list)
    century_notices = []
    for index, profile in profiles.items():
        name = names[index]
        is_required = options.features is not None and index not in optional_indices
        kind = None if is_required else _detect_row_labels(first_chunk, index, profile, row_count)
        kind = kind or _infer_type(first_chunk, profile, bool(options.dates), rules)
        if kind == DATE:
            date_inputs, date_notices = _make_date_inputs(first_chunk, name, profile, options, rules)
            inputs += date_inputs
            categorical += [part_name for part_name, date_input in date_inputs.items() if date_input.part != "trend"]
            dates |= date_inputs
            century_notices += date_notices
            if date_inputs:
                continue
            kind = AMBIGUOUS_DATES if options.dates else "dates or times"
        if kind in (NUMERIC, CATEGORICAL, VECTOR):
            inputs.append(name)
            if kind == CATEGORICAL:
                categorical.append(name)
            elif kind == VECTOR and profile.first_array is not None:
                vectors[name] = profile.first_array.shape[1]
        elif is_required:
            raise DataError(
                f"{option_name}: column {quote_text(name)} cannot be used ({kind}). "
                "Convert it to numbers, or list it under data.categorical."
            )
        elif kind != "empty" or (first_chunk.header and not _is_unnamed(first_chunk, index)):
            excluded[kind].append(name)

    notices = [f"Left out {format_names(columns)}: {reason}." for reason, columns in excluded.items()]
    if renamed := [names[index] for index in profiles if _is_renamed(first_chunk, index) and names[index] in inputs]:
        notices.append(f"Some columns share a name. The later ones are called {format_names(renamed)}.")
    if trends := [name for name, date_input in dates.items() if date_input.part == "trend"]:
        notices.append(f"Read the dates in {format_names(trends)} as days since 1970-01-01.")
    notices += century_notices
    if not inputs:
        if first_chunk.is_text_or_workbook and len(names) < 3 and not any("dates" in reason for reason in excluded):
            notices.append("If the columns were not split, set data.separator.")
        raise DataError(" ".join(["No column is left to predict from.", *notices]))
    draft = Encoding(
        tuple(inputs),
        tuple(names[index] for index in target_indices),
        tuple(names),
        levels=dict.fromkeys(categorical, ()),
        exact=tuple(names[i] for i, profile in profiles.items() if profile.is_categorical and names[i] in categorical),
        vectors=vectors,
        dates=dates,
        missing=options.missing,
        missing_values=tuple(options.missing_values),
        decimal_comma=first_chunk.decimal_mark == ",",
        text_encoding=first_chunk.text_encoding,
        rules=rules,
    )
    return draft, notices


def infer_order_type(chunks: Iterable[Table], index: int) -> DateInput | None:
    """Return how to parse the dates in the order_by column `index`, or None if it has numbers."""
    remaining_chunks = iter(chunks)
    table = next(remaining_chunks)
    name = table.names[index]
    profile = ColumnProfile()
    # A categorical dtype says nothing about whether the labels are numbers or dates.
    _fill_profiles(
        {index: profile}, (_remove_categorical_dtype(chunk, index) for chunk in chain([table], remaining_chunks))
    )
    kind = _infer_type(table, profile, True, DEFAULT_RULES)
    if kind == NUMERIC:
        return None
    if kind == DATE and (date_inputs := _make_date_inputs(table, name, profile, Columns(), DEFAULT_RULES)[0]):
        return date_inputs[name]
    reason = AMBIGUOUS_DATES if kind == DATE else kind
    raise DataError(f"order_by needs numbers or dates, but column {quote_text(name)} is neither ({reason}).")


def _remove_categorical_dtype(table: Table, index: int) -> Table:
    column = table.columns[index]
    if not (isinstance(column, TextColumn) and column.is_categorical):
        return table
    return replace(table, columns=[*table.columns[:index], TextColumn(column.array), *table.columns[index + 1 :]])


def find_candidates(
    table: Table, options: Columns, target_indices: Sequence[int], weight_indices: Sequence[int]
) -> tuple[list[int], set[int]]:
    """Return the indices of the columns that `options` allow as inputs, and of the declared categorical ones."""
    features = find_column_indices(table, options.features or [], "data.features")
    declared = set(find_column_indices(table, options.categorical, "data.categorical"))
    non_targets = {*weight_indices, *features, *declared}
    if conflicts := [index for index in target_indices if index in non_targets or target_indices.count(index) > 1]:
        raise DataError(
            f"{quote_text(table.names[conflicts[0]])} is the target. "
            "Name it once, and not in data.features, data.categorical or data.sample_weight."
        )
    unused = {*find_column_indices(table, options.exclude, "data.exclude"), *target_indices}
    if options.features is None:
        features = list(range(len(table.columns)))
        unused.update(weight_indices)
    return [index for index in features if index not in unused], declared


def _fill_profiles(profiles: dict[int, ColumnProfile], chunks: Iterable[Table]) -> int:
    """Add `chunks` to `profiles` until every type is determined, and return the number of rows read."""
    row_count = 0
    pending = [index for index, profile in profiles.items() if not profile.is_categorical]
    for table in chunks:
        row_count += int(np.count_nonzero(~table.find_blank_rows())) if table.is_text_or_workbook else len(table)
        pending = [index for index in pending if not profiles[index].add_chunk(table, index)]
        if row_count and not pending:
            break
    if not row_count:
        raise DataError("The table has no rows of data.")
    return row_count


def _infer_type(table: Table, profile: ColumnProfile, uses_dates: bool, rules: TableRules) -> str:
    """Return NUMERIC, CATEGORICAL, DATE or VECTOR, or the reason to exclude the column."""
    if profile.is_categorical:
        return CATEGORICAL
    counts = profile.cell_counts
    cells = [cell for cell in counts if cell and cell.casefold() not in MISSING_NUMBER_MARKERS]
    sample = Counter[str]()
    for cell in cells[:: max(1, len(cells) // SAMPLE_CELL_COUNT)]:
        if (label := normalize_text(cell)).casefold() not in MISSING_NUMBER_MARKERS:
            sample[label] += counts[cell]
    values = profile.first_array
    if values is not None and profile.array_value_count >= sum(counts[cell] for cell in cells):
        if values.ndim == 2:
            return VECTOR
        return (
            DATE if values.dtype.kind == "M" or (uses_dates and _are_compact_dates(table, values, rules)) else NUMERIC
        )
    if not sample:
        return "empty"
    dates = [label for label in sample if is_date(label, allow_time_only=True)]
    # If dates are used, a column of times without dates is ordinary text.
    if 2 * len(dates) > len(sample) and (any(map(is_date, dates)) if uses_dates else not all(map(is_number, dates))):
        return DATE
    if _is_numeric_text(sample):
        return NUMERIC
    labels = {cell: label for cell in counts if (label := fold_text(cell)) not in MISSING_MARKERS}
    distinct_count = len(set(labels.values()))
    row_count = sum(counts[cell] for cell in labels)
    if distinct_count == row_count > 2 or (distinct_count > 10 and 2 * distinct_count > row_count):
        return "lists of different lengths" if cells[0].startswith("[") else "identifier-like text"
    return CATEGORICAL


def _is_numeric_text(sample: Counter[str]) -> bool:
    """Return whether the labels are mostly numbers, so that any other label is an error and not a level."""
    if all(label.lower() in BOOLEAN_VALUES for label in sample):
        return True
    numbers = [label for label in sample if is_number(label)]
    if 2 * sum(sample[label] for label in numbers) >= sample.total():
        return True
    units = {
        label: quantity[1] for label in sample if (quantity := parse_quantity(label, ".") or parse_quantity(label, ","))
    }
    unit_counts = Counter(units.values())
    if len(unit_counts) == 1 and all(label in units or is_bare_unit(label, *unit_counts) for label in sample):
        return True
    # Cells that a wrong separator left unsplit must not become categories either.
    numeric_count = len(numbers) + sum(is_unsplit_numbers(label) for label in sample if label not in units)
    numeric_count += sum(count for unit, count in unit_counts.items() if unit and count >= MIN_CELLS_PER_UNIT)
    return 2 * numeric_count > len(sample)


def _are_compact_dates(table: Table, values: np.ndarray, rules: TableRules) -> bool:
    """Return whether every value is a date such as 20250131, as one in 27 numbers of that range is by chance."""
    first = float(values[0])
    if not (table.header or table.is_text_or_workbook) or first < 19e6 or 21e6 < first < 9999e4 or first >= 1e8:
        return False
    labels = [label for label in as_text(values).labels if label]
    if not all(label.isdecimal() and is_date(label) for label in labels):
        return False
    count_before_9999 = sum(label < "9999" for label in labels)
    return count_before_9999 > 2 and (rules.year_9999_is_missing or count_before_9999 == len(labels))


def _collect_years(profile: ColumnProfile) -> set[str]:
    """Return the years of a date column as they are written: all if some have two digits, otherwise a sample."""
    cells = list(profile.cell_counts)
    sample = cells[:: max(1, len(cells) // SAMPLE_CELL_COUNT)]
    if (values := profile.first_array) is not None:
        sample += as_text(values[:: max(1, len(values) // SAMPLE_CELL_COUNT)]).cells
    years = find_years(sample)
    return years | find_years(cells) if any(len(year) <= 2 for year in years) else years


def _make_date_inputs(
    table: Table, name: str, profile: ColumnProfile, options: Columns, rules: TableRules
) -> tuple[dict[str, DateInput], list[str]]:
    """Return an input for each of `options.dates`, or none if day and month are ambiguous, and notices."""
    orders = find_day_orders(profile.cell_counts) if table.day_first is None else {table.day_first}
    if not options.dates or orders == {True, False}:
        return {}, []
    day_first = min(orders) if orders else None
    years = _collect_years(profile)
    start = choose_century_start(years) if rules.infer_century else POSIX_CENTURY_START
    date_inputs = {}
    for part in dict.fromkeys(options.dates):
        part_name = name if part == "trend" else f"{part}({name})"
        while part_name != name and part_name in table.names:
            part_name += "'"
        date_inputs[part_name] = DateInput(name, part, day_first, start, rules.year_9999_is_missing)
    if all(len(year) > 2 for year in years):
        return date_inputs, []
    return date_inputs, [f"Read the two-digit years in {quote_text(name)} as {start} to {start + 99}."]


def _detect_row_labels(table: Table, index: int, profile: ColumnProfile, row_count: int) -> str | None:
    """Return the reason to exclude a column of row indices or annotations, or None for any other column."""
    if table.names[index] in table.index_columns:
        return "the data frame's index"
    if not _is_unnamed(table, index):
        return None
    filled_count = profile.array_value_count + sum(count for cell, count in profile.cell_counts.items() if cell.strip())
    if table.is_text_or_workbook and 0 < 2 * filled_count < row_count:
        return "unnamed and mostly empty"
    values = table.cast_columns[index]
    if isinstance(values, TextColumn):
        parsed = parse_leniently(table, values)
        values = np.empty(0) if parsed.invalid_mask.any() else parsed.values[values.codes]
    if values.ndim > 1 or values.dtype.kind == "M" or not len(values := values[~np.isnan(values)]):
        return None
    # The index of a shuffled or joined frame is not consecutive, but it keeps its position or its name.
    is_index = index == 0 or "index" in table.names[index] or (np.diff(values) == 1).all()
    return "row numbers" if is_index and (values == np.floor(values)).all() else None


def _is_unnamed(table: Table, index: int) -> bool:
    return table.header is not None and bool(_PLACEHOLDER_NAME.fullmatch(table.header[index].strip()))


def _is_renamed(table: Table, index: int) -> bool:
    original = fold_text(table.header[index]) if table.header else ""
    return bool(original) and original != fold_text(table.names[index])
