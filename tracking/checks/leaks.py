"""Checks that a prediction depends on no later token, other packed text or padding."""

import numpy as np

from gradvitals.core import wiring
from gradvitals.core.backend import Array
from gradvitals.core.graph.losses import body
from gradvitals.core.graph.ops import Op, downstream
from gradvitals.tracking.checks.boundaries import padded, padding_in, segments_in
from gradvitals.tracking.checks.experiment import Experiment
from gradvitals.tracking.checks.layout import Layout, Source, is_mask
from gradvitals.tracking.checks.reach import (
    counted_positions,
    enters_at,
    moved_by,
    reach_ahead,
    reach_along,
    reach_of,
)
from gradvitals.tracking.diagnosis.evidence import MissingData
from gradvitals.tracking.diagnosis.finding import Finding


def future_leak(experiment: Experiment, layout: Layout) -> Finding | None:
    """In a next-token model, a position depends on a later token or on another packed sequence."""
    causal = experiment.options.causal
    if causal is False:
        raise MissingData("causal=False")
    source = layout.predicted
    if causal and source is None:
        source = next(reversed(layout.sequences), None)
    ahead = layout.next_token[1].by if layout.next_token else 1
    if source is None or (ahead <= 0 and not causal):
        raise MissingData(
            "the targets are not the next values of an input sequence",
            "If no position may see a later one, pass causal=True.",
        )
    if not (reach := reach_ahead(layout, source, max(ahead, 1))).share:
        return _across_sequences(layout, source)
    return Finding(
        "future_leak",
        enters_at(layout, reach),
        None,
        "error",
        f"Changing only later tokens moved {reach.share:.0%} of the predictions tried, by "
        f"up to {reach.size:.2g} of their size. The model can read what it is to predict.",
        "Give attention a causal mask (is_causal=True), pad convolutions on the left only, and "
        "take no mean or norm over positions.",
        reach.evidence,
    )


def _across_sequences(layout: Layout, source: Source) -> Finding | None:
    if (segments := segments_in(layout, source)) is None:
        return None
    padding = padding_in(layout, source)
    real = np.ones(segments.shape, bool) if padding is None else ~padding
    first = np.where(real, segments, segments.max()).min(1, keepdims=True)
    later = (segments > first) & real & counted_positions(layout, source)
    if not later.any():
        return None
    if not (reach := reach_along(layout, source, segments == first, later)).share:
        return None
    return Finding(
        "future_leak",
        enters_at(layout, reach),
        None,
        "warning",
        f"The rows hold packed sequences, and changing the first moved {reach.share:.0%} of the "
        f"predictions in the others, by up to {reach.size:.2g} of their size.",
        "Give attention a block-diagonal mask. Position ids that restart do not make one.",
        reach.evidence,
    )


def padding_leak(experiment: Experiment, layout: Layout) -> Finding | None:
    """The content of padded positions changes the predictions at real ones."""
    for source, padding in padded(layout):
        if isinstance(source.key, str) and source.values.ndim == 2:
            raise MissingData("no embedding of the tokens was seen")
        trial = layout.disturbing((source, _surely_padding(layout, source, padding)))
        moved, beside = moved_by(experiment, trial), ~padding & padding.any(1, keepdims=True)
        aligned, pooled = layout.by_position(moved, source, trailing=1), False
        if aligned is not None and layout.predicted in (None, source):
            protected = (beside & counted_positions(layout, source))[:, : aligned.shape[1]]
        elif moved.shape == padding.shape and not layout.batch_axis:
            aligned, protected = moved[..., None], beside
        else:
            aligned, protected, pooled = _by_example(layout, moved), padding.any(1), True
        if not protected.any():
            continue
        reach = reach_of(experiment, aligned, trial, protected)
        if not reach.share:
            continue
        without = _change_without(layout, padding) if pooled else np.inf
        if without is not None and without < max(1e-5, 4 * experiment.subject.precision):
            continue  # Vectors of zeros add nothing to a sum.
        masked = any(
            effect.predictions and is_mask(layout.inputs[name])
            for name, effect in experiment.effects.items()
            if name in layout.inputs
        )
        by_design = bool(experiment.base.found("convolution", "fourier")) and (
            masked or experiment.subject.from_library or (pooled and _takes_maximum(experiment))
        )
        # Padding before a window of fixed length is the start of the text, and is meant to be read.
        by_design |= without is None and padding[:, 0].any() and not masked
        is_local = not (pooled and layout.predicted is None) and _has_local_layer(experiment)
        return Finding(
            "padding_leak",
            enters_at(layout, reach._replace(protected=beside) if pooled else reach, pooled),
            None,
            "info" if by_design else "warning",
            f"Changing only the {padding.sum()} padded positions of {source.input} moved "
            f"{reach.share:.0%} of the real predictions beside them, by up to {reach.size:.2g} of "
            "their size. So a result depends on "
            + ("the padding alone." if layout.blind else "how much padding its batch has."),
            "Pass the padding mask to attention and check its polarity, leave padding out of "
            "pooling, and pack the sequences of a recurrent layer, or read its last real position.",
            reach.evidence | {"local": 1.0} if is_local else reach.evidence,
        )
    return None


def _has_local_layer(experiment: Experiment) -> bool:
    """Convolutions and recurrent layers read the padding beside a text, and not all of it."""
    ops = body(graph) if (graph := experiment.given.graph) else ()
    return any(op.kind in ("convolution", "recurrent") or op.options.get("recurs") for op in ops)


def _takes_maximum(experiment: Experiment) -> bool:
    """The maximum of a convolution's results shows that there is padding, but not how much."""
    ops = body(graph) if (graph := experiment.given.graph) else set()
    after = downstream(op for op in ops if op.kind == "convolution") & ops
    return any(op.trained and _is_over_all_positions(op) for op in after)


def _is_over_all_positions(op: Op) -> bool:
    if "max_pool" in op.name or op.name == "reduce_window_max":
        return any(a > b == 1 for a, b in zip(op.inputs[0].shape, op.shape, strict=False))
    return op.kind == "max" and not any(x.kind == "sum" and x.size > 1 for x in op.after())


def _by_example(layout: Layout, moved: Array) -> Array:
    if (axis := layout.axis_in(moved)) is not None:
        return np.moveaxis(moved, axis, 0)
    if (
        layout.predicted is None
        or (found := layout.by_position(moved, layout.predicted, 1)) is None
    ):
        raise MissingData("the predictions are not one for each example")
    return found


def _change_without(layout: Layout, padding: Array) -> float | None:
    """How far the shortest example's predictions move without its padding. None if it is needed."""
    row, experiment = int(padding.sum(1).argmax()), layout.experiment
    if layout.batch_axis or layout.predicted:
        return np.inf
    whole = {name: x[[row] * len(x)] for name, x in layout.by_example.items()}
    cut = {n: x[:, ~padding[row]] if x.shape[:2] == padding.shape else x for n, x in whole.items()}
    try:
        runs = [experiment.run(inputs=x, mode="steady") for x in (whole, cut)]
    except MissingData:
        return None
    before, after = (run.predictions for run in runs)
    # Copies of one example have no variance to normalise by.
    if (
        runs[0].found("batch_statistics")
        or before is None
        or after is None
        or before.shape != after.shape
    ):
        return np.inf
    return float(wiring.change(before, after).max())


def _surely_padding(layout: Layout, source: Source, padding: Array) -> Array:
    """Without the first of each run at the end, if that could be a real end-of-text token."""
    stated = any(is_mask(x) or x.ndim == 1 for x in layout.by_example.values())
    if stated or layout.predicted is not source or not padding[:, -1].any():
        return padding
    return padding & np.pad(padding, ((0, 0), (1, 0)))[:, :-1]
