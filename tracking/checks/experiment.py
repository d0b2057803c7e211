"""The passes that several checks share, and what they show about the batch."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradvitals.core import wiring
from gradvitals.core.backend import Array, backend_of
from gradvitals.core.errors import first_line
from gradvitals.core.graph.links import Site, SiteKind
from gradvitals.core.graph.ops import Graph, Op
from gradvitals.tracking.checks.failures import Obstacle, is_ours
from gradvitals.tracking.checks.subject import OwnGradient, Subject, Trial
from gradvitals.tracking.diagnosis.evidence import MissingData

MOST_INPUTS = 12


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has stated. `gradvitals.check` documents the fields."""

    causal: bool | None = None
    batch_axis: int | None = None
    pad_id: int | None = None
    accumulation: int = 1
    pretrained: bool | None = None
    from_training: bool = False
    """Whether the batch was taken from the training itself, so that its size is the real one."""


class Result(NamedTuple):
    """What is kept of a `Pass`, on the host."""

    loss: float
    predictions: Array | None
    """A sketch, with the classes or channels last."""
    classes: int
    """The length of the predictions' last axis."""
    targets: wiring.Targets | None
    slope: Array | None
    """A sketch of the predictions' gradient."""
    lookups: list[Array]
    model_inputs: list[Array] | None
    sites: list[Site]
    couplings: Sequence[Array]
    gradients: dict[str, Array | None]
    """Some values of each, ending with its largest magnitude."""
    outputs: list[tuple[str, Array]]
    graph: Graph | None
    names: Mapping[Op, str]

    def found(self, *kinds: SiteKind) -> list[Site]:
        return [site for site in self.sites if site.kind in kinds]

    @property
    def gradient(self) -> Array:
        """A sample of the whole gradient, as one vector."""
        return np.concatenate([[0.0], *(g[:-1] for g in self.gradients.values() if g is not None)])


class Effect(NamedTuple):
    """What changes when one array of the batch does."""

    loss: bool
    predictions: bool
    model_inputs: bool | None
    lookups: frozenset[int]


class Experiment:
    """The argument of a check."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject, self.options = subject, options
        self.zero_weights = [
            name for name, p in subject.parameters.items() if p.trainable and p.values[-1] < 2e-4
        ]
        """These get noise in every trial, or a zero-initialised layer would hide all before it."""
        series = [x for x in subject.inputs.values() if x.ndim == 3 and x.dtype.kind == "f"]
        self.positions_last = any(follows(x, y, 2) for x in series for y in series)
        """Whether the batch holds series as `(examples, channels, positions)`."""

    def run(self, **changes: Any) -> Result:
        """One pass, with these fields of `Trial`."""
        trial = dataclasses.replace(Trial(shaken=self.zero_weights), **changes)
        try:
            found, targets = self.subject.run(trial), None
        except Exception as error:
            if "given" not in vars(self) or isinstance(error, MissingData) or is_ours(error):
                raise
            if trial.mode != "given":
                what = f"the loss fails in eval mode or on part of the batch ({first_line(error)})"
                raise MissingData(what) from error
            raise Obstacle(f"the loss fails on a changed batch ({first_line(error)})") from error
        x, gradient = found.predictions, found.predictions_gradient
        if x is not None and self._has_channels_first(x.shape):
            x, gradient = (
                a if a is None else backend_of(a).xp.moveaxis(a, 1, -1) for a in (x, gradient)
            )
        if gradient is not None and found.labels is not None:
            targets = wiring.placed_labels(wiring.on_host(found.labels), gradient)
        elif x is not None and gradient is not None and not backend_of(x).is_complex(x):
            targets = wiring.targets_of(x, gradient)
        return Result(
            found.loss,
            None if x is None else wiring.sketch(x),
            x.shape[-1] if x is not None and x.ndim else 0,
            targets,
            None if gradient is None else wiring.sketch(gradient),
            [wiring.on_host(ids) for ids in found.lookups],
            None if found.model_inputs is None else list(map(wiring.sketch, found.model_inputs)),
            list(found.sites),
            found.couplings,
            {n: None if g is None else wiring.some_values(g) for n, g in found.gradients.items()},
            list(found.outputs),
            found.graph,
            found.names,
        )

    def _has_channels_first(self, shape: Sequence[int]) -> bool:
        lengths = {n - i for x in self.subject.inputs.values() for n in x.shape[:2] for i in (0, 1)}
        if len(shape) < 3 or shape[0] not in lengths:
            return False
        labelled = any(x.shape == (shape[0], *shape[2:]) for x in self.subject.inputs.values())
        return (
            self.positions_last
            or (labelled and shape[1] != shape[2])
            or (shape[1] not in lengths and shape[2] in lengths)
        )

    @cached_property
    def given(self) -> Result:
        """The user's own pass, unchanged."""
        return self.run(shaken=(), gradients=True)

    @cached_property
    def base(self) -> Result:
        """The pass that changed ones are compared with."""
        if not np.isfinite(self.given.loss):
            raise MissingData("the loss is not finite", "Mend that first.")
        return self.run(gradients=True) if self.zero_weights else self.given

    def held(self, **changes: Any) -> Result:
        """A pass in which couplings such as batch statistics keep their values from `base`."""
        return self.run(**{"held": self.base.couplings, **changes})

    @cached_property
    def reference(self) -> Result:
        """What `held` passes are compared with."""
        return self.held() if self.base.couplings else self.base

    @cached_property
    def detailed(self) -> Result:
        """`reference` again, with every layer's output."""
        return self.held(outputs=True)

    @cached_property
    def _again(self) -> Result:
        return self.run()

    def moves_loss(self, other: Result) -> bool:
        """Whether a pass has another loss than `base`, by more than `base` differs from itself."""
        return not abs(other.loss - self.base.loss) <= 2 * abs(self._again.loss - self.base.loss)

    @cached_property
    def tolerance(self) -> float:
        """The largest relative change of a prediction that rounding could explain."""
        rounding = min(300 * self.subject.precision, 0.1) if self.base.found("fourier") else 0.0
        return max(1e-5, rounding, 10 * self.require_repeatable())

    def require_repeatable(self) -> float:
        """It gives the largest relative change of a prediction between two equal passes."""
        again = _largest_change(self.base.predictions, self._again.predictions)
        if again > 0.1 or abs(self._again.loss - self.base.loss) > 0.01 * abs(self.base.loss):
            raise Obstacle(
                "two passes with the same random seeds differ",
                "Keep generators and other state out of the loss function.",
            )
        return again

    def require_operations(self) -> None:
        """For a check that has found nothing among the operations that it saw."""
        if unseen := self.given.found("opaque"):
            what = f"inside the {unseen[0].detail}" if unseen[0].detail else "of the loss"
            raise MissingData(f"the operations {what} cannot be seen")

    def require_predictions(self) -> None:
        if self.base.predictions is None or not self.base.predictions.ndim:
            # There the gradient is the main thing to check, which needs none.
            gap = MissingData if isinstance(self.subject, OwnGradient) else Obstacle
            raise gap("no predictions were found", "Return (loss, predictions).")

    @property
    def predictions(self) -> Array:
        self.require_predictions()
        return self.reference.predictions

    @property
    def targets(self) -> wiring.Targets:
        self.require_predictions()
        if self.base.targets is None:
            self.require_operations()
            raise MissingData(
                "the loss is not computed from the predictions",
                "Return (loss, predictions) with the very array that the loss is computed from.",
            )
        return self.base.targets

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """The effect of each array of the batch that can be varied."""
        found = {}
        for name, x in list(self.subject.inputs.items())[:MOST_INPUTS]:
            if np.array_equal(x, changed := wiring.disturbed(x), equal_nan=True):
                continue
            found[name] = effect = self._effect({name: changed})
            if not (effect.loss or effect.predictions) and self._moves_slope({name: changed}):
                found[name] = effect = effect._replace(loss=True)
            # Of segment or position ids, a model may read only which are equal or how far apart.
            if effect.model_inputs and not (effect.loss or effect.predictions or effect.lookups):
                found[name] = self._effect({name: wiring.shuffled(x)})._replace(model_inputs=True)
        return found

    def _moves_slope(self, inputs: Mapping[str, Array]) -> bool:
        """A policy's loss may be 0 for any actions, which then only decide its gradient."""
        other = self.run(inputs=inputs, gradients=True)
        return _largest_change(self.base.slope, other.slope) > self.tolerance

    def _effect(self, inputs: Mapping[str, Array]) -> Effect:
        base, tolerance = self.base, self.tolerance
        try:
            other = self.run(inputs=inputs)
        except MissingData:
            # Code that refuses the changed values, such as unsorted lengths, has read them.
            return Effect(True, True, True, frozenset())
        received = None
        if base.model_inputs is not None:
            received = bool(_differing(base.model_inputs, other.model_inputs or []))
        return Effect(
            self.moves_loss(other),
            _largest_change(base.predictions, other.predictions) > tolerance / 10,
            received,
            _differing(base.lookups, other.lookups),
        )


def follows(x: Array, y: Array, axis: int) -> bool:
    """Whether `y` holds the next values of `x` along an axis."""
    if x.shape != y.shape or x.shape[axis] < 3 or not np.ptp(x, axis=axis).any():
        return False
    return np.array_equal(np.delete(y, -1, axis), np.delete(x, 0, axis))


def _largest_change(before: Array | None, after: Array | None) -> float:
    if before is None or after is None:
        return 0.0
    return float(wiring.change(before, after).max(initial=0)) if before.shape == after.shape else 1


def _differing(before: list[Array], after: list[Array]) -> frozenset[int]:
    return frozenset(
        i
        for i, x in enumerate(before)
        if i >= len(after) or not np.array_equal(x, after[i], equal_nan=True)
    )
