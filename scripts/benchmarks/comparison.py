"""Times torch_gd and the baselines on the same data, and checks that they reach the same loss."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.timing import format_duration, measure_time, print_header, print_row


def print_comparison_header() -> None:
    print_header("work", "torch_gd", "peer", "its time", "ratio")


def compare_with_baselines(
    case_name: str,
    fit: Callable[[], Any],
    baselines: Mapping[str, Callable[[], Any]],
    compute_loss: Callable[[Any], float],
    tolerance: float,
) -> None:
    """Print a row for each baseline. One whose loss is higher by more than the relative `tolerance` gets no ratio.

    Raises:
        SystemExit: if a baseline's loss is lower by more than `tolerance`.
    """
    seconds, result = measure_time(fit)
    loss = compute_loss(result.theta.double().numpy())
    for name, baseline in baselines.items():
        baseline_seconds, theta = measure_time(baseline)
        difference = compute_loss(np.asarray(theta, np.float64)) / loss - 1
        if difference < -tolerance:
            raise SystemExit(
                f"{case_name}: the loss of {name} is lower than torch_gd's by {-difference:.1e} (relative)."
            )
        ratio = f"{baseline_seconds / seconds:.1f}×" if difference <= tolerance else f"peer is {difference:.0e} short"
        print_row(case_name, format_duration(seconds), name, format_duration(baseline_seconds), ratio)
