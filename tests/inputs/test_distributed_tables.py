"""Classes, group codes and spline knots come from the rows of all ranks."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist
import torch.multiprocessing
from numpy.testing import assert_allclose

from torch_gd.config.options import Options
from torch_gd.errors import DataError
from torch_gd.inputs.conversion import as_inputs

pytestmark = pytest.mark.xdist_group("processes")

FRAME = pd.DataFrame({"x": np.arange(12.0) ** 2, "site": list("ddddbbbbccaa"), "label": list("qqqqqppprrrr")})
SHARDS = [slice(0, 5), slice(5, None)]


def convert_rows(rows, distributed):
    """Return the classes, and the group codes, X and y of `rows`, for a frame with a formula and for arrays."""
    formula_options = Options(loss="softmax", formula="label ~ bs(x, df=4)")
    results = []
    for inputs in (
        as_inputs(rows, None, None, formula_options, distributed, groups="site"),
        as_inputs(rows.x.to_numpy(), rows.label, None, Options(loss="softmax"), distributed, groups=rows.site),
    ):
        X, y, _ = inputs.dataset.in_memory_block
        results.append((inputs.classes, np.c_[inputs.groups, X.to_dense().numpy(), y.numpy()]))
    return results


def run_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=Path(directory, "rendezvous").as_uri(), rank=rank, world_size=2)
    rows = FRAME[SHARDS[rank]]
    results = convert_rows(rows, distributed=True)
    with pytest.raises(DataError, match="outside the domain"):  # only rank 0 has x = 0
        as_inputs(rows, None, None, Options(loss="softmax", formula="label ~ log(x) + bs(x, df=4)"), True)
    Path(directory, str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def test_ranks_encode_like_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path),), nprocs=2)
    expected = convert_rows(FRAME, distributed=False)
    for rank, rows in enumerate(SHARDS):
        actual = pickle.loads((tmp_path / str(rank)).read_bytes())
        for (classes, values), (_, expected_values) in zip(actual, expected, strict=True):
            assert classes == ("p", "q", "r")
            assert_allclose(values, expected_values[rows])
