"""Select the columns that a formula uses, and create its draft encoding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches

from torch_gd.config.data import Columns
from torch_gd.config.expressions import parse_expression
from torch_gd.config.formula import ParsedFactor, parse_formula
from torch_gd.errors import ConfigError, DataError
from torch_gd.system.formatting import format_names, quote_text
from torch_gd.tables.encoding.spec import Encoding
from torch_gd.tables.formulas.spec import Factor, Formula
from torch_gd.tables.loaded import ModelRequest
from torch_gd.tables.rules import TableRules
from torch_gd.tables.schema.inference import find_candidates, infer_schema
from torch_gd.tables.table import Table, make_column_error


def resolve_targets(table: Table, request: ModelRequest, target_indices: Sequence[int]) -> list[int]:
    """Return the indices of the target columns: those of the formula's left side, or else `target_indices`."""
    if request.formula is None:
        return list(target_indices)
    parsed = parse_formula(request.formula)
    indices = {name: index for index, name in enumerate(table.names)}
    for name in parsed.named_columns:
        if name not in indices:
            suggestions = [other for other in table.names if other.casefold() == name.casefold()]
            suggestions = suggestions or get_close_matches(name, table.names[:1000], 1)
            hint = f" Did you mean {quote_text(suggestions[0])}?" if suggestions else ""
            message = f"there is no column {quote_text(name)}.{hint} The columns are {format_names(table.names, 40)}."
            raise make_column_error(table, f"formula: {message}", "names such as `column 1`")
    # formulaic identifies a factor by its text, so it would merge such a column with the expression.
    if conflicts := sorted(parsed.expressions.intersection(indices if parsed.has_dot else parsed.named_columns)):
        raise DataError(f"formula: {quote_text(conflicts[0])} is both an expression and a column. Rename the column.")
    formula_indices = [indices[name] for name in parsed.targets]
    if not (formula_indices or target_indices):
        raise ConfigError(f"The formula {quote_text(request.formula)} has no target. Begin it as in 'price ~'.")
    if formula_indices and target_indices and formula_indices != list(target_indices):
        raise ConfigError(
            f"The formula has the target {format_names(parsed.targets)}, and y or data.target is another. Remove one."
        )
    if parsed.target_transform and request.has_labels:
        raise ConfigError(f"A classifier's target has labels, so it cannot be inside {parsed.target_transform}.")
    return formula_indices or list(target_indices)


def infer_formula_schema(
    first_chunk: Table,
    chunks: Iterable[Table],
    options: Columns,
    target_indices: Sequence[int],
    weight_indices: Sequence[int],
    rules: TableRules,
    request: ModelRequest,
) -> tuple[Encoding, list[str]]:
    """As `infer_schema`, for the columns of `request.formula`. `options` selects only the columns of its `.`."""
    assert request.formula is not None
    names = first_chunk.names
    indices = {name: index for index, name in enumerate(names)}
    candidates, declared = find_candidates(first_chunk, options, target_indices, weight_indices)
    parsed = parse_formula(request.formula)
    if parsed.has_dot:
        parsed = parse_formula(request.formula, tuple(names[index] for index in candidates))
    factors = list(dict.fromkeys(factor for term in parsed.terms for factor in term))
    wrapped = {indices[factor.columns[0]] for factor in factors if _is_wrapped_in_c(factor)}
    unwrapped = {indices[name] for factor in factors if not _is_wrapped_in_c(factor) for name in factor.columns}
    used = wrapped | unwrapped
    if leaks := sorted(used.intersection(target_indices)):
        raise ConfigError(
            f"The formula has the target {quote_text(names[leaks[0]])} on its right side. Remove it there."
        )
    selection = {
        "features": [index + 1 for index in sorted(used)],
        "exclude": [],
        "categorical": [index + 1 for index in declared | (wrapped - unwrapped)],
        "dates": ["trend", *options.dates] if options.dates else [],
    }
    dot_indices = used - {indices[name] for name in parsed.named_columns} if options.features is None else set()
    draft, notices = infer_schema(
        first_chunk, chunks, options.model_copy(update=selection), target_indices, (), rules, dot_indices, "formula"
    )

    # A column that is used both with and without C() is two inputs.
    aliases = {}
    for name in (names[index] for index in sorted(wrapped & unwrapped)):
        alias = f"C({name})"
        while alias in indices:
            alias += "'"
        aliases[alias] = name
    draft = replace(
        draft,
        inputs=(*draft.inputs, *aliases),
        levels=draft.levels | dict.fromkeys(aliases, ()),
        exact=(*draft.exact, *aliases),
        aliases=aliases,
    )
    date_parts = [ParsedFactor(name, False) for name, date_input in draft.dates.items() if date_input.part != "trend"]
    factor_indices = {factor: index for index, factor in enumerate([*factors, *date_parts])}
    terms = sorted([*parsed.terms, *((part,) for part in date_parts)], key=len)
    formula = Formula(
        request.formula,
        parsed.has_intercept and request.intercept,
        tuple(_make_factor(factor, draft) for factor in factor_indices),
        tuple(tuple((factor_indices[factor], False) for factor in term) for term in terms),
    )
    return replace(draft, formula=formula, target_transform=parsed.target_transform), notices


def _is_wrapped_in_c(factor: ParsedFactor) -> bool:
    return factor.is_expression and parse_expression(factor.name).function == "C"


def _make_factor(factor: ParsedFactor, draft: Encoding) -> Factor:
    if not factor.is_expression:
        return Factor(factor.name, "categorical" if factor.name in draft.levels else "numeric", factor.name)
    if _is_wrapped_in_c(factor):
        [column] = factor.columns
        aliases = (alias for alias, source in draft.aliases.items() if source == column)
        return Factor(factor.name, "categorical", next(aliases, column))
    for column in factor.columns:
        if column in draft.levels or column in draft.vectors:
            raise DataError(
                f"The formula's {quote_text(factor.name)} needs one number per row, but column {quote_text(column)} "
                f"has {'categories' if column in draft.levels else 'vectors'}."
            )
    return Factor(factor.name, "expression")
