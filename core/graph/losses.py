"""Recognise the loss functions of a step, and what they are given."""

import re
from collections.abc import Iterator
from typing import Any

from gradvitals.core.graph.ops import (
    DATA,
    MOVES,
    RANDOM,
    WEIGHTS,
    AnyOp,
    Graph,
    Op,
    applies_weights,
    reached,
    upstream,
)
from gradvitals.core.graph.softmax import softmax_at
from gradvitals.core.wiring import pairs_up

_COMMON = re.compile(r"(nll|mse|smooth_l1|huber)_loss|(binary_)?cross_entropy(_with_logits)?")
PAIRWISE = re.compile("mse|l1|smooth_l1|huber|poisson|gaussian")
_LOGARITHM = re.compile("log|entropy|softplus|nll|kl_div|soft_margin")
_GUARDS = ("clamp", "clamp_min", "clip", "max", "maximum")
_SQUARES = ("norm", "linalg_norm", "linalg_vector_norm", "mul", "square", "pow", "integer_pow")
_PICKS = MOVES | {"gather", "dropout"}


def loss_calls(graph: Graph) -> list[dict[str, Any]]:
    """The common loss functions that are trained on, as a run stores them."""
    found: list[dict[str, Any]] = []
    for op in graph.live:
        soft = op.name == "cross_entropy" and all(x.dtype == "float" for x in op.inputs)
        if op.kind == "loss" and _COMMON.fullmatch(op.name) and not soft:
            softmax = softmax_at(op.inputs[0].before() if op.name == "nll_loss" else op)
            logs = softmax is not None and softmax.weights is None
            entry = {
                "function": "cross_entropy" if logs else op.name,
                "reduction": op.options["reduction"],
                "classes": softmax.logits.shape[softmax.axis] if softmax and logs else None,
            }
            found += [entry] * (entry not in found)
    return found


def takes_logarithm(graph: Graph) -> bool:
    """Whether the loss may be a cross-entropy. One that is inside an opaque part may."""
    hidden = body(graph)
    names = (op.name for op in graph.live if op not in hidden and op.kind != "weight")
    return any(map(_LOGARITHM.search, names)) or any(op.kind == "opaque" for op in graph.live)


def sole_loss(graph: Graph) -> Op | None:
    """The loss function whose mean, times a constant, is all that is trained on."""
    op = graph.loss
    while op.kind in ("mul", "div", "view") and sum(x.trained for x in op.inputs) == op.size == 1:
        op = next(x for x in op.inputs if x.trained)
    return op if op.kind == "loss" and op.options["reduction"] == "mean" else None


def likelihoods(graph: Graph) -> Iterator[tuple[Op, Op, int]]:
    """Each operation that takes the labels' entries of an array for their log-likelihoods.

    It comes with that array and its axis of classes. Written out, only a mean and a sign follow.
    """

    def is_linear(op: Op) -> bool:
        scales = op.kind in ("mul", "div") and sum(x.size > 1 for x in op.inputs) < 2
        return scales or op.kind in ("view", "sum") or op.name == "neg"

    last = set(reached([graph.loss], lambda op: op.inputs if is_linear(op) else ()))
    for op in graph.live:
        if op.kind == "loss" and op.name in ("nll_loss", "kl_div"):
            ndim = len(op.inputs[0].shape)
            yield op, op.inputs[0], min(ndim - 1, 1) if op.name == "nll_loss" else ndim - 1
        elif op in last and op.kind == "gather" and op.inputs[-1].origins == DATA:
            pairs = enumerate(zip(op.shape, op.inputs[0].shape, strict=False))
            picked = (axis for axis, (after, before) in pairs if after == 1 < before)
            yield op, op.inputs[0], next(picked, len(op.inputs[0].shape) - 1)
        elif op in last and op.kind == "mul" and len(op.inputs) == 2:
            labels, given = sorted(op.inputs, key=lambda x: x.trained)
            if labels.before().kind == "lookup" and labels.origins == DATA:
                yield op, given, len(given.shape) - 1


def unmasked(op: Op) -> Op:
    """The array that this one is, apart from its shape and from values that are masked out."""
    while True:
        op = op.before(_PICKS)
        trained = [x for x in op.inputs if x.trained]
        by_mask = op.kind == "mul" and any(x.size > 1 and not x.trained for x in op.inputs)
        if len(trained) != 1 or not (by_mask or op.kind == "select"):
            return op
        op = trained[0]


def paired_shapes(op: Op) -> str:
    """The shapes, if an operation pairs each value of an activation with each of other data."""
    compares = op.kind == "loss" and PAIRWISE.match(op.name)
    if not (compares or op.kind in ("add", "sub", "mul", "div")) or len(op.inputs) < 2:
        return ""
    first, second = op.inputs[:2]
    from_data = first.origins & second.origins & DATA and (first.trained or second.trained)
    if not (compares or from_data) or not pairs_up(first.shape, second.shape):
        return ""
    # NumPy's rule may have put an axis of length one before the shorter shape.
    return pairs_up(*(x.shape[1:] if x.shape[0] == 1 else x.shape for x in (first, second)))


def spread_shapes(op: Op) -> str:
    """The shapes, if a vector of predictions meets data whose own columns were paired before, as
    rewards and next values are."""
    compares = op.kind in ("sub", "mul") or (op.kind == "loss" and PAIRWISE.match(op.name))
    if not compares or len(op.inputs) != 2:
        return ""
    data, given = sorted(op.inputs, key=lambda x: x.trained)
    is_square = data.shape == (given.size,) * 2 and data.origins & DATA and not data.trained
    # A column may scale each example's own row, and a quadratic form has the vector twice.
    is_row = given.shape[-1:] == (given.size,) or op.kind == "loss"
    is_form = op.kind == "mul" and any(
        sum(y.trained for y in x.inputs) > 1 for x in op.after() if x.kind == "mul"
    )
    if not (is_square and is_row and given.is_activation and given.size > 1) or is_form:
        return ""
    return f"{given.shape} and {data.shape} broadcast to {data.shape}"


def is_cosine(op: Op) -> bool:
    """Whether an array holds products of unit vectors."""

    def is_unit(x: Op) -> bool:
        if x.kind != "div" or len(x.inputs) != 2:
            return x.name == "normalize"
        vectors, length = x.inputs[0].before(), x.inputs[1]
        while length.kind in ("view", "add") or length.name in _GUARDS:
            length = max(length.inputs, key=lambda each: each.origins)
        if length.name == "sqrt" and (total := length.inputs[0].before(("view", "add"))).axes:
            length = total.inputs[0] if total.kind == "sum" and "mean" not in total.name else length
        return length.name in _SQUARES and all(y.before() is vectors for y in length.inputs)

    factors = op.inputs if op.kind == "product" else ()
    return op.name == "cosine_similarity" or [is_unit(x.before()) for x in factors] == [True] * 2


def idle_term(graph: Graph) -> Op | None:
    """A summand of the loss that comes from trained weights, and passes no gradient to them."""

    def summands(op: Op) -> list[Op]:
        scales = op.kind in ("mul", "div") and sum(bool(x.origins & WEIGHTS) for x in op.inputs) < 2
        is_linear = scales or op.kind in ("add", "view", "sum") or op.name == "neg"
        is_off = op.kind == "mul" and op.options.get("constant") == 0
        return [x for x in op.inputs if x.size == 1] if is_linear and not is_off else []

    idle = (op for op in reached([graph.loss], summands) if not (op.trained or summands(op)))
    # A term that is also trained on is there to change the value of the loss, and not its gradient.
    idle = (op for op in idle if op.before(("view", "detach")) not in graph.live)
    idle = (op for op in idle if op.options.get("constant") != 0)
    found = (op for op in idle if any(x.trained for x in upstream([op])))
    return next(found, None) if graph.loss.trained else None


def draws_of_one_key(graph: Graph) -> tuple[Op, Op] | None:
    """Two draws that share a key. An image and its mask may well share one, for the same flip."""

    def is_normal(draw: Op) -> bool:
        made = reached([draw], lambda op: (x for x in op.users if x.origins == RANDOM))
        return any(op.name == "erf_inv" for op in made)

    first = dict[Op, Op]()
    for op in (op for op in graph.ops if op in graph.used and "key" in op.options):
        other = first.setdefault(op.options["key"], op)
        if other.source != op.source and (other.shape != op.shape or is_normal(op)):
            return other, op
    return None


def body(graph: Graph[AnyOp]) -> set[AnyOp]:
    """The model proper: all that comes before its last weights. What follows is the loss."""
    layers = [op for op in graph.live if applies_weights(op)]
    last = [x for op in layers if labels_of(op) for x in op.inputs if x.trained]
    return upstream([*last, *(op for op in layers if not labels_of(op))])


def labels_of(op: AnyOp) -> AnyOp | None:
    """The labels of an operation that may be a fused loss, which also applies the last layer."""
    if op.kind not in ("loss", "opaque") or not applies_weights(op):
        return None
    labels = (x for x in op.inputs if x.dtype == "int" and x.origins == DATA and x.size > 1)
    return next(labels, None) if any(x.is_activation for x in op.inputs) else None


def fused_loss(graph: Graph) -> tuple[Op, Op] | None:
    """The hidden states and the labels of a loss whose logits are never whole."""
    for op, labels in ((op, x) for op in graph.live if (x := labels_of(op))):
        if op not in body(graph):
            hidden = next(x for x in op.inputs if x.is_activation)
            return hidden.before(("view", "gather")), labels
    return None


def has_latent(graph: Graph) -> bool:
    """Whether a layer reads normal noise that another layer has scaled."""
    scaled = [op for op in body(graph) if op.kind == "mul" and op.is_activation]
    factors = [x.before() for op in scaled for x in op.inputs]
    # Written out, a normal draw is a multiple of the inverse error function of a uniform one.
    factors += [x for op in factors if op.origins == RANDOM for x in op.inputs]
    return any(x.name.startswith(("randn", "normal", "erf_inv")) for x in factors) or any(
        map(_scales_given_noise, scaled)
    )


def _scales_given_noise(op: Op) -> bool:
    """Whether the exponential of a layer's output scales an array of the batch, for a sum.

    A flow's coupling does so too, but to the array that the layer has read.
    """
    factors = {x.before().kind: x.before() for x in op.inputs if x.size == op.size}
    if factors.keys() != {"exp", "data"} or not any(x.kind == "add" for x in op.after()):
        return False
    return factors["data"] not in upstream([factors["exp"]])


def uniform_for_normal(graph: Graph) -> Op | None:
    """A uniform draw from zero up, where normal noise belongs: a spread from a layer scales it, or
    it is both mixed into the input and predicted."""
    inside = body(graph)
    for draw in (op for op in graph.ops if op in inside and op.options.get("from_zero")):
        sums = (op for op in draw.after((*MOVES, "mul")) if op.kind == "add" and op in inside)
        is_mixed = any(op.origins & DATA and op.size == draw.size for op in sums)
        for op in (op for op in draw.after() if op in graph.live and len(op.inputs) == 2):
            other = next(x for x in op.inputs if x.trained)
            is_spread = op.kind == "mul" and other.before().name in ("exp", "softplus")
            is_error = is_mixed and op.kind in ("loss", "sub") and op not in inside
            if other.size == draw.size and (is_spread or is_error):
                return draw
    return None


def samples_its_targets(graph: Graph) -> bool:
    """Whether the loss scores what was drawn from the model's output, as a policy gradient does."""
    return any(
        op.name == "normal" or (op.name in ("multinomial", "bernoulli") and op.origins & WEIGHTS)
        for op in graph.used - body(graph)
    )
