"""Experiments replay a record, and call the user's code again only where a replay cannot do."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradvitals as gv
from tests.checks.test_torch import GPT, Apply, classify, mlp, next_token, points, tokens


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def watched(folder, model, loss, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gv.watch(model, optimizer, folder, check=True, diagnose=False):
        loss(model, batch).backward()
        optimizer.step()
    return gv.diagnose(folder)


@pytest.mark.parametrize("sees", [0, 1])
def test_the_model_is_called_once(tmp_path, sees):
    model, calls = GPT(sees), []
    model.register_forward_hook(lambda *_: calls.append(None))
    for found in (
        gv.check(model, tokens(), next_token),
        watched(tmp_path, model, next_token, tokens()),
    ):
        assert [(f.kind, f.where) for f in found.problems] == [
            ("future_leak", ("attention",))
        ] * sees
        assert "examples_mixed" in found.passed
    assert len(calls) == 2


def written_in_place(x):
    y = torch.zeros(len(x), 2, x.shape[1])
    y[:, 0] = x
    y[:, 1].add_(x.mean(0))
    return y.sum(1)


@pytest.mark.parametrize(
    "mix",
    [
        written_in_place,
        lambda x: checkpoint(lambda y: y - y.mean(0), x, use_reentrant=True),
        lambda x: x - x.mean(0) * torch.rand(16, generator=torch.Generator().manual_seed(0)),
        lambda x: F.dropout(x - x.mean(0), 0.5, torch.is_grad_enabled()),
    ],
)
def test_a_replay_follows_writes_checkpoints_and_random_numbers(tmp_path, mix):
    found = watched(tmp_path, mlp(Apply(mix)), classify, points())
    assert [(f.kind, f.where) for f in found.problems] == [("examples_mixed", ("1",))]


def test_labels_that_are_filled_anew_after_the_critic_s_step(tmp_path):
    maker, critic = mlp(), nn.Linear(3, 1)
    optimizer = torch.optim.SGD(maker.parameters(), 0.1)
    with gv.watch(maker, optimizer, tmp_path, check=True, diagnose=False):
        made, labels = maker(points()[0]), torch.zeros(8, 1)
        F.binary_cross_entropy_with_logits(critic(made.detach()), labels).backward()
        labels.fill_(1)
        F.binary_cross_entropy_with_logits(critic(made), labels).backward()
        optimizer.step()
    assert "examples_mixed" in gv.diagnose(tmp_path).passed


class Hidden(torch.autograd.Function):
    """As a kernel of another package, it writes where no mode sees it."""

    @staticmethod
    def forward(ctx, x):
        with torch._C.DisableTorchFunction():
            return x - x.mean(0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_step_that_was_not_all_seen(tmp_path):
    model = mlp(Apply(Hidden.apply))
    found = watched(tmp_path, model, classify, points())
    assert not found.problems and "examples_mixed" not in found.passed
    assert "the step cannot be replayed" in str(found)
    assert [f.kind for f in gv.check(model, points(), classify).problems] == ["examples_mixed"]


KERNELS = """
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, counter):
        out = torch.empty_like(x)
        out.numpy()[:] = factor * x.numpy()
        counter.numpy()[:] += 1
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None, None

class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        logs = torch.mm(hidden, weight.T, out=torch.empty(len(hidden), len(weight))).log_softmax(1)
        ctx.save_for_backward(hidden, weight, logs.exp() - torch.eye(len(weight))[labels])
        return -logs.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, slope = ctx.saved_tensors
        return gradient[:, None] * slope @ weight, (gradient[:, None] * slope).T @ hidden, None

class Pool(torch.autograd.Function):
    seen = set()

    @staticmethod
    def forward(ctx, x, offsets):
        Pool.seen.add(tuple(offsets.numpy()))
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None

scale, fused_loss = Scale.apply, FusedLoss.apply
"""


@pytest.fixture
def kernels():
    exec(compile(KERNELS, "site-packages/kernels.py", "exec"), names := {"__name__": "kernels"})
    return names


def test_a_kernel_gets_no_other_offsets(tmp_path, kernels):
    class Packed(nn.Linear):
        def forward(self, x, offsets):
            return kernels["Pool"].apply(super().forward(x), offsets)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], batch[2]), batch[1])

    batch = *points(), torch.tensor([0, 3, 5, 8])
    found = watched(tmp_path, Packed(5, 3), loss, batch)
    assert kernels["Pool"].seen == {(0, 3, 5, 8)} and "examples_mixed" in found.passed


@pytest.mark.parametrize(
    "sees, shift, expected", [(0, 1, []), (1, 1, ["future_leak"]), (0, 2, ["labels_misaligned"])]
)
def test_a_package_s_kernels_are_replayed_whole(tmp_path, kernels, sees, shift, expected):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
            self.counter = nn.Buffer(torch.zeros(1))

        def forward(self, ids):
            x = kernels["scale"](self.table(ids), 0.5, self.counter)
            x = (x + x.roll(-sees, 1) + x.cumsum(1)).tanh()
            kept = torch.arange(12).expand_as(ids) < 12 - shift
            labels = ids.roll(-shift, 1)[kept]
            return kernels["fused_loss"](x[kept], self.head.weight, labels).mean()

    model = Fused()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with gv.watch(model, optimizer, tmp_path, check=True, diagnose=False):
        for _ in range(20):
            optimizer.zero_grad()
            model(
                (torch.randint(20, (8, 1)) + torch.randint(1, 3, (8, 12)).cumsum(1)) % 20
            ).backward()
            optimizer.step()
    found = gv.diagnose(tmp_path)
    assert [f.kind for f in found.problems] == expected and model.counter == 20
    assert "examples_mixed" in found.passed
    controls = [e.data["control"] for e in gv.load(tmp_path).events("fact") if "control" in e.data]
    assert controls[-1]["shuffled"] > 1.2 * controls[-1]["loss"]
    assert inspect.isbuiltin(torch.autograd.Function.__base__.apply)


def test_an_operator_of_the_user_s_is_not_replayed(tmp_path):
    calls = []

    @torch.library.custom_op("tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.clone()

    noted.register_autograd(lambda _, gradient: gradient)
    assert "your own code" in str(watched(tmp_path, mlp(Apply(noted)), classify, points()))
    assert len(calls) == 1


def test_an_input_that_only_python_reads_is_not_ignored(tmp_path):
    class Cut(nn.Linear):
        def forward(self, x, sizes):
            return super().forward(x) / sum(sizes.tolist())

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], batch[2]), batch[1])

    model, batch = Cut(5, 3), (*points(), torch.arange(8))
    assert "input_ignored" in gv.check(model, batch, loss).passed
    assert "input_ignored" in watched(tmp_path, model, loss, batch).passed


def test_a_quoted_loss_is_the_program_s(tmp_path):
    class Deaf(nn.Linear):
        def forward(self, x, extra):
            return super().forward(x)

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], batch[0] + 1), batch[1])

    model, batch = Deaf(5, 3), points()
    expected = loss(model, batch).item()
    (found,) = watched(tmp_path, model, loss, batch).problems
    assert (found.where, found.evidence["loss"]) == (("extra",), pytest.approx(expected))


@pytest.mark.parametrize("layer, wrong", [(Apply(F.dropout), True), (nn.Dropout(), False)])
def test_dropout_that_stays_on_is_seen_in_the_run_s_own_evaluation(tmp_path, layer, wrong):
    model = mlp(layer)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gv.watch(model, optimizer, tmp_path, check=True, diagnose=False):
        with torch.no_grad():
            classify(model.eval(), points())
        classify(model.train(), points()).backward()
        optimizer.step()
    found = gv.diagnose(tmp_path).problems
    assert [(f.kind, f.where[0]) for f in found] == [("wrong_mode", "1")] * wrong
