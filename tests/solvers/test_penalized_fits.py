"""L1 regularization, cross-validated penalties, and non-smooth losses."""

import numpy as np
import pandas as pd
import pytest
from helpers.oracle import make_regression_data, to_float64_array
from helpers.reference_model import compute_fold_indices
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import ElasticNet, QuantileRegressor, Ridge

import torch_gd

RNG = np.random.default_rng(0)
X = np.cumsum(RNG.normal(size=(150, 12)), 1) * np.geomspace(0.1, 30, 12) + 5
Y = 2 + X @ np.where(np.arange(12) % 4 == 0, 1 / X.std(0), 0) + RNG.normal(size=150)
WEIGHT = RNG.uniform(0, 2, 150)


def fit_sklearn_elastic_net(features, y, l1, l2, weight=None):
    """Return the optimal θ for loss="half_mse"."""
    model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6).fit(features, y, weight)
    return np.r_[model.intercept_, model.coef_]


def test_single_proximal_step_matches_hand_calculation(engine):
    options = {"engine": engine, "loss": "half_sse", "lr": 0.1, "epochs": 1}
    assert_allclose(torch_gd.fit([1, 2, 3], [2, 4, 6], l1=5, **options).theta, [1.2, 2.3])
    assert torch_gd.fit([1, 2, 3], [2, 4, 6], l1=30, **options).theta.tolist() == [pytest.approx(1.2), 0]


@pytest.mark.parametrize("epochs", [3, 40], ids=["data passes", "cached Hessian"])
def test_each_step_applies_soft_thresholding(epochs, method, engine):
    features, y = make_regression_data()
    design = np.c_[np.ones(23), features]
    batch_size = {"batch": 23, "sgd": 1, "minibatch": 32}[method]
    theta = np.zeros(4)
    for start in list(range(0, 23, batch_size)) * epochs:
        batch, batch_y = design[start : start + batch_size], y[start : start + batch_size]
        theta = theta - 0.02 * (batch.T @ (batch @ theta - batch_y) / len(batch) + 0.1 * np.r_[0, theta[1:]])
        theta[1:] = np.sign(theta[1:]) * np.maximum(abs(theta[1:]) - 0.02 * 0.3, 0)
    options = {"method": method, "engine": engine} | ({} if method == "batch" else {"sampling": "sequential"})
    result = torch_gd.fit(features, y, loss="half_mse", l1=0.3, l2=0.1, lr=0.02, epochs=epochs, **options)
    assert_allclose(result.theta, theta, atol=1e-12)
    expected_loss = np.mean((design @ theta - y) ** 2) / 2 + 0.3 * abs(theta[1:]).sum() + 0.05 * theta[1:] @ theta[1:]
    assert result.loss == pytest.approx(expected_loss, rel=1e-10)


@pytest.mark.parametrize(("l1", "l2"), [(0.1, 0), (0.05, 0.05)])
def test_elastic_net_with_automatic_lr_has_exact_zeros(l1, l2, method):
    expected_theta = fit_sklearn_elastic_net(X, Y, l1, l2, WEIGHT)
    coef = expected_theta[1:]
    expected_loss = np.average((expected_theta[0] + X @ coef - Y) ** 2, weights=WEIGHT) / 2
    expected_loss += l1 * abs(coef).sum() + l2 / 2 * coef @ coef
    result = torch_gd.fit(X, Y, method=method, loss="half_mse", l1=l1, l2=l2, sample_weight=WEIGHT)
    assert result.converged
    assert result.loss == pytest.approx(expected_loss, rel=1e-9 if method == "batch" else 1e-4)
    has_same_support = np.array_equal(to_float64_array(result.theta) == 0, expected_theta == 0)
    assert has_same_support or (method != "batch" and 0 in result.theta)


@pytest.fixture(scope="module")
def wide_lasso_problem():
    """Return the features, the target, and the optimal θ for l1=0.1."""
    features, _ = make_regression_data(60, 300)
    y = features[:, :8].sum(1) + np.random.default_rng(1).normal(size=60)
    return features, y, fit_sklearn_elastic_net(features, y, 0.1, 0)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@pytest.mark.parametrize("max_working_set", [3000, 20], ids=["proximal Newton", "FISTA"])
def test_wide_lasso_matches_sklearn(convert, max_working_set, engine, set_limits, wide_lasso_problem):
    set_limits(max_working_set=max_working_set)
    features, y, expected_theta = wide_lasso_problem
    result = torch_gd.fit(convert(features), y, loss="half_mse", l1=0.1, engine=engine)
    assert result.converged
    assert ("accelerated" in result.solver) == (max_working_set == 20)
    assert_allclose(result.theta, expected_theta, atol=1e-6)
    assert (to_float64_array(result.theta) == 0).tolist() == (expected_theta == 0).tolist()


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("penalty", [{"l1": 0.05}, {"l2": 0.3}], ids=str)
def test_standardize_penalty_scales_only_numeric_terms(penalty, degree):
    frame = pd.DataFrame({"a": 50 * X[:, 0], "zone": np.where(np.arange(150) % 5, "north", "south")})
    result = torch_gd.fit(frame, Y, loss="half_mse", standardize_penalty=True, degree=degree, **penalty)
    a = frame["a"].to_numpy()
    north, south = frame["zone"] == "north", frame["zone"] == "south"
    terms = np.c_[a, north, south]
    if degree == 2:
        terms = np.c_[terms, a * a, a * north, a * south, north * south]
    terms = terms / np.where([name.startswith("a") for name in result.names[1:]], terms.std(0), 1)
    if "l1" in penalty:
        expected_theta = fit_sklearn_elastic_net(terms, Y, 0.05, 0)
    else:
        baseline = Ridge(0.3 * 150).fit(terms, Y)
        expected_theta = np.r_[baseline.intercept_, baseline.coef_]
    assert_allclose(result.predict(frame), expected_theta[0] + terms @ expected_theta[1:], rtol=1e-7)


@pytest.mark.parametrize("max_cv_gram_columns", [100, 0], ids=["Gram path", "descent path"])
@pytest.mark.parametrize(
    "options",
    [
        {"l1": "cv"},
        {"l2": "cv"},
        {"l1": "cv", "l2": 0.01, "intercept": False},
        {"l2": "cv", "loss": "half_sse", "standardize_penalty": False},
    ],
    ids=str,
)
def test_penalty_path_matches_separate_fits_on_each_fold(options, max_cv_gram_columns, set_limits):
    set_limits(max_cv_gram_columns=max_cv_gram_columns)
    result = torch_gd.fit(X, Y, sample_weight=WEIGHT, folds=3, **options)
    path, penalty = result.path, next(iter(options))
    assert getattr(result.options, penalty) == path.values[path.validation_loss.argmin()]
    assert (path.values.diff() < 0).all()

    fold_indices = compute_fold_indices(len(X), fold_count=3)
    is_summed = options.get("loss") == "half_sse"
    options = {"standardize_penalty": True} | options
    for index in (0, 15, len(path.values) - 1):
        strength, squared_error = path.values[index].item(), 0
        for fold in range(3):
            training, validation = fold_indices != fold, fold_indices == fold
            penalty_scale = WEIGHT[training].sum() / WEIGHT.sum() if is_summed else 1
            fold_options = options | {penalty: strength * penalty_scale}
            fold_result = torch_gd.fit(X[training], Y[training], sample_weight=WEIGHT[training], **fold_options)
            squared_error += (
                WEIGHT[validation] @ (to_float64_array(fold_result.predict(X[validation])) - Y[validation]) ** 2
            )
        expected_loss = squared_error / (2 if is_summed else WEIGHT.sum())
        assert path.validation_loss[index] == pytest.approx(expected_loss, rel=1e-6)
        expected_theta = torch_gd.fit(X, Y, sample_weight=WEIGHT, **options | {penalty: strength}).theta
        column_scale = np.r_[1, X.std(0)][-len(expected_theta) :]
        assert_allclose(
            to_float64_array(path.theta[index]) * column_scale,
            to_float64_array(expected_theta) * column_scale,
            atol=1e-5,
        )


@pytest.mark.parametrize("loss", ["mse", "huber", "quantile"])
def test_l1_grid_starts_at_smallest_strength_with_all_coefficients_zero(loss):
    # The grid does not depend on the folds, and each fold costs a whole regularization path.
    thetas = torch_gd.fit(X[:60, :4], Y[:60], l1="cv", loss=loss, sample_weight=WEIGHT[:60], folds=2).path.theta
    assert not thetas[0, 1:].any()
    assert thetas[1, 1:].any()


def test_cross_validation_agrees_across_entry_points(cli, small_io_blocks):
    frame = pd.DataFrame(X).add_prefix("x").assign(zone=np.resize(["n", "s", "w"], 150), y=Y)
    frame.to_parquet("table.parquet")
    expected = torch_gd.fit(frame, "y", l1="cv")
    for stream in (False, True):
        argv = ("fit", "table.parquet", "--target", "y", "train.l1=cv", f"data.stream={stream}", "output.plots=false")
        assert cli.run(*argv, out=f"run{stream}")["l1"] == pytest.approx(expected.options.l1)
        assert "Cross-validation chose l1=" in cli.out
        assert cli.run(*argv, "--resume", out=f"run{stream}")["theta"] == pytest.approx(expected.theta.tolist())
    expected_l2 = torch_gd.fit(sparse.csr_array(X), Y, l2="cv", standardize_penalty=True).options.l2
    assert torch_gd.GDRegressor(l2="cv").fit(X, np.c_[Y, Y]).l2_ == pytest.approx([expected_l2] * 2)


@pytest.mark.parametrize("target_scale", [1e-6, 1e7])
@pytest.mark.parametrize("l1", [0, 0.02])
def test_quantile_fit_matches_linear_program_at_any_target_scale(l1, target_scale, method):
    features = make_regression_data(150, 4)[0] * [1, 10, 0.5, 2] + 3
    baseline = QuantileRegressor(quantile=0.8, alpha=l1).fit(features, Y, WEIGHT * 150 / WEIGHT.sum())
    residual = Y - baseline.predict(features)
    optimal_loss = np.average(np.maximum(0.8 * residual, -0.2 * residual), weights=WEIGHT)
    optimal_loss += l1 * abs(baseline.coef_).sum()
    options = {"method": method, "loss": "quantile", "quantile": 0.8, "l1": l1, "sample_weight": WEIGHT}
    result = torch_gd.fit(features, Y * target_scale, **options)
    assert result.converged
    assert -1e-9 < result.loss / target_scale / optimal_loss - 1 < (1e-6 if method == "batch" else 1e-3)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"l1": -1}, "l1 cannot be -1"),
        ({"loss": "quantile", "quantile": 1}, "quantile cannot be 1"),
        ({"l2": "cv", "folds": 151}, "only 150 rows"),
        ({"l2": "cv", "folds": 1}, "folds cannot be 1"),
        ({"l1": "cv", "l2": "cv"}, "both cv"),
        ({"l1": 0.1, "precondition": "whiten"}, "standardize"),
        ({"l1": 0.1, "lr": 0.1, "engine": "autograd", "optimizer": "Adam"}, "proximal SGD steps"),
    ],
)
def test_invalid_penalty_options_raise_config_error(options, expected_message):
    with pytest.raises(torch_gd.ConfigError, match=expected_message):
        torch_gd.fit(X, Y, **options)


def test_quantile_fit_with_many_rare_levels_converges_in_few_epochs():
    rng = np.random.default_rng(0)
    features = np.c_[rng.lognormal(size=(700, 20)), rng.random((700, 130)) < rng.uniform(0.005, 0.1, 130)]
    y = features @ rng.normal(size=150) + rng.standard_t(3, 700)
    result = torch_gd.fit(features, y, loss="quantile", quantile=0.9)
    residual = y - QuantileRegressor(quantile=0.9, alpha=0).fit(features, y).predict(features)
    assert result.converged
    assert result.epochs < 1000
    assert result.loss == pytest.approx(np.maximum(0.9 * residual, -0.1 * residual).mean(), rel=1e-6)


def test_excess_of_unfinished_fit_is_upper_bound():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, 3))
    y = features.sum(1) + rng.normal(size=60)
    with pytest.warns(torch_gd.ConvergenceWarning):
        unfinished = torch_gd.fit(features, y, loss="quantile", epochs=1)
    assert unfinished.excess >= unfinished.loss / torch_gd.fit(features, y, loss="quantile").loss - 1
