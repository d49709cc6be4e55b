"""Detection of target leakage: columns of X that are copies or monotonic transforms of a target."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

# Only the columns that match a target on the first rows, or have its label, are compared in full.
SCREENING_ROW_COUNT = 32
SCREENING_RTOL = 1e-3  # covers rounding to float16

# "label" is a column that only shares a target's label, such as a lagged value in a forecast.
Match = Literal["copy", "monotonic", "label"]


def get_column_labels(values: Any) -> list[Any]:
    """Return the column labels of a frame, the name of a series in a list, or [] for an unlabeled container."""
    if getattr(values, "ndim", 2) == 1 or not hasattr(values, "columns"):
        return [] if getattr(values, "name", None) is None else [values.name]
    return list(values.columns if hasattr(values, "iloc") else getattr(values, "column_names", values.columns))


def get_target_labels(y: Any) -> list[Any]:
    """As `get_column_labels`, but [] for a frame with the default labels 0, 1, …, which identify no column of X."""
    labels = get_column_labels(y)
    return [] if hasattr(y, "columns") and labels == list(range(len(labels))) else labels


def match_targets(
    first_rows: np.ndarray,
    read_column: Callable[[int], np.ndarray],
    labels: Sequence[Any],
    targets: Sequence[np.ndarray],
    target_labels: Sequence[Any],
) -> dict[int, Match]:
    """Return the kind of match for the index of each column of X that matches a target.

    Args:
        first_rows: the first SCREENING_ROW_COUNT rows of X, with NaN for missing and non-numeric cells.
        read_column: returns the full column at an index, in the same form.
        labels: the label of each column of X.
        targets: one array of shape (n,) per target, with NaN for missing values.
        target_labels: the label of each target, or [] if y has none.
    """
    matches: dict[int, Match] = {}
    for target in targets:
        first_targets = target[: len(first_rows), None]
        may_equal = np.isclose(first_rows, first_targets, SCREENING_RTOL, 1e-7)
        may_equal |= np.isnan(first_rows) | np.isnan(first_targets)
        candidates = np.flatnonzero(may_equal.all(0)).tolist()
        matches |= {index: "copy" for index in candidates if _is_copy(read_column(index), target)}
    for target, target_label in zip(targets, target_labels, strict=False):
        for index, label in enumerate(labels):
            if label == target_label and matches.get(index, "label") == "label":
                matches[index] = "monotonic" if _is_monotonic(read_column(index), target) else "label"
    return dict(sorted(matches.items()))


def _is_copy(column: np.ndarray, target: np.ndarray) -> bool:
    """Return whether both are equal, or one is the other rounded to a shorter float, where neither is missing.

    The comparison must cover at least half of the rows that have a target.
    """
    has_target = ~np.isnan(target)
    has_both = has_target & ~np.isnan(column)
    if not has_both.any() or 2 * has_both.sum() < has_target.sum():
        return False
    column, target = column[has_both], target[has_both]
    dtype = np.float16 if np.float16 in (column.dtype, target.dtype) else np.float32
    pairs = (column, target), (column.astype(dtype), target), (column, target.astype(dtype))
    return any(np.array_equal(*pair) for pair in pairs)


def _is_monotonic(column: np.ndarray, target: np.ndarray) -> bool:
    """Return whether both vary and have the same or the reverse ranks, up to ties, where neither is missing."""
    has_both = ~(np.isnan(column) | np.isnan(target))
    column, target = column[has_both], target[has_both].astype(np.float64)
    if not len(target) or column.min() == column.max() or target.min() == target.max():
        return False
    sorted_targets = (signed[np.lexsort((signed, column))] for signed in (target, -target))
    return any((values[1:] >= values[:-1]).all() for values in sorted_targets)
