"""Row orders and synthetic data on a GPU: valid, random, and independent of the GPU model."""

import numpy as np
import pytest
import torch
from helpers.cuda_mock import mock_cuda
from scipy import stats

from torch_gd.config.data import Synthetic
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.inputs.synthetic import describe_data, generate_dataset
from torch_gd.model import counter_random, orders
from torch_gd.model.plan import Planner
from torch_gd.system.devices import CPU, to_host

GPU = torch.device("cuda", 0)


def draw_shuffle(row_count, epoch=0, seed=0):
    return orders.draw_order_slice("shuffle", row_count, seed, epoch, range(row_count), CPU).numpy()


def test_counter_random_matches_splitmix64_test_vector():
    expected = [0xE220A8397B1DCDAF >> 11, 0x6E789E6AA1B965F4 >> 11, 0x06C45D188009454F >> 11]
    assert counter_random.draw_bits(0, 3, CPU).tolist() == expected
    assert counter_random.draw_bits(2**64 - 1, 4, CPU).tolist()[1:] == expected


def test_shuffle_is_bijection_for_each_row_count():
    for row_count in [*range(1, 40), 9999, 10_000, 10_001]:
        assert np.array_equal(np.sort(draw_shuffle(row_count)), np.arange(row_count)), row_count


def test_shuffle_of_more_than_int32_rows_stays_in_range():
    row_count = 2**31 + 12_345
    indices = orders.draw_order_slice("shuffle", row_count, 0, 0, range(row_count - 10**6, row_count), CPU).numpy()
    assert len(np.unique(indices)) == 10**6
    assert indices.min() >= 0
    assert 2**31 <= indices.max() < row_count


def test_shuffle_is_independent_of_position_neighbor_epoch_and_seed():
    n = 70_001
    order = draw_shuffle(n)
    for other in (np.arange(n), np.roll(order, 1), np.roll(order, 265), draw_shuffle(n, 1), draw_shuffle(n, 0, 2**32)):
        for first, second in ((order * 16 // n, other * 16 // n), (order % 16, other % 16)):
            assert stats.chisquare(np.bincount(16 * first + second)).pvalue > 1e-3


def test_replacement_order_matches_cpu():
    expected = orders.draw_row_order("replacement", 1000, 7, range(3, 4), CPU)[0, 100:200]
    assert torch.equal(orders.draw_order_slice("replacement", 1000, 7, 3, range(100, 200), CPU), expected)


@pytest.mark.parametrize("sampling", ["shuffle", "replacement", "sequential"])
def test_gpu_plans_are_bounded_slices_of_epoch_order(sampling, set_limits):
    set_limits(max_uploaded_order_rows=100)
    with mock_cuda():
        X = torch.zeros(1000, 1, device=GPU)
        options = Options(method="minibatch", batch_size=7, sampling=sampling)
        planner = Planner(Dataset.from_block(Block(DenseMatrix(X), X)), options, 10**6)
        plans = list(planner.iterate_plans(range(2), 0, lambda rows_drawn, batch_size: rows_drawn))
        expected_order = orders.draw_row_order(sampling, 1000, 0, range(2), GPU).flatten()
        assert torch.equal(torch.cat([plan.row_indices[0] for plan in plans]), expected_order)
        assert max(plan.row_indices.numel() for plan in plans) == 105
        rows_drawn = torch.cat([plan.learning_rates[0] for plan in plans]).tolist()
        assert rows_drawn == [*range(0, 1000, 7), *range(1000, 2000, 7)]


def test_gpu_synthetic_data_is_normal_without_torch_generator(monkeypatch):
    monkeypatch.setattr(torch, "randn", None)
    settings = Synthetic(rows=50_000, features=2, theta=[0, 0, 0])
    with mock_cuda():
        block = generate_dataset(settings, torch.float32, GPU).read_rows(0, settings.rows)
        columns = np.c_[to_host(block.X.values), to_host(block.y)]
    assert stats.kstest(columns.ravel(), "norm").pvalue > 1e-3
    assert np.cov(columns.T) == pytest.approx(np.eye(3), abs=0.02)


def test_synthetic_description_differs_from_that_of_torch_cuda_generator():
    """Stored runs have the bare settings on either device, so only those on the CPU may resume."""
    stored = '{"rows":1000,"features":1,"degree":1,"theta":null,"noise":1.0,"range":null,"correlation":0.0,"seed":0}'
    assert describe_data(Synthetic(), CPU) == stored
    assert describe_data(Synthetic(), GPU) != stored
