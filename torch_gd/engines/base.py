"""The interface between solvers and engines. θ has shape (n_params, k) throughout."""

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from torch_gd.backends import passes
from torch_gd.backends.selection import BackendSelection
from torch_gd.model.hypotheses import Linear
from torch_gd.model.plan import Plan
from torch_gd.model.problem import Problem
from torch_gd.system.devices import to_host


class BatchPath(NamedTuple):
    """The iterates of batch descent: the starting point, and the point after each step."""

    theta: ndarray  # (n_points, n_params, k)
    loss: ndarray  # (n_points, k)
    gradient_norm: ndarray  # (n_points, k)


class Engine(ABC):
    """Owns θ, and is the only source of gradients in its run, for the solver and the convergence checks alike."""

    # Estimated seconds per step, and per value of X in a step. They determine the size of plans, and no result.
    step_seconds = 1e-4
    value_seconds = 2e-9
    backend_selection: BackendSelection | None = None  # None if the steps use no back end
    uses_hand_derived_gradients = False
    uses_hessian = False  # whether batch steps use the Hessian instead of passes over the data
    max_epochs_per_group = sys.maxsize  # between two evaluations of the loss; `ResourceLimits` also bounds it

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._last_evaluation: tuple[ndarray, ndarray] | None = None  # loss and gradient after `run_batch_steps`

    @property
    @abstractmethod
    def theta(self) -> Tensor:
        """The current iterate."""

    @abstractmethod
    def create_for_problem(self, problem: Problem, n_columns: int = 1) -> "Engine":
        """Return an engine of the same kind for `problem`, without momentum, at θ = 0 with `n_columns` columns."""

    @abstractmethod
    def compute_gradient(self, theta: ndarray) -> tuple[ndarray, ndarray]:
        """Return the penalized loss over all rows, of shape (k,), and the gradient of its smooth part."""

    @abstractmethod
    def step(self, gradient: ndarray, lr: Any, proximal: bool = True) -> None:
        """Update θ ← θ − lr·gradient, and then apply the penalty's proximal operator if `proximal` is set."""

    @abstractmethod
    def run_plan(self, plan: Plan, record_at: ndarray) -> Tensor:
        """Run the steps of `plan`. Return θ after each step in `record_at`, or its running sum while averaging."""

    @abstractmethod
    def start_averaging(self) -> None:
        """Start accumulating the sum of θ over all later steps."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the state that resumes the run bit for bit. Its keys are part of the checkpoint format."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""

    def compute_losses(self, thetas: ndarray, problem: Problem | None = None) -> ndarray:
        """Return the loss of `problem`, by default the training problem, at a stack of θs. Shape: (n_points, k)."""
        return passes.compute_losses(problem or self.problem, thetas)

    def describe_update(self) -> str:
        """Return the description of the update rule for `Result.solver`."""
        return "gradient descent with an explicit learning rate"

    def select_columns(self, columns: list[int]) -> "Engine":
        """Return an engine that continues from these columns of θ. Only the manual engine supports it."""
        raise NotImplementedError(f"{type(self).__name__} cannot train the columns of θ as separate runs.")

    def export_module(self, theta: Tensor) -> nn.Module:
        """Return the model that the engine trains, on the problem's columns, with the parameters `theta`."""
        return Linear(self.problem.n_params - self.problem.intercept, self.problem.intercept, theta=theta)

    def move_to(self, theta: ndarray) -> None:
        """Move the iterate to `theta` with one gradient step of learning rate 1."""
        self.step(to_host(self.theta) - theta, 1.0, proximal=False)

    def run_batch_steps(self, learning_rates: ndarray) -> BatchPath:
        """Take one full-batch step per row of `learning_rates`, which has shape (n_steps,) or (n_steps, k)."""
        theta = to_host(self.theta)
        loss, gradient = self._last_evaluation or self.compute_gradient(theta)
        points = [(theta, loss, np.linalg.norm(gradient, axis=0))]
        for lr in learning_rates:
            self.step(gradient, lr)
            theta = to_host(self.theta)
            self._last_evaluation = self.compute_gradient(theta)
            loss, gradient = self._last_evaluation
            points.append((theta, loss, np.linalg.norm(gradient, axis=0)))
        return BatchPath(*map(np.array, zip(*points, strict=True)))
