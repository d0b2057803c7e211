"""Record the torch functions and the modules that a step calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.record import functions, lines
from gradvitals.adapters.torch.record.building import Builder, Seen, has_gradient
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.record.following import Follower
from gradvitals.adapters.torch.record.tape import Tape, flat_tensors
from gradvitals.adapters.torch.tensors import named_arguments, tensors_with_path
from gradvitals.core.graph.ops import DATA, RANDOM, Scope

_PLAIN = frozenset({bool, int, float, str, torch.Size, torch.dtype, torch.device})


class Record(Builder, Follower):
    """The operations of one thread, as a graph.

    Args:
        safely: Wraps a function so that an error in it does not reach the user's code.
    """

    def __init__(
        self,
        weights: Mapping[int, str],
        safely: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
        seen: Seen | None = None,
        tape: Tape | None = None,
        with_lines: bool = True,
    ) -> None:
        Follower.__init__(self)
        Builder.__init__(self, weights, seen, tape, with_lines)
        self.has_compiled_parts = self._in_function = self._interpreting = False
        # Not bound, since a cycle would keep the weights and the tape until Python's next sweep.
        self._add_safely, self._before_safely = safely(type(self).add_call), safely(Record._before)
        if tape is not None:
            functions.follow(self, safely)

    def close(self) -> None:
        super().close()
        functions.forget(self)
        self._seen = None

    @property
    def inside(self) -> bool:
        """Whether a module is running, in a call that is not hidden."""
        return bool(self.running) and not self.running[0].hidden

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        """Record an operation of a compiled graph, which is run without its gradient."""
        was_active = self.activate(True)
        self._interpreting = self.has_compiled_parts = True
        try:
            yield
        finally:
            self._interpreting = False
            self.activate(was_active)

    def enter(
        self, name: str | None, call: Call, hidden: bool = False, whole: bool = False
    ) -> None:
        """A `Listener` reports a call. The options are those of `step_in`."""
        if self._in_function:
            return
        scope = self.scope_of(name, call.module)
        if self.active and not hidden and not _compat.in_functorch_transform():
            self._note_arguments(scope, call)
        self.step_in(scope, call, hidden, whole)
        if _is_unseen(call):
            self.activate(False)

    def leave(self, call: Call) -> None:
        if self._in_function or not self.running or self.running[-1].call is not call:
            return
        scope, (_, was_active, hidden, function) = self.scope, self.running[-1]
        assert scope is not None
        shown = call.returned and not hidden and not _compat.in_functorch_transform()
        outputs = outputs_of(call.output) if shown and (self.tape or _is_unseen(call)) else []
        for x in outputs if was_active and function is None and _is_unseen(call) else ():
            if self.known(x) is None:
                self.add_input(x, "opaque")
        self.step_out()
        if shown and function is not None:
            result = self.result_of(call)
            self._add_safely(self, function, call.args, call.kwargs, result, has_gradient())
        if self.tape is not None:
            self.tape.mark(scope, False, list(map(self.known, outputs)))

    def result_of(self, call: Call) -> Any:
        """What a call that counts as one operation has made."""
        return call.output

    def _note_arguments(self, scope: Scope, call: Call) -> None:
        if self.scope is not None and self.tape is None:
            return
        given = [x for _, x in tensors_with_path((call.args, call.kwargs), max_depth=4)]
        if self.scope is None:
            self.caller = id(next(lines.user_frames(), None))
            named = named_arguments(call.module, call.args, call.kwargs) if self.tape else {}
            names = {id(x): name for name, x in named.items() if scope.name is not None}
            for x in given:
                op = self.op_of(x, names.get(id(x), ""))
                # A synthetic task may draw its batch while an earlier call's record is still on.
                op.origins |= DATA if op.origins == RANDOM and scope.name is not None else 0
        if self.tape is not None:
            # A model that takes the whole batch is not expected to read all of it.
            direct = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor)]
            self.tape.mark(scope, True, list(map(self.known, given if scope.name else direct)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.closed:
            return func(*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward and set(types) <= {Tensor}:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        self._in_function = True
        try:
            if self.tape is None:
                result = func(*args, **kwargs)
            else:
                self._before_safely(self, args, kwargs)
                result = self.tape.call(func, args, kwargs)
            if type(result) not in _PLAIN or self.tape is not None:
                trained = self._interpreting or has_gradient()
                with _compat.disable_torch_function():
                    self._add_safely(self, func, args, kwargs, result, trained)
        finally:
            self._in_function = False
        return result

    def _before(self, args: Any, kwargs: Any) -> None:
        """Note a call's inputs before it can change them."""
        with _compat.disable_torch_function():
            given = [] if _compat.in_functorch_transform() else flat_tensors(args, kwargs)
            for x in given if self.concerns(given) else ():
                self.op_of(x)


def outputs_of(output: Any) -> list[Tensor]:
    """The tensors of an output, or only its logits if it names them."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    return [x for _, x in tensors_with_path(getattr(output, "logits", output), max_depth=3)]


@functools.cache
def _without_dispatch(function: Any) -> Any:
    """A copy of one of torch's Python functions that runs its body under a mode.

    The original hands itself to the mode as one operation, which hides those inside it.
    """
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return type(function)(function.__code__, names, None, function.__defaults__)


def _is_unseen(call: Call) -> bool:
    return call.compiled or isinstance(call.module, torch.jit.ScriptModule)
