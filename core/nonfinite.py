"""Which NaNs and infs an array holds, and which earlier one they descend from.

A tracer gives every non-finite array a `Birth`. An operation's result takes its operands' birth or,
if they were finite, a new one. Nothing is reported until such an array does harm, so a value that
is masked away is forgotten with its array.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from gradvitals.core.backend import Array, backend_of, quiet
from gradvitals.core.origin import Origin
from gradvitals.core.stats import stats

Kind: TypeAlias = Literal["nan", "inf", "-inf"]

_MOST_OPERANDS = 6
_clock = itertools.count()


@quiet
def kind_of(x: Array) -> Kind | None:
    """The worst that an array holds. "-inf" means that it holds no NaN and no +inf.

    >>> [kind_of(np.array([0.0, v])) for v in (1.0, -np.inf, np.inf, np.nan)]
    [None, '-inf', 'inf', 'nan']
    """
    backend = backend_of(x)
    xp, x = backend.xp, backend.promote(x)
    if xp.all(xp.isfinite(x)):
        return None
    if xp.any(xp.isnan(x)):
        return "nan"
    return "inf" if backend.is_complex(x) or xp.any(xp.isinf(x) & (x > 0)) else "-inf"


def value_of(kind: Kind | None) -> Literal["nan", "inf"] | None:
    """A kind as an `Origin` spells it."""
    return "inf" if kind == "-inf" else kind


def _places(x: Array) -> Array:
    backend = backend_of(x)
    return ~backend.xp.isfinite(backend.promote(x))


def affected_rows(x: Array, batch_sizes: Iterable[int]) -> tuple[int, ...]:
    """Where along its first axis an array is not finite, if that axis is as long as a batch.

    >>> affected_rows(np.array([[1.0, 2.0], [3.0, np.nan], [np.inf, 4.0]]), [3])
    (1, 2)
    """
    if not x.ndim or x.shape[0] not in batch_sizes:
        return ()
    backend = backend_of(x)
    hit = backend.xp.any(backend.xp.reshape(_places(x), (x.shape[0], -1)), axis=1)
    return tuple(np.flatnonzero(backend.to_host(hit)).tolist())


def describe(arrays: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    """The statistics of the first few arrays, for `Origin.inputs`."""
    first = itertools.islice(arrays.items(), _MOST_OPERANDS)
    return {name: stats(x).to_dict() for name, x in first}


@dataclasses.dataclass(frozen=True, eq=False)
class Birth:
    """An origin, which has not done harm yet and may never."""

    origin: Origin
    mask: bool = False
    """Whether it is a -inf that was put there, and not one that arithmetic ran into."""
    time: int = dataclasses.field(default_factory=_clock.__next__)

    def amended(self, **fields: Any) -> "Birth":
        return dataclasses.replace(self, origin=dataclasses.replace(self.origin, **fields))

    def noted(self, sentence: str) -> "Birth":
        return self.amended(detail=f"{self.origin.detail} {sentence}".strip())


def earliest(births: Iterable[Birth]) -> Birth:
    """The first birth, with masks after all others."""
    return min(births, key=lambda birth: (birth.mask, birth.time))


def inherited(
    result: Array, sources: Sequence[tuple[Array, Birth]], *, contracts: bool = False
) -> Birth | None:
    """The birth that a non-finite result takes from its non-finite operands, or None if it is new.

    A mask stays a mask while it stays -inf. An operation that turns it into NaN or +inf, such as
    the softmax of a row with nothing left, is the origin. The exception is an operation that
    `contracts` an axis, as a matrix product does: what it was given was data, and no mask.
    """
    if not sources:
        return None
    kind = kind_of(result)
    closeness = [_closeness(x, result, kind) for x, _ in sources]
    best = max(closeness)
    first = earliest(b for (_, b), c in zip(sources, closeness, strict=True) if c == best)
    if first.mask and contracts:
        return dataclasses.replace(first, mask=False)
    return None if first.mask and kind != "-inf" else first


def _closeness(operand: Array, result: Array, kind: Kind | None) -> int:
    """2 if the operand holds the result's worst value in the same place, 1 if another, else 0.

    This tells the branch that a `where` took from the one that it masked away.
    """
    backend = backend_of(result)
    xp, x, y = backend.xp, backend.promote(operand), backend.promote(result)
    if x.shape != y.shape:
        return 2 if kind_of(x) == kind else 1
    worst = xp.isnan(y) if kind == "nan" else xp.isinf(y)
    if xp.any(worst & (xp.isnan(x) if kind == "nan" else x == y)):
        return 2
    return int(bool(xp.any(worst & _places(x))))


def spoiled_mask(sources: Sequence[tuple[Array, Birth]]) -> str:
    """What to tell of a new birth whose operands held a mask."""
    mask = next((birth.origin for _, birth in sources if birth.mask), None)
    if mask is None:
        return ""
    place = repr(mask.arrays[0]) if mask.arrays else mask.source
    return (
        f"What went in held -inf{f' from {place}' if place else ''}. If that is a mask, look for "
        "a row that is masked entirely, a masked label, or a product of the mask with 0."
    )


def does_harm(output: Array, birth: Birth) -> bool:
    """Whether a non-finite output is a failure. Masked logits are none, but a loss of -inf is."""
    return not birth.mask or not output.ndim
