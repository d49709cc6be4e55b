"""A loss's `value` and `derivative` as device functions. Triton compiles a kernel once per formula."""

import ast
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from torch_gd.backends.triton.launch import is_interpreter_enabled
from torch_gd.model.elementwise import Formula, translate_formula
from torch_gd.model.problem import Problem


@triton.jit
def evaluate_formula(
    FORMULA: tl.constexpr,
    IS_RESIDUAL_BASED: tl.constexpr,
    predictions: tl.tensor,
    targets: tl.tensor,
    parameters: tl.tuple,
) -> tl.tensor:
    """Evaluate the `value` or the `derivative` of either kind of loss elementwise."""
    if IS_RESIDUAL_BASED:
        result = FORMULA(predictions - targets, *parameters)
    else:
        result = FORMULA(predictions, targets, *parameters)
    return result


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp x to [low, high]. Unlike `tl.clamp` by default, this propagates NaN."""
    x = tl.where(x < low, low, x)
    return tl.where(x > high, high, x)


@triton.jit
def _where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if isinstance(a, tl.tensor) or isinstance(b, tl.tensor):
        result = tl.where(condition, a, b)
    else:  # Triton would round two Python scalars to float32
        result = tl.where(condition, tl.zeros(condition.shape, tl.float64) + a, b)
    return result


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


# The interpreter replaces the attributes of `tl`, so these wrappers look them up at each call.
@triton.jit
def _absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


_FORMULA_GLOBALS = {
    "clip": clip,
    "where": _where,
    "sign": _sign,
    "absolute": _absolute,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "tl": tl,  # the interpreter requires it among the globals of every device function
}


class _UnannotatedFunction(triton.JITFunction):
    """A device function whose type annotations are ignored. Triton would reject `Any` as a global variable."""

    def parse(self) -> ast.AST:
        tree = super().parse()
        for node in ast.walk(tree):
            if isinstance(node, ast.arg):
                node.annotation = None
        return tree


@cache
def compile_formula(formula: Formula) -> Any:
    """Return `formula` as a device function. Triton reads its source code, which must therefore be in a file."""
    function = translate_formula(formula, _FORMULA_GLOBALS)
    return triton.jit(function) if is_interpreter_enabled() else _UnannotatedFunction(function)


def make_loss_parameters(problem: Problem) -> tuple[Tensor, ...]:
    """Return the loss's parameters as scalar tensors. Triton would pass Python floats as float32."""
    return problem.to_tensor(np.array(problem.loss.parameters, np.float64)).unbind()
