"""The command line, the run directory and saved models."""

import csv
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_gd
from torch_gd.system.storage import FORMAT_VERSION

ROOT = Path(__file__).parents[2]
TABLE = "size,zone,price\n1.5,n,4\n2.5,s,9\n3.5,n,8\n4.5,s,13\n5.5,n,12\n"  # price = 1 + 2 size + 3 [zone is s]
FIT_ARGV = ("fit", "t.csv", "--target", "price", "output.plots=false")
EXPECTED_THETAS = {
    "worked_batch": ([0.0187328965, 1.9917593667], 1e-9),
    "worked_sgd": ([0.0792, 0.1976], 1e-12),
    "worked_minibatch": ([4, 3], 0.5),
    "noisy_line": ([4, 3], 0.3),
    "logistic": ([0.5, 2, -1], 0.15),
    "quadratic": ([2, 1, 0.5], 0.1),
}


@pytest.fixture(autouse=True)
def write_table(cli):
    Path("t.csv").write_text(TABLE)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_config_runs_with_command_in_its_first_line(path, cli):
    program, command, config = shlex.split(path.read_text(encoding="utf-8").splitlines()[0].removeprefix("#"))
    assert (program, ROOT / config) == ("torch-gd", path)
    overrides = ["data.synthetic.rows=1e5"] if "large" in path.stem else []
    result = cli.run(command, path, *overrides)
    expected_plots = {"coefficients", "residuals", "qq"} if path.stem == "house_prices" else {"contour", "fit", "loss"}
    assert {file.stem for file in Path("run/plots").iterdir()} == expected_plots
    if path.stem in EXPECTED_THETAS:
        expected_theta, tolerance = EXPECTED_THETAS[path.stem]
        assert_allclose(result["theta"], expected_theta, atol=tolerance)
    elif "large" in path.stem:
        assert result["recovery_error"] < 0.03
    else:
        assert result["converged"]
        assert result["r2"] > 0.98


def test_method_override_reports_unused_options(method, cli):
    cli.run("train", ROOT / "configs/house_prices.yaml", f"train.method={method}", "output.plots=false")
    assert cli.err == ("" if method == "minibatch" else f"note: batch_size is not used with method={method}.\n")


def test_demo_compares_three_methods_on_both_engines(cli):
    runs = cli.run("demo", "train.epochs=30", "output.sweep=true")["runs"]
    names = {f"{run['method']}-{run['engine']}" for run in runs}
    assert len(names) == 6
    assert names == {path.name for path in Path("run/tensorboard").iterdir()}
    assert all(run["engines_differ"] < 1e-10 for run in runs)
    assert all(run["distance"] < 0.6 for run in runs)
    assert "normal equation" in cli.out
    assert Path("run/plots/sweep.png").exists()


def test_comparison_continues_after_divergence(cli):
    runs = cli.run("demo", "train.epochs=5", "compare.sgd.lr=50", "output.plots=false")["runs"]
    assert {run["method"] for run in runs} == {"batch", "minibatch"}
    assert "sgd: Descent diverged" in cli.err


def test_fit_and_predict_commands_round_trip(cli, device):
    result = cli.run(*FIT_ARGV, f"train.device={device}")
    assert result["coefficients"] == pytest.approx({"intercept": 1, "size": 2, "zone=s": 3})
    assert (result["rows"], result["converged"]) == (5, True)
    assert "zone=s" in cli.out
    assert "R² 1" in cli.out
    Path("new.csv").write_text("note,Zone,size\n=1+1,s,10\nb,s,\nc,east,1\nd,n,0\n")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new.csv").out)))
    assert [row["prediction"] and round(float(row["prediction"]), 9) for row in rows] == [24, 11, 4.2, 1]
    assert "east" in cli.err
    assert not rows[0]["note"].startswith("=")
    saved = torch_gd.load("run", device)
    assert_allclose(saved.predict(pd.DataFrame({"zone": ["s"], "size": [10]})).cpu(), [24])
    assert cli.run("train", "run/config.yaml", out="again")["theta"] == result["theta"]


def test_saved_polynomial_predictions_match_fit(cli):
    years = np.arange(1990.0, 2025)
    y = np.sin(years / 5)
    pd.DataFrame({"year": years, "price": y}).to_csv("t.csv", index=False)
    cli.run(*FIT_ARGV, "model.degree=9")
    assert_allclose(torch_gd.load("run").predict(years), torch_gd.fit(years, y, degree=9).predict(years), atol=1e-12)


def test_format_1_run_loads_and_resumes(cli):
    shutil.copytree(ROOT / "tests/format_1", "stored")
    assert_allclose(torch_gd.load("stored/run").predict([[10, 1]]), [24], rtol=0.05)
    resumed = cli.run("train", "stored/config.yaml", "--resume", "train.epochs=60", out="stored/run")
    assert_allclose(resumed["theta"], cli.run("train", "stored/config.yaml", "train.epochs=60")["theta"], rtol=1e-10)


def test_fit_reads_weights_and_validation_data_from_files(cli):
    Path("t.csv").write_text("x,w,price\n0,1,0\n0,3,4\n1,1,5\n")
    Path("v.csv").write_text("price,x,w\n9,2,1\n")
    result = cli.run(*FIT_ARGV, "data.sample_weight=w", "data.validation_data=v.csv")
    assert [*result["theta"], result["validation_loss"]] == pytest.approx([3, 2, 4])
    events = EventAccumulator("run/tensorboard/batch-manual").Reload()
    assert events.Scalars("loss/validation")[-1].value == pytest.approx(4)


def test_column_names_are_escaped_in_output(cli):
    Path("t.csv").write_text('intercept,"$\\bad{$ \x1b[2J",price\n1,2,3\n2,1,5\n4,4,4\n3,9,1\n')
    result = cli.run(*FIT_ARGV[:-1])
    assert "\x1b" not in cli.out
    assert len(result["coefficients"]) == 3


def test_train_script_prints_to_ascii_stdout():
    command = [
        sys.executable,
        ROOT / "scripts/train.py",
        ROOT / "configs/worked_sgd.yaml",
        "output.plots=false",
    ]
    assert b"0.1976" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_run_never_overwrites_existing_files(cli):
    cli.run(*FIT_ARGV)
    original_contents = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "--resume" in cli.run_and_get_error(*FIT_ARGV, "--out", "run")
    assert "not empty" in cli.run_and_get_error(*FIT_ARGV, "--out", ".", "--resume")
    assert "is a file" in cli.run_and_get_error(*FIT_ARGV, "--out", "t.csv")
    with FileLock("run/.lock"):
        assert "Another process" in cli.run_and_get_error(*FIT_ARGV, "--out", "run", "--resume")
    assert all(path.read_bytes() == content for path, content in original_contents.items() if path.name != ".lock")
    for _ in range(2):
        assert cli(*FIT_ARGV).code == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_predict_rejects_missing_corrupted_and_newer_models(cli):
    assert "no model" in cli.run_and_get_error("predict", "run", "t.csv")
    cli.run(*FIT_ARGV)
    weights_path, metadata_path = Path("run/model.safetensors"), Path("run/model.json")
    valid_bytes = weights_path.read_bytes()
    for corrupted_bytes in (valid_bytes[:-3], valid_bytes[:-3] + b"\x01" + valid_bytes[-2:], b""):
        weights_path.write_bytes(corrupted_bytes)
        assert "damaged" in cli.run_and_get_error("predict", "run", "t.csv")
    weights_path.write_bytes(valid_bytes)
    metadata = json.loads(metadata_path.read_text())
    for change, expected_message in (({"degree": 2}, "damaged"), ({"format_version": FORMAT_VERSION + 1}, "Upgrade")):
        metadata_path.write_text(json.dumps(metadata | change))
        assert expected_message in cli.run_and_get_error("predict", "run", "t.csv")
