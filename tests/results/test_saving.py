"""`save` and pickling keep the model, also after a failed write or a modification of the data."""

import copy
import errno
import json
import os
import pickle

import numpy as np
import pytest
import torch
from helpers.sample_data import FRAME, make_arrays

import torch_gd

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")


@pytest.mark.parametrize("degree", [1, 2])
def test_model_json_reproduces_predictions(degree, tmp_path):
    result = torch_gd.fit(FRAME.assign(age=FRAME.age.where(FRAME.index % 7 > 0)), "price", degree=degree)
    result.save(tmp_path / "model")
    model = json.loads((tmp_path / "model/model.json").read_text(encoding="utf-8"))

    def predict(cells):
        encoding = model["encoding"]
        x = []
        for name in encoding["inputs"]:
            if name in encoding["levels"]:
                x += [cells[name] == level for level in encoding["levels"][name][encoding["drop_first"] :]]
            else:
                x += [float(cells[name] or encoding["means"][name])] + [not cells[name]] * (name in encoding["marked"])
        total = model["theta"][0]
        for term_value, term in zip(
            model["theta"][1:], model.get("terms") or [[j] for j in range(len(x))], strict=True
        ):
            for position, j in enumerate(term):
                power = term[:position].count(j)
                term_value *= (x[j] - model["centre"][power][j]) / model["scale"][power][j] if degree > 1 else x[j]
            total += term_value
        return total

    for cells in ({"size": "4.5", "age": "12", "zone": "w"}, {"size": "6", "age": "", "zone": "n"}):
        assert predict(cells) == pytest.approx(result.predict(cells).item())


@pytest.mark.parametrize("options", [{}, {"lr": 0.1}, {"loss": "huber"}, {"l2": 0.1}, {"degree": 2}], ids=str)
@pytest.mark.parametrize(("array_index", "value"), [(0, 9), (0, np.nan), (1, 9), (2, -1)])
def test_save_and_pickle_succeed_after_data_is_modified(array_index, value, options, tmp_path, set_limits):
    set_limits(max_copied_input_values=0)
    X, y = make_arrays()
    arrays = [X.copy(), y.copy(), np.ones(200)]
    result = torch_gd.fit(*arrays[:2], sample_weight=arrays[2], **options)
    arrays[array_index][3:7] = value
    result.save(tmp_path / "model")
    unpickled = pickle.loads(pickle.dumps(result))
    for model in (torch_gd.load(tmp_path / "model"), unpickled, copy.deepcopy(result)):
        assert torch.equal(model.predict(X), result.predict(X))
        assert model.std_errors is None
    assert f"{result.r2:.6g}" in unpickled.summary()


def test_save_keeps_std_errors_that_were_read_before_modification(tmp_path, set_limits):
    set_limits(max_copied_input_values=0)
    X, y = make_arrays()
    result = torch_gd.fit(X, y)
    X *= 2
    with pytest.warns(torch_gd.Notice, match="without standard errors"):
        result.save(tmp_path / "modified")
    X /= 2
    expected = result.std_errors
    X *= 2
    result.save(tmp_path / "model")
    assert torch.equal(torch_gd.load(tmp_path / "model").std_errors, expected)


@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("directory_name", [".", "parent/model"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=["full", "interrupt"])
def test_failed_save_leaves_no_files_and_can_be_retried(error, directory_name, failing_call, tmp_path, monkeypatch):
    result, calls = torch_gd.fit(*make_arrays()), []

    def fail_fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call:
            raise error

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(torch_gd.RunError if isinstance(error, OSError) else KeyboardInterrupt):
        result.save(tmp_path / directory_name)
    assert list(tmp_path.iterdir()) == []
    result.save(tmp_path / directory_name)
    assert torch.equal(torch_gd.load(tmp_path / directory_name).std_errors, result.std_errors)
