"""SGD and mini-batch steps: one launch per plan for small batches, and two launches per step for large ones."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from torch_gd.backends.triton import tiles
from torch_gd.backends.triton.formulas import clip, compile_formula, evaluate_formula, make_loss_parameters
from torch_gd.backends.triton.gradient import GradientReduction
from torch_gd.backends.triton.launch import launch_kernel
from torch_gd.backends.triton.limits import TileLimits
from torch_gd.backends.triton.primitives import (
    apply_weights,
    get_param_indices,
    load_design,
    load_optional,
    load_scaling,
    load_targets,
    make_column_indices,
    make_row_indices,
)
from torch_gd.backends.triton.tiles import KernelData
from torch_gd.model.plan import Plan, record_trajectory
from torch_gd.model.problem import Iterate, Problem

# The memory latency of a shuffled row spans several steps, so tiles are prefetched.
MAX_PREFETCH_TILES = 6
MAX_PREFETCH_BYTES = 40_000  # the compiler reserves twice this much shared memory
ROW_OVERHEAD_BYTES = 32  # a row's index, target and weight
UPDATE_TILE_WIDTH = 32  # narrow, so that several programs share the reduction of the partial sums


class KernelPlan(NamedTuple):
    """A `Plan` as flat tensors."""

    row_order: Tensor  # (n_batches · batch_size,), with −1 as the padding of a short batch
    learning_rates: Tensor  # (n_batches,), float64
    loss_scales: Tensor  # (n_batches,)
    penalty_scales: Tensor  # (n_batches,)
    lr_multipliers: Tensor | None  # (k,), float64
    batch_size: int
    steps_per_batch: int


class KernelState(NamedTuple):
    """An `Iterate` that kernels update in place, with the penalty strengths. A disabled option is None."""

    theta: Tensor  # (n_params, k)
    velocity: Tensor | None  # (n_params, k)
    theta_sum: Tensor | None  # (n_params, k), float64
    momentum: Tensor | None  # (1,)
    l1: Tensor | None  # (n_params, k)
    l2: Tensor | None  # (n_params, k)


def get_max_loop_batch_size(problem: Problem, limits: TileLimits) -> int:
    """Return the largest batch size that `step_loop_kernel` handles; 0 if a row does not fit in registers."""
    if not tiles.can_hold_full_row(problem, limits):
        return 0
    return limits.max_loop_tiles * tiles.get_tile_rows(problem, tiles.get_padded_width(problem), limits)


def run_step_loop(problem: Problem, plan: Plan, iterate: Iterate, record_at: ndarray, limits: TileLimits) -> Tensor:
    """Take all steps in one launch, and return the recorded trajectory."""
    width = tiles.get_padded_width(problem)
    tile_rows = min(triton.next_power_of_2(plan.batch_size), tiles.get_tile_rows(problem, width, limits))
    tile_bytes = tile_rows * (width * problem.dtype.itemsize + ROW_OVERHEAD_BYTES)
    prefetch_distance = max(1, min(MAX_PREFETCH_TILES, MAX_PREFETCH_BYTES // tile_bytes))
    # A row's index is prefetched by the same distance before the row itself.
    tile = tiles.make_tile(problem, tile_rows, width, n_stages=2 * prefetch_distance + 1)

    k = iterate.theta.shape[1]
    boundaries = torch.from_numpy(np.r_[0, record_at, plan.n_steps].astype(np.int32)).to(iterate.theta.device)
    trajectory = iterate.theta.new_empty((len(boundaries) - 1, *iterate.theta.shape), dtype=torch.float64)
    launch_kernel(
        step_loop_kernel,
        (k,),
        KernelData.from_block(problem, plan.block),
        _make_kernel_plan(problem, plan),
        triton.cdiv(plan.batch_size, tile_rows),
        _make_kernel_state(problem, iterate),
        k,
        boundaries,
        len(trajectory),
        trajectory,
        make_loss_parameters(problem),
        compile_formula(problem.loss.derivative),
        problem.loss.is_residual_based,
        iterate.nesterov,
        tile=tile,
    )
    return trajectory[:-1]


def run_large_batches(problem: Problem, plan: Plan, iterate: Iterate, record_at: ndarray, limits: TileLimits) -> Tensor:
    """Take each step in two launches on all multiprocessors, and return the recorded trajectory.

    A single launch would need a grid-wide barrier, which can deadlock on a shared GPU.
    """
    data = KernelData.from_block(problem, plan.block)
    kernel_plan = _make_kernel_plan(problem, plan)
    state = _make_kernel_state(problem, iterate)
    n_params, k = state.theta.shape
    reduction = GradientReduction(problem, data, plan.batch_size, k, limits)
    tile = tiles.make_tile(problem, limits.update_tile_rows, UPDATE_TILE_WIDTH, n_warps=tiles.MAX_WARPS)
    grid = (k * triton.cdiv(n_params, tile.width),)

    def iterate_steps() -> Iterator[None]:
        for step in range(plan.n_steps):
            batch = step // plan.steps_per_batch
            sums = reduction.compute_partial_sums(state.theta, kernel_plan.row_order, batch * plan.batch_size)
            arguments = (kernel_plan, batch, state, k, sums, len(sums), iterate.nesterov)
            launch_kernel(update_kernel, grid, data, *arguments, tile=tile)
            yield

    return record_trajectory(iterate_steps(), record_at, lambda: iterate.recorded)


def _make_kernel_plan(problem: Problem, plan: Plan) -> KernelPlan:
    padding = -plan.row_indices.shape[1] % plan.batch_size
    row_order = pad(plan.row_indices, (0, padding), value=-1) if padding else plan.row_indices

    def compute_scales(get_scale: Callable[[int], float]) -> Tensor:
        scales = torch.full_like(plan.learning_rates, get_scale(plan.batch_size), dtype=problem.dtype)
        scales[:, -1].fill_(get_scale(plan.batch_size - padding))
        return scales.flatten()

    return KernelPlan(
        row_order=row_order.long().contiguous().flatten(),
        learning_rates=plan.learning_rates.contiguous().flatten(),
        loss_scales=compute_scales(problem.get_batch_scale),
        penalty_scales=compute_scales(problem.get_penalty_scale),
        lr_multipliers=plan.lr_multipliers,
        batch_size=plan.batch_size,
        steps_per_batch=plan.steps_per_batch,
    )


def _make_kernel_state(problem: Problem, iterate: Iterate) -> KernelState:
    """Replace the tensors of `iterate` with contiguous copies, because the caller may hold the originals."""
    for name in ("theta", "velocity", "theta_sum"):
        if (tensor := getattr(iterate, name)) is not None:
            setattr(iterate, name, tensor.clone(memory_format=torch.contiguous_format))

    def get_strengths(name: str) -> Tensor | None:
        strengths = getattr(problem.device_penalty, name, None)
        return None if strengths is None else strengths.expand_as(iterate.theta).contiguous()

    return KernelState(
        theta=iterate.theta,
        velocity=iterate.velocity if iterate.momentum else None,
        theta_sum=iterate.theta_sum,
        momentum=iterate.theta.new_full((1,), iterate.momentum) if iterate.momentum else None,
        l1=get_strengths("l1"),
        l2=get_strengths("l2"),
    )


@triton.jit
def _load_state(state: tl.tuple, offsets: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    theta = tl.load(state.theta + offsets, mask, 0.0)
    velocity = load_optional(state.velocity, offsets, mask, 0.0, TILE.float_dtype)
    theta_sum = load_optional(state.theta_sum, offsets, mask, 0.0, tl.float64)
    return theta, velocity, theta_sum


@triton.jit
def _store_state(
    state: tl.tuple, offsets: tl.tensor, mask: tl.tensor, theta: tl.tensor, velocity: tl.tensor, theta_sum: tl.tensor
) -> None:
    tl.debug_barrier()  # another warp may still be loading the old values
    tl.store(state.theta + offsets, theta, mask)
    if state.velocity is not None:
        tl.store(state.velocity + offsets, velocity, mask)
    if state.theta_sum is not None:
        tl.store(state.theta_sum + offsets, theta_sum, mask)


@triton.jit
def _load_hyperparameters(
    plan: tl.tuple, state: tl.tuple, theta_column: tl.tensor, offsets: tl.tensor, mask: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """Load the values that are constant over the steps of one column of θ."""
    lr_multiplier = 1.0 if plan.lr_multipliers is None else tl.load(plan.lr_multipliers + theta_column)
    momentum = 0.0 if state.momentum is None else tl.load(state.momentum)
    l1 = load_optional(state.l1, offsets, mask, 0.0, TILE.float_dtype)
    l2 = load_optional(state.l2, offsets, mask, 0.0, TILE.float_dtype)
    return lr_multiplier, momentum, l1, l2


@triton.jit
def _apply_update(
    plan: tl.tuple,
    batch: tl.tensor,
    state: tl.tuple,
    hyperparameters: tl.tuple,
    gradient_sum: tl.tensor,
    theta: tl.tensor,
    velocity: tl.tensor,
    theta_sum: tl.tensor,
    NESTEROV: tl.constexpr,
) -> tl.tuple:
    """Take the step of `reference.apply_update`, from the batch's `gradient_sum` = Zᵀ(w·derivative)."""
    lr_multiplier, momentum, l1, l2 = hyperparameters
    lr = (tl.load(plan.learning_rates + batch) * lr_multiplier).to(theta.dtype)
    penalty_scale = tl.load(plan.penalty_scales + batch)
    gradient = gradient_sum * tl.load(plan.loss_scales + batch)
    if state.l2 is not None:
        gradient += penalty_scale * l2 * theta
    if state.velocity is not None:
        velocity = momentum * velocity + gradient
        gradient = gradient + momentum * velocity if NESTEROV else velocity
    theta -= lr * gradient
    if state.l1 is not None:
        threshold = lr * penalty_scale * l1
        theta -= clip(theta, -threshold, threshold)
    if state.theta_sum is not None:
        theta_sum += theta.to(tl.float64)
    return theta, velocity, theta_sum


@triton.jit(do_not_specialize=["k", "n_segments"])
def step_loop_kernel(
    data: tl.tuple,
    plan: tl.tuple,
    tiles_per_step: tl.tensor,
    state: tl.tuple,
    k: tl.int32,
    boundaries: tl.tensor,
    n_segments: tl.int32,
    trajectory: tl.tensor,
    loss_parameters: tl.tuple,
    DERIVATIVE: tl.constexpr,
    IS_RESIDUAL_BASED: tl.constexpr,
    NESTEROV: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program c keeps column c of θ in registers, and writes it to `trajectory` after each segment of steps.

    Segment s runs from step `boundaries[s]` to `boundaries[s + 1]`. Its steps and their tiles form one flat loop, so
    that prefetching continues across steps.
    """
    theta_column = tl.program_id(0)
    columns = make_column_indices(0, TILE.width)
    params, param_mask = get_param_indices(data, columns, TILE)
    parameters = [tl.load(pointer) for pointer in loss_parameters]
    scaling = load_scaling(data, columns, TILE)
    hyperparameters = _load_hyperparameters(plan, state, theta_column, params * k + theta_column, param_mask, TILE)
    theta, velocity, theta_sum = _load_state(state, params * k + theta_column, param_mask, TILE)
    gradient_sum = tl.full((1, TILE.width), 0, TILE.float_dtype)
    for segment in range(n_segments):
        start = tl.load(boundaries + segment) * tiles_per_step
        stop = tl.load(boundaries + segment + 1) * tiles_per_step
        for tile_index in tl.range(start, stop, num_stages=TILE.n_stages):
            batch = tile_index // tiles_per_step // plan.steps_per_batch
            positions = make_row_indices(tile_index % tiles_per_step * TILE.n_rows, TILE.n_rows)
            batch_rows = plan.row_order + tl.cast(batch, tl.int64) * plan.batch_size
            rows = tl.load(batch_rows + positions, positions < plan.batch_size, -1)
            row_mask = rows >= 0
            z = load_design(data, rows, row_mask, columns, scaling, TILE)
            predictions = tl.sum(z * theta, 1, keep_dims=True)
            targets = load_targets(data, rows, row_mask, theta_column, TILE)
            derivatives = evaluate_formula(DERIVATIVE, IS_RESIDUAL_BASED, predictions, targets, parameters)
            gradient_sum += tl.sum(z * apply_weights(data, rows, row_mask, derivatives, TILE), 0, keep_dims=True)
            if tile_index % tiles_per_step == tiles_per_step - 1:
                theta, velocity, theta_sum = _apply_update(
                    plan, batch, state, hyperparameters, gradient_sum, theta, velocity, theta_sum, NESTEROV
                )
                gradient_sum = tl.full((1, TILE.width), 0, TILE.float_dtype)
        trajectory_rows = tl.cast(segment, tl.int64) * (data.n_features + TILE.intercept) + params
        recorded = theta.to(tl.float64) if state.theta_sum is None else theta_sum
        tl.store(trajectory + trajectory_rows * k + theta_column, recorded, param_mask)
    _store_state(state, params * k + theta_column, param_mask, theta, velocity, theta_sum)


@triton.jit(do_not_specialize=["batch", "k", "n_partitions"])
def update_kernel(
    data: tl.tuple,
    plan: tl.tuple,
    batch: tl.int32,
    state: tl.tuple,
    k: tl.int32,
    sums: tl.tensor,
    n_partitions: tl.int32,
    NESTEROV: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program reduces the partial `sums` of `gradient_kernel` for a slice of one column of θ, and updates it."""
    theta_column = tl.program_id(0) % k
    columns = make_column_indices(tl.program_id(0) // k * TILE.width, TILE.width)
    params, param_mask = get_param_indices(data, columns, TILE)
    n_sums = 1 + TILE.intercept + data.n_features
    terms = tl.full((TILE.n_rows, TILE.width), 0, tl.float64)
    for start in range(0, n_partitions, TILE.n_rows):
        partitions = make_row_indices(start, TILE.n_rows)
        offsets = (partitions * k + theta_column) * n_sums + 1 + params
        terms += tl.load(sums + offsets, param_mask & (partitions < n_partitions), 0.0)
    gradient_sum = tl.sum(terms, 0, keep_dims=True).to(TILE.float_dtype)
    hyperparameters = _load_hyperparameters(plan, state, theta_column, params * k + theta_column, param_mask, TILE)
    theta, velocity, theta_sum = _load_state(state, params * k + theta_column, param_mask, TILE)
    theta, velocity, theta_sum = _apply_update(
        plan, batch, state, hyperparameters, gradient_sum, theta, velocity, theta_sum, NESTEROV
    )
    _store_state(state, params * k + theta_column, param_mask, theta, velocity, theta_sum)
