"""Predictions, metrics and stored models for the losses of generalized linear models."""

import datetime
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn import metrics

import torch_gd
from torch_gd.runs.saved import build_report

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 2))
CLASS_INDICES = np.argmax(X @ RNG.normal(size=(2, 3)) + RNG.gumbel(size=(90, 3)), 1)
WEIGHT = 1.0 + np.arange(90) % 3
OPTIONS = {"lr": 0.1, "epochs": 20, "sample_weight": WEIGHT}


def copy_through_storage(result, directory):
    result.save(directory)
    return result, torch_gd.load(directory), pickle.loads(pickle.dumps(result))


@pytest.mark.parametrize(
    ("loss", "classes", "degree"),
    [
        ("logistic", (False, True), 1),
        ("logistic", ("no", "yes"), 2),
        ("softmax", (-3, 7), 1),
        ("softmax", ("ash", "elm", "oak"), 2),
    ],
)
def test_classifier_outputs_match_scikit_learn_metrics(loss, classes, degree, tmp_path):
    labels = np.array(classes)[CLASS_INDICES % len(classes)]
    result = torch_gd.fit(X, labels, loss=loss, degree=degree, **OPTIONS)
    z = result.model(torch.tensor(X)).detach().numpy()
    probabilities = softmax(z, 1) if loss == "softmax" else np.c_[expit(-z), expit(z)]
    expected_labels = np.array(classes)[probabilities.argmax(1)]
    expected = {
        "loss": metrics.log_loss(labels, probabilities, sample_weight=WEIGHT),
        "accuracy": metrics.accuracy_score(labels, expected_labels, sample_weight=WEIGHT),
    }
    for model in copy_through_storage(result, tmp_path / "model"):
        assert model.classes == classes
        assert_allclose(model.predict_proba(X), probabilities)
        assert repr(model.predict(X).tolist()) == repr(expected_labels.tolist())
        assert model.evaluate(X, labels, WEIGHT) == pytest.approx({"rows": 90} | expected)
    assert {name: values[0] for name, values in result.training_scores.items()} == pytest.approx(expected)
    report = build_report(result)
    assert (report["classes"], report["accuracy"]) == (list(classes), pytest.approx(expected["accuracy"]))
    assert np.isnan([result.mse, result.r2]).all()


def test_softmax_has_one_coefficient_per_class():
    result = torch_gd.fit(X, np.array(["ash", "elm", "oak"])[CLASS_INDICES], loss="softmax", **OPTIONS)
    assert (result.targets, result.output_names) == (1, ["ash", "elm", "oak"])
    assert result.coefficients["x2"] == result.theta[2].tolist()
    assert result.to_frame().coefficient["elm"].tolist() == result.theta[:, 1].tolist()
    assert result.std_errors is None


def test_predict_proba_keeps_small_probabilities():
    result = torch_gd.fit([-1, 1], [0, 1], loss="logistic", lr=1, epochs=1)
    assert_allclose(result.predict_proba([200]), [[np.exp(-100), 1]])


@pytest.mark.parametrize("classes", [(0, 1), ("no", "yes")])
def test_predicted_labels_compare_with_series(classes):
    frame, labels = pd.DataFrame(X, columns=["a", "b"]), pd.Series(np.array(classes)[CLASS_INDICES % 2])
    result = torch_gd.fit(frame, labels, loss="logistic", lr=0.1)
    assert (result.predict(frame) == labels).mean() == pytest.approx(result.accuracy)


@pytest.mark.parametrize(
    ("loss", "compute_deviance"), [("poisson", metrics.mean_poisson_deviance), ("gamma", metrics.mean_gamma_deviance)]
)
def test_log_link_metrics_are_on_scale_of_target(loss, compute_deviance, tmp_path):
    y = CLASS_INDICES + 1.0
    result = torch_gd.fit(X, y, loss=loss, **OPTIONS)
    mean = np.exp(np.c_[np.ones(90), X] @ result.theta.numpy())
    mse, r2, mae, deviance = (
        compute(y, mean, sample_weight=WEIGHT)
        for compute in (metrics.mean_squared_error, metrics.r2_score, metrics.mean_absolute_error, compute_deviance)
    )
    for model in copy_through_storage(result, tmp_path / "model"):
        assert_allclose(model.predict(X), mean)
        expected = {"rows": 90, "rmse": mse**0.5, "mae": mae, "r2": r2, "loss": deviance / 2}
        assert model.evaluate(X, y, WEIGHT) == pytest.approx(expected)
    scores = {name: values[0] for name, values in result.training_scores.items()}
    assert scores == pytest.approx({"mse": mse, "r2": r2, "loss": deviance / 2})


def test_evaluate_rejects_target_outside_domain():
    with pytest.raises(torch_gd.DataError, match="loss=poisson needs"):
        torch_gd.fit(X, CLASS_INDICES, loss="poisson", **OPTIONS).evaluate(X, CLASS_INDICES - 1)


def test_inapplicable_prediction_method_names_alternative():
    with pytest.raises(torch_gd.ConfigError, match="loss=logistic"):
        torch_gd.fit(X, CLASS_INDICES).predict_proba(X)
    with pytest.raises(torch_gd.ConfigError, match="predict_proba"):
        torch_gd.fit(X, CLASS_INDICES, loss="softmax", **OPTIONS).predict_interval(X)


def test_save_rejects_label_that_json_cannot_store(tmp_path):
    result = torch_gd.fit(X, CLASS_INDICES % 2, loss="logistic", **OPTIONS)
    result.classes = datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)
    assert set(result.predict(X)) <= set(result.classes)
    with pytest.raises(torch_gd.ConfigError, match="of type date"):
        result.save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_load_rejects_wrong_class_count(tmp_path):
    torch_gd.fit(X, CLASS_INDICES, loss="softmax", **OPTIONS).save(tmp_path)
    description = json.loads((tmp_path / "model.json").read_text(encoding="utf-8"))
    (tmp_path / "model.json").write_text(json.dumps(description | {"classes": [0, 1]}), encoding="utf-8")
    with pytest.raises(torch_gd.RunError, match="2 classes"):
        torch_gd.load(tmp_path)
