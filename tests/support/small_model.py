"""A small model and its data, for the tests of Step."""

import torch
from torch import nn


def setting(count=7):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), 3 * torch.randn(count, 4)


def losses(model, dtype=None):
    def loss_fn(rows):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return (model(rows).float() - rows).square().mean(1)

    return loss_fn


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()
