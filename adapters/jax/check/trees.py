"""Take a model or a batch apart into its arrays, and build copies of it from other arrays."""

import dataclasses
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradvitals.adapters.jax import pytrees
from gradvitals.adapters.jax.arrays import is_key
from gradvitals.adapters.jax.backend import is_array
from gradvitals.adapters.jax.intercept.libraries import library_name
from gradvitals.core.backend import Array, loaded_class
from gradvitals.tracking.checks.subject import input_name

Key = tuple[str, int]
"""Which tree an array is in, and its place among that tree's leaves."""
_BUFFER = re.compile(r"batch_stats|(^|\.)(running_|moving_|ema_|(mean|var|state)(\.|$))")


class _Tree:
    def __init__(self, label: str, tree: Any) -> None:
        self._label = label
        self._leaves, self._structure = jax.tree.flatten(tree)
        self.arrays: dict[Key, Array] = {
            (label, i): x for i, x in enumerate(self._leaves) if is_array(x) and _is_numeric(x)
        }
        if any(isinstance(x, jax.core.Tracer) for x in self.arrays.values()):
            raise TypeError("check reads values: call it outside jit, grad and vmap")
        # One array may be in several places, so each place gets an object of its own.
        self._places = _Tree.rebuild(self, {key: _Place(key) for key in self.arrays})

    def rebuild(self, arrays: Mapping[Key, Any]) -> Any:
        leaves = [arrays.get((self._label, i), x) for i, x in enumerate(self._leaves)]
        return jax.tree.unflatten(self._structure, leaves)


@dataclasses.dataclass
class _Place:
    key: Key


def _named(places: Any, skipped: Callable[[Any], bool] = lambda _: False) -> dict[str, Key]:
    """The arrays by their dotted paths, without those in the nodes that are skipped."""
    nodes = pytrees.walk(places, expand=lambda node: [] if skipped(node) else pytrees.items(node))
    return {name: node.key for name, node in nodes if isinstance(node, _Place)}


def _is_numeric(x: Array) -> bool:
    return isinstance(x, jax.Array) or x.dtype.kind not in "OSUMm"


def _is_state(node: Any) -> bool:
    is_variable = isinstance(node, loaded_class("flax.nnx", "Variable"))
    if is_variable and not isinstance(node, loaded_class("flax.nnx", "Param")):
        return True
    states = (loaded_class("equinox.nn", name) for name in ("State", "StateIndex"))
    return isinstance(node, (Fixed, *states))


class Fixed(NamedTuple):
    """Arrays in a batch that are not its data."""

    arrays: list[Any]


class BatchTree(_Tree):
    def __init__(self, batch: Any) -> None:
        super().__init__("batch", batch)
        named = _named(self._places, lambda node: _is_state(node) or bool(library_name(node)))
        self.names = {
            input_name(name): key
            for name, key in named.items()
            if self.arrays[key].size and not is_key(self.arrays[key]) and "batch_stats" not in name
        }
        """The data, without random keys and the state of layers."""


class ModelTree(_Tree):
    def __init__(self, model: Any) -> None:
        library = library_name(model)
        if library == "linen":
            raise TypeError(
                f"{type(model).__name__} is a linen module, which holds no weights: pass its "
                "parameters as the model, and call module.apply in the loss function"
            )
        self.has_mode = library is not None
        self._graph = None
        if library == "nnx":
            # Unlike a pytree, this keeps shared layers shared.
            self._graph, model = sys.modules["flax.nnx"].split(model)
        super().__init__("model", model)
        self.weights = {k for k, x in self.arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
        if not self.weights:
            raise TypeError(
                f"the model is a {type(model).__name__} that holds no floating-point array: pass a "
                "torch, nnx or Equinox module, or a tree of parameters"
            )

    def rebuild(self, arrays: Mapping[Key, Any]) -> Any:
        tree = super().rebuild(arrays)
        return tree if self._graph is None else sys.modules["flax.nnx"].merge(self._graph, tree)

    def trained(self, wrt: Any = None) -> dict[str, Key]:
        """The parameters. `wrt` is the filter of an nnx optimizer."""
        found = _named(self._places, _is_state)
        if self._graph is not None:
            nnx = sys.modules["flax.nnx"]
            found = _named(nnx.filter_state(self._places, nnx.Any(nnx.Param, wrt or nnx.Param)))
        names = {name: key for name, key in found.items() if key in self.weights}
        # Linen's variables and a TrainState hold other collections beside the parameters.
        own = {n: key for n, key in names.items() if n.startswith("params.") and not self.has_mode}
        kept = {n: key for n, key in (own or names).items() if not _BUFFER.search(n)}
        return {name or "params": key for name, key in kept.items() if self.arrays[key].size}

    def as_optimized(self, arrays: Mapping[Key, Any], wrt: Any = None) -> list[Any]:
        """The trees that an optimizer may expect, with these arrays and no others."""
        leaves = [arrays.get(("model", i)) for i in range(len(self._leaves))]
        tree = jax.tree.unflatten(self._structure, leaves)
        if self._graph is not None:
            nnx = sys.modules["flax.nnx"]
            return [nnx.filter_state(tree, wrt or nnx.Param)]
        inner = tree.get("params") if isinstance(tree, Mapping) else getattr(tree, "params", None)
        return [tree] if inner is None or self.has_mode else [inner, tree]


def in_eval_mode(model: Any) -> Any:
    """A copy of an nnx or Equinox model, switched to eval mode."""
    if library_name(model) == "equinox":
        return sys.modules["equinox"].nn.inference_mode(model)
    model.eval()
    return model
