"""The autograd engine: a module's `forward`, the loss value, `backward()`, `torch.optim` and a `DataLoader`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, RowRange
from torch_gd.data.design import DesignOperator
from torch_gd.data.matrix import DenseMatrix
from torch_gd.engines.base import Engine
from torch_gd.engines.optimizers import create_optimizer
from torch_gd.model.hypotheses import Linear, load_parameter_vector
from torch_gd.model.plan import Plan, record_trajectory
from torch_gd.model.problem import Problem
from torch_gd.system.devices import to_host
from torch_gd.system.distributed import is_rank_zero

Batch = tuple[Any, Tensor, Tensor | None]  # the model's inputs, y in the shape of its predictions, the weights


class _BatchDataset(Dataset[Any]):
    """Fetches a whole batch in one call, which is many times faster than collating its rows."""

    def __init__(self, fetch_batch: Callable[[Any], Any]) -> None:
        self.fetch_batch = fetch_batch

    def __getitem__(self, key: Any) -> Any:
        return self.fetch_batch(key)


def _create_loader(fetch_batch: Callable[[Any], Any], keys: Iterable[Any]) -> DataLoader[Any]:
    """Return a loader of `fetch_batch(key)` for each key. Its own generator leaves the global random state intact."""
    return DataLoader(
        _BatchDataset(fetch_batch), None, sampler=keys, collate_fn=lambda batch: batch, generator=torch.Generator()
    )


def build_linear_model(problem: Problem, theta: Tensor) -> Linear:
    """Return the linear model on the problem's columns, at `theta` of shape (n_params, k)."""
    return Linear(problem.n_params - problem.intercept, problem.intercept, theta=theta.squeeze(1))


class AutogradEngine(Engine):
    """Trains `model` in place, and never calls a hand-derived gradient. Without `options`, it uses plain SGD."""

    def __init__(self, problem: Problem, model: nn.Module, options: Options | None = None, n_columns: int = 1) -> None:
        super().__init__(problem)
        self.model = model
        self.n_columns = n_columns  # of θ
        self.parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = create_optimizer(self.parameters, options)
        self.has_named_optimizer = options is not None and options.optimizer is not None
        self.theta_sum: Tensor | None = None  # in float64, while averaging
        self._loss_scales: dict[int, Tensor] = {}  # `_get_loss_scale` as a tensor, by batch size
        self._chunk_loader = _create_loader(
            lambda row_range: self._prepare_batch(problem.dataset.read_rows(*row_range), is_chunk=True),
            self._get_chunk_ranges(),
        )

    @property
    def theta(self) -> Tensor:
        return self._concatenate(self.parameters).detach()

    def create_for_problem(self, problem: Problem, n_columns: int = 1) -> "AutogradEngine":
        zeros = problem.to_tensor(np.zeros((problem.n_params, n_columns)))
        return AutogradEngine(problem, build_linear_model(problem, zeros), n_columns=n_columns)

    def compute_gradient(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        n_samples = self.problem.dataset.n_samples
        current_theta = self.theta
        self._load_theta(self.problem.to_tensor(theta))
        with torch.enable_grad():
            loss_sum = self._backpropagate(self._chunk_loader, n_samples)
        self._load_theta(current_theta)
        loss = to_host(loss_sum.view(-1)) * self._get_loss_scale(n_samples)
        return loss + self.problem.compute_penalty(theta), to_host(self._get_gradient())

    def step(self, gradient: ndarray, lr: Any, proximal: bool = True) -> None:
        if isinstance(self.optimizer, torch.optim.LBFGS):
            self._step_on_batch(float(lr), self._chunk_loader, self.problem.dataset.n_samples)
        else:
            self.optimizer.param_groups[0]["lr"] = float(lr)
            self._set_gradient(self.problem.to_tensor(gradient))
            self.optimizer.step()
        if proximal and not self.problem.is_smooth:
            self._apply_prox(float(lr), None)

    def run_plan(self, plan: Plan, record_at: ndarray) -> Tensor:
        with torch.enable_grad():
            return record_trajectory(
                self._iterate_steps(plan), record_at, lambda: self.theta if self.theta_sum is None else self.theta_sum
            )

    def describe_update(self) -> str:
        if self.has_named_optimizer:
            return f"torch.optim.{type(self.optimizer).__name__} with an explicit learning rate"
        return super().describe_update()

    def start_averaging(self) -> None:
        self.theta_sum = torch.zeros_like(self.theta, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"theta": self.theta, "optimizer": copy.deepcopy(self.optimizer.state_dict()), "total": self.theta_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_theta(state["theta"])
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.theta_sum = state["total"]
        if self.theta_sum is not None:
            self.theta_sum = self.theta_sum.to(self.problem.dataset.device).view(-1, self.n_columns)

    # Methods that `CustomEngine` overrides

    def _get_chunk_ranges(self) -> list[RowRange]:
        """Return the chunks of a pass over all local rows."""
        return self.problem.dataset.get_chunk_ranges()

    def _prepare_batch(self, block: Block, is_chunk: bool = False) -> Batch:
        """Convert `block` to the model's inputs. Sparse rows and large chunks are preconditioned by an operator."""
        X, y, weight = self.problem.cast_block(block)
        preconditioner = self.problem.device_preconditioner
        y = y if self.n_columns > 1 else y.view(-1)
        if not isinstance(X, DenseMatrix) or (is_chunk and preconditioner):
            return DesignOperator(X, preconditioner, intercept=False), y, weight
        return preconditioner.transform_features(X.values) if preconditioner else X.values, y, weight

    def _sum_losses(self, batch: Batch) -> Tensor:
        """Return the weighted sum of the rows' losses, for each column of θ."""
        X, y, weight = batch
        return self.problem.loss.sum_values(self.model(X), y, weight)

    def _get_loss_scale(self, batch_size: int) -> float:
        """Return the factor that converts `_sum_losses` over `batch_size` rows to the loss."""
        return self.problem.get_batch_scale(batch_size)

    # Steps

    def _iterate_steps(self, plan: Plan) -> Iterator[None]:
        """Run the steps of `plan`, yielding after each."""

        def fetch_batch(key: tuple[Tensor, int]) -> tuple[Batch, int]:
            row_indices, batch_size = key
            return self._prepare_batch(plan.block.take_rows(row_indices)), batch_size

        is_smooth = self.problem.is_smooth
        loader = _create_loader(fetch_batch, plan.iterate_batches())
        for (batch, batch_size), lr in zip(loader, plan.learning_rates.flatten().tolist(), strict=True):
            for _ in range(plan.steps_per_batch):
                self._step_on_batch(lr, [batch], batch_size, plan.lr_multipliers)
                if not is_smooth:
                    self._apply_prox(lr * self.problem.get_penalty_scale(batch_size), plan.lr_multipliers)
                if self.theta_sum is not None:
                    self.theta_sum = self.theta_sum + self.theta
                yield

    def _step_on_batch(
        self, lr: float, chunks: Iterable[Batch], batch_size: int, lr_multipliers: Tensor | None = None
    ) -> None:
        """Take one optimizer step on a batch. The arguments are those of `_backpropagate`."""
        self.optimizer.param_groups[0]["lr"] = lr
        if isinstance(self.optimizer, torch.optim.LBFGS):  # it evaluates the loss several times per step
            self.optimizer.step(partial(self._evaluate_objective, chunks, batch_size))
            return
        self._backpropagate(chunks, batch_size)
        if lr_multipliers is not None:
            self._set_gradient(self._get_gradient() * lr_multipliers.to(self.problem.dtype))
        self.optimizer.step()

    def _backpropagate(self, chunks: Iterable[Batch], batch_size: int) -> Tensor:
        """Set each parameter's `grad` for one batch, and return `_sum_losses` over it.

        Args:
            chunks: this rank's rows of the batch; at least one chunk, which may be empty.
            batch_size: the number of rows of the batch on all ranks.
        """
        shard = self.problem.dataset.shard
        for parameter in self.parameters:
            parameter.grad = None
        loss_sum = None
        for chunk in chunks:
            loss = self._sum_losses(chunk)
            if loss_sum is None:
                loss_sum = loss.detach()
                # Gradients add up over chunks and ranks, so only the first chunk of rank 0 includes the penalty.
                if self.problem.decay is not None and is_rank_zero(shard.is_distributed):
                    loss = loss + self._compute_smooth_penalty(batch_size)
            else:
                loss_sum = loss_sum + loss.detach()
            if batch_size not in self._loss_scales:
                self._loss_scales[batch_size] = torch.full_like(loss, self._get_loss_scale(batch_size))
            loss.backward(self._loss_scales[batch_size])  # (scale * loss).backward(), with one operation less
        assert loss_sum is not None
        if not shard.is_distributed:
            return loss_sum
        sums = shard.all_reduce(torch.cat([loss_sum.view(1, -1), self._get_gradient()]))
        self._set_gradient(sums[1:])
        return sums[0]

    def _compute_smooth_penalty(self, batch_size: int) -> Tensor:
        """Return the differentiable part of a batch's penalty, in the units of `_sum_losses`."""
        assert self.problem.device_penalty is not None
        scale = self.problem.get_penalty_scale(batch_size) / self._get_loss_scale(batch_size)
        squares = self._concatenate(self.parameters).square()
        return (scale / 2 * self.problem.device_penalty.decay * squares).sum(0).squeeze(0)

    def _evaluate_objective(self, chunks: Iterable[Batch], batch_size: int) -> Tensor:
        """Set the gradients and return the penalized loss: the closure of `torch.optim.LBFGS`."""
        loss = self._get_loss_scale(batch_size) * self._backpropagate(chunks, batch_size).sum()
        penalty = self.problem.device_penalty
        return loss + penalty.value(self.theta).sum() if penalty else loss

    def _apply_prox(self, lr: float, lr_multipliers: Tensor | None) -> None:
        assert self.problem.device_penalty is not None
        column_lrs = lr if lr_multipliers is None else lr * lr_multipliers.to(self.problem.dtype)
        self._load_theta(self.problem.device_penalty.prox(self.theta, column_lrs))

    # Conversions between θ and the module's parameters

    def _concatenate(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1, self.n_columns) for tensor in tensors])

    def _load_theta(self, theta: Tensor) -> None:
        load_parameter_vector(self.parameters, theta.flatten())

    def _get_gradient(self) -> Tensor:
        return self._concatenate([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])

    def _set_gradient(self, gradient: Tensor) -> None:
        gradients = gradient.flatten().split([parameter.numel() for parameter in self.parameters])
        for parameter, values in zip(self.parameters, gradients, strict=True):
            parameter.grad = values.view_as(parameter).clone()
