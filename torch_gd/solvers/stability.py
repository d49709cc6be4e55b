"""The largest Hessian eigenvalue of a problem, and the learning rates that are stable on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gd.backends import passes
from torch_gd.data.dataset import Block
from torch_gd.data.matrix import DenseMatrix
from torch_gd.engines.base import Engine
from torch_gd.model.losses import HalfMSE
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.problem import Problem
from torch_gd.system.devices import to_host

MAX_HESSIAN_PARAMS = 512  # with more parameters, power iteration replaces the eigendecomposition
POWER_ITERATIONS = 30


def compute_max_eigenvalue(engine: Engine, curvature: float) -> float:
    """Return the largest Hessian eigenvalue, for a loss with `curvature` along a feature of unit variance."""
    problem = engine.problem
    if problem.is_whitened:
        return curvature
    penalty = None if problem.decay is None else ElasticNet(l2=problem.decay.max(1, keepdims=True) / curvature)
    problem = replace(problem, dtype=torch.float64, loss=HalfMSE(), penalty=penalty)
    if problem.n_params <= MAX_HESSIAN_PARAMS:
        hessian = passes.compute_hessian(problem)
        return curvature * float(np.linalg.eigvalsh(hessian)[-1]) if np.isfinite(hessian).all() else np.inf

    # With y = 0, the gradient at v is the Hessian-vector product Hv.
    zero_target_engine = engine.create_for_problem(problem.with_zero_target())
    vector = np.random.default_rng(0).normal(size=(problem.n_params, 1))
    for _ in range(POWER_ITERATIONS):
        _, vector = zero_target_engine.compute_gradient(vector / np.linalg.norm(vector))
    return curvature * float(np.linalg.norm(vector))


def compute_stable_lr(problem: Problem, batch_size: int, max_eigenvalue: float, curvature: float) -> float:
    """Return the inverse of the curvature of a batch that contains the row with the largest norm.

    Args:
        problem: the training problem.
        batch_size: the number of rows in the batch.
        max_eigenvalue: of the Hessian over all rows.
        curvature: of the loss along a feature of unit variance.
    """
    row_scale = problem.get_batch_scale(batch_size) * problem.weight_sum / problem.dataset.n_samples
    batch_curvature = batch_size * max_eigenvalue + curvature * _compute_max_squared_row_norm(problem)
    return 1 / (row_scale / problem.loss_scale * batch_curvature)


def compute_weighted_row_norms(problem: Problem, block: Block) -> Any:
    """Return w‖z‖² for each row z of the design, with weights w of mean 1: an array on the CPU, else a tensor."""
    dataset, preconditioner = problem.dataset, problem.device_preconditioner
    to_float64: Callable[[Tensor], Any] = to_host if dataset.device.type == "cpu" else Tensor.double
    if isinstance(block.X, DenseMatrix) or (preconditioner and preconditioner.whitening_matrix is not None):
        Z = passes.transform_features(problem, block.X) if preconditioner else block.X.to_dense()
        norms = torch.from_numpy(np.einsum("ij,ij->i", Z.numpy(), Z.numpy())) if Z.is_cpu else Z.norm(dim=1) ** 2
    else:
        shift, scale = (preconditioner.shift, preconditioner.scale) if preconditioner else (None, None)
        norms = problem.cast_block(block).X.compute_squared_row_norms(shift, scale)
    products = to_float64(norms) + problem.intercept
    if block.weight is not None:
        weight = to_float64(block.weight) * (dataset.n_samples / problem.weight_sum)
        products *= weight
        products[weight == 0] = 0  # even if the norm has overflowed
    return products


def _compute_max_squared_row_norm(problem: Problem) -> float:
    def reduce_chunk(block: Block) -> float:
        return float(compute_weighted_row_norms(problem, block).max()) if len(block.y) else 0.0

    dataset = problem.dataset
    local_maximum = max(dataset.map_chunks(reduce_chunk, dataset.matrix_type is DenseMatrix))
    return max(dataset.shard.all_gather(local_maximum))
