"""`groups` and `order_by` become one code and one sort key per row that is used."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

from torch_gd.config.data import Data
from torch_gd.config.options import Options
from torch_gd.errors import DataError
from torch_gd.inputs.conversion import as_inputs
from torch_gd.runs.migration import RunOrigin
from torch_gd.runs.sources import open_source

DAYS = ["2024-03-01", "2023-12-31", "2024-01-15", "2024-01-02"]
FRAME = pd.DataFrame({"x": [1.0, 2, 4, 3], "site": [10, 9, 10, 100], "day": pd.to_datetime(DAYS), "y": [2.0, 1, 7, 5]})


def convert_keys(X, **keys):
    return as_inputs(X, "y" if hasattr(X, "iloc") else FRAME.y, None, Options(), **keys)


@pytest.mark.parametrize("X", [FRAME[["x", "y"]], FRAME.x.to_numpy()], ids=["frame", "array"])
def test_key_arrays_are_converted_and_are_no_features(X):
    for groups in (FRAME.site, torch.tensor(FRAME.site.tolist()), list("babc"), FRAME.site.astype("category")):
        inputs = convert_keys(X, groups=groups)
        assert (inputs.groups.tolist(), inputs.groups.dtype, inputs.dataset.n_features) == ([1, 0, 1, 2], np.int64, 1)
    nanoseconds = 2**60 + np.array([3, 0, 2, 1])
    dates = [DAYS, FRAME.day, FRAME.day.dt.tz_localize("UTC"), list(map(date.fromisoformat, DAYS))]
    for order_by in (*dates, nanoseconds, torch.tensor([0.9, 0.1, 0.3, 0.2])):
        inputs = convert_keys(X, order_by=order_by)
        assert (inputs.order_keys.argsort().tolist(), inputs.dataset.n_features) == ([1, 3, 2, 0], 1)


def test_key_columns_align_with_dropped_rows():
    inputs = convert_keys(FRAME.assign(y=[2, 1, np.nan, 5]), groups="site", order_by="day")
    assert inputs.encoding.names == ["x", "day"]
    assert inputs.groups.tolist() == [1, 0, 2]
    assert inputs.order_keys.argsort().tolist() == [1, 2, 0]


def test_missing_key_drops_row_with_notice():
    inputs = convert_keys(FRAME.assign(site=["b", None, "a", "b"]), groups="site")
    assert inputs.groups.tolist() == [1, 0, 1]
    assert "Left out 1 row with a missing cell (1 in 'site')." in inputs.notices


@pytest.mark.parametrize(("name", "stream"), [("t.csv", None), ("t.parquet", False), ("t.parquet", True)])
def test_file_key_columns_match_frame(tmp_path, set_limits, name, stream):
    set_limits(table_chunk_cells=64)
    frame = pd.concat([FRAME.assign(site=FRAME.site - index, y=[index, np.nan, 1, 2]) for index in range(40)])
    frame.to_parquet(tmp_path / "t.parquet", index=False)
    frame.to_csv(tmp_path / "t.csv", index=False, date_format="%d/%m/%Y")
    data = Data(path=str(tmp_path / name), target="y", groups="site", order_by="day", stream=stream)
    actual = open_source(data, Options(), False, lambda dataset: dataset, RunOrigin().load_table).inputs
    expected = convert_keys(frame, groups="site", order_by="day")
    assert actual.encoding.names == ["x", "day"]
    assert len(actual.groups) == actual.dataset.n_samples == 120
    np.testing.assert_array_equal([actual.groups, actual.order_keys], [expected.groups, expected.order_keys])


@pytest.mark.parametrize(
    ("X", "keys", "expected_message"),
    [
        (FRAME, {"groups": "sight"}, "groups: there is no column 'sight'"),
        (FRAME, {"order_by": "time"}, "order_by: there is no column 'time'"),
        (FRAME, {"groups": [1, 2]}, "X has 4 rows and groups has 2"),
        (FRAME, {"order_by": [1, 2]}, "X has 4 rows and order_by has 2"),
        (FRAME.assign(site=list("abab")), {"order_by": "site"}, "order_by needs numbers or dates.*'site'"),
        (np.ones(4), {"groups": [1, 2]}, "X has 4 rows and groups has 2"),
        (np.ones(4), {"groups": "site"}, "groups='site' names a column"),
        (np.ones(4), {"groups": [1, 2, None, 1]}, "groups has no label at row index 2"),
        (np.ones(4), {"order_by": [1, np.nan, 2, 3]}, "order_by has no value at row index 1"),
    ],
)
def test_invalid_keys_raise(X, keys, expected_message):
    with pytest.raises(DataError, match=expected_message):
        convert_keys(X, **keys)
