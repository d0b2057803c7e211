"""Notice that a run's first batches repeat, and how large the dataset behind them is."""

import itertools
import math
import multiprocessing
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradvitals.core.backend import Array, backend_of, find_backend, loaded_class
from gradvitals.core.digest import digests, thinned
from gradvitals.core.wiring import on_host
from gradvitals.tracking.arriving import Arriving
from gradvitals.tracking.variables import user_variables

_PASSES, _LEAST_PASSES = 24, 6
_MOST_VALUES = 1 << 26
"""A larger array is not searched for the batch's first example."""


class Batches:
    """Keeps a digest of the inputs of the first forward passes, on their device."""

    def __init__(self) -> None:
        self.wants_more = True
        self._digests: list[Array] = []
        self._first: list[Array] = []
        """Copies of some values of the first batch."""
        self._last: Array | None = None
        self._arriving: Arriving | None = None
        self._copies = 0
        """How many passes got their first input in other memory than the pass before."""

    def add(self, inputs: Sequence[Array]) -> dict[str, Any] | None:
        """Take the dense inputs of a pass. Return `facts` once enough of them have arrived."""
        if self._arriving is not None:
            return self.facts()
        backend = backend_of(inputs[0])
        inputs = [backend.detach(x) for x in inputs if backend_of(x) is backend]
        x, last, xp = inputs[0], self._last, backend.xp
        # The last input is kept, or the allocator could give its address to the next.
        self._copies += last is not None and backend_of(last).address(last) != backend.address(x)
        self._last = x
        self._first = self._first or [xp.astype(thinned(y, backend), xp.float32) for y in inputs]
        self._digests.append(digests([inputs], backend))
        if len(self._digests) == _PASSES:
            self._arriving = Arriving([*self._digests, *self._first])
        return self.facts() if self._arriving and self._arriving.is_here else None

    def checksum(self) -> int | None:
        """A word of the first batch's digest, or None if no batch that tells them apart came."""
        first = list(map(on_host, self._first))
        return (
            int(on_host(self._digests[0])[0, 0]) if self._digests and _is_telling(first) else None
        )

    def facts(self) -> dict[str, Any] | None:
        """Stop, and describe the repeats. It is None after too few passes."""
        arrays = (self._arriving or Arriving([*self._digests, *self._first])).result()
        found, first, x = arrays[: len(self._digests)], arrays[len(self._digests) :], self._last
        self.wants_more, self._digests, self._last = False, [], None
        if x is None or len(found) < _LEAST_PASSES:
            return None
        repeats, cycle = (_repeats(found), _cycle(found)) if _is_telling(first) else (1, 0)
        facts: dict[str, Any] = {"passes": len(found), "repeats": repeats}
        if repeats > 1 or cycle:
            facts |= {
                "cycle": cycle,
                "examples": x.shape[0] * (cycle or 1),
                "dataset": _dataset_size(x),
                "copied": self._copies == len(found) - 1,
                "tokens": not backend_of(x).is_counted(x),
                "workers": _workers(repeats),
            }
        return facts


def is_dense(x: Any) -> bool:
    """Whether this is an ordinary array, with an axis and real values that can be read."""
    return (backend := find_backend(x)) is not None and backend.is_dense(x)


def _is_telling(batch: Sequence[Array]) -> bool:
    """Whether some values of a batch are too varied for another to equal it by chance."""
    values = np.concatenate(batch, axis=None)
    return bool(values.size - np.unique(values, return_counts=True)[1].max(initial=0) >= 8)


def _repeats(batches: Sequence[Array]) -> int:
    """How many times in a row each batch comes, or 1 if that is not regular.

    >>> [_repeats(np.array(x)) for x in ([1, 1, 2, 2, 3], [1, 1, 1], [1, 2, 2, 3, 4])]
    [2, 3, 1]
    """
    runs = [len(list(run)) for _, run in itertools.groupby(x.tobytes() for x in batches)]
    regular = len(runs) == 1 or (len(runs) > 2 and len(set(runs[:-1])) == 1)
    return runs[0] if regular else 1


def _cycle(batches: Sequence[Array]) -> int:
    """After how many batches the same ones come again, or 0 unless they come three times.

    >>> [_cycle(np.array(x)) for x in ([1, 2, 1, 2, 1, 2, 1], [1, 1, 1], [1, 2, 1, 2, 3, 4])]
    [2, 1, 0]
    """
    words = [x.tobytes() for x in batches]
    return next((n for n in range(1, len(words) // 3 + 1) if words[n:] == words[:-n]), 0)


def _holds_row(data: Array, row: Array) -> bool:
    """Whether an example is one of the rows of a dataset. Both are NumPy arrays."""
    if math.prod(data.shape[1:]) != row.size:
        return False
    rows = data.reshape(len(data), -1)
    return bool((rows.astype(row.dtype) == row.reshape(-1)).all(axis=1).any())


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), loaded_class("torch.utils.data", "DataLoader"))


def loader_lengths() -> list[int]:
    """The number of batches in each `DataLoader` that the program holds."""
    samplers = (x.batch_sampler for _, x in user_variables() if _is_loader(x))
    plain = loaded_class("torch.utils.data", "BatchSampler")
    sized = (x for x in samplers if type(x) is plain and hasattr(type(x.sampler), "__len__"))
    return sorted(set(map(len, sized)))


def _workers(expected: int) -> int:
    """A loader's number of workers. Child processes tell it only if there are no others."""
    known = any(_is_loader(x) and x.num_workers == expected for _, x in user_variables())
    return expected if known else len(multiprocessing.active_children())


def _dataset_size(x: Array) -> int | None:
    """The examples in the dataset that a batch comes from, if the program holds one."""
    sizes, examples, row = [], x.shape[0], on_host(x[:1, ...])
    for _, value in user_variables():
        if _is_loader(value):
            if examples <= (value.batch_size or 0) and hasattr(type(value.dataset), "__len__"):
                sizes.append(len(value.dataset))
        elif _is_searchable(value) and value.shape[0] > examples:
            sizes += [value.shape[0]] * _holds_row(on_host(value), row)
    return examples if examples in sizes else max(sizes, default=None)


def _is_searchable(value: Any) -> bool:
    # Asking anything but its type could run the code of a lazy object.
    is_array = hasattr(type(value), "__dlpack__") and is_dense(value)
    return is_array and value.ndim > 1 and backend_of(value).size(value) <= _MOST_VALUES
