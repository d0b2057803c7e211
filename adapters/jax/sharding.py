"""What can be told of how arrays are sharded."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from gradvitals.core.backend import Array

T = TypeVar("T")


def on_one_device(arrays: Sequence[Array]) -> bool:
    """Whether the arrays can be reshaped freely. A tracer does not show how it is sharded."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return jax.device_count() == 1 or all(
        not isinstance(x, jax.core.Tracer) and len(x.sharding.device_set) == 1
        for x in jax.tree.leaves(list(arrays))
    )


def is_local() -> bool:
    """Whether the caller is inside a `pmap`, or a `shard_map` over all axes, and so sees shards."""
    mesh = jax.sharding.get_abstract_mesh()
    return bool(not mesh.empty and mesh.are_all_axes_manual)


def explicit_mesh(arrays: Sequence[Array]) -> Any:
    """The mesh with explicit axes that some of the arrays lie on, or None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(list(arrays)))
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


def readable_by_all(shardings: Sequence[Any]) -> Any:
    """On several hosts, the sharding that lets each of them read a result."""
    spread = (
        x for x in shardings if isinstance(x, jax.NamedSharding) and not x.is_fully_addressable
    )
    return next((jax.NamedSharding(x.mesh, jax.P()) for x in spread), None)
