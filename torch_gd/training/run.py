"""The record of a run in progress: its history, its stopping rules and its checkpoint."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy import ndarray

from torch_gd.errors import DivergenceError
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.parameterization import to_output_tensor
from torch_gd.solvers.base import Solver, SolverState, StepContext
from torch_gd.solvers.trajectory import Trajectory, TrajectoryBuffer
from torch_gd.training.callbacks import (
    Callback,
    CallbackFactory,
    EpochCallback,
    EpochEvent,
    RunInfo,
    TrainingEvent,
    is_stop_request,
)
from torch_gd.training.divergence import DivergenceDetector
from torch_gd.training.preparation import PreparedProblem
from torch_gd.training.validation_metrics import ValidationMonitor

# Callbacks see a diverging run up to its first loss above this multiple of the initial loss. Larger losses would
# flatten every other curve in TensorBoard.
MAX_REPORTED_LOSS_FACTOR = 100.0


class TrainingRun:
    """Receives each solver step through `record_step`, and decides whether the run continues.

    Args:
        prepared: the problem and the options.
        solver: the algorithm, on `prepared.engine`.
        is_incremental: whether the data is one batch of an open-ended run, as in `partial_fit`.
    """

    def __init__(self, prepared: PreparedProblem, solver: Solver[Any], is_incremental: bool = False) -> None:
        options = prepared.spec.options
        self.prepared, self.solver, self.options = prepared, solver, options
        has_standard_update = not (prepared.spec.customization.is_opaque or options.optimizer)
        self.detector = DivergenceDetector(solver, options, has_standard_update, is_incremental)
        self.callbacks: list[Callback] = []
        self.epoch_callbacks: Sequence[EpochCallback] | None = None  # None if no rank has any
        self.validation_monitor: ValidationMonitor | None = None
        self.last_epoch = options.epochs or 0
        self.seconds = prepared.seconds
        self.time_share = 1.0  # of the wall time; below 1 if several runs train together
        self._last_step_time = time.perf_counter()

        self.state: SolverState = solver.init_state()
        self.history = TrajectoryBuffer(options.record == "step", solver.engine.theta.numel())
        self.best_point: Trajectory | None = None  # by validation loss, if `patience` is set
        self.stop_reason: Literal["optimum", "patience", "callback"] | None = None
        # The rest of a group of epochs in which a callback stopped the run. Recording it on resume keeps the groups,
        # and therefore the rounding errors, equal to those of an uninterrupted run.
        self.pending_points: Trajectory | None = None
        self.divergence: DivergenceError | None = None

    @property
    def is_running(self) -> bool:
        """Whether the run needs further epochs."""
        has_epochs = self.state.epoch < self.last_epoch or self.pending_points is not None
        return self.stop_reason is None and self.divergence is None and has_epochs

    @property
    def completed_epochs(self) -> int:
        """The number of epochs in the history. The solver may be ahead of it."""
        return 0 if self.history.last_point is None else int(self.history.last_point.epoch[0])

    @property
    def step_context(self) -> StepContext:
        """The argument of `run_solver`."""
        return StepContext(self.last_epoch, self.history, self._report_progress)

    def attach_callbacks(
        self, create_callbacks: CallbackFactory, epoch_callbacks: Sequence[EpochCallback] = ()
    ) -> None:
        """Create the callbacks of this run, and add the user's. Call it on all ranks, after `load_checkpoint`."""
        spec, dataset, last_point = self.prepared.spec, self.prepared.inputs.dataset, self.history.last_point
        run_info = RunInfo(
            label=spec.label,
            options=spec.options,
            custom_objects={name: value for name, value in vars(spec.customization).items() if value is not None},
            is_weighted=dataset.is_weighted,
            rows_per_epoch=self.solver.rows_per_epoch,
            start_epoch=self.completed_epochs,
            start_step=0 if last_point is None else int(last_point.step[0]),
        )
        self.callbacks = create_callbacks(run_info)
        if any(dataset.shard.all_gather(bool(epoch_callbacks))):
            self.epoch_callbacks = epoch_callbacks
        # The output of a custom loss function may have any scale, so no metric applies to it.
        has_metrics = self.prepared.validation_problem is not None and spec.customization.loss_function is None
        needs_metrics = any(callback.needs_validation_metrics for callback in self.callbacks)
        if has_metrics and any(dataset.shard.all_gather(needs_metrics)):
            self.validation_monitor = ValidationMonitor(self.prepared)
        self._last_step_time = time.perf_counter()

    def record_step(self, state: SolverState, trajectory: Trajectory) -> bool:
        """Check and store the result of one solver step, and notify the callbacks. Return whether the run has ended."""
        self.state = state
        is_first_step = self.history.last_point is None
        if not is_first_step:  # the previous step ended at this step's starting point
            trajectory = trajectory.select_points(slice(1, None))
        if (validation_problem := self.prepared.validation_problem) is not None:
            validation_loss = self.solver.engine.compute_losses(trajectory.phi, validation_problem)
            trajectory = trajectory._replace(validation_loss=validation_loss)
            if is_first_step and not np.isfinite(validation_loss[0]).all():
                raise NonFiniteError
        self._record_points(trajectory)
        return not self.is_running

    def record_pending_points(self) -> bool:
        """Record the `pending_points` of a resumed run, before its next solver step. Return whether it had any."""
        if self.pending_points is None or not self.is_running:
            return False
        self._record_points(self.pending_points)
        return True

    def _record_points(self, trajectory: Trajectory) -> None:
        """Check and store points that follow the history and end at `state`, and notify the callbacks."""
        self.pending_points = None
        try:
            self.detector.check_trajectory(trajectory, self.state, self.last_epoch)
        except DivergenceError as error:
            stop_index = None
            if self.epoch_callbacks is not None:  # they may stop the run before it diverges
                mask = (trajectory.epoch <= error.epoch) & np.isfinite(trajectory.loss).all(1)
                stop_index = self._find_stop(trajectory, np.intersect1d(trajectory.epoch_ends, np.flatnonzero(mask)))
            if stop_index is None:
                self.divergence = error
            else:
                trajectory = trajectory.select_points(slice(stop_index + 1))
        else:
            trajectory = self._apply_stopping_rules(trajectory)
        self.history.append_points(trajectory)

        now = time.perf_counter()
        self.seconds += self.time_share * (now - self._last_step_time)
        self._last_step_time = now
        if self.callbacks or self.validation_monitor:
            event = self._build_event(trajectory)
            for callback in self.callbacks:
                callback.on_epochs_end(event)
            self._report_progress(event.trajectory.epoch[-1])

    def build_checkpoint(self) -> dict[str, Any]:
        """Return everything that `load_checkpoint` needs to continue the run bit for bit."""
        error = self.divergence
        return {
            "engine": self.solver.engine.state_dict(),
            "solver": self.state.to_dict(),
            "history": self.history.state_dict(),
            "initial_loss": self.detector.initial_loss,
            "lowest_loss": self.detector.lowest_loss,
            "best_point": self.best_point,
            "stop_reason": None if self.stop_reason == "callback" else self.stop_reason,
            "pending_points": self.pending_points,
            "divergence": error and [str(error), error.epoch, error.stable_lr],
        }

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Continue from the result of `build_checkpoint`, to which the caller may have added `seconds`."""
        self.solver.engine.load_state_dict(checkpoint["engine"])
        self.state = self.solver.load_state(checkpoint["solver"])
        self.history.load_state_dict(checkpoint["history"])
        self.detector.initial_loss = checkpoint["initial_loss"]
        self.detector.lowest_loss = checkpoint["lowest_loss"]
        self.best_point = checkpoint["best_point"] and Trajectory(*checkpoint["best_point"])
        self.stop_reason = checkpoint["stop_reason"]
        self.seconds = checkpoint.get("seconds", self.seconds)
        if points := checkpoint.get("pending_points"):
            self.pending_points = Trajectory(*points)
        if arguments := checkpoint.get("divergence"):
            self.divergence = DivergenceError(*arguments)

    def _apply_stopping_rules(self, trajectory: Trajectory) -> Trajectory:
        """Set `stop_reason`, and return the points up to the epoch at which the run stops."""
        checks_tolerance = self._needs_tolerance_check()
        if self.solver.check_termination(self.state) is not None:
            self.stop_reason = "optimum"
        if not (checks_tolerance or self.options.patience or self.epoch_callbacks is not None):
            return trajectory

        epoch_ends, evaluator = trajectory.epoch_ends, self.prepared.evaluator
        if checks_tolerance:
            excess = evaluator.compute_excess(trajectory.select_points(epoch_ends))
            converged_mask = excess.max(1) <= evaluator.stopping_tolerance
            if converged_mask.any():
                epoch_ends, self.stop_reason = epoch_ends[: converged_mask.argmax() + 1], "optimum"
        stop_index = self._find_stop(trajectory, epoch_ends)
        return trajectory.select_points(slice((epoch_ends[-1] if stop_index is None else stop_index) + 1))

    def _find_stop(self, trajectory: Trajectory, epoch_ends: ndarray) -> int | None:
        """Return the first of `epoch_ends` at which `patience` or a user's callback stops the run, if any."""
        patience = self.options.patience
        for index in epoch_ends.tolist() if patience or self.epoch_callbacks is not None else []:
            point, best = trajectory.select_points([index]), self.best_point
            is_stop_requested = point.epoch[0] > 0 and self._call_epoch_callbacks(point)
            if patience and (best is None or point.validation_loss.sum() < best.validation_loss.sum()):
                self.best_point = point
            elif patience and best is not None and point.epoch[0] - best.epoch[0] >= patience:
                self.stop_reason = "patience"
                return index
            if is_stop_requested and not (self.stop_reason and index == epoch_ends[-1]):
                self.stop_reason = "callback"
                if index + 1 < len(trajectory.epoch):
                    self.pending_points = trajectory.select_points(slice(index + 1, None))
                return index
        return None

    def _call_epoch_callbacks(self, point: Trajectory) -> bool:
        """Call all of the user's callbacks, and return whether one on any rank requests a stop."""
        if self.epoch_callbacks is None:
            return False
        parameterization, problem = self.prepared.parameterization, self.solver.problem
        validation_loss = float(parameterization.to_total_loss(point.validation_loss)[0])
        event = EpochEvent(
            epoch=int(point.epoch[0]),
            step=int(point.step[0]),
            theta=to_output_tensor(parameterization.to_theta(point.phi[0]), problem.dtype, problem.dataset.device),
            loss=float(parameterization.to_total_loss(point.loss)[0]),
            validation_loss=None if self.prepared.validation_problem is None else validation_loss,
            label=self.prepared.spec.label,
        )
        stop_requests = [is_stop_request(callback(event)) for callback in self.epoch_callbacks]
        return any(problem.dataset.shard.all_gather(any(stop_requests)))

    def _needs_tolerance_check(self) -> bool:
        """Return whether the run must stop at the tolerance, since the solver does not."""
        options = self.options
        if options.has_automatic_lr and (options.method != "batch" or options.has_automatic_preconditioner):
            return False
        # With the user's own preconditioner, batch descent would go on to fit the rounding errors of float32.
        is_float32 = self.prepared.inputs.dataset.dtype.itemsize == 4
        return bool(options.tol) or (options.has_automatic_lr and is_float32)

    def _report_progress(self, completed_epochs: float) -> None:
        for callback in self.callbacks:
            callback.on_progress(completed_epochs)

    def _build_event(self, trajectory: Trajectory) -> TrainingEvent:
        parameterization, dataset = self.prepared.parameterization, self.solver.problem.dataset
        is_local = dataset.in_memory_block is not None and not dataset.shard.is_distributed
        offers_gradient = is_local and not self.prepared.spec.customization.is_opaque
        if self.divergence is not None:
            bounded_mask = trajectory.loss.sum(1) <= MAX_REPORTED_LOSS_FACTOR * self.detector.initial_loss
            trajectory = trajectory.select_points(slice(bounded_mask.cumprod().sum() + 1))
        monitor = self.validation_monitor
        return TrainingEvent(
            trajectory=trajectory,
            loss=parameterization.to_total_loss(trajectory.loss),
            validation_loss=parameterization.to_total_loss(trajectory.validation_loss),
            validation_metrics=monitor.update(trajectory, self.seconds, not self.is_running) if monitor else None,
            seconds=self.seconds,
            is_final=not self.is_running,
            to_theta=parameterization.to_theta,
            compute_gradient=self._compute_gradient if offers_gradient else None,
            build_checkpoint=self.build_checkpoint if self.divergence is None else None,
        )

    def _compute_gradient(self, phi: ndarray) -> ndarray:
        return self.solver.engine.compute_gradient(phi)[1]
