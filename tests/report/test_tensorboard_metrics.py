"""The validation metrics that TensorBoard gets for each epoch."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from sklearn.metrics import accuracy_score, r2_score, root_mean_squared_error
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_gd
from torch_gd.training import validation_metrics

X, Y = make_regression_data(80)
WEIGHTS = np.linspace(0.5, 2, 30)
OPTIONS = {"lr": 0.02, "epochs": 5, "plots": False}


@pytest.fixture(autouse=True)
def remove_time_budget(monkeypatch):
    monkeypatch.setattr(validation_metrics, "FREE_SECONDS", 1e6)


def read_metrics(directory):
    events = EventAccumulator(str(next(directory.iterdir()))).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("metrics/validation_")]
    return {tag.rpartition("_")[2]: {point.step: point.value for point in events.Scalars(tag)} for tag in tags}


@pytest.mark.parametrize(
    ("loss", "y", "predict"),
    [
        ("half_sse", Y, lambda z: z),
        ("mse", np.c_[Y + 1e3, 5 * Y], lambda z: z),
        ("huber", np.c_[Y + 1e3, 5 * Y], lambda z: z),
        ("poisson", abs(Y), np.exp),
        ("logistic", np.median(Y) < Y, lambda z: z > 0),
        ("softmax", np.digitize(Y, np.quantile(Y, [0.3, 0.6])), lambda z: z.argmax(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metrics_of_each_epoch_match_scikit_learn(loss, y, predict, tmp_path):
    options = OPTIONS | {"loss": loss, "lr": 0.002, "precondition": "standardize"}
    result = torch_gd.fit(X[:50], y[:50], validation_data=(X[50:], y[50:], WEIGHTS), tensorboard=tmp_path, **options)
    scorers = {"accuracy": accuracy_score} if result.classes else {"rmse": root_mean_squared_error, "r2": r2_score}
    metrics = read_metrics(tmp_path)
    assert metrics.keys() == scorers.keys()
    for name, score in scorers.items():
        predictions = [predict(theta[0] + X[50:] @ theta[1:]) for theta in result.history.theta.numpy()]
        expected = [score(y[50:], prediction, sample_weight=WEIGHTS) for prediction in predictions]
        assert list(metrics[name]) == list(range(6))
        assert_allclose(list(metrics[name].values()), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", ["formula", "module", "steps"])
def test_last_metrics_equal_validation_scores(case, tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": np.exp(Y / 4)})
    arguments = {
        "formula": {"formula": "log(y) ~ a + b"},
        "module": {"y": "y", "engine": "autograd", "module": torch.nn.Linear(2, 1)},
        "steps": {"y": "y", "method": "sgd", "record": "step", "degree": 2, "lr": 0.001},
    }[case]
    result = torch_gd.fit(frame, validation_fraction=0.25, tensorboard=tmp_path, **OPTIONS | arguments)
    metrics = read_metrics(tmp_path)
    for name in ("rmse", "r2"):
        assert metrics[name][result.steps] == pytest.approx(result.validation_scores[name], rel=1e-5)


def test_epochs_over_time_budget_share_one_subsampled_pass(tmp_path, monkeypatch, set_limits):
    set_limits(max_epochs_per_group=1)
    for name in ("TIME_FRACTION", "FREE_SECONDS"):
        monkeypatch.setattr(validation_metrics, name, 0)
    options = OPTIONS | {"epochs": 100, "loss": "huber", "validation_fraction": 0.25}
    result = torch_gd.fit(X, Y, tensorboard=tmp_path, **options)
    rmse = read_metrics(tmp_path)["rmse"]
    assert len(rmse) == validation_metrics.MIN_POINTS_PER_PASS
    assert rmse[100] == pytest.approx(result.validation_scores["rmse"], rel=1e-6)
