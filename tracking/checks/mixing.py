"""The check that one example's prediction does not depend on another example."""

import re

import numpy as np

from gradvitals.core import wiring
from gradvitals.core.graph.links import rows_picked
from gradvitals.tracking.checks.experiment import Experiment
from gradvitals.tracking.checks.failures import Obstacle
from gradvitals.tracking.checks.layout import Layout
from gradvitals.tracking.checks.reach import Reach, enters_at, moved_by, reach_along
from gradvitals.tracking.diagnosis import wiring_findings as worded
from gradvitals.tracking.diagnosis.evidence import MissingData
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.mistakes import place_of
from gradvitals.tracking.records import MODEL

_NORM_SCALE = re.compile(r"gamma|batch_?norm|(\b|_)bn", re.IGNORECASE)
_FEW_ROWS = 4
_LOOK = (
    "Look there for a softmax, mean or norm over the wrong axis, a view or reshape in place of a "
    "transpose, or a missing batch_first=True."
)


def examples_mixed(experiment: Experiment, layout: Layout) -> Finding | None:
    """One example's prediction depends on another example."""
    if found := _edges_between_graphs(layout) or _first_rows_only(layout):
        return found
    if (reach := _reach_of_example(experiment, layout)) is None:
        if layout.blind:
            return _inside(layout)
        return _softmax_over_examples(experiment, layout) or _shared_extreme(experiment, layout)
    if is_graph(layout):
        raise MissingData("the rows are linked, as the nodes of a graph are")
    if _is_contrastive(layout):
        raise MissingData("the predictions compare the examples, as in a contrastive loss")
    if _is_one_text(layout):
        raise MissingData("the batch is one sequence")
    if _mixed_before_the_model(layout, reach):
        raise MissingData("the loss function mixes examples before the model, as mixup does")
    if experiment.base.found("opaque") and any(
        map(_NORM_SCALE.search, experiment.subject.parameters)
    ):
        raise MissingData("the model seems to have a BatchNorm whose statistics cannot be held")
    maybe_transposed = not layout.certain and _positions_are_independent(layout)
    return Finding(
        "examples_mixed",
        enters_at(layout, reach),
        None,
        "info" if maybe_transposed else "error",
        f"Changing one example moved the predictions of others by up to {reach.size:.2g} of their "
        "size." + " That is right only if the examples are on axis 1." * maybe_transposed,
        "Pass batch_first=True to the layer, or state the batch_axis to check."
        if maybe_transposed
        else _LOOK,
        reach.evidence,
    )


def _reach_of_example(experiment: Experiment, layout: Layout) -> Reach | None:
    """Change the first example and then the last. The result is None if no other one moves."""
    count = layout.examples
    if count < 2:
        gap = MissingData if experiment.options.from_training else Obstacle
        raise gap("the batch has one example")
    if not layout.sources:
        experiment.require_predictions()
        if any(effect.predictions for effect in experiment.effects.values()):
            raise MissingData("the model regroups the examples, as when pairs share one batch")
        raise Obstacle("no input that can be varied reaches the predictions")
    for example in (0, count - 1):
        others = np.arange(count) != example
        trial = layout.disturbing(*((source, ~others) for source in layout.sources))
        moved = moved_by(experiment, trial)
        axes = [axis for axis, length in enumerate(moved.shape[:2]) if length == count]
        if not axes:
            if len(moved) % count:
                raise MissingData("the predictions are not one for each example")
            rows = moved.reshape(len(moved), -1).max(1) > experiment.tolerance
            if rows.sum() <= len(moved) // count:
                continue
            if rows.sum() < 2 * len(moved) // count:
                raise MissingData("the predictions are not one for each example")
            moved, axes = moved.reshape(count, -1, *moved.shape[1:]), [0]
        # Similarities between examples have the changed one in a row and in a column.
        apart = moved
        for axis in axes:
            apart = np.compress(others, apart, axis)
        if apart.max(initial=0) > experiment.tolerance:
            moved = np.moveaxis(moved, layout.axis_in(moved) or 0, 0)
            places = moved[others].reshape(count - 1, moved.shape[1] if moved.ndim > 2 else 1, -1)
            share = float(np.mean(places.max(-1) > experiment.tolerance))
            return Reach(float(apart.max()), share, trial, others)
    return None


def _edges_between_graphs(layout: Layout) -> Finding | None:
    """There is a target for each graph of a batch, and edges lead from one into another."""
    ints = {name: x for name, x in layout.inputs.items() if x.dtype.kind in "iu" and x.size}
    graphs = max((len(x) for n, x in layout.inputs.items() if layout.is_target(n)), default=0)
    # One more graph may hold the padding.
    numberings = (x for x in ints.values() if x.ndim == 1 and x[-1] in (graphs - 1, graphs))
    if (owners := next((x for x in numberings if len(x) > 2 * graphs > 2), None)) is None:
        return None
    # Two features of each node, or of each graph, could pass for edges.
    pairs = {n: x for n, x in ints.items() if x.ndim == 2 and min(x.shape) == 2}
    pairs = {n: x for n, x in pairs.items() if max(x.shape) not in (graphs, len(owners))}
    # So could two features of each edge, but then the edges themselves are there too.
    for name, x in pairs.items() if len(pairs) == 1 else ():
        if share := wiring.crossing_share(owners, x if len(x) == 2 else x.T):
            message = f"{share:.0%} of the edges join nodes of different graphs of the batch."
            advice = "Add to each graph's edges the number of nodes of all the graphs before it."
            evidence = {"share": share}
            return Finding("examples_mixed", (name,), None, "warning", message, advice, evidence)
    return None


def _first_rows_only(layout: Layout) -> Finding | None:
    """All the indices into the batch's rows pick the first few, again and again."""
    graph, names = layout.experiment.given.graph, layout.experiment.given.names
    for rows, picks in rows_picked(graph).items() if graph else ():
        own = [names.get(indices, "") if indices else "" for _, indices in picks]
        # A sorting, or a choice of the rows to train on, picks none twice.
        given = [x for name in own if len(np.unique(x := layout.inputs.get(name, ()))) < np.size(x)]
        if not given or not all(own) or min(map(np.min, given)) < 0:
            continue
        end = max(map(np.max, given)) + 1
        # The later rows may be padding, to the first of which all the padding's edges lead.
        is_padded = end > 2 and any(np.mean(x == end - 1) > 1 / _FEW_ROWS for x in given)
        if 1 < end <= rows / _FEW_ROWS and min(map(np.size, given)) >= rows and not is_padded:
            return Finding(
                "examples_mixed",
                place_of(picks[-1][0]),
                None,
                "warning",
                f"Indices from the batch pick only the first {end} of its {rows} rows, again and "
                "again.",
                "If they are a mask, make them booleans."
                if end == 2
                else "If they are edges, add to each graph's the number of nodes before it.",
                {"rows": rows, "reached": end},
            )
    return None


def _inside(layout: Layout) -> Finding | None:
    """The input moves no prediction, but one example moves a layer's output for the others."""
    first = np.arange(layout.examples) == 0
    trial = layout.disturbing(*((source, first) for source in layout.sources))
    if (where := enters_at(layout, Reach(0.0, 0.0, trial, ~first))) == (MODEL,):
        return None
    message = (
        "Changing one example moves this layer's output for the others, and no prediction at all. "
        "So the layer runs along the examples instead of the positions."
    )
    return Finding("examples_mixed", where, None, "error", message, _LOOK)


def _shared_extreme(experiment: Experiment, layout: Layout) -> Finding | None:
    """The largest value of the whole batch, which was held so far, scales every example."""
    base, count, before = experiment.base, layout.examples, experiment.predictions
    extremes = [not x.ndim for x in base.couplings]
    if not any(extremes) or base.found("quantised") or (axis := layout.axis_in(before)) is None:
        return None
    # It lies in one of the halves. If it only steadies an exponential, it cancels.
    for changed in (np.arange(count) < count // 2, np.arange(count) >= count // 2):
        trial = layout.disturbing(*((source, changed) for source in layout.sources))
        pairs = zip(extremes, base.couplings, experiment.run(**trial).couplings, strict=False)
        held = [new if is_extreme else old for is_extreme, old, new in pairs]
        after = experiment.run(held=held, **trial).predictions
        if after is None or after.shape != before.shape:
            break
        size = float(np.compress(~changed, wiring.change(before, after), axis).max())
        if size > max(experiment.tolerance, 1e-3, 30 * experiment.subject.precision):
            reach = Reach(size, 1.0, trial | {"held": held}, ~changed)
            return Finding(
                "examples_mixed",
                enters_at(layout, reach),
                None,
                "warning",
                "The model uses the largest or smallest value of the whole batch. Changing half "
                f"of the examples moved the predictions of the others by {size:.2g} of their size.",
                "Give that max or min an axis, or use a constant from the training set.",
                {"change": size},
            )
    return None


def is_graph(layout: Layout) -> bool:
    """Whether the rows of the batch are linked by edges or by an adjacency matrix."""
    count, base = layout.examples, layout.experiment.base
    if layout.next_token is not None:
        return False
    for name, x in layout.inputs.items():
        edges = name not in layout.by_example and x.dtype.kind in "iu" and len(x) > 1
        # A sequence's flattened labels are small integers too, but do not reach the predictions.
        edges = edges and not (layout.sequences and layout.is_target(name))
        beside = any(source.input != name for source in layout.sources)
        square = x.shape == (count, count) and not layout.sequences
        if (edges and x.max() < count) or (square and beside and np.mean(x == 0) > 0.3):
            return True
    graph = layout.experiment.given.graph
    for links, rows, *_ in (
        op.inputs for op in (graph.live if graph else ()) if op.kind == "product"
    ):
        if links.shape == (count, count) and not links.trained and rows.is_activation:
            return True
    return bool(base.found("scatter")) and not base.found("routing") and not layout.sequences


def _is_contrastive(layout: Layout) -> bool:
    """Whether the predictions' columns stand for examples, as far as the targets tell."""
    base, count = layout.experiment.base, layout.examples
    if layout.experiment.predictions.ndim != 2 or base.classes < count - 1:
        return False
    if base.targets and (classes := base.targets.classes) is not None:
        return len(np.unique(classes)) in (1, len(classes)) and not any(
            map(layout.is_target, layout.inputs)
        )
    return (
        base.classes in (count, 2 * count)
        and layout.experiment.predictions.shape[0] == base.classes
    )


def _is_one_text(layout: Layout) -> bool:
    targets = layout.experiment.base.targets
    if targets is None or targets.classes is None or targets.classes.ndim != 1:
        return False
    rows = targets.classes[None], targets.counted[None]
    ids = [x[None] for x in layout.experiment.base.lookups if x.ndim == 1]
    return any(wiring.shift_of(x, *rows) for x in ids)


def _mixed_before_the_model(layout: Layout, reach: Reach) -> bool:
    experiment = layout.experiment
    shapes = {wiring.sketch(x).shape for x in layout.by_example.values()}
    received = experiment.held(**reach.trial).model_inputs
    pairs = zip(experiment.base.model_inputs or (), received or (), strict=False)
    return not layout.batch_axis and any(
        before.shape in shapes and (before != after)[reach.protected].any()
        for before, after in pairs
    )


def _positions_are_independent(layout: Layout) -> bool:
    for source in layout.sequences[:1]:
        first = np.broadcast_to(np.arange(source.values.shape[1]) == 0, source.values.shape[:2])
        try:
            return not reach_along(layout, source, first, ~first).share
        except MissingData:
            break
    return False


def _softmax_over_examples(experiment: Experiment, layout: Layout) -> Finding | None:
    targets, x = experiment.base.targets, experiment.predictions
    if not targets or targets.softmax_axis is None or targets.softmax_axis != layout.axis_in(x):
        return None
    labelled = any(
        y.shape in (x.shape[:-1], x.shape) and layout.is_target(name)
        for name, y in layout.inputs.items()
    )
    # A ranking loss takes a softmax over one score for each example.
    paired = (
        experiment.base.found("broadcast", "pairwise") or x.ndim < 2 or x.shape[-1] in (1, len(x))
    )
    if not labelled or paired or not (sites := experiment.base.found("softmax_over_examples")):
        return None
    return worded.softmax_over_examples(layout.examples).at([sites[0].source])
