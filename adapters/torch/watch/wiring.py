"""Record how a training step is wired: its loss, its targets, its mode and its batches.

The facts go into `wiring` events, which `diagnosis/rules/wiring.py` judges. Reading them is
slow, so only the first few sampled steps are inspected, and a few later ones controlled.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.layers import active_layers
from gradvitals.adapters.torch.naming import named_modules
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.tensors import tensors_with_path
from gradvitals.adapters.torch.watch.inspection import Evaluation, Inspection
from gradvitals.adapters.torch.watch.models import Models
from gradvitals.adapters.torch.watch.order import Order
from gradvitals.tracking.batches import Batches, is_dense
from gradvitals.tracking.loop.failsafe import Failsafe
from gradvitals.tracking.loop.targets import MovingTargets
from gradvitals.tracking.records import MODEL

_INSPECTED = 2
"""How many sampled steps are inspected, and how often a wrong mode is recorded."""
_EVALUATION_GAP = 5
"""Passes without gradients that come more often than this compute targets, and do not evaluate."""


class Wiring:
    """Follows the first steps of the watched models.

    Args:
        note: Adds an event, by its kind and data, to the step that is under way.
        parameters: Gives the watched parameters by name.
        check: Whether to run the experiments on the first batch.
        inspects: False on ranks that do not write.
        sharded: Whether the graph holds gathered copies of the parameters.
    """

    def __init__(
        self,
        models: Models,
        failsafe: Failsafe,
        note: Callable[[str, dict[str, Any]], None],
        parameters: Callable[[], dict[str, nn.Parameter]],
        *,
        check: bool,
        inspects: bool,
        sharded: bool,
    ) -> None:
        self._models, self._failsafe, self._note = models, failsafe, note
        self._check = check and inspects
        self.inspection = Inspection(models, failsafe, note, parameters, self._check, sharded)
        self.inspection.left_to_inspect = _INSPECTED * inspects
        self.order, self._inspects = Order(note), inspects
        self._evaluation: Evaluation | None = None
        self.batches = Batches()
        self._in_eval_mode = self._evaluations = 0
        self._last_without_gradients = 0
        self._moving = MovingTargets(note)

    def restart(self) -> None:
        """A new phase has begun, which may have another loss."""
        self.batches = Batches()
        if self._inspects:
            self.inspection.restart()

    def train(self, prefix: str, call: Call, sampled: bool) -> None:
        """A watched model is called with gradients enabled, on a sampled step or an early one."""
        wanted = self.batches.wants_more or (sampled and self.order.wants_more)
        if wanted and prefix == next(iter(self._models.members)):
            given = tensors_with_path((call.args, call.kwargs), max_depth=3)
            inputs = [x for _, x in given if is_dense(x)]
            if inputs and not _compat.in_functorch_transform():
                if sampled:
                    self.order.forward(inputs)
                if self.batches.wants_more:
                    self._note_batches(self.batches.add(inputs))

    def other_optimizer_stepped(self, step: int) -> None:
        self._moving.add("another model trains in turn with it", step, worth=10)

    def infer(self, model: nn.Module, step: int) -> None:
        """A watched model is called without gradients."""
        if self._check and not model.training and self._evaluation is None:
            self._evaluation = Evaluation(self._failsafe.hook, self._note)
            self._evaluation.open(self._models.named(named_modules))
        if model.training:
            self._moving.add("the model computes its own targets or data", step)
        if model.training and self._evaluations < _INSPECTED:
            last, self._last_without_gradients = self._last_without_gradients, step
            if step - last >= _EVALUATION_GAP and (layers := self._affected_by_mode(True)):
                self._evaluations += 1
                self._note("wiring", {"evaluated_in_train_mode": layers})

    def end_sample(self, step: int, in_eval_mode: bool) -> None:
        """A sampled step has ended, whose last backward pass may have been `in_eval_mode`."""
        if in_eval_mode and self._in_eval_mode < _INSPECTED:
            whole = not any(
                module.training for module in self._models.named(named_modules).values()
            )
            if whole and (layers := self._affected_by_mode(False)):
                self._in_eval_mode += 1
                self._note("wiring", {"trained_in_eval_mode": layers})
        self.order.end_sample()
        self.inspection.end_step(step)

    def finish(self) -> None:
        """The run ends. Judge the batches so far, if they were still being collected."""
        if self.batches.wants_more:
            self._note_batches(self.batches.facts())

    def remove(self) -> None:
        for recording in filter(None, (self.inspection, self._evaluation)):
            recording.close()

    def _note_batches(self, facts: dict[str, Any] | None) -> None:
        if facts is not None:
            self._note("wiring", {"batches": facts})

    def _affected_by_mode(self, training: bool) -> list[str]:
        """The layers in this mode. A wrapper that adds the loss may stay in the other."""
        return [n or MODEL for n in active_layers(self._models.named(named_modules), training)]
