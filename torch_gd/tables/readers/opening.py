"""Open files that may be gzipped, and add context to read errors."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text

FORMATS_HINT = "The supported formats are CSV, TSV, Parquet, xlsx, LIBSVM, .npy and .npz."


@contextmanager
def translate_read_errors(subject: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types` to a `DataError` that says that `subject` cannot be read."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except error_types as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise DataError(f"{subject} cannot be read: {cause!r}. Check it, or save it again.") from error


@contextmanager
def prefix_errors(path: str | Path | Sequence[str]) -> Iterator[None]:
    """Prefix each `DataError` with `path`, and convert a `MemoryError` to a `DataError`."""
    paths = [path] if isinstance(path, str | Path) else path
    name = f"{paths[0]}, …" if len(paths) > 1 else str(paths[0])
    try:
        yield
    except DataError as error:
        raise DataError(f"{name if name.isprintable() else repr(name)}: {error}") from error
    except MemoryError:
        raise DataError(
            f"{quote_text(Path(name).name)} does not fit in memory. Save it as Parquet or in shards to stream it."
        ) from None


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for binary reading, through gzip if it starts with the gzip signature."""
    with translate_read_errors("The file", OSError), path.open("rb") as file:
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        with translate_read_errors("The gzip file", OSError, EOFError, zlib.error):
            yield io.BufferedReader(gzip.GzipFile(fileobj=file))


def read_first_bytes(path: Path, count: int) -> bytes:
    """Return the first `count` bytes of the decompressed file."""
    with open_decompressed(path) as file:
        return file.read(count)
