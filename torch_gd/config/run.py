"""The schema of a config file."""

from typing import Any, NamedTuple, Self, get_args

from pydantic import model_validator

from torch_gd.config.data import Data, Synthetic
from torch_gd.config.options import EngineName, Method, Model, Options, Train
from torch_gd.config.validation import find_errors, make_config_error, validate_section
from torch_gd.config.values import Flag, NonNegative, Section, option
from torch_gd.config.vary import SYNTHETIC_PREFIX, expand_variants, split_data_changes

DEFAULT_CHECKPOINT_SECONDS = 30.0
STEP_TABLE_MESSAGE = "output.steps needs an explicit train.lr, and no precondition or optimizer."
SHARED_OPTIONS = ("method", "engine", "device", "dtype", "degree", "intercept", "formula")  # not in `compare.<method>`


class Output(Section):
    """What a run writes in addition to its model."""

    tensorboard: Flag = option(True, "`true` to write TensorBoard events")
    plots: Flag = option(True, "`true` to write plots of the model or of its training")
    animation: Flag = option(False, "`true` to add a GIF of the trajectories and of the fit at each point")
    sweep: Flag = option(False, "`true` to add a plot of batch descent at four learning rates")
    steps: Flag = option(False, "`true` to print the first steps: rows, learning rate, residuals, gradient and θ")
    labels: list[str] | None = option(None, "a name for each run of `vary`, instead of the options that differ")
    checkpoint_seconds: NonNegative = option(
        DEFAULT_CHECKPOINT_SECONDS, "the minimum time between two checkpoints, in seconds"
    )


class RunConfig(NamedTuple):
    """One run of `torch-gd compare`."""

    label: str
    options: Options
    data: Data
    data_changes: dict[str, Any]  # the varied keys of `data`, by their full names


class Config(Section):
    """The sections of a config file."""

    data: Data = option(..., "the source of the data, as in `data: {path: houses.csv, target: price}`")
    model: Model = option({}, "the hypothesis")
    train: Train = option({}, "the training options")
    output: Output = option({}, "what a run writes")
    compare: dict[Method, dict[str, Any]] = option(
        {}, "for each of `batch`, `sgd` and `minibatch`, the `train` keys that differ in a comparison"
    )
    vary: dict[str, Any] | list[dict[str, Any]] = option(
        {},
        "keys of `model`, `train` and `data.synthetic` with the values to compare, as in `{lr: [0.01, 0.1]}`, "
        "or a list of runs",
    )

    model_config = Section.model_config | {"validate_default": True}

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        runs = [variant.changes for variant in expand_variants(self.vary)] if self.vary else [{}]
        has_formula = all(run.get("formula", self.model.formula) for run in runs)
        if self.data.path is not None and self.data.target is None and not has_formula:
            raise ValueError(
                "data.target is missing. Name the column to predict with --target or data.target, "
                "or give --formula or model.formula."
            )
        return self

    @model_validator(mode="after")
    def _validate_step_table(self) -> Self:
        if self.output.steps and not _takes_textbook_steps(self.train):
            raise ValueError(STEP_TABLE_MESSAGE)
        return self

    def build_options(self, section: str = "train", **changes: Any) -> Options:
        """Return the options of `fit`, with `changes` applied. An error message prefixes its key with `section`."""
        return validate_section(Options, self._get_explicit_options() | changes, section)

    def _get_explicit_options(self) -> dict[str, Any]:
        return self.model.model_dump(exclude_unset=True) | self.train.model_dump(exclude_unset=True)

    def build_method_runs(self, distributed: bool = False) -> list[RunConfig]:
        """Return a run for each method and engine, with the method's options in `compare`. Ranks cannot run SGD."""
        runs = []
        for method in get_args(Method):
            for engine in get_args(EngineName) if method != "sgd" or not distributed else ():
                changes = self.compare.get(method, {}) | {"method": method, "engine": engine}
                runs.append(RunConfig("", self.build_options(f"compare.{method}", **changes), self.data, {}))
        return runs

    def build_varied_runs(self) -> list[RunConfig]:
        """Return the runs of `vary`. Their options override those of the run's method in `compare`.

        Raises:
            ConfigError: with the errors of all runs.
        """
        runs, messages = [], []
        for label, all_changes in expand_variants(self.vary, self.output.labels):
            changes, synthetic_changes = split_data_changes(all_changes)
            method = changes.get("method", self.train.method)
            # `method` is not validated yet, and may be unhashable.
            method_changes = next((values for name, values in self.compare.items() if name == method), {})
            values = self._get_explicit_options() | method_changes | changes
            synthetic = dict(self.data.synthetic or {}) | synthetic_changes
            errors = find_errors(Options, values, "vary") + find_errors(Synthetic, synthetic, "vary.data.synthetic")
            if synthetic_changes and self.data.synthetic is None:
                errors.append(f"vary.{SYNTHETIC_PREFIX}{min(synthetic_changes)} needs data.synthetic as the source.")
            messages += errors
            if errors:
                continue
            options, data = Options.model_validate(values), self.data
            if synthetic_changes:
                data = data.model_copy(update={"synthetic": Synthetic.model_validate(synthetic)})
            if self.output.steps and not _takes_textbook_steps(options):
                messages.append(f"{label}: {STEP_TABLE_MESSAGE}")
            data_changes = {SYNTHETIC_PREFIX + key: getattr(data.synthetic, key) for key in synthetic_changes}
            runs.append(RunConfig(label, options, data, data_changes))
        if messages:
            raise make_config_error(messages)
        return runs

    def find_comparison_errors(self) -> list[str]:
        """Return a message for each error in `compare` and `output.labels`."""
        messages = []
        for method, changes in self.compare.items():
            messages += find_errors(Options, self._get_explicit_options() | changes, f"compare.{method}")
            shared_keys = [] if self.vary else [key for key in SHARED_OPTIONS if key in changes]
            messages += [f"compare.{method}.{key} cannot differ between methods. Remove it." for key in shared_keys]
        if self.output.labels and not self.vary:
            messages.append("output.labels names the runs of `vary`, and there is none. Add it, or remove the labels.")
        return messages


def _takes_textbook_steps(train: Train) -> bool:
    return not (train.has_automatic_lr or train.optimizer) and train.precondition in ("auto", "none")
