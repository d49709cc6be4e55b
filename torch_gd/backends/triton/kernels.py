"""The kernels behind the back-end interface, without a self-test or a fallback."""

from collections.abc import Callable
from functools import partial

import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.reference import ReferenceBackend
from torch_gd.backends.triton import launch, moments, steps
from torch_gd.backends.triton.gradient import GradientReduction
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.backends.triton.tiles import KernelData
from torch_gd.data.dataset import Block
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem, stack_as_columns
from torch_gd.system.devices import to_host


class TritonKernels(ReferenceBackend):
    """Requires dense data and a compilable loss. Only `sum_gradient` and `sum_losses` apply a whitening matrix."""

    def __init__(self, limits: TileLimits) -> None:
        self.limits = limits

    def supports_device(self, device: torch.device) -> bool:
        """Return whether the kernels accept tensors on `device`."""
        return device.type == "cuda" or launch.is_interpreter_enabled()

    def get_max_loop_batch_size(self, problem: Problem) -> int:
        """Return the largest batch size for which a plan takes one launch."""
        return steps.get_max_loop_batch_size(problem, self.limits)

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
        if plan.batch_size <= self.get_max_loop_batch_size(problem):
            return steps.run_step_loop(problem, plan, state, record_at, self.limits)
        return steps.run_large_batches(problem, plan, state, record_at, self.limits)

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        unscaled_theta = _unscale_theta(problem, theta)
        preconditioner = problem.device_preconditioner
        first_feature = 1 + problem.intercept  # after the loss and the intercept's gradient

        def reduce_block(block: Block) -> Tensor:
            sums = self._sum_block(problem, block, unscaled_theta, with_gradient=True)
            if preconditioner is None:
                return sums
            gradient = preconditioner.transform_gradient(sums[first_feature:].to(problem.dtype))
            return torch.cat([sums[:first_feature], gradient])

        return _reduce_dataset(problem, reduce_block)

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        columns = _unscale_theta(problem, stack_as_columns(thetas))
        sums = _reduce_dataset(problem, lambda block: self._sum_block(problem, block, columns, with_gradient=False)[0])
        return sums.reshape(len(thetas), -1)

    def sum_gram(self, problem: Problem) -> ndarray:
        return _reduce_dataset(problem, lambda block: moments.sum_block_gram(problem, block, self.limits))

    def sum_gram_with_targets(self, problem: Problem) -> ndarray:
        return _reduce_dataset(problem, partial(moments.sum_block_gram, problem, limits=self.limits, with_targets=True))

    def can_append_targets(self, problem: Problem) -> bool:
        """Return whether `sum_gram_with_targets` costs about as much as `sum_gram`."""
        return moments.can_append_targets(problem)

    def sum_moments(self, problem: Problem) -> ndarray:
        return _reduce_dataset(problem, lambda block: moments.sum_block_moments(problem, block, self.limits))

    def _sum_block(self, problem: Problem, block: Block, unscaled_theta: Tensor, with_gradient: bool) -> Tensor:
        """Return the loss in row 0 and, `with_gradient`, the gradient with respect to `unscaled_theta` below it."""
        data = KernelData.from_block(problem, block)._replace(scale=None)
        reduction = GradientReduction(problem, data, len(block.y), unscaled_theta.shape[1], self.limits, with_gradient)
        return reduction.compute_partial_sums(unscaled_theta).sum(0).T.contiguous()


def _unscale_theta(problem: Problem, theta: ndarray) -> Tensor:
    """Return the coefficients of X − shift, so that the scale and the whitening matrix are not applied per row."""
    tensor = problem.to_tensor(theta)
    if problem.device_preconditioner is None:
        return tensor
    first_feature = int(problem.intercept)
    coefficients = problem.device_preconditioner.to_coefficients(tensor[first_feature:])
    return torch.cat([tensor[:first_feature], coefficients]).contiguous()


def _reduce_dataset(problem: Problem, reduce_block: Callable[[Block], Tensor]) -> ndarray:
    """Sum `reduce_block` over all rows. No kernel copies X, so an in-memory dataset is not split into chunks."""
    dataset = problem.dataset
    if dataset.in_memory_block is None:
        return dataset.reduce_chunks(reduce_block, parallel=False)
    return to_host(dataset.shard.all_reduce(reduce_block(dataset.in_memory_block)))
