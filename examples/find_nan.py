"""Find where a NaN was born: with the guard, by replay in a watched run, and in JAX.

The model scales each embedding to length 1. One row of the fourth batch is all padding, so its
embedding has length 0. The forward pass survives that, and the square root's gradient does not.
"""

import argparse
import tempfile
import warnings

import jax
import jax.numpy as jnp
import torch
from flax import linen
from torch import nn

import gradvitals as gv
from gradvitals.adapters.jax import find_nonfinite


class UnitLength(nn.Module):
    def forward(self, x):
        length = x.square().sum(-1, keepdim=True).sqrt()
        return x / (length + 1e-6)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16, bias=False)
        self.unit = UnitLength()
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.unit(self.embed(x)))


class LinenClassifier(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(16, use_bias=False, name="embed")(x)
        length = jnp.linalg.norm(x, axis=-1, keepdims=True)
        return linen.Dense(2, name="head")(x / (length + 1e-6))


def batches():
    x = torch.randn(6, 32, 8, generator=torch.Generator().manual_seed(0))
    x[3, 5] = 0
    return x


def build():
    torch.manual_seed(0)
    model = Classifier()
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer):
    for x in batches():
        loss = nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return loss.item()


def show(folder):
    print(f"Left alone, training ends with a loss of {train(*build())}.")

    model, optimizer = build()
    try:
        with gv.guard(model, optimizer, operations=True):
            train(model, optimizer)
    except gv.NonFiniteError as error:
        print(f"\nUnder the guard:\n{error}")

    model, optimizer = build()
    with (
        warnings.catch_warnings(action="ignore", category=gv.VitalsWarning),
        gv.watch(model, optimizer, folder, on_nonfinite="skip", replay=True),
    ):
        loss = train(model, optimizer)
    (event,) = gv.load(folder).events("nonfinite")
    print(f"\nWatched, it skips that step and ends with a loss of {loss:.3f}. The run records:")
    print(gv.Origin.from_dict(event.data))

    net, x = LinenClassifier(), jnp.asarray(batches()[3].numpy())
    gradient = jax.jit(jax.grad(lambda variables, x: jnp.square(net.apply(variables, x)).mean()))
    print(f"\nIn JAX:\n{find_nonfinite(gradient, net.init(jax.random.key(0), x), x)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="the run's folder (default: a temporary one)")
    with tempfile.TemporaryDirectory() as temporary:
        show(parser.parse_args().dir or temporary)


if __name__ == "__main__":
    main()
