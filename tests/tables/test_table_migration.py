"""Resuming a format 2 run, written by version 0.1.0, whose table the current rules read differently.

The table has two-digit years, the year 9999, a footer that is not its statistic, and `£` in cp1252. The validation
file has codes without leading zeros. `expected.json` has the θ that 0.1.0 reaches in 10 epochs.
"""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from torch_gd.config.data import Data
from torch_gd.tables.files import load_table

STORED_DIRECTORY = Path(__file__).parents[1] / "format_2" / "table_rules"

pytestmark = pytest.mark.filterwarnings("ignore::torch_gd.Notice")


@pytest.fixture(autouse=True)
def stored_run(tmp_path):
    shutil.copytree(STORED_DIRECTORY, tmp_path, dirs_exist_ok=True)


def test_current_rules_read_stored_table_differently(tmp_path):
    dataset, encoding, *_ = load_table(Data(path=str(tmp_path / "table.csv"), target="y", encoding="cp1252"))
    assert dataset.n_samples == 25
    assert encoding.dates["born"].century_start != 1969
    assert {"until", "due"} <= set(encoding.dates) & set(encoding.indicator_columns)


def test_format_2_run_resumes_under_its_table_rules(cli):
    cli.run("train", "config.yaml", "train.epochs=7", "--resume")
    # The first resume rewrites run.json in the current format.
    result = cli.run("train", "config.yaml", "train.epochs=10", "--resume")
    assert "run again" not in cli.err
    assert_allclose(result["theta"], json.loads(Path("expected.json").read_text(encoding="utf-8"))["theta"], rtol=1e-8)
    date_input = json.loads(Path("run/model.json").read_text(encoding="utf-8"))["encoding"]["dates"]["born"]
    assert (date_input["century_start"], date_input["year_9999_is_missing"]) == (1969, False)


def test_format_2_run_rejects_modified_table(cli):
    Path("table.csv").write_bytes(Path("table.csv").read_bytes().replace(b"25/03/50", b"26/03/50"))
    assert cli("train", "config.yaml", "--resume", "--out", "run").code == 1
    assert "not the data" in cli.err
