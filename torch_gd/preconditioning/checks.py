"""Validation of the values in a dataset.

No pass searches for NaN in advance: it always shows in the first sum over the data, and is located only then.
"""

import numpy as np
import torch

from torch_gd.data.dataset import Block, Dataset, get_io_block_rows, split_range
from torch_gd.errors import DataError
from torch_gd.model.glm import GlmLoss
from torch_gd.model.pointwise import PointwiseLoss
from torch_gd.system.devices import CPU, to_host
from torch_gd.system.distributed import run_on_all_ranks

NON_FINITE_MESSAGE = (
    "The initial loss is not finite: X, y, the polynomial terms or init are too large for the dtype. "
    "Use dtype=float64, a lower degree, or larger units. "
    "With a feature_map, check that it is finite on every row: log(0) is not."
)


class NonFiniteError(DataError):
    """A sum over the data was NaN or infinite before the first step."""

    def __init__(self, message: str = NON_FINITE_MESSAGE) -> None:
        super().__init__(message)


def check_finite(dataset: Dataset, column_names: list[str], message_prefix: str = "") -> None:
    """Raise a `DataError` on all ranks that locates the first NaN or infinity, if there is one."""

    def check_local_rows() -> None:
        for start, stop in split_range(dataset.n_local_samples, get_io_block_rows(dataset.values_per_row, CPU)):
            X, y, _ = dataset.read_rows(start, stop)
            # A product with 0 is nonzero only for a non-finite value, and does not densify sparse rows.
            products = X.matmul(y.new_zeros(dataset.n_features, 1, dtype=X.dtype), None)[:, 0] + (0 * y).sum(1)
            if not products.any():
                continue
            row = int(products.nonzero()[0])
            values = np.r_[to_host(X.slice_rows(row, row + 1).to_dense())[0], to_host(y[row])]
            column = np.isfinite(values).argmin()
            value = "NaN" if np.isnan(values[column]) else values[column]
            location = "y" if column >= dataset.n_features else f"X, column {column_names[column]!r},"
            raise DataError(
                f"{message_prefix}{location} holds {value} in row {start + row} (counted from 0). "
                "Remove or impute the values that are not finite."
            )

    run_on_all_ranks(check_local_rows, dataset.shard.is_distributed)


def check_target_domain(dataset: Dataset, loss: PointwiseLoss, message_prefix: str = "") -> None:
    """Raise a `DataError` on all ranks if `loss` is not defined for some y."""
    if not (isinstance(loss, GlmLoss) and loss.domain):
        return

    def check_local_rows() -> None:
        for start, stop in dataset.get_chunk_ranges():
            y = dataset.read_rows(start, stop).y
            if len(positions := loss.is_outside_domain(y).nonzero()):
                row, column = positions[0].tolist()
                name = type(loss).__name__.lower()
                hint = "loss=poisson, which allows 0" if y[row, column] == 0 else "loss=mse"
                raise DataError(
                    f"{message_prefix}loss={name} needs {loss.domain}, but y is {float(y[row, column]):g} in row "
                    f"{start + row} (counted from 0, without any dropped rows). Remove such rows, or use {hint}."
                )

    run_on_all_ranks(check_local_rows, dataset.shard.is_distributed)


def sum_weights(dataset: Dataset) -> float:
    """Return the sum of the sample weights on all ranks, or `n_samples` without weights.

    Raises:
        DataError: if a weight is negative or not finite, or all weights are zero.
    """
    if not dataset.is_weighted:
        return float(dataset.n_samples)

    def reduce_chunk(block: Block) -> np.ndarray | torch.Tensor:
        assert block.weight is not None
        if not block.weight.is_cpu:
            return torch.stack([block.weight.sum(dtype=torch.float64), (~(block.weight >= 0)).sum().double()])
        weight = to_host(block.weight)  # NumPy, because torch's threads would hang in a forked process
        return np.array([weight.sum(), (~(weight >= 0)).sum()])

    weight_sum, invalid_count = dataset.reduce_chunks(reduce_chunk).tolist()
    if invalid_count or not np.isfinite(weight_sum):
        raise DataError("sample_weight contains a negative, infinite or missing value; expected finite values ≥ 0.")
    if not weight_sum:
        raise DataError("sample_weight is zero in every row; expected at least one positive weight.")
    return weight_sum
