"""The line style and the legend label of each run."""

from collections.abc import Sequence
from typing import Any

from torch_gd.config.vary import label_differences
from torch_gd.results.result import Result
from torch_gd.system.formatting import escape_unprintable

Style = dict[str, Any]  # keyword arguments of `Axes.plot`

# Okabe–Ito colors. The markers and line styles differ too, so that color is never the only difference.
METHOD_STYLES: dict[str, Style] = {
    "batch": {"color": "#000000", "marker": "s", "linestyle": "-", "linewidth": 2.0, "zorder": 5},
    "minibatch": {"color": "#0072B2", "marker": "^", "linestyle": "--", "linewidth": 1.3, "zorder": 4},
    "sgd": {"color": "#D55E00", "marker": "o", "linestyle": "-", "linewidth": 0.7, "zorder": 3},
}
SCATTER_STYLE: Style = {"linestyle": "none", "markersize": 3, "alpha": 0.35, "mew": 0}
METHOD_LABELS = {"batch": "batch", "sgd": "SGD", "minibatch": "mini-batch"}
COLORS = [
    *("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"),  # Okabe–Ito without yellow
    *("#882255", "#999933", "#332288", "#777777", "#8C510A"),
]
MARKERS = "os^Dv<>PXph"  # one fewer than the colors, so that a color repeats with another marker
LINE_STYLES = ["-", "--", "-.", ":"]
MAX_COLUMN_LABEL_LENGTH = 40
MAX_RUN_LABEL_LENGTH = 60
DIVERGED_SUFFIX = " (diverged)"


def build_styles(runs: Sequence[Result]) -> list[Style]:
    """Return a labeled style for each run. If all methods differ, each run gets the style of its method."""
    methods = [run.options.method for run in runs]
    if len(set(methods)) == len(runs):
        styles = [METHOD_STYLES[method] for method in methods]
        default_labels = [METHOD_LABELS[method] for method in methods]
    else:
        styles = [get_cycle_style(index) for index in range(len(runs))]
        default_labels = _build_default_labels(runs)
    return [
        style | {"label": _format_run_label(run, default_label)}
        for run, style, default_label in zip(runs, styles, default_labels, strict=True)
    ]


def get_cycle_style(index: int) -> Style:
    """Return the unlabeled style at `index` of the style cycle. The first twelve have distinct colors."""
    color, marker, line_style = (cycle[index % len(cycle)] for cycle in (COLORS, MARKERS, LINE_STYLES))
    return {"color": color, "marker": marker, "linestyle": line_style, "linewidth": 1.4, "zorder": 3}


def escape_label(text: str, max_length: int = MAX_COLUMN_LABEL_LENGTH) -> str:
    """Truncate user-supplied `text` to one line, and escape it so that Matplotlib does not parse it as mathtext."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[-(max_length // 2) :]}"
    return escape_unprintable(text).replace("\n", " ").replace("$", r"\$")


def _format_run_label(run: Result, default_label: str) -> str:
    label = escape_label(run.label or default_label, MAX_RUN_LABEL_LENGTH)
    return label + DIVERGED_SUFFIX if run.diverged else label


def _build_default_labels(runs: Sequence[Result]) -> list[str]:
    """Label separately fitted runs by the explicitly set options in which they differ."""
    if all(run.label for run in runs):
        return [run.label for run in runs]
    explicit_keys = {key for run in runs for key in run.options.model_fields_set}
    settings = [{key: value for key, value in run.options if key in explicit_keys} for run in runs]
    if all(setting == settings[0] for setting in settings):
        settings = [{"method": run.options.method} for run in runs]
    return label_differences(settings)
