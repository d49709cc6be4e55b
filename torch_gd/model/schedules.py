"""Learning rate schedules, as functions of t, the number of rows drawn before the step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.config.options import Cosine, InverseTime, Power
from torch_gd.errors import ConfigError


def inverse_time(t: Any, t0: float, t1: float) -> Any:
    """Return η = t0 / (t + t1)."""
    return t0 / (t + t1)


def power(t: Any, start: float, power: float, t1: float) -> Any:
    """Return η = start / (1 + t / t1)^power."""
    return start / (1 + t / t1) ** power


def cosine(t: Any, start: float, end: float, total: float) -> Any:
    """Return η = end + (start − end)·(1 + cos(πt / total)) / 2, or `end` for t > total."""
    angle = np.pi * (t / total).clip(max=1)
    return end + (start - end) * (1 + (angle.cos() if isinstance(angle, Tensor) else np.cos(angle))) / 2


def evaluate_lr(lr: Any, t: Any, total: float) -> Any:
    """Evaluate the option `lr` at `t`, a NumPy value or a tensor. `total` is the value of t at the end of the run."""
    match lr:
        case InverseTime():
            return inverse_time(t, lr.t0, lr.t1)
        case Power():
            return power(t, lr.start, lr.power, lr.t1)
        case Cosine():
            return cosine(t, lr.start, lr.end, total)
    if callable(lr):
        return _evaluate_custom_schedule(lr, t)
    return torch.full_like(t, lr) if isinstance(t, Tensor) else np.full_like(t, lr)


def _evaluate_custom_schedule(function: Any, t: Any) -> Any:
    """Call `function` on each element of `t` as a Python float, so that it may branch on its argument."""
    t_values = t.cpu().numpy() if isinstance(t, Tensor) else np.asarray(t)
    lr_values = np.array([float(function(value)) for value in t_values.ravel().tolist()]).reshape(t_values.shape)
    is_invalid = ~(np.isfinite(lr_values) & (lr_values >= 0))
    if is_invalid.any():
        raise ConfigError(
            f"lr returned {lr_values[is_invalid][0]} at t = {t_values[is_invalid][0]:.0f}. "
            "It must return a finite, non-negative number."
        )
    return torch.from_numpy(lr_values).to(t.device) if isinstance(t, Tensor) else lr_values
