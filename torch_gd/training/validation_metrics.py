"""The validation metrics of a run's epochs: accuracy for a classifier, and otherwise RMSE and R²."""

import copy
import time
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.data.dataset import Block
from torch_gd.engines.custom import CustomEngine
from torch_gd.model.hypotheses import load_parameter_vector
from torch_gd.model.problem import stack_as_columns
from torch_gd.results.metrics import compute_r2
from torch_gd.results.prediction import invert_target_transform, select_class_indices
from torch_gd.solvers.trajectory import MAX_STORED_VALUES, Trajectory
from torch_gd.system.devices import to_host
from torch_gd.training.preparation import PreparedProblem

TIME_FRACTION = 0.02  # of the run's time, for the passes over the validation rows
FREE_SECONDS = 0.02
MIN_POINTS_PER_PASS = 16  # that the budget must allow before a pass is made, unless the run has ended
MAX_PENDING_POINTS = 1024
# The estimated cost of one point on a CPU, until a pass has been timed: per value of X, and per output.
VALUE_SECONDS, OUTPUT_SECONDS = 4e-10, 5e-9
GPU_SPEEDUP = 100
MAX_CHUNK_VALUES = 2**20  # of the linear predictor, over the rows and the points that are evaluated together


class MetricPoints(NamedTuple):
    """The metrics at the ends of some epochs. Each array has one entry per epoch."""

    epoch: ndarray
    step: ndarray
    metrics: dict[str, ndarray]  # by the names of `evaluate`


class ValidationMonitor:
    """Computes the metrics of `evaluate` on the validation rows of `prepared`, exactly and within a time budget.

    For least squares they follow from the validation loss. Otherwise they need a pass, which several epochs share:
    epochs wait while the budget is exhausted, and are subsampled if too many have accumulated.
    """

    def __init__(self, prepared: PreparedProblem) -> None:
        assert prepared.validation_problem is not None
        self.prepared, self.problem = prepared, prepared.validation_problem
        self.target_transform = prepared.inputs.encoding.target_transform if prepared.inputs.encoding else None
        self.pending_points: Trajectory | None = None
        self.spent_seconds = 0.0
        dataset = self.problem.dataset
        row_seconds = dataset.values_per_row * VALUE_SECONDS + self.problem.n_outputs * OUTPUT_SECONDS
        self.point_seconds = dataset.n_samples * row_seconds / (GPU_SPEEDUP if dataset.device.type == "cuda" else 1)

    def update(self, trajectory: Trajectory, run_seconds: float, is_final: bool) -> MetricPoints | None:
        """Add the epochs of `trajectory`, and return the metrics that are due. This is a collective call."""
        points = trajectory.select_points(trajectory.epoch_ends)
        prepared, problem = self.prepared, self.problem
        is_least_squares = prepared.evaluator.is_least_squares and not prepared.spec.customization.is_opaque
        if is_least_squares and not self.target_transform:
            mse = 2 * points.validation_loss / problem.curvature * prepared.parameterization.target_unit**2
            return MetricPoints(points.epoch, points.step, self._summarize_errors(mse))

        if self.pending_points is not None:
            points = Trajectory.concatenate([self.pending_points, points])
        budget_seconds = FREE_SECONDS + TIME_FRACTION * run_seconds - self.spent_seconds
        affordable_count = problem.dataset.shard.all_gather(int(budget_seconds / self.point_seconds))[0]
        if (affordable_count < MIN_POINTS_PER_PASS and not is_final) or len(points.epoch) == 0:
            max_count = min(MAX_PENDING_POINTS, MAX_STORED_VALUES // (problem.n_params * problem.n_outputs))
            self.pending_points = _subsample_points(points, max(max_count, MIN_POINTS_PER_PASS))
            return None

        start_time = time.perf_counter()
        points, self.pending_points = _subsample_points(points, max(affordable_count, MIN_POINTS_PER_PASS)), None
        sum_errors = partial(self._sum_errors, phi=points.phi)
        errors = problem.dataset.reduce_chunks(sum_errors, parallel=False, max_io_blocks=1) / problem.weight_sum
        metrics = {"accuracy": 1 - errors[:, 0]} if problem.loss.is_classification else self._summarize_errors(errors)
        seconds = time.perf_counter() - start_time
        self.spent_seconds += seconds
        self.point_seconds = max(seconds, 1e-6) / max(len(points.epoch), MIN_POINTS_PER_PASS)
        return MetricPoints(points.epoch, points.step, metrics)

    def _summarize_errors(self, mse: ndarray) -> dict[str, ndarray]:
        """Return the means over the targets, for `mse` of shape (n_points, n_targets)."""
        baseline_rmse = np.broadcast_to(self._target_std, mse.shape)
        return {"rmse": np.sqrt(mse).mean(1), "r2": compute_r2(mse, baseline_rmse).mean(1)}

    @cached_property
    def _target_std(self) -> ndarray:
        dataset = self.prepared.validation_dataset
        assert dataset is not None

        def sum_moments(block: Block) -> ndarray:
            deviations = self._to_original_units(block.y) - origin.to(block.y.device)
            return to_host(torch.stack([_sum_rows(deviations, block.weight), _sum_rows(deviations**2, block.weight)]))

        origin = self._to_original_units(dataset.sample.y).median(0).values
        mean, mean_square = dataset.reduce_chunks(sum_moments, parallel=False) / self.problem.weight_sum
        return np.sqrt(np.maximum(mean_square - mean**2, 0))

    @torch.no_grad()
    def _sum_errors(self, block: Block, phi: ndarray) -> ndarray:
        """Return the weighted sum of the squared errors or of the misclassifications: (n_points, n_targets)."""
        loss = self.problem.loss
        y, sums = block.y[:, None].double(), []
        for z in self._iterate_predictors(block, phi):
            if loss.is_classification:
                errors = select_class_indices(loss, z).view(*z.shape[:2], 1) != y
            else:
                predictions = self._to_original_units(loss.inverse_link(self._undo_scaling(z)))
                errors = (predictions - self._to_original_units(self._undo_scaling(y))).square_()
            sums.append(_sum_rows(errors, block.weight))
        return to_host(torch.cat(sums))

    def _undo_scaling(self, values: Tensor) -> Tensor:
        """Convert from the solver's units to those of the training y."""
        parameterization, values = self.prepared.parameterization, values.double()
        if not parameterization.transforms_targets:
            return values
        return values * values.new_tensor(parameterization.target_unit) + values.new_tensor(
            parameterization.target_shift
        )

    def _to_original_units(self, values: Tensor) -> Tensor:
        return invert_target_transform(self.target_transform, values.double())

    def _iterate_predictors(self, block: Block, phi: ndarray) -> Iterator[Tensor]:
        """Yield the linear predictor for consecutive groups of points, each of shape (n_rows, n_points, n_outputs)."""
        problem, engine = self.problem, self.prepared.engine
        shape = len(block.y), -1, problem.n_outputs
        if self.prepared.spec.customization.module is not None:
            assert isinstance(engine, CustomEngine)
            module = copy.deepcopy(engine.model).eval()
            parameters: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
            for point in phi:
                load_parameter_vector(parameters, problem.to_tensor(point).flatten())
                yield module(block.X.to_dense()).reshape(shape)
            return
        design, _, _ = problem.build_design(block)
        group_size = max(1, MAX_CHUNK_VALUES // max(1, len(block.y) * problem.n_outputs))
        for start in range(0, len(phi), group_size):
            z = design @ problem.to_tensor(stack_as_columns(phi[start : start + group_size]))
            yield z.unflatten(1, shape[1:])


def _sum_rows(values: Tensor, weight: Tensor | None) -> Tensor:
    return (
        values.sum(0, dtype=torch.float64) if weight is None else torch.tensordot(weight.double(), values.double(), 1)
    )


def _subsample_points(points: Trajectory, max_count: int) -> Trajectory:
    """Return at most `max_count` points at about evenly spaced epochs, including the last one."""
    if len(points.epoch) <= max_count:
        return points
    epochs = np.linspace(points.epoch[0], points.epoch[-1], max_count)
    return points.select_points(np.unique(points.epoch.searchsorted(epochs)))
