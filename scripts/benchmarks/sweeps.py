"""Eight learning rates in one `compare` call, versus eight `fit` calls."""

from functools import partial
from typing import Any

import numpy as np

import torch_gd
from benchmarks.timing import format_duration, format_shape, make_data, print_header, print_row, time_interleaved

CASES: list[tuple[str, int, int, dict[str, Any]]] = [
    ("SGD, 5 epochs", 1_000_000, 100, {"method": "sgd", "epochs": 5}),
    ("SGD, 5 epochs", 2_000_000, 10, {"method": "sgd", "epochs": 5}),
    ("mini-batches of 32, 5 epochs", 1_000_000, 100, {"method": "minibatch", "epochs": 5}),
    ("batch, 5 epochs", 1_000_000, 100, {"method": "batch", "epochs": 5}),
]


def benchmark_sweeps() -> None:
    """The last column is the maximum absolute difference between the θ histories of `fit` and `compare`."""
    print_header("8 learning rates, float32", "8 fits", "`compare`", "share", "θs differ by")
    for name, n_samples, n_features, options in CASES:
        X, y = make_data(n_samples, n_features)
        learning_rates = np.geomspace(0.001 / n_features, 0.1 / n_features, 8).tolist()
        fit_separately = partial(_fit_separately, X, y, learning_rates, options)
        compare = partial(torch_gd.compare, X, y, vary={"lr": learning_rates}, **options)
        difference = max(
            float((first.history.theta - second.history.theta).abs().max())
            for first, second in zip(fit_separately(), compare(), strict=True)
        )
        fit_seconds, compare_seconds = time_interleaved([fit_separately, compare], 6.0, rounds=2)
        print_row(
            f"{name}, {format_shape(n_samples, n_features)}",
            format_duration(fit_seconds),
            format_duration(compare_seconds),
            f"{compare_seconds / fit_seconds:.0%}",
            f"{difference:.1g}",
        )


def _fit_separately(X: Any, y: Any, learning_rates: list[float], options: dict[str, Any]) -> list[Any]:
    return [torch_gd.fit(X, y, lr=lr, **options) for lr in learning_rates]
