"""Figures about the units of an activation: dead, saturated, identical, and their spread."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from gradvitals.core.backend import HOST, Array, Backend, backend_of, quiet
from gradvitals.core.scaling import safe_scale

UNIT_FIGURES = ("dead", "saturated", "spread", "negative", "extreme", "identical", "simplex")
"""
dead: the share of units that are exactly zero throughout the batch.
saturated: the share that lie within 2.5% of the range from a bound, for 90% of their values.
spread: the RMS, over units and positions, of the standard deviation across the batch.
negative: the share that are never above zero, which a ReLU after them would kill.
extreme: the share beyond ±3 for 90% of their values, which would saturate a sigmoid or tanh.
identical: the share that vary across the batch and repeat another unit.
simplex: 1 if the units are probabilities that sum to one, else 0.
"""

Bounds: TypeAlias = tuple[float, float] | None
Units: TypeAlias = tuple[int, Bounds]
"""The `axis` and `bounds` arguments of `unit_figures`."""

_MARGIN, _MOSTLY, _EXTREME = 0.025, 0.9, 3.0


def unit_figures(activation: Array, axis: int = -1, bounds: Bounds = None) -> Array:
    """The `UNIT_FIGURES` of an activation whose first axis is the batch, as one vector.

    Args:
        axis: The axis of the units.
        bounds: The range of the function that made it. Without one, nothing can saturate.
    """
    return unit_table([activation], [(axis, bounds)], backend_of(activation))[0, :]


@quiet
def unit_table(arrays: Sequence[Array], units: Sequence[Units], backend: Backend) -> Array:
    """`unit_figures` of each array, as rows. Small arrays that are alike are taken together."""
    xp = backend.xp
    groups: dict[Any, list[int]] = defaultdict(list)
    for i, (x, how) in enumerate(zip(arrays, units, strict=True)):
        small = backend.mutable and backend.size(x) <= HOST.block_size(x) >> 2
        groups[(x.shape, x.dtype, array_api_compat.device(x), how) if small else i].append(i)
    parts = []
    for group in groups.values():
        alike = [backend.detach(arrays[i]) for i in group]
        x = backend.stack(alike) if len(alike) > 1 else alike[0][None, ...]
        parts.append(backend.run(_figures, x, *units[group[0]]))
    dtype = backend.widest("real floating", parts[0])
    table = xp.concat([backend.beside(xp.astype(part, dtype), parts[0]) for part in parts])
    order = np.argsort([i for group in groups.values() for i in group])
    return xp.take(table, backend.index(order, table), axis=0)


def _figures(x: Array, axis: int, bounds: Bounds, backend: Backend) -> Array:
    """Activations `(k, batch, ...)` to figures `(k, figure)`."""
    if not backend.size(x):
        return backend.constant(np.full((x.shape[0], len(UNIT_FIGURES)), np.nan), backend.real(x))
    if x.ndim < 3:
        x = backend.xp.reshape(x, (x.shape[0], -1, 1))
    elif axis % (x.ndim - 1) != x.ndim - 2:
        x = backend.xp.moveaxis(x, axis % (x.ndim - 1) + 1, -1)

    # On the host NumPy does the work: its calls cost less, and its small blocks stay in cache.
    worker = HOST if backend.on_host(x) else backend
    xp, width = worker.xp, x.shape[-1]
    step = max(32, worker.block_size(x) // (backend.size(x) // width))
    step = max(1, min(step, backend.block_size(x) * 4 // (backend.size(x) // width)))
    parts, sums = [], 0
    for start in range(0, width, step):
        block = backend.real(x if step >= width else x[..., start : min(start + step, width)])
        if worker is HOST:
            block = np.ascontiguousarray(backend.to_host(block))
        parts.append(_per_unit(block, bounds, worker))
        sums = sums + xp.sum(block, axis=-1)
    per_unit = xp.concat(parts, axis=-1)
    extreme, pinned, spread, high, low = (per_unit[i, ...] for i in range(5))

    def share(mask: Array) -> Array:
        return xp.mean(xp.astype(mask, low.dtype), axis=-1)

    largest = xp.max(spread, axis=-1)
    relative = spread / xp.where(largest > 0, largest, 1.0)[:, None]
    adds_up = xp.all(xp.abs(sums - 1) < 0.02, axis=tuple(range(1, x.ndim - 1)))
    figures = [
        share((low == 0) & (high == 0)),
        share(pinned >= _MOSTLY),
        largest * xp.sqrt(xp.mean(relative * relative, axis=-1)),
        share(high <= 0),
        share(extreme >= _MOSTLY),
        share(_repeats(per_unit[3:, ...], xp)),
        xp.astype(adds_up & xp.all(low >= 0, axis=-1) & (width > 1), low.dtype),
    ]
    table = xp.stack(figures, axis=-1)
    return backend.from_host(table, x) if worker is HOST else table


def _per_unit(x: Array, bounds: Bounds, backend: Backend) -> Array:
    """Seven figures of each unit, as `(figure, k, unit)`."""
    xp, others = backend.xp, tuple(range(1, x.ndim - 1))
    count = math.prod(x.shape[1:-1])
    low, high = xp.min(x, axis=others), xp.max(x, axis=others)
    size = xp.maximum(xp.abs(low), xp.abs(high))
    scale = safe_scale(size, xp)
    # On the host, passes that could change nothing are left out.
    seen = backend.on_host(x)
    unit = (
        x if seen and xp.all(scale == 1) else x * scale[(slice(None), *(None for _ in others), ...)]
    )
    offsets = unit - xp.mean(unit, axis=1, keepdims=True)
    spread = xp.sqrt(xp.sum(offsets * offsets, axis=others) / count) / scale

    def often(mask: Array) -> Array:
        return xp.sum(xp.astype(mask, x.dtype), axis=others) / count

    pinned = extreme = xp.zeros_like(low)
    if bounds is not None:
        margin = _MARGIN * (bounds[1] - bounds[0])
        pinned = often((x < bounds[0] + margin) | (x > bounds[1] - margin))
    if not seen or xp.any(size > _EXTREME):
        extreme = often(xp.abs(x) > _EXTREME)
    # Two weighted means identify a unit. The weights only have to differ from place to place.
    places = xp.arange(count, dtype=x.dtype, device=array_api_compat.device(x))
    weights = xp.stack([xp.sin(places * rate + 1) / count for rate in (1.0, 2.3)])
    if seen:
        marks = xp.moveaxis(weights @ xp.reshape(x, (x.shape[0], count, -1)), 1, 0)
    else:
        shaped = xp.reshape(weights, (2, *x.shape[1:-1], 1))
        marks = xp.stack([xp.sum(x * shaped[i, ...], axis=others) for i in range(2)])
    # XLA's min and max skip NaN, and a unit that holds one is not dead.
    low, high = (xp.where(xp.isnan(spread), math.nan, end) for end in (low, high))
    return xp.concat([xp.stack([extreme, pinned, spread, high, low]), marks])


def _repeats(marks: Array, xp: Any) -> Array:
    """Which units agree with a neighbour in their high, low and two marks, once sorted."""
    if marks.shape[-1] < 2:
        return xp.zeros_like(marks[0, ...], dtype=xp.bool)
    order = xp.broadcast_to(xp.argsort(marks[2, ...], axis=-1), marks.shape)
    marks = xp.take_along_axis(marks, order, axis=-1)
    span = marks[0, :, 1:] - marks[1, :, 1:]
    same = xp.all(xp.abs(marks[..., 1:] - marks[..., :-1]) <= 1e-5 * span, axis=0) & (span > 0)
    none = xp.zeros_like(same[:, :1])
    return xp.concat([none, same], axis=1) | xp.concat([same, none], axis=1)
