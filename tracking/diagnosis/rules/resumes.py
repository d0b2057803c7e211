"""Rules for a run that was resumed: what its checkpoint did not bring back."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.core.errors import joined
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.scales import MUCH
from gradvitals.tracking.records import Event
from gradvitals.tracking.resuming import starting_state, values_at
from gradvitals.tracking.run import EMPTY, Run, Series
from gradvitals.tracking.settings import differences, hyperparameters

_IN_A_ROW = 5
"""So many steps show that a stream is drawn from, or that a sequence has begun again."""
_AROUND = 10
"""The steps on each side of a resume whose losses are quoted."""
_PARTS = {
    "moments": ("the optimizer's moments", "optimizer.state_dict()", "opt_state"),
    "count": ("the optimizer's step count", "optimizer.state_dict()", "opt_state"),
    "schedule": ("the schedule", "the scheduler's state", "the step number"),
    "loss_scale": ("the loss scale", "scaler.state_dict()", "the loss scale"),
    "buffers": ("the model's buffers", "all of model.state_dict()", "batch_stats and its like"),
}
"""Each part's name, and what has to be saved in PyTorch and in JAX."""


class _Resume:
    """One `resumed` event, with what came before it and after it."""

    def __init__(self, evidence: Evidence, event: Event) -> None:
        self.run: Run = evidence.whole.run
        self.step, self.had = event.step, event.data["had"]
        self.expected: Mapping[str, float] = event.data["expected"]
        self.first = int(self.run.steps()[0])
        self._loss_key = evidence.loss_key

    @cached_property
    def digests(self) -> dict[str, Series]:
        return self.run.digests()

    def sides(self, key: str | None) -> tuple[Array, Array]:
        """The values of a digest or a series before the checkpoint, and since the resume."""
        steps, values = self.digests.get(key or "") or (
            self.run.series(key) if key and key in self.run else EMPTY
        )
        return values[steps < self.had], values[steps >= self.step]

    def lost(self) -> list[str]:
        """The `_PARTS` that have not come back."""
        now, initial = (starting_state(values_at(self.digests, s)) for s in (self.step, self.first))
        both = now.keys() & self.expected.keys()
        differs = {part: now[part] != self.expected[part] for part in both}
        found = {
            "moments": differs.get("moments"),
            "count": differs.get("count"),
            # It steps after the update, so it may be further on than a killed run has recorded.
            "schedule": now["schedule"] < self.expected["schedule"]
            if "schedule" in both
            else self._rate_starts_over(),
            "loss_scale": self._scale_starts_over(),
            # Passes after the update, as in a GAN, may have moved them on before they were saved.
            "buffers": differs.get("buffers") and now["buffers"] == initial.get("buffers"),
        }
        return [part for part, is_lost in found.items() if is_lost]

    def restarted_streams(self) -> list[str]:
        """The random streams that every step draws from, and that do not go on as they would."""
        found = []
        for key in (key for key in self.digests if key.startswith("random/")):
            before, after = self.sides(key)
            if len(set(before[-_IN_A_ROW:])) == _IN_A_ROW and len(after):
                goes_on = self.expected.get(key)
                if after[0] in before if goes_on is None else after[0] != goes_on:
                    found.append(key.removeprefix("random/"))
        return found

    def repeated_step(self) -> int | None:
        """The earlier step whose batches come again, unless epochs of a fixed order explain it."""
        before, after = self.sides("batch")
        count = min(len(before), len(after), _IN_A_ROW)
        if count < 2 or after[0] == self.expected.get("batch"):
            return None
        starts = np.flatnonzero(before[: len(before) - count + 1] == after[0]).tolist()
        places = [i for i in starts if (before[i : i + count] == after[:count]).all()]
        if not places or any(i and before[i - 1] == before[-1] for i in places):
            return None
        if places == [0] and "batch" not in self.expected and self._ends_an_epoch(before, after):
            return None
        return int(self.digests["batch"].steps[places[0]])

    def on_purpose(self) -> str:
        """What shows that a new training was meant, and not more of the old one."""
        old, new = (hyperparameters(self.run, step) for step in (self.had - 1, self.step))
        if changed := differences(old, new):
            return f"{next(iter(changed))} has been changed"
        before, after = self.sides("lr/0")
        recent = np.append(before[-_IN_A_ROW:], before[:1])
        if len(before) and len(after) and np.ptp(recent) == 0 and after[0] != before[0]:
            return "the learning rate has been changed"
        before, after = self.sides(self._loss_key)
        if len(before) > _AROUND and len(after) and trends.leaps(before, after[0]):
            return "the loss is that of another task"
        return ""

    def jump(self) -> dict[str, float]:
        """The usual loss before and the highest after, if that is well above any of late."""
        before, after = self.sides(self._loss_key)
        before, after = before[-_AROUND * 3 :], after[:_AROUND]
        if not (len(before) and (after > before.max() + MUCH * abs(before.max())).any()):
            return {}
        return {"before": trends.nanmedian(before), "after": np.nanmax(after)}

    def _rate_starts_over(self) -> bool:
        """For a schedule that is a function of the step. One that cycles may do so by itself."""
        before, after = self.sides("lr/0")
        count = min(len(before), len(after), _IN_A_ROW)
        if not count or (after[:count] != before[:count]).any() or before[-1] == before[0]:
            return False
        cycles = ((before[1:] == before[0]) & (before[:-1] != before[0])).any()
        return bool(after[0] != self.expected["lr/0"] if "lr/0" in self.expected else not cycles)

    def _scale_starts_over(self) -> bool:
        before, after = self.sides("loss_scale")
        if not (len(before) and len(after)) or after[0] != before[0]:
            return False
        if "loss_scale" in self.expected:
            return bool(after[0] != self.expected["loss_scale"])
        skipped, steady = self.sides("skipped")[0], np.argmax(before[::-1] != before[-1])
        interval = self._setting("loss scale interval")
        if after[0] < before[-1]:
            return not skipped[-1:].any()
        return bool(after[0] > before[-1] and steady != interval)

    def _ends_an_epoch(self, before: Array, after: Array) -> bool:
        length, sizes = len(before), self.sides("batch/size")[0]
        return bool(
            (after[length : length + 1] == after[0]).any()
            or (sizes[-1:] < sizes[:1]).any()
            or any(event.step == self.had - 1 for event in self.run.events("epoch"))
            or length in (self._setting("batches in a loader") or ())
        )

    def _setting(self, name: str) -> Any:
        found = (e.data.get(name) for e in self.run.events("settings") if e.step == self.step)
        return next(found, None)


def _resumes(evidence: Evidence) -> list[_Resume]:
    events = evidence.run.events("resumed")
    return [_Resume(evidence, event) for event in events if evidence.covers(event.step)]


def lost_state(evidence: Evidence) -> Iterator[Finding]:
    """The findings of the kind `state_lost` that come of resuming."""
    for resume in _resumes(evidence):
        lost, reason, jump = resume.lost(), resume.on_purpose(), resume.jump()
        if lost:
            names, torch, jax = (joined([_PARTS[part][i] for part in lost]) for i in range(3))
            remark = f" That may be meant, since {reason}." if reason else ""
            if jump and not reason:
                remark = f" The loss went from about {jump['before']:.3g} to {jump['after']:.3g}."
        elif streams := resume.restarted_streams():
            names = f"the random state of {joined(streams)}"
            torch, jax = "the random state, such as torch.get_rng_state(),", "the key"
            reason = remark = " That does little harm, but it will not equal an uninterrupted run."
        else:
            continue
        advice = "Save {} with the weights, and restore it before the first step."
        yield Finding(
            "state_lost",
            (),
            resume.step,
            "info" if reason else "warning",
            f"The run resumed from the weights of step {resume.had:,}, without {names}.{remark}",
            evidence.advice(advice.format(torch), jax=advice.format(jax)),
            jump,
            keys=tuple(filter(None, [evidence.loss_key, "lr/0" * ("schedule" in lost)])),
        )


def data_repeated(evidence: Evidence) -> Iterator[Finding]:
    """After a resume, the batches are those of earlier steps again."""
    if not (resumes := _resumes(evidence)):
        raise NotApplicable
    for resume in resumes:
        if (like := resume.repeated_step()) is not None:
            reason = resume.on_purpose()
            yield Finding(
                "data_repeated",
                (),
                resume.step,
                "info" if reason else "warning",
                f"Since the run was resumed, its batches are those from step {like:,} again, in "
                "the same order. The model sees them twice, in place of the data that were due.",
                "Save the sampler's position and random state with the checkpoint, or seed the "
                "order of the data from the step or the epoch.",
                {"repeats_step": like},
                keys=tuple(filter(None, [evidence.loss_key])),
            )
