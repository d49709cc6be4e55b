"""The reference back end: gradient descent in eager PyTorch. Every other back end must reproduce its results.

Z is the preconditioned design matrix with its column of ones, z is one of its rows, w is that row's sample weight,
and loss′ is the loss's derivative by the prediction. θ has shape (n_params, k).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block, get_io_block_rows, split_range
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.model.elementwise import is_portable
from torch_gd.model.penalties import ElasticNet, Penalty
from torch_gd.model.plan import Plan, record_trajectory
from torch_gd.model.problem import Iterate, Problem

BatchGradient = Callable[[Tensor], tuple[Any, Tensor]]  # from θ to one batch's residuals and its Σ w·loss′·z
MAX_LOSS_COLUMNS = 16  # columns of θ per matrix product; the predictions of more would use more memory than X


class Step(NamedTuple):
    """The inputs and the gradient of one step."""

    row_indices: Tensor
    lr: Tensor
    residuals: Tensor
    gradient: Tensor


def apply_update(
    state: Iterate, gradient: Tensor, lr: Any, penalty: Penalty | None = None, penalty_scale: Any = 1.0
) -> None:
    """Apply θ ← θ − lr·gradient with momentum as in `torch.optim.SGD`, and then the proximal step of `penalty`."""
    if state.momentum:
        state.velocity = state.momentum * state.velocity + gradient
        gradient = gradient + state.momentum * state.velocity if state.nesterov else state.velocity
    state.theta = state.theta - lr * gradient
    if penalty and not penalty.is_smooth:
        state.theta = penalty.prox(state.theta, lr * penalty_scale)
    if state.theta_sum is not None:
        state.theta_sum = state.theta_sum + state.theta


def make_batch_gradient(problem: Problem, block: Block, row_indices: Tensor) -> BatchGradient:
    """Return the `BatchGradient` of these rows of `block`."""
    # For a few dense rows, materializing Z is faster than applying it as an operator.
    build_design: Callable[[Block], Any] = (
        problem.build_dense_design if problem.dataset.matrix_type is DenseMatrix else problem.build_design
    )
    Z, y, weight = build_design(block.take_rows(row_indices))

    def compute_gradient(theta: Tensor) -> tuple[Tensor, Tensor]:
        prediction = Z @ theta
        return prediction - y, Z.T @ problem.loss.compute_weighted_derivatives(prediction, y, weight)

    return compute_gradient


def iterate_steps(
    problem: Problem, plan: Plan, state: Iterate, make_gradient: Callable[..., BatchGradient] = make_batch_gradient
) -> Iterator[Step]:
    """Apply the plan's steps to `state`, and yield after each."""
    penalty = problem.device_penalty
    learning_rates = plan.learning_rates.flatten()
    if plan.lr_multipliers is not None:
        learning_rates = (learning_rates[:, None] * plan.lr_multipliers).to(problem.dtype)
    for (row_indices, batch_size), lr in zip(plan.iterate_batches(), learning_rates, strict=True):
        compute_gradient = make_gradient(problem, plan.block, row_indices)
        penalty_scale = problem.get_penalty_scale(batch_size)
        for _ in range(plan.steps_per_batch):
            residuals, gradient_sum = compute_gradient(state.theta)
            gradient = problem.dataset.shard.all_reduce(gradient_sum * problem.get_batch_scale(batch_size))
            if penalty and penalty.decay is not None:
                gradient = gradient + penalty_scale * penalty.decay * state.theta
            apply_update(state, gradient, lr, penalty, penalty_scale)
            yield Step(row_indices, lr, residuals, gradient)


class ReferenceBackend:
    """The interface of a back end, and an implementation that supports every problem on every device.

    A faster back end overrides `get_unsupported_reason` and the methods that it accelerates. The `sum_*` methods
    return float64 sums over the rows of all processes, without the loss's scale and without the penalty.
    """

    name = "plain"
    description = "eager PyTorch operations"
    # Cost estimates, which determine the length of a plan and affect no result.
    step_seconds = 1e-4  # per step
    value_seconds = 2e-9  # per value of X in a step

    def get_unsupported_reason(self, problem: Problem, steps: bool) -> str | None:
        """Return why this back end cannot run the problem's steps (if `steps`) or its passes; None if it can."""
        return None

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
        """Apply the plan's steps to `state`. Return the stack of `state.recorded` after each step in `record_at`."""
        return record_trajectory(iterate_steps(problem, plan, state), record_at, lambda: state.recorded)

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        """Return the shape (1 + n_params, k): Σ w·loss in row 0, followed by Σ w·loss′·z."""
        device_theta = problem.to_tensor(theta)

        def sum_chunk(block: Block) -> Tensor:
            Z, y, weight = problem.build_design(block)
            prediction = Z @ device_theta
            loss_sum = problem.loss.sum_values(prediction, y, weight)
            gradient = Z.T @ problem.loss.compute_weighted_derivatives(prediction, y, weight)
            return torch.cat([loss_sum[None], gradient]).double()

        # Chunks that need no copy can be large, which saves most kernel launches on a GPU.
        dataset = problem.dataset
        needs_copy = dataset.in_memory_block is None or problem.preconditioner or problem.dtype != dataset.dtype
        return dataset.reduce_chunks(sum_chunk, parallel=False, max_io_blocks=8 if needs_copy else 64)

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        """Return Σ w·loss, of shape (n_points, k), for `thetas` of shape (n_points, n_params, k)."""
        groups = problem.to_tensor(thetas).split(max(1, MAX_LOSS_COLUMNS // thetas.shape[2]))

        def sum_chunk(block: Block) -> Tensor:
            Z, y, weight = problem.build_design(block)
            sums = []
            for group in groups:
                predictions = (Z @ torch.cat(list(group), 1)).unflatten(1, (len(group), -1))
                targets = y[:, None].expand_as(predictions)
                sums.append(problem.loss.sum_values(predictions.flatten(1), targets.flatten(1), weight))
            return torch.cat(sums).double()

        return problem.dataset.reduce_chunks(sum_chunk, parallel=False).reshape(len(thetas), -1)

    def sum_gram(self, problem: Problem) -> ndarray:
        """Return Σ w·zzᵀ, of shape (n_params, n_params)."""
        tile_rows = 8 * get_io_block_rows(problem.dataset.n_features, problem.dataset.device)

        def sum_chunk(block: Block) -> Tensor:
            gram = torch.zeros(problem.n_params, problem.n_params, dtype=torch.float64, device=block.y.device)
            for row_range in split_range(len(block.y), tile_rows):
                Z, _, weight = problem.build_dense_design(block.slice_rows(*row_range))
                gram += Z.T @ (Z if weight is None else Z * weight[:, None])
            return gram

        return problem.dataset.reduce_chunks(sum_chunk, parallel=False)

    def sum_gram_with_targets(self, problem: Problem) -> ndarray | None:
        """Return `sum_gram` of [Z, y] for a preconditioner without whitening; None unless that saves a pass."""
        return None

    def sum_moments(self, problem: Problem) -> ndarray:
        """Return Σwz and Σwz², of shape (2, n_features), for a preconditioner without whitening."""
        preconditioner = problem.device_preconditioner
        assert preconditioner is not None

        def sum_chunk(block: Block) -> Tensor:
            X, _, weight = problem.cast_block(block)
            return X.sum_moments(preconditioner.shift, preconditioner.scale, weight).double()

        return problem.dataset.reduce_chunks(sum_chunk, parallel=False)

    def sum_moments_with_target(self, problem: Problem) -> ndarray | None:
        """Return Σwz, Σwz² and Σwzy with the single target y as the last z; None unless that saves a pass."""
        return None

    def transform_features(self, problem: Problem, X: Matrix) -> Tensor:
        """Return the preconditioned X as a dense tensor in the problem's dtype, without the column of ones."""
        values = X.to(problem.dtype, X.device).to_dense()
        return problem.device_preconditioner.transform_features(values) if problem.device_preconditioner else values


def get_unsupported_penalty_reason(problem: Problem) -> str | None:
    """Return why a compiled kernel cannot apply the problem's penalty; None if it can."""
    if problem.penalty is None or type(problem.penalty) is ElasticNet:
        return None
    return "it supports only the penalties l1 and l2"


def get_unsupported_loss_reason(problem: Problem) -> str | None:
    """Return why the loss's formulas cannot be compiled; None if they can."""
    if problem.loss.couples_columns:
        return "softmax couples the columns of θ, so it uses matrix products"
    if is_portable(problem.loss.value) and is_portable(problem.loss.derivative):
        return None
    return "the loss uses more than arithmetic and the functions of torch_gd.model.elementwise"
