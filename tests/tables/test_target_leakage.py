"""A data frame's column that is the target, by label or by value, is not an input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers.sample_data import make_house_frame
from numpy.testing import assert_allclose

import torch_gd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def houses():
    return make_house_frame()


def fit_with_leak(X, y, name="price", **options):
    with pytest.warns(torch_gd.Notice) as notices:
        result = torch_gd.fit(X, y, **options)
    assert any(repr(name) in str(notice.message) and "not an input" in str(notice.message) for notice in notices)
    return result


TARGET_CONVERSIONS = {
    "array": pd.Series.to_numpy,
    "list": pd.Series.tolist,
    "tensor": lambda price: torch.tensor(price.to_numpy()),
    "column_vector": lambda price: price.to_numpy()[:, None],
    "renamed_series": lambda price: price.rename("cost"),
    "frame": pd.Series.to_frame,
    "arrow": pa.array,
    "float32": lambda price: price.to_numpy(np.float32),
    "float32_list": lambda price: price.to_numpy(np.float32).tolist(),
    "float16": lambda price: price.to_numpy(np.float16),
    "missing_values": lambda price: price.mask(price.index % 5 == 0).to_numpy(),
    "log": np.log,
    "log_frame": lambda price: np.log(price.to_frame()),
    "log_missing_values": lambda price: np.log(price.mask(price.index % 5 == 0)),
    "clipped": lambda price: price.clip(upper=400),
    "reciprocal": lambda price: 1 / price,
}


@pytest.mark.parametrize("conversion", TARGET_CONVERSIONS)
def test_target_column_is_excluded_for_any_target_container(houses, conversion):
    y = TARGET_CONVERSIONS[conversion](houses.price)
    result = fit_with_leak(houses, y)
    assert result.names == ["intercept", "area", "age"]
    y = np.asarray(y, float).ravel()
    has_target = ~np.isnan(y)
    design = np.c_[np.ones(80), houses.area, houses.age]
    assert_allclose(result.theta, np.linalg.lstsq(design[has_target], y[has_target])[0], rtol=1e-8)
    assert_allclose(result.predict(houses), result.predict(houses.drop(columns="price")))


FRAME_CONVERSIONS = {
    "dict": lambda frame: frame.to_dict("list"),
    "arrow": pa.table,
    "float32": lambda frame: frame.astype({"price": np.float32}),
    "nullable": lambda frame: frame.astype({"price": "Float64"}),
    "object": lambda frame: frame.astype({"price": object}),
    "currency": lambda frame: frame.assign(price=[f"${price}" for price in frame.price]),
    "missing_values": lambda frame: frame.assign(price=frame.price.mask(frame.index % 5 == 0)),
}


@pytest.mark.parametrize("conversion", FRAME_CONVERSIONS)
def test_target_column_is_excluded_for_any_frame_container(houses, conversion):
    X = FRAME_CONVERSIONS[conversion](houses)
    for y in (houses.price.to_numpy(), np.log(houses.price)):
        assert fit_with_leak(X, y).names == ["intercept", "area", "age"]


def test_each_of_several_targets_is_excluded(houses):
    targets = houses[["price", "age"]]
    for y in (targets.to_numpy(), np.log(targets)):
        assert fit_with_leak(houses, y).names == ["intercept", "area"]


def test_copy_of_named_target_is_excluded(houses):
    assert fit_with_leak(houses.assign(cost=houses.price), "price", "cost").names == ["intercept", "area", "age"]


def test_excluded_column_named_y_keeps_default_target_name(houses):
    frame = houses.rename(columns={"price": "y"})
    result = fit_with_leak(frame, frame.y.to_numpy(), "y")
    assert result.target_names == ["y"]
    assert result.evaluate(frame)["r2"] == pytest.approx(result.r2)


def test_compare_and_normal_equation_exclude_target_column(houses):
    y = houses.price.to_numpy()
    expected = torch_gd.fit(houses, "price").theta
    with pytest.warns(torch_gd.Notice, match="'price' is the target"):
        assert_allclose(torch_gd.normal_equation(houses, y), expected)
    with pytest.warns(torch_gd.Notice, match="'price' is the target"):
        assert_allclose(torch_gd.compare(houses, y, vary={"seed": [0]})[0].theta, expected)


def test_legitimate_features_are_not_excluded(houses):
    y = houses.price.to_numpy()
    assert "price" in torch_gd.fit(houses, y, features=["area", "price"]).names
    assert "price" not in torch_gd.fit(houses, y, exclude="price").names
    assert "price" in torch_gd.fit(houses, np.r_[y[:-1], 0]).names
    assert "price" in torch_gd.fit(houses, 2 * y).names
    assert_allclose(torch_gd.fit(pd.DataFrame(y), pd.DataFrame(2 * y + 1)).theta, [1, 2])


def test_only_column_stays_when_target_is_a_transform_of_it(houses):
    with pytest.warns(torch_gd.Notice, match="exclude='area'"):
        assert_allclose(torch_gd.fit(houses[["area"]], 2 * houses.area + 1).theta, [1, 2])


def test_error_names_leak_when_no_feature_remains(houses):
    with pytest.raises(torch_gd.DataError, match=r"No column is left.*'price' is the target.*features"):
        torch_gd.fit(houses[["price"]], houses.price.tolist())


@pytest.mark.parametrize("labels", [[1, 2, 3], [0, 1, 2], [2, 1, 0], [30, 20, 1], ["a", 7, 2]], ids=str)
def test_integer_target_is_column_label(houses, labels):
    expected = torch_gd.fit(houses, "price")
    frame = houses.set_axis(labels, axis=1)
    for target in (labels[2], np.int64(labels[2]), labels[2:]):
        result = torch_gd.fit(frame, target)
        assert_allclose(result.theta, expected.theta)
        assert result.evaluate(frame, target)["r2"] == pytest.approx(expected.r2)
    expected = torch_gd.fit(houses, "price", sample_weight="age")
    assert_allclose(torch_gd.fit(frame, labels[2], sample_weight=labels[1]).theta, expected.theta)


def test_integer_target_edge_cases(houses):
    frame = pd.DataFrame(houses.to_numpy())
    assert torch_gd.fit(frame, [1, 2]).theta.shape == (2, 2)
    assert torch_gd.fit(houses, 3).target_names == ["price"]
    assert_allclose(torch_gd.fit(pd.DataFrame({1: [1.0, 3], 2: [0.0, 1]})[[1]], [1, 2]).theta, [0.5, 0.5])
    assert len(fit_with_leak(frame, np.log(frame[2]), "column 3").theta) == 3
    with pytest.raises(torch_gd.DataError, match="y=3 matches 0 column labels"):
        torch_gd.fit(frame, 3)
