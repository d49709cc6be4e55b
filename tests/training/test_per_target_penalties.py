"""`l1` and `l2` as a list: column j of θ equals the fit of target j alone with strength j."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import torch_gd
from torch_gd.solvers import annealing, stability

EXPLICIT_LR = {"lr": 0.01, "epochs": 12}
L1 = [0.3, 0.0, 0.02]
L2 = [0.01, 30.0, 1.0]
MIXED_L2 = [0.0, 30.0, 1.0]


def make_data(n_samples=50, n_features=4, n_targets=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_samples, n_features)) * rng.uniform(0.3, 2, n_features) + 0.5
    return X, X @ rng.normal(size=(n_features, n_targets)) + rng.normal(size=(n_samples, n_targets)) + 2


def fit_each_target(X, Y, **options):
    def select_options(target):
        return {name: value[target] if isinstance(value, list) else value for name, value in options.items()}

    return [torch_gd.fit(X, y, **select_options(target)) for target, y in enumerate(Y.T)]


def assert_matches_single_fits(X, Y, atol, loss_rtol=1e-9, **options):
    result, single_fits = torch_gd.fit(X, Y, **options), fit_each_target(X, Y, **options)
    assert_allclose(result.theta, np.stack([fit.theta for fit in single_fits], 1), atol=atol)
    assert result.loss == pytest.approx(sum(fit.loss for fit in single_fits), rel=loss_rtol)
    return result


@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ({"l2": L2}, 1e-10),
        ({"l2": MIXED_L2, "degree": 2, "standardize_penalty": True}, 1e-9),
        ({"l2": L2, "precondition": "standardize", "intercept": False}, 1e-4),
        ({"l2": MIXED_L2, "loss": "huber"}, 1e-7),
        ({"l2": L2, "loss": "quantile", "quantile": 0.45, "loss_rtol": 1e-6}, 2e-3),
        ({"l1": L1}, 1e-5),
        ({"l1": L1, "l2": L2, "loss": "huber"}, 1e-5),
    ],
    ids=str,
)
def test_automatic_lr_matches_single_target_fits(options, atol, engine):
    assert assert_matches_single_fits(*make_data(), atol, engine=engine, **options).converged


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("options", [{"l2": L2, "momentum": 0.5}, {"l1": L1, "l2": MIXED_L2}], ids=str)
def test_explicit_lr_matches_single_target_fits(options, storage, method, engine):
    X, Y = make_data()
    assert_matches_single_fits(storage(X), Y, 1e-12, method=method, engine=engine, **EXPLICIT_LR, **options)


@pytest.mark.parametrize("options", [{"l2": L2}, {"l1": L1, "l2": MIXED_L2}], ids=str)
@pytest.mark.parametrize("method", ["sgd", "minibatch"])
def test_annealed_steps_reach_each_targets_optimum(method, options):
    X, Y = make_data()
    result = torch_gd.fit(X, Y, method=method, **options)
    assert result.converged
    assert result.loss == pytest.approx(sum(fit.loss for fit in fit_each_target(X, Y, **options)), rel=1e-4)


@pytest.mark.parametrize("l2", [[1e-9, 1.0, 1e9], MIXED_L2], ids=str)
def test_extreme_strengths_and_column_units_match_single_target_fits(l2):
    X, Y = make_data()
    units = np.array([1e-6, 1.0, 1e3, 1e7])
    result = torch_gd.fit(X * units, Y, l2=l2)
    expected = np.stack([fit.theta for fit in fit_each_target(X * units, Y, l2=l2)], 1)
    assert result.converged
    assert_allclose(result.theta[1:].numpy() * units[:, None], expected[1:] * units[:, None], atol=1e-9)


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
@pytest.mark.parametrize("l2", [L2, MIXED_L2], ids=str)
@pytest.mark.parametrize("case", ["collinear", "collinear_polynomial", "wide", "very_wide"])
def test_rank_deficient_features_match_single_target_fits(case, l2):
    X, Y = make_data(*{"wide": (10, 30), "very_wide": (10, 1100)}.get(case, ()))
    X[:, 1] = 3 * X[:, 0]
    options = {"l2": l2, "degree": 2 if case == "collinear_polynomial" else 1}
    result, single_fits = torch_gd.fit(X, Y, **options), fit_each_target(X, Y, **options)
    assert result.converged
    assert_allclose(result.predict(X), np.stack([fit.predict(X) for fit in single_fits], 1), atol=1e-4)
    assert_allclose(result.theta[:, 1:], np.stack([fit.theta for fit in single_fits[1:]], 1), atol=1e-4)


@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_unwhitened_sparse_features_match_single_target_fits(loss, set_limits):
    set_limits(max_whitened_columns=8)
    X, Y = make_data(200, 30)
    X[:, 3:] *= np.random.default_rng(1).random((200, 27)) < 0.1
    assert assert_matches_single_fits(sparse.csr_array(X), Y, 1e-3, l2=MIXED_L2, loss=loss).converged


def test_many_strengths_share_one_eigendecomposition(monkeypatch):
    X, Y = make_data(100, 10, 300)
    l2, calls, original_eigh = np.geomspace(1e-3, 10, 300), [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: calls.append(matrix) or original_eigh(matrix))
    result = torch_gd.fit(X, Y, l2=l2, loss="half_sse")
    centered = X - X.mean(0)
    expected = np.linalg.solve(centered.T @ centered + l2[:, None, None] * np.eye(10), (Y.T @ centered)[..., None])
    assert_allclose(result.theta[1:], expected[..., 0].T, atol=1e-12)
    assert len(calls) == 1
    assert result.epochs <= 4


def test_annealed_sgd_uses_eigenvalue_of_smallest_strength(monkeypatch):
    eigenvalues = []

    def record_max_eigenvalue(engine, curvature):
        eigenvalues.append(stability.compute_max_eigenvalue(engine, curvature))
        return eigenvalues[-1]

    monkeypatch.setattr(annealing, "compute_max_eigenvalue", record_max_eigenvalue)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    Y = X @ rng.normal(size=(3, 2)) + rng.normal(size=(100, 2))
    for l2 in (0.01, [10, 0.01]):
        torch_gd.fit(X, Y, l2=l2, method="minibatch", precondition="standardize", tol=1e-3)
    expected, actual = eigenvalues
    assert actual == pytest.approx(expected)
