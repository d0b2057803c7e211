"""Layers that JAX scans over one stack of weights, named and split as if they were a list."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from gradvitals.core.backend import Array
from gradvitals.tracking.comparison.trace import Trace
from gradvitals.tracking.comparison.weights import by_name, within


def _indexed(name: str, stack: str, index: int) -> str:
    """`name` with an index after its stack. A parameter's name may start with a collection."""
    head, _, tail = f".{name}.".partition(f".{stack}.")
    return f"{head}.{stack}.{index}.{tail}".strip(".")


def unstacked(trace: Trace, lengths: Mapping[str, int]) -> Trace:
    """The trace with `blocks.mlp` as `blocks.0.mlp` and so on, for stacks run a slice at a time."""
    counts = Counter(call.name for call in trace.calls)
    for stack, length in lengths.items():
        if stack and counts[stack] and counts[stack] % length == 0:
            trace = _split(trace, stack, length)
    return trace


def _split(trace: Trace, stack: str, length: int) -> Trace:
    inside = {name for name, spec in trace.specs.items() if within(spec.layer, stack)}
    if any(trace.specs[name].shape[:1] != (length,) for name in inside):
        return trace

    def sliced(arrays: Mapping[str, Array]) -> dict[str, Array]:
        found = {name: x for name, x in arrays.items() if name not in inside}
        for i in range(length):
            found |= {_indexed(n, stack, i): x[i, ...] for n, x in arrays.items() if n in inside}
        return found

    calls, done = [], 0
    for call in trace.calls:
        name = _indexed(call.name, stack, done % length) if within(call.name, stack) else call.name
        calls.append(dataclasses.replace(call, name=name))
        done += call.name == stack
    layers = {
        _indexed(name, stack, i) if within(name, stack) else name: layer
        for name, layer in trace.layers.items()
        for i in range(length)
    }
    weights = by_name(sliced(trace.parameters), layers=layers)
    gradients = sliced(trace.gradients)
    return dataclasses.replace(trace, **vars(weights), calls=calls, gradients=gradients)
