"""The linear predictor z of a model, computed in chunks, and the maps from z to a prediction."""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torch_gd.data.dataset import MIN_CHUNK_COUNT, Block, split_range
from torch_gd.data.design import DesignOperator
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.model.glm import Softmax
from torch_gd.model.hypotheses import FeatureMapModel, Linear
from torch_gd.model.losses import LossFunction, PointwiseLoss
from torch_gd.system.threads import parallel_map

# The number of values in one chunk of terms, or of converted inputs.
CPU_CHUNK_VALUES = 2**20
GPU_CHUNK_VALUES = 2**26

# The inverse of each `Encoding.target_transform`. All are nondecreasing, so they also map the bounds of an interval.
INVERSE_TARGET_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "log": torch.exp,
    "log1p": torch.expm1,
    "sqrt": lambda values: values.clamp(min=0).square(),
}


def has_identity_link(loss: PointwiseLoss | LossFunction | None) -> bool:
    """Return whether the prediction is z itself. That is assumed for a loss function and for an unknown loss."""
    return not isinstance(loss, PointwiseLoss) or type(loss).inverse_link is PointwiseLoss.inverse_link


def apply_inverse_link(loss: PointwiseLoss | LossFunction | None, z: Tensor) -> Tensor:
    """Return the prediction for the linear predictor `z`."""
    return loss.inverse_link(z) if isinstance(loss, PointwiseLoss) else z


def invert_target_transform(target_transform: str | None, values: Tensor) -> Tensor:
    """Convert `values` from the scale of the training y to the target's original units."""
    return INVERSE_TARGET_TRANSFORMS[target_transform](values) if target_transform else values


def is_classification(loss: PointwiseLoss | LossFunction | None) -> bool:
    """Return whether y is a class index."""
    return isinstance(loss, PointwiseLoss) and loss.is_classification


def count_outputs(loss: PointwiseLoss | LossFunction | None, n_targets: int) -> int:
    """Return the number of columns of z."""
    return loss.count_outputs(n_targets) if isinstance(loss, PointwiseLoss) else n_targets


def select_class_indices(loss: PointwiseLoss | LossFunction | None, z: Tensor) -> Tensor:
    """Return the index of the most probable class of each row."""
    return z.argmax(-1) if isinstance(loss, Softmax) else (z > 0).long()


def compute_probabilities(loss: PointwiseLoss | LossFunction | None, z: Tensor) -> Tensor:
    """Return the probability of each class, of shape (n, n_classes). Unlike 1 − σ(z), σ(−z) keeps a small one."""
    return apply_inverse_link(loss, z if isinstance(loss, Softmax) else torch.stack([-z, z], -1))


def split_rows(X: Matrix, values_per_row: int, device: torch.device) -> list[Matrix]:
    """Split X into chunks of bounded size, if each row expands to `values_per_row` values on `device`."""
    return [X.slice_rows(*row_range) for row_range in _get_row_ranges(len(X), values_per_row, device)]


def split_block(block: Block, values_per_row: int) -> list[Block]:
    """Split `block` like `split_rows`, on its own device."""
    return [block.slice_rows(*row_range) for row_range in _get_row_ranges(len(block.y), values_per_row, block.y.device)]


def _get_row_ranges(row_count: int, values_per_row: int, device: torch.device) -> list[tuple[int, int]]:
    chunk_values = CPU_CHUNK_VALUES if device.type == "cpu" else GPU_CHUNK_VALUES
    return split_range(row_count, max(1, chunk_values // values_per_row))


@torch.no_grad()
def compute_linear_predictor(model: nn.Module, X: Matrix, n_params: int, n_outputs: int) -> Tensor:
    """Return the output of `model`, of shape (n,) for one output and else (n, n_outputs)."""
    parameter = next(model.parameters())
    dtype, device = parameter.dtype, parameter.device
    if type(model) is not Linear:
        input_dtype = model.input_dtype if isinstance(model, FeatureMapModel) else dtype
        shape = (-1, n_outputs) if n_outputs > 1 else (-1,)
        chunks = split_rows(X, n_params, device)
        return torch.cat([model(chunk.to_dense().to(device, input_dtype)).reshape(shape) for chunk in chunks])
    if isinstance(X, DenseMatrix) and X.dtype == dtype and X.values.is_cpu and parameter.is_cpu:
        return torch.from_numpy(_compute_affine(model, X.values.numpy()))
    outputs = []
    for chunk in split_rows(X, X.values_per_row or n_params, device):
        chunk = chunk.to(dtype, device)
        outputs.append(model(chunk.values if isinstance(chunk, DenseMatrix) else DesignOperator(chunk, None, False)))
    return torch.cat(outputs)


def _compute_affine(model: Linear, X: ndarray) -> ndarray:
    """Return X @ weight + bias. NumPy's product is up to three times as fast as torch's."""
    weight = model.weight.detach().numpy()
    bias = 0 if model.bias is None else model.bias.detach().numpy()
    z = np.empty((len(X), *weight.shape[1:]), X.dtype)

    def fill_rows(row_range: tuple[int, int]) -> None:
        rows = slice(*row_range)
        output = np.matmul(X[rows], weight, out=z[rows])
        output += bias

    rows_per_chunk = max(2 * CPU_CHUNK_VALUES // X.shape[1], len(X) // MIN_CHUNK_COUNT + 1)
    list(parallel_map(fill_rows, split_range(len(X), rows_per_chunk)))
    return z
