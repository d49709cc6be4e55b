"""With lr="auto", descent reaches the optimum that exact arithmetic finds."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers.oracle import (
    compute_exact_suboptimality,
    make_regression_data,
    solve_least_squares,
    to_float64_array,
    to_fractions,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import PolynomialFeatures

import torch_gd

TOLERANCES = {"batch": 1e-9, "sgd": 1e-4, "minibatch": 1e-4}  # the documented relative suboptimality, by method
DATA_KINDS = [
    "gaussian",
    "correlated",
    "duplicate_column",
    "constant_column",
    "rare_value",
    "heavy_tailed",
    "one_hot",
    "sorted",
    "noise_free",
    "constant_target",
]


def make_data(kind, n_samples, n_features, seed):
    """Return X and y of one of `DATA_KINDS`. For "duplicate_column", the caller appends the duplicate."""
    rng, shape = np.random.default_rng(seed), (n_samples, n_features)
    X = rng.standard_cauchy(shape) if kind == "heavy_tailed" else rng.normal(size=shape)
    if kind == "correlated":
        X = X[:, :1] + 1e-4 * X
    if kind == "one_hot":
        X = np.eye(n_features)[rng.integers(n_features, size=n_samples)]
    if kind in ("constant_column", "rare_value"):
        X[:, 0] = 0.1
    if kind == "rare_value":
        X[n_samples // 2, 0] += 1
    if kind == "noise_free":
        X = np.round(8 * X)

    y = X @ rng.integers(1, 5, n_features)
    if kind != "noise_free":
        y += rng.normal(size=n_samples)
    if kind == "constant_target":
        y[:] = 3.5
    if kind == "sorted":
        y += X[:, 0] ** 2
        return X[np.argsort(y)], np.sort(y)
    return X, y


@settings(max_examples=200)
@given(
    kind=st.sampled_from(DATA_KINDS),
    shape=st.tuples(st.integers(1, 60), st.integers(1, 7)),
    seed=st.integers(0, 1000),
    exponents=st.tuples(st.integers(-200, 200), st.integers(-100, 100)),
    shift=st.sampled_from([0, 64, 2**14]),
    method=st.sampled_from(list(TOLERANCES)),
    sampling=st.sampled_from(["shuffle", "replacement", "sequential"]),
)
def test_fit_converges_for_any_scale_shift_rank_and_shape(
    device, kind, shape, seed, exponents, shift, method, sampling
):
    X, y = make_data(kind, *shape, seed)
    X = (X + shift) * 2.0 ** np.linspace(0, exponents[0], shape[1]).round()
    y = (y + shift) * 2.0 ** exponents[1]
    if kind == "duplicate_column":
        X = np.c_[X, 4 * X[:, 0]]
    options = {} if method == "batch" else {"sampling": sampling}
    result = torch_gd.fit(X, y, method=method, device=device, **options)
    assert result.converged
    if kind == "constant_target" or len(y) == 1:
        assert_allclose(to_float64_array(result.predict(X)), y, rtol=1e-6)
    else:
        assert compute_exact_suboptimality(result.theta, X, y) < TOLERANCES[method]


@pytest.mark.parametrize("kind", ["gaussian", "duplicate_column", "heavy_tailed", "rare_value"])
def test_fit_converges_in_float32(kind, method, engine):
    X, y = (values.astype(np.float32) for values in make_data(kind, 60, 4, 0))
    X = X * np.float32([1e-3, 1, 1e4, 1]) + np.float32([0, 10, 0, 0])
    # The extra column is collinear only up to rounding error, and fitting that error would give huge coefficients.
    features = np.c_[X, X[:, 1] * np.float32(0.3)] if kind == "duplicate_column" else X
    result = torch_gd.fit(features, y, method=method, engine=engine)
    theta = to_float64_array(result.theta)
    theta[2] += 0.3 * theta[5:].sum()
    assert result.theta.dtype == torch.float32
    assert result.converged
    assert compute_exact_suboptimality(theta[:5], X, y) < TOLERANCES[method]


@pytest.mark.parametrize(("low", "high", "degree"), [(-9, -3, 10), (0, 20, 5), (1990, 2025, 8), (0, 1e-6, 15)])
def test_high_degree_polynomial_matches_exact_solution(low, high, degree):
    x = np.linspace(low, high, 45)
    y = np.sin(np.linspace(0, 7, 45)) + np.random.default_rng(0).normal(0, 0.1, 45)
    powers = to_fractions(x)[:, None] ** np.arange(degree + 1).astype(object)
    expected_theta, expected_mse = solve_least_squares(powers, to_fractions(y))
    for engine in ("manual", "autograd"):  # they share the exact solution, which is slow to compute
        result = torch_gd.fit(x, y, degree=degree, engine=engine)
        assert_allclose(to_float64_array(result.theta), expected_theta.astype(float), rtol=1e-8, err_msg=engine)
        assert np.mean((to_float64_array(result.predict(x)) - y) ** 2) == pytest.approx(
            float(expected_mse), rel=1e-9
        ), engine


def test_polynomial_of_collinear_columns_adds_no_spurious_direction():
    X, y = make_data("one_hot", 5000, 8, 5000)
    assert_allclose(to_float64_array(torch_gd.fit(X, y, degree=2).predict(X)), LinearRegression().fit(X, y).predict(X))


@pytest.mark.parametrize(("n_samples", "l2"), [(60, 0.0), (60, 0.1), (500, 0.0)])
def test_wide_fit_allocates_no_gram_matrix(n_samples, l2):
    X, y = make_regression_data(n_samples, 12_000)
    torch_gd.fit(X[:5, :9], y[:5])  # compile the kernels before tracing
    tracemalloc.start()
    result = torch_gd.fit(X, y, l2=l2, loss="half_sse")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged
    assert peak_bytes < 12_000**2
    assert_allclose(to_float64_array(result.predict(X)), Ridge(l2 or 1e-9).fit(X, y).predict(X), atol=1e-6)


@pytest.fixture(scope="module")
def many_feature_problem():
    """Return X, y and the optimal MSE of a problem on which conjugate gradient is tried before whitening."""
    X, y = make_regression_data(16_000, 1300)
    Z = np.c_[np.ones(len(X)), X]
    theta = np.linalg.solve(Z.T @ Z, Z.T @ y)  # accurate, since the condition number of Z is below 2
    return X, y, np.mean((Z @ theta - y) ** 2)


@pytest.mark.parametrize("is_ill_conditioned", [False, True])
def test_whitening_is_deferred_until_conjugate_gradient_is_slow(is_ill_conditioned, engine, many_feature_problem):
    X, y, optimal_mse = many_feature_problem
    if is_ill_conditioned:
        X = np.cumsum(X, 1)  # the column space, and so the optimal MSE, stays the same
    result = torch_gd.fit(X, y, engine=engine)
    assert result.converged
    assert result.epochs < 12 if is_ill_conditioned else 12 < result.epochs < 40
    assert result.mse == pytest.approx(optimal_mse, rel=1e-12)


@pytest.mark.parametrize(("loss", "loss_scale"), [("half_sse", 1), ("half_mse", 1 / 80), ("mse", 2 / 80)])
@pytest.mark.parametrize("degree", [1, 3])
def test_weighted_ridge_matches_sklearn(loss, loss_scale, degree, method, engine):
    X, y = make_regression_data(40, 2)
    X = X * [1, 30] + 2
    weight = 1 + np.arange(40) % 2 * 2
    Z = PolynomialFeatures(degree, include_bias=False).fit_transform(X)
    baseline = Ridge(5, solver="svd").fit(Z, y, weight)
    expected_theta = np.r_[baseline.intercept_, baseline.coef_]

    def compute_objective(theta):
        return weight @ (theta[0] + Z @ theta[1:] - y) ** 2 + 5 * theta[1:] @ theta[1:]

    options = {"loss": loss, "l2": 5 * loss_scale, "degree": degree, "sample_weight": weight}
    result = torch_gd.fit(X, y, method=method, engine=engine, **options)
    objective = compute_objective(to_float64_array(result.theta))
    assert objective == pytest.approx(compute_objective(expected_theta), rel=TOLERANCES[method])
    assert result.loss == pytest.approx(loss_scale * objective / 2)
    assert_allclose(torch_gd.normal_equation(X, y, **options), expected_theta, rtol=1e-7)


def test_frequency_weights_equal_repeated_rows():
    X, y = make_regression_data()
    X[0] = 1e12  # its weight is 0
    weight = np.arange(23) % 4
    weighted = torch_gd.fit(X, y, sample_weight=weight, frequency_weights=True)
    repeated = torch_gd.fit(X.repeat(weight, 0), y.repeat(weight))
    baseline = LinearRegression().fit(X[1:], y[1:], weight[1:])
    assert_allclose(weighted.theta, np.r_[baseline.intercept_, baseline.coef_], rtol=1e-10)
    for name in ("theta", "mse", "r2", "std_errors"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-10)


@pytest.mark.parametrize("target_scale", [1e-8, 1, 1e5])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_huber_fit_is_stationary_point_of_torch_huber_loss(target_scale, l2, method):
    X, y = make_regression_data(200)
    y[::9] += 50
    X, y = torch.tensor(X), torch.tensor(y * target_scale)

    def compute_objective(theta):
        return torch.nn.functional.huber_loss(theta[0] + X @ theta[1:], y) + l2 * theta[1:].square().sum() / 2

    batch_theta = torch_gd.fit(X, y, loss="huber", l2=l2).theta
    assert torch.func.grad(compute_objective)(batch_theta).abs().max() < 1e-8 * min(target_scale, 1)
    result = torch_gd.fit(X, y, loss="huber", l2=l2, method=method)
    assert result.converged
    assert compute_objective(result.theta) <= compute_objective(batch_theta) * (1 + TOLERANCES[method])


@pytest.mark.parametrize("precondition", ["none", "standardize"])
def test_fit_converges_with_explicit_preconditioner(precondition, method):
    X, y = make_regression_data(50)
    X = X * [1, 2, 3] + 1
    result = torch_gd.fit(X, y, method=method, precondition=precondition)
    assert compute_exact_suboptimality(result.theta, X, y) < TOLERANCES[method]


def test_std_errors_match_closed_form():
    X, y = make_regression_data(30)
    Z = np.c_[np.ones(30), X * [1, 1e3, 1] + 5]
    result = torch_gd.fit(Z[:, 1:], y)
    assert_allclose(result.std_errors, np.sqrt(np.diag(np.linalg.inv(Z.T @ Z)) * result.mse * 30 / 26), rtol=1e-8)
    assert result.r2 == pytest.approx(LinearRegression().fit(X, y).score(X, y))
    assert torch_gd.fit(Z, y).std_errors.isnan().tolist() == [True, True, False, False, False]
    assert torch_gd.fit(X, y, l2=1).std_errors is None
    assert torch_gd.fit(X, y, loss="huber").std_errors is None


@pytest.mark.parametrize("options", [{}, {"lr": 1e-9, "epochs": 1}])
def test_statistics_are_exact_across_chunks(options):
    X, y = make_regression_data(400_000, 3)
    X = np.c_[X, X[:, 0] + 1e-2 * X[:, 1] ** 2] + 5
    y = y + np.linspace(0, 9, len(y))  # each chunk has a different mean
    weight = 1.0 + np.arange(len(X)) % 3
    result = torch_gd.fit(X, y, sample_weight=weight, **options)
    R = np.linalg.qr(np.c_[np.ones(len(X)), X] * weight[:, None] ** 0.5, "r")
    variance = weight @ (LinearRegression().fit(X, y, weight).predict(X) - y) ** 2 / (len(y) - 5)
    assert_allclose(result.std_errors, variance**0.5 * np.linalg.norm(np.linalg.inv(R), axis=1), rtol=1e-8)
    assert result.r2 == pytest.approx(r2_score(y, result.predict(X), sample_weight=weight), rel=1e-9)


@pytest.mark.parametrize(("offset", "x_range", "degree"), [(1.7e9, 1000, 1), (20240101, 28, 1), (1990, 30, 3)])
def test_theta_is_float64_if_float32_loses_accuracy(offset, x_range, degree, method):
    unit_x = np.linspace(0, 1, 200)
    x = np.float32(offset + x_range * unit_x)
    y = np.float32(5 * unit_x**degree + make_regression_data(200)[0][:, 0] / 10)
    result = torch_gd.fit(x, y, degree=degree, method=method)
    powers = np.float64(x)[:, None] ** np.arange(1, degree + 1)
    assert result.theta.dtype == torch.float64
    assert compute_exact_suboptimality(result.theta, powers, y) < TOLERANCES[method]
    assert np.mean((to_float64_array(result.model(torch.tensor(x)).detach()) - y) ** 2) == pytest.approx(result.mse)
    assert torch_gd.fit(np.float32(unit_x), y, degree=degree, method=method).theta.dtype == torch.float32


def test_penalized_huber_fit_finds_large_intercept(method):
    X, y = make_regression_data(300)
    result = torch_gd.fit(X * [1, 1, 1e-6], y + 1e7, loss="huber", l2=0.1, method=method, epochs=200)
    assert result.converged
    assert result.theta[0] == pytest.approx(1e7 + 1, abs=0.5)


@pytest.mark.parametrize("n_features", [2, 20, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounded_sum_of_columns_is_detected_as_collinear(n_features, dtype):
    X, y = (values.astype(dtype) for values in make_regression_data(500, n_features))
    result = torch_gd.fit(np.c_[X + 9, (X + 9).cumsum(1)[:, -1]], y)
    assert result.std_errors[1:].isnan().all()
    assert result.theta[1:].abs().max() < 5
