"""`GDRegressor` follows scikit-learn's conventions and agrees with `fit`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from sklearn.linear_model import SGDRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_gd
from torch_gd import GDRegressor
from torch_gd.config.options import Options

X, Y = make_regression_data(60)


@parametrize_with_checks([GDRegressor()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_parameters_match_options_schema():
    assert GDRegressor().get_params() == Options().model_dump(exclude={"formula", "cov_type"}) | {"warm_start": False}


def test_fitted_attributes_match_fit_result(method):
    model = GDRegressor(method=method, degree=2).fit(pd.DataFrame(X, columns=list("abc")), Y)
    result = torch_gd.fit(X, Y, method=method, degree=2)
    assert [model.intercept_, *model.coef_] == result.theta.tolist()
    assert (model.n_iter_, model.loss_curve_) == (result.epochs, result.history.loss.tolist())
    assert list(model.feature_names_in_) == list("abc")


def test_grid_search_over_pipeline_selects_l2():
    search = GridSearchCV(make_pipeline(StandardScaler(), GDRegressor()), {"gdregressor__l2": [100, 0.001]})
    assert search.fit(X, Y).best_params_ == {"gdregressor__l2": 0.001}


@pytest.mark.parametrize(
    ("baseline_params", "params"),
    [
        ({"learning_rate": "constant"}, {"lr": 0.01}),
        ({"power_t": 0.25}, {"lr": {"schedule": "power", "start": 0.01, "power": 0.25}}),
        ({"learning_rate": "constant", "alpha": 0.1}, {"lr": 0.01, "l2": 0.1}),
        ({"learning_rate": "constant", "loss": "epsilon_insensitive"}, {"lr": 0.01, "loss": "epsilon_insensitive"}),
        (
            {"learning_rate": "constant", "loss": "squared_epsilon_insensitive", "epsilon": 0.5},
            {"lr": 0.01, "loss": "squared_epsilon_insensitive", "epsilon": 0.5},
        ),
        ({"learning_rate": "constant", "average": True}, {"lr": 0.01, "average": True}),
        (
            {"learning_rate": "constant", "loss": "huber", "epsilon": 0.3},
            {"lr": 0.01, "loss": "huber", "huber_delta": 0.3},
        ),
    ],
)
def test_documented_parameter_mapping_matches_sgd_regressor(baseline_params, params):
    baseline = SGDRegressor(
        **{"alpha": 0, "eta0": 0.01, "max_iter": 3, "tol": None, "shuffle": False} | baseline_params
    ).fit(X, Y)
    model = GDRegressor(**{"method": "sgd", "loss": "half_mse", "epochs": 3, "sampling": "sequential"} | params).fit(
        X, Y
    )
    assert_allclose(model.predict(X), baseline.predict(X), rtol=1e-9)


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_partial_fit_continues_schedule_momentum_order_and_average(method, engine):
    schedule = {"schedule": "inverse_time", "t0": 1, "t1": 100}
    options = {
        "method": method,
        "engine": engine,
        "lr": schedule,
        "momentum": 0.5,
        "average": 1,
        "precondition": "standardize",
    }
    incremental = GDRegressor(epochs=2, **options).fit(X, Y)
    for _ in range(3):
        incremental = pickle.loads(pickle.dumps(incremental)).partial_fit(X, Y)
    expected = GDRegressor(epochs=5, **options).fit(X, Y)
    assert_allclose(incremental.coef_, expected.coef_, rtol=1e-11)
    assert_allclose(incremental.loss_curve_, expected.loss_curve_, rtol=1e-11)
    assert incremental.n_iter_ == 5


def test_partial_fit_on_single_rows_matches_sgd():
    options = {
        "method": "sgd",
        "sampling": "sequential",
        "lr": {"schedule": "inverse_time", "t0": 5, "t1": 10},
    }
    model = GDRegressor(**options)
    for i in range(60):
        model.partial_fit(X[i : i + 1], Y[i : i + 1])
    assert_allclose(model.coef_, GDRegressor(epochs=1, **options).fit(X, Y).coef_, rtol=1e-11)


@pytest.mark.parametrize("options", [{}, {"l2": 0.3}, {"l2": 2, "loss": "half_sse", "intercept": False}])
def test_partial_fit_with_automatic_lr_reaches_optimum_of_all_rows(options):
    model = GDRegressor(**options)
    features = np.c_[X * [1, 100, 1] + 7, np.arange(60) > 50]
    weight = 1 + np.arange(60) % 3
    for batch in np.split(np.arange(60), [1, 3, 30, 31]):
        model.partial_fit(features[batch], Y[batch], weight[batch])
    assert_allclose(
        model.predict(features), GDRegressor(**options).fit(features, Y, weight).predict(features), rtol=1e-7
    )


def test_partial_fit_rejects_changed_parameter():
    model = GDRegressor(lr=0.01).partial_fit(X, Y)
    with pytest.raises(torch_gd.ConfigError, match=r"got l2=1\.0, but the previous call used l2=0\.0"):
        model.set_params(l2=1).partial_fit(X, Y)


def test_warm_start_continues_from_previous_theta():
    model = GDRegressor(lr=0.05, epochs=5, warm_start=True).fit(X, Y).fit(X, Y)
    assert_allclose(model.coef_, GDRegressor(lr=0.05, epochs=10).fit(X, Y).coef_)


def test_partial_fit_rejects_column_that_was_constant_in_first_batch():
    model = GDRegressor(method="sgd", lr=0.01, precondition="standardize").partial_fit(X[:1], Y[:1])
    with pytest.raises(ValueError, match="more rows"):
        model.partial_fit(X[1:], Y[1:])
