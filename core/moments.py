"""The formulas behind `Stats`: rows to records, and the exact merge of records.

A record is four counts (size, NaNs, infs, zeros) of two limbs each, then the values below.
`RESIDUAL` is what rounding took from the mean. Without it a float32 merge would lose a spread
that is small against the mean.
"""

import math
from typing import Any

from gradvitals.core import counts
from gradvitals.core.backend import Array, Backend, Sums, row_axes
from gradvitals.core.blocks import Reduction
from gradvitals.core.scaling import safe_scale, squares_are_sound

SIZE, NANS, INFS, ZEROS = (slice(i, i + 2) for i in range(0, 8, 2))
MEAN, RESIDUAL, STD, MIN, MAX, ABS_MEAN, RMS = range(8, 15)
WIDTH = 15


def finite_count(records: Array) -> Array:
    return counts.approximate(records[..., SIZE] - records[..., NANS] - records[..., INFS])


def _pack(limbs: Array, values: list[Array], xp: Any) -> Array:
    present = finite_count(limbs)[..., None] > 0
    return xp.concat([limbs, xp.where(present, xp.stack(values, axis=-1), math.nan)], axis=-1)


def _finish(
    centre: Array,
    shift: Array,
    squares: Array,
    abs_mean: Array,
    low: Array,
    high: Array,
    scale: Array,
    xp: Any,
) -> list[Array]:
    """A record's values from scaled means: of `x - centre`, of its square and of `|x|`."""
    variance = squares - shift * shift
    variance = xp.where(variance > 0, variance, 0.0)
    mean = centre + shift
    residual = shift - (mean - centre)
    rms = xp.sqrt(variance + mean * mean)
    # |mean| <= abs_mean <= rms holds exactly, and enforcing it makes constant arrays exact.
    abs_mean = xp.minimum(xp.maximum(abs_mean, xp.abs(mean)), rms)
    std = xp.sqrt(variance)
    return [mean / scale, residual / scale, std / scale, low, high, abs_mean / scale, rms / scale]


def _careful(rows: Array, backend: Backend) -> Array:
    xp, x = backend.xp, backend.real(rows)
    axes = row_axes(x)
    per_row = (slice(None), *(None for _ in axes))
    nans, infs, zeros, low, high = backend.census(x)
    size = xp.zeros_like(nans) + backend.constant(counts.of(math.prod(x.shape[1:])), x)
    limbs = xp.concat([size, nans, infs, zeros], axis=-1)
    n = finite_count(limbs)

    finite = xp.isfinite(x)
    scale = safe_scale(xp.maximum(-low, high), xp)
    scaled = xp.where(finite, x * scale[per_row], 0.0)
    centre = xp.minimum(xp.maximum(xp.sum(scaled, axis=axes) / n, low * scale), high * scale)
    offsets = xp.where(finite, scaled - centre[per_row], 0.0)
    shift = xp.sum(offsets, axis=axes) / n
    squares = backend.row_squares(offsets) / n
    abs_mean = xp.sum(xp.abs(scaled), axis=axes) / n
    return _pack(limbs, _finish(centre, shift, squares, abs_mean, low, high, scale, xp), xp)


def _from_sums(sums: Sums, size: Array, backend: Backend) -> tuple[Array, Array]:
    xp = backend.xp
    constant = (sums.low == sums.high) & xp.isfinite(sums.squares)
    mean, power = sums.total / size, sums.squares / size
    # The subtraction magnifies rounding by power / variance, which is held to 4.
    variance = power - mean * mean
    trusted = constant | (squares_are_sound(sums.squares, size) & (4 * variance >= power))
    none = xp.zeros_like(mean)
    values = [
        xp.where(constant, sums.low, mean),
        none,
        xp.where(constant, 0.0, xp.sqrt(variance)),
        sums.low,
        sums.high,
        xp.where(constant, xp.abs(sums.low), sums.magnitudes / size),
        xp.where(constant, xp.abs(sums.low), xp.sqrt(power)),
    ]
    limbs = counts.split(xp.stack([size, none, none, sums.zeros], axis=-1), mean.dtype, xp)
    return xp.concat([xp.reshape(limbs, (-1, 8)), xp.stack(values, axis=-1)], axis=-1), trusted


def _merge(records: Array, backend: Backend) -> Array:
    xp = backend.xp
    pairs = xp.reshape(records[..., :MEAN], (*records.shape[:-1], 4, 2))
    limbs = xp.reshape(counts.add(pairs, -3, xp), (*records.shape[:-2], 8))
    n = finite_count(records)
    present = n > 0
    weight = n / finite_count(limbs)[..., None]
    low = xp.min(xp.where(present, records[..., MIN], math.inf), axis=-1)
    high = xp.max(xp.where(present, records[..., MAX], -math.inf), axis=-1)
    scale = safe_scale(xp.maximum(-low, high), xp)

    def scaled(column: int) -> Array:
        return xp.where(present, records[..., column] * scale[..., None], 0.0)

    def average(values: Array) -> Array:
        return xp.sum(weight * values, axis=-1)

    centre = xp.minimum(xp.maximum(average(scaled(MEAN)), low * scale), high * scale)
    offsets = scaled(MEAN) - centre[..., None] + scaled(RESIDUAL)
    squares = average(scaled(STD) ** 2 + offsets**2)
    abs_mean = average(scaled(ABS_MEAN))
    values = _finish(centre, average(offsets), squares, abs_mean, low, high, scale, xp)
    return _pack(limbs, values, xp)


def _of_zeros(size: int) -> list[float]:
    limbs = [*counts.of(size), *counts.of(0), *counts.of(0), *counts.of(size)]
    return limbs + [0.0 if size else math.nan] * (WIDTH - MEAN)


MOMENTS = Reduction(_careful, _merge, _of_zeros, _from_sums)
