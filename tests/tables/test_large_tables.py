"""Shards, vectors, streamed arrays, sparse files and columns with many levels."""

import errno
import gzip
import io
import os
import tempfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from table_helpers import is_streamed, read_arrays, to_dense_array

from torch_gd.config.data import Columns, Data
from torch_gd.errors import DataError
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.files import load_table
from torch_gd.tables.fingerprint import compute_fingerprint
from torch_gd.tables.frames import encode_frame, encode_frame_features
from torch_gd.tables.predictions import flag_unseen_levels, write_predictions
from torch_gd.tables.sparse import convert_scipy_matrix

pd = pytest.importorskip("pandas")
VALUES = np.random.default_rng(0).normal(size=(200, 4))


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch, set_limits):
    monkeypatch.chdir(tmp_path)
    set_limits(table_chunk_cells=256, npy_buffer_bytes=512)


def read_matrix(loaded):
    X, y, _ = read_arrays(loaded)
    return np.c_[X, y]


def predict_csv(path, encoding, predict=lambda X: to_dense_array(X).sum(1)):
    out = io.BytesIO()
    notices = write_predictions(path, Data(path=path, target=1), encoding, predict, out)
    return pd.read_csv(io.BytesIO(out.getvalue())), " ".join(notices)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("path", ["parts", "parts/part-*", ["parts/part-1.*", "parts/part-2.*", "parts/part-10.*"]])
def test_shards_equal_single_table(tmp_path, path, suffix, stream):
    # In the first shard, `shop` looks like an identifier and `code` like numbers, and `x` has no gap.
    frame = pd.DataFrame({"x": VALUES[:, 0], "shop": [f"s{i % 20}" for i in range(200)], "y": VALUES[:, 1]})
    frame["code"] = ["7"] * 20 + ["a", "b"] * 90
    frame.loc[150, "x"] = np.nan
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for number, shard in ((1, frame[:20]), (2, frame[20:90][frame.columns[::-1]]), (10, frame[90:])):
        getattr(shard, f"to_{suffix}")(f"parts/part-{number}.{suffix}", index=False)
    loaded, expected = load_table(Data(path=path, target="y", stream=stream)), encode_frame(frame, "y")
    assert (is_streamed(loaded), loaded.encoding.names) == (stream, expected.encoding.names)
    assert_allclose(read_matrix(loaded), read_matrix(expected), rtol=1e-13)
    assert_allclose(predict_csv(path, loaded.encoding)[0]["prediction"], read_matrix(expected)[:, :-1].sum(1))


def test_error_names_invalid_shard(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3,4\n")
    (tmp_path / "b.csv").write_text("x,y\n1,2\n3..,4\n")
    (tmp_path / "c.csv").write_text("z,y\n1,2\n")
    with pytest.raises(DataError, match=r"'x', row 3 of 'b\.csv'"):
        load_table(Data(path=["a.csv", "b.csv"], target="y"))
    with pytest.raises(DataError, match=r"'c\.csv' has the columns 'z', 'y'"):
        load_table(Data(path=["a.csv", "c.csv"], target="y"))
    with pytest.raises(DataError, match="no such file"):
        load_table(Data(path="*.parquet", target="y"))


def test_partitions_become_columns_and_shards_keep_precision(tmp_path):
    for city, dtype in (("Oslo", "f4"), ("Rome", "f8")):
        (tmp_path / f"t/city={city}").mkdir(parents=True)
        pd.DataFrame({"x": [0.5, 0.1], "y": 1}, dtype=dtype).to_parquet(f"t/city={city}/0.parquet")
    assert read_matrix(load_table(Data(path="t", target="y")))[2:].tolist() == [[0.5, 1, 1], [0.1, 1, 1]]
    assert read_matrix(load_table(Data(path="t", target="y", exclude="city")))[3].tolist() == [0.1, 1]


def test_parquet_keeps_pandas_index_and_categoricals():
    frame = pd.DataFrame({"id": [7, 3, 5, 1], "c": pd.Categorical([10, 20, 30, 10]), "y": 1.0})
    frame.set_index("id").to_parquet("t.parquet")
    assert load_table(Data(path="t.parquet", target="y")).encoding.names == ["c=20", "c=30"]
    assert load_table(Data(path="t.parquet", target="y", features="id")).encoding.names == ["id"]
    pd.DataFrame({"k": pd.array([2**60, 2**60 + 1, None], "Int64"), "y": 1.0}).to_parquet("t.parquet")
    assert len(load_table(Data(path="t.parquet", target="y", categorical="k")).encoding.levels["k"]) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_vector_column_gives_one_feature_per_component(stream):
    vectors = VALUES[:, :3].astype("f4")
    frame = pd.DataFrame({"v": [*vectors[:-1], None], "y": VALUES[:, 3]})
    frame.to_parquet("t.parquet")
    expected = np.c_[np.r_[vectors[:-1], [vectors[:-1].mean(0)]], np.arange(200) == 199, VALUES[:, 3]]
    for loaded in (load_table(Data(path="t.parquet", target="y", stream=stream)), encode_frame(frame, "y")):
        assert (loaded.encoding.names, loaded.dataset.dtype) == (
            ["v[0]", "v[1]", "v[2]", "v (missing)"],
            torch.float32,
        )
        assert_allclose(read_matrix(loaded), expected, rtol=1e-5)
    encoding = Encoding.from_json(loaded.encoding.to_json())
    assert encode_frame_features({"v": [1, 2, 3]}, encoding)[0].tolist() == [[1, 2, 3, 0]]
    assert_allclose(predict_csv("t.parquet", encoding)[0]["prediction"], expected[:, :-1].sum(1), rtol=1e-5)
    with pytest.raises(DataError, match="vector of 3 numbers"):
        encode_frame_features({"v": [1, 2]}, encoding)


@pytest.mark.parametrize("stream", [False, True])
def test_inputs_and_targets_load_from_separate_arrays(stream):
    np.save("X.npy", VALUES[:, :2].astype("f2"))
    np.save("y.npy", VALUES[:, 2:])
    loaded = load_table(Data(path="X.npy", target="y.npy", stream=stream))
    assert (loaded.dataset.dtype, loaded.encoding.targets) == (torch.float32, ("y1", "y2"))
    assert_array_equal(read_matrix(loaded), np.c_[VALUES[:, :2].astype("f2"), VALUES[:, 2:]])
    data = Data(path="none", target="none.npy", validation_data="X.npy", validation_target="y.npy")
    assert compute_fingerprint(load_table(data.copy_for_validation(), loaded.encoding).dataset) == compute_fingerprint(
        loaded.dataset
    )
    assert len(predict_csv("X.npy", loaded.encoding)[0]) == 200
    np.save("y.npy", VALUES[1:, 2])
    with pytest.raises(DataError, match=r"200 rows and y\.npy has 199"):
        load_table(Data(path="X.npy", target="y.npy"))
    with pytest.raises(ValueError, match="validation_target"):
        Data(path="X.npy", target="y.npy", validation_data="validation.npy")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("has_missing", [False, True])
def test_npy_is_imputed_with_and_without_streaming(stream, has_missing):
    values = VALUES.copy()
    values[-1, 0] = np.nan if has_missing else 0
    np.save("t.npy", values)
    loaded = load_table(Data(path="t.npy", target=4, stream=stream))
    assert (loaded.dataset.n_samples, loaded.encoding.n_features) == (200, 3 + has_missing)
    assert_allclose(list(loaded.encoding.means.values()), np.nanmean(values, 0)[:3])


@pytest.mark.parametrize("change", ["shrinks", "is saved again", "is edited and keeps its time", "is deleted"])
def test_modified_streamed_npy_raises(tmp_path, change):
    np.save("t.npy", VALUES)
    os.utime("t.npy", (0, 0))
    loaded = load_table(Data(path="t.npy", target=4, stream=True))
    if change == "shrinks":
        os.truncate("t.npy", 200)
    elif change == "is saved again":
        np.save("t.npy", 2 * VALUES)
    elif change == "is deleted":
        (tmp_path / "t.npy").unlink()
    else:
        np.load("t.npy", mmap_mode="r+")[50, 0] = 9
        os.utime("t.npy", (0, 0))
    with pytest.raises(DataError, match=r"t\.npy (changed|can no longer)"):
        read_arrays(loaded, 0, 200)


def test_only_streaming_needs_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in ("TemporaryFile", "TemporaryDirectory", "NamedTemporaryFile"):
        monkeypatch.setattr(tempfile, name, raise_disk_full)
    (tmp_path / "t.csv").write_text("x,y\n1,2\n3,4\n")
    assert load_table(Data(path="t.csv", target="y")).dataset.n_samples == 2
    with pytest.raises(DataError, match=r"cannot be written.*TMPDIR"):
        load_table(Data(path=["t.csv", "t.csv"], target="y", stream=True))


@pytest.fixture
def shops():
    frame = pd.DataFrame({"shop": [f"s{i % 300}" for i in range(900)], "x": np.arange(900.0), "k": ["p", "q"] * 450})
    new = pd.DataFrame({"shop": ["s0", "new", "s7", None], "x": [1.0, 2, 3, 4], "k": ["p", "q", "new", "q"]})
    return frame, new


@pytest.mark.parametrize("all_levels", [False, True])
def test_sparse_levels_equal_one_hot_matrix(shops, set_limits, all_levels):
    frame, new = shops
    dense_table = encode_frame(frame, np.ones(900), all_levels=all_levels)
    expected, _ = encode_frame_features(new, dense_table.encoding)
    set_limits(max_dense_table_values=0)
    frame.assign(y=1.0).to_parquet("t.parquet")
    streamed = load_table(Data(path="t.parquet", target="y", stream=True), all_levels=all_levels)
    sparse_table = encode_frame(frame, np.ones(900), all_levels=all_levels)
    for loaded in (sparse_table, streamed):
        X = loaded.dataset.read_rows(5, 700).X
        assert X.values is None
        assert X.dense_values.shape == (695, 1)
        assert (X.indptr.dtype, X.indices.dtype, X.dense_columns.dtype) == (torch.int64, torch.int32, torch.int64)
        assert_array_equal(to_dense_array(X), read_arrays(dense_table, 5, 700)[0])
    assert compute_fingerprint(sparse_table.dataset) == compute_fingerprint(streamed.dataset)
    assert_array_equal(to_dense_array(encode_frame_features(new, sparse_table.encoding)[0]), expected)

    coef = np.random.default_rng(0).normal(size=sparse_table.encoding.n_features)
    flagged, predict = flag_unseen_levels(sparse_table.encoding, lambda X: 5 + to_dense_array(X) @ coef)
    flagged_X, _ = encode_frame_features(new, flagged)
    assert len(flagged_X.indices) <= 5
    assert_allclose(predict(flagged_X), 5 + expected @ coef)
    new.to_csv("new.csv", index=False)
    assert_allclose(predict_csv("new.csv", flagged, predict)[0]["prediction"], 5 + expected @ coef)
    assert_allclose(predict_csv("new.csv", sparse_table.encoding)[0]["prediction"], expected.sum(1))


def test_sparse_levels_mark_dropped_row_with_nan(shops, set_limits):
    set_limits(max_dense_table_values=0)
    frame, new = (source[["shop"]] for source in shops)
    encoding = encode_frame(frame, np.ones(900), columns=Columns(missing="drop")).encoding
    assert_array_equal(to_dense_array(encode_frame_features(new[2:], encoding)[0]).sum(1), [1, np.nan])


def test_many_levels_store_one_index_per_row():
    X = encode_frame(pd.DataFrame({"k": pd.Categorical(np.arange(50_000))}), np.ones(50_000)).dataset.in_memory_block.X
    assert X.shape == (50_000, 49_999)
    assert_array_equal(X.indices, np.arange(49_999))


SPARSE = np.array([[0, 1.5, 0, 2], [0, 0, 0, 0], [-3, 0, 4, 0]])
LIBSVM = "# made today\n+1 4:2 2:1 2:.5 # unsorted and repeated\r\n2.5\n\n-3e0 qid:7 1:-3\t3:4 \n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_libsvm_file_is_loaded(tmp_path, pack):
    (tmp_path / "t").write_bytes(pack(LIBSVM.encode()))
    loaded = load_table(Data(path="t", target="1"))
    assert loaded.encoding.names == ["x1", "x2", "x3", "x4"]
    assert_array_equal(read_matrix(loaded), np.c_[SPARSE, [1, 2.5, -3]])
    encoding = Encoding.from_json(loaded.encoding.to_json())
    (tmp_path / "narrow").write_text("7 2:5\n")
    assert read_matrix(load_table(Data(path="narrow", target=1), encoding)).tolist() == [[0, 5, 0, 0, 7]]
    (tmp_path / "wide").write_text("2:5 2000000000:1\n1:1 4:1\n")
    table, notices = predict_csv("wide", encoding)
    assert table["prediction"].tolist() == [5, 2]
    assert "Ignored 1 value" in notices
    (tmp_path / "zero").write_text("7 0:5 1:2\n")
    assert read_matrix(load_table(Data(path="zero", target=1))).tolist() == [[5, 2, 7]]
    with pytest.raises(DataError, match="index 0"):
        load_table(Data(path="zero", target=1), encoding)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:", "Line 4: '2:'"),
        ("1 2:x", "Line 4: '2:x'"),
        ("1 2:nan", "Line 4: '2:nan'"),
        ("1 2 3:1", "Line 4: '2'"),
        ("1 2.5:1", r"Line 4: '2\.5:1'"),
        ("1,2 3:1", "Line 4: '1,2' is not a label"),
        ("1 -2:1", "Line 4.*out of range"),
        ("1 99999999999:1", "Line 4.*out of range"),
        ("1 2000000000:1", "largest index"),
        ("2:1", "Row 4 has no target"),
    ],
)
def test_corrupted_libsvm_line_raises(tmp_path, line, message):
    (tmp_path / "t").write_text("1 1:2 3:4\n" * 3 + line)
    with pytest.raises(DataError, match=message):
        load_table(Data(path="t", target=1))


def test_times_of_day_are_not_libsvm(tmp_path):
    (tmp_path / "t").write_text("y start\n1 12:30\n2 13:45\n3 12:30\n")
    assert load_table(Data(path="t", target="y")).encoding.names == ["start=13:45"]


def test_npz_file_is_loaded(tmp_path):
    sparse.save_npz("t.npz", sparse.csc_array(SPARSE))
    np.save("y.npy", np.arange(3))
    column_target = load_table(Data(path="t.npz", target=2))
    assert_array_equal(read_matrix(column_target), SPARSE[:, [0, 2, 3, 1]])
    assert predict_csv("t.npz", column_target.encoding)[0].to_numpy().tolist() == [[1.5, 2], [0, 0], [0, 1]]
    file_target = load_table(Data(path="t.npz", target="y.npy"))
    assert_array_equal(read_matrix(file_target), np.c_[SPARSE, range(3)])
    assert predict_csv("t.npz", file_target.encoding)[0].to_numpy().tolist() == [[3.5], [0], [1]]
    np.savez("invalid.npz", **dict(np.load("t.npz")) | {"indices": np.array([0, 1, 2, 99])})
    np.savez("dense.npz", X=SPARSE)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "t.npz").read_bytes()[:300])
    for name, message in (("invalid", "out of range"), ("dense", "no sparse matrix"), ("truncated", "cannot be read")):
        with pytest.raises(DataError, match=message):
            load_table(Data(path=f"{name}.npz", target=1))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
def test_scipy_formats_and_dtypes_are_converted(sparse_format, dtype):
    X = convert_scipy_matrix(sparse.csr_matrix(SPARSE.astype(dtype)).asformat(sparse_format))
    assert X.dtype == X.values.dtype == (torch.float32 if dtype == "f4" else torch.float64)
    assert_array_equal(to_dense_array(X), SPARSE.astype(dtype))


def test_scipy_input_is_not_modified():
    canonical = sparse.csr_array(SPARSE)
    X = convert_scipy_matrix(canonical)
    assert np.shares_memory(X.values.numpy(), canonical.data)
    assert np.shares_memory(X.indices.numpy(), canonical.indices)
    unsorted = sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3]), (1, 3))
    X = convert_scipy_matrix(unsorted)
    assert (X.indices.tolist(), X.values.tolist(), unsorted.indices.tolist()) == ([0, 2], [2, 5], [2, 0, 2])


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index", [-1, 4])
def test_sparse_index_out_of_range_raises(sparse_format, index):
    invalid = sparse.csr_array(SPARSE).asformat(sparse_format)
    (invalid.col if sparse_format == "coo" else invalid.indices)[0] = index
    with pytest.raises(DataError, match="out of range"):
        convert_scipy_matrix(invalid)


def test_decreasing_indptr_raises():
    invalid = sparse.csr_array(SPARSE)
    invalid.indptr[1:] = [4, 2, 0]
    with pytest.raises(DataError, match="non-decreasing"):
        convert_scipy_matrix(invalid)


def test_partition_values_are_decoded_as_text(tmp_path):
    for value in ("007", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"t/zip%20code={value}").mkdir(parents=True)
        (tmp_path / f"t/zip%20code={value}/0.csv").write_text("x,y\n1,2\n3,4\n")
    encoding = load_table(Data(path="t", target="y", categorical="zip code")).encoding
    assert encoding.levels == {"zip code": ("007", "a/b", "")}
