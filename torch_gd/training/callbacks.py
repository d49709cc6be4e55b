"""How a run is observed: `Callback` for TensorBoard, the progress bar and checkpoints, and `EpochEvent` for users."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.config.options import Options
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.training.validation_metrics import MetricPoints


@dataclass(frozen=True, eq=False)
class EpochEvent:
    """The argument of each function in the `callbacks` of `fit`: the state at the end of an epoch.

    Attributes:
        epoch: the number of completed epochs, from 1.
        step: the number of updates so far.
        theta: a copy of θ, in the shape and the units of `Result.theta`.
        loss: the training loss over all rows, with the penalty.
        validation_loss: the loss on the validation rows, without the penalty; None if there are none.
        label: the label of the run.
    """

    epoch: int
    step: int
    theta: Tensor
    loss: float
    validation_loss: float | None
    label: str


EpochCallback = Callable[[EpochEvent], Any]


def is_stop_request(value: Any) -> bool:
    """Return whether an `EpochCallback` returned True. Other truthy values, such as that of `file.write`, are not."""
    is_boolean = isinstance(value, bool | np.bool_) or (isinstance(value, Tensor) and value.dtype == torch.bool)
    return is_boolean and bool(value)


@dataclass(frozen=True)
class RunInfo:
    """Describes a run that is about to start or resume."""

    label: str
    options: Options
    custom_objects: Mapping[str, Any]  # the user's module, loss, feature map or penalty, by argument name
    is_weighted: bool  # whether the rows have sample weights
    rows_per_epoch: int
    start_epoch: int  # above 0 for a resumed run
    start_step: int


@dataclass(frozen=True, eq=False)
class TrainingEvent:
    """Describes one or more completed epochs. Its functions are valid only during the callback."""

    trajectory: Trajectory  # the new points, in the solver's coordinates φ
    loss: ndarray  # (n_points,), in the user's units, summed over the targets
    validation_loss: ndarray  # likewise; NaN without validation data
    validation_metrics: MetricPoints | None  # if a callback needs them; they may include earlier epochs
    seconds: float  # the training time of this run so far
    is_final: bool  # whether the run ends with these points
    to_theta: Callable[[ndarray], ndarray]  # converts φ to the user's θ
    compute_gradient: Callable[[ndarray], ndarray] | None  # at a φ, by one pass; None if that pass is not local
    build_checkpoint: Callable[[], dict[str, Any]] | None  # returns the state to resume from; None after divergence


class Callback:
    """Observes one run. A subclass overrides the methods that it needs."""

    needs_validation_metrics = False

    def on_progress(self, completed_epochs: float) -> None:
        """Called frequently, also inside an epoch."""

    def on_epochs_end(self, event: TrainingEvent) -> None:
        """Called after each group of epochs."""


CallbackFactory = Callable[[RunInfo], list[Callback]]
