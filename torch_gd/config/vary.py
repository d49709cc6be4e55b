"""Expand `vary` into the runs of a comparison, each with its changed options and a label."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from pydantic import BaseModel

from torch_gd.errors import ConfigError

MAX_RUNS = 1000  # every run's history stays in memory, so a larger grid is probably a mistake
MAX_UNROUNDED_LENGTH = 8  # a float whose repr is no longer is never rounded in a label
LABEL_DIGITS = 4  # significant digits of other floats, unless two labels would then be equal
MAX_LABEL_ITEMS = 4  # of a list
SYNTHETIC_PREFIX = "data.synthetic."


class Variant(NamedTuple):
    """One run of a comparison."""

    label: str
    changes: dict[str, Any]


def expand_variants(vary: Any, labels: Iterable[str] | None = None) -> list[Variant]:
    """Return the runs that `vary` specifies, without validating their options.

    Args:
        vary: a mapping from options to their values, for the Cartesian product with the last key changing fastest;
            or a list of mappings, for one run each.
        labels: one per run. By default, those of `label_differences`.
    """
    if isinstance(vary, Mapping) and vary:
        grid = {key: _validate_grid_values(key, values) for key, values in vary.items()}
        _check_run_count(math.prod(map(len, grid.values())))
        runs = [dict(zip(grid, combination, strict=True)) for combination in product(*grid.values())]
    elif isinstance(vary, list | tuple) and vary and all(isinstance(run, Mapping) for run in vary):
        _check_run_count(len(vary))
        runs = [dict(run) for run in vary]
    else:
        raise ConfigError(
            f"vary cannot be {reprlib.repr(vary)}. It takes options with their values, as in {{lr: [0.01, 0.1]}}, "
            "or a list with each run's options, as in [{lr: 0.1}, {lr: 0.01, momentum: 0.9}]."
        )
    if invalid_keys := [key for run in runs for key in run if not isinstance(key, str)]:
        raise ConfigError(f"vary has the key {invalid_keys[0]!r}. Its keys are the names of options, such as lr.")
    labels = label_differences(runs) if labels is None else _validate_labels(labels, len(runs))
    return [Variant(label, changes) for label, changes in zip(labels, runs, strict=True)]


def flatten_vary_keys(vary: Any) -> Any:
    """Return a config's `vary` with one spelling per key: `lr` for `train.lr`, and `data.synthetic.rows` in full."""
    if isinstance(vary, list):
        return [flatten_vary_keys(run) if isinstance(run, dict) else run for run in vary]
    if not isinstance(vary, dict):
        return vary
    flat: dict[Any, Any] = {}
    for key, value in vary.items():
        if key in ("model", "train", "data", "data.synthetic") and isinstance(value, dict):
            flat |= flatten_vary_keys({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key.removeprefix("model.").removeprefix("train.") if isinstance(key, str) else key] = value
    return flat


def split_data_changes(changes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options among a run's `changes`, and the keys of `data.synthetic` without that prefix."""
    options = {key: value for key, value in changes.items() if not key.startswith(SYNTHETIC_PREFIX)}
    return options, {key.removeprefix(SYNTHETIC_PREFIX): changes[key] for key in changes if key not in options}


def label_differences(runs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a unique label for each run, such as `lr=0.1, momentum=0.9`, from the options that differ between runs."""
    formatted_runs = [{key: format_option_value(value, exact=True) for key, value in run.items()} for run in runs]
    all_keys = {key for run in runs for key in run}
    differing_keys = {key for key in all_keys if len({run.get(key) for run in formatted_runs}) > 1}
    label_keys = differing_keys or all_keys

    def format_label(run: Mapping[str, Any], exact: bool) -> str:
        items = [f"{key}={format_option_value(value, exact)}" for key, value in run.items() if key in label_keys]
        return ", ".join(items) or "defaults"

    rounded_labels = [format_label(run, exact=False) for run in runs]
    exact_labels = [format_label(run, exact=True) for run in runs]
    labels = rounded_labels if len(set(rounded_labels)) == len(set(exact_labels)) else exact_labels
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} (run {number})" for number, label in enumerate(labels, 1)]


def format_option_value(value: Any, exact: bool = False) -> str:
    """Format an option's value for a label. Unless `exact`, long floats are rounded."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if not exact and len(repr(value)) > MAX_UNROUNDED_LENGTH:
            value = float(f"{value:.{LABEL_DIGITS}g}")
        return repr(value)
    if isinstance(value, BaseModel | Mapping):  # a schedule or an optimizer
        fields = dict(value)
        name = fields.pop("schedule", None) or fields.pop("name", "")
        arguments = ", ".join(f"{key}={format_option_value(item, exact)}" for key, item in fields.items())
        return f"{name}({arguments})" if arguments else str(name)
    if isinstance(value, list | tuple | range):
        items = [format_option_value(item, exact) for item in value[:MAX_LABEL_ITEMS]]
        if len(value) > MAX_LABEL_ITEMS:
            items.append("…")
        return "[" + ", ".join(items) + "]"
    if hasattr(value, "__name__"):
        return str(value.__name__).strip("<>")
    text = str(value)
    return type(value).__name__ if " at 0x" in text or "\n" in text else text


def _validate_grid_values(key: Any, values: Any) -> Sequence[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range) or not values:
        raise ConfigError(f"vary.{key} cannot be {reprlib.repr(values)}. It takes a list of values, one for each run.")
    return values


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise ConfigError(f"vary specifies {run_count:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values.")


def _validate_labels(labels: Any, run_count: int) -> list[str]:
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ConfigError(f"labels cannot be {reprlib.repr(labels)}. It takes a list with a non-empty string per run.")
    if len(names) != run_count or len(set(names)) != run_count:
        raise ConfigError(
            f"labels has {len(set(names))} different entries for {run_count} runs. Give one unique label per run."
        )
    return names
