"""One small network, and one stack of layers, in each of the three libraries."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
DEPTH = 3


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(4, name="fc")(x)), None


class LinenChild(LinenBlock):
    def __call__(self, x):
        return super().__call__(x)[0]


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(LinenChild(name="stem")(x))


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(
            nn.remat(LinenBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=DEPTH,
        )
        return nn.Dense(2, name="head")(blocks(name="blocks")(x, None)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.fc = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.fc(x))


class NnxChild(NnxBlock):
    pass


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = NnxChild(rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.stem(x))


class NnxStack(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), DEPTH)
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        self.head = nnx.Linear(4, 2, rngs=nnx.Rngs(1))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def through(x, block):
            return block(x)

        return self.head(through(x, self.blocks))


class EqxBlock(eqx.Module):
    fc: eqx.nn.Linear

    def __init__(self, key):
        self.fc = eqx.nn.Linear(4, 4, key=key)

    def __call__(self, x):
        return jnp.tanh(self.fc(x))


class EqxChild(EqxBlock):
    pass


class EqxNet(eqx.Module):
    stem: EqxBlock
    head: eqx.nn.Linear

    def __init__(self):
        self.stem = EqxChild(jax.random.key(0))
        self.head = eqx.nn.Linear(4, 2, key=jax.random.key(1))

    def __call__(self, x):
        return self.head(self.stem(x))


class EqxStack(eqx.Module):
    blocks: EqxBlock
    head: eqx.nn.Linear

    def __init__(self):
        self.blocks = eqx.filter_vmap(EqxBlock)(jax.random.split(jax.random.key(0), DEPTH))
        self.head = eqx.nn.Linear(4, 2, key=jax.random.key(1))

    def __call__(self, x):
        step = jax.checkpoint(lambda x, block: (block(x), None))
        return self.head(jax.lax.scan(step, x, self.blocks)[0])


LIBRARIES = ["linen", "nnx", "equinox"]


def build(library, stacked=False):
    """The weights, as the library's users hold them, and `forward(weights, batch)`."""
    if library == "linen":
        module = LinenStack() if stacked else LinenNet()
        return jax.jit(module.init)(jax.random.key(0), X), module.apply
    if library == "nnx":
        return NnxStack() if stacked else NnxNet(), lambda model, x: model(x)
    return EqxStack() if stacked else EqxNet(), lambda model, x: jax.vmap(model)(x)
