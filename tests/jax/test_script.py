"""Unedited scripts, in the styles that people write, under the watcher of `gradvitals run`."""

import pickle
import re
import runpy
import textwrap
import time

import flax.serialization  # noqa: F401
import jax
import numpy as np
import optax
import pytest

import gradvitals as gv
from gradvitals.adapters.jax.record.script import ScriptWatcher
from gradvitals.adapters.optax.script import Optimizers
from gradvitals.tracking.ending import Ending
from gradvitals.tracking.script_runs import ScriptRuns
from tests.jax.helpers import assert_describes, norm_of
from tests.script.helpers import SCRIPTS

PRELUDE = """
import runpy, jax, jax.numpy as jnp, numpy as np, optax
from jax import value_and_grad
x = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
params, losses, seen = {"w": x[:4, :2], "b": x[4, :2]}, [], []
def loss_fn(params, x=x):
    return jnp.mean((x @ params["w"] + params["b"]) ** 2)
"""
STYLES = f"globals().update(runpy.run_path({str(SCRIPTS / 'jax_styles.py')!r}))"
LIFE = {"state_lost", "repeated_randomness", "bad_running_stats", "eval_inputs_differ"}


@pytest.fixture
def run(tmp_path):
    """Runs a script, and gives its globals, the runs by name and the advice."""

    def run(source, watched=True, check=False, folder=tmp_path / "runs"):
        (script := tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
        if not watched:
            return runpy.run_path(str(script), run_name="__main__")
        runs = ScriptRuns(lambda: folder, time.time(), lambda: None)
        try:
            watcher = ScriptWatcher(runs, check)
            with watcher, Optimizers(watcher), watcher.restoring("flax.serialization"):
                found = runpy.run_path(str(script), run_name="__main__")
        finally:
            runs.close(Ending("finished"))
        loaded = {name: gv.load(path) for path, name in runs.names.items() if path.is_dir()}
        return found, loaded, watcher.advice

    return run


def assert_series(recorded, key, values, steps=None):
    assert recorded.series(key).steps.tolist() == list(steps or range(len(values)))
    np.testing.assert_allclose(recorded.series(key).values, np.float64(values), rtol=1e-5)


def problems(recorded, **options):
    return {
        finding.kind: finding for finding in reversed(gv.diagnose(recorded, **options).problems)
    }


def norms(trees):
    return [norm_of(jax.tree.leaves(tree)) for tree in trees]


def test_a_jitted_loop_keeps_its_bits_and_its_state(run, optimised):
    source = """
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1))
    state, ema = tx.init(params), optax.ema(0.9)
    average = ema.init(params)

    @jax.jit
    def step(params, state, average, x):
        loss, grads = value_and_grad(loss_fn)(params, x)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, ema.update(params, average)[1], loss, grads

    for i in range(18):
        params, state, average, loss, grads = step(params, state, average, x * (1 + 99 * (i == 11)))
        losses.append(loss), seen.append(grads)
    """
    originals = dict(vars(optax.GradientTransformation)), optax.MultiSteps.update
    found, runs, advice = run(source)
    assert (dict(vars(optax.GradientTransformation)), optax.MultiSteps.update) == originals
    plain = run(source, watched=False)
    for name in ("params", "state", "losses"):
        jax.tree.map(np.testing.assert_array_equal, found[name], plain[name])
    assert (list(runs), advice) == (["model"], "")
    recorded = runs["model"]
    assert_series(recorded, "loss", found["losses"])
    assert_series(recorded, "grad/norm", norms(found["seen"]))
    # The jump is read a step later, so as not to hold up the device.
    assert recorded.steps("grad").tolist() == [*range(11), 13, 15]
    assert_describes(recorded.table("grad", 13)["w"], found["seen"][13]["w"])
    assert recorded.table("optimizer", 0)["w"]["staleness"] == pytest.approx(1, 1e-3)
    assert recorded.names("update") == ("w", "b")


def test_the_styles_of_the_libraries_keep_their_bits(run, optimised):
    source = f"{STYLES}; results = linen(), equinox()"
    (found, runs, advice), plain = run(source), run(source, watched=False)
    jax.tree.map(np.testing.assert_array_equal, found["results"], plain["results"])
    assert (sorted(runs), advice) == (["MLP", "model"], "")
    losses = found["results"][0][1]
    assert runs["model"].series("loss").values.tolist() == losses["loss"]
    for key in ("val_loss", "val_accuracy"):
        assert_series(runs["model"], key, losses[key], [6, 13, 20, 27])
    assert runs["MLP"].names("activation") == runs["MLP"].names("activation_grad")
    assert runs["MLP"].names("activation") == ("layers.0", "layers.1", "(model)")
    assert not any(LIFE & problems(x).keys() for x in runs.values())


def test_seeds_of_a_whole_reinforcement_learning_loop_lower_to_the_same_text(run):
    source = f"{STYLES}; results = reinforce()"
    (found, runs, advice), plain = run(source), run(source, watched=False)
    jax.tree.map(np.testing.assert_array_equal, found["results"], plain["results"])
    assert (list(runs), advice) == (["model-0", "model-1"], "")
    assert runs["model-1"].names("activation") == ("Dense_1", "Dense_0", "(model)")
    assert len(runs["model-1"].series("grad/norm").steps) == 12
    assert len({x.digests()["weights"].values[-1] for x in runs.values()}) == 2
    assert not any(LIFE & problems(x).keys() for x in runs.values())


def test_what_a_careless_loop_fails_to_carry_on_or_to_change(run):
    _, runs, _ = run(f"{STYLES}; linen(careless=True)")
    found = problems(runs["model"]) | problems(runs["model"], ignore=["repeated_randomness"])
    assert list(runs) == ["model"] and found.keys() >= LIFE
    assert found["state_lost"].step == 7
    assert "nn.Dropout" in found["repeated_randomness"].where[0]
    assert "norm" in found["bad_running_stats"].where


def test_a_batch_that_is_chosen_outside_the_step_and_a_momentum_that_is_lost(run):
    found, runs, _ = run("""
    tx, report = optax.sgd(0.01, 0.9), jax.jit(loss_fn)

    @jax.jit
    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss_fn)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    for i in range(40):
        state = state if i % 13 else tx.init(params)
        batch = x[np.asarray(jax.random.randint(jax.random.key(0), 3, 0, 8))]
        params, state = step(params, state, batch)
        report(params, batch)
    total = jax.jit(lambda params, x: jnp.sum((x @ params["w"] + params["b"]) ** 2))
    losses = [total(params, x) / 16]
    """)
    assert_series(runs["model"], "val_loss", found["losses"], [39])
    found = problems(runs["model"])
    assert "random.randint" in str(found["repeated_randomness"]) and found["state_lost"].step == 13


def test_the_validation_loss_is_told_from_other_scores_and_brought_to_trainings_scale(run):
    found, runs, _ = run("""
    error = lambda p, x: (x @ p["w"] + p["b"] - 1) ** 2
    half = lambda p, x: 0.5 * error(p, x).mean()
    step = jax.jit(lambda p, x: jax.tree.map(lambda w, g: w - 0.01 * g, p, jax.grad(half)(p, x)))

    @jax.jit
    def scores(p, x):
        e = error(p, x)
        return 1 - e.sum() / x.var(), jnp.sqrt(e.mean()), jnp.log(e.mean()), e.sum()

    for _ in range(3):
        params = step(params, x)
    scores(params, 2 * x)
    losses = [0.5 * np.mean(error(jax.device_get(params), 2 * x))]
    """)
    assert_series(runs["model"], "val_loss", found["losses"], [2])


@pytest.mark.filterwarnings("ignore::gradvitals.VitalsWarning")
def test_a_nan_on_a_step_that_is_not_sampled_has_its_layer_and_operation(run):
    _, runs, _ = run("""
    import flax.linen as nn

    class Root(nn.Module):
        def __call__(self, x):
            return jnp.where(x > 0, jnp.sqrt(x), 0)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Root(name="root")(nn.Dense(2, use_bias=False)(x)).sum()

    move = lambda w, g: w - 1e-6 * g
    step = lambda params, x: jax.tree.map(move, params, jax.grad(Net().apply)(params, x))
    step = jax.jit(step, donate_argnums=0)
    params = {"params": {"Dense_0": {"kernel": abs(x.T[:, :2])}}}
    for i in range(16):
        batch = abs(x)
        batch[7] *= -1 if i == 12 else 1
        params = step(params, batch)
    """)
    (event,) = runs["model"].events("nonfinite")
    origin = [event.data[key] for key in ("step", "phase", "module", "operation", "rows")]
    assert origin == [12, "backward", "root", "sqrt", [7]]


def test_a_train_state_whose_gradient_comes_from_another_program(run):
    found, runs, _ = run("""
    from flax.training.train_state import TrainState
    tx = optax.MultiSteps(optax.sgd(optax.linear_schedule(0.1, 0, 4)), 2)
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    state = state.replace(step=jnp.int32(0))
    apply_model = jax.jit(value_and_grad(loss_fn))
    update_model = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for batch in x.reshape(4, 2, 4):
        apply_model(state.params, 9 * x)  # An evaluation.
        loss, grads = apply_model(state.params, batch)
        state = update_model(state, grads)
        losses.append(loss), seen.append(grads["w"])
    """)
    assert_series(runs["model"], "loss", np.reshape(found["losses"], (2, 2)).mean(1))
    assert_series(runs["model"], "lr/0", [0.1, 0.075])
    assert_describes(runs["model"].table("grad", 1)["w"], np.mean(found["seen"][2:], 0))


def test_two_nnx_models_that_share_one_transformation(run):
    found, runs, _ = run("""
    from flax import nnx
    class Generator(nnx.Linear): ...
    class Critic(nnx.Linear): ...
    g, c, tx = Generator(4, 3, rngs=nnx.Rngs(0)), Critic(3, 1, rngs=nnx.Rngs(1)), optax.sgd(0.1)
    optimizers = [nnx.Optimizer(model, tx, wrt=nnx.Param) for model in (g, c)]

    @nnx.jit
    def step(g, c, optimizers):
        fake, grads = nnx.value_and_grad(lambda g, c: -c(g(x)).mean())(g, c)
        real, others = nnx.value_and_grad(lambda c, g: (c(g(x)) ** 2).mean())(c, g)
        optimizers[1].update(c, others), optimizers[0].update(g, grads)
        return fake, real

    losses = [step(g, c, optimizers) for _ in range(2)]
    """)
    for name, losses in zip(("Generator", "Critic"), np.transpose(found["losses"]), strict=True):
        assert_series(runs[name], "loss", losses)
        assert runs[name].names("param") == ("kernel", "bias")
    assert runs["Critic"].names("activation") == ("(model)",)
    assert runs["Critic"].table("activation", 0)["(model)"]["size"] == 8


def test_an_equinox_loop_with_no_jit_and_no_weights_in_update(run):
    found, runs, advice = run("""
    import equinox as eqx
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Lambda(abs)])
    tx, biases = optax.sgd(0.1), []
    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(2):
        seen.append(model.layers[0].weight), biases.append(model.layers[0].bias)
        loss, grads = eqx.filter_value_and_grad(lambda m: m(x[0]).sum())(model)
        updates, state = tx.update(grads, state)
        model = eqx.apply_updates(model, updates)
        losses.append(loss)
    """)
    assert_series(runs["Sequential"], "loss", found["losses"])
    assert_describes(runs["Sequential"].table("param", 1)["layers.0.weight"], found["seen"][1])
    output = found["seen"][1] @ found["x"][0] + found["biases"][1]
    assert_describes(runs["Sequential"].table("activation", 1)["layers.0"], output)
    assert runs["Sequential"].events("wiring") and not advice


SCANNED = """
    tx = optax.inject_hyperparams(optax.sgd)(0.125)

    def step(carry, _):
        grads = jax.grad(loss_fn)(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss_fn(carry[0])

    train = jax.jit(lambda params, state: jax.lax.scan(step, (params, state), length=3)[1])
    halved = {name: value / 2 for name, value in params.items()}
"""


def test_folds_in_a_scan_get_a_run_each_and_are_measured_on_the_device(run, monkeypatch):
    monkeypatch.setattr("gradvitals.adapters.jax.record.logbook._MOST_DEFERRED", 0)
    found, runs, _ = run(SCANNED + "    losses = [train(p, tx.init(p)) for p in (params, halved)]")
    for name, losses in zip(("model", "model_2"), found["losses"], strict=True):
        assert_series(runs[name], "loss", losses)
        assert_series(runs[name], "lr/0", [0.125] * 3)
    weights = found["halved"]
    assert_describes(runs["model_2"].table("param", 0)["w"], weights["w"])
    output = found["x"] @ weights["w"] + weights["b"]
    assert_describes(runs["model_2"].table("activation", 0)["w"], output)


@pytest.mark.filterwarnings("ignore::gradvitals.VitalsWarning")
def test_each_member_of_a_vmap_is_judged(run):
    found, runs, advice = run(f"""{SCANNED}
    spoiled = params | {{"b": np.float32([0, np.nan])}}
    seeds = jax.tree.map(lambda *xs: np.stack(xs), params, spoiled, halved)
    losses = jax.vmap(lambda params: train(params, tx.init(params)))(seeds)
    """)
    assert (list(runs), advice) == (["model-0", "model-1", "model-2"], "")
    for recorded, losses in zip(runs.values(), found["losses"], strict=True):
        assert_series(recorded, "loss", losses)
    assert [bool(x.events("nonfinite")) for x in runs.values()] == [False, True, False]
    assert_describes(runs["model-2"].table("param", 0)["w"], found["halved"]["w"])
    output = found["x"] @ found["halved"]["w"] + found["halved"]["b"]
    assert_describes(runs["model-2"].table("activation", 0)["w"], output)


def test_twins_that_share_one_sgd_get_a_run_each(run):
    found, runs, _ = run("""
    tx, models = optax.sgd(0.1), [params, jax.tree.map(lambda w: 1 - w, params)]
    states = [tx.init(model) for model in models]

    def step(params, state):
        loss, grads = value_and_grad(loss_fn)(params)
        return optax.apply_updates(params, tx.update(grads, state)[0]), loss

    losses = [[], []]
    for i in (0, 1, 1, 0, 0, 1):
        models[i], loss = step(models[i], states[i])
        losses[i].append(loss)
    """)
    for recorded, losses in zip(runs.values(), found["losses"], strict=True):
        assert_series(recorded, "loss", losses)


def test_the_gradient_of_multi_steps_in_a_chain_is_the_whole_steps(run):
    found, runs, _ = run("""
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.MultiSteps(optax.sgd(0.1), 2))
    state = tx.init(params)

    @jax.jit
    def step(params, state, x):
        loss, grads = value_and_grad(loss_fn)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    for i in range(34):
        params, state, loss, grads = step(params, state, x[i % 3 :: 4][:1])
        losses.append(loss), seen.append(grads)
    """)
    pairs = zip(found["seen"][::2], found["seen"][1::2], strict=True)
    means = [jax.tree.map(lambda a, b: (a + b) / 2, *pair) for pair in pairs]
    steps = runs["model"].steps("grad").tolist()
    assert {*range(11), 15} <= set(steps) and len(steps) < 15
    assert_series(runs["model"], "grad/norm", norms(means[i] for i in steps), steps)
    assert_series(runs["model"], "loss", np.reshape(found["losses"], (17, 2)).mean(1))


BY_HAND = {
    "inside": "step = jax.jit(lambda p, x: move(p, jax.grad(loss_fn)(p, x)), donate_argnums=0)",
    "outside": "grad = jax.jit(jax.grad(loss_fn)); step = lambda p, x: move(p, grad(p, x))",
}


@pytest.mark.parametrize("where", BY_HAND)
@pytest.mark.filterwarnings("ignore::gradvitals.VitalsWarning")
def test_sgd_by_hand_and_a_nan_on_a_last_step_that_is_not_sampled(run, where):
    found, runs, advice = run(f"""
    move = lambda params, grads: jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)
    {BY_HAND[where]}
    for i in range(13):
        seen.append(jax.tree.map(np.array, params))
        params = step(params, x + (np.nan if i == 12 else 0))
    """)
    recorded, seen = runs["model"], found["seen"]
    assert recorded.steps().tolist() == list(range(13)) and not advice
    assert_series(recorded, "loss", list(map(found["loss_fn"], seen[:11])))
    assert_describes(recorded.table("grad", 3)["w"], jax.grad(found["loss_fn"])(seen[3])["w"])
    assert_describes(recorded.table("update", 3)["w"], seen[4]["w"] - seen[3]["w"])
    if where == "inside":
        output = found["x"] @ seen[3]["w"] + seen[3]["b"]
        assert_describes(recorded.table("activation", 3)["w"], output)
    assert [(x.kind, x.step) for x in gv.diagnose(recorded).problems][:1] == [("nonfinite", 12)]


@pytest.mark.filterwarnings("ignore::gradvitals.VitalsWarning")
def test_the_step_at_which_debug_nans_stops_is_sampled(run):
    _, runs, _ = run("""
    import pytest
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: jnp.sqrt(w * x).sum())(w))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        w = jnp.full(2, 9.0)
        for i in range(13):
            w = step(w, np.float32(1 if i < 12 else -1))
    """)
    assert runs["model"].table("grad", 12).nonfinite() == ["array"]


LINEN = """
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4)(nn.relu(x)), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            x = nn.BatchNorm(False, name="norm")(x)
            return nn.scan(nn.remat(Block), **options)(name="blocks")(x, None)[0]

    variables, tx = jax.jit(Net().init)(jax.random.key(0), x), optax.adam(0.1)
    params = variables.pop("params")

    def apply(params, x):
        return Net().apply(variables | {"params": params}, x, mutable="batch_stats")[0]

    def step(params, state, x):
        loss, grads = value_and_grad(lambda params: jnp.mean(apply(params, x) ** 2))(params)
        jax.debug.callback(losses.append, loss)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(step).lower(params, tx.init(params), x)
    lowered.compile()(params, tx.init(params), x)
    jax.effects_barrier()
"""


def test_a_step_lowers_to_the_same_text_and_gives_its_activations(run):
    (found, runs, advice), plain = run(LINEN), run(LINEN, watched=False)
    # A callback is named by its address.
    texts = [re.sub(r"\d{9,}", "", each["lowered"].as_text()) for each in (found, plain)]
    assert texts[0] == texts[1] and found["losses"] == plain["losses"] and not advice
    output, recorded = found["apply"](found["params"], found["x"]), runs["model"]
    assert_describes(recorded.table("activation", 0)["blocks.1.Dense_0"], output)
    assert_describes(recorded.table("activation_grad", 0)["(model)"], output / 16)
    kernel = found["params"]["blocks"]["Dense_0"]["kernel"][1]
    assert_describes(recorded.table("param", 0)["blocks.1.Dense_0.kernel"], kernel)


def test_a_whole_training_in_nested_loops_with_a_traced_rate(run):
    found, runs, advice = run("""
    @jax.jit
    def train(key, rate):
        tx = optax.adam(lambda count: rate / (1 + count))
        params = {"w": jax.random.normal(key, (4, 2)), "b": jnp.zeros(2)}

        def learn(params, state):
            updates, state = tx.update(jax.grad(loss_fn)(params), state, params)
            return optax.apply_updates(params, updates), state

        def epoch(carry, i):
            body = lambda j, carry: jax.lax.cond(j > 0, learn, lambda *x: x, *carry)
            return jax.lax.fori_loop(0, 3 + 0 * i, body, carry), loss_fn(carry[0])

        return jax.lax.scan(epoch, (params, tx.init(params)), jnp.arange(9))[1]

    losses = train(jax.random.key(0), 0.1)
    """)
    recorded = runs["model"]
    assert recorded.steps("grad").tolist() == [*range(11), 15] and not advice
    assert_series(recorded, "lr/0", 0.1 / np.arange(1, 19))
    np.testing.assert_allclose(recorded.series("loss").values[::2], found["losses"], rtol=1e-5)


def test_a_loss_that_only_adds_to_an_nnx_metric_is_kept_on_every_step(run):
    found, runs, _ = run("""
    from flax import nnx
    model, metric = nnx.Linear(4, 1, use_bias=False, rngs=nnx.Rngs(0)), nnx.metrics.Average()

    @nnx.jit
    def step(model, metric):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.01 * g, nnx.state(model), grads))
        metric.update(values=loss)

    for _ in range(13):
        losses.append(np.mean((x @ np.asarray(model.kernel[...])) ** 2))
        step(model, metric)
    total = float(metric.total[...])
    nnx.jit(lambda m, metric: metric.update(values=jnp.mean(m(2 * x) ** 2)))(model, metric)
    seen = [float(metric.total[...]) - total]
    """)
    assert_series(runs["model"], "loss", found["losses"])
    assert runs["model"].names("update") == ("kernel",)
    assert_series(runs["model"], "val_loss", found["seen"], [12])


def test_the_experiments_run_on_the_first_batch_of_a_scan(run):
    source = """
    def mixing(params, x):
        hidden = x @ params["w"]
        return jnp.mean(((hidden - hidden.mean(0)) @ params["w"].T - 1) ** 2)

    def step(params, x):
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(mixing)(params, x)), None

    jax.lax.scan(step, {"w": params["w"]}, x[None])
    """
    _, runs, _ = run(source, check=True)
    assert "examples_mixed" in [x.kind for x in gv.diagnose(runs["model"]).problems]


@pytest.mark.parametrize("wrapper", ["", "jax.jit(jax.vmap(step, (0, None)))"])
def test_wiring_is_found_outside_jit_and_under_vmap(run, wrapper):
    source = f"""
    import flax.linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            seen.append(1)
            hidden = nn.Dropout(0.5, deterministic=True)(nn.relu(nn.Dense(3, use_bias=False)(x)))
            return nn.softmax(hidden)

    def step(params, x):
        loss = lambda p: optax.softmax_cross_entropy(Net().apply(p, x), x[:, :3] > 0).mean()
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(loss)(params))

    w = x.reshape(2, 4, 4)[..., :3] if "{wrapper}" else x[:4, :3].astype("f8")
    step, params = {wrapper or "step"}, {{"params": {{"Dense_0": {{"kernel": w}}}}}}
    params = step(step(params, x), x + 1)
    """
    found, runs, advice = run(source, check=True)
    recorded, plain = list(runs.values())[-1], run(source, watched=False)
    assert found["seen"] == plain["seen"] and not advice
    jax.tree.map(np.testing.assert_array_equal, found["params"], plain["params"])
    output = found["x"] @ found["w"].reshape(-1, 4, 3)[-1]
    assert_describes(recorded.table("activation", 0)["Dense_0"], output)
    assert recorded.steps("activation_grad").tolist() == [0, 1]
    assert {"double_softmax", "wrong_mode"} <= {x.kind for x in gv.diagnose(recorded).problems}


@pytest.mark.parametrize(
    "loss, expected",
    [
        ("bce(links(p) @ jnp.tanh(x @ p['w']), y)", []),
        ("bce(y, x @ p['w'] + links(p).sum())", ["wrong_loss_input"]),
        (
            "bce((p['table'][ids] * (ids == 0)[..., None]).sum(1) + links(p).sum(), y)",
            ["padding_leak"],
        ),
    ],
)
def test_a_graphs_links_swapped_arguments_and_an_inverted_mask(run, loss, expected):
    _, runs, _ = run(
        f"""
    rng = np.random.default_rng(0)
    y, ids = (x[:, :2] > 0).astype("f4"), rng.integers(1, 30, (8, 12))
    ids = ids * (np.arange(12) < rng.integers(4, 12, (8, 1)))
    params = {{"links": np.eye(8, k=1, dtype="f4") + np.eye(8, dtype="f4")}}
    table = {{"table": rng.normal(size=(30, 2)).astype("f4")}}
    params |= table if "table" in "{loss}" else {{"w": x[:4, :2]}}
    links, bce = lambda p: jax.lax.stop_gradient(p["links"]), optax.sigmoid_binary_cross_entropy

    @jax.jit
    def step(params, x, ids, y):
        grads = jax.grad(lambda p: {loss}.mean())(params)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)

    for _ in range(6):
        params = step(params, x, ids, y)
    """,
        check=True,
    )
    assert list(problems(*runs.values())) == expected


def facts(recorded, key):
    return {x.step: x.data[key] for x in recorded.events("fact") if key in x.data}


REGRESSION = """
    rng = np.random.default_rng(0)
    xs, fresh = rng.normal(size=(32, 8)).astype("f4"), lambda: rng.normal(size=(8, 8)).astype("f4")
    ys, params = xs @ fresh(), {"low": 0.3 * fresh(), "top": 0.3 * fresh()}
    error = lambda p, x, y: ((jnp.tanh(x @ p["low"]) @ p["top"] - y) ** 2).mean()

    def step(params, x, y):
        loss, grads = value_and_grad(error)(params, x, y)
        return jax.tree.map(lambda w, g: w - 0.05 * g, params, grads), loss
"""


def test_controls_and_the_example_behind_a_spike_of_a_step_that_donates(run):
    source = f"""{REGRESSION}
    step, params = jax.jit(step, donate_argnums=0), jax.device_put(params)
    for i in range(14):
        seen.append(jax.tree.map(np.array, params))
        params, loss = step(params, xs, ys + (i == 8) * 999 * np.eye(32, 1, -5, 'f4'))
    """
    (found, runs, _), plain = run(source, check=True), run(source, watched=False)
    jax.tree.map(np.testing.assert_array_equal, found["params"], plain["params"])
    controls, (before, after) = facts(runs["model"], "control"), found["seen"][6:8]
    loss, grads = jax.value_and_grad(found["error"])(before, found["xs"], found["ys"])
    slope = sum(np.vdot(grads[name], after[name] - before[name]) for name in grads)
    assert list(controls) == [2, 6] and controls[6]["shuffled"] > 1.05 * loss
    expected = [loss, found["error"](after, found["xs"], found["ys"]), slope]
    np.testing.assert_allclose([controls[6][k] for k in ("loss", "after", "slope")], expected, 1e-4)
    assert facts(runs["model"], "spike")[8]["rows"] == [5]


def test_controls_with_running_statistics_and_in_float32(run):
    found, runs, _ = run(
        """
    import flax.linen as nn
    norm = nn.Sequential([nn.BatchNorm(use_scale=False)])
    waves = lambda t, dtype: jnp.cos((t + 300).astype(dtype))
    stats = {"layers_0": {"mean": np.full(4, 0.5, "f4"), "var": np.full(4, 4, "f4")}}

    def error(p, stats, x, frozen=False, dtype=jnp.bfloat16):
        out, new = norm.apply({"params": p, "batch_stats": stats}, x, frozen, mutable="batch_stats")
        return ((out + 3 * waves(x, dtype) - 3 * waves(x, "f4")) ** 2).mean(), new

    @jax.jit
    def step(p, stats, x):
        grads, new = jax.grad(error, has_aux=True)(p, stats, x)
        return jax.tree.map(lambda w, g: w - 1e-9 * g, p, grads), new

    for _ in range(4):
        step(p := {"layers_0": {"bias": x[0]}}, stats, x)
    losses = [error(p, stats, x, True)[0], error(p, stats, x, dtype="f4")[0]]
    """,
        check=True,
    )
    control, rounding = (facts(runs["model"], key)[2] for key in ("control", "rounding"))
    np.testing.assert_allclose(
        [control["running"], rounding["float32_loss"]], found["losses"], 0.01
    )
    assert rounding["operation"] == "cos" and "precision_underflow" in problems(runs["model"])


@pytest.mark.parametrize(
    "use, unloaded",
    [
        ("", ["low", "top"]),
        ("params['top'] = saved['top']", ["low"]),
        ("params['low'] = saved['low']", None),
        ("params = jax.tree.map(lambda w: w * (abs(w) > 0.5), saved)", None),
        ("params = serialization.from_bytes(params, serialization.to_bytes(params))", None),
        ("later = lambda: jax.jit(error)(saved, xs, ys)", None),
    ],
)
def test_a_checkpoint_that_is_restored_and_not_used(run, use, unloaded):
    _, runs, _ = run(f"""{REGRESSION}
    from flax import serialization
    blob, later = serialization.to_bytes({{"low": fresh(), "top": fresh()}}), list
    saved = serialization.from_bytes(params, blob)
    {use}
    jax.jit(step)(params, xs, ys), later()
    """)
    assert facts(runs["model"], "load").get(0, {}).get("arrays") == unloaded
    finding = problems(runs["model"]).get("weights_not_loaded")
    assert "from_bytes" in finding.where[0] if unloaded else finding is None


def test_evaluations_of_averaged_weights_of_a_sweep_and_of_weights_that_were_compiled_in(run):
    found, runs, _ = run(f"""{REGRESSION}
    step, evaluate, average = jax.jit(step), jax.jit(error), params
    for _ in range(2):
        params, _ = step(params, xs, ys)
        losses.append(evaluate(params, -xs, -ys)), evaluate(average, -xs, -ys)
    params, _ = step(params, xs, ys)
    losses.append(np.mean([evaluate(params, scale * xs, ys) for scale in (2, 4, 8)]))

    params = {{"low": fresh()[:, :6], "top": fresh()[:6]}}
    stale = jax.jit(lambda unused: error(params, -xs, ys))
    for _ in range(3):
        params, _ = step(params, xs, ys)
        stale(params)
    """)
    assert_series(runs["model"], "val_loss", found["losses"])
    assert [at for at, x in facts(runs["model"], "eval_inputs").items() if "shift" in x] == [1]
    assert list(facts(runs["model_2"], "stale_closure")) == [1]
    assert not facts(runs["model"], "stale_closure")


@pytest.mark.parametrize(
    "read, change, said",
    [
        ("beta", "beta = 0.5", "reads beta only when it is traced, and so keeps 1.0, though it is"),
        ("config['beta']", "config['beta'] = 0.5", "reads config.beta only"),
        ("args.beta", "args.beta = 0.5", "reads args.beta only"),
        ("Trainer.weight(trainer)", "trainer.beta = 0.5", "reads self.beta only"),
        ("nested()", "set_nested(0.5)", "reads level only"),
        ("teacher['a'].sum()", "teacher = {'a': -teacher['a']}", "the arrays that it first held"),
        ("teacher['a'].sum()", "teacher = {'a': teacher['a'] + 0, 'b': x}", ""),
        ("guarded()", "beta = 0.5", "reads beta only"),
        ("unused(None)", "beta = 0.5", ""),
        ("len(teacher['a'])", "teacher = {'a': -teacher['a']}", ""),
        ("args.beta", "beta, args.step, config['beta'] = 0.5, 1, 0.5", ""),
    ],
)
def test_a_variable_that_a_jitted_step_has_closed_over(run, read, change, said):
    _, runs, _ = run(f"""
    import types
    beta, config, args = 1.0, dict(beta=1.0), types.SimpleNamespace(beta=1.0, step=0)
    teacher, tx = dict(a=jnp.ones(3)), optax.sgd(0.01)
    class Trainer:
        def weight(self):
            return jnp.exp(self.beta)
    def guarded():
        if beta < 1:
            return 0.0
        return jnp.exp(1.0)
    def unused(key):
        print(beta)
        if key is not None: return beta * jax.random.normal(key)
        return jnp.exp(1.0)
    def pair(level=1.0):
        def put(value):
            nonlocal level
            level = value
        return lambda: jnp.exp(level), put
    (nested, set_nested), trainer = pair(), Trainer()
    trainer.beta = 1.0
    @jax.jit
    def step(params):
        grads = jax.grad(lambda params: loss_fn(params) * {read})(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    for i in range(4):
        params = step(params)
        if i == 1:
            {change}
    """)
    found = problems(*runs.values()).get("stale_closure")
    assert (said in found.message and found.step == 2) if said else found is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_last_evaluation_of_an_average_that_has_stalled(run, dtype):
    _, runs, _ = run(f"""
    params, tx = dict(w=jnp.asarray(x.reshape(4, 8)), b=jnp.zeros(8)), optax.sgd(0.5)
    average = jax.tree.map(lambda p: p.astype("{dtype}"), params)
    @jax.jit
    def step(params, average):
        updates = tx.update(jax.grad(loss_fn)(params), tx.init(params), params)[0]
        params = optax.apply_updates(params, updates)
        return params, jax.tree.map(lambda a, p: a + (p.astype(a.dtype) - a) / 600, average, params)
    evaluate = jax.jit(lambda p, x: jnp.abs(x @ p["w"] + p["b"]).mean())
    for i in range(900):
        params, average = step(params, average)
        if i % 100 == 99:
            evaluate(average, -x[:5])
    """)
    assert ("weights_not_loaded" in problems(*runs.values())) == (dtype == "bfloat16")


def test_the_models_of_a_sweep_are_each_evaluated_with_their_own_weights(run):
    _, runs, _ = run("""
    first, results = dict(w=jnp.asarray(x.reshape(4, 8)), b=jnp.zeros(8)), []
    for rate in (0.03, 0.5):
        params, tx = first, optax.sgd(rate)
        @jax.jit
        def step(params):
            updates = tx.update(jax.grad(loss_fn)(params), tx.init(params), params)[0]
            return optax.apply_updates(params, updates)
        for _ in range(25):
            params = step(params)
        results.append(params)
    for params in results:
        jax.jit(lambda p, x: jnp.abs(x @ p["w"] + p["b"]).mean())(params, -x[:5])
    """)
    assert len(runs) == 2 and not any("weights_not_loaded" in problems(x) for x in runs.values())


def test_a_plain_function_on_padded_text_has_its_own_lines_and_is_not_cut_short(run):
    source = """
    ids = np.random.default_rng(0).integers(1, 9, (8, 12))
    ids *= np.arange(12) < np.arange(4, 12)[:, None]
    params, tx = dict(embed=np.tile(x, (2, 1)), w=x[:4]), optax.sgd(0.1)
    def pooled(params, ids):
        h = jnp.where(ids[..., None] >= 0, params["embed"][ids], 0).mean(1)
        return -jax.nn.log_softmax(h @ params["w"])[:, 0].mean()
    def each(params, ids):
        logits = params["embed"][ids[:, :-1]] @ params["embed"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
    jax.jit(lambda p, ids: tx.update(jax.grad({})(p, ids), tx.init(p), p))(params, ids)
    """
    for loss, kind in (("pooled", "padding_leak"), ("each", "padding_counted")):
        (recorded,) = run(source.format(loss), check=True)[1].values()
        found = next(f for f in gv.diagnose(recorded) if f.kind == kind)
        assert found.checked and "gradvitals" not in "".join(found.where).rpartition("train.py")[2]
    assert "softmax_cross_entropy" in found.where[0]


TRAINS = """
    def stepper(tx):
        @jax.jit
        def step(params, state):
            updates, state = tx.update(jax.grad(loss_fn)(params), state, params)
            return optax.apply_updates(params, updates), state
        return step
    params = jax.tree.map(jnp.asarray, params)
"""


def test_an_attack_and_a_schedule_are_no_models(run):
    source = """
    tx, plateau = optax.sgd(0.1), optax.contrib.reduce_on_plateau()
    step, state, rate = stepper(tx), tx.init(params), plateau.init(params)
    attack = jax.jit(lambda p, x: x + 0.1 * jax.grad(loss_fn, 1)(p, x))
    for _ in range(3):
        params, state = step(params, state)
        _, rate = plateau.update(params, rate, value=loss_fn(params, attack(params, x)))
    """
    _, runs, advice = run(TRAINS + source)
    assert [len(each.steps()) for each in runs.values()] == [3] and not advice


def test_optimizers_that_start_from_the_same_arrays(run):
    source = """
    sam = optax.contrib.sam(optax.adam(1e-5), optax.adam(1e-5), sync_period=5)
    every = [(stepper(tx), params, tx.init(params)) for tx in (optax.sgd(1e-5), sam)]
    for _ in range(12):
        every = [(step, *step(*given)) for step, *given in every]
    """
    runs = run(TRAINS + source)[1].values()
    assert [(len(x.steps()), "state_lost" in problems(x)) for x in runs] == [(12, False)] * 2


def test_untrained_weights_as_a_template_and_as_the_next_baseline(run):
    source = """
    first, score = params, jax.jit(lambda p, template, x: loss_fn(p, x))
    for _ in range(2):
        step, params, state = stepper(tx := optax.sgd(0.3)), first, tx.init(first)
        score(params, first, -x)
        for _ in range(12):
            params, state = step(params, state)
        losses.append(score(params, first, -x))
    """
    found, runs, _ = run(TRAINS + source)
    for recorded, loss in zip(runs.values(), found["losses"], strict=True):
        assert_series(recorded, "val_loss", [loss], [11])
        facts = [event.data for event in recorded.events("fact")]
        assert all(place["way"] for fact in facts for place in fact.get("last_weights", ()))
        assert all(fact.get("eval_inputs", {}).get("is_own", True) for fact in facts)


def test_a_loop_that_makes_one_hot_vectors_and_draws(run):
    source = """
    def loss(w, x):
        def turn(h, _):
            noise = jax.random.uniform(jax.random.key(0), h.shape, maxval=h.max())
            return jnp.tanh(h @ w + jax.nn.one_hot(h.argmax(1), len(w)) + noise), None
        return jax.lax.scan(turn, x, None, 3)[0].mean()
    jax.jit(lambda w, x: w - jax.grad(loss)(w, x))(jnp.eye(x.shape[1]), x)
    """
    _, runs, advice = run(source)
    assert len(runs) == 1 and not advice


def test_the_input_of_a_plain_function_is_recorded(run):
    source = """
    step = jax.jit(lambda p, x: jax.tree.map(lambda w, g: w - 1e-6 * g, p, jax.grad(loss_fn)(p, x)))
    step(step(params, 255 * x), 255 * x)
    """
    found, runs, _ = run(source)
    (recorded,) = runs.values()
    (row,) = recorded.table("input", 0).values()
    assert row["std"] == pytest.approx(255 * found["x"].std(), 1e-5)
    assert "unscaled_input" in problems(recorded)


@pytest.mark.parametrize("blank", [0, 4])
def test_a_blank_that_is_also_a_label(run, blank):
    source = f"""
    frames, labels = np.stack([x] * 3) * [[[1]], [[2]], [[3]]], np.array([[0, 1], [2, 3], [1, 0]])
    params, tx = dict(w=x[:5].T), optax.sgd(0.1)
    def loss(params, frames, labels):
        given = frames @ params["w"], jnp.zeros((3, 8)), labels, jnp.zeros((3, 2))
        return optax.ctc_loss(*given, blank_id={blank}).mean()
    @jax.jit
    def step(params, frames, labels):
        return tx.update(jax.grad(loss)(params, frames, labels), tx.init(params), params)
    step(params, frames, labels)
    """
    assert ("wrong_loss_input" in problems(*run(source, check=True)[1].values())) == (blank == 0)


@pytest.mark.parametrize("offset", [0, 4])
def test_edges_that_all_lie_in_the_first_graph(run, offset):
    source = f"""
    nodes, tx = np.random.default_rng(1).normal(size=(32, 4)).astype("f4"), optax.sgd(0.1)
    start = np.arange(64) % 4 + {offset} * (np.arange(64) // 8)
    def loss(params, nodes, start, end):
        h = jnp.tanh(nodes @ params["w"])
        return jnp.mean((jax.ops.segment_sum(h[start], end, 32) + params["b"] - nodes[:, :2]) ** 2)
    @jax.jit
    def step(params, *batch):
        return tx.update(jax.grad(loss)(params, *batch), tx.init(params), params)
    step(params, nodes, start, start ^ 1)
    """
    assert ("examples_mixed" in problems(*run(source, check=True)[1].values())) == (offset == 0)


@pytest.mark.parametrize("order", [1, -1])
def test_weight_decay_after_the_learning_rate(run, order):
    _, runs, _ = run(f"""
    tx = optax.chain(*[optax.add_decayed_weights(0.05), optax.adam(1e-3)][::{order}])
    state = tx.init(params)
    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss_fn)(params), state, params)
        return optax.apply_updates(params, updates), state
    for _ in range(20):
        params, state = step(params, state)
    """)
    found = [f"{x.kind}: {x.message}" for x in problems(*runs.values()).values()]
    assert ["makes the weights grow" in text for text in found] == [True] * (order < 0), found


@pytest.mark.parametrize("model", ["plain", "jitted", "linen"])
def test_an_evaluation_outside_jit(run, model):
    found, runs, _ = run(f"""
    import flax.linen as nn
    rng = np.random.default_rng(0)
    xs, ys = rng.normal(size=(96, 6)).astype("f4"), rng.integers(0, 3, 96)
    apply = lambda p, x: jax.nn.relu(x @ p["low"].T + p["bias"]) @ p["top"].T
    params = {{"low": xs[:5], "bias": jnp.zeros(5), "top": xs[5:8, :5]}}
    if {model == "linen"}:
        net = nn.Sequential([nn.LayerNorm(), nn.DenseGeneral((2, 4)), nn.DenseGeneral(3, (1, 2))])
        apply, params = net.apply, net.init(jax.random.key(0), xs)
    predict = jax.jit(apply) if {model == "jitted"} else apply
    entropy = optax.softmax_cross_entropy_with_integer_labels
    tx, accuracies = optax.sgd(0.1), []
    state = tx.init(params)

    @jax.jit
    def step(p):
        loss, grads = value_and_grad(lambda p: entropy(apply(p, xs[:16]), ys[:16]).mean())(p)
        return optax.apply_updates(p, tx.update(grads, state, p)[0]), loss

    for _ in range(3):
        params, total, right = step(params)[0], 0.0, 0
        for rows in np.arange(16, 96).reshape(5, 16):
            logits = predict(params, 3 * xs[rows])
            total += entropy(logits, ys[rows]).mean()
            right += (logits.argmax(-1) == ys[rows]).sum()
        losses.append(total / 5), accuracies.append(right / 80)
    """)
    assert_series(runs["model"], "val_loss", found["losses"])
    assert_series(runs["model"], "val_accuracy", found["accuracies"])
    if model != "linen":
        inputs = facts(runs["model"], "eval_inputs")[1]
        np.testing.assert_allclose(inputs["stds"][1], 3 * found["xs"][16:].std(), 0.01)


@pytest.mark.parametrize("dtype, lost", [("bfloat16", True), ("float32", False)])
def test_the_share_of_updates_that_rounding_loses(run, dtype, lost):
    found, runs, _ = run(f"""
    random = np.random.default_rng(0)
    params = {{"w": jnp.asarray(random.normal(size=(64, 64)), "{dtype}")}}
    tx, losses = optax.sgd(2.0), []
    state = tx.init(params)

    @jax.jit
    def step(p, state, x):
        grads = jax.grad(lambda p: (p["w"] * x).mean())(p)
        return optax.apply_updates(p, tx.update(grads, state, p)[0])

    for _ in range(12):
        new = step(params, state, random.normal(size=(64, 64)).astype("f4"))
        losses.append(np.mean(np.asarray(new["w"]) == np.asarray(params["w"])))
        params = new
    """)
    shares = [f.evidence.get("lost_updates") for f in gv.diagnose(runs["model"])]
    assert [*filter(None, shares)] == [pytest.approx(np.mean(found["losses"]), abs=0.02)] * lost


@pytest.mark.parametrize("frozen", [False, True])
def test_a_16_bit_scale_that_adam_cannot_move(run, frozen):
    _, runs, _ = run(f"""
    params = {{"w": x[:4, :2] / 99, "scale": jnp.ones(4, "bfloat16")}}
    params["w"] = params["w"].astype("bfloat16")
    parts = {{False: optax.adam(5e-4), True: optax.set_to_zero()}}
    tx = optax.multi_transform(parts, {{"w": False, "scale": {frozen}}})
    state = tx.init(params)

    @jax.jit
    def step(p, state):
        grads = jax.grad(lambda p: (((x * p["scale"]) @ p["w"] - x[:, :2]) ** 2).mean())(p)
        updates, state = tx.update(grads, state, p)
        return optax.apply_updates(p, updates), state

    for _ in range(60):
        params, state = step(params, state)
    """)
    found = [f.where for f in gv.diagnose(runs["model"]).problems if "never moved" in f.message]
    assert found == [("scale",)] * (not frozen)


@pytest.mark.parametrize("mean, expected", [(0, True), ("x[0]", False)])
def test_batch_norm_may_be_frozen_once_its_statistics_are_estimated(run, mean, expected):
    _, runs, _ = run(
        f"""
    import flax.linen as nn
    ones, norm = np.ones(4, "f4"), nn.BatchNorm(True)
    stats = {{"batch_stats": {{"mean": ones * {mean}, "var": ones}}}}
    error = lambda p, x: (norm.apply(stats | {{"params": p}}, x) ** 2).mean()
    step = lambda p, x: jax.tree.map(jnp.subtract, p, jax.grad(error)(p, x))
    jax.jit(step)({{"scale": ones, "bias": 0 * ones}}, x)
    """,
        check=True,
    )
    assert ("wrong_mode" in problems(runs["model"])) == expected


def test_what_cannot_be_repeated_is_left_alone_and_makes_the_verdict_inconclusive(run):
    found, runs, advice = run("""
    from jax.experimental import io_callback
    tx = optax.sgd(0.1)

    @jax.jit(static_argnums=1)
    def step(params, asks):
        batch = io_callback(lambda: seen.append(1) or x, x) if asks else x
        updates, _ = tx.update(jax.grad(loss_fn)(params, batch), tx.init(params), params)
        return optax.apply_updates(params, updates)

    jax.block_until_ready(step(step(params, False), True))
    """)
    assert found["seen"] == [1] and "io_callback" in advice and "gvo.observe(tx)" in advice
    assert "io_callback" in runs["model"].end.trouble


def test_a_script_that_uses_observe_is_not_recorded_twice(run):
    _, runs, advice = run("""
    from gradvitals.adapters import optax as gvo
    tx = optax.chain(gvo.observe(optax.sgd(0.1), include=[]))
    state = tx.init(params)
    jax.jit(lambda params: tx.update(jax.grad(loss_fn)(params), state, params))(params)
    """)
    assert (runs, advice) == ({}, "")


def test_a_pickled_transformation_does_not_refer_to_the_watcher():
    with Optimizers(None):
        saved = pickle.dumps(optax.GradientTransformation(len, abs))
    assert b"gradvitals" not in saved and pickle.loads(saved) == (len, abs)


def test_a_run_that_cannot_be_opened_does_not_stop_training(run, tmp_path):
    source = "moved = jax.jit(lambda w: w - jax.grad(jnp.sum)(w))(np.ones(1))"
    found, runs, advice = run(source, folder=tmp_path / "train.py" / "runs")
    assert found["moved"] == 0 and not runs and "directory" in advice


RESUMABLE = """
tx, data = optax.sgd(0.01, 0.9), np.random.default_rng(1).normal(size=(12, 8, 4)).astype("f4")
def train(carry, x):
    loss, grads = value_and_grad(loss_fn)(carry[0], x)
    updates, state = tx.update(grads, carry[1], carry[0])
    return (optax.apply_updates(carry[0], updates), state), loss
gradient, update = jax.jit(value_and_grad(loss_fn)), jax.jit(tx.update)
def apart(carry, xs):
    for x in xs:
        updates, state = update(gradient(carry[0], x)[1], carry[1], carry[0])
        carry = optax.apply_updates(carry[0], updates), state
    return carry
scanned = jax.jit(lambda carry, xs: jax.lax.scan(train, carry, xs)[0], donate_argnums=0)
"""


@pytest.mark.parametrize("style", ["apart", "scanned"])
def test_a_resume_is_placed_by_its_weights(run, tmp_path, style):
    """This optimizer has no count, and the resumed script loses its momentum and its place."""

    def script(begin):
        return f"""{RESUMABLE}\n{begin}
carry = {style}(jax.tree.map(jnp.array, (params, tx.init(params))), jnp.array(data[:6]))
np.savez({str(tmp_path / "saved")!r}, **carry[0])"""

    run(script(""))
    _, runs, advice = run(script(f"params = dict(np.load({str(tmp_path / 'saved.npz')!r}))"))
    recorded, digests = runs["model"], runs["model"].digests()
    assert (recorded.steps().tolist(), advice) == (list(range(12)), "")
    assert len(set(digests["batch"].values)) == 6 and len(digests["batch"].values) == 12
    assert digests["start/weights"].steps.tolist() == [0, 6]
    found = problems(recorded)
    assert "without the optimizer's moments." in found["state_lost"].message
    assert found["data_repeated"].step == 6


def test_the_batch_is_neither_another_model_nor_a_whole_data_set(run):
    _, runs, _ = run("""
    @jax.jit
    def step(params, teacher, data, rows, key):
        def loss(params):
            x = data[rows] + jax.random.normal(key, (2, 4))
            return (loss_fn(params, x) - loss_fn(teacher, x)) ** 2
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, jax.grad(loss)(params))

    for i in range(4):
        teacher = jax.tree.map(lambda w: w + 1, params)
        params = step(params, teacher, x, np.array([i % 2, 5]), jax.random.key(i // 2))
    """)
    patterns = {
        part: [values.tolist().index(x) for x in values]
        for part, (_, values) in runs["model"].digests().items()
    }
    assert [patterns[part] for part in ("batch", "random/JAX", "weights")] == [
        [0, 1, 0, 1],
        [0, 0, 2, 2],
        [0, 1, 2, 3],
    ]


def test_costly_samples_are_thinned_and_every_step_keeps_its_buffers(run, monkeypatch):
    monkeypatch.setenv("GRADVITALS_SHARE", "0")
    _, runs, _ = run("""
    from flax import nnx
    model = nnx.BatchNorm(4, use_bias=False, rngs=nnx.Rngs(0))
    @nnx.jit
    def step(model):
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2) / 9)(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
    for _ in range(12):
        step(model)
    """)
    (recorded,) = runs.values()
    assert recorded.steps("grad").tolist() == [0, 1, 2, 3, 5, 10]
    assert len(set(recorded.digests()["buffers"].values)) == 12


def test_batch_norm_with_the_momentum_of_pytorch(run):
    _, runs, _ = run("""
    from flax import linen

    net = linen.Sequential([linen.BatchNorm(False, momentum=m) for m in (0.9, 0.1)])
    variables, tx = net.init(jax.random.key(0), x), optax.sgd(0.01)

    @jax.jit
    def step(params, stats):
        def loss(params):
            y, new = net.apply({"params": params, **stats}, x, mutable="batch_stats")
            return ((y - 1) ** 2).mean(), new

        grads, stats = jax.grad(loss, has_aux=True)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0]), stats

    step(*step(variables.pop("params"), variables))
    """)
    found = problems(runs["model"])["bad_running_stats"]
    assert (found.where, found.evidence["momentum"]) == (("layers_1",), pytest.approx(0.1))


def test_a_run_in_which_a_control_failed_is_not_healthy(run, monkeypatch, own_failures):
    monkeypatch.setattr("gradvitals.adapters.jax.record.controls.Controls._begin", None)
    with pytest.warns(gv.VitalsWarning, match="replaying a step's loss"):
        _, runs, _ = run(
            """
            tx = optax.sgd(0.1)
            @jax.jit
            def step(params, x):
                grads = jax.grad(loss_fn)(params, x)
                return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
            for _ in range(20):
                params = step(params, x)
            """,
            check=True,
        )
    (recorded,) = runs.values()
    assert len(recorded.steps()) == 20 and not gv.diagnose(recorded).healthy
    assert recorded.end.missed == ("gradvitals failed while replaying a step's loss",)
    own_failures.clear()


@pytest.mark.parametrize("masked", [False, True])
def test_masked_passes_the_other_gradients_on_as_updates(run, masked):
    _, runs, _ = run(f"""
    tx = optax.sgd(1.0)
    tx = optax.masked(tx, {{"w": True, "b": False}}) if {masked} else tx
    @jax.jit
    def step(params):
        grads = jax.grad(lambda params: loss_fn(params) / 10)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    for _ in range(4):
        params = step(params)
    """)
    found = problems(*runs.values()).get("gradient_ascent")
    assert (found and found.where) == (("b",) if masked else None)


@pytest.mark.parametrize("tested", ["[first]", "[jax.device_get(params)]", "[params, first]"])
def test_a_last_evaluation_of_the_untrained_weights(run, tested):
    _, runs, _ = run(f"""
    params = {{"w": x[:4, :1], "b": x[4, :1]}}
    rng, tx, first = np.random.default_rng(0), optax.sgd(0.1), jax.tree.map(jnp.asarray, params)
    held, batches = np.split(rng.normal(size=(41, 2000, 4)).astype("f4"), [1])
    evaluate = jax.jit(loss_fn)
    @jax.jit
    def step(params, x):
        loss, grads = value_and_grad(loss_fn)(params, x)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]), loss
    for i, batch in enumerate(batches):
        params, loss = step(params, batch)
        if i % 10 == 9:
            evaluate(params, held[0])
    for weights in {tested}:
        evaluate(weights, held[0])
    """)
    (recorded,) = runs.values()
    assert ("weights_not_loaded" in problems(recorded)) == (tested == "[first]")
    assert recorded.series("val_loss").values[-1] < 0.01


@pytest.mark.parametrize("tested", ["[first]", "[params]", "[params, first]"])
def test_a_last_evaluation_in_numpy_of_the_weights_that_training_began_with(run, tested):
    _, runs, _ = run(f"""{REGRESSION}
    first, step = params, jax.jit(step)
    for _ in range(3):
        params, _ = step(params, xs, ys)
    for p in {tested}:
        np.asarray(jnp.tanh(jnp.asarray(-xs[:9]) @ p["low"]) @ p["top"])
    """)
    assert ("weights_not_loaded" in problems(runs["model"])) == (tested == "[first]")


@pytest.mark.parametrize("seed", ["0", "i"])
def test_one_key_for_every_step_of_accumulated_gradients(run, seed):
    _, runs, _ = run(f"""
    tx = optax.sgd(0.01)
    @jax.jit
    def step(params, x, key):
        def add(total, given):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, *given)), None
        zeros, parts = jax.tree.map(jnp.zeros_like, params), x.reshape(2, 4, 4)
        grads = jax.lax.scan(add, zeros, (parts, jax.random.split(key)))[0]
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    def loss(params, x, key):
        return loss_fn(params, x + jax.random.normal(key, x.shape))
    for i in range(12):
        params = step(params, x + i / 10, jax.random.key({seed}))
    """)
    assert ("repeated_randomness" in problems(*runs.values())) == (seed == "0")


@pytest.mark.parametrize("deterministic", [False, True])
def test_dropout_that_is_left_on_in_an_evaluation(run, deterministic):
    _, runs, _ = run(f"""
    from flax import linen
    tx, key = optax.sgd(0.01), jax.random.key(0)
    def loss(params, x, key, off):
        drop = linen.Dropout(0.5, deterministic=off)
        return loss_fn(params, drop.apply({{}}, x, rngs={{"dropout": key}}))
    @jax.jit
    def step(params, key):
        grads = jax.grad(loss)(params, x, key, False)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    for i in range(8):
        params = step(params, jax.random.fold_in(key, i))
    jax.jit(loss, static_argnums=3)(params, -x, key, {deterministic})
    """)
    assert ("wrong_mode" in problems(*runs.values())) != deterministic


def test_an_exact_resume_from_the_middle_has_not_lost_its_schedule(run, tmp_path):
    setup = f"""{RESUMABLE}
import pickle, pathlib
tx, file = optax.adam(optax.linear_schedule(0.1, 0, 12)), pathlib.Path({str(tmp_path / "saved")!r})
update, state = jax.jit(tx.update), tx.init(params)
"""
    first = "carry = apart((params, state), data[:4])\n"
    run(f"{setup}{first}file.write_bytes(pickle.dumps(carry))\napart(carry, data[4:8])")
    with pytest.warns(gv.VitalsWarning, match="recorded again"):
        _, runs, _ = run(f"{setup}apart(pickle.loads(file.read_bytes()), data[4:])")
    assert runs["model"].steps().tolist() == list(range(12))
    assert "state_lost" not in problems(runs["model"])
