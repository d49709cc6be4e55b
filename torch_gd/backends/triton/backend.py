"""The back end for dense data on a GPU. It self-tests each kernel before use, and falls back to torch operations."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends import scan
from torch_gd.backends.reference import ReferenceBackend, get_unsupported_loss_reason, get_unsupported_penalty_reason
from torch_gd.backends.triton import self_test
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.errors import warn
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem

if TYPE_CHECKING:
    from torch_gd.backends.triton.kernels import TritonKernels

LOOP_VALUE_SECONDS = 1e-10  # estimated time per value of X on the one multiprocessor that runs the step loop


class TritonBackend(ReferenceBackend):
    """Reads X once per pass, and takes the steps of a plan in one launch."""

    name = "triton"
    description = "GPU kernels for dense data"
    step_seconds = 1.5e-7  # estimated from the latency of a step's reductions
    value_seconds = 1e-11

    def __init__(self, limits: TileLimits | None = None) -> None:
        self.limits = limits or TileLimits()
        self._verified: set[tuple[Any, ...]] = set()
        self._failures: dict[tuple[torch.device, type], str] = {}  # by device and loss class

    def get_unsupported_reason(self, problem: Problem, steps: bool) -> str | None:
        dataset = problem.dataset
        if problem.kernel == "auto" and dataset.device.type != "cuda":
            return "the data is not on a GPU"
        if dataset.matrix_type not in DENSE_MATRIX_TYPES:
            return "X is not dense"
        if steps and dataset.shard.is_distributed:
            return "each step needs an all-reduce"
        if steps and _has_whitening_matrix(problem):
            return "each step would have to whiten its rows"
        if steps and (reason := get_unsupported_penalty_reason(problem)):
            return reason
        if reason := get_unsupported_loss_reason(problem):
            return reason
        if self._kernels is None:
            return "Triton cannot be imported"
        if not self._kernels.supports_device(dataset.device):
            return f"device={dataset.device} needs TRITON_INTERPRET=1 in the environment before Triton is imported"
        return self._failures.get(_get_failure_key(problem))

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
        fallback: ReferenceBackend = scan.ScanBackend()
        if fallback.get_unsupported_reason(problem, steps=True):
            fallback = ReferenceBackend()
        elif problem.kernel == "auto" and self._is_scan_faster(problem, plan, state, len(record_at)):
            return fallback.run_plan(problem, plan, state, record_at)

        assert self._kernels is not None
        # Larger values than these bounds run the same compiled kernels.
        options = self_test.StepOptions(
            batch_size=min(plan.batch_size, self._kernels.get_max_loop_batch_size(problem) + 2),
            steps_per_batch=min(plan.steps_per_batch, 2),
            has_momentum=bool(state.momentum),
            nesterov=state.nesterov,
            has_averaging=state.theta_sum is not None,
            has_lr_multipliers=plan.lr_multipliers is not None,
        )
        is_verified = self._verify_kernel(self_test.run_plan, problem, state.theta.shape[1], options)
        return (self._kernels if is_verified else fallback).run_plan(problem, plan, state, record_at)

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        return self._select_for_pass(self_test.sum_gradient, problem, theta.shape[1]).sum_gradient(problem, theta)

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        k = len(thetas) * thetas.shape[2]
        return self._select_for_pass(self_test.sum_losses, problem, k).sum_losses(problem, thetas)

    def sum_gram(self, problem: Problem) -> ndarray:
        if _has_whitening_matrix(problem):  # whitening the sums instead of the rows would lose precision
            return super().sum_gram(problem)
        return self._select_for_pass(self_test.sum_gram, problem).sum_gram(problem)

    def sum_gram_with_targets(self, problem: Problem) -> ndarray | None:
        assert self._kernels is not None
        if _has_whitening_matrix(problem) or not self._kernels.can_append_targets(problem):
            return None
        backend = self._select_for_pass(self_test.sum_gram_with_targets, problem, problem.dataset.n_targets)
        return backend.sum_gram_with_targets(problem)

    def sum_moments(self, problem: Problem) -> ndarray:
        return self._select_for_pass(self_test.sum_moments, problem).sum_moments(problem)

    @cached_property
    def _kernels(self) -> "TritonKernels | None":
        """The kernels, imported on first use because that is slow. None, with one notice, if the import fails."""
        try:
            from torch_gd.backends.triton.kernels import TritonKernels
        except Exception as error:  # a broken or outdated installation raises more than ImportError
            _warn_of_fallback(f"Triton cannot be imported ({_format_root_cause(error)}). To get it: pip install triton")
            return None
        return TritonKernels(self.limits)

    def _is_scan_faster(self, problem: Problem, plan: Plan, state: Iterate, n_records: int) -> bool:
        loop_seconds = plan.n_steps * (self.step_seconds + plan.batch_size * problem.n_params * LOOP_VALUE_SECONDS)
        return scan.estimate_gpu_seconds(problem, plan, state, n_records) < loop_seconds

    def _select_for_pass(self, operation: Callable[..., Any], problem: Problem, k: int = 1) -> ReferenceBackend:
        """Return the kernels if they pass the self-test of `operation`, and otherwise the reference back end."""
        assert self._kernels is not None
        return self._kernels if self._verify_kernel(operation, problem, k) else ReferenceBackend()

    def _verify_kernel(self, operation: Callable[..., Any], problem: Problem, k: int, *options: Any) -> bool:
        """Return whether the kernel compiles and matches the reference back end, testing each specialization once.

        A failure issues one notice, and disables all kernels for this loss class on this device.
        """
        if _get_failure_key(problem) in self._failures:
            return False
        if operation is not self_test.sum_gram_with_targets:  # which is compiled for each number of targets
            k = min(k, self_test.MAX_THETA_COLUMNS)
        key = (operation, k, options, self_test.get_specialization_key(problem))
        if key in self._verified:
            return True
        assert self._kernels is not None
        try:
            self_test.check_kernel(self._kernels, operation, problem, k, *options)
        except torch.OutOfMemoryError:  # not a fault of the kernel
            raise
        except Exception as error:  # the compiler, its subprocesses and the driver have no common exception class
            reason = f"the kernel for {operation.__name__} failed: {_format_root_cause(error)}"
            self._failures[_get_failure_key(problem)] = reason
            _warn_of_fallback(f"With {type(problem.loss).__name__} on {problem.dataset.device}, {reason}")
            return False
        self._verified.add(key)
        return True


def _get_failure_key(problem: Problem) -> tuple[torch.device, type]:
    return problem.dataset.device, type(problem.loss)


def _has_whitening_matrix(problem: Problem) -> bool:
    return problem.preconditioner is not None and problem.preconditioner.whitening_matrix is not None


def _format_root_cause(error: BaseException) -> str:
    """Return the class and the last line of the root cause. The lines before it quote source code."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"


def _warn_of_fallback(cause: str) -> None:
    warn(f"{cause}. Torch operations run in place of the GPU kernels, which is slower.")
