"""The overhead of each option, memory layout and interface."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import csv

import torch_gd
from benchmarks.timing import RNG, format_duration, format_shape, make_data, print_header, print_row, time_interleaved

SHAPES = [(2_000_000, 10), (1_000_000, 100), (150_000, 350)]


def benchmark_features() -> None:
    columns = [_time_cases(n_samples, n_features) for n_samples, n_features in SHAPES]
    print_header("work", *(format_shape(*data_shape) for data_shape in SHAPES))
    for name in columns[0]:
        print_row(name, *(format_duration(column[name]) for column in columns))


def _time_cases(n_samples: int, n_features: int) -> dict[str, float]:
    X, y = make_data(n_samples, n_features)
    sgd_options: dict[str, Any] = {"method": "sgd", "lr": 0.002 / n_features, "epochs": 5}
    fit_sgd = partial(torch_gd.fit, y=y, **sgd_options)
    fit_default = partial(torch_gd.fit, y=y)
    column_major_X = np.asfortranarray(X)
    result = torch_gd.fit(X, y, **sgd_options)
    cases = {
        "read X once (NumPy `X @ θ`)": partial(np.dot, X, X[0]),
        "SGD, 5 epochs": partial(fit_sgd, X),
        "… by `GDRegressor`": partial(torch_gd.GDRegressor(**sgd_options).fit, X, y),
        "… with `l2`": partial(fit_sgd, X, l2=0.01),
        "… with weights": partial(fit_sgd, X, sample_weight=RNG.uniform(0.5, 1.5, n_samples).astype(np.float32)),
        "… with the Huber loss": partial(fit_sgd, X, loss="huber"),
        "… with momentum": partial(fit_sgd, X, momentum=0.5),
        "… averaged": partial(fit_sgd, X, average=True),
        "… with a cosine schedule": partial(fit_sgd, X, lr={"schedule": "cosine", "start": 0.002 / n_features}),
        "… standardized": partial(fit_sgd, X, precondition="standardize"),
        "… with a validation split": partial(fit_sgd, X, validation_fraction=0.1),
        "… in float64": partial(fit_sgd, X.astype(np.float64)),
        "… column-major": partial(fit_sgd, column_major_X),
        "… from a data frame": partial(fit_sgd, pd.DataFrame(column_major_X)),
        "default fit": partial(fit_default, X),
        "… by `GDRegressor` ": partial(torch_gd.GDRegressor().fit, X, y),
        "… column-major ": partial(fit_default, column_major_X),
        "… by SGD": partial(fit_default, X, method="sgd"),
        "… by mini-batches": partial(fit_default, X, method="minibatch"),
        "… with the Huber loss ": partial(fit_default, X, loss="huber"),
        "… degree 3 on 4 columns": partial(fit_default, X[:, :4].copy(), degree=3),
        "`predict`": partial(result.predict, X),
    }
    return dict(zip(cases, time_interleaved(list(cases.values()), 1.0), strict=True))


def benchmark_csv_reading() -> None:
    # Internal modules, imported here so that the other parts need only the public API.
    from torch_gd.config.data import Data
    from torch_gd.tables.files import load_table

    print_header("file", "torch_gd", "`pyarrow.csv`")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        pd.DataFrame(make_data(550_000, 20)[0]).add_prefix("c").to_csv(path, index=False, float_format="%.6f")
        calls = partial(load_table, Data(path=str(path), target="c0")), partial(csv.read_csv, path)
        print_row(
            f"{path.stat().st_size / 1e6:.0f} MB CSV, 550k × 20", *map(format_duration, time_interleaved(calls, 3))
        )
