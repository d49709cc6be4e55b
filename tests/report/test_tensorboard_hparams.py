"""The hyperparameters that TensorBoard shows for a comparison."""

from collections import defaultdict

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import torch_gd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_hparams_have_one_type_per_key_and_omit_unused_options(tmp_path):
    settings = {
        "auto": {},
        "constant": {"lr": 1, "l2": 0.01, "loss": "half_mse"},
        "cosine": {"lr": {"schedule": "cosine", "start": 0.1}, "method": "sgd", "average": 1, "epochs": 3},
        "function": {"lr": lambda t: 0.1, "method": "minibatch", "average": True, "epochs": 3},
        "cv": {"l2": "cv"},
    }
    x = np.linspace(0, 1, 20)
    torch_gd.compare(
        x, np.sin(x), vary=list(settings.values()), labels=list(settings), tensorboard=tmp_path, plots=False
    )
    hparams, types = {}, defaultdict(set)
    for label in settings:
        content = EventAccumulator(str(tmp_path / label)).Reload().PluginTagToContent("hparams")
        hparams[label] = parse_session_start_info_plugin_data(content[SESSION_START_INFO_TAG]).hparams
        for key, value in hparams[label].items():
            types[key].add(value.WhichOneof("kind"))
    assert {key: kinds for key, kinds in types.items() if len(kinds) > 1} == {}
    assert {label: run["lr"].number_value for label, run in hparams.items() if "lr" in run} == {"constant": 1}
    schedules = [run["lr_schedule"].string_value for run in hparams.values()]
    assert schedules == ["auto", "constant", "cosine(start=0.1, end=0.0)", "lambda", "auto"]
    assert not {"batch_size", "momentum", "huber_delta", "folds", "standardize_penalty"} & set(hparams["auto"])
    assert hparams["function"]["batch_size"].number_value == 32
    assert hparams["cosine"]["average_start"].number_value == 1
