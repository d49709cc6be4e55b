"""The cost of TensorBoard events with validation metrics, and of a run directory, in large runs."""

import tempfile
from functools import partial
from typing import Any

import torch_gd
from benchmarks.timing import format_duration, format_shape, make_data, print_header, print_row, time_interleaved

CASES: list[tuple[str, dict[str, Any]]] = [
    ("SGD, 50 epochs", {"method": "sgd", "lr": 1e-4, "epochs": 50}),
    ("logistic SGD, 50 epochs", {"loss": "logistic", "method": "sgd", "lr": 1e-4, "epochs": 50}),
    ("Huber batch descent, 200 epochs", {"loss": "huber", "lr": 0.1, "epochs": 200}),
    ("logistic, default solver", {"loss": "logistic"}),
]


def benchmark_logging_overhead(n_samples: int = 1_000_000, n_features: int = 100) -> None:
    """Every run holds out 20% of the rows, and draws no plots."""
    print_header(f"work, {format_shape(n_samples, n_features)}", "alone", "with TensorBoard", "with a run directory")
    X, y = make_data(n_samples, n_features)
    for name, options in CASES:
        target = y > 1 if options.get("loss") == "logistic" else y
        fit = partial(torch_gd.fit, X, target, validation_fraction=0.2, plots=False, **options)
        calls: list[Any] = [
            fit,
            *(partial(_fit_into_directory, fit, argument) for argument in ("tensorboard", "output_directory")),
        ]
        base_seconds, *times = time_interleaved(calls, 6.0, rounds=4)
        cells = [f"{format_duration(seconds)} ({seconds / base_seconds - 1:+.1%})" for seconds in times]
        print_row(name, format_duration(base_seconds), *cells)


def _fit_into_directory(fit: Any, argument: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        fit(**{argument: directory})
