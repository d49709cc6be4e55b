"""`GDRegressor` with assigned coefficients and unusual dtypes."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose

from torch_gd import GDRegressor


@pytest.mark.parametrize("degree", [1, 2])
def test_predict_uses_assigned_coefficients(degree):
    X, y = make_regression_data()
    model = GDRegressor(degree=degree).fit(X, y)
    model.coef_[:] = np.arange(len(model.coef_)) == 1
    model.intercept_ = 5.0
    assert_allclose(model.predict(X), 5 + X[:, 1])


def test_partial_fit_continues_from_assigned_coefficients():
    X, y = make_regression_data()
    model = GDRegressor(lr=1e-12).partial_fit(X, y)
    model.coef_ = np.array([1.0, 2, 3])
    assert_allclose(model.partial_fit(X, y).coef_, [1, 2, 3])


def test_estimator_rejects_dates_and_durations():
    days = pd.date_range("2024-01-01", periods=20)
    for X in (pd.DataFrame({"day": days}), days.to_numpy()[:, None], pd.DataFrame({"duration": days - days[0]})):
        with pytest.raises(ValueError, match="dates and durations"):
            GDRegressor().fit(X, np.arange(20.0))


def test_estimator_rejects_masked_values():
    masked_X = np.ma.masked_equal([[1.0], [2], [-99]], -99)
    model = GDRegressor().fit([[1], [2]], [1, 2])
    with pytest.raises(ValueError, match="NaN"):
        model.predict(masked_X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(masked_X, [1, 2, 3])


@pytest.mark.parametrize("lr", ["auto", 0.1])
def test_partial_fit_on_bfloat16_matches_float32(lr):
    X, y = (torch.tensor(values).bfloat16() for values in make_regression_data())
    actual, expected = GDRegressor(lr=lr), GDRegressor(lr=lr)
    for batch in (slice(12), slice(12, None)):
        actual.partial_fit(X[batch], y[batch])
        expected.partial_fit(X[batch].float().numpy(), y[batch].float().numpy())
    assert_allclose(actual.coef_, expected.coef_)
