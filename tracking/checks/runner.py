"""Run the checks on a subject, and rank what they find."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from gradvitals.core.errors import first_line, own_failure
from gradvitals.tracking.checks import gradient, inputs, leaks, losses, mixing, ranges, setup
from gradvitals.tracking.checks.experiment import Experiment, Options
from gradvitals.tracking.checks.failures import Obstacle, is_ours
from gradvitals.tracking.checks.layout import Layout
from gradvitals.tracking.checks.subject import OwnGradient, Subject
from gradvitals.tracking.diagnosis.evidence import MissingData
from gradvitals.tracking.diagnosis.finding import SEVERITIES, UNCHECKED, Finding
from gradvitals.tracking.diagnosis.mistakes import MISTAKES, mistakes_in
from gradvitals.tracking.diagnosis.verdict import Diagnosis

Check = Callable[[Experiment, Layout], Finding | Iterable[Finding] | None]

CHECKS: tuple[Check, ...] = (
    setup.nonfinite,
    gradient.wrong_gradient,
    setup.unregistered_parameter,
    losses.loss_broadcast,
    mixing.examples_mixed,
    losses.labels_misaligned,
    leaks.future_leak,
    leaks.padding_leak,
    inputs.input_ignored,
    losses.double_softmax,
    ranges.wrong_loss_input,
    ranges.bounded_output,
    ranges.uniform_noise,
    setup.no_gradient,
    setup.not_updated,
    losses.padding_counted,
    setup.wrong_mode,
    inputs.unscaled_input,
    losses.initial_loss,
    losses.accumulation_mismatch,
)
"""Causes come before what they can cause."""
_BY_KIND = {check.__name__: check for check in CHECKS}
KINDS = tuple(dict.fromkeys([*_BY_KIND, *(mistake.__name__ for mistake in MISTAKES)]))
_OVERFIT_STEPS = 200


def run_checks(
    make: Callable[[], Subject], options: Options, kinds: Collection[str] = KINDS, overfit: int = 0
) -> Diagnosis:
    """The findings of some checks. An error in the user's own, unchanged pass is raised."""
    kinds = [k for k in KINDS if k in kinds]
    found, caveats = list[Finding](), list[str]()

    def apply(kind: str, check: Check) -> None:
        try:
            result = check(experiment, layout)
            # A check may find something before it has to give up.
            for finding in [result] if isinstance(result, Finding) else result or ():
                found.append(finding)
        except MissingData as gap:
            found.append(_unchecked(kind, gap.what, gap.advice))
            caveats.extend([gap.what] * isinstance(gap, Obstacle))
        except Exception as error:
            caveats.insert(0, why_failed(error))
            found.append(_unchecked(kind, caveats[0]))

    with np.errstate(all="ignore"):
        try:
            experiment = Experiment(subject := make(), options)
            layout, given = Layout(experiment), experiment.given
        except Obstacle as gap:
            return unchecked(kinds, gap.what, gap.advice)
        kinds = [k for k in kinds if k != "wrong_gradient" or isinstance(subject, OwnGradient)]
        # What the graph shows by itself needs no experiment.
        shown = {f.kind: f for f in mistakes_in(given.graph)} if given.graph else {}
        for kind in kinds:
            if kind in shown:
                found.append(shown[kind])
            else:
                apply(kind, _BY_KIND.get(kind, lambda *_: experiment.require_operations()))
        if overfit and np.isfinite(given.loss) and given.gradient.any():
            steps = _OVERFIT_STEPS if overfit is True else overfit
            apply("loss_not_decreasing", lambda *_: setup.overfit(experiment, steps))
    found.sort(key=lambda finding: (SEVERITIES.index(finding.severity), not finding.checked))
    passed = [kind for kind in kinds if kind not in {finding.kind for finding in found}]
    return Diagnosis(found, passed=passed, caveat=next(iter(caveats), ""))


def unchecked(kinds: Iterable[str], why: str, advice: str = "") -> Diagnosis:
    """The result of checks that could not begin."""
    return Diagnosis([_unchecked(kind, why, advice) for kind in kinds], caveat=why)


def why_failed(error: Exception) -> str:
    """What to tell the user of an error that ended an experiment."""
    if is_ours(error):
        return own_failure("checking the wiring", error)
    return f"the step could not be repeated ({first_line(error)})"


def _unchecked(kind: str, why: str, advice: str = "") -> Finding:
    return Finding(kind, (), None, "info", f"{UNCHECKED}{why}.", advice)
