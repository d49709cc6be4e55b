"""TensorBoard events for one run. The horizontal axis is the epoch, or with `record=step` the step."""

import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from torch_gd.config.vary import format_option_value
from torch_gd.system.files import translate_write_errors
from torch_gd.training.callbacks import Callback, RunInfo, TrainingEvent

Event: Any = event_pb2.Event
Summary: Any = summary_pb2.Summary

DENSE_LOSS_POSITIONS = 1000  # the first epochs or steps, of which every loss is logged
POINTS_PER_DOUBLING = 32  # detailed points per doubling of the position
MAX_LOGGED_COEFFICIENTS = 8
GRADIENT_TIME_FRACTION = 0.01  # of the run's time, for passes that only measure the gradient norm
FREE_GRADIENT_SECONDS = 0.01
MAX_SCALAR = float(np.finfo(np.float32).max)  # TensorBoard stores float32
MAX_HPARAM_LENGTH = 200


class TensorBoardLogger(Callback):
    """Writes in the calling thread, so that events reach the disk before a checkpoint, and errors propagate.

    The event file is open only during a write, since a comparison may have a thousand loggers.
    """

    needs_validation_metrics = True

    def __init__(self, directory: Path, run_info: RunInfo, data_changes: Mapping[str, Any]) -> None:
        self.directory, self.rows_per_epoch = directory, run_info.rows_per_epoch
        self.path = directory / f"events.out.tfevents.{time.time_ns()}"
        self.by_step = run_info.options.record == "step"
        self.last_epoch = float(run_info.start_epoch)
        self.last_position = run_info.start_step if self.by_step else run_info.start_epoch
        self.last_time = time.perf_counter()
        self.gradient_seconds, self.has_computed_gradient = 0.0, False
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
        # A resumed run first discards what the interrupted run logged after its checkpoint.
        purge_event = Event(step=self.last_position + bool(self.last_position), session_log={"status": "START"})
        hparams_event = Event(summary=hparams_pb(_collect_hparams(run_info, data_changes)))
        self._write_events([Event(file_version="brain.Event:2"), purge_event, hparams_event])

    def on_epochs_end(self, event: TrainingEvent) -> None:
        trajectory, now = event.trajectory, time.perf_counter()
        throughput = (trajectory.epoch[-1] - self.last_epoch) * self.rows_per_epoch / (now - self.last_time)
        self.last_epoch, self.last_time = trajectory.epoch[-1], now
        epoch_ends = trajectory.epoch_ends
        indices = np.arange(len(trajectory.step)) if self.by_step else epoch_ends
        if len(indices) == 0:  # the run overflowed inside an epoch
            return

        positions = trajectory.step if self.by_step else trajectory.epoch
        self.last_position, events = int(positions[indices[-1]]), []
        logged_points = _select_logged_points(indices, positions, event.is_final)
        # Latest first, so that the time budget does not leave HParams with an outdated value.
        norms = {
            index: self._get_gradient_norm(event, index) for index, is_detailed in logged_points[::-1] if is_detailed
        }
        for index, is_detailed in logged_points:
            scalars = {"loss/train": event.loss[index], "loss/validation": event.validation_loss[index]}
            if is_detailed:
                theta = event.to_theta(trajectory.phi[index])[:MAX_LOGGED_COEFFICIENTS, 0]
                scalars |= {f"theta/{component}": value for component, value in enumerate(theta)}
                scalars["descent/lr"] = trajectory.lr[index]
                scalars["descent/gradient_norm"] = norms[index]
                scalars["descent/rows_per_second"] = throughput
            events.append(_build_scalar_event(positions[index], scalars))
        if self.by_step and len(epoch_ends):  # the epochs of different methods are comparable, and their steps are not
            for index, _ in _select_logged_points(epoch_ends, trajectory.epoch, event.is_final):
                events.append(_build_scalar_event(trajectory.epoch[index], {"loss/train_by_epoch": event.loss[index]}))
        if (points := event.validation_metrics) is not None and len(points.epoch):
            positions = points.step if self.by_step else points.epoch
            for index, _ in _select_logged_points(np.arange(len(positions)), points.epoch, event.is_final):
                scalars = {f"metrics/validation_{name}": values[index] for name, values in points.metrics.items()}
                events.append(_build_scalar_event(positions[index], scalars))
        self._write_events(events)

    def add_images(self, images: dict[str, bytes]) -> None:
        """Log PNG images by name."""
        values = []
        for name, png in images.items():
            width, height = struct.unpack(">II", png[16:24])
            values.append({"tag": name, "image": {"width": width, "height": height, "encoded_image_string": png}})
        self._write_events([Event(step=self.last_position, summary=Summary(value=values))])

    def _get_gradient_norm(self, event: TrainingEvent, index: int) -> float:
        """Batch descent records the norm. For the other methods it costs a pass, so it has a time budget."""
        trajectory, start_time = event.trajectory, time.perf_counter()
        recorded_norm = float(np.linalg.norm(trajectory.gradient_norm[index]))
        budget_seconds = FREE_GRADIENT_SECONDS + GRADIENT_TIME_FRACTION * event.seconds
        if not np.isnan(recorded_norm) or event.compute_gradient is None or self.gradient_seconds >= budget_seconds:
            return recorded_norm
        norm = float(np.linalg.norm(event.compute_gradient(trajectory.phi[index])))
        if self.has_computed_gradient:  # the first pass may include loading a kernel
            self.gradient_seconds += time.perf_counter() - start_time
        self.has_computed_gradient = True
        return norm

    def _write_events(self, events: list[Any]) -> None:
        with translate_write_errors(self.directory), self.path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                event.wall_time = time.time()
                writer.write(event.SerializeToString())


def _collect_hparams(run_info: RunInfo, data_changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options in use. Each key has one type in all runs, which TensorBoard needs to sort and filter."""
    options = run_info.options
    is_constant_lr = isinstance(options.lr, float)
    is_penalized = options.l1 or options.l2 or "penalty" in run_info.custom_objects
    hparams = dict(options) | dict(run_info.custom_objects) | dict(data_changes)
    hparams |= {
        "label": run_info.label or None,
        "lr": options.lr if is_constant_lr else None,
        "lr_schedule": "constant" if is_constant_lr else options.lr,
        "average": options.average is not False,
        "l1": None if isinstance(options.l1, list) else options.l1,
        "l2": None if isinstance(options.l2, list) else options.l2,
        "folds": options.folds if isinstance(options.folds, int) else None,
        "cov_type": None,
        "average_start": None if isinstance(options.average, bool) else options.average,
        "standardize_penalty": options.standardize_penalty in (True, "centered") if is_penalized else None,
        "nesterov": options.nesterov if options.momentum else None,
        "binary_powers": options.binary_powers if options.degree > 1 else None,
        "frequency_weights": options.frequency_weights if run_info.is_weighted else None,
    }
    inapplicable_names = options.find_inapplicable_options()
    return {
        name: value if isinstance(value, bool | float | int) else format_option_value(value)[:MAX_HPARAM_LENGTH]
        for name, value in hparams.items()
        if value is not None and name not in inapplicable_names
    }


def _select_logged_points(indices: np.ndarray, positions: np.ndarray, is_final: bool) -> list[tuple[int, bool]]:
    """Return those of `indices` whose losses are logged, each with whether the other scalars are logged too."""
    positions = positions[indices].astype(np.int64)
    strides = 1 << np.log2(np.maximum(positions // POINTS_PER_DOUBLING, 1)).astype(np.int64)
    detailed_mask = positions % strides == 0
    detailed_mask[-1] |= is_final
    logged_mask = detailed_mask | (positions <= DENSE_LOSS_POSITIONS)
    return list(zip(indices[logged_mask].tolist(), detailed_mask[logged_mask].tolist(), strict=True))


def _build_scalar_event(position: float, scalars: dict[str, float]) -> Any:
    """Return an event with those of `scalars` that were computed and have not overflowed."""
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items() if abs(value) <= MAX_SCALAR]
    return Event(step=int(position), summary={"value": values})
