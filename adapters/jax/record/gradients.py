"""Mark each gradient that a script takes, with its loss, its weights and its modules' outputs."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from gradvitals.adapters.jax import _compat, pytrees
from gradvitals.adapters.jax.backend import is_array
from gradvitals.adapters.jax.capture.module_hooks import ModuleHooks
from gradvitals.adapters.jax.check.modules import Modules
from gradvitals.adapters.jax.intercept.calls import Call, Callback
from gradvitals.adapters.jax.intercept.interceptor import cache_key, intercept
from gradvitals.adapters.jax.intercept.libraries import library_name
from gradvitals.adapters.jax.record.marks import Eagerly, Identity, Mark, Shapes, in_own_step, put
from gradvitals.adapters.jax.record.tape import Tape
from gradvitals.adapters.jax.sampling.description import describe_weights
from gradvitals.core.backend import Array
from gradvitals.core.tree import Leaves, flatten
from gradvitals.tracking.loop.failsafe import survived
from gradvitals.tracking.variables import user_variables

_MOST_TAPES = 4
"""Outside jit, how many different programs of one gradient are compiled."""


class GradientMark(Mark):
    """Its other operands are the loss, and the further arguments of `program`."""

    program: Any = None
    """The jaxpr from the weights and those arguments to the loss and the gradients."""
    variables: Sequence[str] = ()
    """What the script calls each of those arguments."""

    def loss(self, operands: Sequence[Any]) -> Any:
        return self.others(operands)[0]

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        """Those of `program`."""
        return [*self.of_kind("param", operands).values(), *self.others(operands)[1:]]


class _Taken(NamedTuple):
    weights: Any
    grads: dict[str, Array]
    trace: Any


class Gradients:
    """Marks the outermost gradients. A gradient penalty or an inner loop is part of the loss.

    Args:
        is_due: Whether the next step of weights with these shapes is sampled.
    """

    def __init__(
        self,
        is_active: Callable[[], bool],
        eagerly: Eagerly,
        is_due: Callable[[Shapes], bool],
    ) -> None:
        self.is_active, self._is_due = is_active, is_due
        # Made later, it would have all that the script has compiled be traced again.
        cache_key()
        self._eagerly, self._local = eagerly, threading.local()
        self._eager_marks: dict[Any, dict[Any, GradientMark]] = {}

    @property
    def is_inside(self) -> bool:
        """Whether this thread is taking a gradient, updating, or doing work of our own."""
        return getattr(self._local, "inside", False)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self._local.inside = self.is_inside, True
        try:
            yield
        finally:
            self._local.inside = before

    @contextlib.contextmanager
    def outermost(self) -> Iterator[bool]:
        """Gives whether a call is to be marked, as it is inside no other that is."""
        is_free = self.is_active() and not self.is_inside and not in_own_step()
        with self.inside():
            yield is_free

    def weights_of(self, grads: dict[str, Array]) -> Any:
        """The weights of a recent gradient, for an optimizer that is not given them, or None."""
        trace, shapes = get_opaque_trace_state(), {name: x.shape for name, x in grads.items()}
        recent = [
            x
            for x in self._taken()
            if x.trace == trace and shapes == {name: g.shape for name, g in x.grads.items()}
        ]
        own = [x for x in recent if any(x.grads[name] is g for name, g in grads.items())]
        self._local.taken = [x for x in self._taken() if all(x is not y for y in own or recent)]
        return (own or recent)[-1].weights if recent else None

    def route(self, vjp: Any, function: Any, /, *primals: Any, **options: Any) -> Any:
        """The `vjp` of `grad`, whose pullback marks its result."""
        with self.outermost() as outermost:
            identity, tape = None, None
            if outermost:
                with survived("marking a gradient"):
                    identity, function = _identity(_weights(primals)), _compat.repeatable(function)
                    if identity and (_compat.is_staging() or self._is_due(identity.shapes)):
                        primals = primals if _compat.is_staging() else _on_device(primals)
                        tape = Tape(_by_name(_weights(primals)))
            if identity is None:
                return vjp(function, *primals, **options)
            taken = tape and _hooked_vjp(tape, vjp, function, primals, options)
            # Some models cannot be followed. If the error is the script's, it comes again.
            tape = Tape(tape.given) if tape and not taken else tape
            running = tape.running if tape else contextlib.nullcontext
            with running():
                loss, pullback, *aux = taken or vjp(function, *primals, **options)

        def marked(cotangent: Array) -> Any:
            with self.outermost():
                with running():
                    grads = pullback(cotangent)
                mark = GradientMark(identity, ("grad", "param"), self._eagerly)
                others = list[Array]()
                with survived("following a gradient's operations"):
                    mark, others = self._with_program(mark, tape, loss, _weights(grads))
                with survived("marking a gradient"):
                    self._end(mark, _weights(primals), _weights(grads), [loss, *others])
            return grads

        return loss, marked, *aux

    def _with_program(
        self, mark: GradientMark, tape: Tape | None, loss: Array, grads: Any
    ) -> tuple[GradientMark, list[Array]]:
        """The mark to be left, and the further arguments of its program."""
        arrays, known = _by_name(grads), dict[Any, GradientMark]()
        if not _compat.is_staging():
            # A new mark on each step would be a new program to compile.
            known = self._eager_marks.setdefault((mark.names, *map(jax.typeof, arrays)), {})
        bare = known.setdefault("no program", copy.copy(mark))
        if tape is None or (ended := tape.end([loss, *arrays])) is None:
            return bare, []
        key, others = ended
        if key not in known and len(known) <= _MOST_TAPES:
            mark.program, known[key] = tape.program(), mark
            names = {id(value): name for name, value in reversed(list(user_variables()))}
            mark.variables = [names.get(id(x), "input") for x in others]
        return (known[key], others) if key in known else (bare, [])

    def _end(self, mark: GradientMark, weights: Any, grads: Any, others: list[Array]) -> None:
        put(mark, [*_by_name(grads), *_by_name(weights), *others])
        if not jax.check_tracer_leaks.value:
            # Few are kept: outside jit they hold the arrays themselves.
            trace = get_opaque_trace_state()
            earlier = [x for x in self._taken()[-7:] if x.trace == trace and _compat.is_staging()]
            self._local.taken = [*earlier, _Taken(weights, flatten(grads).as_dict(), trace)]

    def _taken(self) -> list[_Taken]:
        return getattr(self._local, "taken", [])


def identify(weights: Any, leaves: Leaves) -> Identity:
    """The name of a model, and its arrays in its own order."""
    module = weights if library_name(weights) else _compat.model_being_optimized()
    name = "model" if module is None else type(module).__name__
    return Identity(name, describe_weights(leaves))


def _identity(weights: Any) -> Identity | None:
    if not any(map(is_array, jax.tree.leaves(weights))):
        return None
    return identify(weights, leaves) if (leaves := flatten(weights)).names else None


def _by_name(tree: Any) -> list[Array]:
    arrays = flatten(tree).as_dict()
    return [arrays[name] for name in sorted(arrays)]


def _on_device(primals: Any) -> Any:
    """JAX would convert a NumPy array where a tape cannot see it."""
    return pytrees.map_nodes(lambda _, x: jnp.asarray(x) if type(x) is np.ndarray else x, primals)


def _hooked_vjp(tape: Tape, vjp: Any, function: Any, primals: Any, options: Any) -> Any:
    with contextlib.suppress(Exception), tape.running():
        return vjp(intercept(function, _hooks(), keep_jit=True), *primals, **options)
    return None


def _hooks() -> Callback:
    """Those that the experiments read, round those that the measurements read."""
    modules, hooks = Modules(), ModuleHooks()

    def callback(call: Call) -> Any:
        @functools.wraps(call.run, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            return hooks(dataclasses.replace(call, args=args, kwargs=kwargs))

        return modules(dataclasses.replace(call, run=run))

    return callback


def _weights(primals: Sequence[Any]) -> Any:
    trees = tuple(map(_compat.differentiated, primals))
    return trees[0] if len(trees) == 1 else trees
