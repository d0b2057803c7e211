"""`check` on PyTorch models: each mistake is named, and its correct twin passes."""

import copy
import math
import random
import types

import numpy as np
import pytest

import gradvitals as gv

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
WORDS, WIDTH = 40, 16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kinds(model, batch, loss, *args, **options):
    return [f.kind for f in gv.check(model, batch, loss, *args, show=False, **options).problems]


class Attention(nn.Module):
    def __init__(self, sees):
        super().__init__()
        self.qkv, self.out, self.sees = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), sees

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.sees)
        scores = (q @ k.mT / 4).masked_fill(~(allowed & mask), -1e9)
        return self.out(scores.softmax(-1) @ v)


class GPT(nn.Module):
    def __init__(self, sees=0):
        super().__init__()
        self.embed, self.attention = nn.Embedding(WORDS, WIDTH), Attention(sees)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, mask=True):
        x = self.embed(tokens)
        return self.head(self.drop(x + self.attention(x, mask)))


def tokens(lengths=None):
    ids = torch.randint(1, WORDS, (4, 13))
    return ids if lengths is None else ids * (torch.arange(13) < torch.tensor(lengths)[:, None])


def next_token(model, ids, shift=1, ignored=-100):
    logits = model(ids[:, : 13 - max(shift, 1)])
    return F.cross_entropy(logits.mT, ids[:, shift:][:, : logits.shape[1]], ignore_index=ignored)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def points():
    return torch.randn(8, 5), torch.randint(3, (8,))


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, 3))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_correct_model_passes_and_says_what_was_checked(capsys):
    found = gv.check(GPT(), tokens(), loss=next_token)
    assert found.healthy
    assert {"future_leak", "labels_misaligned", "examples_mixed", "wrong_mode"} <= set(found.passed)
    shown = capsys.readouterr().out
    assert "Passed: " in shown and "Not checked (not_updated): no optimizer" in shown


@pytest.mark.parametrize("sees", [1, 99])
@pytest.mark.parametrize("zero_head", [False, True])
def test_a_future_leak_is_found_in_its_layer(sees, zero_head):
    model = GPT(sees)
    model.head.weight.data *= not zero_head
    (found,) = gv.check(model, tokens(), next_token).problems
    assert (found.kind, found.where) == ("future_leak", ("attention",))


@pytest.mark.parametrize("separate", [False, True])
def test_packed_sequences(separate):
    positions = torch.cat([torch.arange(5), torch.arange(7)]).expand(4, 12)

    def loss(model, batch):
        documents = (batch["positions"] == 0).cumsum(1)
        mask = documents[:, None] == documents[..., None] if separate else True
        return F.cross_entropy(model(batch["ids"][:, :-1], mask).mT, batch["ids"][:, 1:])

    batch = {"ids": tokens(), "positions": positions}
    assert kinds(GPT(), batch, loss) == ([] if separate else ["future_leak"])


@pytest.mark.parametrize("shift", [0, 2])
def test_misaligned_labels_name_the_line_of_the_loss(shift):
    (found,) = gv.check(GPT(), tokens(), lambda m, ids: next_token(m, ids, shift)).problems
    assert (found.kind, found.evidence["shift"]) == ("labels_misaligned", shift)
    assert "F.cross_entropy(logits.mT" in found.where[0]


def test_targets_are_seen_in_a_hand_written_loss_and_an_autoencoder_passes():
    def loss(model, ids):
        return -model(ids).log_softmax(-1).gather(-1, ids[..., None]).mean()

    assert kinds(GPT(), tokens(), loss) == ["labels_misaligned"]
    assert kinds(GPT(99), tokens(), loss) == []


def test_padding_in_the_loss_and_unequal_halves():
    ids = tokens([13, 12, 5, 4])
    assert kinds(GPT(), ids, next_token) == ["padding_counted"]

    def loss(model, ids):
        return next_token(model, ids, ignored=0)

    assert kinds(GPT(), ids, loss) == []
    (found,) = gv.check(GPT(), ids, loss, accumulation=2).problems
    assert found.kind == "accumulation_mismatch"
    assert found.evidence["first_weight"] == pytest.approx(7 / 30, rel=1e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_padding_that_attention_sees(masked):
    def loss(model, batch):
        ids, labels = batch
        logits = model(ids, (ids != 0)[:, None] if masked else True)[:, 0]
        return F.cross_entropy(logits, labels), logits

    batch = tokens([13, 9, 5, 4]), torch.arange(4)
    assert kinds(GPT(99), batch, loss) == ([] if masked else ["padding_leak"])


@pytest.mark.parametrize(
    "mix", [lambda x: x.softmax(0), lambda x: x - x.mean(0), lambda x: x.T.reshape(x.shape)]
)
def test_mixed_examples(mix):
    found = gv.check(mlp(nn.BatchNorm1d(WIDTH), Apply(mix)), points(), classify).problems[0]
    assert (found.kind, found.where) == ("examples_mixed", ("2",))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_missing_batch_first(batch_first):
    parts = nn.LSTM(5, WIDTH, batch_first=batch_first), Apply(lambda out: out[0][:, -1])
    model, batch = nn.Sequential(*parts, nn.Linear(WIDTH, 3)), (torch.randn(8, 6, 5), points()[1])
    assert kinds(model, batch, classify) == ([] if batch_first else ["examples_mixed"])


def test_a_language_model_with_its_positions_first_passes():
    parts = (
        nn.Embedding(WORDS, WIDTH),
        nn.GRU(WIDTH, WORDS),
        Apply(lambda out: out[0].flatten(0, 1)),
    )
    ids = tokens().T
    found = gv.check(nn.Sequential(*parts), (ids[:-1], ids[1:].flatten()), classify)
    assert found.healthy and {"future_leak", "examples_mixed"} <= set(found.passed)


def test_a_softmax_over_the_examples_in_the_loss():
    def loss(model, batch):
        return F.nll_loss(model(batch[0]).log_softmax(0), batch[1])

    assert kinds(mlp(), points(), loss) == ["examples_mixed"]


def test_couplings_that_are_meant_pass():
    def contrastive(model, batch):
        return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(8))

    def mixup(model, batch):
        return classify(model, (0.7 * batch[0] + 0.3 * batch[0].roll(1, 0), batch[1]))

    def ranking(model, batch):
        scores, labels = model(batch[0])[:, 0], batch[1].float()
        return F.softplus((scores[:, None] - scores) * (labels - labels[:, None])).mean()

    assert kinds(mlp(nn.BatchNorm1d(WIDTH)), points(), classify) == []
    assert kinds(mlp(), (torch.randn(8, 5), torch.randn(8, 5)), contrastive) == []
    assert kinds(mlp(), points(), mixup) == kinds(mlp(), points(), ranking) == []
    adjacency = torch.rand(8, 8).round()
    assert kinds(mlp(Apply(lambda x: adjacency @ x)), points(), classify) == []


@pytest.mark.parametrize("error", [F.mse_loss, lambda a, b: (a - b).abs().mean()])
def test_a_broadcast_loss(error):
    model, batch = nn.Linear(5, 1), (torch.randn(8, 5), torch.randn(8))
    assert kinds(model, batch, lambda m, b: error(m(b[0]), b[1])) == ["loss_broadcast"]
    assert kinds(model, batch, lambda m, b: error(m(b[0])[:, 0], b[1])) == []


def lora(both_zero):
    model = mlp(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))
    model[2].weight.data.zero_()
    model[1].weight.data *= not both_zero
    return model


def large_head():
    model = mlp()
    model[-1].weight.data *= 100
    return model


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: mlp(nn.Dropout()).eval(), "wrong_mode"),
        (lambda: mlp(Apply(F.dropout)), "wrong_mode"),
        (lambda: mlp(Apply(lambda x: x * (torch.rand_like(x) > 0.1))), "wrong_mode"),
        (lambda: mlp(nn.BatchNorm1d(WIDTH, track_running_stats=False)), "wrong_mode"),
        (lambda: mlp(Apply(nn.Linear(WIDTH, WIDTH).forward)), "unregistered_parameter"),
        (lambda: mlp(Apply(torch.zeros_like)), "input_ignored"),
        (lambda: mlp(Apply(torch.Tensor.detach)), "no_gradient"),
        (lambda: mlp(Apply(torch.sqrt)), "nonfinite"),
        (lambda: nn.Sequential(mlp(), nn.Softmax(-1)), "double_softmax"),
        (large_head, "initial_loss"),
        (lambda: lora(both_zero=True), "no_gradient"),
        (lambda: lora(both_zero=False), None),
    ],
)
def test_mistakes_of_a_classifier(make, expected):
    assert kinds(make(), points(), classify)[:1] == ([expected] if expected else [])


class Experts(nn.Module):
    """Each of two experts takes at most ten tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(1)
        sent = F.one_hot(chosen.flatten(), 2)
        sent = (sent * (sent.cumsum(0) <= 10)).view(*x.shape[:2], 2, 1)
        return x + gates * (sent * self.experts(x).unflatten(-1, (2, WIDTH))).sum(2)


@pytest.mark.parametrize("sees", [0, 1])
def test_full_experts_neither_raise_an_alarm_nor_hide_a_leak(sees):
    model = GPT(sees)
    model.drop = Experts()
    found = gv.check(model, tokens(), next_token, show=False)
    assert "examples_mixed" in found.passed
    assert [f.kind for f in found.problems] == ["future_leak"] * sees


@pytest.mark.parametrize("left", [2, 1])
def test_a_convolution_with_its_channels_first(left):
    pad = Apply(lambda x: F.pad(x.mT, (left, 2 - left)))
    model, ids = nn.Sequential(nn.Embedding(WORDS, 8), pad, nn.Conv1d(8, WORDS, 3)), tokens()
    assert kinds(model, (ids[:, :-1], ids[:, 1:]), classify) == ["future_leak"] * (left == 1)


def test_a_model_that_shifts_its_own_embeddings_passes():
    shift = Apply(lambda x: F.pad(x, (0, 0, 1, -1)))
    model = nn.Sequential(nn.Embedding(WORDS, 8), shift, nn.Linear(8, WORDS))
    assert kinds(model, tokens(), lambda m, ids: F.cross_entropy(m(ids).mT, ids)) == []


@pytest.mark.parametrize(("pool", "expected"), [(torch.sum, []), (torch.mean, ["padding_leak"])])
def test_padding_of_zero_vectors_leaks_only_through_its_length(pool, expected):
    parts = nn.Embedding(WORDS, 8, padding_idx=0), Apply(lambda x: pool(x, 1)), nn.Linear(8, 4)
    batch = tokens([13, 9, 5, 4]), torch.arange(4)
    assert kinds(nn.Sequential(*parts), batch, classify, pretrained=True) == expected


def test_a_z_loss_does_not_count_the_padding():
    def loss(model, ids):
        logits = model(ids[:, :-1])
        penalty = 1e-4 * logits.logsumexp(-1).square().mean()
        return F.cross_entropy(logits.mT, ids[:, 1:], ignore_index=0) + penalty

    assert kinds(GPT(), tokens([13, 12, 5, 4]), loss) == []


def test_modes_that_are_meant_pass():
    assert kinds(mlp(nn.Dropout()).eval(), points(), lambda m, b: classify(m.train(), b)) == []
    probe = nn.Sequential(mlp(nn.Dropout()).requires_grad_(False), nn.Linear(3, 3)).eval()
    assert kinds(probe, points(), classify) == []
    forgotten = nn.Sequential(mlp(nn.Dropout()).eval(), nn.Linear(3, 3))
    assert kinds(forgotten, points(), classify) == ["wrong_mode"]


def test_a_batch_may_be_any_object_and_the_loss_gets_the_wrapped_model():
    def loss(model, batch):
        return classify(model.module, (torch.from_numpy(batch.x), batch.y))

    (x, y), model = points(), nn.DataParallel(mlp(Apply(lambda x: x.softmax(0))))
    assert kinds(model, types.SimpleNamespace(x=x.numpy(), y=y), loss) == ["examples_mixed"]


def test_raw_inputs_and_parameters_outside_the_optimizer():
    model, (x, y) = mlp(), points()
    assert kinds(model, (255 * x, y), classify) == ["unscaled_input"]
    assert kinds(model, (255 * x, y), lambda m, b: classify(m, (b[0] / 255, b[1]))) == []
    (found,) = gv.check(model, (x, y), classify, torch.optim.SGD(model[0].parameters())).problems
    assert (found.kind, found.where) == ("not_updated", ("2",))


def test_overfitting_a_copy():
    x, y = points()
    for inputs, fitted in ((x, True), (x[:1].expand(8, 5), False)):
        found = gv.check(mlp(), (inputs, y), classify, overfit=500)
        (note,) = (f for f in found if f.kind == "loss_not_decreasing")
        assert (note.evidence["fitted"], note.severity == "info") == (fitted, fitted)
    assert note.evidence["lowest_loss"] <= math.log(3)


def test_nothing_is_changed():
    model, batch = mlp(nn.BatchNorm1d(WIDTH), nn.Dropout()), points()
    teacher, optimizer = mlp(nn.BatchNorm1d(WIDTH)), torch.optim.Adam(model.parameters())
    generator = torch.Generator()

    def loss(model, batch):
        noise = random.random() + np.random.rand() + torch.rand((), generator=generator)
        return classify(model, batch) + classify(teacher, batch) + noise

    loss(model, batch).backward()
    optimizer.step()

    def state():
        grads = [p.grad for p in (*model.parameters(), *teacher.parameters())]
        modes = [module.training for module in model.modules()]
        held = model.state_dict(), optimizer.state_dict()["state"], grads, modes, batch
        streams = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        return copy.deepcopy([*held, teacher.state_dict(), *streams, generator.get_state()])

    before, parameters = state(), list(model.parameters())
    assert gv.check(model, batch, loss, optimizer, overfit=5).passed
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_an_error_in_the_loss_is_the_user_s_own():
    with pytest.raises(TypeError, match=r"array of shape \(8, 3\)"):
        gv.check(mlp(), points(), lambda model, batch: model(batch[0]))
    with pytest.raises(ZeroDivisionError):
        gv.check(mlp(), points(), lambda model, batch: 1 / 0)


class Summary(nn.Module):
    """Classifies a text from a first position of its own."""

    def __init__(self, batch_first, inverted):
        super().__init__()
        self.embed, self.head, self.inverted = nn.Embedding(30, 8), nn.Linear(8, 3), inverted
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first)
        self.first = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, ids):
        x = torch.cat([self.first.expand(len(ids), 1, 8), self.embed(ids)], 1)
        hidden = F.pad((ids == 0) != self.inverted, (1, 0))
        mask = hidden if self.encoder.self_attn.batch_first else None
        return self.head(self.encoder(x, src_key_padding_mask=mask)[:, 0])


@pytest.mark.parametrize(
    ("batch_first", "inverted", "expected"),
    [(True, False, []), (False, False, ["examples_mixed"]), (True, True, ["padding_leak"])],
)
def test_why_a_model_reads_nothing_of_its_text(batch_first, inverted, expected):
    ids = torch.randint(1, 30, (6, 12)) * (torch.arange(12) < torch.arange(3, 9)[:, None])
    found = gv.check(Summary(batch_first, inverted), (ids, torch.arange(6) % 3), classify)
    assert [finding.kind for finding in found.problems[:1]] == expected


def test_a_summary_token_that_attends_along_the_batch_of_a_series():
    summary = Apply(lambda x: torch.cat([torch.ones_like(x[:, :1]), x], 1))
    layers = nn.TransformerEncoderLayer(8, 2, 8, 0.0), Apply(lambda x: x[:, 0]), nn.Linear(8, 3)
    batch = torch.randn(6, 5, 8), torch.arange(6) % 3
    assert kinds(nn.Sequential(summary, *layers), batch, classify)[0] == "examples_mixed"


@pytest.mark.parametrize("made_with, expected", [(0.1, []), (0.0, ["not_updated"])])
def test_a_warm_up_by_hand_may_begin_at_zero(made_with, expected):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), made_with)
    optimizer.param_groups[0]["lr"] = 0.0
    assert [f.kind for f in gv.check(model, points(), classify, optimizer).problems] == expected


def test_an_einsum_of_one_array_is_no_product():
    model = mlp(Apply(lambda x: torch.einsum("bd->bd", x)))
    assert gv.check(model, points(), classify).healthy


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    "pick",
    [
        lambda logs, y: F.nll_loss(logs.flatten(0, 1), y.flatten()),
        lambda logs, y: F.nll_loss(logs.transpose(1, 2), y),
        lambda logs, y: -logs.gather(2, y[..., None]).mean(),
        lambda logs, y: -(logs * F.one_hot(y, 11)).sum(-1).mean(),
    ],
)
def test_a_tagger_s_log_softmax_along_the_positions(pick, axis):
    model = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 11))
    batch = torch.randint(20, (8, 6)), torch.randint(11, (8, 6))
    found = gv.check(model, batch, lambda m, b: pick(m(b[0]).log_softmax(axis), b[1]))
    assert [f.kind for f in found.problems] == ["wrong_axis"] * (axis == 1)


def test_actions_that_decide_only_the_gradient_are_not_ignored():
    class Policy(nn.Linear):
        def forward(self, x, actions):
            return super().forward(x).log_softmax(1)

    def loss(model, batch):
        logs = model(*batch).gather(1, batch[1][:, None])[:, 0]
        return -((logs - logs.detach()).exp() * torch.linspace(-1, 1, 8)).mean()

    assert "input_ignored" in gv.check(Policy(5, 3), points(), loss).passed
