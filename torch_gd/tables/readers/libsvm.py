"""Read the LIBSVM format: on each line a label, followed by index:value for each nonzero entry."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.tables.sparse import MAX_SPARSE_COLUMNS

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"  # unambiguous, to avoid backtracking
_LINE = re.compile(rf"\s*(?:{_NUMBER}(?:,\d+)*\s+)?(?:qid:\d+\s+)?-?\d+:{_NUMBER}(?:\s+-?\d+:\S+)*\s*(?:#.*)?")
_LINE_WITH_TIME = re.compile(r"(?:\S+\s+)?[012]?\d:[0-5]\d\s*")


def is_libsvm(head: str) -> bool:
    """Return whether most lines of `head` are in the format, not counting lines with only a label."""
    lines = [line for line in head.splitlines()[:200] if not line.startswith("#")]
    lines = [line[:2000].rpartition(" ")[0] if len(line) > 2000 else line for line in lines]
    lines = [line for line in lines if len(line.split()) > 1 or ":" in line]
    if 2 * sum(bool(_LINE.fullmatch(line)) for line in lines) <= len(lines):
        return False
    # A last column of times matches too, but it has a header, or minutes such as 05.
    has_header = head[:1].isalpha()
    return not (all(map(_LINE_WITH_TIME.fullmatch, lines[1:] or lines)) and (has_header or re.search(r":0\d", head)))


def read_libsvm(blocks: Iterable[bytes]) -> tuple[Any, np.ndarray]:
    """Return a `csr_array` whose column j has the file's index j, and the labels, NaN for a line without one."""
    from scipy import sparse

    parsed_blocks = []
    line_offset = 0
    for block in chain(blocks, [b"\n"]):  # an empty shard yields no block
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
        block = re.sub(rb"#.*|qid:\d+", b"", block) if b"#" in block or b"qid" in block else block
        try:
            parsed_blocks.append(_parse_block(block))
        except ValueError:
            raise _make_syntax_error(block, line_offset) from None
        line_offset += block.count(b"\n")
    labels, entry_counts, indices, values = map(np.concatenate, zip(*parsed_blocks, strict=True))
    indptr = np.r_[0, entry_counts.cumsum()]
    if indptr[-1] <= MAX_SPARSE_COLUMNS:  # with an int64 indptr, SciPy would widen the indices too
        indptr = indptr.astype(np.int32)
    return sparse.csr_array((values, indices, indptr), (len(labels), int(indices.max(initial=0)) + 1)), labels


def _parse_block(block: bytes) -> tuple[np.ndarray, ...]:
    """Return each line's label and entry count, and each entry's index and value. Raise `ValueError` if invalid."""
    lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([block], pa.large_string()), "\n").flatten())
    tokens = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
    fields = pc.split_pattern(tokens.flatten(), ":")
    numbers = np.asarray(fields.flatten().cast(pa.float64()))
    line_offsets = np.asarray(tokens.offsets)
    token_offsets = np.asarray(fields.offsets)
    field_counts = np.diff(token_offsets)
    has_label = field_counts[line_offsets[:-1]] == 1
    entry_offsets = token_offsets[:-1][field_counts == 2]
    indices = numbers[entry_offsets]
    is_valid_index = (indices >= 0) & (indices < MAX_SPARSE_COLUMNS) & (indices == np.floor(indices))
    has_other_tokens = len(entry_offsets) + has_label.sum() != len(field_counts)
    if has_other_tokens or not (is_valid_index.all() and np.isfinite(numbers).all()):
        raise ValueError("invalid LIBSVM block")
    labels = np.where(has_label, numbers[token_offsets[line_offsets[:-1]]], np.nan)
    return labels, np.diff(line_offsets) - has_label, indices.astype(np.int32), numbers[entry_offsets + 1]


def _make_syntax_error(block: bytes, line_offset: int) -> DataError:
    """Return an error that names the first invalid token of `block`."""
    for line_number, line in enumerate(block.split(b"\n"), line_offset + 1):
        for position, token in enumerate(map(bytes.decode, line.split())):
            match = re.fullmatch(rf"(?:([-+]?\d{{1,30}}):){'' if position else '?'}({_NUMBER})", token, re.ASCII)
            if not match or not np.isfinite(float(match[2])):
                expected = "index:value" if position else "a label"
                return DataError(f"Line {line_number}: {quote_text(token)} is not {expected} with a finite number.")
            if not 0 <= int(match[1] or 0) < MAX_SPARSE_COLUMNS:
                return DataError(f"Line {line_number}: the index in {quote_text(token)} is out of range.")
    return DataError("The file is not in the LIBSVM format. Write each line as: label index:value …")
