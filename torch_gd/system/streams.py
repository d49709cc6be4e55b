"""Console output that cannot abort a run, even if the stream is closed or its reader has exited."""

import os
from pathlib import Path
from typing import TextIO

from torch_gd.errors import warn


def write_console(text: str, stream: TextIO | None, end: str = "\n") -> None:
    """Print and flush `text`. After a write error, `stream` is redirected to the null device."""
    if stream is None:
        return
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError as error:
        discard_output(stream)
        if not isinstance(error, BrokenPipeError):
            warn(f"Cannot write to {stream.name}: {error.strerror}. Its remaining output is discarded.")


def discard_output(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that later writes and the flush at exit succeed."""
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())
