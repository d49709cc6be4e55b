"""`Workspace`: the run directory and the reporting of one call of `fit` or `compare`, or of one command.

In a distributed run every rank executes the same steps, and only rank 0 writes or prints.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch_gd.config.run import Output
from torch_gd.errors import ConfigError, TorchGDError, warn
from torch_gd.results.result import Result
from torch_gd.runs.checkpoints import CheckpointWriter
from torch_gd.runs.directory import claim_directory, has_checkpoint
from torch_gd.runs.migration import RunOrigin, read_run_origin
from torch_gd.runs.reporter import Reporter
from torch_gd.system.devices import GpuMemoryError, translate_memory_errors
from torch_gd.system.distributed import gather_from_ranks, is_rank_zero, run_on_all_ranks
from torch_gd.system.files import write_atomically
from torch_gd.system.storage import write_json
from torch_gd.training.callbacks import Callback, EpochCallback

T = TypeVar("T")


class Destination(NamedTuple):
    """Where a call writes, and whether it continues the run that is stored there."""

    directory: Path | None = None
    resume: bool = False
    default_name: str = ""  # of a new directory in runs/, if `directory` is None; with neither, there is no directory
    tensorboard_directory: Path | None = None  # replaces `tensorboard/` in the run directory
    format_resume_hint: Callable[[Path], str] = lambda _: "To continue, repeat the call with resume=True."


class EpochCounter(Callback):
    """Keeps the epoch of the run in progress, which can be ahead of its checkpoint by a group of epochs."""

    completed_epochs = 0

    def on_progress(self, completed_epochs: float) -> None:
        self.completed_epochs = int(completed_epochs)


@dataclass
class Workspace:
    """An open run directory, or none if nothing is to be stored."""

    directory: Path | None
    output: Output
    distributed: bool
    reporter: Reporter
    origin: RunOrigin  # the stored format in which the run began
    epoch_callbacks: Sequence[EpochCallback]
    checkpoint_writer: CheckpointWriter | None = None  # of the run in progress; only on rank 0
    epoch_counter: EpochCounter = field(default_factory=EpochCounter)
    sweep_status: str = ""  # a sentence on the finished runs

    def run_on_rank_zero(self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0. Every rank gets its value, or its error."""
        return _run_on_rank_zero(action, self.distributed)

    def write_identity(self, directory: Path, identity: dict[str, Any], config_text: str | None) -> None:
        """Write `run.json`, and `config.yaml` if there is a config."""

        def write_files() -> None:
            write_json(directory / "run.json", identity | self.origin.identity_fields)
            if config_text is not None:
                write_atomically(directory / "config.yaml", config_text.encode())

        self.run_on_rank_zero(write_files)

    def create_checkpoint_writer(self, path: Path, start_epoch: int) -> CheckpointWriter | None:
        """Return the writer for the run that starts now, or None on the ranks that do not write."""
        if is_rank_zero(self.distributed):
            self.checkpoint_writer = CheckpointWriter(path, self.output.checkpoint_seconds, start_epoch)
        return self.checkpoint_writer

    def write_plots(self, results: Sequence[Result]) -> None:
        """Draw the plots that `output` selects, on all ranks since a contour plot needs all rows, and store them."""
        output = self.output
        if not (output.plots or output.sweep or output.animation):
            return
        from torch_gd.report import gallery, plots  # matplotlib imports slowly
        from torch_gd.report.animation import animate
        from torch_gd.report.context import PlotContext

        context = PlotContext.from_runs(results)
        images = gallery.render_default_plots(context) if output.plots else {}
        if output.sweep:
            images["sweep"] = gallery.render_png(context, plots.sweep)
        if output.animation and not context.has_contour:
            warn("output.animation needs a θ of two or more components.")
        files = {f"{name}.png": png for name, png in images.items()}
        if output.animation and context.has_contour:
            files["descent.gif"] = animate(context).data
        if self.directory is not None and is_rank_zero(self.distributed):
            for file_name, content in files.items():
                write_atomically(self.directory / "plots" / file_name, content)
        self.reporter.log_plots(images)

    def describe_progress(self) -> str:
        """Return how far the run came, and from where it would resume."""
        sentences = [self.sweep_status] if self.sweep_status else []
        if self.checkpoint_writer is not None:
            epoch, saved_epoch = self.epoch_counter.completed_epochs, self.checkpoint_writer.saved_epoch
            checkpoint = f"the checkpoint of epoch {saved_epoch:,}" if saved_epoch else "epoch 0"
            sentences.append(f"The run had reached epoch {max(epoch, saved_epoch):,}, and resumes from {checkpoint}.")
        elif not sentences:
            sentences.append("Training had not started.")
        return " ".join([*sentences, f"The run directory is {self.directory}."])


@contextmanager
def open_workspace(
    destination: Destination,
    output: Output,
    distributed: bool,
    show_progress: bool,
    epoch_callbacks: Sequence[EpochCallback] = (),
) -> Iterator[Workspace]:
    """Lock the run directory for the length of the `with` block.

    If the block is interrupted, runs out of memory or fails in the user's code, the state of the last completed epoch
    is saved, and the exception gets notes on how to resume.
    """
    if destination.resume and destination.directory is None:
        raise ConfigError("resume needs the directory of the run. Add --out RUN_DIR (in Python, output_directory).")
    with ExitStack() as stack:
        directory, origin, tensorboard_directory = None, RunOrigin(), destination.tensorboard_directory
        if destination.directory is not None or destination.default_name:
            claim = claim_directory(destination.directory, destination.default_name, destination.resume)
            directory = claimed = _run_on_rank_zero(lambda: stack.enter_context(claim), distributed)
            origin = _run_on_rank_zero(lambda: read_run_origin(claimed), distributed)
            if tensorboard_directory is None and output.tensorboard:
                tensorboard_directory = directory / "tensorboard"
        is_writer = is_rank_zero(distributed)
        is_exclusive = destination.tensorboard_directory is None
        reporter = Reporter(show_progress and is_writer, tensorboard_directory if is_writer else None, is_exclusive)
        stack.callback(reporter.close_progress)
        workspace = Workspace(directory, output, distributed, reporter, origin, epoch_callbacks)
        try:
            with translate_memory_errors():
                yield workspace
        except BaseException as error:
            is_resumable = isinstance(error, GpuMemoryError) or not isinstance(error, TorchGDError)
            if is_resumable and directory is not None and is_writer:
                if workspace.checkpoint_writer is not None:
                    workspace.checkpoint_writer.flush()
                if isinstance(error, KeyboardInterrupt) or has_checkpoint(directory):
                    error.add_note(workspace.describe_progress())
                    error.add_note(destination.format_resume_hint(directory))
            raise


def _run_on_rank_zero(action: Callable[[], T], distributed: bool) -> T:
    value: Any = run_on_all_ranks(lambda: action() if is_rank_zero(distributed) else None, distributed)
    return gather_from_ranks(value, distributed)[0]
