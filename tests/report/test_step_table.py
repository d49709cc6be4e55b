"""The step table, versus the worked examples."""

import re

import pytest

import torch_gd

X, Y = [1, 2, 3], [2, 4, 6]


def test_step_table_matches_worked_batch_example(engine):
    table = torch_gd.step_table(torch_gd.fit(X, Y, lr=0.1, loss="half_sse", engine=engine), 2)
    assert " ".join(table.split()).endswith("2 [0, 1, 2] 0.1 [2, 2.8, 3.6] [8.4, 18.4] [0.36, 0.96]")


def test_step_table_matches_worked_sgd_example(engine):
    run = torch_gd.fit(X, Y, method="sgd", lr=0.01, sampling=[0, 2], epochs=1, loss="half_sse", engine=engine)
    assert " ".join(torch_gd.step_table(run).split()).endswith("2 [2] 0.01 [-5.92] [-5.92, -17.76] [0.0792, 0.1976]")


def test_step_table_rejects_invalid_arguments():
    run = torch_gd.fit(X, Y, lr=0.01)
    with pytest.raises(torch_gd.ConfigError, match="one run"):
        torch_gd.step_table([run])
    with pytest.raises(torch_gd.ConfigError, match="steps must be a positive integer; got 0"):
        torch_gd.step_table(run, 0)
    with pytest.raises(torch_gd.ConfigError, match="got lr='auto'"):
        torch_gd.step_table(torch_gd.fit(X, Y))


@pytest.mark.parametrize(
    ("loss", "y", "expected_cells"),
    [
        ("logistic", ["a", "b", "b"], "[0.5, -0.5, -0.5] [-0.166667, -0.666667] [0.166667, 0.666667]"),
        ("softmax", ["a", "b", "c"], "[-0.666667, 0.333333, 0.333333] [0, 0.333333] [0, -0.333333]"),
        ("poisson", [2, 1, 0], "[-1, 0, 1] [0, 0.666667] [0, -0.666667]"),
    ],
)
def test_step_table_shows_residuals_of_glm_predictions(loss, y, expected_cells):
    row = torch_gd.step_table(torch_gd.fit(X, y, loss=loss, lr=1.0, epochs=1)).splitlines()[3]
    assert " ".join(re.sub(r"-?[\d.]+e-1\d", "0", row).split()).endswith(expected_cells)
