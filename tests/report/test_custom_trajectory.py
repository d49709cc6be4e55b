"""`plots.contour` draws the iterates of a user's own training loop."""

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data
from numpy.testing import assert_allclose

from torch_gd import ConfigError, fit, normal_equation, plots, textbook

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = make_regression_data(30, 1)
TRAJECTORY = textbook.manual.batch(X, Y, lr=0.1, epochs=8)
CONTAINERS = {
    "tensor": TRAJECTORY,
    "lists": TRAJECTORY.tolist(),
    "column_vectors": [theta.numpy()[:, None] for theta in TRAJECTORY],
    "parameters": [(theta[0].clone().requires_grad_(), torch.nn.Parameter(theta[None, 1:])) for theta in TRAJECTORY],
}


def get_points_by_label(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


@pytest.mark.parametrize("container", CONTAINERS)
def test_contour_draws_trajectory_and_optimum(container):
    points = get_points_by_label(plots.contour(CONTAINERS[container], X=X[:, 0], y=Y))
    assert_allclose(points["trajectory"], TRAJECTORY)
    assert_allclose(points["optimum"][0], normal_equation(X, Y))


def test_contour_accepts_design_matrix_with_column_of_ones():
    points = get_points_by_label(plots.contour(TRAJECTORY, X=np.c_[np.ones(30), X], y=Y))
    assert_allclose(points["optimum"][0], normal_equation(X, Y))


def test_contour_levels_match_those_of_equivalent_result():
    actual, expected = plots.contour(TRAJECTORY, X=X, y=Y), plots.contour(fit(X, Y, lr=0.1, epochs=8))
    assert_allclose(actual.collections[0].levels, expected.collections[0].levels)


def test_contour_labels_trajectories_and_marks_divergence():
    trajectories = {"stable": TRAJECTORY, "unstable": textbook.manual.batch(X, Y, lr=1e3, epochs=200)}
    ax = plots.contour(trajectories, X=X, y=Y)
    assert {"stable", "unstable (diverged)"} <= get_points_by_label(ax).keys()
    assert ax.get_xlim() == plots.contour(TRAJECTORY, X=X, y=Y).get_xlim()


def test_contour_limits_include_first_overshoot_if_all_runs_diverged():
    max_eigenvalue = np.linalg.norm(np.c_[np.ones(30), X], 2) ** 2 * 2 / 30
    trajectory = textbook.manual.batch(X, Y, lr=5 / max_eigenvalue, epochs=20)  # the loss grows up to 16-fold per step
    ax = plots.contour(trajectory, X=X, y=Y)
    assert ax.viewLim.contains(*trajectory[1].tolist())


@pytest.mark.parametrize(
    ("trajectory", "data", "expected_message"),
    [
        (TRAJECTORY, {}, "X=X, y=y"),
        (np.zeros((4, 3)), {"X": X, "y": Y}, "has 3 components; expected 2"),
        ([[0, 0], [1]], {"X": X, "y": Y}, "equal length"),
        ([], {"X": X, "y": Y}, "non-empty"),
        ([[np.nan, 0]], {"X": X, "y": Y}, "not finite"),
        (TRAJECTORY, {"X": X, "y": np.c_[Y, Y]}, "one target"),
    ],
)
def test_contour_rejects_invalid_trajectory(trajectory, data, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        plots.contour(trajectory, **data)


@pytest.mark.filterwarnings("error::torch_gd.ConvergenceWarning")
def test_contour_of_separable_classes_has_no_optimum_and_no_warning():
    ax = plots.contour([[0, 0], [-1, 1]], X=[1, 2, 3, 4], y=[0, 0, 1, 1], loss="logistic")
    assert "optimum" not in get_points_by_label(ax)
