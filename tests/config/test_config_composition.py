"""`extends`, `--dry-run`, `--help`, `--version`, and errors that are reported together."""

from importlib.metadata import version
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from torch_gd.config.help import SECTIONS
from torch_gd.config.loading import load_config

DATA = "data: {synthetic: {rows: 50}}\n"


def write_files(**texts):
    for name, text in texts.items():
        path = Path(*name.split("__")).with_suffix(".yaml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_extends_merges_chain_with_paths_relative_to_each_file(cli):
    write_files(
        shared__base="data: {path: a.csv, target: y}\ntrain: {lr: {schedule: cosine, start: 1, end: 0.5}, seed: 3}",
        shared__middle="extends: base.yaml\ntrain: {lr: {start: 2}, epochs: 7}",
        child="extends: shared/middle.yaml\ndata: {validation_data: v.csv}\nmodel:\ntrain: {seed: null}",
    )
    config = load_config(Path("child.yaml"), ["train.epochs=9"])
    assert config.data.path == str(Path("shared/a.csv").resolve())
    assert config.data.validation_data == str(Path("v.csv").resolve())
    assert (config.train.lr.start, config.train.lr.end, config.train.seed, config.train.epochs) == (2, 0.5, 0, 9)


def test_extends_replaces_other_source_and_schedule(cli):
    write_files(
        base="data: {path: a.csv, target: y}\ntrain: {lr: {schedule: cosine, start: 1, end: 0.5}}",
        child=f"extends: base.yaml\n{DATA}train: {{lr: {{schedule: power, start: 3}}}}",
    )
    config = load_config(Path("child.yaml"))
    assert (config.data.path, config.data.synthetic.rows, config.train.lr.schedule) == (None, 50, "power")


def test_empty_section_keeps_keys_of_base(cli):
    write_files(base=DATA + "train: {seed: 3}", child="extends: base.yaml\ntrain:\n")
    assert load_config(Path("child.yaml")).train.seed == 3


@pytest.mark.parametrize(
    ("base_text", "expected_message"),
    [
        ("extends: ../child.yaml", "circular: child.yaml -> shared/base.yaml -> shared/../child.yaml"),
        ("extends: missing.yaml", "shared/missing.yaml, which shared/base.yaml extends"),
        ("extends: [a, b]", "extends cannot be ['a', 'b']"),
        ("- 1", "shared/base.yaml must be a mapping"),
    ],
)
def test_invalid_base_config_reports_error(base_text, expected_message, cli):
    write_files(child="extends: shared/base.yaml\n" + DATA, shared__base=base_text)
    assert expected_message in cli.run_and_get_error("train", "child.yaml").replace("\\", "/")


def test_dry_run_prints_loadable_config_and_writes_nothing(cli):
    assert cli("fit", "missing.csv", "--formula", "log(y) ~ poly(a, 2) * x", "--dry-run", "--out", "run").code == 0
    assert YAML(typ="safe").load(cli.out)["model"]["formula"] == "log(y) ~ poly(a, 2) * x"
    assert "missing.csv, which does not exist" in cli.err
    assert not list(Path().iterdir())
    write_files(resolved=cli.out)
    assert cli.out == cli("train", "resolved.yaml", "--dry-run").out


def test_errors_of_all_sections_are_reported_once_each(cli):
    write_files(
        config="data: {synthetic: {rows: 0}}\nmodel: {degre: 2}\ntrain: {lr: {schedule: cosine, strat: 1}, l2: -1}\n"
        "compare: {sgd: {seed: a}}\nvary: {epochs: [0, 1], batch_size: [1, 2], noise: [1]}"
    )
    header, *lines = cli.run_and_get_error("compare", "config.yaml", "--dry-run").splitlines()
    keys = ["synthetic.rows", "model.degree?", "train.lr.start?", "train.l2", "compare.sgd.seed", "vary.epochs"]
    assert header == "error: 7 errors in the options:"
    assert all(key in line for key, line in zip([*keys, "vary.data.synthetic.noise?"], lines, strict=True))


@pytest.mark.parametrize(
    ("override", "expected_hint"),
    [
        ("train.lr=0.1,0.01", "vary.lr=0.1,0.01"),
        ("train.method=[sgd, batch]", "vary.method=sgd,batch"),
        ("train.l2=0,1", "vary.l2=0,1"),
        ("data.synthetic.noise=1,2", "vary.data.synthetic.noise=1,2"),
    ],
)
def test_list_of_values_suggests_valid_vary_override(override, expected_hint, cli):
    write_files(config=DATA)
    assert f"compare with {expected_hint}." in cli.run_and_get_error("train", "config.yaml", override)
    assert len(load_config(Path("config.yaml"), [expected_hint]).build_varied_runs()) == 2


@pytest.mark.parametrize("argv", [["--help"], ["train", "--help"], ["--version"]])
def test_help_lists_config_keys_and_version_prints(argv, cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(*argv)
    output = capsys.readouterr().out
    keys = ["extends", "vary", *(key for section in SECTIONS.values() for key in section.model_fields)]
    assert [text for text in ([version("torch-gd")] if "--version" in argv else keys) if text not in output] == []
