"""`Formula`: the terms of a trained formula and their columns in X. It is stored with the model as plain JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt

from torch_gd.config.expressions import Expression, parse_expression

BasisState = dict[str, FiniteFloat | list[FiniteFloat] | list[list[FiniteFloat]] | None]


@dataclass(frozen=True)
class Factor:
    """One or more columns that are derived from the inputs."""

    name: str  # as formulaic prints it; for an expression, also its code
    kind: Literal["numeric", "categorical", "indicator", "expression"]
    input: str = ""  # the input that it reads, unless it is an expression
    size: NonNegativeInt = 1  # the number of levels or columns
    first_suffix: int | None = None  # the number in the name of the first numeric column, as in bs(x)[1]
    state: BasisState = field(default_factory=dict)  # the knots of a spline, or the recurrence of a polynomial

    @property
    def expression(self) -> Expression:
        """The validated syntax tree."""
        return parse_expression(self.name)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs on which the factor depends."""
        return self.expression.columns if self.kind == "expression" else (self.input,)


class TermFactor(NamedTuple):
    """A factor within one term."""

    factor: Factor
    drops_first: bool  # whether its first level or column is omitted, because an earlier term spans it
    stride: int  # the distance in X between its consecutive columns

    @property
    def size(self) -> int:
        """The number of levels or columns that the term uses."""
        return self.factor.size - self.drops_first


class Term(NamedTuple):
    """The products of one column of each factor. The first factor varies fastest, as in formulaic."""

    factors: list[TermFactor]
    columns: slice  # in X

    @property
    def categorical_factors(self) -> list[TermFactor]:
        """The factors that make the term sparse."""
        return [item for item in self.factors if item.factor.kind == "categorical"]

    @property
    def numeric_factors(self) -> list[TermFactor]:
        """The other factors."""
        return [item for item in self.factors if item.factor.kind != "categorical"]

    @property
    def numeric_size(self) -> int:
        """The number of products of the numeric factors, or 0 if there is no such factor."""
        return prod(item.size for item in self.numeric_factors) if self.numeric_factors else 0


@dataclass(frozen=True)
class Formula:
    """The right side of a formula. In a draft, the factors have no sizes or state, and no term drops a level."""

    text: str
    has_intercept: bool
    factors: tuple[Factor, ...]
    term_factors: tuple[tuple[tuple[NonNegativeInt, bool], ...], ...]  # each term's factor indices and `drops_first`

    @cached_property
    def terms(self) -> list[Term]:
        """The terms in the order of their columns."""
        terms = []
        start = 0
        for entries in self.term_factors:
            factors = []
            size = 1
            for index, drops_first in entries:
                factors.append(TermFactor(self.factors[index], drops_first, size))
                size *= factors[-1].size
            terms.append(Term(factors, slice(start, start + size)))
            start += size
        return terms

    @property
    def n_features(self) -> int:
        """The number of columns of X."""
        return self.terms[-1].columns.stop if self.terms else 0

    @cached_property
    def dense_terms(self) -> list[Term]:
        """The terms without a categorical factor."""
        return [term for term in self.terms if not term.categorical_factors]

    @cached_property
    def sparse_terms(self) -> list[Term]:
        """The terms with a categorical factor."""
        return [term for term in self.terms if term.categorical_factors]

    @cached_property
    def dense_columns(self) -> np.ndarray:
        """The indices in X of the columns of `dense_terms`."""
        return np.flatnonzero(self.mask_columns(self.dense_terms))

    def mask_columns(self, terms: Sequence[Term]) -> np.ndarray:
        """Return the mask of the columns of X that belong to `terms`."""
        mask = np.zeros(self.n_features, bool)
        for term in terms:
            mask[term.columns] = True
        return mask

    def get_main_effects(self, kind: str) -> dict[str, slice]:
        """Return the columns of X of each term that is a single factor of `kind`, by its input."""
        single_terms = [term for term in self.terms if len(term.factors) == 1 and term.factors[0].factor.kind == kind]
        return {term.factors[0].factor.input: term.columns for term in single_terms}

    def find_dependent_terms(self, input_name: str) -> list[Term]:
        """Return the terms that depend on the value of an input, which its missing indicator does not."""
        return [
            term
            for term in self.terms
            if any(input_name in item.factor.inputs and item.factor.kind != "indicator" for item in term.factors)
        ]

    def iterate_names(self, levels: Mapping[str, Sequence[str]]) -> Iterator[str]:
        """Yield formulaic's name for each column of X, given the `levels` of each categorical input."""

        def get_names(item: TermFactor) -> list[str]:
            factor = item.factor
            if factor.kind == "categorical":
                prefix = "T." if item.drops_first else ""
                suffixes = [f"[{prefix}{level or '(missing)'}]" for level in levels[factor.input]]
            elif factor.first_suffix is None:
                suffixes = [""]
            else:
                suffixes = [f"[{factor.first_suffix + index}]" for index in range(factor.size)]
            return [factor.name + suffix for suffix in suffixes[item.drops_first :]]

        for term in self.terms:
            for names in product(*map(get_names, reversed(term.factors))):
                yield ":".join(reversed(names))
