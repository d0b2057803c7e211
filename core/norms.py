"""Norms that neither overflow nor underflow, and never hide a NaN."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradvitals.core.backend import HOST, Array, Backend, quiet, row_axes
from gradvitals.core.blocks import Reduction, joined, packed, pieces, reduce
from gradvitals.core.names import Patterns
from gradvitals.core.scaling import safe_scale, squares_are_sound
from gradvitals.core.tree import flatten


class Norm(NamedTuple):
    """A norm as `scaled / scale`, which holds even one that is too large for its dtype."""

    scaled: Array
    scale: Array

    @property
    def value(self) -> Array:
        return self.scaled / self.scale


def as_order(ord: float | str) -> float:
    """1, 2 or inf, from the ways that users write them."""
    if ord in (1, 2, math.inf, "inf"):
        return float(ord)
    raise ValueError(f"the norm's order is {ord!r}: pass 1, 2 or math.inf")


def _plain_norm(magnitudes: Array, axis: Any, order: float, xp: Any) -> Array:
    if order == math.inf:
        # XLA's max skips NaN on long arrays, so look for it.
        poisoned = xp.any(xp.isnan(magnitudes), axis=axis)
        return xp.where(poisoned, math.nan, xp.max(magnitudes, axis=axis))
    if order == 2:
        return xp.sqrt(xp.sum(magnitudes * magnitudes, axis=axis))
    return xp.sum(magnitudes**order if order != 1 else magnitudes, axis=axis) ** (1 / order)


def norm_along(x: Array, axis: tuple[int, ...], order: float, backend: Backend) -> Norm:
    """Norms over some axes of one array, which are dropped."""
    xp = backend.xp
    magnitudes = xp.abs(backend.real(x))
    largest = xp.max(magnitudes, axis=axis, keepdims=True)
    scale = _scale_for(largest, order, xp)
    return Norm(_plain_norm(magnitudes * scale, axis, order, xp), xp.squeeze(scale, axis=axis))


def _scale_for(largest: Array, order: float, xp: Any) -> Array:
    scale = safe_scale(largest, xp)
    if order in (1, 2, math.inf):
        return scale
    # Higher powers need the largest value at 1 itself, not merely near it.
    near = largest * scale
    return xp.where((near > 0) & (near < math.inf), scale / near, scale)


@functools.cache
def norm_reduction(order: float) -> Reduction:
    """The reduction to `(scaled, scale)`, for any positive order."""

    def careful(rows: Array, backend: Backend) -> Array:
        return backend.xp.stack(norm_along(rows, row_axes(rows), order, backend), axis=-1)

    def merge(records: Array, backend: Backend) -> Array:
        xp, scaled, scales = backend.xp, records[..., 0], records[..., 1]
        # Zeros must not set the common scale, or they would flush tiny values beside them.
        scale = xp.min(xp.where(scaled == 0, math.inf, scales), axis=-1)
        scale = xp.where(scale == math.inf, 1.0, scale)
        usable = xp.isfinite(scaled) & (scaled != 0)
        parts = xp.where(usable, scaled * (scale[..., None] / scales), scaled)
        return xp.stack([_plain_norm(parts, -1, order, xp), scale], axis=-1)

    return Reduction(careful, merge, lambda size: (0.0, 1.0))


def each_norm(arrays: Sequence[Array], order: float, backend: Backend) -> Norm:
    """Vectors with the norm of each array."""
    records = reduce(norm_reduction(order), arrays, backend)
    return Norm(records[:, 0], records[:, 1])


@quiet
def combined(norms: Norm, order: float, backend: Backend) -> Norm:
    """The norm of arrays taken together, from `each_norm`."""
    if not norms.scaled.shape[0]:
        return Norm(np.float64(0), np.float64(1))
    total = norm_reduction(order).merge(backend.xp.stack(norms, axis=-1), backend)
    return Norm(total[0], total[1])


def _sum_squares(arrays: Sequence[Array], sizes: list[int], backend: Backend) -> Array:
    if not backend.on_host(arrays[0]):
        return backend.sum_squares(arrays)
    large, packs = packed(arrays, sizes)
    total = 0.0
    for pack in packs:
        total += float(np.add.reduce(np.square(joined(arrays, pack, backend))))
    if not large:
        return total
    arrays = [arrays[i] for i in large]
    if (own := backend.sum_squares(arrays)) is not None:
        return total + own
    limit = backend.block_size(arrays[0])
    rows = (backend.xp.reshape(p, (1, -1)) for x in arrays for p in pieces(x, limit, backend))
    return total + sum(backend.row_squares(row).item() for row in rows)


def _quick_norm(arrays: Sequence[Array], order: float, backend: Backend) -> tuple[Array, Array]:
    """The plain L2 norm where falling back from it is cheap, and whether it is sound."""
    if order != 2 or not arrays or not backend.can_branch(arrays):
        return None, False
    sizes = list(map(backend.size, arrays))
    squares = _sum_squares(arrays, sizes, backend)
    return squares**0.5, squares_are_sound(squares, float(sum(sizes)))


@quiet
def total_norm(arrays: Sequence[Array], order: float, backend: Backend) -> tuple[Norm, Array]:
    """The norm of arrays taken together, and which of them are finite."""
    backend = backend if arrays else HOST
    xp = backend.xp

    def careful() -> tuple[Norm, Array]:
        norms = each_norm(arrays, order, backend)
        return combined(norms, order, backend), xp.isfinite(norms.scaled)

    def plain() -> tuple[Norm, Array]:
        value = backend.from_host(np.array(norm), arrays[0]) if type(norm) is float else norm
        return Norm(value, xp.ones_like(value)), backend.index([True] * len(arrays), value)

    norm, sound = _quick_norm(arrays, order, backend)
    return careful() if sound is False else backend.branch(sound, plain, careful)


def _value(arrays: Sequence[Array], order: float, backend: Backend) -> Array:
    return total_norm(arrays, order, backend)[0].value


@quiet
def norm_value(arrays: Sequence[Array], backend: Backend, order: float = 2.0) -> Array:
    """`total_norm` for code that runs on every step: a Python float where reading it is free."""
    if arrays and not backend.on_host(arrays[0]):
        return backend.run(_value, list(arrays), order)
    norm, sound = _quick_norm(arrays, order, backend)
    if not sound:
        norm = combined(each_norm(arrays, order, backend), order, backend).value
    return float(norm) if type(norm) is float or not arrays or backend.on_host(norm) else norm


def hypot(norms: Sequence[Array]) -> Array:
    """The L2 norm of parts taken together, from their norms: floats, or arrays of one library."""
    return norms[0] if len(norms) == 1 else sum(norm * norm for norm in norms) ** 0.5


@quiet
def global_norm(
    tree: Any,
    ord: float | str = 2,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    axis_name: Any = None,
) -> Array:
    """The norm of all the values of a tree. It is NaN or inf if any of them is.

    A tied parameter counts once. `ord` is 1, 2 or inf; the other arguments are `summarize`'s.

    >>> f"{global_norm([np.float32([3e20]), np.float32([4e20])]):.1e}"
    '5.0e+20'
    """
    order, leaves = as_order(ord), flatten(tree, include, exclude).untied()
    backend = leaves.backend.using(axis_name=axis_name) if leaves.arrays else leaves.backend
    return backend.run(_value, leaves.arrays, order)
