"""A user-defined loss that several test modules share."""

from dataclasses import dataclass

import torch

from torch_gd.model.elementwise import exp, log
from torch_gd.model.losses import PointwiseLoss


@dataclass(frozen=True)
class Logistic(PointwiseLoss):
    """The negative log-likelihood of a label y in {0, 1}, for the logit z. It is not a function of z − y."""

    curvature = 0.25

    @staticmethod
    def value(z, y):
        return log(1 + exp(z)) - y * z

    @staticmethod
    def derivative(z, y):
        return 1 / (1 + exp(-z)) - y

    def inverse_link(self, z):
        return torch.sigmoid(z)
