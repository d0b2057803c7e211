"""Put the batches that a script evaluates together into `val_loss`, and compare their inputs."""

import collections
import dataclasses
import math
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradvitals.core.backend import Array, backend_of
from gradvitals.core.batches import Features, drift, features_of, levels
from gradvitals.tracking import life
from gradvitals.tracking.batches import is_dense
from gradvitals.tracking.life.weights import Place
from gradvitals.tracking.monitor import Monitor

_TRAINING_BATCHES = 32
_MOST_BATCHES = 256
"""The inputs of an evaluation's later batches are not measured."""
LEAST_GAP = 5
"""A loss that is taken more often than this, in training mode, is a part of training."""
_FEW = 16
"""So few examples between every two steps are those on which an agent acts."""
_MOST_SPLITS = 6
"""More places than this are no splits of the data."""
_SWEEP = 3
"""Inputs of this many different sizes in one evaluation are a test of robustness."""


@dataclasses.dataclass
class _Mean:
    """Of the batches of one split. The total stays on its device."""

    examples: int = 0
    total: Any = 0.0

    @property
    def value(self) -> float:
        return float(self.total) / self.examples

    def add(self, mean: Array, examples: int) -> None:
        self.examples += examples
        self.total = self.total + backend_of(mean).promote(mean) * examples


_Scores: TypeAlias = dict[tuple[bool, float], dict[tuple[Hashable, str], _Mean]]
"""By `is_own` and depth, and then by split and line."""


class Evaluations:
    """An evaluation is all the batches between two training steps.

    A script may evaluate several splits in a row, as nanoGPT does its training and validation
    data. The adapter tells them apart by a `split`, such as `variables.place()`, and of those
    not called "train", the one with the highest loss is taken to be held out. Splits that have
    come before are preferred, since a script may end with a test on corrupted data.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._training = collections.deque[Features](maxlen=_TRAINING_BATCHES)
        self._inputs: dict[Hashable, list[Features]] = {}
        self._losses: _Scores = {}
        self._accuracies: _Scores = {}
        self.in_training_mode: list[str] = []
        """Set it to the layers that were left in training mode for a batch that was scored."""
        self.unset: list[str] = []
        """Set it to the layers that a copy of the model is evaluated with no statistics of."""
        self.weights: list[Place] = []
        """Add the place of each set of weights that is evaluated."""
        self._last_step, self._repeats, self._logged = 0, 0, -1
        self._last_input: weakref.ref[Array] | None = None
        self._times = collections.Counter[Hashable]()
        self._sizes = collections.Counter[Hashable]()
        """For each split, the most values that an example has had."""

    def __bool__(self) -> bool:
        """Whether one is under way."""
        return bool(self._inputs or self._losses or self.weights)

    def is_new(self, split: Hashable) -> bool:
        """Whether no earlier evaluation has had it."""
        return not self._times[split]

    def train_on(self, inputs: Sequence[Array]) -> None:
        """Take the arrays that the model is given on a sampled step."""
        self._training.extend(_features(inputs))

    def evaluate_on(self, split: Hashable, inputs: Sequence[Array]) -> None:
        """Take the same arrays of a batch that is evaluated."""
        first = weakref.ref(inputs[0]) if inputs and is_dense(inputs[0]) else None
        again = first is not None and self._last_input is not None and self._last_input() is first()
        self._last_input, self._repeats = first, self._repeats + again
        size = math.prod(inputs[0].shape[1:]) if first is not None else 0
        self._sizes[split] = max(self._sizes[split], size)
        if len(batches := self._inputs.setdefault(split, [])) < _MOST_BATCHES:
            batches += _features(inputs)

    def add(
        self,
        split: Hashable,
        score: Array,
        examples: int,
        *,
        line: str = "",
        depth: float | None = 0,
        is_own: bool = True,
    ) -> None:
        """Take a batch's mean loss, or the share of its predictions that are right.

        Args:
            line: Where it was computed, since one output may be scored on several splits.
            depth: How much of the training loss it is, or None for such a share. Only the losses
                of the greatest count.
            is_own: False for other weights than those that train, such as their average. Their
                scores count only if there are no others.
        """
        scores = self._accuracies if depth is None else self._losses
        means = scores.setdefault((is_own, depth or 0), {})
        means.setdefault((split, line), _Mean()).add(score, examples)

    def discard(self) -> None:
        """Forget the evaluation that is under way."""
        self._inputs, self._losses, self._accuracies, self.unset = {}, {}, {}, []
        self.weights = []

    def discard_untrained(self, splits: Collection[Hashable]) -> None:
        """Forget the inputs of these splits, and that the first weights were evaluated."""
        self._inputs = {split: x for split, x in self._inputs.items() if split not in splits}
        self.weights = [place for place in self.weights if place.way != 0]

    def finish(self, step: int, is_last: bool = False) -> None:
        """Store the evaluation that came after this step. That waits for the device."""
        inputs, losses, accuracies = self._inputs, self._losses, self._accuracies
        if self.unset:
            life.note(self._monitor, step, unset_statistics=self.unset)
        if is_last and self.weights:
            life.note(self._monitor, step, last_weights=[x._asdict() for x in self.weights[-_FEW:]])
        self.discard()
        split, scalars = next(reversed(inputs), None), {}
        if accuracies:
            split, scalars["val_accuracy"] = self._worst(accuracies[max(accuracies)], -1)
        if losses:
            split, scalars["val_loss"] = self._worst(losses[max(losses)], 1)
        # An attack's backward pass may have parted it from the step's usual evaluation.
        if is_late := self._logged == step and not self._times[split]:
            scalars = {}
        if scalars:
            self._logged = step
            self._monitor.log(scalars, step)
        # Calls on one input, again and again, are samples: dropout is meant to be on.
        if self._repeats > 2 and not self._times["sampled"]:
            self._times["sampled"] = 1
            life.note(self._monitor, step, sampled_repeatedly=True)
        layers, rare = self.in_training_mode, step - self._last_step >= LEAST_GAP
        self.in_training_mode, self._last_step, self._repeats, self._last_input = [], step, 0, None
        sweeps = levels([x for batches in inputs.values() for x in batches]) >= _SWEEP
        scored = [key for scores in (losses, accuracies) for x in scores.values() for key, _ in x]
        for each in dict.fromkeys([split, *list(dict.fromkeys([*inputs, *scored]))[:_MOST_SPLITS]]):
            self._times[each] += 1
            if self._times[each].bit_count() > 1 and not is_last:
                continue
            if layers and rare and each == split:
                life.note(self._monitor, step, evaluated_in_train_mode=layers)
            acts = not (rare or scalars) and sum(x.examples for x in inputs.get(each, ())) < _FEW
            found = None if sweeps or acts else drift(self._training, inputs.get(each, ()))
            fact: dict[str, Any] = {} if found is None else found._asdict()
            for name, scores in (("val_loss", losses), ("val_accuracy", accuracies)):
                for rank in sorted(scores):
                    for mean in (mean for key, mean in scores[rank].items() if key[0] == each):
                        fact |= {name: mean.value, "is_own": rank[0], "examples": mean.examples}
            if fact and not sweeps:
                fact |= {"is_extra": is_late or each != split, "size": self._sizes[each]}
                life.note(self._monitor, step, eval_inputs=fact)

    def _worst(self, means: Mapping[tuple[Hashable, str], _Mean], sign: int) -> tuple[Any, float]:
        """The split with the highest mean times `sign`, or with a NaN, and that mean."""
        means = {key: mean for key, mean in means.items() if self._times[key[0]]} or means
        called_train = {key: getattr(key[0], "marks", ()).count("train") for key in means}
        means = {k: x for k, x in means.items() if called_train[k] == min(called_train.values())}
        values = np.array([mean.value for mean in means.values()])
        worst = int(np.argmax(sign * values))
        pooled = np.average(values, weights=[mean.examples for mean in means.values()])
        return list(means)[worst][0], float(pooled if len(means) > _MOST_SPLITS else values[worst])


def _features(inputs: Sequence[Array]) -> list[Features]:
    """Those of the first input that holds measurements, and not ids or a recurrent state."""
    dense = [x for x in inputs if is_dense(x)]
    beside = (x for x in dense if x.ndim > 1 and x.shape[0] == dense[0].shape[0])
    found = (x for x in beside if backend_of(x).is_counted(x))
    return [features_of(x, backend_of(x)) for x in list(found)[:1]]
