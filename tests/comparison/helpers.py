import copy

import torch
from torch import nn


def square_mean(y):
    return (y**2).mean()


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(8, 3))


def batch(*shape):
    return torch.randn(shape or (8, 8), generator=torch.Generator().manual_seed(1))


def altered(model, name, change):
    """A copy of the model in which one module's output goes through `change`."""
    model = copy.deepcopy(model)
    model.get_submodule(name).register_forward_hook(lambda module, args, y: change(y))
    return model
