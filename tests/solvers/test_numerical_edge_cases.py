"""Inputs on which rounding error, outliers or collinearity could give a plausible but wrong result."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.high_precision import compute_suboptimality
from helpers.oracle import (
    compute_exact_suboptimality,
    make_regression_data,
    solve_least_squares,
    to_float64_array,
    to_fractions,
)
from numpy.testing import assert_allclose

import torch_gd

N_SAMPLES = 2000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_prediction_mse(result, X, y):
    return np.mean((to_float64_array(result.predict(X)) - y) ** 2)


def compute_optimal_mse(X, y):
    return float(solve_least_squares(to_fractions(np.c_[np.ones(len(y)), X]), to_fractions(y))[1])


def compute_optimal_polynomial_mse(x, y, degree):
    """Use exact arithmetic for up to 60 rows, and otherwise polynomials that are orthogonal on `x`."""
    if len(x) <= 60:
        powers = to_fractions(x)[:, None] ** np.arange(degree + 1).astype(object)
        return float(solve_least_squares(powers, to_fractions(y))[1])
    x = x.astype(float)
    basis = np.full((len(x), 1), len(x) ** -0.5)
    for _ in range(degree):
        column = x * basis[:, -1]
        for _ in range(3):
            column = column - basis @ (basis.T @ column)
        basis = np.c_[basis, column / np.linalg.norm(column)]
    return np.mean((y - basis @ (basis.T @ y)) ** 2)


@pytest.mark.parametrize("outlier", [999_999_999, -1e30])
@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_robust_fit_converges_with_extreme_target_outlier(loss, outlier, method):
    X, y = make_regression_data(1000, 2)
    y[3] = np.sign(outlier) * 100  # large enough to saturate the derivative of the loss
    expected_theta = torch_gd.fit(X, y, loss=loss).theta
    y[3] = outlier
    result = torch_gd.fit(X, y, loss=loss, method=method)
    assert result.converged
    assert_allclose(result.theta, expected_theta, atol=1e-4 if method == "batch" else 0.06)


def test_huber_fit_converges_for_large_target_scale(engine):
    X, y = make_regression_data(60, 2)
    result = torch_gd.fit(X, 1e9 * y, loss="huber", engine=engine)
    assert result.converged
    assert compute_suboptimality(result.theta.numpy(), X, 1e9 * y, loss="huber") < 1e-9


def make_timestamp_pairs(rng, n_samples):
    start = (1.7e9 + rng.uniform(0, 3e7, n_samples)).astype("f4")
    end = (start + rng.uniform(0, 1000, n_samples)).astype("f4")
    return np.c_[start, end], (0.1 * (end - start) + rng.normal(size=n_samples)).astype("f4")


def make_year_powers(rng, n_samples):
    year = rng.integers(1990, 2025, n_samples).astype(float)
    y = (year - 2005) ** 2 / 10 + rng.normal(size=n_samples)
    return np.c_[year, year**2, year**3].astype("f4"), y.astype("f4")


def make_large_integers(rng, n_samples):
    increments = rng.integers(0, 3, n_samples)
    X = np.c_[1.6e7 + increments, rng.normal(size=n_samples)]
    return X.astype("f4"), (5 * increments + rng.normal(size=n_samples)).astype("f4")


def make_last_bit_column(rng, n_samples):
    last_bit = rng.integers(0, 2, n_samples)
    X = np.c_[1.7e9 + 128 * last_bit, rng.normal(size=(n_samples, 4))].astype("f4")
    return X, 5 * last_bit + X[:, 1] / 100 + rng.normal(size=n_samples)


def make_rare_tiny_values(rng, n_samples):
    X = np.c_[rng.normal(size=n_samples), np.resize([0] * 98 + [1, -1], n_samples) * 1e-170]
    return X, X @ [1, 3e170] + rng.normal(size=n_samples)


def make_rare_huge_values(rng, n_samples):
    X = np.c_[rng.normal(size=n_samples), np.resize([1] * 98 + [2, 1e170], n_samples)]
    return X, X @ [1, 3e-170] + rng.normal(size=n_samples)


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
@pytest.mark.parametrize(
    "make_data",
    [
        make_timestamp_pairs,
        make_year_powers,
        make_large_integers,
        make_last_bit_column,
        make_rare_tiny_values,
        make_rare_huge_values,
    ],
)
def test_low_variance_direction_is_kept_if_it_explains_target(make_data, method, rng):
    X, y = make_data(rng, 300)
    result = torch_gd.fit(X, y, method=method)
    noise_tolerance = 0.02 if make_data is make_year_powers else 0  # the rounding error of the cubes is dropped
    assert result.converged
    assert compute_prediction_mse(result, X, y) < (1 + 1e-4 + noise_tolerance) * compute_optimal_mse(X, y)
    assert result.mse == pytest.approx(compute_prediction_mse(result, X, y), rel=1e-5)


def test_low_variance_direction_is_kept_with_target_outliers(rng):
    X, y = make_timestamp_pairs(rng, 300)
    y[::50] = 1e6
    assert_allclose(torch_gd.fit(X, y, loss="huber").theta[1:], [-0.1, 0.1], rtol=0.02)


@pytest.mark.parametrize("convert", [pd.DataFrame, np.array], ids=["frame", "array"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_direction_of_rounding_error_is_dropped_with_notice(dtype, convert, rng):
    celsius = rng.normal(15, 8, N_SAMPLES)
    frame = pd.DataFrame(
        {"x1": celsius.astype(dtype), "x2": (celsius + 273.15).astype(dtype), "x3": rng.integers(0, 9, N_SAMPLES)}
    )
    with pytest.warns(torch_gd.Notice, match="^'x1', 'x2' depend"):
        result = torch_gd.fit(convert(frame), 2 * celsius + rng.normal(size=N_SAMPLES))
    assert_allclose(result.theta[1:], [1, 1, 0], atol=0.02)


def test_column_of_rounding_error_does_not_change_other_coefficients(rng):
    X, y = make_regression_data(N_SAMPLES, 5, noise=300)  # no coefficient is statistically significant
    X = X.astype("f4")
    with pytest.warns(torch_gd.Notice, match="^'x6' varies only by rounding"):
        result = torch_gd.fit(np.c_[X, np.float32(1.7e9 + 128 * rng.integers(0, 2, N_SAMPLES))], y)
    assert_allclose(result.theta[1:], np.r_[torch_gd.fit(X, y).theta[1:], 0], atol=1e-4)


@pytest.mark.parametrize("outlier", [1e4, 1e6, 1e12])
def test_cubic_fit_converges_with_feature_outlier(outlier, rng):
    x = np.r_[rng.uniform(0, 1, 49), outlier]
    y = np.sin(6 * x) + 0.01 * rng.normal(size=50)
    result = torch_gd.fit(x, y, degree=3)
    assert result.converged
    assert compute_prediction_mse(result, x, y) == pytest.approx(compute_optimal_polynomial_mse(x, y, 3), rel=1e-8)


def test_fit_warns_and_reports_not_converged_for_extreme_outlier_row():
    X, y = make_regression_data(200)
    X[7] = 1e30
    with pytest.warns(torch_gd.ConvergenceWarning, match="large-magnitude outliers"):
        assert not torch_gd.fit(X, y).converged


def test_fit_warns_and_reports_not_converged_for_offset_beyond_float64_precision():
    X, y = make_regression_data(200, 1)
    with pytest.warns(torch_gd.ConvergenceWarning, match="offsets"):
        assert not torch_gd.fit(X + 1e14, y).converged


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("degree", [12, 20, 50])
def test_high_degree_polynomial_converges_on_skewed_column(degree, dtype, rng):
    x = np.exp(1.5 * rng.normal(size=N_SAMPLES)).astype(dtype)
    y = (np.log(x) + 0.1 * rng.normal(size=N_SAMPLES)).astype(dtype)
    result = torch_gd.fit(x, y, degree=degree)
    assert result.converged
    assert result.mse == pytest.approx(compute_optimal_polynomial_mse(x, y, degree), rel=1e-6)
    assert compute_prediction_mse(result, x, y) == pytest.approx(result.mse, rel=1e-5)


@pytest.mark.parametrize("timestamp_count", [1, 3])
def test_wide_ridge_is_accurate_with_nanosecond_timestamp_columns(timestamp_count, rng):
    X = rng.normal(size=(50, 1100))
    y = X[:, timestamp_count:].sum(1)
    X[:, :timestamp_count] = 1.7e18 + rng.uniform(0, 1e16, (50, timestamp_count))
    # The penalty on the timestamp columns is negligible, so the reference projects them out.
    Q = np.linalg.qr(np.c_[np.ones(50), X[:, :timestamp_count] - 1.7e18])[0]
    Z, residual = (values - Q @ (Q.T @ values) for values in (X[:, timestamp_count:], y))
    expected_coef = Z.T @ np.linalg.solve(Z @ Z.T + 2.5 * np.eye(50), residual)
    result = torch_gd.fit(X, y, l2=0.1)
    assert result.converged
    assert_allclose(result.theta[1 + timestamp_count :], expected_coef, atol=1e-9)


@pytest.mark.parametrize(("dtype", "separation"), [("f4", 1e-5), ("f8", 1e-6), ("f8", 1e-9)])
def test_nearly_collinear_columns_converge_without_whitening(dtype, separation, set_limits):
    set_limits(max_whitened_columns=50)
    X, y = make_regression_data(3000, 300)
    y = y + 3 * X[:, 1]
    X[:, 1] = X[:, 0] + separation * X[:, 1]
    X, y = X.astype(dtype), y.astype(dtype)
    well_conditioned_X = np.c_[X[:, 0], X[:, 1].astype(float) - X[:, 0], X[:, 2:]]
    expected_mse = torch_gd.fit(well_conditioned_X, y, precondition="standardize").mse
    result = torch_gd.fit(X, y)
    assert "conjugate" in result.solver
    assert result.converged
    assert compute_prediction_mse(result, X, y) == pytest.approx(expected_mse, rel=1e-6)


def test_target_whose_square_underflows_is_fitted_or_rejected(method):
    X, y = make_regression_data(50)
    result = torch_gd.fit(X, np.c_[y * 1e-170, y], method=method)
    assert result.converged
    assert compute_exact_suboptimality(result.theta[:, 0] * 1e170, X, y) < 1e-4
    assert result.r2 == pytest.approx(torch_gd.fit(X, y).r2, rel=1e-3)
    assert not torch_gd.fit(X, y * 1e-170, lr=1e-9).converged
    with pytest.raises(torch_gd.DataError, match="smaller units"):
        torch_gd.fit(X, y * 1e-170, loss="huber")


@pytest.mark.parametrize("options", [{}, {"method": "sgd"}, {"lr": 0.3}, {"dtype": "float32"}], ids=str)
@pytest.mark.parametrize("target_dtype", [float, np.int64])
def test_float32_features_do_not_round_target(target_dtype, options, engine, rng):
    X = rng.normal(size=(200, 2)).astype("f4")
    y = (1.7e9 + X.astype(float) @ [10, 5] + rng.normal(size=200)).astype(target_dtype)
    result, optimal_mse = torch_gd.fit(X, y, engine=engine, **options), compute_optimal_mse(X, y)
    assert compute_prediction_mse(result, X, y) == pytest.approx(optimal_mse, rel=1e-4)
    assert result.mse == pytest.approx(optimal_mse, rel=1e-4)


@pytest.mark.parametrize("lr", ["auto", 0.1])
def test_theta_is_float32_for_float32_features_and_well_scaled_float64_target(lr):
    X, y = make_regression_data()
    assert torch_gd.fit(X.astype("f4"), y, lr=lr).theta.dtype == torch.float32


def test_theta_is_float64_if_it_underflows_float32():
    X, y = make_regression_data(200)
    X = X.astype(np.float32)
    assert_allclose(torch_gd.fit(X, 1e-120 * y).theta * 1e120, torch_gd.fit(X, y).theta, rtol=1e-6)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("options", [{}, {"method": "sgd"}, {"l2": 1e-3}, {"lr": 0.01}], ids=str)
def test_identically_zero_term_has_zero_coefficient(options, intercept, rng):
    indicator = rng.integers(0, 2, 60)
    X = np.c_[indicator * rng.uniform(1, 2, 60), (1 - indicator) * rng.uniform(1, 2, 60), rng.uniform(1, 2, 60)]
    result = torch_gd.fit(X, X.sum(1) + rng.normal(size=60), degree=2, intercept=intercept, **options)
    assert abs(result.coefficients["x1 × x2"]) < 1e-12


def test_powers_of_binary_columns_require_binary_powers():
    X, y = [[0, 0, 2], [1, 0, 3], [0, 1, 5], [1, 1, 7]] * 3, np.arange(12)
    with warnings.catch_warnings(action="ignore"):
        assert torch_gd.fit(X, y, degree=2, binary_powers=False).names[4:] == ["x1 × x2", "x1 × x3", "x2 × x3", "x3^2"]
        assert len(torch_gd.fit(X, y, degree=2, binary_powers=True).names[4:]) == 6


def make_grouped_data(levels):
    return pd.DataFrame({"group": levels * 10}), np.array([10.0, 20, 30] * 10)


def test_fit_without_intercept_keeps_all_levels():
    frame, y = make_grouped_data(["a", "b", "c"])
    assert_allclose(torch_gd.fit(frame, y, intercept=False).predict(frame), y)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_penalized_fit_is_invariant_to_level_names(penalty):
    def predict_with_levels(levels):
        frame, y = make_grouped_data(levels)
        return torch_gd.fit(frame, y, **{penalty: 0.5}).predict(frame)

    assert_allclose(predict_with_levels(["a", "b", "c"]), predict_with_levels(["z", "x", "y"]), rtol=1e-9)


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("intercept", [True, False])
def test_partial_decomposition_of_collinear_columns_matches_full_one(dtype, intercept, rng, monkeypatch, set_limits):
    X = rng.normal(size=(N_SAMPLES, 40)) + 1
    signal = rng.normal(size=N_SAMPLES)
    X[:, 1] = X[:, 30]
    X[:, 2] = 1.8 * X[:, 31] + 3 * X[:, 32]
    X[:, 3] = X[:, 33] + 1e-5 * signal
    X[:, 4] = 0
    X[:, 5:8] = np.eye(3)[rng.integers(3, size=N_SAMPLES)]
    y = X[:, 30:].sum(1) + signal + rng.normal(size=N_SAMPLES)
    X = X.astype(dtype)
    expected = torch_gd.fit(X, y, intercept=intercept)

    original_eigh, matrix_sizes = np.linalg.eigh, []
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: matrix_sizes.append(len(matrix)) or original_eigh(matrix))
    set_limits(max_full_decomposition_columns=0)
    result = torch_gd.fit(X, y, intercept=intercept)
    assert max(matrix_sizes) <= 4  # one direction for each linear dependence
    assert result.converged
    assert result.mse == pytest.approx(expected.mse, rel=1e-9)
    assert (
        result.diagnostics.evaluator.parameterization.analysis.collinearity
        == expected.diagnostics.evaluator.parameterization.analysis.collinearity
    )
    assert_allclose(result.theta, expected.theta, rtol=1e-5, atol=1e-10 * float(expected.theta.abs().max()))


@pytest.mark.parametrize("lr", ["auto", 0.01])
def test_sgd_ignores_extreme_values_in_zero_weight_rows(lr, rng):
    X = rng.normal(size=(200, 3)).astype(np.float32)
    y = X.sum(1) + np.float32(rng.normal(size=200))
    weight = np.float32(np.arange(200) % 4 > 1)
    options = {"sample_weight": weight, "method": "sgd", "lr": lr}
    expected_theta = torch_gd.fit(X, y, **options).theta
    X[weight == 0] = 1e20
    assert_allclose(torch_gd.fit(X, y, **options).theta, expected_theta, rtol=1e-4)
