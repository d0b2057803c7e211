"""Rules for the optimizer's settings and state, the schedule, and running statistics."""

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.core.names import layer_of
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.rules.spikes import first_spike
from gradvitals.tracking.diagnosis.samples import Samples
from gradvitals.tracking.diagnosis.scales import (
    CLEAR,
    EQUAL,
    FAR,
    LITTLE,
    LONG,
    MASTERED,
    MUCH,
    NEAR,
    NOTABLE,
    ONSET,
    RECENT,
    SEVERAL,
    SHORT,
    TREND,
)

_MOSTLY = 0.6  # noise shrinks a weight between half of its samples
_OFF = 1e-3  # decays that are meant end at a hundredth of the peak or more
_CONVERGED = 0.6  # of its whole fall, a loss that is cut short has had half or less by then
_SLOPE = 1.6  # a cosine's steepest, pi / 2, which allows for being one step off


def _moments(evidence: Evidence, figure: str) -> tuple[Samples, list[str], Array]:
    """The optimizer's samples, the weights that have this figure, and its values."""
    if not (samples := evidence.samples("optimizer")):
        raise MissingData("the run has no optimizer state", "watch and observe record it.")
    names = evidence.layers.matrices or list(samples.names)
    values = samples.of(figure, names)
    if not (known := np.isfinite(values).any(axis=0)).any():
        raise NotApplicable
    return samples, np.array(names, object)[known].tolist(), values[:, known]


def _setting(evidence: Evidence, array: str, name: str) -> str:
    """A setting of the optimizer that holds an array, as " (AdamW, eps=0.1)", if it is known."""
    for group in evidence.groups:
        if array in group.arrays and name in group.settings:
            return f" ({name}={group.settings[name]} in {group})"
    return ""


def epsilon_dominates(evidence: Evidence, *, ratio: float = 3.0) -> Finding | None:
    """Adam's epsilon is larger than the gradients, so that the updates shrink with them."""
    samples, names, ratios = _moments(evidence, "epsilon_ratio")
    progress, last = evidence.progress, trends.nanmedian(ratios[samples.late])
    damped = last >= ratio
    # The gradients of a model that has converged vanish, as they should.
    if not damped.any() or progress.thriving:
        return None
    usual, order = float(trends.nanmedian(last)), np.argsort(-np.nan_to_num(last))
    most = usual >= ratio
    harmed = most and not progress.fits and (progress.stalled or usual >= FAR * ratio)
    harmed |= most and progress.slow and usual >= CLEAR * ratio
    worst = names[order[0]]
    return Finding(
        "epsilon_dominates",
        () if most else tuple(layer_of(names[i]) for i in order if damped[i]),
        samples.onset(trends.nanmedian(ratios[:, damped].T) >= ratio),
        "warning" if harmed else "info",
        f"In {damped.sum()} of {len(names)} weights the optimizer's epsilon"
        f"{_setting(evidence, worst, 'eps')} is about {trends.nanmedian(last[damped]):.3g} times "
        "the gradient, which makes their updates that much smaller than the learning rate.",
        "Lower epsilon to well below the gradients' RMS, or do not scale the loss down.",
        {"ratio": usual, "share": damped.mean()},
        keys=(f"optimizer/{worst}/epsilon_ratio", f"grad/{worst}/rms"),
    )


def stale_second_moment(evidence: Evidence, *, ratio: float = 3.0) -> Finding | None:
    """Gradients outgrow Adam's second moment just before a loss spike, so updates are too large."""
    _, names, _ = _moments(evidence, "staleness")
    if (spike := first_spike(evidence)) is None or spike.rate_rose or spike.single:
        return None
    steps = evidence.run.steps("optimizer")
    # At the spike itself the gradient is large whatever the cause.
    if not len(before := steps[(steps < spike.step) & (steps >= spike.step - 2 * ONSET)]):
        return None
    samples = Samples(evidence.run, "optimizer", before)
    ratios = samples.of("staleness", names)
    at, loss = evidence.series(evidence.loss_key)
    calm: Array = np.interp(samples.steps, at, loss) < spike.usual + (spike.peak - spike.usual) / 4
    stale = (ratios >= ratio) & calm[:, None]
    if not stale.any():
        return None
    row = int(np.argmax(stale.any(axis=1)))
    order = [i for i in np.argsort(-np.nan_to_num(ratios[row])) if stale[row, i]]
    worst, size = names[order[0]], ratios[row, order[0]]
    return Finding(
        "stale_second_moment",
        tuple(layer_of(names[i]) for i in order),
        samples.steps[row],
        "warning",
        f"The gradient was {size:.2g} times the root of Adam's second moment"
        f"{_setting(evidence, worst, 'betas')}, where 1 is usual, so the update was too large. The "
        f"loss then jumped from {spike.usual:.3g} to {spike.peak:.3g} at step {spike.step}.",
        "Lower beta2 to 0.95 or 0.99, or clip the gradients or the updates.",
        {"staleness": size, "spike_step": spike.step},
        keys=(f"optimizer/{worst}/staleness", str(evidence.loss_key)),
    )


def weight_decay_dominates(
    evidence: Evidence, *, shrink: float = 3.0, share: float = 0.4
) -> Finding | None:
    """Weight decay outweighs the gradient, so the weights shrink and the model cannot fit. Or it
    has the wrong sign, and makes them grow."""
    params, progress = evidence.need("param"), evidence.progress
    names = evidence.layers.matrices or list(params.names)
    sizes = params.of("rms", names)
    factors = np.nan_to_num(sizes[0] / trends.nanmedian(sizes[-2:]), posinf=1e30)
    shares = trends.nanmax(evidence.samples("optimizer").of("decay_share", names))
    if (grown := (shares < -LITTLE) & (factors < 1 / NOTABLE)).any():
        return Finding(
            "weight_decay_dominates",
            tuple(layer_of(names[i]) for i in np.argsort(factors) if grown[i]),
            params.steps[0],
            "warning",
            "Weight decay is added after the learning rate, which turns the sign of an update. So "
            f"it makes the weights grow, by now up to {1 / factors[grown].min():.3g} times.",
            "In optax.chain, put add_decayed_weights before the optimizer, or use optax.adamw.",
            {"decay_share": shares[grown].min()},
        )
    # Without the optimizer's state, a steady shrinking of most weights has to tell.
    steady = (np.diff(sizes, axis=0) < 0).mean(axis=0) > _MOSTLY if len(sizes) > TREND else False
    shrunk = (factors >= shrink) & np.where(np.isnan(shares), steady, shares >= share)
    # A penalty in the loss leaves no trace in the optimizer.
    shrunk |= (shares == 0) & (factors >= CLEAR * shrink) & progress.slow
    if not shrunk.any() or progress.thriving:
        return None
    most = shrunk.mean() >= 0.5
    if not most and np.isnan(shares).all():
        return None
    order = [i for i in np.argsort(-factors) if shrunk[i]]
    worst = order[0]
    failing = progress.slow or not progress.steps or (progress.began_trained and progress.fall < 0)
    harmed = failing and (most or (progress.stalled and factors[worst] >= FAR * shrink))
    harmed |= most and trends.nanmedian(factors) >= CLEAR * shrink and not progress.fall > MASTERED
    norms, in_loss = params.of("norm", names)[:, worst], shares[worst] == 0
    what = f"Weight decay{_setting(evidence, names[worst], 'weight_decay')}"
    return Finding(
        "weight_decay_dominates",
        tuple(layer_of(names[i]) for i in order),
        params.steps[0],
        "warning" if harmed else "info",
        f"{'The loss' if in_loss else what} has shrunk "
        f"{shrunk.sum()} of {len(names)} weights. The norm of {names[worst]} fell from "
        f"{norms[0]:.2g} to {norms[-1]:.2g}.",
        "Weigh any penalty on the weights less, and average it as the rest of the loss is."
        if in_loss
        else "Lower the weight decay. Adam and SGD add it to the gradient, where 1e-4 is usual; "
        "the usual 0.01 to 0.1 are for AdamW.",
        {"first_norm": norms[0], "last_norm": norms[-1], "decay_share": shares[worst]},
        keys=(f"param/{names[worst]}/norm", *filter(None, [evidence.loss_key])),
    )


def schedule_mismatch(evidence: Evidence, *, share: float = 0.25) -> Finding | None:
    """The learning rate is at or near zero for much of the run, decays before the loss has settled,
    runs past its end, never leaves its warm-up, leaps, or waits for a score to get worse."""
    groups = {k: evidence.series(k) for k in evidence.scalar_keys if k.startswith("lr/")}
    # A group may be held at zero on purpose, so take the one with the highest rate.
    key = max(groups, key=lambda k: groups[k].values.max(initial=0), default=None)
    steps, rates = evidence.rate if key is None else groups[key]
    if not len(rates):
        raise MissingData("the run has no learning rate", 'Log it as "lr".')
    peak, keys = float(rates.max()), (key or "lr", *filter(None, [evidence.loss_key]))
    if not peak and not any(group.settings.get("initial_lr") for group in evidence.groups):
        return None
    return (
        _wrong_mode(evidence, steps, rates, keys)
        or _gone(evidence, steps, rates, share, keys)
        or _past_its_end(steps, rates, keys)
        or _leap(evidence, keys)
        or _still_warming_up(evidence, rates, share, keys)
    )


def _wrong_mode(
    evidence: Evidence, steps: Array, rates: Array, keys: tuple[str, ...]
) -> Finding | None:
    """To `ReduceLROnPlateau` the first scores get worse and worse, while the model learns fast.

    A model that overfits at once has a validation loss that rises too, or early best weights.
    Without either, it takes a larger change than overfitting brings.
    """
    (at, held), (trained, loss) = map(evidence.series, (evidence.validation_key, evidence.loss_key))
    least = NEAR if len(held) else MUCH
    for step, given in evidence.observed("plateau"):
        scores, mode = np.array(given["scores"], float), given["mode"]
        first, *_, last = np.array_split(loss[trained <= step], len(scores))
        rises = np.diff(scores) * (1 if mode == "min" else -1)
        steady = (rises > 0).all() and rises.sum() > least * np.abs(scores).max()
        overfits = (np.diff(held[at <= step][-len(scores) :]) > 0).any()
        overfits |= evidence.restored is not None and evidence.restored < step
        if not (steady and len(last) and (cut := np.diff(rates) < 0).any()) or overfits:
            continue
        if trends.change(first, last).fall > NEAR:
            return Finding(
                "schedule_mismatch",
                (),
                steps[1:][cut][0],
                "warning",
                f'ReduceLROnPlateau has mode="{mode}", and its score went from {scores[0]:.3g} to '
                f"{scores[-1]:.3g} as the training loss fell. It takes that for a plateau, and has "
                f"cut the learning rate to {rates[-1]:.2g}.",
                f'Pass mode="{"max" if mode == "min" else "min"}" if that score has improved. '
                "If not, the model overfits from the start.",
                {"peak_rate": rates.max(), "last_rate": rates[-1]},
                keys=keys,
            )
    return None


def _gone(
    evidence: Evidence, steps: Array, rates: Array, share: float, keys: tuple[str, ...]
) -> Finding | None:
    """The rate is off for much of the run, or is low for most of it while the loss could fall."""
    (at, loss), progress, peak = evidence.series(evidence.loss_key), evidence.progress, rates.max()
    # A model that has converged gains little from the second half of the sum of its rates.
    halfway = steps[np.searchsorted(np.cumsum(rates), rates.sum() / 2)]
    then = loss[np.abs(at - halfway) <= SHORT]
    converged = progress.kept(trends.nanmedian(then)) > _CONVERGED
    off, limit = rates <= _OFF * peak, _OFF
    zero = 2 * (rates == 0).sum() > off.sum()
    cut_short = progress.unfinished and _decays_at_once(rates)
    # A warm-up from zero is that low for a few steps.
    if not (off.sum() >= SHORT and off.mean() >= share and (zero or off[-1])):
        off, limit, zero = (rates < NEAR * peak) & (steps > steps[rates.argmax()]), NEAR, False
        learning = progress.steps >= LONG and len(then) and LITTLE < progress.fall < MASTERED
        if not (cut_short or (learning and not converged and off[len(off) // 2 :].all())):
            return None
    # With the rate gone at once, the loss is flat whether it has converged or not.
    harmless = progress.thriving or (converged and progress.fits and off.mean() < 1 - LITTLE)
    return Finding(
        "schedule_mismatch",
        (),
        steps[np.argmax(off & (np.roll(off, -1) | off.all()))],
        "info" if harmless and not (zero or cut_short) else "warning",
        f"The learning rate is {'exactly 0' if zero else f'under {limit:g} of its peak'} on "
        f"{(rates == 0).sum() if zero else off.sum()} of {len(rates)} steps, which hardly train.",
        evidence.advice(
            "Step the scheduler as often as its length assumes: once for each optimizer step "
            "or once for each epoch, and not for each micro-batch.",
            jax="Give the schedule its length in optimizer steps, and not in epochs.",
        ),
        {"share": off.mean(), "peak_rate": peak},
        keys=keys,
    )


def _decays_at_once(rates: Array) -> bool:
    """Whether one gradual decay is over in the run's first tenth. A second stage is a leap."""
    later = rates[rates.argmax() :]
    high = later[later >= NEAR * later[0]]
    is_gradual = len(np.unique(high)) >= SEVERAL and (np.diff(later) <= 0).all()
    return bool(is_gradual and len(later) - len(high) > (1 - LITTLE) * len(rates))


def _past_its_end(steps: Array, rates: Array, keys: tuple[str, ...]) -> Finding | None:
    """The rates begin with a cosine's fall, and then climb it again."""
    rising = np.flatnonzero(np.diff(rates) > 0)
    if not len(rising) or (turn := int(rising[0])) < TREND or len(rates) < NOTABLE * turn:
        return None
    places, fall = np.arange(min(len(rates), 2 * turn + 1)), rates[0] - rates[turn]
    wave = rates[turn] + fall * (1 + np.cos(np.pi * places / turn)) / 2
    fits = np.abs(rates[places] - wave).max() < (2 * EQUAL + _SLOPE / turn) * fall
    if not (fits and fall > rates[turn]):
        return None
    return Finding(
        "schedule_mismatch",
        (),
        steps[turn],
        "warning",
        f"The cosine schedule ended at step {steps[turn]}, and has been stepped beyond its end, so "
        "the learning rate rises again.",
        "Give the schedule the number of times that it is stepped (T_max), in steps or in epochs.",
        {"end": steps[turn], "peak_rate": rates.max()},
        keys=keys,
    )


def _still_warming_up(
    evidence: Evidence, rates: Array, share: float, keys: tuple[str, ...]
) -> Finding | None:
    """The run has ended before its scheduler came near the optimizer's rate."""
    settings = (
        g.settings.get(key) or 0 for g in evidence.groups for key in ("initial_lr", "max_lr")
    )
    full = max(settings, default=0)
    ended = evidence.run.ending == "finished" and evidence.is_last
    low = len(rates) >= LONG and rates[-1] == rates.max() < share * full
    done = evidence.progress.thriving and not evidence.progress.unfinished
    # A rate of 1, or one that Adam could not bear, only scales a formula that gives the rate.
    is_adam = all("betas" in group.settings for group in evidence.groups)
    is_factor = full == 1 or (is_adam and full >= LITTLE)
    if not (ended and low) or done or is_factor:
        return None
    return Finding(
        "schedule_mismatch",
        (),
        evidence.run.steps()[0],
        "warning",
        f"The run ended in its warm-up, at a learning rate of {rates[-1]:.2g} and not {full:.2g}.",
        "Step the scheduler after each optimizer step, or shorten the warm-up. If its function "
        "gives the rate itself, as Noam's does, give the optimizer lr=1.",
        {"peak_rate": rates[-1], "full_rate": full},
        keys=keys,
    )


def _leap(evidence: Evidence, keys: tuple[str, ...]) -> Finding | None:
    """The rate multiplies in one step, as when a run resumes without its schedule."""
    (steps, rates), (at, loss) = evidence.rate, evidence.series(evidence.loss_key)
    spike, progress = first_spike(evidence), evidence.progress
    for i in np.flatnonzero((rates[1:] >= CLEAR * rates[:-1]) & (rates[:-1] > 0)) + 1:
        before, after = loss[at <= steps[i]][-RECENT:], loss[at > steps[i]][:SHORT]
        harmed = spike is not None and spike.rate_rose and 0 <= spike.step - steps[i] <= 2 * ONSET
        # No warm restart goes far above every earlier rate, so any clear harm is then enough.
        if rates[i] > FAR * rates[:i].max() and len(before) >= SHORT and len(after) >= SEVERAL:
            change = trends.change(before, after)
            harmed |= change.clear and change.after - change.before > NEAR * progress.scale
        if harmed and len(after):
            message = (
                f"The learning rate leapt from {rates[i - 1]:.2g} to {rates[i]:.2g}, and then the "
                f"loss from about {np.median(before):.3g} to {after.max():.3g}."
            )
            advice = (
                "Check the schedule there. If the run was resumed, restore the scheduler's state."
            )
            figures = {"rate_before": rates[i - 1], "rate": rates[i], "peak_loss": after.max()}
            return Finding(
                "schedule_mismatch", (), steps[i], "warning", message, advice, figures, keys=keys
            )
    return None
