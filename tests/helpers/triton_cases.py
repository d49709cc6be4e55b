"""Losses, problems and plans for the tests of the Triton kernels."""

from dataclasses import dataclass

import numpy as np
import torch

from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import HALF_DTYPES, HalfMatrix
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.elementwise import absolute, exp, log, sqrt, where
from torch_gd.model.losses import LOSSES, Huber, Loss, PointwiseLoss, SmoothedLoss, Softmax
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem
from torch_gd.solvers.continuation import SmoothingGap

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass(frozen=True)
class AsymmetricLoss(Loss):
    """Uses the functions that no built-in loss uses, and constants that float32 would round."""

    width: float = 0.7

    @staticmethod
    def value(r, width):
        return where(r > 0, 0.3, 0.9) * (sqrt(r * r + width * width) - width) + log(1 + absolute(r)) * exp(-r * r)

    @staticmethod
    def derivative(r, width):
        return where(r > 0, 0.3, 0.9) * r / sqrt(r * r + width * width)


@dataclass(frozen=True)
class LogisticLoss(PointwiseLoss):
    """At (0, 0), the inputs of a padding row, its value is log 2 and its derivative is 1/2."""

    curvature = 0.25

    @staticmethod
    def value(z: torch.Tensor | float, y: torch.Tensor) -> torch.Tensor:  # Triton itself rejects these annotations
        return (z + absolute(z)) / 2 + log(1 + exp(-absolute(z))) - y * z

    @staticmethod
    def derivative(z, y):
        return 1 / (1 + exp(-z)) - y

    def inverse_link(self, z):
        return torch.sigmoid(z)


@dataclass(frozen=True)
class GammaDeviance(PointwiseLoss):
    """Has a parameter, and a value that is infinite at y = 0 and NaN for y < 0."""

    shape: float = 1.3

    @staticmethod
    def value(z, y, shape):
        return shape * (z - log(y) + y * exp(-z) - 1)

    @staticmethod
    def derivative(z, y, shape):
        return shape * (1 - y * exp(-z))


_LOSSES = [
    *(loss_class() for loss_class in LOSSES.values() if loss_class is not Softmax),
    SmoothedLoss(-0.3, 0.7, 0.1, 3),
    SmoothingGap(-1, 1, 0.1, 2, 9),
    AsymmetricLoss(),
    LogisticLoss(),
    GammaDeviance(),
]
DISTINCT_LOSSES = list({loss.value: loss for loss in _LOSSES}.values())  # one per pair of formulas
DEFAULT_LOSS = Huber(0.7)


def make_problem(device, n, d, x_dtype=F64, dtype=F64, n_targets=1, extras=True, loss=DEFAULT_LOSS, whiten=False):
    """Return a random problem. `extras` adds an intercept, weights, a preconditioner and per-target penalties."""
    rng = np.random.default_rng(0)
    X = torch.tensor(rng.normal(size=(n, d))).to(device, x_dtype)
    y = torch.tensor(rng.normal(size=(n, n_targets))).to(device, dtype)
    weight = torch.tensor(rng.normal(size=n)).to(device, dtype).abs()
    block = Block(
        HalfMatrix(X) if x_dtype in HALF_DTYPES else DenseMatrix(X),
        y if loss.is_residual_based else y.sigmoid(),
        weight if extras else None,
    )
    dataset = Dataset.from_block(block)
    if not extras:
        return Problem(dataset, loss, False, dtype, float(n), "triton")
    preconditioner = Preconditioner(
        rng.normal(size=d), rng.random(d), rng.normal(size=(d, d // 2 + 1)) if whiten else None
    )
    penalty = ElasticNet(*0.1 * rng.random((2, 1 + preconditioner.n_outputs, n_targets)))
    return Problem(dataset, loss, True, dtype, 0.8 * n, "triton", preconditioner, penalty)


def make_plan(problem, batch_size, k=1, extras=False, row_indices=None):
    """Return two epochs that each end in a short batch. `extras` adds repeated steps and one rate per column."""
    rng = np.random.default_rng(1)
    device = problem.dataset.device
    if row_indices is None:
        row_indices = rng.integers(problem.dataset.n_samples, size=(2, batch_size + (batch_size + 1) // 2))
    n_batches = -(-row_indices.shape[1] // batch_size)
    return Plan(
        problem.dataset.in_memory_block,
        torch.tensor(row_indices, device=device),
        batch_size,
        steps_per_batch=2 if extras else 1,
        learning_rates=torch.tensor(rng.uniform(0.1, 0.2, (len(row_indices), n_batches)), device=device)
        / problem.n_params,
        lr_multipliers=torch.tensor(rng.random(k), device=device) if extras else None,
    )


def make_state(problem, k=1, extras=False):
    """Return the same random state at every call. `extras` adds Nesterov momentum and averaging."""
    theta = problem.to_tensor(np.random.default_rng(2).normal(size=(problem.n_params, k)) / problem.n_params)
    if not extras:
        return Iterate(theta, -theta)
    return Iterate(theta, -theta, momentum=0.6, nesterov=True, theta_sum=theta.double())
