"""The standardized coefficients, with their confidence intervals."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray

from torch_gd.errors import ConfigError
from torch_gd.report import layout
from torch_gd.report.context import PlotContext, Results, describe_first_output
from torch_gd.report.layout import Limits
from torch_gd.report.styles import COLORS, Style, build_styles, escape_label, get_cycle_style
from torch_gd.results.result import Result
from torch_gd.system.settings import use_standard_settings

SERIES_SPREAD = 0.6  # of several series, as a fraction of the distance between two terms
TERM_LABEL_LENGTHS = (32, 48, 64)  # the first at which the labels are distinct is used
POINT_STYLE: Style = {"linestyle": "none", "markersize": 4}


class CoefficientSeries(NamedTuple):
    """The terms of one run, or of one class."""

    values: dict[str, ndarray]  # by term: the standardized coefficient, and the lower and the upper bound or NaN
    style: Style


@use_standard_settings()
def coefficients(results: Results, ax: Axes | None = None, *, max_terms: int = 25, xlim: Limits | None = None) -> Axes:
    """Plot the `standardized` coefficients of `to_frame`, the largest first, with their 95% confidence intervals.

    The intervals are those of `to_frame`. A collinear term has none, and a hollow marker. One softmax run gets a
    marker per class.

    Args:
        results: one result or several.
        ax: the axes to draw on; by default new ones.
        max_terms: the number of terms to show. The intercept is not among them.
        xlim: the limits of the x axis, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, all runs diverged, or a run has no reference to its training data.
        DataError: if the training data was modified after `fit`.
    """
    if not isinstance(max_terms, int) or max_terms < 1:
        raise ConfigError(f"max_terms must be an integer above 0; got {max_terms!r}.")
    context = PlotContext.from_runs(results)
    run_styles = [pair for pair in zip(context, build_styles(context.runs), strict=True) if not pair[0].diverged]
    if not run_styles:
        raise ConfigError("Every run diverged, so there are no coefficients to plot. Use plots.loss.")
    first_run = run_styles[0][0]
    tables = [_compute_standardized_values(context, run) for run, _ in run_styles]
    class_names = first_run.output_names if first_run.classes and len(context.runs) == 1 else []
    is_by_class = 1 < len(class_names) <= len(COLORS)
    if is_by_class:
        styles = [get_cycle_style(index) | {"label": escape_label(name)} for index, name in enumerate(class_names)]
        series = [_select_series(first_run, tables[0][:, index], style) for index, style in enumerate(styles)]
    else:
        series = [
            _select_series(run, table[:, 0], style) for (run, style), table in zip(run_styles, tables, strict=True)
        ]

    magnitudes: dict[str, float] = {}
    for values, _ in series:
        magnitudes |= {term: np.fmax(abs(row[0]), magnitudes.get(term, 0)) for term, row in values.items()}
    terms = sorted(magnitudes, key=lambda term: -magnitudes[term])[:max_terms]
    ax = layout.get_or_create_axes(ax)
    lines, has_intervals, has_collinear_terms = [], False, False
    for index, (values, style) in enumerate(series):
        estimates, lower, upper = np.array([values.get(term, [np.nan] * 3) for term in terms]).T
        positions = np.arange(len(terms)) + SERIES_SPREAD * ((index + 0.5) / len(series) - 0.5)
        ax.hlines(positions, lower, upper, color=style["color"], linewidth=1.4)
        lines += ax.plot(estimates, positions, **style | POINT_STYLE)
        if np.isfinite(lower).any():
            collinear_mask = np.isnan(lower) & np.isfinite(estimates)
            ax.plot(estimates[collinear_mask], positions[collinear_mask], **style | POINT_STYLE, mfc="white")
            has_intervals, has_collinear_terms = True, has_collinear_terms or bool(collinear_mask.any())
    legend_entries = lines if len(lines) > 1 else []
    if has_collinear_terms:
        legend_entries += ax.plot([], [], "s", color="0.2", mfc="white", label="no standard error")
    ax.axvline(0, color="0.3", linewidth=1)
    ax.grid(axis="y", alpha=0.3)
    label_lists = [[escape_label(term, length) for term in terms] for length in TERM_LABEL_LENGTHS]
    term_labels = max(label_lists, key=lambda labels: len(set(labels)))
    layout.set_category_ticks(ax.yaxis, term_labels)
    ax.set(xlabel="standardized coefficient", ylim=(len(terms) - 0.5, -0.5))

    separator = " " if term_labels is label_lists[0] else "\n"  # long labels make the axes narrow
    title = "Standardized coefficients" + (f"{separator}with 95% confidence intervals" if has_intervals else "")
    if len(terms) < len(magnitudes):
        title += f"\nthe {len(terms)} largest of {len(magnitudes):,} terms"
    title += "" if is_by_class else describe_first_output(first_run)
    return layout.format_axes(ax, title, xlim, legend_entries=legend_entries)


def _compute_standardized_values(context: PlotContext, run: Result) -> ndarray:
    """Return the standardized coefficients and their lower and upper bounds, of shape (n_params, n_outputs, 3)."""
    context.get_evaluator(run)  # raises without the training data, which determines the scale
    table = run.compute_coefficient_table()
    values = np.stack([table["standardized"], table["lower"], table["upper"]], -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = table["standardized"] / table["coefficient"]
    values[..., 1:] *= scale[..., None]
    return values


def _select_series(run: Result, values: ndarray, style: Style) -> CoefficientSeries:
    start = int(run.options.intercept)
    return CoefficientSeries(dict(zip(run.names[start:], values[start:], strict=True)), style)
