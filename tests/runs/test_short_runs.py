"""Short seeded command-line runs. They are stable, so they match the oracle within an absolute tolerance."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.oracle import make_regression_data, run_reference_descent
from numpy.testing import assert_allclose

import torch_gd

OPTION_VALUES = {
    "method": ["batch", "sgd", "minibatch"],
    "engine": ["manual", "autograd"],
    "loss": ["mse", "half_mse", "half_sse", "huber"],
    "lr": ["auto", "auto", 0.001, {"schedule": "power", "start": 0.001, "power": 0.5, "t1": 9}],
    "l2": [0, 0.2],
    "momentum": [0, 0.5],
    "precondition": ["auto", "standardize"],
    "dtype": ["float32", "float64"],
    "sampling": ["shuffle", "replacement", "sequential"],
    "batch_size": [4, 50],
    "record": ["epoch", "step"],
}


@pytest.mark.parametrize("seed", range(40))
def test_random_short_run_matches_oracle(seed, cli):
    choose = random.Random(seed).choice
    train = {name: choose(values) for name, values in OPTION_VALUES.items()}
    model = {"degree": choose([1, 2]), "intercept": choose([True, False])}
    file_format = choose(["csv", "npy", "parquet"])
    is_weighted = choose([True, False])
    X, y = make_regression_data(30, 2, seed)
    weight = 1.0 + np.arange(30) % 3
    frame = pd.DataFrame(np.c_[X, y, weight], columns=list("abyw"))
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    np.save("t.npy", frame.to_numpy())
    data = {"path": f"t.{file_format}", "target": 3} | ({"sample_weight": 4} if is_weighted else {"exclude": [4]})
    if file_format != "csv" and choose([True, False]):
        data["stream"] = True
        train["sampling"] = "sequential"
    if train["lr"] == "auto" and train["method"] != "batch":
        train["tol"] = 0.01
    Path("c.yaml").write_text(json.dumps({"data": data, "model": model, "train": train, "output": {"plots": False}}))

    if choose([True, False]):
        cli.run("train", "c.yaml", "train.epochs=2")
    overrides = [] if train["lr"] == "auto" else ["train.epochs=4"]
    result = cli.run("train", "c.yaml", "--resume", *overrides)
    options = train | model | ({"sample_weight": weight} if is_weighted else {})
    if train["lr"] == "auto":
        objective_options = {key: options[key] for key in options.keys() & {"loss", "l2", "sample_weight", *model}}
        actual_loss, optimal_loss = (
            run_reference_descent(X, y, lr=0, epochs=0, init=theta, **objective_options)[1][0]
            for theta in (result["theta"], torch_gd.fit(X, y, **objective_options).theta.tolist())
        )
        assert result["converged"]
        assert -1e-12 < actual_loss / optimal_loss - 1 < train.get("tol", 1e-9)
    else:
        expected = run_reference_descent(X, y, epochs=4, **options)[0][-1]
        assert_allclose(result["theta"], expected, rtol=0, atol=1e-11 if train["dtype"] == "float64" else 1e-6)
