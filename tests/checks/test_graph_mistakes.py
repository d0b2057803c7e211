"""Mistakes that the graph shows by itself, and correct programs that look like them."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradvitals.adapters.jax.graph import Translation, new_input
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.core.graph.losses import has_latent
from gradvitals.core.graph.ops import Graph
from gradvitals.tracking.diagnosis.mistakes import mistakes_in

B, T, D = 8, 12, 16
TORCH = types.SimpleNamespace(
    softmax=torch.softmax,
    log_softmax=torch.log_softmax,
    stop=torch.Tensor.detach,
    unit=lambda x: x / x.norm(dim=-1, keepdim=True).clamp(min=1e-8),
    log_sigmoid=F.logsigmoid,
    least=torch.min,
    fused=lambda q: F.scaled_dot_product_attention(q, q, q),
)
JAX = types.SimpleNamespace(
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    stop=jax.lax.stop_gradient,
    unit=lambda x: x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-8),
    log_sigmoid=jax.nn.log_sigmoid,
    least=jnp.minimum,
    fused=lambda q: jax.nn.dot_product_attention(*[q.swapaxes(1, 2)] * 3),
)


def in_torch(program):
    w, x = nn.Parameter(torch.randn(D, D)), torch.randn(B, T, D)
    record = Record({id(w): "w"})
    record.add_input(x, "data")
    record.activate(True)
    try:
        loss = program(TORCH, x, w)
    finally:
        record.close()
    return [found.kind for found in mistakes_in(record.graph(loss))]


def in_jax(program, key=None):
    w, x = np.ones((D, D), np.float32), np.ones((B, T, D), np.float32)
    jaxpr = jax.make_jaxpr(lambda x, w, key: program(JAX if key is None else key, x, w))(x, w, key)
    inputs = [new_input("data", x), new_input("weight", w, "w")]
    inputs += [new_input("constant", v) for v in jaxpr.in_avals[2:]]
    found = Translation(jaxpr, inputs)
    return [found.kind for found in mistakes_in(Graph(found.nodes, found.outputs[0]))]


def attend(f, q, axis=-1):
    return (f.softmax(q @ q.swapaxes(-1, -2) / 4, axis) @ q).sum()


def heads(x):
    return x.reshape(B, T, 2, -1).swapaxes(1, 2)


def contrast(f, x, w, scale):
    first, second = f.unit(x[:, 0] @ w), f.unit(x[:, 1] @ w)
    return -f.log_softmax(scale(first @ second.T), -1)[:, 0].mean()


def both_ways(f, x, w):
    scores = (x @ w) @ x.swapaxes(1, 2)
    return (f.softmax(scores, 2) @ x + f.softmax(scores, 1).swapaxes(1, 2) @ x).sum()


def slots(f, x, w):
    weights = f.softmax((x @ w) @ x.swapaxes(1, 2), 1)
    return (weights / weights.sum(-1)[..., None] @ x).sum()


def pooled(f, x, w, axis):
    return (f.softmax(x @ w[:, :1], axis) * (x @ w)).sum(1)


def value_and_gradient_apart(f, x, w):
    surrogate = (x @ w).mean()
    return x.mean() + surrogate + -f.stop(surrogate)


def clipped_surrogate(f, x, w, advantages):
    ratio = (x[:, 0] @ w)[:, 0]
    return f.least(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)


PROGRAMS = {
    "loss_broadcast": {
        "PPO": lambda f, x, w: clipped_surrogate(f, x, w, x[:, 0, :1]),
        "targets that were paired before": lambda f, x, w: (
            (x[:, 0] @ w[0] - (x[:, 1, :1] + x[:, 2, 0])) ** 2
        ).mean(),
    },
    "wrong_axis": {
        "axes swapped by a reshape": lambda f, x, w: (w[:T, :T] @ x).reshape(B, D, T) @ w[:T, :T],
        "heads without a transpose": lambda f, x, w: attend(f, (x @ w).reshape(B, 2, T, -1)),
        "heads merged without one": lambda f, x, w: (heads(x @ w) ** 2).reshape(B, T, D) @ w,
        "attention across heads": lambda f, x, w: attend(f, (x @ w).reshape(B, T, 2, -1)),
        "fused attention across heads": lambda f, x, w: f.fused((x @ w).reshape(B, T, 2, -1)),
        "softmax over the queries": lambda f, x, w: attend(f, x @ w, 1),
        "softmax over the heads": lambda f, x, w: attend(f, heads(x @ w), 1),
        "positions by example": lambda f, x, w: attend(f, x @ w + w[:, None][:B]),
    },
    "bounded_output": {"no temperature": lambda f, x, w: contrast(f, x, w, lambda s: s)},
    "double_softmax": {"binary": lambda f, x, w: f.log_sigmoid(f.softmax(x @ w, -1))},
    "constant_softmax": {
        "one output": lambda f, x, w: f.log_softmax(x @ w[:, :1], -1),
        "pooling along the scores' last axis": lambda f, x, w: pooled(f, x, w, -1),
    },
    "no_gradient": {
        "a detached term": lambda f, x, w: (x @ w).mean() + 0.1 * (f.stop(w) ** 2).sum(),
        "hard predictions": lambda f, x, w: (x @ w).mean() + ((x @ w > 0) * x).mean(),
    },
    None: {
        "a gain for each example": lambda f, x, w: (x[:, 0] @ w[:, :1] * x[:, 1, :B] - 1) ** 2,
        "a quadratic form": lambda f, x, w: x[:, 1, :B] * (p := x[:, 0] @ w[0]) * p[:, None],
        "a set at risk": lambda f, x, w: (
            ((x[:, 0] @ w[0]) * (x[:, 1, :1] > x[:, 1, 0])).sum(1) ** 2
        ).sum(),
        "heads": lambda f, x, w: attend(f, heads(x @ w)),
        "fused attention": lambda f, x, w: f.fused(heads(x @ w)),
        "attention along the rows of an image": lambda f, x, w: f.fused(x.reshape(B, 3, 4, D) @ w),
        "heads folded into the batch": lambda f, x, w: attend(
            f, (x @ w).swapaxes(0, 1).reshape(T, 2 * B, -1).swapaxes(0, 1)
        ),
        "frames stacked": lambda f, x, w: x[:, :8, :4].reshape(B, 4, 8) @ w[:8],
        "a group norm": lambda f, x, w: heads(x @ w).reshape(B, T, -1).mean(-1),
        "positions": lambda f, x, w: attend(f, x @ w + w[None][:, :T]),
        "positions first": lambda f, x, w: attend(f, (x @ w + w[:, None][:B]).swapaxes(0, 1)),
        "a condition": lambda f, x, w: attend(f, x @ w + x[:, :1]),
        "attention both ways": both_ways,
        "pooling": lambda f, x, w: pooled(f, x, w, 1),
        "attention to one key": lambda f, x, w: (
            f.softmax((x @ w) @ (x[:, :1] @ w).swapaxes(1, 2), -1) @ (x[:, :1] @ w)
        ),
        "slot attention": slots,
        "PPO": lambda f, x, w: clipped_surrogate(f, x, w, x[:, 0, 0]),
        "a temperature": lambda f, x, w: contrast(f, x, w, lambda s: s / 0.07),
        "a detached weight": lambda f, x, w: (x @ w).mean() / f.stop((x @ w).std()),
        "a detached target": lambda f, x, w: ((x @ w - f.stop(x @ w)) ** 2).mean() + w.sum(),
        "a term that is off": lambda f, x, w: (x @ w).mean() + 0 * ((x @ w > 0) * x).mean(),
        "a surrogate": value_and_gradient_apart,
    },
}


@pytest.mark.parametrize("kinds_in", [in_torch, in_jax])
@pytest.mark.parametrize("kind, name", [(kind, n) for kind, own in PROGRAMS.items() for n in own])
def test_in_both_frameworks(kinds_in, kind, name):
    found = kinds_in(lambda *given: PROGRAMS[kind][name](*given).sum())
    assert [each for each in found if each != "missing_activation"] == [kind] * bool(kind)


def test_channels_by_view_where_the_lengths_are_powers_of_two():
    def program(_, x, w):
        return F.conv1d(x[:, :4].reshape(B, D, 4), w[..., None]).sum()

    assert in_torch(program) == ["wrong_axis"]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("split", [False, True])
def test_one_key_for_two_draws(make, split):
    def program(key, x, w):
        first, second = jax.random.split(key) if split else (key, key)
        start = jax.random.normal(first, x.shape)
        noise = jax.random.normal(second, x.shape)
        return (((x + start) @ w - noise) ** 2).mean()

    assert in_jax(program, make(0)) == ["repeated_randomness"] * (not split)


def test_an_image_and_its_mask_may_share_a_key():
    def program(key, x, w):
        image = jnp.where(jax.random.bernoulli(key), x[:, ::-1], x)
        mask = jnp.where(jax.random.bernoulli(key), x[:, ::-1] > 0, x > 0)
        return (image @ w * mask).mean()

    assert in_jax(program, jax.random.key(0)) == []


@pytest.mark.parametrize(
    "use, is_wrong",
    [
        (lambda exp, x, w, noise: ((x + noise) @ w - noise) ** 2, True),
        (lambda exp, x, w, noise: (x @ w + exp(x @ w) * noise) @ w, True),
        (lambda exp, x, w, noise: ((x + noise / 256) @ w - x) ** 2, False),
        (lambda exp, x, w, noise: (noise @ w - noise**2) ** 2, False),
    ],
)
def test_uniform_noise_in_a_diffusion_or_a_latent(use, is_wrong):
    def found(of_torch, of_jax):
        first = in_torch(lambda _, x, w: use(torch.exp, x, w, of_torch(x)).sum())
        key = jax.random.key(0)
        second = in_jax(lambda key, x, w: use(jnp.exp, x, w, of_jax(key, x.shape)).sum(), key)
        return ["uniform_noise" in kinds for kinds in (first, second)]

    assert found(torch.rand_like, jax.random.uniform) == [is_wrong] * 2
    assert found(torch.randn_like, jax.random.normal) == [False] * 2


@pytest.mark.parametrize(
    "spread, is_latent",
    [
        (lambda h, x, z: jnp.exp(h) * z, True),
        (lambda h, x, z: jnp.tanh(h) * z, False),
        (lambda h, x, z: jnp.exp(h) * x, False),
    ],
)
def test_a_latent_whose_noise_comes_with_the_batch(spread, is_latent):
    x, w = jnp.ones((B, D)), jnp.ones((D, D))
    program = jax.make_jaxpr(lambda x, z, w: ((x @ w + spread(x @ w, x, z)) @ w).sum())(x, x, w)
    found = Translation(
        program, [new_input("data", x), new_input("data", x), new_input("weight", w)]
    )
    assert has_latent(Graph(found.nodes, found.outputs[0])) == is_latent


def test_an_autoencoder_may_be_given_uniform_inputs():
    assert in_torch(lambda _, x, w: F.mse_loss((x := torch.rand_like(x)).tanh() @ w, x)) == []


def test_dropout_on_the_predictions():
    def program(_, x, w):
        return F.mse_loss(F.dropout(x @ w), x) + F.mse_loss(F.dropout(x) @ w, x)

    assert in_torch(program) == ["excessive_dropout"]
    assert in_torch(lambda _, x, w: F.mse_loss(F.dropout(x) @ w, x)) == []
