"""Rules for state that should carry on or change, and does not: weights, moments and seeds."""

from collections.abc import Iterator

import numpy as np

from gradvitals.core.errors import listed
from gradvitals.core.names import layer_of
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.rules.resumes import lost_state
from gradvitals.tracking.diagnosis.rules.weights import poor_checkpoint, untrained_at_the_end
from gradvitals.tracking.diagnosis.scales import FEW, LONG, NAMED, NEAR
from gradvitals.tracking.resuming import START
from gradvitals.tracking.run import EMPTY

_STAGES = 3
"""How many times as many new optimizers a script that trains in stages may make."""
_PRUNED = 0.02
"""Training by itself makes no weight exactly zero."""
_NOT_LOADED = {
    "prefix": (
        "The checkpoint's keys {how}, so {count} of {total} arrays kept the values that they had.",
        "{remedy} each key before loading, and look at which keys are reported as missing.",
    ),
    "renamed": (
        "{count} of {total} arrays kept the values that they had, while arrays of their shapes "
        "were left in the checkpoint: {unused}.",
        "Rename those keys to the model's, and load with strict=True.",
    ),
    "unused": (
        "{count} of the model's {total} matrices do not have the values that were restored, and "
        "nothing used those of their shapes in the checkpoint: {unused}.",
        "Use the tree that the restoring function returns, as it does not change its argument. "
        "If you merge it into another, check that their keys match.",
    ),
    "nothing": (
        "The checkpoint held none of the model's {total} arrays.",
        "Compare its keys with the model's, and load with strict=True.",
    ),
    "alias": (
        "The model was given its own {total} arrays, which changes nothing: state_dict() refers "
        "to the live weights, so it has followed all the training since.",
        "Keep a copy: copy.deepcopy(model.state_dict()).",
    ),
    "unsaved": (
        "{count} arrays that were trained are not in the checkpoint, so the model that loads it "
        "has them untrained.",
        "Save every parameter that trains, such as a new head beside an adapter.",
    ),
    "overwritten": (
        "{count} of {total} arrays were loaded, and had other values by the next step.",
        "Initialise the model before loading it, or initialise only its new layers.",
    ),
    "statistics": (
        "The weights of normalisation layers were loaded without their {count} running statistics.",
        "Save model.state_dict(), which has the buffers that named_parameters() lacks.",
    ),
}


def weights_not_loaded(evidence: Evidence) -> Iterator[Finding]:
    """Loading a checkpoint has left weights as they were, or the script ends with untrained weights
    or a far worse checkpoint than its best. A new head alone is fine."""
    loads = evidence.observed("load")
    found = poor_checkpoint(evidence) or untrained_at_the_end(evidence)
    if found and not any(load["why"] for _, load in loads):
        yield found
    elif not loads:
        raise NotApplicable
    for step, load in loads:
        if why := load.get("why"):
            extra, lacking = load.get("extra"), load.get("lacking")
            how = [f"have the prefix {extra!r}"] * bool(extra)
            how += [f"lack the prefix {lacking!r}"] * bool(lacking)
            remedy = f"Replace {extra!r} by {lacking!r} in" if extra else f"Put {lacking!r} before"
            words = load | {
                "count": len(load["arrays"]),
                "how": " and ".join(how),
                "remedy": remedy if lacking else f"Remove {extra!r} from",
                "unused": listed(load.get("unused", ()), NAMED),
            }
            message, advice = (text.format_map(words) for text in _NOT_LOADED[why])
            where = (load["source"], *map(layer_of, load["arrays"]))
            figures = {"arrays": len(load["arrays"]), "total": load["total"]}
            yield Finding("weights_not_loaded", where, step, "warning", message, advice, figures)


def state_lost(evidence: Evidence, *, times: float = 2) -> list[Finding]:
    """A resume, a new optimizer or weights that an evaluation left swapped in have dropped state
    that should have carried on. A few stages, or rounds of pruning, may each have an optimizer."""
    found = [*filter(None, [_made_anew(evidence, times), _left_swapped(evidence)])]
    found = [*lost_state(evidence), *found]
    if not (found or evidence.run.events("resumed")):
        raise NotApplicable
    return found


def _made_anew(evidence: Evidence, times: float) -> Finding | None:
    """The optimizer is made anew again and again, and forgets its moments each time."""
    replaced, groups = evidence.observed("optimizer_replaced"), evidence.groups
    plain = (
        g.settings.get("optimizer") == "SGD" and not g.settings.get("momentum") for g in groups
    )
    if not replaced or (groups and all(plain)):
        return None
    first, last = replaced[0][0], replaced[-1][0]
    every = (last - first) / (len(replaced) - 1) if replaced[1:] else 0
    # A script may train in a few stages: long ones, or each with a rate of its own.
    staged = every >= LONG or len(np.unique(evidence.rate.values)) == len(replaced) + 1
    meant = len(replaced) <= times * (_STAGES if staged else 1) or _is_pruned(evidence, first)
    # A JAX step may show its state only when it is sampled.
    least = min(np.diff([step for step, _ in replaced]), default=0)
    return evidence.about_loss(
        "state_lost",
        first,
        "The same weights got a new optimizer state"
        + (f" every {every:.0f} steps" if least > 1 else " on every step" * bool(least))
        + ", so the moments and any count of steps began at zero again.",
        evidence.advice(
            "Make the optimizer once, before the loop. To change its rate, use a scheduler.",
            jax="Call init once, before the loop, and pass on the state that update returns.",
        ),
        {"times": len(replaced)},
        "info" if meant else "warning",
    )


def _left_swapped(evidence: Evidence) -> Finding | None:
    """Training goes on from other weights that were put in for an evaluation, and is set back."""
    whole = evidence.whole
    swaps = np.array([step for step, _ in whole.observed("left_swapped")])
    if len(swaps) < FEW or not evidence.is_last or _is_pruned(whole, swaps[0]):
        return None
    digests, (steps, loss) = whole.run.digests(), whole.series(whole.loss_key)
    began = digests.get(START + "weights", EMPTY)
    # Federated and meta-learning also replace them elsewhere, and a rollback's are not new.
    others = began.steps[~np.isin(began.values, digests.get("weights", EMPTY).values)]
    if not np.isin(swaps, others).all() or len(others) > 2 * len(swaps):
        return None
    sides = (np.searchsorted(steps, swaps)[:, None] + np.arange(-FEW, FEW)).clip(0, len(loss) - 1)
    before, after = map(trends.nanmedian, np.split(loss[sides].T, 2))
    if whole.objective.moving or np.median(after - before) < NEAR * whole.progress.scale:
        return None
    return evidence.about_loss(
        "state_lost",
        int(swaps[0]),
        f"{len(swaps)} times, other weights were put in for an evaluation and training went on "
        f"from them. That set the loss back from about {np.median(before):.3g} to "
        f"{np.median(after):.3g}.",
        "If they are a moving average, put the trained weights back after each evaluation.",
        {"times": len(swaps)},
    )


def _is_pruned(evidence: Evidence, since: int) -> bool:
    """Whether ever more of some weights are zero, or `torch.nn.utils.prune` has renamed them."""
    params = evidence.samples("param")
    zeros = (params["zeros"] / params["size"])[params.steps >= since]
    grown = len(zeros) and (zeros[-1] > np.fmin.reduce(zeros) + _PRUNED).any()
    return bool(grown or any(name.endswith("_orig") for name in params.names))


def repeated_randomness(evidence: Evidence) -> Finding | None:
    """Steps draw the random numbers of earlier steps, or one JAX key feeds two draws of a loss."""
    if not (found := evidence.observed("repeated_randomness")):
        raise NotApplicable
    since, like, constant = (found[0][1][key] for key in ("since", "like", "every_step"))
    seen = "Every step draws the same random numbers"
    seen = seen if constant else f"From step {since}, the random numbers are those from step {like}"
    return Finding(
        "repeated_randomness",
        tuple(filter(None, [found[0][1].get("source")])),
        like if constant else since,
        "warning",
        f"{seen}, so the dropout, the noise or the batches that they choose repeat.",
        evidence.advice(
            "Set the seed once, before the loop. Seed an evaluation inside torch.random.fork_rng.",
            jax="Give each step a new key: key, step_key = jax.random.split(key).",
        ),
        {"period": since - like},
        keys=tuple(filter(None, [evidence.loss_key])),
    )


def stale_closure(evidence: Evidence) -> Finding | None:
    """The script changes a variable that a jitted step or evaluation has closed over."""
    if not (found := evidence.observed("stale_closure")):
        raise NotApplicable
    step, fact = found[0]
    values = "the arrays that it first held"
    if "then" in fact:
        values = f"{fact['then']}, though it is now {fact['now']}"
    return Finding(
        "stale_closure",
        tuple(filter(None, [fact["source"]])),
        step,
        "warning",
        f"A jitted function reads {fact['name']} only when it is traced, and so keeps {values}.",
        f"Pass {fact['name']} to the jitted function as an argument.",
    )
