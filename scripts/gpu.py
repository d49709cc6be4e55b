"""Check and benchmark torch_gd on a GPU, and print the table for docs/gpu.md.

    python scripts/gpu.py [CASE ...] [--minutes 8]

The most important cases run first. Each runs in a subprocess, so that a CUDA error ends only that case. The Python
environment needs a CUDA build of torch and `pip install -e ".[test,bench]"`.
BENCHMARK_ROWS replaces the 50M rows of the main shape, and scales the other shapes in proportion.
BENCHMARK_DEVICE=cpu runs this script without a GPU.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from benchmarks import gpu_checks, gpu_table
from benchmarks.gpu import (
    RIDGE_SHAPE,
    SHAPES,
    SOFTMAX_SHAPE,
    benchmark_autograd,
    benchmark_jax,
    benchmark_passes,
    benchmark_ridge_cv,
    benchmark_softmax,
    benchmark_steps,
)

ROOT = Path(__file__).resolve().parent.parent
CASE_TIMEOUT_FRACTION = 0.4  # of the total timeout, so that a case that hangs leaves time for the others

CASES: dict[str, Callable[[], None]] = {
    "agreement": gpu_checks.check_agreement,
    "passes": partial(benchmark_passes, *SHAPES["main"]),
    "steps": partial(benchmark_steps, *SHAPES["main"]),
    "random": gpu_checks.check_random_numbers,
    "glm": gpu_checks.check_glm_agreement,
    "softmax": partial(benchmark_softmax, *SOFTMAX_SHAPE),
    "ridge_cv": partial(benchmark_ridge_cv, *RIDGE_SHAPE),
    "autograd": partial(benchmark_autograd, *SHAPES["main"]),
    "configs": gpu_checks.check_configs,
    "jax": partial(benchmark_jax, *SHAPES["main"]),
    "passes_tall": partial(benchmark_passes, *SHAPES["tall"]),
    "passes_wide": partial(benchmark_passes, *SHAPES["wide"]),
    "steps_tall": partial(benchmark_steps, *SHAPES["tall"]),
    "steps_wide": partial(benchmark_steps, *SHAPES["wide"]),
    "tests": gpu_checks.run_cuda_tests,
    "jax_tall": partial(benchmark_jax, *SHAPES["tall"]),
    "jax_wide": partial(benchmark_jax, *SHAPES["wide"]),
}


def run_case(case: str, timeout: float) -> str | None:
    """Run `case` in a subprocess, which prints its table rows. Return an error message, or None on success."""
    if timeout <= 0:
        return "not run: the total timeout has expired"
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, "--in-process", case]
    process = psutil.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": python_path})
    try:
        status = process.wait(timeout)
        return f"failed with status {status}" if status else None
    except psutil.TimeoutExpired:
        for running in (*process.children(recursive=True), process):  # any of them may hold GPU memory
            with suppress(psutil.NoSuchProcess):
                running.kill()
        process.wait()
        return f"timed out after {timeout:.0f} s"


def main() -> int:
    """Return the exit status: 1 if any case failed. A missed performance target is not a failure."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--minutes", type=float, default=8, help="the total timeout of all cases")
    parser.add_argument("--in-process", choices=CASES, help="run this case without a subprocess, for debugging")
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown_cases.pop()}")
    if gpu_table.DEVICE != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device here. Run this on a machine with a GPU.")
    if arguments.in_process:
        CASES[arguments.in_process]()
        return 0

    gpu_table.print_gpu_header()
    total_timeout = 60 * arguments.minutes
    deadline = time.monotonic() + total_timeout
    exit_status = 0
    for case in arguments.cases or CASES:
        if error := run_case(case, min(CASE_TIMEOUT_FRACTION * total_timeout, deadline - time.monotonic())):
            gpu_table.print_failure(case, error)
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
