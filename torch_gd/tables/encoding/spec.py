"""`Encoding`: the mapping from table columns to the columns of X, which is stored with the model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import FiniteFloat, PositiveInt, TypeAdapter

from torch_gd.config.data import DatePart
from torch_gd.config.formula import MAX_TERMS, TargetTransform, parse_formula
from torch_gd.errors import ConfigError, DataError
from torch_gd.tables.encoding.migration import upgrade_stored_encoding
from torch_gd.tables.formulas.bases import is_valid_basis
from torch_gd.tables.formulas.spec import Factor, Formula
from torch_gd.tables.ranges import ValueRange
from torch_gd.tables.rules import DEFAULT_RULES, TableRules
from torch_gd.tables.schema.levels import LevelLookup

POSIX_CENTURY_START = 1969
_TRANSIENT_FIELDS = ("flags_unseen_levels", "rules")
_STORED_KEYS = {"indicator_columns": "marked"}  # the fields whose key in model.json differs from their name


@dataclass(frozen=True)
class DateInput:
    """An input that is derived from a date column."""

    column: str
    part: DatePart
    day_first: bool | None = None  # None if the training data did not determine the order
    # The defaults apply to stored models without these keys.
    century_start: int = POSIX_CENTURY_START  # the first of the 100 years that two-digit years map to
    year_9999_is_missing: bool = False


@dataclass(frozen=True)
class Encoding:
    """X has the columns of each of `inputs` in order. The other fields describe inputs by name.

    A categorical input has one 0/1 column per level, except for the first level if `drop_first`. A numeric input
    has one column per component, followed by a missing indicator if it is in `indicator_columns`.
    With a `formula`, X has the columns of its terms instead.
    """

    inputs: tuple[str, ...]
    targets: tuple[str, ...]
    columns: tuple[str, ...]  # all columns of the training table, to match a file without a header
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # "" is the level of missing cells
    drop_first: bool = True
    exact: tuple[str, ...] = ()  # the declared categorical inputs, whose spellings are not merged
    vectors: dict[str, PositiveInt] = field(default_factory=dict)  # the length of each vector input
    dates: dict[str, DateInput] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # of inputs and targets
    missing: Literal["fill", "drop"] = "drop"
    missing_values: tuple[float | str, ...] = ()
    means: dict[str, FiniteFloat | tuple[FiniteFloat, ...]] = field(default_factory=dict)  # the imputed values
    indicator_columns: tuple[str, ...] = ()  # the numeric inputs that had missing values in training
    shares: dict[str, tuple[FiniteFloat, ...]] = field(default_factory=dict)  # the relative frequency of each level
    decimal_comma: bool = False
    text_encoding: str | None = None
    first_index: Literal[0, 1] | None = None  # the LIBSVM index of the first input
    ranges: dict[str, ValueRange] = field(default_factory=dict)  # of the numeric inputs in training
    formula: Formula | None = None
    target_transform: TargetTransform | None = None  # y is this function of the target columns
    aliases: dict[str, str] = field(default_factory=dict)  # the column of each input that is a second reading of it
    flags_unseen_levels: bool = False  # see `predictions.flag_unseen_levels`; with a formula, flags for all inputs
    rules: TableRules = DEFAULT_RULES

    @classmethod
    def from_numeric_columns(cls, names: Sequence[str], targets: Sequence[str]) -> Self:
        """Create the identity encoding of the numeric columns `names`."""
        return cls(tuple(names), tuple(targets), (*names, *targets))

    def get_source(self, name: str) -> str:
        """Return the table column from which the input `name` is read."""
        return self.dates[name].column if name in self.dates else self.aliases.get(name, name)

    @cached_property
    def sources(self) -> list[str]:
        """The table columns from which the inputs are read."""
        return list(dict.fromkeys(map(self.get_source, self.inputs)))

    @property
    def is_identity(self) -> bool:
        """Whether X consists of the input columns unchanged."""
        return not (self.levels or self.vectors or self.dates or self.indicator_columns or self.formula)

    @property
    def names(self) -> list[str]:
        """The name of each column of X."""
        if self.formula:
            return list(self.formula.iterate_names(self.levels))
        if self.is_identity:
            return list(self.inputs)
        return [feature for name in self.inputs for feature in self._get_feature_names(name)]

    @cached_property
    def n_features(self) -> int:
        """The number of columns of X."""
        if self.formula:
            return self.formula.n_features
        return len(self.inputs) if self.is_identity else sum(map(self._count_features, self.inputs))

    @cached_property
    def feature_slices(self) -> dict[str, slice]:
        """The columns of X of each input, without a formula."""
        bounds = np.cumsum([0, *map(self._count_features, self.inputs)]).tolist()
        return dict(zip(self.inputs, map(slice, bounds, bounds[1:]), strict=True))

    @cached_property
    def categorical_slices(self) -> dict[str, slice]:
        """The columns of X of each categorical input; with a formula, of each that has a main effect."""
        if self.formula:
            return self.formula.get_main_effects("categorical")
        return {name: self.feature_slices[name] for name in self.categorical_inputs}

    @cached_property
    def categorical_inputs(self) -> list[str]:
        """The inputs that have levels, in order."""
        return [name for name in self.inputs if name in self.levels]

    @cached_property
    def one_hot_mask(self) -> np.ndarray:
        """The mask of the one-hot columns of X, of shape (n_features,)."""
        if self.formula:
            return self.formula.mask_columns([term for term in self.formula.sparse_terms if not term.numeric_factors])
        mask = np.zeros(self.n_features, bool)
        for span in self.categorical_slices.values():
            mask[span] = True
        return mask

    @cached_property
    def missing_indicator_indices(self) -> list[int]:
        """The indices in X of the missing indicators."""
        slices = self.formula.get_main_effects("indicator") if self.formula else self.feature_slices
        return [slices[name].stop - 1 for name in self.indicator_columns]

    @cached_property
    def level_lookups(self) -> dict[str, LevelLookup]:
        """The lookup from labels to level indices of each categorical input."""
        return {
            name: LevelLookup(levels, name in self.exact, self.rules.ignore_zero_padding)
            for name, levels in self.levels.items()
        }

    @cached_property
    def with_imputation_flags(self) -> Self:
        """This encoding with a 0/1 column per input that flags its imputed rows. See `split_imputation_flags`."""
        if self.missing == "drop":
            return self
        if self.formula:
            return replace(self, flags_unseen_levels=True)
        numeric_inputs = tuple(name for name in self.inputs if name not in self.levels)
        return replace(self, indicator_columns=numeric_inputs, flags_unseen_levels=bool(self.levels))

    def split_imputation_flags(self, flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return X and the mask of its imputed entries, given dense rows encoded by `with_imputation_flags`."""
        if self.missing == "drop":
            return flagged, np.zeros(flagged.shape, bool)
        if self.formula:
            X, flags = flagged[:, : self.n_features], flagged[:, self.n_features :] == 1
            mask = np.zeros(X.shape, bool)
            for index in np.flatnonzero(flags.any(0)):
                mask[flags[:, index]] |= self.formula.mask_columns(
                    self.formula.find_dependent_terms(self.inputs[index])
                )
            return X, mask
        level_flags = iter(flagged.T[self.with_imputation_flags.n_features :, :, None] == 1)
        blocks = []
        masks = []
        for name, span in self.with_imputation_flags.feature_slices.items():
            block = flagged[:, span.start : span.start + self._count_features(name)]
            if name in self.levels:
                mask = np.broadcast_to(next(level_flags), block.shape)
                block = np.where(mask, self.shares[name][self.drop_first :], block)
                if not self.levels[name][-1]:  # the level of missing cells also replaces an unknown value
                    mask = mask | (block[:, -1:] == 1)
            else:
                length = self.vectors.get(name, 1)
                mask = np.zeros(block.shape, bool)
                # A vector has one flag, and only its missing elements equal the mean.
                is_mean = np.isclose(block[:, :length], self.means[name], rtol=1e-7, atol=0)
                mask[:, :length] = is_mean & (flagged[:, span.stop - 1, None] == 1)
            blocks.append(block)
            masks.append(mask)
        return np.hstack(blocks), np.hstack(masks)

    def to_json(self) -> dict[str, Any]:
        """Return the stored fields as JSON values."""
        names = [item.name for item in fields(self) if item.name not in _TRANSIENT_FIELDS]
        stored = {_STORED_KEYS.get(name, name): getattr(self, name) for name in names}
        return json.loads(json.dumps(stored, default=asdict))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`. Raise a `DataError` if `stored` is invalid."""
        try:
            stored = upgrade_stored_encoding(stored)
            renamed = {name: stored[key] for name, key in _STORED_KEYS.items() if key in stored}
            encoding = TypeAdapter(cls).validate_python(stored | renamed)
            if not encoding._is_consistent():
                raise ValueError("its fields are inconsistent")
        except (TypeError, ValueError, LookupError) as error:
            reason = f" {error}" if isinstance(error, ConfigError) else ""
            raise DataError(f"The saved column encoding is damaged.{reason} Train the model again.") from error
        return encoding

    def _get_feature_names(self, name: str) -> list[str]:
        if name in self.levels:
            return [f"{name}={level or '(missing)'}" for level in self.levels[name][self.drop_first :]]
        names = [f"{name}[{index}]" for index in range(self.vectors[name])] if name in self.vectors else [name]
        return [*names, f"{name} (missing)"] if name in self.indicator_columns else names

    def _count_features(self, name: str) -> int:
        if name in self.levels:
            return len(self.levels[name]) - self.drop_first
        return self.vectors.get(name, 1) + (name in self.indicator_columns)

    def _is_consistent(self) -> bool:
        def can_impute(name: str) -> bool:
            if name in self.levels:
                return len(self.shares.get(name, ())) == len(self.levels[name])
            return np.size(self.means.get(name, ())) == self.vectors.get(name, 1)

        if not (self.inputs and self.targets and all(self.levels.values())):
            return False
        described_inputs = {*self.levels, *self.vectors, *self.dates, *self.indicator_columns, *self.aliases}
        if not described_inputs <= set(self.inputs):
            return False
        if self.formula:
            parse_formula(self.formula.text)
            are_terms_valid = all(
                term.factors and term.columns.stop > term.columns.start for term in self.formula.terms
            )
            if not (
                are_terms_valid
                and self.n_features <= MAX_TERMS
                and all(map(self._is_valid_factor, self.formula.factors))
            ):
                return False
        return all(map(can_impute, self.inputs)) if self.missing == "fill" else not self.indicator_columns

    def _is_valid_factor(self, factor: Factor) -> bool:
        """Return whether `factor` fits the inputs. An expression outside the allow-list raises a `ConfigError`."""
        if factor.kind == "categorical":
            return factor.size == len(self.levels.get(factor.input, ()))
        if not all(name in self.inputs and name not in self.levels for name in factor.inputs):
            return False
        if factor.kind == "expression" and factor.expression.function:
            return factor.expression.function != "C" and is_valid_basis(factor)
        return factor.size == (self.vectors.get(factor.input, 1) if factor.kind == "numeric" else 1)
