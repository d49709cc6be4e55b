"""The thread limit applies to FlexiBLAS, whose controller has no `threading_layer`."""

from functools import cache
from types import SimpleNamespace

import pytest
from numpy.testing import assert_allclose

import torch_gd
from torch_gd.system import blas

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_fit_limits_and_restores_flexiblas_threads(monkeypatch):
    thread_counts = []
    library = SimpleNamespace(internal_api="flexiblas", get_num_threads=lambda: 4, set_num_threads=thread_counts.append)
    controller = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=[library]))
    monkeypatch.setattr(blas, "ThreadpoolController", lambda: controller)
    monkeypatch.setattr(blas, "_find_libraries", cache(blas._find_libraries.__wrapped__))
    assert_allclose(torch_gd.fit([1, 2, 3], [3, 5, 7]).theta, [1, 2])
    assert thread_counts == [1, 4]
