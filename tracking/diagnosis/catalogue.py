"""Each kind of finding, declared once: its rule, what it can cause, and the steps it needs."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.rules import (
    attention,
    data,
    evaluation,
    flow,
    losses,
    numerics,
    optimizer,
    order,
    outputs,
    reach,
    resumes,
    spikes,
    state,
    structure,
    units,
    updates,
    wiring,
)
from gradvitals.tracking.diagnosis.scales import FEW, LONG, RECENT, SHORT

Rule: TypeAlias = Callable[..., Finding | Iterable[Finding] | None]
"""A function of `Evidence`. Its name is its kind, and its keyword defaults are its thresholds."""


class Kind(NamedTuple):
    rule: Rule
    explains: tuple[str, ...] = ()
    """The kinds that it can cause."""
    steps: int = SHORT
    """How many the rule needs before its silence means anything."""


STALL = ("updates_too_small", "loss_not_decreasing")
_CUT_OFF = ("no_gradient", "not_updated", "posterior_collapse", *STALL)
_UNSTABLE = ("always_clipped", "loss_spike", "overfitting", *STALL)
_LARGE = ("exploding_gradient", "updates_too_large")
_FADED = ("dead_units", "vanishing_gradient")
_DAMPED = ("epsilon_dominates", "precision_underflow")
_UNREAD = ("input_ignored", "no_gradient", "epsilon_dominates", *STALL)
_BLOW_UP = (
    *(*_LARGE, "saturated_units", "dead_units"),
    *("attention_logit_growth", "attention_collapse", *_UNSTABLE),
)
_GAP = ("overfitting", "bad_running_stats")

_KINDS = (
    Kind(state.weights_not_loaded, (*_GAP, *STALL), steps=1),
    Kind(wiring.unregistered_parameter, ("wrong_mode", *STALL), steps=2),
    Kind(wiring.of_graph("constant_softmax"), (*_FADED, "input_ignored", *_CUT_OFF), steps=1),
    Kind(wiring.of_graph("loss_broadcast"), STALL, steps=1),
    Kind(wiring.examples_mixed, (*_UNREAD, "label_leak"), steps=1),
    Kind(wiring.labels_misaligned, (*STALL, "label_leak"), steps=1),
    Kind(wiring.future_leak, ("label_leak", "overfitting"), steps=1),
    Kind(wiring.of_graph("wrong_axis"), ("overfitting", *STALL), steps=1),
    Kind(wiring.of_graph("uniform_noise"), ("posterior_collapse", "eval_inputs_differ"), steps=1),
    Kind(wiring.padding_counted, ("label_leak",), steps=1),
    Kind(wiring.padding_leak, _UNREAD, steps=1),
    Kind(wiring.input_ignored, _UNREAD[1:], steps=1),
    Kind(wiring.eos_masked, steps=1),
    Kind(wiring.wrong_mode, _GAP, steps=1),
    Kind(data.data_modified, ("eval_inputs_differ", *_GAP, *_BLOW_UP)),
    Kind(state.stale_closure, (*_GAP, "repeated_batch", "repeated_randomness", *_CUT_OFF), 2),
    Kind(state.repeated_randomness, ("repeated_batch", "label_leak", "overfitting")),
    Kind(wiring.repeated_batch, ("label_leak", "eval_inputs_differ", *_GAP), steps=2),
    Kind(order.clipped_before_unscaling, ("always_clipped", *_DAMPED, *_CUT_OFF)),
    Kind(order.clipping_misplaced, (*_LARGE, "stale_second_moment", *_UNSTABLE)),
    Kind(order.accumulation_mismatch, _UNSTABLE, steps=FEW),
    Kind(state.state_lost, (*_LARGE, "stale_second_moment", "schedule_mismatch", *_UNSTABLE)),
    Kind(resumes.data_repeated, ("loss_spike",), steps=2),
    Kind(optimizer.schedule_mismatch, ("not_updated", "precision_underflow", *_LARGE, *_UNSTABLE)),
    Kind(
        optimizer.weight_decay_dominates,
        (*_BLOW_UP, *_FADED, *_DAMPED, *_CUT_OFF, *_GAP),
    ),
    Kind(optimizer.stale_second_moment, (*_LARGE, *_UNSTABLE)),
    Kind(numerics.replica_drift, ("loss_not_decreasing",), steps=1),
    Kind(order.stale_gradient, (*_LARGE, "saturated_units", "gradient_ascent", *_UNSTABLE), 3),
    Kind(outputs.double_softmax, _CUT_OFF),
    Kind(data.unscaled_input, ("initial_loss", *_LARGE, "saturated_units", *_UNSTABLE), steps=1),
    Kind(outputs.wrong_loss_input, (*_BLOW_UP, "gradient_ascent", "output_logit_drift")),
    Kind(data.unscaled_target, _BLOW_UP),
    Kind(outputs.bounded_output, ("saturated_units", *_FADED, *_CUT_OFF)),
    Kind(
        structure.excessive_dropout,
        ("dead_units", "exploding_gradient", "initial_loss", *_UNSTABLE),
    ),
    Kind(
        data.unshuffled_data,
        (*_LARGE, "stale_second_moment", "eval_inputs_differ", "bad_running_stats", *_UNSTABLE),
    ),
    Kind(losses.gradient_ascent, (*_BLOW_UP, "output_logit_drift")),
    Kind(structure.missing_activation, STALL, steps=1),
    Kind(units.identical_units, (*_FADED, *_CUT_OFF)),
    Kind(numerics.precision_underflow, ("dead_units", *_CUT_OFF)),
    Kind(units.saturated_units, ("vanishing_gradient", "exploding_gradient", *_CUT_OFF), steps=1),
    Kind(units.dead_units, ("vanishing_gradient", *_CUT_OFF), steps=FEW),
    Kind(flow.vanishing_gradient, ("epsilon_dominates", *_CUT_OFF)),
    Kind(flow.exploding_gradient, ("updates_too_large", *_CUT_OFF, *_UNSTABLE)),
    Kind(
        updates.updates_too_large,
        ("vanishing_gradient", "exploding_gradient", "saturated_units", *_CUT_OFF, *_UNSTABLE),
    ),
    Kind(losses.posterior_collapse, (*_FADED, "no_gradient", *STALL), steps=LONG),
    Kind(wiring.initial_loss, ("always_clipped", *STALL), steps=1),
    Kind(
        attention.attention_logit_growth,
        ("attention_collapse", "vanishing_gradient", "exploding_gradient", *_UNSTABLE),
    ),
    Kind(attention.attention_collapse, ("vanishing_gradient", *_UNSTABLE)),
    Kind(attention.router_collapse, ("no_gradient", *STALL)),
    Kind(attention.output_logit_drift, ("loss_spike",)),
    Kind(reach.no_gradient, STALL),
    Kind(updates.always_clipped, ("not_updated", "epsilon_dominates", *STALL)),
    Kind(optimizer.epsilon_dominates, STALL),
    Kind(reach.not_updated, STALL, steps=FEW),
    Kind(updates.updates_too_small, ("loss_not_decreasing",), steps=RECENT),
    Kind(spikes.loss_spike, ("loss_not_decreasing",), steps=RECENT),
    Kind(evaluation.eval_inputs_differ, (*_GAP, "loss_not_decreasing")),
    Kind(evaluation.bad_running_stats, ("overfitting",)),
    Kind(numerics.nonfinite, STALL, steps=1),
    Kind(wiring.label_leak),
    Kind(evaluation.overfitting),
    Kind(losses.loss_not_decreasing, steps=LONG),
)
CATALOGUE = {kind.rule.__name__: kind for kind in _KINDS}
"""If faults begin on one step, the first that is listed is the root.

A NaN, and units killed by a large update, stay separate findings: they persist after their cause.
"""


def explains(cause: str) -> tuple[str, ...]:
    """The kinds that a kind can cause. A user's own causes none."""
    return CATALOGUE[cause].explains if cause in CATALOGUE else ()
