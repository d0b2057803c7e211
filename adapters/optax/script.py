"""Mark what an unedited script's optax optimizers do, for `gradvitals run`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import optax

from gradvitals.adapters.jax import _compat, pytrees
from gradvitals.adapters.jax.backend import is_array
from gradvitals.adapters.jax.record.gradients import identify
from gradvitals.adapters.jax.record.marks import put
from gradvitals.adapters.jax.record.script import ScriptWatcher
from gradvitals.adapters.optax.marks import Update, UpdateMark
from gradvitals.adapters.optax.states import ClipState, ObserveState, leaves_of, substates
from gradvitals.adapters.optax.watched import Watched
from gradvitals.adapters.patching import patched
from gradvitals.tracking.loop.failsafe import survived

_MOST_REBUILT = 4
"""Outside jit, how many optimizers of one kind get a program of their own."""


class Optimizers(contextlib.ExitStack):
    """While it is entered, the outermost transformations leave a mark at each update."""

    def __init__(self, watcher: ScriptWatcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._eager_marks: dict[Any, dict[object, UpdateMark]] = {}

    def __enter__(self) -> Self:
        def of_multi_steps(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda f, tx, *args, **kwargs: method(tx, f.__get__(tx), *args, **kwargs)

        self.enter_context(patched(optax.GradientTransformation, "__new__", self._new))
        self.enter_context(patched(optax.MultiSteps, "init", of_multi_steps(self._init)))
        self.enter_context(patched(optax.MultiSteps, "update", of_multi_steps(self._update)))
        return self

    def _new(self, new: Any, cls: type, init: Any, update: Any) -> Any:
        key = init.key if isinstance(init, Watched) else object()

        def watched(function: Any, method: Callable[..., Any]) -> Any:
            is_new = callable(function) and not isinstance(function, Watched)
            return Watched(function, method, key) if is_new else function

        return new(cls, watched(init, self._init), watched(update, self._update))

    def _init(self, _: object, init: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._watcher.gradients.outermost() as outermost:
            state = init(*args, **kwargs)
            if outermost and _trains(state):
                with survived("following an optimizer's init"):
                    params = next(iter((*args, *kwargs.values())))
                    if (leaves := leaves_of(params)).names:
                        self._watcher.add_optimizer(identify(params, leaves))
        return state

    def _update(self, key: object, update: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._watcher.gradients.outermost() as outermost:
            result = update(*args, **kwargs)
            if outermost:
                with survived("marking an update"):
                    self._mark(key, update, result, *args, **kwargs)
        return result

    def _mark(
        self,
        key: object,
        update: Any,
        result: Any,
        /,
        updates: Any,
        state: Any,
        params: Any = None,
        **extra: Any,
    ) -> None:
        is_observed = any(isinstance(part.state, ObserveState) for part in substates(state))
        if not _trains(state) or is_observed or not (grads := leaves_of(updates)).names:
            return
        taken = self._watcher.gradients.weights_of(grads.as_dict())
        params = taken if params is None else params
        kinds = {
            "grad": grads.as_dict(),
            "param": leaves_of(params).as_dict(),
            "update": leaves_of(result[0]).as_dict(),
        }
        shapes = {name: x.shape for name, x in kinds["grad"].items()}
        kinds = {
            kind: arrays
            for kind, arrays in kinds.items()
            if all(name in arrays and arrays[name].shape == shape for name, shape in shapes.items())
        }
        call = Update(updates, state, params, extra, result[1])
        arrays = pytrees.partition(call, is_array)[0]
        marks = {}
        if not _compat.is_staging():
            # A new mark on each step would be a new program to compile.
            signature = jax.tree.structure(call), *kinds, *map(jax.typeof, arrays)
            marks = self._eager_marks.setdefault(signature, {})
            key = key if key in marks or len(marks) < _MOST_REBUILT else None
        closed_over: Sequence[Any] = ()
        if (mark := marks.get(key)) is None:
            mark = UpdateMark(identify(updates, grads), list(kinds), self._watcher.eagerly)
            closed_over = mark.read(update, call, with_settings=key is not None)
            marks |= {} if closed_over else {key: mark}
        named = [x[name] for x in kinds.values() for name in mark.names]
        put(mark, [*named, *arrays, *closed_over])


def _trains(state: Any) -> bool:
    """Whether this is an optimizer's state, and not a lone clipper's, average's or schedule's."""
    others = optax.EmptyState, optax.EmaState, optax.contrib.ReduceLROnPlateauState
    if state is None or isinstance(state, others):
        return False
    return not isinstance(state, ClipState) or bool(state.inner)
