"""Runs a single-target solver for each column of φ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from torch_gd.engines.base import Engine
from torch_gd.model.penalties import ElasticNet
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.selection import estimate_ridge_curvature
from torch_gd.solvers.base import StepContext
from torch_gd.solvers.certified import BestIterate, CertifiedSolver, CertifiedState
from torch_gd.solvers.continuation import ContinuationState
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

# From an engine on one target's problem, the tolerance, and that target's initial φ.
TargetSolverFactory = Callable[[Engine, float | None, ndarray], CertifiedSolver[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class PerTargetState(CertifiedState):
    """The states of the single-target solvers."""

    target_states: tuple[ContinuationState, ...]
    best: BestIterate
    phi_scale: ndarray  # (n_params, n_targets): φ over the iterate of the single-target solver

    @property
    def gradient(self) -> ndarray:
        """Of the smooth part of the objective, of shape (n_params, n_targets)."""
        return np.stack([state.current.gradient for state in self.target_states], axis=1) / self.phi_scale

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict() | {"target_states": [state.to_dict() for state in self.target_states]}
        del values["phi_scale"]  # the problem determines it
        return values


class PerTargetSolver(CertifiedSolver[PerTargetState]):
    """Steps every unfinished target once per epoch, and keeps the engine's φ at the best iterate of each."""

    def __init__(self, engine: Engine, tol: float | None, create_solver: TargetSolverFactory) -> None:
        super().__init__(engine, tol)
        self.phi_scale = _compute_phi_scale(self.problem, engine.theta.shape)
        self.solvers = []
        for target, initial_phi in enumerate((to_host(engine.theta) / self.phi_scale).T.copy()):
            target_problem = _rescale_problem(self.problem.select_target(target), self.phi_scale[:, target])
            self.solvers.append(create_solver(engine.create_for_problem(target_problem), tol, initial_phi))

    def init_state(self) -> PerTargetState:
        """Start each target at its column of the engine's φ."""
        columns = (to_host(self.engine.theta) / self.phi_scale).T.copy()
        return PerTargetState(
            gap=np.full(len(self.solvers), np.nan),
            target_states=tuple(replace(s.init_state(), phi=phi) for s, phi in zip(self.solvers, columns, strict=True)),
            best=BestIterate.create_empty(self.engine.theta.shape),
            phi_scale=self.phi_scale,
        )

    def load_state(self, values: dict[str, Any]) -> PerTargetState:
        if "target_states" not in values:  # every target starts again from the engine's φ
            return super().load_state(values)
        pairs = zip(self.solvers, values["target_states"], strict=True)
        target_states = tuple(solver.load_state(target_values) for solver, target_values in pairs)
        return super().load_state(values | {"target_states": target_states, "best": BestIterate(*values["best"])})

    def warm_start(self, state: PerTargetState, previous_problem: Problem) -> PerTargetState:
        target_states = []
        for target, solver in enumerate(self.solvers):
            target_problem = _rescale_problem(previous_problem.select_target(target), self.phi_scale[:, target])
            target_states.append(solver.warm_start(state.target_states[target], target_problem))
        return replace(self.init_state(), target_states=tuple(target_states))

    def step(self, state: PerTargetState, context: StepContext) -> tuple[PerTargetState, Trajectory]:
        epoch_seconds = self.estimate_pass_seconds() * len(self.solvers)
        epochs = self.select_epochs(state.epoch, context.last_epoch, epoch_seconds, may_stop_early=True)
        # Row 0 is the start. A target that has finished repeats its last row.
        phi = np.repeat(state.best.phi[None], len(epochs) + 1, axis=0)
        loss = np.repeat(state.best.loss[None], len(epochs) + 1, axis=0)
        gradient_norm, learning_rates = np.zeros(loss.shape), [np.nan]
        target_states = list(state.target_states)
        for row in range(1, len(epochs) + 1):
            phi[row], loss[row], gradient_norm[row] = phi[row - 1], loss[row - 1], gradient_norm[row - 1]
            step_sizes = []
            for target, solver in enumerate(self.solvers):
                if target_states[target].is_finished:
                    continue
                target_states[target], points = solver.step(target_states[target], context)
                first_point = 0 if row == 1 and np.isinf(state.best.loss[target]) else 1
                rows = slice(row - 1 + first_point, row + 1)
                phi[rows, :, target] = points.phi[first_point:, :, 0] * self.phi_scale[:, target]
                loss[rows, target] = points.loss[first_point:, 0]
                gradient_norm[rows, target] = points.gradient_norm[first_point:, 0]
                step_sizes.append(points.lr[-1])
            learning_rates.append(float(np.mean(step_sizes)))
            if all(target_state.is_finished for target_state in target_states):
                break

        count = len(learning_rates)
        steps = np.arange(state.epoch, state.epoch + count)
        trajectory = Trajectory.create(steps, steps, phi[:count], loss[:count], learning_rates, gradient_norm[:count])
        best = self._keep_best_iterates(trajectory, state.best)
        self.engine.move_to(best.phi)
        state = replace(
            state,
            epoch=int(steps[-1]),
            step=int(steps[-1]),
            target_states=tuple(target_states),
            best=best,
            gap=np.array([target_state.gap for target_state in target_states]),
            is_finished=all(target_state.is_finished for target_state in target_states),
        )
        return state, trajectory

    def describe_steps(self, state: PerTargetState) -> str:
        description = self.solvers[0].describe_steps(state.target_states[0])
        if not self.problem.loss.is_smooth:
            return f"{description}, on a sequence of smoothed losses"
        return description

    def _keep_best_iterates(self, trajectory: Trajectory, best: BestIterate) -> BestIterate:
        """Replace each point of `trajectory` in place by the best so far, since a step can increase the objective."""
        phi, loss = trajectory.phi, trajectory.loss
        if (unknown_mask := np.isnan(loss).any(1)).any():
            loss[unknown_mask] = self.engine.compute_losses(phi[unknown_mask])
        # A custom penalty can be a constraint that the initial point violates.
        has_feasible_start = self.problem.is_smooth or type(self.problem.penalty) is ElasticNet
        for row in range(0 if has_feasible_start else 1, len(phi)):
            best, worse_mask = best.merge_iterate(self.problem, phi[row], loss[row])
            phi[row], loss[row] = best
            trajectory.gradient_norm[row, worse_mask] = np.nan
        return best


def _compute_phi_scale(problem: Problem, shape: tuple[int, ...]) -> ndarray:
    """Return the factors on φ that complete the shared preconditioner for each target's own l2 strength."""
    excess_decay = problem.penalty.excess_decay if problem.penalty else None
    if excess_decay is None or problem.preconditioner is None:
        return np.ones(shape)
    return 1 / np.sqrt(1 + excess_decay / estimate_ridge_curvature(problem))


def _rescale_problem(problem: Problem, phi_scale: ndarray) -> Problem:
    """Return a single-target problem as a function of φ / `phi_scale`, which is 1 for the intercept."""
    if (phi_scale == 1).all():
        return problem
    assert problem.preconditioner is not None and problem.penalty is not None
    preconditioner = problem.preconditioner.scale_outputs(phi_scale[problem.intercept :])
    return replace(problem, preconditioner=preconditioner, penalty=problem.penalty.rescale(phi_scale))
