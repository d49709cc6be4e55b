"""The plots of a fitted model: coefficients, residuals, and those of generalized linear models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.metrics import confusion_matrix

import torch_gd
from torch_gd import ConfigError, compare, fit, plots
from torch_gd.report import gallery
from torch_gd.report.loss_slice import LossSlice, Plane

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
Z = X @ [0.3, -1, 0.6]
TARGETS = {
    "mse": 5 + Z + RNG.normal(size=120),
    "logistic": 1 * (Z + RNG.logistic(size=120) > 0),
    "softmax": (np.c_[Z, -Z, X[:, 0]] + RNG.gumbel(size=(120, 3))).argmax(1),
    "poisson": RNG.poisson(np.exp(1 + Z)),
    "gamma": RNG.gamma(4, np.exp(Z)),
}
GLM_LOSSES = list(TARGETS)[1:]
FRAME = pd.DataFrame(X * [1, 100, 0.01], columns=["a", "b", "$c$"]).assign(price=TARGETS["mse"])


@pytest.fixture
def skip_rendering(monkeypatch):
    monkeypatch.setattr(gallery, "render_png", lambda *args, **kwargs: b"")


@pytest.mark.parametrize(
    ("train", "expected_names"),
    [
        (lambda: fit(FRAME, "price"), {"coefficients", "residuals", "qq"}),
        (lambda: fit(FRAME[["a", "price"]], "price", l2="cv"), {"coefficients", "residuals", "qq", "fit", "path"}),
        (lambda: compare(FRAME, "price", vary={"l2": [0, 1]}), {"coefficients", "residuals", "qq"}),
        (lambda: fit(FRAME, TARGETS["softmax"], loss="softmax"), {"coefficients", "confusion", "calibration"}),
        (lambda: compare(FRAME, "price"), {"loss", "contour", "fit"}),
        (lambda: fit(FRAME, "price", lr=1e-6), {"loss", "contour", "fit"}),
        (lambda: fit(X, TARGETS["mse"]), {"loss", "contour", "fit"}),
    ],
)
def test_default_plots_depend_on_data_and_lr(train, expected_names, skip_rendering):
    assert gallery.render_default_plots(train()).keys() == expected_names


def test_coefficient_plot_shows_standardized_values_and_intervals():
    result = fit(FRAME, "price", cov_type="HC3")
    ax = plots.coefficients(result)
    ax.figure.draw_without_rendering()
    table = result.to_frame().loc[["b", "$c$", "a"]]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", r"\$c\$", "a"]
    assert_allclose(ax.lines[0].get_xdata(), table.standardized)
    expected_bounds = table[["lower", "upper"]].mul(table.standardized / table.coefficient, axis=0)
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], expected_bounds)


def test_coefficient_plot_has_no_intervals_with_penalty():
    ax = plots.coefficients(fit(FRAME, "price", l1=0.5), max_terms=2)
    assert ax.get_title() == "Standardized coefficients\nthe 2 largest of 3 terms"


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_coefficient_plot_marks_collinear_terms():
    ax = plots.coefficients(fit(FRAME.assign(d=2 * FRAME.a), "price"))
    (hollow_markers,) = (line for line in ax.lines[:2] if line.get_mfc() == "white")
    assert {ax.get_yticklabels()[int(position)].get_text() for position in hollow_markers.get_ydata()} == {"a", "d"}


def test_coefficient_plot_keeps_long_interaction_labels_distinct():
    frame = FRAME.assign(ocean_proximity=["BAY", "INLAND", "ISLAND"] * 40, median_household_income=FRAME.a)
    result = fit(frame, formula="price ~ ocean_proximity:median_household_income")
    assert len({label.get_text() for label in plots.coefficients(result).get_yticklabels()}) == 3


def test_residual_plots_use_validation_rows():
    result = fit(FRAME[:80], "price", validation_data=(FRAME[80:], "price"))
    predictions = np.asarray(result.predict(FRAME[80:]))
    errors = FRAME.price[80:] - predictions
    assert "40 validation rows" in plots.residuals(result).get_title()
    assert_allclose(plots.residuals(result).lines[0].get_xydata(), np.c_[predictions, errors])
    normal_quantiles = stats.norm.ppf((np.arange(40) + 0.5) / 40)
    assert_allclose(plots.qq(result).lines[0].get_xydata(), np.c_[normal_quantiles, np.sort(errors)])


def test_residuals_of_new_data_are_on_scale_of_formula(tmp_path):
    result = fit(FRAME[:80], formula="log(price) ~ a + b")
    result.save(tmp_path / "model")
    log_predictions = np.log(np.asarray(result.predict(FRAME[80:])))
    for model in (result, torch_gd.load(tmp_path / "model")):
        ax = plots.residuals(model, X=FRAME[80:])
        assert ax.get_xlabel() == "fitted log(price)"
        assert_allclose(ax.lines[0].get_ydata(), np.log(FRAME.price[80:]) - log_predictions, atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        ("logistic", sm.families.Binomial()),
        ("poisson", sm.families.Poisson()),
        ("gamma", sm.families.Gamma(sm.families.links.Log())),
    ],
)
def test_glm_residuals_match_statsmodels_deviance_residuals(loss, family):
    expected = sm.GLM(TARGETS[loss], sm.add_constant(X), family).fit().resid_deviance
    assert_allclose(plots.residuals(fit(X, TARGETS[loss], loss=loss)).lines[0].get_ydata(), expected, atol=1e-3)


@pytest.mark.parametrize(("loss", "n_features"), [*zip(GLM_LOSSES, [2, 2, 1, 3], strict=True), ("softmax", 3)])
def test_glm_plots_and_animation_render(loss, n_features):
    runs = compare(X[:, :n_features], TARGETS[loss], loss=loss, vary={"lr": [0.05, 1e3]}, epochs=10)
    assert gallery.render_default_plots(runs).keys() == {"loss", "contour", "fit"}
    assert plots.contour(runs).figure.axes[1].get_ylabel() == f"{loss} loss"
    slowest, slow, *_ = (curve.get_ydata() for curve in plots.sweep(runs).lines)
    assert 0 < slow[-1] < slowest[-1] < slowest[0]
    assert torch_gd.animate(runs, frames=2).data.startswith(b"GIF")


@pytest.mark.filterwarnings("ignore::torch_gd.ConvergenceWarning")
def test_plots_and_summary_of_separable_classes_show_no_optimum():
    result = fit(X, Z > 0, loss="logistic", lr=0.1)
    assert "optimum" not in [line.get_label() for line in plots.contour(result).lines]
    assert plots.loss(result).get_ylabel() == plots.sweep(result).get_ylabel() == "loss"
    assert "separable" in result.summary()


def test_softmax_loss_slice_matches_direct_evaluation():
    labels, weight = TARGETS["softmax"], 1.0 + np.arange(120) % 3
    result = fit(X, labels, sample_weight=weight, loss="softmax", l2=0.3)
    origin = result.theta.numpy()
    loss_slice = LossSlice(Plane(result.diagnostics.evaluator, (0, 2)), origin, np.ones(2))
    x, y, loss = loss_slice.evaluate_grid(np.array([-3.0, -1]), np.array([2.0, 4]))
    thetas = np.tile(origin, (loss.size, 1, 1))
    thetas[:, [0, 2], 0] = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)
    losses = -special.log_softmax(sm.add_constant(X) @ thetas, axis=2)[:, np.arange(120), labels]
    assert_allclose(loss.ravel(), np.average(losses, 1, weight) + 0.15 * (thetas[:, 1:] ** 2).sum((1, 2)))


def test_decision_boundary_has_probability_one_half():
    result = fit(X[:, 1:], TARGETS["logistic"], loss="logistic")
    (boundary,) = plots.fitted(result).collections
    assert_allclose(result.predict_proba(boundary.get_paths()[0].vertices), 0.5)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_confusion_plot_shows_confusion_matrix(loss):
    labels = np.array(["ash", "elm", "oak"])[TARGETS[loss]]
    result = fit(X[:60], labels[:60], loss=loss, l2=0.1)
    ax = plots.confusion(result, X=X[60:], y=labels[60:])
    expected = confusion_matrix(labels[60:], result.predict(X[60:]))
    assert_array_equal([int(text.get_text()) for text in ax.texts], expected[expected > 0])


def test_confusion_plot_merges_least_frequent_classes():
    ax = plots.confusion(fit(X, np.arange(120) % 25, loss="softmax", lr=0.1, epochs=1))
    assert [label.get_text() for label in ax.get_yticklabels()] == [*map(str, range(19)), "6 others"]


def test_calibration_plot_uses_sample_weights():
    result = fit([0, 0, 1, 1], [0, 1, 0, 1], sample_weight=[9, 1, 3, 7], loss="logistic")
    assert_allclose(plots.calibration(result).lines[0].get_xydata(), [[0.1, 0.1], [0.7, 0.7]], atol=1e-4)


def test_path_plot_shows_first_target_and_strengths_of_others():
    result = fit(X, np.c_[TARGETS["mse"], 1e3 * TARGETS["gamma"]], l1="cv")
    lines = {line.get_label(): line.get_xdata() for line in plots.path(result).lines}
    first_strength, second_strength = result.options.l1
    assert lines[f"selected: l1={first_strength:.3g}"][0] == first_strength
    assert lines["selected for other targets"].tolist() == [second_strength]
    assert gallery.render_default_plots(result).keys() == {"loss", "contour", "fit", "path"}


@pytest.mark.parametrize(
    ("draw", "expected_message"),
    [
        (lambda run: plots.residuals(run, FRAME), "X=X, y=y"),
        (lambda run: plots.qq(run, y=FRAME.price), "without X"),
        (lambda run: plots.confusion(run), "needs a classifier"),
        (lambda run: plots.coefficients(run, max_terms=0), "max_terms"),
    ],
)
def test_invalid_argument_raises_config_error(draw, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        draw(fit(FRAME, "price"))
