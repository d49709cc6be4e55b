"""On the mock GPU: no call copies O(rows) bytes to the host, and working memory is under 10% of X."""

import gc

import numpy as np
import pytest
import torch
from helpers.cuda_mock import mock_cuda

import torch_gd
from torch_gd.config.options import Options
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.model.losses import Huber
from torch_gd.model.plan import Planner
from torch_gd.model.problem import Iterate, Problem

# Both exceed the samples of bounded size that may go to the host.
ROW_COUNTS = (9000, 18_000)
MAX_BYTES_PER_ROW = 0.25  # a mask would take 1; this allows for a few more iterations of a solver
MINIBATCH = {"method": "minibatch", "batch_size": 2000, "epochs": 2}
SGD = {"method": "sgd", "lr": 1e-3, "epochs": 1}


@pytest.fixture(autouse=True)
def single_thread():
    """torch's threads spin-wait after each of the many small operations, which is slow on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_arrays(n_rows):
    """Return float32 X, and targets, weights and row keys by name, all on the GPU."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    z = X @ [0.5, -0.3]
    y = z + rng.normal(size=n_rows)
    arrays = {
        "X": X,
        "y": y,
        "many_targets": y[:, None] + rng.normal(size=(n_rows, 12)),
        "binary": y > 0,
        "classes": np.digitize(y, [-0.5, 0.5]),
        "counts": rng.poisson(np.exp(z)),
        "positive": rng.exponential(np.exp(z)),
        "weight": rng.uniform(0.5, 2, n_rows),
    }
    tensors = {name: torch.tensor(values, dtype=torch.float32, device="cuda") for name, values in arrays.items()}
    return tensors | {
        "float64_y": torch.tensor(y, device="cuda"),
        "integer_classes": tensors["classes"].long(),
        "groups": np.arange(n_rows) % 50,
        "times": -np.arange(n_rows),
    }


def fit_arrays(arrays, y="y", **options):
    """Fit with each option that names one of `arrays` replaced by that array."""
    named_arrays = {key: arrays[options[key]] for key in options.keys() & {"sample_weight", "groups", "order_by"}}
    return torch_gd.fit(arrays["X"], arrays[y], **options | named_arrays)


def assert_transfers_do_not_grow(call):
    transfers = []
    for n_rows in ROW_COUNTS:
        with mock_cuda() as gpu:
            call(make_arrays(n_rows))
        transfers.append(gpu.transfers)
    growth = transfers[1] - transfers[0]  # by source line; no decrease offsets an increase
    assert growth.total() <= MAX_BYTES_PER_ROW * (ROW_COUNTS[1] - ROW_COUNTS[0]), growth.most_common(3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_weight": "weight"},
        {"y": "float64_y"},
        {"y": "float64_y", "dtype": "float32"},
        {"y": "many_targets"},
        {"degree": 2},
        {"degree": 2, "lr": 0.01, "epochs": 2},
        {"feature_map": torch.sin},
        {"l1": 0.01},
        {"loss": "huber"},
        {"loss": "quantile", "tol": 1e-3},
        {"l2": "cv"},
        {"l1": "cv", "sample_weight": "weight"},
        {"l2": "cv", "degree": 2},
        {"l2": "cv", "y": "many_targets"},
        {"l2": "cv", "groups": "groups"},
        {"l2": "cv", "order_by": "times"},
        {"validation_fraction": 0.5},
        {"validation_fraction": 0.5, "groups": "groups", "l2": 0.1},
        {"validation_fraction": 0.5, "order_by": "times"},
        {"validation_fraction": 0.5, "loss": "softmax", "y": "classes"},
        {"loss": "logistic", "y": "binary", "sample_weight": "weight"},
        {"loss": "softmax", "y": "integer_classes", "l2": 0.01},
        {"loss": "poisson", "y": "counts"},
        {"loss": "gamma", "y": "positive"},
        SGD,
        SGD | {"lr": {"schedule": "cosine", "start": 1e-3}},
        SGD | {"lr": lambda rows_drawn: 1e-3},
        SGD | {"lr": "auto", "tol": 0.1, "epochs": 9, "sample_weight": "weight"},
        MINIBATCH | {"lr": 0.1, "engine": "autograd"},
        MINIBATCH | {"lr": 0.1, "loss": "softmax", "y": "classes"},
        MINIBATCH | {"lr": 0.1, "validation_fraction": 0.5, "callbacks": [lambda event: event.loss < 0]},
    ],
    ids=lambda options: ",".join(f"{key}={value}" for key, value in options.items() if not callable(value))[:70],
)
def test_fit_and_summary_copy_no_rows_to_host(options):
    assert_transfers_do_not_grow(lambda arrays: fit_arrays(arrays, **options).summary())


def test_stratified_cross_validation_copies_no_rows_to_host(monkeypatch):
    """The grid is fixed, because the number of fits would otherwise depend on the number of rows."""
    monkeypatch.setattr("torch_gd.training.cross_validation.grid.GRID_SIZE", 5)
    monkeypatch.setattr("torch_gd.training.cross_validation.grid.MAX_EXTENSION_FACTOR", 1)
    options = {"l2": "cv", "loss": "logistic", "y": "binary", "folds": 2, "tol": 1e-3}
    assert_transfers_do_not_grow(lambda arrays: fit_arrays(arrays, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"y": "float64_y", "degree": 2},
        {"y": "many_targets"},
        {"loss": "logistic", "y": "binary"},
        {"loss": "softmax", "y": "integer_classes"},
        {"loss": "poisson", "y": "counts"},
    ],
    ids=str,
)
def test_predict_and_evaluate_copy_no_rows_to_host(options):
    def predict_and_evaluate(arrays):
        result = fit_arrays(arrays, **options)
        assert (result.predict_proba if result.classes else result.predict)(arrays["X"]).is_cuda
        result.predict(arrays["X"])
        result.evaluate(arrays["X"], arrays[options.get("y", "y")], arrays["weight"])

    assert_transfers_do_not_grow(predict_and_evaluate)


@pytest.mark.parametrize(
    "options",
    [{}, {"degree": 2, "sample_weight": "weight"}, {"l2": "cv"}, {"loss": "huber", "validation_fraction": 0.5}],
    ids=str,
)
def test_prediction_intervals_copy_no_rows_to_host(options):
    assert_transfers_do_not_grow(lambda arrays: fit_arrays(arrays, **options).predict_interval(arrays["X"]))


@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC1"}, {"cov_type": "HC3", "sample_weight": "weight"}, {"loss": "logistic", "y": "binary"}],
    ids=str,
)
def test_standard_errors_copy_no_rows_to_host(options):
    assert_transfers_do_not_grow(lambda arrays: fit_arrays(arrays, **options).conf_int())


@pytest.mark.parametrize(("target", "loss"), [("normal", "mse"), ("logistic", "logistic")])
def test_command_with_tensorboard_and_plots_copies_no_rows_to_host(target, loss, cli, tmp_path):
    def train(arrays):
        n_rows = len(arrays["y"])
        (tmp_path / "config.yaml").write_text(f"data: {{synthetic: {{rows: {n_rows}, target: {target}}}}}")
        options = f"train={{device: cuda, loss: {loss}, lr: 0.1, epochs: 2, validation_fraction: 0.5}}"
        cli.run("train", "config.yaml", options, "output.tensorboard=true", out=f"run_{n_rows}")

    assert_transfers_do_not_grow(train)


@pytest.fixture
def small_chunks(set_limits):
    """Scale the fixed minimum sizes of chunks and plans to the X of these tests."""
    set_limits(io_block_rows=128, max_uploaded_order_rows=128)


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "epochs": 2}, {"sample_weight": "weight", "l2": 0.1}], ids=str)
def test_batch_fit_with_kernels_needs_under_tenth_of_features(options, small_chunks):
    pytest.importorskip("triton")
    with mock_cuda(use_triton=True) as gpu:
        arrays = make_arrays(16_000)
        arrays["X"] = torch.randn(16_000, 14, device="cuda")
        fit_arrays({name: values[:50] for name, values in arrays.items()}, **options)  # runs the self-tests
        gpu.reset_counters()
        initial_bytes = gpu.allocated_bytes
        fit_arrays(arrays, **options)
        assert gpu.peak_bytes - initial_bytes < 0.1 * arrays["X"].nbytes


@pytest.mark.parametrize(
    "options",
    [
        {"y": "float64_y", "l1": 0.01},
        {"loss": "softmax", "y": "integer_classes", "l2": 0.01, "tol": 0.01},
    ],
    ids=str,
)
def test_torch_operations_need_under_tenth_of_features(options, small_chunks):
    with mock_cuda() as gpu:
        arrays = make_arrays(2**15)
        arrays["X"] = torch.cat([arrays["X"], torch.randn(2**15, 98, device="cuda")], 1)
        gpu.reset_counters()
        initial_bytes = gpu.allocated_bytes
        fit_arrays(arrays, **options)
        assert gpu.peak_bytes - initial_bytes < 0.1 * arrays["X"].nbytes


def test_validation_split_is_not_copied_if_gpu_is_full(small_chunks):
    with mock_cuda() as gpu:
        arrays = make_arrays(8000)  # enough for the chunks' working memory to be a small part of X
        arrays["X"] = torch.randn(8000, 30, device="cuda")
        expected = fit_arrays(arrays, validation_fraction=0.2, lr=0.1, epochs=2).theta.tolist()
        gc.collect()
        gpu.total_bytes = gpu.allocated_bytes + arrays["X"].nbytes * 3 // 4
        assert fit_arrays(arrays, validation_fraction=0.2, lr=0.1, epochs=2).theta.tolist() == pytest.approx(expected)


def test_scan_needs_under_tenth_of_features(small_chunks):
    with mock_cuda() as gpu:
        X, y = torch.randn(120_000, 100, device="cuda"), torch.randn(120_000, device="cuda")
        initial_bytes = gpu.allocated_bytes
        assert torch_gd.fit(X, y, **SGD).backend.name == "scan"
        assert gpu.peak_bytes - initial_bytes < 0.1 * X.nbytes


@pytest.mark.parametrize("sampling", ["shuffle", "replacement"])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_step_kernel_and_row_order_need_under_tenth_of_narrow_features(batch_size, sampling, small_chunks):
    """The launches do nothing, because the interpreter would take minutes. They allocate no memory."""
    pytest.importorskip("triton")
    from helpers.triton_interpreter import use_interpreter

    from torch_gd.backends.triton.kernels import TritonKernels
    from torch_gd.backends.triton.limits import TileLimits

    with mock_cuda() as gpu, use_interpreter(lambda *args, **options: None):
        X = torch.zeros(200_000, 10, device="cuda")
        dataset = Dataset.from_block(Block(DenseMatrix(X), X[:, :1].contiguous()))
        problem = Problem(dataset, Huber(1.0), True, X.dtype, len(X))
        state = Iterate(X.new_zeros(11, 1), X.new_zeros(11, 1))
        planner = Planner(dataset, Options(method="minibatch", batch_size=batch_size, sampling=sampling), 10**7)
        initial_bytes = gpu.allocated_bytes
        for plan in planner.iterate_plans(range(1), 0, lambda rows_drawn, size: 1 / (rows_drawn + 1)):
            TritonKernels(TileLimits()).run_plan(problem, plan, state, np.array([1]))
        assert gpu.peak_bytes - initial_bytes < 0.1 * X.nbytes
