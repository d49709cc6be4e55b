"""`extends`: merge a config into its base config."""

from typing import Any

from torch_gd.config.data import Data

# A mapping with one of these keys names a schedule or an optimizer, and its other keys are that one's arguments.
TAG_KEYS = ("schedule", "name")
SOURCE_KEYS = ("path", "synthetic", "x")


def merge_configs(base: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with the values of `child`. Mappings merge by key, and a null resets a key to its default.

    A child with another kind of data source replaces the keys of the base's source.
    """
    base_data, child_data = base.get("data"), child.get("data")
    if isinstance(base_data, dict) and isinstance(child_data, dict):
        base_sources, sources = (
            {key for key in SOURCE_KEYS if data.get(key) is not None} for data in (base_data, child_data)
        )
        if base_sources and sources and sources != base_sources:
            kept_keys = {key for key in base_data if key == "stream" or key not in Data.model_fields}
            base = base | {"data": {key: base_data[key] for key in kept_keys}}
    return _merge_values(base, {name: section for name, section in child.items() if section is not None})


def _merge_values(base: Any, child: Any) -> Any:
    if not isinstance(child, dict):
        return child
    if not isinstance(base, dict) or any(key in child and child[key] != base.get(key) for key in TAG_KEYS):
        base = {}
    merged = base | {key: _merge_values(base.get(key), value) for key, value in child.items()}
    return {key: value for key, value in merged.items() if value is not None}
