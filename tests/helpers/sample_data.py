"""Small regression datasets for the tests of results, leakage detection and the estimator."""

import numpy as np
import pandas as pd

from helpers.oracle import make_regression_data

X, Y = make_regression_data(40, 2)
X = X * [1, 30] + 5
WEIGHT = 0.2 + np.arange(40) % 4
FRAME = pd.DataFrame({"size": X[:, 0], "age": X[:, 1], "zone": np.resize(["n", "s", "w"], 40), "price": Y})


def make_shop_frame(row_count=300, shop_count=4):
    rng = np.random.default_rng(0)
    shop_index, days = np.arange(row_count) % shop_count, rng.integers(0, 2000, row_count)
    frame = pd.DataFrame({"x": rng.normal(50, 1, row_count), "shop": [f"shop_{index}" for index in shop_index]})
    frame["z"] = frame.x + rng.normal(size=row_count)
    frame["day"] = (pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")).strftime("%Y-%m-%d")
    effects = 10 * rng.normal(size=shop_count)[shop_index] + 10 * frame.x - 3 * frame.z + days / 100
    return frame.assign(y=effects + rng.normal(size=row_count), y2=frame.x * frame.z + rng.normal(size=row_count))


def make_arrays(row_count=200, feature_count=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count))
    return X, 1 + 2 * X[:, 0] + rng.normal(size=row_count)


def make_house_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"area": rng.uniform(50, 200, 80), "age": rng.uniform(0, 50, 80)})
    return frame.assign(price=3 * frame.area * rng.lognormal(0, 0.2, 80))
