"""Which model a call trains. Shapes do not tell: twins share them, and so do folds and seeds."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradvitals.adapters.jax.record.glance import PROBE, probe
from gradvitals.adapters.jax.record.marks import Identity, Shapes
from gradvitals.adapters.jax.record.models import Model, weakly
from gradvitals.adapters.jax.record.plan import Track
from gradvitals.adapters.jax.sharding import partitioned_freely, readable_by_all
from gradvitals.core.backend import Array

_UNMOVED, _UNRELATED = 1e-3, 0.5
"""The relative distance of the same weights, and the cosine of two draws of them."""


class Lineage:
    """Follows the arrays that one call returns into the next, and failing that their values.

    Args:
        settle: Writes the calls that are under way, which brings the models' probes up to date.
    """

    def __init__(self, new_model: Callable[[Identity], Model], settle: Callable[[], None]) -> None:
        self._new_model, self._settle = new_model, settle
        self._models: dict[Any, list[Model]] = collections.defaultdict(list)
        """Those that are alike, with the one that stepped last at the end."""
        self.optimized: dict[Shapes, Identity] = {}
        """The models that an optimizer has been made for, or has updated."""
        self._begun: dict[Shapes, collections.deque[Identity]] = {}

    def add_optimizer(self, identity: Identity) -> None:
        """Note an `init`, after which a step may be a further model's first."""
        self.optimized[identity.shapes] = identity
        for model in self.with_shapes(identity.shapes):
            model.request()
        self._begun.setdefault(identity.shapes, collections.deque(maxlen=64)).append(identity)

    def awaits_model(self, shapes: Shapes) -> bool:
        """Whether an optimizer has been made for such weights, and has not stepped yet."""
        return bool(self._begun.get(shapes))

    def is_optimized(self, shapes: Shapes | None) -> bool:
        """Whether an optimizer takes some of the arrays of these shapes, or, for None, any."""
        return bool(self.optimized if shapes is None else self.parts_of(shapes))

    def parts_of(self, shapes: Shapes) -> list[Shapes]:
        """The optimizers' shapes that a gradient serves. It may be shared out among several."""
        if shapes in self.optimized:
            return [shapes]
        return [x for x in self.optimized if collections.Counter(x) <= collections.Counter(shapes)]

    def with_shapes(self, shapes: Shapes) -> list[Model]:
        return [x for key, alike in self._models.items() if key[0] == shapes for x in alike]

    def served_by(self, shapes: Shapes) -> list[Model]:
        """The models that a gradient of weights with these shapes may train."""
        return [model for x in self.parts_of(shapes) or [shapes] for model in self.with_shapes(x)]

    def find(self, track: Track, weights: Array | None) -> Model:
        """The model of a track, whose largest array comes as `weights` if it is an argument."""
        identity = track.mark.identity
        alike = self._models[identity.shapes, track.mark.names, track.members]
        model = next((x for x in alike if x.is_latest(weights)), None)
        if model is None:
            begun = self._begun.get(identity.shapes)
            # Several optimizers may start from the same arrays, and stay near them for a while.
            starts_over = begun and weights is not None and any(x.first() is weights for x in alike)
            if alike and not (track.born_here or starts_over):
                model = self._by_values(alike, weights, bool(begun), identity.shapes)
            made = begun.popleft() if begun else self.optimized.get(identity.shapes, identity)
            same = made.description["arrays"].keys() == identity.description["arrays"].keys()
            if model is None:
                model = self._new_model(made if same else identity)
                model.first = weakly(weights)
        alike[:] = [*(x for x in alike if x is not model), model]
        return model

    def _by_values(
        self, alike: list[Model], weights: Array | None, begun: bool, shapes: Shapes
    ) -> Model | None:
        """The model that these weights continue, or None if they begin a further one."""
        if len(alike) == 1 and not begun and shapes in self.optimized:
            return alike[0]
        self._settle()
        mine = np.zeros(0) if weights is None else _probe_of(weights)
        known = [x for x in alike if x.probes and x.probes[-1].shape == mine.shape]
        if not known:
            return None if begun else alike[0]
        nearest = min(known, key=lambda x: _distance(x.probes[-1], mine))
        if _distance(nearest.probes[-1], mine) <= _UNMOVED:
            return nearest
        return (
            None if begun or _is_new_draw(mine, nearest.probes[0], nearest.probes[-1]) else nearest
        )


def _distance(a: Array, b: Array) -> float:
    """The relative distance of two probes, in which one NaN equals another."""
    finite = np.isfinite(a) & np.isfinite(b)
    if (np.isfinite(a) != np.isfinite(b)).any():
        return np.inf
    return _size(a[finite] - b[finite]) / (_size(b[finite]) or 1)


def _is_new_draw(mine: Array, first: Array, last: Array) -> bool:
    """Weights that explode are unrelated to the last ones too, but larger than the first were."""
    if len(mine) < PROBE / 2 or not _size(mine) < 1.5 * _size(first):
        return False
    return not np.isfinite(last).all() or abs(last @ mine) < _UNRELATED * _size(last) * _size(mine)


def _size(x: Array) -> float:
    return float(np.linalg.norm(x))


def _free_probe(x: Array) -> Array:
    return partitioned_freely(probe, x)


def _probe_of(x: Array) -> Array:
    whole = readable_by_all([getattr(x, "sharding", None)])
    return np.asarray(jax.jit(_free_probe, out_shardings=whole)(x), np.float64)
