"""What the core needs of an array library beyond the Array API.

`Backend` works for any conforming library. An adapter subclasses it to supply faster primitives
and to open its framework's containers.
"""

import functools
import importlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import array_api_compat
import numpy as np

from gradvitals.core import counts

Array: TypeAlias = Any
Rebuild: TypeAlias = Callable[[list[Any]], Any]
Children: TypeAlias = tuple[Sequence[str], Sequence[Any], Rebuild]
Transfer: TypeAlias = Callable[[], list[Array]]
T = TypeVar("T")

_RUN = 256

quiet = np.errstate(all="ignore")
"""Decorates functions for which NaN, inf and overflow are ordinary input."""


class Sums(NamedTuple):
    """Plain reductions of each row. They may overflow, underflow or be NaN."""

    total: Array
    squares: Array
    magnitudes: Array
    low: Array
    high: Array
    zeros: Array

    def pooled(self, xp: Any) -> "Sums":
        """The sums of all the rows as one."""
        ways = xp.sum, xp.sum, xp.sum, xp.min, xp.max, xp.sum
        return Sums(*(way(x, axis=0, keepdims=True) for way, x in zip(ways, self, strict=True)))


class Census(NamedTuple):
    """Each row's counts (see `counts`) and the range of its finite values."""

    nans: Array
    infs: Array
    zeros: Array
    low: Array
    high: Array


def row_axes(rows: Array) -> tuple[int, ...]:
    """A row is all that lies under one index of the first axis."""
    return tuple(range(1, rows.ndim))


class Backend:
    """The primitives of one array library."""

    mutable = True
    """Whether one array object under two names is one tied parameter."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    @property
    def name(self) -> str:
        return str(self.xp.__name__).removeprefix("array_api_compat.").partition(".")[0]

    def using(self, *, compile: bool = False, axis_name: Any = None) -> "Backend":
        """This backend, compiling its reductions or merging them over a mapped axis."""
        if axis_name is not None:
            raise ValueError(f"axis_name needs JAX arrays, but these are {self.name}'s: drop it")
        return self

    # Arrays and containers

    def children(self, node: Any) -> Children | None:
        """Open one of the framework's containers. A child named "" takes its parent's name."""
        return None

    def gradients(self, model: Any) -> Any:
        """The tree of gradients that one of the framework's models holds, or None."""
        return None

    def is_counted(self, x: Array) -> bool:
        """Whether `x` holds real or complex floating-point values."""
        return bool(self.xp.isdtype(x.dtype, ("real floating", "complex floating")))

    def is_complex(self, x: Array) -> bool:
        return bool(x.dtype in (self.xp.complex64, self.xp.complex128))

    def detach(self, x: Array) -> Array:
        return x

    def size(self, x: Array) -> int:
        return math.prod(x.shape)

    def promote(self, x: Array) -> Array:
        """`x` in a floating-point type of at least 32 bits, which every library can work in."""
        xp = self.xp
        if x.dtype == xp.float32 or x.dtype == xp.float64 or self.is_complex(x):
            return x
        return xp.astype(x, xp.float32)

    def real(self, x: Array) -> Array:
        """`promote`, with complex values replaced by their magnitudes."""
        x = self.promote(x)
        if not self.is_complex(x):
            return x
        # The magnitude of inf + NaN j is inf, which would hide the NaN.
        return self.xp.where(self.xp.isnan(x), math.nan, self.xp.abs(x))

    def constant(self, values: Any, like: Array) -> Array:
        """Host values as an array with the dtype and device of `like`."""
        return self.xp.asarray(values, dtype=like.dtype, device=array_api_compat.device(like))

    def index(self, values: Any, like: Array) -> Array:
        """Host integers as an array on the device of `like`."""
        return self.xp.asarray(values, device=array_api_compat.device(like))

    def beside(self, x: Array, like: Array) -> Array:
        """A small array on the device of `like`."""
        return x

    def widest(self, kind: str, like: Array) -> Any:
        """The widest "real floating" or "signed integer" dtype on the device of `like`."""
        info = self.xp.__array_namespace_info__()
        dtypes = info.dtypes(device=array_api_compat.device(like), kind=kind)
        stem = "float" if kind == "real floating" else "int"
        return dtypes.get(f"{stem}64", dtypes[f"{stem}32"])

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.xp.stack(arrays)

    def join(self, arrays: Sequence[Array]) -> Array:
        """Arrays of one dtype, flattened and end to end."""
        return self.xp.concat([self.xp.reshape(x, (-1,)) for x in arrays])

    # The host and the device

    def on_host(self, x: Array) -> bool:
        """Whether reading `x` is free: it is in host memory and already computed."""
        return False

    def in_host_memory(self, x: Array) -> bool:
        """Whether reading `x` at most waits for this machine's own processor."""
        return self.on_host(x)

    def is_concrete(self, x: Array) -> bool:
        """Whether `x` has values that can be read, if need be by waiting for them."""
        return True

    def can_branch(self, arrays: Sequence[Array]) -> bool:
        """Whether `branch` on a result of these arrays is cheap."""
        return all(map(self.on_host, arrays))

    def branch(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        return then() if condition else otherwise()

    def to_host(self, x: Array) -> Array:
        """`x` as a NumPy array, which may share its memory."""
        return np.from_dlpack(x, device="cpu")

    def from_host(self, values: Array, like: Array) -> Array:
        return self.xp.asarray(values, device=array_api_compat.device(like))

    def fetch(self, arrays: Sequence[Array]) -> Transfer:
        """Start copying small arrays to the host. The result waits for them, on any thread."""
        copies = [np.array(self.to_host(x), dtype=np.float64) for x in arrays]
        return lambda: copies

    def synchronize(self) -> None:
        """Wait for the work that has been sent to the devices."""

    def memory(self) -> dict[str, float]:
        """Bytes of device memory: allocated, reserved, peak_allocated and peak_reserved."""
        return {}

    def process(self) -> tuple[int, int] | None:
        """This process's rank and the world size, if the framework runs distributed."""
        return None

    # Reductions

    def stack_size(self, x: Array) -> int:
        """How many values of small arrays to stack at a time."""
        return min(self.block_size(x), 1 << 20 if self.on_host(x) else 1 << 22)

    def block_size(self, x: Array) -> int:
        """How many values to reduce at a time, which bounds every temporary."""
        return 1 << 20

    def run(self, function: Callable[..., T], arrays: Any, *settings: Any) -> T:
        """`function(arrays, *settings, self)`, compiled where one call at a time would be slow."""
        return function(arrays, *settings, self)

    def reduce(self, reduction: Any, arrays: Sequence[Array]) -> Array | None:
        """Run a `blocks.Reduction` in the framework's own way, or leave it to the core."""
        return None

    def row_sums(self, rows: Array) -> Sums:
        xp, x = self.xp, self.real(rows)
        return Sums(
            xp.sum(x, axis=1),
            self.row_squares(x),
            xp.sum(xp.abs(x), axis=1),
            xp.min(x, axis=1),
            xp.max(x, axis=1),
            xp.sum(xp.astype(x == 0, x.dtype), axis=1),
        )

    def row_squares(self, rows: Array) -> Array:
        x = self.real(rows)
        return self.xp.sum(x * x, axis=row_axes(x))

    def sum_squares(self, arrays: Sequence[Array]) -> Array | None:
        """The plain sum of all squares in the framework's own way, or None to go by blocks."""
        return None

    def census(self, x: Array) -> Census:
        xp, axes = self.xp, row_axes(x)
        finite = xp.isfinite(x)
        nans, infs, zeros = (self.count(mask, x) for mask in (xp.isnan(x), xp.isinf(x), x == 0))
        low = xp.min(xp.where(finite, x, math.inf), axis=axes)
        return Census(nans, infs, zeros, low, xp.max(xp.where(finite, x, -math.inf), axis=axes))

    def count(self, mask: Array, like: Array) -> Array:
        """How many values of each row are true, as `counts` limbs in the dtype of `like`."""
        return counts.split(self.xp.count_nonzero(mask, axis=row_axes(mask)), like.dtype, self.xp)

    def bits(self, x: Array) -> Array | None:
        """A float32 array's bits as int32, where the library can give them."""
        return None

    def bincount(self, indices: Array, length: int) -> Array:
        """How often each of `range(length)` occurs in `indices`."""
        xp = self.xp
        edges = xp.arange(length + 1, dtype=indices.dtype, device=array_api_compat.device(indices))
        below = xp.searchsorted(xp.sort(xp.reshape(indices, (-1,))), edges)
        return below[1:] - below[:-1]

    def sample(self, x: Array, stride: int) -> Array | None:
        """Every `stride`-th value of `x`, or None if that costs more than reading it all."""
        return self.xp.reshape(x, (-1,))[::stride]

    def map_values(self, function: Callable[[Array], Array], x: Array) -> Array:
        """An elementwise function of the promoted `x`, back in its dtype and layout."""
        return self.xp.astype(function(self.promote(x)), x.dtype, copy=False)


class NumpyBackend(Backend):
    """NumPy, with the narrow float types of ml_dtypes."""

    def is_counted(self, x: Array) -> bool:
        return x.dtype.kind in "fc" or x.dtype.name.startswith(("bfloat", "float"))

    def is_complex(self, x: Array) -> bool:
        return bool(x.dtype.kind == "c")

    def size(self, x: Array) -> int:
        return int(x.size)

    def promote(self, x: Array) -> Array:
        if x.dtype.char in "fdFD":
            return np.asarray(x)
        return np.asarray(x, np.float32 if x.dtype.itemsize < 4 else np.float64)

    def widest(self, kind: str, like: Array) -> Any:
        return np.float64 if kind == "real floating" else np.int64

    def stack(self, arrays: Sequence[Array]) -> Array:
        return np.array(arrays)

    def join(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(list(map(np.asarray, arrays)), axis=None)

    def on_host(self, x: Array) -> bool:
        return True

    def to_host(self, x: Array) -> Array:
        return np.asarray(x)

    def block_size(self, x: Array) -> int:
        return 1 << 17

    def row_sums(self, rows: Array) -> Sums:
        # NumPy sums pairwise only along an axis that is contiguous in memory.
        x = np.ascontiguousarray(self.real(rows))
        zeros = np.array([np.count_nonzero(row == 0) for row in x])
        total, magnitudes = _row_dots(x), _row_dots(np.abs(x))
        return Sums(total, _row_dots(x, True), magnitudes, x.min(axis=1), x.max(axis=1), zeros)

    def stretch_sums(self, x: Array, lengths: Sequence[int]) -> Sums:
        """`row_sums` of rows that lie end to end in a real vector. None of them is empty."""
        starts = np.array([0, *itertools.accumulate(lengths[:-1])])
        return Sums(
            np.add.reduceat(x, starts),
            np.add.reduceat(x * x, starts),
            np.add.reduceat(np.abs(x), starts),
            np.minimum.reduceat(x, starts),
            np.maximum.reduceat(x, starts),
            np.add.reduceat((x == 0).view(np.uint8), starts, dtype=np.uint32),
        )

    def row_squares(self, rows: Array) -> Array:
        x = self.real(rows)
        return _row_dots(x, True) if x.ndim == 2 and x.shape[1] > _RUN else super().row_squares(x)

    def bits(self, x: Array) -> Array:
        return x.view(np.int32)

    def bincount(self, indices: Array, length: int) -> Array:
        return np.bincount(indices.reshape(-1), minlength=length)

    def sample(self, x: Array, stride: int) -> Array:
        return x.reshape(-1)[::stride] if x.flags.c_contiguous else x.flat[::stride]

    def map_values(self, function: Callable[[Array], Array], x: Array) -> Array:
        return np.asarray(function(self.promote(x)), x.dtype)


def _row_dots(x: Array, squared: bool = False) -> Array:
    """Each row's sum by dot products. Those add in sequence, so they get short runs."""
    whole = x.shape[1] - x.shape[1] % _RUN
    runs, rest = x[:, :whole].reshape(len(x), -1, _RUN), x[:, whole:]
    other = runs if squared else np.ones(_RUN, x.dtype)
    total = np.add.reduce(np.vecdot(runs, other), axis=1, dtype=np.float64)
    return total + (np.vecdot(rest, rest) if squared else rest.sum(axis=1))


HOST = NumpyBackend(np)

_NO_ARRAYS = (dict, list, tuple, type)
_adapters: dict[str, str] = {}
_by_type: dict[type, Backend] = {np.ndarray: HOST}


def register(framework: str, adapter: str) -> None:
    """Name the module whose `BACKEND` serves a framework, once the user has imported that."""
    _adapters[framework] = adapter


def frameworks() -> Iterator[Backend]:
    """The backends of the frameworks that the user has imported."""
    for framework, adapter in _adapters.items():
        if sys.modules.get(framework) is not None:
            yield (sys.modules.get(adapter) or importlib.import_module(adapter)).BACKEND


def loaded_class(module: str, name: str) -> Any:
    """A framework's class for `isinstance`, or no class if the user has not imported it."""
    return getattr(sys.modules.get(module), name, ())


@functools.cache
def _standard(xp: Any) -> Backend:
    return Backend(xp)


def find_backend(x: Any) -> Backend | None:
    """The backend of an array, or None for anything else."""
    backend = _by_type.get(type(x))
    if backend is None and not isinstance(x, _NO_ARRAYS) and _is_array(x):
        if isinstance(x, np.ndarray | np.generic):
            backend = HOST
        else:
            xp = array_api_compat.array_namespace(x)
            backend = next((b for b in frameworks() if b.xp is xp), None) or _standard(xp)
        _by_type[type(x)] = backend
    return backend


def _is_array(x: Any) -> bool:
    # Asking the type keeps out wrappers that forward attributes, such as Flax's variables.
    return (
        hasattr(type(x), "__array_namespace__")
        or array_api_compat.is_torch_array(x)
        or array_api_compat.is_jax_array(x)
        or array_api_compat.is_cupy_array(x)
    )


def backend_of(x: Any, name: str = "the input") -> Backend:
    """The backend of something that has to be an array."""
    backend = find_backend(x)
    if backend is None:
        raise TypeError(
            f"{name} is a {type(x).__name__}, not an array: "
            "pass an array of NumPy, PyTorch, JAX or another Array API library"
        )
    return backend


def visible(x: Any) -> bool:
    """Whether the value of a number or array can be read, which under jit it cannot."""
    backend = find_backend(x)
    return backend is None or backend.is_concrete(x)
