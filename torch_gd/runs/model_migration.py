"""Convert the model files of formats 1 and 2 to the current format."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_gd.errors import RunError
from torch_gd.results.inference import NOT_STORED
from torch_gd.system.storage import FORMAT_VERSION, read_json


def migrate_model(directory: Path, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Update the content of `model.json` and `model.safetensors` in place. The files are not changed."""
    if description["format_version"] == FORMAT_VERSION:
        return
    description.setdefault("binary", [])
    description.setdefault("named", True)
    description.setdefault("identity_link", True)
    if "loss" not in description:
        description["loss"] = _read_loss_settings(directory)
    arrays.setdefault("uncertainty", NOT_STORED.reason)


def _read_loss_settings(directory: Path) -> dict[str, Any] | None:
    """Return the name and the parameters of the loss from `run.json`, or None if that file does not determine them."""
    with suppress(RunError, KeyError):  # the model must load without run.json
        run = read_json(directory / "run.json")
        if run["command"] == "train":  # a comparison may vary the loss
            return run["settings"] | {"name": run["settings"]["loss"]}
    return None
