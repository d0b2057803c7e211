"""Mark the module calls of a model in its jaxpr, and note what only the modules themselves tell."""

import dataclasses
import inspect
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradvitals.adapters.jax import pytrees
from gradvitals.adapters.jax.graph import hook_of
from gradvitals.adapters.jax.intercept.calls import Call
from gradvitals.adapters.jax.intercept.hooks import ArrayHook, attach
from gradvitals.adapters.jax.intercept.libraries import layout_of, library_of
from gradvitals.core.graph.ops import Op

_MODE_ARGUMENT = re.compile("train|determ|infer|eval|drop|test|running")


@dataclasses.dataclass(frozen=True, eq=False)
class Mark(ArrayHook):
    """An array that enters or leaves a module. Under `vmap` it also tells the batch's axes."""

    owner: "Modules"
    """It travels with the jaxpr, which a script's loss is made of."""
    module: str
    """The module whose code computed it."""
    enters_model: bool = False
    leaves_model: bool = False

    def on_differentiate(self) -> bool:
        return False


def mark_of(op: Op) -> tuple[Mark, tuple[int, ...]] | None:
    """The mark that an operation stands for, with its `vmap` axes."""
    found = hook_of(op)
    return (found.hook, found.batch_axes) if found and isinstance(found.hook, Mark) else None


class Modules:
    """The callback for `intercept`."""

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        self.dropouts: set[str] = set()
        """The layers with a rate of dropout above zero."""
        self.strays: set[str] = set()
        """The dense and convolutional layers that the first model calls and does not hold."""
        self.told_mode = False
        """Whether the model takes its mode as an argument."""
        self.given_key = False
        """Whether it takes a random key."""
        self._stack: list[str] = []

    def __call__(self, call: Call) -> Any:
        self._note(call)
        outermost = not self._stack
        entering = Mark(self, self._stack[-1] if self._stack else "", enters_model=outermost)
        args, kwargs = _marked((call.args, call.kwargs), entering, depth=2)
        self._stack.append(call.name)
        try:
            output = call.run(*args, **kwargs)
        finally:
            self._stack.pop()
        return _marked(output, Mark(self, call.name, leaves_model=outermost))

    def _note(self, call: Call) -> None:
        name = self.classes[call.name] = type(call.module).__name__
        fields = ("rate", "p") if "Dropout" in name else ("dropout_rate",) * ("Attention" in name)
        rates = [getattr(call.module, field, None) for field in fields]
        if any(isinstance(rate, float) and rate for rate in rates):
            self.dropouts.add(call.name)
        if self._stack[:1] == [""] and not call.is_held and layout_of(call.module).weight_axes:
            self.strays.add(call.name)
        if not self._stack:
            names = [*inspect.signature(call.run).parameters, *call.kwargs]
            self.told_mode |= any(map(_MODE_ARGUMENT.search, names))
            self.given_key |= any("key" in name or "rng" in name for name in names)


def modules_in(ops: Iterable[Op]) -> Modules:
    """What was noted when these operations were traced."""
    return next((found[0].owner for op in ops if (found := mark_of(op))), Modules())


def _marked(tree: Any, mark: Mark, depth: float = math.inf) -> Any:
    def hook(path: tuple[str, ...], x: Any) -> Any:
        # A model that takes the whole batch is not expected to read all of it, and a module
        # may add to a list that it is given.
        if len(path) > depth or not isinstance(x, jax.core.Tracer) or isinstance(x, jax.Ref):
            return x
        wanted = jnp.number if mark.enters_model else jnp.floating
        return attach(x, mark) if jnp.issubdtype(x.dtype, wanted) else x

    def is_opaque(node: Any) -> bool:
        return not isinstance(node, tuple | list | dict) or library_of(node) is not None

    return pytrees.map_nodes(hook, tree, is_opaque)
