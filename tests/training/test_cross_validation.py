"""The selection of a penalty strength: the grid, several targets, standardization, and each path solver."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor, QuantileRegressor, Ridge
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit
from sklearn.preprocessing import PolynomialFeatures

import torch_gd
from torch_gd.config.options import Options
from torch_gd.inputs.conversion import as_inputs
from torch_gd.training.cross_validation.grid import GRID_SIZE
from torch_gd.training.fitting import fit_model
from torch_gd.training.preparation import RunSpec


def make_data(row_count, column_count, target_count=1, dtype=np.float64):
    """Return X with columns in different units, Y whose targets differ in noise and scale, and weights."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    X[:, 1:] += X[:, :1]
    noise = rng.normal(size=(row_count, target_count)) * np.geomspace(0.3, 5, target_count)
    Y = (X[:, :3] @ rng.normal(size=(3, target_count)) + noise + 2) * np.geomspace(1, 100, target_count)
    X = X * np.geomspace(0.5, 4, column_count) + 3
    return X.astype(dtype), Y.astype(dtype), rng.integers(4, size=row_count).astype(float)


def compute_ridge_residuals(X, y, weight, splits, l2, intercept=True):
    """Return the held-out residuals and their weights for loss="half_mse", from scikit-learn."""
    residuals = []
    for training, validation in splits:
        model = Ridge(l2 * weight[training].sum(), fit_intercept=intercept)
        residuals.append(y[validation] - model.fit(X[training], y[training], weight[training]).predict(X[validation]))
    return np.concatenate(residuals), np.concatenate([weight[validation] for _, validation in splits])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "splitter", [KFold(3), TimeSeriesSplit(3), RepeatedKFold(n_splits=3, n_repeats=3, random_state=0)], ids=repr
)
@pytest.mark.parametrize(
    ("column_count", "target_count"), [(6, 2), (60, 2), (600, 2)], ids=["tall", "singular Gram", "kernel"]
)
def test_ridge_path_matches_scikit_learn(column_count, target_count, splitter, intercept):
    X, Y, weight = make_data(40, column_count, target_count)
    options = {"loss": "half_mse", "standardize_penalty": False, "intercept": intercept}
    path = torch_gd.fit(X, Y, sample_weight=weight, l2="cv", folds=splitter, **options).path
    splits = list(splitter.split(X))
    for target, y in enumerate(Y.T):
        for index in np.flatnonzero(path.validation_loss[:, target].isfinite())[[0, 15, 30]]:
            l2 = path.values[index, target].item()
            residuals, weights = compute_ridge_residuals(X, y, weight, splits, l2, intercept)
            assert path.validation_loss[index, target] == pytest.approx(np.average(residuals**2, 0, weights) / 2)
            model = Ridge(l2 * weight.sum(), fit_intercept=intercept).fit(X, y, weight)
            expected_theta = np.r_[model.intercept_, model.coef_][1 - intercept :]
            assert_allclose(path.theta[index, :, target], expected_theta, atol=1e-6 * abs(expected_theta).max())


def test_ridge_path_is_exact_for_equal_eigenvalues():
    X = np.tile(np.eye(5), (12, 1))  # balanced one-hot columns
    y, weight, splits = np.random.default_rng(0).normal(size=60), np.ones(60), list(KFold(4).split(X))
    path = torch_gd.fit(X, y, l2="cv", loss="half_mse", standardize_penalty=False, folds=splits).path
    expected = [
        np.mean(compute_ridge_residuals(X, y, weight, splits, l2)[0] ** 2) / 2 for l2 in path.values.numpy()[::9]
    ]
    assert_allclose(path.validation_loss[::9], expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_ridge_path_is_precise_for_columns_in_very_different_units():
    X, Y, weight = make_data(40, 5)
    X, y, splits = X * [1e-4, 1, 1e4, 1e-2, 1e2], Y[:, 0], list(KFold(2).split(X))
    options = {"loss": "half_mse", "standardize_penalty": False, "sample_weight": weight}
    path = torch_gd.fit(X, y, l2="cv", folds=splits, **options).path
    for l2, actual in zip(path.values.numpy()[::7], path.validation_loss[::7], strict=True):
        residuals, weights = compute_ridge_residuals(X, y, weight, splits, l2)
        assert actual == pytest.approx(np.average(residuals**2, 0, weights) / 2, rel=1e-5)


def test_kernel_path_of_one_target_matches_final_fit():
    X, Y, _ = make_data(80, 600)
    result = torch_gd.fit(X, Y[:, 0], l2="cv")
    assert_allclose(result.path.theta[result.path.validation_loss.argmin()], result.theta, atol=1e-8)


@pytest.mark.parametrize(
    ("column_count", "max_cv_gram_columns"), [(6, 100), (6, 0), (600, 100)], ids=["Gram", "descent", "kernel"]
)
def test_held_out_residuals_match_fold_fits(column_count, max_cv_gram_columns, set_limits):
    set_limits(max_cv_gram_columns=max_cv_gram_columns)
    X, Y, weight = make_data(40, column_count, 2)
    splits, options = list(TimeSeriesSplit(3).split(X)), {"loss": "half_mse", "standardize_penalty": False}
    path = torch_gd.fit(X, Y, sample_weight=weight, l2="cv", folds=splits, **options).path
    for y, l2, actual in zip(Y.T, path.best, path.held_out_residuals.T, strict=True):
        expected, weights = compute_ridge_residuals(X, y, weight, splits, l2)
        assert_allclose(actual, expected[weights > 0], atol=1e-6 * y.std())


@pytest.mark.parametrize(
    "options",
    [
        {"l1": "cv"},
        {"l2": "cv"},
        {"l1": "cv", "l2": [0.1, 0.0, 2.0]},
        {"l1": "cv", "loss": "quantile"},
        {"l2": "cv", "loss": "huber", "huber_delta": 100, "folds": 2},
    ],
    ids=str,
)
def test_each_target_matches_fit_of_that_target_alone(options):
    X, Y, _ = make_data(60, 4, 3)
    Y[:, 1] = np.random.default_rng(1).normal(size=60)  # its best strength is at an end of the grid
    result = torch_gd.fit(X, Y, **options)
    penalty = result.path.penalty
    assert getattr(result.options, penalty) == result.path.best
    for target, y in enumerate(Y.T):
        target_options = {name: value[target] if isinstance(value, list) else value for name, value in options.items()}
        expected = torch_gd.fit(X, y, **target_options)
        is_visited = result.path.validation_loss[:, target].isfinite()
        assert result.path.best[target] == pytest.approx(expected.path.best)
        assert_allclose(result.path.validation_loss[is_visited, target], expected.path.validation_loss, rtol=1e-7)
        assert_allclose(result.path.compute_theta(target)[is_visited], expected.path.theta, atol=1e-6 * y.std())


@pytest.mark.parametrize("options", [{"l1": "cv"}, {"l2": "cv"}, {"l1": "cv", "loss": "quantile"}], ids=str)
def test_grid_extends_to_smaller_strengths(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    noise = rng.normal(size=200)
    result = torch_gd.fit(X, X @ [1e6, 1, 1, 0] + noise, **options)
    assert result.mse == pytest.approx(noise.var(), rel=0.05)
    assert result.converged


def test_grid_extends_to_larger_l2_until_loss_is_constant():
    X = np.resize([1.0, -1.0], (40, 1))
    path = torch_gd.fit(X, X[:, 0] * np.repeat([1, -1], 20), l2="cv", folds=KFold(2)).path  # the halves disagree
    assert len(path.values) > GRID_SIZE
    assert (path.values.diff() < 0).all()
    assert path.validation_loss.min() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_noise_free_target_is_fitted_exactly(penalty):
    X, _, _ = make_data(50, 4)
    result = torch_gd.fit(X, X @ [1, -2, 0, 3], **{penalty: "cv"})
    assert result.mse < 1e-10
    assert result.converged


@pytest.mark.parametrize("options", [{"l1": "cv"}, {"l2": "cv"}, {"l2": "cv", "method": "minibatch"}], ids=str)
def test_polynomial_penalty_does_not_depend_on_origin(options):
    X, Y, _ = make_data(60, 3)
    X, y, shift = X[:, :2], Y[:, 0] + X[:, 0] ** 2, [2000, -50]
    result, shifted = (torch_gd.fit(features, y, degree=2, **options) for features in (X, X + shift))
    assert shifted.path.best == pytest.approx(result.path.best)
    assert_allclose(shifted.predict(X + shift), result.predict(X), rtol=1e-6)
    assert_allclose(PolynomialFeatures(2).fit_transform(X) @ result.theta.numpy(), result.predict(X))


@pytest.mark.parametrize("input_format", ["dense", "polynomial", "sparse"])
def test_selected_options_reproduce_fit(input_format):
    X, Y, _ = make_data(60, 4)
    X = sparse.csr_array(X * (X > 4)) if input_format == "sparse" else X
    degree = 1 + (input_format == "polynomial")
    result = torch_gd.fit(X, Y, l2="cv", degree=degree)
    mode = {"dense": True, "polynomial": "centered", "sparse": False}[input_format]
    assert result.options.standardize_penalty == mode
    refit = torch_gd.fit(X, Y, l2=result.options.l2, standardize_penalty=mode, degree=degree)
    assert_allclose(refit.theta, result.theta)
    assert_allclose(result.path.theta[result.path.validation_loss.argmin()], result.theta, rtol=1e-6)


def test_sparse_table_standardizes_its_numeric_columns(set_limits):
    X, Y, _ = make_data(60, 3)
    frame = pd.DataFrame(X).add_prefix("x").assign(zone=np.resize(list("abcdefg"), 60), y=Y[:, 0])
    expected = torch_gd.fit(frame, "y", l2="cv")
    set_limits(max_dense_levels=0, max_dense_table_values=0)
    assert_allclose(torch_gd.fit(frame, "y", l2="cv").theta, expected.theta, atol=1e-9)


@pytest.mark.parametrize("has_ties", [False, True])
def test_quantile_path_matches_linear_program(has_ties):
    X, Y, weight = make_data(60, 5)
    X, y = (X.round(), Y[:, 0].round()) if has_ties else (X, Y[:, 0])
    options = {"loss": "quantile", "quantile": 0.8, "standardize_penalty": False}
    path = torch_gd.fit(X, y, sample_weight=weight, l1="cv", folds=2, **options).path

    def compute_objective(theta, l1):
        residuals = y - theta[0] - X @ theta[1:]
        return np.average(np.maximum(0.8 * residuals, -0.2 * residuals), 0, weight) + l1 * abs(theta[1:]).sum()

    for l1, theta in zip(path.values.numpy()[::5], path.theta.numpy()[::5], strict=True):
        model = QuantileRegressor(quantile=0.8, alpha=l1).fit(X, y, weight / weight.mean())
        assert compute_objective(theta, l1) == pytest.approx(
            compute_objective(np.r_[model.intercept_, model.coef_], l1)
        )


def test_epsilon_insensitive_path_matches_final_fit():
    X, Y, _ = make_data(60, 4)
    result = torch_gd.fit(X, Y[:, 0], l1="cv", loss="epsilon_insensitive", epsilon=0.2)
    assert_allclose(result.path.theta[result.path.validation_loss.argmin()], result.theta, atol=1e-3)


@pytest.mark.parametrize("loss", ["logistic", "softmax", "poisson", "gamma"])
def test_glm_validation_loss_matches_scikit_learn(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 3))
    labels, mean = (2 * X + rng.gumbel(size=X.shape)).argmax(1), np.exp(X[:, 0])
    y = {"logistic": labels > 0, "softmax": labels, "poisson": rng.poisson(mean), "gamma": rng.gamma(2, mean)}[loss]
    splits = list(KFold(2).split(X))
    result = torch_gd.fit(X, y, loss=loss, l2="cv", folds=splits, standardize_penalty=False)
    l2, losses = result.options.l2, []
    for training, validation in splits:
        if result.options.is_classification:
            model = LogisticRegression(C=1 / (l2 * len(training)), tol=1e-8).fit(X[training], y[training])
            losses.append(log_loss(y[validation], model.predict_proba(X[validation])))
        else:
            model = (PoissonRegressor if loss == "poisson" else GammaRegressor)(alpha=l2, tol=1e-8)
            prediction = model.fit(X[training], y[training]).predict(X[validation])
            losses.append(mean_tweedie_deviance(y[validation], prediction, power=1 + (loss == "gamma")) / 2)
    assert result.converged
    assert result.path.validation_loss.min() == pytest.approx(np.mean(losses), rel=3e-3)


def test_softmax_l1_path_starts_with_all_coefficients_zero():
    X, Y, _ = make_data(60, 3, 3)
    thetas = torch_gd.fit(X, (np.median(Y, 0) < Y).sum(1), loss="softmax", l1="cv", folds=2).path.theta
    assert thetas.shape[1:] == (4, 4)
    assert not thetas[0, 1:].any()
    assert thetas[1, 1:].any()


def test_classifier_does_not_score_class_without_training_rows():
    X, Y, _ = make_data(90, 3)
    y, splits = (Y[:, 0] > np.median(Y)) & (np.arange(90) >= 30), list(TimeSeriesSplit(2).split(X))
    with pytest.warns(torch_gd.Notice, match="no training row of a class"):
        actual = torch_gd.fit(X, y, loss="logistic", l2="cv", folds=splits)
    expected = torch_gd.fit(X, y, loss="logistic", l2="cv", folds=splits[1:])
    assert_allclose(actual.path.validation_loss, expected.path.validation_loss)
    with pytest.raises(torch_gd.DataError, match="trains on two classes"):
        torch_gd.fit(X, y, loss="logistic", l2="cv", folds=splits[:1])


def test_poisson_fold_with_only_zero_counts_is_skipped():
    X, _, counts = make_data(90, 3)
    y, splits = counts * (np.arange(90) >= 30), list(TimeSeriesSplit(2).split(X))
    with pytest.warns(torch_gd.Notice, match="skips 1 fold"):
        actual = torch_gd.fit(X, y, loss="poisson", l2="cv", folds=splits)
    expected = torch_gd.fit(X, y, loss="poisson", l2="cv", folds=splits[1:])
    assert_allclose(actual.path.validation_loss, expected.path.validation_loss)


def test_version_1_rules_give_all_targets_one_strength_from_fixed_grid():
    X, Y, _ = make_data(60, 4, 3)
    options = Options(l1="cv", degree=2)
    result = fit_model(as_inputs(X, Y, None, options), RunSpec(options, cv_version=1))
    assert result.options.standardize_penalty is True
    assert result.options.l1 == pytest.approx(145.5959783)  # from the release that had those rules


def test_float32_products_select_same_strengths_as_float64():
    X, Y, _ = make_data(4200, 300, 800, np.float32)
    actual, expected = (torch_gd.fit(X, Y + 1000, l2="cv", folds=2, dtype=dtype).path for dtype in ("auto", "float64"))
    assert_allclose(actual.validation_loss[:GRID_SIZE], expected.validation_loss[:GRID_SIZE], rtol=1e-3)
    assert np.isclose(actual.best, expected.best).mean() > 0.95


@pytest.mark.parametrize("column_count", [4, 600])
def test_path_is_picklable(column_count):
    X, Y, _ = make_data(30, column_count, 2)
    path = torch_gd.fit(X, Y, l2="cv").path
    assert torch.equal(pickle.loads(pickle.dumps(path)).theta, path.theta)


def test_memory_is_linear_in_target_count():
    def measure_peak_bytes(target_count):
        X, Y, _ = make_data(100, 10, target_count)
        tracemalloc.start()
        try:
            torch_gd.fit(X, Y, l2="cv")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(200)  # includes the compilation
    assert measure_peak_bytes(2000) < 12 * measure_peak_bytes(200)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_gpu_transfers_do_not_grow_with_row_count(penalty):
    transferred_bytes = []
    for row_count in (40_000, 80_000):
        X, Y, _ = make_data(row_count, 3, 2)
        expected = torch_gd.fit(X, Y, **{penalty: "cv"})
        with mock_cuda() as gpu:
            actual = torch_gd.fit(X, Y, device="cuda", **{penalty: "cv"})
            transferred_bytes.append(gpu.bytes_to_host)
        assert actual.path.best == pytest.approx(expected.path.best)
    assert transferred_bytes[1] < 1.1 * transferred_bytes[0]


def test_kernel_path_on_gpu_matches_cpu():
    X, Y, weight = make_data(30, 600, 2)
    expected = torch_gd.fit(X, Y, sample_weight=weight, l2="cv").path
    with mock_cuda():
        actual = torch_gd.fit(X, Y, sample_weight=weight, l2="cv", device="cuda").path
    assert_allclose(actual.validation_loss, expected.validation_loss)
    assert_allclose(actual.theta, expected.theta, atol=1e-7)
