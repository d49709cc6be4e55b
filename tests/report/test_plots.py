"""The data, labels, limits and errors of the plotting functions."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from helpers.oracle import make_regression_data
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from PIL import Image
from scipy import sparse

import torch_gd
from torch_gd import ConfigError, DataError, Notice, compare, fit, plots
from torch_gd.config.options import Options
from torch_gd.inputs.conversion import as_inputs
from torch_gd.report import fonts, gallery
from torch_gd.report.context import PlotContext
from torch_gd.report.loss_slice import LossSlice, Plane
from torch_gd.training.fitting import fit_model
from torch_gd.training.preparation import RunSpec

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = make_regression_data(50)
PLOT_FUNCTIONS = [plots.contour, plots.loss, plots.fitted, plots.residuals, plots.final_loss, plots.sweep]


@dataclass(frozen=True)
class Quartic(torch_gd.losses.Loss):
    """Its curvature is unbounded, so its optimum is unknown."""

    @staticmethod
    def value(r):
        return r * r * r * r

    @staticmethod
    def derivative(r):
        return 4 * r * r * r


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def find_line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def make_wide_sparse_data():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((300, 200_000), density=1e-4, rng=rng, format="csr")
    return matrix, rng.normal(size=300)


CASES = {
    "targets": lambda: compare(X, np.c_[Y, -Y], vary={"lr": [0.1, 9]}, precondition="standardize"),
    "lasso": lambda: fit(X, Y, l1="cv", validation_fraction=0.2),
    "quantile": lambda: compare(X[:, 0], Y, vary={"quantile": [0.1, 0.9]}, loss="quantile"),
    "epsilon": lambda: fit(X, Y, loss="epsilon_insensitive", sample_weight=np.arange(50.0)),
    "wide": lambda: fit(*make_wide_sparse_data(), loss="huber", l2=0.1, method="sgd", lr=0.01, epochs=2),
    "overflow": lambda: compare(X[:, 0], Y, vary={"lr": [1e200, 50]}, method="sgd", degree=2, dtype="float32"),
    "custom loss": lambda: fit(X, Y, loss=Quartic(), lr=0.001),
    "degrees": lambda: compare(X[:, 0], Y, vary={"degree": [1, 2, 5], "intercept": [True]}),
    "exact": lambda: fit([1, 2, 3], [0, 0, 0], lr=0.1),
}


@pytest.mark.parametrize("case", CASES)
def test_all_plots_render_with_finite_limits(case):
    context = PlotContext.from_runs(CASES[case]())
    assert {"loss", "contour", "fit"} <= gallery.render_default_plots(context).keys()
    for plot in (plots.sweep, plots.final_loss, plots.residuals):
        ax = plot(context)
        ax.figure.draw_without_rendering()
        assert np.isfinite([ax.get_xlim(), ax.get_ylim()]).all()
    assert torch_gd.animate(context, frames=2).data.startswith(b"GIF")


def test_titles_name_plotted_target():
    run = fit(X, np.c_[Y, 5 * Y])
    for plot in (plots.contour, plots.fitted, plots.residuals):
        assert "y1, the first of 2" in plot(run).get_title()
    assert "summed over 2" in plots.loss(run).get_title()
    assert_allclose(find_line(plots.contour(run), "optimum").get_xydata()[0], run.theta[1:3, 0])


def test_each_objective_has_separate_optimum():
    runs = compare(X[:, 0], Y, vary={"l2": [0, 2.0]}, lr=0.1, epochs=10)
    optima = [fit(X[:, 0], Y, l2=l2) for l2 in (0, 2.0)]
    ax = plots.contour(runs)
    optimum_points = [line.get_xydata() for line in ax.lines if line.get_marker() == "*"]
    assert_allclose(np.concatenate(optimum_points), [optimum.theta for optimum in optima])
    assert len(ax.figure.axes) == 1  # no color bar
    for run, optimum in zip(runs, optima, strict=True):
        assert_allclose(find_line(plots.loss(runs), run.label).get_ydata(), run.history.loss - optimum.loss)
    assert "each run's own optimum" in get_legend_labels(plots.contour([fit(X, Y), fit(X, -Y)]))
    assert "optimum" in get_legend_labels(plots.contour([fit(X, Y), fit(X.copy(), Y, loss="half_mse")]))


def test_contours_are_isotropic_in_standardized_coordinates():
    run = fit(X[:, 0] * 30 + 100, Y, lr=0.2, precondition="standardize")
    ax = plots.contour(run)
    assert ax.get_aspect() == 1
    assert ax.get_xlabel().startswith("φ0")
    trajectory = find_line(ax, "batch").get_xydata()
    optimum = find_line(ax, "optimum").get_xydata()
    assert_allclose(trajectory[1], 0.4 * optimum[0])  # the first step points at the optimum
    loss_slice = LossSlice(
        Plane(run.diagnostics.evaluator, (0, 1), is_preconditioned=True), run.theta.numpy(), np.ones(2)
    )
    loss = loss_slice.evaluate_grid(optimum[0] - 1, optimum[0] + 1)[2]
    assert_allclose(loss, loss.T)
    assert_allclose(find_line(plots.contour(run, basis="theta"), "batch").get_xydata(), run.history.theta)


def test_loss_plots_include_validation_loss():
    run = fit(X, Y, lr=0.1, epochs=9, validation_fraction=0.3)
    ax = plots.loss(run)
    assert get_legend_labels(ax) == ["batch", "validation"]
    assert_allclose([curve.get_ydata() for curve in ax.lines[:2]], [run.history.loss, run.history.validation_loss])
    assert [curve.get_ydata()[0] for curve in plots.final_loss(run).lines] == [run.loss, run.validation_loss]


def test_path_plots_coefficients_and_selected_strength():
    run = fit(X, Y, l1="cv")
    ax = plots.path([fit(X, Y), run])
    assert_allclose(find_line(ax, "x2").get_xydata(), np.c_[run.path.values, run.path.theta[:, 2]])
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), run.path.validation_loss)
    assert find_line(ax, f"selected: l1={run.options.l1:.3g}").get_xdata()[0] == run.options.l1


def test_diverged_run_does_not_expand_axis_limits():
    runs = compare(X[:, 0], Y, vary={"lr": [0.1, 30]}, epochs=100)
    for plot in (plots.contour, plots.fitted, plots.residuals):
        assert np.ptp(plot(runs).get_ylim()) < 3 * np.ptp(plot(runs[0]).get_ylim())
    ax = plots.loss(runs)
    assert ax.get_ylim()[1] <= 100 * runs[0].history.loss[0]
    assert get_legend_labels(ax)[1] == "lr=30 (diverged)"


@pytest.mark.parametrize("plot", PLOT_FUNCTIONS[:4])
def test_legend_of_twelve_runs_fits_small_subplot(plot):
    runs = compare(X[:, 0], 1e3 * Y, vary={"lr": [0.01, 0.02, 0.05, 0.1], "momentum": [0, 0.3, 0.6]}, epochs=20)
    figure = Figure(figsize=(8, 6), layout="constrained")
    ax = plot(runs, figure.subplots(2, 2)[0, 0])
    figure.draw_without_rendering()
    assert len({find_line(ax, label).get_color() for label in runs.labels}) == 12
    assert set(runs.labels) <= set(get_legend_labels(ax))
    box = ax.get_legend().get_window_extent()
    assert ax.bbox.contains(*box.p0)
    assert ax.bbox.contains(*box.p1)
    ticks = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert not any(left.overlaps(right) for left, right in itertools.pairwise(ticks))


def test_legend_labels_name_differing_options_and_are_escaped():
    assert get_legend_labels(plots.loss([fit(X, Y, lr=lr, epochs=5) for lr in (0.1, 0.2)])) == ["lr=0.1", "lr=0.2"]
    runs = [fit(X, Y, label=label) for label in ("_first", r"$\no$")]
    ax = plots.loss(runs)
    ax.figure.draw_without_rendering()
    assert get_legend_labels(ax) == [" _first", r"\$\no\$"]


@pytest.mark.parametrize("plot", [*PLOT_FUNCTIONS[:4], plots.sweep])
def test_xlim_and_ylim_set_axis_limits(plot):
    ax = plot(fit(X[:, 0], Y, lr=0.1), xlim=(1, 2), ylim=[0.5, 7])
    assert (ax.get_xlim(), ax.get_ylim()) == ((1, 2), (0.5, 7))


@pytest.mark.parametrize(
    ("draw", "expected_message"),
    [
        (lambda run: plots.contour(run, xlim=(2, 1)), "xlim must be two finite numbers"),
        (lambda run: plots.loss(run, ylim=(0, 1)), "logarithmic"),
        (lambda run: plots.contour(run, components=(1, 9)), "indices below 4"),
        (lambda run: plots.contour(run, basis="white"), r"basis must be .* got 'white'"),
        (lambda run: plots.contour([run, fit(X, Y, l2=1)], basis="descent"), "needs one objective"),
        (lambda run: plots.path(run), "l1='cv'"),
        (lambda run: plots.loss([]), "at least one"),
        (lambda run: torch_gd.animate(run, frames=1), "at least 2; got 1"),
        (lambda run: torch_gd.animate(run, "descent.txt"), r"one of \.gif"),
    ],
)
def test_invalid_argument_raises_config_error(draw, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        draw(fit(X, Y, lr=0.1))


def test_modified_training_data_raises_data_error(set_limits):
    set_limits(max_copied_input_values=0)
    mutable_X = X.copy()
    run = fit(mutable_X, Y)
    mutable_X *= 2
    with pytest.raises(DataError, match=r"changed|modified"):
        plots.fitted(run)


def test_missing_glyph_uses_fallback_font_or_warns(monkeypatch):
    # Matplotlib ships this font, which has a glyph that its default one lacks.
    font_path = fonts.font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(fonts, "list_system_fonts", lambda: [font_path])
    monkeypatch.setattr(fonts, "find_font_family", fonts.find_font_family.__wrapped__)
    (text,) = plots.loss(fit(X, Y, label="ℊ")).get_legend().get_texts()
    assert text.get_fontfamily()[-1] == "STIXGeneral"
    with pytest.warns(Notice, match="No installed font has 价格"):
        plots.loss(fit(X, Y, label="价格"))


@pytest.mark.parametrize(
    ("options", "expected_passes"),
    [
        ({}, 0),
        ({"lr": 0.1, "epochs": 3}, 1),
        ({"lr": 0.1, "epochs": 3, "degree": 2}, 1),
        ({"lr": 0.1, "epochs": 3, "loss": "huber"}, 0),
    ],
)
def test_plots_read_streamed_data_at_most_once(options, expected_passes):
    inputs = as_inputs(*make_regression_data(100_000, 2), None, Options())
    read_sizes = []

    def read_and_count_rows(start, stop):
        read_sizes.append(stop - start)
        return inputs.dataset.read_rows(start, stop)

    run = fit_model(
        replace(inputs, dataset=replace(inputs.dataset, read_rows=read_and_count_rows, in_memory_block=None)),
        RunSpec(Options(**options)),
    )
    read_sizes.clear()
    context = PlotContext.from_runs(run)
    gallery.render_default_plots(context)
    plots.contour(context, zoom=True)
    plots.sweep(context)
    assert expected_passes <= sum(read_sizes) / 100_000 < expected_passes + 0.05  # the margin is for the sample


def test_plots_draw_runs_on_supplied_axes():
    runs = [fit(X[:, 0], Y, method=method, lr=0.01, epochs=9, record="step") for method in ("batch", "sgd")]

    def get_plotted_points(plot, label):
        ax = Figure().add_subplot()
        assert plot(runs, ax) is ax
        return find_line(ax, label).get_xydata()

    assert_allclose(get_plotted_points(plots.contour, "SGD"), runs[1].history.theta)
    assert_allclose(get_plotted_points(plots.contour, "optimum")[0], torch_gd.normal_equation(X[:, 0], Y))
    assert_allclose(get_plotted_points(plots.loss, "batch")[:, 1], runs[0].history.loss - fit(X[:, 0], Y).loss)
    x, predictions = get_plotted_points(plots.fitted, "SGD").T
    assert_allclose(predictions, runs[1].predict(x))
    assert_allclose(get_plotted_points(plots.residuals, "batch").sum(1), Y)


def test_sweep_plots_slow_fast_and_divergent_learning_rates():
    slowest, slow, fast, divergent = (curve.get_ydata() for curve in plots.sweep(fit(X, Y)).lines)
    assert fast[-1] < slow[-1] < slowest[-1] < slowest[0] < divergent[-1]


@pytest.mark.parametrize("n_features", [1, 3])
def test_animation_has_distinct_frames(n_features, tmp_path):
    torch_gd.animate([fit(X[:, :n_features], Y, lr=0.1)], tmp_path / "a.gif", frames=4)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 4  # Pillow merges identical frames
