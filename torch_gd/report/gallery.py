"""Renders the plots of a run directory and of TensorBoard as PNG images in memory."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from torch_gd.report import fonts, plots
from torch_gd.report.context import PlotContext, Results
from torch_gd.results.coefficient_summary import has_named_features

PlotFunction = Callable[..., Any]


def render_default_plots(results: Results) -> dict[str, bytes]:
    """Return the PNG image of each plot that applies to these runs, by name."""
    context = PlotContext.from_runs(results)
    images = _render_model_plots(context) if _is_table_analysis(context) else _render_descent_plots(context)
    if len(context.runs) > 1 and any(run.validation_loss is not None for run in context):
        images["final_loss"] = render_png(context, plots.final_loss, constrained_layout=True)
    if any(run.path for run in context):
        images["path"] = render_png(context, plots.path, constrained_layout=True)
    return images


def _is_table_analysis(context: PlotContext) -> bool:
    """Return whether the runs fit a table with no `lr` and compare no algorithms, so that only the model matters."""
    algorithms = {(run.options.method, run.options.engine, run.options.precondition) for run in context}
    are_tuning_free = all(run.options.has_automatic_lr and not run.diverged for run in context)
    return (
        len(algorithms) == 1 and are_tuning_free and context.has_training_data and all(map(has_named_features, context))
    )


def _render_model_plots(context: PlotContext) -> dict[str, bytes]:
    is_classification = all(run.classes for run in context)
    functions: dict[str, PlotFunction] = {"coefficients": plots.coefficients}
    if is_classification:
        functions |= {"confusion": plots.confusion, "calibration": plots.calibration}
    else:
        functions |= {"residuals": plots.residuals, "qq": plots.qq}
    if context.runs[0].features <= (2 if is_classification else 1):  # a curve or a decision boundary
        functions["fit"] = plots.fitted
    return {name: render_png(context, function, constrained_layout=True) for name, function in functions.items()}


def _render_descent_plots(context: PlotContext) -> dict[str, bytes]:
    is_comparison = len(context.runs) > 1
    has_validation = any(run.validation_loss is not None for run in context)
    panels: list[PlotFunction] = [plots.loss]
    if has_validation and all(context.find_optimum(run) for run in context):
        panels.insert(0, partial(plots.loss, above_optimum=True))
    images = {"loss": render_png(context, *panels)}
    if context.has_contour:
        panels = [plots.contour, partial(plots.contour, zoom=True)] if is_comparison else [plots.contour]
        images["contour"] = render_png(context, *panels)
    if context.has_training_data:
        is_classification = all(run.classes for run in context)
        diagnostic_plot: PlotFunction = plots.calibration if is_classification else plots.residuals
        panels = [plots.fitted, diagnostic_plot] if context.runs[0].features > 1 else [plots.fitted]
        images["fit"] = render_png(context, *panels, constrained_layout=is_classification)
    return images


def render_png(context: PlotContext, *panels: PlotFunction, constrained_layout: bool = False) -> bytes:
    """Return one PNG image with a column for each of `panels`. `constrained_layout` draws the figure twice."""
    figure = Figure(figsize=(2.5 + 5 * len(panels), 5.5))
    if constrained_layout:
        figure.set_layout_engine("constrained")
    else:
        figure.subplots_adjust(left=0.15 / len(panels), right=0.94, bottom=0.1, top=0.89, wspace=0.3)
    for panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(context, ax)
    buffer = io.BytesIO()
    with fonts.suppress_glyph_warnings():
        figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
