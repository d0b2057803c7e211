"""Recognise what a loss assumes of its targets."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradvitals.core.graph.losses import PAIRWISE, body
from gradvitals.core.graph.ops import DATA, Graph, Op
from gradvitals.core.graph.softmax import softmaxes

RANGES = {
    **dict.fromkeys(("relu", "softplus"), (0.0, math.inf)),
    **dict.fromkeys(("sigmoid", "logistic"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "lstm", "gru", "rnn_tanh"), (-1.0, 1.0)),
}
"""The limits of some functions' values."""
_SOFTMAX_LOSS = re.compile("(binary_)?cross_entropy")


class Assumption(NamedTuple):
    what: Literal[
        "range",  # they are within the `RANGES` of `op`
        "binary",  # they are within 0 to 1
        "distribution",  # they add up to 1 along their last axis
        "classes",  # they are less than the length of the last axis of `op`
        "transcript",  # each sequence is free of the `blank` of `op`, but for its padding
    ]
    op: Op
    targets: Op
    """An array of the batch, which the loss reads with its values unchanged."""


def assumptions(graph: Graph) -> Iterator[Assumption]:
    hidden = body(graph)
    found = {x.result: x for x in softmaxes(graph.live) if x.axis == len(x.logits.shape) - 1}
    # A loss that is written out picks the first column of other arrays too, after the blank's.
    for op in {op.source: op for op in reversed(graph.live) if "blank" in op.options}.values():
        # Written out, it picks the blank's column, and the labels' with one-hot vectors.
        hot = (x.inputs[0] for x in graph.ops if x.kind == "lookup" and x.source == op.source)
        labels = op.inputs[1] if op.inputs[1:] else next(hot, op)
        if (targets := labels.before(("view",))).kind == "data":
            yield Assumption("transcript", op, targets)
    for op in (op for op in graph.live if op not in hidden and len(op.inputs) == 2):
        given, read = sorted(op.inputs, key=lambda x: not x.trained)
        read = read.inputs[0] if read.name == "neg" and op.kind == "mul" else read
        last, targets = given.before(), read.before(("view",))
        if targets.kind == "lookup" and not targets.inputs[1:] and targets.origins == DATA:
            if (ids := targets.inputs[0].before(("view",))).kind == "data":
                yield Assumption("classes", targets, ids)
        elif targets.kind != "data":
            continue
        elif op.kind == "sub" or (op.kind == "loss" and PAIRWISE.match(op.name)):
            if last.name in RANGES and not any("weight_hr" in x.name for x in last.inputs):
                yield Assumption("range", last, targets)
        elif op.name == "binary_cross_entropy_with_logits" or _is_binary_term(op, last, targets):
            yield Assumption("binary", op, targets)
        elif targets.shape == given.shape and len(given.shape) == 2:
            softmax = found.get(given)
            written_out = op.kind == "mul" and softmax is not None and softmax.weights is None
            if written_out or (_SOFTMAX_LOSS.fullmatch(op.name) and (op.axes or softmax)):
                yield Assumption("distribution", op, targets)


def _is_binary_term(op: Op, logs: Op, targets: Op) -> bool:
    """Weights and advantages multiply a log-sigmoid too, but are not also subtracted from 1."""
    is_term = op.kind == "mul" and logs.name == "log_sigmoid"
    return is_term and any(x.kind == "sub" for x in targets.after(("view",)))
