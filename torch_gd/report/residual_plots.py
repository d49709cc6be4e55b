"""Residual diagnostics: residuals against fitted values, and the normal Q-Q plot."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from torch_gd.report import layout
from torch_gd.report.context import Results, describe_first_output, format_target_label
from torch_gd.report.layout import Limits
from torch_gd.report.samples import Sample, describe_samples, select_diagnostic_samples
from torch_gd.report.styles import SCATTER_STYLE
from torch_gd.results.predictor import Predictor
from torch_gd.system.settings import use_standard_settings

QUARTILES = (0.25, 0.75)  # the reference line of a Q-Q plot passes through them, as in R's `qqline`
MAX_EMPHASIZED_ROWS = 200  # so few points are drawn larger


@use_standard_settings()
def residuals(
    results: Results | Predictor,
    ax: Axes | None = None,
    *,
    X: Any = None,
    y: Any = None,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> Axes:
    """Plot the residuals, actual − predicted, against the fitted values.

    A generalized linear model has deviance residuals. A formula's target stays transformed, as in `log(price)`.

    Args:
        results: one result or several; with `X`, also a model from `load`.
        ax: the axes to draw on; by default new ones.
        X, y: new data, as for `evaluate`. By default the validation rows, or without any the training rows.
        xlim, ylim: the axis limits, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, or there is neither `X` nor a reference to the training data.
        DataError: if `X` and `y` do not match the model, or the training data was modified after `fit`.
    """
    ax = layout.get_or_create_axes(ax)
    samples = select_diagnostic_samples(results, X, y)
    errors = [sample.compute_residuals() for sample in samples]
    predictions = [sample.predicted for sample in samples]
    stable_indices = _find_stable_indices(samples)
    x_limits = layout.compute_limits([predictions[index] for index in stable_indices], predictions)
    y_limits = layout.compute_limits([np.zeros(1), *(errors[index] for index in stable_indices)], errors)
    lines = []
    for sample, values in zip(samples, errors, strict=True):
        points = layout.clip_for_rendering(sample.predicted, *x_limits), layout.clip_for_rendering(values, *y_limits)
        lines += ax.plot(*points, **_get_point_style(sample))
    ax.axhline(0, color="0.3", linewidth=1)
    predictor = samples[0].predictor
    ax.set(xlabel=f"fitted {format_target_label(predictor)}", ylabel=_get_residual_label(samples))
    title = f"Residuals against fitted values{describe_samples(samples)}{describe_first_output(predictor)}"
    return layout.format_axes(ax, title, xlim or x_limits, ylim or y_limits, lines if len(lines) > 1 else [])


@use_standard_settings()
def qq(
    results: Results | Predictor,
    ax: Axes | None = None,
    *,
    X: Any = None,
    y: Any = None,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> Axes:
    """Plot the sorted residuals against the quantiles of the standard normal distribution.

    Normal residuals follow the line, which passes through their quartiles. The arguments are those of `residuals`.
    """
    ax = layout.get_or_create_axes(ax)
    samples = select_diagnostic_samples(results, X, y)
    errors = [np.sort(sample.compute_residuals()) for sample in samples]
    stable_indices = _find_stable_indices(samples)
    y_limits = layout.compute_limits([errors[index] for index in stable_indices], errors)
    lines = []
    for sample, values in zip(samples, errors, strict=True):
        normal_quantiles = ndtri((np.arange(len(values)) + 0.5) / len(values))
        lines += ax.plot(normal_quantiles, layout.clip_for_rendering(values, *y_limits), **_get_point_style(sample))
    reference = layout.clip_for_rendering(np.nan_to_num(errors[stable_indices[0]]), *y_limits)
    ax.axline(*zip(ndtri(QUARTILES), np.quantile(reference, QUARTILES), strict=True), color="0.3", linewidth=1)
    ax.set(xlabel="standard normal quantile", ylabel=_get_residual_label(samples))
    title = f"Normal Q-Q plot of the residuals{describe_samples(samples)}{describe_first_output(samples[0].predictor)}"
    return layout.format_axes(ax, title, xlim, ylim or y_limits, lines if len(lines) > 1 else [])


def _find_stable_indices(samples: list[Sample]) -> list[int]:
    """Return the indices of the runs that set the axis limits: those that did not diverge, or else the first."""
    return [index for index, sample in enumerate(samples) if not getattr(sample.predictor, "diverged", False)] or [0]


def _get_point_style(sample: Sample) -> dict[str, Any]:
    emphasis = {"markersize": 5, "alpha": 0.6} if len(sample.y) <= MAX_EMPHASIZED_ROWS else {}
    return sample.style | SCATTER_STYLE | emphasis


def _get_residual_label(samples: list[Sample]) -> str:
    labels = ("deviance residual" if sample.has_deviance_residuals else "actual − predicted" for sample in samples)
    return " or ".join(dict.fromkeys(labels))
