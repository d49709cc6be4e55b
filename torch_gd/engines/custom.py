"""The autograd engine for a custom module or a custom loss function."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, RowRange
from torch_gd.engines.autograd import AutogradEngine, Batch
from torch_gd.engines.base import BatchPath
from torch_gd.errors import ConfigError
from torch_gd.model.losses import LossFunction
from torch_gd.model.problem import Problem


class CustomEngine(AutogradEngine):
    """Evaluates the loss with `forward` on whole batches, because it may not decompose over rows.

    `loss_function`, if given, replaces the problem's loss. The loss may not decompose over targets either, so it is
    one scalar, reported in the first column.
    """

    max_epochs_per_group = 1  # a module's buffers change during training

    def __init__(
        self, problem: Problem, model: nn.Module, options: Options, loss_function: LossFunction | None, n_columns: int
    ) -> None:
        super().__init__(problem, model, options, n_columns)
        self.loss_function = loss_function

    def run_batch_steps(self, learning_rates: ndarray) -> BatchPath:
        path = super().run_batch_steps(learning_rates)
        return path._replace(loss=self.compute_losses(path.theta))  # in evaluation mode, which disables dropout

    @torch.no_grad()
    def compute_losses(self, thetas: ndarray, problem: Problem | None = None) -> ndarray:
        problem = problem or self.problem
        current_theta = self.theta
        batch = self._prepare_batch(problem.dataset.read_rows(0, problem.dataset.n_local_samples))
        self.model.eval()
        loss_sums = []
        for theta in thetas:
            self._load_theta(problem.to_tensor(theta))
            loss_sums.append(self._sum_losses(batch).view(-1).tolist())
        self.model.train()
        self._load_theta(current_theta)
        loss_scale = 1.0 if self.loss_function else problem.loss.get_scale(problem.weight_sum)
        return np.array(loss_sums) * loss_scale + problem.compute_penalty(thetas)

    def state_dict(self) -> dict[str, Any]:
        # Evaluating the gradient again after resuming would draw other dropout masks.
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        return super().state_dict() | {"buffers": buffers, "evaluation": self._last_evaluation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for buffer, values in zip(self.model.buffers(), state["buffers"], strict=True):
            buffer.copy_(values)
        self._last_evaluation = state["evaluation"] and tuple(state["evaluation"])

    def export_module(self, theta: Tensor) -> nn.Module:
        self._load_theta(theta)
        return self.model.eval()

    def _get_chunk_ranges(self) -> list[RowRange]:
        return [(0, self.problem.dataset.n_local_samples)]

    def _prepare_batch(self, block: Block, is_chunk: bool = False) -> Batch:
        X = block.X.to_dense().to(self.problem.dtype)
        y = block.y if self.problem.dataset.n_targets > 1 else block.y.view(-1)
        preconditioner = self.problem.device_preconditioner
        return preconditioner.transform_features(X) if preconditioner else X, y, block.weight

    def _get_loss_scale(self, batch_size: int) -> float:
        return 1.0 if self.loss_function else super()._get_loss_scale(batch_size)

    def _sum_losses(self, batch: Batch) -> Tensor:
        X, y, weight = batch
        prediction = self.model(X)
        n_outputs = self.problem.n_outputs
        shape = (len(y),) if n_outputs == 1 else (len(y), n_outputs)
        if prediction.numel() != len(y) * n_outputs or (n_outputs > 1 and prediction.shape != shape):
            column = "class" if self.problem.loss.is_classification else "target"
            expected = "one value per row" if n_outputs == 1 else f"one value per row and {column}"
            raise ConfigError(f"module returned shape {tuple(prediction.shape)}; expected {expected}, shape {shape}.")
        prediction = prediction.reshape(shape).to(y.dtype)
        if self.loss_function is None:
            loss = self.problem.loss.sum_values(prediction, y, weight).sum()
        else:
            loss = self.loss_function(prediction, y)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
                raise ConfigError(f"loss returned {actual}; expected one number as a tensor. Reduce it with .mean().")
        return loss.reshape(()) if self.n_columns == 1 else nn.functional.pad(loss.view(1), (0, self.n_columns - 1))
