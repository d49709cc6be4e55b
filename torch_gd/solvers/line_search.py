"""A line search on the directional derivative, which an outlier in y cannot mask as it does the loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.preconditioning.statistics import EPS

MAX_TRIALS = 60  # each extends the step by `EXTENSION_FACTOR`, so they reach any distance
EXTENSION_FACTOR = 4
CURVATURE_CONDITION = 0.5  # the strong Wolfe condition: the derivative must fall to this fraction of the initial one


class Evaluation(NamedTuple):
    """The objective at one φ, and the gradient of its smooth part, of shape (n_params,)."""

    loss: float
    gradient: ndarray


def make_l1_derivative(phi: ndarray, direction: ndarray, l1: ndarray) -> Callable[[float], float]:
    """Return the `penalty_derivative` of `search_line` for the penalty Σ l1·|φ|."""

    def compute_derivative(step_size: float) -> float:
        point = phi + step_size * direction
        # At a kink, take the side that the step came from; at step size 0, the side that it goes to.
        kink_sign = np.sign(direction) * (-1 if step_size else 1)
        return float(l1 * np.where(point == 0, kink_sign, np.sign(point)) @ direction)

    return compute_derivative


def search_line(
    evaluate_at: Callable[[float], Evaluation],
    direction: ndarray,
    start: Evaluation,
    penalty_derivative: Callable[[float], float] | None = None,
    eps: float = EPS,
) -> tuple[float, Evaluation]:
    """Return a step size at which the objective is nearly stationary along `direction`, and the evaluation there.

    Args:
        evaluate_at: evaluates φ + step size × `direction`.
        direction: of shape (n_params,).
        start: the evaluation at step size 0.
        penalty_derivative: of the non-smooth penalty along `direction`, just before a step size; None if smooth.
        eps: the machine epsilon of the evaluations.
    """
    get_derivative = penalty_derivative or (lambda step_size: 0.0)
    initial_descent = -(start.gradient @ direction + get_derivative(0.0))
    if not initial_descent > 0:
        return 0.0, start
    # The bracket: the objective still decreases at `low`, and increases at `high`.
    low, low_descent, low_evaluation = 0.0, initial_descent, start
    high, high_descent = np.inf, np.nan
    step_size = 1.0
    for _ in range(MAX_TRIALS):
        evaluation = evaluate_at(step_size)
        descent = -(evaluation.gradient @ direction + get_derivative(step_size))
        has_decreased = descent >= 0 or evaluation.loss <= start.loss * (1 + 8 * eps)
        is_at_kink = descent > 0 > descent + get_derivative(step_size) - get_derivative(step_size * (1 + 1e-9))
        if is_at_kink or (abs(descent) <= CURVATURE_CONDITION * initial_descent and has_decreased):
            return step_size, evaluation
        if descent > 0:
            low, low_descent, low_evaluation = step_size, descent, evaluation
        else:
            high, high_descent = step_size, descent

        if high == np.inf:
            step_size *= EXTENSION_FACTOR
        elif penalty_derivative is not None and high - low < 1e-6 * high:  # the bracket has closed on a kink
            break
        else:
            secant_root = np.nan_to_num(low_descent / (low_descent - high_descent))
            step_size = low + (high - low) * float(np.clip(secant_root, 0.1, 0.9))
    return low, low_evaluation
