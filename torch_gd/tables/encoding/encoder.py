"""Convert parsed columns to numbers and level codes, and count missing values and unseen levels."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import floor

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import format_count, format_names, quote_text
from torch_gd.tables.encoding.matrix import BASELINE, allocate_matrix, stack_columns
from torch_gd.tables.encoding.parsing import ParsedChunk, describe_kept_cells, make_domain_error
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.matrix import count_numbers, fill_numbers
from torch_gd.tables.schema.levels import UNKNOWN


@dataclass
class MissingCounts:
    """The number of rows with a missing cell, in total and by column."""

    row_count: int = 0
    by_column: Counter[str] = field(default_factory=Counter)

    def add_chunk(self, missing_masks: dict[str, np.ndarray], row_mask: np.ndarray) -> None:
        """Count the missing cells in the rows of `row_mask`."""
        if missing_masks:
            self.row_count += int((np.logical_or.reduce(list(missing_masks.values())) & row_mask).sum())
            self.by_column += Counter({name: int((mask & row_mask).sum()) for name, mask in missing_masks.items()})

    def __str__(self) -> str:
        counts = [f"{count:,} in {quote_text(name)}" for name, count in self.by_column.most_common(8)]
        if len(self.by_column) > 8:
            counts.append("…")
        return f"{format_count(self.row_count, 'row')} with a missing cell ({', '.join(counts)})"


@dataclass
class ReportedRows:
    """The rows with one kind of unusual value."""

    first_cell: str  # from `Table.describe_cell`
    row_count: int = 0

    def format_others(self) -> str:
        """Return a remark on the rows after the first, or "" if there are none."""
        return f" (also in {format_count(self.row_count - 1, 'other row')})" if self.row_count > 1 else ""


class Encoder:
    """Encodes the chunks of one table.

    With missing="drop", an unseen level raises a `DataError`, or drops its row if `drops_unseen_levels`.
    """

    def __init__(self, encoding: Encoding, drops_unseen_levels: bool = False, is_training: bool = False) -> None:
        self.encoding = encoding
        self.drops_unseen_levels = drops_unseen_levels
        self.is_training = is_training
        self.far_values: dict[str, ReportedRows] = {}  # by input
        self.undefined_factors: dict[str, ReportedRows] = {}  # by factor
        self.dropped = MissingCounts()
        self.imputed = MissingCounts()
        self.unseen_levels: dict[str, Counter[str]] = defaultdict(Counter)
        self.chunk_notices: dict[str, None] = {}  # an ordered set

    def encode_chunk(
        self, chunk: ParsedChunk, dtype: type, column_major: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric columns of X, and one code per categorical input, for the kept rows.

        A code is the index of the one-hot column of X, or BASELINE or UNKNOWN. For a formula, both results are as
        `formulas.matrix` describes them.
        """
        encoding = self.encoding
        self.chunk_notices |= dict.fromkeys(chunk.table.notices + chunk.notices)
        self._count_missing(chunk)
        codes = np.empty((len(chunk.table), len(encoding.levels)), np.int32)
        for index, name in enumerate(encoding.categorical_inputs):
            codes[:, index] = self._encode_levels(chunk, name)
        codes = codes if chunk.keep_mask.all() else codes[chunk.keep_mask]
        if not self.is_training:
            self._count_far_values(chunk)
        if encoding.formula:
            return self._compute_formula_numbers(chunk, codes), codes
        columns: list[np.ndarray] = []
        for name in (name for name in encoding.inputs if name not in encoding.levels):
            values, missing_mask = self._impute_input(chunk, name, dtype)
            columns += [values, missing_mask] if name in encoding.indicator_columns else [values]
        return stack_columns(columns, len(codes), dtype, column_major), codes

    def format_notices(self, dropped_prefix: str) -> list[str]:
        """Return the notices of all chunks so far. `dropped_prefix` starts the sentence about dropped rows."""
        notices = list(self.chunk_notices)
        far_values = [
            f"{rows.first_cell} is far outside the training range, {self._format_range(name)}{rows.format_others()}."
            for name, rows in self.far_values.items()
        ]
        if far_values:
            remainder = f" So are values of {len(far_values) - 3:,} more columns." if len(far_values) > 3 else ""
            notices.append(f"{' '.join(far_values[:3])}{remainder} Such predictions are unreliable.")
        notices += [
            f"{rows.first_cell} is outside the domain of {quote_text(name)}{rows.format_others()}. "
            "Treated it as a missing value."
            for name, rows in self.undefined_factors.items()
        ]
        if self.dropped.row_count:
            notices.append(f"{dropped_prefix} {self.dropped}.")
        if self.imputed.row_count and self.is_training:
            notices.append(
                f"Kept {self.imputed}. A missing number gets its column's mean and a missing indicator, and "
                "a missing category is a separate level."
            )
        elif self.imputed.row_count:
            notices.append(f"Filled {self.imputed} as in training, or else with the training average.")
        prefix = dropped_prefix if self.encoding.missing == "drop" else "Used the training average for"
        return notices + [
            f"{prefix} {format_count(counts.total(), 'row')} whose {quote_text(name)} is a category that the model "
            f"was not trained on: {format_names(list(counts))}."
            for name, counts in self.unseen_levels.items()
            if counts
        ]

    def _impute_input(self, chunk: ParsedChunk, name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of a numeric input in the kept rows, and the mask of those that were missing."""
        values = chunk.get_numbers(name)
        if name not in chunk.missing_masks:
            return values, np.zeros(len(values), bool)
        missing_mask = chunk.missing_masks[name][chunk.keep_mask]
        if missing_mask.any():
            values = np.where(np.isnan(values), np.array(self.encoding.means[name], dtype), values)
        return values, missing_mask

    def _compute_formula_numbers(self, chunk: ParsedChunk, codes: np.ndarray) -> np.ndarray:
        encoding = self.encoding
        assert encoding.formula is not None
        values, missing_masks = {}, {}
        for name in (name for name in encoding.inputs if name not in encoding.levels):
            values[name], missing_masks[name] = self._impute_input(chunk, name, np.float64)
        factor_values = self._evaluate_expressions(chunk, values, missing_masks)
        for factor in encoding.formula.factors:
            if factor.kind in ("numeric", "indicator"):
                factor_values[factor.name] = (values if factor.kind == "numeric" else missing_masks)[factor.input]
        flags = []
        if encoding.flags_unseen_levels:
            for name, levels in zip(encoding.categorical_inputs, codes.T, strict=True):
                missing_level = encoding.level_lookups[name].indices.get("", UNKNOWN)
                missing_masks[name] = (levels == UNKNOWN) | (levels == missing_level)
            flags = [missing_masks[name] for name in encoding.inputs]
        numbers = allocate_matrix(len(codes), count_numbers(encoding.formula) + len(flags), np.float64)
        fill_numbers(encoding.formula, factor_values, flags, numbers)
        return numbers

    def _evaluate_expressions(
        self, chunk: ParsedChunk, values: dict[str, np.ndarray], missing_masks: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the elementwise part of each expression, by name.

        A new row outside the domain of an expression has its inputs imputed, in `values` and `missing_masks`. In
        training, or with missing="drop", it raises a `DataError`.
        """
        assert self.encoding.formula is not None
        factors = [factor for factor in self.encoding.formula.factors if factor.kind == "expression"]
        results: dict[str, np.ndarray] = {}
        pending = list(factors)
        while pending:
            factor = pending.pop(0)
            results[factor.name] = factor.expression.evaluate_argument(values)
            if not (undefined_mask := ~np.isfinite(results[factor.name])).any():
                continue
            is_imputed = undefined_mask & np.logical_and.reduce([missing_masks[name] for name in factor.inputs])
            if self.is_training or self.encoding.missing == "drop" or is_imputed.any():
                raise make_domain_error(chunk, factor.inputs, undefined_mask, factor.name)
            cells = describe_kept_cells(chunk, factor.inputs, undefined_mask)
            self.undefined_factors.setdefault(factor.name, ReportedRows(cells)).row_count += int(undefined_mask.sum())
            for name in factor.inputs:
                values[name] = np.where(undefined_mask, np.array(self.encoding.means[name]), values[name])
                missing_masks[name] = missing_masks[name] | undefined_mask
            pending = list(factors)
        return results

    def _count_far_values(self, chunk: ParsedChunk) -> None:
        for name, (lower_limit, _, _, upper_limit) in self.encoding.ranges.items():
            values = np.asarray(chunk.values[name])
            far_mask = ((values < np.float64(lower_limit)) | (values > np.float64(upper_limit))) & chunk.keep_mask
            if far_mask.any():
                cell = chunk.table.describe_cell(chunk.column_indices[self.encoding.get_source(name)], far_mask)
                self.far_values.setdefault(name, ReportedRows(cell)).row_count += int(far_mask.sum())

    def _format_range(self, name: str) -> str:
        bounds = self.encoding.ranges[name][1:3]
        is_date = name in self.encoding.dates
        return " to ".join(str(np.datetime64(floor(bound), "D")) if is_date else f"{bound:.8g}" for bound in bounds)

    def _count_missing(self, chunk: ParsedChunk) -> None:
        masks = {self.encoding.get_source(name): mask for name, mask in chunk.missing_masks.items()}
        self.imputed.add_chunk(masks, chunk.keep_mask)
        if chunk.keep_mask.all():
            return
        dropped_mask = ~chunk.keep_mask
        if chunk.table.is_text_or_workbook:
            dropped_mask &= ~chunk.table.find_blank_rows()
        self.dropped.add_chunk(chunk.required_masks, dropped_mask)

    def _encode_levels(self, chunk: ParsedChunk, name: str) -> np.ndarray:
        encoding = self.encoding
        column = chunk.get_labels(name)
        level_indices = encoding.level_lookups[name].find_indices(column.cells)
        is_unknown = level_indices == UNKNOWN
        if is_unknown.any():
            unseen_mask = (is_unknown & np.array(list(map(bool, column.cells))))[column.codes] & chunk.keep_mask
            if unseen_mask.any() and encoding.missing == "drop":
                if not self.drops_unseen_levels:
                    cell = chunk.table.describe_cell(chunk.column_indices[encoding.get_source(name)], unseen_mask)
                    levels = format_names(encoding.levels[name], 20)
                    raise DataError(f"{cell} is a category that the model was not trained on. Its levels are {levels}.")
                chunk.keep_mask &= ~unseen_mask
            self.unseen_levels[name].update(column.cells[code] for code in column.codes[unseen_mask].tolist())
        if encoding.formula:
            return level_indices[column.codes]
        codes = level_indices + (encoding.categorical_slices[name].start - encoding.drop_first)
        codes[level_indices < encoding.drop_first] = BASELINE
        codes[is_unknown] = UNKNOWN
        return codes[column.codes]
