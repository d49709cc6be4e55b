"""Atomic file writes, and the creation of output directories."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torch_gd.errors import RunError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing `path` into a `RunError`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Free some space, or choose another directory. "
            "Previously saved files are intact."
        ) from None


def get_scratch_directory() -> str:
    """Return the directory for out-of-core data. /var/tmp is preferred, since /tmp is often a tmpfs."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return os.environ.get("TMPDIR") or tempfile.gettempdir()


def create_unique_directory(parent: Path, name: str) -> Path:
    """Create and return the first of `name`, `name-2`, `name-3` and so on that does not exist in `parent`."""
    with translate_write_errors(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            directory = parent / (name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):
                directory.mkdir()
                break
    return directory


@contextmanager
def fill_empty_directory(directory: Path, file_names: Sequence[str]) -> Iterator[None]:
    """Create `directory`, or check that it is empty. If the body raises, remove `file_names` and what was created."""
    with translate_write_errors(directory):
        if directory.is_file() or (directory.exists() and any(directory.iterdir())):
            raise RunError(f"{directory} is not empty. Choose a new directory.")
        created = [path for path in (directory, *directory.parents) if not path.exists()]
        directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for name in file_names:
                (directory / name).unlink(missing_ok=True)
            for path in created:
                path.rmdir()
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file and rename it to `path`, so that a failure leaves the previous file intact."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with translate_write_errors(path):
        path.parent.mkdir(exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
