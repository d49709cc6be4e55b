"""Runs of formats 1 and 2 load, predict and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.system.storage import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")
TESTS_DIRECTORY = Path(__file__).parents[1]
FORMAT_1_DIRECTORY = TESTS_DIRECTORY / "format_1/tables"
FORMAT_1_EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", FORMAT_1_EXPECTED["runs"])
def test_format_1_run_predicts_and_resumes_with_original_terms(name, cli):
    shutil.copytree(FORMAT_1_DIRECTORY, "stored")
    expected = FORMAT_1_EXPECTED["runs"][name]
    new_rows = pd.DataFrame(FORMAT_1_EXPECTED["new_rows"])
    if "predictions" in expected:
        assert_allclose(torch_gd.load(f"stored/{name}").predict(new_rows), expected["predictions"], rtol=1e-12)
    overrides = [f"train.epochs={expected['more_epochs']}"] if expected["more_epochs"] else []
    for _ in range(2):  # the second time, from the current format
        resumed = cli.run("train", f"stored/{name}.yaml", "--resume", *overrides, out=f"stored/{name}")
        assert list(resumed["coefficients"]) == list(expected["resumed"])
        assert resumed["format_version"] == FORMAT_VERSION
        if name == "unfinished":  # SGD with lr="auto" may end anywhere within its tolerance
            assert resumed["converged"]
            assert resumed["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        else:
            assert resumed["coefficients"] == pytest.approx(expected["resumed"], rel=1e-8, abs=1e-10)
        assert "run again" not in cli.err or name in ("no_rate", "unfinished")


@pytest.mark.parametrize("name", ["given_rate", "no_rate", "lasso"])
def test_format_2_run_predicts_and_resumes(name, cli):
    shutil.copytree(TESTS_DIRECTORY / "format_2", "stored")
    shutil.copy(FORMAT_1_DIRECTORY / "table.csv", "stored")
    expected = json.loads(Path("stored/expected.json").read_text(encoding="utf-8"))[name]
    saved = torch_gd.load(f"stored/{name}")
    new_rows = pd.read_csv("stored/table.csv").head(4)
    assert_allclose(saved.predict(new_rows), expected["predictions"], rtol=1e-12)
    if "lower" in expected:
        assert_allclose(saved.predict_interval(new_rows)[0], expected["lower"], rtol=1e-12)
    overrides = ["train.epochs=30"] if name == "given_rate" else []
    resumed = cli.run("train", f"stored/{name}.yaml", "--resume", *overrides, out=f"stored/{name}")
    assert_allclose(resumed["theta"], expected["resumed"], rtol=1e-8, atol=1e-10)


def test_format_1_checkpoint_restarts_when_preconditioner_differs(cli, monkeypatch, set_limits):
    shutil.copytree(FORMAT_1_DIRECTORY, "stored")
    monkeypatch.setattr(
        "torch_gd.preconditioning.selection.estimate_whitening_cost", lambda problem, ridge: float("inf")
    )
    set_limits(max_whitened_columns=0)
    resumed = cli.run("train", "stored/no_rate.yaml", "--resume", out="stored/no_rate")
    assert "run again" in cli.err
    assert resumed["converged"]
    assert resumed["loss"] == pytest.approx(FORMAT_1_EXPECTED["runs"]["no_rate"]["loss"], rel=1e-8)


@pytest.mark.parametrize("run_name", ["format_1/tables/no_rate", "format_2/lasso"])
def test_evaluate_reads_loss_of_stored_run_from_run_json(run_name, tmp_path):
    frame = pd.read_csv(TESTS_DIRECTORY / "format_1/tables/table.csv")
    directory = shutil.copytree(TESTS_DIRECTORY / run_name, tmp_path / "run")
    scores = torch_gd.load(directory).evaluate(frame)
    assert scores["loss"] == pytest.approx(scores["rmse"] ** 2)
    (directory / "run.json").unlink()
    assert np.isnan(torch_gd.load(directory).evaluate(frame)["loss"])
