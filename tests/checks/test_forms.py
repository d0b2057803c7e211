"""An evaluation's loss is recognised alike in both frameworks, and brought to training's scale."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F

from gradvitals.adapters.jax.graph import Translation, new_input
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.core.graph.forms import Losses

TORCH = types.SimpleNamespace(
    xp=torch,
    logs=lambda out: out.log_softmax(-1),
    error=lambda out, y: F.mse_loss(out, y, reduction="none"),
    by_ids=lambda out, ids: F.cross_entropy(out, ids, reduction="none"),
    one_hot=lambda out, ids: -(F.one_hot(ids, 5) * out.log_softmax(-1)).sum(-1),
    binary=lambda out, y: F.binary_cross_entropy_with_logits(out, y, reduction="none"),
)
JAX = types.SimpleNamespace(
    xp=jnp,
    logs=jax.nn.log_softmax,
    error=lambda out, y: 2 * optax.l2_loss(out, y),
    by_ids=optax.softmax_cross_entropy_with_integer_labels,
    one_hot=lambda out, ids: optax.softmax_cross_entropy(out, jax.nn.one_hot(ids, 5)),
    binary=optax.sigmoid_binary_cross_entropy,
)


def in_torch(source, arrays):
    given, record = {name: torch.tensor(x) for name, x in arrays.items()}, Record({})
    output = record.add_input(given["out"], "data")
    record.add_input(given["y"], "data")
    record.activate(True)
    loss = eval(source, vars(TORCH) | given)
    record.close()
    return Losses(record.ops, op := record.known(loss), lambda x: x is output), op, float(loss)


def in_jax(source, arrays):
    def loss(*values):
        return eval(source, vars(JAX) | dict(zip(arrays, values, strict=True)))

    inputs = [new_input("data", x) for x in arrays.values()]
    found = Translation(jax.make_jaxpr(loss)(*arrays.values()), inputs, whole=True)
    losses = Losses(found.nodes, op := found.outputs[0], lambda x: x is inputs[0])
    return losses, op, float(jax.jit(loss)(*arrays.values()))


def batch(copies):
    """The same examples, whatever their number, so that equal losses have equal means."""
    random = np.random.default_rng(0)
    arrays = {"out": random.normal(size=(4, 5)), "y": random.random((4, 5)), "mask": np.ones(4)}
    arrays = {name: x.astype("f4") for name, x in arrays.items()} | {"ids": np.arange(4)}
    return {name: np.concatenate([x] * copies) for name, x in arrays.items()}


MSE = "((out - y) ** 2).mean()"
MASKED = "(by_ids(out, ids) * mask).sum()"
KL = "(xp.exp(out) - 1 - out)"


@pytest.mark.parametrize("graph_of", [in_torch, in_jax])
@pytest.mark.parametrize(
    "training, evaluation, is_same",
    [
        (MSE, "xp.square(y - out).sum()", True),
        ("(0.5 * error(out, y)).mean()", MSE, True),
        ("error(out, y).sum(-1).mean()", MSE, True),
        (f"0.5 * {MSE}", f"0.5 * {MSE}", True),
        (f"xp.sqrt({MSE})", f"xp.sqrt({MSE})", True),
        ("1 - xp.tanh(out).mean()", "1 - xp.tanh(out).mean()", True),
        ("by_ids(out, ids).mean()", "one_hot(out, ids).sum()", True),
        ("one_hot(out, ids).mean()", f"{MASKED} / mask.sum()", True),
        ("(-y * logs(out)).sum(-1).mean()", "-(y * logs(out)).sum(-1).mean()", True),
        ("(out * out).sum() / mask.sum()", "(out * out).sum()", False),
        ("binary(out, y).mean(-1).mean()", "binary(out, y).sum()", True),
        (f"error(out, y).sum() + {KL}.sum()", f"error(out, y).sum() + {KL}.sum()", True),
        (MSE, "((3 * out + 1 - y) ** 2).mean()", False),
        (MSE, "((xp.exp(out) - y) ** 2).mean()", False),
        (MSE, f"1 - {MSE} / y.var()", False),
        (MSE, f"{MSE} * mask.sum()", False),
        (MSE, "xp.abs(out - y).mean()", False),
        (f"xp.sqrt({MSE})", MSE, False),
        ("1 - xp.tanh(out).mean()", "xp.tanh(out).mean()", False),
        ("by_ids(out, ids).mean()", MASKED, False),
        ("by_ids(out, ids).mean()", "xp.exp(by_ids(out, ids).mean())", False),
    ],
)
def test_a_loss_is_told_from_other_scores(graph_of, training, evaluation, is_same):
    known, _, expected = graph_of(training, batch(2))
    found, op, value = graph_of(evaluation, batch(3))
    match = known.match(found.forms[op])
    assert (match and match.factor * value) == (pytest.approx(expected, 1e-5) if is_same else None)
