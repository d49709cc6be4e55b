"""The Hessian of a generalized linear model, on some components of φ.

φ has the shape (n_params, k), and a component is an index into `phi.ravel()`. k exceeds 1 only for softmax.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block, split_range
from torch_gd.model.null_model import get_glm_loss
from torch_gd.model.problem import Problem

TILE_VALUES = 2**18  # of the design matrix, which bounds the working memory
MIN_TILE_ROWS = 512  # amortizes the accumulation of a large Hessian
# A pass is bound by memory: it takes as long as this many multiplications per value and column, plus a constant.
PASS_MULTIPLICATIONS_PER_VALUE = 12
PASS_OVERHEAD_MULTIPLICATIONS = 4e6
VALUES_PER_PREDICTION = 30  # the cost of its exponential
FACTORIZATION_COST = 0.5  # in multiplications of a matrix product, per size³


def compute_hessian(problem: Problem, phi: ndarray, components: ndarray, l1: ndarray, l2: ndarray) -> ndarray:
    """Return the Hessian on the ascending `components`, by one pass. `phi`, `l1` and `l2` are flattened."""
    loss, k = get_glm_loss(problem), problem.n_outputs
    rows, classes = np.divmod(components, k)
    rows, positions = np.unique(rows, return_inverse=True)
    device_phi, device_positions, device_classes = map(problem.to_tensor, (phi.reshape(-1, k), positions, classes))
    is_same_class = device_classes[:, None] == device_classes

    def sum_chunk(chunk: Block) -> Tensor:
        hessian = device_phi.new_zeros(len(components), len(components))
        for block in _iterate_tiles(chunk, len(components)):
            Z, y, weight = problem.build_design(block)
            prediction, columns = Z @ device_phi, _build_design_columns(problem, block, rows)
            if weight is not None:
                columns = columns * weight[:, None].sqrt()
            if not loss.couples_columns:
                hessian += columns.T @ (columns * loss.compute_curvatures(prediction, y))
                continue
            # The Hessian of one row's loss in its predictions is diag(p) − ppᵀ.
            scaled = columns[:, device_positions] * loss.inverse_link(prediction)[:, device_classes]
            hessian += (columns.T @ scaled)[device_positions] * is_same_class
            hessian.addmm_(scaled.T, scaled, alpha=-1)
        return hessian

    hessian = problem.dataset.reduce_chunks(sum_chunk, parallel=False) * loss.get_scale(problem.weight_sum)
    hessian += np.diag(l2[components])
    if loss.couples_columns:
        # Adding a constant to a row of φ changes no softmax, so the Hessian is singular. Without l1, the rows of φ
        # and of the gradient sum to 0, and a curvature in that direction changes no Newton step.
        hessian += hessian.diagonal().mean() / k * ((positions[:, None] == positions) & (l1[components] == 0))
    return hessian


def solve_factorized(factor: ndarray, vector: ndarray) -> ndarray:
    """Return H⁻¹·vector, given the lower Cholesky factor of H."""
    return torch.cholesky_solve(torch.tensor(vector)[:, None], torch.from_numpy(factor))[:, 0].numpy()


def multiply_loss_hessian(problem: Problem, phi: ndarray, step: ndarray) -> ndarray:
    """Return the Hessian of the unpenalized loss times `step`, which has the shape of φ."""
    loss, device_phi, device_step = get_glm_loss(problem), problem.to_tensor(phi), problem.to_tensor(step)

    def sum_chunk(chunk: Block) -> Tensor:
        Z, y, weight = problem.build_design(chunk)
        prediction, change = Z @ device_phi, Z @ device_step
        if weight is not None:
            change = change * weight[:, None]
        if not loss.couples_columns:
            return Z.T @ (loss.compute_curvatures(prediction, y) * change)
        probabilities = loss.inverse_link(prediction)
        return Z.T @ (probabilities * (change - (probabilities * change).sum(1, keepdim=True)))

    return problem.dataset.reduce_chunks(sum_chunk, parallel=False) * loss.get_scale(problem.weight_sum)


def compute_max_prediction_change(problem: Problem, step: ndarray) -> float:
    """Return the most that adding `step` to φ changes a prediction; for softmax, a difference of two predictions."""
    device_step = problem.to_tensor(step)

    def reduce_chunk(chunk: Block) -> float:
        Z, _, weight = problem.build_design(chunk)
        change = Z @ device_step
        change = change.amax(1) - change.amin(1) if problem.loss.couples_columns else change[:, 0].abs()
        change = change.nan_to_num(torch.inf)
        return float((change if weight is None else change.where(weight > 0, 0.0)).max()) if len(change) else 0.0

    local_maximum = max(problem.dataset.map_chunks(reduce_chunk, parallel=False, max_io_blocks=1))
    return max(problem.dataset.shard.all_gather(local_maximum))


def estimate_hessian_cost(problem: Problem, component_count: int, row_count: int | None = None) -> float:
    """Return the time to compute and factorize the Hessian on `row_count` rows, by default all, in passes."""
    dataset = problem.dataset
    k = problem.n_outputs
    values = dataset.n_samples * (dataset.values_per_row * (1 + k / 4) + VALUES_PER_PREDICTION * k)
    pass_cost = PASS_MULTIPLICATIONS_PER_VALUE * values + PASS_OVERHEAD_MULTIPLICATIONS
    return (
        component_count**2 * (2 * (row_count or dataset.n_samples) + FACTORIZATION_COST * component_count) / pass_cost
    )


def _iterate_tiles(chunk: Block, component_count: int) -> Iterator[Block]:
    tile_rows = max(MIN_TILE_ROWS, TILE_VALUES // max(component_count, chunk.X.values_per_row))
    return (chunk.slice_rows(*row_range) for row_range in split_range(len(chunk.y), tile_rows))


def _build_design_columns(problem: Problem, block: Block, columns: ndarray) -> Tensor:
    """Return these columns of the design matrix. A proper subset includes the intercept and no whitened column."""
    if len(columns) == problem.n_params:
        return problem.build_dense_design(block)[0]
    features = problem.to_tensor(columns[problem.intercept :] - problem.intercept)
    values = block.X.select_columns(features).to(problem.dtype)
    if preconditioner := problem.device_preconditioner:
        values = (values - preconditioner.shift[features]) * preconditioner.scale[features]
    return torch.cat([values.new_ones(len(values), int(problem.intercept)), values], 1)
