"""Convergence, early stopping on validation data, and divergence detection."""

import numpy as np
import pytest
import torch
from helpers.oracle import compute_exact_suboptimality, make_regression_data
from numpy.testing import assert_allclose

import torch_gd

LINE_X, LINE_Y = [1, 2, 3], [2, 4, 6]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_reported_excess_matches_exact_value(method, dtype):
    X, y = (values.astype(dtype) for values in make_regression_data(50))
    result = torch_gd.fit(X, y, method=method, lr=0.01, epochs=20)
    assert result.excess == pytest.approx(compute_exact_suboptimality(result.theta, X, y), rel=1e-6)
    assert not result.converged
    assert torch_gd.fit(X, y, lr=0.2, epochs=300).converged


def test_loss_plateau_is_not_reported_as_converged():
    area, price = [850, 1200, 1500, 1900, 2400], [182000, 251000, 298000, 385000, 469000]
    result = torch_gd.fit(area, price, loss="half_mse", lr=1e-7, epochs=10_000)
    assert result.r2 > 0.99
    assert not result.converged
    assert "Not converged" in result.summary()


def test_noise_free_data_converges():
    assert torch_gd.fit(LINE_X, LINE_Y, loss="half_sse", lr=0.1, epochs=1000).converged
    assert not torch_gd.fit(LINE_X, LINE_Y, loss="half_sse", lr=0.1, epochs=100).converged


@pytest.mark.parametrize("target_scale", [1e-9, 1, 1e9])
def test_run_stops_at_first_epoch_within_tol(target_scale, method, engine):
    X, y = make_regression_data(40)
    y = y * target_scale
    result = torch_gd.fit(X, y, method=method, engine=engine, lr=0.01, tol=0.01)
    assert result.converged
    assert result.epochs < 1000
    assert compute_exact_suboptimality(result.theta, X, y) < 0.01
    assert compute_exact_suboptimality(result.history.theta[-2], X, y) > 0.009
    assert torch.equal(result.theta, result.history.theta[-1])


@pytest.mark.parametrize("options", [{"method": "sgd"}, {"lr": 0.01, "tol": 1e-6}, {"loss": "huber"}])
def test_run_warns_at_epoch_limit(options):
    with pytest.warns(torch_gd.ConvergenceWarning, match="cap of 1"):
        assert not torch_gd.fit(*make_regression_data(), epochs=1, **options).converged


def test_validation_loss_excludes_penalty_and_does_not_affect_training(method, engine):
    X, y = map(torch.tensor, make_regression_data(40))
    X_val, y_val = 9 * X[30:], y[30:]
    options = {"method": method, "engine": engine, "l2": 0.1}
    result = torch_gd.fit(X[:30], y[:30], validation_data=(X_val, y_val), **options)
    thetas = result.history.theta
    assert_allclose(result.history.validation_loss, (thetas[:, :1] + thetas[:, 1:] @ X_val.T - y_val).square().mean(1))
    assert torch.equal(result.theta, torch_gd.fit(X[:30], y[:30], **options).theta)


def test_validation_fraction_rows_do_not_affect_theta():
    X, y = map(torch.tensor, make_regression_data(40))

    def fit_with_scaled_rows(row_indices, seed=0):
        scaled_X = X.clone()
        scaled_X[row_indices] *= 3
        options = {"lr": 0.1, "epochs": 3, "precondition": "standardize", "validation_fraction": 0.25}
        return torch_gd.fit(scaled_X, y, seed=seed, **options).theta.tolist()

    original_theta = fit_with_scaled_rows([])
    assert [fit_with_scaled_rows([index]) for index in range(40)].count(original_theta) == 10
    assert fit_with_scaled_rows([], seed=1) != original_theta


def test_early_stopping_returns_best_theta(method, engine):
    X, y = make_regression_data(60, 40, noise=8)
    options = {"lr": 0.004, "epochs": 5000, "validation_fraction": 0.3, "patience": 7}
    result = torch_gd.fit(X, y, method=method, engine=engine, **options)
    best_epoch = int(result.history.validation_loss.argmin())
    assert result.epochs == best_epoch + 7
    assert result.validation_loss == result.history.validation_loss[best_epoch]
    assert torch.equal(result.theta, result.history.theta[best_epoch])
    assert torch.equal(result.model.theta, result.theta)


@pytest.mark.parametrize(("lr", "epochs"), [(0.121, 100), (0.13, 3), (0.13, 10**9), (1e100, 100)])
def test_batch_divergence_error_reports_lr_limit(lr, epochs, engine):
    torch_gd.fit(LINE_X, LINE_Y, engine=engine, loss="half_sse", lr=0.12, epochs=100)
    with pytest.raises(torch_gd.DivergenceError, match=r"epoch 1\b.*0\.1202") as caught:
        torch_gd.fit(LINE_X, LINE_Y, engine=engine, loss="half_sse", lr=lr, epochs=epochs)
    assert caught.value.history.loss[0] == 28


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"dtype": "float32"}])
@pytest.mark.parametrize("n_features", [3, 600])
def test_suggested_lr_is_stable(options, n_features, method):
    X, y = make_regression_data(65, n_features)
    with pytest.raises(torch_gd.DivergenceError) as caught:
        torch_gd.fit(X * 100, y, method=method, lr=0.1, epochs=10**6, **options)
    assert caught.value.epoch < 5
    result = torch_gd.fit(X * 100, y, method=method, lr=caught.value.stable_lr, epochs=300, **options)
    assert result.loss < result.history.loss[0]


def test_large_finite_loss_raises_divergence_error():
    with pytest.raises(torch_gd.DivergenceError, match=r"rose to \d"):
        torch_gd.fit(LINE_X, LINE_Y, method="sgd", loss="half_sse", lr=0.7, epochs=6, sampling="sequential")


def test_transient_overshoot_is_not_divergence(engine):
    schedule = {"schedule": "inverse_time", "t0": 12, "t1": 18}
    result = torch_gd.fit(LINE_X, LINE_Y, engine=engine, loss="half_sse", lr=schedule, epochs=500)
    assert result.history.loss.max() > 1e14
    assert result.loss < 1e-3


def test_gradient_noise_at_optimum_is_not_divergence():
    X, y = make_regression_data(100)
    result = torch_gd.fit(X, y, method="sgd", lr=0.1, init=torch_gd.normal_equation(X, y))
    assert result.loss > result.history.loss[0]


@pytest.mark.parametrize("options", [{}, {"momentum": 0.6}, {"momentum": 0.6, "nesterov": True}, {"l2": 5.0}], ids=str)
@pytest.mark.parametrize("n_features", [3, 600], ids=["exact", "power iteration"])
def test_reported_lr_limit_is_stability_boundary(options, n_features, engine):
    X, y = make_regression_data(65, n_features)
    X[:, 0] *= 1 + (n_features / 40) ** 0.5  # a small gap between the two largest eigenvalues
    with pytest.raises(torch_gd.DivergenceError) as caught:
        torch_gd.fit(X, y, lr=100, engine=engine, **options)
    lr_limit = float(str(caught.value).split("Rates below ")[1].split()[0])
    stable_losses = torch_gd.fit(X, y, lr=0.98 * lr_limit, epochs=600, **options).history.loss
    assert stable_losses[-1] < stable_losses[0]
    with pytest.raises(torch_gd.DivergenceError):
        torch_gd.fit(X, y, lr=1.02 * lr_limit, epochs=600, **options)

    Z = np.c_[np.ones(65), X]
    momentum = options.get("momentum", 0)
    max_eigenvalue = np.linalg.eigvalsh(2 * Z.T @ Z / 65 + np.diag([0] + [options.get("l2", 0)] * n_features))[-1]
    expected_limit = 2 * (1 + momentum) / (1 + 2 * momentum * ("nesterov" in options)) / max_eigenvalue
    assert lr_limit == pytest.approx(expected_limit, rel=2e-3)


def test_momentum_lowers_suggested_sgd_lr():
    def get_suggested_lr(momentum):
        with pytest.raises(torch_gd.DivergenceError) as caught:
            torch_gd.fit(*make_regression_data(), method="sgd", lr=100, momentum=momentum)
        return caught.value.stable_lr

    assert get_suggested_lr(0.9) == pytest.approx(get_suggested_lr(0) / 10, rel=0.1)


@pytest.mark.parametrize("seed", [2, 8, 9])
def test_excess_is_not_understated_after_early_stopping(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 4))
    y = X[:, 0] + rng.standard_t(2, 60)
    optimal_loss = torch_gd.fit(X, y, loss="huber", validation_fraction=0.2).loss
    result = torch_gd.fit(X, y, loss="huber", validation_fraction=0.2, patience=1)
    assert result.excess >= result.loss / optimal_loss - 1 - 1e-12
