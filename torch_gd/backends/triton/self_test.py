"""The runtime self-test: compare a kernel with the reference back end on a small synthetic problem.

The synthetic problem selects the same compiled kernel as the user's. The user's data is unsuitable, because it may
contain NaN or lose precision to large offsets.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends.reference import ReferenceBackend
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.half import HalfMatrix
from torch_gd.data.matrix import DenseMatrix
from torch_gd.data.preconditioner import Preconditioner
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem
from torch_gd.system.devices import to_host

# Relative to the largest expected value: above rounding, and below the error of TF32 or of an unintended float32.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
# X fills two tiles and part of a third, unless it is very wide.
MIN_VALUES = 2**13
MAX_VALUES = 2**20
MIN_ROWS = 64
MAX_ROWS = 512
MAX_THETA_COLUMNS = 17  # one more than a program handles; further columns run the same code
MAX_BATCHES = 14  # more than the step loop prefetches
MAX_PLAN_VALUES = 2**14
RELATIVE_LR = 0.1  # times the inverse of a batch's curvature, so that rounding errors do not grow
# Within the domain of probabilities, counts and positive values, and so valid for the usual likelihoods.
NON_RESIDUAL_TARGET_RANGE = (0.1, 0.9)


class StepOptions(NamedTuple):
    """The properties of a plan and its state that select a step kernel."""

    batch_size: int
    steps_per_batch: int
    has_momentum: bool
    nesterov: bool
    has_averaging: bool
    has_lr_multipliers: bool


def get_specialization_key(problem: Problem) -> tuple[Any, ...]:
    """Return the properties of `problem` that the compiled kernels depend on."""
    dataset = problem.dataset
    return (
        dataset.device,
        type(problem.loss),
        _get_storage_dtype(dataset),
        dataset.target_dtype,
        problem.dtype,
        dataset.n_features,
        min(dataset.n_targets, MAX_THETA_COLUMNS),
        dataset.is_weighted,
        problem.intercept,
        problem.preconditioner is None,
        _has_penalty(problem, "l1"),
        _has_penalty(problem, "l2"),
    )


def check_kernel(
    kernels: ReferenceBackend, operation: Callable[..., list[ndarray]], problem: Problem, k: int, *options: Any
) -> None:
    """Run `operation`, one of the functions below, on `kernels` and on the reference, for k columns of θ.

    Raises:
        ArithmeticError: if the results differ by more than `TOLERANCE`.
    """
    synthetic = _make_synthetic_problem(problem, min(k, problem.dataset.n_targets), k)
    theta = np.random.default_rng(1).normal(size=(synthetic.n_params, k)) / synthetic.n_params
    actual_results = operation(kernels, synthetic, theta, *options)
    expected_results = operation(ReferenceBackend(), synthetic, theta, *options)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        error = np.abs(actual - expected).max()
        tolerance = TOLERANCE[problem.dtype] * np.abs(expected).max()
        if not error <= tolerance:
            raise ArithmeticError(f"the self-test has an error of {error:.2g}, with a tolerance of {tolerance:.2g}")


def sum_gradient(backend: ReferenceBackend, problem: Problem, theta: ndarray) -> list[ndarray]:
    """Return the loss and the gradient separately, because their magnitudes differ."""
    return np.split(backend.sum_gradient(problem, theta), [1])


def sum_losses(backend: ReferenceBackend, problem: Problem, theta: ndarray) -> list[ndarray]:
    """Return the losses of as many points as the columns of `theta` provide."""
    n_points = theta.shape[1] // problem.dataset.n_targets
    points = np.split(theta[:, : n_points * problem.dataset.n_targets], n_points, axis=1)
    return [backend.sum_losses(problem, np.stack(points))]


def sum_gram(backend: ReferenceBackend, problem: Problem, theta: ndarray) -> list[ndarray]:
    """Return the Gram matrix."""
    return [backend.sum_gram(problem)]


def sum_gram_with_targets(backend: ReferenceBackend, problem: Problem, theta: ndarray) -> list[ndarray]:
    """Return the Gram matrix of [Z, y]."""
    gram = backend.sum_gram_with_targets(problem)
    if gram is None:  # the reference has no such pass
        Z, y, weight = problem.build_dense_design(problem.dataset.read_rows(0, problem.dataset.n_local_samples))
        columns = torch.cat([Z, y], 1)
        gram = to_host(columns.T @ (columns if weight is None else columns * weight[:, None]))
    return [gram]


def sum_moments(backend: ReferenceBackend, problem: Problem, theta: ndarray) -> list[ndarray]:
    """Return the column moments."""
    return [backend.sum_moments(problem)]


def run_plan(backend: ReferenceBackend, problem: Problem, theta: ndarray, options: StepOptions) -> list[ndarray]:
    """Return the trajectory and the final state of a plan whose last batch is short."""
    rng = np.random.default_rng(2)
    dataset = problem.dataset
    assert dataset.in_memory_block is not None
    batch_size = options.batch_size
    n_batches = max(2, min(MAX_BATCHES, MAX_PLAN_VALUES // (batch_size * problem.n_params)))
    lr = RELATIVE_LR / (problem.n_params * problem.get_batch_scale(batch_size) * batch_size)
    row_indices = rng.integers(dataset.n_local_samples, size=(1, n_batches * batch_size - batch_size // 3))
    learning_rates = lr * rng.uniform(0.5, 1, (1, n_batches))
    lr_multipliers = rng.uniform(0.5, 1, theta.shape[1])
    plan = Plan(
        dataset.in_memory_block,
        torch.from_numpy(row_indices).to(dataset.device),
        batch_size,
        options.steps_per_batch,
        torch.from_numpy(learning_rates).to(dataset.device),
        lr_multipliers=torch.from_numpy(lr_multipliers).to(dataset.device) if options.has_lr_multipliers else None,
    )
    initial_theta = problem.to_tensor(0.1 * theta)
    state = Iterate(
        theta=initial_theta,
        velocity=-initial_theta,
        momentum=0.3 if options.has_momentum else 0.0,
        nesterov=options.nesterov,
        theta_sum=initial_theta.double() if options.has_averaging else None,
    )
    trajectory = backend.run_plan(problem, plan, state, np.array([1, plan.n_steps]))
    return [to_host(tensor) for tensor in (trajectory, state.theta, state.velocity, state.recorded)]


def _make_synthetic_problem(problem: Problem, n_targets: int, k: int) -> Problem:
    rng = np.random.default_rng(0)
    dataset = problem.dataset
    n_features = dataset.n_features
    n_samples = min(max(MIN_ROWS, MIN_VALUES // n_features), MAX_ROWS, MAX_VALUES // n_features) + 3

    X = torch.from_numpy(rng.normal(size=(n_samples, n_features))).to(dataset.device, _get_storage_dtype(dataset))
    if problem.loss.is_residual_based:
        y = rng.normal(size=(n_samples, n_targets))
    else:
        y = rng.uniform(*NON_RESIDUAL_TARGET_RANGE, (n_samples, n_targets))
    weight = rng.uniform(0.5, 1.5, n_samples)
    block = Block(
        HalfMatrix(X) if dataset.matrix_type is HalfMatrix else DenseMatrix(X),
        torch.from_numpy(y).to(dataset.device, dataset.target_dtype),
        torch.from_numpy(weight).to(dataset.device, dataset.target_dtype) if dataset.is_weighted else None,
    )

    preconditioner = None
    if problem.preconditioner is not None:
        preconditioner = Preconditioner(rng.uniform(-0.5, 0.5, n_features), rng.uniform(0.5, 1, n_features))
    strengths = rng.uniform(0, 0.1, (problem.intercept + n_features, k))
    penalty = ElasticNet(
        l1=strengths if _has_penalty(problem, "l1") else None,
        l2=strengths if _has_penalty(problem, "l2") else None,
    )
    return replace(
        problem,
        dataset=Dataset.from_block(block),
        weight_sum=float(n_samples),
        preconditioner=preconditioner,
        penalty=penalty,
    )


def _has_penalty(problem: Problem, name: str) -> bool:
    return getattr(problem.penalty, name, None) is not None


def _get_storage_dtype(dataset: Dataset) -> torch.dtype:
    """Return the dtype of X in memory, which differs from `dataset.dtype` for half precision."""
    if dataset.matrix_type is not HalfMatrix:
        return dataset.dtype
    X = dataset.read_rows(0, min(dataset.n_local_samples, 1)).X
    assert isinstance(X, HalfMatrix)
    return X.values.dtype
