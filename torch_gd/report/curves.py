"""Plots of the loss: by epoch, by learning rate, by run, and along a regularization path."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy import ndarray

from torch_gd.errors import ConfigError
from torch_gd.report import layout
from torch_gd.report.context import PlotContext, Results, describe_first_output, subsample_indices
from torch_gd.report.layout import Limits
from torch_gd.report.lr_sweep import run_lr_sweep
from torch_gd.report.styles import DIVERGED_SUFFIX, Style, build_styles, escape_label, get_cycle_style
from torch_gd.results.penalty_path import PenaltyPath
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings

MAX_STEPWISE_EPOCHS = 5  # up to which the steps within an epoch are plotted too
MARKERS_PER_CURVE = 12
MAX_LOSS_FACTOR = 100.0  # the upper axis limit, relative to the highest initial loss
MIN_LOG_SCALE_RATIO = 30.0  # of the highest to the lowest loss; below it a log scale has too few ticks
LOSS_ROUNDING = 1e-14  # relative to the optimal loss; a smaller suboptimality is rounding error
MAX_LABELED_COEFFICIENTS = 8  # of a regularization path, the largest first
MAX_PLOTTED_COEFFICIENTS = 200
LEGEND_HEADROOM = 0.35  # above a regularization path, as a fraction of the axis range
MAX_RUN_TICKS = 24
VALIDATION_STYLE: Style = {"linewidth": 3.5, "alpha": 0.3}
SWEEP_COLORS = ["#56B4E9", "#0072B2", "#000000", "#D55E00"]
SWEEP_LINE_STYLES = [":", "--", "-", "-."]


class LossCurve(NamedTuple):
    """One line of a loss plot."""

    epochs: ndarray
    losses: ndarray
    style: Style


@use_standard_settings()
def loss(
    results: Results,
    ax: Axes | None = None,
    *,
    above_optimum: bool | None = None,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> Axes:
    """Plot each run's loss by epoch.

    Args:
        results: one result or several.
        ax: the axes to draw on; by default new ones.
        above_optimum: True subtracts each run's optimal loss. False plots the training and validation losses
            unchanged. The default is True unless there is validation data, or an optimum is unknown.
        xlim, ylim: the axis limits, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, or `above_optimum` is True and an optimum is unknown.
    """
    context = PlotContext.from_runs(results)
    has_validation = any(run.history.validation_loss is not None for run in context)
    needs_optima = not has_validation if above_optimum is None else above_optimum
    optimal_losses = [_find_optimal_loss(context, run) if needs_optima else None for run in context]
    subtracts_optima = None not in optimal_losses
    if above_optimum and not subtracts_optima:
        raise ConfigError("above_optimum=True needs the optimum of each run, which is not known. Omit above_optimum.")

    curves = []
    for run, style, optimal_loss in zip(context, build_styles(context.runs), optimal_losses, strict=True):
        epochs = to_host(run.history.epoch)
        indices = _select_history_indices(epochs)
        losses = to_host(run.history.loss)[indices]
        if subtracts_optima:
            losses = _subtract_optimum(losses, optimal_loss)
        style.update(markersize=4, markevery=max(1, len(indices) // MARKERS_PER_CURVE))
        curves.append(LossCurve(epochs[indices], losses, style))
        if run.history.validation_loss is not None and not subtracts_optima:
            losses = to_host(run.history.validation_loss)[indices]
            curves.append(LossCurve(epochs[indices], losses, VALIDATION_STYLE | {"color": style["color"]}))

    ax = layout.get_or_create_axes(ax)
    _draw_loss_curves(ax, curves)
    if subtracts_optima:
        has_one_objective = len(set(context.representatives)) == 1
        title = "Loss above the optimum" if has_one_objective else "Loss above each run's own optimum"
    elif has_validation:
        ax.plot([], [], color="k", **VALIDATION_STYLE, label="validation")
        title = "Training and validation loss"
    else:
        title = "Loss"
    ax.set(xlabel="epoch", ylabel="loss above the optimum" if subtracts_optima else "loss")
    return layout.format_axes(ax, title + _describe_target_sum(context), xlim, ylim, integer_x_ticks=True)


@use_standard_settings()
def sweep(result: Results, ax: Axes | None = None, *, xlim: Limits | None = None, ylim: Limits | None = None) -> Axes:
    """Plot batch gradient descent at four learning rates, from too slow to divergent.

    Args:
        result: the run whose data and objective are used; of several, the first.
        ax: the axes to draw on; by default new ones.
        xlim, ylim: the axis limits, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, or the run has no reference to its training data.
        DataError: if the training data was modified after `fit`.
    """
    context = PlotContext.from_runs(result)
    labels, all_losses, optimal_loss, title_suffix = run_lr_sweep(context.get_evaluator(context.runs[0]))
    curves = []
    for losses, label, color, line_style in zip(all_losses.T, labels, SWEEP_COLORS, SWEEP_LINE_STYLES, strict=True):
        style = {"label": label, "color": color, "linestyle": line_style}
        curves.append(LossCurve(np.arange(len(losses)), _subtract_optimum(losses, optimal_loss), style))
    ax = layout.get_or_create_axes(ax)
    _draw_loss_curves(ax, curves)
    ax.set(xlabel="epoch", ylabel="loss" if optimal_loss is None else "loss above the optimum")
    title = f"Batch descent at four learning rates{title_suffix}"
    title += describe_first_output(context.runs[0]) if context.runs[0].targets > 1 else ""
    return layout.format_axes(ax, title, xlim, ylim, integer_x_ticks=True)


@use_standard_settings()
def final_loss(results: Results, ax: Axes | None = None, *, ylim: Limits | None = None) -> Axes:
    """Plot the final training and validation loss of each run, with the runs along the x axis.

    Args:
        results: one result or several.
        ax: the axes to draw on; by default new ones.
        ylim: the limits of the y axis, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid.
    """
    context = PlotContext.from_runs(results)
    ax = layout.get_or_create_axes(ax)
    positions = np.arange(len(context.runs))
    losses = np.array([(None, None) if run.diverged else (run.loss, run.validation_loss) for run in context], float)
    for column, label in enumerate(["training", "validation"]):
        if np.isfinite(losses[:, column]).any():
            ax.plot(positions, losses[:, column], **get_cycle_style(column), label=label)
    _set_loss_scale(ax, losses)

    labels = [style["label"] for style in build_styles(context.runs)]
    option_name = labels[0].partition("=")[0]
    if all(label.startswith(f"{option_name}=") and label.count("=") == 1 for label in labels):
        labels = [label.partition("=")[2] for label in labels]
        ax.set_xlabel(option_name)
    layout.set_category_ticks(ax.xaxis, labels, stride=math.ceil(len(labels) / MAX_RUN_TICKS))
    ax.set_ylabel("loss")
    return layout.format_axes(ax, "Final loss" + _describe_target_sum(context), ylim=ylim)


@use_standard_settings()
def path(results: Results, ax: Axes | None = None, *, xlim: Limits | None = None, ylim: Limits | None = None) -> Axes:
    """Plot the regularization path: the coefficients, and on a second y axis the cross-validation loss.

    Args:
        results: one result or several. The coefficients are those of the first cross-validated run. Each run that
            cross-validated the same penalty adds its validation loss. With several targets, both are the first's.
        ax: the axes to draw on; by default new ones.
        xlim, ylim: the limits of the penalty axis and the coefficient axis, as (low, high).

    Returns:
        The axes of the coefficients.

    Raises:
        ConfigError: if an argument is invalid, or no run has `l1="cv"` or `l2="cv"`.
    """
    paths = {run: run.path for run in PlotContext.from_runs(results) if run.path}
    if not paths:
        raise ConfigError("results has no cross-validated run. Fit with l1='cv' or l2='cv'.")
    first_run, first_path = next(iter(paths.items()))
    penalty_name = first_path.penalty
    ax = layout.get_or_create_axes(ax)
    legend_entries = _draw_coefficients(ax, first_run, first_path)
    validation_ax = ax.twinx()
    paths = {run: penalty_path for run, penalty_path in paths.items() if penalty_path.penalty == penalty_name}
    legend_entries += _draw_validation_losses(validation_ax, paths)
    for axes in (ax, validation_ax):  # curves cross every corner, so the legend needs space above them
        low, high = axes.get_ylim()
        is_log = axes.get_yscale() == "log"
        axes.set_ylim(low, high * (high / low) ** LEGEND_HEADROOM if is_log else high + LEGEND_HEADROOM * (high - low))
    ax.set_zorder(validation_ax.get_zorder() + 1)  # so that the legend is above both axes
    ax.patch.set_visible(False)
    title = f"Regularization path of {penalty_name}{describe_first_output(first_run)}"
    return layout.format_axes(ax, title, xlim, ylim, legend_entries)


def _draw_coefficients(ax: Axes, run: Result, penalty_path: PenaltyPath) -> list[Line2D]:
    """Draw the coefficients and the selected strength, and return the labeled lines."""
    start = int(run.options.intercept)
    strengths, _, visited_mask = _select_first_target(penalty_path)
    coefficients = penalty_path.compute_theta(0).reshape(len(visited_mask), len(run.theta), -1)[visited_mask, start:, 0]
    order = np.argsort(-abs(coefficients).max(0), kind="stable")
    lines = []
    for rank, column in enumerate(order[:MAX_LABELED_COEFFICIENTS]):
        style: Style = get_cycle_style(rank) | {"marker": "", "label": escape_label(run.names[start + column])}
        lines += ax.plot(strengths, coefficients[:, column], **style)
    unlabeled_columns = order[MAX_LABELED_COEFFICIENTS:MAX_PLOTTED_COEFFICIENTS]
    if len(unlabeled_columns):
        ax.plot(strengths, coefficients[:, unlabeled_columns], color="0.75", linewidth=0.6, zorder=2)
    best, *other_strengths = np.ravel(penalty_path.best)
    label = f"selected: {penalty_path.penalty}={best:.3g}"
    lines.append(ax.axvline(best, color="0.3", linewidth=1, linestyle=":", label=label))
    if other_strengths:
        rug_style: Style = {"color": "0.3", "transform": ax.get_xaxis_transform(), "scaley": False}
        rug = np.unique(other_strengths)
        lines += ax.plot(rug, np.full(len(rug), 0.02), "|", label="selected for other targets", **rug_style)
    ax.set(xscale="log", xlabel=penalty_path.penalty, ylabel="coefficient")
    return lines


def _draw_validation_losses(ax: Axes, paths: dict[Result, PenaltyPath]) -> list[Line2D]:
    lines = []
    for penalty_path, run_style in zip(paths.values(), build_styles(list(paths)), strict=True):
        style: Style = VALIDATION_STYLE | {"label": "validation loss", "color": "k"}
        if len(paths) > 1:
            style.update(label=f"validation, {run_style['label']}", color=run_style["color"])
        lines += ax.plot(*_select_first_target(penalty_path)[:2], **style)
    ax.set_ylabel("validation loss")
    losses = np.concatenate([line.get_ydata() for line in lines])
    if 0 < MIN_LOG_SCALE_RATIO * losses.min() < losses.max():  # a linear scale would hide the minimum
        ax.set_yscale("log")
    return lines


def _select_first_target(penalty_path: PenaltyPath) -> tuple[ndarray, ndarray, ndarray]:
    """Return the strengths that the first target's search visited, their validation losses, and their mask."""
    strengths, losses = (
        to_host(values.reshape(len(values), -1)[:, 0]) for values in (penalty_path.values, penalty_path.validation_loss)
    )
    visited_mask = ~np.isnan(losses)
    return strengths[visited_mask], losses[visited_mask], visited_mask


def _find_optimal_loss(context: PlotContext, run: Result) -> float | None:
    """Return the optimal loss in the units of the history, summed over the targets."""
    optimum = context.find_optimum(run)
    return float((optimum.loss * optimum.parameterization.target_unit**2).sum()) if optimum else None


def _select_history_indices(epochs: ndarray) -> ndarray:
    """Return the indices to plot: the ends of epochs, or for a short run all recorded steps."""
    epoch_ends = np.flatnonzero(epochs % 1 == 0)
    if len(epoch_ends) <= MAX_STEPWISE_EPOCHS:
        return subsample_indices(len(epochs))
    return epoch_ends[subsample_indices(len(epoch_ends))]


def _describe_target_sum(context: PlotContext) -> str:
    target_count = context.runs[0].targets
    return f", summed over {target_count:,} targets" if target_count > 1 else ""


def _subtract_optimum(losses: ndarray, optimal_loss: float | None) -> ndarray:
    """Subtract `optimal_loss` if it is known, and clip at the rounding error, since a log scale cannot show 0."""
    if optimal_loss is None:
        return losses
    rounding_error = max(LOSS_ROUNDING * optimal_loss, np.finfo(float).eps ** 2 * losses[0], 1e-300)
    return np.maximum(losses - optimal_loss, rounding_error)


def _draw_loss_curves(ax: Axes, curves: list[LossCurve]) -> None:
    """Draw the curves, and cap the y axis so that a diverging one does not compress the others."""
    max_initial_loss = max(abs(curve.losses[0]) for curve in curves)
    final_losses = [curve.losses[-1] for curve in curves if DIVERGED_SUFFIX not in curve.style.get("label", "")]
    min_final_loss = min(filter(np.isfinite, final_losses), default=0)
    upper_limit = MAX_LOSS_FACTOR * (max(max_initial_loss, min_final_loss) or 1.0)
    for epochs, losses, style in curves:
        ax.plot(epochs, np.fmin(losses, layout.CLIP_FACTOR * upper_limit), **style)  # fmin clips NaN too
    visible_losses = np.concatenate([np.fmin(curve.losses, upper_limit) for curve in curves])
    _set_loss_scale(ax, visible_losses)
    if visible_losses.max() == upper_limit:
        ax.set_ylim(visible_losses.min() / 2 if visible_losses.min() > 0 else None, upper_limit)


def _set_loss_scale(ax: Axes, losses: ndarray) -> None:
    """Add a grid, and use a log scale if the losses are non-negative and span a wide range."""
    losses = losses[np.isfinite(losses)]
    if len(losses) and 0 <= MIN_LOG_SCALE_RATIO * losses.min() < losses.max():
        ax.set_yscale("log")
    ax.grid(alpha=0.3)
