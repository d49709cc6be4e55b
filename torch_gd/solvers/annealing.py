"""SGD and mini-batch descent with lr="auto": step decay from the largest stable learning rate.

Training proceeds in stages at a constant learning rate. The rate is halved when a stage fails to reduce the
suboptimality, which means that gradient noise dominates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, log1p

import numpy as np
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.engines.base import Engine
from torch_gd.model.plan import LearningRate
from torch_gd.model.robust import compute_median_residual, compute_symmetric_loss, estimate_curvature
from torch_gd.solvers.base import StepContext, Termination
from torch_gd.solvers.optimum import Optimum
from torch_gd.solvers.sgd import StochasticSolver, StochasticState
from torch_gd.solvers.stability import compute_max_eigenvalue, compute_stable_lr
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

# Minimum relative decrease in suboptimality per stage that keeps the learning rate unchanged.
MIN_DECREASE_WHITENED = 0.5  # quadratic loss on whitened features
MIN_DECREASE_GENERAL = 0.02  # all other problems
# On an ill-conditioned problem the decrease grows by this factor when the stage doubles; noise does not.
MIN_DECREASE_GROWTH = 1.2
MAX_STAGE_EPOCHS = 1e9


@dataclass(frozen=True, kw_only=True, eq=False)
class AnnealingState(StochasticState):
    """Without noise, the distance to the optimum shrinks by exp(−contraction_rate) per epoch."""

    contraction_rate: float  # the sum of an epoch's learning rates times the curvature
    lr_factors: ndarray  # per target: the assumed curvature over the curvature at the current residuals
    stage_length: float = 1.0  # a stage ends when its contraction rates add up to this
    stage_end: int = 0  # an epoch
    stage_excess: float = np.inf  # the relative suboptimality at the start of the stage
    slow_decrease: float = 0.0  # the relative decrease of the last stage, if that stage was doubled
    excess: ndarray | None = None  # the current relative suboptimality of each target
    is_converged: bool = False


class AnnealedSgd(StochasticSolver[AnnealingState]):
    """Stops at the first epoch whose relative suboptimality is at most `tolerance`.

    Args:
        engine: holds φ and computes the steps.
        options: the method, batch size and sampling.
        optimum: the solution of the same problem by batch descent.
        compute_excess: returns the relative suboptimality of a trajectory, of shape (n_points, n_targets).
        tolerance: the relative suboptimality at which to stop.
    """

    def __init__(
        self,
        engine: Engine,
        options: Options,
        optimum: Optimum,
        compute_excess: Callable[[Trajectory], ndarray],
        tolerance: float,
    ) -> None:
        super().__init__(engine, options)
        problem, planner = self.problem, self.planner
        self.optimum, self.compute_excess, self.tolerance = optimum, compute_excess, tolerance
        # With an l2 strength per target, the eigenvalue is that of the smallest, and `_limit_lr` adds the difference.
        self.excess_decay = np.zeros(1)
        if problem.penalty and problem.penalty.excess_decay is not None:
            self.excess_decay = problem.penalty.excess_decay.max(0)
            engine = engine.create_for_problem(problem.select_target(int(self.excess_decay.argmin())))
        self.is_isotropic = problem.is_whitened and problem.loss.quadratic and not self.excess_decay.any()
        # Learning rates assume this curvature, and `lr_factors` raises them where the loss is flatter.
        self.curvature = problem.curvature if problem.loss.curvature < np.inf else float(optimum.curvature.max())
        self.max_eigenvalue, self.stable_lr = self.estimate_stability(engine)
        # The learning rate of a full batch at a contraction rate of 1.
        self.unit_lr = planner.batch_size / (self.rows_per_epoch * planner.steps_per_batch * self.max_eigenvalue)
        if not problem.loss.mean:
            self.unit_lr *= problem.dataset.n_samples / planner.batch_size

    def estimate_stability(self, engine: Engine) -> tuple[float, float]:
        """Return the largest eigenvalue of the Hessian of `engine`, and a learning rate stable for every batch."""
        max_eigenvalue = compute_max_eigenvalue(engine, self.curvature) or self.curvature
        return max_eigenvalue, compute_stable_lr(self.problem, self.planner.batch_size, max_eigenvalue, self.curvature)

    def compute_lr_factors(self, excess: ndarray) -> ndarray:
        """Return `AnnealingState.lr_factors` for a loss that is not quadratic, at this relative suboptimality."""
        return self.curvature / estimate_curvature(self.problem, self._estimate_distance(excess))

    def init_state(self) -> AnnealingState:
        return AnnealingState(
            contraction_rate=self.stable_lr / self.unit_lr / self.planner.steps_per_batch,
            lr_factors=np.ones(self.engine.theta.shape[1]),
        )

    def step(self, state: AnnealingState, context: StepContext) -> tuple[AnnealingState, Trajectory]:
        if state.epoch >= state.stage_end:
            state = self._start_stage(state)
        context = context._replace(last_epoch=min(context.last_epoch, state.stage_end))
        state, trajectory = self.run_epochs(state, context, *self._compute_lr(state))

        epoch_ends = trajectory.epoch_ends[1:]
        if len(epoch_ends) == 0:  # φ overflowed inside the first epoch
            return replace(state, excess=np.full(len(state.lr_factors), np.inf)), trajectory
        excess = self.compute_excess(trajectory.select_points(epoch_ends))
        converged_mask = (excess <= self.tolerance).all(1)
        state = replace(state, excess=excess[-1], is_converged=bool(converged_mask.any()))
        if state.is_converged:
            trajectory = trajectory.select_points(slice(epoch_ends[converged_mask.argmax()] + 1))
            if not self.problem.is_smooth:
                trajectory = self._sparsify_last_point(state, trajectory)
        return state, trajectory

    def check_termination(self, state: AnnealingState) -> Termination | None:
        return Termination.FINISHED if state.is_converged else None

    def describe_steps(self, state: AnnealingState) -> str:
        return "steps at the largest stable learning rate, halved whenever gradient noise stops progress"

    def _compute_lr(self, state: AnnealingState) -> tuple[LearningRate, ndarray | None]:
        """Return the largest learning rate of any target, and each target's multiple of it if they differ."""
        problem, batch_size = self.problem, self.planner.batch_size
        learning_rates = state.contraction_rate * self.unit_lr * state.lr_factors
        learning_rates = self._limit_lr(learning_rates, problem.get_penalty_scale(batch_size))
        if problem.decay is not None and problem.decay.any():
            max_lr = 1 / (problem.get_penalty_scale(batch_size) * problem.decay.max(0))
            learning_rates = np.minimum(learning_rates, max_lr)
        lr = float(learning_rates.max())
        multipliers = learning_rates / lr if (learning_rates != lr).any() else None
        if batch_size == 1 or not problem.loss.mean:
            return lr, multipliers
        # At the full learning rate, each row of a short last batch would have more weight than the other rows.
        return (lambda rows_drawn, actual_batch_size: lr * actual_batch_size / batch_size), multipliers

    def _limit_lr(self, learning_rates: ndarray, penalty_scale: float = 1.0) -> ndarray:
        """Reduce each target's learning rate so that it remains stable with that target's `excess_decay`."""
        return learning_rates / (1 + learning_rates * penalty_scale * self.excess_decay)

    def _start_stage(self, state: AnnealingState) -> AnnealingState:
        """Set the learning rate and the length of the next stage from the progress of the last one."""
        target_excess = self._compute_initial_excess() if state.excess is None else state.excess
        excess = float(target_excess.max())
        decrease = 1 - excess / state.stage_excess if state.stage_excess else 0.0
        contraction_rate, stage_length, slow_decrease = state.contraction_rate, state.stage_length, 0.0
        if not decrease > (MIN_DECREASE_WHITENED if self.is_isotropic else MIN_DECREASE_GENERAL):
            if not self.is_isotropic and decrease > MIN_DECREASE_GROWTH * state.slow_decrease:
                stage_length, slow_decrease = 2 * stage_length, decrease
            else:
                contraction_rate, stage_length = contraction_rate / 2, max(1.0, stage_length / 1.5)

        lr_factors = state.lr_factors
        if self.is_isotropic:  # a higher rate would add more noise than it removes error
            useful_rate = log1p(excess * self.rows_per_epoch / max(self.problem.n_params, 1))
            contraction_rate = min(contraction_rate, max(1.0, useful_rate))
        elif not self.problem.loss.quadratic:
            lr_factors = self.compute_lr_factors(target_excess)
        return replace(
            state,
            contraction_rate=contraction_rate,
            lr_factors=lr_factors,
            stage_length=stage_length,
            stage_end=state.epoch + ceil(min(stage_length / contraction_rate, MAX_STAGE_EPOCHS)),
            stage_excess=excess,
            slow_decrease=slow_decrease,
        )

    def _compute_initial_excess(self) -> ndarray:
        phi = to_host(self.engine.theta)[None]
        return self.compute_excess(Trajectory.create([0], [0], phi, self.engine.compute_losses(phi), [0]))[0]

    def _estimate_distance(self, excess: ndarray) -> ndarray:
        """Return how far the predictions must still move: the median residual, or more if a few rows dominate."""
        problem = self.problem
        optimality_gap = np.nan_to_num(excess * self.optimum.reference_loss)
        residual = compute_median_residual(problem, to_host(self.engine.theta))
        residual = np.where(residual > 0, residual, np.sqrt(2 * optimality_gap / self.optimum.curvature))
        typical_loss = problem.loss_scale * compute_symmetric_loss(problem.loss, 2 * residual)
        return residual * np.maximum(1, np.nan_to_num(optimality_gap / typical_loss, posinf=1))

    def _sparsify_last_point(self, state: AnnealingState, trajectory: Trajectory) -> Trajectory:
        """Apply one full-batch proximal step, which zeroes the coefficients that only gradient noise keeps nonzero."""
        assert self.problem.penalty is not None
        phi, lr = trajectory.phi[-1], self._limit_lr(state.lr_factors / self.max_eigenvalue)
        sparse_phi = self.problem.penalty.prox(phi - lr * self.engine.compute_gradient(phi)[1], lr)[None]
        point = trajectory.select_points([-1])._replace(phi=sparse_phi, loss=self.engine.compute_losses(sparse_phi))
        if (self.compute_excess(point) <= self.tolerance).all():
            return Trajectory.concatenate([trajectory.select_points(slice(-1)), point])
        return trajectory
