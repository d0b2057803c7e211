"""Now and then, replay a step's loss with one thing changed. `diagnosis/controls.py` reads them."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import _compat, isolation
from gradvitals.adapters.torch.check.sandbox import Sandbox
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.adapters.torch.record.tape import Tape, stand_in
from gradvitals.adapters.torch.watch import variations
from gradvitals.adapters.torch.watch.variations import Variation
from gradvitals.core.errors import warnings_ignored
from gradvitals.core.graph.losses import has_latent
from gradvitals.core.graph.ops import Graph, Op
from gradvitals.core.scalars import Scalar
from gradvitals.tracking.batches import is_dense
from gradvitals.tracking.checks.failures import is_ours
from gradvitals.tracking.life.controls import Schedule, rounding
from gradvitals.tracking.loop.failsafe import Failsafe
from gradvitals.tracking.records import FACT


class Controls:
    """Wants the record of a sampled step each time that the run has about doubled in length.

    A control costs three to six forward passes, and waits for the device.
    """

    def __init__(
        self,
        failsafe: Failsafe,
        note: Callable[[str, dict[str, Any]], None],
        parameters: Callable[[], dict[str, nn.Parameter]],
    ) -> None:
        self._failsafe, self._note, self._parameters = failsafe, note, parameters
        self.wants_record = False
        self._schedule, self._is_off, self._scale = Schedule(), False, 1.0
        self._step: tuple[Tape, Graph] | None = None
        self._found: dict[str, float] = {}
        self._first_loss, self._is_traced = 0.0, False
        self._real: Tensor | None = None
        self._gradients: list[tuple[nn.Parameter, Tensor, int]] = []

    def restart(self) -> None:
        self._schedule = Schedule()

    def arm(self, step: int) -> None:
        """A sampled step is about to begin."""
        if not self._is_off and self._schedule.take(step):
            self.wants_record = True

    def take(self, record: Record, graph: Graph, loss: Tensor) -> None:
        if record.tape is not None and loss.numel() == 1:
            self._step, self.wants_record = (record.tape, graph), False
            # Compiled code rounds in its own way, and draws other random numbers.
            self._real = None if record.has_compiled_parts else loss.detach().clone()

    def before_update(self, scale: Scalar | None) -> None:
        """The weights are about to change. The loss has been multiplied by `scale`."""
        self.wants_record = False
        if self._step is None or self._found:
            return
        tape, graph = self._step
        loss = math.nan if tape.obstacle else self._replay()
        real = loss if self._real is None else self._real.item()
        if not math.isclose(loss, real, rel_tol=0.01):
            # Part of the step was not seen, and will not be later. A NaN may pass.
            if math.isfinite(real + loss) and _caches_casts(tape):
                self._note(FACT, {"stale_casts": {"loss": real, "fresh": loss}})
            self._step, self._is_off = None, math.isfinite(real) or bool(tape.obstacle)
            return
        self._first_loss = self._first_loss or abs(loss)
        self._found = {"loss": loss, "latent": has_latent(graph)}
        shuffling = variations.Shuffling(graph)
        shuffled = self._replay(shuffling)
        self._found["shuffled"] = shuffled if shuffling.is_control else math.nan
        if any(op.kind == "batch_norm" for op in graph.live):
            self._found["running"] = self._replay(variations.with_running_statistics)
        if tape.dtypes & variations.NARROW and not self._is_traced:
            self._widen(tape, float(scale or 1))
        grads = [(p, g) for p in self._parameters().values() if (g := p.grad) is not None]
        grads = [(p, g) for p, g in grads if is_dense(g) and not g.is_complex()]
        self._gradients = [(p, g, _compat.version(g)) for p, g in grads]
        self._found["slope"], self._scale = -self._along_gradient(), float(scale or 1)

    def end_step(self) -> None:
        self.wants_record = False
        if self._step is not None and self._found:
            found = self._found | {"after": self._replay()}
            found["slope"] += self._along_gradient()
            losses = found.keys() - {"latent", "slope"}
            self._note(FACT, {"control": found | {key: found[key] / self._scale for key in losses}})
        self._step, self._real, self._found, self._gradients = None, None, {}, []

    def _widen(self, tape: Tape, scale: float) -> None:
        """Redo 16-bit operations in float32, and if that matters, bisect for the one that does."""
        widening, steps = variations.Widening(), [step for step in tape.steps if step.results]

        def loss(count: int) -> float:
            return self._replay(widening.until(count and steps[count - 1].position + 1)) / scale

        if fact := rounding(loss, [step.results[0] for step in steps], self._first_loss / scale):
            self._is_traced = True
            self._note(FACT, {"rounding": fact})

    def _along_gradient(self) -> float:
        """The weights times the gradient, which grows over an update that points uphill."""
        if not self._gradients or any(_compat.version(g) != was for _, g, was in self._gradients):
            return math.nan
        products = [(p.detach().float() * g).sum() for p, g, _ in self._gradients]
        return sum(map(float, products))

    def _replay(self, call: Variation = variations.as_recorded) -> float:
        assert self._step is not None
        tape, graph = self._step
        written = tape.written()

        def input_for(op: Op) -> Tensor:
            return stand_in(op, x := tape.inputs[op], op in written, x.requires_grad)

        self._failsafe.paused = True
        try:
            with contextlib.ExitStack() as restore, warnings_ignored():
                restore.enter_context(tape.drawing(0))
                with Sandbox(restore):
                    ((_, loss),) = tape.replay(input_for, [graph.loss], call)
                return loss.item()
        except Exception as error:
            if is_ours(error):
                raise
            return math.nan
        finally:
            self._failsafe.paused = False


def _caches_casts(tape: Tape) -> bool:
    """Whether autocast is still on at the update, and so keeps its casts of the old weights."""
    devices = {x.device.type for x in tape.inputs.values()}
    return torch.is_autocast_cache_enabled() and bool(isolation.autocast_state(devices))
