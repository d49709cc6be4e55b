"""The `predict` and `evaluate` commands: apply a saved model to a file."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from torch_gd.config.data import Data
from torch_gd.inputs.arrays import as_matrix
from torch_gd.inputs.conversion import move_to_device
from torch_gd.model.hypotheses import Linear
from torch_gd.results.prediction import has_identity_link
from torch_gd.results.predictor import Predictor
from torch_gd.runs.saved import load
from torch_gd.runs.sources import load_evaluation_data
from torch_gd.system.formatting import format_table
from torch_gd.system.settings import use_standard_settings
from torch_gd.system.storage import replace_nan
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.names import make_numbered_names
from torch_gd.tables.predictions import PredictFunction, flag_unseen_levels, write_predictions
from torch_gd.tables.readers.opening import prefix_errors
from torch_gd.tables.readers.shards import find_shards
from torch_gd.tables.readers.sparse_files import detect_sparse_format


def predict_file(
    run_directory: Path, data: Data, device: str, level: float | None, output: BinaryIO, only: bool = False
) -> list[str]:
    """Write the rows of `data.path` to `output` as CSV with their predictions, and return notices.

    Args:
        level: the coverage of a prediction interval to add, or None.
        only: omit the input columns.
    """
    assert data.path is not None
    predictor = load(run_directory, device)
    encoding = _get_encoding(predictor)
    if level is not None:
        predictor.predict_interval(np.zeros((0, predictor.features)), level)  # raises before any output is written
    if predictor.classes is not None:
        return _predict_classes(predictor, data, output, only)
    output_names = ["prediction"] if level is None else ["prediction", "lower", "upper"]
    if len(predictor.target_names) > 1:
        output_names = [f"{output_name} {target}" for output_name in output_names for target in predictor.target_names]
    is_flagged = False

    @use_standard_settings()
    def predict_columns(X: Any) -> np.ndarray:
        if level is None:
            return np.column_stack([predictor.predict(X).cpu().numpy()])
        columns = predictor.predict_with_bounds(as_matrix(X), level, is_flagged)
        return np.column_stack([column.cpu().numpy() for column in columns])

    predict: PredictFunction = predict_columns
    if level is not None:
        with prefix_errors(data.path):
            first_path = find_shards(data.path)[0][0]
            is_flagged = not detect_sparse_format(first_path, data)  # a sparse file has no missing values
        if is_flagged:
            encoding = encoding.with_imputation_flags
    elif type(predictor.model) is Linear and has_identity_link(predictor.loss_function):
        encoding, predict = flag_unseen_levels(encoding, predict)
    return write_predictions(data.path, data, encoding, predict, output, output_names, only)


@use_standard_settings()
def evaluate_file(run_directory: Path, data: Data, device: str, as_json: bool) -> tuple[str, list[str]]:
    """Return the model's metrics on `data.path`, as a text table or as JSON, and notices."""
    predictor = load(run_directory, device)
    dataset, notices = load_evaluation_data(data, _get_encoding(predictor), predictor.classes)
    dataset = move_to_device(dataset, dataset.dtype, torch.float64, dataset.device, dataset.in_memory_block is None)
    scores = predictor.evaluate_dataset(dataset)
    if as_json:
        return json.dumps(replace_nan(scores), indent=2), notices
    scores_by_target = scores.get("by_target") or {predictor.target_names[0]: scores}
    titles = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"} if predictor.classes is None else {"accuracy": "accuracy"}
    if predictor.loss_function:
        titles["loss"] = "loss"
    rows = [[name, scores["rows"], *(metrics[key] for key in titles)] for name, metrics in scores_by_target.items()]
    return format_table(["target", "rows", *titles.values()], rows), notices


def _predict_classes(predictor: Predictor, data: Data, output: BinaryIO, only: bool) -> list[str]:
    """Write the most probable label and the probability of each class. See `predict_file`."""
    assert data.path is not None and predictor.classes is not None
    labels = list(map(str, predictor.classes))

    def predict_columns(X: Any) -> np.ndarray:
        probabilities = predictor.predict_proba(X).cpu().numpy()
        return np.column_stack([probabilities.argmax(1).astype(probabilities.dtype), probabilities])

    output_names = ["prediction", *(f"probability {label}" for label in labels)]
    encoding = _get_encoding(predictor)
    return write_predictions(data.path, data, encoding, predict_columns, output, output_names, only, labels)


def _get_encoding(predictor: Predictor) -> Encoding:
    """Return the model's encoding. A model that was fitted on an array matches columns by position."""
    if predictor.encoding:
        return predictor.encoding
    return Encoding.from_numeric_columns(make_numbered_names(predictor.features), predictor.target_names)
