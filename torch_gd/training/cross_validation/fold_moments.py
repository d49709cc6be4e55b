"""The sufficient statistics of a quadratic loss for every fold, from one pass on the device that holds the data."""

from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from torch_gd.backends import passes
from torch_gd.data.dataset import RowRange, get_io_block_rows, split_range
from torch_gd.errors import DataError
from torch_gd.model.problem import Problem
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.system.arrays import Array, find_nonzero_indices, get_namespace, to_device_array
from torch_gd.system.devices import to_host
from torch_gd.system.threads import parallel_map
from torch_gd.training.cross_validation.folds import Folds

MAX_GRAM_VALUES = 2**28  # in the Gram matrices of all folds
MIN_CHUNK_ROWS = 4096  # amortizes the addition of a chunk's sums
MIN_FLOAT32_FLOPS = 1e9  # a smaller ZᵀY is always computed in float64
FLOAT32_TARGET_RANGE = (1e-10, 1e10)  # of magnitudes whose squares float32 sums without overflow or underflow


class Moments(NamedTuple):
    """Weighted sums over a set of rows. Nothing has the shape (n_targets, n_targets)."""

    weight_sum: Array
    feature_sums: Array  # Σwz
    target_sums: Array  # Σwy
    gram: Array  # Σwzzᵀ
    target_products: Array  # Σwzyᵀ
    target_squares: Array  # Σwy²

    def center(self, feature_shift: Array, target_shift: Array) -> "Moments":
        """Return the moments of z − feature_shift and y − target_shift."""
        feature_sums = self.feature_sums - self.weight_sum * feature_shift
        target_sums = self.target_sums - self.weight_sum * target_shift
        xp = get_namespace(feature_sums)
        corrections = xp.stack([feature_shift, feature_sums], 1)
        return Moments(
            self.weight_sum,
            feature_sums,
            target_sums,
            self.gram - corrections @ xp.stack([self.feature_sums, feature_shift]),
            self.target_products - corrections @ xp.stack([self.target_sums, target_shift]),
            self.target_squares - target_shift * (self.target_sums + target_sums),
        )


class FoldMoments:
    """The `Moments` of the problem's preconditioned features z and of y − `target_shift`.

    It sums each partition once, and combines those sums for each fold. If a splitter has more partitions than that
    saves, it sums each training set and validation set directly.
    """

    def __init__(self, problem: Problem, folds: Folds) -> None:
        dataset = problem.dataset
        self.problem = problem
        self.folds = folds
        # How often each set uses each partition: the training sets, the validation sets, and all rows.
        set_counts = np.vstack([folds.training, folds.validation, np.ones_like(folds.training[0])])
        identity = np.eye(min(set_counts.shape), dtype=bool)
        is_partitioned = set_counts.shape[1] <= len(set_counts)
        self.summand_counts = identity if is_partitioned else set_counts
        self.combinations = set_counts if is_partitioned else identity
        if len(identity) * dataset.n_features**2 > MAX_GRAM_VALUES:
            raise DataError(
                f"{folds.count:,} folds on {dataset.n_features:,} columns need too much memory. Use fewer folds."
            )

        _, sample_y, sample_weight = dataset.sample
        y = to_host(sample_y)
        weight = np.ones(len(y)) if sample_weight is None else to_host(sample_weight)
        self.target_shift = problem.intercept * (weight @ y) / (weight.sum() or 1)
        magnitudes = np.maximum(y.max(0) - self.target_shift, self.target_shift - y.min(0))
        self.uses_float32 = bool(
            dataset.dtype == dataset.target_dtype == torch.float32
            and dataset.n_samples * dataset.n_features * dataset.n_targets > MIN_FLOAT32_FLOPS
            and ((magnitudes == 0) | (magnitudes == magnitudes.clip(*FLOAT32_TARGET_RANGE))).all()
        )
        if self.uses_float32:
            self.target_shift = self.target_shift.astype(np.float32)
        self.sums = self._sum_all_chunks()

    def get_training_moments(self, fold: int) -> Moments:
        """Return the moments of a fold's training rows."""
        return self._combine_sums(fold)

    def get_validation_moments(self, fold: int) -> Moments:
        """Return the moments of a fold's validation rows."""
        return self._combine_sums(self.folds.count + fold)

    def get_total_moments(self) -> Moments:
        """Return the moments of all rows."""
        return self._combine_sums(-1)

    def _combine_sums(self, set_index: int) -> Moments:
        # Subtracting the validation rows from the total would leave their rounding error in the training moments.
        counts = to_device_array(self.combinations[set_index].astype(np.float64), self.problem.dataset.device)
        return self._unpack_moments(counts @ self.sums)

    def _unpack_moments(self, values: Array) -> Moments:
        """Return views of a flat array, which has the fields in order."""
        d, k = self.problem.dataset.n_features, self.problem.dataset.n_targets
        shapes = [(1,), (d,), (k,), (d, d), (d, k), (k,)]
        offsets = list(accumulate(map(prod, shapes), initial=0))
        return Moments(*(values[offsets[i] : offsets[i + 1]].reshape(shape) for i, shape in enumerate(shapes)))

    def _sum_all_chunks(self) -> Array:
        dataset = self.problem.dataset
        d, k, device = dataset.n_features, dataset.n_targets, dataset.device
        shift = to_device_array(self.target_shift, device)
        xp = get_namespace(shift)
        shape = len(self.summand_counts), 1 + d + 2 * k + d * (d + k)
        sums = xp.zeros(shape, dtype=xp.float64, device=shift.device)
        row_ranges = split_range(dataset.n_local_samples, max(MIN_CHUNK_ROWS, get_io_block_rows(d + k, device)))
        map_chunks = parallel_map if device.type == "cpu" else map
        for chunk_moments in map_chunks(lambda row_range: self._sum_chunk(row_range, shift), row_ranges):
            for summand, moments in chunk_moments.items():
                for total, increment in zip(self._unpack_moments(sums[summand]), moments, strict=True):
                    total += increment
        sums = to_device_array(dataset.shard.all_reduce(torch.as_tensor(sums)), device)
        if not xp.isfinite(sums[:, -k:]).all():  # the column statistics have checked X
            raise NonFiniteError
        return sums

    def _sum_chunk(self, row_range: RowRange, target_shift: Array) -> dict[int, Moments]:
        dataset, xp = self.problem.dataset, get_namespace(target_shift)
        X, y, weight = dataset.read_rows(*row_range)
        Z = to_device_array(passes.transform_features(self.problem, X), dataset.device)
        partitions = to_device_array(self.folds.get_partitions(*row_range), dataset.device)
        moments = {}
        for summand, partition_counts in enumerate(self.summand_counts):
            row_weights = to_device_array(partition_counts.astype(np.float64), dataset.device)[partitions]
            if weight is not None:
                row_weights *= to_device_array(weight, dataset.device)
            if not len(indices := find_nonzero_indices(row_weights)):
                continue
            features = Z[indices]
            targets = xp.asarray(to_device_array(y, dataset.device)[indices], dtype=target_shift.dtype)
            targets -= target_shift
            root_weights = xp.sqrt(row_weights[indices])
            if weight is not None or partition_counts.max() > 1:
                features *= root_weights[:, None]
                targets *= root_weights[:, None]
            # ZᵀZ is always float64, because the solves amplify its rounding error the most.
            moments[summand] = Moments(
                root_weights @ root_weights,
                root_weights @ features,
                xp.asarray(root_weights, dtype=targets.dtype) @ targets,
                features.T @ features,
                xp.asarray(features, dtype=targets.dtype).T @ targets,
                xp.einsum("ij,ij->j", targets, targets),
            )
        return moments
