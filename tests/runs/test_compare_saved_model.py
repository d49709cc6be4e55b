"""`torch-gd compare` without `vary` saves the best run and names it."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torch_gd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("fraction", "key"), [(0.2, "validation_loss"), (0, "loss")])
def test_compare_saves_and_names_best_method(cli, fraction, key):
    Path("config.yaml").write_text(
        "data: {synthetic: {rows: 100, features: 2}}\noutput: {plots: false, tensorboard: false}\n"
        f"train: {{lr: 0.002, epochs: 2, validation_fraction: {fraction}}}\n"
    )
    result = cli.run("compare", "config.yaml")
    best = min(result["runs"], key=lambda run: run[key])
    assert result["method"] == "sgd"
    assert torch_gd.load("run").theta.tolist() == result["theta"] == best["theta"]
    assert f"saved model is that of sgd on the {best['engine']} engine" in cli.out


def test_compare_saves_first_method_when_objectives_differ(cli):
    Path("config.yaml").write_text(
        "data: {synthetic: {rows: 50}}\noutput: {plots: false, tensorboard: false}\n"
        "train: {lr: 0.002, epochs: 2}\ncompare: {sgd: {loss: half_mse}}\n"
    )
    assert cli.run("compare", "config.yaml")["method"] == "batch"
    assert "not comparable" in cli.out


def test_comparison_of_classifiers_shows_accuracy():
    x = np.linspace(-1, 1, 40)
    runs = torch_gd.compare(x, x > 0.2, vary={"lr": [0.1, 9]}, loss="logistic", validation_fraction=0.25)
    header, _, _, row = runs.summary().splitlines()
    assert re.split(" {2,}", header)[1:5] == ["loss (logistic)", "validation loss", "accuracy", "validation accuracy"]
    assert list(map(float, row.split()[3:5])) == pytest.approx(
        [runs[1].accuracy, runs[1].validation_scores["accuracy"]]
    )


def test_best_run_needs_same_validation_targets():
    x = np.linspace(1, 2, 40)
    frame = pd.DataFrame({"x": x, "y": x**2})
    options = {"validation_fraction": 0.25}
    assert torch_gd.compare(frame, vary={"formula": ["y ~ x", "log(y) ~ x"]}, **options).best is None
    runs = torch_gd.compare(frame, vary={"formula": ["y ~ x", "y ~ x + I(x**2)"]}, **options)
    assert runs.best is runs[1]
