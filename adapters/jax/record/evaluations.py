"""An evaluation is a call that runs a model's weights, and takes no gradient."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gradvitals.adapters.jax.arrays import is_deleted, local_values
from gradvitals.adapters.jax.graph import Node
from gradvitals.adapters.jax.record.anatomy import PRODUCTS, Anatomy
from gradvitals.adapters.jax.record.marks import Shapes
from gradvitals.adapters.jax.record.plan import Plan, Site
from gradvitals.adapters.jax.record.repeats import DRAW
from gradvitals.core.backend import Array
from gradvitals.core.graph.ops import downstream, upstream
from gradvitals.tracking.life.weights import VALUES, Course

_MOST_LOSSES = 1 << 12
"""A result may hold a loss for each device, member or batch."""
_LARGEST_HEAD = 1 << 20
"""A larger last layer is not copied to the host."""
_MOST_HEADS = 16


class Training:
    """One gradient of a program, to compare other calls with."""

    def __init__(self, site: Site, anatomy: Anatomy) -> None:
        self.anatomy, self.shapes = anatomy, site.mark.identity.shapes
        self.data: dict[int, Array] = {}
        """The arguments of its last call that the model's input is made of."""
        self.course = Course()
        used = tuple(x.shape for x in anatomy.weights if x.is_input)
        # Outside jit, the other weights may have been reshaped before they are seen.
        self._held = [self.shapes, used, tuple(x.shape for x in anatomy.matrices)]

    def follow(self, earlier: Self | None, args: Sequence[Array], is_sampled: bool) -> None:
        """Note a call. `earlier` is the gradient of the same weights in the call before it."""
        self.data = {i: args[i] for i in self.anatomy.data}
        self.course = self.course if earlier is None else earlier.course
        if (is_sampled or earlier is None) and (head := self._head) is not None:
            self.course.follow(_first_values(self.anatomy.value(head, args)))

    def heads_among(self, arrays: Iterable[Array]) -> list[Array]:
        """The first values of those that may be its last layer's matrix."""
        alike = [x for x in arrays if self._head and np.shape(x) == self._head.shape]
        return [_first_values(x) for x in alike[-_MOST_HEADS:] if not is_deleted(x)]

    @property
    def _head(self) -> Node | None:
        return next((x for x in self.anatomy.matrices[-1:] if x.size <= _LARGEST_HEAD), None)

    def weights_among(self, avals: Iterable[Any]) -> list[int]:
        """The places of the arguments that may be its weights, or none unless all are there."""
        floats = {i: x.shape for i, x in enumerate(avals) if _is_float(x)}
        for shapes in self._held:
            if collections.Counter(shapes) <= collections.Counter(floats.values()) and shapes:
                return [i for i, shape in floats.items() if shape in shapes]
        return []


class Score(NamedTuple):
    """A loss or an accuracy. Positions are those among the arguments and then the results."""

    position: int
    old_total: int | None
    """If the call adds it to a running total, the argument that holds that."""
    factor: float

    def arrays(self, ends: Sequence[Array]) -> tuple[Array, Array]:
        """A call's score is their difference. They may still be on the device."""
        return ends[self.position], 0 if self.old_total is None else ends[self.old_total]

    def values(self, new: Array, old: Array, members: int) -> list[Array]:
        """One for each member, or none if the script has donated or freed the arrays since."""
        if new is None or is_deleted(new) or is_deleted(old) or np.size(new) % members:
            return []
        change = local_values(new).astype(np.float64) - local_values(old).astype(np.float64)
        return list(change.reshape(members, -1).mean(1) * self.factor)


@dataclasses.dataclass(eq=False)
class Evaluation:
    """A program that runs a trained model. It may return only the model's outputs."""

    shapes: Shapes
    anatomy: Anatomy
    loss: Score | None
    accuracy: Score | None
    constants: Sequence[Array]
    """The weights, if it closes over them."""

    @classmethod
    def of(cls, plan: Plan, training: Training) -> Self | None:
        used = upstream(plan.outputs)
        weights = [plan.inputs[i] for i in training.weights_among(plan.program.in_avals)]
        # It may be given the weights, and use others all the same.
        weights = weights if any(x in used and len(x.shape) > 1 for x in weights) else []
        held = [x for x in used if x.value is not None and not weights]
        constants = [held[i] for i in training.weights_among(jax.typeof(x.value) for x in held)]
        weights = weights or constants
        moved, own = downstream(weights), training.anatomy
        layers = [x for x in plan.nodes if x.name in PRODUCTS and x in moved]
        # A batch may have the shape of a weight.
        data, after = own.data_like(layers[0]) if layers else set(), downstream(layers)
        weights = [x for x in weights if x not in data]
        anatomy, loss, accuracy = None, None, None
        for position, node in enumerate(plan.outputs, len(plan.inputs)):
            if node not in after or (anatomy and math.prod(node.shape) > _MOST_LOSSES):
                continue
            found, old = Anatomy(plan, node, weights), plan.added_to(position)
            anatomy, value = anatomy or found, found.losses.forms[node]
            # The losses of the examples, the batches or the devices are averaged on the host.
            if node.size > 1 and not value.terms:
                value = value._replace(is_vague=False)
            if loss is None and value.depth and (match := own.losses.match(value)):
                anatomy, loss = found, Score(position, old, match.factor * match.rest)
            elif accuracy is None and value.is_accuracy and not value.is_vague:
                accuracy = Score(position, old, 1 / value.parts[0][1])
        if anatomy is None or anatomy.entering is None or own.entering is None:
            return None
        is_alike = anatomy.entering.shape[1:] == own.entering.shape[1:]
        if not (loss or (is_alike and (accuracy or not constants))):
            return None
        return cls(training.shapes, anatomy, loss, accuracy, [x.value for x in constants])

    @property
    def is_scored(self) -> bool:
        return bool(self.loss or self.accuracy)

    @property
    def examples(self) -> int:
        return (*self.anatomy.entering.shape, 1)[0] if self.anatomy.entering else 1

    @functools.cached_property
    def dropouts(self) -> list[str]:
        """The lines on which a library's layer draws random numbers, as it does in training."""
        draws = (x for x in self.anatomy.plan.nodes if x.name == DRAW and x in self.anatomy.body)
        own = (x for x in draws if x.place and any(map(x.place.is_in, ("flax", "equinox"))))
        return list(dict.fromkeys(x.source for x in own))

    def read(self, args: Sequence[Array]) -> list[Array]:
        """The arguments that its result depends on. A module may come only for its structure."""
        pairs = zip(self.anatomy.plan.inputs, args, strict=True)
        return [x for node, x in pairs if node in self.anatomy.nodes]

    def repeats_batch(self, args: Sequence[Array], training: Training) -> bool:
        """Whether a call has the last step's batch, as one that only reports the loss does."""
        last = [training.anatomy.value(x, training.data) for x in training.anatomy.batch]
        own = [self.anatomy.value(x, args) for x in self.anatomy.batch]
        return bool(own) and all(any(_is_same(a, b) for b in last) for a in own)


def _first_values(x: Array) -> Array:
    return local_values(x).flat[:VALUES]


def _is_same(a: Array, b: Array) -> bool:
    on_host = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return a is b or (on_host and a.shape == b.shape and np.array_equal(a[:4], b[:4]))


def _is_float(aval: Any) -> bool:
    return type(aval) is jax.core.ShapedArray and jax.numpy.issubdtype(aval.dtype, np.floating)
