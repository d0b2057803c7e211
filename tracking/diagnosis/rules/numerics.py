"""Rules for NaN and inf, underflow in low precision, and replicas that differ."""

import contextlib

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.core.histogram import BINS, EDGES, FORMATS, shares_lost, shifted
from gradvitals.core.names import is_bias, layer_of
from gradvitals.core.origin import Origin
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.scales import FEW, NAMED, NEAR, SETTLED, SEVERAL
from gradvitals.tracking.records import MODEL, Event, Snapshot

_SQUARE_OVERFLOWS = 1e4  # no cross-entropy is this high, and float16 ends at 65,504
_THREE_BITS = 8  # times the smallest subnormal number
_LEAST_FAINT = 50  # fewer values could end above float16's smallest by chance
_HALF_SPACING = {"bfloat16": 2.0**-9, "float16": 2.0**-12}
"""An update smaller than this fraction of a weight is always rounded away."""
_MOST_LAYERS = 1000
"""The range of the gradients is judged by at most this many layers, evenly spaced."""
_ADVICE = {
    "input": "Find and drop or impute the bad values in that step's batch.",
    "loss": "Look for NaN in the targets, and in the loss for a log, root or division at zero.",
    "overflow": "The predictions and targets are too far apart for the loss's dtype. Standardise "
    "the targets, lower the learning rate if the loss had been growing, and take it in float32.",
    "optimizer": "Lower the learning rate, and in half precision raise the optimizer's epsilon.",
}


def nonfinite(evidence: Evidence) -> Finding | None:
    """A NaN or an inf, other than a loss scaler's routine overflow."""
    run, norms, loss = evidence.run, evidence.raw("grad/norm"), evidence.raw(evidence.loss_key)
    scales, events = evidence.raw("loss_scale"), run.events("nonfinite")
    if (stopped_by := run.end.origin) is not None and not events:
        # The guard raises before the step is recorded.
        events.append(Event(int(run.steps().max(initial=-1)) + 1, "", stopped_by.to_dict()))
    bad = norms.steps[~np.isfinite(norms.values)]
    bad = np.union1d(
        np.setdiff1d(bad, scales.steps[scales.values > 1]), loss.steps[~np.isfinite(loss.values)]
    )
    for key in ("param/norm", "update/norm"):
        steps, values = evidence.raw(key)
        bad = np.union1d(bad, np.setdiff1d(steps[~np.isfinite(values)], scales.steps))
    for kind in () if len(norms.steps) else ("activation", "activation_grad"):
        outputs = evidence.samples(kind)
        bad = np.union1d(bad, outputs.steps[(outputs["nans"] > 0).any(axis=1)])
    bad = np.union1d(bad, np.array([event.step for event in events], np.int64))
    if not len(bad):
        if found := _in_evaluation(evidence):
            return found
        if not len(norms.steps) and not len(loss.steps):
            evidence.need("grad", "param", "activation")
        return None
    step = int(bad[0])
    origin = Origin.from_dict(events[0].data) if events and events[0].step == step else Origin()
    in_loss = step in loss.steps[~np.isfinite(loss.values)]
    snapshot = next(run.snapshots([step], histograms=False), Snapshot(step))
    if origin.phase is None:
        origin = _origin_in_sample(evidence, snapshot, in_loss) or origin
    overflowed = in_loss and _loss_overflowed(evidence, step, origin)
    if overflowed and not origin.operation:
        origin = Origin("loss", value="inf", step=step)
    where = [] if origin.module is None else [origin.module or MODEL]
    where += [str(evidence.loss_key)] * (origin.phase == "loss" and not where)
    # A NaN in the loss reaches every gradient, so the gradients do not locate it.
    if origin.phase == "optimizer" or (origin.phase is None and not in_loss):
        where += map(layer_of, origin.arrays[:: 1 if origin.phase else -1])
    what = "The loss" if in_loss else "The gradient" if step in norms.steps else "An array"
    text = str(origin).partition("\n")[0] if origin.phase else f"{what} is not finite"
    lasting = bool(np.isfinite(evidence.broken_at)) or not len(norms.steps) + len(loss.steps)
    skips = evidence.raw("skipped")
    skipped = np.isin(bad, skips.steps[skips.values > 0]).all()
    # Some JAX programs show their loss and their gradient only on sampled steps.
    least = "At least " * (0 < len((loss if in_loss else norms).steps) < evidence.length)
    extent = f"{least}{len(bad)} of {evidence.length} steps are affected, and the run " + (
        "has not recovered." if lasting else "went on."
    )
    # A layer's input, unlike the batch, may have been spoilt by the model's own code.
    came_earlier = origin.phase == "input" and origin.module and origin.source
    if stopped_by is not None:
        extent, lasting = "The run was stopped there.", True
    return Finding(
        "nonfinite",
        tuple(where[:SEVERAL]),
        step,
        "warning" if skipped and not lasting else "error",
        f"{text}{f' ({origin.source})' if origin.source else ''}. {extent}",
        _ADVICE.get(
            "overflow" if overflowed else "" if came_earlier else origin.phase or "",
            f"Check {origin.operation} for an argument at zero or out of range."
            if origin.operation
            else evidence.advice(
                "Rerun that step under gradvitals.guard to see the operation.",
                jax="Give that step to gradvitals.adapters.jax.find_nonfinite.",
                script="Run it again with gradvitals run --guard to see the operation.",
            ),
        ),
        {"steps": len(bad)},
        keys=tuple(k for k in (evidence.loss_key, "grad/norm") if k in evidence.scalar_keys),
    )


def _in_evaluation(evidence: Evidence) -> Finding | None:
    """A held-out loss that is not finite, although training is."""
    for key in evidence.loss_keys(held_out=True):
        steps, values = evidence.raw(key)
        if (bad := ~np.isfinite(values)).any():
            return Finding(
                "nonfinite",
                (key,),
                steps[bad][0],
                "error" if bad[-1] else "warning",
                f"{key} is not finite in {bad.sum()} of {len(bad)} evaluations, although training "
                "is.",
                "Look for bad values or an empty batch in the evaluation's data, and for running "
                "statistics that are not finite.",
                {"evaluations": bad.sum()},
                keys=(key,),
            )
    return None


def _loss_overflowed(evidence: Evidence, step: int, origin: Origin) -> bool:
    """Whether an infinite loss is a large error squared, and not the logarithm of zero."""
    steps, loss = evidence.raw(evidence.loss_key)
    if origin.phase not in (None, "loss") or loss[steps == step][0] != np.inf:
        return False
    if origin.operation and "overflowed" not in origin.detail:
        return False
    earlier, norms = loss[steps < step], evidence.raw("grad/norm")
    # The slope of a square stays finite long after the square itself. A logarithm's does not.
    sloped = (np.isfinite(norms.values) & (norms.steps == step)).any()
    squared = any(c.get("function") == "mse_loss" for c in evidence.run.model.get("losses", ()))
    huge = (earlier[-1:] > _SQUARE_OVERFLOWS).any() or (
        sloped and evidence.objective.kind != "classes"
    )
    return bool(squared or huge)


def _origin_in_sample(evidence: Evidence, snapshot: Snapshot, in_loss: bool) -> Origin | None:
    """Where a NaN first appeared, as far as that step's sample shows."""
    tables, step = snapshot.tables, snapshot.step
    held = {kind: table.nonfinite() for kind, table in tables.items()}
    if held.get("input"):
        return Origin("input", step=step, arrays=tuple(held["input"]))
    if outputs := held.get("activation"):
        # Prefer a NaN to an inf, since attention masks contain -inf on purpose.
        table = tables["activation"]
        first = next((name for name in outputs if table[name]["nans"]), outputs[0])
        return Origin("forward", first, step=step)
    if in_loss and "activation" in tables:
        return Origin("loss", step=step)
    if not in_loss and evidence.loss_key and (grads := set(held.get("grad", ()))):
        layers = [name for name, own in evidence.layers.arrays.items() if grads.intersection(own)]
        return Origin("backward", layers[-1] if layers else None, step=step)
    return None


def precision_underflow(
    evidence: Evidence, *, share: float = 0.2, lost_updates: float = 0.5
) -> Finding | None:
    """Updates too small to change a 16-bit weight, or gradients outside a dtype's range."""
    for step, fact in evidence.observed("rounding")[:1]:
        losses = {key: fact[key] for key in ("loss", "float32_loss")}
        message = (
            f"Rounding to 16 bits changes the result: a batch's loss is {fact['loss']:.3g}, and "
            f"{fact['float32_loss']:.3g} in float32. It matters in {fact['operation']}, or in what "
            "that is given."
        )
        advice = "Compute that operation and its inputs, such as positions, in float32."
        return Finding(
            "precision_underflow", fact["where"], step, "warning", message, advice, losses
        )
    lost = _lost_updates(evidence, lost_updates)
    if lost is None or lost.severity == "info":
        lost = _stuck_weights(evidence) or lost
    if lost is None:
        return _out_of_range(evidence, share)
    if lost.severity == "info":
        with contextlib.suppress(MissingData):
            faint = _out_of_range(evidence, share)
            return faint if faint is not None and faint.severity != "info" else lost
    return lost


def _lost_updates(evidence: Evidence, limit: float) -> Finding | None:
    layers, updates, grads = evidence.layers, evidence.samples("update"), evidence.samples("grad")
    names = [name for name in layers.matrices if layers.dtype(name) in _HALF_SPACING]
    if not names or len(updates.steps) < SEVERAL or evidence.warming_up:
        return None
    size, idle = updates.of("size", names), grads.of("zeros", names, updates.steps)
    lost = (updates.of("zeros", names) - idle) / (size - idle)
    # A user may record updates before rounding. Take them and the weights to be normal: the mean
    # distance to where a weight is rounded up is 1.44 times the least.
    reach = np.array([_HALF_SPACING[layers.dtype(name)] for name in names]) / np.log(2)
    ratio = updates.of("ratio", names)
    lost = np.where((ratio > 0) & (lost < NEAR), np.arctan(reach / ratio) / (np.pi / 2), lost)
    # Ignore the end of a learning rate decay, where updates are lost in any dtype.
    rates = evidence.rate
    if len(rates.steps):
        lost = lost[np.interp(updates.steps, *rates) >= rates.values.max() / 2]
    else:
        lost = lost[: len(lost) * 2 // 3]
    each = trends.nanmedian(lost)
    usual = float(trends.nanmedian(each))
    if not usual >= limit / 2:
        return None
    worst = [names[i] for i in np.argsort(-each) if each[i] >= min(limit, usual)]
    return Finding(
        "precision_underflow",
        tuple(map(layer_of, worst)),
        updates.steps[0],
        "info" if evidence.progress.thriving or usual < limit else "warning",
        f"{usual:.0%} of the updates are too small to change a {layers.dtype(worst[0])} weight, "
        "and are rounded away.",
        "Keep the weights in float32 and compute in half precision, or round stochastically.",
        {"lost_updates": usual},
        keys=tuple(f"update/{name}/zeros" for name in worst[:NAMED]),
    )


def _stuck_weights(evidence: Evidence) -> Finding | None:
    """Large 16-bit weights, such as a normalisation's scales, that no update has ever changed."""
    layers, params, grads = evidence.layers, evidence.samples("param"), evidence.samples("grad")
    names = [n for n in params.names if layers.dtype(n) in _HALF_SPACING and not is_bias(n)]
    if not names or evidence.length < SETTLED or len(params.steps) < SEVERAL or evidence.warming_up:
        return None
    still = np.all([np.ptp(params.of(f, names), axis=0) == 0 for f in ("min", "max", "std")], 0)
    trained = trends.nanmax(grads.of("abs_max", names)) > 0
    if evidence.groups:
        rated = [name for group in evidence.groups if group.rates.any() for name in group.arrays]
        trained &= np.isin(names, rated) & (params.of("optimized", names)[-1] > 0)
    else:
        # optax keeps no moments for the arrays that it is told to leave alone.
        has_moments = trends.nanmax(evidence.samples("optimizer").of("staleness", names)) > 0
        trained &= has_moments & ~still.all()
    if not (stuck := [name for name, flag in zip(names, still & trained, strict=True) if flag]):
        return None
    size = float(params.of("rms", stuck[:1])[0, 0])
    return Finding(
        "precision_underflow",
        tuple(map(layer_of, stuck)),
        params.steps[0],
        "warning",
        f"{len(stuck)} arrays get gradients and have never moved. {stuck[0]} is about {size:.2g}, "
        f"and in {layers.dtype(stuck[0])} every update of it is rounded away.",
        "Keep the weights in float32 and compute in half precision, or round stochastically.",
        {"arrays": len(stuck), "rms": size},
        keys=tuple(f"update/{name}/zeros" for name in stuck[:NAMED]),
    )


def _share_below(tally: Array, size: float) -> Array:
    bins = tally[..., :BINS]
    outer = np.maximum(np.abs(EDGES[:-1]), np.abs(EDGES[1:]))
    return bins[..., outer <= size].sum(axis=-1) / np.maximum(bins.sum(axis=-1), 1)


def _out_of_range(evidence: Evidence, limit: float) -> Finding | None:
    run, layers, progress = evidence.run, evidence.layers, evidence.progress
    grads = evidence.need("grad", "activation_grad")
    # Use the first samples only. Later, gradients of learnt examples underflow harmlessly.
    steps = grads.steps[:FEW]
    kinds = ("activation_grad", "grad")
    snapshots = list(run.snapshots(steps))
    kind = next((k for k in kinds if any(k in s.histograms for s in snapshots)), None)
    if kind is None:
        raise MissingData("the run has no histograms", "Leave histograms=True.")
    used = {run.model.get("autocast"), *map(layers.dtype, layers.matrices)}
    dtype = next((name for name in FORMATS if name in used), None)
    scales, smallest = evidence.series("loss_scale"), FORMATS[dtype or "float16"].smallest
    figures: dict[str, list[float]] = {}
    hit: dict[str, str] = {}
    for snapshot in (s for s in snapshots if kind in s.histograms):
        # Only one step's histograms are unpacked at a time, as those of many arrays are large.
        step, (names, data) = snapshot.step, snapshot.histograms.pop(kind)
        keep = [
            i for i, name in enumerate(names) if name in layers.weight or name in layers.matrices
        ]
        keep = keep[:: 1 + len(keep) // _MOST_LAYERS]
        scale = float(np.interp(step, *scales)) if len(scales.steps) else 1.0
        rows = shifted(data[keep], scale)
        for name in FORMATS:
            for label, lost in zip(("flushed", "overflowed"), shares_lost(rows, name), strict=True):
                figures.setdefault(f"{name}_{label}", []).append(float(trends.nanmedian(lost)))
        # Flushed values cannot be seen, so look for many values just above the dtype's minimum.
        faint, count = _share_below(rows, _THREE_BITS * smallest), rows[:, :BINS].sum(axis=1)
        cliff = not _share_below(rows, smallest).any() and (faint * count).sum() > _LEAST_FAINT
        if dtype or cliff:
            faint = np.where(count > 0, faint, 1.0 if faint.any() or not count.any() else 0.0)
            figures.setdefault("faint", []).append(float(faint.mean()) if keep else 0.0)
            hit |= {names[keep[i]]: kind for i in np.flatnonzero(faint >= limit)}
    shares = {name: float(trends.nanmedian(np.array(found))) for name, found in figures.items()}
    if shares.get("faint", 0) >= limit and hit:
        return Finding(
            "precision_underflow",
            tuple(name if kind != "grad" else layer_of(name) for name, kind in hit.items()),
            steps[0],
            "info" if progress.thriving or (progress.fits and len(scales.steps)) else "warning",
            f"{shares['faint']:.0%} of the gradient values are at the very bottom of "
            f"{dtype or 'float16'}'s range, where they keep three bits or less, or become zero.",
            evidence.advice(
                "Scale the loss (torch.amp.GradScaler), or compute in bfloat16.",
                jax="Scale the loss and unscale the gradients, or compute in bfloat16.",
            ),
            shares,
            keys=tuple(f"{kind}/{name}/rms" for name, kind in list(hit.items())[:NAMED]),
        )
    flushed, overflowed = shares["float16_flushed"], shares["float16_overflowed"]
    if not flushed + overflowed >= limit:
        return None
    return Finding(
        "precision_underflow",
        (),
        steps[0],
        "info",
        f"In a typical layer float16 would flush {flushed:.0%} of the gradient values to zero and "
        f"overflow {overflowed:.0%}; float8 (e5m2) would flush "
        f"{shares['float8_e5m2_flushed']:.0%}.",
        "Before moving to one of those formats, add loss scaling.",
        shares,
        keys=("grad/rms",),
    )


def replica_drift(evidence: Evidence, *, drift: float = 0.0) -> Finding | None:
    """Copies of a weight that should be equal on all workers are not."""
    run, (steps, values) = evidence.run, evidence.raw("replica/drift")
    events = run.events("replica_drift")
    if not len(steps) and not events:
        if any(event.data.get("size", 1) > 1 for event in run.events("world")):
            raise MissingData("the replicas were not compared", "gradvitals.watch compares them.")
        raise NotApplicable
    apart = values > drift
    if not apart.any() and not (events and (not drift or not len(steps))):
        return None
    arrays = list(dict.fromkeys(name for event in events for name in event.data.get("arrays", ())))
    count = f"{len(arrays)} of the arrays" if arrays else "Arrays"
    return Finding(
        "replica_drift",
        tuple(map(layer_of, arrays)),
        min([*steps[apart][:1], *(event.step for event in events[:1])]),
        "error",
        f"{count} that should be equal on every worker differ: each trains its own model.",
        "Average the gradients over the devices with jax.lax.pmean, and start from equal weights."
        if run.model.get("framework") == "jax"
        else "Check that every backward pass is synchronised (the DDP wrapper is called, no_sync "
        "is left before the last one), and that all workers share the rate and the "
        "decision to skip.",
        {"arrays": len(arrays), **({"drift": values[apart].max()} if apart.any() else {})},
        keys=("replica/drift",) if len(steps) else (),
    )
