"""With a loss that has an inverse link, predictions and metrics are on the scale of y, and the link is never lost."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers.losses import Logistic
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error, r2_score

import torch_gd
from torch_gd.model.elementwise import exp
from torch_gd.model.losses import LOSSES, MSE, PointwiseLoss


@dataclass(frozen=True)
class Poisson(PointwiseLoss):
    """Without its constant term, so the loss can be negative."""

    @staticmethod
    def value(z, y):
        return exp(z) - y * z

    @staticmethod
    def derivative(z, y):
        return exp(z) - y

    def inverse_link(self, z):
        return torch.exp(z)


RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2))
Y = (RNG.random(200) < expit(0.5 + X @ [2.0, -1.0])).astype(np.float64)
COUNTS = RNG.poisson(np.exp(4 + X @ [0.2, -0.1])).astype(np.float64)
WEIGHT = 1.0 + np.arange(200) % 3
OPTIONS = {"loss": Logistic(), "lr": 1.0, "epochs": 30}


@pytest.mark.parametrize("options", [{}, {"degree": 2, "precondition": "standardize"}, {"l2": 0.1}], ids=str)
def test_predictions_and_metrics_apply_inverse_link(options, engine):
    result = torch_gd.fit(X, Y, sample_weight=WEIGHT, engine=engine, **OPTIONS, **options)
    probability = expit(result.model(torch.tensor(X)).detach().numpy())
    mse = mean_squared_error(Y, probability, sample_weight=WEIGHT)
    r2 = r2_score(Y, probability, sample_weight=WEIGHT)
    expected = {
        "rows": 200,
        "rmse": mse**0.5,
        "mae": mean_absolute_error(Y, probability, sample_weight=WEIGHT),
        "r2": r2,
        "loss": log_loss(Y, probability, sample_weight=WEIGHT),
    }
    for model in (result, pickle.loads(pickle.dumps(result))):
        assert_allclose(model.predict(X), probability)
        assert model.evaluate(X, Y, WEIGHT) == pytest.approx(expected)
        assert (model.mse, model.r2) == pytest.approx((mse, r2))


def test_training_scores_apply_inverse_link_to_sparse_rows_and_several_targets():
    targets = np.c_[Y, X[:, 0] > 0]
    result = torch_gd.fit(sparse.csr_array(X), targets, **OPTIONS)
    probability = expit(np.c_[np.ones(200), X] @ result.theta.numpy())
    assert_allclose(result.predict(sparse.csr_array(X)), probability)
    assert result.mse == pytest.approx(mean_squared_error(targets, probability))


def test_optimum_and_uncertainty_are_reported_as_unknown():
    result = torch_gd.fit(X, Y, validation_fraction=0.2, **OPTIONS)
    assert np.isnan(result.excess)
    assert not result.converged
    assert result.std_errors is None
    assert result.validation_scores["loss"] == pytest.approx(result.validation_loss)
    assert f"MSE {result.mse:.6g}" in result.summary()
    assert "Convergence is unknown" in result.summary()
    with pytest.raises(torch_gd.ConfigError, match="squared loss"):
        result.conf_int()
    assert_allclose(sum(result.predict_interval(X)) / 2, result.predict(X))


def test_squared_loss_with_link_has_no_least_squares_statistics():
    class ExponentiatedMSE(MSE):
        def inverse_link(self, z):
            return torch.exp(z)

    result = torch_gd.fit(X, Y, loss=ExponentiatedMSE())
    assert result.mse == pytest.approx(mean_squared_error(Y, result.predict(X)))
    assert result.std_errors is None


@pytest.mark.parametrize("target_dtype", [np.float32, np.float64])
def test_theta_keeps_training_dtype(target_dtype):
    smoothed_labels = 0.05 + 0.9 * Y  # not representable in float32
    result = torch_gd.fit(X.astype(np.float32), smoothed_labels.astype(target_dtype), **OPTIONS)
    assert result.theta.numpy().dtype == target_dtype
    assert_allclose(result.theta, torch_gd.fit(X, smoothed_labels, **OPTIONS).theta, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("y", "options"), [(Y, {}), (COUNTS, {"loss": Poisson(), "lr": 0.005})], ids=["logistic", "poisson"]
)
def test_modification_check_raises_only_for_modified_data(y, options, dtype, set_limits):
    set_limits(max_copied_input_values=0)
    features = X.astype(dtype)
    result = torch_gd.fit(features, y.astype(dtype), **OPTIONS | options)
    assert np.isnan(result.excess)
    features[3:7] = 9  # not among the rows of the fingerprint
    with pytest.raises(torch_gd.DataError, match="changed since the fit"):
        result.summary()


def test_save_rejects_custom_link(tmp_path):
    with pytest.raises(torch_gd.ConfigError, match=r"inverse_link of loss=Logistic\(\)"):
        torch_gd.fit(X, Y, **OPTIONS).save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_load_restores_registered_link_and_rejects_unknown_link(tmp_path, monkeypatch):
    result = torch_gd.fit(X, Y, **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setitem(LOSSES, "registered_logistic", Logistic)
        result.save(tmp_path / "model")
        assert_allclose(torch_gd.load(tmp_path / "model").predict(X), result.predict(X))
    with pytest.raises(torch_gd.RunError, match="inverse_link of loss='registered_logistic'"):
        torch_gd.load(tmp_path / "model")


def test_pickle_fails_for_local_loss_with_link():
    class LocalLogistic(Logistic):
        pass

    result = torch_gd.fit(X, Y, **OPTIONS | {"loss": LocalLogistic()})
    assert_allclose(copy.deepcopy(result).predict(X), result.predict(X))
    with pytest.raises((AttributeError, pickle.PicklingError), match="LocalLogistic"):
        pickle.dumps(result)
