"""The `compare` command: the runs of a config's `vary`, or else the three methods on both engines."""

from functools import partial
from typing import Any

import numpy as np
import torch

from torch_gd.config.loading import dump_config
from torch_gd.config.options import Options
from torch_gd.config.run import Config, RunConfig
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import warn
from torch_gd.inputs.conversion import Inputs
from torch_gd.report.steps import describe_first_column, step_table
from torch_gd.results.comparison import Comparison, RunOutcome, get_loss_title
from torch_gd.results.result import Result
from torch_gd.runs.directory import SWEEP_RUNS_DIRECTORY
from torch_gd.runs.execution import RunRequest, SourceReader, cache_sources, train_sweep
from torch_gd.runs.outputs import select_saved_run, write_sweep_result
from torch_gd.runs.train import open_command_workspace, print_footer, print_text, read_source
from torch_gd.runs.workspace import Destination, Workspace
from torch_gd.system.devices import to_host
from torch_gd.system.formatting import escape_unprintable, format_table, format_vector
from torch_gd.training.fitting import fit_model
from torch_gd.training.preparation import RunSpec

SHOWN_STEPS = 5  # per run, with output.steps


def compare_config(config: Config, destination: Destination) -> None:
    """Train or resume the runs of `config`, store them, and print their table."""
    with open_command_workspace(config, destination) as workspace:
        runs = config.build_varied_runs() if config.vary else config.build_method_runs(workspace.distributed)
        requests = _build_requests(workspace, config, runs)
        if not config.vary:
            for request in requests:
                _warm_up(request.source.inputs.dataset, request.spec.options)
        outcomes = train_sweep(workspace, requests, dump_config(config))
        if not config.vary:
            outcomes = _drop_diverged_methods(outcomes)

        comparison = Comparison.from_outcomes(outcomes)
        plotted, run_fields = comparison.runs, None
        if config.vary:
            sources, table = [request.source for request in requests], str(comparison.summary())
        else:
            sources = [requests[0].source] * len(comparison)
            plotted = [run for run in comparison if run.options.engine == "manual"] or plotted
            run_fields = [_measure_differences(run, comparison) for run in comparison]
            table = _format_method_table(comparison, run_fields)
        step_tables = [
            f"{run.label or run.options.method}\n{step_table(run, SHOWN_STEPS)}"
            for run in plotted
            if config.output.steps
        ]
        text = "\n\n".join([*step_tables, table, _describe_saved_run(workspace, comparison)])
        print_text(workspace, escape_unprintable(text))
        write_sweep_result(workspace, comparison, sources, run_fields)
        workspace.write_plots(plotted)
        print_footer(workspace)


def _build_requests(workspace: Workspace, config: Config, runs: list[RunConfig]) -> list[RunRequest]:
    """Read the data once for each distinct `data` section and encoding."""
    readers: dict[str, SourceReader] = {}
    requests = []
    for run in runs:
        reader = readers.setdefault(repr(run.data_changes), cache_sources(partial(read_source, workspace, run.data)))
        spec = RunSpec(run.options, label=run.label)
        requests.append(RunRequest(spec, reader(run.options), dump_config(config, run), run.data_changes))
    return requests


def _warm_up(dataset: Dataset, options: Options) -> None:
    """Load the kernels and `torch.optim`, so that the table shows the time of training and not that of imports."""
    ones = torch.ones(8, 1, dtype=dataset.dtype, device=dataset.device)
    warm_up_options = Options(method=options.method, engine=options.engine, lr=1e-9, epochs=16)
    fit_model(Inputs(Dataset.from_block(Block(DenseMatrix(ones), ones))), RunSpec(warm_up_options))


def _drop_diverged_methods(outcomes: list[RunOutcome]) -> list[RunOutcome]:
    """Warn about each method that diverged, and raise its error if all did."""
    errors = {result.options.method: divergence for result, divergence in outcomes if divergence is not None}
    remaining_outcomes = [outcome for outcome in outcomes if outcome.divergence is None]
    if not remaining_outcomes:
        raise next(iter(errors.values()))
    for method, error in errors.items():
        warn(f"{method}: {error}")
    return remaining_outcomes


def _describe_saved_run(workspace: Workspace, comparison: Comparison) -> str:
    assert workspace.directory is not None
    saved = select_saved_run(comparison)
    if saved.diverged:
        return "Every run diverged, so no model is saved."
    reason = "it is the first run that did not diverge, and the losses of the runs are not comparable"
    if comparison.best:
        reason = f"it has the lowest {'loss' if saved.validation_loss is None else 'validation loss'}"
    name = saved.label or f"{saved.options.method} on the {saved.options.engine} engine"
    return (
        f"The saved model is that of {name}: {reason}.\n"
        f"Each run also has its own directory in {workspace.directory / SWEEP_RUNS_DIRECTORY}."
    )


def _measure_differences(result: Result, comparison: Comparison) -> dict[str, float]:
    """Return the largest difference from the optimal θ, and that between the two engines' histories."""
    engine_difference = np.nan
    for other in comparison:
        if other is not result and other.options.method == result.options.method:
            length = min(len(other.history), len(result.history))
            engine_difference = np.abs(to_host(other.history.theta[:length] - result.history.theta[:length])).max()
    distance = np.abs(_get_theta_matrix(result) - _get_optimal_theta(result)).max()
    return {"distance": float(distance), "engines_differ": float(engine_difference)}


def _format_method_table(comparison: Comparison, differences: list[dict[str, float]]) -> str:
    loss_title = get_loss_title(comparison)
    header = ["method", "engine", "θ", loss_title, "to optimum", "steps", "seconds", "engines differ"]
    rows: list[list[Any]] = []
    for run, fields in zip(comparison, differences, strict=True):
        values = fields["distance"], run.seconds, fields["engines_differ"]
        distance, seconds, difference = (float(f"{value:.2g}") for value in values)
        theta = format_vector(_get_theta_matrix(run)[:, 0].tolist(), 4)
        loss = run.loss if loss_title != "loss" else f"{run.loss:.8g} ({run.options.loss})"
        rows.append([run.options.method, run.options.engine, theta, loss, distance, run.steps, seconds, difference])
    return f"{format_table(header, rows)}\n\n{_describe_optimum(comparison[0])}"


def _get_theta_matrix(result: Result) -> np.ndarray:
    return to_host(result.theta).reshape(len(result.theta), -1)


def _get_optimal_theta(result: Result) -> np.ndarray:
    """Return the optimal θ, with one column per target or class; NaN if it is unknown."""
    optimum = result.diagnostics.query_evaluator(lambda evaluator: evaluator.optimum, None)
    return np.full(_get_theta_matrix(result).shape, np.nan) if optimum is None else optimum.theta


def _describe_optimum(result: Result) -> str:
    evaluator = result.diagnostics.evaluator
    has_closed_form = evaluator is not None and evaluator.objective.loss.quadratic and not result.options.l1
    column = f", for {describe_first_column(result)}" if result.theta.dim() > 1 else ""
    theta = format_vector(_get_optimal_theta(result)[:, 0].tolist())
    return f"θ of the {'normal equation' if has_closed_form else 'optimum'}{column}: {theta}"
