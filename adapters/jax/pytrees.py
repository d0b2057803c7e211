"""Open JAX pytrees one level at a time, with clean names and in the model's own order."""

import sys
from typing import Any

import jax

from gradvitals.core.backend import Children


def _name(key: Any) -> str:
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def children(node: Any) -> Children | None:
    """The names and children of a registered node, or None for a leaf."""
    if not jax.tree_util.is_tree_node(type(node)):
        return None
    opened = iter([False])
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda _: next(opened, True))
    names = [_name(path[0]) for path, _ in pairs]
    values = [value for _, value in pairs]
    if _is_box(node):
        names = [""] * len(names)

    # JAX flattens dicts and nnx modules in sorted order, but the objects remember their own.
    own = node if hasattr(node, "keys") else getattr(node, "__dict__", ())
    place = {str(name): i for i, name in enumerate(own)}
    order = sorted(range(len(names)), key=lambda i: place.get(names[i], len(place)))
    back = sorted(range(len(order)), key=order.__getitem__)
    return (
        [names[i] for i in order],
        [values[i] for i in order],
        lambda new: jax.tree.unflatten(structure, [new[i] for i in back]),
    )


def _is_box(node: Any) -> bool:
    """Whether this is one of Flax's wrappers round a single array, which adds nothing to a name."""
    boxes = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
    return any(isinstance(node, getattr(sys.modules.get(module), cls, ())) for module, cls in boxes)
