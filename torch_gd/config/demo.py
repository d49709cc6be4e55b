"""The config of `torch-gd demo`. `configs/noisy_line.yaml` is the same config as a file."""

_SCHEDULE = {"schedule": "inverse_time", "t0": 10, "t1": 20}

NOISY_LINE = {
    "data": {"synthetic": {"rows": 100, "theta": [4, 3], "range": [0, 2], "noise": 1, "seed": 0}},
    "train": {"loss": "half_mse", "lr": 0.1, "epochs": 500, "record": "step"},
    "compare": {
        "sgd": {"sampling": "replacement", "lr": _SCHEDULE, "epochs": 100, "init": [2, 0]},
        "minibatch": {"batch_size": 4, "lr": _SCHEDULE, "epochs": 100, "init": [0, 2]},
    },
}
