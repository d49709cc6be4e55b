"""The model and the results in a run directory."""

import os
from pathlib import Path
from typing import Any

from torch_gd.errors import RunError
from torch_gd.results.predictor import Predictor
from torch_gd.results.result import Result
from torch_gd.results.serialization import ARRAYS_FILE, DESCRIPTION_FILE, deserialize_model
from torch_gd.runs.model_migration import migrate_model
from torch_gd.system.devices import select_device
from torch_gd.system.settings import use_standard_settings
from torch_gd.system.storage import make_corruption_error, read_arrays, read_json, write_arrays

# The attributes of `Result` that are copied into result.json.
REPORTED_ATTRIBUTES = (
    *("rows", "mse", "r2", "loss", "validation_loss", "validation_scores"),
    *("epochs", "steps", "solver", "converged", "excess", "seconds"),
)


def save_run(directory: Path, result: Result) -> None:
    """Write the model and the history."""
    result.write_model(directory)
    write_arrays(directory / "history.safetensors", vars(result.history))


@use_standard_settings()
def load(run_dir: str | os.PathLike[str], device: Any = "cpu") -> Predictor:
    """Load a saved model.

    Args:
        run_dir: the directory of a finished run, or one that `save` wrote.
        device: the device on which to predict.

    Returns:
        A model with `theta`, `coefficients`, `predict`, `evaluate`, `to_frame`, standard errors and intervals.

    Raises:
        RunError: if the directory has no model, or its files are corrupted or of a newer format.
    """
    directory = Path(run_dir)
    if not (directory / DESCRIPTION_FILE).exists():
        hint = "Pass a run directory."
        if (directory / "result.json").exists():
            hint = "Its run diverged, or its model needs your own code and is stored in state_dict.safetensors."
        elif (directory / "run.json").exists():
            hint = "The run has not finished: continue it with --resume or resume=True."
        raise RunError(f"{directory} contains no model. {hint}")
    description = read_json(directory / DESCRIPTION_FILE)
    arrays = read_arrays(directory / ARRAYS_FILE)
    selected_device = select_device(str(device))
    try:
        migrate_model(directory, description, arrays)
        stored = deserialize_model(description, arrays, selected_device)
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError) as error:
        raise make_corruption_error(directory / DESCRIPTION_FILE, error) from None
    return Predictor(
        stored.theta,
        stored.model,
        stored.encoding.n_features,
        stored.encoding if stored.has_column_names else None,
        targets=len(stored.encoding.targets),
        loss_function=stored.loss,
        classes=stored.classes,
        stored_diagnostics=stored.diagnostics,
    )


def build_report(result: Result) -> dict[str, Any]:
    """Return the content of `result.json`. All ranks call it together, after which one can save the run."""
    result.diagnostics.compute_all()
    std_errors, options = result.std_errors, result.options
    report = {
        "method": options.method,
        "engine": options.engine,
        "backend": result.backend and result.backend.name,
        "targets": result.target_names,
        "theta": result.theta.tolist(),
        "coefficients": result.coefficients,
        "std_errors": None if std_errors is None else std_errors.tolist(),
        "p_values": None if std_errors is None else result.p_values.tolist(),
        "cov_type": options.cov_type,
        "l1": options.l1,
        "l2": options.l2,
    }
    report |= {name: getattr(result, name) for name in REPORTED_ATTRIBUTES}
    if result.classes is not None:
        report |= {"classes": list(result.classes), "accuracy": result.accuracy}
    if result.targets > 1:
        report |= {f"{name}_by_target": values for name, values in result.training_scores.items()}
    return report
