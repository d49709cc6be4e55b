"""Detection of numbers such as -200 or 9999 that may encode a missing value."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from torch_gd.system.formatting import format_names

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 500, 20_000
SAMPLE_VALUES = 500_000  # over all columns
_ALL_NINES = re.compile(r"-?9\.?9[9.]*")


def get_sample_size(column_count: int) -> int:
    """Return the number of rows to search for sentinels in a table with `column_count` numeric columns."""
    return min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, SAMPLE_VALUES // max(1, column_count)))


def describe_sentinels(columns: Iterable[tuple[str, np.ndarray]], missing_values: Sequence[float | str]) -> list[str]:
    """Return one warning message per sentinel in `columns`, which are pairs of a name and sampled values."""
    names_by_value = defaultdict(list)
    for name, values in columns:
        for value in _find_sentinels(values):
            names_by_value[value].append(name)
    action = "add it to data.missing_values" if missing_values else "set data.missing_values=[{}]"
    return [
        f"The value {value} repeats far outside the other values of {format_names(names)}, and is used as a number. "
        f"If it means a missing value, {action.format(value)}."
        for value, names in names_by_value.items()
    ]


def _find_sentinels(values: np.ndarray) -> list[str]:
    """Return the minimum and the maximum of `values` as text, each if it is nonzero, repeated and isolated."""
    ordered = np.sort(values)
    if ordered.dtype.kind == "f":
        ordered = ordered[: ordered.searchsorted(ordered.dtype.type("nan"))]
    if len(ordered) < 4:
        return []
    sentinels = []
    for value, neighbor in (ordered[:2], ordered[:-3:-1]):
        if value == neighbor and value != 0:
            others = ordered[ordered != value]
            distinct = np.concatenate([others[:1], others[1:][others[1:] != others[:-1]]])
            # The opposite extreme may be a second sentinel.
            inner = distinct[:-1] if value == ordered[0] else distinct[1:]
            text = str(value).removesuffix(".0")
            with np.errstate(all="ignore"):
                if any(_is_isolated(text, rest.astype(np.float64)) for rest in (distinct, inner) if len(rest) > 1):
                    sentinels.append(text)
    return sentinels


def _is_isolated(text: str, others: np.ndarray) -> bool:
    """Return whether the number `text` is far outside `others`, the sorted distinct values of its column."""
    value = float(text)
    distance, value_range = max(others[0] - value, value - others[-1]), others[-1] - others[0]
    if _ALL_NINES.fullmatch(text) or (value < 0 and value.is_integer()):  # a typical code needs less evidence
        # Values are sparse in a tail, so a clipped tail is distinguished by the spacing of the nearest ones.
        nearest = others[:6] if value < others[0] else others[-6:]
        spacing = (nearest[-1] - nearest[0]) / (len(nearest) - 1)
        is_only_negative = value < 0 <= others[0]
        if is_only_negative and distance > np.clip(value_range / 10, 12 * spacing, 30 * spacing):
            return True
        return bool(distance > max(value_range / 2, 5 * spacing))
    # The second condition excludes geometric sequences, such as 1, 10, 100, 1000.
    threshold = value_range * (2 if value.is_integer() else 10)
    return bool(distance > threshold and distance > 20 * np.diff(others).max())
