"""Port a small convolutional network with batch normalisation to linen, nnx and Equinox.

The ports name their layers as they please, and the images are 8 by 8 with 8 channels, so neither
names nor shapes say what belongs where.

python examples/port_convnet.py
"""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import gradvitals as gv

SIZE, CLASSES = 8, 5

# Where each mistake has to be found, by the reference's names.
MISTAKES = {
    "wrong GELU": "conv2",
    "wrong epsilon": "bn1",
    "transposed kernel": "conv2",
    "SAME padding with a stride": "conv2",
    "flattened channels last": "head",
    "stopped gradient": "bn1",
}


class Reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = torch.nn.Conv2d(SIZE, SIZE, 3, padding=1)
        self.bn1 = torch.nn.BatchNorm2d(SIZE)
        self.conv2 = torch.nn.Conv2d(SIZE, SIZE, 3, stride=2, padding=1)
        self.relu = torch.nn.ReLU(inplace=True)
        self.head = torch.nn.Linear(SIZE**3 // 4, CLASSES)

    def forward(self, x):
        x = torch.nn.functional.gelu(self.bn1(self.conv1(x)))
        return self.head(self.relu(self.conv2(x)).flatten(1))


def activate(x, mistake):
    x = jax.nn.gelu(x, approximate=mistake == "wrong GELU")
    return jax.lax.stop_gradient(x) if mistake == "stopped gradient" else x


def epsilon(mistake):
    return 1e-3 if mistake == "wrong epsilon" else 1e-5


def padding(mistake):
    return "SAME" if mistake == "SAME padding with a stride" else 1


def flatten(x, mistake):
    """From channels last to the order in which torch flattens."""
    x = x if mistake == "flattened channels last" else jnp.moveaxis(x, -1, -3)
    return x.reshape(*x.shape[:-3], -1)


class LinenPort(linen.Module):
    mistake: str | None = None

    @linen.compact
    def __call__(self, x):
        x = linen.Conv(SIZE, (3, 3), padding=1)(x)
        x = linen.BatchNorm(use_running_average=True, epsilon=epsilon(self.mistake))(x)
        x = linen.Conv(SIZE, (3, 3), 2, padding(self.mistake))(activate(x, self.mistake))
        return linen.Dense(CLASSES)(flatten(jax.nn.relu(x), self.mistake))


class NnxPort(nnx.Module):
    def __init__(self, mistake=None):
        self.mistake, rngs = mistake, nnx.Rngs(0)
        self.stem = nnx.Conv(SIZE, SIZE, (3, 3), padding=1, rngs=rngs)
        self.norm = nnx.BatchNorm(
            SIZE, use_running_average=True, epsilon=epsilon(mistake), rngs=rngs
        )
        self.down = nnx.Conv(SIZE, SIZE, (3, 3), 2, padding=padding(mistake), rngs=rngs)
        self.classifier = nnx.Linear(SIZE**3 // 4, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.down(activate(self.norm(self.stem(x)), self.mistake))
        return self.classifier(flatten(jax.nn.relu(x), self.mistake))


class EquinoxPort(eqx.Module):
    """Written for one example, channels first."""

    stem: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    down: eqx.nn.Conv2d
    classifier: eqx.nn.Linear
    mistake: str | None = eqx.field(static=True)

    def __init__(self, mistake=None):
        self.mistake, key = mistake, jax.random.key(0)
        self.stem = eqx.nn.Conv2d(SIZE, SIZE, 3, padding=1, key=key)
        self.norm = eqx.nn.BatchNorm(SIZE, "batch", epsilon(mistake), inference=True, mode="batch")
        self.down = eqx.nn.Conv2d(SIZE, SIZE, 3, 2, padding(mistake), key=key)
        self.classifier = eqx.nn.Linear(SIZE**3 // 4, CLASSES, key=key)

    def __call__(self, x, state):
        x, state = self.norm(self.stem(x), state)
        x = jnp.moveaxis(jax.nn.relu(self.down(activate(x, self.mistake))), 0, -1)
        return self.classifier(flatten(x, self.mistake)), state


def reference():
    """The model, with running statistics worth copying, a batch of images, and their trace."""
    torch.manual_seed(0)
    model, images = Reference(), torch.randn(4, SIZE, SIZE, SIZE)
    for _ in range(5):
        model(torch.randn(16, SIZE, SIZE, SIZE) + 0.5)
    model.eval()
    return model, images.numpy(), gv.trace(model, images, loss=lambda y: (y**2).mean())


def candidate(library, model, images, mistake=None):
    weights = model.state_dict()
    if mistake == "transposed kernel":
        weights["conv2.weight"] = weights["conv2.weight"].transpose(0, 1)
    channels_last = np.moveaxis(images, 1, -1)
    options = {"loss": lambda y: (y**2).mean(), "calibrate": False}
    if library == "linen":
        port = LinenPort(mistake)
        variables = gv.copy_weights(weights, port.init(jax.random.key(0), channels_last))
        return gv.trace(port, channels_last, variables=variables, **options)
    if library == "nnx":
        return gv.trace(gv.copy_weights(weights, NnxPort(mistake)), channels_last, **options)
    port, state = gv.copy_weights(weights, eqx.nn.make_with_state(EquinoxPort)(mistake))
    return gv.trace(port, images, state, **options | {"loss": lambda out: (out[0] ** 2).mean()})


def main():
    model, images, trace = reference()
    for library in ("linen", "nnx", "equinox"):
        result = gv.compare(trace, candidate(library, model, images))
        print(f"\n== {library}, the true port\n{result.verdict}")
        result.assert_close()
        for mistake, layer in MISTAKES.items():
            result = gv.compare(trace, candidate(library, model, images, mistake))
            print(f"\n== {library}, {mistake}", result.verdict, *result.hints, sep="\n")
            assert result.first_divergence == layer


if __name__ == "__main__":
    main()
