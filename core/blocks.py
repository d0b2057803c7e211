"""Run a row-wise reduction over many arrays: large ones in blocks, small ones stacked."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradvitals.core.backend import HOST, Array, Backend, Sums, quiet

FromSums: TypeAlias = Callable[[Sums, Array, Backend], tuple[Array, Array]]

_SMALL, _PACK = 1 << 15, 1 << 17
"""On the host, arrays up to the first size are joined into packs of about the second."""


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction of rows to records that merge exactly."""

    careful: Callable[[Array, Backend], Array]
    """Rows `(k, ...)` to records `(k, width)`. Right for any input, and free of branches."""
    merge: Callable[[Array, Backend], Array]
    """Records `(..., k, width)` to `(..., width)`."""
    of_zeros: Callable[[int], Sequence[float]]
    """The record of so many zeros. That of none is the identity of `merge`."""
    from_sums: FromSums | None = None
    """Plain sums and row sizes to records, and which of those records can be trusted."""
    of_stretches: Callable[[Array, Sequence[int]], Array] | None = None
    """`careful` for rows of the given lengths that lie end to end in a NumPy vector."""


@quiet
def reduce(reduction: Reduction, arrays: Sequence[Array], backend: Backend) -> Array:
    """One record for each array, as a table in the arrays' library and on their device."""
    if not arrays:
        return np.empty((0, len(reduction.of_zeros(0))))
    table = backend.reduce(reduction, arrays)
    return reduce_in_blocks(reduction, arrays, backend) if table is None else table


def reduce_in_blocks(reduction: Reduction, arrays: Sequence[Array], backend: Backend) -> Array:
    """`reduce` for dense arrays on one device."""
    if backend.on_host(arrays[0]):
        table = merge_by_owner(reduction, *_on_host(reduction, arrays, backend), len(arrays), HOST)
        return backend.from_host(table, arrays[0])
    xp, batches = backend.xp, _batches(arrays, backend)
    owners = [owner for batch in batches for owner in batch.owners]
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
        if sorted(owners) == list(owners):
            return records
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


def packed(arrays: Sequence[Array], sizes: list[int]) -> tuple[list[int], list[Sequence[int]]]:
    """The positions of the large arrays, and of the small ones in packs of one dtype.

    Empty arrays are left out.
    """
    dtypes = [x.dtype for x in arrays]
    if sum(sizes) <= _PACK and all(sizes) and dtypes.count(dtypes[0]) == len(dtypes):
        return [], [range(len(arrays))]
    lengths, packs = np.array(sizes), []
    for dtype in (kinds := dict.fromkeys(dtypes)):
        alike = len(kinds) == 1 or np.array([other == dtype for other in dtypes])
        group = np.flatnonzero((lengths > 0) & (lengths <= _SMALL) & alike)
        ends = np.flatnonzero(np.diff(np.cumsum(lengths[group]) // _PACK)) + 1
        packs += [part.tolist() for part in np.split(group, ends) if len(part)]
    return np.flatnonzero(lengths > _SMALL).tolist(), packs


def joined(arrays: Sequence[Array], pack: Sequence[int], backend: Backend) -> Array:
    """A pack's real values end to end in NumPy, whose calls cost the least."""
    return HOST.real(backend.to_host(backend.join([arrays[i] for i in pack])))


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


def _on_host(
    reduction: Reduction, arrays: Sequence[Array], backend: Backend
) -> tuple[Array, list[int]]:
    """Records and their owners, where branching is free and small arrays can go to NumPy."""
    sizes = list(map(backend.size, arrays))
    if reduction.from_sums is not None and any(sizes):
        return _from_sums(reduction, reduction.from_sums, arrays, sizes, backend)
    if reduction.of_stretches is None:
        return _careful_on_host(reduction, arrays, backend)
    large, packs = packed(arrays, sizes)
    records, places = _careful_on_host(reduction, [arrays[i] for i in large], backend)
    parts, owners = [records], [large[place] for place in places]
    for pack in packs:
        lengths = [sizes[i] for i in pack]
        parts.append(reduction.of_stretches(joined(arrays, pack, backend), lengths))
        owners += pack
    return np.concatenate(parts), owners


def _from_sums(
    reduction: Reduction,
    convert: FromSums,
    arrays: Sequence[Array],
    sizes: list[int],
    backend: Backend,
) -> tuple[Array, list[int]]:
    """Take plain sums, then redo the blocks that show trouble."""
    (large, packs), limit = packed(arrays, sizes), backend.block_size(arrays[0])
    blocks = [(i, piece) for i in large for piece in pieces(arrays[i], limit, backend)]
    lengths = [backend.size(piece) for _, piece in blocks]
    sums = []
    if blocks:
        rows = [backend.row_sums(backend.xp.reshape(piece, (1, -1))) for _, piece in blocks]
        sums.append([backend.to_host(backend.xp.concat(part)) for part in zip(*rows, strict=True)])
    for pack in packs:
        blocks += [(i, arrays[i]) for i in pack]
        lengths += [sizes[i] for i in pack]
        sums.append(list(HOST.stretch_sums(joined(arrays, pack, backend), lengths[-len(pack) :])))
    columns = np.concatenate(sums, axis=1, dtype=np.float64)
    records, trusted = convert(Sums(*columns), np.array(lengths, np.float64), HOST)
    if (redo := np.flatnonzero(~trusted)).size:
        redone, places = _careful_on_host(reduction, [blocks[i][1] for i in redo], backend, True)
        records[redo[places]] = redone
    return records, [owner for owner, _ in blocks]


def _careful_on_host(
    reduction: Reduction, arrays: Sequence[Array], backend: Backend, widen: bool = False
) -> tuple[Array, list[int]]:
    records, owners = [np.empty((0, len(reduction.of_zeros(0))))], []
    for batch in _batches(arrays, backend) if arrays else ():
        rows = np.ascontiguousarray(backend.to_host(backend.real(batch.rows(backend))))
        limit, dtype = HOST.block_size(rows), np.float64 if widen else None
        parts = [
            reduction.careful(np.asarray(rows[:, i : i + limit], dtype), HOST)
            for i in range(0, rows.shape[1], limit)
        ]
        if len(parts) > 1:
            parts = [reduction.merge(np.stack(parts, axis=1, dtype=np.float64), HOST)]
        records += parts
        owners += batch.owners
    return np.concatenate(records), owners
