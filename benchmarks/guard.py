"""A training step under `gv.guard` and under `detect_anomaly`."""

import contextlib
import functools
import warnings

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import gradvitals as gv
from benchmarks.timing import compare


def small_network():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    model, x, y = nn.Sequential(*layers), torch.randn(64, 64), torch.randint(10, (64,))
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def distilgpt2():
    model, ids = GPT2LMHeadModel(GPT2Config(n_layer=6)), torch.randint(50257, (2, 64))
    return model, lambda: model(ids, labels=ids).loss


def contenders(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step(context):
        with context():
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    # Each step enters its context anew, so the guard pays for its installation every time.
    contexts = {
        "plain": contextlib.nullcontext,
        "gv.guard(model)": lambda: gv.guard(model),
        "gv.guard(model, optimizer)": lambda: gv.guard(model, optimizer),
        "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
    }
    return {label: functools.partial(step, context) for label, context in contexts.items()}


def guard(device):
    torch.manual_seed(0)
    for title, make in [
        ("three-layer network, batch 64", small_network),
        ("distilgpt2, 2 × 64 tokens", distilgpt2),
    ]:
        with torch.device(device):
            model, loss = make()
        with warnings.catch_warnings(action="ignore"):
            compare(f"Guarding: {title}", contenders(model, loss), seconds=10, wait=device != "cpu")
