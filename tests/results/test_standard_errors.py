"""Robust standard errors, and standard errors with collinear columns."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import PolynomialFeatures

import torch_gd
from torch_gd.results import prediction

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")

X, HOMOSKEDASTIC_Y = make_regression_data(120, 3)
Y = HOMOSKEDASTIC_Y * (1 + X[:, 0] ** 2)
X = X * [1, 30, 0.01] + [0, 100, 0]
WEIGHT = 1.0 + np.arange(120) % 3
LEVELS = np.eye(3)[np.arange(120) % 3]

with_robust_cov_types = pytest.mark.parametrize("cov_type", ["HC1", "HC3"])


@with_robust_cov_types
@pytest.mark.parametrize(
    "options",
    [{}, {"sample_weight": 1e-3 * WEIGHT}, {"degree": 2}, {"intercept": False}, {"method": "sgd"}, {"lr": 1e-9}],
    ids=["default", "weighted", "polynomial", "no_intercept", "sgd", "explicit_lr"],
)
def test_robust_inference_matches_statsmodels_before_and_after_saving(options, cov_type, tmp_path):
    terms = PolynomialFeatures(options.get("degree", 1), include_bias=options.get("intercept", True)).fit_transform(X)
    targets = np.c_[Y, Y**2]
    result = torch_gd.fit(X, targets, cov_type=cov_type, **options)
    result.save(tmp_path / "model")
    for target, y in enumerate(targets.T):
        reference = sm.WLS(y, terms, options.get("sample_weight", 1.0)).fit(cov_type=cov_type)
        for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
            assert_allclose(model.std_errors[:, target], reference.bse, rtol=1e-7)
            assert_allclose(model.p_values[:, target], reference.pvalues, rtol=1e-6)
            assert_allclose(model.conf_int(0.9)[:, target], reference.conf_int(0.1), rtol=1e-6)


@with_robust_cov_types
def test_robust_std_errors_treat_frequency_weights_as_repeated_rows(cov_type):
    counts = np.arange(120) % 4
    expected = sm.OLS(Y.repeat(counts), sm.add_constant(X.repeat(counts, 0))).fit(cov_type=cov_type).bse
    result = torch_gd.fit(X, Y, sample_weight=counts, frequency_weights=True, cov_type=cov_type)
    assert_allclose(result.std_errors, expected, rtol=1e-9)


@pytest.mark.parametrize("storage", ["sparse", "streamed"])
def test_robust_std_errors_do_not_depend_on_storage(storage, tmp_path, small_io_blocks, set_limits, monkeypatch):
    monkeypatch.setattr(prediction, "CPU_CHUNK_VALUES", 50)
    features = np.c_[X, LEVELS[:, 1:]]
    expected = sm.OLS(Y, sm.add_constant(features)).fit(cov_type="HC3").bse
    if storage == "sparse":
        result = torch_gd.fit(sparse.csr_array(features), Y, cov_type="HC3")
    else:
        np.save(tmp_path / "X.npy", features)
        set_limits(memory_bytes=1000)
        result = torch_gd.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), Y, cov_type="HC3", lr=1e-9, epochs=1)
        assert result.diagnostics.evaluator.dataset.in_memory_block is None
    assert_allclose(result.std_errors, expected, rtol=1e-8)


def test_hc3_is_nan_only_for_coefficient_of_single_row():
    std_errors = torch_gd.fit(np.c_[X, np.arange(120) == 0], Y, cov_type="HC3").std_errors
    expected = sm.OLS(Y[1:], sm.add_constant(X[1:])).fit(cov_type="HC3").bse
    assert_allclose(std_errors, np.r_[expected, np.nan], rtol=1e-8)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
@pytest.mark.parametrize(
    ("extra_columns", "unidentifiable_indices"),
    [
        (X[:, 0] - X[:, 1], [1, 2, 4]),
        (X[:, 1] + 1e-4 * X[:, 2], [2, 3, 4]),
        (1.8 * X[:, 0] + 32, [0, 1, 4]),
        (np.zeros(120), [4]),
        (np.full(120, 1e-20), [0, 4]),
        (LEVELS, [0, 4, 5, 6]),
        (np.c_[np.zeros(120), 2 * X[:, 2]], [3, 4, 5]),
    ],
    ids=["difference", "small_summand", "affine", "zero", "constant", "all_levels", "zero_and_multiple"],
)
def test_collinear_columns_give_nan_only_for_unidentifiable_coefficients(
    extra_columns, unidentifiable_indices, cov_type
):
    features = np.c_[X, extra_columns]
    independent_columns = np.c_[X, LEVELS[:, 1:]] if extra_columns is LEVELS else X
    expected = np.full(1 + features.shape[1], np.nan)
    expected[:4] = sm.OLS(Y, sm.add_constant(independent_columns)).fit(cov_type=cov_type).bse[:4]
    expected[unidentifiable_indices] = np.nan
    table = torch_gd.fit(features, Y, cov_type=cov_type).to_frame()
    assert_allclose(table.std_error, expected, rtol=1e-7)
    assert table.p_value.isna().tolist() == table.lower.isna().tolist() == np.isnan(expected).tolist()


def test_columns_collinear_up_to_float32_rounding_keep_other_std_errors():
    features = X.astype(np.float32)
    result = torch_gd.fit(np.c_[features, features[:, 0] + np.float32(273.15)], Y)
    expected = sm.OLS(Y, sm.add_constant(features.astype(np.float64))).fit().bse
    assert_allclose(result.std_errors, [np.nan, np.nan, *expected[2:], np.nan], rtol=1e-4)


def test_polynomial_of_two_valued_column_keeps_std_errors_of_other_terms():
    features = np.c_[X[:, 0], 1 + 2 * LEVELS[:, 0]]
    terms = PolynomialFeatures(2).fit_transform(features)  # 1, a, b, a², ab, b²
    expected = np.r_[sm.OLS(Y, terms[:, :-1]).fit().bse, np.nan]
    expected[[0, 2]] = np.nan
    assert_allclose(torch_gd.fit(features, Y, degree=2).std_errors, expected, rtol=1e-8)
