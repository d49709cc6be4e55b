"""SGD and mini-batch descent with lr="auto" for generalized linear models, whose curvature depends on θ."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray

from torch_gd.config.options import Options
from torch_gd.data.dataset import Block
from torch_gd.engines.base import Engine
from torch_gd.model.null_model import estimate_null_curvature, get_glm_loss
from torch_gd.solvers.annealing import AnnealedSgd, AnnealingState
from torch_gd.solvers.base import StepContext, Termination
from torch_gd.solvers.optimum import Optimum
from torch_gd.solvers.stability import compute_max_eigenvalue, compute_weighted_row_norms
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

# Of the null model's curvature. It limits the learning rate where the optimum classifies every row with certainty.
MIN_RELATIVE_CURVATURE = 0.02
# Where the objective has no minimizer, the run ends this close to the infimum, relative to the null model's
# curvature, or after this many epochs.
SEPARABLE_GAP = 0.02
MAX_SEPARABLE_EPOCHS = 200


class GlmAnnealedSgd(AnnealedSgd):
    """Uses a learning rate that is stable both at the start of the stage and at `optimal_phi`."""

    def __init__(
        self,
        engine: Engine,
        options: Options,
        optimum: Optimum,
        compute_excess: Callable[[Trajectory], ndarray],
        tolerance: float,
        optimal_phi: ndarray,
    ) -> None:
        self.optimal_phi = optimal_phi
        self.null_curvature = estimate_null_curvature(engine.problem)
        if optimum.is_unattained:
            compute_excess, tolerance = self._compute_gap_to_infimum, SEPARABLE_GAP
        super().__init__(engine, options, optimum, compute_excess, tolerance)

    def step(self, state: AnnealingState, context: StepContext) -> tuple[AnnealingState, Trajectory]:
        if self.optimum.is_unattained:
            context = context._replace(last_epoch=min(context.last_epoch, MAX_SEPARABLE_EPOCHS))
        return super().step(state, context)

    def check_termination(self, state: AnnealingState) -> Termination | None:
        if self.optimum.is_unattained and state.epoch >= MAX_SEPARABLE_EPOCHS:
            return Termination.FINISHED
        return super().check_termination(state)

    def estimate_stability(self, engine: Engine) -> tuple[float, float]:
        self.gram_eigenvalue = compute_max_eigenvalue(engine, self.null_curvature) / self.null_curvature
        curvature = max(float(self.optimum.curvature.max()), MIN_RELATIVE_CURVATURE * self.null_curvature)
        return curvature * self.gram_eigenvalue, float(self._stable_optimal_lrs.max())

    def compute_lr_factors(self, excess: ndarray) -> ndarray:
        current_lrs = self._compute_stable_lrs(to_host(self.engine.theta))
        return np.fmin(current_lrs, self._stable_optimal_lrs) / self.stable_lr

    @cached_property
    def _stable_optimal_lrs(self) -> ndarray:
        return self._compute_stable_lrs(self.optimal_phi)

    def _compute_gap_to_infimum(self, trajectory: Trajectory) -> ndarray:
        return (trajectory.loss - self.optimum.loss) * self.problem.n_outputs / self.null_curvature

    def _compute_stable_lrs(self, phi: ndarray) -> ndarray:
        """Return, per column, the inverse curvature near `phi` of a batch that contains the steepest row."""
        problem, loss = replace(self.problem, dtype=torch.float64), get_glm_loss(self.problem)
        dataset, device_phi, batch_size = problem.dataset, problem.to_tensor(phi), self.planner.batch_size

        def reduce_chunk(block: Block) -> ndarray:
            Z, y, _ = problem.build_design(block)
            prediction, norms = Z @ device_phi, torch.as_tensor(compute_weighted_row_norms(problem, block))[:, None]
            # The derivative bounds the curvature on the way to a row's own optimum.
            curvatures = loss.compute_curvatures(prediction, y)
            curvatures = curvatures.maximum(loss.compute_weighted_derivatives(prediction, y).abs())
            if loss.couples_columns:
                curvatures = 2 * curvatures.amax(1, keepdim=True).expand_as(curvatures)
            curvatures = curvatures.clamp(MIN_RELATIVE_CURVATURE * self.null_curvature, loss.curvature)
            curvatures = torch.cat([curvatures.where(norms > 0, 0.0), torch.zeros_like(device_phi[:1])])
            products = curvatures * torch.cat([norms, norms.new_zeros(1, 1)])
            return to_host(torch.stack([curvatures.amax(0), products.amax(0), products.sum(0)]))

        local_values = list(dataset.map_chunks(reduce_chunk, parallel=False, max_io_blocks=1))
        values = np.concatenate(dataset.shard.all_gather(local_values))
        max_curvature, max_product, _ = values.max(0)
        # Both the trace of the Hessian and the largest curvature bound its largest eigenvalue.
        eigenvalue = np.minimum(values[:, 2].sum(0) / dataset.n_samples, max_curvature * self.gram_eigenvalue)
        return batch_size / (batch_size * eigenvalue + max_product)
