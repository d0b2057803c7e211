"""Values of the batch that the operations on them do not allow for."""

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradvitals as gv

_RANDOM = np.random.default_rng(0)
X = _RANDOM.normal(size=(16, 4)).astype(np.float32)
LABELS = np.arange(16) % 3
ONE = np.eye(3, dtype=np.float32)[LABELS]
SEVERAL = np.maximum(ONE, np.roll(ONE, 1, 1) * (X[:, :1] > 0))


def kinds(model, batch, loss):
    return [finding.kind for finding in gv.check(model, batch, loss, show=False).problems]


@pytest.mark.parametrize(
    "loss, targets, kind",
    [
        (lambda z, y: (z.sigmoid() - y).abs().mean(), 3 * ONE, "bounded_output"),
        (lambda z, y: (z.sigmoid() - y).abs().mean(), ONE, None),
        (lambda z, y: (3 * z.sigmoid() - y).abs().mean(), 3 * ONE, None),
        (lambda z, y: F.mse_loss(z.sigmoid(), y / 3), 3 * ONE, None),
        (F.cross_entropy, SEVERAL, "wrong_loss_input"),
        (lambda z, y: F.binary_cross_entropy(z.softmax(1), y), SEVERAL, "wrong_loss_input"),
        (lambda z, y: F.binary_cross_entropy(z.sigmoid(), y), SEVERAL, None),
        (F.cross_entropy, 0.7 * ONE + 0.1, None),
    ],
)
def test_in_torch(loss, targets, kind):
    batch = torch.from_numpy(X), torch.from_numpy(targets)
    found = kinds(nn.Linear(4, 3), batch, lambda model, batch: loss(model(batch[0]), batch[1]))
    assert found == [kind] * bool(kind)


@pytest.mark.parametrize(
    "text, blank, wrong", [([1, 0, 2], 0, True), ([1, 0, 2], 3, False), ([1, 2, 0], 0, False)]
)
def test_a_blank_that_is_a_label_and_not_just_the_padding(text, blank, wrong):
    def loss(model, batch):
        lengths = (8, 8), (2 + bool(text[-1]),) * 2
        given = model(batch[0]).log_softmax(2).transpose(0, 1), batch[1], *lengths
        first = nn.CTCLoss(3)(*given)
        return first + nn.CTCLoss(blank)(*given)

    batch = torch.from_numpy(X).view(2, 8, 4), torch.tensor([text, text])
    assert kinds(nn.Linear(4, 4), batch, loss) == ["wrong_loss_input"] * wrong


@pytest.mark.parametrize(
    "draw, is_timed, wrong",
    [(torch.rand, True, True), (torch.randn, True, False), (torch.rand, False, False)],
)
def test_the_noise_that_a_diffusion_predicts(draw, is_timed, wrong):
    def loss(model, batch):
        return F.mse_loss(model(batch[1] + sum(batch[2:])), batch[0])

    torch.manual_seed(0)
    noise, time = draw(64, 4), torch.rand(64, 1)
    batch = noise, torch.randn(64, 4) + time * noise, *[time] * is_timed
    assert kinds(nn.Linear(4, 4), batch, loss) == ["uniform_noise"] * wrong


def one_hot(z, y):
    return optax.softmax_cross_entropy(z, jax.nn.one_hot(y, 3))


@pytest.mark.parametrize(
    "loss, wrong, right, kind",
    [
        (lambda z, y: optax.l2_loss(jax.nn.relu(z), y), ONE - 1, ONE, "bounded_output"),
        (optax.sigmoid_binary_cross_entropy, 2 * ONE - 1, ONE, "wrong_loss_input"),
        (optax.softmax_cross_entropy, SEVERAL, ONE, "wrong_loss_input"),
        (one_hot, LABELS + 1, LABELS, "wrong_loss_input"),
    ],
)
def test_in_jax(loss, wrong, right, kind):
    def mean(params, batch):
        return loss(z := batch[0] @ params["w"], batch[1]).mean(), z

    found = [kinds({"w": X[:4, :3] / 2}, (X, targets), mean) for targets in (wrong, right)]
    assert found == [[kind], []]


@pytest.mark.parametrize("rows", [12, 16])
def test_ids_beyond_their_table(rows):
    def loss(params, batch):
        return optax.l2_loss(z := params["table"][batch[0]] @ params["w"], batch[1]).mean(), z

    found = kinds({"table": X[:rows], "w": X[:4, :3]}, (np.arange(16)[::-1], ONE), loss)
    assert found == ["input_ignored"] * (rows < 16)


@pytest.mark.parametrize("rows", [(12, 16), (16, 12), (16, 16)])
def test_ids_beyond_either_table_of_a_factorisation(rows):
    def loss(params, batch):
        return optax.l2_loss(
            (params["a"][batch[0]] * params["b"][batch[1]]).sum(1), batch[2]
        ).mean()

    batch = np.arange(16)[::-1], np.roll(np.arange(16), 5), X[:, 0]
    found = kinds({"a": X[: rows[0]], "b": X[: rows[1]] + 1}, batch, loss)
    assert found == ["input_ignored"] * (min(rows) < 16)
