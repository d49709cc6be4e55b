"""Write the model, the history and the metrics of a run that has ended."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from torch_gd.model.hypotheses import FeatureMapModel, Linear
from torch_gd.model.losses import LOSSES
from torch_gd.results.comparison import Comparison
from torch_gd.results.prediction import has_identity_link
from torch_gd.results.result import Result
from torch_gd.results.serialization import ARRAYS_FILE, DESCRIPTION_FILE
from torch_gd.runs.saved import build_report, save_run
from torch_gd.runs.sources import Source
from torch_gd.runs.workspace import Workspace
from torch_gd.system.devices import to_host
from torch_gd.system.files import write_atomically
from torch_gd.system.storage import write_arrays, write_json


def write_result(
    workspace: Workspace, directory: Path, result: Result, source: Source, extra_fields: dict[str, Any] | None = None
) -> None:
    """Write the history, the model unless the run diverged, and last `result.json`. This is a collective call."""
    report = build_run_report(result, source) | (extra_fields or {})

    def write_files() -> None:
        if result.diverged or _needs_custom_code(result):
            write_arrays(directory / "history.safetensors", vars(result.history))
            for file_name in (DESCRIPTION_FILE, ARRAYS_FILE):  # from before the run was resumed for more epochs
                (directory / file_name).unlink(missing_ok=True)
        else:
            save_run(directory, result)
        if _needs_custom_code(result) and not result.diverged:
            tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in result.model.state_dict().items()}
            write_atomically(directory / "state_dict.safetensors", safetensors.torch.save(tensors))
        write_json(directory / "result.json", report)

    workspace.run_on_rank_zero(write_files)


def build_run_report(result: Result, source: Source) -> dict[str, Any]:
    """Return the content of a run's `result.json`."""
    report = build_report(result) | {"label": result.label, "diverged": result.diverged}
    if (recovery_error := compute_recovery_error(result, source)) is not None:
        report["recovery_error"] = recovery_error
    return report


def compute_recovery_error(result: Result, source: Source) -> float | None:
    """Return the largest absolute difference between θ and the true θ of synthetic data; None for other data."""
    if source.true_theta is None or result.diverged or source.true_theta.shape != result.theta.shape:
        return None
    return float(np.abs(to_host(result.theta) - source.true_theta).max())


def select_saved_run(comparison: Comparison) -> Result:
    """Return the best run, or else the first that did not diverge, or else the first."""
    return comparison.best or next((run for run in comparison if not run.diverged), comparison[0])


def write_sweep_result(
    workspace: Workspace, comparison: Comparison, sources: list[Source], run_fields: list[dict[str, Any]] | None = None
) -> None:
    """Copy one run to the top of the sweep's directory, with the reports of all runs in its `result.json`."""
    assert workspace.directory is not None
    saved = select_saved_run(comparison)
    reports = [build_run_report(run, source) for run, source in zip(comparison, sources, strict=True)]
    if run_fields is not None:
        reports = [report | fields for report, fields in zip(reports, run_fields, strict=True)]
    fields = {"label": None if saved.diverged else saved.label, "runs": reports}
    write_result(workspace, workspace.directory, saved, sources[comparison.runs.index(saved)], fields)


def _needs_custom_code(result: Result) -> bool:
    """Return whether predictions need the user's module, feature map or inverse link, which `load` cannot restore."""
    has_custom_link = type(result.loss_function) not in LOSSES.values() and not has_identity_link(result.loss_function)
    return has_custom_link or not isinstance(result.model, Linear) or isinstance(result.model, FeatureMapModel)
