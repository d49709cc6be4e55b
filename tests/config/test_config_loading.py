"""Config files and overrides: parsing, validation and error messages."""

import subprocess
import sys
from pathlib import Path

import pytest

from torch_gd.config.demo import NOISY_LINE
from torch_gd.config.loading import build_config, dump_config, load_config

ROOT = Path(__file__).parents[2]
DATA = "data: {x: [1, 2, 3], y: [2, 4, 6]}\n"
ALIAS_BOMB = "a: &a0 [1, 1]\n" + "".join(f"b{i}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "expected_fragments"),
    [
        (DATA + "train: {methd: sgd}", ["train.methd", "Did you mean train.method"]),
        (DATA + "train: {degree: 2}", ["Did you mean model.degree"]),
        (DATA + "defaults: [base]", ["extends"]),
        (DATA + "train: {loss: cross_entropy}", ["Did you mean softmax"]),
        (DATA + "lr: 0.1", ["Did you mean train.lr"]),
        (DATA + "train: {lr: {schedule: inverse_time, t0: 1, t2: 3}}", ["train.lr.t2"]),
        (DATA + "train: {lr: {schedule: inverse_time, t0: 1}}", ["train.lr.t1 is missing"]),
        (DATA + "train: {lr: {schedule: cosine, start: -1}}", ["train.lr.start cannot be -1"]),
        (DATA + "train: {lr: {schedule: step}}", ["train.lr cannot be", "inverse_time"]),
        (DATA + "train: {lr: -0.1}", ["train.lr cannot be -0.1", "above 0"]),
        (DATA + "train: {lr: .inf}", ["train.lr cannot be inf"]),
        (DATA + "train:\n  lr: 0,01", ["train.lr cannot be '0,01'"]),
        (DATA + "train: {epochs: many}", ["train.epochs cannot be 'many'", "integer"]),
        (DATA + "train: {method: adam}", ["train.method cannot be 'adam'", "minibatch"]),
        (DATA + "model: {intercept: no}", ["model.intercept cannot be 'no'", "false"]),
        (DATA + "train: {lr: 1, lr: 2}", ["line 2", "duplicate key", "lr"]),
        (DATA + "train:\n\tlr: 1", ["line 3", "spaces"]),
        (DATA + "train: 3", ["train cannot be 3"]),
        (DATA + "compare: {sgd: {lrr: 1}}", ["compare.sgd.lr?"]),
        (DATA + "compare: {sdg: {lr: 1}}", ["sdg", "sgd"]),
        (DATA + "train: {lr: !!python/object/apply:os.getcwd []}", ["Cannot read"]),
        (DATA + "train: {device: cuda:99}", ["device=cpu"]),
        (DATA + "train: {lr: 0.1, init: [1]}", ["init has 1"]),
        (DATA + "train: {lr: 5}", ["diverged"]),
        ("data: {x: [1, 2], y: [1]}", ["2 rows and y has 1"]),
        ("data: {x: [1, .nan], y: [1, 2]}", ["data.x"]),
        ("data: {path: missing.csv, target: y}", ["missing.csv"]),
        ("data: {path: a.csv}", ["target is missing"]),
        ("data: {synthetic: {theta: [1, 2, 3]}}", ["theta has 3 values"]),
        ("train: {}", ["data is missing"]),
        ("", ["mapping"]),
        (ALIAS_BOMB, ["200,000 values"]),
        ("data: &a [*a]", ["200,000 values"]),
        ("data: " + "[" * 100_000, ["20 deep"]),
        ("#" * 1_000_001, ["1,000,000 bytes"]),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_invalid_config_gives_error_message_and_creates_no_directory(text, expected_fragments, cli):
    Path("run.yaml").write_text(text)
    message = cli.run_and_get_error("train", "run.yaml", "--out", "new/run")
    for fragment in expected_fragments:
        assert fragment in message
    assert len(message) < 500, message
    assert not Path("new").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_accepts_bom_crlf_and_scientific_notation(encoding, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "# θ\n" + DATA + "model:\ntrain:\n  lr: 1e-3\n  epochs: 1e6\n", encoding, newline="\r\n"
    )
    train = load_config(tmp_path / "c.yaml").train
    assert (train.lr, train.epochs) == (0.001, 1_000_000)


def test_overrides_and_relative_paths_apply_and_round_trip(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/c.yaml").write_text("data: {path: a.csv, target: y}\ncompare: {sgd: {epochs: 9, seed: 4}}")
    monkeypatch.chdir(tmp_path)
    overrides = [
        "train.lr={schedule: cosine, start: 1}",
        "train.lr.end=1e-2",
        "train.epochs=3",
        "data.separator=,",
    ]
    config = load_config(Path("in/c.yaml"), [*overrides, "data.validation_data=2026"])
    assert (config.data.path, config.data.validation_data) == (
        str(tmp_path / "in/a.csv"),
        str(tmp_path / "2026"),
    )
    assert (config.train.lr.end, config.data.separator, config.compare) == (0.01, ",", {"sgd": {"seed": 4}})
    Path("dumped.yaml").write_text(dump_config(config))
    assert load_config(Path("dumped.yaml")).model_dump() == config.model_dump()


def test_demo_config_equals_example_file():
    assert load_config(ROOT / "configs/noisy_line.yaml") == build_config(NOISY_LINE)


@pytest.mark.parametrize("argv", [["--help"], ["demo", "train.lr=-1"], ["train", "missing.yaml"]])
def test_help_and_config_errors_do_not_import_torch(argv):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torch_gd", *argv], capture_output=True, text=True
    )
    assert "torch_gd.cli" in process.stderr
    assert "torch.nn" not in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(("text", "expected"), [("zip", ["zip"]), ("a b,2", ["a b", 2]), ("[a, b]", ["a", "b"])])
def test_column_list_override_needs_no_brackets(text, expected):
    data = {"path": "t.csv", "target": 1, "categorical": "zip"}
    config = build_config({"data": data}, [f"data.exclude={text}"])
    assert (config.data.exclude, config.data.categorical) == (expected, ["zip"])
