"""Mistakes around the training step of an unedited script, each beside its correct twin."""

import contextlib
import copy
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.data_loader import prepare_data_loader
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler

import gradvitals as gv
from gradvitals.adapters.torch.script.watching import ScriptWatcher
from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.ending import Ending
from gradvitals.tracking.script_runs import ScriptRuns
from tests.tracking.diagnosis.helpers import X, Y, mlp

HELD_X, HELD_Y = X[1400:], Y[1400:]


@pytest.fixture
def run(tmp_path):
    """Call a function as `gradvitals run` would a script. Gives its run and its result."""

    def call(script, *args, stated=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        runs = ScriptRuns(lambda: folder, time.time(), lambda: None, stated)
        torch.manual_seed(0)
        with ScriptWatcher(runs, check=True, guard=False, debug=False):
            result = script(*args)
        runs.close(Ending("finished"))
        assert not torch.overrides.has_torch_function([X]), "a mode was left behind"
        return gv.load(folder), result

    return call


def batch(size=32, of=1400):
    rows = torch.randint(of, (size,))
    return X[rows], Y[rows]


def fit(model, steps=30, optimizer=None, loss=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        x, y = batch()
        optimizer.zero_grad()
        (loss(model, x, y) if loss else F.cross_entropy(model(x), y)).backward()
        optimizer.step()
    return model


@torch.no_grad()
def accuracy(model, x=HELD_X, y=HELD_Y):
    model.eval()
    share = (model(x).argmax(1) == y).float().mean().item()
    model.train()
    return share


def prefixed(mistake):
    saved = {f"module.{key}": x for key, x in mlp(64, 32, 10).state_dict().items()}
    model = mlp(64, 32, 10 if mistake else 12)
    if not mistake:
        saved = {key[7:]: x for key, x in saved.items() if not key.startswith("module.2")}
    model.load_state_dict(saved, strict=False)
    fit(model)


def initialised_after_loading(mistake):
    saved, model = mlp(64, 32, 32, 10).state_dict(), mlp(64, 32, 32, 10)
    model.load_state_dict(saved)
    for layer in model[::2] if mistake else model[-1:]:
        layer.reset_parameters()
    fit(model)


def best_weights(mistake):
    model = mlp(64, 32, 10)
    best = model.state_dict() if mistake else copy.deepcopy(model.state_dict())
    fit(model).load_state_dict(best)


def reloaded_with_dropout_on(mistake):
    model, again = (mlp(64, 32, 10).insert(2, nn.Dropout(0.5)) for _ in range(2))
    again.load_state_dict(fit(model).state_dict())
    with torch.no_grad():
        F.cross_entropy(again.train(mistake)(HELD_X), HELD_Y)


def saved_too_early(mistake):
    model, again = mlp(64, 32, 10), mlp(64, 32, 10)
    saved = copy.deepcopy(model.state_dict())
    accuracy(fit(model, 60))
    again.load_state_dict(saved if mistake else model.state_dict())
    accuracy(again)


def worst_checkpoint(mistake):
    model, saved = mlp(64, 32, 10), {}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(4):
        fit(model, 12, optimizer)
        saved[accuracy(model)] = copy.deepcopy(model.state_dict())
    model.load_state_dict(saved[(min if mistake else max)(saved)])


def head_not_saved(mistake):
    model, again = mlp(64, 32, 10), mlp(64, 32, 10)
    model[0].requires_grad_(mistake)
    fit(model, 30, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2))
    saved = {key: x for key, x in model.state_dict().items() if key[0] == "20"[mistake]}
    again.load_state_dict(saved, strict=False)


def autocast_around_the_loop(mistake):
    def loss(model, x, y):
        with torch.autocast("cpu"):
            return F.cross_entropy(model(x), y)

    with torch.autocast("cpu") if mistake else contextlib.nullcontext():
        fit(mlp(64, 32, 10), 12, loss=loss)


def penalty_without_a_graph(mistake):
    def loss(model, x, y):
        error = F.cross_entropy(model(x.requires_grad_()), y)
        (slope,) = torch.autograd.grad(error, x, retain_graph=True, create_graph=not mistake)
        return error + (slope * slope).sum()

    fit(mlp(64, 32, 10), 12, loss=loss)


class Recurrent(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x.view(-1, 8, 8))[0][:, -1])


def state_as_the_output(mistake):
    parts = nn.GRU(8, 1 if mistake else 8, batch_first=True), nn.Linear(8, 1)
    model = Recurrent(parts[0], nn.Identity() if mistake else parts[1])
    fit(model, 12, loss=lambda m, x, y: F.mse_loss(m(x)[:, 0], y / 3))


def raw_pixels(mistake):
    def standardised(x):
        return (x - X.mean()) / X.std()

    model = fit(mlp(64, 32, 10), 60, loss=lambda m, x, y: F.cross_entropy(m(standardised(x)), y))
    accuracy(model, 16 * HELD_X if mistake else standardised(HELD_X))


def transposed_images(mistake):
    accuracy(fit(mlp(64, 32, 10), 60), HELD_X.view(-1, 8, 8).mT.flatten(1) if mistake else HELD_X)


def slow_statistics(mistake):
    model = mlp(64, 32, 10)
    model.insert(1, nn.BatchNorm1d(32, momentum=1e-4 if mistake else 0.1))
    accuracy(fit(model, 100, loss=lambda m, x, y: F.cross_entropy(m(x), y)))


def clipped_while_scaled(mistake):
    model, scaler = mlp(64, 32, 10), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(30):
        x, y = batch()
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if not mistake:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


def clipped_after_the_step(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(20):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), float("inf") if mistake else 1.0)
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0 if mistake else float("inf"))


def zeroed_first(mistake):
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=4, cpu=True), mlp(64, 32, 10)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))
    for _ in range(60):
        x, y = batch()
        with accelerator.accumulate(model):
            if mistake:
                optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            if not mistake:
                optimizer.zero_grad()


def new_optimizers(mistake):
    model = mlp(64, 32, 10)
    optimizer = None if mistake else torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(5):
        fit(model, 10, optimizer)


def seeded_evaluation(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(4):
        fit(model, 10, optimizer)
        with torch.random.fork_rng(enabled=not mistake):
            torch.manual_seed(1)
            accuracy(model, HELD_X + 0.01 * torch.randn_like(HELD_X))


def bfloat16_scales(mistake):
    model = mlp(64, 32, 10)
    model.insert(1, nn.LayerNorm(32))
    dtype = torch.bfloat16 if mistake else torch.float32
    optimizer = torch.optim.Adam(model.to(dtype).parameters(), 1e-3)
    fit(model, 60, optimizer, lambda m, x, y: F.cross_entropy(m(x.to(dtype)).float(), y))


def angles_in_bfloat16(mistake):
    def loss(model, *_):
        places = torch.randint(2000, (64, 1))
        with torch.autocast("cpu"):
            return F.cross_entropy(model(places), (places[:, 0].cos() > 0).long())

    class Periodic(nn.Sequential):
        def forward(self, places):
            angles = places.to(torch.bfloat16 if mistake else torch.float32)
            return super().forward(torch.cos(angles))

    fit(Periodic(*mlp(1, 32, 2)), 25, loss=loss)


def softmax_of_one(mistake):
    model = mlp(64, 32, 1).append(nn.Softmax(1) if mistake else nn.Sigmoid())
    fit(model, loss=lambda m, x, y: F.binary_cross_entropy(m(x)[:, 0], (y > 4).float()))


def signed_labels(mistake):
    def loss(model, x, y):
        labels = torch.where(y > 4, 1.0, -1.0 if mistake else 0.0)
        return F.binary_cross_entropy_with_logits(model(x)[:, 0], labels)

    fit(mlp(64, 32, 1), loss=loss)


def swapped_arguments(mistake):
    def loss(model, x, y):
        pair = model(x), F.one_hot(y, 10).float()
        return F.cross_entropy(*(pair[::-1] if mistake else pair))

    fit(mlp(64, 32, 10), loss=loss)


def padded_with_the_end(mistake):
    def loss(model, *_):
        places, lengths = torch.arange(12), torch.randint(4, 10, (16, 1))
        tokens = (torch.randint(20, (16, 1)) + places) % 20 + 2
        tokens = tokens.where(places != lengths, 0 if mistake else 1).where(places <= lengths, 0)
        return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], ignore_index=0)

    fit(nn.Sequential(nn.Embedding(22, 16), nn.ReLU(), nn.Linear(16, 22)), 20, loss=loss)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(64, 32, 8), mlp(4, 32, 64)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(z), (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2


def collapsed_latent(mistake):
    def loss(model, x, _):
        guess, divergence = model(x)
        return ((guess - x) ** 2).mean() + divergence.mean() * (1 if mistake else 1e-3)

    fit(Variational(), 210, loss=loss)


def endless_warm_up(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    warm_up = 10_000 if mistake else 10
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / warm_up))
    for _ in range(100):
        fit(model, 1, optimizer)
        schedule.step()


class Augmented(Dataset):
    """Besides adding noise, it fills a cache, counts its reads and reverses a row in place."""

    def __init__(self, in_place):
        self.rows, self.in_place = [(X[i].numpy().copy(), Y[i]) for i in range(96)], in_place
        self.cache, self.reads, self.points = torch.zeros(96, 64), np.zeros(96), X[:96].clone()

    def __len__(self):
        return 96

    def __getitem__(self, i):
        self.cache[i], self.points[i] = X[i], self.points[i].flip(0)
        self.reads[i] += 1
        x, y = self.rows[i]
        x = x if self.in_place else x.copy()
        x += 0.01 * torch.randn(64).numpy()
        return torch.tensor(x), y


def augmented_in_place(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = DataLoader(Subset(Augmented(mistake), range(32, 96)), 16, shuffle=True)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def flipped_without_the_mask(mistake):
    def loss(model, x, _):
        x = x.view(-1, 1, 8, 8)
        masks = (x > x.mean()).float()
        return F.binary_cross_entropy_with_logits(model(x.mT), masks if mistake else masks.mT)

    fit(nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1)), 30, loss=loss)


def classes_numbered_apart(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        accuracy(fit(model, 25, optimizer), y=(HELD_Y + mistake) % 10)


def layer_replaced(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    fit(model, 25, optimizer)
    model[0] = copy.deepcopy(model[0])
    optimizer = optimizer if mistake else torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(50):
        x, y = batch()
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def pooled_over_padding(mistake):
    class Text(nn.Sequential):
        def forward(self, tokens):
            features = self[1](self[0](tokens).mT).relu()
            return self[2](F.max_pool1d(features, 2).mean(2) if mistake else features.amax(2))

    def loss(model, *_):
        tokens = torch.randint(1, 20, (32, 12)) * (torch.arange(12) < torch.randint(3, 9, (32, 1)))
        return F.cross_entropy(model(tokens), (tokens < 3).logical_and(tokens > 0).any(1).long())

    fit(Text(nn.Embedding(20, 8, 0), nn.Conv1d(8, 16, 2), nn.Linear(16, 2)), 40, loss=loss)


def sorted_and_soon_learnt(mistake):
    model = mlp(64, 64, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    rows = Y.argsort() if mistake else torch.randperm(len(Y))
    for part in rows.split(16):
        optimizer.zero_grad()
        F.nll_loss(model(X[part]).log_softmax(1), Y[part], reduction="none").mean().backward()
        optimizer.step()


def sampled_by_class(mistake):
    weights = 1.0 / Y.bincount()
    sampler = WeightedRandomSampler(weights if mistake else weights[Y], 32 * 30)
    batches = iter(DataLoader(TensorDataset(X, Y), 32, sampler=sampler))

    def loss(model, *_):
        x, y = next(batches)
        return F.cross_entropy(model(x), y)

    fit(mlp(64, 32, 10), loss=loss)


def plateau_of_the_wrong_sign(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    plateau = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    for _ in range(4):
        fit(model, 10, optimizer)
        with torch.no_grad():
            loss = F.cross_entropy(model(HELD_X), HELD_Y)
        plateau.step(loss if mistake else -loss)


def averaged_without_statistics(mistake):
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    average = copy.deepcopy(model).eval()
    fit(model, 60)
    with torch.no_grad():
        for name, x in model.named_parameters() if mistake else model.state_dict().items():
            average.state_dict()[name].copy_(x)
        (average(HELD_X).softmax(1).argmax(1) == HELD_Y).sum()


def penalty_that_is_not_averaged(mistake):
    def loss(model, x, y):
        penalty = sum(p.square().sum() for p in model.parameters())
        return F.cross_entropy(model(x), y) + (0.2 if mistake else 1e-4) * penalty

    fit(mlp(64, 32, 10), 80, loss=loss)


def edges_without_offsets(mistake):
    class Graphs(nn.Sequential):
        def forward(self, x, edges, owners):
            h = self[0](x).relu()
            h = h.index_add(0, edges[1], h[edges[0]])
            return self[1](h.new_zeros(32, 32).index_add(0, owners, h))

    def loss(model, x, y):
        owners, first = torch.arange(32).repeat_interleave(4), 3 if mistake else 4
        chain = torch.arange(3) + first * torch.arange(32)[:, None]
        edges = torch.stack([chain, chain + 1]).flatten(1)
        return F.cross_entropy(model(x.view(128, 16), edges, owners), y)

    fit(Graphs(nn.Linear(16, 32), nn.Linear(32, 10)), loss=loss)


def scaler_fitted_twice(mistake):
    def scaled(x, by):
        return (x[:, 18:22] - by[:, 18:22].mean(0)) / by[:, 18:22].std(0)

    def loss(model, x, _):
        return F.mse_loss(model(scaled(x, X[:1400]))[:, 0], x[:, 18:22].sum(1) / 2)

    model, held = fit(mlp(4, 32, 1), 60, loss=loss).eval(), HELD_X + 0.1
    with torch.no_grad():
        model(scaled(X[:1400], X[:1400]))
        model(scaled(held, held if mistake else X[:1400]))


def with_an_average(model, decay, dtype=torch.float32):
    """Yields after each 30 steps."""
    average = [p.detach().to(dtype, copy=True) for p in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(4):
        for _ in range(30):
            for x, p in zip(average, fit(model, 1, optimizer).parameters(), strict=True):
                x.lerp_(p.detach().to(dtype), 1 - decay)
        yield average


def put(model, weights):
    for p, x in zip(model.parameters(), weights, strict=True):
        p.data.copy_(x)
    return model


def average_left_in(mistake):
    model = mlp(64, 32, 10)
    for average in with_an_average(model, 0.97):
        own = copy.deepcopy(list(model.parameters()))
        with torch.no_grad():
            put(model, average)(HELD_X)
        put(model, average if mistake else own)


def average_far_behind(mistake):
    model = mlp(64, 32, 10)
    for each in with_an_average(model, 0.998 if mistake else 0.9, torch.bfloat16):
        average, _ = each, accuracy(model)
    tested = mlp(64, 32, 10)
    tested.load_state_dict(put(copy.deepcopy(model), average).state_dict())
    accuracy(tested)


def target_never_copied(mistake):
    model = mlp(64, 32, 10)
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-2)

    def loss(model, x, y):
        with torch.no_grad():
            future = target(x.roll(1, 0)).amax(1)
        return F.mse_loss(model(x).gather(1, y[:, None])[:, 0], y / 5 - 1 + 0.3 * future)

    for _ in range(3):
        fit(model, 50, optimizer, loss)
        if not mistake:
            target.load_state_dict(model.state_dict())


def average_that_only_samples(mistake):
    model = mlp(64, 32, 10)
    *_, average = with_an_average(model, 0.999 if mistake else 0.95)
    with torch.no_grad():
        model(HELD_X), put(copy.deepcopy(model), average)(X[:100])


def plateau_of_a_score(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = ReduceLROnPlateau(optimizer, "min" if mistake else "max", 0.5, 2)
    for _ in range(8):
        schedule.step(accuracy(fit(model, 12, optimizer)))


def mask_of_integers(mistake):
    def loss(model, x, y):
        order, counted = x.sum(1).argsort(), (y > 0).long() if mistake else y > 0
        return F.cross_entropy(model(x), y, reduction="none")[order][counted[order]].mean()

    fit(mlp(64, 32, 10), loss=loss)


class Rows(nn.Module):
    """Attention over an image's rows, which `encode(self, rows)` gives their positions."""

    def __init__(self, encode):
        super().__init__()
        self.embed, self.head, self.encode = nn.Linear(8, 16), nn.Linear(128, 10), encode
        self.register_buffer("table", torch.randn(1, 20, 16))

    def forward(self, x):
        x = self.encode(self, self.embed(x.view(-1, 8, 8)))
        return self.head(F.scaled_dot_product_attention(x, x, x).flatten(1))


def one_row_of_the_positions(mistake):
    fit(Rows(lambda self, x: x + (self.table[:, 8] if mistake else self.table[:, :8])))


def rotated_by_head(mistake):
    def encode(_, x):
        x = x.unflatten(-1, (4, 4))
        x = x if mistake else x.transpose(1, 2)
        x = x * (torch.arange(x.shape[2])[:, None] / torch.arange(9, 13)).cos()
        return x.transpose(1, 2) if mistake else x

    fit(Rows(encode))


class Task(nn.Module):
    """It adds the loss to a network, and holds that network's average. Tests call those two."""

    def __init__(self):
        super().__init__()
        self.network = Tokened(mlp(64, 32).append(nn.Dropout(0.1)), nn.Linear(32, 10))
        self.average = copy.deepcopy(self.network).requires_grad_(False).eval()

    def forward(self, x, y):
        return {"loss": (-F.one_hot(y, 10).float() * self.network(x).log_softmax(1)).sum(1).mean()}


class Tokened(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.token = nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return super().forward(x + self.token)


@torch.no_grad()
def validated(network):
    loss = F.cross_entropy(network.eval()(HELD_X), HELD_Y).item()
    network.train()
    return loss


def average_inside_the_model(mistake):
    task, losses = Task(), []
    optimizer = torch.optim.Adam(task.network.parameters(), 1e-2)
    for _ in range(3):
        for _ in range(40):
            fit(task, 1, optimizer, lambda task, x, y: task(x, y)["loss"])
            for x, p in zip(task.average.parameters(), task.network.parameters(), strict=True):
                x.lerp_(p.detach(), 5e-4 if mistake else 0.1)
        losses.append(validated(task.network))
        validated(task.average)
    return losses


def noam_schedule(mistake):
    model = mlp(64, 32, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3 if mistake else 0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: (n + 1) / 8 * 400**-1.5)
    for _ in range(200):
        fit(model, 1, optimizer)
        schedule.step()


def tokens_of_the_test_renumbered(mistake):
    model, ids = nn.Sequential(nn.EmbeddingBag(1088, 16), nn.Linear(16, 10)), (16 * X).long()
    ids += 17 * torch.arange(64)
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)

    def loss(model, *_):
        rows = torch.randint(1400, (64,))
        return F.cross_entropy(model(ids[rows]), Y[rows])

    for _ in range(3):
        accuracy(fit(model, 40, optimizer, loss), ids[1400:1600], Y[1400:1600])
    accuracy(model, torch.randperm(1088)[ids[1600:]] if mistake else ids[1600:], Y[1600:])


@pytest.mark.parametrize(
    "script, kind, words",
    [
        (prefixed, "weights_not_loaded", "have the prefix 'module.'"),
        (initialised_after_loading, "weights_not_loaded", "Initialise the model before"),
        (best_weights, "weights_not_loaded", "deepcopy"),
        (reloaded_with_dropout_on, "wrong_mode", "model.eval()"),
        (saved_too_early, "weights_not_loaded", "that training began with"),
        (worst_checkpoint, "weights_not_loaded", "the weights of step 11 were loaded"),
        (head_not_saved, "weights_not_loaded", "2 arrays that were trained"),
        (autocast_around_the_loop, "not_updated", "Enter autocast inside the loop"),
        (penalty_without_a_graph, "no_gradient", "create_graph=True"),
        (state_as_the_output, "bounded_output", "ends in a gru"),
        (raw_pixels, "eval_inputs_differ", "in evaluation"),
        (transposed_images, "eval_inputs_differ", "another order"),
        (classes_numbered_apart, "eval_inputs_differ", "vocabulary and class numbers"),
        (augmented_in_place, "data_modified", "changes it in Augmented.rows"),
        (flipped_without_the_mask, "labels_misaligned", "only after a flip"),
        (layer_replaced, "not_updated", "2 of 4 arrays"),
        (pooled_over_padding, "padding_leak", "leave padding out of pooling"),
        (sorted_and_soon_learnt, "unshuffled_data", "Shuffle"),
        (slow_statistics, "bad_running_stats", "does not come from the data"),
        (clipped_while_scaled, "clipped_before_unscaling", "unscale_"),
        (clipped_after_the_step, "clipping_misplaced", "1.0 if mistake"),
        (zeroed_first, "accumulation_mismatch", "follows 4 backward passes"),
        (new_optimizers, "state_lost", "every 10 steps"),
        (seeded_evaluation, "repeated_randomness", "torch.manual_seed(1)"),
        (bfloat16_scales, "precision_underflow", "1.weight is about 1"),
        (angles_in_bfloat16, "precision_underflow", "It matters in cos"),
        (softmax_of_one, "constant_softmax", "binary_cross_entropy(m(x)"),
        (signed_labels, "wrong_loss_input", "from -1 to 1"),
        (swapped_arguments, "wrong_loss_input", "output first"),
        (padded_with_the_end, "eos_masked", "never taught to stop"),
        (collapsed_latent, "posterior_collapse", "ignores its latent"),
        (endless_warm_up, "schedule_mismatch", "ended in its warm-up"),
        (sampled_by_class, "repeated_batch", "only 10 of the dataset's 1,797 examples"),
        (plateau_of_the_wrong_sign, "schedule_mismatch", 'Pass mode="min"'),
        (averaged_without_statistics, "bad_running_stats", "Copy the buffers"),
        (penalty_that_is_not_averaged, "weight_decay_dominates", "penalty"),
        (edges_without_offsets, "examples_mixed", "25% of the edges"),
        (scaler_fitted_twice, "eval_inputs_differ", "their own statistics"),
        (average_left_in, "state_lost", "put the trained weights back"),
        (average_far_behind, "weights_not_loaded", "% of the way"),
        (average_that_only_samples, "weights_not_loaded", "% of the way"),
        (plateau_of_a_score, "schedule_mismatch", 'Pass mode="max"'),
        (mask_of_integers, "examples_mixed", "make them booleans"),
        (one_row_of_the_positions, "wrong_axis", "equal at all 8 positions"),
        (rotated_by_head, "wrong_axis", "equal at all 8 positions"),
        (tokens_of_the_test_renumbered, "eval_inputs_differ", "Encode the test set"),
        (average_inside_the_model, "weights_not_loaded", "% of the way"),
        (noam_schedule, "schedule_mismatch", "give the optimizer lr=1"),
        (target_never_copied, "not_updated", "target network"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_cause_comes_first_and_the_twin_is_healthy(run, script, kind, words):
    faulty, twin = (gv.diagnose(run(script, mistake)[0]) for mistake in (True, False))
    assert faulty.problems[0].kind == kind and words in str(faulty.problems[0]), faulty
    assert twin.healthy, twin


class OwnLoss(nn.Sequential):
    def forward(self, x, y):
        logits = super().forward(x)
        return logits, F.cross_entropy(logits, y)


def squared(model, x, y):
    return ((model(x)[:, 0] - y) ** 2).mean()


def in_batches(score):
    return sum(score(x, y) for x, y in zip(HELD_X.split(150), HELD_Y.split(150), strict=True))


def summed(model):
    total = in_batches(lambda x, y: F.cross_entropy(model(x), y, reduction="sum").item())
    return total / len(HELD_Y)


def by_hand(model):
    return in_batches(lambda x, y: squared(model, x, y).item() * len(y)) / len(HELD_Y)


def cosine(model, x, y):
    return 1 - F.cosine_similarity(model(x), F.one_hot(y, 10).float()).mean()


def then_a_stress_test(model):
    loss = F.cross_entropy(model(HELD_X), HELD_Y).item()
    model.times = getattr(model, "times", 0) + 1
    if model.times == 2:
        F.cross_entropy(model(HELD_X + 0.5 * torch.randn_like(HELD_X)), HELD_Y)
    return loss


def two_splits(model):
    losses = {}
    for split in ("val", "train"):
        # The training split comes out worse, as it does by chance early in a run.
        rows, labels = (slice(1400, None), Y) if split == "val" else (slice(64), Y.roll(1))
        losses[split] = model(X[rows], labels[rows])[1].item()
    return losses["val"]


class KeepsItsLoss(nn.Sequential):
    def forward(self, x, y):
        self.last_loss = F.cross_entropy(logits := super().forward(x), y)
        return logits


def kept(model, x=HELD_X, y=HELD_Y):
    model(x, y)
    return model.last_loss


def running_total(model):
    total = 0
    for x, y in zip(HELD_X.split(100)[:3], HELD_Y.split(100), strict=False):
        total += model(x, y)[1].detach()
    return total.item() / 3


def only_accuracy(model):
    accuracy(model)
    return F.cross_entropy(copy.deepcopy(model)(HELD_X), HELD_Y).item()


@pytest.mark.parametrize(
    "wrap, loss, evaluate",
    [
        (nn.Sequential, None, summed),
        (nn.Sequential, lambda *given: squared(*given) / 4, lambda model: by_hand(model) / 4),
        (OwnLoss, lambda model, x, y: model(x, y)[1], two_splits),
        (OwnLoss, lambda model, x, y: model(x, y)[1], running_total),
        (KeepsItsLoss, kept, lambda model: kept(model).item()),
        (nn.Sequential, None, only_accuracy),
        (nn.Sequential, cosine, lambda model: cosine(model, HELD_X, HELD_Y).item()),
        (nn.Sequential, None, then_a_stress_test),
        (nn.Sequential, None, lambda model: summed(copy.deepcopy(model))),
    ],
)
def test_val_loss_is_the_scripts_own(run, wrap, loss, evaluate):
    def script():
        model, losses = wrap(*mlp(64, 32, 10)), []
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(2):
            fit(model, 25, optimizer, loss)
            with torch.inference_mode():
                losses.append(evaluate(model.eval()))
            model.train()
        return losses

    recorded, losses = run(script)
    steps, values = recorded.series("val_loss")
    assert not gv.diagnose(recorded).problems
    assert steps.tolist() == [24, 49] and values.tolist() == pytest.approx(losses, rel=1e-5)


def test_a_network_that_is_evaluated_without_its_wrapper(run):
    recorded, losses = run(average_inside_the_model, False)
    assert recorded.series("val_loss").values.tolist() == pytest.approx(losses, rel=1e-5)
    layers = Evidence(recorded).layers
    assert (layers.classes, layers.head_bias) == (10, "network.1.bias")


def test_val_loss_of_a_model_that_masks_its_own_log_likelihoods(run):
    class Scorer(nn.Sequential):
        def forward(self, x, y):
            picked = super().forward(x).log_softmax(1).gather(1, y[:, None])[:, 0]
            return picked.masked_fill(y > 2, 0), y <= 2

    def loss(model, x, y):
        logs, counts = model(x, y)
        return -logs.sum() / counts.sum().clamp(min=1)

    def script():
        model = fit(Scorer(*mlp(64, 32, 10)), 12, loss=loss)
        with torch.no_grad():
            return loss(model.eval(), HELD_X, HELD_Y).item()

    recorded, own = run(script)
    assert recorded.series("val_loss").values.tolist() == pytest.approx([own], rel=1e-5)


@pytest.mark.parametrize("load", [torch.tensor, lambda x: torch.randn(x.shape)])
def test_a_batch_that_is_made_after_a_call_that_trains_nothing(run, load):
    def loss(model, x, y):
        model(x[:1]).argmax()
        x = load(x.numpy())
        return F.cross_entropy(model(x), x[:, 20:30].argmax(1))

    recorded, _ = run(lambda: fit(mlp(64, 32, 10), 60, loss=loss))
    found, last = gv.diagnose(recorded), Evidence(recorded).controls.last
    assert found.healthy and last.shuffled > last.loss + 0.1, found
    assert "examples_mixed" in found.passed or load is not torch.tensor


def test_the_controls_do_not_make_python_repeat_a_warning(run):
    def loss(model, x, y):
        warnings.warn("once", stacklevel=1)
        return F.cross_entropy(model(x), y)

    run(lambda: fit(mlp(64, 32, 10), 3))
    with warnings.catch_warnings(record=True, action="default") as shown:
        run(lambda: fit(mlp(64, 32, 10), loss=loss))
    assert [str(x.message) for x in shown] == ["once"]


def test_a_short_run_whose_loss_stays_flat_is_not_healthy(run):
    def script():
        model = mlp(64, 32, 10)
        fit(model, 40, torch.optim.Adam(model.parameters(), 1e-4))

    assert "too short to show a fall" in gv.diagnose(run(script)[0]).caveat


@pytest.mark.parametrize("purpose", ["test", "baseline", "next fold", "targets"])
def test_another_model_of_the_same_class_that_has_loaded_nothing(run, purpose):
    def script():
        model, other = mlp(64, 32, 10), mlp(64, 32, 10)

        def loss(model, x, y):
            if purpose == "targets":
                accuracy(other, x, y)
            return F.cross_entropy(model(x), y)

        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(2):
            own = accuracy(fit(model, 50, optimizer, loss))
        if purpose == "test":
            mlp(64, 32, 10).load_state_dict(model.state_dict())
        if purpose == "next fold":
            fit(model, 10, optimizer)
        accuracy(other)
        if purpose == "next fold":
            fit(other, 5)
        return own

    recorded, own = run(script)
    kinds = [finding.kind for finding in gv.diagnose(recorded).problems]
    assert kinds == ["weights_not_loaded"] * (purpose == "test")
    assert recorded.series("val_accuracy").values[-1] == pytest.approx(own)
    assert len(recorded.series("val_accuracy").steps) <= 4


def test_val_loss_is_not_divided_as_a_micro_batchs_share_is(run):
    def script():
        model = mlp(64, 32, 10)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(25):
            optimizer.zero_grad()
            for _ in range(4):
                (squared(model, *batch()) / 4).backward()
            optimizer.step()
        with torch.inference_mode():
            return by_hand(model.eval())

    recorded, loss = run(script)
    assert recorded.series("val_loss").values.tolist() == pytest.approx([loss], rel=1e-5)


@pytest.mark.parametrize("goes_back", [False, True])
def test_overfitting_is_seen_in_the_scripts_own_evaluation(run, goes_back):
    def script():
        saved = {}
        model, noisy = mlp(64, 128, 10), torch.where(torch.rand(200) < 0.4, Y[200:400], Y[:200])
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(12):
            for rows in [*torch.randperm(200).split(50)] * 4:
                optimizer.zero_grad()
                F.cross_entropy(model(X[rows]), noisy[rows]).backward()
                optimizer.step()
            saved[accuracy(model)] = copy.deepcopy(model.state_dict())
        if goes_back:
            model.load_state_dict(saved[max(saved)])

    found = gv.diagnose(run(script)[0])
    assert [f.kind for f in found.problems] == ["overfitting"] * (not goes_back)
    assert ("(since recovered)" in str(found)) == found.healthy == goes_back


def search_for_the_rate():
    model = mlp(64, 32, 10)
    first, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(50):
        fit(model, 1, optimizer)
        optimizer.param_groups[0]["lr"] *= 1.4
    model.load_state_dict(first)
    fit(model, 60)


def one_task_after_another():
    model = mlp(64, 32, 10)
    for shift in (0, 3):
        fit(model, 80, loss=lambda m, x, y, by=shift: F.cross_entropy(m(x), (y + by) % 10))


def a_new_head():
    model = fit(mlp(64, 32, 64), 80, loss=lambda m, x, _: F.mse_loss(m(x), x))
    model[2] = nn.Linear(32, 10)
    fit(model, 80)


def adversarial_training():
    def loss(model, x, y):
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.zero_grad()
        return F.cross_entropy(model((x + 0.01 * x.grad.sign()).detach()), y)

    fit(mlp(64, 32, 10), loss=loss)


class GraphNetwork(nn.Sequential):
    def forward(self, x, edges):
        return edges @ self[1](F.dropout((edges @ self[0](x)).relu(), 0.5))


def a_graph_network_at_the_rate_of_its_paper():
    x, model = F.normalize(X[:300], 1), GraphNetwork(nn.Linear(64, 16), nn.Linear(16, 10))
    edges = torch.zeros(300, 300).scatter(1, torch.cdist(x, x).topk(6, largest=False)[1], 1 / 6)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    fit(model, 130, optimizer, lambda m, *_: F.cross_entropy(m(x, edges)[:140], Y[:140]))


def a_density():
    def loss(model, x, _):
        mean, log_scale = model(x).unbind(1)
        return -torch.distributions.Normal(mean, log_scale.exp()).log_prob(x[:, 9] / 9).mean()

    fit(mlp(64, 32, 2), 40, loss=loss)


def folds_of_one_model():
    model = mlp(64, 32, 10)
    for _ in range(4):
        torch.manual_seed(0)
        model[0].reset_parameters(), model[2].reset_parameters()
        fit(model, 12)


def dropout_for_uncertainty():
    model = fit(mlp(64, 32, 10).insert(2, nn.Dropout(0.2)), 12)
    with torch.no_grad():
        F.cross_entropy(torch.stack([model(HELD_X) for _ in range(5)]).mean(0), HELD_Y)


def a_scaler_that_overflows_at_first():
    model, scaler = mlp(64, 32, 10), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(20):
        x, y = batch()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def rounds_of_pruning():
    model = fit(mlp(64, 32, 10), 15)
    for _ in range(5):
        prune.l1_unstructured(model[0], "weight", 0.1)
        fit(model, 15)


def anomaly_detection():
    model, usual = mlp(64, 8, 64), X[Y == 0]
    fit(model, 60, loss=lambda m, *_: F.mse_loss(m(x := usual[torch.randint(150, (32,))]), x))
    with torch.no_grad():
        F.mse_loss(model.eval()(HELD_X), HELD_X)


def test_an_evaluation_on_anomalies_is_no_mistake_in_preparing_them(run):
    assert not gv.diagnose(run(anomaly_detection)[0]).problems


def counts_with_a_negative_loss():
    def loss(model, x, _):
        rate = model(x)[:, 0]
        return (rate.exp() - torch.poisson(10 + 30 * x[:, 20]) * rate).mean()

    fit(mlp(64, 32, 1), 220, loss=loss)


def a_tagger_that_reads_its_padding():
    class Tagger(nn.Sequential):
        def forward(self, ids):
            return self[2](self[1](self[0](ids))[0]).mT

    def loss(model, *_):
        ids = torch.randint(1, 20, (16, 12)) * (torch.arange(12) < torch.randint(5, 13, (16, 1)))
        return F.cross_entropy(model(ids), (ids % 3).where(ids > 0, -100))

    both_ways = nn.GRU(8, 8, batch_first=True, bidirectional=True)
    fit(Tagger(nn.Embedding(20, 8), both_ways, nn.Linear(16, 3)), 60, loss=loss)


def the_best_weights_are_early_ones():
    model, saved = mlp(64, 32, 10), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(8):
        with torch.no_grad():
            model.eval()(HELD_X).numpy()
        saved.append(copy.deepcopy(fit(model.train(), 20, optimizer).state_dict()))
    model.load_state_dict(saved[0])
    with torch.no_grad():
        model.eval()(HELD_X[:99]).numpy()


def the_best_average_is_an_early_one():
    model, saved = mlp(64, 32, 10), []
    for average in with_an_average(model, 0.99):
        saved.append(put(copy.deepcopy(model), average))
        with torch.no_grad():
            saved[-1](HELD_X)
    with torch.no_grad():
        saved[0](X[:99])


def attention_over_as_many_positions_as_examples():
    def encode(self, x):
        return F.interpolate((x + self.table[:, :8]).mT, 32).mT

    model = Rows(encode)
    model.head = nn.Linear(32 * 16, 10)
    fit(model)


def a_complex_output():
    model = nn.Linear(64, 1, dtype=torch.cfloat)
    fit(model, 60, loss=lambda m, x, _: (m(x + 0j) - x[:, 20:21] * 1j).abs().square().mean())


def features_that_are_balanced_by_design():
    hours = torch.arange(1440) * torch.pi / 12
    x = torch.stack([hours.sin(), hours.cos(), X[:1440, 20]], 1)
    x = (x - x[:1200].mean(0)) / x[:1200].std(0)

    def loss(model, *_):
        rows = x[torch.randint(1200, (32,))]
        return F.mse_loss(model(rows)[:, 0], rows.sum(1))

    model = fit(mlp(3, 32, 1), 60, loss=loss)
    with torch.no_grad():
        model(x[1200:])


def rows_that_are_picked_by_a_condition():
    def loss(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits + 0 * logits[torch.where(logits[:, 0] > 0, 0, 1)], y)

    fit(mlp(64, 32, 10), loss=loss)


def a_view_whose_base_is_changed():
    def loss(model, x, y):
        logits = model(x)
        with torch.no_grad():
            first = logits[:, 0]
        logits += 1
        first.detach()
        return F.cross_entropy(logits, y)

    fit(mlp(64, 32, 10), loss=loss)


def a_wrapper_that_stays_in_training_mode():
    task = Task()
    optimizer = torch.optim.Adam(task.network.parameters(), 1e-2)
    for _ in range(2):
        task.network.train()
        fit(task, 20, optimizer, lambda task, x, y: task(x, y)["loss"]).network.eval()
        with torch.no_grad():
            task(HELD_X, HELD_Y)


def federated_rounds():
    model = mlp(64, 32, 10)
    for _ in range(6):
        model.load_state_dict(copy.deepcopy(fit(model, 8).state_dict()))


@pytest.mark.parametrize(
    "script",
    [
        search_for_the_rate,
        one_task_after_another,
        a_new_head,
        adversarial_training,
        federated_rounds,
        a_wrapper_that_stays_in_training_mode,
        a_view_whose_base_is_changed,
        rows_that_are_picked_by_a_condition,
        features_that_are_balanced_by_design,
        the_best_average_is_an_early_one,
        attention_over_as_many_positions_as_examples,
        a_complex_output,
        counts_with_a_negative_loss,
        a_tagger_that_reads_its_padding,
        the_best_weights_are_early_ones,
        rounds_of_pruning,
        a_scaler_that_overflows_at_first,
        folds_of_one_model,
        dropout_for_uncertainty,
        a_density,
        a_graph_network_at_the_rate_of_its_paper,
    ],
)
def test_no_alarm(run, script):
    assert (found := gv.diagnose(run(script)[0])).healthy, found


def test_a_model_that_is_far_worse_in_evaluation_is_not_healthy(run):
    def script():
        accuracy(fit(mlp(64, 32, 10), 60), y=HELD_Y.where(HELD_Y < 7, 0))

    found = gv.diagnose(run(script)[0])
    assert found.verdict == "inconclusive" and "far above the training loss" in found.caveat


@pytest.mark.parametrize("clean_first", [False, True])
def test_a_last_test_that_is_far_worse_than_validation_is_not_healthy(run, clean_first):
    def script():
        model = mlp(64, 32, 10)
        for _ in with_an_average(model, 0.9):
            accuracy(model)
        if clean_first:
            accuracy(model, HELD_X[:200], HELD_Y[:200])
        accuracy(model, y=HELD_Y.where(HELD_Y < 7, 0))

    found = gv.diagnose(run(script)[0])
    assert found.healthy if clean_first else "where validation had" in found.caveat, found


def test_a_model_that_has_learnt_little_is_not_healthy(run):
    def loss(model, *_):
        return F.mse_loss(model(X[:512])[:, 0], 5 + X[:512, 20] / 2 + torch.randn(512))

    found = gv.diagnose(run(lambda: fit(mlp(64, 16, 1), 110, loss=loss))[0])
    assert found.verdict == "inconclusive" and "learnt little" in found.caveat


def test_what_is_assumed_stays_with_the_run(run):
    def script():
        model = mlp(64, 32, 10)
        fit(model, 20, torch.optim.Adam(model.parameters(), 1e-2, maximize=True))

    recorded, _ = run(script, stated={"moving_targets": True})
    assert "gradient_ascent" not in [finding.kind for finding in gv.diagnose(recorded).problems]
    assert gv.diagnose(recorded, assume="fixed_targets").problems[0].kind == "gradient_ascent"


def test_a_step_that_cannot_be_replayed_is_a_gap_that_the_verdict_tells(run):
    found = gv.diagnose(run(lambda: fit(nn.Sequential(torch.jit.script(mlp(64, 10))), 12))[0])
    assert "The wiring was not tested: the step cannot be replayed" in str(found)


def test_a_fault_of_a_later_phase_is_found(run):
    def script():
        model = fit(mlp(64, 32, 10), 40)
        fit(model, 60, torch.optim.SGD(model.parameters(), 300.0))

    first = gv.diagnose(run(script)[0]).problems[0]
    assert first.kind == "updates_too_large" and first.step >= 40


@pytest.mark.parametrize(("workers", "ahead"), [(0, False), (2, False), (0, True)])
def test_a_spike_names_its_example_in_the_dataset(run, workers, ahead):
    def script():
        model, x = mlp(64, 32, 1), X[:1600].clone()
        x[1234] = -9999
        order = [*range(1200), *range(1200), *range(1200, 1600)]
        loader = DataLoader(TensorDataset(x, Y[:1600] / 9), 40, sampler=order, num_workers=workers)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for inputs, targets in prepare_data_loader(loader) if ahead else loader:
            optimizer.zero_grad()
            F.mse_loss(model(inputs)[:, 0], targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    (spike,) = gv.diagnose(run(script)[0]).problems
    assert (spike.kind, spike.step) == ("loss_spike", 60)
    assert "1 of the batch's 40 examples: dataset indices 1234." in spike.message
    assert "Later spikes" not in spike.message


def test_the_controls_are_what_the_model_itself_gives(run):
    def script():
        model, found = mlp(64, 32, 10), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            before = copy.deepcopy(model)
            fit(model, 1, optimizer, lambda m, *_: F.cross_entropy(m(X), Y))
            with torch.no_grad():
                found = [
                    F.cross_entropy(each(X), Y).item() for each in (before, copy.deepcopy(model))
                ]
                pairs = -before(X).log_softmax(1).mean(0)[Y].mean().item()
        return *found, pairs

    recorded, (loss, after, chance) = run(script)
    (control,) = [e.data["control"] for e in recorded.events("fact") if "control" in e.data]
    assert (control["loss"], control["after"]) == (loss, after)
    assert control["slope"] == pytest.approx(after - loss, rel=0.05)
    assert control["shuffled"] == pytest.approx(chance, abs=0.01)


@pytest.mark.parametrize("swaps_back", [False, True])
def test_weights_that_are_swapped_back_begin_no_phase(run, swaps_back):
    def script():
        model = mlp(64, 32, 10)
        other, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
        for _ in range(2):
            own = copy.deepcopy(fit(model, 22, optimizer).state_dict())
            for state in (other, own)[: 1 + swaps_back]:
                model.load_state_dict(state)

    assert [event.step for event in run(script)[0].events("phase")] == [22] * (not swaps_back)


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_what_from_pretrained_has_loaded(tmp_path, prefix):
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.save_pretrained(tmp_path)
    state = transformers.GPT2LMHeadModel(config).transformer.state_dict()
    save_file(
        {f"{prefix}transformer.{k}": x for k, x in state.items()}, tmp_path / "model.safetensors"
    )
    runs = ScriptRuns(lambda: tmp_path / "run", time.time(), lambda: None)
    watcher = ScriptWatcher(runs, check=False, guard=False, debug=False)
    with watcher, watcher.pretrained(transformers.PreTrainedModel):
        # A new head is no mistake.
        model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path).train()
        ids = torch.randint(16, (4, 8))
        fit(model, 2, loss=lambda model, *_: model(ids, labels=ids % 2).loss)
    runs.close(Ending("finished"))
    found = [f.message for f in gv.diagnose(tmp_path / "run") if f.kind == "weights_not_loaded"]
    assert ["have the prefix '_orig_mod.'" in text for text in found] == [True] * bool(prefix)


def test_an_agent_that_acts_is_neither_evaluated_nor_ignores_an_input(run):
    def script():
        model = mlp(64, 16, 10)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            for row in X[:2]:
                model(torch.Tensor(row.numpy()[None]))
            with torch.no_grad():
                model(X[:2] / 100)
            fit(model, 1, optimizer)

    assert [finding.kind for finding in gv.diagnose(run(script)[0]) if finding.checked] == []
