"""The `torch-gd` command. It prints help and config errors without importing torch."""

import argparse
import copy
import glob
import io
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch_gd
from torch_gd.config.demo import NOISY_LINE
from torch_gd.config.help import format_key_descriptions, format_key_names
from torch_gd.config.loading import build_config, dump_config, load_config
from torch_gd.config.run import Config
from torch_gd.errors import ConfigError, ConvergenceWarning, Notice, TorchGDError, warn
from torch_gd.system.formatting import escape_unprintable
from torch_gd.system.streams import discard_output, write_console

COMMANDS = {
    "demo": "compare batch, stochastic and mini-batch gradient descent on synthetic data",
    "train": "train the model of a YAML config",
    "fit": "fit a column of a table from its other columns",
    "compare": "run a sweep over `vary` (by default, the three methods on both engines), or compare finished runs",
    "predict": "write a table to standard output as CSV, with the model's predictions",
    "evaluate": "compute a model's metrics on a table that contains its target",
}
INFERENCE_COMMANDS = ("predict", "evaluate")  # these load a finished run
FILE_FORMAT_KEYS = ("separator", "decimal", "encoding", "header", "sheet", "day_first")


class _Parser(argparse.ArgumentParser):
    """Appends the config keys to the help text."""

    def format_help(self) -> str:
        format_keys = self.get_default("format_keys")
        keys = f"\n{format_keys(shutil.get_terminal_size().columns - 2)}\n" if format_keys else ""
        return super().format_help() + keys


class _VersionAction(argparse.Action):
    """Prints the version. Unlike argparse's action, it looks the version up only when it is called."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"torch-gd {torch_gd.__version__}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = _Parser(prog="torch-gd", description="Gradient descent for linear and generalized linear models.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    parser.set_defaults(target=None, formula=None, format_keys=format_key_names)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, description in COMMANDS.items():
        command = subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
        if name in ("train", "compare"):
            config_help = "a YAML file with data, model and train sections"
            if name == "compare":
                config_help += "; a table, with --target or --formula; or the directories of finished runs"
            command.add_argument("config", type=Path, help=config_help)
        if name in INFERENCE_COMMANDS:
            command.add_argument("run", type=Path, help="the directory of a finished run")
        if name in ("fit", *INFERENCE_COMMANDS):
            file_help = "CSV, TSV, text, Parquet, xlsx, .npy, LIBSVM or .npz; or a directory or glob"
            command.add_argument("file", help=file_help)
        if name in ("fit", "compare"):
            target_help = "a column's name or number from 1, or a .npy file, directory or glob; repeat for each target"
            command.add_argument("--target", action="append", help=target_help)
        if name in ("train", "fit", "compare"):
            command.add_argument("--formula", help="the target and the terms, as in 'log(price) ~ area * C(zip)'")
        if name == "predict":
            interval_help = (
                "add the columns `lower` and `upper`: a prediction interval with this coverage, such as 0.95"
            )
            command.add_argument("--interval", type=float, metavar="LEVEL", help=interval_help)
            command.add_argument("--only", action="store_true", help="omit the input columns")
        if name == "evaluate":
            command.add_argument("--target", metavar="FILE", help="a .npy file, directory or glob with the targets")
            command.add_argument("--json", action="store_true", help="print JSON")
        if name not in INFERENCE_COMMANDS:
            out_help = "the run directory (default: a new one in runs/)"
            command.add_argument("--out", type=Path, metavar="RUN_DIR", help=out_help)
            command.add_argument("--resume", action="store_true", help="continue the run in --out from its checkpoint")
            dry_run_help = "validate the config, print it with all defaults as YAML, and write nothing"
            command.add_argument("--dry-run", action="store_true", help=dry_run_help)
            command.set_defaults(format_keys=format_key_descriptions)
        example = "data.separator=tab" if name in INFERENCE_COMMANDS else "train.method=sgd train.lr=0.01"
        command.add_argument("overrides", nargs="*", default=[], metavar="section.key=value", help=f"as in {example}")
    return parser


def program(*leading_arguments: str) -> NoReturn:
    """Run `main` on `leading_arguments` followed by the command line's arguments, and exit the process."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed at startup; otherwise an output file would reuse its descriptor
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be unable to encode θ or a column name
    try:
        sys.exit(main([*leading_arguments, *sys.argv[1:]]))
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # a failed flush at interpreter shutdown would set the exit status to 120
                discard_output(stream)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Errors are printed to standard error without a traceback."""
    parser, argv = build_parser(), sys.argv[1:] if argv is None else argv
    args, remaining_arguments = parser.parse_known_args(argv)  # overrides may precede and follow the flags
    if unknown_flags := [argument for argument in remaining_arguments if argument.startswith("-")]:
        parser.error(f"unknown flag {unknown_flags[0]}. Options are given as section.key=value, as in train.lr=0.01")
    args.overrides = [*args.overrides, *remaining_arguments]
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            for category in (Notice, ConvergenceWarning):
                warnings.simplefilter("default", category)
            if args.command in INFERENCE_COMMANDS:
                _run_inference_command(args)
            elif args.command == "compare" and args.config.is_dir() and not (args.target or args.formula):
                _compare_run_directories(args)
            else:
                _run_training_command(args, argv)
        return 0
    except BrokenPipeError:  # as in `| head`
        discard_output(sys.stdout)
    except (TorchGDError, OSError) as error:
        _report_failure(f"error: {error}", error)
    except MemoryError as error:
        _report_failure(f"error: out of memory ({error}). Use fewer rows or terms, or set data.stream=true.", error)
    except KeyboardInterrupt as error:
        _report_failure("Stopped.", error)
        return 130
    return 1


def _read_training_config(args: argparse.Namespace) -> tuple[Config, str]:
    """Return the config of a training command, and the default name of its run."""
    if args.command == "demo":
        return build_config(copy.deepcopy(NOISY_LINE), args.overrides), "demo"
    overrides = args.overrides if args.formula is None else [f"model.formula={args.formula}", *args.overrides]
    is_table = args.command == "fit" or args.target
    if args.command == "compare" and args.formula is not None:
        is_table = is_table or args.config.suffix.lower() not in (".yaml", ".yml")
    if not is_table:
        return load_config(args.config, overrides), args.config.stem
    path = args.file if args.command == "fit" else str(args.config)
    data = {"path": path, "target": args.target[0] if len(args.target or []) == 1 else args.target}
    run_name = re.sub(r"[*?\[\]]", "", Path(path).stem) or "fit"  # without glob characters
    return build_config({"data": data}, overrides), run_name


def _run_training_command(args: argparse.Namespace, argv: Sequence[str]) -> None:
    config, run_name = _read_training_config(args)
    is_single_run = args.command in ("train", "fit")
    if is_single_run and config.vary:
        warn(f"vary is not used by {args.command}. Run torch-gd compare.")
    if args.dry_run:
        if not (is_single_run or config.vary):
            config.build_method_runs()
        _warn_about_missing_files(config)
        print(dump_config(config), end="", flush=True)
        return

    from torch_gd.runs.compare import compare_config
    from torch_gd.runs.train import train_config
    from torch_gd.runs.workspace import Destination

    destination = Destination(
        args.out, args.resume, run_name, format_resume_hint=partial(_format_resume_hint, argv, args)
    )
    (train_config if is_single_run else compare_config)(config, destination)


def _warn_about_missing_files(config: Config) -> None:
    for key in ("path", "validation_data"):
        paths = getattr(config.data, key) or []
        for path in [paths] if isinstance(paths, str) else paths:
            if not (Path(path).exists() or glob.glob(path, recursive=True)):  # noqa: PTH207
                warn(f"data.{key} is {path}, which does not exist.")


def _format_resume_hint(argv: Sequence[str], args: argparse.Namespace, directory: Path) -> str:
    """Return the command that continues the run in `directory`, which `argv` started."""
    launcher = ["torch-gd"] if shutil.which("torch-gd") else [sys.executable, "-m", "torch_gd"]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = ["torchrun", f"--nproc-per-node={os.environ.get('LOCAL_WORLD_SIZE', '1')}", "-m", "torch_gd"]
    flags = [*([] if args.out else ["--out", str(directory)]), *([] if args.resume else ["--resume"])]
    return f"To continue: {shlex.join([*launcher, *argv, *flags])}"


def _compare_run_directories(args: argparse.Namespace) -> None:
    if args.resume or args.dry_run:
        raise ConfigError("--resume and --dry-run need a config, such as the config.yaml of a run directory.")
    from torch_gd.runs.finished import compare_finished_runs

    print(compare_finished_runs([args.config, *map(Path, args.overrides)], args.out), flush=True)


def _run_inference_command(args: argparse.Namespace) -> None:
    data_keys = (*FILE_FORMAT_KEYS, "sample_weight") if args.command == "evaluate" else FILE_FORMAT_KEYS
    allowed_keys = [*(f"data.{key}" for key in data_keys), "train.device"]
    for override in args.overrides:
        if override.partition("=")[0] not in allowed_keys:
            raise ConfigError(f"{args.command} cannot use {override!r}. It takes {', '.join(allowed_keys)}.")
    # The schema requires a target, so column 1 is a placeholder for the target of the saved model.
    config = build_config({"data": {"path": args.file, "target": args.target or 1}}, args.overrides)
    device = config.train.device

    from torch_gd.runs.prediction import evaluate_file, predict_file

    if args.command == "predict":
        notices = predict_file(args.run, config.data, device, args.interval, sys.stdout.buffer, args.only)
    else:
        report, notices = evaluate_file(args.run, config.data, device, args.json)
        print(report)
    for notice in notices:
        _write_stderr(f"note: {notice}")
    sys.stdout.flush()


def _report_failure(message: str, error: BaseException) -> None:
    """Print `message`, and the notes of `error` on how to resume the run."""
    _write_stderr("\n".join([message, *getattr(error, "__notes__", [])]))


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    _write_stderr(f"{'note' if issubclass(category, Notice) else 'warning'}: {message}")


def _write_stderr(text: str) -> None:
    write_console(escape_unprintable(text), sys.stderr)
