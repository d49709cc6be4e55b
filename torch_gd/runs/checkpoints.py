"""Checkpoints: periodic, at the end of a run, and when it is interrupted or fails."""

import time
from pathlib import Path
from typing import Any

from torch_gd.system.storage import read_arrays, write_arrays
from torch_gd.training.callbacks import Callback, TrainingEvent


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the checkpoint at `path`, or None if the run has none yet."""
    return read_arrays(path, "Delete that file to start the run over.") if path.exists() else None


class CheckpointWriter(Callback):
    """Writes the state at the end of an epoch to `path`, at most once per `interval_seconds`.

    An interrupt or an error arrives in the middle of a step, so the last consistent state is kept for `flush`.
    """

    def __init__(self, path: Path, interval_seconds: float, start_epoch: int) -> None:
        self.path, self.interval_seconds = path, interval_seconds
        self.saved_epoch = start_epoch  # from which the run would resume
        self.last_write_time = time.monotonic()
        self.pending: tuple[dict[str, Any], int] | None = None  # a checkpoint and its epoch

    def on_epochs_end(self, event: TrainingEvent) -> None:
        if event.build_checkpoint is not None:
            checkpoint = event.build_checkpoint() | {"seconds": event.seconds}
            self.update(checkpoint, int(event.trajectory.epoch[-1]), event.is_final)

    def update(self, checkpoint: dict[str, Any], epoch: int, is_final: bool) -> None:
        """Replace the pending checkpoint, and write it if it is due."""
        self.pending = checkpoint, epoch
        if is_final or time.monotonic() - self.last_write_time >= self.interval_seconds:
            self.flush()

    def flush(self) -> None:
        """Write the pending checkpoint, if there is one."""
        if self.pending is not None:
            write_arrays(self.path, self.pending[0])
            self.saved_epoch, self.pending = self.pending[1], None
        self.last_write_time = time.monotonic()
