"""Compile a loss's `value` and `derivative`, so that every kernel calls them with (prediction, target).

Numba compiles and caches a kernel once per combination of argument types. A loss is therefore passed as a pair:
an empty object whose Numba type identifies the formulas, and the tuple of the loss's parameters.
"""

import hashlib
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.extending import NativeValue, models, overload, register_model, typeof_impl, unbox

from torch_gd.model.elementwise import Formula, translate_formula
from torch_gd.model.losses import PointwiseLoss
from torch_gd.system.jit import jit_helper, jit_inline


class _CompiledFormulas(NamedTuple):
    value: Any
    derivative: Any
    is_residual_based: bool


_FORMULAS_BY_TYPE_NAME: dict[str, _CompiledFormulas] = {}


class FormulasType(types.Opaque):
    """The Numba type of one pair of formulas. Its values contain no data."""


@dataclass(frozen=True)
class _FormulasHandle:
    """The Python value of a `FormulasType`."""

    numba_type: FormulasType


class LossArgument(tuple[_FormulasHandle, tuple[Any, ...]]):
    """A loss as a kernel argument. It stores its Numba type, which takes longer to infer than a small pass takes."""

    numba_type: types.Type


register_model(FormulasType)(models.OpaqueModel)
unbox(FormulasType)(lambda numba_type, instance, unboxer: NativeValue(unboxer.context.get_dummy_value()))
typeof_impl.register(_FormulasHandle | LossArgument)(lambda instance, context: instance.numba_type)


@jit_inline
def _clip(x: float, low: float, high: float) -> float:
    """Propagate NaN. The two statements compile to max and min instructions, without a branch."""
    x = low if x < low else x
    return high if x > high else x


@jit_inline
def _where(condition: bool, a: float, b: float) -> float:
    return a if condition else b


@jit_inline
def _sign(x: Any) -> Any:
    return type(x)(x > 0) - type(x)(x < 0)


_ELEMENTWISE_FUNCTIONS = {
    "clip": _clip,
    "where": _where,
    "sign": _sign,
    "absolute": abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
}


def make_loss_argument(loss: PointwiseLoss, dtype: Any) -> LossArgument:
    """Return the argument that represents `loss` in a kernel that computes in the NumPy type `dtype`."""
    type_name = _register_formulas(loss.value, loss.derivative, loss.is_residual_based)
    return _bind_parameters(type_name, loss.parameters, dtype)


@lru_cache
def _bind_parameters(type_name: str, parameters: tuple[float, ...], dtype: Any) -> LossArgument:
    argument = LossArgument((_FormulasHandle(FormulasType(type_name)), tuple(map(dtype, parameters))))
    argument.numba_type = types.Tuple([typeof(element) for element in argument])
    return argument


@cache
def _register_formulas(value: Formula, derivative: Formula, is_residual_based: bool) -> str:
    """Return the name of the formulas' Numba type: a hash of their code, so that the disk cache is never stale."""
    code = [(f.__code__.co_code, f.__code__.co_consts, f.__code__.co_names) for f in (value, derivative)]
    type_name = f"loss_{hashlib.sha256(repr((code, is_residual_based)).encode()).hexdigest()[:16]}"

    def compile_formula(formula: Formula, suffix: str) -> Any:
        translated = translate_formula(formula, _ELEMENTWISE_FUNCTIONS)
        translated.__qualname__ = f"{type_name}_{suffix}"  # Numba derives the symbol name from it
        return jit_helper(translated)

    _FORMULAS_BY_TYPE_NAME[type_name] = _CompiledFormulas(
        compile_formula(value, "value"), compile_formula(derivative, "derivative"), is_residual_based
    )
    return type_name


def compute_loss(loss: LossArgument, prediction: Any, target: Any) -> Any:
    """Return the loss of one prediction in float64. Only compiled code can call this function."""
    raise NotImplementedError


def compute_derivative(loss: LossArgument, prediction: Any, target: Any) -> Any:
    """Return the loss's derivative by `prediction`, in its dtype. Only compiled code can call this function."""
    raise NotImplementedError


@overload(compute_loss, jit_options={"forceinline": True}, strict=False)
def _implement_loss(loss: Any, prediction: Any, target: Any) -> Any:
    formulas = _FORMULAS_BY_TYPE_NAME[loss[0].name]
    return _adapt_formula(formulas.value, formulas.is_residual_based, types.float64)


@overload(compute_derivative, jit_options={"forceinline": True}, strict=False)
def _implement_derivative(loss: Any, prediction: Any, target: Any) -> Any:
    formulas = _FORMULAS_BY_TYPE_NAME[loss[0].name]
    return _adapt_formula(formulas.derivative, formulas.is_residual_based, prediction)


def _adapt_formula(formula: Any, is_residual_based: bool, dtype: Any) -> Any:
    """Return a function of (loss, prediction, target) that evaluates `formula` in the Numba type `dtype`."""
    if is_residual_based:
        return lambda loss, prediction, target: dtype(formula(dtype(prediction - target), *loss[1]))
    return lambda loss, prediction, target: dtype(formula(dtype(prediction), dtype(target), *loss[1]))
