"""`GDClassifier`, and the estimators' generalized linear models and cross-validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_gd
from torch_gd import ConfigError, DataError, GDClassifier, GDRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
LOGITS = X @ RNG.normal(size=(3, 3)) + RNG.gumbel(size=(300, 3))
EXACT_SOLVER = {"solver": "newton-cholesky", "tol": 1e-12}
parametrize_class_count = pytest.mark.parametrize("class_count", [2, 3])


def make_labels(class_count):
    return np.array(["oak", "ash", "elm"])[LOGITS[:, :class_count].argmax(1)]


@parametrize_with_checks([GDClassifier()])
def test_classifier_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_class_count
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_classifier_matches_logistic_regression(class_count, convert):
    labels, weight = make_labels(class_count), 1.0 + np.arange(300) % 3
    expected = LogisticRegression(C=1 / (0.01 * weight.sum()), **EXACT_SOLVER).fit(X, labels, weight)
    actual = GDClassifier(l2=0.01).fit(convert(X), labels, weight)
    assert_array_equal(actual.classes_, expected.classes_)
    assert actual.intercept_.shape == expected.intercept_.shape
    assert_allclose(actual.coef_, expected.coef_, atol=1e-3)
    assert_allclose(actual.predict_proba(convert(X)), expected.predict_proba(X), atol=1e-3)


@parametrize_class_count
def test_partial_fit_on_single_rows_matches_sgd(class_count):
    labels = make_labels(class_count)[:20]
    options = {"method": "sgd", "sampling": "sequential", "lr": {"schedule": "inverse_time", "t0": 5, "t1": 10}}
    model = GDClassifier(**options)
    for index in range(20):
        model.partial_fit(X[index : index + 1], labels[index : index + 1], classes=np.unique(labels))
    assert_allclose(model.coef_, GDClassifier(epochs=1, **options).fit(X[:20], labels).coef_, rtol=1e-10)


@parametrize_class_count
def test_partial_fit_with_automatic_lr_approaches_optimum(class_count):
    labels = make_labels(class_count)
    optimal_model, model = GDClassifier().fit(X, labels), GDClassifier()
    optimal_loss = log_loss(labels, optimal_model.predict_proba(X))
    for _ in range(20):
        model.partial_fit(X, labels, classes=np.unique(labels))
    assert model.n_iter_ == 20
    assert log_loss(labels, model.predict_proba(X)) < 1.1 * optimal_loss


def test_partial_fit_after_fit_starts_at_fitted_coefficients():
    labels = make_labels(3)
    model = GDClassifier().fit(X, labels)
    fitted_coef, epochs = model.coef_, model.n_iter_
    model.partial_fit(X[:1], labels[:1])
    assert model.n_iter_ == epochs + 1
    assert 0 < abs(model.coef_ - fitted_coef).max() < 0.2 * abs(fitted_coef).max()


def test_classifier_predicts_from_assigned_coefficients():
    model = GDClassifier().fit(X, make_labels(2))
    model.coef_, model.intercept_ = np.array([[0.0, 2, 0]]), np.array([1.0])
    assert_allclose(model.decision_function(X), 1 + 2 * X[:, 1])


@pytest.mark.parametrize(
    ("train", "error_type", "expected_message"),
    [
        (lambda y: GDClassifier().partial_fit(X, y), ConfigError, "classes must be passed"),
        (lambda y: GDClassifier().partial_fit(X, y, ["ash", "oak"]), DataError, "'elm'"),
        (lambda y: GDClassifier().fit(X, y).partial_fit(X, y, ["ash", "oak"]), ConfigError, "got classes="),
        (lambda y: GDClassifier(loss="logistic").fit(X, y), DataError, "3 classes"),
        (lambda y: GDClassifier(loss="mse").fit(X, y), ConfigError, "loss='mse'"),
        (lambda y: GDClassifier().fit(X, ["ash"] * 300), DataError, "one class, 'ash'"),
        (lambda y: GDRegressor(loss="logistic").fit(X, y == "ash"), ConfigError, "GDClassifier"),
    ],
)
def test_invalid_classes_or_loss_raise(train, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        train(make_labels(3))


@pytest.mark.parametrize(("loss", "baseline_class"), [("poisson", PoissonRegressor), ("gamma", GammaRegressor)])
def test_regressor_matches_scikit_learn_glm(loss, baseline_class):
    y = np.exp(LOGITS[:, 0] / 2)
    expected = baseline_class(alpha=0.1, **EXACT_SOLVER).fit(X, y).predict(X)
    assert_allclose(GDRegressor(loss=loss, l2=0.1).fit(X, y).predict(X), expected, rtol=1e-3)


def test_regressor_accepts_one_strength_per_target():
    strengths = np.array([0.1, 10, 1000])
    model = GDRegressor(loss="half_sse", l2=strengths).fit(X, LOGITS)
    assert_allclose(model.coef_, Ridge(strengths).fit(X, LOGITS).coef_, rtol=1e-6)
    assert_array_equal(model.l2_, strengths)
    incremental = GDRegressor(loss="half_sse", l2=strengths)
    for batch in np.split(np.arange(300), [20, 100]):
        incremental.partial_fit(X[batch], LOGITS[batch])
    assert_allclose(incremental.coef_, model.coef_, rtol=1e-6)


@pytest.mark.parametrize(
    ("folds", "split_keys"),
    [(3, {"groups": np.arange(300) % 7}), (GroupKFold(3), {"groups": np.arange(300) % 7}), (3, {"order_by": X[:, 0]})],
)
def test_regressor_cross_validates_like_fit(folds, split_keys):
    options = {"l2": "cv", "folds": folds, "validation_fraction": 0.2}
    model = GDRegressor(**options).fit(X, LOGITS, **split_keys)
    result = torch_gd.fit(X, LOGITS, **options, **split_keys)
    assert model.l2_.tolist() == result.options.l2
    assert_allclose(model.coef_.T, result.theta[1:])


@pytest.mark.parametrize("labels", [[0, 1, 0, 1, 0, 1], [0, 1, 2, 3, 0, 1]], ids=["missing_class", "new_class"])
def test_warm_start_rejects_changed_classes(labels):
    features = np.arange(6.0)[:, None]
    classifier = GDClassifier(warm_start=True, l2=0.1).fit(features, [0, 1, 2, 0, 1, 2])
    with pytest.raises(ValueError, match="warm_start=False"):
        classifier.fit(features, labels)
