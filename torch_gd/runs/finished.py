"""`torch-gd compare RUN_DIR ...`: a table and the loss curves of finished runs, from their files alone."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from torch_gd.config.loading import read_config_values
from torch_gd.config.options import Options
from torch_gd.config.vary import label_differences
from torch_gd.errors import RunError
from torch_gd.model.losses import LOSSES, build_loss
from torch_gd.results.comparison import Comparison, format_comparison
from torch_gd.results.diagnostics import Diagnostics
from torch_gd.results.result import History, Result
from torch_gd.runs.directory import SWEEP_RUNS_DIRECTORY
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.files import fill_empty_directory, write_atomically
from torch_gd.system.formatting import escape_unprintable
from torch_gd.system.storage import make_corruption_error, read_arrays, read_json

TABLE_FILE = "comparison.txt"
MAX_PLOT_LABEL_LENGTH = 50  # with a longer label, the plots name the runs by their directories
DATA_KEY_PREFIXES = ("data.", "formula")  # of the settings that change the checksum of the encoded data


class FinishedRun(NamedTuple):
    """The content of a run directory."""

    directory: Path
    result: Result  # without a model or training data
    settings: dict[str, Any]  # the options, and the keys of `data` by their full names
    fingerprint: str  # of the data
    error: str | None  # if it diverged


def compare_finished_runs(directories: list[Path], output_directory: Path | None) -> str:
    """Return a table of the runs, labeled by the settings that differ. A sweep's directory stands for its runs.

    With `output_directory`, also write the table and the plots of the losses there.

    Raises:
        RunError: if a directory has no finished run, or `output_directory` is not empty.
    """
    runs = [_read_run(run_directory) for directory in directories for run_directory in _list_runs(directory)]
    for run, label in zip(runs, _make_labels(runs), strict=True):
        run.result.label = label
    comparison = Comparison([run.result for run in runs], {run.result.label: run.error for run in runs if run.error})
    table = escape_unprintable(format_comparison(comparison, {"directory": [str(run.directory) for run in runs]}))
    if output_directory is None:
        return table

    from torch_gd.report.gallery import render_default_plots  # matplotlib imports slowly

    if max(map(len, comparison.labels)) > MAX_PLOT_LABEL_LENGTH:
        common_parent = os.path.commonpath([run.directory.resolve().parent for run in runs])
        for run in runs:
            run.result.label = str(run.directory.resolve().relative_to(common_parent))
    with fill_empty_directory(output_directory, [TABLE_FILE]):
        images = render_default_plots(comparison)
        write_atomically(output_directory / TABLE_FILE, f"{table}\n".encode())
        for name, png in images.items():
            write_atomically(output_directory / "plots" / f"{name}.png", png)
    return table + escape_unprintable(f"\n\nSaved in {output_directory}")


def _list_runs(directory: Path) -> list[Path]:
    if not (directory / "run.json").is_file():
        hint = "Pass run directories, or one config."
        if any(directory.glob("*/run.json")):
            hint = f"To compare the runs in it, pass {directory / '*'}."
        raise RunError(f"{directory} is not a run directory: it has no run.json. {hint}")
    identity = read_json(directory / "run.json")
    if identity.get("command") != "compare":
        return [directory]
    if not isinstance(identity.get("runs"), list):
        raise RunError(f"{directory} is a sweep of a version that kept only one run. Run its config.yaml again.")
    return [directory / SWEEP_RUNS_DIRECTORY / Path(str(name)).name for name in identity["runs"]]


def _read_run(directory: Path) -> FinishedRun:
    if not (directory / "result.json").exists():
        raise RunError(f"The run in {directory} has not finished. Continue it with --resume.")
    identity, report = read_json(directory / "run.json"), read_json(directory / "result.json")
    history = read_arrays(directory / "history.safetensors")
    config_path = directory / "config.yaml"
    data = read_config_values(config_path).get("data", {}) if config_path.exists() else {}
    try:
        # A run of an earlier version lacks the keys of later options, and has their defaults.
        settings = dict(Options()) | identity["settings"]
        settings["dtype"] = settings["dtype"].removeprefix("torch.")
        result = _build_result(report, History(**history), settings)
        data_settings = {f"data.synthetic.{key}": value for key, value in (data.get("synthetic") or {}).items()}
        data_settings |= {f"data.{key}": value for key, value in data.items() if key not in ("synthetic", "x", "y")}
        if result.options.has_automatic_lr or result.options.tol:
            del settings["epochs"]  # only an upper bound
        if result.options.cv_penalty_name and settings["standardize_penalty"]:
            settings["standardize_penalty"] = "auto"  # from which cross-validation derived it
        return FinishedRun(directory, result, settings | data_settings, str(identity["data"][0]), report.get("error"))
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise make_corruption_error(directory / "result.json", error) from None


def _build_result(report: dict[str, Any], history: History, settings: dict[str, Any]) -> Result:
    """Return a result with what the table and the loss plots read. JSON has null in place of NaN."""
    has_builtin_loss = settings["loss"] in LOSSES
    keys = [key for key in Options.model_fields if key != "loss" or has_builtin_loss]
    options = Options.model_construct(**{key: settings[key] for key in keys})
    classes = tuple(report["classes"]) if "classes" in report else None
    loss, diverged = np.nan if report["loss"] is None else report["loss"], report.get("diverged", False)
    n_targets = len(report.get("targets", ["y"]))
    final_point = Trajectory.create([], [], np.empty((0, 0, n_targets)), np.empty((0, n_targets)), [])
    diagnostics = Diagnostics(None, final_point, loss, n_targets, diverged, imputes=False)
    diagnostics.training_scores = {key: [report[key]] for key in ("mse", "accuracy") if report.get(key) is not None}
    return Result(
        history.theta[-1],
        nn.Identity(),
        features=0,
        encoding=None,
        targets=n_targets,
        classes=classes,
        loss_function=build_loss(options, classes) if has_builtin_loss else None,
        history=history,
        options=options,
        rows=report["rows"],
        epochs=report["epochs"],
        steps=report["steps"],
        seconds=report["seconds"],
        loss=loss,
        validation_loss=report.get("validation_loss"),
        validation_scores=report.get("validation_scores"),
        solver=report.get("solver", ""),
        backend=None,
        path=None,
        diagnostics=diagnostics,
        diverged=diverged,
    )


def _make_labels(runs: list[FinishedRun]) -> list[str]:
    """Label the runs by the settings that differ, and by their data's checksum if no setting identifies it."""
    all_settings = [{key: value for key, value in run.settings.items() if value is not None} for run in runs]
    if len({run.fingerprint for run in runs}) == 1:  # whatever its path, and whether or not a config describes it
        all_settings = [{key: value for key, value in s.items() if not key.startswith("data.")} for s in all_settings]
    elif len({repr([item for item in s.items() if item[0].startswith(DATA_KEY_PREFIXES)]) for s in all_settings}) == 1:
        all_settings = [s | {"data": run.fingerprint[-8:]} for s, run in zip(all_settings, runs, strict=True)]
    differing_keys = {key for s in all_settings for key in s if s[key] != all_settings[0].get(key)}
    for settings, run in zip(all_settings, runs, strict=True):
        for key in differing_keys.intersection(run.result.options.find_inapplicable_options()):
            settings.pop(key, None)  # such as the batch_size of method=batch
    if all(settings == all_settings[0] for settings in all_settings):
        all_settings = [{"method": settings["method"]} for settings in all_settings]
    return label_differences(all_settings)
