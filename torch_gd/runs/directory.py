"""The run directory: locked by one process, never shared with another run, and resumable."""

import itertools
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from torch_gd.errors import ConfigError, DataError, DivergenceError, RunError
from torch_gd.system.devices import GpuMemoryError
from torch_gd.system.files import create_unique_directory, translate_write_errors

DEFAULT_PARENT_DIRECTORY = Path("runs")
CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".lock"
SWEEP_RUNS_DIRECTORY = "runs"  # has a run directory for each run of a sweep
SWEEP_CHECKPOINTS_DIRECTORY = "checkpoints"  # has a file for each group of runs that train together
MAX_NAME_BYTES = 120  # of a directory name; file systems allow 255


@contextmanager
def claim_directory(output_directory: Path | None, name: str, resume: bool) -> Iterator[Path]:
    """Create and lock `output_directory`, or by default a new directory named after `name` and the time.

    If a new run rejects its input, diverges or runs out of memory before its first checkpoint, its files are removed.
    """
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    directory = output_directory or create_unique_directory(DEFAULT_PARENT_DIRECTORY, f"{name}-{timestamp}")
    with translate_write_errors(directory):
        if directory.is_file():
            raise RunError(f"{directory} is a file. The output directory must be a directory.")
        created_directories = [directory]
        if output_directory is not None:
            created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        is_new_run = _check_availability(directory, resume)
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            hint = "Wait for it, or choose another output directory."
            raise RunError(f"Another process is writing {directory}. {hint}") from None
    try:
        is_new_run = _check_availability(directory, resume)  # another run may have finished since the first check
        yield directory
    except (ConfigError, DataError, DivergenceError, GpuMemoryError, MemoryError):
        if is_new_run and not has_checkpoint(directory):
            for directory_name in ("tensorboard", SWEEP_RUNS_DIRECTORY):
                shutil.rmtree(directory / directory_name, ignore_errors=True)
            for file_name in ("run.json", "config.yaml"):
                (directory / file_name).unlink(missing_ok=True)
            lock.release()  # Windows cannot delete a locked file
            (directory / LOCK_FILE).unlink(missing_ok=True)
            for path in itertools.takewhile(lambda path: not any(path.iterdir()), created_directories):
                path.rmdir()
        raise
    finally:
        lock.release()


def has_checkpoint(directory: Path) -> bool:
    """Return whether the run or the sweep in `directory` has written a checkpoint."""
    return (directory / CHECKPOINT_FILE).exists() or (directory / SWEEP_CHECKPOINTS_DIRECTORY).exists()


def make_directory_names(labels: Iterable[str]) -> list[str]:
    """Return a portable directory name for each of `labels`. They are unique, also on a case-insensitive system."""
    names: dict[str, str] = {}
    for label in labels:
        stem = re.sub(r"[^\w .,=+()\[\]-]", "_", label)
        stem = stem.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "run"
        if re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", stem, re.IGNORECASE):  # Windows reserves these for devices
            stem = f"_{stem}"
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name.casefold() not in names)
        names[name.casefold()] = name
    return list(names.values())


def _check_availability(directory: Path, resume: bool) -> bool:
    """Return True if `directory` is unused and False if its run is to be resumed. Otherwise raise a `RunError`."""
    if not directory.exists() or all(path.name in (LOCK_FILE, ".run.json.partial") for path in directory.iterdir()):
        return True
    if not (directory / "run.json").exists():
        raise RunError(f"{directory} is not empty. Choose a new output directory.")
    if not resume:
        raise RunError(
            f"{directory} already contains a run. Choose a new output directory, or continue that run with --resume "
            "(in Python, resume=True)."
        )
    return False
