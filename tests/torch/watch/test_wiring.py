"""Wiring mistakes that an ordinary watched run shows, and loops without an optimizer."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gradvitals as gv

pytestmark = pytest.mark.filterwarnings("error::gradvitals.VitalsWarning")
_DIGITS = load_digits()
X, Y = torch.tensor(_DIGITS.data / 16).float(), torch.tensor(_DIGITS.target)
BACKWARD = torch.autograd.backward


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    assert torch.autograd.backward is BACKWARD


def mlp(outputs=10, *extra):
    return nn.Sequential(nn.Linear(64, 16), *extra, nn.ReLU(), nn.Linear(16, outputs))


def digits():
    rows = torch.randint(len(X), (32,))
    return X[rows], Y[rows]


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def found(folder, model, loss=classify, batch=digits, steps=8, after=None, **options):
    optimizer = torch.optim.Adam(model.parameters())
    with gv.watch(model, optimizer, folder, diagnose=False, **options) as monitor:
        for step in range(steps):
            optimizer.zero_grad()
            (value := loss(model, batch())).backward()
            optimizer.step()
            monitor.log({"loss": value})
            if after:
                after(step, monitor)
    return {finding.kind: finding for finding in gv.diagnose(folder).problems}


class Transformer(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal, self.tokens, self.positions = (
            causal,
            nn.Embedding(40, 16),
            nn.Embedding(16, 16),
        )
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 40)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)[:, 0])


def text(padded=False):
    ids = torch.randint(1, 40, (8, 16))
    return ids * (torch.arange(16) < torch.arange(9, 17)[:, None]) if padded else ids


def predict(by, **options):
    def loss(model, ids):
        logits = model(ids[:, :14])
        return F.cross_entropy(logits.transpose(1, 2), ids[:, by : by + 14], **options)

    return loss


def by_hand(model, ids):
    logits = model(ids)
    return (logits.logsumexp(-1) - logits.gather(-1, ids[..., None])[..., 0]).mean()


@pytest.mark.parametrize(
    "causal, loss, expected",
    [
        (True, predict(1), []),
        (True, predict(0), ["labels_misaligned"]),
        (True, predict(2), ["labels_misaligned"]),
        (True, by_hand, ["labels_misaligned"]),
        (False, predict(1), ["future_leak"]),
        (False, predict(0), []),
    ],
)
def test_targets_are_compared_with_the_tokens(tmp_path, causal, loss, expected):
    assert list(found(tmp_path, Transformer(causal), loss, text, steps=3)) == expected


@pytest.mark.parametrize("ignored", [0, -100])
def test_counted_padding(tmp_path, ignored):
    loss = predict(1, ignore_index=ignored)
    problems = found(tmp_path, Transformer(), loss, lambda: text(padded=True), steps=3)
    assert list(problems) == ["padding_counted"] * bool(ignored)


def test_check_runs_the_experiments_and_changes_nothing(tmp_path):
    models = [Transformer(causal=False)]
    models.append(copy.deepcopy(models[0]))
    for model, check in zip(models, (False, True), strict=True):
        torch.manual_seed(1)
        problems = found(tmp_path / str(check), model, predict(1), text, steps=3, check=check)
        assert problems["future_leak"].severity == ("error" if check else "warning")
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    assert "examples_mixed" in gv.diagnose(tmp_path / "True").passed
    assert "gradvitals.check have not run" in str(gv.diagnose(tmp_path / "False").coverage())


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "loss, wrong",
    [
        (F.mse_loss, True),
        (lambda p, y: (y - p).abs().mean(), True),
        (lambda p, y: -(p.sigmoid().log() * y).mean(), True),
        (lambda p, y: F.mse_loss(p[:, 0], y), False),
        (lambda p, y: F.softplus((p.T - p) * (y[:, None] - y).sign()).mean(), False),
        (lambda p, y: -(p[:, 0] - (p[:, 0].exp() * (y >= y[:, None])).sum(1).log()).mean(), False),
    ],
    ids=["mse", "l1", "likelihood", "right", "ranking", "cox"],
)
def test_a_broadcast_loss(tmp_path, loss, wrong):
    problems = found(tmp_path, mlp(1), lambda m, b: loss(m(b[0]), b[1].float()), steps=2)
    assert list(problems) == ["loss_broadcast"] * wrong


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_over_the_batch(tmp_path, axis):
    problems = found(tmp_path, mlp(), lambda m, b: F.nll_loss(m(b[0]).log_softmax(axis), b[1]))
    assert list(problems) == ["examples_mixed"] * (axis == 0)


def test_a_rule_of_dashes_in_text_is_no_padding(tmp_path):
    def ruled():
        ids = text()
        ids[0, 4:] = 20
        return ids

    assert not found(tmp_path, Transformer(), predict(1), ruled, steps=3)


class Listed(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.hidden, self.head = container([nn.Linear(64, 16)]), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.hidden[0](x).relu())


def test_layers_in_a_plain_list_but_not_another_model(tmp_path):
    problems = found(tmp_path / "a", Listed(list), steps=3)
    assert [(f.kind, f.where) for f in problems.values()] == [
        ("unregistered_parameter", ("hidden",))
    ]
    before, after = nn.Linear(64, 64), nn.Linear(10, 10)
    loss = lambda model, b: F.cross_entropy(after(model(before(b[0]))), b[1])  # noqa: E731
    assert not found(tmp_path / "b", Listed(nn.ModuleList), loss, steps=3)


@pytest.mark.parametrize("forgets", ["", "train", "eval"])
def test_the_mode_around_an_evaluation(tmp_path, forgets):
    model = mlp(10, nn.Dropout(0.2))

    def evaluate(step, monitor):
        if step == 5:
            model.train(forgets == "eval")
            with torch.no_grad():
                monitor.log({"val_loss": classify(model, digits())})
            model.train(forgets != "train")

    problems = found(tmp_path, model, steps=9, after=evaluate)
    assert [(f.kind, f.where, f.step) for f in problems.values()] == [
        ("wrong_mode", ("1",), 6)
    ] * bool(forgets)


class Unsharded(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def test_repeated_batches(tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 32)
    first = next(iter(loader))
    for name, batch in {"anew": lambda: next(iter(loader)), "kept": lambda: first}.items():
        assert "of 1,797" in found(tmp_path / name, mlp(), batch=batch)["repeated_batch"].message
    loader = DataLoader(Unsharded(), 32, num_workers=2)
    workers, _other_child = iter(loader), iter(DataLoader(Unsharded(), num_workers=1))
    assert (
        "worker" in found(tmp_path / "w", mlp(), batch=workers.__next__)["repeated_batch"].message
    )
    assert not found(tmp_path / "full", mlp(), batch=lambda: (X.clone(), Y))


def test_micro_batches_that_come_again_on_each_step(tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 32)

    def accumulated(model, batches):
        (classify(model, next(batches)) / 2).backward()
        return classify(model, next(batches)) / 2

    def two_terms(model, batches):
        return classify(model, next(batches)) + classify(model, next(batches))

    again = found(tmp_path / "again", mlp(), accumulated, lambda: iter(loader))
    assert "same 64 examples, of 1,797" in again["repeated_batch"].message
    assert not found(tmp_path / "terms", mlp(), two_terms, lambda: iter(loader))
    epochs = itertools.cycle(itertools.islice(loader, 3))
    assert not found(tmp_path / "epochs", mlp(), accumulated, lambda: epochs)


def test_the_graph_gives_parallel_branches_and_the_loss(tmp_path):
    class ActorCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = mlp(), mlp(1)

        def forward(self, x):
            return self.actor(x).softmax(-1) + 0 * self.critic(x)

    found(tmp_path, ActorCritic(), steps=1)
    model = gv.load(tmp_path).model
    assert model["follows"] == {
        **{f"{net}.0": [] for net in ("actor", "critic")},
        **{f"{net}.2": [f"{net}.0"] for net in ("actor", "critic")},
    }
    expected = {"function": "cross_entropy", "reduction": "mean", "classes": 10}
    assert model["losses"] == [expected]


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_updates_by_hand_are_recorded_as_an_optimizers_are(tmp_path, through_data, bare):
    def train(folder, with_optimizer):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1) if with_optimizer else None
        watched = dict(model.named_parameters()) if bare and not with_optimizer else model
        with gv.watch(watched, optimizer, folder) as monitor:
            for _ in range(4):
                losses = [classify(model, digits()) for _ in range(2)]
                for loss in losses:
                    loss.backward()
                if optimizer:
                    optimizer.step()
                    optimizer.zero_grad()
                for p in () if optimizer else model.parameters():
                    with torch.no_grad():
                        (p.data if through_data else p).add_(p.grad, alpha=-0.1)
                    p.grad.data.zero_()
                monitor.log({"loss": sum(losses)})
        return gv.load(folder)

    manual, reference = train(tmp_path / "a", False), train(tmp_path / "b", True)
    for key in ("loss", "grad/norm", "update/0.weight/norm", "param/2.bias/mean"):
        assert manual.series(key).steps.tolist() == [0, 1, 2, 3]
        assert manual.series(key).values.tolist() == reference.series(key).values.tolist()


@pytest.mark.parametrize("added", [False, True])
def test_a_term_that_is_added_as_a_float(tmp_path, added):
    def loss(model, batch):
        logits = model(batch[0])
        size = logits.square().mean().item()
        return F.cross_entropy(logits, batch[1]) + (size if added else 0.5)

    problems = found(tmp_path, mlp(), loss, steps=2, check=True)
    assert list(problems) == ["no_gradient"] * added


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_tagger_with_flattened_labels_and_no_batch_first(tmp_path, batch_first):
    encoder = nn.TransformerEncoderLayer(8, 1, 8, 0.0, batch_first=batch_first)
    model = nn.Sequential(nn.Embedding(4, 8), encoder, nn.Linear(8, 2))

    def sessions():
        return torch.randint(4, (12, 5)), torch.randint(2, (60,))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1])

    found(tmp_path, model, loss, sessions, steps=2, check=True)
    mixed = [f.checked for f in gv.diagnose(tmp_path) if f.kind == "examples_mixed"]
    assert mixed == [True] * (not batch_first)
