"""`check` on JAX models. Each call compiles, so one model carries several mistakes."""

import numpy as np
import pytest

import gradvitals as gv

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy
WORDS, WIDTH = 40, 8
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(1, WORDS, (4, 13))
POINTS = RANDOM.normal(size=(6, 5)).astype("float32"), np.arange(6) % 3


def normal(*shape):
    return RANDOM.normal(0, 0.3, shape).astype("float32")


def entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1).mean()


def places(found):
    return {f.kind: " ".join(f.where) for f in found.problems}


def test_a_plain_tree_has_its_mistakes_named_by_their_lines():
    @jax.jit
    def loss(params, ids):
        x = params["embed"][ids[:, :-1]]
        x = x + jnp.roll(x, -1, axis=1)
        return entropy(x @ params["head"], ids[:, 1:])

    params = {"embed": normal(WORDS, WIDTH), "head": normal(WIDTH, WORDS)}
    ids = IDS * (np.arange(13) < np.array([[13], [12], [5], [4]]))
    found = gv.check(params, ids, loss, optax.sgd(0.0), show=False)
    where = places(found)
    assert "jnp.roll" in where["future_leak"]
    assert {"padding_counted", "not_updated"} <= where.keys()
    assert {"labels_misaligned", "examples_mixed"} <= set(found.passed)


@pytest.mark.parametrize("recurrent", [True, False])
def test_a_scan_over_positions_reads_only_the_padding_beside_a_text(recurrent):
    def loss(params, batch):
        x = params["embed"][batch[0]].swapaxes(0, 1)
        if recurrent:
            x = jax.lax.scan(lambda h, y: (h / 2 + y,) * 2, x[0] * 0, x, reverse=True)[1]
        else:
            x = jax.lax.scan(lambda h, w: (h @ w + h.mean(0), None), x, params["layers"])[0]
        return entropy(x.swapaxes(0, 1) @ params["head"], batch[1])

    params = {"embed": normal(WORDS, WIDTH), "head": normal(WIDTH, 3)}
    params |= {} if recurrent else {"layers": normal(2, WIDTH, WIDTH)}
    ids = IDS * (np.arange(13) < np.array([[13], [12], [5], [4]]))
    found = gv.check(params, (ids, np.where(ids, ids % 3, -100)), loss, show=False).problems
    assert ["local" in f.evidence for f in found if f.kind == "padding_leak"] == [recurrent]


def test_a_broadcast_loss_and_a_nan():
    def loss(w, batch):
        return ((batch[0] @ w["used"] - batch[1]) ** 2).mean()

    def rooted(w, batch):
        return jnp.sqrt(batch[0] @ w).mean()

    params = {"used": normal(5, 1), "spare": normal(2, 2)}
    found, unused = gv.check(params, POINTS, loss, show=False).problems
    assert (unused.kind, unused.where) == ("no_gradient", ("spare",))
    assert found.kind == "loss_broadcast" and "(6, 1) and (6,)" in found.message
    assert "jnp.sqrt" in places(gv.check(normal(5, 2), POINTS, rooted, show=False))["nonfinite"]


def test_linen_layers_in_a_scan_are_located_behind_batch_norm():
    linen = pytest.importorskip("flax.linen")

    class Mix(linen.Module):
        def __call__(self, x):
            return x - x.mean(0) / 2

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return Mix()(linen.BatchNorm(False)(x)), None

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            axes = {"params": 0, "batch_stats": 0}
            stack = linen.scan(Block, axes, split_rngs={"params": True}, length=2)
            return linen.Dropout(0.1, deterministic=True)(stack(name="blocks")(x, None)[0])

    def loss(variables, batch):
        logits, updates = Model().apply(variables, batch[0], mutable="batch_stats")
        return entropy(logits, batch[1]), updates

    variables = jax.jit(Model().init)(jax.random.key(0), POINTS[0])
    where = places(gv.check(variables, POINTS, loss, show=False))
    assert where == {"examples_mixed": "blocks.Mix_0", "wrong_mode": "Dropout_0"}


def test_equinox_under_vmap():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    hidden = eqx.nn.Linear(WIDTH, WORDS, key=key)
    layers = [eqx.nn.Embedding(weight=jnp.asarray(normal(WORDS, WIDTH)))]
    model = eqx.nn.Sequential([*layers, eqx.nn.Lambda(lambda x: hidden(x))])
    found = gv.check(model, IDS, lambda m, x: entropy(jax.vmap(jax.vmap(m))(x), x), show=False)
    assert places(found).keys() == {"unregistered_parameter", "labels_misaligned"}
    assert "future_leak" not in places(found) and "examples_mixed" in found.passed


def test_a_correct_nnx_model_passes_and_nothing_is_changed():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(5, 3, kernel_init=nnx.initializers.zeros, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(optax.linear_schedule(0, 0.3, 2)), wrt=nnx.Param)

    def loss(model, batch):
        return entropy(model(batch[0]), batch[1]) + 0 * np.random.rand()

    def state():
        graph, values = nnx.split((model, optimizer))
        return graph, list(map(id, jax.tree.leaves(values))), np.random.get_state()[2]

    before = state()
    found = gv.check(model, POINTS, loss, optimizer, overfit=True, show=False)
    assert state() == before and not model.layers[1].deterministic
    assert found.healthy and {"examples_mixed", "wrong_mode", "not_updated"} <= set(found.passed)
    assert next(f for f in found if f.kind == "loss_not_decreasing").evidence["fitted"]


def test_bad_arguments_name_the_fix():
    def loss(w, batch):
        return (batch[0] @ w).sum() if batch[1].any() else 0.0

    with pytest.raises(TypeError, match="holds no floating-point array"):
        gv.check("model", POINTS, loss)
    with pytest.raises(TypeError, match="not its state"):
        gv.check(normal(5), POINTS, loss, optax.sgd(1.0).init(0.0))
    with pytest.raises(TypeError, match=r"must work under jax\.jit"):
        gv.check(normal(5), POINTS, loss)


def test_what_a_cond_hides_has_not_passed():
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")

    def loss(w, batch):
        out = batch[0] @ w
        return jax.lax.cond(out[0, 0] < 99, lambda: jnp.mean((out - batch[1]) ** 2), out.sum), out

    found = gv.check(jnp.ones((4, 1)), (x, x[:, 0] ** 2), loss, show=False)
    assert [f.kind for f in found.problems] == ["loss_broadcast"], found
    assert "double_softmax" not in found.passed and "inside the cond" in str(found)
