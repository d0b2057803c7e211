"""Recognise how the layers are connected."""

from collections.abc import Callable, Iterable, Sequence

from gradvitals.core.graph.ops import MOVES, Graph, Op, applies_weights
from gradvitals.core.names import layer_of

_NEAREST = 8
"""In a residual network every earlier block feeds a layer, and only the latest are kept."""


def layers_of(op: Op) -> list[str]:
    """The layers whose trained weights an operation applies."""
    weights = [] if op.kind in MOVES else [x.before() for x in op.inputs]
    names = (layer_of(x.name) for x in weights if x.kind == "weight" and x.trained and x.name)
    return list(dict.fromkeys(names))


def modules_around(op: Op) -> list[str]:
    """The modules of the model that were running, from the one that the program itself called."""
    scopes = op.scope.stack() if op.scope else ()
    return [scope.name for scope in scopes if scope.name is not None][::-1]


def entry_of(op: Op) -> str | None:
    return next(iter(modules_around(op)), None)


def network_of(graph: Graph) -> str | None:
    """The innermost module that applies all the weights. A wrapper may add the loss to it."""
    stacks = [modules_around(op) for op in graph.used if applies_weights(op)]
    shared = [names[0] for names in zip(*stacks, strict=False) if len(set(names)) == 1]
    return shared[-1] if shared else None


def follows(
    ops: Iterable[Op], layers: Callable[[Op], Sequence[str]] = layers_of
) -> dict[str, list[str]]:
    """For each layer, the nearest layers that feed it, so that branches are not read as a stack."""
    found: dict[str, list[str]] = {}
    places: dict[str, int] = {}
    feeding: dict[Op, Sequence[str]] = {}
    for op in ops:
        before = {name for x in op.inputs for name in feeding.get(x, ())}
        feeding[op] = nearest = sorted(before, key=places.__getitem__)[-_NEAREST:]
        if own := layers(op):
            feeding[op] = own
            # A layer that is called again keeps the place of its first call.
            for layer in own:
                places.setdefault(layer, len(places))
                found.setdefault(layer, [name for name in nearest if name not in own])
    return found


def linear_layer(op: Op) -> Op | None:
    """The product or convolution with weights whose result this is, with any bias added."""
    op = op.before()
    if op.kind == "add" and sum(x.is_weight for x in op.inputs) == 1 and op.inputs[1:]:
        op = next(x for x in op.inputs if not x.is_weight).before()
    is_linear = op.kind in ("product", "convolution") and not op.is_weight
    return op if is_linear and any(x.is_weight for x in op.inputs[:2]) else None


def input_of(layer: Op) -> Op:
    """What a `linear_layer` is applied to."""
    return next(x for x in layer.inputs if not x.is_weight)


def linear_pairs(graph: Graph) -> list[tuple[Op, Op]]:
    """The linear layers whose output goes into another one, and nowhere else."""
    pairs = []
    for second in graph.live:
        if linear_layer(second) is second and (first := linear_layer(x := input_of(second))):
            while x is not first and sum(user in graph.live for user in x.users) == 1:
                x = input_of(x)
            alone = sum(user in graph.live for user in first.users) == 1
            if x is first and alone and layers_of(first) and layers_of(second):
                pairs.append((first, second))
    return pairs
