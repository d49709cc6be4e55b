"""Memory use, scaling with the row count, startup time, and out-of-core and distributed runs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import torch_gd
from benchmarks.timing import (
    format_duration,
    make_data,
    measure_peak_bytes,
    measure_time,
    print_header,
    print_row,
    time_interleaved,
)

ROOT = Path(__file__).resolve().parents[2]


def benchmark_memory() -> None:
    print_header("work", "1M × 100", "memory added", "10M × 100", "memory added")
    cases: dict[str, dict[str, Any]] = {
        "SGD, 5 epochs": {"method": "sgd", "lr": 1e-4, "epochs": 5},
        "batch, 500 epochs": {"lr": 0.1, "epochs": 500},
        "default fit": {},
    }
    cells: dict[str, list[str]] = {name: [] for name in cases}
    for n_samples in (1_000_000, 10_000_000):
        X, y = make_data(n_samples, 100)
        for name, options in cases.items():
            fit = partial(torch_gd.fit, X, y, **options)
            cells[name] += [format_duration(measure_time(fit)[0]), f"{measure_peak_bytes(fit) / X.nbytes:.1%} of X"]
    for name, values in cells.items():
        print_row(name, *values)


def benchmark_startup() -> None:
    def run_python(*arguments: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=directory)

    print_header("command", "time")
    fit_argv = ["-m", "torch_gd", "fit", str(ROOT / "configs/house_prices.csv"), "--target", "price"]
    commands = {
        "`import torch`": ["-c", "import torch"],
        "`torch-gd --help`": ["-m", "torch_gd", "--help"],
        "`torch-gd fit` on 60 rows": fit_argv,
        "… with `output.plots=false`": [*fit_argv, "output.plots=false"],
        "`torch-gd demo`": ["-m", "torch_gd", "demo"],
    }
    times = time_interleaved([partial(run_python, *arguments) for arguments in commands.values()], 1, rounds=2)
    for name, seconds in zip(commands, times, strict=True):
        print_row(name, format_duration(seconds))
    for name in ("`torch-gd fit` on 60 rows", "`torch-gd demo`"):
        with tempfile.TemporaryDirectory() as cache_directory, patch.dict(os.environ, NUMBA_CACHE_DIR=cache_directory):
            start_time = time.perf_counter()
            run_python(*commands[name])
            print_row(f"{name}, with nothing compiled yet", format_duration(time.perf_counter() - start_time))


def benchmark_out_of_core() -> None:
    print_header("run", "training", "entire command", "peak memory", "error in θ")
    with tempfile.TemporaryDirectory(dir=ROOT) as directory:
        overrides = ["data.synthetic.rows=1e8", "data.synthetic.features=20", "data.stream=true"]
        for method in ("batch", "sgd", "minibatch"):
            _time_train_command(f"{method}, 100M × 20, generated as it is read", method, overrides)
        path = Path(directory, "rows.npy")
        table = np.lib.format.open_memmap(path, "w+", np.float32, (100_000_000, 21))
        for block in np.split(table, 100):
            block[:, :-1] = make_data(len(block), 20)[0]
            block[:, -1] = block[:, :-1].sum(1) + make_data(len(block), 1)[0][:, 0]
        del table, block
        for method in ("batch", "sgd", "minibatch"):
            _time_train_command(
                f"{method}, 100M × 20, an 8.4 GB `.npy`", method, [f"data={{path: {path}, target: 21}}"]
            )


def benchmark_ranks() -> None:
    print_header("run", "training", "entire command", "peak memory", "error in θ")
    for method, overrides in (("batch", []), ("minibatch", ["train.batch_size=8192", "train.lr=0.1"])):
        for process_count in (1, 2):
            name = f"{method}, 10M × 100, {process_count} × 1 thread"
            _time_train_command(
                name, method, ["data.synthetic.rows=1e7", "data.stream=false", *overrides], process_count
            )


def _time_train_command(name: str, method: str, overrides: list[str], process_count: int = 0) -> None:
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={process_count}"]
    script = [str(ROOT / "scripts/train.py"), str(ROOT / f"configs/large_{method}.yaml"), "train.device=cpu"]
    env = os.environ | ({"OMP_NUM_THREADS": "1"} if process_count else {})
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        peak_bytes = 0
        command = [sys.executable, *(launcher if process_count > 1 else []), *script, "--out", directory, *overrides]
        process = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):  # the largest resident set, without memory-mapped files
                usages = [child.memory_info() for child in (process, *process.children(recursive=True))]
                peak_bytes = max(peak_bytes, *(usage.rss - getattr(usage, "shared", 0) for usage in usages))
            time.sleep(0.05)
        total_seconds = time.perf_counter() - start_time
        result = json.loads(Path(directory, "result.json").read_text())
    error = result.get("recovery_error", np.abs(np.array(result["theta"][1:]) - 1).max())
    print_row(
        name,
        format_duration(result["seconds"]),
        format_duration(total_seconds),
        f"{peak_bytes / 1e9:.2f} GB",
        f"{error:.0e}",
    )
