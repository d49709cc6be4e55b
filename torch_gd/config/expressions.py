"""The factors of a formula, such as `log(area)`: an allow-list for their syntax trees, and their evaluation.

formulaic would evaluate a factor as Python. Here its tree is interpreted, so that a formula is only data.
"""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from torch_gd.errors import ConfigError
from torch_gd.system.formatting import quote_text

MAX_BASIS_SIZE = 1000
MAX_NODE_COUNT = 400  # bounds the depth of the recursion over a tree
QUOTED_NAME = re.compile(r"`([^`]*)`")
_ALIAS = re.compile(r"\b_quoted_((?:[0-9a-f]{2})*)_\b")

ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "abs": np.abs,
    "I": np.positive,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}

_SIZE = Annotated[int, Field(ge=1, le=MAX_BASIS_SIZE)], f"a number of terms from 1 to {MAX_BASIS_SIZE:,}"
_KNOTS = Annotated[list[FiniteFloat], Field(max_length=MAX_BASIS_SIZE)], f"a list of at most {MAX_BASIS_SIZE:,} numbers"
_DEGREE = Annotated[int, Field(ge=1, le=100)], "an integer from 1 to 100"
_FLAG = bool, "True or False"
_BOUNDS = dict.fromkeys(("lower_bound", "upper_bound"), (FiniteFloat, "a number"))
# For each function that must be outermost, its parameters after the first, in order: their types and descriptions.
_OUTER_FUNCTIONS: dict[str, dict[str, tuple[Any, str]]] = {
    "C": {},
    "poly": {"degree": _DEGREE, "raw": _FLAG},
    "bs": {
        "df": _SIZE,
        "knots": _KNOTS,
        "degree": (Annotated[int, Field(ge=0, le=100)], "an integer from 0 to 100"),
        "include_intercept": _FLAG,
        **_BOUNDS,
    },
    "cr": {"df": _SIZE, "knots": _KNOTS, **_BOUNDS, "constraints": (Literal["center"], "'center'")},
}


@dataclass(frozen=True)
class Expression:
    """A validated factor: elementwise arithmetic on columns, optionally inside `C`, `poly`, `bs` or `cr`."""

    argument: ast.expr  # the elementwise part
    columns: tuple[str, ...]
    function: str | None = None  # the outer function
    parameters: dict[str, Any] = field(default_factory=dict)  # its other arguments

    def evaluate_argument(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the elementwise part in float64, which is not finite outside its domain."""

        def evaluate_node(node: Any) -> Any:
            if isinstance(node, ast.Name):
                return np.asarray(values[node.id], np.float64)
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](evaluate_node(node.left), evaluate_node(node.right))
            if isinstance(node, ast.UnaryOp):
                return _OPERATORS[type(node.op)](evaluate_node(node.operand))
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                return ELEMENTWISE_FUNCTIONS[node.func.id](evaluate_node(node.args[0]))
            return float(node.value)

        with np.errstate(all="ignore"):
            return evaluate_node(self.argument)


def encode_quoted_name(match: re.Match[str]) -> str:
    """Return a Python identifier for a match of QUOTED_NAME, whatever characters the name has."""
    return f" _quoted_{match[1].encode().hex()}_ "


def decode_quoted_names(code: str, quote: str = "`") -> str:
    """Replace each identifier from `encode_quoted_name` with its name, enclosed in `quote`."""
    return _ALIAS.sub(lambda match: quote + bytes.fromhex(match[1]).decode(errors="replace") + quote, code)


@lru_cache(maxsize=4096)
def parse_expression(code: str) -> Expression:
    """Parse a factor, in which a column name may be quoted with backticks.

    Raises:
        ConfigError: for anything outside the allow-list.
    """
    try:
        tree = ast.parse(QUOTED_NAME.sub(encode_quoted_name, code).strip(), mode="eval").body
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        raise _make_error(code, "its syntax is invalid") from None
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = decode_quoted_names(node.id, quote="")
    # The innermost call first, so that the error for `open(path).read()` names `open`.
    for call in (node for node in reversed(nodes) if isinstance(node, ast.Call)):
        if not isinstance(call.func, ast.Name) or call.func.id not in (*ELEMENTWISE_FUNCTIONS, *_OUTER_FUNCTIONS):
            name = quote_text(getattr(call.func, "id", None) or getattr(call.func, "attr", "()"))
            functions = ", ".join([*ELEMENTWISE_FUNCTIONS, *_OUTER_FUNCTIONS])
            reason = (
                f"the function {name} is unknown"
                if isinstance(call.func, ast.Name)
                else f"it calls the attribute {name}"
            )
            raise _make_error(code, f"{reason}. The functions are {functions}, without a prefix such as np")

    function, parameters = None, {}
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) and tree.func.id in _OUTER_FUNCTIONS:
        function = tree.func.id
        if not tree.args or (function == "C" and not isinstance(tree.args[0], ast.Name)):
            raise _make_error(code, f"the first argument of {function} must be a column")
        parameters = _parse_parameters(code, function, tree)
        tree = tree.args[0]
    if sum(isinstance(node, ast.expr) for node in ast.walk(tree)) > MAX_NODE_COUNT:
        raise _make_error(code, f"it has more than {MAX_NODE_COUNT} operands and operators")
    columns = tuple(dict.fromkeys(_find_columns(code, tree)))
    if not columns:
        raise _make_error(code, "it uses no column")
    return Expression(tree, columns, function, parameters)


def _find_columns(code: str, node: ast.expr) -> list[str]:
    """Return the columns in an elementwise expression. Raise a `ConfigError` for any other kind of node."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and abs(node.value) < 1e308:
        return []
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _find_columns(code, node.left) + _find_columns(code, node.right)
    if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
        return _find_columns(code, node.operand)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        if node.func.id in _OUTER_FUNCTIONS:
            raise _make_error(code, f"{node.func.id} must be the outermost function")
        if len(node.args) != 1 or node.keywords:
            raise _make_error(code, f"{node.func.id} takes one argument")
        return _find_columns(code, node.args[0])
    reason = "a factor may contain only columns, numbers, functions and the operators + - * / // % **"
    hint = ". Put backticks around a column name that has a period" if isinstance(node, ast.Attribute) else ""
    raise _make_error(code, reason + hint)


def _parse_parameters(code: str, function: str, call: ast.Call) -> dict[str, Any]:
    """Return the arguments of `call` after the first, which must be literals, by name."""
    declared = _OUTER_FUNCTIONS[function]
    arguments = [*zip(declared, call.args[1:], strict=False), *((item.arg, item.value) for item in call.keywords)]
    names = [name for name, _ in arguments]
    if len(call.args) > len(declared) + 1 or len(set(names)) < len(names) or not set(names) <= declared.keys():
        raise _make_error(code, f"the arguments of {function} are {', '.join(['a column', *declared])}")
    parameters = {}
    for name, node in arguments:
        annotation, description = declared[str(name)]
        try:
            parameters[str(name)] = TypeAdapter(annotation).validate_python(ast.literal_eval(node))
        except (ValidationError, ValueError, TypeError):
            raise _make_error(code, f"{name} must be {description}") from None
    return parameters


def _make_error(code: str, reason: str) -> ConfigError:
    return ConfigError(f"The formula cannot use {quote_text(code)}: {reason}.")
