"""Unpenalized least squares on dense data, versus scikit-learn, JAX, NumPy and a PyTorch training loop."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, Ridge

import torch_gd
from benchmarks import peers
from benchmarks.comparison import compare_with_baselines, print_comparison_header
from benchmarks.timing import RNG, compute_mse, format_duration, format_shape, make_data, measure_time, print_row

LARGE_SHAPES = [(2_000_000, 10), (1_000_000, 100), (100_000, 1000)]
STOCHASTIC_TOLERANCE = 0.03  # of the loss, between two runs with different row orders


def benchmark_stochastic() -> None:
    print_comparison_header()
    for n_samples, n_features in [(10_000, 20), *LARGE_SHAPES]:
        X, y = make_data(n_samples, n_features)
        lr = 0.02 / n_features
        options = {"loss": "half_mse", "epochs": 5, "method": "sgd", "lr": lr}
        baselines: dict[str, Callable[[], Any]] = {
            "`SGDRegressor`": partial(peers.fit_sgd_regressor, X, y, lr, 5),
            "JAX scan": peers.make_jax_scan(X, y, 1, lr, 5),
        }
        _compare_mse("SGD, 5 epochs", X, y, options, baselines, STOCHASTIC_TOLERANCE)
        if X.shape not in LARGE_SHAPES:
            continue
        for batch_size in (32, 1024):
            batch_lr = min(0.05, lr * batch_size)
            options |= {"method": "minibatch", "batch_size": batch_size, "lr": batch_lr}
            baselines = {"JAX scan": peers.make_jax_scan(X, y, batch_size, batch_lr, 5)}
            _compare_mse(f"mini-batch of {batch_size}, 5 epochs", X, y, options, baselines, STOCHASTIC_TOLERANCE)


def benchmark_batch() -> None:
    print_comparison_header()
    for data_shape, epochs, name, fit_baseline in [
        (LARGE_SHAPES[1], 500, "NumPy loop on XᵀX", peers.fit_numpy_gram),
        (LARGE_SHAPES[2], 10, "NumPy loop", peers.fit_numpy_batch),
    ]:
        X, y = make_data(*data_shape)
        options = {"loss": "half_mse", "lr": 0.1, "epochs": epochs}
        _compare_mse(f"batch, {epochs} epochs", X, y, options, {name: partial(fit_baseline, X, y, 0.1, epochs)}, 1e-4)


def benchmark_default_fit() -> None:
    print_comparison_header()
    X, y = make_data(*LARGE_SHAPES[1], np.float64, correlated=True)
    baselines = {
        "NumPy's normal equations": partial(peers.solve_normal_equations, X, y),
        "`Ridge`, cholesky": partial(peers.fit_estimator, Ridge(0, solver="cholesky"), X, y),
    }
    _compare_mse("default fit, correlated float64", X, y, {}, baselines, 1e-9)
    X, y = make_data(30_000, 12_000)
    # The other baselines form XᵀX, which takes many times longer at this shape.
    baselines = {"`Ridge`, lsqr": partial(peers.fit_estimator, Ridge(0, solver="lsqr", tol=1e-6), X, y)}
    _compare_mse("default fit", X, y, {}, baselines, 1e-9)

    l2 = 1e-2
    model = Ridge(l2 * len(X), solver="lsqr", tol=1e-6)
    compare_with_baselines(
        f"ridge, {format_shape(*X.shape)}",
        partial(torch_gd.fit, X, y, loss="half_mse", l2=l2),
        {"`Ridge`, lsqr": partial(peers.fit_estimator, model, X, y)},
        lambda theta: compute_mse(theta, X, y) + l2 * theta[1:] @ theta[1:],
        1e-9,
    )

    X, y = make_data(100, 5, np.float64)
    fit_baseline = partial(peers.fit_estimator, LinearRegression(), X, y)
    compare_with_baselines(
        "default fit, 100 × 5",
        partial(torch_gd.fit, X, y),
        {"`LinearRegression`": fit_baseline},
        partial(compute_mse, X=X, y=y),
        1e-9,
    )


def benchmark_autograd() -> None:
    print_comparison_header()
    X, y = make_data(100_000, 20)
    options: dict[str, Any] = {"method": "minibatch", "engine": "autograd", "loss": "half_mse", "epochs": 2}
    for batch_size in (256, 32):
        lr = batch_size * 5e-4
        options |= {"batch_size": batch_size, "lr": lr}
        baselines = {"`DataLoader` loop": partial(peers.fit_torch_loop, X, y, batch_size, lr, 2)}
        _compare_mse(f"autograd, batches of {batch_size}, 2 epochs", X, y, options, baselines, STOCHASTIC_TOLERANCE)


def benchmark_noisy_line() -> None:
    print_comparison_header()
    x = RNG.uniform(0, 2, 100)
    y = 4 + 3 * x + RNG.normal(size=100)
    fit = partial(torch_gd.fit, x, y, loss="half_mse")
    fit_with_schedule = partial(fit, lr={"schedule": "inverse_time", "t0": 10, "t1": 20}, epochs=100)
    seconds, results = measure_time(
        lambda: [
            fit(lr=0.1, epochs=500),
            fit_with_schedule(method="sgd", sampling="replacement", init=[2, 0]),
            fit_with_schedule(method="minibatch", batch_size=4, init=[0, 2]),
        ]
    )
    baseline_seconds, thetas = measure_time(partial(peers.fit_numpy_noisy_line, x, y))
    for result, theta in zip(results, thetas, strict=True):
        baseline_mse = compute_mse(theta, x[:, None], y)
        if abs(result.mse / baseline_mse - 1) > 0.1:
            raise SystemExit(f"method={result.options.method} has mse={result.mse}; the NumPy loop has {baseline_mse}.")
    ratio = f"{baseline_seconds / seconds:.1f}×"
    print_row(
        "the noisy line's three runs", format_duration(seconds), "NumPy loops", format_duration(baseline_seconds), ratio
    )


def _compare_mse(
    name: str, X: Any, y: Any, options: dict[str, Any], baselines: Mapping[str, Callable[[], Any]], tolerance: float
) -> None:
    fit = partial(torch_gd.fit, X, y, **options)
    compare_with_baselines(
        f"{name}, {format_shape(*X.shape)}", fit, baselines, partial(compute_mse, X=X, y=y), tolerance
    )
