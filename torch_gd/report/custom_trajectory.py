"""Wraps the iterates of a user's own training loop as results, so that the contour plot can draw them."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.config.options import Options
from torch_gd.config.validation import validate_section
from torch_gd.errors import ConfigError, ConvergenceWarning, warn
from torch_gd.inputs.conversion import as_inputs
from torch_gd.report.context import subsample_indices
from torch_gd.results.result import History, Result
from torch_gd.system.devices import to_host
from torch_gd.training.fitting import fit_model
from torch_gd.training.preparation import RunSpec

DIVERGENCE_FACTOR = 10.0  # a trajectory has diverged if its loss grows by this factor


def wrap_trajectories(trajectories: Any, X: Any, y: Any, loss: str) -> list[Result]:
    """Return the fit of X and y once per trajectory, with that trajectory as its history.

    Args:
        trajectories: a sequence of θ, or a mapping from labels to such sequences.
        X, y: the data of the loop. If θ has one component per column of X, the model has no separate intercept.
        loss: the name of the loop's loss.

    Raises:
        ConfigError: if a trajectory is not numeric, or its θ does not match the columns of X.
    """
    by_label = trajectories if isinstance(trajectories, Mapping) else {"trajectory": trajectories}
    thetas_by_label = {str(label): _stack_thetas(trajectory) for label, trajectory in by_label.items()}
    options = validate_section(Options, {"loss": loss})
    inputs = as_inputs(X, y, None, options)
    for notice in inputs.notices:
        warn(notice)
    n_features, n_targets = inputs.dataset.n_features, inputs.dataset.n_targets
    if n_targets > 1 or loss == "softmax":
        raise ConfigError("A trajectory needs a θ with one column: pass one target, and a loss other than softmax.")
    lengths = sorted({thetas.shape[1] for thetas in thetas_by_label.values()})
    if lengths not in ([n_features + 1], [n_features]):
        raise ConfigError(
            f"The θ of the trajectory has {' or '.join(map(str, lengths)) or 'no'} components; expected "
            f"{n_features + 1}: the intercept first, then one per column of X. "
            "Pass several trajectories as a dict by label."
        )
    # This fit only locates the optimum. Its warning on separable classes would seem to be about the user's loop.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        optimal_run = fit_model(inputs, RunSpec(options.model_copy(update={"intercept": lengths[0] > n_features})))
    return [_replace_history(optimal_run, thetas, label) for label, thetas in thetas_by_label.items()]


def _stack_thetas(trajectory: Any) -> ndarray:
    """Return an array of shape (n_points, n_params). Each θ may be a nested sequence, such as (bias, weight)."""

    def flatten_values(values: Any) -> ndarray:
        if isinstance(values, list | tuple):
            return np.concatenate([flatten_values(value) for value in values])
        return np.asarray(to_host(values.detach()) if isinstance(values, torch.Tensor) else values, float).ravel()

    try:
        thetas = np.stack([flatten_values(trajectory[index]) for index in subsample_indices(len(trajectory))])
    except (TypeError, ValueError) as error:
        raise ConfigError(
            "With X and y, the first argument must be a trajectory: a non-empty sequence of θ of equal length, or a "
            f"dict of trajectories by label; got {type(trajectory).__name__}. A Result needs no X and y; "
            "to plot it with a trajectory, pass its history.theta."
        ) from error
    if not np.isfinite(thetas[0]).all():
        raise ConfigError("The first θ of the trajectory is not finite. Store a copy of θ before each update.")
    return thetas


def _replace_history(run: Result, thetas: ndarray, label: str) -> Result:
    evaluator = run.diagnostics.evaluator
    assert evaluator is not None
    with np.errstate(all="ignore"):  # a diverging trajectory overflows
        phis = np.ascontiguousarray(evaluator.parameterization.to_phi(thetas.T).T[..., None])
        losses = evaluator.parameterization.to_total_loss(passes.compute_losses(evaluator.problem, phis))
    steps = torch.arange(len(thetas))
    history = History(torch.tensor(thetas), torch.tensor(losses), steps, steps, steps * torch.nan, None)
    return replace(run, history=history, label=label, diverged=not losses[-1] <= DIVERGENCE_FACTOR * losses[0])
