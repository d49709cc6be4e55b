"""Memory checks that raise an error before an allocation would get the process killed."""

from collections.abc import Iterable, Iterator
from zipfile import ZipFile

from torch_gd.errors import DataError
from torch_gd.system.quota import get_free_memory

MAX_UNCHECKED_BYTES = 2**26  # smaller allocations do not query the free memory
TEXT_COPY_COUNT = 3  # text is in memory as cells, as parsed numbers and as X


def check_free_memory(nbytes: int, subject: str, hint: str) -> None:
    """Raise a `DataError` unless `nbytes` are free. `subject` is a plural noun phrase."""
    if nbytes > MAX_UNCHECKED_BYTES and nbytes > (free_bytes := get_free_memory()):
        raise DataError(
            f"{subject} need {nbytes / 1e9:,.1f} GB, and {free_bytes / 1e9:,.1f} GB of memory are free. {hint}"
        )


def check_archive_size(archive: ZipFile) -> None:
    """Raise a `DataError` if the decompressed `archive` does not fit in memory."""
    nbytes = sum(member.file_size for member in archive.infolist())
    check_free_memory(nbytes, "The unpacked contents", "Save the rows as Parquet or in shards.")


def limit_to_free_memory(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `blocks` of text, and raise a `MemoryError` once their total no longer fits in memory."""
    remaining_bytes = None
    for index, block in enumerate(blocks):
        if index:  # the first block always fits, and most files have only one
            if remaining_bytes is None:
                remaining_bytes = get_free_memory() // TEXT_COPY_COUNT
            remaining_bytes -= len(block)
            if remaining_bytes < 0:
                raise MemoryError
        yield block
