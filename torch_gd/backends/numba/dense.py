"""The back end for dense matrices on the CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.numba import pass_loops, softmax_loops, step_loops
from torch_gd.backends.numba.formulas import make_loss_argument
from torch_gd.backends.numba.packing import (
    PackedLayout,
    convert_to_shifted_theta,
    get_target_and_weight,
    precondition_gradient,
)
from torch_gd.backends.numba.simd import HAS_AVX512
from torch_gd.backends.reference import (
    BatchGradient,
    ReferenceBackend,
    get_unsupported_loss_reason,
    get_unsupported_penalty_reason,
    iterate_steps,
)
from torch_gd.data.dataset import Block, split_range
from torch_gd.data.matrix import DenseMatrix, Matrix
from torch_gd.model.glm import Softmax
from torch_gd.model.plan import Plan, record_trajectory
from torch_gd.model.pointwise import PointwiseLoss
from torch_gd.model.problem import Iterate, Problem, stack_as_columns
from torch_gd.system.devices import CPU
from torch_gd.system.threads import get_thread_count, run_in_background

# Splitting a mini-batch across threads
MIN_VALUES_BY_CHUNK_COUNT = {1: 0, 2: 20_000, 4: 160_000, 16: 1_280_000}  # amortizes the synchronization
MIN_PARALLEL_BATCH_SIZE = 16
ROW_OVERHEAD_VALUES = 16  # the fixed cost of a row, in units of one value

# From both of these sizes, a softmax step uses matrix products instead of the kernel. The sizes are estimates.
MIN_SOFTMAX_MATMUL_BATCH_SIZE = 512
MIN_SOFTMAX_MATMUL_PARAMS = 2000

# Passes for many columns of θ use BLAS matrix products instead of the kernels.
MIN_BLAS_GRADIENT_COLUMNS = 9
MIN_BLAS_LOSS_COLUMNS = 32
MIN_BLAS_MULTIPLICATIONS = 2**18
BLAS_TILE_VALUES = 2**19  # of X per product, which amortizes the accumulation of its result
CACHED_TILE_VALUES = 2**17  # with few columns of θ, a tile that stays in the cache is faster

# The Gram matrix
MAX_GRAM_KERNEL_WIDTH = 384 if HAS_AVX512 else 160  # BLAS is faster only on wider rows
GRAM_BLAS_TILE_ROWS = 2048  # amortizes the accumulation of a d × d matrix
GRAM_KERNEL_TILE_ROWS = 128  # a tile stays in the cache
GRAM_PARTIAL_SUM_ROWS = 8192  # bounds the rounding error in float32


class NumbaDenseBackend(ReferenceBackend):
    """Each pass reads X once, and all steps of a plan run in one kernel call."""

    name = "numba"
    description = "compiled kernels for dense matrices"
    step_seconds = 1.5e-8
    value_seconds = 3e-10
    matrix_type: type[Matrix] = DenseMatrix

    def __init__(self, max_gram_kernel_width: int = MAX_GRAM_KERNEL_WIDTH) -> None:
        self.max_gram_kernel_width = max_gram_kernel_width

    def get_unsupported_reason(self, problem: Problem, steps: bool) -> str | None:
        dataset = problem.dataset
        if dataset.device != CPU:
            return f"it needs device=cpu, but got device={dataset.device}"
        if dataset.matrix_type is not self.matrix_type:
            return f"it needs a {self.matrix_type.__name__}, but X is a {dataset.matrix_type.__name__}"
        if steps and dataset.shard.is_distributed and self.matrix_type is not DenseMatrix:
            return "each step needs an all-reduce"
        if steps and problem.preconditioner and problem.preconditioner.whitening_matrix is not None:
            return "each step would have to whiten its rows"
        if steps and (reason := get_unsupported_penalty_reason(problem)):
            return reason
        return None if type(problem.loss) is Softmax else get_unsupported_loss_reason(problem)

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
        layout, is_softmax = PackedLayout(problem), problem.loss.couples_columns
        is_large_batch = plan.batch_size >= MIN_SOFTMAX_MATMUL_BATCH_SIZE
        if is_softmax and (
            plan.is_distributed or (is_large_batch and state.theta.numel() >= MIN_SOFTMAX_MATMUL_PARAMS)
        ):
            return super().run_plan(problem, plan, state, record_at)
        if plan.is_distributed:  # each step needs an all-reduce, so only the local gradient is compiled
            steps = iterate_steps(problem, plan, state, partial(_make_batch_gradient, layout))
            return record_trajectory(steps, record_at, lambda: state.recorded)

        n_columns = state.theta.shape[1]
        l1, l2 = (
            layout.pack_theta(None if strength is None else np.broadcast_to(strength, state.theta.shape))
            for strength in (getattr(problem.penalty, "l1", None), getattr(problem.penalty, "l2", None))
        )
        packed = step_loops.StateArrays(
            theta=layout.pack_theta(state.theta.numpy()),
            velocity=layout.pack_theta(state.velocity.numpy() if state.momentum else None),
            theta_sum=layout.pack_theta(None if state.theta_sum is None else state.theta_sum.numpy(), np.float64),
            l1=l1,
            l2=l2,
            momentum=layout.dtype(state.momentum),
            nesterov=state.nesterov,
        )
        recording = step_loops.Recording(record_at, np.empty((len(record_at), n_columns, layout.width)))
        arguments = (
            step_loops.DenseArrays(*_get_arrays(plan.block), layout.shift, layout.scale),
            step_loops.convert_plan(problem, plan, layout.dtype),
            packed,
            recording,
        )
        lr_multipliers = np.ones(n_columns) if plan.lr_multipliers is None else plan.lr_multipliers.numpy()
        if is_softmax:
            buffers = layout.allocate_zeros(n_columns), layout.allocate_zeros(1), np.zeros(n_columns, layout.dtype)
            softmax_loops.run_dense_steps(*arguments, *buffers)
        elif plan.batch_size > 1:
            loss = make_loss_argument(problem.loss, layout.dtype)
            _run_thread_group((loss, *arguments, lr_multipliers), layout, plan.batch_size, n_columns)
        else:
            loss = make_loss_argument(problem.loss, layout.dtype)
            step_loops.run_sgd_steps(loss, *arguments, lr_multipliers, layout.allocate_zeros(1))

        state.theta = torch.from_numpy(layout.unpack_theta(packed.theta))
        if state.momentum:
            state.velocity = torch.from_numpy(layout.unpack_theta(packed.velocity))
        if state.theta_sum is not None:
            state.theta_sum = torch.from_numpy(layout.unpack_theta(packed.theta_sum))
        return torch.from_numpy(layout.unpack_theta(recording.thetas))

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        layout = PackedLayout(problem)
        loss = make_loss_argument(problem.loss, layout.dtype)
        n_columns = theta.shape[1]
        packed = layout.pack_theta(convert_to_shifted_theta(problem, theta), row_count=(n_columns + 3) // 4 * 4)

        # Each of these returns the shape (n_columns, width + 1): the packed gradient, and then the loss.
        def sum_one_column(block: Block) -> ndarray:
            sums = np.zeros((1, layout.width + 1))
            buffers = layout.allocate_zeros(2)
            sums[0, -1] = pass_loops.sum_gradient(loss, _get_arrays(block), layout.shift, packed[0], sums[0], *buffers)
            return sums

        def sum_groups_of_four(block: Block) -> ndarray:
            sums = np.zeros((len(packed), layout.width + 1))
            buffers = layout.allocate_zeros(4), np.empty((4, pass_loops.GRADIENT_TILE_ROWS), layout.dtype)
            data = _get_arrays(block)
            for k in range(0, n_columns, 4):
                pass_loops.sum_gradient_x4(loss, data, k, layout.shift, packed[k : k + 4], sums[k : k + 4], *buffers)
            return sums[:n_columns]

        def sum_classes(block: Block) -> ndarray:
            sums = np.zeros((n_columns, layout.width + 1))
            tile = np.empty((len(packed), pass_loops.GRADIENT_TILE_ROWS), layout.dtype)
            buffers = layout.allocate_zeros(len(packed)), tile, np.empty(n_columns, layout.dtype)
            softmax_loops.sum_dense_gradient(_get_arrays(block), layout.shift, packed, sums, *buffers)
            return sums

        def sum_with_blas(block: Block) -> ndarray:
            sums = np.zeros((n_columns, layout.width + 1))
            loss_sums = np.zeros(n_columns)
            for Z, derivatives in _iterate_tile_derivatives(block, layout, problem.loss, packed[:n_columns], loss_sums):
                sums[:, : layout.n_params] += derivatives.T @ Z
            sums[:, -1] = loss_sums
            return sums

        if n_columns == 1:
            sums = reduce_chunks(problem, sum_one_column)
        elif n_columns < MIN_BLAS_GRADIENT_COLUMNS:
            sums = reduce_chunks(problem, sum_classes if problem.loss.couples_columns else sum_groups_of_four)
        else:
            sums = reduce_chunks(problem, sum_with_blas)
        return np.concatenate([sums[None, :, -1], precondition_gradient(problem, layout.unpack_theta(sums))])

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        layout = PackedLayout(problem)
        loss = make_loss_argument(problem.loss, layout.dtype)
        packed = layout.pack_theta(convert_to_shifted_theta(problem, stack_as_columns(thetas)))

        def sum_chunk(block: Block) -> ndarray:
            sums = np.zeros(len(packed))
            is_small = len(packed) < MIN_BLAS_LOSS_COLUMNS or len(block.X) * packed.size < MIN_BLAS_MULTIPLICATIONS
            if is_small and not problem.loss.couples_columns:
                predictions = np.empty((len(packed), pass_loops.LOSS_TILE_ROWS), layout.dtype)
                pass_loops.sum_losses(loss, _get_arrays(block), layout.shift, packed, sums, predictions)
            else:
                for _ in _iterate_tile_derivatives(block, layout, problem.loss, packed, sums):
                    pass
            return sums

        return reduce_chunks(problem, sum_chunk).reshape(len(thetas), -1)

    def sum_gram(self, problem: Problem) -> ndarray:
        return self._sum_gram(problem, n_targets=0)

    def sum_gram_with_targets(self, problem: Problem) -> ndarray | None:
        return self._sum_gram(problem, problem.dataset.n_targets)

    def _sum_gram(self, problem: Problem, n_targets: int) -> ndarray:
        """Return the Gram matrix of the design with the first `n_targets` columns of y appended."""
        layout = PackedLayout(problem, extra_columns=n_targets)
        preconditioner = problem.preconditioner
        whitener = preconditioner if preconditioner and preconditioner.whitening_matrix is not None else None
        n_features, n_params = layout.n_features, layout.n_params

        def sum_with_kernel(block: Block) -> ndarray:
            gram = np.zeros((layout.width, layout.width))
            buffer = layout.allocate_zeros(min(len(block.X), GRAM_KERNEL_TILE_ROWS) or 1)
            for data in _iterate_tiles(block, GRAM_PARTIAL_SUM_ROWS):
                partial_sums = layout.allocate_zeros(layout.width)
                pass_loops.sum_gram(data, n_params, n_targets, layout.shift, layout.scale, buffer, partial_sums)
                gram += partial_sums
            return gram

        def sum_with_blas(block: Block) -> ndarray:
            gram = np.zeros((problem.n_params + n_targets, problem.n_params + n_targets))
            buffer = layout.allocate_zeros(min(len(block.X), GRAM_BLAS_TILE_ROWS) or 1)
            for X, y, weight in _iterate_tiles(block, GRAM_BLAS_TILE_ROWS):
                pass_loops.standardize_rows(X, weight, layout.shift, layout.scale, buffer)
                pass_loops.write_targets(y, weight, n_params, n_targets, buffer)
                Z = buffer[: len(X), : n_params + n_targets]
                if whitener:
                    Z = np.concatenate([Z[:, n_features:], whitener.whiten_rows(Z[:, :n_features])], axis=1)
                gram += Z.T @ Z
            return gram

        if whitener:
            return reduce_chunks(problem, sum_with_blas)
        # The packed index of the intercept, of each feature and of each target.
        order = np.array([*range(n_features, n_params), *range(n_features), *range(n_params, n_params + n_targets)])
        if layout.width > self.max_gram_kernel_width:
            return reduce_chunks(problem, sum_with_blas)[np.ix_(order, order)]
        upper_triangle = reduce_chunks(problem, sum_with_kernel)
        return upper_triangle[np.minimum(order, order[:, None]), np.maximum(order, order[:, None])]

    def sum_moments(self, problem: Problem) -> ndarray:
        return reduce_chunks(problem, partial(_sum_chunk_moments, PackedLayout(problem)))[:2]

    def sum_moments_with_target(self, problem: Problem) -> ndarray | None:
        if problem.dataset.n_targets > 1 or self.matrix_type is not DenseMatrix:
            return None
        feature_layout = PackedLayout(problem)
        target_problem = replace(problem, dataset=replace(problem.dataset, n_features=1), preconditioner=None)
        target_layout = PackedLayout(target_problem)

        def sum_chunk(block: Block) -> ndarray:
            feature_sums = _sum_chunk_moments(feature_layout, block)
            target_sums = _sum_chunk_moments(target_layout, block._replace(X=DenseMatrix(block.y)))
            return np.concatenate([feature_sums, target_sums], axis=1)

        return reduce_chunks(problem, sum_chunk)

    def transform_features(self, problem: Problem, X: Matrix) -> Tensor:
        layout = PackedLayout(problem)
        values = X.to_dense().numpy()
        packed = layout.allocate_zeros(len(values))
        pass_loops.standardize_rows(values, np.empty(0, values.dtype), layout.shift, layout.scale, packed)
        Z = packed[:, : layout.n_features]
        return torch.from_numpy(problem.preconditioner.whiten_rows(Z) if problem.preconditioner else Z)


def reduce_chunks(problem: Problem, sum_chunk: Callable[[Block], ndarray]) -> ndarray:
    """Sum `sum_chunk` over the dataset on all threads. In-memory chunks are views, so they can be large."""
    return problem.dataset.reduce_chunks(sum_chunk, max_io_blocks=64 if problem.dataset.in_memory_block else 8)


def _get_arrays(block: Block) -> pass_loops.PassData:
    return block.X.to_dense().numpy(), *get_target_and_weight(block)


def _sum_chunk_moments(layout: PackedLayout, block: Block) -> ndarray:
    sums = layout.allocate_zeros(3)
    pass_loops.sum_moments(_get_arrays(block), layout.shift, layout.scale, sums)
    return sums[:, : layout.n_features].astype(np.float64)


def _iterate_tiles(block: Block, tile_rows: int) -> Iterator[pass_loops.PassData]:
    """Yield the dense X, y and the weights of each `tile_rows` rows."""
    return (_get_arrays(block.slice_rows(*row_range)) for row_range in split_range(len(block.X), tile_rows))


def _iterate_tile_derivatives(
    block: Block, layout: PackedLayout, loss: PointwiseLoss, thetas: ndarray, loss_sums: ndarray
) -> Iterator[tuple[ndarray, ndarray]]:
    """Yield Z and w·loss′ of each tile of rows, for many packed `thetas`. Adds Σ w·loss to `loss_sums`."""
    X, y, weight = _get_arrays(block)
    tile_rows = max(64, BLAS_TILE_VALUES // max(layout.width, len(thetas)))
    tile_rows = min(tile_rows, max(CACHED_TILE_VALUES // layout.width, 8 * len(thetas)))
    buffer = layout.allocate_zeros(min(len(X), tile_rows) or 1)
    target_buffer = np.empty(len(thetas), layout.dtype)
    unit_scale = np.ones(layout.width, layout.dtype)
    theta_columns = np.ascontiguousarray(thetas[:, : layout.n_params].T)
    for start, stop in split_range(len(X), tile_rows):
        pass_loops.standardize_rows(X[start:stop], weight[:0], layout.shift, unit_scale, buffer)
        Z = buffer[: stop - start, : layout.n_params]
        values = Z @ theta_columns
        arguments = values, y[start:stop], weight[start:stop], loss_sums
        if isinstance(loss, Softmax):
            softmax_loops.differentiate_predictions(*arguments, loss.n_classes)
        else:
            pass_loops.differentiate_predictions(make_loss_argument(loss, layout.dtype), *arguments, target_buffer)
        yield Z, values


def _make_batch_gradient(layout: PackedLayout, problem: Problem, block: Block, row_indices: Tensor) -> BatchGradient:
    """Return a compiled `reference.make_batch_gradient`, which gives None for the residuals."""
    loss = make_loss_argument(problem.loss, layout.dtype)
    data = step_loops.DenseArrays(*_get_arrays(block), layout.shift, layout.scale)
    indices = row_indices.numpy()

    def compute_gradient(theta: Tensor) -> tuple[None, Tensor]:
        packed = layout.pack_theta(theta.numpy())
        sums = layout.allocate_zeros(len(packed))
        step_loops.compute_batch_gradient(loss, data, indices, (0, len(indices)), (0, 0), packed, layout.dtype(1), sums)
        return None, torch.from_numpy(layout.unpack_theta(sums))

    return compute_gradient


def _run_thread_group(arguments: tuple[Any, ...], layout: PackedLayout, batch_size: int, n_columns: int) -> None:
    """Call `run_minibatch_steps` with `arguments` on as many threads as `batch_size` can use."""
    chunk_count = 1
    if batch_size >= MIN_PARALLEL_BATCH_SIZE:
        batch_values = batch_size * (layout.width + ROW_OVERHEAD_VALUES)
        chunk_count = max(count for count, minimum in MIN_VALUES_BY_CHUNK_COUNT.items() if batch_values >= minimum)
    thread_count = min(chunk_count, get_thread_count())
    gradients = layout.allocate_zeros(chunk_count * n_columns).reshape(chunk_count, n_columns, -1)
    counters = np.zeros((2 * chunk_count + 1) * step_loops.COUNTER_STRIDE, np.int64)

    def run_worker(index: int) -> None:
        first_chunk = chunk_count * index // thread_count
        stop_chunk = chunk_count * (index + 1) // thread_count
        step_loops.run_minibatch_steps(*arguments, step_loops.ThreadGroup(gradients, counters, first_chunk, stop_chunk))

    try:
        for index in range(1, thread_count):
            run_in_background(run_worker, index)
        run_worker(0)
    finally:  # release the remaining workers, also after an interrupt: no claim succeeds, and no wait blocks
        counters[step_loops.COUNTER_STRIDE :: 2 * step_loops.COUNTER_STRIDE] = -1
        counters[0] = np.iinfo(np.int64).max
