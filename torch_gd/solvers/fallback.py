"""Composition of two solvers: a cheap one first, and a general one if the first abandons the problem."""

from dataclasses import replace
from typing import Any

from torch_gd.model.problem import Problem
from torch_gd.solvers.base import StepContext, Termination
from torch_gd.solvers.certified import CertifiedSolver, CertifiedState
from torch_gd.solvers.trajectory import Trajectory


class FallbackSolver(CertifiedSolver[Any]):
    """Delegates to `primary` until that reports `Termination.ABANDONED`, and from then on to `fallback`.

    Its state is that of the active solver. `description` describes a run that has fallen back.
    """

    def __init__(self, primary: CertifiedSolver[Any], fallback: CertifiedSolver[Any], description: str) -> None:
        super().__init__(primary.engine, primary.tol)
        self.primary, self.fallback, self.description = primary, fallback, description

    def init_state(self) -> CertifiedState:
        return self.primary.init_state()

    def step(self, state: CertifiedState, context: StepContext) -> tuple[CertifiedState, Trajectory]:
        if not (state.is_fallback or state.is_abandoned):
            new_state, trajectory = self.primary.step(state, context)
            if new_state.epoch > state.epoch:
                return new_state, trajectory
            state = new_state  # abandoned before any update
        if state.is_abandoned:
            state = replace(self.fallback.take_over(state), is_fallback=True)
        return self.fallback.step(state, context)

    def check_termination(self, state: CertifiedState) -> Termination | None:
        return Termination.FINISHED if state.is_finished else None

    def describe_steps(self, state: CertifiedState) -> str:
        return self.description if state.is_fallback else self.primary.describe_steps(state)

    def load_state(self, values: dict[str, Any]) -> CertifiedState:
        return (self.fallback if values.get("is_fallback") else self.primary).load_state(values)

    def warm_start(self, state: CertifiedState, previous_problem: Problem) -> CertifiedState:
        solver = self.fallback if state.is_fallback else self.primary
        return replace(solver.warm_start(state, previous_problem), is_fallback=state.is_fallback)
