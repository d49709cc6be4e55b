"""The optimization problem: a design matrix, a loss and a penalty."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.design import DesignOperator
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.losses import PointwiseLoss
from torch_gd.model.penalties import ElasticNet, Penalty
from torch_gd.system.devices import NUMPY_DTYPES, from_host


@dataclass(frozen=True, eq=False)
class Problem:
    """loss(Zθ, y) + penalty(θ), where Z is a column of ones followed by the preconditioned features.

    θ has the shape (n_params, k), and its columns are independent. They belong to k targets, or with a single target,
    to k runs on the same dataset. For softmax they belong to k classes, and each has 1 / k of the objective.
    """

    dataset: Dataset
    loss: PointwiseLoss
    intercept: bool
    dtype: torch.dtype  # of θ and the arithmetic; the dataset may be float32 while θ is float64
    weight_sum: float  # of the sample weights; n without weights
    kernel: str = "auto"  # the option that selects the back end
    preconditioner: Preconditioner | None = None
    penalty: Penalty | None = None
    is_whitened: bool = False  # for a quadratic loss, the Hessian is `curvature` times the identity

    @property
    def n_params(self) -> int:
        """The number of components in a column of θ."""
        return self.intercept + (self.preconditioner.n_outputs if self.preconditioner else self.dataset.n_features)

    @property
    def n_outputs(self) -> int:
        """The number of columns of θ: one per target, or for softmax one per class."""
        return self.loss.count_outputs(self.dataset.n_targets)

    @property
    def loss_scale(self) -> float:
        """The ratio of the loss over all rows to the weighted mean of the per-row losses."""
        return self.loss.get_scale(self.weight_sum) * self.weight_sum

    @property
    def curvature(self) -> float:
        """The loss's largest second derivative along a column of unit variance."""
        return self.loss_scale * self.loss.curvature

    @property
    def decay(self) -> np.ndarray | None:
        """The diagonal of the Hessian of the penalty's smooth part, of shape (n_params, 1) or (n_params, k)."""
        return self.penalty.decay if self.penalty else None

    @property
    def is_smooth(self) -> bool:
        """Whether the penalty needs no proximal step."""
        return self.penalty is None or self.penalty.is_smooth

    def get_batch_scale(self, batch_size: Any) -> Any:
        """Return the factor of a batch's weighted loss sum. Normalizing by the batch's weight sum would be biased."""
        return self.loss.get_scale(batch_size * self.weight_sum / self.dataset.n_samples)

    def get_penalty_scale(self, batch_size: Any) -> Any:
        """Return the factor of the penalty in a step: batch_size / n for a summed loss, and 1 for a mean."""
        return 1.0 if self.loss.mean else batch_size / self.dataset.n_samples

    def compute_penalty(self, thetas: np.ndarray) -> np.ndarray:
        """Return the penalty of each column, for `thetas` of shape (n_params, k) or (n_points, n_params, k)."""
        if self.penalty is None:
            return np.zeros((*thetas.shape[:-2], thetas.shape[-1]))
        if thetas.ndim == 2 or type(self.penalty) is ElasticNet:
            return self.share_among_columns(self.penalty.value(thetas))
        return self.share_among_columns(self.penalty.value(stack_as_columns(thetas)).reshape(len(thetas), -1))

    def share_among_columns(self, values: np.ndarray) -> np.ndarray:
        """Divide the total of `values`, of shape (..., k), equally among the columns if the loss couples them."""
        if not self.loss.couples_columns:
            return values
        return np.broadcast_to(values.mean(-1, keepdims=True), values.shape)

    def to_tensor(self, values: np.ndarray) -> Tensor:
        """Return `values` on the dataset's device, cast to `dtype` unless they are integers."""
        values = values if values.dtype.kind == "i" else values.astype(NUMPY_DTYPES[self.dtype], order="C")
        return from_host(values, self.dataset.device)

    @cached_property
    def device_preconditioner(self) -> Preconditioner | None:
        """`preconditioner`, with tensors on the dataset's device."""
        return self.preconditioner and self.preconditioner.convert_arrays(self.to_tensor)

    @cached_property
    def device_penalty(self) -> Penalty | None:
        """`penalty`, with tensors on the dataset's device."""
        return self.penalty and self.penalty.convert_arrays(self.to_tensor)

    def cast_block(self, block: Block) -> Block:
        """Return `block` cast to `dtype`."""
        if block.X.dtype == block.y.dtype == self.dtype:
            return block
        return block.to(self.dtype, self.dtype, block.X.device)

    def build_design(self, block: Block) -> tuple[DesignOperator, Tensor, Tensor | None]:
        """Return Z as an operator, y, and the weights."""
        X, y, weight = self.cast_block(block)
        return DesignOperator(X, self.device_preconditioner, self.intercept), y, weight

    def build_dense_design(self, block: Block) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return Z as a dense tensor of shape (n_rows, n_params), y, and the weights."""
        X, y, weight = self.cast_block(block)
        Z = X.to_dense()
        if self.device_preconditioner:
            Z = self.device_preconditioner.transform_features(Z)
        if self.intercept:
            Z = torch.cat([Z.new_ones(len(Z), 1), Z], 1)
        return Z, y, weight

    def with_dtype(self, dtype: torch.dtype) -> "Problem":
        """Return this problem with θ and the arithmetic in `dtype`."""
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    def select_target(self, target_index: int) -> "Problem":
        """Return the problem of one column of θ."""
        if self.dataset.n_targets == 1:
            return self
        dataset = self.dataset.map_targets(lambda y: y[:, target_index, None])
        return replace(self, dataset=dataset, penalty=self.penalty and self.penalty.select_target(target_index))

    def with_zero_target(self) -> "Problem":
        """Return this problem with y = 0. For a quadratic loss, its gradient at v is the Hessian times v."""
        return replace(self, dataset=self.dataset.map_targets(lambda y: y.new_zeros(1).expand(len(y), 1)))


def stack_as_columns(thetas: np.ndarray) -> np.ndarray:
    """Rearrange `thetas` from (n_points, n_params, k) to (n_params, n_points·k)."""
    n_points, n_params, k = thetas.shape
    return np.ascontiguousarray(thetas.swapaxes(0, 1)).reshape(n_params, n_points * k)


@dataclass
class Iterate:
    """The manual engine's state, which each step updates in place. Each tensor has the shape (n_params, k)."""

    theta: Tensor
    velocity: Tensor
    momentum: float = 0.0
    nesterov: bool = False
    theta_sum: Tensor | None = None  # the float64 sum of the iterates, while averaging

    @property
    def recorded(self) -> Tensor:
        """The value that the history records: `theta_sum` while averaging, and otherwise `theta`."""
        return self.theta if self.theta_sum is None else self.theta_sum
