"""One small program in both frameworks: `twins.py FRAMEWORK MISTAKE`."""

import sys

import numpy as np

WORDS, WIDTH = 12, 24
MISTAKES = {
    "none": None,
    "softmax and mask": "double_softmax",
    "logits as logs": "wrong_loss_input",
    "no activation": "missing_activation",
    "last relu": "bounded_output",
    "softmax over the batch": "examples_mixed",
    "softmax over the positions": "wrong_axis",
    "mean over the batch": "examples_mixed",
    "column of predictions": "loss_broadcast",
}


def batch(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(16, 6)).astype(np.float32)
    return x, np.abs(x[:, :3]).argmax(1)


def forward(first, second, relu, x, mistake):
    x = x.reshape(4, 4, -1) if mistake == "softmax over the positions" else x
    x = first(x) if mistake == "no activation" else relu(first(x))
    x = second(x - x.mean(0) if mistake == "mean over the batch" else x)
    return relu(x) if mistake == "last relu" else x


def torch_twin(mistake):
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)

        def forward(self, x):
            return forward(self.first, self.second, F.relu, x, mistake)

    def loss(model, batch):
        logits, labels = model(batch[0]), batch[1]
        if mistake == "column of predictions":
            return ((logits[:, :1] - labels) ** 2).mean()
        if mistake == "softmax and mask":
            logits = logits.softmax(-1) * (labels >= 0)[:, None]
        if mistake == "logits as logs":
            return F.nll_loss(logits, labels)
        if mistake == "softmax over the batch":
            return F.nll_loss(logits.log_softmax(0), labels)
        if mistake == "softmax over the positions":
            return F.nll_loss(logits.log_softmax(1).flatten(0, 1), labels)
        return F.cross_entropy(logits, labels)

    def train(model, optimizer, log=print):
        for seed in range(3):
            optimizer.zero_grad()
            (value := loss(model, tuple(map(torch.from_numpy, batch(seed))))).backward()
            optimizer.step()
            log({"loss": value.item()})

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    return model, tuple(map(torch.from_numpy, batch(0))), loss, optimizer, train


def jax_twin(mistake):
    import jax
    import optax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            layers = linen.Dense(WIDTH, name="first"), linen.Dense(3, name="second")
            return forward(*layers, jax.nn.relu, x, mistake)

    def loss(params, batch):
        logits, labels = Net().apply({"params": params}, batch[0]), batch[1]
        if mistake == "column of predictions":
            return ((logits[:, :1] - labels) ** 2).mean()
        if mistake == "softmax and mask":
            logits = jax.nn.softmax(logits) * (labels >= 0)[:, None]
        if mistake == "logits as logs":
            return -(logits * jax.nn.one_hot(labels, 3)).sum(-1).mean()
        if mistake.startswith("softmax over the"):
            logs = jax.nn.log_softmax(logits, logits.ndim - 2).reshape(-1, 3)
            return -jax.numpy.take_along_axis(logs, labels[:, None], 1).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def train(params, optimizer):
        @jax.jit
        def step(params, state, batch):
            value, grads = jax.value_and_grad(loss)(params, batch)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        state = optimizer.init(params)
        for seed in range(3):
            params, state, _ = step(params, state, batch(seed))

    params = Net().init(jax.random.key(0), batch(0)[0])["params"]
    return params, batch(0), loss, optax.adam(1e-3), train


if __name__ == "__main__":
    model, _, _, optimizer, train = globals()[f"{sys.argv[1]}_twin"](sys.argv[2])
    train(model, optimizer)
