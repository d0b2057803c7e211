"""A module call as a callback sees it, and the stack of calls that are running."""

import collections
import dataclasses
import functools
import hashlib
import inspect
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax

from gradvitals.adapters.jax.pytrees import joined
from gradvitals.core.graph.ops import Scope

Shape: TypeAlias = tuple[int, ...]


class Stack(NamedTuple):
    """Layers whose weights are stacked in one module, as for `scan`. A call runs one layer."""

    name: str
    length: int


@dataclasses.dataclass(eq=False, slots=True)
class StackedScope(Scope):
    stacks: tuple[Stack, ...] = ()


_SCOPES: dict[str, StackedScope] = {}
"""By a digest of the call, so that a jaxpr from JAX's cache still names them."""


def scope_in(name_stack: str) -> StackedScope | None:
    """The innermost call in which an equation was traced."""
    found = re.findall(r"gradvitals_([0-9a-f]{16})", name_stack)
    return _SCOPES[found[-1]] if found else None


def _scoped(run: Callable[..., Any], scope: StackedScope, number: int) -> Callable[..., Any]:
    """`run` in a named scope, which its equations keep."""
    key = repr((scope.name, scope.class_name, scope.stacks, number))
    digest = hashlib.blake2s(key.encode(), digest_size=8).hexdigest()
    _SCOPES.setdefault(digest, scope)

    @functools.wraps(run, updated=())
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"gradvitals_{digest}"):
            return run(*args, **kwargs)

    return scoped


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a module. Nothing has run until the callback calls `run`."""

    name: str
    """The module's dotted path. The model itself is ""."""
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run: Callable[..., Any]
    """The module's own `__call__`."""
    stacks: tuple[Stack, ...] = ()
    """The stacks that this module is or belongs to, outermost first."""
    depth: int = 0
    """How many module calls enclose this one."""
    is_held: bool = True
    """False for a module that a model calls and does not hold, and for its parts."""


Callback: TypeAlias = Callable[[Call], Any]


def named_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by the names of the function's parameters, or else as `args.N`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args.{i}" for i in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


@dataclasses.dataclass
class Session:
    """One run of an intercepted function."""

    callback: Callback
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    running: list[Call] = dataclasses.field(default_factory=list)
    model_class: type | None = None
    """The class of the first model, which is named ""."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    strays: set[str] = dataclasses.field(default_factory=set)
    """The modules that a model has called and does not hold."""

    def name_by_class(self, module: Any) -> str:
        """A name for a module that is not part of any model among the arguments."""
        if self.running:
            return joined(self.running[-1].name, type(module).__name__)
        self.model_class = self.model_class or type(module)
        return "" if type(module) is self.model_class else type(module).__name__

    def call(
        self,
        name: str,
        module: Any,
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stored: Shape | None,
        current: Shape | None,
    ) -> Any:
        """Hand a call to the callback.

        Args:
            stored: The shape of one of the module's weights, as the model stores it.
            current: Its shape in this call. It has fewer axes in a slice of stacked layers.
        """
        outer = self.running[-1] if self.running else None
        if outer is not None and outer.name == name:
            return run(*args, **kwargs)  # super().__call__
        stacks = outer.stacks if outer else ()
        if stored is not None and current is not None and len(stored) - len(current) > len(stacks):
            known = math.prod(current) * math.prod(stack.length for stack in stacks)
            length = math.prod(stored) // max(known, 1)
            if length > 1 or not stacks:
                stacks += (Stack(name, length),)
        self.counts[name] += 1
        scope = StackedScope(name, type(module).__name__, stacks=stacks)
        run = _scoped(run, scope, self.counts[name])
        is_held = name not in self.strays and (outer is None or outer.is_held)
        call = Call(name, module, args, kwargs, run, stacks, len(self.running), is_held)
        self.running.append(call)
        try:
            return self.callback(call)
        finally:
            self.running.pop()
