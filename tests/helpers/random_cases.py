"""Seeded random test cases: options, data, and the input format.

Changing the order or the number of random draws changes the case of every seed.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from helpers.reference_model import NON_SMOOTH_LOSSES, SQUARED_LOSSES, ReferenceModel

# In-memory formats are passed to `fit`, and all others to the command line.
IN_MEMORY_FORMATS = ["numpy", "fortran", "tensor", "csr", "coo", "torch_sparse", "frame"]
FILE_FORMATS = ["csv", "npy", "parquet", "libsvm", "npz", "table_csv", "table_parquet"]
STREAMED_FORMATS = ["npy_shards", "parquet_shards", "table_shards", "npy_stream"]
SPARSE_FORMATS = ["csr", "coo", "torch_sparse", "libsvm", "npz"]
TABLE_FORMATS = ["frame", "table_csv", "table_parquet", "table_shards"]
ARRAY_CONVERTERS = {
    "numpy": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "tensor": torch.tensor,
    "csr": sparse.csr_array,
    "coo": sparse.coo_matrix,
    "torch_sparse": lambda values: torch.tensor(values).to_sparse(),
}
LOSSES = [*SQUARED_LOSSES, "huber", "quantile", "epsilon_insensitive", "squared_epsilon_insensitive"]
# Each option is set with probability 1/3, even where it has no effect.
OPTION_VALUES = {
    "batch_size": [1, 4, 7, 100],
    "steps_per_batch": [2, 3],
    "sampling": ["replacement", "sequential", "sequential", [5, 0, 0, 12, 3, 9, 2, 11, 4]],
    "momentum": [0.5, 0.9],
    "average": [True, 0, 2],
    "precondition": ["none", "standardize", "standardize", "whiten"],
    "l1": [0.003, 0.1, "cv"],
    "l2": [0.01, 0.5, "cv"],
    "standardize_penalty": [True, False],
    "huber_delta": [0.2, 3.0],
    "quantile": [0.2, 0.9],
    "epsilon": [0.0, 0.4],
    "frequency_weights": [True],
    "record": ["step"],
    "seed": [1, 77],
    "device": ["cpu"],
    "dtype": ["float32", "float32", "float64"],
    "kernel": ["plain", "scan", "scan", "triton"],
    "degree": [2, 2, 3],
    "intercept": [False],
    "binary_powers": [True],
    "init": ["random", "list"],
    "tol": [0.3, 0.01],
}
TABLE_OPTION_VALUES = {"missing": ["drop"], "levels": ["all", "drop_first"]}
OPTIMIZERS = ["SGD", {"name": "Adam", "eps": 0.01}, {"name": "Adagrad", "eps": 0.01}]


@dataclass
class RandomCase:
    """One combination of options, data and input format."""

    input_format: str
    options: dict  # the keys of the config sections `model` and `train`
    table_options: dict  # the keys of the section `data` that control column encoding
    frame: pd.DataFrame  # the features, then the targets y0, y1, …, then the optional weights w
    validation_frame: pd.DataFrame | None = None  # likewise, for validation_data
    resume_mode: str | None = None  # "interrupted", or "extended" for a finished run that gets more epochs
    uses_small_limits: bool = False  # whether to lower the resource limits, to reach the code paths for large data

    def __str__(self):
        return (
            f"{self.input_format} {self.frame.dtypes.astype(str).to_dict()} row_count={len(self.frame)} "
            f"has_validation_data={self.validation_frame is not None} resume_mode={self.resume_mode} "
            f"uses_small_limits={self.uses_small_limits} {self.table_options} {self.options}"
        )

    @property
    def target_names(self):
        return [name for name in self.frame if name.startswith("y")]

    @property
    def feature_names(self):
        return [name for name in self.frame if name[0] not in "yw"]

    @property
    def is_in_memory(self):
        return self.input_format in IN_MEMORY_FORMATS

    @property
    def is_sparse(self):
        return self.input_format in SPARSE_FORMATS

    @property
    def is_streamed(self):
        return self.input_format in STREAMED_FORMATS

    @property
    def expected_errors(self):
        """A fragment of each error message that applies to the options. If there is none, the run must succeed."""
        get = self.options.get
        has_automatic_lr = "lr" not in self.options
        has_validation_data = self.validation_frame is not None
        has_row_list = isinstance(get("sampling"), list) and get("method") != "batch"
        optimizer = get("optimizer")
        conditions = {
            "nesterov needs momentum": get("nesterov") and not get("momentum") and not has_automatic_lr,
            "l1 and l2 are both cv": get("l1") == get("l2") == "cv",
            "whitening mixes the coefficients": get("l1") and get("precondition") == "whiten",
            "l1 needs proximal SGD steps": get("l1") and isinstance(optimizer, dict),
            "Set engine=autograd and a number for lr": optimizer and (get("engine") == "manual" or has_automatic_lr),
            "choose another optimizer": isinstance(optimizer, dict) and get("momentum"),
            "validation_fraction are both given": get("validation_fraction") and has_validation_data,
            "patience monitors": get("patience") and not get("validation_fraction") and not has_validation_data,
            "the rows are streamed": has_row_list and self.is_streamed,
        }
        return [message for message, applies in conditions.items() if applies]

    def build_fit_arguments(self):
        """Return the data and the table options as keyword arguments of `fit`."""
        arguments = dict(zip(("X", "y", "sample_weight"), self._convert_frame(self.frame), strict=False))
        validation_data = None if self.validation_frame is None else self._convert_frame(self.validation_frame)
        return arguments | {"validation_data": validation_data} | self.table_options

    def build_config(self):
        """Write the data files into the working directory, and return the config for the command line."""

        def get_column_reference(name):
            return list(self.frame).index(name) + 1 if "np" in self.input_format else name

        data = {"path": self._write_data(self.frame, "training")}
        data["target"] = 1 if self.input_format == "libsvm" else list(map(get_column_reference, self.target_names))
        if "w" in self.frame:
            data["sample_weight"] = get_column_reference("w")
        if self.is_streamed:
            data["stream"] = True
        if self.validation_frame is not None:
            data["validation_data"] = self._write_data(self.validation_frame, "validation")
        train = dict(self.options)
        model = {name: train.pop(name) for name in ("degree", "intercept", "binary_powers") if name in train}
        return {"data": data | self.table_options, "model": model, "train": train, "output": {"plots": False}}

    def _convert_frame(self, frame):
        """Return (X, y) or (X, y, sample_weight), with X in the input format."""
        X = frame[self.feature_names]
        if self.input_format != "frame":
            X = ARRAY_CONVERTERS[self.input_format](X.to_numpy())
        y = frame[self.target_names if len(self.target_names) > 1 else "y0"].to_numpy()
        return (X, y, frame["w"].to_numpy()) if "w" in frame else (X, y)

    def _write_data(self, frame, stem):
        """Write `frame` as one file or a directory of shards, and return the path."""
        suffix = next((suffix for suffix in ("csv", "npy", "npz", "libsvm") if suffix in self.input_format), "parquet")

        def write_file(frame, path):
            if suffix == "libsvm":
                rows = frame[self.feature_names].to_numpy().tolist()
                lines = [" ".join(f"{j}:{x!r}" for j, x in enumerate(row, 1) if x) for row in rows]
                Path(path).write_text("".join(f"{y!r} {line}\n" for y, line in zip(frame.y0, lines, strict=True)))
            elif suffix == "npz":
                sparse.save_npz(path, sparse.csr_array(frame.to_numpy()))
            elif suffix == "npy":
                np.save(path, frame.to_numpy())
            else:
                getattr(frame, f"to_{suffix}")(path, index=False)
            return path

        if "shards" not in self.input_format:
            return write_file(frame, f"{stem}.{suffix}")
        Path(stem).mkdir()
        for index, shard in enumerate([frame[:1], frame[1:14], frame[14:]]):
            write_file(shard, f"{stem}/{index}.{suffix}")
        return stem


def draw_frames(seed, input_format, training_count, validation_count, degree):
    """Return a training frame and a validation frame from one model. The latter is None if `validation_count` is 0."""
    sampler, rng = random.Random(f"rows {seed}"), np.random.default_rng(seed)
    is_table = input_format in TABLE_FORMATS
    n_features = 1 if is_table and degree > 1 else sampler.choice([[2, 3, 6], [1, 2, 3], [1, 2]][degree - 1])
    degeneracy = random.Random(f"trouble {seed}").choice([None] * 8 + ["collinear", "constant", "zero", "wide"])
    if degeneracy == "wide" and degree == 1 and not is_table:
        n_features = 20
        training_count = 18
    n_samples = training_count + validation_count

    X = rng.normal(size=(n_samples, n_features)) * rng.choice([0.3, 1, 2], n_features)
    X += rng.choice([0, 0, 1], n_features)
    if n_features > 1 and sampler.random() < 0.3:
        X[:, -1] = rng.random(n_samples) < 0.5
    if input_format in SPARSE_FORMATS:
        X *= rng.random(X.shape) < rng.choice([0.3, 0.5, 1], n_features)
        X[0] = 1  # the largest index in a LIBSVM file defines n_features
    if n_features > 2 and degeneracy in ("collinear", "constant", "zero"):
        X[:, 1] = {"collinear": 2 * X[:, 0], "constant": 3, "zero": 0}[degeneracy]
    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(n_features)])

    design = X
    if is_table:
        zone_codes = rng.permuted(np.arange(n_samples) % (3 if degree == 1 else 2))
        frame["zone"] = np.array(["east", "north", "south"], object)[zone_codes]
        design = np.c_[X, zone_codes == 1]
        if sampler.random() < 0.6:
            frame.loc[2::6, "x0"] = None
        if sampler.random() < 0.6:
            frame.loc[2::6, "zone"] = None
            frame["zone"] = frame["zone"].shift(1, fill_value=frame["zone"][0])
    for target in range(1 if input_format == "libsvm" else sampler.choice([1, 1, 2, 3])):
        frame[f"y{target}"] = 1 + design @ rng.normal(size=design.shape[1]) + 0.7 * rng.standard_t(4, n_samples)
    if is_table and sampler.random() < 0.3:
        frame.loc[7::20, "y0"] = None
    if input_format not in ("libsvm", "npz") and sampler.random() < 0.4:
        frame["w"] = rng.choice([1.0, 2.0, 3.0, sampler.choice([0.0, 1.0])], n_samples)
    if "csv" not in input_format and input_format != "libsvm" and sampler.random() < 0.2:
        frame = frame.astype({name: np.float32 for name in frame if name != "zone"})
    return frame[:training_count], frame[training_count:].reset_index(drop=True) if validation_count else None


def draw_case(seed):
    """Return the case for `seed`. An invalid case is redrawn with probability 0.8, so that most cases train."""
    sampler = random.Random(seed)
    input_format = sampler.choice(IN_MEMORY_FORMATS + FILE_FORMATS + STREAMED_FORMATS * 2)
    case = _draw_candidate(seed, input_format, sampler)
    while case.expected_errors and sampler.random() < 0.8:
        case = _draw_candidate(seed, input_format, sampler)
    return case


def _draw_candidate(seed, input_format, sampler):
    options, has_explicit_lr, has_validation_data = _draw_options(input_format, sampler)
    table_options = {}
    if input_format in TABLE_FORMATS:
        table_options = _draw_subset(TABLE_OPTION_VALUES, 0.25, sampler)
    validation_count = 20 if has_validation_data else 0
    frames = draw_frames(seed, input_format, sampler.choice([45, 64]), validation_count, options.get("degree", 1))
    case = RandomCase(input_format, options, table_options, *frames)
    if not case.is_in_memory:
        case.resume_mode = sampler.choice([None, "interrupted", "interrupted", "extended"])
    case.uses_small_limits = sampler.random() < 0.3

    reference = ReferenceModel(case)
    if options.get("init") == "list":
        n_targets = len(case.target_names)
        shape = (reference.n_params, n_targets) if n_targets > 1 and sampler.random() < 0.5 else reference.n_params
        options["init"] = np.random.default_rng(seed).normal(0, 0.3, shape).round(2).tolist()
    if has_explicit_lr:
        lr = float(f"{reference.compute_stable_lr():.2g}")
        cosine_schedule = {"schedule": "cosine", "start": lr, "end": lr / 10}
        schedules = [
            {"schedule": "inverse_time", "t0": 50 * lr, "t1": 50},
            {"schedule": "power", "start": lr, "power": 0.5, "t1": 9},
            cosine_schedule,
        ]
        if case.is_in_memory:
            schedules.append(lambda t: lr / (1 + t / 70))
        options["lr"] = sampler.choice(schedules) if sampler.random() < 0.5 else lr
        options["epochs"] = sampler.choice([5, 40, 300] if options["method"] == "batch" else [3, 5])
        if case.resume_mode == "extended" and options["lr"] == cosine_schedule:  # its period depends on `epochs`
            case.resume_mode = "interrupted"
    if options.get("kernel") == "triton":  # Triton's CPU interpreter is slow, so only short runs use it
        is_short = has_explicit_lr and options["epochs"] <= 5 and options["loss"] not in NON_SMOOTH_LOSSES
        if not is_short or "cv" in (options.get("l1"), options.get("l2")):
            options["kernel"] = "auto"
    return case


def _draw_subset(values_by_name, probability, sampler):
    """Select each name with `probability`, and return a random value for each selected name."""
    return {name: sampler.choice(values) for name, values in values_by_name.items() if sampler.random() < probability}


def _draw_options(input_format, sampler):
    """Return the options that do not depend on the data, whether lr is explicit, and whether to add validation data."""

    def draw_bool(probability):
        return sampler.random() < probability

    options = {
        "method": sampler.choice(["batch", "sgd", "minibatch"]),
        "engine": sampler.choice(["manual", "autograd"]),
        "loss": sampler.choice(LOSSES),
    }
    options |= _draw_subset(OPTION_VALUES, 1 / 3, sampler)
    has_explicit_lr = draw_bool(0.6)
    has_validation_data = draw_bool(0.25)
    is_slow_path = input_format in STREAMED_FORMATS or options["engine"] == "autograd" or "kernel" in options

    if input_format in TABLE_FORMATS and "degree" in options:
        options["degree"] = 2
    if "cv" in (options.get("l1"), options.get("l2")):
        if "degree" in options and "intercept" not in options:  # the reference has no centered polynomial
            options["standardize_penalty"] = False
        if draw_bool(0.8):  # the regularization path of any other loss takes seconds
            options["loss"] = sampler.choice(SQUARED_LOSSES)
        if options["loss"] not in SQUARED_LOSSES or draw_bool(0.7):
            options["folds"] = sampler.choice([2, 3])
        if options["loss"] in NON_SMOOTH_LOSSES and is_slow_path:  # this combination takes a minute
            options["loss"] = "huber"
    if draw_bool(0.4 if "momentum" in options else 0.02):
        options["nesterov"] = True
    if draw_bool(0.2):
        options["validation_fraction"] = 0.25
    if draw_bool(0.4 if has_validation_data or "validation_fraction" in options else 0.02):
        options["patience"] = sampler.choice([1, 3])
    if draw_bool(0.3 if has_explicit_lr and options["engine"] == "autograd" else 0.02):
        options["optimizer"] = sampler.choice(OPTIMIZERS)

    # Whitening is specified only up to a rotation, which changes the steps of adaptive optimizers. The weight of l2
    # in it is specified only for squared losses.
    is_adaptive = isinstance(options.get("optimizer"), dict)
    is_unspecified = is_adaptive or ("l2" in options and options["loss"] not in SQUARED_LOSSES)
    if has_explicit_lr and is_unspecified and options.get("precondition") == "whiten":
        options["precondition"] = "standardize"
    if not has_explicit_lr and options["method"] != "batch":
        if is_slow_path:  # the default tolerance takes too long
            options["tol"] = 0.03
        if options.get("precondition") in ("none", "standardize"):  # it may not converge, and must then warn
            options["epochs"] = 200
        if isinstance(options.get("sampling"), list):  # a subset of the rows has a different optimum
            del options["sampling"]
    if has_validation_data and options["method"] == "sgd":
        options["cov_type"] = "HC1"
    return options, has_explicit_lr, has_validation_data
