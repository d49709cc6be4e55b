"""Read a sparse matrix that `scipy.sparse.save_npz` wrote."""

import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from torch_gd.errors import DataError
from torch_gd.system.formatting import quote_text
from torch_gd.tables.memory import check_archive_size, check_free_memory
from torch_gd.tables.readers.opening import read_first_bytes, translate_read_errors
from torch_gd.tables.sparse import to_canonical_csr

BYTES_PER_ROW = 64  # an estimate for an empty row: its target, and its indptr entry in a few copies of the matrix


def read_npz(path: Path) -> Any:
    """Return a canonical `csr_array` of finite numbers."""
    from scipy import sparse

    # SciPy does not validate the file, so it may raise any exception.
    with translate_read_errors("The .npz file", Exception), np.errstate(all="raise"):
        _check_archive(path)
        matrix = sparse.load_npz(path)
    check_free_memory(BYTES_PER_ROW * matrix.shape[0], f"{matrix.shape[0]:,} rows", "Check the file.")
    csr = to_canonical_csr(matrix)
    if not (finite_mask := np.isfinite(csr.data)).all():
        entry = finite_mask.argmin()
        row_number = np.searchsorted(csr.indptr, entry, side="right")
        raise DataError(f"Row {row_number} contains {csr.data[entry]}. A sparse file must contain finite numbers.")
    return csr


def is_npz(path: Path) -> bool:
    """Return whether the file is a zip archive of arrays, and not a workbook."""
    head = read_first_bytes(path, 100)
    return head.startswith(b"PK\x03\x04") and b".npy" in head


def _check_archive(path: Path) -> None:
    """Validate each array's header, because NumPy allocates the claimed shape before it reads a value."""
    with zipfile.ZipFile(path) as archive:
        if "format.npy" not in archive.namelist():
            raise DataError("The .npz file contains no sparse matrix. Use scipy.sparse.save_npz, or .npy files.")
        check_archive_size(archive)
        for member in archive.infolist():
            with archive.open(member) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            if not 0 <= math.prod(shape) * max(1, dtype.itemsize) <= member.file_size:
                raise DataError(f"{quote_text(member.filename)} is too short for its shape {shape}. Save it again.")
