"""Reduce one step's weights, gradients and updates to a sample, inside the compiled step."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradvitals.adapters.jax.backend import BACKEND
from gradvitals.adapters.jax.difference import values_of
from gradvitals.adapters.jax.loops import LoopingBackend
from gradvitals.adapters.jax.mapped import MappedBackend
from gradvitals.adapters.jax.reduction import SegmentBackend, reduce_slices
from gradvitals.adapters.jax.sampling.format import Sample, SampleFormat
from gradvitals.adapters.jax.sampling.packed import PackedArrays
from gradvitals.adapters.jax.sampling.stacks import Stacked
from gradvitals.core import counts
from gradvitals.core.backend import Array, Backend
from gradvitals.core.custom import CustomFigures
from gradvitals.core.histogram import SLOTS, sampled_tallies
from gradvitals.core.measurement import HISTOGRAM_SAMPLE
from gradvitals.core.moments import MOMENTS
from gradvitals.core.reduction import reduce
from gradvitals.core.schema import PARAMETER_KINDS

Arrays: TypeAlias = Mapping[str, Array]


def figure_names(custom: CustomFigures) -> dict[str, tuple[str, ...]]:
    """The user's figures, for `SampleFormat`."""
    return {kind: custom.columns(kind) for kind in PARAMETER_KINDS if custom.columns(kind)}


def joins(backend: Backend) -> bool:
    """Whether small arrays are reduced as one vector, which would gather sharded ones."""
    return backend is BACKEND and jax.device_count() == 1


def pack_kinds(params: Arrays, grads: Arrays, updates: Arrays) -> dict[str, PackedArrays]:
    """The arrays for `Sampler.sample`. Beside "param", "update" holds the new weights."""
    # The kinds are packed alike, so a gradient stands in for an update that is not sampled.
    updates = {name: updates.get(name, g) for name, g in grads.items()} if updates else {}
    if params and updates:
        # This is what optax.apply_updates computes, so the compiler does it once for both.
        updates = {n: (p + updates[n]).astype(p.dtype) for n, p in params.items()}
    given = {"grad": grads, "param": params, "update": updates}
    return {kind: PackedArrays.of(arrays) for kind, arrays in given.items() if arrays}


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Takes the samples of one model."""

    format: SampleFormat
    stacks: Mapping[str, Stacked]
    custom: CustomFigures
    optimizer_figures: Callable[[Arrays], Array] | None = None
    """Takes the weights. Where None, the further figure says whether replicas differ."""
    loops: bool = False
    """Whether to compile less, and copy each array. That is for a program of our own."""

    def sample(self, packed: dict[str, PackedArrays], backend: Backend) -> Sample:
        """Measure the arrays of `pack_kinds`."""
        names, joined = self.format.names, joins(backend)
        packed = {kind: x.joined() if joined else x for kind, x in packed.items()}
        if "param" in packed and "update" in packed:
            change = packed["update"].minus(packed["param"], lazily=backend is BACKEND)
            packed = packed | {"update": change}
        whole = {kind: arrays.unpack() for kind, arrays in packed.items()}
        backend, further = self._further(whole, backend)
        offsets: Iterable[int | None] = [None] * len(packed)
        if joined:
            vectors = [values_of(arrays.parts[0]) for arrays in packed.values()]
            backend = SegmentBackend(jnp.concat(vectors))
            offsets = itertools.accumulate((x.size for x in vectors[:-1]), initial=0)
        if self.loops and not isinstance(backend, MappedBackend):
            backend = LoopingBackend(backend)
        named = [arrays.unpack(at) for arrays, at in zip(packed.values(), offsets, strict=True)]
        # One reduction serves all the kinds: on a CPU each operation slows even unsampled steps.
        arrays = [found[name] for found in named for name in names]
        segments = self._segments(named)
        stats, slices = jnp.split(reduce(MOMENTS, arrays + segments, backend), [len(arrays)])
        if self.stacks and not segments:
            slices = reduce_slices(MOMENTS, [x for k in whole for x in self._stacked(whole[k])])
        tallies = None
        if self.format.histograms:
            limbs = sampled_tallies(arrays, backend, HISTOGRAM_SAMPLE).reshape(-1, SLOTS, 2)
            tallies = _by_kind(counts.approximate(limbs), whole)
        stats, slices = self._with_custom(_by_kind(stats, whole), _by_kind(slices, whole), whole)
        return Sample(stats, further, tallies, self.stacks, slices if self.stacks else None)

    def _further(self, whole: Mapping[str, Arrays], backend: Backend) -> tuple[Backend, Array]:
        """The backend for the arrays of all the kinds, and the further figure of each."""
        names = self.format.names
        further = jnp.zeros((len(PARAMETER_KINDS), len(names)))
        if isinstance(backend, MappedBackend):
            axes, copies = backend.axes, backend.replicas
            if copies is not None:
                copies = copies[np.searchsorted(sorted(whole["grad"]), names)]
                backend = MappedBackend(axes, jnp.tile(copies, len(whole)))
            if "param" in whole and self.optimizer_figures is None:
                same = backend.agree([whole["param"][name] for name in names])
                further += ~same & (copies is None or copies)
        elif "param" in whole and self.optimizer_figures is not None:
            further = self.optimizer_figures(whole["param"]).T
        return backend, further

    def _stacked(self, arrays: Arrays) -> list[Array]:
        return [
            jax.tree.map(lambda x, axis=cut.axis: jnp.moveaxis(x, axis, 0), arrays[name])
            for name, cut in self.stacks.items()
        ]

    def _segments(self, named: list[dict[str, Array]]) -> list[range]:
        """The slices as ranges of the joined vector, or none unless all of them are."""
        stacked = [(arrays[name], cut) for arrays in named for name, cut in self.stacks.items()]
        if not all(isinstance(x, range) and not cut.axis for x, cut in stacked):
            return []
        return [
            x[i * len(x) // cut.length : (i + 1) * len(x) // cut.length]
            for x, cut in stacked
            for i in range(cut.length)
        ]

    def _with_custom(
        self, stats: Array, slices: Array, whole: Mapping[str, Arrays]
    ) -> tuple[Array, Array]:
        """The rows of the arrays and of the slices, with the user's figures after them."""
        start, padding = stats.shape[-1], ((0, 0), (0, 0), (0, self.format.columns))
        stats, slices = jnp.pad(stats, padding), jnp.pad(slices, padding)
        for i, kind in enumerate(PARAMETER_KINDS):
            if kind in whole and (count := len(self.custom.columns(kind))):

                def row(x: Array, kind: str = kind, like: Array = stats) -> Array:
                    return self.custom.table(kind, [values_of(x)], like, BACKEND)[0]

                columns = np.s_[i, :, start : start + count]
                rows = [row(whole[kind][name]) for name in self.format.names]
                stats = stats.at[columns].set(jnp.stack(rows))
                if rows := list(map(jax.vmap(row), self._stacked(whole[kind]))):
                    slices = slices.at[columns].set(jnp.concat(rows))
        return stats, slices


def _by_kind(rows: Array, kinds: Mapping[str, Arrays]) -> Array:
    """Rows of these kinds in turn, as a table for each of `PARAMETER_KINDS`. Others get zeros."""
    tables = dict(zip(kinds, jnp.split(rows, len(kinds)), strict=True))
    zeros = jnp.zeros_like(next(iter(tables.values())))
    return jnp.stack([tables.get(kind, zeros) for kind in PARAMETER_KINDS])
