"""The identity of a run, which `run.json` stores: its data and its settings. Only the same run can be resumed."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from torch_gd.config.options import Options
from torch_gd.data.dataset import Dataset
from torch_gd.errors import RunError
from torch_gd.inputs.conversion import Inputs
from torch_gd.runs.sources import Source
from torch_gd.system.distributed import Shard
from torch_gd.system.storage import make_corruption_error, read_json
from torch_gd.tables.fingerprint import compute_fingerprint
from torch_gd.training.preparation import PreparedProblem

NEW_RUN_HINT = "To start a new run, choose another output directory."
MUTABLE_SETTINGS = ("cov_type", "stream")  # they change neither the objective nor the meaning of the checkpoint
FORMAT_1_SETTINGS = ("binary_powers", "frequency_weights")  # format 1 implied them, so it has no such keys
STRENGTH_RTOL = 1e-6  # another machine may compute the same grid with other rounding errors


def compute_inputs_fingerprint(inputs: Inputs) -> str:
    """Return a checksum of the training and validation rows of all ranks. This is a collective call."""

    def compute_local_fingerprint(dataset: Dataset) -> str:
        return compute_fingerprint(replace(dataset, shard=Shard(0, dataset.n_local_samples)))

    datasets = [dataset for dataset in (inputs.dataset, inputs.validation) if dataset is not None]
    return "+".join(inputs.dataset.shard.all_gather("".join(map(compute_local_fingerprint, datasets))))


def describe_run(source: Source, prepared: PreparedProblem) -> dict[str, Any]:
    """Return the identity of a single run. This is a collective call."""
    inputs, spec = source.inputs, prepared.spec
    dataset = inputs.dataset
    settings = {name: _describe_value(value) for name, value in prepared.requested_options}
    settings |= {name: _describe_object(value) for name, value in vars(spec.customization).items() if value is not None}
    for name, values in (("groups", inputs.groups), ("order_by", inputs.order_keys)):
        if values is not None:
            settings[name] = "+".join(dataset.shard.all_gather(_describe_value(values)))
    settings |= {
        "device": dataset.device.type,
        "dtype": str(dataset.dtype),
        "stream": dataset.in_memory_block is None,
        "processes": len(dataset.shard.all_gather(0)),
    }
    data = [source.fingerprint, inputs.encoding and list(inputs.encoding.names)]
    identity: dict[str, Any] = {"command": "train", "data": data, "settings": settings}
    if penalty_name := prepared.requested_options.cv_penalty_name:
        identity["selected_strength"] = getattr(spec.options, penalty_name)
    if any(value is not None for value in vars(spec.customization).values()):
        identity["parameter_count"] = prepared.engine.theta.numel()
    return identity


def check_identity(directory: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """Return the identity that `directory` stores, if any. The only change that it allows is more `epochs`.

    Raises:
        RunError: if the directory contains another run.
    """
    path = directory / "run.json"
    if not path.exists():
        return None
    saved = read_json(path)
    try:
        if saved["command"] != identity["command"]:
            raise RunError(f"{directory} was written by {saved['command']}, not {identity['command']}. {NEW_RUN_HINT}")
        if identity["command"] == "compare":
            _check_sweep(directory, saved, identity)
        else:
            _check_single_run(directory, saved, identity)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise make_corruption_error(path, error) from None
    return saved


def _check_sweep(directory: Path, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    if "runs" not in saved:
        raise RunError(f"{directory} was written by a version that kept no checkpoints of a sweep. {NEW_RUN_HINT}")
    if saved["runs"] != identity["runs"]:
        raise RunError(
            f"{directory} has the runs {saved['runs']!r:.200}, not {identity['runs']!r:.200}. {NEW_RUN_HINT}"
        )


def _check_single_run(directory: Path, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    if saved["data"] != identity["data"]:
        raise RunError(f"The data is not the data that {directory} was trained on. {NEW_RUN_HINT}")
    settings, saved_settings = identity["settings"], saved["settings"]
    # A cosine schedule spans the whole run, so more epochs would change the steps already taken.
    is_cosine = isinstance(settings["lr"], dict) and settings["lr"]["schedule"] == "cosine"
    for key in settings | saved_settings:
        if key in MUTABLE_SETTINGS or (key in FORMAT_1_SETTINGS and key not in saved_settings):
            continue
        # A run that began before an option existed has its default.
        default = Options.model_fields[key].default if key in Options.model_fields else None
        value, saved_value = settings.get(key), saved_settings.get(key, default)
        if value != saved_value and not (key == "epochs" and value > saved_value and not is_cosine):
            raise RunError(
                f"{key} is {value!r:.200}, but {directory} was started with {saved_value!r:.200}. {NEW_RUN_HINT}"
            )
    count, saved_count = identity.get("parameter_count"), saved.get("parameter_count")
    if count != saved_count:
        raise RunError(f"The model has {count} parameters, but that of {directory} has {saved_count}. {NEW_RUN_HINT}")
    strength, saved_strength = identity.get("selected_strength", 0), saved.get("selected_strength")
    if saved_strength is not None and not np.allclose(strength, saved_strength, STRENGTH_RTOL, 0):
        raise RunError(
            f"Cross-validation selected the strength {strength!r:.200}, but {directory} was started with "
            f"{saved_strength!r:.200}. A splitter that shuffles needs a fixed random_state. {NEW_RUN_HINT}"
        )


def _describe_value(value: Any) -> Any:
    """Return an option's value as JSON. An array becomes its checksum, and a splitter its name and attributes."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel | Mapping):
        return {str(key): _describe_value(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | range):
        return [_describe_value(item) for item in value]
    if hasattr(value, "tolist"):
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"checksum {zlib.crc32(content):08x}" if array.ndim else array.item()
    if hasattr(value, "get_n_splits"):
        attributes = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
        return {"name": type(value).__name__} | _describe_value(attributes)
    return _describe_object(value)


def _describe_object(value: Any) -> str:
    """Return the name of a function, or the repr of any other object without memory addresses."""
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(value).split()))
