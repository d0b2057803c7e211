"""A training step under `gv.guard` and under `detect_anomaly`: python -m benchmarks.guard"""

import argparse
import contextlib
import functools
import statistics
import time
import warnings

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import gradvitals as gv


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


def cases():
    """Yield (title, {label: step}), with the plain step first."""
    torch.manual_seed(0)
    yield "three-layer network, batch 64, SGD", contenders(*small_network())
    yield "distilgpt2's shape, 2 × 64 tokens, SGD", contenders(*distilgpt2())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="time to spend on each case")
    seconds = parser.parse_args().seconds
    warnings.simplefilter("ignore")
    for title, steps in cases():
        for step in steps.values():
            step()
        times = {label: [] for label in steps}
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for label, step in steps.items():
                start = time.perf_counter()
                step()
                times[label].append(time.perf_counter() - start)
        plain = statistics.median(times["plain"])
        print(f"{title}: {plain * 1e3:.3g} ms, median of {len(times['plain'])} rounds")
        for label, taken in times.items():
            print(f"  {label:28}{statistics.median(taken) / plain:5.2f}")


if __name__ == "__main__":
    main()
