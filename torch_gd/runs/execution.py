"""Train one run or a sweep in a workspace. `fit`, `compare` and the commands all go through these functions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch_gd.config.options import Options
from torch_gd.errors import RunError, warn
from torch_gd.inputs.conversion import keeps_all_levels
from torch_gd.results.comparison import RunOutcome
from torch_gd.results.result import Result
from torch_gd.runs.checkpoint_migration import has_same_preconditioner, migrate_checkpoint
from torch_gd.runs.checkpoints import read_checkpoint
from torch_gd.runs.directory import (
    CHECKPOINT_FILE,
    SWEEP_CHECKPOINTS_DIRECTORY,
    SWEEP_RUNS_DIRECTORY,
    make_directory_names,
)
from torch_gd.runs.identity import NEW_RUN_HINT, check_identity, describe_run
from torch_gd.runs.outputs import write_result
from torch_gd.runs.sources import Source
from torch_gd.runs.workspace import Workspace
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.files import translate_write_errors
from torch_gd.training.fitting import build_result, finish_run, start_run
from torch_gd.training.preparation import PreparedProblem, RunSpec, prepare_problem
from torch_gd.training.run import TrainingRun
from torch_gd.training.sweep import start_run_groups, train_run_group

SourceReader = Callable[[Options], Source]


class RunRequest(NamedTuple):
    """A run that is to be trained."""

    spec: RunSpec
    source: Source
    config_text: str | None = None  # its config.yaml
    data_changes: Mapping[str, Any] = {}  # the keys of `data` that a sweep varies


def train_single_run(workspace: Workspace, request: RunRequest) -> Result:
    """Train or resume one run. The caller stores the result.

    Raises:
        DivergenceError: if the run diverges.
        RunError: if the directory contains another run.
    """
    run = start_run(prepare_problem(request.source.inputs, _apply_origin(workspace, request.spec)))
    if (directory := workspace.directory) is not None:
        checkpoint_path = directory / CHECKPOINT_FILE
        _restore_runs(workspace, [(directory, request, run)], lambda: _wrap_in_list(read_checkpoint(checkpoint_path)))
    _attach_callbacks(workspace, run, request, _make_run_names([request])[0])
    if directory is not None and (writer := workspace.create_checkpoint_writer(checkpoint_path, run.completed_epochs)):
        run.callbacks.append(writer)  # last, so that the TensorBoard events of its epochs are on disk before it
    return finish_run(run)


def train_sweep(
    workspace: Workspace, requests: Sequence[RunRequest], config_text: str | None = None
) -> list[RunOutcome]:
    """Train or resume several runs, and store each as soon as it ends. One that diverges does not stop the others."""
    directory, names = workspace.directory, _make_run_names(requests)
    identity = {"command": "compare", "runs": names}
    if directory is not None and workspace.run_on_rank_zero(partial(check_identity, directory, identity)) is None:
        workspace.write_identity(directory, identity, config_text)

    specs = [_apply_origin(workspace, request.spec) for request in requests]
    inputs = [request.source.inputs for request in requests]
    outcomes: dict[int, RunOutcome] = {}
    for group in start_run_groups(specs, inputs):
        _train_group(workspace, {names[index]: (requests[index], run) for index, run in group.items()})
        for index, run in group.items():
            outcomes[index] = RunOutcome(build_result(run), run.divergence)
            if directory is not None:
                run_directory = directory / SWEEP_RUNS_DIRECTORY / names[index]
                fields = {"error": str(run.divergence)} if run.divergence else {}
                write_result(workspace, run_directory, outcomes[index].result, requests[index].source, fields)
        workspace.checkpoint_writer = None
        workspace.sweep_status = f"{len(outcomes):,} of {len(requests):,} runs have finished."
    if directory is not None:  # a resumed sweep's config is valid only now that each run has been checked
        workspace.write_identity(directory, identity, config_text)
    return [outcomes[index] for index in range(len(requests))]


def cache_sources(read_source: SourceReader) -> SourceReader:
    """Return a reader that calls `read_source` again only for options that change the encoded data."""
    cache: list[tuple[Options, Source]] = []

    def describe_encoding(options: Options, source: Source) -> tuple[Any, ...]:
        encoding = source.inputs.encoding
        has_levels = bool(options.formula or (encoding is not None and encoding.levels))
        classifier = options.loss if options.is_classification else None
        return options.dtype, options.device, options.formula, classifier, has_levels and keeps_all_levels(options)

    def read_cached_source(options: Options) -> Source:
        for cached_options, source in cache:
            if describe_encoding(cached_options, source) == describe_encoding(options, source):
                return source
        cache.append((options, read_source(options)))
        return cache[-1][1]

    return read_cached_source


def _train_group(workspace: Workspace, group: dict[str, tuple[RunRequest, TrainingRun]]) -> None:
    """Train the runs of `group`, by directory name. They share one checkpoint file, so they resume at one epoch."""
    runs, writer = [run for _, run in group.values()], None
    if (directory := workspace.directory) is not None:
        path = directory / SWEEP_CHECKPOINTS_DIRECTORY / f"{next(iter(group))}.safetensors"

        def read_group_checkpoints() -> list[dict[str, Any]] | None:
            with translate_write_errors(directory):
                (directory / SWEEP_RUNS_DIRECTORY).mkdir(exist_ok=True)
            checkpoint = read_checkpoint(path)
            if checkpoint is not None and list(checkpoint) != list(group):
                raise RunError(f"{path} has the runs {list(checkpoint)!r:.200}, whose settings changed. {NEW_RUN_HINT}")
            return None if checkpoint is None else list(checkpoint.values())

        members = [(directory / SWEEP_RUNS_DIRECTORY / name, *member) for name, member in group.items()]
        _restore_runs(workspace, members, read_group_checkpoints)
        writer = workspace.create_checkpoint_writer(path, max(run.completed_epochs for run in runs))
    for name, (request, run) in group.items():
        _attach_callbacks(workspace, run, request, name)

    def update_checkpoint() -> None:
        if writer is not None:
            states = {name: run.build_checkpoint() | {"seconds": run.seconds} for name, (_, run) in group.items()}
            is_final = not any(run.is_running for run in runs)
            writer.update(states, max(run.completed_epochs for run in runs), is_final)

    train_run_group(runs, update_checkpoint)


def _restore_runs(
    workspace: Workspace,
    members: list[tuple[Path, RunRequest, TrainingRun]],
    read_checkpoints: Callable[[], list[dict[str, Any]] | None],
) -> None:
    """Check each run against its directory, load any checkpoints, and only then write the identities."""
    identities = [describe_run(request.source, run.prepared) for _, request, run in members]
    changes_streaming = False
    for (directory, _, _), identity in zip(members, identities, strict=True):
        if saved := workspace.run_on_rank_zero(partial(check_identity, directory, identity)):
            changes_streaming |= saved["settings"].get("stream") != identity["settings"]["stream"]
    prepared = members[0][2].prepared
    checkpoints = [migrate_checkpoint(state, prepared) for state in workspace.run_on_rank_zero(read_checkpoints) or []]
    if (
        checkpoints
        and None not in checkpoints
        and (not changes_streaming or _accept_streaming_change(checkpoints, prepared))
    ):
        for (_, _, run), checkpoint in zip(members, checkpoints, strict=True):
            assert checkpoint is not None
            run.load_checkpoint(checkpoint)
    for (directory, request, _), identity in zip(members, identities, strict=True):
        workspace.write_identity(directory, identity, request.config_text)


def _accept_streaming_change(checkpoints: list[Any], prepared: PreparedProblem) -> bool:
    """Return whether the checkpoints still apply. Streaming can select another preconditioner or batch solver."""
    options = prepared.spec.options
    last_points = [Trajectory(*state["history"]["last_point"]) for state in checkpoints if not state.get("divergence")]
    has_same_solver = not (options.has_automatic_lr and options.method == "batch")
    is_valid = has_same_solver and all(has_same_preconditioner(point, prepared) for point in last_points)
    consequence = "the row order and the rounding may differ" if is_valid else "the run restarts from epoch 0"
    warn(f"Streaming (data.stream) has changed since the checkpoint was written, so {consequence}.")
    return is_valid


def _attach_callbacks(workspace: Workspace, run: TrainingRun, request: RunRequest, name: str) -> None:
    create_callbacks = partial(workspace.reporter.create_callbacks, name=name, data_changes=request.data_changes)
    run.attach_callbacks(create_callbacks, workspace.epoch_callbacks)
    if workspace.directory is not None:
        workspace.epoch_counter.completed_epochs = run.completed_epochs
        run.callbacks.append(workspace.epoch_counter)


def _apply_origin(workspace: Workspace, spec: RunSpec) -> RunSpec:
    return spec._replace(cv_version=workspace.origin.cv_version)


def _make_run_names(requests: Sequence[RunRequest]) -> list[str]:
    specs = [request.spec for request in requests]
    return make_directory_names(spec.label or f"{spec.options.method}-{spec.options.engine}" for spec in specs)


def _wrap_in_list(checkpoint: dict[str, Any] | None) -> list[dict[str, Any]] | None:
    return None if checkpoint is None else [checkpoint]
