"""`GDRegressor` on data frames and sparse matrices."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers.sample_data import make_house_frame
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd import GDRegressor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def houses():
    return make_house_frame()


def test_estimator_checks_feature_names_of_x_only(houses):
    X, y = houses[["area", "age"]], houses.price
    estimator = GDRegressor().fit(X, y).partial_fit(X, y)
    assert estimator.feature_names_in_.tolist() == ["area", "age"]
    assert estimator.score(X, y) == pytest.approx(torch_gd.fit(houses, "price").r2)
    with pytest.warns(UserWarning, match="feature names"):
        estimator.predict(X.to_numpy())


@pytest.mark.parametrize("dtype", [float, pd.SparseDtype(float, 0)], ids=["dense", "sparse"])
def test_estimator_reports_leak_and_keeps_coef_shape(houses, dtype):
    for y in (houses.price.to_numpy(), np.log(houses.price)):
        with pytest.warns(torch_gd.Notice, match="'price' of X leaks the target"):
            assert GDRegressor().fit(houses.astype(dtype), y).coef_.shape == (3,)


@pytest.mark.parametrize("layout", ["all_sparse", "mixed", "nonzero_fill"])
def test_estimator_accepts_sparse_frame(layout):
    values = np.random.default_rng(0).integers(0, [2, 3, 3], (60, 3))
    dtypes = {"a": pd.SparseDtype(bool, False), "b": pd.SparseDtype(float, 0), "c": pd.SparseDtype(int, 0)}
    dtypes |= {"all_sparse": {}, "mixed": {"c": float}, "nonzero_fill": {"c": pd.SparseDtype(int, 1)}}[layout]
    frame, y = pd.DataFrame(values, columns=["a", "b", "c"]).astype(dtypes), values @ [1.0, 2, 3] + 4
    estimator = GDRegressor().fit(frame, y).partial_fit(frame, y)
    assert estimator.feature_names_in_.tolist() == ["a", "b", "c"]
    assert_allclose(estimator.coef_, [1, 2, 3])
    assert_allclose(estimator.predict(frame), y)


def test_estimator_rejects_missing_values_in_sparse_frame():
    frame = pd.DataFrame({"a": pd.arrays.SparseArray([1.0, np.nan, 3.0])})
    with pytest.raises(ValueError, match=r"NaN|nan"):
        GDRegressor().fit(frame, [1.0, 2, 4])


@pytest.mark.parametrize("options", [{}, {"l2": 0.01}, {"intercept": False}], ids=str)
def test_partial_fit_on_sparse_batches_matches_dense_fit(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5)) * (rng.random((200, 5)) < 0.3)
    Y, weight = X @ rng.normal(size=(5, 2)) + rng.normal(size=(200, 2)), rng.uniform(1, 2, 200)
    estimator = GDRegressor(**options)
    for batch in np.split(np.arange(200), [3, 100, 102]):
        estimator.partial_fit(sparse.csr_array(X[batch]), Y[batch], weight[batch])
    assert_allclose(estimator.coef_, GDRegressor(**options).fit(X, Y, weight).coef_, rtol=1e-8)


def test_partial_fit_does_not_densify_sparse_batch():
    rng = np.random.default_rng(0)
    row_count, column_count = 50_000, 100
    entries = rng.normal(size=row_count), (np.arange(row_count), rng.integers(0, column_count, row_count))
    X, y = sparse.csr_array(entries), rng.normal(size=row_count)
    estimator = GDRegressor(l2=1e-3)
    for _ in range(2):  # excludes compilation from the measurement
        estimator.partial_fit(X[:2000], y[:2000])
    tracemalloc.start()
    try:
        estimator.partial_fit(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * row_count * column_count
