"""Seeded data with a known θ, generated on the device one chunk at a time."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from math import pi, prod, sin, sqrt

import numpy as np
import torch
from torch import Tensor

from torch_gd.config.data import Synthetic
from torch_gd.data.dataset import Block, Dataset, get_io_block_rows
from torch_gd.data.matrix import DenseMatrix
from torch_gd.errors import ConfigError
from torch_gd.model import counter_random
from torch_gd.model.hypotheses import Polynomial
from torch_gd.model.polynomials import MAX_TERMS, PolynomialTerms
from torch_gd.system.distributed import Shard

MAX_LOG_MEAN = 30  # the largest |z| for poisson and gamma; the square of eᶻ is still far from overflow in float32
GAMMA_SHAPE = 2
POISSON_SEARCH_BITS = 5  # the normal approximation of a quantile is within 2⁴ of it

DrawNormal = Callable[..., Tensor]  # from a shape to standard normal values


def get_classes(settings: Synthetic) -> tuple[int, ...] | None:
    """Return the class labels, which equal their indices; None unless the target is a class."""
    class_count = {"logistic": 2, "softmax": settings.classes}.get(settings.target)
    return None if class_count is None else tuple(range(class_count))


def describe_data(settings: Synthetic, device: torch.device) -> str:
    """Return a string that differs whenever the generated data does. A run stores it, to check it on resume."""
    description = settings.model_dump_json(exclude={"target", "classes"} if settings.target == "normal" else None)
    return description if device.type == "cpu" else f"{description} with SplitMix64"


def generate_true_theta(settings: Synthetic) -> np.ndarray:
    """Return the θ from which the targets are generated, intercept first. For softmax it has a column per class."""
    terms = PolynomialTerms(settings.features, settings.degree)
    n_params = 1 + terms.n_terms
    if n_params > MAX_TERMS + 1:
        raise ConfigError(
            f"data.synthetic with features={settings.features} and degree={settings.degree} has over "
            f"{MAX_TERMS:,} terms. Lower its features or degree."
        )
    shape = (n_params, settings.classes) if settings.target == "softmax" else (n_params,)
    if settings.theta is None:
        theta = np.random.default_rng(settings.seed).normal(size=shape)
        if settings.target != "normal":  # z of order 1, so that the classes overlap and eᶻ is moderate
            magnitude = np.abs(settings.range).max() if settings.range else float(settings.degree)
            term_magnitudes = magnitude ** np.array([0, *map(len, terms.factors)])
            theta = (theta.T / (sqrt(n_params) * term_magnitudes)).T
    elif len(settings.theta) == prod(shape):
        theta = np.reshape(settings.theta, shape)
    else:
        layout = f", with classes={settings.classes} values per term" if settings.target == "softmax" else ""
        raise ConfigError(
            f"data.synthetic.theta has {len(settings.theta)} values, but features={settings.features} and "
            f"degree={settings.degree} need {prod(shape)}, intercept first{layout}. Pass {prod(shape)}, or omit theta."
        )
    # Softmax is invariant to a shift of all columns, and training finds the θ whose columns sum to 0.
    return theta - theta.mean(1, keepdims=True) if settings.target == "softmax" else theta


def generate_dataset(settings: Synthetic, dtype: torch.dtype, device: torch.device) -> Dataset:
    """Return a streamed dataset. Each chunk has a separate seed, so any row range can be generated independently."""
    theta = torch.tensor(generate_true_theta(settings), dtype=dtype, device=device)
    n_features = settings.features
    chunk_rows = get_io_block_rows(max(len(theta) - 1, theta[0].numel()), device)
    polynomial = Polynomial(n_features, settings.degree, dtype=dtype, device=device) if settings.degree > 1 else None
    # Uniform columns are normal ones passed through Φ, which lowers their correlation. This compensates for it.
    correlation = 2 * sin(pi * settings.correlation / 6) if settings.range else settings.correlation

    def generate_chunk(chunk_index: int) -> Block:
        row_count = min(chunk_rows, settings.rows - chunk_index * chunk_rows)
        draw_normal = _create_generator(settings.seed, chunk_index, dtype, device)
        X = draw_normal(row_count, n_features)
        if correlation:
            X.mul_(sqrt(1 - correlation)).add_(draw_normal(row_count, 1), alpha=sqrt(correlation))
        if settings.range:
            low, high = settings.range
            X = torch.special.ndtr(X).mul_(high - low).add_(low)
        terms = polynomial.compute_terms(X) if polynomial else X
        z = (terms @ theta[1:] if settings.target == "softmax" else (terms * theta[1:]).sum(1)) + theta[0]
        return Block(DenseMatrix(X), _draw_targets(settings, z, draw_normal).to(dtype)[:, None])

    def read_rows(start: int, stop: int) -> Block:
        first_chunk = min(start, settings.rows - 1) // chunk_rows
        stop_chunk = max(first_chunk + 1, -(-stop // chunk_rows))
        chunks = list(map(generate_chunk, range(first_chunk, stop_chunk)))
        block = chunks[0] if len(chunks) == 1 else Block.concatenate(chunks)
        return block.slice_rows(start - first_chunk * chunk_rows, stop - first_chunk * chunk_rows)

    empty_block = Block(DenseMatrix(theta.new_empty(0, n_features)), theta.new_empty(0, 1))
    template = Dataset.from_block(empty_block, Shard(0, settings.rows))
    return replace(template, n_local_samples=settings.rows, read_rows=read_rows, in_memory_block=None)


def _create_generator(seed: int, chunk_index: int, dtype: torch.dtype, device: torch.device) -> DrawNormal:
    """Return the source of one chunk's random values. All GPU models draw the same values, but not those of the CPU."""
    key = int(np.random.SeedSequence((seed, chunk_index)).generate_state(1, np.uint64)[0])
    if device.type == "cpu":
        generator = torch.Generator().manual_seed(key)
        return lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)
    keys = count(key, 2**40)  # more than the values of any draw, so that the draws do not overlap
    return lambda *shape: counter_random.draw_normal(next(keys), shape, dtype, device)


def _draw_targets(settings: Synthetic, z: Tensor, draw_normal: DrawNormal) -> Tensor:
    """Return one y for each row of the linear predictor `z`."""
    if settings.target == "normal":
        return z + settings.noise * draw_normal(len(z))
    if settings.target in ("poisson", "gamma") and not (max_log_mean := float(z.abs().max())) <= MAX_LOG_MEAN:
        raise ConfigError(
            f"data.synthetic with target={settings.target} has a linear predictor of magnitude {max_log_mean:.3g}; "
            f"expected at most {MAX_LOG_MEAN}. Pass a smaller theta, range or degree."
        )
    if settings.target == "gamma":  # a χ² variable, scaled to the mean eᶻ
        return z.exp() * draw_normal(len(z), 2 * GAMMA_SHAPE).square().mean(1)
    normal = draw_normal(len(z)).double()
    if settings.target == "poisson":
        return _invert_poisson_cdf(z.double().exp(), normal)
    uniform = torch.special.ndtr(normal)
    if settings.target == "logistic":
        return uniform < z.sigmoid()
    return (z.softmax(1).cumsum(1)[:, :-1] < uniform[:, None]).sum(1)


def _invert_poisson_cdf(mean: Tensor, normal: Tensor) -> Tensor:
    """Return the smallest k with P(Y ≤ k) ≥ Φ(normal), by bisection around its Cornish–Fisher approximation."""
    uniform = torch.special.ndtr(normal)
    approximation = mean + mean.sqrt() * normal + (normal.square() - 1) / 6
    quantile = (approximation.round() - 2 ** (POISSON_SEARCH_BITS - 1)).clamp(min=0)
    for bit in reversed(range(POISSON_SEARCH_BITS)):
        quantile += 2**bit * (torch.special.gammaincc(quantile + 2**bit, mean) < uniform)  # Q(k, mean) = P(Y < k)
    return quantile
