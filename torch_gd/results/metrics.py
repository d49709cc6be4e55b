"""The metrics of `evaluate` and `training_scores`. They are summed on the model's device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import Matrix
from torch_gd.model.losses import MSE, LossFunction, PointwiseLoss
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import sum_weights
from torch_gd.preconditioning.statistics import compute_target_statistics
from torch_gd.results.prediction import (
    apply_inverse_link,
    count_outputs,
    invert_target_transform,
    is_classification,
    select_class_indices,
    split_block,
)


def compute_scores(
    dataset: Dataset,
    compute_z: Callable[[Matrix], Tensor],
    loss: PointwiseLoss | LossFunction | None,
    target_transform: str | None,
    center: bool = True,
) -> dict[str, ndarray]:
    """Return `loss` and `accuracy` for a classifier, and otherwise `mse`, `mae`, `r2` and `loss`, for each target.

    Args:
        dataset: the encoded rows, with y as in training.
        compute_z: returns the linear predictor.
        loss: the training loss. Unless it is a `PointwiseLoss`, the score `loss` is NaN.
        target_transform: its inverse is applied to y and to the predictions, for all scores but `loss`.
        center: whether the baseline of `r2` predicts the mean of y, and not 0.
    """
    n_outputs = count_outputs(loss, dataset.n_targets)

    def sum_rows(block: Block) -> Tensor:
        z = compute_z(block.X).reshape(-1, n_outputs).double()
        y = block.y.to(z)
        weight = z.new_ones(len(z)) if block.weight is None else block.weight.to(z)
        loss_sums = z.new_full((dataset.n_targets,), np.nan)
        if isinstance(loss, PointwiseLoss):
            loss_sums = loss.multiple * loss.sum_values(z, y, weight).view(dataset.n_targets, -1).sum(1)
        if is_classification(loss):
            return torch.stack([loss_sums, weight @ (select_class_indices(loss, z).view_as(y) == y).double()])
        prediction = invert_target_transform(target_transform, apply_inverse_link(loss, z))
        errors = prediction - invert_target_transform(target_transform, y)
        return torch.stack([loss_sums, weight @ errors**2, weight @ errors.abs()])

    weight_sum = sum_weights(dataset)
    sums = dataset.reduce_chunks(lambda block: sum(map(sum_rows, split_block(block, n_outputs))), parallel=False)
    if is_classification(loss):
        return dict(zip(("loss", "accuracy"), sums / weight_sum, strict=True))
    losses, mse, mae = sums / weight_sum
    if target_transform:
        dataset = dataset.map_targets(lambda y: invert_target_transform(target_transform, y))
    baseline_rmse = compute_target_statistics(Problem(dataset, MSE(), center, torch.float64, weight_sum)).std
    return {"mse": mse, "mae": mae, "r2": compute_r2(mse, baseline_rmse), "loss": losses}


def summarize_scores(scores: dict[str, ndarray], target_names: list[str]) -> dict[str, Any]:
    """Return the metrics of `evaluate`. Over several targets, `loss` is the sum, as in training; the rest are means."""
    if "mse" in scores:
        scores = {"rmse": np.sqrt(scores["mse"])} | {name: scores[name] for name in ("mae", "r2", "loss")}
    metrics: dict[str, Any] = {
        name: float(values.sum() if name == "loss" else values.mean()) for name, values in scores.items()
    }
    if len(target_names) > 1:
        metrics["by_target"] = {
            target_name: {name: float(values[index]) for name, values in scores.items()}
            for index, target_name in enumerate(target_names)
        }
    return metrics


def compute_r2(mse: ndarray, baseline_rmse: ndarray) -> ndarray:
    """Return R² per target; NaN where the baseline has no error."""
    baseline_mse = baseline_rmse**2
    return 1 - np.divide(mse, baseline_mse, out=np.full_like(mse, np.nan), where=baseline_mse > 0)


@torch.no_grad()
def evaluate_loss_function(dataset: Dataset, compute_z: Callable[[Matrix], Tensor], loss: LossFunction) -> float:
    """Call `loss` once on all rows, as training does: a custom function need not be a mean over the rows."""
    outputs, targets = zip(
        *dataset.map_chunks(lambda block: (compute_z(block.X), block.y), parallel=False), strict=True
    )
    z = torch.cat(outputs)
    return float(loss(z, torch.cat(targets).to(z).view_as(z)))
