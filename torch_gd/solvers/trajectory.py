"""The iterates of a run, and a bounded buffer that stores them."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torch_gd.system.limits import get_limits

MAX_STORED_VALUES = 2**21  # of φ over all stored points: 16 MB
MIN_STORED_POINTS = 64  # enough for a curve, whatever the size of φ
MAX_SEGMENTS = 256  # a checkpoint stores each segment as separate arrays


class Trajectory(NamedTuple):
    """A sequence of iterates. Each field has one entry per point; NaN marks a value that was not computed."""

    step: ndarray
    epoch: ndarray  # fractional inside an epoch
    phi: ndarray  # (n_points, n_params, n_targets)
    loss: ndarray  # (n_points, n_targets)
    lr: ndarray  # of the step that led to the point
    gradient_norm: ndarray  # (n_points, n_targets)
    validation_loss: ndarray  # (n_points, n_targets)

    @classmethod
    def create(
        cls, step: Any, epoch: Any, phi: ndarray, loss: ndarray, lr: Any, gradient_norm: ndarray | None = None
    ) -> "Trajectory":
        """Return a trajectory with no validation loss. `step`, `epoch` and `lr` are array-like."""
        unknown = np.full(loss.shape, np.nan)
        step, epoch, lr = (np.asarray(values, np.float64) for values in (step, epoch, lr))
        # The memory layout decides the order of later sums, so it must equal that of a loaded checkpoint.
        phi = np.ascontiguousarray(phi)
        return cls(step, epoch, phi, loss, lr, unknown if gradient_norm is None else gradient_norm, unknown)

    @classmethod
    def concatenate(cls, segments: list["Trajectory"]) -> "Trajectory":
        """Return the points of `segments`, in order."""
        if len(segments) == 1:
            return segments[0]
        return cls(*map(np.concatenate, zip(*segments, strict=True)))

    def select_points(self, indices: Any) -> "Trajectory":
        """Return the points at `indices`: a slice, a Boolean mask or a list."""
        return Trajectory(*(values[indices] for values in self))

    def select_column(self, column: int, lr_multiplier: float) -> "Trajectory":
        """Return the trajectory of one column of φ, whose learning rate was `lr_multiplier` times `lr`."""
        index = slice(column, column + 1)
        return self._replace(
            phi=self.phi[..., index],
            loss=self.loss[..., index],
            lr=self.lr * lr_multiplier,
            gradient_norm=self.gradient_norm[..., index],
            validation_loss=self.validation_loss[..., index],
        )

    @property
    def epoch_ends(self) -> ndarray:
        """The indices of the points that end an epoch."""
        return np.flatnonzero(self.epoch % 1 == 0)


class TrajectoryBuffer:
    """Stores every `stride`-th epoch or step, and the last point. The stride doubles when the buffer is full.

    Args:
        by_step: whether positions count steps rather than epochs.
        values_per_point: the number of elements of φ.
    """

    def __init__(self, by_step: bool, values_per_point: int) -> None:
        self.by_step = by_step
        affordable_points = MAX_STORED_VALUES // max(values_per_point, 1)
        self.capacity = max(MIN_STORED_POINTS, min(get_limits().max_history_rows, affordable_points))
        self.stride = 1
        self.first_position = 0
        self.segments: list[Trajectory] = []
        self.last_point: Trajectory | None = None

    def reserve_until(self, position: float) -> int:
        """Increase the stride until all points up to the epoch or step `position` fit, and return it."""
        previous_stride = self.stride
        while (position - self.first_position) // self.stride > self.capacity:
            self.stride *= 2
        if self.stride > previous_stride and self.segments:
            self.segments = [self._apply_stride(Trajectory.concatenate(self.segments))]
        return self.stride

    def append_points(self, trajectory: Trajectory) -> None:
        """Store points that follow the stored ones."""
        positions = self._get_positions(trajectory)
        if self.last_point is None:
            self.first_position = int(positions[0])
        self.reserve_until(positions[-1])
        self.segments.append(self._apply_stride(trajectory))
        if len(self.segments) >= MAX_SEGMENTS:
            self.segments = [Trajectory.concatenate(self.segments)]
        self.last_point = trajectory.select_points(slice(-1, None))

    def to_trajectory(self) -> Trajectory:
        """Return all stored points."""
        assert self.last_point is not None
        is_last_point_stored = len(self._apply_stride(self.last_point).step) > 0
        return Trajectory.concatenate(self.segments if is_last_point_stored else [*self.segments, self.last_point])

    def state_dict(self) -> dict[str, Any]:
        """Return the contents for a checkpoint."""
        return {"stride": self.stride, "segments": list(self.segments), "last_point": self.last_point}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the contents from `state_dict`."""
        self.stride = state["stride"]
        self.segments = [Trajectory(*segment) for segment in state["segments"]]
        self.last_point = Trajectory(*state["last_point"])

    def _get_positions(self, trajectory: Trajectory) -> ndarray:
        return trajectory.step if self.by_step else trajectory.epoch

    def _apply_stride(self, trajectory: Trajectory) -> Trajectory:
        if self.stride == 1:
            return trajectory
        return trajectory.select_points(self._get_positions(trajectory) % self.stride == 0)
