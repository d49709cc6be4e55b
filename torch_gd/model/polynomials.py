"""The monomials of the columns up to a degree, in the order of scikit-learn's `PolynomialFeatures`."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from itertools import product
from math import comb, prod

import numpy as np
from numpy.polynomial import polynomial

MAX_TERMS = 1_000_000


class PolynomialTerms:
    """x₁ … x_d, then x₁², x₁x₂ … x_d², and so on, without the constant.

    `binary` has the indices of the 0/1 columns. Their powers equal the columns themselves, and are omitted.
    """

    def __init__(self, features: int, degree: int, binary: Collection[int] = ()) -> None:
        self.n_features = features
        self.degree = degree
        self.binary = frozenset(binary)
        n_binary = len(self.binary)
        n_numeric = features - n_binary
        # A term has m distinct binary columns, times a monomial of the others of degree at most `degree` − m.
        self.n_terms = sum(comb(n_binary, m) * comb(n_numeric + degree - m, n_numeric) for m in range(degree + 1)) - 1

    @cached_property
    def factors(self) -> list[tuple[int, ...]]:
        """The column indices of each term: (0, 0, 2) is x₁²x₃."""
        terms: list[tuple[int, ...]] = []
        highest_terms: list[tuple[int, ...]] = [(column,) for column in range(self.n_features)]
        for _ in range(self.degree - 1):
            terms += highest_terms
            highest_terms = [
                (*term, column)
                for term in highest_terms
                for column in range(term[-1] + (term[-1] in self.binary), self.n_features)
            ]
        return terms + highest_terms

    @cached_property
    def recurrence(self) -> np.ndarray:
        """The recurrence that gives each term as a parent term times one factor, of shape (count, 3).

        The columns are the parent's index (−1 for none), the factor's column, and its exponent in the parent.
        """
        index_by_term = {term: index for index, term in enumerate(self.factors)} | {(): -1}
        steps = [(index_by_term[term[:-1]], term[-1], term.count(term[-1]) - 1) for term in self.factors]
        return np.array(steps, np.int64)

    def get_names(self, column_names: list[str]) -> list[str]:
        """Return the name of each term, such as `size^2 × age`."""

        def format_power(column: int, exponent: int) -> str:
            return f"{column_names[column]}^{exponent}" if exponent > 1 else column_names[column]

        return [" × ".join(format_power(*power) for power in Counter(term).items()) for term in self.factors]

    def build_power_matrix(self, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the matrix that maps θ from the Newton basis of a `Polynomial` to the monomial basis.

        `center` and `scale` have the shape (degree, features). In both bases the intercept is first.
        """
        # expansions[column][k] has the monomial coefficients of the product of that column's first k factors.
        expansions = [[np.ones(1)] for _ in range(self.n_features)]
        for k, column in product(range(self.degree), range(self.n_features)):
            factor = np.array([-center[k, column], 1.0]) / scale[k, column]
            expansions[column].append(polynomial.polymul(expansions[column][k], factor))
        index_by_term = {term: index for index, term in enumerate([(), *self.factors])}
        matrix = np.zeros((len(index_by_term), len(index_by_term)))
        for term, term_index in index_by_term.items():
            summands_by_column = [
                [((column,) * exponent, coefficient) for exponent, coefficient in enumerate(expansions[column][k])]
                for column, k in Counter(term).items()
            ]
            for summands in product(*summands_by_column):
                monomial = tuple(column for columns, _ in summands for column in columns)
                matrix[index_by_term[monomial], term_index] = prod(coefficient for _, coefficient in summands)
        return matrix
