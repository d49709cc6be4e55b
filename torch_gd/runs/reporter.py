"""Creates the progress bar and the TensorBoard loggers, for Python and for the command line."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_gd.report.progress import ProgressDisplay, RunProgress
from torch_gd.system.files import create_unique_directory
from torch_gd.training.callbacks import Callback, RunInfo

if TYPE_CHECKING:
    from torch_gd.report.tensorboard_logger import TensorBoardLogger


class Reporter:
    """Owns the progress display and the TensorBoard loggers of one call.

    Args:
        show_progress: whether to show a progress bar.
        tensorboard_directory: the parent of each run's TensorBoard directory, or None for no TensorBoard.
        is_exclusive: whether that directory belongs to this call, so that a resumed run appends to its events.
    """

    def __init__(self, show_progress: bool, tensorboard_directory: Path | None, is_exclusive: bool) -> None:
        self.tensorboard_directory, self.is_exclusive = tensorboard_directory, is_exclusive
        self.progress = ProgressDisplay() if show_progress else None
        self.loggers: list[TensorBoardLogger] = []

    def create_callbacks(self, run_info: RunInfo, name: str, data_changes: Mapping[str, Any]) -> list[Callback]:
        """Return the callbacks of the run with the directory name `name` and the varied data keys `data_changes`."""
        callbacks: list[Callback] = []
        if self.progress is not None:
            callbacks.append(RunProgress(self.progress, run_info))
        if (parent := self.tensorboard_directory) is not None:
            from torch_gd.report.tensorboard_logger import TensorBoardLogger  # tensorboard imports slowly

            directory = parent / name if self.is_exclusive else create_unique_directory(parent, name)
            self.loggers.append(TensorBoardLogger(directory, run_info, data_changes))
            callbacks.append(self.loggers[-1])
        return callbacks

    def log_plots(self, plots: dict[str, bytes]) -> None:
        """Add PNG images, by name, to the first run in TensorBoard."""
        if self.loggers:
            self.loggers[0].add_images(plots)

    def close_progress(self) -> None:
        """Remove the progress bar."""
        if self.progress is not None:
            self.progress.close()
