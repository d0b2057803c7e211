"""Signs that a script evaluates other weights than those that it has trained."""

import numpy as np

from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.held_out import (
    NOISE_OF_ACCURACY,
    ends_with_trained_weights,
    last_weights,
    setback,
    skill,
)
from gradvitals.tracking.diagnosis.scales import FEW, LEARNT, LITTLE, MUCH

_GUESS = 0.08  # an untrained classifier may favour a rare class, or a common one
_EVEN = 4  # a model's own fall slows by more, from its first evaluations to its last
_BEHIND = 0.4  # an average over the whole of training has come more than half of the way
_AVERAGE = "A moving average of the weights needs float32, and time to catch up."


def untrained_at_the_end(evidence: Evidence) -> Finding | None:
    """The last evaluation has weights near the first. Or its inputs are like those on which
    earlier ones did well, and it is like a guess, or far worse with weights of its own."""
    *earlier, (step, last) = evidence.observed("eval_inputs") or [(0, {})]
    skilled = any(skill(evidence, scores) > LEARNT for _, scores in earlier)
    as_usual = float(last.get("shift", "nan")) < MUCH
    # An attack, or wrong labels, would be worse than a guess.
    guesses = abs(skill(evidence, last)) < _GUESS and as_usual
    loaded = any(at >= step for at, _ in evidence.observed("load"))
    if ends_with_trained_weights(evidence):
        return None
    if (way := _way_of_last(evidence)) is not None and not lagging(evidence):
        step = evidence.last_step
        message = "The last evaluation has the weights that training began with."
        if way:
            message = (
                f"The weights of the last evaluation have come only {way:.0%} of the way from the "
                "first ones to the trained ones."
            )
    elif skilled and guesses and step >= evidence.last_step - 1:
        message = (
            "The last evaluation is no better than a guess, though earlier ones were, and its "
            "inputs are as usual. So it was given other weights than the trained ones."
        )
    elif (worse := setback(evidence)) and as_usual and (loaded or not last["is_own"]):
        message = f"{worse.capitalize()}. Its inputs are as usual, but it has other weights."
    else:
        return None
    return Finding(
        "weights_not_loaded",
        (),
        step,
        "warning",
        message,
        evidence.advice(
            "Check that the checkpoint is loaded into the model that is evaluated. " + _AVERAGE,
            jax="Check that the checkpoint is found, and use what the restoring function returns: "
            "it does not change its argument. " + _AVERAGE,
        ),
        keys=tuple(filter(None, [evidence.validation_key])),
    )


def _way_of_last(evidence: Evidence) -> float | None:
    """How far the last weights have come, if that is little and no score shows that they do well.

    A sweep of mixtures has further ones. The best weights may be early ones, but were evaluated.
    """
    places = last_weights(evidence)
    ways = [float(x["way"]) for x in places if x["step"] is None and x["way"] is not None]
    if not ways or places[-1]["way"] is None or ways[-1] >= _BEHIND:
        return None
    if any(_BEHIND <= way < 1 - LITTLE for way in ways):
        return None
    if not ways[-1]:
        return 0.0
    # The average of a resumed run is mostly of weights that were trained before.
    has_learnt = evidence.progress.fall > LITTLE or evidence.has_learnt
    if not has_learnt or evidence.whole.run.events("resumed"):
        return None
    for test in evidence.after_training("eval_inputs")[-1:]:
        if "val_loss" in test:
            (steps, held), kept = evidence.series("val_loss"), evidence.progress.kept
            # A model that overfits does no better in validation than an untrained one.
            could_do_well = not (steps < evidence.last_step).any() or kept(held[-1]) > LEARNT
            untrained = could_do_well and kept(float(test["val_loss"])) < MUCH
            return ways[-1] if untrained or setback(evidence) else None
    return ways[-1]


def poor_checkpoint(evidence: Evidence) -> Finding | None:
    """The script ends by loading the weights of an evaluation that later ones have far outdone."""
    (steps, held), loss = evidence.series(evidence.validation_key), evidence.held_out[1]
    if (step := evidence.restored) is None or not (steps > step).any():
        return None
    at, right = evidence.series("val_accuracy")
    as_good = (right[at == step] > right.max(initial=0) - NOISE_OF_ACCURACY).any()
    best = float(held[steps > step].min())
    if as_good or loss - best < LITTLE * evidence.progress.scale + abs(best) / 4:
        return None
    return evidence.about_loss(
        "weights_not_loaded",
        step,
        f"After training, the weights of step {step} were loaded. Their validation loss is "
        f"{loss:.3g}, and a later one is {best:.3g}.",
        "Check whether the best checkpoint is chosen by the highest or by the lowest score: "
        "greater_is_better, mode, or the comparison with the best so far.",
        {"loaded": loss, "best": best},
    )


def lagging(evidence: Evidence) -> Finding | None:
    """The validation loss stays still, or creeps down from an untrained model's at an even pace."""
    (steps, held), progress = evidence.series(evidence.validation_key), evidence.progress
    # A trainer may log its last result again on each step, until it next evaluates.
    if len(steps) < FEW or np.ptp(steps) <= evidence.length / 2 or np.diff(steps).min() <= 1:
        return None
    first, last = progress.kept(held[0]), progress.kept(held[-1])
    falls = -np.diff(held)
    creeps = (
        len(falls) > FEW
        and 0 < falls.max() / _EVEN < falls.min()
        and -LEARNT < first < last < LEARNT
    )
    if not (progress.fall > LEARNT and (creeps or (held[0] > 0 and not falls.any()))):
        return None
    return evidence.about_loss(
        "not_updated",
        steps[0],
        f"The training loss fell to {progress.end:.3g}, while the validation loss went from "
        f"{held[0]:.6g} to {held[-1]:.6g}. So other weights are evaluated than those that train.",
        "If they are a moving average, or have running statistics, give these less of a decay."
        if creeps
        else "Pass the current weights to the evaluation, and not a copy from before training.",
        {"evaluations": len(held)},
    )
