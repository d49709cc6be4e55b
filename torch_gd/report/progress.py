"""Progress on standard error: a bar on a terminal after one second, and otherwise a line every ten seconds."""

import sys
import threading
import time
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from torch_gd.data.dataset import Block, Dataset
from torch_gd.system.formatting import escape_unprintable
from torch_gd.system.streams import write_console
from torch_gd.training.callbacks import Callback, RunInfo, TrainingEvent

INITIAL_DELAY_SECONDS = 1.0
REDRAW_SECONDS = 0.1
LOG_INTERVAL_SECONDS = 10.0  # between plain lines, if standard error is not a terminal
READ_DELAY_SECONDS = 2.0  # without progress in the epochs, before the progress of a pass over the data is shown


class ProgressLine(NamedTuple):
    """The state of the bar."""

    text: str
    completed: float
    total: float | None


class ProgressDisplay:
    """One bar, which shows the epochs of the current run, or a long pass over a tracked dataset."""

    def __init__(self) -> None:
        self.is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.lock = threading.Lock()
        self.next_update_time = time.monotonic() + (INITIAL_DELAY_SECONDS if self.is_terminal else LOG_INTERVAL_SECONDS)
        self.display: Any = None  # a rich.progress.Progress, from the first redraw on
        self.task_id: Any = None
        self.shown_line: ProgressLine | None = None
        self.epoch_text, self.epoch_time = "", -inf  # of the last call of `show_epochs`

    def show_epochs(self, line: ProgressLine) -> None:
        """Show the progress of a run."""
        self.epoch_text, self.epoch_time = line.text, time.monotonic()
        self._show_line(line)

    def track_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with reads that show the position in the pass, while no epoch reports progress."""
        row_count = dataset.n_local_samples

        def read_rows(start: int, stop: int) -> Block:
            if stop - start < row_count and time.monotonic() >= self.epoch_time + READ_DELAY_SECONDS:
                text = "; ".join(filter(None, [self.epoch_text, f"reading {row_count:,} rows"]))
                self._show_line(ProgressLine(text, stop, row_count), is_read=True)
            return dataset.read_rows(start, stop)

        return replace(dataset, read_rows=read_rows)

    def close(self) -> None:
        """Remove the bar, and show no more."""
        with self.lock:
            self.next_update_time = inf
            if self.display is not None:
                self.display.stop()

    def _show_line(self, line: ProgressLine, is_read: bool = False) -> None:
        with self.lock:
            if is_read and line.completed == line.total:  # the pass has ended, and its bar would be stale
                self._remove_bar()
            elif time.monotonic() >= self.next_update_time:
                self.next_update_time = time.monotonic() + (
                    REDRAW_SECONDS if self.is_terminal else LOG_INTERVAL_SECONDS
                )
                if self.is_terminal:
                    self._redraw_bar(line)
                else:
                    percentage = f" ({line.completed / line.total:.0%})" if line.total else ""
                    write_console(line.text + percentage, sys.stderr)

    def _redraw_bar(self, line: ProgressLine) -> None:
        if self.display is None:
            from rich import console, progress

            title = progress.TextColumn("{task.description}", markup=False)  # brackets in a label are not markup
            columns = title, *progress.Progress.get_default_columns()[1:]
            self.display = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self.display.start()
        shown = self.shown_line
        if shown is None or shown.total != line.total or shown.completed > line.completed:  # another run or pass
            self._remove_bar()
            self.task_id = self.display.add_task(line.text, total=line.total, completed=line.completed)
        self.display.update(self.task_id, description=line.text, completed=line.completed)
        self.shown_line = line

    def _remove_bar(self) -> None:
        if self.shown_line is not None:
            self.display.remove_task(self.task_id)
            self.shown_line = None


class RunProgress(Callback):
    """Shows the epoch and the loss of one run on `display`."""

    def __init__(self, display: ProgressDisplay, run_info: RunInfo) -> None:
        options = run_info.options
        self.display, self.loss_text = display, ""
        self.title = escape_unprintable(run_info.label) or f"{options.method}, {options.engine}"
        self.total_epochs = None if options.has_automatic_lr or options.tol else options.epochs

    def on_progress(self, completed_epochs: float) -> None:
        text = f"{self.title}: epoch {int(completed_epochs):,}{self.loss_text}"
        self.display.show_epochs(ProgressLine(text, completed_epochs, self.total_epochs))

    def on_epochs_end(self, event: TrainingEvent) -> None:
        self.loss_text = f", loss {event.loss[-1]:.6g}"
