"""Recognise a training loss where it is computed again, as in an evaluation.

An array that comes from the model's output is described as a weighted sum of nonlinear functions
of that output. Two numbers are the same loss if they have the same functions with the same signs,
however each was spelt. Their weights then give the factor between them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from gradvitals.core.graph.ops import Op
from gradvitals.core.graph.softmax import maximum_behind, softmax_at

_MOVES = ("view", "slice", "detach", "gather", "join")
_SUMS = ("sum", "mean", "reduce_sum")
_SQUARES = ("pow", "ipow", "square", "integer_pow")
_ERRORS = {"mse_loss": "square", "l1_loss": "abs"}
_MOST_PARTS = 32


class Curve(NamedTuple):
    """A nonlinear function of the model's output. With no name, it is that output."""

    depth: int = 0
    name: str = ""
    operands: int = 0
    """A hash of their forms."""


Form: TypeAlias = tuple[tuple[Curve, bool], ...]
"""The curves of a value, in order, and whether each has a negative weight."""


class Value(NamedTuple):
    """An array whose mean is the weighted sum of the means of some curves."""

    parts: tuple[tuple[Curve, float], ...] = ((Curve(), 1.0),)
    terms: int = 0
    """For a number: of how many values it is the mean or the sum."""
    summed: int = 0
    """By how much a sum has multiplied the weights, until it is divided."""
    is_vague: bool = False
    """Whether a mask, another array or a count has also scaled it, by an unknown amount."""
    adjustments: tuple[object, ...] = ()
    """What has been done to a number with constants, as in `1 - x` or `x / micro_batches`."""
    is_counted: bool = False
    """Whether a sum has been divided by an array, which may count only some of its values."""

    @property
    def form(self) -> Form:
        return tuple((curve, _is_negative(weight)) for curve, weight in self.parts)

    @property
    def depth(self) -> int:
        """A loss has more than any of its terms."""
        return sum(curve.depth for curve, _ in self.parts)

    @property
    def is_accuracy(self) -> bool:
        return [curve.name for curve, _ in self.parts] == ["is_right"]

    def times(self, factor: float) -> "Value":
        return self._replace(parts=_in_order((x, weight * factor) for x, weight in self.parts))

    def averaged(self) -> "Value":
        """A sum, divided by the number of values that count."""
        return self.times(1 / (self.summed or 1))._replace(summed=0, is_vague=False)


class Match(NamedTuple):
    factor: float
    """What brings a number to the scale that the training loss has at that point."""
    rest: float
    """By how much training multiplies it from there on, as in `loss / micro_batches`."""
    depth: float
    """How much of that loss it is."""
    is_exact: bool
    """False if more has been done to it than to that loss, as when it is added to a total."""


class Losses(dict[Form, dict[tuple[object, ...], Value]]):
    """A training loss, the numbers on the way to it, and its terms that are a library's loss."""

    def __init__(
        self, ops: Iterable[Op], loss: Op | None, is_output: Callable[[Op], bool] = bool
    ) -> None:
        self.forms = forms = Forms()
        made = [op for op in ops if forms.add(op, is_output(op))]
        if loss is None or (whole := forms.get(loss)) is None:
            return
        # A sum that is divided later is on another scale than the loss.
        terms = [x for x in made if x.kind == "loss" and (whole.summed or not forms[x].summed)]
        way = [loss]
        while len(given := [x for x in way[-1].inputs if x in forms]) == 1 == given[0].size:
            way += given
        way = [x for x in reversed(way) if forms[x].form == whole.form]
        for value in map(forms.__getitem__, (*terms, *way)):
            self.setdefault(value.form, {})[value.adjustments] = value

    def match(self, value: Value) -> Match | None:
        """How a number compares with the furthest of these that it has come by."""
        known = self.get(value.form, {})
        done = (value.adjustments[:n] for n in range(len(value.adjustments), -1, -1))
        if (loss := next((known[x] for x in done if x in known), None)) is None:
            return None
        pairs = zip(loss.parts, value.parts, strict=True)
        ratios = [a / b for (_, a), (_, b) in pairs if b and 0 < a / b < math.inf]
        if not ratios or value.is_vague > loss.is_vague or (value.summed and loss.is_counted):
            return None
        # The weight of one term may follow a schedule.
        factor = min(ratios, key=lambda ratio: abs(math.log(ratio)))
        progress = 1 - 1 / (1 + len(loss.adjustments))
        before, after = (sum(abs(w) for _, w in x.parts) for x in (loss, [*known.values()][-1]))
        return Match(
            factor, after / before, loss.depth + progress, value.adjustments == loss.adjustments
        )


class Forms(dict[Op, Value]):
    """Each array that comes from the model's output."""

    def add(self, op: Op, is_output: bool) -> bool:
        """Take the next operation. Returns whether it computes a number."""
        given = [x for x in op.inputs if x in self]
        # A softmax subtracts the largest logit, which changes nothing. Outside jit JAX shows no
        # detach, but only the guard against infinities before it.
        is_shift = op.kind in ("detach", "select") and op.size > 1 and maximum_behind(op)
        if is_output or not given or is_shift:
            self.update({op: Value()} if is_output else {})
            return is_output and not op.shape
        values = [self[x] for x in given]
        if op.name == "psum" or (op.name == "carried" and not op.shape):
            # The total of some devices, or of a loop's iterations.
            self[op] = values[0]._replace(summed=values[0].summed or 1, is_vague=True)
            return False
        is_positive = op.name == "abs" and softmax_at(given[0].before())
        if is_positive or (op.kind in _MOVES and len({x.form for x in values}) == 1):
            self[op] = values[0]
            return False
        self[op] = _linear(op, given, values) or _nonlinear(op, given, values)
        return op.size == 1


def compares_choice(op: Op) -> tuple[Op, Op] | None:
    """The argmax and the labels, if an operation tells which predictions are right."""
    pairs = (op.inputs, op.inputs[::-1]) if op.name == "eq" and len(op.inputs) == 2 else ()
    for chosen, labels in pairs:
        choice = chosen.before(("view", "slice", "detach", "gather"))
        if choice.kind == "choice" and choice.options.get("best") and labels.dtype == "int":
            return choice, labels
    return None


def _linear(op: Op, given: Sequence[Op], values: Sequence[Value]) -> Value | None:
    value, is_number = values[0], op.size == 1
    is_second = op.name.startswith("r") or op.inputs[0] is not given[0]
    if op.kind in ("add", "sub") and len(given) == 2:
        parts = _in_order((*value.parts, *values[1].times(1 - 2 * (op.kind == "sub")).parts))
        terms, summed = max(x.terms for x in values), max(x.summed for x in values)
        # Arrays that are added have weights that complete each other, as `y` and `1 - y` do.
        is_vague = is_number and any(x.is_vague for x in values)
        return Value(parts, terms, summed, is_vague) if len(parts) <= _MOST_PARTS else None
    if len(given) > 1 or (op.kind == "div" and is_second):
        return None
    if op.name in _SUMS:
        return _reduced(value, op, given[0].size // max(op.size, 1), op.name == "mean")
    if op.name == "neg":
        return value.times(-1)
    constant = op.options.get("constant")
    if op.kind == "div" and value.summed and (value.is_vague or not constant):
        return value.averaged()._replace(is_counted=not constant)
    if op.kind in ("add", "sub"):
        value = value.times(-1 if op.kind == "sub" and is_second else 1)
        if constant is None:
            return value
    elif op.kind not in ("mul", "div", "select"):
        return None
    elif constant is None or (op.kind == "div" and not constant):
        # A cross-entropy may be written as `-targets * logs`.
        value = value.times((-1) ** sum(x.name == "neg" and x not in given for x in op.inputs))
        value, constant = value._replace(summed=0, is_vague=True), object()
    else:
        value = value.times(constant if op.kind == "mul" else 1 / constant)
        if value.summed:
            return value._replace(summed=0) if op.kind == "div" else value
    return value._replace(adjustments=(*value.adjustments, (op.kind, constant)) * is_number)


def _reduced(value: Value, op: Op, count: int, is_mean: bool) -> Value:
    """The sum or the mean of `count` values each."""
    if count == 1 and op.size == 1 and value.terms:
        return value
    terms = count if op.size == 1 else 0
    if is_mean:
        return Value(value.parts, terms)
    is_vague = value.is_vague and not value.summed
    # Along one axis, such weights pick a class or average over the real positions.
    count = 1 if is_vague and op.size > 1 else count
    return Value(value.times(count).parts, terms, count, is_vague)


def _nonlinear(op: Op, given: Sequence[Op], values: Sequence[Value]) -> Value:
    name, first, terms = op.name, values[0], 0
    if name in _SQUARES or (op.kind == "mul" and len(set(given)) == 1):
        value = _curve("square", [first])
    elif name == "logsumexp":
        value = _logsumexp(first)
    elif name in ("log_softmax", "cross_entropy") and len(given) == 1:
        value = Value(_in_order((*first.parts, *_logsumexp(first).times(-1).parts)))
    elif name == "nll_loss":
        value = Value(first.parts)
    elif name in _ERRORS:
        value = _curve(
            _ERRORS[name], [Value(sum((x.parts for x in values), ()), 0, 0, first.is_vague)]
        )
    else:
        name = op.kind if op.kind in ("add", "sub", "mul", "div") else name
        value = _curve("is_right" if compares_choice(op) else name, values)
        terms = max(x.terms for x in values)
    if op.kind != "loss":
        return value._replace(terms=terms)
    value = value.times(-1) if name in ("cross_entropy", "nll_loss") and len(given) == 1 else value
    count = op.inputs[-1].size // (op.inputs[-1].shape[op.axes[0]] if _is_soft(op) else 1)
    if (reduction := op.options["reduction"]) == "none":
        return value
    total = _reduced(value, op, count, reduction != "sum")
    return total._replace(is_vague=reduction == "sum" and op.options.get("ignored") is not None)


def _is_soft(loss: Op) -> bool:
    """Whether a cross-entropy's targets are probabilities."""
    return bool(loss.axes) and loss.inputs[-1].shape == loss.inputs[0].shape


def _logsumexp(logits: Value) -> Value:
    """As if it were written out, over two classes or more."""
    return _curve("log", [_curve("exp", [logits]).times(2)])


def _curve(name: str, operands: Sequence[Value]) -> Value:
    """What counts of an operand is whether it has been scaled, as into other units."""
    forms = sorted(
        sorted((curve, x.is_vague or abs(abs(weight) - 1) > 1e-6) for curve, weight in x.parts)
        for x in operands
    )
    depth = 1 + max(curve.depth for x in operands for curve, _ in x.parts)
    return Value(((Curve(depth, name, hash(tuple(map(tuple, forms)))), 1.0),))


def _in_order(parts: Iterable[tuple[Curve, float]]) -> tuple[tuple[Curve, float], ...]:
    return tuple(sorted(parts, key=lambda part: (part[0], _is_negative(part[1]))))


def _is_negative(weight: float) -> bool:
    return math.copysign(1, weight) < 0
