"""Write docs/options.md from the schema, and docs/api.md from the docstrings. A test fails if either is out of date.

python scripts/reference.py
"""

import ast
import inspect
import pkgutil
import re
import textwrap
from dataclasses import is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

import torch_gd
from torch_gd import errors
from torch_gd.config import loading
from torch_gd.config.data import Data, Synthetic
from torch_gd.config.help import format_default
from torch_gd.config.options import Cosine, EngineName, InverseTime, Method, Model, Power, Train
from torch_gd.config.run import Output
from torch_gd.config.vary import MAX_RUNS
from torch_gd.model.polynomials import MAX_TERMS

OPTIONS_PAGE = Path(__file__).resolve().parent.parent / "docs/options.md"
HEADER = f"""\
# Options

<!-- Written by scripts/reference.py from torch_gd/config. Edit those, and run the script. -->

An option has one name everywhere:

| where | how |
|---|---|
| a YAML config | `train: {{method: sgd, lr: 1e-2}}` |
| the command line | `train.method=sgd train.lr=1e-2` |
| Python, for the keys of `model` and `train` | `fit(X, y, method="sgd", lr=1e-2)`, `GDRegressor(method="sgd")` |
| Python, for the keys that select a frame's columns | `fit(frame, "price", exclude="id")` |

Paths in a config are relative to the config, and paths on the command line to the working directory. An option
that the selected method does not use gives a notice. A config may be {loading.MAX_BYTES:,} bytes long, nested
{loading.MAX_DEPTH} deep and contain {loading.MAX_VALUES:,} values, with aliases expanded. A polynomial may have {MAX_TERMS:,} terms.
"""  # noqa: E501
SECTIONS: list[tuple[str, str, type[BaseModel]]] = [
    (
        "`data`",
        "Give one of: `path` with `target`, `x` with `y`, or `synthetic`. See [Tables](tables.md).",
        Data,
    ),
    ("`data.synthetic`", "y is drawn from a known polynomial. The run reports the error in θ.", Synthetic),
    ("`model`", "", Model),
    ("`train`", "See [The mathematics](mathematics.md) and [No tuning](no-tuning.md).", Train),
    (
        "`train.lr`: `schedule: inverse_time`",
        "In each schedule, t counts the rows drawn so far.",
        InverseTime,
    ),
    ("`train.lr`: `schedule: power`", "", Power),
    ("`train.lr`: `schedule: cosine`", "", Cosine),
    ("`output`", "", Output),
]
FOOTER = f"""\
## `extends`

The path of a [base config](runs.md#configs), relative to the config that names it.

## `compare`

For each of `batch`, `sgd` and `minibatch`, the `train` keys that differ in `torch-gd compare`, as in
`compare: {{sgd: {{lr: 0.01}}}}`. A `train` key on the command line applies to all three.

## `vary`

Keys of `model`, `train` and `data.synthetic` with the values that `torch-gd compare` tries, as in
`vary: {{lr: [0.01, 0.1], data.synthetic.noise: [0.1, 1]}}`.
There is a run for each combination, up to {MAX_RUNS:,}. It may also be a list with each run's keys. They override
those of `model`, `train` and `compare`; an override on the command line applies to all runs. See [Sweeps](runs.md#sweeps).
"""  # noqa: E501

API_PAGE = OPTIONS_PAGE.with_name("api.md")
API_HEADER = """\
# API reference

<!-- Written by scripts/reference.py from the docstrings. Edit those, and run the script. -->

Every name is an attribute of `torch_gd`. [From Python](python.md) is the guide, and [Options](options.md) has the other
keyword arguments of `fit`.
"""
API_SECTIONS = {
    "Training": ["fit", "compare", "EpochEvent", "normal_equation"],
    "Results": ["Result", "History", "Predictor", "load", "Comparison", "step_table"],
    "Plots": [*(f"plots.{name}" for name in torch_gd.plots.__all__), "animate"],
    "scikit-learn estimators": ["GDRegressor", "GDClassifier"],
    "Models, losses and penalties": [
        *("Line", "Linear", "Polynomial"),
        *("losses.Loss", "losses.PointwiseLoss", "penalties.Penalty"),
    ],
    "Textbook loops": [
        *(f"textbook.{engine}.{method}" for engine in get_args(EngineName) for method in get_args(Method)),
        "minimize",
    ],
    "Errors and warnings": [name for name in torch_gd.__all__ if name in vars(errors)],
}
# The documented methods and properties. The classes have others, which only the package calls.
PUBLIC_MEMBERS = {
    "Result": "summary converged excess training_scores mse r2 accuracy",
    "Predictor": "predict predict_proba predict_interval evaluate coefficients names target_names std_errors p_values "
    "conf_int to_frame to_linear save",
    "Comparison": "labels best summary",
    "GDRegressor": "fit partial_fit predict",
    "GDClassifier": "fit partial_fit predict predict_proba",
}
SIGNATURE_WIDTH = 110


def format_default_cell(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return f"`{default}`" if (default := format_default(field)) else ""


def render_page() -> str:
    lines = [HEADER]
    for title, introduction, section in SECTIONS:
        lines.append(f"## {title}\n")
        if introduction:
            lines.append(f"{introduction}\n")
        lines.append("| key | default | meaning |\n|---|---|---|")
        for key, field in section.model_fields.items():
            if key != "schedule":
                lines.append(f"| `{key}` | {format_default_cell(field)} | {field.description} |")
        lines.append("")
    return "\n".join([*lines, FOOTER])


def render_api_page() -> str:
    """Return the reference of every public name of the package, and of its modules `plots` and `textbook`."""
    lines = [API_HEADER]
    for title, names in API_SECTIONS.items():
        lines.append(f"## {title}\n")
        for name in names:
            value = pkgutil.resolve_name(f"torch_gd:{name}")
            lines += render_entry(name, value, "###")
            for member_name in PUBLIC_MEMBERS.get(name, "").split():
                lines += render_entry(f"{name}.{member_name}", getattr(value, member_name), "####")
    return "\n".join(lines)


def render_entry(name: str, value: Any, heading: str) -> list[str]:
    """Return the heading, the signature and the docstring of a function, class, method or property."""
    is_property = isinstance(value, property | cached_property)
    lines = [f"{heading} `{name}`\n"]
    function = vars(value).get("__init__") if inspect.isclass(value) else None if is_property else value
    if inspect.isfunction(function) and not (is_dataclass(value) or name in errors.__dict__):
        lines.append(textwrap.indent(format_signature(name.rpartition(".")[2], function), "    ") + "\n")
    return [*lines, format_docstring(inspect.getdoc(value) or "") + "\n"]


def format_signature(name: str, function: Any) -> str:
    """Return the signature as the source has it, since that of `inspect` depends on the version of Python."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args.args = [argument for argument in definition.args.args if argument.arg != "self"]
    parameters = inspect.signature(function).parameters
    for arguments, defaults in (
        (definition.args.args[::-1], definition.args.defaults[::-1]),
        (definition.args.kwonlyargs, definition.args.kw_defaults),
    ):
        for argument, default in zip(arguments, defaults, strict=False):
            if isinstance(default, ast.Name) and default.id.isupper():  # show a constant's value
                default.id = repr(parameters[argument.arg].default)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    returns = "" if definition.returns is None or definition.name == "__init__" else ast.unparse(definition.returns)
    text = f"{name}({ast.unparse(definition.args)})" + (f" -> {returns}" if returns else "")
    return textwrap.fill(text, SIGNATURE_WIDTH, subsequent_indent="    ", break_long_words=False)


def format_docstring(docstring: str) -> str:
    """Convert the sections `Args:`, `Attributes:`, `Returns:` and `Raises:` to Markdown, and indent a doctest."""

    def format_section(match: re.Match[str]) -> str:
        title, entries = match[1], re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())
        if title == "Returns":
            return f"**Returns:** {' '.join(match[2].split())}\n"
        items = [re.sub(r"^([^:]+):", r"- `\1`:", " ".join(entry.split())) for entry in entries]
        return "\n".join([f"**{'Arguments' if title == 'Args' else title}:**\n", *items, ""])

    text = re.sub(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", format_section, docstring, flags=re.M)
    return re.sub(r"^>>>(?:.+\n?)+", lambda match: textwrap.indent(match[0], "    "), text, flags=re.M).strip()


if __name__ == "__main__":
    OPTIONS_PAGE.write_text(render_page(), encoding="utf-8")
    API_PAGE.write_text(render_api_page(), encoding="utf-8")
