"""Repeat mean imputation after a validation split, so that the validation rows do not influence the means."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.data.sparse import SparseMatrix
from torch_gd.tables.encoding import Encoding


def reimpute_after_split(
    encoding: Encoding, training: Dataset, validation: Dataset
) -> tuple[Encoding, Dataset, Dataset]:
    """Return the encoding and both datasets, imputed with the weighted means of `training`."""
    X = training.read_rows(0, min(training.n_local_samples, 1)).X
    indicator_indices = list(encoding.missing_indicator_indices)
    if isinstance(X, SparseMatrix):
        indicator_indices = list(map(X.dense_columns.tolist().index, indicator_indices))
    # The values of a column, or of a vector column, directly precede its missing indicator.
    widths = [encoding.vectors.get(name, 1) for name in encoding.indicator_columns]
    indicators = np.repeat(indicator_indices, widths).tolist()
    columns = [c for stop, width in zip(indicator_indices, widths, strict=True) for c in range(stop - width, stop)]

    def sum_observed_values(block: Block) -> Tensor:
        values = _get_dense_values(block.X)
        weight = (values[:, indicators] == 0).double() * (1 if block.weight is None else block.weight[:, None])
        return torch.stack([(weight * values[:, columns]).sum(0), weight.sum(0)])

    sums, weight_sums = training.reduce_chunks(sum_observed_values, parallel=False)
    column_means = sums / weight_sums.clip(min=np.finfo(np.float64).tiny)

    def impute_block(block: Block) -> Block:
        values = _get_dense_values(block.X).clone()
        is_observed = values[:, indicators] == 0
        values[:, columns] = torch.where(is_observed, values[:, columns], values.new_tensor(column_means))
        X = replace(block.X, dense_values=values) if isinstance(block.X, SparseMatrix) else DenseMatrix(values)
        return block._replace(X=X)

    means = dict(encoding.means)
    for name, mean in zip(encoding.indicator_columns, np.split(column_means, np.cumsum(widths)[:-1]), strict=True):
        means[name] = tuple(mean.tolist()) if name in encoding.vectors else mean.item()
    training, validation = (dataset.map_blocks(impute_block, eager=True) for dataset in (training, validation))
    return replace(encoding, means=means), training, validation


def _get_dense_values(X: Matrix) -> Tensor:
    return X.dense_values if isinstance(X, SparseMatrix) else X.to_dense()
