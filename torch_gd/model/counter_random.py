"""Counter-based random numbers in torch operations: value i of a stream is the SplitMix64 hash of key + i.

torch's CUDA generator assigns values to threads by the number of multiprocessors, so its output depends on the GPU
model. This does not, and any range of a stream can be computed on its own.
"""

from math import prod

import torch
from torch import Tensor

UNIFORM_BITS = 53  # the significand of float64
# SplitMix64's multipliers as int64, since torch has no uint64 arithmetic, each with the shift that follows it.
_HASH_ROUNDS = ((0x9E3779B97F4A7C15 - 2**64, 30), (0xBF58476D1CE4E5B9 - 2**64, 27), (0x94D049BB133111EB - 2**64, 31))


def draw_bits(key: int, count: int, device: torch.device) -> Tensor:
    """Return `count` int64 values that are uniform in [0, 2⁵³). The stream of key + 1 starts one value later."""
    values = torch.arange(count, device=device).add_((key + 1 + 2**63) % 2**64 - 2**63)
    for multiplier, shift in _HASH_ROUNDS:
        values *= multiplier
        values ^= _shift_right(values, shift)
    return _shift_right(values, 64 - UNIFORM_BITS)


def draw_integers(key: int, count: int, bound: int, device: torch.device) -> Tensor:
    """Return `count` int64 values that are uniform in [0, bound)."""
    return draw_bits(key, count, device).double().mul_(bound * 2.0**-UNIFORM_BITS).long()


def draw_normal(key: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return standard normal values, by inverting the distribution function."""
    odd_bits = draw_bits(key, prod(shape), device).bitwise_or_(1)  # excludes 0, whose quantile is infinite
    return torch.special.ndtri(odd_bits.double().mul_(2.0**-UNIFORM_BITS)).to(dtype).view(shape)


def _shift_right(values: Tensor, shift: int) -> Tensor:
    """Return the logical shift; `>>` alone extends the sign."""
    return (values >> shift).bitwise_and_(2 ** (64 - shift) - 1)
