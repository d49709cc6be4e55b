"""The training range of a numeric column, and the limits beyond which a new value is far outside it."""

from collections.abc import Mapping
from math import isqrt
from typing import NamedTuple

import numpy as np
from pydantic import FiniteFloat

# A limit is the value that one row would exceed among this many times the training rows.
EXTRAPOLATION_FACTOR = 1000
MAX_HILL_INDEX = 1.0  # the tail of a Cauchy distribution; a few rows can give a much larger estimate
SMALL_SAMPLE_ROWS = 30  # with this many rows, the minimum distance of a limit is twice the range


class ValueRange(NamedTuple):
    """Four bounds in ascending order."""

    lower_limit: FiniteFloat
    minimum: FiniteFloat
    maximum: FiniteFloat
    upper_limit: FiniteFloat


def estimate_ranges(
    extremes: Mapping[str, np.ndarray], samples: Mapping[str, np.ndarray], row_count: int
) -> dict[str, ValueRange]:
    """Return the range of each column that has one, given its minimum and maximum in `extremes`."""
    ranges = {name: _estimate_range(samples[name], low, high, row_count) for name, (low, high) in extremes.items()}
    return {name: value_range for name, value_range in ranges.items() if value_range}


def _estimate_range(sample: np.ndarray, minimum: float, maximum: float, row_count: int) -> ValueRange | None:
    """Return the range of a column of `row_count` rows, or None if it is constant or overflows.

    Each limit is at least the width of the range away from it, and farther if the uniform `sample` has a heavy tail
    on that side, so that new rows from a skewed distribution stay within it.
    """
    ordered = np.sort(sample).astype(np.float64)
    ordered = ordered[: ordered.searchsorted(np.nan)]
    if not (len(ordered) and minimum < maximum):
        return None
    median = ordered[len(ordered) // 2]
    with np.errstate(all="ignore"):
        margin = (maximum - minimum) * (1 + SMALL_SAMPLE_ROWS / len(ordered))
        exceedance_scale = EXTRAPOLATION_FACTOR * row_count / len(sample)
        lower_limit = min(minimum - margin, median - _extrapolate_tail(median - ordered[::-1], exceedance_scale))
        upper_limit = max(maximum + margin, median + _extrapolate_tail(ordered - median, exceedance_scale))
    bounds = np.array([lower_limit, minimum, maximum, upper_limit])
    return ValueRange(*bounds.tolist()) if np.isfinite(bounds).all() else None


def _extrapolate_tail(distances: np.ndarray, exceedance_scale: float) -> float:
    """Return Weissman's estimate of the largest distance in `exceedance_scale` times as many sorted `distances`."""
    tail_count = min(isqrt(len(distances)), int(len(distances) - distances.searchsorted(0, "right")) // 2)
    if not tail_count:
        return 0.0
    threshold = distances[-tail_count - 1]
    hill_index = min(np.log(distances[-tail_count:] / threshold).mean(), MAX_HILL_INDEX)
    return threshold * (tail_count * exceedance_scale) ** hill_index
