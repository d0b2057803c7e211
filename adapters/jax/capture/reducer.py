"""Reduce one activation or gradient to a row: its statistics, per-unit figures and histogram."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.adapters.jax.backend import BACKEND
from gradvitals.adapters.jax.capture.sites import Site
from gradvitals.adapters.jax.loops import in_turn
from gradvitals.adapters.jax.mapped import MappedBackend
from gradvitals.adapters.jax.sharding import partitioned_freely
from gradvitals.core.backend import HOST, Array, backend_of
from gradvitals.core.blocks import group_by
from gradvitals.core.custom import CustomFigures
from gradvitals.core.histogram import SLOTS, TALLY
from gradvitals.core.measurement import Measurement, measure
from gradvitals.core.moments import MOMENTS, WIDTH
from gradvitals.core.schema import KINDS
from gradvitals.core.units import UNIT_FIGURES, Units, unit_figures

_MOST_HELD = 1 << 27
"""The bytes of the arrays that wait for one loop."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unreduced:
    """Stands for the one row of an array that is reduced later, perhaps on the host."""

    x: Array
    units: Units | None = dataclasses.field(metadata={"static": True})

    def rows(self) -> Array:
        units = None if self.units is None else [self.units]
        found = measure("", [""], [self.x], HOST, units=units)
        figures = np.full((1, len(UNIT_FIGURES)), np.nan) if found.extras is None else found.extras
        return np.concatenate([found.stats, figures, found.histograms], axis=1)


@dataclasses.dataclass(frozen=True)
class Reducer:
    """The options of `capture` that shape a row. `when` is a traced boolean, or None for always."""

    histograms: bool
    axis_name: Any
    when: Array | None
    custom: CustomFigures

    def reduce(self, x: Array, units: Units | None, kind: str) -> Array:
        """The row of an array whose batch axes come first. Per-unit figures need `units`."""

        def row() -> Array:
            found = _row(x, units, self.histograms, self.axis_name)
            own = jnp.full(len(self.custom.columns("activation")), jnp.nan, found.dtype)
            if kind == "activation" and own.size:
                own = self._gathered(self.custom.table(kind, [x], found, BACKEND)[0]).mean(0)
            return jnp.concat([found, own]) if own.size else found

        return self._when_sampled(row, kind)

    def reduce_alike(self, arrays: Sequence[Unreduced]) -> list[Array]:
        """Each one's row, from one loop over those of one type."""
        rows: dict[int, Array] = {}
        for (like, units), group in group_by((jax.typeof(a.x), a.units) for a in arrays).items():
            most = max(_MOST_HELD // max(like.size * like.dtype.itemsize, 1), 1)
            row = functools.partial(self.reduce, units=units, kind="activation")
            for some in (group[i : i + most] for i in range(0, len(group), most)):
                rows |= zip(some, in_turn(row, [arrays[i].x for i in some]), strict=True)
        return [rows[i][None] for i in range(len(arrays))]

    def at_site(self, site: Site, operands: Sequence[Array], results: Sequence[Array]) -> Array:
        """The figures of an attention, a router or the output logits."""

        def figures(*arrays: Array) -> Array:
            return site.figures(arrays[: len(operands)], arrays[len(operands) :], self._gathered)

        arrays = lax.stop_gradient([*operands, *results])
        return self._when_sampled(lambda: partitioned_freely(figures, *arrays), site.hook.kind)

    def _gathered(self, x: Array) -> Array:
        return x[None] if self.axis_name is None else MappedBackend(self.axis_name).gather(x)

    def _when_sampled(self, rows: Callable[[], Array], kind: str) -> Array:
        if self.when is None:
            return rows()
        return lax.cond(self.when, rows, lambda: self.empty(jax.eval_shape(rows), kind))

    def merge(self, rows: Array) -> Array:
        """Merge rows along the first axis, such as those of an RNN cell at each time step."""
        stats, figures, tallies, own = self._columns(jnp.moveaxis(rows, 0, -2))
        # A unit is dead only if it is at every step, so steps that are all padding must not count.
        at_every_step = np.isin(UNIT_FIGURES, ("dead", "negative"))
        figures = jnp.where(at_every_step, jnp.nanmin(figures, -2), jnp.nanmean(figures, -2))
        merged = [MOMENTS.merge(stats, BACKEND), figures]
        if self.histograms:
            merged.append(TALLY.merge(tallies, BACKEND))
        return jnp.concat([*merged, own.mean(-2)], axis=-1)

    def empty(self, like: Any, kind: str) -> Array:
        """The rows of empty arrays, for code that did not run."""
        if KINDS[kind].figures:
            return jnp.full(like.shape, jnp.nan, like.dtype)
        row = [*MOMENTS.of_zeros(0), *[np.nan] * len(UNIT_FIGURES), *[0.0] * self._tally_width]
        row += [np.nan] * len(self.custom.columns("activation"))
        return jnp.broadcast_to(jnp.asarray(row, like.dtype), like.shape)

    def measurement(self, kind: str, names: Sequence[str], rows: Array) -> Measurement:
        stats, figures, tallies, own = self._columns(rows)
        extras: tuple[Any, ...] = ()
        if kind in ("input", "activation"):
            columns = self.custom.columns(kind)
            extras = (
                backend_of(rows).xp.concat([figures, own[:, : len(columns)]], axis=1),
                UNIT_FIGURES + columns,
            )
        return Measurement(kind, tuple(names), stats, tallies if self.histograms else None, *extras)

    @property
    def _tally_width(self) -> int:
        return 2 * SLOTS * self.histograms

    def _columns(self, rows: Array) -> list[Array]:
        """The statistics, the per-unit figures, the histogram and the user's figures."""
        ends = np.cumsum([0, WIDTH, len(UNIT_FIGURES), self._tally_width])
        return [rows[..., start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _row(x: Array, units: Units | None, histograms: bool, axis_name: Any) -> Array:
    backend = BACKEND if axis_name is None else MappedBackend(axis_name)
    found = measure("", [""], [x], backend, with_histograms=histograms)
    figures = jnp.full(len(UNIT_FIGURES), jnp.nan)
    if units is not None:
        if isinstance(backend, MappedBackend) and not backend.copied_along(x):
            # A unit is dead only if it is zero on every device's part of the batch.
            x = backend.gather(x).reshape(-1, *x.shape[1:])
        figures = partitioned_freely(lambda x: unit_figures(x, *units), x)
    parts = [found.stats[0], figures.astype(found.stats.dtype)]
    return jnp.concat(parts if found.histograms is None else [*parts, found.histograms[0]])
