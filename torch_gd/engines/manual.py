"""The manual engine: hand-derived gradients, without autograd."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends import passes, reference
from torch_gd.backends.selection import BackendSelection, select_backend
from torch_gd.config.options import Options
from torch_gd.engines.base import BatchPath, Engine
from torch_gd.engines.quadratic import QuadraticModel
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Iterate, Problem


class ManualEngine(Engine):
    """Delegates its steps and passes to a back end. Without `options`, the steps have no momentum."""

    backend_selection: BackendSelection
    uses_hand_derived_gradients = True

    def __init__(self, problem: Problem, theta: Tensor, options: Options | None = None) -> None:
        super().__init__(problem)
        self.state = Iterate(theta, problem.to_tensor(np.zeros(theta.shape)))
        self.quadratic_model = QuadraticModel(problem)
        self.backend_selection = select_backend(problem, steps=options is not None and options.method != "batch")
        self.step_seconds = self.backend_selection.backend.step_seconds
        self.value_seconds = self.backend_selection.backend.value_seconds
        if options:
            self.state.momentum = options.momentum
            self.state.nesterov = options.nesterov
            if options.method == "batch" and not options.has_automatic_lr and options.kernel != "plain":
                self.uses_hessian = self.quadratic_model.is_cheaper_than(options.epochs or 0)

    @property
    def theta(self) -> Tensor:
        return self.state.theta

    def create_for_problem(self, problem: Problem, n_columns: int = 1) -> "ManualEngine":
        return ManualEngine(problem, problem.to_tensor(np.zeros((problem.n_params, n_columns))))

    def compute_gradient(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        return passes.compute_gradient(self.problem, theta)

    def step(self, gradient: ndarray, lr: Any, proximal: bool = True) -> None:
        problem = self.problem
        lr = problem.to_tensor(lr) if isinstance(lr, ndarray) and lr.ndim else float(lr)
        penalty = problem.device_penalty if proximal else None
        reference.apply_update(self.state, problem.to_tensor(gradient), lr, penalty)

    def run_plan(self, plan: Plan, record_at: ndarray) -> Tensor:
        return self.backend_selection.backend.run_plan(self.problem, plan, self.state, record_at)

    def compute_losses(self, thetas: ndarray, problem: Problem | None = None) -> ndarray:
        return passes.compute_losses(problem, thetas) if problem else self.quadratic_model.compute_losses(thetas)

    def run_batch_steps(self, learning_rates: ndarray) -> BatchPath:
        if self.uses_hessian:
            return self.quadratic_model.run_batch_steps(self.state, learning_rates)
        return super().run_batch_steps(learning_rates)

    def select_columns(self, columns: list[int]) -> "ManualEngine":
        state = self.state
        engine = copy.copy(self)  # shares the cached Hessian
        engine.state = replace(
            state,
            theta=state.theta[:, columns].contiguous(),
            velocity=state.velocity[:, columns].contiguous(),
            theta_sum=None if state.theta_sum is None else state.theta_sum[:, columns].contiguous(),
        )
        engine._last_evaluation = None
        return engine

    def start_averaging(self) -> None:
        self.state.theta_sum = torch.zeros_like(self.theta, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {"theta": self.state.theta, "velocity": self.state.velocity, "total": self.state.theta_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        template = self.theta
        self.state.theta = state["theta"].to(template).view_as(template)
        self.state.velocity = state["velocity"].to(template).view_as(template)
        self.state.theta_sum = None if state["total"] is None else state["total"].to(template.device).view_as(template)
