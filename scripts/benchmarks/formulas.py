"""A formula with splines and a high-cardinality factor, from the data frame to the coefficients."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import torch_gd
from benchmarks.comparison import print_comparison_header
from benchmarks.timing import RNG, format_duration, measure_time, print_row

FORMULA = "y ~ log(area) * grade + bs(lat, df=6) + bs(long, df=6) + C(zip)"
LEVEL_COUNT = 500
MSE_TOLERANCE = 1e-6  # relative


def benchmark_formula(n_samples: int = 1_000_000) -> None:
    from glum import GeneralizedLinearRegressor

    frame = make_houses(n_samples)

    def compute_mse(model: Any) -> float:
        return float(np.mean((np.asarray(model.predict(frame)) - frame.y.to_numpy()) ** 2))

    def fit_glum() -> Any:
        return GeneralizedLinearRegressor(formula=FORMULA, alpha=0, drop_first=True).fit(frame)

    print_comparison_header()
    seconds, result = measure_time(partial(torch_gd.fit, frame, formula=FORMULA))
    glum_seconds, glum_model = measure_time(fit_glum)
    if (difference := compute_mse(result) / compute_mse(glum_model) - 1) > MSE_TOLERANCE:
        raise SystemExit(f"The MSE of glum is lower than torch_gd's by {difference:.1e} (relative).")
    case_name = f"formula, {n_samples / 1e6:g}M rows, two splines and {LEVEL_COUNT} levels"
    ratio = f"{glum_seconds / seconds:.1f}×"
    print_row(case_name, format_duration(seconds), "glum", format_duration(glum_seconds), ratio)


def make_houses(n_samples: int) -> pd.DataFrame:
    """Return a table with the columns of FORMULA."""
    frame = pd.DataFrame({"area": RNG.lognormal(5, 0.4, n_samples), "grade": RNG.uniform(1, 9, n_samples)})
    frame["lat"], frame["long"] = RNG.uniform(47, 48, n_samples), RNG.uniform(-122, -121, n_samples)
    frame["zip"] = 98_000 + RNG.integers(LEVEL_COUNT, size=n_samples)
    signal = 0.8 * np.log(frame.area) + 0.1 * frame.grade + np.sin(5 * frame.lat) + np.cos(4 * frame.long)
    zip_effects = RNG.normal(0, 0.2, LEVEL_COUNT)[frame.zip - 98_000]
    return frame.assign(y=signal + zip_effects + RNG.normal(0, 0.1, n_samples))
