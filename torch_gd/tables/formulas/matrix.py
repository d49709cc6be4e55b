"""Compute X for a formula, in two stages, so that a streamed table evaluates its functions only once.

The first stage gives a matrix of numbers: the columns of the dense terms, any imputation flags, and for each sparse
term the products of its numeric factors. The second combines those with the level codes.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import methodcaller

import numpy as np

from torch_gd.data.dataset import split_range
from torch_gd.data.sparse import SparseMatrix
from torch_gd.system.threads import parallel_map
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.bases import compute_basis
from torch_gd.tables.formulas.spec import Factor, Formula, Term
from torch_gd.tables.memory import check_free_memory
from torch_gd.tables.schema.levels import UNKNOWN
from torch_gd.tables.sparse import make_sparse_matrix

BLOCK_ROWS = 2**13  # a block's temporaries stay in a core's cache
BYTES_PER_ENTRY = 64  # of the arrays from which a sparse matrix is built


def count_numbers(formula: Formula) -> int:
    """Return the number of columns of the first stage, without imputation flags."""
    return sum(term.numeric_size for term in formula.terms)


def fill_numbers(
    formula: Formula, factor_values: Mapping[str, np.ndarray], flags: Sequence[np.ndarray], numbers: np.ndarray
) -> None:
    """Write the first stage into `numbers`.

    Args:
        formula: the trained formula.
        factor_values: the values of each factor that is not categorical, by name; for a basis, of its argument.
        flags: the imputation flags, each of shape (n,).
        numbers: the output, of shape (n, count_numbers(formula) + len(flags)).
    """
    numeric_factors = [factor for factor in formula.factors if factor.kind != "categorical"]
    sparse_terms = [term for term in formula.sparse_terms if term.numeric_factors]

    def compute_factor(factor: Factor, rows: slice) -> np.ndarray:
        values = factor_values[factor.name][rows]
        if factor.kind == "expression" and factor.expression.function:
            return compute_basis(factor, values)
        return np.asarray(values.T if values.ndim == 2 else values[None], np.float64)

    def fill_block(row_range: tuple[int, int]) -> None:
        rows = slice(*row_range)
        columns = {factor.name: compute_factor(factor, rows) for factor in numeric_factors}

        def multiply_factors(term: Term) -> np.ndarray:
            parts = [columns[item.factor.name][item.drops_first :] for item in term.numeric_factors]
            return reduce(lambda fast, slow: (slow[:, None] * fast).reshape(-1, fast.shape[1]), parts)

        with np.errstate(all="ignore"):
            dense, multipliers = (list(map(multiply_factors, terms)) for terms in (formula.dense_terms, sparse_terms))
        parts = [*dense, *(flag[None, rows] for flag in flags), *multipliers]
        np.concatenate([part.T for part in parts], axis=1, out=numbers[rows])

    if numbers.size:
        block_rows = max(64, min(BLOCK_ROWS, 2**22 // numbers.shape[1]))
        list(parallel_map(fill_block, split_range(len(numbers), block_rows)))


def assemble_terms(
    numbers: np.ndarray, codes: np.ndarray, encoding: Encoding, use_sparse: bool
) -> np.ndarray | SparseMatrix:
    """Return X, followed by any imputation flags. `codes` has each categorical input's level index, or UNKNOWN."""
    formula = encoding.formula
    assert formula is not None
    flag_count = numbers.shape[1] - count_numbers(formula)
    n_features = formula.n_features + flag_count
    dense_columns = np.r_[formula.dense_columns, formula.n_features : n_features]
    if not formula.sparse_terms:
        return numbers
    if not use_sparse:
        check_free_memory(8 * len(numbers) * n_features, "The formula's terms", "Use fewer terms or rows.")
    entries = []
    start = len(dense_columns)
    for term in formula.sparse_terms:
        entries.append(_find_entries(term, numbers[:, start : start + term.numeric_size], codes, encoding))
        start += term.numeric_size
    rows, columns, values = entries[0] if len(entries) == 1 else map(np.concatenate, zip(*entries, strict=True))
    dense_values = numbers[:, : len(dense_columns)]
    if not use_sparse:
        X = np.zeros((len(numbers), n_features), numbers.dtype)
        X[:, dense_columns] = dense_values
        X[rows, columns] = values
        return X
    from scipy import sparse

    csr = sparse.csr_array((values, (rows, columns)), (len(numbers), n_features))
    is_one_hot = (csr.data == 1).all()
    return make_sparse_matrix(
        dense_values, dense_columns, csr.indptr, csr.indices, None if is_one_hot else csr.data, n_features
    )


def _find_entries(
    term: Term, multipliers: np.ndarray, codes: np.ndarray, encoding: Encoding
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, columns and values of a sparse term. An unknown level is the training frequencies of all."""
    hint = "Use fewer terms or rows."
    rows = np.arange(len(codes))
    columns = np.full(len(codes), term.columns.start)
    values = np.ones(len(codes))
    for factor, drops_first, stride in term.categorical_factors:
        levels = codes[rows, encoding.categorical_inputs.index(factor.input)].astype(np.int64)
        if (unknown_mask := levels == UNKNOWN).any():
            counts = np.where(unknown_mask, factor.size, 1)
            check_free_memory(BYTES_PER_ENTRY * int(counts.sum()), "The rows with unseen levels", hint)
            rows, columns, values, levels = map(methodcaller("repeat", counts), (rows, columns, values, levels))
            expanded_mask = levels == UNKNOWN
            levels[expanded_mask] = np.tile(np.arange(factor.size), int(unknown_mask.sum()))
            values[expanded_mask] *= np.array(encoding.shares[factor.input])[levels[expanded_mask]]
        columns += (levels - drops_first) * stride
        if drops_first:
            kept_mask = levels > 0
            rows, columns, values = rows[kept_mask], columns[kept_mask], values[kept_mask]
    if not term.numeric_factors:
        return rows, columns, values
    check_free_memory(BYTES_PER_ENTRY * len(rows) * term.numeric_size, "The formula's terms", hint)
    factor_offsets = [np.arange(item.size) * item.stride for item in term.numeric_factors]
    offsets = reduce(lambda fast, slow: (slow[:, None] + fast).ravel(), factor_offsets)
    values = values[:, None] * multipliers[rows]
    return rows.repeat(len(offsets)), (columns[:, None] + offsets).ravel(), values.ravel()
