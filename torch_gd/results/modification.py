"""Detection of training data that the caller has modified in place after the fit."""

import numpy as np
import torch
from numpy import ndarray

from torch_gd.backends import passes
from torch_gd.data.dataset import Dataset
from torch_gd.errors import DataError
from torch_gd.results.evaluator import FitEvaluator
from torch_gd.solvers.trajectory import Trajectory
from torch_gd.system.devices import to_host

FINGERPRINT_ROW_COUNT = 8
LOSS_RTOL = {torch.float32: 1e-4, torch.float64: 1e-9}  # between two evaluations on the same data
PREDICTOR_ROUNDING_ULPS = 64  # a bound on the rounding error of the linear predictor


def compute_fingerprint(dataset: Dataset) -> ndarray:
    """Return the values of a few rows, which reveal a modification of a whole column without a pass."""
    if dataset.in_memory_block is None or not dataset.n_local_samples:
        return np.empty(0)
    row_indices = np.arange(FINGERPRINT_ROW_COUNT) * (dataset.n_local_samples - 1) // (FINGERPRINT_ROW_COUNT - 1)
    X, y, weight = dataset.take_rows(row_indices)
    return np.concatenate(
        [to_host(values) for values in (X.get_stored_values(), y, weight) if values is not None], None
    )


def check_unmodified(evaluator: FitEvaluator, fingerprint: ndarray, point: Trajectory) -> None:
    """Raise a `DataError` unless the data still gives `fingerprint`, and the loss that was recorded at `point`."""
    if not (np.array_equal(compute_fingerprint(evaluator.dataset), fingerprint) and _has_same_loss(evaluator, point)):
        raise DataError(
            "X, y or sample_weight has been changed since the fit. Read this value before modifying the data in place."
        )


def _has_same_loss(evaluator: FitEvaluator, point: Trajectory) -> bool:
    problem = evaluator.build_float64_problem(evaluator.dataset)
    loss, recorded_loss = passes.compute_losses(problem, point.phi)[0], point.loss[0]
    if problem.n_outputs != problem.dataset.n_targets:  # only the sum over the classes is defined
        loss, recorded_loss = loss.sum(), recorded_loss.sum()
    # Training may have rounded the data, or its sums.
    uses_float32 = torch.float32 in (evaluator.parameterization.dtype, evaluator.dataset.dtype)
    dtype = torch.float32 if uses_float32 else torch.float64
    predictor_rms = evaluator.target_statistics.rms
    if not problem.loss.is_residual_based:  # z is on the scale of the link, however small y is
        predictor_rms = np.maximum(predictor_rms, 1)
    predictor_error = PREDICTOR_ROUNDING_ULPS * torch.finfo(dtype).eps * predictor_rms
    loss_error = problem.loss_scale * predictor_error
    if problem.loss.quadratic and problem.loss.is_residual_based:
        loss_error = predictor_error * (loss_error + 2 * np.sqrt(problem.loss_scale * recorded_loss))
    return bool((abs(loss - recorded_loss) <= LOSS_RTOL[dtype] * abs(recorded_loss) + loss_error).all())
