"""Thread counts, concurrent fits, forks, and the BLAS thread limit."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.oracle import make_regression_data
from threadpoolctl import threadpool_info, threadpool_limits

import torch_gd
from torch_gd.system import threads
from torch_gd.system.settings import use_standard_settings

X, Y = (values.astype(np.float32) for values in make_regression_data(40_000, 40))
# (number of columns, options)
CASES = [
    (40, {}),
    (6, {"degree": 2}),
    (40, {"method": "sgd"}),
    (40, {"lr": 0.1, "epochs": 3}),
    (40, {"lr": 0.1, "epochs": 50}),
    (40, {"method": "sgd", "lr": 0.001, "epochs": 2}),
    (40, {"method": "minibatch", "batch_size": 4000, "lr": 0.1, "epochs": 3}),
]


def compute_history_bytes(case):
    column_count, options = case
    history = torch_gd.fit(X[:, :column_count], Y, **options).history
    return history.theta.numpy().tobytes(), history.loss.numpy().tobytes()


def compute_all_histories():
    return [compute_history_bytes(case) for case in CASES]


def get_blas_thread_counts():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


@pytest.fixture(scope="module")
def expected_histories():
    return compute_all_histories()


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_history_is_bitwise_independent_of_thread_count(thread_count, expected_histories, monkeypatch):
    monkeypatch.setattr(threads, "_get_core_count", lambda: 5)
    original_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        assert compute_all_histories() == expected_histories
    finally:
        torch.set_num_threads(original_count)


def test_concurrent_fits_match_serial_fits_and_restore_thread_limits(expected_histories):
    original_info = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_history_bytes, CASES * 2)) == expected_histories * 2
    assert threadpool_info() == original_info


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_in_forked_child_matches_parent(expected_histories):
    torch.ones(10**6).sum()  # starts torch's threads, which the child must not wait for
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_all_histories).get(timeout=120) == expected_histories


def compute_torch_based_losses():
    """Fit with the solvers and the cross-validation that use torch's own operations."""
    X = np.random.default_rng(0).normal(size=(3000, 30))
    y = X[:, 0] + np.random.default_rng(1).logistic(size=3000)
    return [torch_gd.fit(X, y > 0, loss="logistic").loss, torch_gd.fit(X, y, l2="cv").loss]


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_torch_operations_do_not_hang_in_forked_child():
    expected = compute_torch_based_losses()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_torch_based_losses).get(timeout=120) == pytest.approx(expected, rel=1e-12)
        assert pool.apply(torch.get_num_threads) == torch.get_num_threads()


def test_blas_limit_is_applied_and_restored_by_any_thread():
    def get_count_during_fit():
        with use_standard_settings():
            return min(get_blas_thread_counts())

    def get_counts_under_user_limit():
        with threadpool_limits(3, "blas"):
            return set(get_blas_thread_counts())

    original_counts = get_blas_thread_counts()
    overlapping_context = use_standard_settings()
    with ThreadPoolExecutor(1) as pool:
        assert get_count_during_fit() == 1
        assert pool.submit(get_count_during_fit).result() == 1
        with use_standard_settings():
            pool.submit(overlapping_context.__enter__).result()
        pool.submit(overlapping_context.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == original_counts
        get_count_during_fit()
        assert pool.submit(get_counts_under_user_limit).result() == {3}


def test_thread_local_blas_limit_applies_to_caller_and_workers(monkeypatch):
    class ThreadLocalLibrary(threading.local):
        thread_count = 8

        def get_num_threads(self):
            return self.thread_count

        def set_num_threads(self, thread_count):
            self.thread_count = thread_count

    library = ThreadLocalLibrary()
    monkeypatch.setattr("torch_gd.system.blas._find_libraries", lambda per_thread: [library] if per_thread else [])
    with use_standard_settings(), threads._get_pool.__wrapped__(2) as pool:
        assert library.thread_count == 1
        assert pool.submit(library.get_num_threads).result() == 1
    assert library.thread_count == 8


def test_parallel_map_keeps_order_of_results_and_errors_when_caller_steals_tasks():
    def compute_square(number):
        if number in (7, 9):
            raise ValueError(number)
        return number**2

    release_event = threading.Event()
    if threads.get_thread_count() > 1:
        for _ in range(threads.get_thread_count()):  # block every worker, so that the caller runs all tasks
            threads.run_in_background(release_event.wait, 60)
    results = []
    try:
        with pytest.raises(ValueError, match="7"):
            for result in threads.parallel_map(compute_square, range(12)):
                results.append(result)
    finally:
        release_event.set()
    assert results == [number**2 for number in range(7)]
