"""Read a config from YAML and `section.key=value` overrides, and write one as YAML."""

import io
import os
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from torch_gd.config.data import Synthetic
from torch_gd.config.inheritance import merge_configs
from torch_gd.config.options import Model, Options, Train
from torch_gd.config.run import Config, RunConfig
from torch_gd.config.validation import find_errors, make_config_error
from torch_gd.config.vary import SYNTHETIC_PREFIX, expand_variants, flatten_vary_keys, split_data_changes
from torch_gd.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000
PATH_KEYS = ("path", "validation_data", "validation_target")
# Overrides that are not parsed as YAML, which would reject `,` and read `2024` as an integer.
VERBATIM_KEYS = {f"data.{key}" for key in (*PATH_KEYS, "separator", "decimal", "encoding")} | {"model.formula"}
# Overrides that take a list, whose brackets are optional.
LIST_KEYS = {"data.features", "data.exclude", "data.categorical", "data.dates", "data.missing_values", "output.labels"}


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Read the YAML file at `path` and those that it extends, and apply the `section.key=value` overrides."""
    return build_config(read_config_values(path), overrides)


def read_config_values(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the unvalidated values of a config, with absolute paths. `children` are the configs that extend it."""
    origin = f", which {children[-1]} extends" if children else ""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        is_run_directory = isinstance(error, IsADirectoryError) and (path / "config.yaml").is_file()
        hint = f"Did you mean {path / 'config.yaml'}?" if is_run_directory else "Check the path."
        raise ConfigError(f"Cannot read the config {path}{origin}: {reason}. {hint}") from None
    if any(path.resolve() == child.resolve() for child in children):
        raise ConfigError(
            f"extends is circular: {' -> '.join(map(str, [*children, path]))}. Remove one of these links."
        )
    if len(children) > MAX_DEPTH:
        raise ConfigError(f"{children[0]} extends a chain of more than {MAX_DEPTH} configs. Merge some of them.")
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} exceeds {MAX_BYTES:,} bytes. Put large data in a file, under data.path.")
    values = _normalize_values(_parse_yaml(content, str(path)), str(path))
    _resolve_paths(values, path.parent)
    if (base := values.pop("extends", None)) is None:
        return values
    if not isinstance(base, str):
        raise ConfigError(f"extends cannot be {reprlib.repr(base)} in {path}. It takes the path of one base config.")
    return merge_configs(read_config_values(path.parent / os.path.expanduser(base), (*children, path)), values)  # noqa: PTH111


def build_config(values: Any, overrides: Iterable[str] = ()) -> Config:
    """Apply `overrides` to `values`, whose paths are relative to the working directory, and validate every run.

    Raises:
        ConfigError: with all errors that can be found without reading the data.
    """
    values = _normalize_values(values, "The config")
    for override in overrides:
        values = _apply_override(values, override)
    values = {name: section for name, section in values.items() if section is not None}
    _resolve_paths(values, Path())
    messages = find_errors(Config, values)
    if messages and values.get("vary") and isinstance(values.get("train", {}), dict):
        with suppress(ConfigError):
            completed_values = _complete_train_section(values)
            if not find_errors(Config, completed_values):
                values, messages = completed_values, []
    if messages:
        raise make_config_error(messages + _find_partial_errors(values))
    config = Config.model_validate(values)
    if messages := config.find_comparison_errors():
        raise make_config_error(messages + _find_partial_errors(values))
    if config.vary:
        config.build_varied_runs()
    elif config.model.formula is not None:
        config.build_options("model")
    return config


def dump_config(config: Config, run: RunConfig | None = None) -> str:
    """Return every option of `config`, or of one of its runs, with its value, as YAML that `load_config` accepts."""
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.default_flow_style = False
    if run is None:
        values = config.model_dump(exclude_none=True)
    else:
        values = {"data": run.data.model_dump(exclude_none=True)}
        for name, section in (("model", Model), ("train", Train)):
            values[name] = run.options.model_dump(include=set(section.model_fields), exclude_none=True)
        values["output"] = config.output.model_dump(exclude={"labels"})
    buffer = io.StringIO()
    yaml.dump({name: section for name, section in values.items() if section}, buffer)
    return buffer.getvalue()


def _normalize_values(values: Any, source: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ConfigError(
            f"{source} must be a mapping of sections, as in `data: {{path: a.csv, target: price}}`; "
            f"got {type(values).__name__}."
        )
    return {name: flatten_vary_keys(section) if name == "vary" else section for name, section in values.items()}


def _find_partial_errors(values: dict[str, Any]) -> list[str]:
    """Return the errors in `compare` and `vary` that do not depend on the other sections, which may be invalid."""
    messages = []
    for method, changes in values["compare"].items() if isinstance(values.get("compare"), dict) else ():
        if isinstance(changes, dict):
            messages += find_errors(Options, changes, f"compare.{method}", is_partial=True)
    with suppress(ConfigError):  # a malformed `vary` is reported when the other sections are valid
        for variant in expand_variants(values.get("vary")):
            options, synthetic = split_data_changes(variant.changes)
            messages += find_errors(Options, options, "vary", is_partial=True)
            messages += find_errors(Synthetic, synthetic, "vary.data.synthetic", is_partial=True)
    return messages


def _complete_train_section(values: dict[str, Any]) -> dict[str, Any]:
    """Add to `train` the first run's value of each key that all runs set. For example, `optimizer` requires `lr`."""
    runs = [variant.changes for variant in expand_variants(values["vary"])]
    common_options = {key: runs[0][key] for key in Train.model_fields if all(key in run for run in runs)}
    return values | {"train": common_options | values.get("train", {})}


def _resolve_paths(values: dict[str, Any], base_directory: Path) -> None:
    """Make the paths in the `data` section absolute, in place."""

    def resolve_path(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(resolve_path, path))
        return str((base_directory / Path(path).expanduser()).resolve()) if isinstance(path, str) else path

    data = values.get("data")
    if isinstance(data, dict):
        is_target_file = str(data.get("target")).lower().endswith(".npy")
        keys = (*PATH_KEYS, "target") if is_target_file else PATH_KEYS
        data |= {key: resolve_path(data[key]) for key in keys if key in data}


def _parse_override(override: str) -> tuple[list[str], Any]:
    """Return the key path and the value of `section.key=value`."""
    key, separator, text = override.partition("=")
    if not separator or not key:
        raise ConfigError(f"Cannot read {override!r}. An override is section.key=value, as in train.lr=0.1.")
    key_path = key.strip().split(".")
    if len(key_path) > MAX_DEPTH:
        raise ConfigError(f"The key {key[:40]!r}... has {len(key_path)} components, and the limit is {MAX_DEPTH}.")
    if key_path[0] == "extends":
        raise ConfigError("extends cannot be an override. Put it at the top of the config file.")
    if key_path[0] == "vary" and len(key_path) > 2 and key_path[1] in ("model", "train", "data"):
        key_path = ["vary", ".".join(key_path[1:] if key_path[1] == "data" else key_path[2:])]
    if key in VERBATIM_KEYS:
        return key_path, text
    if text.count("[") + text.count("{") > text.count("]") + text.count("}"):
        raise ConfigError(f"{override[:80]!r} has an open bracket. Put quotes around an override with spaces.")
    is_list = key in LIST_KEYS or (key_path[0] == "vary" and len(key_path) == 2)
    if is_list and not text.lstrip().startswith("[") and text != "null":
        text = f"[{text}]"
    return key_path, _parse_yaml(text, f"the value of {key}")


def _apply_override(values: dict[str, Any], override: str) -> dict[str, Any]:
    """Set one value. It also takes precedence over the same key in `compare` and `vary`."""
    key_path, value = _parse_override(override)
    if len(key_path) == 2:
        section, key = key_path
        if section == "train" and isinstance(values.get("compare"), dict):
            for changes in values["compare"].values():
                if isinstance(changes, dict):
                    changes.pop(key, None)
        if section in ("model", "train") and "vary" in values:
            values = values | {"vary": _pin_varied_option(values["vary"], key, value)}
    elif key_path[:-1] == ["data", "synthetic"] and "vary" in values:
        values = values | {"vary": _pin_varied_option(values["vary"], SYNTHETIC_PREFIX + key_path[-1], value)}
    return _replace_nested_value(values, key_path, flatten_vary_keys(value) if key_path == ["vary"] else value)


def _pin_varied_option(vary: Any, key: str, value: Any) -> Any:
    """Return `vary` with `value` as the only value of `key`."""
    if isinstance(vary, list):
        return [run | {key: value} if isinstance(run, dict) and key in run else run for run in vary]
    return vary | {key: [value]} if isinstance(vary, dict) and key in vary else vary


def _replace_nested_value(tree: Any, key_path: list[str], value: Any) -> Any:
    """Return a copy of `tree` with `value` at `key_path`. A mutation would also affect the YAML aliases of a node."""
    if not key_path:
        return value
    tree = tree if isinstance(tree, dict) else {}
    return tree | {key_path[0]: _replace_nested_value(tree.get(key_path[0]), key_path[1:], value)}


def _parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse `text` within the size limits. `source` names it in an error message."""
    try:
        _check_expanded_size(YAML(typ="safe", pure=True).parse(text), source)
        return YAML(typ="safe", pure=True).load(text)
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "duplicate key" in problem:
            hint = "Keep one of them."
        elif hasattr(error, "encoding"):
            hint = "Save the file as UTF-8."
        elif "'`'" in problem:
            hint = "Remove the backticks, such as those of a Markdown fence."
        else:
            hint = "Indent with spaces, put an ASCII space after each colon, and quote special characters."
        raise ConfigError(f"Cannot read {location}: {problem[:200]}. {hint}") from None


def _check_expanded_size(parser_events: Iterable[Any], source: str) -> None:
    """Check the depth and the number of values with aliases expanded, before any object is constructed."""
    value_count = 0
    counts_by_anchor: dict[str, int] = {}
    open_collections: list[tuple[str, int]] = []
    for event in parser_events:
        value_count += counts_by_anchor.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            counts_by_anchor[event.anchor] = MAX_VALUES  # a recursive alias expands infinitely
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            counts_by_anchor[anchor] = value_count - count_at_start
        if len(open_collections) > MAX_DEPTH or value_count > MAX_VALUES:
            raise ConfigError(
                f"{source} is nested over {MAX_DEPTH} deep or contains over {MAX_VALUES:,} values. "
                "Put large data in a file, under data.path."
            )
