"""Parse the option `formula` with formulaic, which is imported on first use."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from itertools import combinations
from math import comb, prod
from operator import mul
from typing import Any, Literal, NamedTuple, cast, get_args

from torch_gd.config.expressions import QUOTED_NAME, decode_quoted_names, encode_quoted_name, parse_expression
from torch_gd.errors import ConfigError
from torch_gd.system.formatting import escape_unprintable, quote_text

MAX_TERMS = 1_000_000  # as for a polynomial

TargetTransform = Literal["log", "log1p", "sqrt"]


class ParsedFactor(NamedTuple):
    """A column, or an expression that `parse_expression` accepts."""

    name: str
    is_expression: bool

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the factor uses."""
        return parse_expression(self.name).columns if self.is_expression else (self.name,)


@dataclass(frozen=True)
class ParsedFormula:
    """A formula with its operators expanded."""

    targets: tuple[str, ...]  # empty if the formula has no left side
    target_transform: TargetTransform | None
    terms: tuple[tuple[ParsedFactor, ...], ...]  # the factors of each product, ordered by degree
    has_intercept: bool
    has_dot: bool
    named_columns: tuple[str, ...]  # all columns in the text, those of subtracted terms too
    expressions: frozenset[str]  # all factors in the text that are not a column


@lru_cache(maxsize=16)
def parse_formula(text: str, dot_columns: tuple[str, ...] = ("",)) -> ParsedFormula:
    """Validate and expand `text`, in which `.` denotes `dot_columns`. Nothing in it is executed.

    Raises:
        ConfigError: for invalid syntax, a factor outside the allow-list, or more than MAX_TERMS terms.
    """
    from formulaic.errors import FormulaicError

    parser = _create_parser()
    context = {"__formulaic_variables_available__": dot_columns}
    try:
        tokens = _tokenize_formula(text, context)
        factors = [
            ParsedFactor(token.token, token.kind.value == "python")
            for token in tokens
            if token.kind.value in ("name", "python")
        ]
        named_columns = tuple(dict.fromkeys(column for factor in factors for column in factor.columns))
        tree = parser.get_ast_from_tokens(tokens, context=context)
        has_dot = _check_term_count(tree, len(dot_columns))
        sides = parser.get_terms_from_ast(tree, context=context)
        left, right = (sides.lhs, sides.rhs) if "lhs" in sides else ((), sides.root)
    except ConfigError:
        raise
    # formulaic raises built-in exceptions too for some malformed formulas.
    except (
        FormulaicError,
        SyntaxError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RuntimeError,
        MemoryError,
    ) as error:
        reason = escape_unprintable(str(error).partition("\n")[0][:200]).rstrip(".")
        raise ConfigError(
            f"The formula {quote_text(text)} cannot be parsed: {reason}. Write it as in 'log(price) ~ area + C(zip)', "
            "with backticks around a column name that has spaces or punctuation, or is a Python keyword."
        ) from None
    terms = [_convert_term(term) for term in sorted(right, key=lambda term: term.degree) if term != "1"]
    if not terms and not has_dot:
        raise ConfigError(f"The formula {quote_text(text)} has no term. Add a column to its right side.")
    targets, transform = _parse_targets(list(map(_convert_term, left)))
    has_intercept = any(term == "1" for term in right)
    expressions = frozenset(factor.name for factor in factors if factor.is_expression)
    return ParsedFormula(targets, transform, tuple(terms), has_intercept, has_dot, named_columns, expressions)


def _tokenize_formula(text: str, context: dict[str, Any]) -> list[Any]:
    """Return formulaic's tokens, with the quoted names in expressions hidden from its substring replacement.

    That replacement would turn exp(`x`) into e`x`p(`x`).
    """
    from formulaic.parser.algos.tokenize import tokenize

    expression_indices: set[int] = set()
    for token in tokenize(text):
        if token.kind is token.Kind.PYTHON:
            expression_indices.update(range(token.source_start or 0, (token.source_end or 0) + 1))
    text = QUOTED_NAME.sub(
        lambda match: encode_quoted_name(match) if match.start() in expression_indices else match[0], text
    )
    tokens = list(_create_parser().get_tokens_from_formula(text, context=context))
    for token in tokens:
        token.token = decode_quoted_names(token.token)
    return tokens


@cache
def _create_parser() -> Any:
    from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
    from formulaic.parser.types import Operator, OrderedSet

    def expand_power(terms: Any, exponents: Any) -> Any:
        """Return formulaic's terms for `**`, without visiting all len(terms) ** exponent of their permutations."""
        sizes = range(1, min(int(str(next(iter(exponents)))), len(terms)) + 1)
        return OrderedSet(reduce(mul, subset) for size in sizes for subset in combinations(terms, size))

    class Resolver(DefaultOperatorResolver):
        @property
        def operators(self) -> list[Any]:
            return [
                Operator(item.symbol, arity=2, precedence=item.precedence, associativity="right", to_terms=expand_power)
                if item.symbol in ("**", "^")
                else item
                for item in super().operators
            ]

    return DefaultFormulaParser(Resolver(), feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)


def _check_term_count(tree: Any, dot_size: int) -> bool:
    """Raise a `ConfigError` if expanding `tree` could exceed MAX_TERMS. Return whether it contains `.`."""
    nodes = [tree]
    for node in nodes:  # without recursion, because a long sum is a deep tree
        nodes += getattr(node, "args", ())
    counts = dict.fromkeys(map(id, nodes), 1)
    operator_nodes = [node for node in reversed(nodes) if hasattr(node, "operator")]
    for node in operator_nodes:
        symbol = node.operator.symbol
        sizes = [counts[id(argument)] for argument in node.args]
        if symbol in ("**", "^"):
            exponent = str(node.args[1])
            if not (exponent.isdecimal() and int(exponent)):
                raise ConfigError(f"The formula's exponent after {symbol} must be a positive integer.")
            # Beyond 20 factors, the count exceeds the limit anyway.
            count = sum(comb(sizes[0], size) for size in range(1, min(int(exponent), 21) + 1))
        elif symbol in (":", "*"):
            count = prod(sizes) + (sum(sizes) if symbol == "*" else 0)
        else:
            count = dot_size if symbol == "." else sum(sizes)
        if count > MAX_TERMS:
            raise ConfigError(
                f"The formula's operator {symbol} expands to more than {MAX_TERMS:,} terms. Use fewer interactions."
            )
        counts[id(node)] = count
    return any(node.operator.symbol == "." for node in operator_nodes)


def _convert_term(term: Any) -> tuple[ParsedFactor, ...]:
    if any(factor.eval_method.value == "literal" for factor in term.factors):
        raise ConfigError(f"The formula has a number in the term {quote_text(str(term))}. Scale as in I(2 * area).")
    return tuple(ParsedFactor(factor.expr, factor.eval_method.value == "python") for factor in term.factors)


def _parse_targets(terms: Sequence[tuple[ParsedFactor, ...]]) -> tuple[tuple[str, ...], TargetTransform | None]:
    """Return the columns of the left side, and the function that is applied to all of them."""
    transforms = set()
    for factor, *others in terms:
        transform = None
        is_valid = not others and factor.name != ""
        if factor.is_expression:
            expression = parse_expression(factor.name)
            call = expression.argument
            if isinstance(call, ast.Call) and isinstance(call.args[0], ast.Name) and not expression.function:
                transform = cast(ast.Name, call.func).id
            is_valid &= transform in get_args(TargetTransform)
        if not is_valid:
            name = ":".join(item.name or "." for item in (factor, *others))
            raise ConfigError(
                f"The formula cannot have the target {quote_text(name)}. "
                "Use a column, optionally inside log, log1p or sqrt."
            )
        transforms.add(transform)
    if len(transforms) > 1:
        raise ConfigError("The formula's targets are inside different functions. Use the same one for all.")
    return tuple(term[0].columns[0] for term in terms), cast(TargetTransform | None, next(iter(transforms), None))
