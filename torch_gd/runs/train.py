"""The `train` and `fit` commands, and what they share with `compare`: a config's workspace, data and console output."""

import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch_gd.config.data import Data
from torch_gd.config.loading import dump_config
from torch_gd.config.options import Options
from torch_gd.config.run import Config
from torch_gd.errors import warn
from torch_gd.report.steps import step_table
from torch_gd.results.result import Result
from torch_gd.runs.execution import RunRequest, train_single_run
from torch_gd.runs.outputs import compute_recovery_error, write_result
from torch_gd.runs.sources import Source, open_source
from torch_gd.runs.workspace import Destination, Workspace, open_workspace
from torch_gd.system.distributed import is_rank_zero, join_process_group
from torch_gd.system.formatting import escape_unprintable
from torch_gd.system.streams import write_console
from torch_gd.training.preparation import RunSpec


def train_config(config: Config, destination: Destination) -> Result:
    """Train or resume the run of `config`, store it, and print its summary."""
    with open_command_workspace(config, destination) as workspace:
        assert workspace.directory is not None
        config = workspace.origin.adapt_config(config)
        options = config.build_options()
        source = read_source(workspace, config.data, options)
        result = train_single_run(workspace, RunRequest(RunSpec(options), source, dump_config(config)))

        text = (step_table(result) + "\n\n" if config.output.steps else "") + result.summary()
        if (recovery_error := compute_recovery_error(result, source)) is not None:
            text += f"\nLargest absolute difference from the true θ: {recovery_error:.3g}"
        print_text(workspace, text)  # first, so that a full disk does not hide the result
        write_result(workspace, workspace.directory, result, source)
        workspace.write_plots([result])
        print_footer(workspace)
    return result


@contextmanager
def open_command_workspace(config: Config, destination: Destination) -> Iterator[Workspace]:
    """Join the process group of torchrun, if there is one, and open the run directory."""
    with ExitStack() as stack:
        distributed = stack.enter_context(join_process_group(config.train.device))
        if not is_rank_zero(distributed):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield stack.enter_context(open_workspace(destination, config.output, distributed, show_progress=True))


def read_source(workspace: Workspace, data: Data, options: Options) -> Source:
    """Return the data in the dtype, on the device and with the encoding that `options` need."""
    progress = workspace.reporter.progress
    track_dataset = progress.track_dataset if progress is not None else lambda dataset: dataset
    source = open_source(data, options, workspace.distributed, track_dataset, workspace.origin.load_table)
    for notice in source.inputs.notices:
        warn(notice)
    return source


def print_text(workspace: Workspace, text: str) -> None:
    """Remove the progress bar, and print `text` on rank 0."""
    workspace.reporter.close_progress()
    if is_rank_zero(workspace.distributed):
        write_console(text, sys.stdout)


def print_footer(workspace: Workspace) -> None:
    """Print the run directory, that of its plots, and the command that opens it in TensorBoard."""
    footer = f"\nSaved in {workspace.directory}"
    if workspace.directory is not None and (workspace.directory / "plots").is_dir():
        footer += f"\nThe plots are in {workspace.directory / 'plots'}"
    if workspace.output.tensorboard:
        logdir = shlex.quote(str(workspace.reporter.tensorboard_directory))
        footer += f"\nTo view the curves: tensorboard --logdir {logdir}"
    print_text(workspace, escape_unprintable(footer))
