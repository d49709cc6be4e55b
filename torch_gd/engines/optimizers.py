"""Create a `torch.optim` optimizer by name. A config cannot reach any other class."""

import difflib
import inspect
from typing import Any

import numpy as np
import torch

from torch_gd.config.options import Options
from torch_gd.errors import ConfigError
from torch_gd.model.schedules import evaluate_lr


def create_optimizer(parameters: list[Any], options: Options | None) -> torch.optim.Optimizer:
    """Return the optimizer that `options` names, by default SGD. The engine sets its lr before each step.

    Raises:
        ConfigError: if `torch.optim` has no such optimizer, or it rejects the arguments.
    """
    if options is None:
        return torch.optim.SGD(parameters)
    kwargs: dict[str, Any] = {"momentum": options.momentum, "nesterov": options.nesterov}
    if options.optimizer is None:
        # Without an explicit `foreach`, SGD selects its implementation again at every step.
        return torch.optim.SGD(parameters, **kwargs, foreach=parameters[0].is_cuda)

    optimizer_class = _find_optimizer_class(options.optimizer.name)
    user_kwargs = options.optimizer.model_extra or {}
    if "lr" in user_kwargs:
        raise ConfigError(f"optimizer.lr={user_kwargs['lr']!r} is not supported. Set train.lr instead.")
    kwargs = {key: value for key, value in kwargs.items() if value} | user_kwargs
    kwargs["lr"] = float(evaluate_lr(options.lr, np.float64(0), 1))
    try:
        # One step on dummy parameters raises the errors that would otherwise occur during training.
        dummy_parameters = [torch.ones_like(parameter, requires_grad=True) for parameter in parameters]
        for parameter in dummy_parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer_class(dummy_parameters, **kwargs).step(lambda: torch.ones(()))
    except (TypeError, ValueError, RuntimeError, IndexError, AssertionError) as error:
        raise ConfigError(
            f"torch.optim.{optimizer_class.__name__} cannot run with {kwargs}: {error}. "
            "Change these arguments, or choose another optimizer."
        ) from None
    return optimizer_class(parameters, **kwargs)


def _find_optimizer_class(name: str) -> Any:
    """Return the optimizer class in `torch.optim` with this case-insensitive name."""
    classes = {
        class_name: value
        for class_name, value in vars(torch.optim).items()
        if inspect.isclass(value) and torch.optim.Optimizer in value.__mro__[1:]
    }
    for class_name, optimizer_class in classes.items():
        if class_name.lower() == name.lower():
            return optimizer_class
    matches = difflib.get_close_matches(name, classes, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"It has {', '.join(sorted(classes))}."
    raise ConfigError(f"optimizer is {name!r}, which torch.optim does not have. {hint}")
