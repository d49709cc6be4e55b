"""Multiple targets: column j of θ equals the single-target fit of target j."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose

import torch_gd

X = make_regression_data(50)[0]
Y = np.stack(
    [make_regression_data(50, seed=seed)[1] * scale + X[:, seed] for seed, scale in enumerate([1, 30, 0.01])], 1
)
EXPLICIT_LR = {"lr": 0.01, "epochs": 12}


def get_parameterization(result):
    return result.diagnostics.evaluator.parameterization


def get_float64_theta(result):
    """Return θ before it is rounded to the output dtype."""
    return get_parameterization(result).to_theta(result.diagnostics.final_point.phi[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degree": 2, "l2": 0.1, "sample_weight": 1 + np.arange(50) % 3},
        {"loss": "huber"},
        {"l1": 0.05},
        {"precondition": "standardize", "intercept": False},
        EXPLICIT_LR | {"momentum": 0.5, "l2": 0.1, "init": "random"},
        EXPLICIT_LR | {"l1": 0.05, "loss": "half_sse", "lr": 0.001},
        EXPLICIT_LR | {"loss": "quantile", "precondition": "whiten", "validation_fraction": 0.2},
    ],
    ids=lambda options: " ".join(options),
)
def test_each_target_matches_single_target_fit(options, method, engine, device):
    options = options | {"engine": engine, "device": device}
    is_exact = "lr" in options or method == "batch"
    result = torch_gd.fit(X, Y, method=method, **options)
    single_fits = [torch_gd.fit(X, y, method=method if is_exact else "batch", **options) for y in Y.T]
    expected_predictions = torch.stack([fit.predict(X) for fit in single_fits], 1).cpu()
    rmse = np.sqrt([fit.mse for fit in single_fits])
    assert_allclose(result.predict(X).cpu() / rmse, expected_predictions / rmse, atol=1e-7 if is_exact else 0.1)
    assert result.loss == pytest.approx(sum(fit.loss for fit in single_fits), rel=1e-9 if is_exact else 1e-4)
    expected_r2 = [fit.r2 for fit in single_fits]
    assert result.diagnostics.training_scores["r2"] == pytest.approx(expected_r2, abs=1e-8 if is_exact else 0.01)
    assert result.theta.shape == result.history.theta.shape[1:] == (len(single_fits[0].theta), 3)


def test_float32_whitening_gives_exact_mse_and_std_errors():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((4000, 400), np.float32) + 3
    targets = features @ rng.standard_normal((400, 9), np.float32) + rng.standard_normal((4000, 9), np.float32)
    result = torch_gd.fit(features, targets)
    design = np.c_[np.ones(4000), features]
    optimal_sse = np.linalg.lstsq(design, targets.astype(float))[1]
    assert result.converged
    assert get_parameterization(result).analysis.is_approximate
    assert_allclose(result.diagnostics.training_scores["mse"], optimal_sse / 4000, rtol=1e-9)
    expected = np.sqrt(np.outer(np.linalg.inv(design.T @ design).diagonal(), optimal_sse / (4000 - 401)))
    assert_allclose(result.std_errors, expected, rtol=1e-6)


def test_normal_equation_and_init_support_multiple_targets():
    optimal_theta = torch_gd.normal_equation(X, Y)
    assert_allclose(optimal_theta, np.linalg.lstsq(np.c_[np.ones(50), X], Y)[0])
    assert_allclose(torch_gd.fit(X, Y, lr=0.1, epochs=1, init=optimal_theta).theta, optimal_theta)


def test_partial_fit_supports_multiple_targets():
    model = torch_gd.GDRegressor()
    for batch in np.split(np.arange(50), 2):
        model.partial_fit(X[batch], Y[batch])
    assert model.coef_.shape == (3, 3)
    assert model.intercept_.shape == (3,)
    assert_allclose(np.c_[model.intercept_, model.coef_].T, torch_gd.normal_equation(X, Y))
    assert_allclose(model.predict(X), model.intercept_ + X @ model.coef_.T)


@pytest.mark.parametrize("loss", ["mse", lambda prediction, target: ((prediction - target) ** 2).mean(0).sum()])
def test_custom_module_and_loss_support_multiple_targets(loss, method):
    module = torch_gd.Linear(3, targets=3)
    options = EXPLICIT_LR | {"method": method, "engine": "autograd", "loss": loss}
    expected = torch_gd.fit(X, Y, method=method, **EXPLICIT_LR)
    for result in (torch_gd.fit(X, Y, module=module, **options), torch_gd.fit(X, Y, **options)):
        assert_allclose(result.predict(X), expected.predict(X))
        assert result.loss == pytest.approx(expected.loss)
    with pytest.raises(torch_gd.ConfigError, match=r"one value per row and target, shape \(\d+, 3\)"):
        torch_gd.fit(X, Y, module=torch.nn.Linear(3, 1), **options)


def test_cli_fits_predicts_and_evaluates_multiple_targets(cli):
    frame = pd.DataFrame(np.c_[X, Y[:, :2]], columns=["a", "b", "c", "rent", "tax"])
    frame.to_csv("table.csv", index=False)
    expected = torch_gd.fit(frame, ["rent", "tax"])
    expected_r2 = expected.diagnostics.training_scores["r2"]
    saved_result = cli.run("fit", "table.csv", "--target", "rent", "--target", "tax")
    assert saved_result["targets"] == ["rent", "tax"]
    assert saved_result["r2_by_target"] == pytest.approx(expected_r2)
    assert_allclose(saved_result["theta"], expected.theta)
    assert_allclose(torch_gd.load("run").predict(frame), expected.predict(frame))
    first_row = next(csv.DictReader(io.StringIO(cli("predict", "run", "table.csv").out)))
    assert float(first_row["prediction tax"]) == pytest.approx(expected.predict(frame)[0, 1].item())
    scores = json.loads(cli("evaluate", "run", "table.csv", "--json").out)
    assert scores["by_target"]["tax"]["r2"] == pytest.approx(expected_r2[1])


@pytest.mark.parametrize(
    ("noise", "offset", "target_scale"), [(1, 0, 1), (1e-4, 0, 1), (1, 1e4, 1), (1, 0, 1e-30), (1, 0, 1e30)]
)
def test_float32_arithmetic_does_not_change_optimum(noise, offset, target_scale, engine):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(12_000, 100)) + 50).astype(np.float32)
    targets = (features - 50) @ rng.normal(size=(100, 4)) / 10 + offset + noise * rng.normal(size=(12_000, 4))
    targets = (target_scale * targets).astype(np.float32)
    result = torch_gd.fit(features, targets, engine=engine)
    assert result.converged
    assert get_parameterization(result).analysis.is_approximate
    design, targets = np.c_[np.ones(12_000), features], targets.astype(np.float64)
    optimal_sse = np.linalg.lstsq(design, targets, rcond=None)[1]
    assert (((design @ get_float64_theta(result) - targets) ** 2).sum(0) <= optimal_sse * (1 + 1e-9)).all()
    assert result.mse == pytest.approx(optimal_sse.mean() / 12_000, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("options", "is_weighted"),
    [({}, False), ({"l2": 0.1, "intercept": False}, False), ({"loss": "half_sse"}, True)],
    ids=str,
)
@pytest.mark.parametrize("target_scale", [1, 1e-25])
def test_whitening_pass_provides_initial_gradient(options, is_weighted, dtype, target_scale):
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(30_000, 70)) * rng.uniform(0.1, 9, 70) + 1).astype(dtype)
    targets = (target_scale * (features[:, :2] + 3 + rng.normal(size=(30_000, 2)))).astype(dtype)
    options = options | {"sample_weight": rng.random(30_000).astype(dtype) if is_weighted else None}
    manual, autograd = (torch_gd.fit(features, targets, engine=engine, **options) for engine in ("manual", "autograd"))
    underflows = target_scale < 1 and dtype == np.float32
    assert (get_parameterization(manual).compute_gradient_at_zero(2.0) is None) == underflows
    assert manual.converged
    assert manual.epochs == 1
    assert_allclose(manual.history.loss, autograd.history.loss[:2], rtol=1e-6 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_linear_module_copies_initial_theta(intercept, shape):
    theta = torch.randn(shape, dtype=torch.float64)
    features = torch.randn(5, 4 - intercept, dtype=torch.float64)
    expected = features @ theta[intercept:] + intercept * theta[0]
    model = torch_gd.Linear(4 - intercept, intercept, theta=theta)
    theta.zero_()
    assert_allclose(model(features).detach(), expected)


def make_correlated_float32_data(n_samples, n_targets, noise=1.0):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(n_samples, 100)) + rng.normal(size=(n_samples, 1))
    targets = features @ rng.normal(size=(100, n_targets)) / 10 + noise * rng.normal(size=(n_samples, n_targets))
    features[:, 7] = 0
    return (features * np.geomspace(0.01, 100, 100) + 5).astype(np.float32), targets.astype(np.float32)


def solve_ridge(features, targets, l2):
    """Return the optimal θ, and a function from θ to the objective of each target."""
    design = np.c_[np.ones(len(features)), features.astype(float)]
    penalty_rows = np.sqrt(l2 * len(design)) * np.eye(design.shape[1])[1:]
    design = np.r_[design, penalty_rows]
    targets = np.r_[targets, np.zeros((len(penalty_rows), targets.shape[1]))]
    return np.linalg.lstsq(design, targets)[0], lambda theta: ((design @ theta - targets) ** 2).sum(0)


@pytest.fixture(scope="module", params=[(1, 1, 0.1), (5, 1, 1e-3), (5, 0, 1e-9), (5, 1, 1e4)], ids=str)
def ridge_problem(request):
    """Return the features, the targets, l2, and the two results of `solve_ridge`."""
    n_targets, noise, l2 = request.param
    features, targets = make_correlated_float32_data(12_000, n_targets, noise)
    return features, targets, l2, *solve_ridge(features, targets, l2)


@pytest.mark.parametrize("options", [{}, {"init": "random"}, {"tol": 1e-7}], ids=str)
def test_ridge_converges_with_float32_whitening(ridge_problem, options, engine):
    features, targets, l2, optimal_theta, compute_objective = ridge_problem
    result = torch_gd.fit(features, targets, loss="half_mse", l2=l2, engine=engine, **options)
    assert result.converged
    assert get_parameterization(result).analysis.is_approximate
    assert result.epochs < 8
    max_objective = compute_objective(optimal_theta) * (1 + options.get("tol", 1e-9))
    assert (compute_objective(get_float64_theta(result)) <= max_objective).all()


def test_partial_fit_continues_ridge_fit_with_float32_whitening():
    features, targets = make_correlated_float32_data(16_000, 2)
    targets[12_000:] += features[12_000:, 50:52]
    model = torch_gd.GDRegressor(loss="half_mse", l2=0.1).fit(features[:12_000], targets[:12_000])
    model.partial_fit(features[12_000:], targets[12_000:])
    assert_allclose(model.coef_.T, solve_ridge(features, targets, 0.1)[0][1:], atol=1e-5)
