"""Read large arrays with the numba kernel, since XLA on a CPU makes a pass for each sum."""

import functools
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.core import cpu
from gradvitals.core.backend import Array
from gradvitals.core.blocks import Partials

_FEWEST = 1 << 25
"""The values of one call that repay loading numba."""
_CHUNK, _MOST_CALLS = 1 << 20, 16
_TARGET = "gradvitals_moments_"
_STORED = {"float32": np.int32, "bfloat16": np.uint16, "float16": np.int16}


def readable(arrays: Sequence[Array]) -> set[int]:
    """The positions of the arrays that are left to the kernel."""
    found = [
        i
        for i, x in enumerate(arrays)
        if isinstance(x, jax.Array) and x.dtype.name in _STORED and 0 < x.size < 1 << 31
    ]
    is_worth = sum(arrays[i].size for i in found) >= _FEWEST and jax.default_backend() == "cpu"
    return {i for i in found if is_worth and cpu.has_kernels() and _handler(arrays[i].dtype.name)}


def partials(arrays: Sequence[Array]) -> tuple[Partials, list[int], list[int]]:
    """Those of chunks of arrays of one dtype, with each chunk's size and its array's position."""
    starts = ((i, start) for i, x in enumerate(arrays) for start in range(0, x.size, _CHUNK))
    chunks = np.array([(i, start, min(_CHUNK, arrays[i].size - start)) for i, start in starts])
    # XLA gives each call one thread.
    calls, ends = min(os.cpu_count() or 1, _MOST_CALLS), chunks[:, 2].cumsum()
    shares = np.split(chunks, np.searchsorted(ends, np.arange(1, calls) * ends[-1] / calls))
    rows = jnp.concat([_call(arrays, share) for share in shares if len(share)]).T
    return [*rows[:3].astype(jnp.int32), *rows[3:]], chunks[:, 2].tolist(), chunks[:, 0].tolist()


def _call(arrays: Sequence[Array], chunks: Array) -> Array:
    read, places = np.unique(chunks[:, 0], return_inverse=True)
    table = np.column_stack([places + 1, chunks[:, 1:]]).astype(np.int32)
    result = jax.ShapeDtypeStruct((len(table), 10), np.float32)
    call = jax.ffi.ffi_call(_TARGET + arrays[0].dtype.name, result, vmap_method="sequential")
    return call(table, *(lax.stop_gradient(arrays[i]) for i in read))


@functools.cache
def _handler(dtype: str) -> object:
    """Register one with XLA, and keep it alive. None if it cannot be used."""
    with cpu.falling_back():
        cpu.load_kernels()
        from gradvitals.adapters.jax.numba_handler import handler

        made = handler(_STORED[dtype])
        jax.ffi.register_ffi_target(_TARGET + dtype, jax.ffi.pycapsule(made.ctypes))
        return made
    return None
