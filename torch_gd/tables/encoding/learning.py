"""Learn an encoding's levels, level frequencies, means and units from the training rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.system.limits import get_limits
from torch_gd.tables.encoding.parsing import ParsedChunk
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.ranges import estimate_ranges
from torch_gd.tables.schema.levels import find_spelling_variants, sort_levels
from torch_gd.tables.schema.numbers import make_mixed_units_error
from torch_gd.tables.schema.sentinels import describe_sentinels, get_sample_size
from torch_gd.tables.table import map_columns


class _RowSample:
    """A seeded uniform sample of the kept rows of numeric columns, independent of the chunk boundaries."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.columns: dict[str, np.ndarray] = {}
        self.keys = np.empty(0)  # one uniform random number per sampled row
        self.rng = np.random.default_rng(0)

    def add_chunk(self, chunk: ParsedChunk, row_count: int) -> None:
        """Update the sample. `row_count` is the number of kept rows so far, including those of `chunk`."""
        probability = get_sample_size(len(self.names)) / max(1, row_count)
        keys = self.rng.random(len(chunk.keep_mask))
        indices = np.flatnonzero((keys < probability) & chunk.keep_mask)
        retained = self.keys < probability
        self.keys = np.r_[self.keys[retained], keys[indices]]
        for name in self.names:
            values = np.asarray(chunk.values[name])[indices]
            self.columns[name] = np.r_[self.columns[name][retained], values] if name in self.columns else values


def learn_encoding(
    chunks: Iterable[ParsedChunk], draft: Encoding, weight_names: Sequence[str], has_labels: bool
) -> tuple[Encoding, list[str], int]:
    """Return the completed `draft`, notices, and the number of kept rows.

    Only kept rows count, because a level without training rows would be indistinguishable from the baseline.
    Means and frequencies are weighted, so that weights are equivalent to repeated rows.
    """
    level_counts = {name: Counter[str]() for name in draft.levels}
    level_weights = {name: Counter[str]() for name in draft.levels}
    imputed_names = [name for name in draft.inputs if name not in draft.levels and draft.missing == "fill"]
    sums: dict[str, Any] = dict.fromkeys(imputed_names, 0.0)
    names_with_missing = set[str]()
    units: dict[str, str] = {}
    non_scalar = {*draft.levels, *draft.vectors, *(draft.targets if has_labels else ())}
    extremes = {name: np.full(2, np.nan) for name in draft.inputs if name not in non_scalar}
    sample = _RowSample([name for name in (*draft.inputs, *draft.targets) if name not in non_scalar])
    row_count = 0
    for chunk in chunks:
        row_count += int(np.count_nonzero(chunk.keep_mask))
        sample.add_chunk(chunk, row_count)
        weights = chunk.get_numbers(weight_names[0]).astype(np.float64) if weight_names else None
        for name, unit in chunk.units.items():
            if units.setdefault(name, unit) != unit:
                raise make_mixed_units_error(chunk.table, chunk.column_indices[name], [units[name], unit], units[name])
        for name in draft.levels:
            _count_levels(chunk, name, None, level_counts[name])
            if weights is not None:
                _count_levels(chunk, name, weights, level_weights[name])
        incomplete = {
            name for name, mask in chunk.missing_masks.items() if name in sums and mask[chunk.keep_mask].any()
        }
        names_with_missing |= incomplete
        arguments = map(chunk.get_numbers, sums), repeat(weights), (name in incomplete for name in sums)
        chunk_sums = map_columns(len(chunk.keep_mask), _sum_observed, *arguments)
        sums = {name: sums[name] + chunk_sum for name, chunk_sum in zip(sums, chunk_sums, strict=True)}
        updated = map_columns(
            len(chunk.keep_mask), _update_extremes, extremes.values(), map(chunk.get_numbers, extremes)
        )
        extremes = dict(zip(extremes, updated, strict=True))

    notices = describe_sentinels(
        (item for item in sample.columns.items() if item[0] not in draft.dates), draft.missing_values
    )
    levels = {}
    frequencies = {}
    for name, counts in level_counts.items():
        totals = level_weights[name] if level_weights[name].total() else counts
        variants = {} if name in draft.exact else find_spelling_variants(counts)
        levels[name] = sort_levels(counts.keys() - variants.keys())
        for variant, level in variants.items():
            totals[level] += totals.pop(variant, 0)
        total = totals.total()
        frequencies[name] = tuple(totals[level] / total for level in levels[name])
        if variants:
            notices.append(
                f"Ignored letter case and full stops in {quote_text(name)}, as in {format_names(sorted(variants), 3)}. "
                "To keep such spellings distinct, list the column under data.categorical."
            )
    means = {}
    for name, (value_sum, weight_sum) in sums.items() if row_count else ():
        with np.errstate(all="ignore"):
            mean = np.nan_to_num(value_sum / weight_sum).tolist()
        means[name] = tuple(mean) if name in draft.vectors else mean
    if percentages := [name for name in draft.inputs if units.get(name) == "%"]:
        notices.append(f"Read the percentages in {format_names(percentages)} as fractions: 50% is 0.5.")
    if empty := {name for name in names_with_missing if not np.any(sums[name][1])}:
        notices.append(f"Left out {format_names(sorted(empty))}: empty in the rows that are used.")
    inputs = tuple(name for name in draft.inputs if name not in empty)
    encoding = replace(
        draft,
        inputs=inputs,
        levels=levels,
        shares=frequencies if draft.missing == "fill" else {},
        means={name: mean for name, mean in means.items() if name not in empty},
        indicator_columns=tuple(name for name in inputs if name in names_with_missing),
        units=units,
        ranges=estimate_ranges(extremes, sample.columns, row_count),
        vectors={name: length for name, length in draft.vectors.items() if name not in empty},
        dates={name: date_input for name, date_input in draft.dates.items() if name not in empty},
    )
    return encoding, notices, row_count


def _count_levels(chunk: ParsedChunk, name: str, weights: np.ndarray | None, totals: Counter[str]) -> None:
    """Add the row count, or the weight, of each label of the input `name` to `totals`."""
    column = chunk.get_labels(name)
    counts = np.bincount(column.codes[chunk.keep_mask], weights, len(column.cells))
    for label, count in zip(column.cells, counts.tolist(), strict=True):
        if count:
            totals[label] = totals.get(label, 0) + count
    if len(totals) > (max_levels := get_limits().max_levels):
        raise DataError(
            f"Column {quote_text(name)} has more than {max_levels:,} categories, which is "
            "the limit. Group them, or list the column under data.exclude."
        )


def _update_extremes(extremes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the minimum and the maximum of `extremes` and `values`, ignoring NaN."""
    if not len(values):
        return extremes
    return np.array([np.fmin(extremes[0], np.fmin.reduce(values)), np.fmax(extremes[1], np.fmax.reduce(values))])


def _sum_observed(values: np.ndarray, weights: np.ndarray | None, has_missing: bool) -> np.ndarray:
    """Return the weighted sum of the non-missing values and the sum of their weights, of shape (2,) or (2, k)."""
    observed_mask = ~np.isnan(values) if has_missing else np.broadcast_to(True, values.shape)
    values = np.where(observed_mask, values, 0) if has_missing else values
    with np.errstate(over="ignore", invalid="ignore"):
        if weights is not None:
            return np.array([weights @ values, weights @ observed_mask])
        counts = observed_mask.sum(0) if has_missing else np.full(values.shape[1:], len(values))
        return np.array([values.sum(0, np.float64), counts])
