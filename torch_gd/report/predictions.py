"""The plot of the fitted model on a sample of the training data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy import ndarray
from torch import nn

from torch_gd.inputs.conversion import get_column_names
from torch_gd.report import layout
from torch_gd.report.classification import MAX_BOUNDARY_CLASSES, draw_class_probabilities, draw_decision_boundaries
from torch_gd.report.context import PlotContext, Results, describe_first_output, format_target_label
from torch_gd.report.layout import Limits
from torch_gd.report.samples import Sample, predict_first_output, select_training_samples
from torch_gd.report.styles import SCATTER_STYLE, Style, escape_label
from torch_gd.results.comparison import has_same_data
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings

Redraw = Callable[[nn.Module], None]  # replaces one run's predictions in a plot with those of another model

CURVE_POINTS = 200
MARKER_INTERVAL = 40  # in points of a curve
MARKER_OFFSET = 13  # per run, so that the markers of identical curves do not overlap
MAX_EMPHASIZED_ROWS = 50  # so few data points are drawn larger, and above the curves


@use_standard_settings()
def fitted(results: Results, ax: Axes | None = None, *, xlim: Limits | None = None, ylim: Limits | None = None) -> Axes:
    """Plot the training data with each fitted curve; with several features, the predicted against the actual values.

    A classifier of two features is plotted as its decision boundary, and one of more features as the predicted
    probability of each row's class.

    Args:
        results: one result or several.
        ax: the axes to draw on; by default new ones.
        xlim, ylim: the axis limits, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, or a run has no reference to its training data.
        DataError: if the training data was modified after `fit`.
    """
    return draw_fit(PlotContext.from_runs(results), ax, xlim, ylim)[0]


def draw_fit(
    context: PlotContext, ax: Axes | None, xlim: Limits | None = None, ylim: Limits | None = None
) -> tuple[Axes, list[Redraw]]:
    """Draw `fitted`. Also return, for each run, the function that redraws its predictions."""
    samples, first_run = select_training_samples(context), context.runs[0]
    xlim, ylim = layout.validate_limits("xlim", xlim), layout.validate_limits("ylim", ylim)
    ax = layout.get_or_create_axes(ax)
    feature_counts = {run.features for run in context}
    is_univariate = feature_counts == {1}
    if first_run.classes and not is_univariate and all(run.classes == first_run.classes for run in context):
        has_boundary = feature_counts == {2} and len(first_run.classes) <= MAX_BOUNDARY_CLASSES
        return ax, (draw_decision_boundaries if has_boundary else draw_class_probabilities)(ax, samples, xlim, ylim)

    inputs: list[Any] = [sample.X for sample in samples]
    if is_univariate:
        features = [to_host(X.to_dense())[:, 0] for X in inputs]
        low, high = xlim or (min(map(np.min, features)), max(map(np.max, features)))
        inputs = [np.linspace(low, high, CURVE_POINTS)] * len(inputs)
    predictions = [predict_first_output(run, X) for run, X in zip(context, inputs, strict=True)]
    ylim = ylim or layout.compute_limits([sample.actual for sample in samples], predictions)
    predictions = [layout.clip_for_rendering(values, *ylim) for values in predictions]

    target_label = format_target_label(first_run)
    if is_univariate:
        lines = _draw_curves(ax, samples, features, inputs[0], predictions)
        ax.set(xlabel=escape_label(get_column_names(1, first_run.encoding)[0]), ylabel=target_label)
        title = "Fitted curve"
        legend_entries = [ax.lines[0], *lines]
    else:
        lines = [
            ax.plot(sample.actual, values, **sample.style | SCATTER_STYLE)[0]
            for sample, values in zip(samples, predictions, strict=True)
        ]
        ax.axline((samples[0].actual.mean(),) * 2, slope=1, color="0.3", linewidth=1)
        ax.set(xlabel=f"actual {target_label}", ylabel="predicted")
        title = "Predicted against actual"
        legend_entries = lines if len(lines) > 1 else []
    layout.format_axes(ax, title + describe_first_output(first_run), xlim, ylim, legend_entries)

    def redraw_line(index: int, model: nn.Module) -> None:
        values = predict_first_output(context.runs[index], inputs[index], model)
        lines[index].set_ydata(layout.clip_for_rendering(values, *ax.get_ylim()))

    return ax, [partial(redraw_line, index) for index in range(len(lines))]


def _draw_curves(
    ax: Axes, samples: list[Sample], features: list[ndarray], grid: ndarray, predictions: list[ndarray]
) -> list[Line2D]:
    """Draw each distinct sample and each run's `predictions` on `grid`, and return the curves."""
    is_small = len(features[0]) <= MAX_EMPHASIZED_ROWS
    data_style: Style = {"color": "0.2", "markersize": 10, "zorder": 5} if is_small else {"color": "0.55"}
    ax.plot(features[0], samples[0].actual, ".", label="data", **data_style)
    lines = []
    for index, sample in enumerate(samples):
        if not has_same_data(sample.dataset, samples[0].dataset):
            ax.plot(features[index], sample.actual, ".", color=sample.style["color"], alpha=0.3)
        markevery = MARKER_OFFSET * index % MARKER_INTERVAL, MARKER_INTERVAL
        curve_style: Style = {"linewidth": 1.5, "markevery": markevery, "markersize": 5, "markerfacecolor": "white"}
        lines += ax.plot(grid, predictions[index], **sample.style | curve_style)
    return lines
