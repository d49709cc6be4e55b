"""Features in float16 or bfloat16, which GPU kernels read without a float32 copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.system import devices

HALF_DTYPES = (torch.float16, torch.bfloat16)


class HalfMatrix(Matrix):
    """A dense matrix with 16-bit storage. Its `dtype` is float32, which represents every value exactly."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.dtype = torch.float32
        self.device = values.device
        self.shape = (values.shape[0], values.shape[1])

    def take_rows(self, indices: Tensor) -> "HalfMatrix":
        return HalfMatrix(self.values.index_select(0, indices))

    def to(self, dtype: torch.dtype, device: torch.device) -> Matrix:
        if dtype == self.dtype:
            return HalfMatrix(self.values.to(device).contiguous())
        return DenseMatrix(devices.cast_tensor(self.values, dtype, device))

    def to_dense(self) -> Tensor:
        return self.values.float()

    def slice_rows(self, start: int, stop: int) -> "HalfMatrix":
        return HalfMatrix(self.values[start:stop])

    def select_columns(self, columns: Tensor) -> Tensor:
        return self.values.index_select(1, columns).float()

    @classmethod
    def concatenate(cls, matrices: Sequence[Any]) -> "HalfMatrix":
        return HalfMatrix(torch.cat([matrix.values for matrix in matrices]))


DENSE_MATRIX_TYPES = (DenseMatrix, HalfMatrix)  # their `values` have shape (n_rows, n_features)


def keep_half_precision(dataset: Dataset) -> Dataset:
    """Wrap dense 16-bit features in `HalfMatrix`. Return any other dataset unchanged."""

    def wrap_block(block: Block) -> Block:
        assert isinstance(block.X, DenseMatrix)
        return block._replace(X=HalfMatrix(block.X.values))

    if dataset.matrix_type is not DenseMatrix or dataset.dtype not in HALF_DTYPES:
        return dataset
    return dataset.map_blocks(wrap_block, eager=True)
