"""Batch solvers with lr="auto" on singular, ill-conditioned and degenerate problems."""

import numpy as np
import pytest
from helpers.high_precision import compute_suboptimality
from scipy import sparse

import torch_gd
from torch_gd.solvers import lasso
from torch_gd.solvers.conjugate_gradient import ConjugateGradient


@pytest.fixture
def disable_whitening(set_limits):
    """Select conjugate gradient for a small design, as for one that is too wide to whiten."""
    set_limits(max_whitened_columns=0)


def make_nested_design(seed, row_count=6000, level_count=60):
    """Return three one-hot encoded columns with nested levels, and the prices by which the rows are sorted."""
    rng = np.random.default_rng(seed)
    building = rng.integers(0, level_count, row_count)
    block = rng.integers(0, level_count // 2, level_count)[building]
    station = (block // 3 + (rng.random(row_count) < 0.2)) % (level_count // 6)
    X = np.concatenate([codes[:, None] == np.unique(codes) for codes in (building, block, station)], axis=1)
    y = np.round(4e7 * rng.lognormal(0, 0.4, level_count)[building] + 4e6 * rng.normal(size=row_count), -6)
    order = np.argsort(y, kind="stable")
    return X[order].astype(np.float64), y[order]


def compute_optimal_mse(X, y):
    design = np.c_[np.ones(len(X)), X]
    return np.mean((design @ np.linalg.lstsq(design, y, rcond=1e-12)[0] - y) ** 2, axis=0)


def make_count_data(seed, row_count=263):
    """Return 16 unscaled, correlated count columns (season and career totals) and a salary."""
    rng = np.random.default_rng(seed)
    attempts, years = rng.integers(20, 690, row_count), rng.integers(1, 22, row_count)
    rates = [0.26, 0.028, 0.135, 0.125, 0.1] * rng.lognormal(0, [0.1, 0.6, 0.2, 0.3, 0.35], (row_count, 5))
    earlier_attempts = np.round((years - 1) * rng.uniform(150, 600, row_count))
    season = rng.poisson(attempts[:, None] * rates)
    career = season + rng.poisson(earlier_attempts[:, None] * rates)
    other = rng.poisson(rng.lognormal([5, 4, 2], 0.8, (row_count, 3)))
    X = np.c_[attempts, season, years, attempts + earlier_attempts, career, other]
    return X, np.round((60 + 2 * season[:, 0] + 0.6 * career[:, 2]) * rng.lognormal(0, 0.45, row_count))


def make_price_data(seed, row_count):
    rng = np.random.default_rng(seed)
    area, year = rng.uniform(500, 4000, row_count), rng.integers(1950, 2020, row_count)
    X = np.c_[area, year, 0.3 * area + 50 * rng.normal(size=row_count), np.eye(4)[rng.integers(0, 4, row_count)]]
    return X, 200 * area + 500 * year + 8e4 * rng.normal(size=row_count)


@pytest.mark.usefixtures("disable_whitening")
@pytest.mark.parametrize("seed", range(6))
def test_conjugate_gradient_terminates_on_singular_system(seed):
    X, y = make_nested_design(seed)
    y = np.c_[y, np.log(y)] if seed % 2 else y
    result = torch_gd.fit(sparse.csr_array(X), y, epochs=500)
    theta = result.theta.numpy()
    assert "conjugate gradient" in result.solver
    assert result.converged
    assert (abs(theta) < 2 * y.max(0)).all()
    assert np.mean((theta[0] + X @ theta[1:] - y) ** 2, axis=0) == pytest.approx(compute_optimal_mse(X, y), rel=1e-12)


@pytest.mark.usefixtures("disable_whitening")
@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")  # the optimum is reached, but not always certified
@pytest.mark.parametrize("separation", [1e-6, 1e-7, 1e-8])
def test_conjugate_gradient_keeps_low_curvature_direction_of_singular_system(separation):
    X, y = make_nested_design(0)
    column, difference = np.random.default_rng(1).normal(size=(2, len(y)))
    y = y + 1e5 * difference
    result = torch_gd.fit(sparse.csr_array(np.c_[X, column, column + separation * difference]), y)
    assert result.mse == pytest.approx(compute_optimal_mse(np.c_[X, column, difference], y), rel=1e-9)


@pytest.mark.usefixtures("disable_whitening")
@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")
@pytest.mark.parametrize("stops_at_epoch_limit", [False, True])
def test_conjugate_gradient_restores_best_iterate_after_divergence(monkeypatch, stops_at_epoch_limit):
    original_step, corrupted_epochs = ConjugateGradient.step, []

    def take_corrupted_step(solver, state, context):
        if np.isfinite(state.restart_gradient_norm).all():
            solver.engine.step(np.full(solver.engine.theta.shape, 1e9), 1.0)
            corrupted_epochs.append(state.epoch + 1)
        return original_step(solver, state, context)

    monkeypatch.setattr(ConjugateGradient, "step", take_corrupted_step)
    X, y = make_nested_design(0)
    result = torch_gd.fit(sparse.csr_array(X), y)
    assert corrupted_epochs
    if stops_at_epoch_limit:
        result = torch_gd.fit(sparse.csr_array(X), y, epochs=corrupted_epochs[0])
    theta = result.theta.numpy()
    assert np.mean((theta[0] + X @ theta[1:] - y) ** 2) == pytest.approx(compute_optimal_mse(X, y), rel=1e-9)


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning", "ignore::torch_gd.Notice")
@pytest.mark.parametrize("l1", [0, 1e-3])
@pytest.mark.parametrize("epochs", [1, 3, 10])
def test_fit_from_optimum_returns_no_worse_iterate(epochs, l1):
    X, y = make_price_data(0, 100)
    options = {"loss": "quantile", "quantile": 0.9, "l1": l1}
    optimum = torch_gd.fit(X, y, **options)
    result = torch_gd.fit(X, y, init=optimum.theta.tolist(), epochs=epochs, **options)
    theta = result.theta.numpy()
    residual = y - theta[0] - X @ theta[1:]
    actual_loss = np.maximum(0.9 * residual, -0.1 * residual).mean() + l1 * abs(theta[1:]).sum()
    assert actual_loss == pytest.approx(result.loss, rel=1e-11)
    assert actual_loss <= optimum.loss * (1 + 1e-11)


@pytest.mark.parametrize(("row_count", "l1"), [(263, 1.0), (263, 1e-3), (100, 1.0), (100, 0.01)])
def test_polynomial_lasso_converges_on_correlated_counts(monkeypatch, row_count, l1):
    original_solve, calls = lasso._solve_on_support, []
    monkeypatch.setattr(lasso, "_solve_on_support", lambda *args: calls.append(original_solve(*args)))
    X, y = make_count_data(0, row_count)
    result = torch_gd.fit(X, y, degree=2, l1=l1, epochs=20)
    assert result.converged
    assert len(calls) < lasso.MAX_ROUNDS

    # The Karush-Kuhn-Tucker conditions, relative to the largest gradient that each term can have.
    terms = np.c_[X, np.stack([X[:, i] * X[:, j] for i in range(16) for j in range(i, 16)], axis=1)]
    theta = result.theta.numpy()
    gradient = 2 * (terms - terms.mean(0)).T @ (theta[0] + terms @ theta[1:] - y) / row_count
    violation = np.where(theta[1:] == 0, abs(gradient) - l1, abs(gradient + l1 * np.sign(theta[1:])))
    assert (violation < 1e-11 * terms.std(0) * y.std()).all()


@pytest.mark.parametrize("price_scale", [1, 100])
@pytest.mark.parametrize("seed", range(4))
def test_huber_lasso_converges_on_prices(seed, price_scale):
    X, y = make_price_data(seed, 300)
    assert torch_gd.fit(X, price_scale * y, loss="huber", l1=1e-3).converged


@pytest.mark.parametrize(("price_scale", "l2"), [(1, 0), (100, 1e-9), (1e4, 1e-6)])
def test_huber_lasso_matches_high_precision_optimum(price_scale, l2):
    X, y = make_price_data(0, 30)
    options = {"loss": "huber", "l1": 1e-3, "l2": l2, "sample_weight": 1.0 + np.arange(30) % 3}
    result = torch_gd.fit(sparse.csr_array(X), price_scale * y, **options)
    assert result.converged
    assert compute_suboptimality(result.theta.numpy(), X, price_scale * y, **options) < 1e-9


@pytest.mark.parametrize("loss", ["mse", "huber", "quantile"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("constant", [0, 1, 0.1, -1e6 / 3])
def test_lasso_converges_on_constant_target(constant, dtype, loss):
    X = np.random.default_rng(0).normal(size=(300, 4)).astype(dtype)
    y = np.full(300, constant, dtype)
    result = torch_gd.fit(X, y, loss=loss, l1=0.1)
    assert result.converged
    assert result.theta.tolist() == pytest.approx([float(y[0]), 0, 0, 0, 0], rel=1e-15, abs=0)
