"""FISTA (Beck and Teboulle): accelerated proximal gradient steps, with backtracking and adaptive restart."""

from dataclasses import dataclass, fields, replace

import numpy as np
from numpy import ndarray

from torch_gd.model.problem import Problem
from torch_gd.preconditioning.statistics import EPS
from torch_gd.solvers.continuation import ContinuationState
from torch_gd.solvers.line_search import MAX_TRIALS
from torch_gd.solvers.proximal import ProximalSolver

LIPSCHITZ_DECAY = 0.9  # per step, so that the step size can grow again
DESCRIPTION = "accelerated proximal gradient steps"


@dataclass(frozen=True, kw_only=True, eq=False)
class FistaState(ContinuationState):
    """The momentum and the step size."""

    previous: tuple[ndarray, ndarray] | None = None  # φ and the gradient before the last step
    momentum: float = 1.0  # the sequence t_k
    lipschitz: float = np.nan  # the inverse of the step size


class Fista(ProximalSolver[FistaState]):
    """For any penalty with a proximal operator. It needs no matrix."""

    def init_state(self) -> FistaState:
        return FistaState(phi=self.initial_phi, gap=np.nan)

    def warm_start(self, state: FistaState, previous_problem: Problem) -> FistaState:
        return replace(super().warm_start(state, previous_problem), lipschitz=state.lipschitz)

    def take_over(self, abandoned_state: ContinuationState) -> FistaState:
        shared_values = {field.name: getattr(abandoned_state, field.name) for field in fields(ContinuationState)}
        return replace(FistaState(**shared_values), is_abandoned=False)

    def describe_steps(self, state: FistaState) -> str:
        return DESCRIPTION

    def update_iterate(self, state: FistaState) -> tuple[FistaState, float, float]:
        start_phi, start_gradient = state.phi, state.current.gradient
        previous_phi, previous_gradient = state.previous or (start_phi, start_gradient)
        momentum = (1 + np.sqrt(1 + 4 * state.momentum**2)) / 2
        extrapolation = (state.momentum - 1) / momentum
        extrapolated_phi = start_phi + extrapolation * (start_phi - previous_phi)
        if self.problem.loss.quadratic or extrapolation == 0:  # the gradient is affine in φ
            gradient = start_gradient + extrapolation * (start_gradient - previous_gradient)
        else:
            gradient = self.evaluate_objective(state, extrapolated_phi).gradient

        is_first_step = np.isnan(state.lipschitz)
        lipschitz = self.estimate_local_curvature(state) if is_first_step else LIPSCHITZ_DECAY * state.lipschitz
        for _ in range(MAX_TRIALS):
            phi = self.apply_proximal_step(extrapolated_phi, gradient, 1 / lipschitz)
            end, step = self.evaluate_objective(state, phi), phi - extrapolated_phi
            if (end.gradient - gradient) @ step <= lipschitz * (step @ step):
                break
            lipschitz *= 2
        if step @ (phi - start_phi) < 0:  # the momentum points uphill
            momentum = 1.0

        # On an ill-conditioned problem the decrease is too small to measure, but a step beyond rounding is progress.
        distance = float(np.linalg.norm(phi - start_phi))
        decrease = np.inf if distance > 16 * EPS * np.linalg.norm(phi) else lipschitz * distance**2 / 2
        previous = (start_phi, start_gradient)
        state = replace(state, phi=phi, evaluation=end, previous=previous, momentum=momentum, lipschitz=lipschitz)
        return state, 1 / lipschitz, decrease
