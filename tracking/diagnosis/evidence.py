"""The input of the rules: a subsample of a run, cached after the first read."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.core.names import is_bias
from gradvitals.core.schema import KINDS, PARAMETER_KINDS
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.controls import Controls
from gradvitals.tracking.diagnosis.finding import Finding, Severity
from gradvitals.tracking.diagnosis.layers import Layers
from gradvitals.tracking.diagnosis.objective import Objective, objective_of, with_factor
from gradvitals.tracking.diagnosis.optimizers import Group, groups_of
from gradvitals.tracking.diagnosis.progress import Progress
from gradvitals.tracking.diagnosis.samples import Samples, stacks_of
from gradvitals.tracking.diagnosis.scales import (
    CLEAR,
    LITTLE,
    MUCH,
    NEAR,
    RECENT,
    SETTLED,
    SHORT,
    TREND,
)
from gradvitals.tracking.records import FACT
from gradvitals.tracking.run import EMPTY, Run, Series

_FEW_ROWS = 8  # a smaller batch's statistics are mostly noise
_SCALES_APART = 0.03  # a normalisation begins with equal scales, to which GANs often add 2%
_MOST_SAMPLES = 64
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "dev", "test"}
_IGNORED_WORDS = {"train", "training", "step", "batch", "epoch", "total", "mean", "avg", "metrics"}
_LOSSES = ("loss", "losses", "nll", "ce", "xent", "mse")


class MissingData(Exception):
    """Raise it in a rule that lacks its data. The rule is reported as not checked, at "info".

    `what` says what is missing and `advice` how to record it, as in `MissingData("the run has no
    reward", "Log it as reward.")`.
    """

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self.what, self.advice = what, advice


class NotApplicable(Exception):
    """Raise it in a rule that has nothing to check, which is then left out of the verdict."""


class Evidence:
    """The argument of a rule: cached access to a run's series and samples.

    Steps with a non-finite gradient are left out, and so is everything after a NaN that the run
    never recovers from. `evidence.run` is the unfiltered `Run`. See `diagnose` for an example.
    """

    def __init__(self, run: Run, stated: Mapping[str, bool] | None = None) -> None:
        self.run = run
        self._whole: Evidence | None = None
        self.stated = {**run.model.get("assumed", {}), **(stated or {})}
        """What the user has said to `assume`."""
        self._span = -math.inf, math.inf
        self.is_last = True
        """Whether no later phase follows."""
        steps = run.steps()
        self.last_step = int(steps.max(initial=0))
        self.length = int(steps[-1] - steps[0] + 1) if len(steps) else 0
        self.scalar_keys = run.scalar_keys()
        self._facts = [event for event in run.events() if event.kind in ("wiring", FACT)]
        self._series: dict[str, Series] = {}
        self._samples: dict[str, Samples] = {}

    def part(self, first: int, end: int, is_first: bool) -> "Evidence":
        """That of one phase. The first inherits the events of a search for the rate before it."""
        found = Evidence(self.run.between(first, end, with_earlier_events=is_first), self.stated)
        found._whole = self.whole
        found._span, found.is_last = (first, end), end > self.last_step
        return found

    @property
    def whole(self) -> "Evidence":
        """With its other phases."""
        return self._whole or self

    def covers(self, step: int) -> bool:
        return self._span[0] <= step < self._span[1]

    def observed(self, name: str) -> list[tuple[int, Any]]:
        """The steps at which a fact of the program was recorded, each with its value."""
        return [(event.step, event.data[name]) for event in self._facts if event.data.get(name)]

    def after_training(self, name: str) -> list[Any]:
        """The values of a fact since the last step. A resumed run has had earlier ends."""
        return [value for step, value in self.observed(name) if step >= self.last_step]

    def advice(self, torch: str, *, jax: str | None = None, script: str | None = None) -> str:
        """The advice that suits the run: `script` under `gradvitals run`, then its framework's."""
        model = self.run.model
        if script is not None and model.get("command") == "run":
            return script
        return jax if jax is not None and model.get("framework") == "jax" else torch

    def raw(self, key: str | None) -> Series:
        """A whole series with its NaNs, which is empty if the run lacks it."""
        if key is None or (key not in self._series and key not in self.run):
            return EMPTY
        if key not in self._series:
            self._series[key] = self.run.series(key)
        return self._series[key]

    def series(self, key: str | None) -> Series:
        """The finite values of a series, which is empty if the run lacks it."""
        steps, values = self.raw(key)
        keep = np.isfinite(values) & (steps < self.broken_at)
        return Series(steps[keep], values[keep])

    def samples(self, kind: str) -> Samples:
        """At most 64 samples of a kind: the first 16, and the rest spread evenly to the end."""
        if kind not in self._samples:
            steps = self.run.steps(kind)
            norms, skips = self.raw("grad/norm"), self.raw("skipped")
            invalid = np.append(norms.steps[~np.isfinite(norms.values)], skips.steps[skips[1] > 0])
            # Extra samples taken on an alarm have no activations. Prefer steps that all kinds
            # share.
            steps = steps[(steps < self.broken_at) & ~np.isin(steps, invalid)]
            if len(steps) > _MOST_SAMPLES and kind != "activation" and self.samples("activation"):
                shared = steps[np.isin(steps, self.samples("activation").steps)]
                steps = shared if len(shared) > _MOST_SAMPLES * 0.75 else steps
            steps = steps[trends.subsample(len(steps), _MOST_SAMPLES)]
            self._samples[kind] = Samples(self.run, kind, steps)
        return self._samples[kind]

    def need(self, *kinds: str) -> Samples:
        """The samples of the first of these kinds that has any, or else raise `MissingData`."""
        for kind in kinds:
            if samples := self.samples(kind):
                return samples
        what = " or ".join(KINDS[k].title.lower() if k in KINDS else repr(k) for k in kinds)
        if set(kinds) & set(self.run.kinds):
            raise MissingData("no sampled step had a finite gradient", "Mend the NaN first.")
        raise MissingData(f"the run has no {what}", f"Record the {what}.")

    def need_loss(self, falling: bool = False) -> Series:
        """The training loss, or else raise `MissingData`. With `falling`, one that should fall."""
        if falling and self.objective.moving:
            raise MissingData(f"this loss need not fall, since {self.objective.moving}")
        if not len((loss := self.series(self.loss_key)).steps):
            advice = self.advice('Call monitor.log({"loss": loss}).', script="")
            raise MissingData("the run has no finite loss", advice)
        return loss

    @cached_property
    def broken_at(self) -> float:
        """The step from which the loss or the gradient was never finite again, or inf."""
        ends = [math.inf]
        for steps, values in (self.raw("grad/norm"), self.raw(self.loss_key)):
            if len(values) and not np.isfinite(values[-1]):
                finite = np.flatnonzero(np.isfinite(values))
                ends.append(steps[finite[-1] + 1 if len(finite) else 0])
        return min(ends)

    @cached_property
    def loss_key(self) -> str | None:
        """The key of the training loss, such as `loss`, `train/loss` or `train_loss_step`."""
        return next(iter(self.loss_keys(held_out=False)), None)

    @cached_property
    def validation_key(self) -> str | None:
        """The key of the held-out loss, such as `val_loss`, `eval/loss` or `Loss/test`."""
        return next(iter(self.loss_keys(held_out=True)), None)

    def loss_keys(self, held_out: bool) -> list[str]:
        """The keys that name a training or a held-out loss, the likeliest first."""
        choices = []
        for key in self.scalar_keys:
            words = set(re.findall(r"[a-z]+|[0-9]+", key.lower()))
            rest = words - _HELD_OUT - _IGNORED_WORDS
            named = [i for i, word in enumerate(_LOSSES) if word in rest]
            if named and len(rest) == 1 and bool(words & _HELD_OUT) == held_out:
                choices.append((named[0], "test" in words, "epoch" in words, len(words), key))
        return [choice[-1] for choice in sorted(choices)]

    @cached_property
    def rate_key(self) -> str | None:
        names = ("lr/0", "lr", "learning_rate", "train/lr", "train/learning_rate")
        return next((key for key in names if key in self.scalar_keys), None)

    @cached_property
    def rate(self) -> Series:
        """The learning rate of the first group."""
        return self.series(self.rate_key)

    @cached_property
    def controls(self) -> Controls:
        return Controls([item for item in self.observed("control") if self.covers(item[0])])

    @cached_property
    def warming_up(self) -> bool:
        """Whether the learning rate (or, if not recorded, the update norm) is still rising."""
        rates = self.rate.values
        if len(rates):
            return len(rates) < 2 or bool(rates[-1] > (1 + MUCH) * rates[: len(rates) // 2].max())
        sizes = self.series("update/norm").values
        return len(sizes) < TREND or bool(
            sizes[-2:].min() > (1 + MUCH) * sizes[: len(sizes) // 2].max()
        )

    @cached_property
    def few_rows(self) -> bool:
        """Whether batches are so small that one step's statistics are mostly noise."""
        return bool(trends.nanmedian(self.series("batch/size").values) < _FEW_ROWS)

    @cached_property
    def layers(self) -> Layers:
        run = self.run
        arrays = dict.fromkeys(name for kind in PARAMETER_KINDS for name in run.names(kind))
        stacks = {w: s for kind in PARAMETER_KINDS for w, s in stacks_of(run, kind).items()}
        stacked_outputs = stacks_of(run, "activation")
        return Layers(
            run.model,
            [name for name in arrays if name not in stacks and name not in self.discarded],
            [name for name in run.names("activation") if name not in stacked_outputs],
            stacks,
        )

    @cached_property
    def discarded(self) -> list[str]:
        """The arrays that an optimizer holds, but that are not in the model and get no gradient."""
        grads = self.samples("grad")
        strays = [n for n in self.run.names("param") if re.fullmatch(r"optimizer(\.\d+){2}", n)]
        fed = trends.nanmax(grads.of("abs_max", strays)[grads.late]) > 0
        return [name for name, used in zip(strays, fed, strict=True) if not used]

    @cached_property
    def groups(self) -> list[Group]:
        """The optimizers' parameter groups, if the run describes them."""
        return groups_of(self.run.model, self.layers, lambda key: self.series(key).values)

    @cached_property
    def objective(self) -> Objective:
        """What kind of loss the run has."""
        loss = self.series(self.loss_key)
        found = objective_of(self.run.model, self.scalar_keys, self.layers, loss, self.samples)
        if not self.few_rows:
            found = with_factor(found, self.run.model, loss, self.observed("loss_function_gave"))
        if (moving := self.stated.get("moving_targets")) is None:
            return found
        return found._replace(moving="its targets are assumed to move" * moving)

    @cached_property
    def progress(self) -> Progress:
        """How the loss has gone. A loss that need not fall counts as no loss."""
        loss = self.series(None if self.objective.moving else self.loss_key)
        outputs = self.samples("activation")
        spread, size = (outputs.of(f, [self.layers.output])[:, 0] for f in ("spread", "rms"))
        return Progress(loss, self.objective, spread, size, self.few_rows, self.controls)

    @cached_property
    def has_learnt(self) -> bool:
        """Whether a control and a falling loss show it, and the targets were not seen to move."""
        return not self.run.model.get("targets_move") and self.controls.uses_input and self.falls

    @cached_property
    def falls(self) -> bool:
        """Whether the loss is clearly lower in the last quarter than in the first."""
        first, *_, last = np.array_split(self.series(self.loss_key).values, 4)
        change = trends.change(first, last)
        return change.clear and change.fall > 0

    @cached_property
    def restored(self) -> int | None:
        """The evaluated step whose weights the script went back to after training, if it did."""
        steps = {fact["step"] for fact in self.after_training("restored")}
        tested = [places[-1]["step"] for places in self.after_training("last_weights")]
        steps = steps or {step for step in tested if step is not None and step < self.last_step}
        return steps.pop() if len(steps) == 1 else None

    @cached_property
    def held_out(self) -> tuple[int, float]:
        """The step and the loss of the last evaluation, or of that of the `restored` weights."""
        steps, held = self.series(self.validation_key)
        pairs = list(zip(steps.tolist(), held.tolist(), strict=True))
        return [(0, math.nan), *pairs[-1:], *(x for x in pairs if x[0] == self.restored)][-1]

    def has_gap(self, held: float, step: float = math.inf) -> bool:
        """Whether a held-out loss is clearly above the training loss before that step."""
        steps, loss = self.series(self.loss_key)
        usual = trends.nanmedian(loss[steps <= step][-RECENT:])
        # Near zero a loss can double without harm.
        return bool(held - usual > max(abs(usual) / 2, NEAR * np.fmax(self.progress.scale, 0)))

    @property
    def is_accurate(self) -> bool:
        """Whether a high validation loss comes from a few sure mistakes."""
        return bool((self.series("val_accuracy").values[-1:] > 1 - LITTLE).any())

    @cached_property
    def learnt(self) -> str:
        """What the losses have come to, in a sentence."""
        (steps, loss), (evaluated, held) = self.series(self.loss_key), self.held_out
        if not len(loss):
            return ""
        last = trends.nanmedian(loss[-max(min(len(loss) // SHORT, SETTLED), 1) :])
        if not math.isfinite(final := self.raw(self.loss_key).values[-1]):
            return f"The loss went from {loss[0]:.3g} to {final}."
        text = f"The loss went from {loss[0]:.3g} to about {last:.3g}"
        if not math.isnan(held):
            is_old = steps[-1] - evaluated > LITTLE * len(loss)
            when = f"of step {evaluated:,} was" if is_old else "is"
            text += f", and the validation loss {when} {held:.3g}"
        control = self.controls.last
        if control is not None and control.loss > 0 and math.isfinite(control.shuffled):
            # The control replays one micro-batch, whose loss is on another scale than the step's.
            text += f". Shuffling the targets of step {control.step:,} multiplied its loss by "
            text += f"{control.shuffled / control.loss:.3g}"
        return f"{text}."

    @cached_property
    def pretrained(self) -> bool:
        """Whether the weights were trained before the run, even if the head is new."""
        if "pretrained" in self.stated:
            return bool(self.stated["pretrained"])
        layers = self.layers
        norms = [owned for layer, owned in layers.arrays.items() if layers.normalises(layer)]
        scales = [name for owned in norms for name in owned if not is_bias(name)]
        mean, std = (self.samples("param").of(figure, scales)[:1] for figure in ("mean", "std"))
        trained = (std > _SCALES_APART * mean) & (std < CLEAR * mean)
        return bool(self.progress.began_trained or 2 * trained.sum() > len(scales))

    def about_loss(
        self,
        kind: str,
        step: int,
        message: str,
        advice: str,
        figures: Mapping[str, float],
        severity: Severity = "warning",
    ) -> Finding:
        """A finding that blames no layer, and is shown by the validation and the training loss."""
        keys = tuple(filter(None, [self.validation_key, self.loss_key]))
        return Finding(kind, (), step, severity, message, advice, figures, keys=keys)

    def input_size(self, layers: list[str], at: Array = None) -> Array:
        """An estimate of the RMS of each layer's input, at each sample of the gradients.

        A weight's gradient is the bias's gradient times the input, so their ratio estimates an
        input that was not recorded.
        """
        grads, known = self.samples("grad"), self.layers
        weights = grads.of("rms", [known.weight.get(layer, "") for layer in layers], at)
        return weights / grads.of("rms", [known.bias.get(layer, "") for layer in layers], at)
