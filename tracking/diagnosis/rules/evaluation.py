"""Rules for a gap between evaluation and training: from the inputs, the statistics or the data."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradvitals.core.names import layer_of
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.held_out import (
    NOISE_OF_ACCURACY,
    ends_with_trained_weights,
    setback,
    skill,
)
from gradvitals.tracking.diagnosis.scales import (
    CLEAR,
    FEW,
    LEARNT,
    LITTLE,
    MUCH,
    NOTABLE,
    SETTLED,
    SEVERAL,
    SHORT,
    TREND,
)

_SMOOTHED = 8  # a running median of fewer evaluations would hide their turn
_STATISTICS = re.compile(r"running_|batch_stats|[./](mean|var)$")
_GROSS = 3.0
"""No augmentation changes the inputs' spread by this factor."""


def eval_inputs_differ(
    evidence: Evidence, *, shift: float = 0.6, ratio: float = 1.6
) -> Finding | None:
    """The model is evaluated on inputs that are prepared otherwise than those of training, or on
    tokens or classes that are numbered otherwise."""
    renumbered = _numbered_differently(evidence) or _test_is_guessed(evidence)
    compared = [(step, x) for step, x in evidence.observed("eval_inputs") if "shift" in x]
    if not (compared or renumbered):
        raise NotApplicable
    if refitted := _refitted(evidence, compared):
        return refitted
    found = []
    for step, inputs in compared:
        moved, spread = float(inputs["shift"]), float(inputs["ratio"])
        # A single example has no spread.
        factor = max(spread, 1 / spread) if 0 < spread < np.inf else 1.0
        if shift < moved < np.inf or factor > ratio:
            held = float(inputs.get("val_loss", "nan"))
            unknown = np.isnan(held) and (factor > _GROSS or skill(evidence, inputs) < LEARNT)
            # Another order leaves the spread as it is. Other classes, such as anomalies, do not.
            other_data = _alike(inputs) and NOTABLE < factor < _GROSS
            harmed = (evidence.has_gap(held, step) or unknown) and not other_data
            # Beside a split that is fine, another may be corrupted or anomalous on purpose.
            scored = "val_loss" in inputs or "val_accuracy" in inputs
            # An agent acts on its latest states, and trains on older ones.
            if evidence.objective.moving and not scored:
                continue
            if not inputs.get("is_extra") or (scored and (factor > _GROSS or _alike(inputs))):
                found.append((harmed, step, inputs, factor))
    if not found or (renumbered and not any(harmed for harmed, *_ in found)):
        return renumbered
    harmed, step, inputs, factor = max(found, key=lambda item: item[:2])
    (mean, held_mean), (std, held_std) = (map(float, inputs[key]) for key in ("means", "stds"))
    alike = _alike(inputs)
    return evidence.about_loss(
        "eval_inputs_differ",
        found[0][1],
        f"The inputs have mean {mean:.3g} and spread {std:.3g} in training, and {held_mean:.3g} "
        f"and {held_std:.3g} in evaluation"
        + ", but feature by feature they differ, as if in another order." * alike
        + "." * (not alike),
        "Prepare both in the same way, with the training set's mean and standard deviation.",
        {"mean": mean, "std": std, "eval_mean": held_mean, "eval_std": held_std, "ratio": factor},
        "warning" if harmed else "info",
    )


def _refitted(evidence: Evidence, compared: list[tuple[int, Any]]) -> Finding | None:
    """Held-out inputs have been standardised with their own mean and spread."""
    if not (found := [(step, x) for step, x in compared if x.get("refitted")]):
        return None
    step, inputs = found[-1]
    harmless = "val_loss" in inputs and not evidence.has_gap(float(inputs["val_loss"]), step)
    return evidence.about_loss(
        "eval_inputs_differ",
        found[0][0],
        "The features of held-out inputs have exactly mean 0 and spread 1, so they were "
        "standardised with their own statistics. That erases how they differ from training's.",
        "Use the training set's mean and standard deviation: transform, and not fit_transform.",
        {},
        "info" if harmless else "warning",
    )


def _numbered_differently(evidence: Evidence) -> Finding | None:
    """Held-out data are guessed from the first evaluation on, when training was already doing well.

    It takes several epochs to memorise data, so what a model learns that early holds for new data.
    """
    steps, held = evidence.series(evidence.validation_key)
    if len(held) < FEW or not _only_fits_training(evidence):
        return None
    (at, loss), chance = evidence.series(evidence.loss_key), evidence.progress.chance
    if not (early := trends.nanmedian(loss[at <= steps[0]][-SHORT:])) < (1 - 2 * LITTLE) * chance:
        return None
    return evidence.about_loss(
        "eval_inputs_differ",
        steps[0],
        f"At the first evaluation the training loss was already {early:.3g}, but the validation "
        f"loss was {held[0]:.3g}. It never came to beat a uniform guess, at {chance:.3g}.",
        "Encode both sets with the training set's vocabulary and class numbers, and check that "
        "the labels of each match its inputs.",
        {"first": held[0], "training_loss": early, "chance": chance},
    )


def _test_is_guessed(evidence: Evidence) -> Finding | None:
    """The trained weights do well in validation, and guess on the tokens of the test."""
    *earlier, (step, last) = evidence.observed("eval_inputs") or [(0, {})]
    # Longer texts are meant to be hard.
    alike = any(0 < last.get("size", 0) < (1 + MUCH) * x.get("size", 0) for _, x in earlier)
    guesses = "shift" not in last and "val_accuracy" in last and skill(evidence, last) < MUCH
    guesses = guesses and alike
    if not (guesses and ends_with_trained_weights(evidence) and (worse := setback(evidence))):
        return None
    return evidence.about_loss(
        "eval_inputs_differ",
        step,
        f"{worse.capitalize()}. That is hardly better than a guess, with the trained weights.",
        "Encode the test set with the training set's vocabulary and class numbers.",
        {"accuracy": float(last["val_accuracy"])},
    )


def _alike(inputs: Mapping[str, Any]) -> bool:
    """Whether all features together have the same mean and spread in both."""
    (mean, held_mean), (std, held_std) = (map(float, inputs[key]) for key in ("means", "stds"))
    return max(abs(held_mean - mean), abs(held_std - std)) < LITTLE * std


def overfitting(evidence: Evidence, *, rise: float = 0.15, gap: float = 1.5) -> Finding | None:
    """The validation loss has turned upward while the training loss falls, or never beats chance.
    It is only a note if the script then goes back to its best weights."""
    steps, held = evidence.series(evidence.validation_key)
    if found := _only_fits_training(evidence):
        return found
    if len(held) < FEW:
        raise MissingData(
            "the run has no validation loss" if not len(held) else "too few validation losses",
            evidence.advice(
                'Call monitor.log({"val_loss": value}) now and then.',
                script="Evaluate the training loss on held-out data now and then.",
            ),
        )
    at, loss = evidence.need_loss(falling=True)
    progress = evidence.progress
    # A running median removes single outlying evaluations.
    smooth = np.append(held[0], np.median([held[:-2], held[1:-1], held[2:]], axis=0))
    smooth = held if len(held) < _SMOOTHED else smooth
    best, now = int(np.argmin(smooth)), float(min(held[-2:].min(), smooth[-1]))
    middle = int(np.searchsorted(at, steps[best]))
    then = float(trends.nanmedian(loss[max(0, middle - SHORT) : middle + SHORT]))
    # Noise seldom rises four times in a row, so less of a rise is then enough.
    steady = (
        len(held) > TREND
        and (np.diff(held[-SEVERAL:]) > 0).all()
        and now > NOTABLE * gap * progress.end
    )
    steady = steady and not progress.thriving
    turned = now - smooth[best] > rise / (1 + steady) * max(
        abs(smooth[best]), progress.scale / CLEAR
    )
    if not (turned and progress.end < (1 - LITTLE) * then and now > gap * progress.end):
        return None
    # A model that grows surer of its few mistakes has a rising loss, and is no worse for it.
    right = evidence.series("val_accuracy").values
    as_good = len(right) > 2 and right[-2:].max() > right.max() - NOISE_OF_ACCURACY
    # Early stopping trains past the best step on purpose.
    went_back = evidence.restored is not None and evidence.held_out[1] < (smooth[best] + now) / 2
    return Finding(
        "overfitting",
        (),
        steps[best],
        "info" if went_back or (as_good and now < progress.chance / 2) else "warning",
        f"The validation loss rose from {smooth[best]:.3g} at step {steps[best]} to {now:.3g}, "
        f"while the training loss fell from {then:.3g} to {progress.end:.3g}.",
        f"Keep the weights of step {steps[best]}, or add data, weight decay or dropout.",
        {"best": smooth[best], "last": now, "training_loss": progress.end},
        recovered=went_back,
        keys=(str(evidence.validation_key), str(evidence.loss_key)),
    )


def _only_fits_training(evidence: Evidence) -> Finding | None:
    """The training data are learnt, and held-out data never come out better than a guess."""
    (steps, held), progress = evidence.series(evidence.validation_key), evidence.progress
    if (
        evidence.objective.kind != "classes"
        or not len(held)
        or not progress.end < progress.chance / 2
    ):
        return None
    right = evidence.series("val_accuracy").values
    chance = progress.chance / min(evidence.objective.factor, 1)
    guess = np.exp(-progress.chance / evidence.objective.factor)
    # A few sure mistakes are enough for a high loss, so it takes the accuracy or more of a margin.
    near_guess = guess + 2 * LITTLE * (1 - guess)
    guessing = np.median(right) < near_guess if len(right) else len(held) > 2
    # What is common to all inputs, such as the classes' shares, brings it a little under chance.
    never_good = held.min() > (1 - LITTLE * bool(len(right))) * chance and held[-1] > chance
    if not (guessing and never_good and evidence.has_gap(held[-1], steps[-1])):
        return None
    return evidence.about_loss(
        "overfitting",
        steps[0],
        f"The training loss fell to {progress.end:.3g}, but the validation loss was never under "
        f"{held.min():.3g}, where a uniform guess scores {progress.chance:.3g}.",
        "Check that labels match their inputs, and that both sets number their classes and "
        "their tokens alike.",
        {"best": held.min(), "last": held[-1], "training_loss": progress.end},
    )


def bad_running_stats(
    evidence: Evidence, *, jump: float = 100.0, momentum: float = 0.85
) -> Finding | None:
    """BatchNorm's running statistics, which only evaluation uses, are not finite, have leapt, are
    dropped or do not suit the batches. Or its momentum is another framework's."""
    for step, layers in evidence.observed("frozen_statistics"):
        message = "The running statistics that each step computes are dropped, so evaluation uses "
        advice = "Keep the batch_stats or the state that the model returns, for the next step."
        return Finding(
            "bad_running_stats", layers, step, "warning", f"{message}the initial ones.", advice
        )
    # An average may get its statistics only at the end, before its last evaluation.
    last = max((step for step, _ in evidence.observed("eval_inputs")), default=0)
    if (unset := evidence.observed("unset_statistics")) and unset[-1][0] >= last:
        message = "The copy that is evaluated still has the running statistics of a new model."
        advice = "Copy the buffers along with the parameters, or call swa_utils.update_bn on it."
        return Finding("bad_running_stats", unset[0][1], unset[0][0], "warning", message, advice)
    samples = evidence.samples("buffer")
    if not (names := [name for name in samples.names if _STATISTICS.search(name)]):
        raise NotApplicable
    broken = samples.of("nans", names) + samples.of("infs", names) > 0
    sizes = samples.of("abs_max", names)
    usual = np.fmax(trends.nanmedian(sizes), 1.0)
    if (bad := broken[-1]).any():
        holds, seen = broken, "hold NaN or inf"
    elif (bad := sizes[-1] > jump * usual).any():
        holds, seen = sizes > jump * usual, f"are {(sizes[-1] / usual).max():.2g} times too large"
    else:
        return _momentum(evidence, momentum) or _unlike_batches(evidence, (*map(layer_of, names),))
    first = names[int(np.argmax(bad))]
    return Finding(
        "bad_running_stats",
        tuple(layer_of(name) for name, wrong in zip(names, bad, strict=True) if wrong),
        samples.onset(holds.any(axis=1)),
        "error" if holds is broken else "warning",
        f"{bad.sum()} running statistics {seen}. Training does not use them, but in eval mode the "
        "model's output is wrong.",
        "Reset them (reset_running_stats) and find the bad batch. Skipping its update does not "
        "protect them, since the forward pass writes them.",
        {"arrays": bad.sum()},
        keys=(f"buffer/{first}/{'nans' if holds is broken else 'abs_max'}",),
    )


def _momentum(evidence: Evidence, limit: float) -> Finding | None:
    """torch's momentum is the weight of the new batch, and Keras's and Flax's that of the past."""
    settings = evidence.run.model.get("module_settings", {})
    given = {name: own["momentum"] for name, own in settings.items() if own.get("momentum")}
    given = {n: x for n, x in given.items() if "BatchNorm" in evidence.layers.types.get(n, "")}
    in_jax = {n: 1 - x for _, own in evidence.observed("momenta") for n, x in own.items()}
    if not (wrong := {name: x for name, x in (given | in_jax).items() if limit <= x < 1}):
        return None
    value = 1 - max(wrong.values()) if in_jax else max(wrong.values())
    here, weighed, there = (
        ("Flax and Equinox", "past", "PyTorch")
        if in_jax
        else ("PyTorch", "newest batch", "Keras and Flax")
    )
    return Finding(
        "bad_running_stats",
        tuple(wrong),
        evidence.samples("buffer").steps[0],
        "warning",
        f"BatchNorm's momentum is {value:g}. In {here} that is the weight of the {weighed}, so "
        "the running statistics are little more than the last batch's.",
        f"Pass momentum={1 - value:.2g}, which is what {value:g} means in {there}.",
        {"momentum": value},
    )


def _unlike_batches(evidence: Evidence, layers: tuple[str, ...]) -> Finding | None:
    """A control shows that the gap to evaluation is there on a training batch too."""
    (steps, held), controls = evidence.series(evidence.validation_key), evidence.controls.all[-2:]
    # Early on, the statistics lag behind the weights.
    spoilt = [c for c in controls if c.step >= SETTLED and evidence.has_gap(c.running, c.step)]
    if not (len(held) and spoilt and spoilt[-1] is controls[-1]):
        return None
    last = spoilt[-1]
    if not (evidence.has_gap(held[-1], steps[-1]) and last.running - last.loss > held[-1] / CLEAR):
        return None
    return Finding(
        "bad_running_stats",
        layers,
        spoilt[0].step,
        "warning",
        f"With BatchNorm's running statistics, as in evaluation, the loss of a training batch is "
        f"{last.running:.3g} and not {last.loss:.3g}. So the gap to the validation loss, "
        f"{held[-1]:.3g}, does not come from the data.",
        "Use a momentum near 0.1, and larger, shuffled batches; or GroupNorm or LayerNorm.",
        {"loss": last.loss, "with_running_statistics": last.running},
        keys=(str(evidence.validation_key), str(evidence.loss_key)),
    )
