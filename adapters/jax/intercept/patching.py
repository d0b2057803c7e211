"""Intercept nnx and Equinox modules, which have no hooks, by patching their classes' methods.

JAX's transformations rebuild the objects that pass through them, so a module cannot be recognised
by its `id`. While a model runs, each of its modules carries a `Tag` among its static fields.
"""

import abc
import contextlib
import dataclasses
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradvitals.adapters.jax import pytrees
from gradvitals.adapters.jax.intercept.calls import Session, Shape, named_arguments
from gradvitals.adapters.jax.intercept.libraries import Library


@dataclasses.dataclass(frozen=True, eq=False)
class Tag:
    """A module's name and `weight_shape`. Each is unique, so no two layers share a JAX trace."""

    name: str
    shape: Shape | None


def weight_shape(module: Any) -> Shape | None:
    """The shape of one weight. It is the same weight however JAX has reordered the attributes."""

    def by_name(node: Any) -> list[tuple[str, Any]]:
        return sorted(pytrees.parts(node), key=operator.itemgetter(0), reverse=True)

    arrays = (x for _, x in pytrees.walk(module, expand=by_name) if isinstance(x, jax.Array))
    return next((x.shape for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)), None)


class PatchedLibrary(Library):
    """A library whose module classes are patched for as long as any thread intercepts them."""

    base: type

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions = 0
        self._originals: dict[tuple[type, str], Any] = {}
        self._local = threading.local()

    @abc.abstractmethod
    def is_layer(self, cls: type) -> bool:
        """Whether a subclass of `base` is part of a model, and not a container or a helper."""

    @abc.abstractmethod
    def tag_of(self, module: Any) -> Tag | None: ...

    @abc.abstractmethod
    def run_tagged(self, module: Any, name: str, run: Callable[[Any], Any]) -> Any:
        """Call `run` on the module, or on a copy, in which every layer has its tag."""

    def layers(self, tree: Any, name: str = "") -> dict[int, tuple[str, Any]]:
        """The layers in a tree by `id`, each with its first name."""
        found: dict[int, tuple[str, Any]] = {}
        for path, node in pytrees.walk(tree, name, pytrees.parts):
            if isinstance(node, self.base) and self.is_layer(type(node)):
                found.setdefault(id(node), (path, node))
        return found

    @contextlib.contextmanager
    def intercepting(self, session: Session) -> Iterator[None]:
        outer = getattr(self._local, "names", None)
        self._local.names = _ArgumentNames(self, session)
        with self._lock:
            self._sessions += 1
            self._patch_classes()
        try:
            yield
        finally:
            self._local.names = outer
            with self._lock:
                self._sessions -= 1
                while not self._sessions and self._originals:
                    (cls, method), original = self._originals.popitem()
                    delattr(cls, method) if original is None else setattr(cls, method, original)

    def _patch_classes(self) -> None:
        classes = [self.base]
        for cls in classes:
            classes += type.__subclasses__(cls)
        for cls in filter(self.is_layer, dict.fromkeys(classes[1:])):
            # A model may be entered through any public method, and is tagged on the way in.
            methods = {
                name: value
                for name, value in vars(cls).items()
                if isinstance(value, types.FunctionType) and not name.startswith("_")
            }
            owner = next((c for c in cls.__mro__ if "__call__" in vars(c)), None)
            if owner is cls or (owner is not None and not issubclass(owner, self.base)):
                methods["__call__"] = vars(owner)["__call__"]
            for name, method in methods.items():
                if (cls, name) not in self._originals:
                    self._originals[cls, name] = vars(cls).get(name)
                    setattr(cls, name, self._wrapped(method, name == "__call__"))

    def _wrapped(self, method: Any, is_call: bool) -> Callable[..., Any]:
        def bound(module: Any) -> Any:
            return method.__get__(module, type(module)) if hasattr(method, "__get__") else method

        @functools.wraps(method, updated=())
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            names = getattr(self._local, "names", None)
            if names is None:
                return bound(module)(*args, **kwargs)
            known = self.tag_of(module)
            tag = known or names.tag_for(module)

            def run(tagged: Any) -> Any:
                if not is_call:
                    return bound(tagged)(*args, **kwargs)
                shapes = tag.shape, weight_shape(tagged)
                return names.session.call(tag.name, tagged, bound(tagged), args, kwargs, *shapes)

            return run(module) if known else self.run_tagged(module, tag.name, run)

        return wrapper


class _ArgumentNames:
    """Names modules that have no tag yet, by finding them among the function's arguments."""

    def __init__(self, library: PatchedLibrary, session: Session) -> None:
        self.session = session
        self._by_id: dict[int, tuple[str, Any]] = {}
        self._first_model: list[tuple[str, Any]] = []
        function = session.function
        arguments = named_arguments(function, session.args, session.kwargs)
        given = [("", getattr(function, "__self__", function)), *arguments.items()]
        for label, tree in given:
            found = library.layers(tree, label if self._first_model else "")
            self._by_id = found | self._by_id
            if found and not self._first_model:
                self._first_model = list(found.values())
                session.model_class = session.model_class or type(self._first_model[0][1])

    def tag_for(self, module: Any) -> Tag:
        found = self._by_id.get(id(module))
        if found is None and not self.session.running:
            # A transformation has rebuilt it. Look for the one layer of its class and shape.
            alike = [pair for pair in self._first_model if type(pair[1]) is type(module)]
            if len(alike) > 1:
                shape = weight_shape(module)
                alike = [pair for pair in alike if weight_shape(pair[1]) == shape]
            found = alike[0] if len(alike) == 1 else None
        if found is not None:
            return Tag(found[0], weight_shape(found[1]))
        name = self.session.name_by_class(module)
        if self.session.running:
            self.session.strays.add(name)
        return Tag(name, None)
