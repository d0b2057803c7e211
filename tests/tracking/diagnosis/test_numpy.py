"""A hand-written NumPy network, recorded with and without its activations."""

import itertools

import numpy as np
import pytest

import gradvitals as gv
from tests.tracking.diagnosis.helpers import X, Y

FUNCTIONS = {
    "relu": (lambda z: np.maximum(z, 0), lambda a: a > 0),
    "tanh": (np.tanh, lambda a: 1 - a * a),
    "sigmoid": (lambda z: (1 + np.tanh(z / 2)) / 2, lambda a: a * (1 - a)),
}


def train(folder, seen, depth=2, function="relu", gain=1.0, rate=0.1, scale=1.0, edit=None):
    random, (forward, slope) = np.random.default_rng(0), FUNCTIONS[function]
    params = {
        f"l{i}": {"w": random.normal(0, gain / a**0.5, (a, b)), "b": np.zeros(b)}
        for i, (a, b) in enumerate(itertools.pairwise([64, *[32] * depth, 10]))
    }
    if edit:
        edit(params)
    with gv.Monitor(folder, diagnose=False) as monitor:
        for step in range(40):
            rows = random.integers(len(X), size=64)
            values, labels = [X.numpy()[rows] * scale], np.eye(10)[Y.numpy()[rows]]
            for i, layer in enumerate(params.values()):
                z = values[-1] @ layer["w"] + layer["b"]
                values.append(z if i == depth else forward(z))
            logs = values[-1] - np.logaddexp.reduce(values[-1], axis=1, keepdims=True)
            delta, grads = (np.exp(logs) - labels) / 64, {}
            for name, below in zip(reversed(params), values[-2::-1], strict=True):
                grads = {name: {"w": below.T @ delta, "b": delta.sum(0)}} | grads
                delta = delta @ params[name]["w"].T * slope(below)
            updates = {n: {k: -rate * g for k, g in layer.items()} for n, layer in grads.items()}
            outputs = dict(zip(params, values[1:], strict=True)) if seen else None
            monitor.record(step, params=params, grads=grads, updates=updates, activations=outputs)
            monitor.log({"loss": -(logs * labels).sum() / 64}, step=step)
            params = {n: {k: p[k] + updates[n][k] for k in p} for n, p in params.items()}
    return gv.diagnose(folder).problems


def constant(params):
    for layer in params.values():
        layer["w"].fill(0.05)


@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"function": "tanh"}, []),
        ({"depth": 10, "function": "sigmoid"}, [("vanishing_gradient", "l0")]),
        ({"depth": 6, "gain": 5.0, "rate": 1e-6}, [("exploding_gradient", "l0")]),
        ({"depth": 3, "edit": lambda p: p["l1"]["b"].fill(-9)}, [("dead_units", "l1")]),
        ({"edit": constant}, [("identical_units", "l0")]),
        ({"scale": 255.0, "rate": 1e-4}, [("unscaled_input", "l0")]),
        ({"rate": 1e-6}, [("updates_too_small",)]),
    ],
)
def test_the_cause_is_found_with_or_without_activations(tmp_path, seen, options, expected):
    assert [(f.kind, *f.where[:1]) for f in train(tmp_path, seen, **options)] == expected


def test_saturation_is_recognised_without_being_told_the_function(tmp_path):
    first = train(tmp_path, True, function="tanh", gain=20.0)[0]
    assert (first.kind, first.where[0]) == ("saturated_units", "l0")


def test_a_pretrained_model_was_trained_with_the_gradients_that_it_has(tmp_path):
    train(tmp_path, False, depth=10, function="sigmoid")
    assert "vanishing_gradient" in gv.diagnose(tmp_path, assume="pretrained").passed
