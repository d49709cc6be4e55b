"""Convert pydantic's validation errors into messages, each with the key, the value and a hint."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from torch_gd.config.data import Synthetic
from torch_gd.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)

MAX_REPORTED_ERRORS = 20

# The names of options in other libraries, which fuzzy matching would not find.
SYNONYMS = {
    "learning_rate": "lr",
    "eta": "lr",
    "eta0": "lr",
    "alpha": "l2",
    "lasso": "l1",
    "ridge": "l2",
    "cv": "folds",
    "weight_decay": "l2",
    "max_iter": "epochs",
    "max_epochs": "epochs",
    "iterations": "epochs",
    "random_state": "seed",
    "fit_intercept": "intercept",
    "shuffle": "sampling",
    "class_weight": "sample_weight",
    "verbose": "progress",
}
LOSS_SYNONYMS = {"cross_entropy": "softmax", "bce": "logistic", "log_loss": "logistic", "mae": "quantile"}

# Arguments of `fit` that are not in the schema, and that a misspelled keyword may mean.
FIT_ARGUMENTS = ("output_directory", "callbacks", "validation_data", "sample_weight", "progress", "plots", "resume")

# Hints for command-line flags that are passed to `fit` as keyword arguments.
COMMAND_LINE_FLAG_HINTS = {
    "target": "Give the target, or its column's name, as the second argument.",
    "out": "The run directory is the argument output_directory.",
}


class _Violation(NamedTuple):
    """One of pydantic's errors, located in the schema."""

    key_path: tuple[str, ...]
    kind: str  # pydantic's error type
    depth: int  # of pydantic's location, which includes the members of unions
    message: str


def validate_section(schema: type[Schema], values: Any, section: str = "") -> Schema:
    """Return `values` as an instance of `schema`.

    Raises:
        ConfigError: with a line for each invalid value. The keys are prefixed with `section`.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise make_config_error(_list_messages(schema, values, error.errors(), section)) from None


def find_errors(schema: type[BaseModel], values: Any, section: str = "", is_partial: bool = False) -> list[str]:
    """Return a message for each invalid value. With `is_partial`, combinations of values are not checked."""
    try:
        schema.model_validate(values)
    except ValidationError as error:
        details = [item for item in error.errors() if item["loc"] or not is_partial]
        return _list_messages(schema, values, details, section)
    return []


def make_config_error(messages: Iterable[str]) -> ConfigError:
    """Return one error with the distinct `messages`."""
    lines = list(dict.fromkeys(messages))
    if len(lines) == 1:
        return ConfigError(lines[0])
    remainder = [f"and {len(lines) - MAX_REPORTED_ERRORS:,} more"] if len(lines) > MAX_REPORTED_ERRORS else []
    return ConfigError(
        "\n  - ".join([f"{len(lines):,} errors in the options:", *lines[:MAX_REPORTED_ERRORS], *remainder])
    )


def _list_messages(schema: type[BaseModel], values: Any, errors: list[Any], section: str) -> list[str]:
    """Return one message per invalid key. Pydantic reports a union once per member, and a misspelled key twice."""
    violations: dict[tuple[str, ...], _Violation] = {}
    for details in errors[: 100 * MAX_REPORTED_ERRORS]:
        violation = _locate_error(schema, values, details, section)
        if violation.depth > violations.setdefault(violation.key_path, violation).depth:
            violations[violation.key_path] = violation
    parent_paths = {path[:length] for path in violations for length in range(len(path))}
    misspelled_parents = {path[:-1] for path, violation in violations.items() if violation.kind == "extra_forbidden"}
    return [
        violation.message
        for path, violation in violations.items()
        if path not in parent_paths and not (violation.kind == "missing" and path[:-1] in misspelled_parents)
    ]


def _iterate_schemas(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the schemas that occur in a type annotation."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_schemas(argument)


def _locate_error(root_schema: type[BaseModel], values: Any, details: Any, section: str) -> _Violation:
    """Follow the error's location through the schemas and `values`, and describe the innermost field."""
    key_path = [section] if section else []
    value, kind = values, details["type"]
    expected = "a mapping of keys to values"
    schemas = [root_schema]
    for name in details["loc"]:
        if isinstance(value, dict) and name == value.get("schedule"):  # the tag of a discriminated union
            schemas = [schema for schema in schemas if get_args(schema.model_fields["schedule"].annotation) == (name,)]
        elif field := next((schema.model_fields[name] for schema in schemas if name in schema.model_fields), None):
            key_path.append(name)
            value = value.get(name) if isinstance(value, dict) else value
            expected = field.description or expected
            schemas = list(_iterate_schemas(field.annotation))
    key = ".".join(key_path)
    if kind in ("extra_forbidden", "invalid_key"):
        message = _format_unknown_key(key_path, str(details["loc"][-1]), schemas[0], root_schema)
        key_path.append(str(details["loc"][-1]))
    elif kind == "value_error":
        message = f"{key}: {details['ctx']['error']}" if key else str(details["ctx"]["error"])
    elif kind == "missing":
        message = f"{key} is missing. It takes {expected}."
    else:
        message = f"{key or 'The config'} cannot be {reprlib.repr(value)}. It takes {expected}."
        if key_path[-1:] == ["loss"] and isinstance(value, str) and value.lower() in LOSS_SYNONYMS:
            message += f" Did you mean {LOSS_SYNONYMS[value.lower()]}?"
        if not any(isinstance(name, int) for name in details["loc"]) and kind not in ("too_short", "too_long"):
            message += _suggest_vary(key_path, value, root_schema)
    return _Violation(tuple(key_path), kind, len(details["loc"]), message)


def _suggest_vary(key_path: list[str], value: Any, root_schema: type[BaseModel]) -> str:
    """Return a hint if several values were given for an option that takes one, as in Hydra's `lr=0.1,0.01`."""
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else []
    if not 1 < len(items) <= MAX_REPORTED_ERRORS:
        return ""
    if len(key_path) == 1 and "lr" in root_schema.model_fields:
        return f" To try several values, call torch_gd.compare with vary={{{key_path[0]!r}: [...]}}."
    is_option = len(key_path) == 2 and key_path[0] in ("model", "train")
    if is_option or (len(key_path) == 3 and key_path[:2] == ["data", "synthetic"]):
        key = ".".join(key_path[is_option:])
        override = f"vary.{key}={','.join(str(item).strip() for item in items)}"
        return f" To try several values, run torch-gd compare with {override:.200}."
    return ""


def _format_unknown_key(key_path: list[str], name: str, schema: type[BaseModel], root_schema: type[BaseModel]) -> str:
    """Return the message for the unknown key `name` of `schema`, with the closest valid key."""
    valid_keys = {key: ".".join([*key_path, key]) for key in schema.model_fields}
    candidates = valid_keys
    if "data" in root_schema.model_fields:  # in a config file, the key may belong to another section
        keys_of_all_sections = {
            key: f"{section}.{key}"
            for section, field in root_schema.model_fields.items()
            for section_schema in _iterate_schemas(field.annotation)
            for key in section_schema.model_fields
        }
        candidates = keys_of_all_sections | valid_keys
    elif key_path == ["vary"]:
        candidates = {key: f"vary.data.synthetic.{key}" for key in Synthetic.model_fields} | valid_keys
    elif not key_path and "lr" in valid_keys:
        candidates = {key: key for key in FIT_ARGUMENTS if key != name} | valid_keys
    normalized_name = name.lower().rpartition(".")[2]
    matches = difflib.get_close_matches(SYNONYMS.get(normalized_name, normalized_name), candidates, n=1)
    hint = f"Did you mean {candidates[matches[0]]}?" if matches else f"The valid keys are {', '.join(valid_keys)}."
    if not key_path and "lr" in valid_keys:  # the keyword arguments of `fit`
        hint = COMMAND_LINE_FLAG_HINTS.get(normalized_name, hint)
    if not key_path and "data" in valid_keys and name == "defaults":  # Hydra's key
        hint = "Name a base config with extends."
    if key_path == ["vary"] and name.startswith("data."):
        hint = "Of the data section, only the keys of data.synthetic can vary."
    return f"Unknown key {'.'.join([*key_path, name])!r}. {hint}"
