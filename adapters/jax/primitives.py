"""JAX's array primitives for the core."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.adapters.jax.devices import JaxDevices, to_host
from gradvitals.adapters.jax.difference import values_of
from gradvitals.adapters.jax.sharding import is_local, on_one_device
from gradvitals.core import counts, digest
from gradvitals.core.backend import Array, Backend, Counts, row_axes
from gradvitals.core.histogram import is_zero

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_REDUCTIONS = {"sum": (lax.add, 0), "min": (lax.min, _INFINITY), "max": (lax.max, -_INFINITY)}


class JaxPrimitives(Backend):
    """What is the same inside and outside `shard_map`."""

    mutable = False

    def __init__(self) -> None:
        super().__init__(jnp, JaxDevices)

    def is_counted(self, x: Array) -> bool:
        return bool(jnp.issubdtype(x.dtype, jnp.inexact))

    def detach(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def constant(self, values: Any, like: Array) -> Array:
        return jnp.asarray(np.asarray(values), like.dtype)

    def index(self, values: Any, like: Array) -> Array:
        return jnp.asarray(np.asarray(values))

    def widest(self, kind: str, like: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(np.float64 if kind == "real floating" else np.int64)

    def is_concrete(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def is_dense(self, x: Array) -> bool:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.extended)
        return not is_key and super().is_dense(x) and x.is_fully_addressable and not x.is_deleted()

    def to_host(self, x: Array) -> Array:
        return to_host(x)

    def block_size(self, x: Array) -> int:
        return 1 << 62

    def finite_counts(self, rows: Array) -> tuple[Array, Array, Array]:
        return self.counts(rows)[2:]

    def counts(self, rows: Array) -> Counts:
        axes = row_axes(rows)
        if math.prod(rows.shape[1:]) >= 1 << 31 and not jax.enable_x64.value:
            masks = jnp.isnan(rows), jnp.isfinite(rows), rows != 0
            nans, finite, nonzero = map(_count_in_limbs, masks)
            return super().counts(rows)._replace(nans=nans, finite=finite, nonzero=nonzero)
        if rows.dtype != jnp.float32 or math.prod(rows.shape[1:]) >= 1 << 31:
            return super().counts(rows)
        bits = self.bits(rows)
        magnitude = bits & _MAGNITUDE
        finite = magnitude < _INFINITY
        ordered = jnp.where(bits < 0, -magnitude, magnitude)
        operands = (
            *(m.astype(jnp.int32) for m in (magnitude > _INFINITY, finite, ~is_zero(magnitude))),
            jnp.where(finite, ordered, _INFINITY),
            jnp.where(finite, ordered, -_INFINITY),
        )
        kinds = "sum", "sum", "sum", "min", "max"
        nans, finite, nonzero, low, high = _jointly(operands, kinds, axes)
        return Counts(nans, finite, nonzero, _from_ordered(low), _from_ordered(high))

    def bits(self, x: Array) -> Array:
        if x.dtype == bool or jnp.issubdtype(x.dtype, jnp.signedinteger):
            return x
        return lax.bitcast_convert_type(x, jnp.dtype(f"int{jax.dtypes.itemsize_bits(x.dtype)}"))

    def digests_quickly(self, x: Array) -> bool:
        return True

    def digests(self, parts: Sequence[digest.Part], count: int) -> Array:
        places = tuple(part._replace(values=None) for part in parts)
        return _digests([part.values for part in parts], places, count)

    def bincount(self, indices: Array, length: int) -> Array:
        return jnp.zeros(length, jnp.int32).at[indices].add(1, mode="promise_in_bounds")

    def sample(self, x: Array, stride: int) -> Array | None:
        local = on_one_device([x]) or is_local()
        return values_of(x, lambda x: x.reshape(-1)[::stride]) if local else None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _digests(arrays: list[Array], parts: tuple[digest.Part, ...], count: int) -> Array:
    sums = [jnp.zeros(2, jnp.int32)] * count
    for x, part in zip(arrays, parts, strict=True):
        sums[part.row] += jnp.stack(_jointly(_terms(x, part), ("sum", "sum"), range(x.ndim)))
    return jnp.stack(sums)


@jax.jit
def digest_and_damage(x: Array) -> Array:
    """In one pass, an array's digest and a third word: 2 if it holds a NaN, or else 1 if an inf."""
    damage = jnp.where(jnp.isnan(x), 2, jnp.isinf(x)).astype(jnp.int32)
    operands = *_terms(x, digest.Part(0, None, 1)), damage
    return jnp.stack(_jointly(operands, ("sum", "sum", "max"), range(x.ndim)))


def _terms(x: Array, part: digest.Part) -> tuple[Array, Array]:
    """Nothing is flattened, so a sharded array stays where it is."""
    places = jnp.zeros((), jnp.int32)
    for length in x.shape:
        places = places[..., None] * length + jnp.arange(length, dtype=jnp.int32)
    return digest.terms(digest.words_of(x, PRIMITIVES), digest.positions_of(part, places))


def _jointly(operands: Sequence[Array], kinds: Sequence[str], axes: Iterable[int]) -> list[Array]:
    """Integers may be reduced in any order, so XLA vectorises several reductions into one pass."""
    axes, (functions, starts) = tuple(axes), zip(*(_REDUCTIONS[x] for x in kinds), strict=True)
    starts = tuple(np.array(starts, np.int32))
    if not on_one_device(operands):
        # Across devices a joint reduction costs a gather each, and these merge into all-reduces.
        each = zip(operands, kinds, starts, strict=True)
        return [getattr(x, k)(axes, initial=start).astype(jnp.int32) for x, k, start in each]

    def combine(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(function(x, y) for function, x, y in zip(functions, a, b, strict=True))

    return list(lax.reduce(tuple(operands), starts, combine, axes))


def _count_in_limbs(mask: Array) -> Array:
    """The true values in each row, which are too many for int32."""
    # The int32 sum wraps, which leaves its low bits right. A float sum supplies the rest.
    partial = mask.sum(int(np.argmax(mask.shape)), dtype=jnp.int32)
    wrapped = partial.sum(row_axes(partial)) % (1 << 24)
    rough = partial.astype(jnp.float32).sum(row_axes(partial))
    high = jnp.round((rough - wrapped) / 2.0**24) * (2.0**24 / counts.BASE)
    return counts.split(wrapped, jnp.float32, jnp).at[:, 0].add(high)


def _from_ordered(ordered: Array) -> Array:
    bits = jnp.where(ordered < 0, -ordered | np.int32(-(1 << 31)), ordered)
    return lax.bitcast_convert_type(bits, jnp.float32)


PRIMITIVES = JaxPrimitives()
