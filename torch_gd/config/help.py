"""The config keys in the `--help` text."""

import json
import textwrap

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from torch_gd.config.data import Data, Synthetic
from torch_gd.config.options import Model, Train
from torch_gd.config.run import Config, Output

SECTIONS: dict[str, type[BaseModel]] = {
    "data": Data,
    "data.synthetic": Synthetic,
    "model": Model,
    "train": Train,
    "output": Output,
}
DESCRIPTION_INDENT = 32


def format_default(field: FieldInfo) -> str:
    """Return the default of `field` as YAML, or "" if it is null, empty or required."""
    return "" if field.is_required() or field.default in (None, [], {}) else json.dumps(field.default).replace('"', "")


def format_key_names(width: int) -> str:
    """Return the names of the keys, by section."""
    lines = ["config keys, in YAML or as section.key=value (torch-gd train --help describes them):"]
    for name, section in SECTIONS.items():
        lines.append(_format_entry(name, ", ".join(section.model_fields), 18, width))
    return "\n".join([*lines, "  extends, compare, vary"])


def format_key_descriptions(width: int) -> str:
    """Return each key with its default and its description."""
    fields = {
        f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()
    }
    fields |= {key: field for key, field in Config.model_fields.items() if key not in SECTIONS}
    lines = ["config keys, in YAML or as section.key=value, with their defaults:"]
    for key, field in fields.items():
        title = f"{key}={default}" if (default := format_default(field)) else key
        lines.append(_format_entry(title, str(field.description).replace("`", ""), DESCRIPTION_INDENT, width))
    extends = "in YAML only: the path of a base config, relative to this one, whose keys this one overrides"
    return "\n".join([*lines, _format_entry("extends", extends, DESCRIPTION_INDENT, width)])


def _format_entry(title: str, text: str, indent: int, width: int) -> str:
    first_indent = f"  {title}  ".ljust(indent)
    return textwrap.fill(text, max(width, indent + 30), initial_indent=first_indent, subsequent_indent=" " * indent)
