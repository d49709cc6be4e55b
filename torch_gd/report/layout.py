"""Axes, titles, ticks and legends that adapt to the size of the axes."""

import math
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from torch_gd.errors import ConfigError
from torch_gd.report import fonts

Limits = tuple[float, float]

FIGURE_SIZE = (7.5, 5.5)  # inches
CLIP_FACTOR = 1e3  # in axis ranges; rendering values that lie further outside the axes would overflow
# In fractions of the data's range, on each side
MAX_AXIS_EXTENSION = 0.3  # for optional values outside that range
AXIS_MARGIN = 0.05
# In points
MIN_TITLE_FONT_SIZE = 9  # a title that is too long for it is wrapped
MAX_TITLE_FONT_SIZE = 12
LEGEND_FONT_SIZES = (9, 8, 7, 6, 5)  # the largest that fits is used
X_TICK_SPACING = 55
# In multiples of the font size
CHARACTER_WIDTH = 0.6
LEGEND_HANDLE_WIDTH = 3.5
LINE_HEIGHT = 1.35
# In fractions of the axes
LEGEND_HEIGHT = 0.3  # a taller legend gets more columns
MAX_LEGEND_WIDTH = 0.95
MAX_LEGEND_AREA = 0.22  # a larger legend gets a smaller font

MAX_AXIS_VALUE = 1e290  # Matplotlib's transforms overflow beyond it
MAX_TICK_CHARACTERS = 50  # of all unrotated labels on an x axis
MAX_LEGEND_ENTRIES = 16  # twelve runs, and the marker symbols
LEGEND_SPACING: dict[str, Any] = {"labelspacing": 0.25, "columnspacing": 0.8, "handletextpad": 0.4, "markerscale": 0.8}


def get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes. In a notebook pyplot creates them, so that the cell displays the figure."""
    if isinstance(ax, Axes):
        return ax
    if ax is not None:
        raise ConfigError(f"ax must be Matplotlib axes; got {type(ax).__name__}. Pass data by keyword: X=X, y=y.")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        from matplotlib import pyplot

        return pyplot.figure(figsize=FIGURE_SIZE, layout="constrained").add_subplot()
    return Figure(figsize=FIGURE_SIZE, layout="constrained").add_subplot()


def validate_limits(parameter_name: str, limits: Any, scale: str = "linear") -> Limits | None:
    """Return the user's `limits` for an axis with this `scale` as two floats, or None if there are none."""
    if limits is None:
        return None
    try:
        low, high = map(float, limits)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ConfigError(f"{parameter_name} must be two finite numbers in increasing order; got {limits!r}.")
    if scale == "log" and low <= 0:
        raise ConfigError(f"{parameter_name} must be positive, because the axis is logarithmic; got {limits!r}.")
    return low, high


def compute_limits(required: Sequence[np.ndarray], optional: Sequence[np.ndarray] = ()) -> Limits:
    """Return axis limits that contain the finite `required` values, and `optional` ones up to `MAX_AXIS_EXTENSION`."""
    values = np.concatenate(required).astype(float)
    values = values[abs(values) < MAX_AXIS_VALUE]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    extent = high - low if high - low > 1e-12 * abs(high) else abs(high) or 1.0
    extension = MAX_AXIS_EXTENSION * extent
    visible = np.concatenate([[low, high], *optional]).clip(low - extension, high + extension)
    return np.nanmin(visible) - AXIS_MARGIN * extent, np.nanmax(visible) + AXIS_MARGIN * extent


def set_category_ticks(axis: Axis, labels: Sequence[str], stride: int = 1) -> None:
    """Label the positions 0, 1, … of `axis`, or every `stride`-th. Labels that would overlap are rotated."""
    is_crowded = isinstance(axis, XAxis) and len(labels[::stride]) * max(map(len, labels)) > MAX_TICK_CHARACTERS
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_crowded else {}
    axis.set_ticks(range(0, len(labels), stride), labels[::stride], fontsize="small", **rotation)
    fonts.add_fallback_fonts(axis.get_ticklabels())


def clip_for_rendering(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Clip the values that lie far outside the axis limits `low` and `high`. They remain outside."""
    return values.clip(low - CLIP_FACTOR * (high - low), high + CLIP_FACTOR * (high - low))


def format_axes(
    ax: Axes,
    title: str,
    xlim: Limits | None = None,
    ylim: Limits | None = None,
    legend_entries: Sequence[Any] | None = None,
    integer_x_ticks: bool = False,
) -> Axes:
    """Set the title, limits, ticks, legend and fonts. By default the legend lists every labeled line."""
    width, height = (pixels * 72 / ax.figure.dpi for pixels in ax.bbox.size)  # in points
    _set_title(ax, title, width)
    if x_limits := validate_limits("xlim", xlim, ax.get_xscale()):
        ax.set_xlim(x_limits)
    if y_limits := validate_limits("ylim", ylim, ax.get_yscale()):
        ax.set_ylim(y_limits)
    if ax.get_xscale() == "linear" and not isinstance(ax.xaxis.get_major_locator(), ticker.FixedLocator):
        bin_count = max(2, int(width / X_TICK_SPACING))
        ax.xaxis.set_major_locator(ticker.MaxNLocator(bin_count, steps=[1, 2, 5, 10], integer=integer_x_ticks))
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            # The default formatter loads the mathtext parser, which takes longer than the whole plot.
            axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            axis.set_minor_formatter(ticker.NullFormatter())
    if legend_entries is None:
        legend_entries = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    legend_texts = _add_legend(ax, list(legend_entries), width, height) if legend_entries else []
    fonts.add_fallback_fonts([ax.title, ax.xaxis.label, ax.yaxis.label, *legend_texts])
    return ax


def _set_title(ax: Axes, title: str, width: float) -> None:
    max_line_length = max(1, int(width / (CHARACTER_WIDTH * MIN_TITLE_FONT_SIZE)))
    lines = [line for paragraph in title.split("\n") for line in textwrap.wrap(paragraph, max_line_length)]
    font_size = width / (CHARACTER_WIDTH * max(map(len, lines)))
    ax.set_title("\n".join(lines), fontsize=np.clip(font_size, MIN_TITLE_FONT_SIZE, MAX_TITLE_FONT_SIZE))


def _add_legend(ax: Axes, entries: list[Any], width: float, height: float) -> list[Text]:
    """Add a legend inside the axes, where it overlaps no tick label or other subplot, and return its texts."""
    if len(entries) > MAX_LEGEND_ENTRIES:
        omitted_count = len(entries) - MAX_LEGEND_ENTRIES + 1
        entries = [*entries[:-omitted_count], Line2D([], [], linestyle="none", label=f"and {omitted_count:,} more")]
    labels = [str(entry.get_label()) for entry in entries]
    labels = [f" {label}" if label.startswith("_") else label for label in labels]  # Matplotlib omits "_label"
    entry_width = LEGEND_HANDLE_WIDTH + CHARACTER_WIDTH * max(map(len, labels))
    for font_size in LEGEND_FONT_SIZES:
        required_columns = math.ceil(len(labels) * LINE_HEIGHT * font_size / (LEGEND_HEIGHT * height))
        max_columns = int(MAX_LEGEND_WIDTH * width / (entry_width * font_size))
        column_count = max(1, min(required_columns, max_columns))
        height_fraction = math.ceil(len(labels) / column_count) * LINE_HEIGHT * font_size / height
        width_fraction = column_count * entry_width * font_size / width
        if max_columns and height_fraction < 1 and height_fraction * width_fraction <= MAX_LEGEND_AREA:
            break
    legend = ax.legend(entries, labels, loc="best", ncols=column_count, fontsize=font_size, **LEGEND_SPACING)
    legend.set_zorder(10)
    for handle in legend.get_lines():
        if handle.get_linestyle() == "None":  # a single translucent scatter marker would be invisible
            handle.set_alpha(1)
    return list(legend.get_texts())
