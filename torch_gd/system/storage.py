"""The stored formats: JSON, and nested values in safetensors. Nothing is pickled."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from torch_gd.errors import RunError
from torch_gd.system.files import write_atomically

FORMAT_VERSION = 3


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write `values` atomically, with `format_version` as the first key."""
    text = json.dumps(replace_nan({"format_version": FORMAT_VERSION} | values), indent=2, ensure_ascii=False)
    write_atomically(path, text.encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file of `write_json`. Raise a `RunError` if it is corrupted or has a newer format."""
    try:
        values = json.loads(path.read_bytes())
        _check_version(values["format_version"], path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise make_corruption_error(path, error) from None
    return values


def write_arrays(path: Path, values: dict[str, Any]) -> None:
    """Write nested `values` atomically: each array or tensor under its dotted key path, and the rest as metadata."""
    arrays: dict[str, np.ndarray] = {}

    def encode_value(value: Any, key_path: str) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            name = key_path.removeprefix(".")
            array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
            arrays[name] = np.array(array, order="C")
            return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
        if isinstance(value, dict):
            return {"items": [[key, encode_value(item, f"{key_path}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return [encode_value(item, f"{key_path}.{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    outline = json.dumps(encode_value(values, ""))
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "outline": outline,
        "crc32": _compute_checksum(outline, arrays),
    }
    write_atomically(path, save(arrays, metadata))


def read_arrays(path: Path, hint: str = "") -> dict[str, Any]:
    """Read a file of `write_arrays`. If it is corrupted, the error message ends with `hint`."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        _check_version(int(metadata["format_version"]), path)
        if metadata["crc32"] != _compute_checksum(metadata["outline"], arrays):
            raise ValueError("checksum mismatch")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise make_corruption_error(path, error, hint) from None

    def decode_value(value: Any) -> Any:
        match value:
            case {"items": items}:
                return {key: decode_value(item) for key, item in items}
            case {"tensor": name}:
                return torch.tensor(arrays[name])
            case {"array": name}:
                return arrays[name]
            case list():
                return [decode_value(item) for item in value]
        return value

    return decode_value(json.loads(metadata["outline"]))


def make_corruption_error(path: Path, cause: Exception, hint: str = "") -> RunError:
    """Return the error for a file that cannot be read."""
    hint = hint or "Restore it from a backup, or train again into a new directory."
    return RunError(f"{path} is missing or damaged ({cause}). {hint}")


def _check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise RunError(f"{path} has format {version}, and this torch_gd reads up to {FORMAT_VERSION}. Upgrade it.")


def _compute_checksum(outline: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(outline.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(array.tobytes(), zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum))
    return str(checksum)


def replace_nan(value: Any) -> Any:
    """Replace non-finite floats in nested `value` with None, since JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: replace_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_nan(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value
