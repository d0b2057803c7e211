"""Reduce the alike arrays of a deep model in one loop.

XLA compiles a reduction anew for each array, at a thousand operations, and so takes minutes for a
transformer. A loop copies one array at a time instead, and may have to reshard it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradvitals.adapters.jax.difference import values_of
from gradvitals.adapters.jax.primitives import JaxPrimitives
from gradvitals.adapters.jax.reduction import reduce
from gradvitals.core.backend import Array, Backend
from gradvitals.core.blocks import Reduction, group_by, in_order

_MANY = 4
"""A loop compiles to as many operations as so many arrays add to a shared reduction."""


def in_turn(function: Callable[[Array], Array], arrays: Sequence[Array]) -> Array:
    """The stacked results of a function of each of some arrays of one type."""
    if len(arrays) == 1:
        return function(values_of(arrays[0]))[None]
    picks = [functools.partial(values_of, x) for x in arrays]
    return lax.map(lambda i: function(lax.switch(i, picks)), jnp.arange(len(arrays)))


class LoopingBackend(JaxPrimitives):
    """Leaves arrays that have few like them, and ranges, to another backend. For use under jit."""

    def __init__(self, other: Backend) -> None:
        super().__init__()
        self._other = other

    def size(self, x: Array) -> int:
        return self._other.size(x)

    def sample(self, x: Array, stride: int) -> Array | None:
        return self._other.sample(x, stride)

    def reduce(self, reduction: Reduction, arrays: Sequence[Array]) -> Array:
        def key(x: Array) -> Any:
            return None if isinstance(x, range) else tuple(map(jax.typeof, jax.tree.leaves(x)))

        def record(x: Array) -> Array:
            return reduce(reduction, [x])[0]

        groups = [g for like, g in group_by(map(key, arrays)).items() if like and len(g) >= _MANY]
        tables = [in_turn(record, [arrays[i] for i in group]) for group in groups]
        if rest := sorted(set(range(len(arrays))).difference(*groups)):
            tables.append(self._other.reduce(reduction, [arrays[i] for i in rest]))
        return in_order(tables, [*groups, rest], self)
