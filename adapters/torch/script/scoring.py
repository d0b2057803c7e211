"""Record what a script does with a model's output in an evaluation, and find its loss there."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.core.graph.forms import Forms, Losses, Value, compares_choice
from gradvitals.core.graph.ops import Op

_MOST_OPS, _MOST_LOGITS = 500, 1 << 22


class Score(NamedTuple):
    mean: Tensor
    line: str
    depth: float | None
    """How much of the training loss it is: -1 if the script took none, and None for an accuracy."""
    terms: int
    """Its weight among the batches, or 0 if that is not known."""


class Scoring(Record):
    """One batch. It closes when nothing is left that could become a loss.

    Args:
        known: The loss of training.
        classifies: Whether that loss is a cross-entropy of the model's output.
        accumulates: Whether a step adds up several, so that what scales one is only its share.
    """

    def __init__(
        self, safely: Callable[..., Any], known: Losses, classifies: bool, accumulates: bool
    ) -> None:
        super().__init__({}, safely, self._follow)
        self.scores: list[Score] = []
        self._known, self._classifies, self._accumulates = known, classifies, accumulates
        self._numbers: dict[int, Tensor] = {}
        self._forms, self._logits = Forms(), dict[Op, Tensor | None]()
        self._depths: dict[Op, float] = {}
        """For each array, how much of the loss has been taken on the way to it."""
        self._alive, self._thread = list[weakref.ref[Tensor]](), threading.get_ident()

    def enter(
        self, name: str | None, call: Call, hidden: bool = False, whole: bool = False
    ) -> None:
        self._numbers = _numbers_of(call.module)
        super().enter(name, call, hidden, whole)

    def result_of(self, call: Call) -> Any:
        """A model that computes its own loss may keep it as an attribute."""
        if Value().form not in self._known:
            return call.output
        kept = _numbers_of(call.module).items()
        return call.output, [x for key, x in kept if key not in self._numbers]

    def _follow(self, op: Op, values: dict[Op, Tensor]) -> None:
        forms, x = self._forms, values[op]
        is_output = op.kind == "other" and not op.name and bool(op.origins)
        is_number = forms.add(op, is_output and op.dtype == "float")
        if op not in forms:
            self.closed |= len(self.ops) > _MOST_OPS
            return
        self._depths[op] = max((self._depths.get(each, -1) for each in op.inputs), default=-1)
        self._alive.append(weakref.ref(x, self._freed))
        # Of the numbers that a model returns, the first is its loss.
        if is_number and (op.name or not self.scores):
            self._take_loss(op, values)
        elif op.options.get("best") and op.kind == "choice" and self._classifies:
            logits = values[given := op.inputs[0]]
            if logits.ndim == 2 and op.axes == (1,):
                is_kept = not forms[given].depth and logits.numel() <= _MOST_LOGITS
                self._logits[op] = logits.detach().clone() if is_kept else None
        if (pair := compares_choice(op)) and pair[0] in self._logits:
            self._score(op, self._logits[pair[0]], values[pair[1]], x)

    def _take_loss(self, op: Op, values: dict[Op, Tensor]) -> None:
        value, x = self._forms[op], values[op]
        # A cross-entropy's sum can be averaged over the targets that it has not ignored.
        is_counted = value.is_vague and op.kind == "loss"
        match = self._known.match(value.averaged() if is_counted else value)
        earlier = self._depths[op]
        self._depths[op] = max(earlier, match.depth if match else -1)
        if match and match.is_exact and match.depth > earlier:
            factor = match.factor * (1 if self._accumulates else match.rest)
            mean = x.detach().float().reshape(()) * factor
            if is_counted:
                mean = mean / values[op.inputs[-1]].ne(op.options["ignored"]).sum()
            self.scores.append(Score(mean, op.source, match.depth, value.terms))

    def _score(self, op: Op, logits: Tensor | None, labels: Tensor, right: Tensor) -> None:
        """The script counts the right predictions. If it takes no loss, this one stands in."""
        if labels.numel() == right.numel():
            self.scores.append(Score(right.float().mean(), op.source, None, right.numel()))
        if logits is not None and labels.numel() == right.numel() == len(logits):
            classes = labels.reshape(-1).to(logits.device, torch.long)
            # An index that is out of range would end the process on a GPU.
            classes = classes.where((classes >= 0) & (classes < logits.shape[1]), -100)
            loss = nn.functional.cross_entropy(logits.float(), classes)
            self.scores.append(Score(loss, op.source, -1, len(logits)))

    def _freed(self, reference: weakref.ref[Tensor]) -> None:
        self._alive = [each for each in self._alive if each is not reference]
        idle = not (self._alive or self.depth or self._in_function)
        if idle and threading.get_ident() == self._thread:
            self.close()


def _numbers_of(module: nn.Module) -> dict[int, Tensor]:
    """Its attributes that are single values, by their ids."""
    return {id(x): x for x in vars(module).values() if type(x) is Tensor and not x.ndim}
