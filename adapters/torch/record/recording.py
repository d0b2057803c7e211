"""Record each training pass of some models: from the first call of one to the backward pass."""

# ruff: noqa: B027  # The empty methods are optional.
import abc
import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.backward_calls import BackwardListener
from gradvitals.adapters.torch.record import graphs
from gradvitals.adapters.torch.record.building import has_gradient
from gradvitals.adapters.torch.record.calls import Call, Listener
from gradvitals.adapters.torch.record.operations import Record

_MOST_OPS = 20_000
"""A longer record is not continued by another call of a model, as in a rollout."""


class _Thread(threading.local):
    record: Record | None = None
    waiting: set[tuple[int, int]] | None = None
    """If the record is off until the next call of a module: its `versions`."""


class Recording(abc.ABC):
    """Listens between `open` and `close`. A subclass says what to make of the records.

    Args:
        safely: Wraps a function so that an error in it does not reach the user's code.
    """

    def __init__(self, safely: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self.safely, self._stack = safely, contextlib.ExitStack()
        self._thread, self._records = _Thread(), list[Record]()
        self._names: dict[int, str] = {}
        self._own: set[int] = set()

    @abc.abstractmethod
    def new_record(self) -> Record | None:
        """A record for a pass that begins, or None to let it go by."""

    def entered(self, name: str, call: Call, compiled: bool) -> None:
        """One of the modules is called, perhaps in a graph that is being interpreted."""

    def left(self, name: str, call: Call) -> None:
        """Such a call has returned or raised."""

    def interpreted(self, graph: graphs.GraphCall, trouble: str) -> None:
        """A compiled graph with some of the modules has been interpreted, and is about to run."""

    @abc.abstractmethod
    def ended(self, record: Record, loss: Tensor | None) -> None:
        """A record is complete. It has no loss if no backward pass was seen."""

    @property
    def is_open(self) -> bool:
        return bool(self._names)

    @property
    def record(self) -> Record | None:
        """This thread's."""
        return self._thread.record

    def open(self, modules: Mapping[str, nn.Module]) -> Self:
        self._names = {id(_compat.call_identity(m)): name for name, m in modules.items()}
        self._own = set(map(id, modules.values()))
        self._stack.callback(Listener(self.safely(self._enter), self._leave).attach(None).remove)
        self._stack.callback(BackwardListener(self.before_backward).remove)
        self._stack.enter_context(graphs.listening(self.safely(self.interpret)))
        return self

    def close(self) -> None:
        self._stack.close()
        for record in list(self._records):
            self.end(record)
        self._names, self._thread = {}, _Thread()

    def begin(self) -> Record | None:
        """Begin a record on this thread, unless it has one."""
        thread = self._thread
        if thread.record is None and not _compat.in_backward():
            thread.record, thread.waiting = self.new_record(), None
            if thread.record is not None:
                self._records.append(thread.record)
                thread.record.activate(True)
        return thread.record

    def end(self, record: Record, loss: Tensor | None = None) -> None:
        record.close()
        if self._thread.record is record:
            self._thread.record = None
        if record in self._records:
            self._records.remove(record)
            with _compat.disable_torch_function():
                self.safely(self.ended)(record, loss)

    def _enter(self, call: Call, compiled: bool = False) -> None:
        thread, name = self._thread, self._names.get(id(_compat.call_identity(call.module)))
        record = thread.record
        if record is not None and not record.depth and not compiled:
            if len(record.ops) > _MOST_OPS:
                self.end(record)
            elif thread.waiting is not None and not _compat.in_backward():
                record.forget_changed(thread.waiting)
                thread.waiting = None
                record.activate(True)
        if begins := name is not None and thread.record is None:
            self.begin()
        if (record := thread.record) is not None and not _compat.in_backward():
            # What another model computes without gradients is data, as a teacher's targets are.
            record.enter(name, call, not (has_gradient() or record.depth or begins or compiled))
        if name is not None:
            self.entered(name, call, compiled)

    def _leave(self, call: Call) -> None:
        """The mode is put right even while the watcher is paused, and after an error."""
        name = self._names.get(id(_compat.call_identity(call.module)))
        if (record := self._thread.record) is not None:
            record.leave(call)
        if name is not None:
            self.left(name, call)
            # A replica of `DataParallel` runs on a thread that will see no backward pass.
            is_over = not call.returned or id(call.module) not in self._own
            if (
                record is not None
                and not record.depth
                and is_over
                and not record.has_compiled_parts
            ):
                self.end(record)

    def interpret(self, graph: graphs.GraphCall) -> None:
        """Record the operations of a compiled graph that is about to run, if it is of the pass."""
        record = self._thread.record
        if _compat.in_backward() or not (torch.is_grad_enabled() or (record and record.inside)):
            return
        ours = any(id(_compat.call_identity(m)) in self._names for m in graph.modules.values())
        if (record := self.begin() if ours else record) is None:
            return
        if ours and not record.depth and record.tape is not None:
            record.tape.refuse("the model's own call is compiled into the step")
        # The compiled code itself runs with no mode.
        was_active = record.activate(False)
        graph.on_outputs.append(lambda _: record.activate(was_active))
        trouble = graph.interpret(record, lambda call: self._enter(call, True), self._leave)
        if ours or record.inside:
            self.interpreted(graph, trouble)

    def before_backward(self, roots: list[Tensor]) -> None:
        if (record := self._thread.record) is None or not roots:
            return
        record.activate(False)
        if self.safely(self._trains)(record, roots[0]) is not False:
            self.end(record, roots[0])
        else:
            # It trains another model, as a critic. Ours may be trained on the same outputs later.
            self._thread.waiting = self.safely(record.versions)() or set()

    def _trains(self, record: Record, loss: Tensor) -> bool:
        live = record.graph(loss).live
        return any(op.module is not None or (op.kind == "weight" and op.name) for op in live)
