"""Exact SGD as a parallel scan over the steps, for a GPU, where one launch per step would dominate the time.

For a squared loss, a sequence of steps is an affine map of the state. Batched torch operations build the maps of many
sequences at once, and a tree reduction composes them. There are two ways to build the maps:

- blocks: one triangular solve per `BLOCK_ROWS` rows, for small batches without momentum or averaging;
- segments: `SEGMENT_STEPS` steps applied to the identity matrix, for any linear update.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_gd.backends import reference
from torch_gd.data.dataset import get_io_block_rows
from torch_gd.data.half import DENSE_MATRIX_TYPES
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem

BLOCK_ROWS = 128
SEGMENT_STEPS = 16
MAX_MAP_PARAMS = 256  # a map costs n_params² operations per row
MAX_SEGMENT_STEP_OPERATIONS = 2e8  # a larger step occupies the GPU by itself
MAX_BLOCK_DECAY = 0.1  # per step; blocks divide by the cumulative product of 1 − decay, which must not approach 0
MIN_STEPS_PER_RECORD = 4  # each recorded θ ends a map
# Values per temporary array. A chunk of steps needs about eight such arrays.
MAX_GPU_ARRAY_VALUES = 2**25
MAX_CPU_ARRAY_VALUES = 2**21
GPU_ARRAY_FRACTION = 0.006  # of the values of X, so that all arrays take about 5% of its memory
# Estimated GPU times: per row of a block's map, and for the roughly 100 launches per chunk. A recorded θ ends a chunk.
GPU_ROW_SECONDS = 6e-9
GPU_CHUNK_SECONDS = 1e-3


class _StepData(NamedTuple):
    """Consecutive steps. Step s has the gradient X[s]ᵀ(weight[s]·(X[s]θ − y[s])) + penalty_scale[s]·decay·θ."""

    X: Tensor  # (n_steps, batch_size, n_params)
    y: Tensor  # (n_steps, batch_size)
    weight: Tensor  # (n_steps, batch_size), 0 for the padding of a short batch
    penalty_scale: Tensor  # (n_steps,)
    lr: Tensor  # (n_steps,)

    def group_steps(self, length: int) -> "_StepData":
        """Split into groups of `length` steps along a new first axis, and pad the last with steps at lr = 0."""
        padding = -len(self.lr) % length
        tensors = (pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, padding)) if padding else tensor for tensor in self)
        return _StepData(*(tensor.unflatten(0, (-1, length)) for tensor in tensors))


class ScanBackend(reference.ReferenceBackend):
    """Takes steps only. Plans that a scan would not accelerate run on the reference back end."""

    name = "scan"
    description = "a parallel scan over the steps' affine maps, in torch"
    step_seconds = 2e-8
    value_seconds = 1e-10

    def get_unsupported_reason(self, problem: Problem, steps: bool) -> str | None:
        if not steps:
            return "it implements only SGD and mini-batch steps"
        if problem.kernel == "auto" and problem.dataset.device.type == "cpu":
            return "it is faster only on a GPU"
        if not (problem.loss.is_residual_based and problem.loss.quadratic):
            return "the loss is not a quadratic function of the residual"
        if not problem.is_smooth:
            return "a proximal step is not linear in θ"
        if problem.dataset.matrix_type not in DENSE_MATRIX_TYPES:
            return "X is not dense"
        return "each step needs an all-reduce" if problem.dataset.shard.is_distributed else None

    def run_plan(self, problem: Problem, plan: Plan, state: Iterate, record_at: np.ndarray) -> Tensor:
        use_blocks = _can_use_blocks(problem, plan, state)
        has_few_records = plan.n_steps >= MIN_STEPS_PER_RECORD * len(record_at)
        if not (has_few_records and (use_blocks or _can_use_segments(problem, plan))):
            return super().run_plan(problem, plan, state, record_at)

        fields = _get_state_fields(state)
        trajectories = []
        column_states = []
        for column in range(state.theta.shape[1]):
            column_state = replace(state, **{name: getattr(state, name)[:, column] for name in fields})
            column_plan = plan
            if plan.lr_multipliers is not None:
                column_plan = replace(plan, learning_rates=plan.learning_rates * plan.lr_multipliers[column])
            trajectories.append(_run_column_steps(problem, column_plan, column_state, record_at, column, use_blocks))
            column_states.append(column_state)
        for name in fields:
            setattr(state, name, torch.stack([getattr(column_state, name) for column_state in column_states], 1))
        return torch.stack(trajectories, 2)


def estimate_gpu_seconds(problem: Problem, plan: Plan, state: Iterate, n_records: int) -> float:
    """Estimate the time of `plan` on a GPU with parallel blocks; infinite if it cannot use those."""
    if problem.n_params > MAX_MAP_PARAMS or not _can_use_blocks(problem, plan, state):
        return np.inf
    n_chunks = max(n_records, 1) + plan.n_steps // _get_max_block_steps(problem, plan)
    column_seconds = plan.n_steps * plan.batch_size * GPU_ROW_SECONDS + n_chunks * GPU_CHUNK_SECONDS
    return state.theta.shape[1] * column_seconds


def _get_max_array_values(problem: Problem) -> int:
    dataset = problem.dataset
    if dataset.device.type != "cuda":
        return MAX_CPU_ARRAY_VALUES
    proportional_values = int(dataset.n_local_samples * dataset.n_features * GPU_ARRAY_FRACTION)
    return min(max(proportional_values, get_io_block_rows(1, dataset.device)), MAX_GPU_ARRAY_VALUES)


def _get_max_block_steps(problem: Problem, plan: Plan) -> int:
    """Return the number of steps per chunk of blocks."""
    return max(1, _get_max_array_values(problem) // (plan.batch_size * max(problem.n_params, BLOCK_ROWS)))


def _can_use_blocks(problem: Problem, plan: Plan, state: Iterate) -> bool:
    if plan.batch_size > BLOCK_ROWS // 2 or state.momentum or state.theta_sum is not None:
        return False
    if problem.decay is None:
        return True
    max_lr = float(plan.learning_rates.max() * (1 if plan.lr_multipliers is None else plan.lr_multipliers.max()))
    return bool(max_lr * problem.get_penalty_scale(plan.batch_size) * problem.decay.max() < MAX_BLOCK_DECAY)


def _can_use_segments(problem: Problem, plan: Plan) -> bool:
    return problem.n_params <= MAX_MAP_PARAMS and plan.batch_size * problem.n_params**2 < MAX_SEGMENT_STEP_OPERATIONS


def _run_column_steps(
    problem: Problem, plan: Plan, state: Iterate, record_at: np.ndarray, column: int, use_blocks: bool
) -> Tensor:
    """Run `plan` for one column of θ, whose `state` holds vectors, and return its recorded trajectory."""
    target = column % problem.dataset.n_targets
    decay = None if problem.device_penalty is None else problem.device_penalty.select_target(target).decay[:, 0]
    max_values = _get_max_array_values(problem)
    max_steps = _get_max_block_steps(problem, plan)
    if not use_blocks:
        max_steps = max(1, min(max_steps, SEGMENT_STEPS * max_values // (2 * len(_pack_state(state)) ** 2)))

    trajectory = state.theta.new_empty((len(record_at), problem.n_params), dtype=torch.float64)
    start = 0
    for record_index, stop in enumerate([*record_at.tolist(), plan.n_steps]):
        while start < stop:
            n_steps = min(max_steps, stop - start)
            if not use_blocks and n_steps > SEGMENT_STEPS:  # a padding step would change the velocity
                n_steps -= n_steps % SEGMENT_STEPS
            steps = _gather_steps(problem, plan, start, start + n_steps, target)
            if use_blocks:
                _run_blocks(steps.group_steps(BLOCK_ROWS // plan.batch_size), decay, state)
            else:
                _run_segments(steps.group_steps(min(n_steps, SEGMENT_STEPS)), decay, state)
            start += n_steps
        if record_index < len(record_at):
            trajectory[record_index] = state.recorded
    return trajectory


def _gather_steps(problem: Problem, plan: Plan, start: int, stop: int, target: int) -> _StepData:
    """Copy the batches of the steps from `start` to `stop` out of the plan's block."""
    device = plan.row_indices.device
    batches_per_epoch = plan.learning_rates.shape[1]
    rows_per_epoch = plan.row_indices.shape[1]
    batches = torch.arange(start, stop, device=device) // plan.steps_per_batch
    positions = (batches % batches_per_epoch * plan.batch_size)[:, None] + torch.arange(plan.batch_size, device=device)
    row_mask = positions < rows_per_epoch
    rows = plan.row_indices[(batches // batches_per_epoch)[:, None], positions.clamp(max=rows_per_epoch - 1)]

    X, y, sample_weight = problem.build_dense_design(plan.block.take_rows(rows.flatten()))
    batch_sizes = row_mask.sum(1, keepdim=True, dtype=X.dtype)
    weight = row_mask.to(X.dtype) * (problem.loss.curvature * problem.get_batch_scale(batch_sizes))
    return _StepData(
        X=X.view(*rows.shape, -1),
        y=y[:, target].view(rows.shape),
        weight=weight if sample_weight is None else weight * sample_weight.view(rows.shape),
        penalty_scale=(torch.ones_like(batch_sizes) * problem.get_penalty_scale(batch_sizes))[:, 0],
        lr=plan.learning_rates.flatten()[batches].to(X.dtype),
    )


def _run_blocks(blocks: _StepData, decay: Tensor | None, state: Iterate) -> None:
    """Advance `state` by steps without momentum. The residuals r within a block solve one triangular system:

        (I + (XXᵀ ∘ M) H) r = Xθ − y,    and then    θ' = θ − XᵀH r.

    H is diagonal with each row's effective learning rate, and M[i, j] is 1 if row i is in a later step than row j.
    An l2 penalty decays θ between steps, which scales the left and the right X differently.
    """
    n_blocks, n_steps, batch_size, n_params = blocks.X.shape
    left = blocks.X
    right = blocks.X * (blocks.weight * blocks.lr[..., None])[..., None]
    relative_decay = blocks.X.new_zeros(n_blocks, n_params)  # the penalty alone multiplies θ by 1 + this per block
    if decay is not None:
        log_factors = torch.log1p(-(blocks.lr * blocks.penalty_scale)[..., None] * decay)
        cumulative_logs = log_factors.cumsum(1)
        left = left * (cumulative_logs - log_factors).exp()[:, :, None]
        right = right * (-cumulative_logs).exp()[:, :, None]
        relative_decay = cumulative_logs[:, -1].expm1()
    left = left.flatten(1, 2)
    right = right.flatten(1, 2)
    y = blocks.y.flatten(1)[..., None]
    step_of_row = torch.arange(n_steps * batch_size, device=y.device) // batch_size
    system = (left @ right.mT).mul_(step_of_row[:, None] > step_of_row)
    update_matrix = right.mT if decay is None else right.mT * (1 + relative_decay[..., None])  # from r to −Δθ

    def solve_system(matrix: Tensor, right_hand_side: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(matrix, right_hand_side, upper=False, unitriangular=True)

    if n_params > MAX_MAP_PARAMS:
        for block in range(n_blocks):
            residuals = solve_system(system[block], left[block] @ state.theta[:, None] - y[block])
            state.theta = state.theta + (relative_decay[block] * state.theta - update_matrix[block] @ residuals[:, 0])
        return
    # float32 resolves only a map's difference from the identity, so the identity is added in float64.
    difference = update_matrix @ solve_system(system, torch.cat([left, -y], 2))
    maps = torch.eye(n_params + 1, dtype=torch.float64, device=y.device).repeat(n_blocks, 1, 1)
    maps[:, :n_params] -= difference
    maps.diagonal(dim1=1, dim2=2)[:, :n_params] += relative_decay
    _apply_maps(maps, state)


def _run_segments(segments: _StepData, decay: Tensor | None, state: Iterate) -> None:
    """Advance `state` by any linear update. All segments step in parallel, each from the identity matrix."""
    X, y, weight, penalty_scale, lr = (tensor.double() for tensor in segments)
    n_segments, n_steps, _, n_params = X.shape
    identity = torch.eye(len(_pack_state(state)), dtype=X.dtype, device=X.device).expand(n_segments, -1, -1)
    maps = Iterate(identity, identity, state.momentum, state.nesterov, None if state.theta_sum is None else identity)
    _unpack_state(identity, maps, n_params, axis=1)
    for step in range(n_steps):
        residuals = X[:, step] @ maps.theta
        residuals[..., -1] -= y[:, step]
        gradient = X[:, step].mT @ (weight[:, step, :, None] * residuals)
        if decay is not None:
            gradient += penalty_scale[:, step, None, None] * decay[:, None] * maps.theta
        reference.apply_update(maps, gradient, lr[:, step, None, None])
    map_rows = [getattr(maps, name) for name in _get_state_fields(state)]
    _apply_maps(torch.cat([*map_rows, identity[:, -1:]], 1), state)


def _apply_maps(maps: Tensor, state: Iterate) -> None:
    """Apply maps[0], then maps[1], and so on, by composing adjacent pairs."""
    vector = _pack_state(state)
    while len(maps):
        if len(maps) % 2:
            vector = maps[0] @ vector
            maps = maps[1:]
        maps = maps[1::2] @ maps[::2]
    _unpack_state(vector, state, len(state.theta), axis=0)


def _get_state_fields(state: Iterate) -> list[str]:
    """Return the names of the tensors that a step updates."""
    fields = ["theta"]
    if state.momentum:
        fields.append("velocity")
    if state.theta_sum is not None:
        fields.append("theta_sum")
    return fields


def _pack_state(state: Iterate) -> Tensor:
    """Return the state as one float64 vector in homogeneous coordinates, that is, with a final 1."""
    return pad(torch.cat([getattr(state, name).double() for name in _get_state_fields(state)]), (0, 1), value=1)


def _unpack_state(packed: Tensor, state: Iterate, n_params: int, axis: int) -> None:
    """Assign consecutive slices of `packed` along `axis` to the tensors of `state`."""
    for index, name in enumerate(_get_state_fields(state)):
        setattr(state, name, packed.narrow(axis, index * n_params, n_params).to(getattr(state, name).dtype))
