"""An animation of the trajectories on the contour plot, next to the predictions of each θ."""

import base64
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure
from torch import nn

from torch_gd.errors import ConfigError
from torch_gd.report import fonts
from torch_gd.report.context import PlotContext, Results
from torch_gd.report.contour_plot import draw_contour
from torch_gd.report.predictions import draw_fit
from torch_gd.results.result import Result
from torch_gd.system.devices import to_host
from torch_gd.system.files import translate_write_errors
from torch_gd.system.settings import use_standard_settings

FRAMES_PER_SECOND = 8
SUFFIXES = (".gif", ".png", ".apng", ".webp")  # the animated formats that both Pillow and browsers support


@dataclass(frozen=True)
class Animation:
    """The bytes of an animated image. A notebook plays it."""

    data: bytes = field(repr=False)
    format: str = "gif"

    def _repr_html_(self) -> str:
        source = f"data:image/{self.format};base64,{base64.b64encode(self.data).decode()}"
        return f'<img alt="An animation of gradient descent" src="{source}">'


@use_standard_settings()
def animate(results: Results, path: str | os.PathLike[str] | None = None, frames: int = 40) -> Animation:
    """Animate `plots.contour` and `plots.fitted` over the history of each run.

    Args:
        results: one result or several.
        path: the file to write, whose suffix selects the format. None returns a GIF and writes no file.
        frames: the number of frames. They are log-spaced, because early steps are the largest.

    Returns:
        The animated image.

    Raises:
        ConfigError: if `frames` or the suffix of `path` is invalid, or `plots.contour` cannot draw these runs.
    """
    if not isinstance(frames, int) or frames < 2:
        raise ConfigError(f"frames must be an integer of at least 2; got {frames!r}.")
    if path is not None and Path(path).suffix.lower() not in SUFFIXES:
        raise ConfigError(f"path must end in one of {', '.join(SUFFIXES)}; got {str(path)!r}.")
    context = PlotContext.from_runs(results)
    figure = Figure(figsize=(11, 4.5), dpi=80, layout="constrained")
    contour_ax, fit_ax = figure.subplots(1, 2)
    _, trajectory_lines = draw_contour(context, contour_ax)
    _, redraw_functions = draw_fit(context, fit_ax)

    def draw_frame(frame: int) -> Any:
        for run, (line, trajectory), redraw in zip(context, trajectory_lines, redraw_functions, strict=True):
            indices = trajectory.history_indices
            point_count = indices.searchsorted(round((indices[-1] + 1) ** (frame / (frames - 1))))
            line.set_data(*trajectory.points[:point_count].T)
            line.set_markevery([-1])
            redraw(_build_model(context, run, indices[point_count - 1]))

    # Matplotlib writes animations only to files.
    with fonts.suppress_glyph_warnings(), tempfile.TemporaryDirectory() as directory:
        _freeze_layout(figure)
        output_path = Path(path or Path(directory, "descent.gif"))
        with translate_write_errors(output_path):
            FuncAnimation(figure, draw_frame, frames).save(output_path, "pillow", fps=FRAMES_PER_SECOND)
            return Animation(output_path.read_bytes(), output_path.suffix[1:].lower())


def _freeze_layout(figure: Figure) -> None:
    """Compute the margins and the legend positions once, so that they do not move between frames."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for ax in figure.axes:
        if legend := ax.get_legend():
            legend.set_loc(tuple(ax.transAxes.inverted().transform(legend.get_window_extent().p0)))


def _build_model(context: PlotContext, run: Result, history_index: int) -> nn.Module:
    """Return the run's model with the θ at `history_index`."""
    parameterization = context.get_evaluator(run).parameterization
    theta = to_host(run.history.theta[history_index]).reshape(len(run.theta), -1)
    return parameterization.build_model(parameterization.to_phi(theta), run.theta.dtype, run.theta.device)
