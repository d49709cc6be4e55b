"""Gradient descent on any scalar function of a tensor, without data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.config.options import Schedule
from torch_gd.config.validation import validate_section
from torch_gd.config.values import Count, Positive, Section, option
from torch_gd.errors import ConfigError, DivergenceError
from torch_gd.model.schedules import evaluate_lr

DIVERGENCE_FACTOR = 10  # the largest increase of the function, relative to 1 + its initial magnitude


class _MinimizeOptions(Section):
    lr: Positive | Schedule | Callable[[float], Any] = option(
        ..., "a finite number above 0, a schedule, or a function of t"
    )
    steps: Count = option(..., "an integer above 0")


def minimize(
    function: Callable[[Tensor], Tensor],
    start: Any,
    *,
    lr: Any = 0.1,
    steps: int = 100,
    gradient: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Repeat x ← x − η·g′(x), where g is `function`.

    Args:
        function: a function from a tensor in the shape of `start` to a scalar.
        start: the initial x. It is converted to float64, unless it is a floating-point tensor.
        lr: the learning rate η: a number, a schedule or a function of t, where t counts steps.
        steps: the number of steps.
        gradient: the hand-written gradient of `function`. By default, autograd computes it.

    Returns:
        The iterates, of shape (steps + 1, *start.shape). Row 0 is `start`.

    Raises:
        ConfigError: for an invalid `lr` or `steps`, or if `function` does not return a scalar.
        DivergenceError: if `lr` is too large.

    >>> minimize(lambda x: (x - 1) ** 2, 0.0, lr=0.25, steps=2, gradient=lambda x: 2 * x - 2).tolist()
    [0.0, 0.5, 0.75]
    """
    options = validate_section(_MinimizeOptions, {"lr": lr, "steps": steps})
    is_float_tensor = isinstance(start, Tensor) and start.is_floating_point()
    trajectory = [start.detach() if is_float_tensor else torch.as_tensor(start, dtype=torch.float64)]
    initial_value = torch.as_tensor(function(trajectory[0]))
    if initial_value.numel() != 1:
        raise ConfigError(f"function returns shape {tuple(initial_value.shape)}. It must return one number.")
    compute_gradient = gradient or torch.func.grad(lambda x: function(x).reshape(()))
    for step_lr in evaluate_lr(options.lr, np.arange(float(options.steps)), options.steps).tolist():
        trajectory.append((trajectory[-1] - step_lr * compute_gradient(trajectory[-1])).detach())
        if not trajectory[-1].isfinite().all():
            break
    final_value = torch.as_tensor(function(trajectory[-1]))
    is_bounded = final_value - initial_value <= DIVERGENCE_FACTOR * (initial_value.abs() + 1)  # false for NaN
    if not (is_bounded and trajectory[-1].isfinite().all()):
        raise DivergenceError(
            f"Descent diverged: the function went from {initial_value.item():.4g} to {final_value.item():.4g} in "
            f"{len(trajectory) - 1} steps. Divide lr={lr!r} by 10.",
            len(trajectory) - 1,
            history=torch.stack(trajectory),
        )
    return torch.stack(trajectory)
