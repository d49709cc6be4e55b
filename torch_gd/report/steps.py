"""A table of the first steps of a run, for checking a manual calculation."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from torch_gd.backends import reference
from torch_gd.data.dataset import Block
from torch_gd.errors import ConfigError
from torch_gd.model import schedules
from torch_gd.model.plan import Planner
from torch_gd.model.problem import Iterate, Problem
from torch_gd.results.prediction import has_identity_link
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.system.formatting import TextTable, format_vector

MAX_VECTOR_ENTRIES = 6


def step_table(result: Result, steps: int = 20) -> TextTable:
    """Tabulate each step's row indices (from 0), learning rate, residuals f(X) − y, gradient and new θ.

    Args:
        result: a run with an explicit `lr`. With several targets or classes, the table shows the first.
        steps: the maximum number of steps.

    Returns:
        A `str`, which a notebook displays as a table.

    Raises:
        ConfigError: if an argument is invalid; or if the run has `lr="auto"`, a preconditioner, an optimizer, a custom
            module or loss function, or streamed or distributed data.
    """
    if not isinstance(result, Result):
        raise ConfigError(f"result must be one run, such as runs[0]; got a {type(result).__name__}.")
    if not isinstance(steps, int) or steps < 1:
        raise ConfigError(f"steps must be a positive integer; got {steps!r}.")
    options, evaluator = result.options, result.diagnostics.evaluator
    if evaluator is None or options.has_automatic_lr or options.optimizer or evaluator.parameterization.preconditioner:
        raise ConfigError(
            "The step table needs an explicit lr, and no precondition, optimizer, custom module or loss function; "
            f"got lr={options.lr!r}, precondition={options.precondition!r} and optimizer={options.optimizer!r}."
        )
    problem = evaluator.parameterization.build_problem(evaluator.dataset)
    if problem.dataset.in_memory_block is None or problem.dataset.shard.is_distributed:
        raise ConfigError("The step table needs in-memory data in one process; this run is streamed or distributed.")

    rows = list(islice(_replay_steps(result, problem, steps), steps + 1))
    footer = [f"For {describe_first_column(result)}."] if result.theta.dim() > 1 else []
    if not has_identity_link(problem.loss):
        footer.append("A residual is the inverse link of the linear predictor, minus y.")
    header = ["step", "rows", "η", "residuals", "gradient", "θ"]
    return TextTable(header, [[step, *row] for step, row in enumerate(rows)], footer)


def describe_first_column(result: Result) -> str:
    """Return what the first of several columns of θ belongs to."""
    if result.classes is not None:
        return f"the first class, {result.classes[0]}"
    return f"the first target, {result.target_names[0]}"


def _replay_steps(result: Result, problem: Problem, max_steps: int) -> Iterator[list[Any]]:
    """Repeat the run on the reference back end. Yield the table cells of the initial θ, and then of each step."""
    options = result.options
    if options.method == "batch":
        full_batch = {"method": "minibatch", "batch_size": problem.dataset.n_samples, "sampling": "sequential"}
        options = options.model_copy(update=full_batch)
    theta = problem.to_tensor(to_host(result.history.theta[0]).reshape(problem.n_params, -1))
    state = Iterate(theta, torch.zeros_like(theta), options.momentum, options.nesterov)
    planner = Planner(problem.dataset, options, max_steps)

    def evaluate_lr(rows_drawn: Any, _batch_size: Any) -> Any:
        return schedules.evaluate_lr(options.lr, rows_drawn, (options.epochs or 1) * planner.rows_per_epoch)

    yield ["", "", "", "", _format_first_column(theta)]
    for plan in planner.iterate_plans(range(min(result.epochs, max_steps)), 0, evaluate_lr):
        previous_theta = state.theta
        for row_indices, lr, _, gradient in reference.iterate_steps(problem, plan, state):
            residuals = _compute_residuals(problem, plan.block.take_rows(row_indices), previous_theta)
            previous_theta = state.theta
            vectors = map(_format_first_column, (residuals, gradient, state.theta))
            yield [_format_first_column(row_indices), float(lr), *vectors]


def _compute_residuals(problem: Problem, block: Block, theta: torch.Tensor) -> torch.Tensor:
    """Return prediction − y. For softmax, y is one-hot and the prediction is the probability of each class."""
    design, y, _ = problem.build_design(block)
    predictions = problem.loss.inverse_link(design @ theta)
    if predictions.shape != y.shape:
        y = (y == torch.arange(predictions.shape[1], device=y.device)).to(y.dtype)
    return predictions - y


def _format_first_column(values: torch.Tensor) -> str:
    return format_vector(values.reshape(len(values), -1)[: MAX_VECTOR_ENTRIES + 1, 0].tolist(), MAX_VECTOR_ENTRIES)
