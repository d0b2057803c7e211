"""Rules for parameters that do not train: no gradient reaches them, or no update does."""

import itertools

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.core.errors import listed
from gradvitals.core.graph.losses import PAIRWISE
from gradvitals.core.names import is_bias, layer_of
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.rules.weights import lagging
from gradvitals.tracking.diagnosis.samples import Samples
from gradvitals.tracking.diagnosis.scales import FEW, LAST_DIGITS, LONG, NAMED

_CANCELLED = 1e-4  # a bias before a normalisation has only rounding error as its gradient


def no_gradient(evidence: Evidence, *, samples: float = 5) -> Finding | None:
    """A parameter that is meant to train gets no gradient, or one that is exactly zero. Or a term
    of the loss has none, as after a detach or an argmax."""
    grads, params = evidence.need("grad", "param"), evidence.samples("param")
    if grads is params:
        if "trainable" not in params.figures:
            evidence.need("grad")
        grads = Samples(evidence.run, "grad", params.steps[:0])
    steps = grads.steps if grads else params.steps
    names = [name for owned in evidence.layers.arrays.values() for name in owned]
    if evidence.run.model.get("framework") == "jax":
        # There a `stop_gradient` on the weight itself is a way to freeze it.
        names = [name for name in names if name not in evidence.run.model.get("detached", ())]
    size = grads.of("abs_max", names, steps)
    meant = (params.of("trainable", names, steps) > 0) & (params.of("optimized", names, steps) > 0)
    absent = meant & np.isnan(grads.of("size", names, steps))
    # A loss that has reached zero, as a hinge can, gives every parameter a zero gradient.
    informative = (size > 0).any(axis=1) | (not evidence.progress.fits) | (not (size > 0).any())
    cut = (absent | (size == 0))[informative]
    if not len(cut):
        return None
    steps, absent = steps[informative], absent[informative]
    # Look at the later samples only: an expert may be unused on some steps, and layers before a
    # zero-initialised one get no gradient at first.
    lately = np.arange(len(cut)) >= min(len(cut) // 2, len(cut) - FEW * samples)
    enough = np.where(absent[-1], min(samples, FEW), samples) <= len(cut)
    lost = np.flatnonzero(cut[lately].all(axis=0) & enough)
    # Normalisation and softmax cancel a bias exactly.
    if all(is_bias(names[i]) and not absent[-1, i] for i in lost):
        return None
    if factors := _zero_factors(evidence, {names[i] for i in lost if not absent[-1, i]}):
        return factors
    # The graph is cut just after the last layer without a gradient, so list that one first.
    layers = [layer_of(names[i]) for i in lost[::-1]]
    outside = bool(absent[-1, lost].any())
    # Intermittent gradients indicate routing, as in a mixture of experts, which is no fault.
    routed = (absent[:-1] & ~absent[1:]).any() and not evidence.progress.stalled
    routed |= all(map(evidence.layers.is_expert, layers)) and _some_expert_trains(evidence, layers)
    # Libraries' models have parts that some tasks leave unused.
    spare = outside and all("pooler" in names[i] or "mask_token" in names[i] for i in lost)
    fed = np.flatnonzero(~cut[:, lost].all(axis=1))
    shown = listed((names[i] for i in lost[::-1]), 2)
    return Finding(
        "no_gradient",
        tuple(layers),
        steps[fed[-1] + 1 if len(fed) else 0],
        "info" if routed or spare else "warning",
        f"{len(lost)} of {len(names)} parameter arrays ({shown}) are meant to train, but "
        + ("no gradient reaches them." if outside else "their gradient is exactly zero."),
        f"Look after {layers[0]} for a detach, no_grad, stop_gradient, rounding or an unused "
        "output. If it is not meant to train, freeze it.",
        {"arrays": len(lost), "samples": lately.sum(), "outside_graph": outside},
        keys=tuple(f"{'param' if outside else 'grad'}/{names[i]}/rms" for i in lost[::-1][:NAMED]),
    )


def _some_expert_trains(evidence: Evidence, idle: list[str]) -> bool:
    layers = evidence.layers
    return any(layers.is_expert(layer) and layer not in idle for layer in layers.arrays)


def _zero_factors(evidence: Evidence, lost: set[str]) -> Finding | None:
    """Both factors of a low-rank product are zero, so each keeps the other's gradient at zero."""
    params, layers = evidence.samples("param"), evidence.layers
    # The second factor is often called b, like a bias.
    names = [n for n in params.names if n in layers.matrices or len(layers.shape(n)) > 1]
    zero = trends.nanmax(params.of("abs_max", names)) == 0
    stuck = {name for name, flag in zip(names, zero, strict=True) if flag} & lost
    pairs = [pair for pair in itertools.pairwise(names) if stuck.issuperset(pair)]
    if not pairs or zero.all():
        return None
    arrays = list(dict.fromkeys(itertools.chain(*pairs)))
    return Finding(
        "no_gradient",
        tuple(map(layer_of, arrays)),
        params.steps[0],
        "error",
        f"{pairs[0][0]} and {pairs[0][1]} are both zero, so each makes the other's gradient zero, "
        "and neither can ever learn."
        + (f" {len(arrays)} arrays are stuck in this way." if len(arrays) > 2 else ""),
        "Initialise only one factor of a product at zero. In LoRA, A is random and B is zero.",
        {"arrays": len(arrays), "zero_factors": True},
        keys=tuple(f"{kind}/{name}/rms" for name in pairs[0] for kind in ("param", "grad")),
    )


def not_updated(evidence: Evidence, *, samples: float = 3) -> list[Finding]:
    """A parameter gets a gradient and never moves, or one autocast block spans the steps. Or the
    validation loss stays still, or creeps down as that of a slow average does. Or a target network
    keeps its random weights."""
    found = [
        Finding(
            "not_updated",
            (event.data["model"],),
            next(iter(evidence.run.steps()), event.step),
            "warning",
            f"This model got a gradient in {event.data['passes']:,} backward passes, and its "
            "optimizer was never stepped.",
            "Call that optimizer's step(), or freeze the model with requires_grad_(False).",
            {"passes": event.data["passes"], "outside_optimizer": True},
        )
        for event in evidence.run.events("never_stepped")
    ]
    found += filter(None, [lagging(evidence), _untrained_target(evidence), *_stale_casts(evidence)])
    try:
        own = _unmoved_arrays(evidence, samples)
    except MissingData:
        if not found:
            raise
        own = None
    return found if own is None else [*found, own]


def _untrained_target(evidence: Evidence) -> Finding | None:
    """A reference policy stays as it was too, but is pretrained, and is no regression's target."""
    calls = (str(call.get("function")) for call in evidence.run.model.get("losses", ()))
    regresses = evidence.objective.moving and any(map(PAIRWISE.match, calls))
    is_long = evidence.length >= LONG and evidence.length == evidence.whole.length
    if not (evidence.observed("untrained_target") and regresses and is_long) or evidence.pretrained:
        return None
    return evidence.about_loss(
        "not_updated",
        evidence.run.steps()[0],
        f"A copy of the model makes its targets, and after {evidence.length:,} steps still has the "
        "random weights that training began with.",
        "Copy the weights to the target network now and then. Check the counter that decides when.",
        {"outside_optimizer": True},
    )


def _stale_casts(evidence: Evidence) -> list[Finding]:
    # A replay that differed even at the first step has another cause.
    if not any(event.data.get("passed") for event in evidence.run.events("checks")):
        return []
    return [
        Finding(
            "not_updated",
            (),
            evidence.run.steps()[0],
            "error",
            "One autocast block spans the steps, so each forward pass uses its casts of the first "
            f"weights. At step {step} the loss is {losses['loss']:.4g}, and {losses['fresh']:.4g} "
            "with the present weights.",
            "Enter autocast inside the loop, around the forward pass and the loss alone.",
            losses | {"outside_optimizer": True},
        )
        for step, losses in evidence.observed("stale_casts")[:1]
    ]


def _unmoved_arrays(evidence: Evidence, samples: float) -> Finding | None:
    grads = evidence.need("grad")
    evidence.need("update", "param")
    params, updates = evidence.samples("param"), evidence.samples("update")
    names = [name for owned in evidence.layers.arrays.values() for name in owned]
    outside = trends.nanmax(params.of("optimized", names, grads.steps)[grads.late]) == 0
    # A layer may have been replaced by a new one, which the optimizer does not have.
    left = outside & (trends.nanmax(updates.of("abs_max", names, grads.steps)[grads.late]) == 0)
    still, usual = _still(evidence, names) | left, trends.nanmax(grads.of("rms", names))
    has_gradient = usual > _CANCELLED * trends.nanmax(usual)
    # A layer that was frozen after earlier training may still hold its last gradient.
    frozen = (params.of("trainable", names) == 0)[params.late].any(axis=0)
    stuck = np.flatnonzero(still & (usual > 0) & (outside | has_gradient) & ~frozen)
    if not len(stuck) or len(grads.steps) < samples:
        return None
    left_out, everything = bool(outside[stuck].any()), bool(still[usual > 0].all())
    matrices = set(evidence.layers.matrices)
    arrays = sorted((names[i] for i in stuck), key=lambda name: name not in matrices)
    if not left_out and (_has_excuse(evidence) or not (everything or arrays[0] in matrices)):
        return None
    # Outside PyTorch, a zero update is the usual way to freeze a layer.
    meant = "trainable" not in params.figures and not everything and not evidence.progress.stalled
    meant = meant and not (updates.of("abs_max", arrays) > 0).any()
    reason, advice = _why_still(evidence, arrays, left_out)
    return Finding(
        "not_updated",
        tuple(map(layer_of, arrays)),
        grads.steps[0],
        "info" if meant else "error" if everything else "warning",
        f"{len(stuck)} of {len(names)} arrays get a gradient and do not move{reason}.",
        advice,
        {"arrays": len(stuck), "gradient_rms": usual[stuck].max(), "outside_optimizer": left_out},
        keys=tuple(f"{k}/{arrays[0]}/rms" for k in ("grad", "update" if updates else "param")),
    )


def _still(evidence: Evidence, names: list[str]) -> Array:
    if len((params := evidence.samples("param")).steps) < 2:
        return trends.nanmax(evidence.samples("update").of("abs_max", names)) == 0
    mean, rms, low, high = (
        trends.nanmax(values) + trends.nanmax(-values)
        for values in (params.of(figure, names) for figure in ("mean", "rms", "min", "max"))
    )
    # The last digits of a sum depend on the kernel that took it, which can change during a run.
    noise = LAST_DIGITS * trends.nanmax(params.of("rms", names))
    return (np.maximum(mean, rms) <= noise) & (low == 0) & (high == 0)


def _has_excuse(evidence: Evidence) -> bool:
    """Whether the rate is still warming up, or the updates are made and then rounded away."""
    rates = evidence.rate.values
    if len(rates) and rates[-1] > 0 and evidence.warming_up:
        return True
    groups = [evidence.series(key).values for key in evidence.scalar_keys if key.startswith("lr/")]
    received = evidence.series("grad_applied/norm").values.any()
    held = "optimized" in evidence.samples("param").figures
    return bool(held and received and groups and all(map(np.any, groups)))


def _why_still(evidence: Evidence, arrays: list[str], left_out: bool) -> tuple[str, str]:
    """The end of the message, and the advice."""
    group = next((group for group in evidence.groups if arrays[0] in group.arrays), None)
    applied = evidence.series("grad_applied/norm").values
    if left_out and evidence.discarded:
        return (
            f": the optimizer holds {len(evidence.discarded)} arrays that are no longer in the "
            "model, and not these",
            f"Make the optimizer after {layer_of(arrays[0])} has been replaced, copied or moved.",
        )
    if left_out and group:
        return f": {group} holds them, but is never stepped", "Call that optimizer's step()."
    if left_out:
        return (
            ": no watched optimizer that steps holds them",
            "Give these parameters to an optimizer and call its step(), "
            "or freeze them with requires_grad_(False).",
        )
    if len(applied) and not applied.any():
        return ": the optimizer receives zeros", "Zero the gradients before backward, not after it."
    if group and len(group.rates) and not group.rates.any():
        return f": {group} has a learning rate of 0", "Give that group a rate, or freeze them."
    return "", "Check their learning rate and the optimizer's mask, and that updates are applied."
