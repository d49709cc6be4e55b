"""Custom modules, losses, feature maps and penalties, and the options that they cannot be combined with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.errors import ConfigError
from torch_gd.model.hypotheses import FeatureMap
from torch_gd.model.losses import LossFunction, PointwiseLoss
from torch_gd.model.penalties import Penalty


@dataclass(frozen=True)
class Customization:
    """The arguments of `fit` that are Python objects, which a config cannot express."""

    module: nn.Module | None = None
    loss: PointwiseLoss | LossFunction | None = None
    feature_map: FeatureMap | None = None
    penalty: Penalty | None = None

    @property
    def loss_function(self) -> LossFunction | None:
        """`loss`, if it is an arbitrary function of whole batches."""
        return None if isinstance(self.loss, PointwiseLoss) else self.loss

    @property
    def is_opaque(self) -> bool:
        """Whether only autograd can differentiate the objective, in which case its optimum is unknown."""
        return self.module is not None or self.loss_function is not None

    @contextmanager
    def use_seed(self, seed: int, device: torch.device) -> Iterator[None]:
        """Seed the global generators for the module's dropout, and restore them on exit."""
        if self.module is None:
            yield
            return
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield


def validate_customization(
    options: Options, customization: Customization, dataset: Dataset, has_validation_data: bool
) -> None:
    """Raise a `ConfigError` if the options, the custom objects and the data cannot be combined."""
    if dataset.shard.is_distributed and options.method == "sgd":
        raise ConfigError("method=sgd would synchronize all ranks after every row. Use method=minibatch.")
    if has_validation_data and options.validation_fraction:
        raise ConfigError("validation_data and validation_fraction are both given. Remove one of them.")
    if options.patience and not (has_validation_data or options.validation_fraction):
        raise ConfigError(
            f"patience monitors the validation loss, so patience={options.patience} needs validation_fraction or "
            "validation_data."
        )
    if (feature_map := customization.feature_map) is not None:
        if not callable(feature_map):
            raise ConfigError(f"feature_map must be a function from a tensor to a tensor; got {feature_map!r}.")
        if options.degree > 1:
            raise ConfigError(
                f"degree={options.degree} cannot be combined with feature_map. Add the powers to the map."
            )
    if (penalty := customization.penalty) is not None:
        if not isinstance(penalty, Penalty):
            raise ConfigError(f"penalty must be a torch_gd.penalties.Penalty; got {penalty!r}. Or use l1 and l2.")
        if options.l1 or options.l2:
            raise ConfigError(
                f"penalty replaces l1 and l2; got l1={options.l1!r} and l2={options.l2!r}. "
                "Remove them, or include them in the penalty."
            )
    if customization.is_opaque:
        _validate_opaque_objective(options, customization, dataset)
    if customization.module is not None:
        _validate_module(options, customization)


def _validate_opaque_objective(options: Options, customization: Customization, dataset: Dataset) -> None:
    subject = "A custom module" if customization.module is not None else "A custom loss function"
    if options.engine == "manual":
        raise ConfigError(f"{subject} has no hand-derived gradient for engine=manual. Set engine=autograd.")
    if options.has_automatic_lr:
        raise ConfigError(f"{subject} has no known curvature for lr=auto. Give lr a number or a schedule.")
    if options.tol:
        raise ConfigError(f"{subject} has no known optimum for tol={options.tol}. Use epochs or patience.")
    if name := options.cv_penalty_name:
        raise ConfigError(f"{subject} has no known optimum for {name}=cv. Set {name} to a number.")
    if dataset.in_memory_block is None or dataset.shard.is_distributed:
        raise ConfigError(f"{subject} is evaluated on all rows at once, so the data cannot be streamed or distributed.")
    if customization.loss_function is None:
        return
    if dataset.is_weighted:
        raise ConfigError("A custom loss function does not support sample_weight. Use a built-in loss.")
    if options.l2 and options.precondition == "whiten":
        raise ConfigError(
            f"l2={options.l2} with precondition=whiten needs a built-in loss. Use precondition=standardize."
        )


def _validate_module(options: Options, customization: Customization) -> None:
    module = customization.module
    if not isinstance(module, nn.Module):
        raise ConfigError(f"module must be an instance of torch.nn.Module; got {module!r}.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ConfigError("module has no parameter with requires_grad=True.")
    if options.l1 or options.l2 or customization.penalty:
        raise ConfigError(
            "l1, l2 and penalty cannot distinguish the weights of module from its biases. Use optimizer.weight_decay."
        )
    conflicts = {
        f"degree={options.degree}": options.degree > 1,
        "intercept=False": not options.intercept,
        "init": options.init != "zeros",
        f"precondition={options.precondition}": options.precondition not in ("auto", "none"),
        "feature_map": customization.feature_map is not None,
    }
    for option, is_set in conflicts.items():
        if is_set:
            raise ConfigError(
                f"{option} applies only to the built-in hypotheses. Remove it, or implement it in module."
            )
