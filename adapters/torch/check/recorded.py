"""A recorded step as the `Subject` of the checks. Its trials are replays."""

import collections
import contextlib
import functools
import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradvitals.adapters.torch.backend import BACKEND
from gradvitals.adapters.torch.check.modes import is_idle
from gradvitals.adapters.torch.check.sandbox import Sandbox
from gradvitals.adapters.torch.check.trials import Reading, noise_like
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.adapters.torch.record.tape import Diverged, Step, Tape, stand_in, without_dropout
from gradvitals.core.errors import first_line, warnings_ignored
from gradvitals.core.graph.links import Site
from gradvitals.core.graph.ops import Graph, Op
from gradvitals.core.origin import Origin
from gradvitals.core.wiring import on_host, some_values
from gradvitals.tracking.checks.failures import Obstacle, as_user, is_ours
from gradvitals.tracking.checks.subject import Parameter, Pass, Trial
from gradvitals.tracking.diagnosis.evidence import MissingData

_LIBRARIES = ("transformers", "torchvision", "torchaudio", "timm", "diffusers", "peft")


class RecordedSubject:
    """The batch is the data that the record has read. None of the user's code runs again.

    Args:
        loss: The value that the step's own loss had.
        stated: What the loss function returned beside it.
        with_weights: Whether trials differentiate with respect to the weights, and not only the
            predictions. If not, `Pass.gradients` tells only which would have a gradient.
    """

    optimizer_freezes = False

    def __init__(
        self,
        record: Record,
        loss: Tensor,
        graph: Graph,
        modules: Mapping[str, nn.Module],
        parameters: Mapping[str, Tensor],
        stated: Sequence[Op] = (),
        with_weights: bool = False,
    ) -> None:
        assert record.tape is not None
        self._tape, self._loss, self._with_weights = record.tape, float(loss), with_weights
        self._compiled = record.has_compiled_parts
        self._tape.drop_idle_calls(graph)
        self._batch = _batch_of(graph, record.tape)
        self.inputs = {name: on_host(self._tape.inputs[op]) for op, name in self._batch.items()}
        lengths = {op.shape[0] for op in self._batch if op.shape}
        self.reading = Reading(graph, self._tape, stated, lengths)
        self.idle = [Site("idle", n, "") for n in self.reading.called if is_idle(n, modules)]
        self.modules = {name: type(module).__name__ for name, module in modules.items()}
        self.from_library = any(
            type(module).__module__.partition(".")[0] in _LIBRARIES for module in modules.values()
        )
        self.parameters = {
            name: Parameter(tuple(p.shape), some_values(p.detach()), p.requires_grad, None)
            for name, p in parameters.items()
            if BACKEND.is_counted(p) and p.numel()
        }
        # On a GPU, float32 products may be computed with the ten bits of TF32.
        on_cpu = all(x.is_cpu for x in self._tape.inputs.values())
        dtypes = self._tape.dtypes | (set() if on_cpu else {torch.float16})
        self.precision = max(
            (torch.finfo(t).eps for t in dtypes if t.is_floating_point), default=0.0
        )
        # Small gradients vanish in float16, which is why it is trained with a scaled loss.
        halved = with_weights and torch.float16 in self._tape.dtypes
        self.scale = max(1, 2560 / max(abs(self._loss), 10)) if halved else 1

    @functools.cached_property
    def obstacle(self) -> str:
        """Why a replay is not the user's own pass, or "" if it is."""
        if self._tape.obstacle:
            return self._tape.obstacle
        try:
            loss = self._replay(Trial()).loss
        except Exception as error:
            if is_ours(error):
                raise
            return f"its replay fails ({first_line(error)})"
        # Compiled code rounds in its own way, and draws other random numbers.
        tolerance = math.inf if self._compiled else max(1e-5, self.precision) * abs(loss)
        same = np.isclose(loss, self._loss, 0, tolerance, equal_nan=True)
        return "" if same else "its replay gives another loss, so a part of it was not seen"

    def run(self, trial: Trial) -> Pass:
        if self.obstacle:
            raise Obstacle(f"the step cannot be replayed: {self.obstacle}")
        if trial.mode == "eval":
            raise MissingData("a training step does not show what eval mode does")
        if any(x.shape != self.inputs[name].shape for name, x in trial.inputs.items()):
            raise MissingData("a step cannot be replayed on other shapes")
        try:
            found = self._replay(trial)
        except Diverged as read:
            raise MissingData(f"the model's code depends on a changed value, by {read}") from None
        found.sites, found.names = [*found.sites, *self.idle], self._batch
        return found

    def origin(self) -> Origin | None:
        return None

    def fit(self) -> Generator[float, None, None]:
        raise MissingData("a recorded step cannot be trained on")

    def _replay(self, trial: Trial) -> Pass:
        reading, written = self.reading, self._tape.written()
        weights: dict[str, Tensor] = {}

        def input_for(op: Op) -> Tensor:
            x = real = self._tape.inputs[op]
            if (name := self._batch.get(op, "")) in trial.inputs:
                x = torch.as_tensor(trial.inputs[name].copy()).to(real)
            elif op.kind == "weight" and op.name in trial.shaken:
                x = real.detach() + 0.05 * noise_like(real, op.name)
            x = stand_in(op, x, op in written, real.requires_grad)
            if op.kind == "weight" and op.name:
                weights[op.name] = x
            return x

        def call(step: Step, args: Any, kwargs: Any) -> Any:
            if trial.mode == "steady" and step.results:
                args, kwargs = without_dropout(step.results[0], args, kwargs)
            result, edit = as_user(step.function, *args, **kwargs), edits.get(step.position)
            return result if edit is None else edit(step.function, args, kwargs, result)

        edits = reading.edits(trial, couplings := list[Tensor]())
        with contextlib.ExitStack() as restore, contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(warnings_ignored())
            restore.enter_context(self._tape.drawing(trial.seed))
            stack.enter_context(Sandbox(restore))
            saves = trial.gradients and (self._with_weights or reading.predictions or False)
            made = self._tape.replay(input_for, reading.wanted(trial), call, saves)
            found, ends = reading.observe(trial, stack.enter_context(contextlib.closing(made)))
            found.couplings = couplings
            if trial.gradients:
                found.gradients = self._gradients(ends, weights)
        return found

    def _gradients(self, ends: list[Tensor], weights: Mapping[str, Tensor]) -> dict[str, Any]:
        trainable = [name for name, p in self.parameters.items() if p.trainable]
        loss, *predictions = ends
        if self._with_weights:
            return gradients_of(loss, self.scale, {name: weights.get(name) for name in trainable})
        if self.reading.predictions in self.reading.graph.live:
            as_user(torch.autograd.grad, loss, predictions, allow_unused=True)
        fed = {op.name for op in self.reading.graph.live if op.kind == "weight"}
        return {name: np.ones(1) if name in fed else None for name in trainable}


def gradients_of(
    loss: Tensor, scale: float, weights: Mapping[str, Tensor | None]
) -> dict[str, Tensor | None]:
    if loss.requires_grad:
        # Reentrant checkpoints allow only a plain `backward`.
        with torch.enable_grad():
            as_user((loss * scale).backward)
    grads = {name: None if p is None else p.grad for name, p in weights.items()}
    return {
        name: None if g is None else g.to_dense() if scale == 1 else g.to_dense().float() / scale
        for name, g in grads.items()
    }


def _batch_of(graph: Graph, tape: Tape) -> dict[Op, str]:
    """The model's arguments, and the other data of the loss, each under a name of its own."""
    found: dict[Op, str] = {}
    used, inputs = graph.used, tape.inputs
    # A later call may leave out what it was given, as the last state of a recurrence.
    calls = collections.Counter(op.name for op in inputs)
    others = {op for op in inputs.keys() - used if calls[op.name] > 1}
    for op, x in inputs.items():
        is_plain = x.layout is torch.strided and not x.is_complex() and op.size and op not in others
        if op.kind == "data" and is_plain and (op.name or (op in used and op.shape)):
            name = op.name or "target"
            found[op] = f"{name}-{len(found)}" if name in found.values() else name
    return found
