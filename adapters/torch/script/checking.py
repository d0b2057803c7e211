"""`gradvitals check` for PyTorch: follow a script to its first update, and take what it trains."""

import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradvitals.adapters.patching import patched
from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.autograd import leaves_of
from gradvitals.adapters.torch.check.subject import TorchSubject
from gradvitals.adapters.torch.hooks import Hooks
from gradvitals.adapters.torch.naming import unwrap
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.record.lines import user_frames
from gradvitals.adapters.torch.script.discovery import held_by, merged, trained_by, trained_by_hand
from gradvitals.adapters.torch.script.events import Events
from gradvitals.adapters.torch.script.program import Program, ScriptRecord
from gradvitals.adapters.torch.tensors import tensors
from gradvitals.tracking.checks.script import FirstStep

_MOST_PASSES = 512
"""After this many backward passes with no update, the script is taken never to make one."""


def _runs_training_step(module: nn.Module) -> bool:
    """Whether Lightning has swapped `forward` for the step, as it does for one call of DDP."""
    inner = unwrap(module)
    return hasattr(inner, "training_step") and not inspect.ismethod(inner.forward)


class ScriptChecker(contextlib.ExitStack):
    """Calls `reached` just before the first update, or on closing if there was none."""

    def __init__(self, reached: Callable[[FirstStep], None]) -> None:
        super().__init__()
        self._reached, self._done = reached, False
        self._thread, self._record = (os.getpid(), threading.get_ident()), ScriptRecord()
        self._calls = self.enter_context(Hooks())
        self._calls.follow(None, self._enter, self._leave)
        self.callback(lambda: self._record.close())
        self._passes: list[tuple[Program, set[int], tuple[str, int]]] = []
        """Each backward pass's loss, the ids of its leaves, and its line."""
        self._stepping: Optimizer | None = None
        self._leaves: list[Tensor] = []
        self._events = self.enter_context(Events(self))
        self._in_grad = False
        self.enter_context(patched(torch.autograd, "grad", self._grad))
        self.push(self._at_exit)
        self.enter_context(torch.compiler.set_stance("force_eager"))

    def _enter(self, call: Call) -> None:
        record, module = self._record, call.module
        if self._thread != (os.getpid(), threading.get_ident()) or record.depth:
            return
        if _runs_training_step(module) or _compat.in_backward():
            return
        # The weights of a frozen module, such as a perceptual loss, are no part of the batch.
        trains = any(p.requires_grad for p in module.parameters())
        counts = torch.is_grad_enabled() and (
            trains or record.concerns(tensors((call.args, call.kwargs)))
        )
        if counts:
            record.activate(True)
        record.enter("", call, hidden=not counts, whole=True)

    def _leave(self, call: Call) -> None:
        self._record.leave(call)

    def backward(self, loss: Tensor, scaler: GradScaler | None) -> None:
        if self._done:
            return
        # A script without modules is recorded from its second pass on.
        record = self._record
        record.activate(True)
        if loss.numel() != 1 or record.tape is None or (op := record.known(loss)) is None:
            return
        frame = next(user_frames())
        self._leaves = leaves_of(loss)
        line = frame.f_code.co_filename, frame.f_lineno
        first = next((each for each in self._passes if each[2] == line), None)
        self._passes.append(first or (Program(record.tape, op), set(map(id, self._leaves)), line))
        if first is not None:
            # The loop has come round, and its batches are not to pile up.
            record.close()
            self._record = ScriptRecord()
            self._record.activate(True)
        if self._stepping is not None:
            self.step(self._stepping)
        elif not self._events.new_optimizers(keep=True) or len(self._passes) >= _MOST_PASSES:
            self._finish(None)

    def step(self, optimizer: Optimizer) -> None:
        if self._done:
            return
        if any(leaves & held_by(optimizer).keys() for _, leaves, _ in self._passes):
            self._finish(optimizer)
        else:
            # The step's closure has yet to compute the loss.
            self._record.activate(True)
            self._stepping = optimizer

    def _grad(self, grad: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.autograd.grad` is a backward pass if it is taken of weights, and not of inputs."""
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        # A function mode calls it again.
        if self._done or self._in_grad or _compat.in_backward() or _compat.in_functorch_transform():
            return grad(outputs, inputs, *args, **kwargs)
        for loss in tensors(outputs)[:1]:
            leaves = leaves_of(loss)
            held = {key for each in self._events.new_optimizers(keep=True) for key in held_by(each)}
            weights = [x for x in leaves if isinstance(x, nn.Parameter) or id(x) in held] or leaves
            if set(map(id, weights)) & set(map(id, tensors(inputs))):
                self.backward(loss, None)
        self._in_grad = True
        try:
            return grad(outputs, inputs, *args, **kwargs)
        finally:
            self._in_grad = False

    def _at_exit(self, kind: Any, error: BaseException | None, _: Any) -> None:
        if self._passes and not self._done and not isinstance(error, Exception | KeyboardInterrupt):
            self._finish(None)

    def _finish(self, stepping: Optimizer | None) -> None:
        self._done = True
        self._record.close()
        self._calls.remove()
        wanted = set(map(id, self._leaves)) if stepping is None else held_by(stepping).keys()
        program, leaves, line = max(self._passes, key=lambda each: len(each[1] & wanted))
        optimizers = [o for o in self._events.new_optimizers() if o is not stepping]
        optimizers += [] if stepping is None else [stepping]
        called = max(
            program.modules, key=lambda m: len(wanted & set(map(id, m.parameters()))), default=None
        )
        every = trained_by(optimizers, called)
        groups = [g for g in every if g.parameters() & leaves]
        # An encoder and a decoder may each have an optimizer, and share the loss.
        trained = merged(groups) if groups else trained_by_hand(self._leaves)
        model, never_steps = trained.model, stepping is None and bool(groups)
        # A GAN's two networks may share a container.
        optimizers = [each for each in trained.optimizers if held_by(each).keys() & leaves]
        others = [g for g in every if groups and not set(g.optimizers) <= set(optimizers)]
        # An optimizer that steps and holds none of the weights is another model's.
        given = model, *program.of(model), optimizers or self._stepping
        self._reached(
            FirstStep(
                lambda: TorchSubject(*given),
                accumulation=1 if never_steps else sum(each[2] == line for each in self._passes),
                passes_without_update=len(self._passes) * never_steps,
                others=tuple(type(g.model).__name__ for g in others),
            )
        )
