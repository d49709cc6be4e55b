"""Random data, timers, and Markdown output."""

import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

RNG = np.random.default_rng()
MAX_CALLS = 200


def make_data(n_samples: int, n_features: int, dtype: Any = np.float32, correlated: bool = False) -> tuple[Any, Any]:
    """Return X and y. `correlated` columns are also shifted, and their scales span a factor of 100."""
    X = RNG.standard_normal((n_samples, n_features), dtype)
    if correlated:
        correlate_columns(X)
    y = 1 + X @ (RNG.standard_normal(n_features, dtype) / n_features**0.5) + RNG.standard_normal(n_samples, dtype)
    if correlated:
        X *= np.geomspace(0.1, 10, n_features)
        X += 3
    return X, y


def correlate_columns(X: Any) -> None:
    """Give adjacent standard normal columns a correlation of 0.9, in place."""
    for column in range(1, X.shape[1]):
        X[:, column] = 0.9 * X[:, column - 1] + 0.19**0.5 * X[:, column]


def measure_time(call: Callable[[], Any], budget: float = 2.0) -> tuple[float, Any]:
    """Return the minimum time of the warm calls within about `budget` seconds, and the last return value."""
    times: list[float] = []
    time.sleep(0.2)  # the previous library's threads are still spin-waiting
    while len(times) < 3 or (sum(times[1:]) < budget and len(times) < MAX_CALLS):
        start_time = time.perf_counter()
        value = call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
        if times[-1] > (5 if len(times) > 1 else 30):  # the warm-up cost is negligible for such a long call
            break
    return min(times[1:] or times), value


def time_interleaved(calls: Sequence[Callable[[], Any]], budget: float, rounds: int = 3) -> list[float]:
    """Return the minimum time of each call. They alternate, so that background load affects them equally."""
    return np.min([[measure_time(call, budget / rounds)[0] for call in calls] for _ in range(rounds)], 0).tolist()


def measure_peak_bytes(call: Callable[[], Any]) -> int:
    """Return the peak memory that `call` allocates. It traces NumPy, which allocates the large CPU arrays."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compute_mse(theta: Any, X: Any, y: Any) -> float:
    """Return the MSE in float64, without a float64 copy of all of X."""
    theta = np.asarray(theta, np.float64)
    chunks = (slice(start, start + 4096) for start in range(0, len(X), 4096))
    return float(sum(((X[chunk] @ theta[1:] + theta[0] - y[chunk]) ** 2).sum() for chunk in chunks) / len(X))


def format_shape(n_samples: int, n_features: int) -> str:
    """Format a matrix shape, such as "1M × 100"."""
    rows = f"{n_samples / 1e6:g}M" if n_samples >= 1e6 else f"{n_samples / 1e3:g}k"
    columns = f"{n_features / 1e3:g}k" if n_features >= 2e4 else f"{n_features:,}"
    return f"{rows} × {columns}"


def format_duration(seconds: float) -> str:
    """Format a time with three significant digits."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_header(*titles: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: str) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(cells) + " |", flush=True)
