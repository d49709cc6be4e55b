"""The bases `poly`, `bs` and `cr`, computed by formulaic with a state that is plain JSON."""

from dataclasses import replace
from typing import Any

import numpy as np

from torch_gd.config.expressions import Expression
from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.tables.formulas.spec import BasisState, Factor

MAX_LEARNING_VALUES = 2**24  # formulaic evaluates the basis on all values from which it learns a state


def learn_basis(factor: Factor, values: np.ndarray) -> Factor:
    """Return `factor` with the size and the state for the finite training `values` of its argument."""
    expression = factor.expression
    parameters = expression.parameters
    state: dict[str, Any] = {}
    try:
        if not len(values):
            raise ValueError("its argument has no finite value")
        with np.errstate(all="ignore"):
            basis = _call_formulaic(expression, _select_learning_values(expression, values), state)
        if not np.isfinite(basis).all():
            raise ValueError("its values overflow")
        if "knots" in state and (np.diff(state["knots"]) < 0).any():
            raise ValueError("the knots must be in ascending order, and within the range of the data")
    except ValueError as error:
        raise DataError(f"The formula cannot compute {quote_text(factor.name)}: {str(error).rstrip('.')}.") from None
    state.pop("cyclic", None)
    for key in state.keys() & {"alpha", "norms2"}:  # by degree
        state[key] = [value for _, value in sorted(state[key].items())]
    stored = {key: np.array(value).tolist() for key, value in state.items()}
    first_suffix = 0 if parameters.get("include_intercept") or parameters.get("raw") else 1
    return replace(factor, size=len(basis), first_suffix=first_suffix, state=stored)


def compute_basis(factor: Factor, values: np.ndarray) -> np.ndarray:
    """Return the columns of a trained factor, of shape (size, n). A spline is constant beyond its bounds."""
    state: dict[str, Any] = dict(factor.state)
    if state.get("constraints") is not None:
        state["constraints"] = np.array(state["constraints"])
    with np.errstate(all="ignore"):
        return _call_formulaic(factor.expression, values, state)


def is_valid_basis(factor: Factor) -> bool:
    """Return whether the stored state of `factor` is complete, and gives its number of columns."""
    required_keys = {"knots", "lower_bound", "upper_bound"}
    if factor.expression.function == "poly":
        required_keys = set() if factor.expression.parameters.get("raw") else {"alpha", "norms2"}
    has_state = all(factor.state.get(key) is not None for key in required_keys)
    return has_state and len(compute_basis(factor, np.zeros(1))) == factor.size


def _select_learning_values(expression: Expression, values: np.ndarray) -> np.ndarray:
    """Return fewer values that give the same state; for a very large `cr` or `poly`, nearly the same."""
    parameters = expression.parameters
    values = np.sort(values)
    if expression.function == "bs":  # its knots are quantiles, which are their own quantiles
        start = values.searchsorted(parameters.get("lower_bound", -np.inf))
        inner = values[start : values.searchsorted(parameters.get("upper_bound", np.inf), "right")]
        knot_count = parameters.get("df", 0) - parameters.get("degree", 3) - parameters.get("include_intercept", 0)
        return np.quantile(
            inner if len(inner) else values, np.linspace(0, 1, max(knot_count, 0) + 2), overwrite_input=True
        )
    size = parameters.get("df") or len(parameters.get("knots", ())) or parameters.get("degree", 1)
    if expression.function == "poly" and not parameters.get("raw") and np.count_nonzero(np.diff(values)) < size:
        raise ValueError(f"degree={size} needs at least {size + 1} distinct values")
    max_count = MAX_LEARNING_VALUES // size
    return values if len(values) <= max_count else values[np.linspace(0, len(values) - 1, max_count).astype(int)]


def _call_formulaic(expression: Expression, values: np.ndarray, state: BasisState) -> np.ndarray:
    """Return the basis, of shape (size, n). An empty `state` is filled."""
    from formulaic.transforms import TRANSFORMS

    function = TRANSFORMS[expression.function]
    if expression.function == "poly":
        return np.asarray(function(values, **expression.parameters, _state=state)).T
    return np.array(list(function(values, **expression.parameters, extrapolation="clip", _state=state).values()))
