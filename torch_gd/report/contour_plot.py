"""The trajectories of gradient descent on a contour plot of the loss."""

from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.lines import Line2D
from numpy import ndarray

from torch_gd.errors import ConfigError
from torch_gd.report import layout
from torch_gd.report.context import PlotContext, Results, describe_first_output, select_first_output, subsample_indices
from torch_gd.report.custom_trajectory import wrap_trajectories
from torch_gd.report.layout import Limits
from torch_gd.report.loss_slice import LossSlice, Plane
from torch_gd.report.styles import Style, build_styles, escape_label
from torch_gd.results.comparison import has_same_objective
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.system.settings import use_standard_settings

MAX_LOSS_FACTOR = 4.0  # relative to the initial loss; points with a higher loss do not extend the axis limits
DIVERGED_LOSS_FACTOR = 30.0  # the same if all runs diverged, so that the growing oscillation is visible
MAX_DIVERGED_STEPS = 3  # of such points, for a run that diverged
ZOOM_FRACTION = 0.02  # a zoom starts after this fraction of the points, and within this fraction of the decrease
AXIS_MARGIN = 0.12  # on each side, as a fraction of the trajectories' extent
LEVEL_COUNT = 16
MAX_PLOTTED_LOSS = 1e300
OVERLAY_LEVELS = (0.02, 0.1)  # the levels of each of several objectives, as fractions of the loss's range
MAX_OVERLAID_OBJECTIVES = 4  # with more, no contour lines are drawn
MAX_MARKED_STEPS = 25
MAX_SHORT_THETA = 12  # in a longer θ the first two coefficients are often 0, so the default is the largest two
OPTIMUM_STYLE: Style = {"marker": "*", "linestyle": "none", "mec": "black", "markersize": 16, "zorder": 7}


class ProjectedTrajectory(NamedTuple):
    """A run's history in plot coordinates."""

    history_indices: ndarray  # (n_points,)
    points: ndarray  # (n_points, 2)
    visible_mask: ndarray  # the points that the axis limits must contain


@use_standard_settings()
def contour(
    results: Results | Any,
    ax: Axes | None = None,
    components: tuple[int, int] | None = None,
    zoom: bool = False,
    *,
    X: Any = None,
    y: Any = None,
    loss: str = "mse",
    basis: Literal["auto", "theta", "descent"] = "auto",
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> Axes:
    """Plot the contours of the loss over two components of θ, with each run's trajectory.

    Args:
        results: one result or several. Each distinct objective gets its own optimum and contour lines. With `X` and
            `y`, the trajectory of your own loop: a sequence of θ, intercept first, or a dict of them by label.
        ax: the axes to draw on; by default new ones.
        components: two indices into θ. By default the first two coefficients, or for a long θ the largest two.
        zoom: whether to show only the ends of the trajectories.
        X, y, loss: the data and the name of the loss that your own loop minimizes, as for `fit`.
        basis: "theta" plots in the user's units. "descent" plots in the first run's preconditioned coordinates, with
            an equal aspect ratio. "auto" is "descent" if all runs have the same explicit `precondition`.
        xlim, ylim: the axis limits, as (low, high).

    Returns:
        The axes.

    Raises:
        ConfigError: if an argument is invalid, θ has one component, or a run has no reference to its training data.
        DataError: if the training data was modified after `fit`.
    """
    if X is not None:
        results = wrap_trajectories(results, X, y, loss)
    return draw_contour(PlotContext.from_runs(results), ax, components, zoom, basis, xlim, ylim)[0]


def draw_contour(
    context: PlotContext,
    ax: Axes | None,
    components: tuple[int, int] | None = None,
    zoom: bool = False,
    basis: str = "auto",
    xlim: Limits | None = None,
    ylim: Limits | None = None,
) -> tuple[Axes, list[tuple[Line2D, ProjectedTrajectory]]]:
    """Draw `contour`. Also return each run's line and trajectory."""
    representatives = _find_contour_representatives(context)
    objective_runs = list(dict.fromkeys(representatives))  # one run per distinct objective
    is_descent_basis = _uses_descent_basis(context, basis, len(objective_runs))
    planes = _build_planes(context, objective_runs, components, is_descent_basis)
    loss_factor = DIVERGED_LOSS_FACTOR if all(run.diverged for run in context) else MAX_LOSS_FACTOR
    trajectories = [
        _project_trajectory(run, planes[representative], zoom, loss_factor)
        for run, representative in zip(context, representatives, strict=True)
    ]
    optima = {run: optimum for run in objective_runs if (optimum := context.find_optimum(run))}
    optimal_points = {run: planes[run].project_points(optimum.theta.T[:1]) for run, optimum in optima.items()}
    low, high = _compute_limits(trajectories, list(optimal_points.values()), is_descent_basis, xlim, ylim)

    ax = layout.get_or_create_axes(ax)
    styles = build_styles(context.runs)
    overlay_colors = {}
    if len(objective_runs) > 1:
        overlay_colors = {run: styles[context.runs.index(run)]["color"] for run in objective_runs}
    if len(objective_runs) <= MAX_OVERLAID_OBJECTIVES:
        for run, plane in planes.items():
            key = run, plane.components, plane.is_preconditioned
            if key not in context.slice_cache:
                origin = optima[run].theta if run in optima else _get_reference_theta(run)
                context.slice_cache[key] = LossSlice(plane, origin, high - low, optima.get(run))
            _draw_levels(ax, context.slice_cache[key], low, high, overlay_colors.get(run))
    lines = _draw_trajectories(ax, trajectories, styles, low, high)
    for run, point in optimal_points.items():
        label = None if overlay_colors else "optimum"
        ax.plot(*point.T, color=overlay_colors.get(run, "#F0E442"), label=label, **OPTIMUM_STYLE)
    if overlay_colors and optima:
        ax.plot([], [], color="white", label="each run's own optimum", **OPTIMUM_STYLE)

    plane = planes[objective_runs[0]]
    x_label, y_label = (_format_axis_label(context.runs[0], plane, index) for index in plane.components)
    ax.set(xlabel=x_label, ylabel=y_label)
    if is_descent_basis:
        ax.set_aspect("equal")
    layout.format_axes(ax, _format_title(context, zoom, bool(optima)), (low[0], high[0]), (low[1], high[1]))
    return ax, lines


def _find_contour_representatives(context: PlotContext) -> list[Result]:
    """Return, for each run, the first run with the same contours. All unpenalized squared losses plot the MSE."""

    def has_same_contours(first: Result, second: Result) -> bool:
        problems = [context.get_evaluator(run).problem for run in (first, second)]
        plots_mse = all(problem.loss.quadratic and problem.penalty is None for problem in problems)
        return first is second or (plots_mse and has_same_objective(first, second, ignore_loss=True))

    candidates = context.representatives
    return [next(other for other in candidates if has_same_contours(run, other)) for run in candidates]


def _uses_descent_basis(context: PlotContext, basis: str, objective_count: int) -> bool:
    if basis not in ("auto", "theta", "descent"):
        raise ConfigError(f"basis must be 'auto', 'theta' or 'descent'; got {basis!r}.")
    if basis == "descent" and objective_count > 1:
        raise ConfigError(
            f"basis='descent' needs one objective, but these runs have {objective_count}. "
            "Plot each run separately, or use basis='theta'."
        )
    if basis != "auto":
        return basis == "descent"
    has_same_precondition = {run.options.precondition for run in context} in ({"standardize"}, {"whiten"})
    n_params = context.get_evaluator(context.runs[0]).problem.n_params
    return objective_count == 1 and has_same_precondition and n_params > 1


def _build_planes(
    context: PlotContext, objective_runs: list[Result], components: Any, is_descent_basis: bool
) -> dict[Result, Plane]:
    """Validate `components`, and return the plane of each of `objective_runs`."""
    evaluator = context.get_evaluator(objective_runs[0])
    is_preconditioned = is_descent_basis and evaluator.parameterization.preconditioner is not None
    n_params = evaluator.problem.n_params if is_preconditioned else min(len(run.theta) for run in context)
    if n_params < 2:
        raise ConfigError(f"A contour plot needs a θ of two or more components; got {n_params}. Use plots.loss.")
    if components is None:
        components = _select_default_components(objective_runs[0], n_params, is_preconditioned)
    indices = tuple(components) if np.ndim(components) == 1 else ()
    are_in_range = all(isinstance(index, int | np.integer) and 0 <= index < n_params for index in indices)
    if len(indices) != 2 or indices[0] == indices[1] or not are_in_range:
        raise ConfigError(f"components must be two different indices below {n_params}; got {components!r}.")
    return {run: Plane(context.get_evaluator(run), indices, is_preconditioned) for run in objective_runs}


def _select_default_components(run: Result, n_params: int, is_preconditioned: bool) -> tuple[int, int]:
    """Skip the intercept if there are two coefficients: its scale would stretch the contours into parallel lines."""
    start = int(run.options.intercept and n_params > 2)
    if n_params <= MAX_SHORT_THETA or is_preconditioned:
        return start, start + 1
    first, second = sorted(start + np.argsort(-abs(_get_reference_theta(run)[start:n_params, 0]), kind="stable")[:2])
    return int(first), int(second)


def _get_reference_theta(run: Result) -> ndarray:
    """Return the final θ, or the initial θ if the run diverged, of shape (n_params, n_outputs)."""
    return to_host(run.history.theta[0] if run.diverged else run.theta).reshape(len(run.theta), -1)


def _project_trajectory(run: Result, plane: Plane, zoom: bool, loss_factor: float) -> ProjectedTrajectory:
    indices = subsample_indices(len(run.history))
    thetas = select_first_output(run, run.history.theta[indices])
    losses = to_host(run.history.loss)[indices]
    visible_mask = losses <= loss_factor * losses[0]
    plotted_mask = np.isfinite(thetas).all(1)
    if run.diverged:  # later steps would only cross the whole plot repeatedly
        plotted_mask &= (~visible_mask).cumsum() <= MAX_DIVERGED_STEPS
    indices, thetas, losses, visible_mask = (values[plotted_mask] for values in (indices, thetas, losses, visible_mask))
    if zoom:
        remaining_decrease = losses - np.nanmin(losses)
        visible_mask &= (remaining_decrease <= ZOOM_FRACTION * remaining_decrease[0]) & (not run.diverged)
        visible_mask[: int(ZOOM_FRACTION * len(indices))] = False
    return ProjectedTrajectory(indices, plane.project_points(thetas), visible_mask)


def _compute_limits(
    trajectories: list[ProjectedTrajectory], optima: list[ndarray], is_square: bool, xlim: Any, ylim: Any
) -> tuple[ndarray, ndarray]:
    """Return the lower left and the upper right corner of the axes."""
    points = np.concatenate([trajectory.points[trajectory.visible_mask] for trajectory in trajectories] + optima)
    if len(points) == 0:
        points = trajectories[0].points[:1]
    center = (points.max(0) + points.min(0)) / 2
    extent = np.ptp(points, axis=0)
    extent = np.where(extent > 1e-9 * abs(center), extent, np.maximum(abs(center), 1) / 4)
    half_width = (0.5 + AXIS_MARGIN) * (extent.max() if is_square else extent)
    low, high = center - half_width, center + half_width
    for axis, limits in enumerate([layout.validate_limits("xlim", xlim), layout.validate_limits("ylim", ylim)]):
        if limits is not None:
            low[axis], high[axis] = limits
    return low, high


def _draw_levels(ax: Axes, loss_slice: LossSlice, low: ndarray, high: ndarray, overlay_color: str | None) -> None:
    """Draw filled contours with a color bar; or for one of several objectives, a few lines in `overlay_color`."""
    x, y, loss = loss_slice.evaluate_grid(low, high)
    loss = np.fmin(loss, MAX_PLOTTED_LOSS)  # an exponential may overflow
    min_loss = loss.min()
    loss_range = max(loss.max() - min_loss, 1e-9 * abs(min_loss), 1e-300)
    # With squared fractions, the contour lines of a quadratic loss are evenly spaced.
    fractions = np.array(OVERLAY_LEVELS) if overlay_color else np.linspace(0, 1, LEVEL_COUNT + 1) ** 2
    levels = min_loss + loss_range * fractions
    if not loss_slice.problem.loss.is_residual_based:  # an exponential's range is concentrated in one corner
        quantiles = np.quantile(loss, fractions)
        levels = quantiles if (np.diff(quantiles) > 0).all() else levels
    if overlay_color:
        ax.contour(x, y, loss, levels, colors=overlay_color, linewidths=0.6, alpha=0.5)
        return
    colormap = ListedColormap(colormaps["YlGnBu"](np.linspace(0, 0.42, LEVEL_COUNT)))
    filled_contours = ax.contourf(x, y, loss, levels, cmap=colormap, norm=BoundaryNorm(levels, LEVEL_COUNT))
    ax.contour(x, y, loss, levels[1:], colors="0.45", linewidths=0.3)
    ax.figure.colorbar(filled_contours, ax=ax, label=loss_slice.label, format="%.4g", ticks=levels[::4])


def _draw_trajectories(
    ax: Axes, trajectories: list[ProjectedTrajectory], styles: list[Style], low: ndarray, high: ndarray
) -> list[tuple[Line2D, ProjectedTrajectory]]:
    """Draw each trajectory with a marker at its start, and return its line and its clipped points."""
    lines = []
    for trajectory, style in zip(trajectories, styles, strict=True):
        points = layout.clip_for_rendering(trajectory.points, low, high)
        (line,) = ax.plot(*points.T, **style, markersize=4, markevery=list(range(min(len(points), MAX_MARKED_STEPS))))
        ax.plot(*points[0], style["marker"], color=style["color"], mfc="white", markersize=10, mew=2, zorder=6)
        lines.append((line, trajectory._replace(points=points)))
    ax.plot([], [], "o", color="0.3", mfc="white", markersize=9, mew=2, label="start")
    return lines


def _format_title(context: PlotContext, zoom: bool, has_optimum: bool) -> str:
    title = "Trajectories"
    if zoom:
        title = "Near the optimum" if has_optimum else "Near the end"
    n_params = max(len(run.theta) for run in context)
    if n_params > 2:
        title += f", on a slice through the {'optimum' if has_optimum else 'last θ'} (2 of {n_params:,} parameters)"
    return title + describe_first_output(context.runs[0])


def _format_axis_label(run: Result, plane: Plane, index: int) -> str:
    preconditioner = plane.evaluator.parameterization.preconditioner
    if not plane.is_preconditioned or preconditioner is None:
        return f"θ{index} ({escape_label(run.names[index])})"
    if index == 0 and run.options.intercept:
        return "φ0 (the prediction at the mean)"
    if preconditioner.whitening_matrix is None:
        return f"φ{index} ({escape_label(run.names[index])}, standardized)"
    return f"φ{index} (whitened)"
