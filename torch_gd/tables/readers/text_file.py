"""Decode a text file of any encoding to blocks of complete lines in UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.system.limits import get_limits
from torch_gd.tables.readers.opening import FORMATS_HINT, open_decompressed

MAX_ROW_LENGTH = 2**25  # bounds the memory for a line without an end, or a quote that is never closed
_SEPARATORS_TO_NEWLINE = bytes.maketrans(b",;\t\r", b"\n\n\n\n")
_NON_ASCII_RUN = re.compile(rb"[\x80-\xff]{2}")
# Korean is omitted, because chardet mistakes one in ten short Chinese tables for it.
_DETECTED_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251", "gb18030", "big5hkscs", "cp932"]


class TextFile:
    """An iterable of blocks. `encoding` and `notices` are set when the first non-ASCII block is read.

    Args:
        path: the file, which may be gzipped.
        encoding: the option data.encoding, or None to detect it.
        trained_encoding: the encoding of a model's training file, which applies unless this file is Unicode.
    """

    def __init__(self, path: Path, encoding: str | None, trained_encoding: str | None = None) -> None:
        self.path = path
        self.encoding = encoding
        self.trained_encoding = trained_encoding
        self.notices: list[str] = []

    def __iter__(self) -> Iterator[bytes]:
        for text in self._decode_blocks():
            if "\0" in text:
                raise DataError(
                    "The file is not a table of text: it contains zero bytes. If it is UTF-16, set "
                    f"data.encoding=utf-16-le. {FORMATS_HINT}"
                )
            yield text.removeprefix("\ufeff").removesuffix("\x1a").encode(errors="replace")

    def _decode_blocks(self) -> Iterator[str]:
        """ASCII blocks are the same in every detectable encoding, so detection waits for another block."""
        byte_offset = 0
        if self.encoding is None:
            for text in _read_blocks(self.path, "latin-1", 0):  # one character per byte
                if not text.isascii() or (self.trained_encoding and "\0" in text):
                    self.encoding = self._select_encoding(text.encode("latin-1"))
                    break
                byte_offset += len(text)
                yield text
        if self.encoding is None:
            return
        try:
            yield from _read_blocks(self.path, self.encoding, byte_offset)
        except UnicodeError:
            raise DataError(
                f"The file is not a table of {self.encoding} text. Set data.encoding. {FORMATS_HINT}"
            ) from None

    def _select_encoding(self, block: bytes) -> str:
        detected = _detect_encoding(block)
        if detected.startswith("utf"):
            return detected
        if self.trained_encoding:
            return self.trained_encoding
        self.notices.append(f"Read the text as {detected}. If letters look wrong, set data.encoding.")
        return detected


def _detect_encoding(block: bytes) -> str:
    """Return chardet's result for the distinct cells of `block` that have a run of non-ASCII bytes.

    chardet expects text and not columns of digits, and an isolated byte such as `£` in cp1252 only misleads it.
    """
    import chardet

    if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        sample = block[:1024]  # wide code units cannot be split at single bytes
    else:
        cells = block.translate(_SEPARATORS_TO_NEWLINE).split(b"\n")
        sample = b"".join(cell + b" " for cell in dict.fromkeys(filter(_NON_ASCII_RUN.search, cells)))
    detected = chardet.detect(sample, include_encodings=_DETECTED_ENCODINGS, empty_input_encoding="cp1252")
    return codecs.lookup(detected["encoding"] or "cp1252").name


def _read_blocks(path: Path, encoding: str, byte_offset: int) -> Iterator[str]:
    """Yield blocks of complete lines, starting at `byte_offset`."""
    with open_decompressed(path) as file:
        file.seek(byte_offset)
        try:
            text = io.TextIOWrapper(file, encoding, newline="")
        except (LookupError, ValueError):
            raise DataError(f"data.encoding: {quote_text(encoding)} is unknown. Try utf-8.") from None
        with text:
            while block := text.read(get_limits().text_block_bytes):
                line_end = text.readline(MAX_ROW_LENGTH)
                if len(line_end) == MAX_ROW_LENGTH:
                    raise DataError(f"A line is longer than {MAX_ROW_LENGTH:,} characters. {FORMATS_HINT}")
                yield block + line_end
