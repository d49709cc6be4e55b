"""Conjugate gradient on dense data that is not whitened, where random probes bound the smallest eigenvalue."""

import numpy as np
import pytest
from scipy import sparse

import torch_gd
from torch_gd.solvers.eigenvalue_probe import EigenvalueProbe
from torch_gd.system.limits import ResourceLimits


@pytest.fixture(autouse=True)
def disable_whitening(set_limits):
    set_limits(max_whitened_columns=50)


def make_data(dtype, n_samples=4000, n_features=300):
    """Return independent columns with different scales and a nonzero mean, and a noisy target."""
    rng = np.random.default_rng(1)
    X = (rng.normal(size=(n_samples, n_features)) * rng.uniform(0.1, 10, n_features) + 2).astype(dtype)
    return X, (X @ rng.normal(size=n_features) / n_features + rng.normal(size=n_samples)).astype(dtype)


def compute_suboptimality(result, X, y):
    """Return the relative suboptimality of θ before it is rounded to the output dtype.

    Column 7 is replaced by its exact difference from column 200, so the reference has no loss of significance.
    """
    Z, y = np.c_[np.ones(len(X)), X.astype(np.float64)], y.astype(np.float64)
    theta = result.diagnostics.evaluator.parameterization.to_theta(result.diagnostics.final_point.phi[0])[:, 0]
    Z[:, 8] -= Z[:, 201]
    theta[201] += theta[8]
    column_norms = np.linalg.norm(Z, axis=0)
    optimal_theta = np.linalg.lstsq(Z / column_norms, y)[0] / column_norms
    return ((Z @ (theta - optimal_theta)) ** 2).sum() / ((Z @ optimal_theta - y) ** 2).sum()


@pytest.mark.parametrize("min_eigenvalue", [1.0, 0.1, 1e-3, 1e-6, 1e-14, 0.0])
def test_probe_bounds_min_eigenvalue_from_below(min_eigenvalue):
    eigenvalues = np.r_[min_eigenvalue, np.linspace(1, 3, 499)][:, None]
    probe = EigenvalueProbe.create(np.ones(500))
    for _ in range(40):
        hessian_product = eigenvalues * probe.direction
        probe = probe.apply_step((probe.direction * hessian_product).sum(0) / 2, hessian_product)
        if probe.is_proven:
            break
    if probe.is_proven:
        assert min_eigenvalue / 100 < probe.min_eigenvalue <= min_eigenvalue
    else:
        assert min_eigenvalue < 1e-6


@pytest.mark.parametrize(("dtype", "tolerance", "max_epochs"), [(np.float32, 1e-9, 13), (np.float64, 1e-15, 18)])
def test_independent_columns_converge_in_few_epochs(dtype, tolerance, max_epochs, engine):
    X, y = make_data(dtype)
    result = torch_gd.fit(X, y, engine=engine)
    assert "conjugate" in result.solver
    assert result.converged
    assert result.epochs <= max_epochs
    assert compute_suboptimality(result, X, y) <= tolerance


@pytest.mark.parametrize(
    ("dtype", "separation"), [(np.float32, 1e-2), (np.float32, 1e-5), (np.float64, 1e-9), (np.float64, 1e-10)]
)
@pytest.mark.parametrize("effect", [1.0, 0.0])
def test_nearly_collinear_columns_are_resolved(dtype, separation, effect):
    X, y = make_data(dtype)
    difference = np.random.default_rng(2).normal(size=len(X))
    X[:, 7] = X[:, 200] + separation * X[:, 200].std() * difference
    y = (y + effect * difference).astype(dtype)
    result = torch_gd.fit(X, y)
    assert result.converged
    assert compute_suboptimality(result, X, y) <= 1e-9


@pytest.mark.parametrize(
    "case", ["duplicate_column", "constant_column", "large_offset", "tiny_scale", "low_noise", "multiple_targets"]
)
def test_degenerate_columns_and_targets_reach_optimal_mse(case):
    X, y = make_data(np.float32)
    match case:
        case "duplicate_column":
            X[:, 3] = X[:, 4]
        case "constant_column":
            X[:, 3] = 5
        case "large_offset":
            X[:, 3] += 1e5
        case "tiny_scale":
            X[:, 3] *= 1e-25
        case "low_noise":
            y = (X @ np.ones(300) + 1e-2 * y).astype(np.float32)
        case "multiple_targets":
            y = np.c_[y, 1e6 * y[::-1], 0 * y]
    result = torch_gd.fit(X, y)
    Z = np.c_[np.ones(len(X)), (X - X.mean(0, np.float64)) / (X.std(0, np.float64) + 1e-300)]
    optimal_mse = ((Z @ np.linalg.lstsq(Z, y.astype(np.float64), rcond=1e-12)[0] - y) ** 2).mean(0)
    assert result.converged
    assert result.diagnostics.training_scores["mse"] == pytest.approx(np.atleast_1d(optimal_mse), rel=2e-9)


def test_catastrophic_cancellation_between_columns_reports_not_converged():
    X, y = make_data(np.float64)
    difference = np.random.default_rng(2).normal(size=len(X))
    X[:, 7] = X[:, 200] + 1e-12 * X[:, 200].std() * difference
    with pytest.warns(torch_gd.ConvergenceWarning, match="cancel"):
        assert not torch_gd.fit(X, y + difference).converged


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
@pytest.mark.parametrize("may_whiten", [False, True])
@pytest.mark.parametrize(("separation", "offset", "coef"), [(1e-6, 1.7e9, 1), (1e-9, 1e6, 1), (1e-10, 0, 1e5)])
def test_large_offset_or_coefficient_does_not_mask_ill_conditioning(separation, offset, coef, may_whiten, set_limits):
    if may_whiten:
        set_limits(max_whitened_columns=ResourceLimits.max_whitened_columns)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 600 if may_whiten else 60))
    difference, noise = rng.normal(size=(2, 20_000))
    X[:, 1] = X[:, 0] + separation * difference
    expected_mse = torch_gd.fit(np.c_[X[:, 0], X[:, 1] - X[:, 0], X[:, 2:]], difference + noise).mse
    result = torch_gd.fit(X, coef * X[:, 2] + difference + noise + offset)
    assert result.converged
    assert result.mse == pytest.approx(expected_mse, rel=1e-6)


def test_collinear_pair_among_uncorrelated_columns_triggers_whitening(set_limits):
    set_limits(max_whitened_columns=ResourceLimits.max_whitened_columns)
    X, y = make_data(np.float32, 20_000, 600)
    assert "conjugate" in torch_gd.fit(X, y).solver
    assert torch_gd.fit(X, 0 * y + 3).converged
    X[:, 1] = X[:, 0] + np.float32(273.15)
    with pytest.warns(torch_gd.Notice, match="'x1', 'x2' depend on each other"):
        assert abs(torch_gd.fit(X, y).theta[1:]).max() < 1


@pytest.mark.parametrize("noise", [1.0, 1e-6, 0.0])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_full_one_hot_encoding_keeps_coefficients_small(convert, noise):
    rng = np.random.default_rng(0)
    X = np.concatenate([np.eye(count)[rng.integers(count, size=12_000)] for count in (70, 20, 3)], axis=1)
    result = torch_gd.fit(convert(X), X @ rng.normal(size=93) + 1e4 + noise * rng.normal(size=len(X)))
    assert "conjugate" in result.solver
    assert result.converged
    assert abs(result.theta[1:]).max() < 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("l2", "needs_probe"), [(1e-3, False), (1e-9, True)])
def test_strong_l2_replaces_eigenvalue_probe(dtype, l2, needs_probe, set_limits, monkeypatch):
    set_limits(max_whitened_columns=0)
    X, y = make_data(dtype)
    X = X / X.std(0)
    X[:, 1] = X[:, 0] + X[:, 1] / 100
    probes, original_create = [], EigenvalueProbe.create
    monkeypatch.setattr(EigenvalueProbe, "create", lambda mask: probes.append(mask) or original_create(mask))
    result = torch_gd.fit(X, y, loss="half_mse", l2=l2)
    X, y = X - X.mean(0, np.float64), y - y.mean(dtype=np.float64)
    coef = np.linalg.solve(X.T @ X / len(X) + l2 * np.eye(X.shape[1]), X.T @ y / len(X))
    assert result.converged
    assert bool(probes) == needs_probe
    assert result.loss == pytest.approx((np.mean((X @ coef - y) ** 2) + l2 * coef @ coef) / 2, rel=1e-9)


def test_exact_fit_of_wide_data_is_reported_as_converged(set_limits):
    set_limits(max_whitened_columns=0)
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(10 + 2 * seed, 80)), rng.normal(size=10 + 2 * seed)
        result = torch_gd.fit(X, y)
        assert result.converged, seed
        assert result.mse < 1e-25
