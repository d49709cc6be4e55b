"""Logistic, Poisson and softmax regression, versus the solvers of scikit-learn and glum at their default tolerances."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor, SGDClassifier

import torch_gd
from benchmarks.timing import (
    RNG,
    correlate_columns,
    format_duration,
    format_shape,
    measure_peak_bytes,
    measure_time,
    print_header,
    print_row,
)
from torch_gd.model.losses import Logistic, Poisson, Softmax

MAX_ITERATIONS = 10_000


def benchmark_glm() -> None:
    from glum import GeneralizedLinearRegressor

    print_header("work", "torch_gd", "memory added", "peer", "its time", "its excess", "ratio")
    X, z = _draw_features(500_000, 100, 1, np.float64)
    l2 = 1 / len(X)  # scikit-learn's C=1
    y = (RNG.random(len(X)) < expit(2 * z[:, 0])).astype(np.float64)
    peers = {
        solver: LogisticRegression(solver=solver, max_iter=MAX_ITERATIONS) for solver in ("newton-cholesky", "lbfgs")
    }
    peers["glum"] = GeneralizedLinearRegressor(family="binomial", alpha=l2, l1_ratio=0)
    _compare_with_peers("logistic, float64", X, y, Logistic(), {"loss": "logistic", "l2": l2}, peers)

    y = RNG.poisson(np.exp(1 + z[:, 0] / 2)).astype(np.float64)
    peers = {s: PoissonRegressor(alpha=l2, solver=s, max_iter=MAX_ITERATIONS) for s in ("newton-cholesky", "lbfgs")}
    peers["glum"] = GeneralizedLinearRegressor(family="poisson", alpha=l2, l1_ratio=0)
    _compare_with_peers("Poisson, float64", X, y, Poisson(), {"loss": "poisson", "l2": l2}, peers)

    X, z = _draw_features(50_000, 384, 20, np.float32)
    y = np.argmax(2 * z + RNG.gumbel(size=z.shape), 1)
    peers = {solver: LogisticRegression(solver=solver, max_iter=MAX_ITERATIONS) for solver in ("newton-cg", "lbfgs")}
    _compare_with_peers("softmax, 20 classes", X, y, Softmax(20), {"loss": "softmax", "l2": 1 / len(X)}, peers)

    X = RNG.standard_normal((1_000_000, 100), np.float32)
    y = (RNG.random(len(X)) < expit(X @ RNG.standard_normal(100, np.float32) / 5)).astype(np.float32)
    peer = SGDClassifier("log_loss", penalty=None, learning_rate="constant", eta0=1e-3, max_iter=5, tol=None)
    options = {"loss": "logistic", "method": "sgd", "lr": 1e-3, "epochs": 5}
    _compare_with_peers("logistic SGD, 5 epochs", X, y, Logistic(), options, {"`SGDClassifier`": peer})


def _draw_features(n_samples: int, n_features: int, n_outputs: int, dtype: Any) -> tuple[Any, Any]:
    """Return correlated columns, and linear predictors of variance 1."""
    X = RNG.standard_normal((n_samples, n_features), dtype)
    correlate_columns(X)
    z = X @ RNG.standard_normal((n_features, n_outputs), dtype)
    return X, z / z.std(0)


def _compare_with_peers(name: str, X: Any, y: Any, loss: Any, options: dict[str, Any], peers: dict[str, Any]) -> None:
    """Print a row per peer. Its excess is its objective over torch_gd's, minus 1."""

    def compute_objective(theta: Any) -> float:
        z = torch.tensor(X @ theta[1:] + theta[0])
        return float(loss(z, torch.tensor(y, dtype=z.dtype)) + options.get("l2", 0) * (theta[1:] ** 2).sum() / 2)

    fit = partial(torch_gd.fit, X, y, **options)
    seconds, result = measure_time(fit)
    objective, memory = compute_objective(result.theta.double().numpy()), measure_peak_bytes(fit) / X.nbytes
    for peer_name, peer in peers.items():
        with warnings.catch_warnings(action="ignore"):
            peer_seconds, _ = measure_time(partial(peer.fit, X, y))
        theta = np.c_[np.atleast_1d(peer.intercept_), np.atleast_2d(peer.coef_)].T.squeeze().astype(np.float64)
        print_row(
            f"{name}, {format_shape(*X.shape)}",
            format_duration(seconds),
            f"{memory:.1%} of X",
            peer_name,
            format_duration(peer_seconds),
            f"{compute_objective(theta) / objective - 1:.0e}",
            f"{peer_seconds / seconds:.1f}×",
        )
