import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import gradvitals as gv
from gradvitals.adapters import optax as gvo
from gradvitals.adapters.jax import capture
from gradvitals.adapters.jax.backend import BACKEND
from gradvitals.adapters.jax.capture import reducer
from gradvitals.adapters.jax.sampling.format import SampleFormat
from gradvitals.adapters.jax.sampling.sampler import Sampler, pack_kinds
from gradvitals.core.custom import CustomFigures
from gradvitals.core.moments import NANS, STD
from gradvitals.core.tree import flatten
from tests.jax.helpers import assert_describes
from tests.jax.models import DEPTH, LIBRARIES, NnxNet, NnxStack, X, build


def figures(captured, name):
    (found,) = (m for m in captured if m.kind == "activation")
    return dict(zip(found.columns, found.extras[found.names.index(name)].tolist(), strict=True))


def by_hand(weights, library):
    """The stack's outputs, and their gradients under a sum of squares, in float64."""
    found = {
        k.removeprefix("params."): np.float64(v) for k, v in flatten(weights).as_dict().items()
    }

    def layer(name):
        kernel = found.get(f"{name}.kernel")
        return found[f"{name}.weight"].mT if kernel is None else kernel, found[f"{name}.bias"]

    (kernels, biases), (head, bias) = layer("blocks.fc"), layer("head")
    outputs, x = {}, np.float64(X)
    for i in range(DEPTH):
        outputs[f"blocks.{i}.fc"] = x @ kernels[i] + biases[i]
        outputs[f"blocks.{i}"] = x = np.tanh(outputs[f"blocks.{i}.fc"])
    outputs["head"] = outputs["(model)"] = x @ head + bias
    gradients = dict.fromkeys(["head", "(model)"], 2 * outputs["head"])
    back = gradients["head"] @ head.T
    for i in reversed(range(DEPTH)):
        gradients[f"blocks.{i}"] = back
        gradients[f"blocks.{i}.fc"] = back * (1 - outputs[f"blocks.{i}"] ** 2)
        back = gradients[f"blocks.{i}.fc"] @ kernels[i].T
    return outputs, gradients


@pytest.mark.parametrize("library", LIBRARIES)
def test_scanned_and_rematerialised_layers_come_one_by_one_with_their_gradients(library):
    weights, forward = build(library, stacked=True)
    step = jax.value_and_grad(lambda w, x: (forward(w, x) ** 2).sum())
    result, captured = jax.jit(capture(step, histograms=False))(weights, X)
    jax.tree.map(np.testing.assert_array_equal, result, jax.jit(step)(weights, X))

    outputs, gradients = by_hand(weights, library)
    for kind, expected in (("activation", outputs), ("activation_grad", gradients)):
        assert list(captured.summary(kind)) == list(outputs)
        for name, stats in captured.summary(kind).items():
            assert_describes(stats, expected[name])
    assert_describes(*captured.summary("input").values(), X)
    layers = [*(f"blocks.{i}.fc" for i in range(DEPTH)), "head"]
    assert captured.model["follows"] == {name: layers[:i][-1:] for i, name in enumerate(layers)}
    spread = np.sqrt(outputs["blocks.1"].var(axis=0).mean())
    assert figures(captured, "blocks.1")["spread"] == pytest.approx(spread, rel=1e-5)


def test_units_are_channels_in_equinox_and_a_sigmoid_can_saturate():
    conv = eqx.nn.Conv1d(1, 4, 1, key=jax.random.key(0))
    conv = eqx.tree_at(lambda c: c.bias, conv, jnp.array([[50.0], [0], [0], [0]]))
    model = eqx.nn.Sequential([conv, eqx.nn.Lambda(jax.nn.sigmoid)])
    run = capture(lambda m: jax.vmap(m, in_axes=1)(X[None, :, :3] / 4), include="layers.1")
    _, captured = eqx.filter_jit(run)(model)
    assert figures(captured, "layers.1")["saturated"] == 0.25
    assert gv.Histogram(captured[-1].histograms[0]).counts.sum() == 6 * 4 * 3


def dead_shares(function, *args, **options):
    _, captured = eqx.filter_jit(capture(function, histograms=False, **options))(*args)
    return {name: figures(captured, name)["dead"] for name in captured.summary()}


def test_dead_channels_are_found_after_pooling_and_transposing():
    conv = eqx.nn.Conv1d(1, 4, 1, key=jax.random.key(0))
    conv = eqx.tree_at(lambda c: c.bias, conv, jnp.array([[-50.0], [50], [50], [50]]))
    functions = [jax.nn.relu, lambda x: x[:, ::2], jnp.transpose]
    relu, strided, transposed = map(eqx.nn.Lambda, functions)
    model = eqx.nn.Sequential([conv, relu, eqx.nn.MaxPool1d(2, 2), strided, transposed])
    found = dead_shares(lambda m: jax.vmap(m)(X.reshape(2, 1, 12)), model, exclude="layers.0")
    assert list(found.values()) == [0.25] * 5


def test_padded_positions_are_not_taken_for_dead_units():
    class Padded(eqx.Module):
        fc: eqx.nn.Linear
        heads: eqx.nn.Lambda

        def __call__(self, x):
            y = jax.vmap(jax.vmap(self.fc))(x).at[1:].set(0)
            return y, self.heads(y)

    fc = eqx.nn.Linear(4, 8, key=jax.random.key(0))
    model = Padded(fc, eqx.nn.Lambda(lambda y: y.reshape(3, 4, 2)))
    found = dead_shares(lambda m: jax.vmap(m)(X.reshape(2, 3, 1, 4)), model)
    assert found["(model)"] == 0 and np.isnan(found["heads"])


def test_time_steps_that_are_all_padding_kill_no_unit():
    cell = eqx.nn.Lambda(lambda x: x * jnp.array([0, 1, 1, 1]))
    steps = np.concatenate([X, 0 * X]).reshape(4, 3, 4)
    assert dead_shares(lambda cell: jax.lax.map(cell, steps), cell) == {"(model)": 0.25}


def test_one_example_has_no_per_unit_figures():
    layers = [eqx.nn.Linear(4, 8, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu)]
    found = dead_shares(lambda m: jax.lax.map(m, X), eqx.nn.Sequential(layers), include="layers.1")
    assert np.isnan(found["layers.1"])


def test_ragged_and_masked_inputs_count_only_their_values():
    model = eqx.nn.Lambda(lambda xs: jnp.concat([xs[0], xs[1].filled(0)]))
    short = np.ma.masked_invalid(np.where(X[:2] > 0.5, np.nan, X[:2]))
    _, captured = jax.jit(capture(lambda x: model([x, short]), histograms=False))(X)
    for stats, values in zip(
        captured.summary("input").values(), (X, short.compressed()), strict=True
    ):
        assert_describes(stats, values)


def test_a_cell_run_over_time_is_pooled():
    model, x = nn.RNN(nn.SimpleCell(4)), X.reshape(2, 3, 4)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    y, captured = jax.jit(capture(model.apply, include=lambda n: n == "cell"))(variables, x)
    assert_describes(captured.summary("activation")["cell"], np.float64(y))
    assert list(captured.summary("activation")) == ["cell", "cell:1"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_a_stack_that_python_loops_over_is_numbered(wrap):
    class Looped(NnxStack):
        def __call__(self, x):
            through = wrap(lambda block, x: block(x))
            for i in range(DEPTH):
                x = through(jax.tree.map(lambda w, i=i: w[i], self.blocks), x)
            return x

    _, captured = jax.eval_shape(capture(Looped(), include="*.fc"), X)
    assert captured[-1].names == ("blocks.0.fc", "blocks.1.fc", "blocks.2.fc")


def test_nnx_state_changes_as_it_would_have():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    step = nnx.value_and_grad(lambda model: model(X).sum())
    plain, watched = make(), make()
    expected, _ = nnx.jit(step)(plain)
    assert nnx.jit(lambda model: capture(step)(model)[0][0])(watched) == expected
    np.testing.assert_array_equal(watched.layers[0].mean[...], plain.layers[0].mean[...])
    assert watched.layers[1].rngs.count[...] == 1


def test_when_and_branches_leave_empty_rows():
    model = NnxNet()

    @jax.jit
    def step(when, branch):
        def run(model):
            return jax.lax.cond(branch, lambda: model.head(X), lambda: X[:, :2])

        return capture(run, when=when, histograms=False)(model)[1].summary()["head"].size

    assert [step(True, True), step(False, True), step(True, False)] == [12, 0, 0]
    assert capture(model, when=False)(X)[1] == ()


def test_a_capture_is_never_silently_empty():
    model = NnxNet()
    with pytest.raises(ValueError, match="nothing to capture"):
        capture(jnp.tanh)(X)
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        jax.eval_shape(capture(model, include="haed"), X)
    with pytest.raises(TypeError, match=r"module\.apply"):
        capture(nn.Dense(2))

    def looped(model):
        return model.head(jax.lax.while_loop(lambda x: x.max() > 1, model.stem, X))

    with pytest.warns(gv.VitalsWarning, match="'stem.fc', 'stem' ran inside a while_loop"):
        jax.eval_shape(capture(looped), model)


def test_a_function_that_was_compiled_before_is_still_captured():
    weights, forward = build("linen")
    compiled = jax.jit(forward)
    compiled(weights, X)
    for _ in range(2):
        _, captured = jax.eval_shape(capture(compiled), weights, X)
        assert captured[-1].names == ("stem.fc", "stem", "head", "(model)")


def test_the_monitor_takes_a_capture_in_three_ways(tmp_path):
    weights, forward = build("linen")
    tx = gvo.observe(optax.sgd(0.1), every=100, histograms=False, include="*.head.bias")

    @jax.jit
    def step(state, when):
        gradient = jax.grad(lambda w: forward(w, X).sum())
        grads, captured = capture(gradient, when=when, include="head", histograms=False)(weights)
        return tx.update(grads, state)[1], captured

    state = tx.init(weights)
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        for i in range(4):
            state, captured = step(state, i < 3)
            monitor.write(gvo.snapshot(state, captured if i == 0 else None))
            if i == 1:
                monitor.record(i, activations=captured)
            elif i > 1:
                monitor.write(captured)
            monitor.log({"loss": float(i)})
    run = monitor.run
    assert list(run.steps("activation")) == [0, 1, 2]
    np.testing.assert_array_equal(run.series("loss"), [range(4)] * 2)
    np.testing.assert_array_equal(run.series("activation_grad/head/mean")[1], [1, 1, 1])


def test_alike_arrays_are_reduced_by_one_compiled_loop(monkeypatch):
    monkeypatch.setattr(reducer, "_MOST_HELD", 12 * 6 * 8 * 4)
    own = reducer.Reducer(True, None, None, CustomFigures(None))
    arrays = [*np.random.default_rng(0).normal(size=(24, 6, 8)).astype("f4"), np.ones((2, 3), "f4")]
    arrays[3][0, 0] = np.nan
    given = [reducer.Unreduced(x, (-1, None)) for x in arrays]
    compiled = jax.jit(own.reduce_alike).lower(given).compile()
    assert compiled.as_text().count(" sort(") == 3
    for row, each in zip(compiled(given), given, strict=True):
        np.testing.assert_allclose(row[:, :22], each.rows()[:, :22], rtol=1e-4, atol=1e-6)


def test_alike_weights_are_sampled_by_one_compiled_loop():
    random = np.random.default_rng(0)
    shapes = dict(zip("abcdefg", [(600, 500)] * 2 + [(3,)] * 4 + [(2, 5)], strict=True))
    old, grads = ({n: random.normal(size=x).astype("f4") for n, x in shapes.items()} for _ in "12")
    grads["b"][0, :2] = np.nan, 0
    updates = {name: g / 8 for name, g in grads.items()}
    format = SampleFormat(tuple(shapes), True, {})

    def sample(*kinds):
        sampler = Sampler(format, {}, CustomFigures(None), loops=True)
        return sampler.sample(pack_kinds(*kinds), BACKEND)

    traced = jax.jit(sample).trace(old, grads, updates)
    assert str(traced.jaxpr).count("branches=") >= 2
    found = jax.device_get(traced.lower().compile()(old, grads, updates))
    expected = {"param": old, "grad": grads, "update": updates}
    for part in format.measurements(jax.tree.map(np.float64, found)):
        for name, row in zip(part.names, part.stats, strict=True):
            x = expected[part.kind][name].astype("f8")
            assert row[STD] == pytest.approx(np.nanstd(x), 1e-4)
            assert row[NANS].sum() == np.isnan(x).sum()
