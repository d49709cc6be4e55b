"""The back end for sparse matrices on the CPU."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.numba import softmax_loops, sparse_loops
from torch_gd.backends.numba.dense import NumbaDenseBackend, reduce_chunks
from torch_gd.backends.numba.formulas import make_loss_argument
from torch_gd.backends.numba.packing import convert_to_shifted_theta, get_target_and_weight, precondition_gradient
from torch_gd.backends.numba.simd import LANES
from torch_gd.backends.numba.sparse_gram import sum_sparse_gram
from torch_gd.backends.numba.sparse_loops import PendingUpdates, SparseArrays
from torch_gd.backends.numba.step_loops import PlanArrays, Recording, StateArrays, convert_plan
from torch_gd.backends.reference import ReferenceBackend
from torch_gd.data.dataset import Block
from torch_gd.data.sparse import SparseMatrix, add_implicit_zeros
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem, stack_as_columns
from torch_gd.system.devices import NUMPY_DTYPES

MIN_VECTORIZED_LOSS_COLUMNS = 3  # from this many columns of θ, their losses share each read of X

# Limits of the lazy steps
MAX_L2_GROUPS = 64  # distinct l2 strengths, plus one per dense column; each costs a multiplication per step
MAX_DECAY_PER_STEP = 0.5  # of lr·l2; with more, the running product would need a flush every few steps


class NumbaSparseBackend(NumbaDenseBackend):
    """The cost of a pass or a step is linear in the stored entries."""

    name = "numba-sparse"
    description = "compiled kernels for sparse matrices"
    step_seconds = 3e-8
    value_seconds = 3e-9
    matrix_type = SparseMatrix

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
        if problem.loss.couples_columns:
            return _run_softmax_plan(problem, plan, state, record_at)
        dtype = NUMPY_DTYPES[problem.dtype]
        n_columns = state.theta.shape[1]
        theta = _pack_theta(problem, state.theta.numpy(), dtype)
        velocity = _pack_theta(problem, state.velocity.numpy(), dtype)
        theta_sum = np.empty((n_columns, 0))
        if state.theta_sum is not None:
            theta_sum = _pack_theta(problem, state.theta_sum.numpy(), np.float64)
        l1, l2 = (  # each has one row per column of θ, or one for all
            np.empty((1, 0), dtype) if strength is None else _pack_theta(problem, strength, dtype)
            for strength in (getattr(problem.penalty, "l1", None), getattr(problem.penalty, "l2", None))
        )
        recorded_thetas = np.empty((n_columns, len(record_at), theta.shape[1]))
        data = _get_arrays(plan.block)
        plan_arrays = convert_plan(problem, plan, dtype)
        for k in range(n_columns):
            learning_rates = plan_arrays.learning_rates
            if plan.lr_multipliers is not None:
                learning_rates = learning_rates * plan.lr_multipliers.numpy()[k]
            strengths = l1[k % len(l1)], l2[k % len(l2)]
            _run_column_steps(
                problem,
                data._replace(target_index=k % problem.dataset.n_targets),
                plan_arrays._replace(learning_rates=learning_rates),
                StateArrays(theta[k], velocity[k], theta_sum[k], *strengths, dtype(state.momentum), state.nesterov),
                Recording(record_at, recorded_thetas[k]),
            )
        state.theta = _unpack_theta(problem, theta)
        state.velocity = _unpack_theta(problem, velocity)
        if state.theta_sum is not None:
            state.theta_sum = _unpack_theta(problem, theta_sum)
        return _unpack_theta(problem, recorded_thetas)

    def sum_gradient(self, problem: Problem, theta: ndarray) -> ndarray:
        sums = _run_pass(problem, theta, with_gradient=True)
        coef_gradient, intercept_gradient, loss_sums = sums[:, :-2], sums[:, -2:-1], sums[:, -1]
        coef_gradient = coef_gradient - intercept_gradient * _get_sparse_column_shift(problem)
        gradient = np.concatenate([intercept_gradient[:, : problem.intercept], coef_gradient], axis=1).T
        return np.concatenate([loss_sums[None], precondition_gradient(problem, gradient)])

    def sum_losses(self, problem: Problem, thetas: ndarray) -> ndarray:
        return _run_pass(problem, stack_as_columns(thetas), with_gradient=False).reshape(len(thetas), -1)

    def _sum_gram(self, problem: Problem, n_targets: int) -> ndarray:
        gram = sum_sparse_gram(problem, n_targets, _get_arrays)
        return super()._sum_gram(problem, n_targets) if gram is None else gram

    def sum_moments(self, problem: Problem) -> ndarray:
        assert problem.preconditioner is not None
        shift, scale = problem.preconditioner.shift, problem.preconditioner.scale
        scaling = np.stack([shift, scale], axis=1)

        def sum_chunk(block: Block) -> ndarray:
            sums = np.zeros((len(shift), 3))
            sparse_loops.sum_moments(_get_arrays(block), scaling, sums)
            return sums

        return np.array(add_implicit_zeros(reduce_chunks(problem, sum_chunk).T, problem.weight_sum, -shift * scale))


def _run_pass(problem: Problem, theta: ndarray, with_gradient: bool) -> ndarray:
    """Return one row per column of θ: Σ w·loss′·x and Σ w·loss′ if `with_gradient`, and then Σ w·loss."""
    dtype = NUMPY_DTYPES[problem.dtype]
    loss = make_loss_argument(problem.loss, dtype)
    n_features = problem.dataset.n_features
    shift = problem.preconditioner.shift if problem.preconditioner else np.zeros(n_features)
    thetas = _pack_theta(problem, convert_to_shifted_theta(problem, theta), np.float64)
    thetas[:, -1] -= thetas[:, :-1] @ _get_sparse_column_shift(problem)  # centering would fill in the zeros
    thetas = thetas.astype(dtype, copy=False)
    if problem.loss.couples_columns:
        class_matrices = thetas.reshape(-1, problem.n_outputs, n_features + 1).swapaxes(1, 2).copy()
    elif not with_gradient and len(thetas) >= MIN_VECTORIZED_LOSS_COLUMNS:
        firsts = range(0, len(thetas), LANES)
        return np.concatenate([_sum_lane_losses(problem, thetas[k : k + LANES], k, shift) for k in firsts])[:, None]

    def sum_chunk(block: Block) -> ndarray:
        sums = np.zeros((len(thetas), n_features + 2 if with_gradient else 1))
        data = _get_arrays(block)
        dense_shift = shift[data.dense_columns].astype(dtype)
        if problem.loss.couples_columns:
            k = problem.n_outputs
            for first, matrix in zip(range(0, len(thetas), k), class_matrices, strict=True):
                gradient = np.zeros((sums.shape[1] - 1, k))
                loss_sum = softmax_loops.sum_sparse_gradient(data, dense_shift, matrix, gradient, np.empty(k, dtype))
                sums[first : first + k, :-1], sums[first : first + k, -1] = gradient.T, loss_sum / k
            return sums
        for k, column in enumerate(thetas):
            data = data._replace(target_index=k % problem.dataset.n_targets)
            sums[k, -1] = sparse_loops.sum_gradient(loss, data, dense_shift, column, sums[k, :-1])
        return sums

    return reduce_chunks(problem, sum_chunk)


def _sum_lane_losses(problem: Problem, thetas: ndarray, first_column: int, shift: ndarray) -> ndarray:
    """Return Σ w·loss for up to `LANES` packed `thetas`, which are the columns of θ from `first_column` on."""
    loss = make_loss_argument(problem.loss, thetas.dtype.type)
    lanes = np.zeros((thetas.shape[1], LANES), thetas.dtype)
    lanes[:, : len(thetas)] = thetas.T

    def sum_chunk(block: Block) -> ndarray:
        sums = np.zeros(len(thetas))
        data = _get_arrays(block)._replace(target_index=first_column % problem.dataset.n_targets)
        dense_shift = shift[data.dense_columns].astype(thetas.dtype)
        sparse_loops.sum_losses(loss, data, dense_shift, lanes, sums, np.empty(LANES, thetas.dtype))
        return sums

    return reduce_chunks(problem, sum_chunk)


def _run_column_steps(
    problem: Problem, data: SparseArrays, plan: PlanArrays, state: StateArrays, recording: Recording
) -> None:
    """Run the steps of one column of θ, lazily if the updates of the untouched coefficients can be deferred."""
    dtype = NUMPY_DTYPES[problem.dtype]
    arguments = make_loss_argument(problem.loss, dtype), data, plan, state, recording, problem.intercept
    if (pending := _create_pending_updates(problem, data, plan, state)) is not None:
        sparse_loops.run_lazy_steps(*arguments, np.empty(plan.batch_size, dtype), pending)
        return
    n_features = problem.dataset.n_features
    shift = problem.preconditioner.shift if problem.preconditioner else np.zeros(n_features)
    scale = problem.preconditioner.scale if problem.preconditioner else np.ones(n_features)
    sparse_loops.run_eager_steps(*arguments, shift, scale, np.zeros(n_features + 1))


def _run_softmax_plan(problem: Problem, plan: Plan, state: Iterate, record_at: ndarray) -> Tensor:
    """Run lazy steps on all classes together, or the reference steps if every step must update all of θ."""
    dtype, k = NUMPY_DTYPES[problem.dtype], problem.n_outputs

    def flatten(values: Any, values_dtype: Any = dtype) -> ndarray:
        if values is None:
            return np.empty(0, values_dtype)
        packed = _pack_theta(problem, np.broadcast_to(np.asarray(values), state.theta.shape), values_dtype)
        return np.append(packed.T, values_dtype(0))

    def unflatten(values: ndarray) -> Tensor:
        matrices = values[..., :-1].reshape(*values.shape[:-1], problem.dataset.n_features + 1, k)
        return _unpack_theta(problem, np.moveaxis(matrices, -1, 0))

    arrays = StateArrays(
        theta=flatten(state.theta),
        velocity=flatten(None),
        theta_sum=flatten(state.theta_sum, np.float64),
        l1=flatten(getattr(problem.penalty, "l1", None)),
        l2=flatten(problem.decay),
        momentum=dtype(state.momentum),
        nesterov=state.nesterov,
    )
    data, plan_arrays = _get_arrays(plan.block), convert_plan(problem, plan, dtype)
    if (pending := _create_pending_updates(problem, data, plan_arrays, arrays)) is None:
        return ReferenceBackend().run_plan(problem, plan, state, record_at)
    recording = Recording(record_at, np.empty((len(record_at), len(arrays.theta))))
    derivatives = np.empty((plan.batch_size, k), dtype)
    softmax_loops.run_sparse_steps(data, plan_arrays, arrays, recording, problem.intercept, derivatives, pending)
    state.theta = unflatten(arrays.theta)
    if state.theta_sum is not None:
        state.theta_sum = unflatten(arrays.theta_sum)
    return unflatten(recording.thetas)


def _create_pending_updates(
    problem: Problem, data: SparseArrays, plan: PlanArrays, state: StateArrays
) -> PendingUpdates | None:
    """Return the initial state of lazy steps, or None if the updates of untouched coefficients cannot be deferred."""
    group_l2, group_indices = np.unique(state.l2[:-1], return_inverse=True) if len(state.l2) else (np.zeros(1), [])
    group_count = len(group_l2)
    if (
        state.momentum
        or problem.preconditioner
        or (len(state.l1) and len(state.theta_sum))
        or group_count > MAX_L2_GROUPS + len(data.dense_columns)
        or plan.learning_rates.max() * plan.penalty_scales.max() * group_l2[-1] > MAX_DECAY_PER_STEP
    ):
        return None
    return PendingUpdates(
        group_indices=np.asarray(group_indices if group_count > 1 else [], np.uint16),
        l2=group_l2.astype(np.float64),
        decay_product=np.ones(group_count),
        decay_product_sum=np.zeros(group_count),
        threshold=np.zeros(group_count),
        applied_threshold=np.zeros(len(state.l1)),
    )


def _get_arrays(block: Block) -> SparseArrays:
    """Return the block as a kernel argument. Unsigned indices remove Numba's check for negative ones."""
    X = block.X
    assert isinstance(X, SparseMatrix)
    dense_values = X.dense_values.numpy()
    y, weight = get_target_and_weight(block)
    return SparseArrays(
        dense_values=dense_values,
        dense_columns=X.dense_columns.numpy().view(np.uint64),
        indptr=X.indptr.numpy().view(np.uint64),
        indices=X.indices.numpy().view(np.uint32),
        values=np.empty(0, dense_values.dtype) if X.values is None else X.values.numpy(),
        y=y,
        weight=weight,
        target_index=0,
    )


def _get_sparse_column_shift(problem: Problem) -> ndarray:
    """Return the preconditioner's shift with 0 for the dense columns, which the kernel shifts itself."""
    if not problem.preconditioner:
        return np.zeros(problem.dataset.n_features)
    shift = problem.preconditioner.shift.astype(np.float64)
    shift[_get_arrays(problem.dataset.read_rows(0, 0)).dense_columns] = 0
    return shift


def _pack_theta(problem: Problem, theta: ndarray, dtype: Any) -> ndarray:
    """Convert (n_params, k) to (k, n_features + 1). The last entry is the intercept, or 0 if there is none."""
    n_intercepts = int(problem.intercept)
    packed = np.zeros((theta.shape[1], len(theta) - n_intercepts + 1), dtype)
    packed[:, :-1] = theta[n_intercepts:].T
    if problem.intercept:
        packed[:, -1] = theta[0]
    return packed


def _unpack_theta(problem: Problem, packed: ndarray) -> Tensor:
    """Convert (k, ..., n_features + 1) to (..., n_params, k)."""
    values = np.roll(packed, 1, axis=-1) if problem.intercept else packed[..., :-1]
    return torch.from_numpy(np.moveaxis(values, 0, -1).copy())
