"""Formulas that show how a model is wired: its targets, its padding, and what a change reaches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradvitals.core.backend import Array, backend_of, quiet
from gradvitals.core.histogram import stride_for
from gradvitals.core.softmax import evenly_spaced, softmax_of


def on_host(x: Array) -> Array:
    """A NumPy copy of an array. Narrow floats become float32."""
    backend = backend_of(x)
    x = backend.detach(x)
    return np.array(backend.to_host(backend.real(x) if backend.is_counted(x) else x))


def sketch(x: Array, width: int = 32) -> Array:
    """`part_of` an array, on the host."""
    return on_host(part_of(x, width))


def part_of(x: Array, width: int) -> Array:
    """A small part of an array, which keeps the first two axes: examples and positions."""
    backend = backend_of(x)
    for axis in range(x.ndim - 1, 0, -1):
        most = 4096 if x.ndim == 2 else math.inf if axis == 1 else width
        most = min(most, 8) if 1 < axis < x.ndim - 1 else most
        if x.shape[axis] > most:
            places = backend.index(evenly_spaced(x.shape[axis], int(most)), x)
            x = backend.xp.take(x, places, axis=axis)
    return x


def some_values(x: Array) -> Array:
    """A host vector of evenly spaced values of an array, followed by its largest magnitude."""
    backend = backend_of(x)
    xp, x = backend.xp, backend.xp.reshape(x, (-1,))
    # XLA's max skips NaN, which a sum keeps.
    largest = xp.max(xp.abs(x)) + xp.sum(0 * x)
    return np.append(on_host(x[:: stride_for(x.shape[0], 4096)]), on_host(largest))


def pairs_up(first: Sequence[int], second: Sequence[int]) -> str:
    """If two shapes broadcast each entry of one against every entry of the other, say so.

    >>> pairs_up((8, 1), (8,)), pairs_up((8, 3), (8, 1)), pairs_up((8, 1), (3,))
    ('(8, 1) and (8,) broadcast to (8, 8)', '', '')
    """
    pairs = list(itertools.zip_longest(first[::-1], second[::-1], fillvalue=1))
    alone = [{a for a, b in pairs if b == 1 < a}, {b for a, b in pairs if a == 1 < b}]
    if not alone[0] & alone[1]:
        return ""
    return f"{tuple(first)} and {tuple(second)} broadcast to {tuple(map(max, pairs[::-1]))}"


@quiet
def change(before: Array, after: Array) -> Array:
    """How far each value has moved, over the RMS of all of them. Masked values count as still."""
    before, after = (np.where(np.abs(x) < 1e30, x, 0).astype(np.float64) for x in (before, after))
    size = np.sqrt(np.mean(before * before)) if before.size else 0.0
    return np.abs(after - before) / (size or 1.0)


def disturbed(x: Array) -> Array:
    """A host array with other values, which are as valid as its own.

    In a matrix of tokens the commonest stays where it is, since a model may derive a mask from it.

    >>> disturbed(np.array([-100, 3, 7, 9])).tolist(), disturbed(np.array([[4, 5, 0, 0]])).tolist()
    ([-100, 3, 3, 7], [[4, 4, 0, 0]])
    >>> float(disturbed(np.array(2.0)))
    2.0
    """
    if x.dtype.kind == "f":
        spread = np.ma.filled(np.ma.masked_invalid(x).std(_all_but_last(x), np.float64), 0)
        return _kept_valid(x + np.random.default_rng(0).standard_normal(x.shape) * spread, x)
    values, counts = np.unique(x[x >= 0], return_counts=True)
    if x.ndim > 1 and len(values) > 2:
        values = np.delete(values, counts.argmax())
    changed, varied = x.copy(), np.isin(x, values)
    # A rotation would keep the counts of balanced labels, and a broadcast loss sees only those.
    changed[varied] = np.append(values[:1], values[:-1])[np.searchsorted(values, x[varied])]
    return _kept_valid(changed, x)


def shuffled(x: Array) -> Array:
    """A host array with its values in other places, as far as they are valid there."""
    return _kept_valid(np.random.default_rng(0).permutation(x.ravel()).reshape(x.shape), x)


def _kept_valid(new: Array, x: Array) -> Array:
    """New values within the range of their own field, as each may index another table.

    Which axis of integers holds the fields is not known, but below a valid index all are valid.
    """
    if x.dtype.kind == "f":
        finite, axes = np.isfinite(x), _all_but_last(x)
        low = np.where(finite, x, np.inf).min(axes, keepdims=True)
        high = np.where(finite, x, -np.inf).max(axes, keepdims=True)
        return np.where(finite, np.clip(new, low, high), x).astype(x.dtype)
    longest = int(np.argmax(x.shape)) if x.ndim else None
    low = np.where(x >= 0, x, x.max()).min(longest, keepdims=True)
    return np.minimum(np.maximum(new, low), x)


def _all_but_last(x: Array) -> tuple[int, ...] | None:
    return tuple(range(x.ndim - 1)) if math.prod(x.shape[:-1]) > 1 else None


class Targets(NamedTuple):
    """What a loss asks of its predictions, as their gradient shows, however the loss is written."""

    counted: Array
    """Which predictions (all axes but the last) add to the loss."""
    classes: Array | None
    """The class that each is pulled towards, if the loss is a cross-entropy."""
    takes_logits: bool
    """Whether the loss applies a softmax over the last axis."""
    softmax_axis: int | None
    """If it applies one over another axis instead: that axis."""
    cross_entropy: float
    """The mean over the counted predictions, if they are taken for logits, or else NaN."""
    are_probabilities: bool


@quiet
def targets_of(predictions: Array, gradient: Array) -> Targets:
    """Read the targets from the gradient of the loss with respect to predictions `(..., classes)`.

    A cross-entropy's gradient is `softmax - one_hot`, whose only negative value marks the target.
    """
    backend = backend_of(gradient)
    xp, x, g = backend.xp, backend.detach(predictions), backend.detach(gradient)
    if g.ndim < 2:
        x, g = x[..., None], g[..., None]

    def rows(part: tuple[slice, ...]) -> Array:
        """What is needed of each prediction. A vocabulary's logits are read a block at a time."""
        a, b = backend.promote(x[(*part, ...)]), backend.promote(g[(*part, ...)])
        classes = xp.argmin(b, axis=-1)
        picked = xp.take_along_axis(a, classes[..., None], axis=-1)[..., 0]
        of_gradient = xp.sum(xp.abs(b), axis=-1), xp.sum(b, axis=-1), xp.min(b, axis=-1), classes
        of_values = xp.sum(a, axis=-1), xp.min(a, axis=-1), softmax_of(a, xp).log_z - picked
        return np.stack([on_host(each) for each in (*of_gradient, *of_values)], dtype=np.float64)

    figures = np.empty((7, *g.shape[:-1]))
    for part in _blocks(g.shape):
        figures[(slice(None), *part)] = rows(part)
    size, total, least, classes, sums, lowest, losses = figures
    counted = size > 0
    if g.shape[-1] > 2 and counted.any():
        # A z-loss touches every prediction, but weakly and towards no class.
        counted &= (least < -0.4 * size) | (size > 0.02 * np.quantile(size[counted], 0.95))

    def mostly(holds: Array) -> bool:
        return bool(counted.any() and g.shape[-1] > 1 and holds[counted].mean() > 0.8)

    def cancels(axis: int) -> bool:
        left = xp.sum(xp.abs(backend.promote(xp.sum(g, axis=axis))))
        return g.shape[axis] > 1 and float(left) < 1e-3 * float(size.sum())

    logits = mostly((np.abs(total) < 0.02 * size) & (least < -0.4 * size))
    picks = mostly(least < -0.99 * size)
    other = None if logits else next(filter(cancels, range(g.ndim - 1)), None)
    simplex = x.shape[-1] > 1 and bool(lowest.min() >= 0 and (np.abs(sums - 1) < 0.02).all())
    if not (logits or picks):
        return Targets(counted, None, False, other, math.nan, simplex)
    mean = float(losses[counted].mean()) if logits or not simplex else math.nan
    return Targets(counted, classes.astype(np.int64), logits, other, mean, simplex)


def placed_labels(labels: Array, gradient: Array) -> Targets:
    """The targets of hidden states. A loss has labels for all, or for those with a gradient."""
    counted = on_host(backend_of(gradient).xp.any(gradient != 0, axis=-1))
    classes: Array = None
    if labels.size == counted.size:
        classes = labels.reshape(counted.shape).astype(np.int64)
    elif labels.size == counted.sum():
        classes = np.zeros(counted.shape, np.int64)
        classes[counted] = labels.reshape(-1)
    return Targets(counted, classes, False, None, math.nan, False)


def _blocks(shape: Sequence[int], most: int = 1 << 18) -> Iterator[tuple[slice, ...]]:
    """Slices of all axes but the last, each of about `most` values."""
    inner = math.prod(shape[1:])
    step = max(most // max(inner, 1), 1)
    for start in range(0, shape[0], step):
        rest = _blocks(shape[1:], most) if inner > most and len(shape) > 2 else [()]
        yield from ((slice(start, min(start + step, shape[0])), *part) for part in rest)


class Shift(NamedTuple):
    by: int
    """The target of position `t` is the token at `t + by`."""
    axis: int
    """The axis of the positions."""
    share: float
    compared: int


def shift_of(tokens: Array, targets: Array, counted: Array) -> Shift | None:
    """How the targets are shifted against the tokens, if they are those tokens. All are matrices.

    >>> tokens = np.arange(24).reshape(2, 12)
    >>> shift_of(tokens, tokens + 1, tokens >= 0)
    Shift(by=1, axis=1, share=1.0, compared=22)
    """
    found = []
    for axis in (1, 0):
        x, y, used = (a if axis else a.T for a in (tokens, targets, counted))
        if len(x) != len(y) or not 0 <= x.shape[1] - y.shape[1] <= 1:
            continue
        for by in (1, 0, 2, -1):
            places = np.arange(max(-by, 0), min(y.shape[1], x.shape[1] - by))
            wanted, given = y[:, places][used[:, places]], x[:, places + by][used[:, places]]
            # Padding agrees at every shift, so the commonest target is left out.
            values, counts = np.unique(wanted, return_counts=True)
            telling = wanted != values[counts.argmax()] if values.size else wanted
            if telling.sum() >= 5:
                share = float(np.mean(wanted[telling] == given[telling]))
                found.append(Shift(by, axis, share, wanted.size))
    best = max(found, key=lambda shift: round(shift.share, 1), default=None)
    return best if best is not None and best.share >= 0.9 else None


def is_uniform(x: Array) -> bool:
    """Whether over 100 values pass Kolmogorov and Smirnov's test for draws from 0 to 1."""
    values = np.sort(x, None)
    if values.size <= 100 or values[0] < 0 or values[-1] >= 1:
        return False
    return bool(np.abs(values - np.linspace(0, 1, values.size)).max() < 2 / values.size**0.5)


def crossing_share(owners: Array, edges: Array) -> float | None:
    """The share of edges, as two rows of nodes, that join two graphs of a batch.

    It is None unless `owners` could number each node's graph, and `edges` could be of those nodes.

    >>> crossing_share(np.array([0, 0, 1, 1]), np.array([[0, 1], [1, 2]]))
    0.5
    """
    is_numbering = owners[0] == 0 and np.isin(np.diff(owners), (0, 1)).all()
    if not (is_numbering and edges.size and 0 <= edges.min() <= edges.max() < len(owners)):
        return None
    return float(np.mean(owners[edges[0]] != owners[edges[1]]))


def is_padding(mask: Array) -> bool:
    """Whether a mask `(examples, positions)` covers one end of some rows, and no row wholly."""
    steps = np.diff(mask.astype(int), axis=1)
    return bool(mask.any() and not mask.all(1).any() and ((steps >= 0).all() or (steps <= 0).all()))


def padding_of(tokens: Array, pad_id: int | None = None) -> Array | None:
    """Where tokens `(examples, positions)` are padding: one id, repeated at one end of the rows.

    >>> padding_of(np.array([[5, 6, 7, 8, 9], [5, 6, 0, 0, 0]]), pad_id=0).astype(int).tolist()
    [[0, 0, 0, 0, 0], [0, 0, 1, 1, 1]]
    """
    for side in (np.s_[:, ::-1], np.s_[:, :]):
        for value in np.unique(tokens[side][:, 0]) if pad_id is None else [pad_id]:
            mask = np.logical_and.accumulate(tokens[side] == value, axis=1)[side]
            # A run that text could hold by chance is not padding.
            elsewhere = ((tokens == value) & ~mask).sum() / max((~mask).sum(), 1)
            chance, lengths = max(elsewhere, 1 / len(np.unique(tokens))), mask.sum(1)
            repeats = lengths[lengths > 1].sum() - 1
            unlikely = elsewhere < 0.15 and len(tokens) * chance**repeats < 3e-4
            # A run of one length in every row is a placeholder, as for the answer to a puzzle.
            unlikely = unlikely and (len(tokens) == 1 or np.ptp(lengths) > 0)
            # Text has rules of dashes. Padding is in many rows, or has an outermost id to itself.
            reserved = not elsewhere and value in (tokens.min(), tokens.max())
            unlikely = unlikely and (reserved or (lengths > 1).sum() >= max(2, len(tokens) / 4))
            if is_padding(mask) and (pad_id is not None or unlikely):
                return mask
    return None


class Ends(NamedTuple):
    token: int
    """What follows the last counted target of each text."""
    taught: bool
    """Whether the loss counts an end: that token, or one in which all the texts end."""
    appended: bool
    """Whether the first such token belongs to its text: by a mask, or as no row is without it."""


def ends_of(tokens: Array, targets: Array, masks: Sequence[Array] = ()) -> Ends | None:
    """How the texts end, given their next tokens, or -1 where none is counted.

    >>> tokens = np.array([[5, 6, 0, 0, 0], [7, 8, 9, 0, 0], [5, 7, 0, 0, 0]])
    >>> ends_of(tokens, np.where(tokens > 0, tokens, -1)[:, 1:])
    Ends(token=0, taught=False, appended=True)
    """
    counted = targets >= 0
    after = counted.shape[1] - np.argmax(counted[:, ::-1], axis=1) + 1
    rows = np.flatnonzero(counted.any(axis=1) & (after < tokens.shape[1]))
    rest = np.unique(tokens[rows][np.arange(tokens.shape[1]) >= after[rows, None]])
    if len(rest) != 1:
        return None
    taught = rest[0] in targets or len(np.unique(targets[rows, after[rows] - 2])) == 1
    masks = [m for m in masks if m.shape == tokens.shape and np.isin(m, (0, 1)).all()]
    # A mask may mark either the text or the padding.
    seen = [bool(np.mean(m[rows, after[rows]] == m[rows, 0]) > 0.5) for m in masks]
    if not any(seen) and len(np.unique(after[rows])) < 2:
        return None
    return Ends(int(rest[0]), bool(taught), seen[0] if seen else not counted[:, -1].any())


class Mix(NamedTuple):
    first: float
    second: float
    residual: float
    """The part of the whole's norm that the mix leaves unexplained."""


@quiet
def mix_of(whole: Array, first: Array, second: Array) -> Mix:
    """The weights with which two vectors come nearest to a third.

    >>> [round(x, 6) for x in mix_of(np.array([1.0, 3.0]), np.array([4.0, 0]), np.array([0, 4.0]))]
    [0.25, 0.75, 0.0]
    """
    parts = np.stack([first, second], axis=1, dtype=np.float64)
    weights = np.linalg.lstsq(parts, whole.astype(np.float64))[0]
    return Mix(float(weights[0]), float(weights[1]), distance(whole, parts @ weights))


@quiet
def distance(reference: Array, other: Array) -> float:
    """The norm of a difference over that of the reference."""
    reference = reference.astype(np.float64)
    return float(np.linalg.norm(other - reference) / max(float(np.linalg.norm(reference)), 1e-300))
