"""A corrupted file is read, or raises a DataError: no other error, crash, hang or huge allocation.

For a longer run: python tests/tables/test_corrupted_files.py DIRECTORY COUNT
"""

import contextlib
import gzip
import io
import random
import re
import signal
import subprocess
import sys
import warnings
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.files import load_table
from torch_gd.tables.predictions import write_predictions

openpyxl = pytest.importorskip("openpyxl")
resource = pytest.importorskip("resource")

ROWS = [[i / 4, ["north", "süd"][i % 2], f"2024-01-{i + 10}", f"{i} kg", i * i % 7] for i in range(12)]
HEADER = ["size", "zone", "sold", "load", "y"]
VALUES = np.arange(24.0).reshape(8, 3) % 5
NUMBERS = [b"0", b"-1", b"99999", b"1048576", b"2147483647", b"1000000000000", b"9" * 30, b"1e999", b"1e308"]
TOKENS = [*(bytes([byte]) for byte in b"\0\r\n\t \"',;:#\\\xff\x1a"), b"\xef\xbb\xbf", b"nan", b"\xff\xff\xff\x7f"]


def write_to_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def make_text(separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [HEADER, *ROWS]).replace("north", '"north"')


def make_workbook():
    book = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    return write_to_bytes(book.save)


def make_parquet(**options):
    columns = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
    columns["vector"] = [[i, 1.5] for i in range(11)] + [None]
    columns["time"] = np.arange(12).astype("M8[s]")
    columns["day"] = np.arange(12).astype("M8[D]")
    return write_to_bytes(lambda file: pq.write_table(pa.table(columns), file, row_group_size=7, **options))


@cache
def make_valid_files():
    """Return the target and some valid files for each format."""
    structured = np.array([(1.5, "a", [1, 2], 3)] * 4, [("x", "f4"), ("k", "U2"), ("v", "f8", 2), ("y", "i2")])
    arrays = [VALUES, np.asfortranarray(VALUES, "f4"), structured]
    matrices = [
        sparse.csr_array(VALUES).asformat(sparse_format) for sparse_format in ("csr", "csc", "coo", "bsr", "dia")
    ]
    return {
        "csv": (
            "y",
            [make_text().encode(), make_text(";").replace(".", ",").encode("cp1252"), make_text("\t").encode("utf-16")],
        ),
        "gz": ("y", [make_text().encode(), make_text(" ").replace(" kg", "kg").encode()]),
        "xlsx": ("y", [make_workbook()]),
        "parquet": ("y", [make_parquet(), make_parquet(compression="none", store_schema=False, use_dictionary=False)]),
        "npy": (1, [write_to_bytes(lambda file, array=array: np.save(file, array)) for array in arrays]),
        "npz": (1, [write_to_bytes(lambda file, matrix=matrix: sparse.save_npz(file, matrix)) for matrix in matrices]),
        "libsvm": (1, [b"# note\n" + b"1 1:2.5 3:4\n-2.5 qid:3 2:1e3\n0 1:1 4:2\n" * 3]),
    }


def mutate_bytes(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        stop = start + rng.choice([0, 1, 1, 4, 30])
        digits = [match.span() for match in re.finditer(rb"\d+", content)]
        mutation = rng.randrange(12)
        if mutation < 3 and digits:
            start, stop = rng.choice(digits)
            new = rng.choice(NUMBERS)
        elif mutation < 7:
            stop, new = start + 1, rng.randbytes(1)
        elif mutation < 9:
            new = rng.choice(TOKENS)
        elif mutation == 9:
            new = content[start:stop] * rng.choice([0, 2, 3000])
        elif mutation == 10:
            new = rng.randbytes(stop - start)
        else:
            stop, new = len(content), b""
        content = content[:start] + new + content[stop:]
    return content


def repack_archive(content, change):
    """Return a zip archive with `change(name, bytes)` for each member, so that its checksums stay valid."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


def make_mutant(kind, seed):
    """Return the target, a valid file and a corrupted copy of it."""
    rng = random.Random(f"{kind} {seed}")
    target, files = make_valid_files()[kind]
    valid = rng.choice(files)
    inside = rng.random() < 0.75
    if kind == "gz":
        packed = gzip.compress(valid, mtime=0)
        return target, packed, gzip.compress(mutate_bytes(valid, rng)) if inside else mutate_bytes(packed, rng)
    if kind in ("xlsx", "npz") and inside:
        names = zipfile.ZipFile(io.BytesIO(valid)).namelist()
        chosen = rng.choice(names + [name for name in names if "worksheets" in name] * 10)
        return (
            target,
            valid,
            repack_archive(valid, lambda name, member: mutate_bytes(member, rng) if name == chosen else member),
        )
    return target, valid, mutate_bytes(valid, rng)


@cache
def learn_encoding(path, target, content):
    path.write_bytes(content)
    return load_table(Data(path=str(path), target=target)).encoding


def load_and_predict(path, target, valid, corrupted):
    """Train on the corrupted file and predict for it. Return "read", or the error of training."""
    encoding, data = learn_encoding(path, target, valid), Data(path=str(path), target=target)
    path.write_bytes(corrupted)
    with contextlib.suppress(DataError):
        write_predictions(path, data, encoding, lambda X: np.zeros(X.shape[0]), io.BytesIO())
    try:
        table = load_table(data)
    except DataError as error:
        assert not isinstance(error.__context__, MemoryError), "only the address space limit stopped an allocation"
        return str(error)
    X, y, _ = table.dataset.read_rows(0, table.dataset.n_samples)
    assert X.shape == (len(y), table.encoding.n_features)
    assert y.isfinite().all()
    return "read"


def make_npy(descr, shape, body=b"\1" * 64):
    """Return a `.npy` file with an arbitrary header."""
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    return write_to_bytes(lambda file: np.lib.format.write_array_header_1_0(file, header)) + body


def make_npz(sparse_format, **members):
    matrix = sparse.csr_array(VALUES).asformat(sparse_format)
    valid = write_to_bytes(lambda file: sparse.save_npz(file, matrix))
    return repack_archive(valid, lambda name, member: members.get(name.removesuffix(".npy"), member))


def make_workbook_with_cell(position):
    return repack_archive(make_workbook(), lambda _, member: member.replace(b'r="E13"', b'r="%s"' % position))


def inflate_declared_size(content):
    """Return a zip archive whose directory says that its last member unpacks to 4 GB."""
    position = content.rindex(b"PK\x01\x02") + 24
    return content[:position] + (4 * 10**9).to_bytes(4, "little") + content[position + 4 :]


def make_truncated_histogram():
    """The first column's counts of missing and filled cells, a Thrift list of 0 and 3, lose their length."""
    valid = write_to_bytes(lambda file: pq.write_table(pa.table({"x": [1.0, 2, 4], "y": [1.0, 3, 2]}), file))
    assert b"\x26\x00\x06\x00" in valid
    truncated = valid[:-8].replace(b"\x26\x00\x06\x00", b"\x16\x06\x00")
    footer = int.from_bytes(valid[-8:-4], "little") - (len(valid) - 8 - len(truncated))
    return truncated + footer.to_bytes(4, "little") + b"PAR1"


def generate_edge_cases():
    """Yield the format, a file, and its expected error message, or "read" if it is valid."""
    y = ("y", "<f8")
    yield "libsvm", b"1 1:2 1000000000000:1\n", "out of range"
    yield "libsvm", b"1 1:2 1000000000:1\n", "largest index"
    yield "libsvm", b"1 1:2 3:4\n" * 3 + b"1 2:" + b"1" * 100_000 + b"x\n", "Line 4"
    yield "gz", gzip.compress(b"1" * 2**20) * 8000, "A line is longer"
    yield "gz", gzip.compress(b"x,y\r" + b"1,2\r" * 2**18) + gzip.compress(b"\0" * 2**20) * 8000, "A line is longer"
    yield "npy", make_npy("<f8", (10**12, 3)), "cannot be read"
    yield "npy", make_npy("<f8", (10**12, 10**12)), "cannot be read"
    yield "npy", make_npy("<f8", (10**12, 0)), "no columns"
    yield "npy", make_npy([("x", "<f8", (0,)), ("y", "<U0")], (10**12,)), "nested or empty"
    yield "npy", make_npy([y, ("x", [("k", "<U2")])], (4,)), "nested or empty"
    yield "npy", make_npy([y, ("k", "<U2")], (4,)), "not Unicode"
    yield "npy", make_npy([y, ("k", "S8")], (4,), b"\xe9" * 64), "bytes cannot be read"
    yield "npy", make_npy([y, ("k", "S8")], (4,), "é".encode() * 16 + b"a" * 32), "read"
    yield "npy", make_npy([y, ("t", "<m8[Y]")], (4,)), "seconds"
    yield "npy", write_to_bytes(lambda file: np.save(file, VALUES.astype(np.longdouble))), "read"
    yield "npz", make_npz("csr", data=make_npy("<f8", (10**12,))), "too short for its shape"
    yield "npz", make_npz("bsr", data=make_npy("<f8", (8, 1, 0))), "corrupted|cannot be read"
    yield "npz", make_npz("coo", shape=write_to_bytes(lambda file: np.save(file, [10**12, 3]))), "rows need"
    yield "npz", make_npz("coo", shape=write_to_bytes(lambda file: np.save(file, [8, 10**9]))), "columns need"
    yield "npz", inflate_declared_size(make_npz("csr")), "unpacked contents"
    yield "xlsx", inflate_declared_size(make_workbook()), "unpacked contents"
    yield "parquet", make_truncated_histogram(), "cannot be read"
    yield "xlsx", make_workbook_with_cell(b"XFD1048576"), "stray cells"
    yield "xlsx", make_workbook_with_cell(b"L1048576"), "stray cells"
    yield "xlsx", make_workbook_with_cell(b"E200000"), "read"


def check_files(directory, count):
    """Check the edge cases and `count` mutants per format, with 1 GB of free memory and a 30 s timeout per file."""
    if sys.platform == "linux":  # threads reserve address space that they never use
        pa.set_cpu_count(2)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 4 * 2**30,) * 2)
    psutil.virtual_memory = lambda: SimpleNamespace(total=2**30, available=2**30)
    warnings.simplefilter("error", RuntimeWarning)

    def check_file(name, kind, *files):
        print(name, flush=True)  # the last line names the file that crashed
        signal.alarm(30)
        return load_and_predict(Path(directory) / f"t.{kind}", *files)

    for number, (kind, content, expected) in enumerate(generate_edge_cases()):
        target, files = make_valid_files()[kind]
        result = check_file(f"edge case {number}", kind, target, files[0], content)
        assert result == "read" if expected == "read" else re.search(expected, result), result
    for kind in make_valid_files():
        results = [check_file(f"{kind} {seed}", kind, *make_mutant(kind, seed)) for seed in range(count)]
        assert 0 < results.count("read") < count


def test_corrupted_file_is_read_or_raises_data_error(tmp_path):
    # A subprocess isolates the resource limits and any crash.
    process = subprocess.run([sys.executable, __file__, tmp_path, "100"], capture_output=True, text=True)
    assert process.returncode == 0, f"{process.stdout.splitlines()[-1:]}\n{process.stderr}"


def test_empty_gzipped_libsvm_shard_is_accepted(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"1 1:2 3:4\n"))
    (tmp_path / "b.gz").write_bytes(gzip.compress(b""))
    assert load_table(Data(path=str(tmp_path), target=1)).dataset.n_samples == 1


if __name__ == "__main__":
    check_files(sys.argv[1], int(sys.argv[2]))
