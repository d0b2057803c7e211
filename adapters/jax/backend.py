"""JAX's primitives for the core."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.adapters.jax import pytrees
from gradvitals.core import counts
from gradvitals.core.backend import Array, Backend, Census, Children, Sums, Transfer, row_axes
from gradvitals.core.blocks import Reduction, by_shape, merge_by_owner
from gradvitals.core.histogram import all_clear
from gradvitals.core.measurement import ARRAY_FIELDS, Measurement
from gradvitals.core.names import Named
from gradvitals.core.stats import Summary

T = TypeVar("T")

_BLOCK = 1 << 19
_SMALL = 1 << 14
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000

for _mapping in (Named, Summary):
    jax.tree_util.register_pytree_node(
        _mapping,
        lambda named: ((named.packed,), named.names),
        lambda names, children, cls=_mapping: cls(names, *children),  # type: ignore[misc]
    )
jax.tree_util.register_dataclass(
    Measurement,
    data_fields=ARRAY_FIELDS,
    meta_fields=[f.name for f in dataclasses.fields(Measurement) if f.name not in ARRAY_FIELDS],
)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray)


def _on_one_device(arrays: Sequence[Array]) -> bool:
    """Whether the arrays can be reshaped freely. A tracer does not show how it is sharded."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return jax.device_count() == 1 or all(
        not isinstance(x, jax.core.Tracer) and len(x.sharding.device_set) == 1 for x in arrays
    )


def explicit_mesh(arrays: Sequence[Array]) -> Any:
    """The mesh with explicit axes that some of the arrays lie on, or None."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def partitioned_freely(function: Callable[..., T], *arrays: Array) -> T:
    """Call a function with small results, leaving the shardings inside it to the compiler.

    On an explicit mesh JAX refuses operations, such as a scatter, whose sharding it cannot infer.
    """
    mesh = explicit_mesh(arrays)
    if mesh is None:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.PartitionSpec()
        free = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)
        result: T = free(*arrays)
        return result


class JaxBackend(Backend):
    mutable = False
    _started = False

    def using(self, *, compile: bool = False, axis_name: Any = None) -> Backend:
        if axis_name is None:
            return self
        from gradvitals.adapters.jax.mapped import MappedBackend

        return MappedBackend(axis_name)

    def children(self, node: Any) -> Children | None:
        return pytrees.children(node)

    def is_counted(self, x: Array) -> bool:
        return bool(jnp.issubdtype(x.dtype, jnp.inexact))

    def detach(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def constant(self, values: Any, like: Array) -> Array:
        return jnp.asarray(np.asarray(values), like.dtype)

    def index(self, values: Any, like: Array) -> Array:
        return jnp.asarray(np.asarray(values))

    def widest(self, kind: str, like: Array) -> Any:
        return jax.dtypes.canonicalize_dtype(np.float64 if kind == "real floating" else np.int64)

    def in_host_memory(self, x: Array) -> bool:
        return self.is_concrete(x) and all(device.platform == "cpu" for device in x.devices())

    def is_concrete(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def can_branch(self, arrays: Sequence[Array]) -> bool:
        # On an accelerator a conditional waits for the host, and XLA fuses the careful path well.
        # Outside jit each conditional would be compiled anew.
        traced = not all(map(self.is_concrete, arrays))
        return traced and jax.default_backend() == "cpu" and _on_one_device(arrays)

    def branch(self, condition: Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
        result: T = lax.cond(condition, then, otherwise)
        return result

    def to_host(self, x: Array) -> Array:
        return np.asarray(jax.device_get(x))

    def fetch(self, arrays: Sequence[Array]) -> Transfer:
        copies = copied(list(arrays))

        def wait() -> list[Array]:
            if len(copies) > 1:
                return [np.asarray(x, np.float64) for x in jax.device_get(copies)]
            # This is a logged loss on every step, and device_get's own work would outweigh it.
            with jax.transfer_guard_device_to_host("allow"):
                return [np.asarray(copies[0]).astype(np.float64)]

        return wait

    def synchronize(self) -> None:
        for x in jax.live_arrays():
            if not x.is_deleted():
                x.block_until_ready()

    def memory(self) -> dict[str, float]:
        # Asking for the devices would start a backend in a process that only imported JAX.
        self._started = self._started or bool(jax.live_arrays())
        devices = jax.local_devices() if self._started else []
        found = [device.memory_stats() or {} for device in devices]
        keys = {
            "allocated": "bytes_in_use",
            "reserved": "pool_bytes",
            "peak_allocated": "peak_bytes_in_use",
            "peak_reserved": "peak_pool_bytes",
        }
        return {
            ours: float(max(stats[theirs] for stats in found))
            for ours, theirs in keys.items()
            if found and all(theirs in stats for stats in found)
        }

    def process(self) -> tuple[int, int] | None:
        if jax.distributed.is_initialized():
            return jax.process_index(), jax.process_count()
        return None

    def block_size(self, x: Array) -> int:
        return 1 << 62

    def run(self, function: Callable[..., T], arrays: Any, *settings: Any) -> T:
        if self is not BACKEND:
            return super().run(function, arrays, *settings)
        result: T = _run(function, settings, arrays)
        return result

    def reduce(self, reduction: Reduction, arrays: Sequence[Array]) -> Array:
        return _reduce(reduction, _on_one_device(arrays), list(arrays))

    def sum_squares(self, arrays: Sequence[Array]) -> Array:
        total = jnp.concat([self.row_squares(x[None]) for x in arrays]).sum()
        return total.astype(self.widest("real floating", total))

    def row_sums(self, rows: Array) -> Sums:
        x = self.real(rows)
        _, _, zeros, low, high = self.census(x)
        squares, magnitudes = self.row_squares(x), jnp.abs(x).sum(1)
        return Sums(x.sum(1), squares, magnitudes, low, high, counts.approximate(zeros))

    def census(self, x: Array) -> Census:
        if x.dtype != jnp.float32 or math.prod(x.shape[1:]) >= 1 << 31:
            return super().census(x)
        # Integers may be reduced in any order, so XLA vectorises all five into one pass.
        bits = self.bits(x)
        magnitude = bits & _MAGNITUDE
        finite = magnitude < _INFINITY
        ordered = jnp.where(bits < 0, -magnitude, magnitude)
        masks = (magnitude > _INFINITY, magnitude == _INFINITY, all_clear(magnitude))
        operands = (
            *(mask.astype(jnp.int32) for mask in masks),
            jnp.where(finite, ordered, _INFINITY),
            jnp.where(finite, ordered, -_INFINITY),
        )
        if _on_one_device([x]):
            *found, low, high = lax.reduce(
                operands,
                tuple(np.array([0, 0, 0, _INFINITY, -_INFINITY], np.int32)),
                lambda a, b: (
                    *map(lax.add, a[:3], b[:3]),
                    lax.min(a[3], b[3]),
                    lax.max(a[4], b[4]),
                ),
                row_axes(x),
            )
        else:
            # Across devices a joint reduction costs five gathers, and these merge into all-reduces.
            found = [mask.sum(row_axes(x), dtype=jnp.int32) for mask in operands[:3]]
            low, high = operands[3].min(row_axes(x)), operands[4].max(row_axes(x))
        nans, infs, zeros = (counts.split(count, x.dtype, jnp) for count in found)
        return Census(nans, infs, zeros, _from_ordered(low), _from_ordered(high))

    def count(self, mask: Array, like: Array) -> Array:
        if math.prod(mask.shape[1:]) < 1 << 31 or jax.enable_x64.value:
            return super().count(mask, like)
        # The int32 sum wraps, which leaves its low bits right. A float sum supplies the rest.
        partial = mask.sum(int(np.argmax(mask.shape)), dtype=jnp.int32)
        wrapped = partial.sum(row_axes(partial)) % (1 << 24)
        rough = partial.astype(jnp.float32).sum(row_axes(partial))
        high = jnp.round((rough - wrapped) / 2.0**24) * (2.0**24 / counts.BASE)
        return counts.split(wrapped, like.dtype, jnp).at[:, 0].add(high)

    def bits(self, x: Array) -> Array:
        return lax.bitcast_convert_type(x, jnp.int32)

    def bincount(self, indices: Array, length: int) -> Array:
        return jnp.zeros(length, jnp.int32).at[indices].add(1, mode="promise_in_bounds")

    def sample(self, x: Array, stride: int) -> Array | None:
        mesh = jax.sharding.get_abstract_mesh()
        local = _on_one_device([x]) or (not mesh.empty and mesh.are_all_axes_manual)
        return x.reshape(-1)[::stride] if local else None


def _from_ordered(ordered: Array) -> Array:
    bits = jnp.where(ordered < 0, -ordered | np.int32(-(1 << 31)), ordered)
    return lax.bitcast_convert_type(bits, jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(function: Callable[..., T], settings: tuple[Any, ...], arrays: Any) -> T:
    return function(arrays, *settings, BACKEND)


@jax.jit
def copied(arrays: list[Array]) -> list[Array]:
    """Copies, which outlive arrays that the next step donates."""
    return [jnp.copy(x) for x in arrays]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reduce(reduction: Reduction, one_device: bool, arrays: list[Array]) -> Array:
    return partitioned_freely(lambda *xs: _reduce_by_shape(reduction, one_device, xs), *arrays)


def _reduce_by_shape(reduction: Reduction, one_device: bool, arrays: Sequence[Array]) -> Array:
    """Compile once for each shape, not for each array, and keep temporaries to a block."""
    dtype = BACKEND.widest("real floating", None)
    records, owners = [jnp.zeros((0, len(reduction.of_zeros(0))), dtype)], []
    for group in by_shape(arrays):
        members = [arrays[i] for i in group]
        size = members[0].size
        if not size:
            continue
        if one_device and size <= _SMALL:
            parts = [_careful(reduction, jnp.stack(members).reshape(len(group), size))]
        elif one_device and jax.default_backend() == "cpu" and size < 1 << 31:
            parts = _in_blocks(reduction, members)
        else:
            # Reshaping or stacking a sharded array would gather it.
            whole = (x[None] if x.ndim else x[None, None] for x in members)
            parts = [jnp.concat([_careful(reduction, x) for x in whole])]
        records += [part.astype(dtype) for part in parts]
        owners += [int(i) for part in parts for i in np.repeat(group, len(part) // len(group))]
    return merge_by_owner(reduction, jnp.concat(records), owners, len(arrays), BACKEND)


@functools.partial(jax.jit, static_argnums=0)
def _careful(reduction: Reduction, rows: Array) -> Array:
    return reduction.careful(rows, BACKEND)


def _in_blocks(reduction: Reduction, rows: list[Array]) -> list[Array]:
    """Loop over the blocks of equally large arrays, so that each block is read from memory once."""
    size = rows[0].size
    fewest = math.ceil(size / _BLOCK)
    count = next((n for n in range(fewest, 4 * fewest) if size % n == 0), fewest)
    length = size // count

    def cut(x: Array, start: Array) -> Array:
        # XLA widens a narrow float to slice it, and would hoist that out of the loop, whole.
        x, start = lax.optimization_barrier((x, start)) if x.dtype.itemsize < 4 else (x, start)
        return lax.dynamic_slice_in_dim(x.reshape(1, size), start, length, 1)

    def one(position: Array) -> Array:
        which, start = position // count, position % count * length
        cuts = [functools.partial(cut, x, start) for x in rows]
        return _quick_or_careful(reduction, lax.switch(which, cuts))[0]

    parts = [lax.map(one, jnp.arange(len(rows) * count))]
    if count * length < size:
        rests = [x.reshape(1, size)[:, count * length :] for x in rows]
        parts.append(_careful(reduction, jnp.concat(rests)))
    return parts


def _quick_or_careful(reduction: Reduction, rows: Array) -> Array:
    if reduction.from_sums is None:
        return _careful(reduction, rows)
    sums = BACKEND.row_sums(rows)
    records, trusted = reduction.from_sums(sums, jnp.full_like(sums.total, rows.shape[1]), BACKEND)
    return lax.cond(trusted.all(), lambda: records, lambda: _careful(reduction, rows))


BACKEND = JaxBackend(jnp)
