"""The exceptions and warnings of torch_gd."""

import inspect
import warnings
from typing import Any

INTERNAL_PACKAGES = ("torch_gd", "contextlib")  # contextlib wraps the decorated entry points


class TorchGDError(Exception):
    """The base class. Each message gives the cause and a remedy."""


class ConfigError(TorchGDError, ValueError):
    """An option is unknown, has an invalid value, or conflicts with another."""


class DataError(TorchGDError, ValueError):
    """The data is invalid or cannot be read."""


class RunError(TorchGDError):
    """A run directory cannot be written, read or resumed, or another rank of the run has failed."""


class DivergenceError(TorchGDError, ArithmeticError):
    """The loss diverged. `history` is the trajectory up to `epoch`; `stable_lr` is a stable learning rate, if known."""

    def __init__(self, message: str, epoch: int = 0, stable_lr: float | None = None, history: Any = None) -> None:
        super().__init__(message)
        self.epoch = epoch
        self.stable_lr = stable_lr
        self.history = history


class Notice(UserWarning):
    """An option, a row or a column was deliberately ignored."""


class ConvergenceWarning(UserWarning):
    """A run ended before it reached the requested tolerance."""


def warn(message: str, category: type[Warning] = Notice) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in INTERNAL_PACKAGES:
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)
