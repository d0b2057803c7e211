"""Why a run in which no rule has found a fault may still not be called healthy."""

import numpy as np

from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.controls import Control
from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.diagnosis.held_out import setback
from gradvitals.tracking.diagnosis.scales import EQUAL, LEARNT, LITTLE, LONG, NEAR, RECENT, SHORT


def doubt(evidence: Evidence) -> str:
    """The end of a sentence, or "" if the model has learnt and does so on held-out data too."""
    progress, control = evidence.progress, evidence.progress.control
    step, held = evidence.held_out
    held *= min(evidence.objective.factor, 1)
    # An evaluation is compared with the training of its own time, which may have been the start.
    gap = evidence.has_gap(held, step) and evidence.has_gap(held)
    if gap and progress.kept(held) < LEARNT and not evidence.is_accurate:
        return (
            f"the validation loss, {held:.3g}, is far above the training loss, {progress.end:.3g}. "
            "Check that both get the same weights, inputs and labels, or else add data"
        )
    if worse := setback(evidence):
        return f"{worse}. Unless it is meant to be harder, check its weights and its data"
    if progress.steps < LONG:
        is_flat = progress.fall <= NEAR and not (evidence.falls or progress.thriving)
        # A loss also falls as the model unlearns its first guesses, or learns the common classes.
        is_blind = any(_is_still_blind(evidence, x) for x in evidence.controls.all[-1:])
        if (is_blind or progress.end > progress.chance) and not (is_flat or progress.fits):
            return "the run is too short to show that the model learns from its inputs"
        return "the run is too short to show a fall of its loss" * is_flat
    if control is not None and _uses_little(evidence, control):
        return (
            "the model has learnt little from its inputs: shuffling the targets of step "
            f"{control.step:,} changed its loss by only {abs(control.rise(control.shuffled)):.1%}"
        )
    if progress.stalled and not evidence.controls.uses_input:
        return f"the loss went only from {progress.first:.3g} to {progress.end:.3g}"
    return ""


def _is_still_blind(evidence: Evidence, control: Control) -> bool:
    """Whether shuffling made no difference, and the loss has hardly fallen since."""
    steps, loss = evidence.series(evidence.loss_key)
    then = trends.nanmedian(loss[np.abs(steps - control.step) <= 1])
    has_stayed = then - evidence.progress.end < LITTLE * abs(then)
    return bool(has_stayed and abs(control.rise(control.shuffled)) < EQUAL)


def _uses_little(evidence: Evidence, control: Control) -> bool:
    """Once a model has begun to use its inputs, a later fall of its loss comes from them too."""
    (steps, loss), rise = evidence.series(evidence.loss_key), control.rise(control.shuffled)
    since = trends.change(loss[np.abs(steps - control.step) <= SHORT], loss[-RECENT:])
    return abs(rise) + max(since.fall, 0) * (rise > NEAR and since.clear) < LITTLE
