"""Typed tables: `.npy`, Parquet and data frames."""

import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal
from table_helpers import is_streamed, read_arrays

from torch_gd.config.data import Columns, Data
from torch_gd.errors import DataError
from torch_gd.tables.files import load_table
from torch_gd.tables.fingerprint import compute_fingerprint
from torch_gd.tables.frames import encode_frame, encode_frame_features

pd = pytest.importorskip("pandas")
TABLE = np.random.default_rng(0).normal(size=(300, 4))


@pytest.fixture(autouse=True)
def small_chunks(set_limits):
    set_limits(table_chunk_cells=256)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", [1, 2, 4])
@pytest.mark.parametrize(("stored", "dtype"), [("<f4", np.float32), (">f8", np.float64), ("<i2", np.float64)])
def test_npy_is_loaded_for_any_dtype_and_order(tmp_path, stream, target, stored, dtype):
    table = (10 * TABLE).astype(stored, order="F" if target == 1 else "C")
    np.save(tmp_path / "t.npy", table)
    loaded = load_table(Data(path=str(tmp_path / "t.npy"), target=target, stream=stream))
    X, y, weight = read_arrays(loaded, 70, 200)
    assert (is_streamed(loaded), loaded.dataset.n_samples, weight) == (stream, 300, None)
    assert X.dtype == y.dtype == dtype
    assert loaded.dataset.dtype == torch.from_numpy(X).dtype
    assert X.flags.c_contiguous
    assert y.flags.c_contiguous
    assert_array_equal(X, np.delete(table, target - 1, axis=1)[70:200])
    assert_array_equal(y, table[70:200, target - 1])


@pytest.mark.parametrize("array", [np.zeros((2, 2, 2)), np.zeros((3, 2), complex), np.array([{}, {}])])
def test_non_tabular_npy_raises(tmp_path, array):
    np.save(tmp_path / "t.npy", array)
    with pytest.raises(DataError):
        load_table(Data(path=str(tmp_path / "t.npy"), target=1))


@pytest.fixture
def parquet(tmp_path):
    """The first chunk shows neither the column `late` nor the level `a`."""
    columns = {
        "x": TABLE[:, 0],
        "late": [None] * 100 + list(range(200)),
        "kind": ["b"] * 250 + ["a", None] * 25,
        "day": np.arange(300).astype("datetime64[D]"),
        "w": np.arange(300.0),
        "y": TABLE[:, 1],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=90)
    return {"path": str(tmp_path / "t.parquet"), "target": "y", "sample_weight": "w"}


def test_streamed_parquet_equals_in_memory(parquet):
    in_memory, streamed = (
        load_table(Data(**parquet, stream=stream, missing="drop", dates=[])) for stream in (False, True)
    )
    rows = np.r_[100:250, 250:300:2]
    for loaded in (in_memory, streamed):
        X, y, weight = read_arrays(loaded)
        assert loaded.encoding.names == ["x", "late", "kind=b"]
        assert_array_equal(X, np.c_[TABLE[rows, 0], rows - 100, rows < 250])
        assert_array_equal(np.c_[y, weight], np.c_[TABLE[rows, 1], rows])
    assert is_streamed(streamed)
    assert not is_streamed(in_memory)
    assert (streamed.notices, compute_fingerprint(streamed.dataset)) == (
        in_memory.notices,
        compute_fingerprint(in_memory.dataset),
    )


def test_full_disk_raises(parquet, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(DataError, match="TMPDIR"):
        load_table(Data(**parquet, stream=True))


def test_corrupted_parquet_raises(tmp_path):
    (tmp_path / "t.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(DataError, match="Parquet file cannot be read"):
        load_table(Data(path=str(tmp_path / "t.parquet"), target=1))


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_frames_follow_column_rules(convert):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, 2, None, 4, 5], "Int64"),
            "flag": [True, False, True, False, True],
            "kind": ["b", "a", "b", "a", "b"],
            "size": pd.Categorical([10, 9, 9, 10, 9]),
            "day": pd.date_range("2025-01-01", periods=5),
        }
    )
    loaded = encode_frame(
        convert(frame),
        np.array([10, 20, 30, 40, np.nan]),
        np.arange(5.0),
        columns=Columns(missing="drop", dates=[]),
    )
    X, y, weight = read_arrays(loaded)
    assert loaded.encoding.names == ["n", "flag", "kind=b", "size=10"]
    assert X.tolist() == [[1, 1, 1, 1], [2, 0, 0, 0], [4, 0, 0, 1]]
    assert (y.tolist(), weight.tolist()) == ([10, 20, 40], [0, 1, 3])
    inputs, _ = encode_frame_features(convert(frame[frame.columns[::-1]]), loaded.encoding)
    assert_array_equal(inputs[:3], [[1, 1, 1, 1], [2, 0, 0, 0], [np.nan] * 4])
    with pytest.raises(DataError, match=r"'kind', row 1: 'z'.*'a', 'b'"):
        encode_frame_features(convert(frame.assign(kind="z")), loaded.encoding)


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_durations_become_seconds(convert):
    frame = pd.DataFrame({"wait": pd.to_timedelta([1, 2, None], unit="min")})
    assert read_arrays(encode_frame(convert(frame), np.ones(3)), 0, 3)[0].tolist() == [[60, 0], [120, 0], [90, 1]]


def test_series_row_and_booleans_match_levels():
    frame = pd.DataFrame({"a": [1.5, 2], "lit": [True, False]})
    encoding = encode_frame(frame.astype({"lit": "category"}), np.ones(2)).encoding
    assert encode_frame_features(frame, encoding)[0].tolist() == [[1.5, 1], [2, 0]]
    assert encode_frame_features(frame.iloc[0], encoding)[0].tolist() == [[1.5, 1]]


def test_unnamed_frames_and_series_are_accepted():
    frame = pd.DataFrame(TABLE.astype(np.float32))
    loaded = encode_frame(frame, frame[0] + frame[1], None)
    assert loaded.dataset.dtype == loaded.dataset.target_dtype == torch.float32
    assert_array_equal(encode_frame_features(frame[[3, 2, 1, 0]], loaded.encoding)[0], frame)
    assert encode_frame(pd.Series([1, 2], name="x"), np.ones(2), None).encoding.names == ["x"]


def test_size_limits_raise(monkeypatch, set_limits):
    set_limits(max_levels=100)
    with pytest.raises(DataError, match="more than 100 categories"):
        encode_frame(pd.DataFrame({"kind": [f"k{i % 101}" for i in range(303)]}), np.ones(303))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e8))
    with pytest.raises(DataError, match=r"need 0\.2 GB.*data\.stream"):
        encode_frame(pd.DataFrame({"kind": pd.Categorical(np.arange(300_000) % 100)}), np.ones(300_000))
    with pytest.raises(DataError, match="limit is 100,000"):
        encode_frame(pd.DataFrame(np.zeros((1, 100_001))), np.ones(1), None)


def test_level_that_pandas_reads_as_missing_is_reported(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("wall,side,y\n" + "None,east,1\nStone,,2\n,west,3\n" * 3)
    encoding = load_table(Data(path=str(path), target="y")).encoding

    def filter_notices(notices):
        return [notice for notice in notices if "keep_default_na=False" in notice]

    frame = pd.read_csv(path)
    [notice] = filter_notices(encode_frame_features(frame, encoding)[1])
    assert "'wall'" in notice
    assert "'None'" in notice
    assert filter_notices(encode_frame_features(pd.read_csv(path, nrows=1), encoding)[1]) == [notice]
    assert filter_notices(encode_frame(frame, None, encoding=encoding).notices) == [notice]
    assert not filter_notices(encode_frame_features(frame.dropna(subset="wall"), encoding)[1])
    assert not filter_notices(encode_frame_features(pd.read_csv(path, keep_default_na=False), encoding)[1])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("selected", [[0, 1, 2, 3], [0, 2, 4], [3, 2, 1], [0, 1, 3], [1, 0]], ids=str)
def test_evenly_spaced_columns_are_not_copied(order, selected):
    values = np.array(np.random.default_rng(0).normal(size=(30, 5)), order=order)
    frame = pd.DataFrame(values, columns=list("abcde"), copy=False)
    table = encode_frame(frame, np.arange(30.0), columns=Columns(features=list(frame.columns[selected])))
    X, _ = encode_frame_features(frame, table.encoding)
    assert_array_equal(X, frame[table.encoding.names])
    assert np.shares_memory(X, values) == (selected != [0, 1, 3])
    assert not (X.flags.writeable and np.shares_memory(X, values))
    training_X = read_arrays(table)[0]
    assert_array_equal(training_X, X)
    assert np.shares_memory(training_X, values) == (
        selected in ([0, 1, 2, 3], [0, 2, 4])
    )  # torch has no negative strides
