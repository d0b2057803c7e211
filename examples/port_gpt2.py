"""Port the pretrained distilgpt2 to Flax, then plant mistakes in the port and find each one.

python examples/port_gpt2.py [--plot errors.png]
"""

import argparse
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import gradvitals as gv

TEXT = "A port can run, train and write fluent text, and still be wrong in one small place."

# Where each mistake has to be found. All but the first are planted in the second block alone.
MISTAKES = {
    "default epsilon throughout": "transformer.h.0.ln_1",
    "wrong GELU": "transformer.h.1.mlp.c_proj",
    "wrong epsilon": "transformer.h.1.ln_1",
    "transposed kernel": "transformer.h.1.attn.c_proj",
    "no attention scale": "transformer.h.1.attn.c_proj",
    "no causal mask": "transformer.h.1.attn.c_proj",
    "stopped gradient": "transformer.h.1.mlp",
}


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    positions: int
    width: int
    heads: int
    depth: int
    epsilon: float = 1e-5
    mistakes: tuple[str, ...] = ()


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        width, heads, mistakes = self.config.width, self.config.heads, self.config.mistakes
        qkv = nn.Dense(3 * width, name="c_attn")(x)
        q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
        if "no attention scale" not in mistakes:
            scores = scores * q.shape[-1] ** -0.5
        if "no causal mask" not in mistakes:
            scores = jnp.where(np.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(x.dtype), v)
        return nn.Dense(width, name="c_proj")(mixed.reshape(x.shape))


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4 * self.config.width, name="c_fc")(x)
        x = nn.gelu(x, approximate="wrong GELU" not in self.config.mistakes)
        return nn.Dense(self.config.width, name="c_proj")(x)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        config = self.config
        epsilon = 1e-6 if "wrong epsilon" in config.mistakes else config.epsilon
        x = x + Attention(config, name="attn")(nn.LayerNorm(epsilon, name="ln_1")(x))
        change = MLP(config, name="mlp")(nn.LayerNorm(config.epsilon, name="ln_2")(x))
        if "stopped gradient" in config.mistakes:
            change = jax.lax.stop_gradient(change)
        return x + change


class GPT2(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, ids):
        config, sound = self.config, dataclasses.replace(self.config, mistakes=())
        tokens = nn.Embed(config.vocabulary, config.width, name="wte")
        positions = nn.Embed(config.positions, config.width, name="wpe")
        x = tokens(ids) + positions(jnp.arange(ids.shape[1]))
        for i in range(config.depth):
            x = Block(config if i == 1 else sound, name=f"h_{i}")(x)
        return tokens.attend(nn.LayerNorm(config.epsilon, name="ln_f")(x))


class Port:
    """A transformers GPT-2, its Flax port, and one batch of token ids for both."""

    def __init__(self, model, ids):
        c = model.config
        self.model, self.ids = model.eval(), np.asarray(ids)
        self.config = Config(c.vocab_size, c.n_positions, c.n_embd, c.n_head, c.n_layer)
        shapes = jax.eval_shape(GPT2(self.config).init, jax.random.key(0), self.ids)
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        self.variables = gv.copy_weights(model, empty)

    def reference(self):
        ids = torch.from_numpy(self.ids)

        def loss(output):
            logits = output.logits[:, :-1].flatten(0, 1)
            return torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten())

        return gv.trace(self.model, ids, use_cache=False, loss=loss)

    def candidate(self, *mistakes, dtype=jnp.float32):
        def loss(logits):
            logits = logits[:, :-1].astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, self.ids[:, 1:]).mean()

        variables = jax.tree.map(lambda x: x.astype(dtype, copy=False), self.variables)
        if "transposed kernel" in mistakes:
            layer = variables["params"]["h_1"]["attn"]["c_proj"]
            layer["kernel"] = layer["kernel"].T
        epsilon = 1e-6 if "default epsilon throughout" in mistakes else self.config.epsilon
        module = GPT2(dataclasses.replace(self.config, epsilon=epsilon, mistakes=mistakes))
        return gv.trace(module, self.ids, variables=variables, loss=loss, calibrate=False)


def main():
    from transformers import AutoTokenizer, GPT2LMHeadModel

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--plot", help="where to save the plot of the wrong GELU")
    args = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(args.model)([TEXT]).input_ids
    port = Port(GPT2LMHeadModel.from_pretrained(args.model), ids)
    reference = port.reference()

    for dtype in (jnp.float32, jnp.bfloat16):
        result = gv.compare(reference, port.candidate(dtype=dtype))
        print(f"\n== the true port in {dtype.__name__}\n{result.verdict}")
        for phase in ("forward", "backward"):
            checks = [c for c in result.checks if c.phase == phase and c.tolerance]
            worst = max(checks, key=lambda c: c.rel_l2 / c.tolerance)
            print(f"Widest {phase} tolerance: {max(c.tolerance for c in checks):.3g}")
            print(f"Closest {phase}: {worst.layer}, {worst.what}: {worst.evidence}")
        result.assert_close()

    for mistake, layer in MISTAKES.items():
        result = gv.compare(reference, port.candidate(mistake))
        print(f"\n== {mistake}", result.verdict, *result.hints, sep="\n")
        assert result.first_divergence == layer
        if args.plot and mistake == "wrong GELU":
            gv.plot_comparison(result).savefig(args.plot)

    three = port.candidate("wrong epsilon", "no causal mask", "wrong GELU")
    result = gv.compare(reference, three, isolate=True)
    print("\n== three mistakes at once, isolated", *result.divergences, sep="\n")


if __name__ == "__main__":
    main()
