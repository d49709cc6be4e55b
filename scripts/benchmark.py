"""Time torch_gd, and print the tables of docs/speed.md and docs/large-data.md.

pip install -e ".[bench]"
python scripts/benchmark.py [PART ...]
"""

import argparse
import os
import pkgutil
import platform
from importlib.metadata import version

# Each part's function in the package `benchmarks`. It is imported on demand, since the baselines are optional.
PARTS = {
    "stochastic": "least_squares:benchmark_stochastic",
    "batch": "least_squares:benchmark_batch",
    "default": "least_squares:benchmark_default_fit",
    "autograd": "least_squares:benchmark_autograd",
    "noisy_line": "least_squares:benchmark_noisy_line",
    "targets": "models:benchmark_multiple_targets",
    "sparse_rows": "models:benchmark_sparse_rows",
    "levels": "models:benchmark_categorical_levels",
    "lasso": "models:benchmark_lasso",
    "cross_validation": "models:benchmark_cross_validation",
    "model_selection": "model_selection:benchmark_model_selection",
    "quantile": "models:benchmark_quantile",
    "glm": "glm:benchmark_glm",
    "formula": "formulas:benchmark_formula",
    "sweeps": "sweeps:benchmark_sweeps",
    "features": "features:benchmark_features",
    "logging": "logging_overhead:benchmark_logging_overhead",
    "reading": "features:benchmark_csv_reading",
    "memory": "resources:benchmark_memory",
    "start_up": "resources:benchmark_startup",
    "large": "resources:benchmark_out_of_core",
    "ranks": "resources:benchmark_ranks",
    "gpu": "gpu:benchmark_gpu",
}
DEFAULT_PARTS = ["stochastic", "batch", "default", "autograd", "noisy_line"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default the first five")
    parts = parser.parse_args().parts or DEFAULT_PARTS
    if unknown_parts := set(parts) - set(PARTS):
        parser.error(f"unknown part {unknown_parts.pop()}")
    # These pin OpenBLAS to an older processor, which would slow the baselines. It reads them on import.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "numpy"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, {versions}")
    for part in parts:
        pkgutil.resolve_name(f"benchmarks.{PARTS[part]}")()


if __name__ == "__main__":
    main()
