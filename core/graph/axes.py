"""Recognise an operation that takes one axis of an array for another."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from gradvitals.core.graph.attention import attention_at, weighs_values
from gradvitals.core.graph.layers import linear_layer
from gradvitals.core.graph.losses import likelihoods
from gradvitals.core.graph.ops import DATA, RANDOM, Graph, Op, from_product
from gradvitals.core.graph.softmax import Softmax, softmaxes

_RESHAPES = ("view", "reshape", "view_as", "reshape_as")
_LAYERS = ("product", "convolution", "attention", "recurrent")
_MATMULS = ("matmul", "bmm", "mm")
_FEWEST_POSITIONS = 5
"""A table of so few rows may be one of segments or modalities."""


def regroupings(before: Sequence[int], after: Sequence[int]) -> Iterator[list[list[int]]]:
    """The axes that a reshape neither keeps, splits nor merges: their lengths before and after.

    >>> list(regroupings((8, 20, 3), (8, 3, 20))), list(regroupings((8, 20, 6), (160, 2, 3)))
    ([[[20, 3], [3, 20]]], [])
    """
    sides = [
        list(zip(shape, itertools.accumulate(shape, operator.mul), strict=True))
        for shape in (before, after)
    ]
    cuts = sorted({end for _, end in sides[0]} & {end for _, end in sides[1]})
    for low, high in itertools.pairwise([0, *cuts]):
        group = [[n for n, end in side if n > 1 and low < end <= high] for side in sides]
        if all(len(lengths) > 1 for lengths in group):
            yield group


def scrambles(op: Op) -> bool:
    """Whether a reshape moves an axis to another place, as only a transpose can, for a layer."""
    if op.name not in _RESHAPES or not op.origins & DATA or not op.inputs:
        return False
    # Relative positions are skewed by padding and reshaping.
    if op.inputs[0].before(("view",)).name == "pad":
        return False
    users = (x for x in op.after(("view", "add", "dropout")) if x.kind in _LAYERS)
    if (reader := next(users, None)) is None:
        return False
    for before, after in regroupings(op.inputs[0].shape, op.shape):
        ends = [itertools.accumulate(lengths, operator.mul) for lengths in (before, after)]
        nested = all(max(pair) % min(pair) == 0 for pair in itertools.product(*ends))
        # Frames are stacked, and heads folded, by such a reshape. Its lengths can agree by chance.
        by_chance = nested and len(before) == len(after) == 2 and reader.kind != "convolution"
        if not by_chance and not set(before).isdisjoint(after):
            return True
    return False


def _attentions(graph: Graph) -> Iterator[Softmax]:
    found = (x for x in softmaxes(graph.live) if weighs_values(x))
    return (x for x in found if attention_at(x.reader, x.axis))


def softmax_beside_classes(graph: Graph) -> tuple[Softmax, int] | None:
    """A layer's log-softmax along the positions, with the number of classes that a loss picks from.

    The scores of two sets' matches come from no layer, and may be normalised along either.
    """
    logs = {x.result: x for x in softmaxes(graph.live) if not x.weights and linear_layer(x.logits)}
    for op, given, axis in likelihoods(graph):
        if op.name != "kl_div" and (softmax := logs.get(given.before(("view",)))):
            shape, classes = softmax.logits.shape, given.shape[axis]
            if len(shape) > 2 and shape[-1] == classes != shape[softmax.axis]:
                return softmax, classes
    return None


def softmax_beside_keys(graph: Graph) -> Softmax | None:
    """Attention whose weights add up to 1 along another axis than the one they are summed over."""

    def carries(op: Op, weights: Op) -> bool:
        drops = op.kind in ("dropout", "select") or sum(x.size > 1 for x in op.inputs) == 1
        return op.shape == weights.shape and drops and op.kind not in ("view", "recurrent", "other")

    for softmax in _attentions(graph):
        weights = softmax.last
        while len(users := [x for x in weights.users if x in graph.live]) == 1:
            op, ndim = users[0], len(weights.shape)
            if op.kind == "product":
                usual = ((ndim - 1,), (ndim - 2,)) if op.name in _MATMULS else ()
                summed = zip(op.inputs, op.options.get("summed", usual), strict=False)
                if any(x is weights and axes and softmax.axis not in axes for x, axes in summed):
                    return softmax
            if not (carries(op, weights) or (op.kind == "view" and op.name == "dropout")):
                break
            weights = op
    return None


def attention_across_heads(graph: Graph) -> tuple[Op, int] | None:
    """Attention whose keys are the pieces of one position's features, with their number."""
    found: list[tuple[Op, Op, tuple[int, ...]]] = []
    for x in _attentions(graph):
        shape = tuple(n for n in x.logits.shape if n > 1)
        if len(shape) == 4 and shape[2] == shape[3] == x.logits.shape[x.axis]:
            product = from_product(x.reader.inputs[0], "join")[-1]
            found.append((x.reader, product.inputs[1], shape[:3]))
    for op in (op for op in graph.live if op.kind == "attention" and len(op.shape) == 4):
        keys = op.inputs[1]
        found.append((op, keys, tuple(keys.shape[axis] for axis in (op.axes or range(4))[:3])))
    for op, keys, (examples, heads, length) in found:
        layer = keys.before()
        if linear_layer(layer) and layer.shape[:-1] == (examples, heads) and 1 < length != heads:
            return op, length
    return None


def constant_positions(graph: Graph) -> tuple[Op, Op, int] | None:
    """A position encoding that is equal along the axis of attention, while no other one differs.

    It comes after the operation that applies it, and before the number of positions.
    """
    lengths = {x.logits.shape[x.axis] for x in _attentions(graph)}
    fused = (op for op in graph.live if op.kind == "attention")
    lengths |= {op.inputs[1].shape[op.axes[-2] if op.axes else -2] for op in fused}
    if len(lengths) != 1 or (length := lengths.pop()) < _FEWEST_POSITIONS:
        return None
    applied = (op for op in graph.live if op.kind in ("add", "mul") and op.is_activation)
    tables = [(op, x) for op in applied for x in op.inputs if not x.origins & (DATA | RANDOM)]
    # A mask has the positions twice, and a bias by distance does too.
    if any(x.shape.count(length) == 1 for _, x in tables):
        return None
    found = ((op, x) for op, x in tables if len(op.shape) > 2 and _misses_positions(op, x, length))
    return next(((op, x, length) for op, x in found if _encodes_positions(x, length)), None)


def _misses_positions(op: Op, table: Op, length: int) -> bool:
    """Whether a table is one row, or has one for each example, or for each of a layer's heads."""
    rows = (*[1] * len(op.shape), *table.shape)[-len(op.shape) : -1]
    if math.prod(rows) == 1:
        return length in op.shape[:-1]
    are_heads = any(len(x.before().shape) == 3 for x in op.inputs if x.is_activation)
    varying = [axis for axis, n in enumerate(rows) if n > 1]
    return op.shape[1] == length and varying == ([0] if len(rows) == 2 else [2] * are_heads)


def _encodes_positions(x: Op, length: int) -> bool:
    """Whether it holds waves, or is some rows of a table that has one for each position."""
    x = x.before(("view",))
    if x.kind != "slice" or x.name == "carried" or length in x.shape:
        return x.name in ("sin", "cos") and x.size > 1 and length not in x.shape
    *rows, width = [1, *(n for n in x.inputs[0].shape if n > 1)]
    return length <= math.prod(rows) != x.size // width and x.shape[-1:] == (width,)
