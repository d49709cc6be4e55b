"""Test the kernels with the SIMD width that this CPU does not use, so that every machine covers both widths."""

import os
import subprocess
import sys
from pathlib import Path

from torch_gd.backends.numba import simd

# The mock affects only the choice of `LANES`. LLVM still compiles for the host CPU.
SCRIPT = """
import sys
from unittest import mock

import numba
import torch

with mock.patch.object(numba.config, "CPU_FEATURES", sys.argv[1]):
    from torch_gd.backends.numba import simd
assert simd.LANES == int(sys.argv[2])

from backends import test_numba_kernels as tests
from torch_gd.backends import selection

selection.BACKENDS[:] = [backend for backend in selection.BACKENDS if backend.name != "numpy"]
for shape in ((7, 1), (258, 16), (99, 45)):
    tests.test_numba_gram_and_moments_match_reference(*shape, True, True, False, torch.float32, 384, 1)
    for n_targets, n_points in ((1, 6), (5, 1)):
        tests.test_numba_gradient_and_losses_match_reference(
            *shape, True, True, False, torch.float32, n_targets, n_points
        )
for batch_size in (1, 7):
    for options in tests.STEP_OPTIONS[:3:2]:
        tests.test_numba_steps_match_reference(99, 33, batch_size, options, *tests.PRECISIONS[1])
"""


def test_kernels_match_reference_with_other_simd_width(tmp_path):
    features, lanes = ("", "8") if simd.HAS_AVX512 else ("+avx512f", "16")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")}
    environment["NUMBA_CACHE_DIR"] = str(tmp_path)  # the cache key does not include `LANES`
    command = [sys.executable, "-c", SCRIPT, features, lanes]
    subprocess.run(command, check=True, env=environment, cwd=Path(__file__).parents[1])
