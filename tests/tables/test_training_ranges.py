"""A new value far outside its column's training range gives a notice, and an ordinary new value does not."""

import numpy as np
import pandas as pd
import pytest
from table_helpers import reload_encoding

from torch_gd.config.data import Data
from torch_gd.tables.files import load_table
from torch_gd.tables.frames import encode_frame, encode_frame_features

DISTRIBUTIONS = {
    "uniform": lambda rng, count: rng.uniform(size=count),
    "normal": lambda rng, count: rng.normal(size=count),
    "lognormal": lambda rng, count: rng.lognormal(0, 1.5, count),
    "negative exponential": lambda rng, count: -rng.exponential(size=count),
    "student": lambda rng, count: rng.standard_t(3, count),
    "counts": lambda rng, count: rng.poisson(0.1, count),
    "zero-inflated": lambda rng, count: rng.lognormal(size=count) * (rng.random(count) < 0.1),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_fresh_rows_rarely_give_notice(distribution):
    rng = np.random.default_rng(0)
    notice_count = 0
    for _ in range(50):
        training, fresh = ({"x": DISTRIBUTIONS[distribution](rng, 300)} for _ in range(2))
        notice_count += len(encode_frame_features(fresh, encode_frame(training, rng.random(300)).encoding)[1])
    assert notice_count <= 1


def test_far_values_are_named_after_reload():
    frame = pd.DataFrame({"area": np.linspace(50, 250, 100), "day": pd.date_range("2024-01-01", periods=100)})
    encoding = reload_encoding(encode_frame(frame, np.arange(100)))
    rows = {"area": [300, 9000, -9000], "day": ["2024-05-01", "2024-05-01", "2042-05-01"]}
    assert encode_frame_features(rows, encoding)[1] == [
        "Column 'area', row 2: '9000' is far outside the training range, 50 to 250 (also in 1 other row). "
        "Column 'day', row 3: '2042-05-01' is far outside the training range, 2024-01-01 to 2024-04-09. "
        "Such predictions are unreliable."
    ]


def test_ranges_cover_all_chunks_of_files(tmp_path, set_limits):
    set_limits(table_chunk_cells=64)
    values = np.random.default_rng(0).normal(size=(300, 2))
    np.save(tmp_path / "t.npy", values)
    pd.DataFrame(values, columns=["column 1", "y"]).to_parquet(tmp_path / "t.parquet")
    for name in ("t.npy", "t.parquet"):
        ranges = load_table(Data(path=str(tmp_path / name), target=2, stream=True)).encoding.ranges
        assert {name: bounds[1:3] for name, bounds in ranges.items()} == {
            "column 1": (values[:, 0].min(), values[:, 0].max())
        }
