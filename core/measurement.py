"""What is measured of one kind of array on a sampled step, still on the device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gradvitals.core.backend import Array, Backend
from gradvitals.core.blocks import reduce
from gradvitals.core.histogram import histograms
from gradvitals.core.moments import MOMENTS
from gradvitals.core.units import UNIT_FIGURES, Units, unit_table

HISTOGRAM_SAMPLE = 1 << 14
"""Values of each array that a run's histograms look at. A share is then good to about 0.4%."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Packed results with one row for each name. In JAX it is a pytree.

    A name may come more than once, in one measurement or in several of one kind, as when a module
    is called twice. The rows are then pooled on the host.
    """

    kind: str
    """`param`, `grad`, `update`, `activation`, `activation_grad`, `input_grad` or `input`."""
    names: tuple[str, ...]
    stats: Array
    histograms: Array | None = None
    extras: Array | None = None
    """Further figures, one column for each of `columns`."""
    columns: tuple[str, ...] = ()
    scale: Any = None
    """The loss scale that the values carry, which the host divides out."""
    sizes: tuple[int, ...] | None = None
    """The arrays' true sizes, if `stats` saw only samples of some. Those are marked `estimated`."""

    def arrays(self) -> dict[str, Array]:
        """The fields that hold arrays."""
        fields = {name: getattr(self, name) for name in ARRAY_FIELDS}
        return {name: value for name, value in fields.items() if value is not None}


ARRAY_FIELDS = ("stats", "histograms", "extras", "scale")


def measure(
    kind: str,
    names: Sequence[str],
    arrays: Sequence[Array],
    backend: Backend,
    *,
    with_histograms: bool = True,
    units: Sequence[Units] | None = None,
    extras: Mapping[str, Sequence[float]] | None = None,
    scale: Any = None,
) -> Measurement:
    """Reduce named arrays, without waiting for the device.

    Args:
        units: For activations, how to take each one's per-unit figures.
        extras: Further columns that are known on the host.
    """
    xp = backend.xp
    stats = reduce(MOMENTS, arrays, backend)
    tallies = histograms(arrays, backend, HISTOGRAM_SAMPLE).packed if with_histograms else None
    columns: tuple[str, ...] = ()
    blocks = []
    if units is not None and arrays:
        blocks.append(xp.astype(unit_table(arrays, units, backend), stats.dtype))
        columns += UNIT_FIGURES
    if extras and arrays:
        blocks.append(backend.constant(list(zip(*extras.values(), strict=True)), stats))
        columns += tuple(extras)
    joined = xp.concat(blocks, axis=1) if blocks else None
    return Measurement(kind, tuple(names), stats, tallies, joined, columns, scale)
