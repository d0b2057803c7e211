"""Reductions of arrays in host memory: by the numba kernels if they pay, otherwise by NumPy."""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gradvitals.core.backend import HOST, Array, Backend, Span
from gradvitals.core.blocks import Blocks, Reduction, group_by, pieces, read_in_blocks, records_of
from gradvitals.core.errors import first_line, warn_user

SWITCH = "GRADVITALS_KERNELS"
"""The environment variable that turns off the numba and Triton kernels when it is 0."""

_CHUNKS, _SMALLEST_CHUNK, _LARGEST_CHUNK = 64, 1 << 18, 1 << 22
"""Threads take values in chunks: enough to share the work evenly, and few enough to merge."""
_COMPILE_AFTER, _CALL_COST, _ARRAY_COST = 1 << 25, 1 << 15, 1 << 11
"""The kernels are compiled once NumPy has reduced this many values, counting its fixed costs."""
_SELDOM = 1 / 8
"""Only at 8 times that has NumPy taken as long as loading numba does. Norms and digests will get
there, as they come on every step. The statistics of samples may not, so they count for less."""
_MOST_THREADS = 16
_WIDTHS = {"moments": 10, "squares": 1, "histogram": 514}
"""Of the row that each kernel fills for a chunk. The last is `histogram.SLOTS`."""
_DTYPES = {"float32": "i4", "float64": "f8", "bfloat16": "u2", "float16": "i2"}
_LIKE = {name: np.empty(0, code) for name, code in _DTYPES.items()}
"""The kernels read integers: numba has no 16-bit floats, and XLA's threads flush subnormals."""


def kernels_allowed() -> bool:
    return os.environ.get(SWITCH, "1").lower() not in ("0", "off", "false", "no")


@functools.cache
def _has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


@functools.cache
def load_kernels() -> Any:
    """numba's import needs a `print` that has its own name, and scripts replace it by a local
    function to silence their other ranks."""
    theirs = builtins.print
    if not inspect.isbuiltin(theirs):
        builtins.print = functools.partial(theirs)
        vars(builtins.print).update(__module__="builtins", __name__="print")
    try:
        return importlib.import_module("gradvitals.core.numba_kernels")
    finally:
        builtins.print = theirs


class _Kernels:
    """The numba kernels, loaded once there has been enough work to repay their compilation."""

    def __init__(self) -> None:
        self.work, self.failed, self.forked = 0.0, False, False

    @property
    def usable(self) -> bool:
        return not self.failed and kernels_allowed() and _has_numba()

    def wanted(self, lengths: Iterable[int], weight: float = 1.0) -> bool:
        if self.work < _COMPILE_AFTER:
            self.work += weight * (_CALL_COST + sum(length + _ARRAY_COST for length in lengths))
        return self.work >= _COMPILE_AFTER and self.usable

    def run(
        self, name: str, spans: Sequence[Any], arrays: Sequence[Array], backend: Backend
    ) -> tuple[Array, Array] | None:
        """A kernel's results for each chunk of some spans of one dtype, and the chunks."""
        chunks, total = _chunks(spans)
        out = np.zeros((len(chunks), _WIDTHS[name]))
        is_done = self.launch(name, chunks, total, out, _LIKE[spans[0][0]], arrays, backend)
        return (out, chunks) if is_done else None

    def launch(
        self,
        name: str,
        chunks: Array,
        total: int,
        out: Array,
        like: Array,
        arrays: Sequence[Array],
        backend: Backend,
    ) -> bool:
        """Fill `out`, unless the kernel fails. The chunks hold `total` values of `arrays`."""
        with falling_back():
            kernel = getattr(load_kernels(), name)
            arguments = chunks, np.zeros(1, np.int64), out, like
            if total <= _SMALLEST_CHUNK:
                kernel(*arguments)
            else:
                most = min(backend.devices.threads() or load_kernels().THREADS, _MOST_THREADS)
                threads = min(most, -(-total // _SMALLEST_CHUNK))
                _in_parallel(kernel, arguments, threads - 1, arrays, backend)
        return not self.failed


_kernels = _Kernels()


@contextlib.contextmanager
def falling_back() -> Iterator[None]:
    """If the block fails, warn and use the kernels no more."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        _kernels.failed = True
        warn_user(
            f"the numba kernels cannot run here ({first_line(error)}), so slower NumPy code is "
            f"used. {SWITCH}=0 silences this"
        )


def compile_kernels() -> None:
    """Use the numba kernels from now on, however little work there has been."""
    _kernels.work = _COMPILE_AFTER


def has_kernels() -> bool:
    """Whether the numba kernels would take over a large amount of work."""
    return _kernels.usable


def _chunks(spans: Sequence[Span]) -> tuple[Array, int]:
    """Rows of address, length, stride and the position of the span; and the total length."""
    total = sum([span[2] for span in spans])
    most = min(max(total // _CHUNKS, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    rows: list[int] = []
    for position, (dtype, address, length, stride) in enumerate(spans):
        while length > most:
            rows += address, most, stride, position
            address, length = address + most * stride * _LIKE[dtype].itemsize, length - most
        rows += address, length, stride, position
    return np.array(rows, np.int64).reshape(-1, 4), total


# numba's own thread pools are unsafe either after a fork or when called from two threads.
@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS - 1, "gradvitals-kernel")


def _after_fork() -> None:
    _pool.cache_clear()
    _kernels.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _in_parallel(
    kernel: Any, arguments: Any, others: int, arrays: Sequence[Array], backend: Backend
) -> None:
    """Run a kernel on this thread and others, which take chunks through an atomic counter."""

    def work(_alive: Sequence[Array] = arrays) -> None:
        kernel(*arguments)

    # Compile on this thread, where the user can interrupt it.
    kernel(arguments[0][:0], np.zeros(1, np.int64), *arguments[2:])
    # A forked child would wait for ever for its parent's OpenMP threads.
    wait = backend.devices.start_threads(work, others) if others and not _kernels.forked else None
    try:
        wait = wait or _start_in_pool(work, others)
        work()
    finally:
        if wait is not None:
            wait()


def _start_in_pool(work: Callable[[], None], count: int) -> Callable[[], None]:
    started: list[Future[None]] = []
    # No thread can be started while Python is exiting.
    with contextlib.suppress(RuntimeError):
        started.extend(_pool().submit(work) for _ in range(count))

    def wait() -> None:
        for future in started:
            if not future.cancel():
                future.result()

    return wait


def _by_dtype(spans: Sequence[Span | None], kernel: str) -> dict[str | None, list[int]]:
    """The spans' positions by dtype, or under None where no kernel can read them."""
    lengths, strided = (span[2] for span in spans if span), kernel == "histogram"
    if not _kernels.wanted(lengths, 1.0 if kernel == "squares" else _SELDOM):
        return {None: list(range(len(spans)))}
    return group_by(
        [s[0] if s and s[0] in _LIKE and (strided or s[3] == 1) else None for s in spans]
    )


def read(
    reduction: Reduction, arrays: Sequence[Array], spans: Sequence[Span | None], backend: Backend
) -> list[Blocks]:
    """The first stage of a reduction, in NumPy."""
    if reduction.name not in ("moments", "histogram"):
        spans = [None] * len(spans)
    blocks = []
    for dtype, group in _by_dtype(spans, reduction.name).items():
        members = [arrays[i] for i in group]
        found = dtype and _kernels.run(reduction.name, [spans[i] for i in group], members, backend)
        if found:
            out, chunks = found
            partials = [out] if reduction.name == "histogram" else list(out.T)
            parts: Iterable[Blocks] = [Blocks(partials, *chunks[:, 1::2].T.tolist())]
        else:
            parts = read_in_blocks(reduction, list(map(backend.host_view, members)), HOST)
        blocks += [Blocks(*part[:2], [group[i] for i in part.owners]) for part in parts]
    return blocks


def reduce(
    reduction: Reduction, arrays: Sequence[Array], spans: Sequence[Span | None], backend: Backend
) -> Array:
    """One record for each array, in NumPy."""
    blocks = read(reduction, arrays, spans, backend)
    return records_of(reduction, blocks, len(arrays), np.empty(0), HOST)


def unit_profile(x: Array, limits: tuple[float, float, float], weights: Array) -> Array | None:
    """`Profile.per_unit` of a contiguous NumPy array, or None if no kernel is to be used."""
    if x.dtype == np.float32 and _kernels.wanted([x.size], _SELDOM):
        with falling_back():
            out = np.zeros((7, len(x), x.shape[-1]))
            x = np.require(x, requirements=["A", "W"]).reshape(*x.shape[:2], -1, x.shape[-1])
            weights = weights.reshape(2, *x.shape[1:3])
            load_kernels().unit_profile(x, np.array(limits, np.float32), weights, out)
            return out.astype(np.float32)
    return None


def l2_norm(
    arrays: Sequence[Array], spans: Sequence[Span | None], backend: Backend
) -> float | None:
    """The norm of all the values, or None if float64 values are too large or small to square.

    The kernel and NumPy both add in float64, so gradients are clipped alike by either.
    """
    total = 0.0
    for dtype, group in _by_dtype(spans, "squares").items():
        found = dtype and _kernels.run("squares", [spans[i] for i in group], arrays, backend)
        if found:
            total += float(found[0].sum())
        else:
            total += sum(_sum_of_squares(backend.host_view(arrays[i])) for i in group)
    if 2.0**-900 < total < math.inf or all(x.dtype.itemsize <= 4 for x in arrays):
        return math.sqrt(total)
    return None


def digests(
    rows: Sequence[Any], arrays: Sequence[Array], count: int, backend: Backend
) -> Array | None:
    """The digests of `gradvitals.core.digest.kernel_rows`, or None if no kernel is to be used."""
    lengths = [row[1] for row in rows]
    if not _kernels.wanted(lengths):
        return None
    chunks: list[int] = []
    for row, length in zip(rows, lengths, strict=True):
        first = 0
        while length - first > _SMALLEST_CHUNK:
            chunks += *row, first, (first := first + _SMALLEST_CHUNK)
        chunks += *row, first, length
    table, out = np.array(chunks, np.int64).reshape(-1, 10), np.zeros((count, 2), np.int32)
    is_done = _kernels.launch("digest", table, sum(lengths), out, _LIKE["float16"], arrays, backend)
    return out if is_done else None


def _sum_of_squares(x: Array) -> float:
    total = 0.0
    # BLAS would start threads for a longer dot product, and they would compete with torch's.
    for piece in pieces(x, 1 << 13, HOST):
        wide = piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64, order="C")
        flat = wide.reshape(-1).view(np.float64)
        total += float(flat.dot(flat))
    return total
