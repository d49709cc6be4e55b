"""Plots of a classifier: its decision boundary, its probabilities, their calibration, and its confusion matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from numpy import ndarray
from torch import nn

from torch_gd.errors import ConfigError
from torch_gd.inputs.conversion import get_column_names
from torch_gd.report import layout
from torch_gd.report.context import Results, format_target_label
from torch_gd.report.layout import Limits
from torch_gd.report.samples import Sample, compute_logits, describe_samples, select_diagnostic_samples
from torch_gd.report.styles import COLORS, MARKERS, SCATTER_STYLE, Style, escape_label
from torch_gd.results.predictor import Predictor
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings

MAX_BOUNDARY_CLASSES = len(COLORS)
BOUNDARY_GRID_SIZE = 200  # points per axis
BOUNDARY_STYLE: Style = {"marker": "", "linewidth": 1.5}
MAX_LOGIT = 1e30  # a diverged run's logits are clipped, so that their differences are finite
MAX_SHOWN_CLASSES = 20  # on an axis
MAX_CLASS_LABEL_LENGTH = 16
JITTER_WIDTH = 0.7  # as a fraction of the distance between two classes
MAX_CALIBRATION_BINS = 10
MIN_CALIBRATION_BIN_ROWS = 15


@use_standard_settings()
def confusion(results: Results | Predictor, ax: Axes | None = None, *, X: Any = None, y: Any = None) -> Axes:
    """Plot the confusion matrix: the number of rows, or their weight, for each actual and predicted class.

    The color is the fraction of the actual class. Of more than 20 classes, the least frequent are merged.

    Args:
        results: a classifier; of several, the first. With `X`, also a model from `load`.
        ax: the axes to draw on; by default new ones.
        X, y: new data, as for `evaluate`. By default the validation rows, or without any the training rows.

    Returns:
        The axes.

    Raises:
        ConfigError: if the model is not a classifier, or there is neither `X` nor a reference to the training data.
        DataError: if `X` and `y` do not match the model, or the training data was modified after `fit`.
    """
    ax = layout.get_or_create_axes(ax)
    sample = _select_classifier_samples("confusion", results, X, y)[0]
    positions, labels = _assign_class_positions(sample)
    predicted = to_host(compute_logits(sample.predictor, sample.X)).argmax(1)
    counts = np.zeros((len(labels), len(labels)))
    np.add.at(counts, (positions[sample.y], positions[predicted]), sample.weight)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), np.finfo(float).tiny)

    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    font_size = np.clip(130 / len(labels), 6, 12)
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        text = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
        color = "white" if fractions[row, column] > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)
    layout.set_category_ticks(ax.xaxis, labels)
    layout.set_category_ticks(ax.yaxis, labels)
    ax.set(xlabel="predicted class", ylabel="actual class")
    accuracy = np.average(predicted == sample.y, weights=sample.weight)
    return layout.format_axes(ax, f"Confusion matrix{describe_samples([sample])}: accuracy {accuracy:.3g}")


@use_standard_settings()
def calibration(results: Results | Predictor, ax: Axes | None = None, *, X: Any = None, y: Any = None) -> Axes:
    """Plot the observed frequency against the predicted probability, in bins with equal numbers of rows.

    For two classes the probability is that of the second. For more, it is that of each row's predicted class. The
    arguments are those of `confusion`, but each of several results gets a curve.
    """
    ax = layout.get_or_create_axes(ax)
    samples = _select_classifier_samples("calibration", results, X, y)
    for sample in samples:
        probabilities = to_host(compute_logits(sample.predictor, sample.X).softmax(1))
        classes = np.ones(len(sample.y), int) if probabilities.shape[1] == 2 else probabilities.argmax(1)
        pairs = np.c_[probabilities[np.arange(len(classes)), classes], sample.y == classes]
        bin_count = np.clip(len(pairs) // MIN_CALIBRATION_BIN_ROWS, min(2, len(pairs)), MAX_CALIBRATION_BINS)
        # Rows with the same probability share a bin, so that their order does not matter.
        edges = np.quantile(pairs[:, 0], np.arange(1, bin_count) / bin_count)
        bin_indices = edges.searchsorted(pairs[:, 0])
        masks = [bin_indices == index for index in np.unique(bin_indices)]
        points = np.array([np.average(pairs[mask], 0, sample.weight[mask]) for mask in masks])
        style: Style = sample.style if len(samples) > 1 else sample.style | {"label": "model"}
        ax.plot(*points.T, **style)
    ax.plot([0, 1], [0, 1], ":", color="0.3", linewidth=1, label="calibrated")
    labels = samples[0].predictor.classes or ()
    event = f"class {escape_label(str(labels[1]))}" if len(labels) == 2 else "the predicted class"
    ax.set(xlabel=f"predicted probability of {event}", ylabel="observed frequency")
    return layout.format_axes(ax, f"Calibration{describe_samples(samples)}")


def draw_decision_boundaries(
    ax: Axes, samples: list[Sample], xlim: Limits | None, ylim: Limits | None
) -> list[Callable[[nn.Module], None]]:
    """Draw the rows of two features by class, and each run's boundary. Return the function that redraws each."""
    predictor, points = samples[0].predictor, to_host(samples[0].X.to_dense())
    labels = predictor.classes or ()
    xlim, ylim = xlim or layout.compute_limits([points[:, 0]]), ylim or layout.compute_limits([points[:, 1]])
    for index, label in enumerate(labels):
        style: Style = {
            "marker": MARKERS[index % len(MARKERS)],
            "color": COLORS[index],
            "markersize": 4.5,
            "alpha": 0.75,
        }
        ax.plot(*points[samples[0].y == index].T, **SCATTER_STYLE | style, label=escape_label(str(label)))
    grid = np.meshgrid(np.linspace(*xlim, BOUNDARY_GRID_SIZE), np.linspace(*ylim, BOUNDARY_GRID_SIZE))
    grid_rows = np.stack(grid, -1).reshape(-1, 2)
    artists: dict[Sample, list[Any]] = {sample: [] for sample in samples}

    def redraw_boundary(sample: Sample, model: nn.Module) -> None:
        while artists[sample]:
            artists[sample].pop().remove()
        logits = to_host(compute_logits(sample.predictor, grid_rows, model).nan_to_num().clamp(-MAX_LOGIT, MAX_LOGIT))
        logits = logits.reshape(*grid[0].shape, -1)
        line_style = {"colors": sample.style["color"], "linestyles": [sample.style["linestyle"]], "linewidths": 1.5}
        for index in np.unique(logits.argmax(-1))[1:]:  # the other regions' outlines include that of the first
            margin = logits[..., index] - np.delete(logits, index, -1).max(-1)
            artists[sample].append(ax.contour(*grid, margin, [0], zorder=4, **line_style))
        if len(samples) == 1:
            colormap = ListedColormap(COLORS[: len(labels)])
            regions: Style = {"extent": (*xlim, *ylim), "origin": "lower", "aspect": "auto", "interpolation": "nearest"}
            artists[sample].append(
                ax.imshow(logits.argmax(-1), colormap, vmin=-0.5, vmax=len(labels) - 0.5, alpha=0.12, **regions)
            )

    for sample in samples:
        redraw_boundary(sample, sample.predictor.model)
        if len(samples) > 1:
            ax.plot([], [], **sample.style | BOUNDARY_STYLE)
    x_label, y_label = map(escape_label, get_column_names(2, predictor.encoding))
    ax.set(xlabel=x_label, ylabel=y_label)
    layout.format_axes(ax, "Decision boundary", xlim, ylim)
    return [partial(redraw_boundary, sample) for sample in samples]


def draw_class_probabilities(
    ax: Axes, samples: list[Sample], xlim: Limits | None, ylim: Limits | None
) -> list[Callable[[nn.Module], None]]:
    """Draw the predicted probability of each row's class, by class. Return the function that redraws each run."""
    positions, labels = _assign_class_positions(samples[0])
    lines: dict[Sample, Line2D] = {}

    def redraw_points(sample: Sample, model: nn.Module) -> None:
        probabilities = to_host(compute_logits(sample.predictor, sample.X, model).softmax(1))
        lines[sample].set_ydata(probabilities[np.arange(len(sample.y)), sample.y])

    for index, sample in enumerate(samples):
        jitter = (index + np.random.default_rng(0).random(len(sample.y))) / len(samples) - 0.5
        (lines[sample],) = ax.plot(positions[sample.y] + JITTER_WIDTH * jitter, jitter, **sample.style | SCATTER_STYLE)
        redraw_points(sample, sample.predictor.model)
    layout.set_category_ticks(ax.xaxis, labels)
    ax.set(xlabel=f"actual {format_target_label(samples[0].predictor, names_class=False)}", ylabel="probability")
    legend_entries = list(lines.values()) if len(lines) > 1 else []
    layout.format_axes(ax, "Predicted probability of the actual class", xlim, ylim or (-0.03, 1.03), legend_entries)
    return [partial(redraw_points, sample) for sample in samples]


def _select_classifier_samples(plot_name: str, results: Results | Predictor, X: Any, y: Any) -> list[Sample]:
    samples = select_diagnostic_samples(results, X, y)
    if not all(sample.predictor.classes for sample in samples):
        raise ConfigError(f"plots.{plot_name} needs a classifier. Fit with loss='logistic' or loss='softmax'.")
    return samples


def _assign_class_positions(sample: Sample) -> tuple[ndarray, list[str]]:
    """Return each class's position on an axis, and each position's label. The least frequent may share the last."""
    classes = sample.predictor.classes or ()
    shown_count = len(classes) if len(classes) <= MAX_SHOWN_CLASSES else MAX_SHOWN_CLASSES - 1
    frequencies = np.bincount(sample.y, sample.weight, len(classes))
    shown_indices = np.sort(np.argsort(-frequencies, kind="stable")[:shown_count])
    positions = np.full(len(classes), shown_count)
    positions[shown_indices] = np.arange(shown_count)
    labels = [escape_label(str(classes[index]), MAX_CLASS_LABEL_LENGTH) for index in shown_indices]
    return positions, labels + [f"{len(classes) - shown_count:,} others"] * (shown_count < len(classes))
