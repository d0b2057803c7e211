"""Checks that each input is used, and has a sensible scale."""

from collections.abc import Iterator

import numpy as np

from gradvitals.core.errors import listed
from gradvitals.core.names import layer_of
from gradvitals.core.stats import stats
from gradvitals.tracking.checks.experiment import MOST_INPUTS, Experiment
from gradvitals.tracking.checks.failures import Obstacle
from gradvitals.tracking.checks.layout import Layout, is_mask
from gradvitals.tracking.checks.ranges import ids_beyond_table
from gradvitals.tracking.checks.setup import without_gradient
from gradvitals.tracking.diagnosis.evidence import MissingData
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.records import MODEL


def input_ignored(experiment: Experiment, layout: Layout) -> Iterator[Finding]:
    """The loss does not depend on an array of the batch, or ids lie beyond their table."""
    yield from ids_beyond_table(experiment)
    effects = experiment.effects
    if not effects:
        raise Obstacle("no array of the batch has values that can be varied")
    ignored = [name for name, e in effects.items() if not e.loss and not e.predictions]
    # A layer that is never called may be the one that was to read the input.
    idle = bool(without_gradient(experiment.base, experiment.subject))
    suspect = layout.blind or (idle and not experiment.subject.from_library)
    for name in ignored:
        x, received = experiment.subject.inputs[name], effects[name].model_inputs
        if x.ndim > 1 and is_mask(x):
            continue  # The checks of padding judge masks.
        rich = x.ndim > 1 and (x.dtype.kind == "f" or len(np.unique(x)) > 2)
        meant = (rich and suspect) or (bool(received) and "len" not in name)
        yield Finding(
            "input_ignored",
            (name,),
            None,
            "warning" if meant else "info",
            f"With other values in {name} the loss stays {experiment.given.loss:.6g}"
            + (", although the model receives it." if received else "."),
            "Follow it through the model: look for a variable that is overwritten, a result that "
            "is dropped, or a mask that hides everything."
            if meant
            else "That is fine unless the loss is meant to use it.",
            {"loss": experiment.given.loss},
        )
    if untried := list(experiment.subject.inputs)[MOST_INPUTS:]:
        raise MissingData(f"only {MOST_INPUTS} arrays are tried, and not {listed(untried)}")


def unscaled_input(experiment: Experiment, layout: Layout) -> Finding | None:
    """The input is far from unit scale, and the model does not normalise it."""
    subject = experiment.subject
    for source in layout.sources:
        if isinstance(source.key, int) or source.values.ndim < 2:
            continue
        found = stats(source.values.astype(float))
        if not found.rms > 20:
            continue
        owners = {layer_of(name) for name in subject.parameters}
        layers = [(name, x) for name, x in experiment.detailed.outputs if name in owners]
        layers = layers[:2] or [(MODEL, experiment.predictions)]
        if float(stats(layers[0][1]).rms) < 3:
            continue
        cancelled = any("Norm" in subject.modules.get(name, "") for name, _ in layers)
        return Finding(
            "unscaled_input",
            (layers[0][0],),
            None,
            "info" if cancelled else "warning",
            f"The input {source.input} has mean {found.mean:.3g} and spread {found.std:.3g}, while "
            "initialisations and learning rates assume about 0 and 1.",
            "Standardise each feature with the training set's mean and standard deviation.",
            {"rms": found.rms},
        )
    return None
