"""The wiring mistakes that a step's graph shows by itself, with no experiment and no training.

Each is a function of the graph, named after its kind. `run`, `check` and `watch` call them all.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from gradvitals.core.graph import axes, losses
from gradvitals.core.graph.layers import follows, input_of, layers_of, linear_layer, linear_pairs
from gradvitals.core.graph.links import Site
from gradvitals.core.graph.losses import body, likelihoods, paired_shapes, spread_shapes, unmasked
from gradvitals.core.graph.ops import DATA, WEIGHTS, Graph, Op, applies_weights, reached
from gradvitals.core.graph.softmax import Softmax, constant_softmaxes, softmaxes
from gradvitals.tracking.diagnosis import wiring_findings as worded
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.records import MODEL

_ARITHMETIC = ("view", "add", "sub", "mul", "div", "loss")
_DISTANCES = re.compile(r"abs|(integer_)?pow|square|sqrt|neg|m(in|ax)(imum)?")
_BOUNDS = {"relu": "below 0", "softplus": "below 0", "tanh": "outside -1 to 1"}
_MANY_CLASSES = 8
"""Among this many, logits within -1 to 1 can give the right one a probability of at most a half."""


def place_of(op: Op | Site) -> tuple[str, ...]:
    """Where a finding about an operation points: its module, then its line."""
    return tuple(filter(None, [MODEL if op.module == "" else op.module, op.source]))


def is_users(source: str) -> bool:
    return "-packages" not in source.partition(": ")[0]


def loss_broadcast(graph: Graph) -> Finding | None:
    """Each prediction is compared with every target, and only a mean or a sum follows.

    Losses that compare all pairs on purpose reduce one axis first, apply a kernel, or also pair the
    predictions with each other.
    """

    def is_plain(op: Op) -> bool:
        is_elementwise = op.kind in _ARITHMETIC or (_DISTANCES.fullmatch(op.name) and not op.axes)
        return bool(is_elementwise) or (op.kind == "sum" and op.size == 1)

    spread = {op: spread_shapes(op) for op in graph.live}
    paired = {op: shapes for op in graph.live if (shapes := paired_shapes(op) or spread[op])}
    meant = any(all(x.trained for x in op.inputs[:2]) for op in paired if op.kind != "loss")
    last = set(reached([graph.loss], lambda op: op.inputs if is_plain(op) else ()))
    for op, shapes in paired.items():
        vectors = spread[op] or all(x.size == max(x.shape) for x in op.inputs[:2])
        if op.kind == "loss" or (op in last and vectors and not meant):
            evidence = {"examples": float(max(op.inputs[0].shape))}
            return worded.loss_broadcast(f"The shapes {shapes}", evidence).at(place_of(op))
    return None


def examples_mixed(graph: Graph) -> Finding | None:
    """The classes are picked from a log-softmax that was taken along the batch."""
    along_batch = {x.result: x for x in softmaxes(graph.live) if not x.axis and not x.weights}
    for op, given, axis in likelihoods(graph):
        # A ranking loss takes a softmax over one score for each example.
        if given in along_batch and axis == 1 and len(given.shape) == 2 and op.name != "kl_div":
            found = worded.softmax_over_examples(given.shape[0])
            return found.at(place_of(along_batch[given].reader)) if given.shape[1] > 1 else None
    return None


def constant_softmax(graph: Graph) -> Finding | None:
    """All of the gradient, or all of one layer's, passes through a softmax over one value, which is
    always 1."""
    if not (constant := dict(constant_softmaxes(graph.live))):
        return None
    around = set(reached([graph.loss], lambda x: () if x in constant else x.inputs))
    if any(applies_weights(x) and x.trained for x in around):
        # Attention to a single key is constant too, and may be meant. Its scores are no layer's.
        cut_off = (
            op
            for op, logits in constant.items()
            if op.size > 1 and linear_layer(logits) and logits.before() not in around
        )
        if (op := next((x for x in cut_off if is_users(x.source)), None)) is None:
            return None
        message = (
            f"A softmax runs along an axis of length 1 of the scores {op.shape}, so every weight "
            "is 1, and the layer that gives the scores gets no gradient."
        )
        advice = "Take the softmax along the axis of the items that it is to weigh."
        return Finding("constant_softmax", place_of(op), None, "warning", message, advice)
    return Finding(
        "constant_softmax",
        place_of(next(iter(constant))),
        None,
        "error",
        "A softmax is taken over a single output, so it is always 1, and no gradient passes it.",
        "For one output use binary_cross_entropy_with_logits and no softmax. Or give the last "
        "layer an output for each class.",
    )


def wrong_axis(graph: Graph) -> Finding | None:
    """A reshape, a softmax, attention or a position encoding takes one axis for another."""
    # What a library's own models do is by design.
    if op := next((x for x in graph.ops if axes.scrambles(x) and is_users(x.source)), None):
        message = (
            f"{op.inputs[0].shape} is reshaped to {op.shape}. That keeps the order of the values, "
            "so it mixes the axes up instead of moving them."
        )
        advice = "Move axes with permute or transpose. Reshape only to split or merge them."
    elif (softmax := axes.softmax_beside_keys(graph)) and is_users(softmax.reader.source):
        op = softmax.reader
        message = (
            f"Attention's softmax runs along axis {softmax.axis} of {softmax.logits.shape}, which "
            "is not that of the keys. So the weights of a query do not add up to 1."
        )
        advice = "Take the softmax along the keys, which are usually on the last axis."
    elif (beside := axes.softmax_beside_classes(graph)) and is_users(beside[0].reader.source):
        op, (softmax, classes) = beside[0].reader, beside
        message = (
            f"The log-softmax runs along axis {softmax.axis} of {softmax.logits.shape}, and the "
            f"labels pick from the {classes} classes of the last. So their probabilities do not "
            "add up to 1."
        )
        advice = "Take the log-softmax along the last axis."
    elif (across := axes.attention_across_heads(graph)) and is_users(across[0].source):
        op = across[0]
        message = (
            f"Attention runs across the {across[1]} heads of each position, and not across the "
            "positions. So no position sees another."
        )
        advice = (
            "Swap the axes of the heads and the positions. torch's attention takes (batch, heads, "
            "positions, width), and jax.nn's takes (batch, positions, heads, width)."
        )
    elif (encoding := axes.constant_positions(graph)) and is_users(encoding[0].source):
        op, table, length = encoding
        message = (
            f"A position encoding of shape {table.shape} is applied to {op.shape}, and is equal at "
            f"all {length} positions. So attention cannot tell their order."
        )
        advice = (
            "Take a row of the table for each position, as in table[:, :x.shape[1]], and put those "
            "on the axis where the positions are at that point."
        )
    else:
        return None
    return Finding("wrong_axis", place_of(op), None, "warning", message, advice)


def excessive_dropout(graph: Graph) -> Finding | None:
    """Dropout comes after the last layer."""
    given = (op.inputs[0].before() for op in graph.live if op.kind == "loss")
    dropped = (op for op in given if op.kind == "dropout" and linear_layer(op.inputs[0]))
    if (op := next(dropped, None)) is None:
        return None
    message = "Dropout zeroes the predictions themselves, which the model cannot make up for."
    advice = "Put the dropout before the last layer."
    return Finding("excessive_dropout", place_of(op), None, "warning", message, advice)


def repeated_randomness(graph: Graph) -> Finding | None:
    """One key feeds two draws of a step."""
    if (draws := losses.draws_of_one_key(graph)) is None:
        return None
    message = "Two draws of one step use the same key, so they get the same random bits."
    advice = "Give each draw a key of its own: first, second = jax.random.split(key)."
    where = draws[1].source, draws[0].source
    return Finding("repeated_randomness", where, None, "warning", message, advice)


def uniform_noise(graph: Graph) -> Finding | None:
    """A diffusion's or a VAE's noise is drawn uniformly from zero up, and not from a normal."""
    op = losses.uniform_for_normal(graph)
    return None if op is None else worded.uniform_noise().at(place_of(op))


def double_softmax(graph: Graph) -> Finding | None:
    """The loss gets probabilities, and treats them as logits."""
    probabilities = {x.weights: x for x in softmaxes(graph.live) if x.weights}
    for softmax in _of_the_loss(graph):
        if first := probabilities.get(unmasked(softmax.logits)):
            return _twice("softmax", first.reader, softmax.reader)
    for op in graph.live:
        takes_logits = op.name in ("binary_cross_entropy_with_logits", "log_sigmoid")
        if takes_logits and (squashed := unmasked(op.inputs[0])).kind == "sigmoid":
            return _twice("sigmoid", squashed, op)
        if takes_logits and (first := probabilities.get(squashed)):
            message = "A binary cross-entropy takes the probabilities of a softmax for logits."
            return _twice("softmax", first.reader, op).at(message=message)
    return None


def _twice(function: str, first: Op, second: Op) -> Finding:
    return worded.double_softmax(function).at(_places(first, second))


def wrong_loss_input(graph: Graph) -> Finding | None:
    """A loss gets its arguments swapped, or expects log-probabilities and gets none."""
    if op := next(filter(_has_arguments_swapped, graph.live), None):
        message = "The cross-entropy gets the targets as its predictions, and the other way round."
        advice = "Pass the model's output first, and the targets second."
        return Finding("wrong_loss_input", place_of(op), None, "error", message, advice)
    every = list(softmaxes(graph.live))
    # A cross-entropy may be written as the label's logit less a logsumexp.
    normalised = {x.logits.before() for x in every}
    for op, array, _ in likelihoods(graph):
        given = unmasked(array)
        are_probabilities = any(x.weights is given for x in every)
        if are_probabilities or (linear_layer(given) and given not in normalised):
            what = "probabilities" if are_probabilities else "logits"
            return Finding(
                "wrong_loss_input",
                _places(given, op),
                None,
                "error" if what == "logits" else "warning",
                f"The loss takes {what} for log-probabilities, so it goes below zero.",
                "Give nll_loss or kl_div the log_softmax of the logits, or use cross_entropy.",
            )
    return None


def _has_arguments_swapped(op: Op) -> bool:
    if op.kind == "loss":
        is_entropy = "cross_entropy" in op.name and not op.options["projects"]
        return is_entropy and not op.inputs[0].origins & WEIGHTS
    logs = (x.before() for x in op.inputs if x.origins == DATA and op.kind == "mul")
    written_out = any(x.kind == "log_softmax" or x.name == "log_sigmoid" for x in logs)
    return written_out and any(
        linear_layer(x.inputs[0] if x.name == "neg" else x) for x in op.inputs
    )


def bounded_output(graph: Graph) -> Finding | None:
    """An activation after the last layer limits the logits."""
    for softmax in _of_the_loss(graph):
        op = softmax.logits.before()
        if losses.is_cosine(unmasked(op)) and op.shape[-1:] >= (_MANY_CLASSES,):
            message = "The logits are cosines, within -1 to 1, so their softmax stays nearly flat."
            advice = "Divide them by a temperature, such as 0.07."
            return Finding("bounded_output", place_of(op), None, "warning", message, advice)
        limits = "outside 0 to 1" if op.kind == "sigmoid" else _BOUNDS.get(op.name)
        if limits and linear_layer(op.inputs[0]):
            function = {"relu": "ReLU", "logistic": "sigmoid"}.get(op.name, op.name)
            return Finding(
                "bounded_output",
                _places(op, softmax.reader),
                None,
                "info" if function == "softplus" else "warning",
                f"The model ends in a {function}, so its output is never {limits}, and the loss "
                "takes these values as logits.",
                f"Remove the last {function}, and give the loss the last layer's own output.",
            )
    return None


def missing_activation(graph: Graph) -> Finding | None:
    """No function but linear ones lies between the layers, so they amount to a single one."""
    pairs = {(layers_of(a)[0], layers_of(b)[0]): (a, b) for a, b in linear_pairs(graph)}
    chain = list(itertools.pairwise(follows(graph.live))) if pairs else []
    whole = bool(chain) and set(chain) <= pairs.keys()
    # A narrow layer can be meant as a projection, or as a low-rank factor.
    than = min if whole else max
    wasted = [k for k, (a, b) in pairs.items() if a.size > than(input_of(a).size, b.size)]
    # So can one of the same width, but not several in a row.
    firsts = {first for first, _ in pairs}
    level = [k for k, (a, b) in pairs.items() if k[1] in firsts and a.size == b.size]
    whole, wasted = whole or (bool(level) and len(pairs) + 1 >= len(chain)), wasted or level
    if not wasted:
        return None
    return Finding(
        "missing_activation",
        tuple(first for first, _ in wasted),
        None,
        "warning" if whole or len(wasted) > 1 else "info",
        f"The output of {wasted[0][0]} goes straight into {wasted[0][1]}, so the two can do no "
        "more than one linear layer."
        + f" So it is in {len(pairs)} of {len(chain)} places."
        * (len(pairs) > 1),
        f"Put a ReLU or GELU after {wasted[0][0]}, and use its result.",
        {"pairs": len(wasted)},
    )


def no_gradient(graph: Graph) -> Finding | None:
    """A term of the loss is a constant: it is cut off, or is a gradient that has no graph."""

    def terms(op: Op) -> Iterable[Op]:
        # A gradient that weighs another term, or disturbs an input, is meant to be a constant.
        weighs = op.kind in ("mul", "div") and len(set(op.inputs)) > 1
        ends = op.kind in ("detach", "round") or op.options.get("cuts") or applies_weights(op)
        return () if ends or (weighs and all(x.origins & WEIGHTS for x in op.inputs)) else op.inputs

    if op := next((x for x in reached([graph.loss], terms) if x.options.get("cuts")), None):
        message = "The loss uses a gradient that was taken without a graph of its own"
        advice = "Pass create_graph=True to torch.autograd.grad."
    elif op := losses.idle_term(graph):
        message = "A term of the loss comes from the model, but has no gradient"
        advice = "Look in it for a detach, item, no_grad, stop_gradient, argmax or comparison."
    else:
        return None
    message += ", so nothing is trained through it."
    return Finding("no_gradient", place_of(op), None, "warning", message, advice)


def _of_the_loss(graph: Graph) -> Iterator[Softmax]:
    """The log-softmaxes that no layer reads."""
    hidden = body(graph)
    return (x for x in softmaxes(graph.live) if x.weights is None and x.last not in hidden)


def _places(output: Op, loss: Op) -> tuple[str, ...]:
    """The module that makes the output and the layer before it, if any does, and both lines."""
    earlier = reached([output], lambda op: (x for x in op.inputs if x.trained))
    layer = [] if output.module is None else next(filter(None, map(layers_of, earlier)), [])
    return tuple(filter(None, [output.module, *layer, output.source, loss.source]))


MISTAKES: tuple[Callable[[Graph], Finding | None], ...] = (
    loss_broadcast,
    examples_mixed,
    constant_softmax,
    double_softmax,
    wrong_loss_input,
    bounded_output,
    missing_activation,
    no_gradient,
    wrong_axis,
    excessive_dropout,
    repeated_randomness,
    uniform_noise,
)


def mistakes_in(graph: Graph) -> list[Finding]:
    return [found for mistake in MISTAKES if (found := mistake(graph))]
