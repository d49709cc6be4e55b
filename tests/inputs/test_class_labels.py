"""Class labels of any type become indices into the sorted classes, from every kind of input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from torch.utils.data import DataLoader

from torch_gd.config.data import Data
from torch_gd.config.options import Options
from torch_gd.errors import DataError
from torch_gd.inputs.conversion import as_inputs
from torch_gd.runs.migration import RunOrigin
from torch_gd.runs.sources import open_source

SOFTMAX = Options(loss="softmax")
X = np.array([[0.5], [1.5], [4.0], [2.5]])
LABEL_LISTS = [["oak", "ash", "oak", "NA"], [True, False, True, False], [10, -2, 10, 3], [0.5, 2.0, 0.5, 0.25]]


def decode_labels(inputs):
    y = inputs.dataset.read_rows(0, inputs.dataset.n_local_samples).y
    assert y.is_floating_point() and y.shape[1] == 1
    return [inputs.classes[int(index)] for index in y]


def check_labels(inputs, expected):
    assert repr(inputs.classes) == repr(tuple(sorted(set(expected))))  # compares the types too
    assert decode_labels(inputs) == expected


def open_inputs(options=SOFTMAX, **data):
    return open_source(Data(**data), options, False, lambda dataset: dataset, RunOrigin().load_table).inputs


@pytest.mark.parametrize("labels", LABEL_LISTS)
def test_labels_keep_their_type_in_every_container(labels):
    columns = {"x": X[:, 0], "label": labels}
    series = pd.Series(labels)
    for y in (labels, np.array(labels), np.array(labels, object)[:, None], series, series.astype("category")):
        check_labels(as_inputs(X, y, None, SOFTMAX), labels)
        check_labels(as_inputs(pd.DataFrame({"x": X[:, 0]}), y, None, SOFTMAX), labels)
    for frame in (
        columns,
        pd.DataFrame(columns),
        pd.DataFrame(columns).astype({"label": "category"}),
        pa.table(columns),
    ):
        check_labels(as_inputs(frame, "label", None, SOFTMAX), labels)
    loader = DataLoader(list(zip(X, labels, strict=True)), batch_size=3)
    check_labels(as_inputs(loader, None, None, SOFTMAX), labels)


def test_digit_strings_stay_strings():
    labels = ["10", "2", "10", "02"]
    check_labels(as_inputs({"x": X[:, 0], "label": labels}, "label", None, SOFTMAX), labels)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["oak", " ash", "None"], ["oak", "ash", "None"]),
        (["10", "2", "2.0"], [10, 2, 2]),
        (["TRUE", "false", "True"], [True, False, True]),
        (["007", "7", "1"], ["007", "7", "1"]),
    ],
)
def test_text_file_labels_are_typed_and_missing_ones_drop_their_row(tmp_path, cells, expected):
    rows = [f"{index},{cell}" for index, cell in enumerate([*cells, "NA", ""])]
    (tmp_path / "t.csv").write_text("\n".join(["x,label", *rows]))
    inputs = open_inputs(path=str(tmp_path / "t.csv"), target="label")
    check_labels(inputs, expected)
    assert inputs.notices == ["Left out 2 rows with a missing cell (2 in 'label')."]


@pytest.mark.parametrize("stream", [False, True])
def test_classes_cover_all_chunks_of_binary_files(tmp_path, set_limits, stream):
    set_limits(table_chunk_cells=64, io_block_rows=16)
    numbers = np.repeat([7, 3, 5], 70)
    names = [f"kind {number}" for number in numbers]
    pd.DataFrame({"x": np.arange(210.0), "label": names}).to_parquet(tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", np.c_[np.arange(210.0), numbers])
    check_labels(open_inputs(path=str(tmp_path / "t.parquet"), target="label", stream=stream), names)
    check_labels(open_inputs(path=str(tmp_path / "t.npy"), target=2, stream=stream), numbers.tolist())


def test_spelling_variants_in_file_share_class_and_group(tmp_path):
    (tmp_path / "t.csv").write_text("x,site,label\n1,north,oak\n2,north,oak\n3,North,OAK\n4,south,elm\n")
    path = str(tmp_path / "t.csv")
    inputs = open_inputs(path=path, target="label", groups="site", validation_data=path)
    check_labels(inputs, ["oak", "oak", "oak", "elm"])
    assert inputs.groups.tolist() == [0, 0, 0, 1]
    assert inputs.validation.in_memory_block.y.tolist() == [[1], [1], [1], [0]]
    assert inputs.notices[0] == "Ignored letter case and full stops in 'label', as in 'OAK'."


def test_libsvm_labels_become_integers(tmp_path):
    (tmp_path / "t.svm").write_text("+1 1:0.5\n-1 2:1\n+1 1:2\n")
    check_labels(open_inputs(path=str(tmp_path / "t.svm"), target=1), [1, -1, 1])


def test_class_of_only_dropped_rows_is_omitted(tmp_path):
    (tmp_path / "t.csv").write_text("x,label\n1,a\n,b\n3,c\n")
    check_labels(open_inputs(path=str(tmp_path / "t.csv"), target="label", missing="drop"), ["a", "c"])


def test_validation_file_uses_training_classes(tmp_path):
    (tmp_path / "t.csv").write_text("x,label\n1,a\n2,1\n3,c\n")
    (tmp_path / "v.csv").write_text("x,label\n1,1\n2,1\n")
    inputs = open_inputs(path=str(tmp_path / "t.csv"), target="label", validation_data=str(tmp_path / "v.csv"))
    assert inputs.validation.in_memory_block.y.tolist() == [[0], [0]]


def test_new_labels_use_trained_classes():
    frame = pd.DataFrame({"x": X[:, 0], "label": list("cabc")})
    for features, y, new_rows, new_y in [(X, frame.label, X[:2], ["c", "b"]), (frame, "label", frame[::-1][:2], None)]:
        trained = as_inputs(features, y, None, SOFTMAX)
        assert decode_labels(as_inputs(new_rows, new_y, None, Options(), like=trained)) == ["c", "b"]
        with pytest.raises(DataError, match="label 'z', which is not a class"):
            as_inputs(new_rows, ["z", "b"], None, Options(), like=trained)


def test_text_copy_of_labels_is_excluded():
    frame = pd.DataFrame({"x": [0, 0, 1, 1], "kind": list("ppqq"), "tree": list("aabb")})
    inputs = as_inputs(frame, frame.tree.to_numpy(), None, SOFTMAX)
    assert inputs.encoding.names == ["x", "kind=q"]
    assert "'tree' is the target" in inputs.notices[0]


@pytest.mark.parametrize(
    ("loss", "y", "expected_message"),
    [
        ("logistic", ["a"] * 3, "logistic.*only one class, 'a'"),
        ("logistic", [0, 1, 2], "logistic.*has 3: '0', '1', '2'.*softmax"),
        ("softmax", np.arange(10_001.0), "softmax.*at most 10,000 classes"),
        ("softmax", np.arange(10_001).astype(str), "softmax.*at most 10,000 classes"),
        ("softmax", np.eye(3), "softmax.*one column.*3 columns"),
        ("softmax", np.array([0, 1, np.nan]), "softmax.*contains nan"),
        ("softmax", ["a", None, "b"], "no label at row index 1"),
    ],
)
def test_invalid_labels_raise(loss, y, expected_message):
    with pytest.raises(DataError, match=expected_message):
        as_inputs(np.arange(len(y)), y, None, Options(loss=loss))


@pytest.mark.parametrize(
    ("options", "y_values"),
    [
        ({"loss": "logistic"}, [False, True]),
        ({"loss": "softmax"}, [5, 3]),
        ({}, [0.1, 0.2]),
        ({"dtype": "float32"}, [0.1, 0.2]),
    ],
)
def test_gpu_targets_stay_on_device(options, y_values):
    y = torch.from_numpy(np.tile(y_values, 5000))
    with mock_cuda() as gpu:
        features, gpu_y = torch.ones(len(y), 2).to("cuda"), y.to("cuda")
        gpu.reset_counters()
        inputs = as_inputs(features, gpu_y, None, Options(**options))
        assert gpu.bytes_to_host < 100
        actual = inputs.dataset.in_memory_block.y.cpu()[:2, 0]
    assert actual.dtype == (torch.float32 if options else torch.float64)
    assert ([inputs.classes[int(index)] for index in actual] if inputs.classes else actual) == pytest.approx(y_values)
