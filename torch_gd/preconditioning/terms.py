"""Build the model that computes a hypothesis's terms from the features: a polynomial, or a custom feature map."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torch_gd.backends.numba.expansion import expand_polynomial
from torch_gd.backends.numpy_passes import expand_small_polynomial, is_small_on_cpu
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset, get_io_block_rows, split_range
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import ConfigError
from torch_gd.model.hypotheses import FeatureMap, FeatureMapModel, Linear, Polynomial
from torch_gd.model.polynomials import MAX_TERMS, PolynomialTerms
from torch_gd.preconditioning.checks import NonFiniteError
from torch_gd.preconditioning.statistics import ColumnStatistics, round_up_to_power_of_two
from torch_gd.system.devices import to_host

# In machine epsilons. The order of a feature map's sums, and so its rounding, may depend on the number of rows.
FEATURE_MAP_TOLERANCE = 1000
HEAD_ROWS = 32  # the leading rows usually show that no column is binary, which saves a pass


def expand_terms(dataset: Dataset, model: Linear, dtype: torch.dtype, kernel: str) -> Dataset:
    """Return `dataset` with the model's terms in place of X."""
    # There may be far more terms than features, so the terms determine the chunk size.
    dataset = replace(dataset, values_per_row=max(dataset.n_features, len(model.weight)))
    if isinstance(model, Polynomial) and dataset.device.type == "cpu" and kernel == "auto":
        chunked = dataset.matrix_type is not DenseMatrix
        expand = expand_small_polynomial if is_small_on_cpu(dataset) else expand_polynomial
        return dataset.map_features(lambda X: DenseMatrix(expand(model, X.to_dense())), dtype, chunked)
    return dataset.map_features(lambda X: DenseMatrix(model.compute_terms(X.to_dense()).detach()), dtype)


def build_polynomial(dataset: Dataset, options: Options, n_outputs: int, dtype: torch.dtype) -> Polynomial:
    """Return the polynomial in monomials. Powers of binary columns are omitted unless `binary_powers` is set.

    Raises:
        ConfigError: if it has more than `MAX_TERMS` terms.
    """
    binary_columns = [] if options.binary_powers else _find_binary_columns(dataset)
    term_count = PolynomialTerms(dataset.n_features, options.degree, binary_columns).n_terms
    if term_count > MAX_TERMS:
        gigabytes = Decimal(term_count * dataset.n_samples * dataset.dtype.itemsize) / 10**9  # may overflow a float
        raise ConfigError(
            f"degree={options.degree} on {dataset.n_features:,} columns gives {Decimal(term_count):.3g} terms, "
            f"which need {gigabytes:.3g} GB for {dataset.n_samples:,} rows. "
            f"The limit is {MAX_TERMS:,} terms. Lower the degree, or use fewer columns."
        )
    return Polynomial(
        dataset.n_features,
        options.degree,
        options.intercept,
        binary=binary_columns,
        targets=n_outputs,
        dtype=dtype,
        device=dataset.device,
    )


def _find_binary_columns(dataset: Dataset) -> list[int]:
    """Return the indices of the columns that contain only 0 and 1."""

    def count_nonbinary_blocks(block: Block) -> ndarray:
        counts = np.zeros(dataset.n_features)
        for row_range in split_range(len(block.y), get_io_block_rows(dataset.n_features, dataset.device)):
            X = _as_device_array(block.X.slice_rows(*row_range).to_dense())
            counts += _as_host_array(((X != 0) & (X != 1)).any(0))
        return counts

    head = dataset.read_rows(0, min(dataset.n_local_samples, HEAD_ROWS))
    if np.all(sum(dataset.shard.all_gather(count_nonbinary_blocks(head)))):
        return []
    return np.flatnonzero(dataset.reduce_chunks(count_nonbinary_blocks) == 0).tolist()


def center_factors(model: Polynomial, statistics: ColumnStatistics, indicator_mask: ndarray | None) -> ndarray:
    """Center the model's factors, except those in `indicator_mask`. Return the matrix from its parameters to θ."""
    is_numeric = True if indicator_mask is None else ~indicator_mask
    model.centre.copy_(torch.from_numpy(statistics.mean * is_numeric))
    model.scale.copy_(torch.from_numpy(round_up_to_power_of_two(statistics.std * is_numeric)))
    return model.products.build_power_matrix(to_host(model.centre), to_host(model.scale))


def convert_to_newton_form(model: Polynomial, dataset: Dataset, intercept: bool) -> ndarray:
    """Set the model's centers to Leja points of the data. Return the matrix that converts its parameters to θ.

    Each center is the value at which the product of the earlier factors is largest. Every term is then at most 1 on
    the data, and all later terms are 0 at its maximum. So the terms stay well-conditioned at any degree and for any
    skew, and a power that exceeds the number of distinct values is exactly 0.
    """
    first_center = np.quantile(to_host(dataset.sample.X.to_dense()), 0.5, axis=0, method="lower")

    def find_candidates(block: Block) -> ndarray:
        """Return, for each column of a chunk, its Leja points, its value nearest to 0, and its extremes."""
        X = _as_device_array(block.X.to_dense())
        X = X if block.weight is None else X[_as_device_array(block.weight) > 0]
        if not len(X):
            return np.empty((dataset.n_features, 0))
        columns: Any = X.T.double().contiguous() if isinstance(X, Tensor) else np.ascontiguousarray(X.T, np.float64)
        leja_points, _ = _find_leja_points(columns, first_center, model.degree)
        extremes = [columns[np.arange(len(columns)), key.argmin(1)] for key in (abs(columns), columns, -columns)]
        return np.stack([*leja_points, *map(_as_host_array, extremes)], 1)

    candidates_by_rank = dataset.shard.all_gather(list(dataset.map_chunks(find_candidates, max_io_blocks=1)))
    candidates = np.concatenate([chunk for chunks in candidates_by_rank for chunk in chunks], axis=1)
    if not np.isfinite(candidates).all():
        raise NonFiniteError
    first_center = first_center.clip(candidates.min(1), candidates.max(1))  # the sample may have rows of weight 0
    # A first center of 0 adds no constant to the terms, and keeps a product that is always 0 exactly 0.
    first_center = np.where((candidates == 0).any(1), 0, first_center * intercept)
    centers, scales = _find_leja_points(candidates, first_center, model.degree)
    model.centre.copy_(torch.from_numpy(np.r_[first_center[None], centers[:-1]]))
    model.scale.copy_(torch.from_numpy(scales))
    power_matrix = model.products.build_power_matrix(to_host(model.centre), to_host(model.scale))
    return power_matrix if intercept else power_matrix[1:, 1:]


def _find_leja_points(columns: Any, first_center: ndarray, count: int) -> tuple[ndarray, ndarray]:
    """Return, for each row of `columns`, the `count` centers that follow `first_center`, and each factor's scale."""
    centers = [first_center]
    scales = []
    convert = columns.new_tensor if isinstance(columns, Tensor) else np.asarray
    product: Any = 1.0
    for _ in range(count):
        product *= abs(columns - convert(centers[-1][:, None]))
        argmax = np.arange(len(columns)), product.argmax(1)
        centers.append(_as_host_array(columns[argmax]))
        scales.append(round_up_to_power_of_two(_as_host_array(product[argmax])))
        product *= convert(1 / scales[-1][:, None])
    return np.array(centers[1:]), np.array(scales)


def _as_device_array(values: Tensor) -> Any:
    """Return `values` without a copy. On the CPU it is a NumPy array, since torch's threads would hang after a fork."""
    return values.numpy() if values.is_cpu else values


def _as_host_array(values: Any) -> ndarray:
    return to_host(values) if isinstance(values, Tensor) else values


def build_mapped_model(
    dataset: Dataset, feature_map: FeatureMap, options: Options, n_outputs: int, dtype: torch.dtype
) -> FeatureMapModel:
    """Return the model on the output of `feature_map`.

    Raises:
        ConfigError: if the output has the wrong shape, or a row's terms depend on the other rows of its batch.
    """

    def compute_terms(X: Tensor) -> Tensor:
        terms = feature_map(X)
        if not isinstance(terms, Tensor) or terms.dim() not in (1, 2) or len(terms) != len(X):
            actual = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else f"type {type(terms).__name__}"
            raise ConfigError(
                f"feature_map must return a tensor of shape ({len(X)}, n_terms) for X of shape {tuple(X.shape)}; "
                f"got {actual}."
            )
        return terms.detach().reshape(len(X), -1).double()

    X = dataset.sample.X.to_dense().to(dataset.device)
    sample_terms = compute_terms(X)
    tolerance = FEATURE_MAP_TOLERANCE * torch.finfo(dataset.dtype).eps * sample_terms.nan_to_num(0, 0, 0).abs().amax(0)
    permutation = torch.from_numpy(np.random.default_rng(0).permutation(len(X))).to(dataset.device)
    for indices in filter(len, permutation.tensor_split([min(2, len(X) // 2), len(X) // 2])):
        actual, expected = compute_terms(X[indices]), sample_terms[indices]
        if (
            actual.shape != expected.shape
            or not (((actual - expected).abs() <= tolerance) | ~expected.isfinite()).all()
        ):
            raise ConfigError(
                "The output of feature_map for a row depends on the other rows of its batch, and so would the "
                "predictions. Compute means, ranges and random values once, outside feature_map."
            )
    return FeatureMapModel(
        feature_map,
        sample_terms.shape[1],
        options.intercept,
        input_dtype=dataset.dtype,
        targets=n_outputs,
        dtype=dtype,
        device=dataset.device,
    )
