"""The functions that a loss's formulas may call, in addition to arithmetic and comparisons.

These implementations take tensors. Each compiled back end has its own, which `translate_formula` substitutes, so
that a formula is written once.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch

Formula = Callable[..., Any]


def clip(x: Any, low: float, high: float) -> Any:
    """Return `x` clamped to [low, high]. NaN propagates."""
    return torch.clamp(x, low, high)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Return `a` where `condition` is true, and `b` elsewhere."""
    if not (torch.is_tensor(a) or torch.is_tensor(b)):  # torch would round two Python scalars to float32
        a = torch.full_like(condition, a, dtype=torch.float64)
    return torch.where(condition, a, b)


absolute: Formula = torch.abs
sign: Formula = torch.sign
exp: Formula = torch.exp
log: Formula = torch.log
sqrt: Formula = torch.sqrt

FUNCTION_NAMES = frozenset({"clip", "where", "absolute", "sign", "exp", "log", "sqrt"})


def translate_formula(formula: Formula, implementations: Mapping[str, Any]) -> Formula:
    """Return a copy of `formula` that calls a back end's `implementations` of `FUNCTION_NAMES`."""
    translated = FunctionType(
        formula.__code__, formula.__globals__ | dict(implementations), closure=formula.__closure__
    )
    translated.__module__ = formula.__module__
    return translated


@lru_cache
def is_portable(formula: Formula) -> bool:
    """Return whether `formula` can be compiled: it has no closure, and no globals other than `FUNCTION_NAMES`."""
    return formula.__closure__ is None and FUNCTION_NAMES.issuperset(formula.__code__.co_names)
