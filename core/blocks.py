"""Run a row-wise reduction over many arrays: large ones in blocks, small ones stacked."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradvitals.core.backend import HOST, Array, Backend, Sums, quiet


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction of rows to records that merge exactly."""

    careful: Callable[[Array, Backend], Array]
    """Rows `(k, ...)` to records `(k, width)`. Right for any input, and free of branches."""
    merge: Callable[[Array, Backend], Array]
    """Records `(..., k, width)` to `(..., width)`."""
    of_zeros: Callable[[int], Sequence[float]]
    """The record of so many zeros. That of none is the identity of `merge`."""
    from_sums: Callable[[Sums, Array, Backend], tuple[Array, Array]] | None = None
    """Plain sums and row sizes to records, and which of those records can be trusted."""


@quiet
def reduce(reduction: Reduction, arrays: Sequence[Array], backend: Backend) -> Array:
    """One record for each array, as a table in the arrays' library and on their device."""
    if not arrays:
        return np.empty((0, len(reduction.of_zeros(0))))
    table = backend.reduce(reduction, arrays)
    return reduce_in_blocks(reduction, arrays, backend) if table is None else table


def reduce_in_blocks(reduction: Reduction, arrays: Sequence[Array], backend: Backend) -> Array:
    """`reduce` for dense arrays on one device."""
    batches = _batches(arrays, backend)
    owners = [owner for batch in batches for owner in batch.owners]
    if backend.on_host(arrays[0]):
        records = _on_host(reduction, batches, backend)
        table = merge_by_owner(reduction, records, owners, len(arrays), HOST)
        return backend.from_host(table, arrays[0])
    xp = backend.xp
    parts = [reduction.careful(batch.rows(backend), backend) for batch in batches]
    like = parts[0] if parts else backend.real(arrays[0])
    records = xp.concat(parts) if parts else backend.constant([reduction.of_zeros(0)], like)[:0, :]
    records = xp.astype(records, backend.widest("real floating", records), copy=False)
    return merge_by_owner(reduction, records, owners, len(arrays), backend)


def merge_by_owner(
    reduction: Reduction, records: Array, owners: Sequence[int], count: int, backend: Backend
) -> Array:
    """Merge the records of blocks into one for each of `count` arrays."""
    xp = backend.xp
    if len(owners) == count and len(set(owners)) == count:
        return xp.take(records, backend.index(np.argsort(owners), records), axis=0)
    owned: list[list[int]] = [[] for _ in range(count)]
    for row, owner in enumerate(owners):
        owned[owner].append(row)
    records = xp.concat([records, backend.constant([reduction.of_zeros(0)], records)])
    empty = len(owners)
    place = [rows[0] if rows else empty for rows in owned]
    if split := [owner for owner, rows in enumerate(owned) if len(rows) > 1]:
        most = max(len(owned[owner]) for owner in split)
        padded = np.full((len(split), most), empty)
        for i, owner in enumerate(split):
            padded[i, : len(owned[owner])] = owned[owner]
            place[owner] = empty + 1 + i
        blocks = xp.take(records, backend.index(padded.reshape(-1), records), axis=0)
        merged = reduction.merge(xp.reshape(blocks, (len(split), most, -1)), backend)
        records = xp.concat([records, merged])
    return xp.take(records, backend.index(place, records), axis=0)


def pieces(x: Array, limit: int, backend: Backend) -> Iterator[Array]:
    """Views of at most `limit` values that cover `x`. Slicing never copies, as flattening can."""
    size = backend.size(x)
    if size <= limit:
        yield x
        return
    length = x.shape[0]
    if step := limit // (size // length):
        for start in range(0, length, step):
            yield x[start : min(start + step, length), ...]
    else:
        for i in range(length):
            yield from pieces(x[i, ...], limit, backend)


def flat_blocks(arrays: Sequence[Array], backend: Backend) -> Iterator[Array]:
    """All the values as rows `(1, n)` of at most one block each, in any order."""
    limit = backend.block_size(arrays[0])
    small: dict[Any, list[Array]] = defaultdict(list)
    for x in arrays:
        if backend.size(x) <= limit >> 5:
            small[x.dtype].append(x)
        else:
            yield from (backend.xp.reshape(p, (1, -1)) for p in pieces(x, limit, backend))
    for group in small.values():
        start = 0
        filled = 0
        for end, x in enumerate(group, 1):
            filled += backend.size(x)
            if filled > limit >> 1 or end == len(group):
                yield backend.join(group[start:end])[None, :]
                start, filled = end, 0


def by_shape(arrays: Sequence[Array]) -> list[list[int]]:
    """The positions of the arrays, grouped by shape and dtype."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for position, x in enumerate(arrays):
        groups[x.shape, x.dtype].append(position)
    return list(groups.values())


@dataclass
class _Batch:
    """Arrays of one shape that fit in a block together, or one piece of a large array."""

    owners: list[int]
    arrays: list[Array]

    def rows(self, backend: Backend) -> Array:
        x = self.arrays[0] if len(self.arrays) == 1 else backend.stack(self.arrays)
        return backend.xp.reshape(x, (len(self.arrays), -1))


def _batches(arrays: Sequence[Array], backend: Backend) -> list[_Batch]:
    limit, stack = backend.block_size(arrays[0]), backend.stack_size(arrays[0])
    batches = []
    for group in by_shape(arrays):
        size = backend.size(arrays[group[0]])
        if size > stack >> 3:
            batches += [_Batch([i], [p]) for i in group for p in pieces(arrays[i], limit, backend)]
        elif size:
            for start in range(0, len(group), stack // size):
                owners = group[start : start + stack // size]
                batches.append(_Batch(owners, [arrays[i] for i in owners]))
    return batches


def _on_host(reduction: Reduction, batches: list[_Batch], backend: Backend) -> Array:
    """Where branching is free: take plain sums, then redo the rows that show trouble."""

    def careful(rows: Array, dtype: Any = None) -> Array:
        limit = HOST.block_size(rows)
        parts = [
            reduction.careful(np.asarray(rows[:, i : i + limit], dtype), HOST).astype(np.float64)
            for i in range(0, rows.shape[1], limit)
        ]
        return parts[0] if len(parts) == 1 else reduction.merge(np.stack(parts, axis=1), HOST)

    def host_rows(batch: _Batch) -> Array:
        return np.ascontiguousarray(backend.to_host(backend.real(batch.rows(backend))))

    if not batches:
        return np.empty((0, len(reduction.of_zeros(0))))
    if reduction.from_sums is None:
        return np.concatenate([careful(host_rows(batch)) for batch in batches])

    sums = [backend.row_sums(batch.rows(backend)) for batch in batches]
    columns = (backend.to_host(backend.xp.concat(column)) for column in zip(*sums, strict=True))
    heights = [len(batch.owners) for batch in batches]
    sizes = np.repeat([float(backend.size(batch.arrays[0])) for batch in batches], heights)
    records, trusted = reduction.from_sums(
        Sums(*(column.astype(np.float64) for column in columns)), sizes, HOST
    )
    if not trusted.all():
        for batch, end in zip(batches, itertools.accumulate(heights), strict=True):
            start = end - len(batch.owners)
            if (redo := np.flatnonzero(~trusted[start:end])).size:
                rows = host_rows(batch)
                records[start + redo] = careful(rows if len(rows) == 1 else rows[redo], np.float64)
    return records
