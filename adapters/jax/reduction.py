"""Run the core's reductions under jit, in few operations and with small temporaries."""

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.adapters.jax import kernels
from gradvitals.adapters.jax.difference import values_of
from gradvitals.adapters.jax.primitives import PRIMITIVES, JaxPrimitives
from gradvitals.adapters.jax.sharding import is_local, on_one_device, partitioned_freely
from gradvitals.core import counts
from gradvitals.core.backend import Array
from gradvitals.core.blocks import Partials, Reduction, group_by, records_by_owner
from gradvitals.core.moments import MOMENTS

_BLOCK = 1 << 19
_SMALL = 1 << 14


class _Rows(NamedTuple):
    partials: Partials
    sizes: list[int]
    owners: list[int]


def reduce(reduction: Reduction, arrays: Sequence[Array]) -> Array:
    """One record for each array."""
    return _compiled(reduction, on_one_device(arrays), list(arrays))


def reduce_slices(reduction: Reduction, arrays: Sequence[Array]) -> Array:
    """One record for each slice along the first axis of each array. For use under jit."""

    def records(*arrays: Array) -> Array:
        found: list[_Rows] = []
        firsts = list(itertools.accumulate((x.shape[0] for x in arrays), initial=0))
        for shape, group in group_by(x.shape for x in arrays).items():
            members, rows = [arrays[i] for i in group], shape if shape[1:] else (*shape, 1)
            found += _in_strides(reduction, members, rows, [firsts[i] for i in group])
        return _merged(reduction, found, firsts[-1])

    return partitioned_freely(records, *arrays)


class SegmentBackend(JaxPrimitives):
    """Takes a `range` for those values of one vector, beside ordinary arrays. For use under jit.

    However many ranges there are, they add no operation to the compiled program.
    """

    def __init__(self, vector: Array) -> None:
        super().__init__()
        self._vector = vector

    def size(self, x: Array) -> int:
        return len(x) if isinstance(x, range) else int(x.size)

    def sample(self, x: Array, stride: int) -> Array | None:
        return x[::stride] if isinstance(x, range) else super().sample(x, stride)

    def reduce(self, reduction: Reduction, arrays: Sequence[Array]) -> Array:
        return _records(reduction, True, arrays, self._vector)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(reduction: Reduction, one_device: bool, arrays: list[Array]) -> Array:
    fused = kernels.readable(arrays) if reduction is MOMENTS and one_device else ()
    return partitioned_freely(lambda *xs: _records(reduction, one_device, xs, fused=fused), *arrays)


def _records(
    reduction: Reduction,
    one_device: bool,
    arrays: Sequence[Array],
    vector: Array = None,
    fused: Container[int] = (),
) -> Array:
    def key(i: int, x: Array) -> tuple[Any, Any]:
        if i in fused:
            return x.dtype, "fused"
        if isinstance(x, range):
            return None, "segment"
        joins = (one_device or is_local()) and 0 < x.size <= _SMALL
        return x.dtype, "small" if joins else x.shape

    found: list[_Rows] = []
    for (_, kind), group in group_by(itertools.starmap(key, enumerate(arrays))).items():
        members = [arrays[i] for i in group]
        if kind == "fused":
            partials, sizes, places = kernels.partials(members)
            found.append(_Rows(partials, sizes, [group[i] for i in places]))
        elif kind == "segment":
            found += _segments(reduction, vector, members, group)
        elif kind == "small":
            joined = lax.concatenate([lax.reshape(x, (x.size,)) for x in members], 0)
            ends = itertools.accumulate((x.size for x in members), initial=0)
            ranges = list(itertools.starmap(range, itertools.pairwise(ends)))
            found += _segments(reduction, joined, ranges, group)
        elif not (size := members[0].size):
            continue
        elif one_device and jax.default_backend() == "cpu" and size < 1 << 31:
            found += _in_blocks(reduction, members, group)
        else:
            found += _in_strides(reduction, members, (1, *(members[0].shape or (1,))), group)
    return _merged(reduction, found, len(arrays))


def _merged(reduction: Reduction, found: list[_Rows], count: int) -> Array:
    like = jnp.zeros((), PRIMITIVES.widest("real floating", None))
    if not found:
        return PRIMITIVES.constant([reduction.of_zeros(0)] * count, like)
    partials = [rows.partials for rows in found]
    sizes = [size for rows in found for size in rows.sizes]
    owners = [owner for rows in found for owner in rows.owners]
    if reduction is MOMENTS and max(sizes) >= 1 << 31:
        partials = [
            [*(counts.as_limbs(c, like.dtype, jnp) for c in p[:3]), *p[3:]] for p in partials
        ]
    return records_by_owner(reduction, partials, sizes, owners, count, like, PRIMITIVES)


@functools.partial(jax.jit, static_argnums=0)
def _partials(reduction: Reduction, rows: Array) -> Partials:
    return reduction.partials(rows, PRIMITIVES)


def _segments(
    reduction: Reduction, vector: Array, ranges: list[range], owners: list[int]
) -> Iterator[_Rows]:
    """Cut ranges of a vector into padded rows of one width, and loop over batches of those."""
    if not (total := sum(map(len, ranges))):
        return
    longest = max(map(len, ranges))
    # One row for each range needs no merge. Otherwise the width keeps the padding below the total.
    whole = longest <= _SMALL and longest * len(ranges) <= 3 * total
    width = longest if whole else min(_SMALL, -(-total // len(ranges)))
    rows = [
        (owner, part[i : i + width])
        for owner, part in zip(owners, ranges, strict=True)
        for i in range(0, len(part), width)
    ]
    table = np.array([(row.start, row.step, len(row)) for _, row in rows], np.int32)

    def batch(table: Array) -> Partials:
        places, (start, step, length) = jnp.arange(width), jnp.split(table, 3, axis=1)
        values = PRIMITIVES.real(vector.at[start + step * places].get(mode="clip"))
        return reduction.partials(jnp.where(places < length, values, reduction.padding), PRIMITIVES)

    if (count := -(-len(rows) * width // _BLOCK)) == 1:
        partials = batch(jnp.asarray(table))
    else:
        tables = np.resize(table, (count, -(-len(rows) // count), 3))
        partials = [p.reshape(-1, *p.shape[2:])[: len(rows)] for p in lax.map(batch, tables)]
    unpadded = reduction.unpadded(partials, width - table[:, 2])
    yield _Rows(unpadded, table[:, 2].tolist(), [owner for owner, _ in rows])


def _in_blocks(reduction: Reduction, arrays: list[Array], owners: list[int]) -> Iterator[_Rows]:
    """Loop over the blocks of equally large arrays, so that each block is read from memory once."""
    size = arrays[0].size
    fewest = math.ceil(size / _BLOCK)
    count = next((n for n in range(fewest, 4 * fewest) if size % n == 0), fewest)
    length = size // count

    def cut(x: Array, start: Array) -> Array:
        return _slice(x, (1, size), start, length, 1)

    def one(position: Array) -> Partials:
        which, start = position // count, position % count * length
        cuts = [
            functools.partial(values_of, x, functools.partial(cut, start=start)) for x in arrays
        ]
        return [column[0] for column in _plain_if_accurate(reduction, lax.switch(which, cuts))]

    blocks = np.repeat(owners, count).tolist()
    yield _Rows(lax.map(one, jnp.arange(len(blocks))), [length] * len(blocks), blocks)
    if rest := size - count * length:
        rests = jnp.concat([values_of(x, lambda x: x.reshape(1, size)[:, -rest:]) for x in arrays])
        yield _Rows(_partials(reduction, rests), [rest] * len(owners), owners)


def _in_strides(
    reduction: Reduction, arrays: list[Array], shape: tuple[int, ...], firsts: list[int]
) -> Iterator[_Rows]:
    """Reduce the rows of arrays that may be sharded, which flattening or stacking would gather.

    On a CPU each term of a sum is stored whole. So there a loop takes every `count`-th index of one
    axis at a time, of which each shard has its share.

    Args:
        shape: That of each array, with its rows on the first axis.
        firsts: The owner of each array's first row.
    """
    wanted = math.ceil(math.prod(shape) / _BLOCK) if jax.default_backend() == "cpu" else 1
    free = [1, *(n // math.gcd(n, jax.device_count()) for n in shape[1:])]
    divisors = [
        (n, i)
        for i, most in enumerate(free)
        for n in range(1, min(most, 4 * wanted) + 1)
        if not most % n
    ]
    count, axis = min(divisors, key=lambda pair: (max(wanted - pair[0], 0), pair[1], pair[0]))
    size, rows = math.prod(shape[1:]) // count, range(shape[0])
    if count == 1:
        for first, x in zip(firsts, arrays, strict=True):
            partials = _partials(reduction, values_of(x).reshape(shape))
            yield _Rows(partials, [size] * len(rows), [first + row for row in rows])
        return
    split = (*shape[:axis], -1, count, *shape[axis + 1 :])

    def block(x: Array, index: Array) -> Any:
        return _partials(reduction, values_of(x, lambda x: _slice(x, split, index, 1, axis + 1)))

    def one(position: Array) -> Partials:
        blocks = [functools.partial(block, x) for x in arrays]
        partials: Partials = lax.switch(position // count, blocks, position % count)
        return partials

    found = lax.map(one, jnp.arange(len(arrays) * count))
    owners = [first + row for first in firsts for _ in range(count) for row in rows]
    yield _Rows([p.reshape(-1, *p.shape[2:]) for p in found], [size] * len(owners), owners)


def _slice(x: Array, shape: tuple[int, ...], start: Array, length: int, axis: int) -> Array:
    # XLA widens a narrow float to slice it, and would hoist that out of the loop, whole.
    x, start = lax.optimization_barrier((x, start)) if x.dtype.itemsize < 4 else (x, start)
    return lax.dynamic_slice_in_dim(x.reshape(shape), start, length, axis)


def _plain_if_accurate(reduction: Reduction, rows: Array) -> Partials:
    if reduction.plain_partials is None:
        return reduction.partials(rows, PRIMITIVES)
    plain, accurate = reduction.plain_partials(rows, PRIMITIVES)
    partials: Partials = lax.cond(accurate, lambda: plain, lambda: _partials(reduction, rows))
    return partials
