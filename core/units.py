"""Figures about the units of an activation: dead, saturated, identical, and their spread."""

import math

import array_api_compat

from gradvitals.core.backend import Array, Backend, backend_of, quiet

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

_MARGIN, _MOSTLY, _EXTREME = 0.025, 0.9, 3.0


@quiet
def unit_figures(
    activation: Array, axis: int = -1, bounds: tuple[float, float] | None = None
) -> Array:
    """The `UNIT_FIGURES` of an activation whose first axis is the batch, as one vector.

    Args:
        axis: The axis of the units.
        bounds: The range of the function that made it. Without one, nothing can saturate.
    """
    backend = backend_of(activation)
    xp, x = backend.xp, backend.detach(activation)
    if x.ndim < 2:
        x = xp.reshape(x, (backend.size(x), 1))
    elif axis % x.ndim != x.ndim - 1:
        x = xp.moveaxis(x, axis, -1)
    if not backend.size(x):
        return backend.constant([math.nan] * len(UNIT_FIGURES), backend.real(x))

    width = x.shape[-1]
    step = max(1, backend.block_size(x) // (backend.size(x) // width))
    blocks = (
        [x] if step >= width else [x[..., i : min(i + step, width)] for i in range(0, width, step)]
    )
    parts = [_per_unit(backend.real(block), bounds, backend) for block in blocks]
    low, high, spread, pinned, extreme, first, second = (
        xp.concat([part[0][i] for part in parts]) for i in range(7)
    )
    sums = sum((part[1] for part in parts[1:]), parts[0][1])

    def share(mask: Array) -> Array:
        return xp.mean(xp.astype(mask, low.dtype))

    largest = xp.max(spread)
    relative = spread / xp.where(largest > 0, largest, 1.0)
    simplex = xp.all(xp.abs(sums - 1) < 0.02) & xp.all(low >= 0) & (width > 1)
    return xp.stack(
        [
            share((low == 0) & (high == 0)),
            share(pinned >= _MOSTLY),
            largest * xp.sqrt(xp.mean(relative * relative)),
            share(high <= 0),
            share(extreme >= _MOSTLY),
            share(_repeats(first, second, low, high, backend)),
            share(simplex),
        ]
    )


def _per_unit(
    x: Array, bounds: tuple[float, float] | None, backend: Backend
) -> tuple[list[Array], Array]:
    xp, others = backend.xp, tuple(range(x.ndim - 1))
    low, high = xp.min(x, axis=others), xp.max(x, axis=others)
    # XLA's min and max skip NaN, and a unit that holds one is not dead.
    poisoned = xp.any(xp.isnan(x), axis=others)
    low, high = xp.where(poisoned, math.nan, low), xp.where(poisoned, math.nan, high)
    size = xp.maximum(xp.abs(low), xp.abs(high))
    size = xp.where(size > 2.0**100, 2.0**100, xp.where(size < 2.0**-100, 2.0**-100, size))
    unit = x / size
    offsets = unit - xp.mean(unit, axis=0, keepdims=True)
    spread = size * xp.sqrt(xp.mean(offsets * offsets, axis=others))

    def often(mask: Array) -> Array:
        return xp.mean(xp.astype(mask, x.dtype), axis=others)

    pinned = xp.zeros_like(low)
    if bounds is not None:
        margin = _MARGIN * (bounds[1] - bounds[0])
        pinned = often((x < bounds[0] + margin) | (x > bounds[1] - margin))
    # Two weighted means identify a unit. The weights only have to differ from place to place.
    places = xp.arange(math.prod(x.shape[:-1]), dtype=x.dtype, device=array_api_compat.device(x))
    places = xp.reshape(places, (*x.shape[:-1], 1))
    marks = [xp.mean(x * xp.sin(places * rate + 1), axis=others) for rate in (1.0, 2.3)]
    return [low, high, spread, pinned, often(xp.abs(x) > _EXTREME), *marks], xp.sum(x, axis=-1)


def _repeats(first: Array, second: Array, low: Array, high: Array, backend: Backend) -> Array:
    """Which units agree with a neighbour, once sorted by their first mark."""
    xp = backend.xp
    if first.shape[0] < 2:
        return xp.zeros_like(first, dtype=xp.bool)
    marks = xp.take(xp.stack([first, second, low, high]), xp.argsort(first), axis=1)
    span = marks[3, :] - marks[2, :]
    same = xp.all(xp.abs(marks[:, 1:] - marks[:, :-1]) <= 1e-5 * span[1:], axis=0) & (span[1:] > 0)
    none = xp.zeros_like(same[:1])
    return xp.concat([none, same]) | xp.concat([same, none])
