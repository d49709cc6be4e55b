"""Complete a draft formula from the training rows: the state of its bases, and the levels that each term drops."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from torch_gd.config.formula import MAX_TERMS
from torch_gd.errors import ConfigError
from torch_gd.system.distributed import gather_from_ranks
from torch_gd.system.formatting import quote_text
from torch_gd.tables.encoding.parsing import ParsedChunk
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.bases import learn_basis
from torch_gd.tables.formulas.spec import Factor, Formula

MAX_CATEGORICAL_FACTORS = 6  # per term; formulaic examines all their subsets

TermFactors = tuple[tuple[tuple[int, bool], ...], ...]


class FormulaLearner:
    """Collects the arguments of a draft's bases, one number per training row each."""

    def __init__(self, draft: Formula) -> None:
        self.draft = draft
        self.arguments: dict[str, list[np.ndarray]] = {
            factor.name: [] for factor in draft.factors if factor.kind == "expression" and factor.expression.function
        }

    def observe_chunks(self, chunks: Iterable[ParsedChunk]) -> Iterator[ParsedChunk]:
        """Yield `chunks`, and collect the values that are not missing."""
        for chunk in chunks:
            for factor in (factor for factor in self.draft.factors if factor.name in self.arguments):
                values = factor.expression.evaluate_argument({name: chunk.get_numbers(name) for name in factor.inputs})
                self.arguments[factor.name].append(values[np.isfinite(values)])
            yield chunk

    def complete_encoding(self, encoding: Encoding, distributed: bool) -> Encoding:
        """Return the learned `encoding` with the trained formula. If `distributed`, this is a collective call."""
        arguments = gather_from_ranks(self.arguments, distributed)
        factors = list(self.draft.factors)
        available_inputs = set(encoding.inputs)  # without those that are empty or cannot be used
        for index, factor in enumerate(factors):
            if factor.name in self.arguments:
                chunks = [values for rank_arguments in arguments for values in rank_arguments[factor.name]]
                factors[index] = learn_basis(factor, np.concatenate(chunks))
            elif factor.kind == "categorical":
                factors[index] = replace(factor, size=len(encoding.levels[factor.input]))
            elif factor.input in encoding.vectors:
                factors[index] = replace(factor, size=encoding.vectors[factor.input], first_suffix=0)
        new_indices: dict[int, int] = {}
        term_factors = tuple(
            tuple((new_indices.setdefault(index, len(new_indices)), False) for index, _ in entries)
            for entries in self.draft.term_factors
            if all(available_inputs.issuperset(factors[index].inputs) for index, _ in entries)
        )
        factors = [factors[index] for index in new_indices]
        formula = replace(self.draft, factors=tuple(factors), term_factors=term_factors)
        _check_size(formula)
        if encoding.drop_first:
            term_factors = _reduce_to_full_rank(formula)
        for name in encoding.indicator_columns:
            term_factors += (((len(factors), False),),)
            indicator_name = f"{name} (missing)"
            while indicator_name in available_inputs:
                indicator_name += "'"
            factors.append(Factor(indicator_name, "indicator", name))
        return replace(encoding, formula=replace(formula, factors=tuple(factors), term_factors=term_factors))


def _check_size(formula: Formula) -> None:
    if formula.n_features > MAX_TERMS:
        largest = max(formula.terms, key=lambda term: term.columns.stop - term.columns.start)
        name = quote_text(":".join(item.factor.name for item in largest.factors))
        raise ConfigError(
            f"The formula expands to {formula.n_features:,} terms, and the limit is {MAX_TERMS:,}. "
            f"The largest part is {name}. Use fewer interactions or levels."
        )


def _reduce_to_full_rank(formula: Formula) -> TermFactors:
    """Return the terms without the levels that earlier terms span, as formulaic selects them on a tiny frame."""
    spanning_indices = {
        index
        for index, factor in enumerate(formula.factors)
        if factor.kind == "categorical"
        or (factor.kind == "expression" and factor.expression.parameters.get("include_intercept"))
    }
    terms = [[index for index, _ in entries] for entries in formula.term_factors]
    if any(len(spanning_indices.intersection(term)) > MAX_CATEGORICAL_FACTORS for term in terms):
        raise ConfigError(
            f"The formula has terms with over {MAX_CATEGORICAL_FACTORS} categorical factors. Use fewer interactions."
        )
    if not spanning_indices:
        return formula.term_factors

    import formulaic
    import pandas as pd
    from formulaic.parser.types import Factor as FormulaicFactor
    from formulaic.parser.types import Term as FormulaicTerm

    columns = {
        f"f{index}": pd.Categorical(["a", "b"]) if index in spanning_indices else [0.0, 1.0]
        for index in range(len(formula.factors))
    }
    placeholders = [
        FormulaicTerm(FormulaicFactor(f"f{index}", eval_method="lookup") for index in term) for term in terms
    ]
    intercept = [FormulaicTerm([FormulaicFactor("1", eval_method="literal")])] if formula.has_intercept else []
    matrix = formulaic.Formula([*intercept, *placeholders]).get_model_matrix(pd.DataFrame(columns), output="numpy")
    reduced_terms = (
        tuple((int(item.factor.expr[1:]), item.reduced) for item in scoped_term.factors)
        for structure in matrix.model_spec.structure
        for scoped_term in structure.scoped_terms
    )
    return tuple(
        entries
        for entries in reduced_terms
        if entries and all(formula.factors[index].size > drops_first for index, drops_first in entries)
    )
