"""Scalar operations that compiled kernels share."""

from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.system.jit import jit_inline


@jit_inline
def apply_momentum(gradient: Any, velocity: Any, momentum: Any, nesterov: bool) -> tuple[Any, Any]:
    """Return the new velocity and the step direction, as `reference.apply_update` computes them."""
    velocity = momentum * velocity + gradient
    return velocity, gradient + momentum * velocity if nesterov else velocity


@jit_inline
def soft_threshold(x: Any, threshold: Any) -> Any:
    """Return sign(x)·max(|x| − threshold, 0)."""
    return x - min(max(x, -threshold), threshold)


@jit_inline
def apply_weight(value: Any, weight: ndarray, row: Any) -> Any:
    """Return `value * weight[row]` in the dtype of `value`. An empty `weight` means that all weights are 1."""
    return value * type(value)(weight[np.uint64(row)]) if len(weight) else value
