"""Targets in `.npy` files of their own, for inputs in shards."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from table_helpers import is_streamed, read_arrays

from torch_gd.cli import main
from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.files import load_table
from torch_gd.tables.fingerprint import compute_fingerprint

X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
Y = X @ np.array([[1.0, 2], [3, 4], [5, 6]])
SPLIT_INDICES = [100, 170]


def save_shards(directory, array, split_indices=SPLIT_INDICES):
    """Save shards numbered from 9, so that their lexical and numeric orders differ."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for number, shard in enumerate(np.split(array, split_indices), 9):
        np.save(f"{directory}/part-{number}.npy", shard)


@pytest.fixture(autouse=True)
def saved_arrays(tmp_path, monkeypatch, set_limits):
    monkeypatch.chdir(tmp_path)
    set_limits(table_chunk_cells=64)
    save_shards("X", X)
    save_shards("Y", Y)
    save_shards("halves", Y, [150])
    np.save("x.npy", X)
    np.save("y.npy", Y)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", ["y.npy", "Y", "Y/*.npy", "halves"])
@pytest.mark.parametrize("path", ["X", "X/*.npy", "x.npy"])
def test_any_sharding_gives_same_rows(path, target, stream):
    table = load_table(Data(path=path, target=target, stream=stream))
    inputs, targets, _ = read_arrays(table)
    assert_array_equal(inputs, X, strict=True)
    assert_array_equal(targets, Y, strict=True)
    assert (is_streamed(table), table.encoding.targets) == (stream, ("y1", "y2"))
    assert compute_fingerprint(table.dataset) == compute_fingerprint(
        load_table(Data(path="x.npy", target="y.npy")).dataset
    )


def test_target_file_among_inputs_is_excluded_and_missing_target_dropped():
    np.save("X/labels.npy", np.r_[np.nan, Y[1:, 0]])
    assert_array_equal(read_arrays(load_table(Data(path="X", target="X/labels.npy")), 0, 299)[1], Y[1:, 0])


def test_sparse_shards_take_target_shards():
    for number, shard in enumerate(np.split(X, SPLIT_INDICES)):
        sparse.save_npz(f"s{number}.npz", sparse.csr_array(shard))
    assert_array_equal(read_arrays(load_table(Data(path="s*.npz", target="Y")), 0, 300)[1], Y)


@pytest.mark.parametrize(
    ("array", "split_indices", "message"),
    [
        (Y, [100, 171], "'X/part-10.npy' has 70 rows, but its targets in 'bad/part-10.npy' have 71"),
        (Y[1:], [150], "300 rows and the target, in 2 shards, has 299"),
        (np.zeros(300, [("y", float)]), SPLIT_INDICES, "structured"),
    ],
)
def test_mismatched_targets_raise(array, split_indices, message):
    save_shards("bad", array, split_indices)
    with pytest.raises(DataError, match=message):
        load_table(Data(path="X", target="bad"))


def test_target_shards_with_different_column_counts_raise():
    np.save("Y/part-10.npy", Y[100:170, 0])
    with pytest.raises(DataError, match=r"'Y/part-9\.npy' has 2 and 'Y/part-10\.npy' has 1"):
        load_table(Data(path="X", target="Y"))


def test_column_name_takes_precedence_over_directory():
    np.save("named.npy", np.rec.fromarrays(X.T, names="a,b,Y"))
    np.savetxt("named.csv", X, delimiter=",", header="a,b,Y", comments="")
    save_shards("3", Y)
    for path, target in [("named.npy", "Y"), ("named.csv", "Y"), ("X", "3")]:
        assert_array_equal(read_arrays(load_table(Data(path=path, target=target)), 0, 300)[1], X[:, 2])


def test_target_directory_is_found_next_to_inputs():
    save_shards("other/X", X)
    save_shards("other/labels", -Y)
    assert_array_equal(read_arrays(load_table(Data(path="other/X", target="labels")), 0, 300)[1], -Y)
    save_shards("labels", Y)
    with pytest.raises(DataError, match="Use the full path"):
        load_table(Data(path="other/X", target="labels"))


def test_validation_data_requires_validation_target():
    with pytest.raises(DataError, match="validation_target goes with"):
        load_table(Data(path="X", target="Y", validation_data="x.npy"))


def test_cli_fits_evaluates_and_resumes(capsys):
    validation_options = ["data.validation_data=x.npy", "data.validation_target=halves"]
    fit = ["fit", "X", "--target", "Y", "--out", "run", *validation_options]
    assert main(fit) == 0
    capsys.readouterr()
    assert main(["evaluate", "run", "X", "--target", "Y", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["by_target"]["y2"]["r2"] == pytest.approx(1)
    assert main([*fit, "--resume"]) == 0
    save_shards("Y", -Y)
    assert main([*fit, "--resume"]) == 1
    assert "data" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["x.npy", "X"])
def test_missing_target_file_error_has_hint(path):
    encoding = load_table(Data(path="X", target="Y")).encoding
    with pytest.raises(DataError, match=r"needs 'y1', 'y2'.*--target FILE\.npy"):
        load_table(Data(path=path, target=1), encoding)
