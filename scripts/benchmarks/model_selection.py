"""Cross-validation versus scikit-learn, at an equal or lower test loss, and its cost by the number of targets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import QuantileRegressor, RidgeCV
from sklearn.metrics import make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV

import torch_gd
from benchmarks.timing import (
    correlate_columns,
    format_duration,
    measure_peak_bytes,
    measure_time,
    print_header,
    print_row,
)

TEST_ROWS = 5000
RIDGE_ALPHAS = np.logspace(-1, 6, 20)
QUANTILE_ALPHAS = np.logspace(-4, 0, 20)
MAX_LOSS_EXCESS = 0.01  # relative; the folds differ, so the selected models do too


def benchmark_model_selection() -> None:
    print_header("work", "torch_gd", "peer", "its time", "ratio", "test loss", "its test loss")
    for shape, dtype in (((20_000, 512, 1000), np.float32), ((200, 5000, 1), np.float64)):
        compare_ridge(*shape, dtype)
    for n_samples, n_features in ((200, 5), (1000, 10)):
        compare_quantile(n_samples, n_features)
    print_header('`l2="cv"`, 20k × 512, float32', "time", "peak memory")
    for n_targets in (100, 1000):
        measure_cost(20_000, 512, n_targets)


def compare_ridge(n_samples: int, n_features: int, n_targets: int, dtype: Any) -> None:
    X, Y, X_test, Y_test = make_split_data(n_samples, n_features, n_targets, dtype)
    has_several = n_targets > 1
    targets = f", {n_targets:,} targets" if has_several else ""
    print_comparison(
        f'`l2="cv"`, {n_samples:,} × {n_features:,}{targets}, {np.dtype(dtype)}',
        partial(torch_gd.fit, X, Y, l2="cv"),
        "`RidgeCV(alpha_per_target=True)`" if has_several else "`RidgeCV`",
        partial(RidgeCV(RIDGE_ALPHAS, alpha_per_target=has_several).fit, X, Y),
        lambda model: float(np.mean((np.asarray(model.predict(X_test), np.float64) - Y_test) ** 2)),
    )


def compare_quantile(n_samples: int, n_features: int) -> None:
    X, y, X_test, y_test = make_split_data(n_samples, n_features, 1, np.float64)
    scorer = make_scorer(mean_pinball_loss, greater_is_better=False)
    print_comparison(
        f'the median, `l1="cv"`, {n_samples:,} × {n_features}',
        partial(torch_gd.fit, X, y, loss="quantile", l1="cv"),
        "`GridSearchCV(QuantileRegressor)`",
        partial(GridSearchCV(QuantileRegressor(), {"alpha": QUANTILE_ALPHAS}, scoring=scorer).fit, X, y),
        lambda model: float(mean_pinball_loss(y_test, np.asarray(model.predict(X_test)))),
    )


def measure_cost(n_samples: int, n_features: int, n_targets: int) -> None:
    """Print the time, and the peak of the Python and NumPy allocations beyond the data."""
    X, Y, _, _ = make_split_data(n_samples, n_features, n_targets, np.float32)
    fit = partial(torch_gd.fit, X, Y, l2="cv")
    seconds, _ = measure_time(fit)
    peak_bytes = measure_peak_bytes(fit)
    print_row(f"{n_targets:,} targets", format_duration(seconds), f"{peak_bytes / 1e6:.0f} MB")


def print_comparison(
    case_name: str, fit: Callable[[], Any], peer_name: str, fit_peer: Callable[[], Any], score: Callable[[Any], float]
) -> None:
    """Print one row. It has no ratio if the peer's test loss is clearly lower."""
    (seconds, result), (peer_seconds, peer) = measure_time(fit), measure_time(fit_peer)
    loss, peer_loss = score(result), score(peer)
    ratio = f"{peer_seconds / seconds:.1f}×" if loss <= (1 + MAX_LOSS_EXCESS) * peer_loss else "peer's loss is lower"
    times = format_duration(seconds), peer_name, format_duration(peer_seconds)
    print_row(case_name, *times, ratio, f"{loss:.4f}", f"{peer_loss:.4f}")


def make_split_data(n_samples: int, n_features: int, n_targets: int, dtype: Any) -> tuple[Any, Any, Any, Any]:
    """Return X, y, and test rows of both. The columns are correlated, and the targets differ in signal strength."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_samples + TEST_ROWS, n_features), dtype)
    correlate_columns(X)
    coef = rng.standard_normal((n_features, n_targets)) / n_features**0.5 * np.geomspace(1, 0.1, n_targets)
    Y = X @ coef.astype(dtype) + rng.standard_normal((len(X), n_targets), dtype)
    y = Y if n_targets > 1 else Y[:, 0]
    return X[:n_samples], y[:n_samples], X[n_samples:], y[n_samples:]
