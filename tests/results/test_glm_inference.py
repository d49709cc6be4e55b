"""Standard errors of logistic, Poisson and gamma regression agree with statsmodels' `GLM`."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.preprocessing import PolynomialFeatures

import torch_gd

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")

RNG = np.random.default_rng(0)
STANDARD_X = RNG.normal(size=(200, 2))
X = STANDARD_X * [1, 30] + [0, 100]
Z = 0.5 + STANDARD_X @ [0.8, -0.3]
TARGETS = {"logistic": 1.0 * (RNG.random(200) < expit(Z)), "poisson": RNG.poisson(np.exp(Z))}
TARGETS["gamma"] = RNG.gamma(3, 1e4 * np.exp(Z))
FAMILIES = {
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
WEIGHT = 1.0 + np.arange(200) % 3


def fit_reference(loss, y, features=X, degree=1, cov_type="nonrobust", **weights):
    model = sm.GLM(y, PolynomialFeatures(degree).fit_transform(features), FAMILIES[loss], **weights)
    return model.fit(cov_type=cov_type, tol=1e-13, tol_criterion="params")


@pytest.mark.parametrize("loss", TARGETS)
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
@pytest.mark.parametrize("weight_kind", [None, "var_weights", "freq_weights"])
def test_inference_matches_statsmodels_before_and_after_saving(loss, cov_type, weight_kind, tmp_path):
    reference = fit_reference(loss, TARGETS[loss], cov_type=cov_type, **({weight_kind: WEIGHT} if weight_kind else {}))
    options = {"sample_weight": WEIGHT, "frequency_weights": weight_kind == "freq_weights"} if weight_kind else {}
    result = torch_gd.fit(X, TARGETS[loss], loss=loss, cov_type=cov_type, **options)
    result.save(tmp_path / "model")
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        assert_allclose(model.std_errors, reference.bse, rtol=1e-6)
        assert_allclose(model.p_values, reference.pvalues, rtol=1e-5)
        assert_allclose(model.conf_int(0.9), reference.conf_int(0.1), rtol=1e-5)


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (X, {"degree": 2}),
        (X, {"method": "sgd"}),
        (X, {"lr": 1e-9, "epochs": 1}),
        (X, {"engine": "autograd"}),
        (sparse.csr_array(X), {}),
    ],
    ids=["polynomial", "sgd", "explicit_lr", "autograd", "sparse"],
)
def test_std_errors_are_those_of_optimum(features, options):
    reference = fit_reference("logistic", TARGETS["logistic"], degree=options.get("degree", 1))
    result = torch_gd.fit(features, TARGETS["logistic"], loss="logistic", **options)
    assert_allclose(result.std_errors, reference.bse, rtol=1e-6)


def test_each_target_has_std_errors_of_its_own_fit():
    targets = np.c_[TARGETS["gamma"], 1 + TARGETS["poisson"]]
    expected = [fit_reference("gamma", y).bse for y in targets.T]
    assert_allclose(torch_gd.fit(X, targets, loss="gamma").std_errors.T, expected, rtol=1e-6)


def test_collinear_columns_keep_other_std_errors():
    std_errors = torch_gd.fit(np.c_[X, 2 * X[:, 1]], TARGETS["poisson"], loss="poisson").std_errors
    assert_allclose(std_errors, [*fit_reference("poisson", TARGETS["poisson"]).bse[:2], np.nan, np.nan], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")
def test_separable_classes_have_no_std_errors():
    assert torch_gd.fit(X, X[:, 0] > 0, loss="logistic").std_errors is None


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
@pytest.mark.parametrize("is_baseline", [False, True])
def test_separated_level_keeps_other_std_errors(loss, cov_type, is_baseline):
    is_separated = np.arange(200) < 3
    y = np.where(is_separated, 0, TARGETS[loss])
    expected = np.r_[fit_reference(loss, y[3:], X[3:], cov_type=cov_type).bse, np.nan]
    expected[0] = np.nan if is_baseline else expected[0]
    result = torch_gd.fit(np.c_[X, is_separated != is_baseline], y, loss=loss, cov_type=cov_type)
    assert_allclose(result.std_errors, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_contrast_between_separated_levels_has_no_std_error(loss):
    levels = np.minimum(np.arange(200) // 5, 2)
    y = np.where(levels < 2, 0, TARGETS[loss])
    result = torch_gd.fit(np.c_[X, levels == 1, levels == 2], y, loss=loss)
    assert result.std_errors.isnan().tolist() == [True, *[False] * X.shape[1], True, True]
