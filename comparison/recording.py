"""Make a trace: run the model, check that it is deterministic, and measure its rounding noise."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from gradvitals.comparison.blame import is_ours
from gradvitals.comparison.drift import with_real_values
from gradvitals.comparison.operation_log import OperationLog
from gradvitals.comparison.recorder import Recorder
from gradvitals.comparison.trace import Feed, Trace
from gradvitals.core.backend import HOST, Array
from gradvitals.core.difference import identical, precision
from gradvitals.core.errors import explained, own_failure, warn_user, warnings_ignored
from gradvitals.core.rounding import EPS32, Noise, allowance, rms
from gradvitals.tracking.records import MODEL

_BFLOAT16_BITS = 7


class Subject(Protocol):
    """A model with its inputs and loss, as they were when `trace` was called."""

    def run(self, recorder: Recorder, *, dtype: str | None = None, reseed: bool = False) -> Trace:
        """Run it, in another float dtype or with other random numbers if asked."""

    def run_as_given(self) -> Trace:
        """Run it as the user would, with its compiled code and its wrappers."""


def record(subject: Subject, *, calibrate: bool) -> Trace:
    start = random.getstate(), np.random.get_state()

    @contextlib.contextmanager
    def same_draws() -> Iterator[None]:
        now = random.getstate(), np.random.get_state()
        try:
            random.setstate(start[0])
            np.random.set_state(start[1])
            yield
        finally:
            random.setstate(now[0])
            np.random.set_state(now[1])

    def run(recorder: Recorder, dtype: str | None = None) -> Trace:
        with same_draws():
            return subject.run(recorder, dtype=dtype)

    def second_run(feed: Feed, since: int = 0) -> Trace:
        """Run forward only, on other random numbers, and record the operations."""
        log = OperationLog(since)
        try:
            with same_draws():
                found = subject.run(Recorder(feed, log=log), reseed=True)
        except Exception as error:
            with same_draws():
                found = subject.run(Recorder(feed), reseed=True)
            # The model runs without the log, so the log is at fault.
            cause = explained("tracing operations", error)
            warn_user(f"the model's operations were not traced, only its modules: {cause}")
            return found
        return replace(found, operations=log.operations)

    def with_operations(trace: Trace, second: Trace, feed: Feed) -> Trace:
        for one, other in zip(trace.calls, second.calls, strict=False):
            again = dict(other.slots())
            for place, slot in one.slots():
                slot.operation = again.get(place, slot).operation
        return replace(
            trace,
            operations=second.operations,
            operations_from=lambda since: second_run(feed, since).operations,
        )

    def rerun(feed: Feed) -> Trace:
        again = run(Recorder(feed))
        return with_operations(again, second_run(feed), feed) if unstable is None else again

    trace, second = run(Recorder()), second_run({})
    unstable = _first_change(trace, second)
    if unstable is None:
        trace = with_operations(trace, second, {})
    if not trace.calls:
        raise ValueError("the model returned no arrays, so there is nothing to trace")
    if unstable is not None:
        warn_user(
            f"the model is not deterministic: {unstable!r} gave another result on a second run. "
            "Turn dropout off (model.eval(), deterministic=True or eqx.nn.inference_mode)"
        )
    trace = replace(trace, deterministic=unstable is None, calibrated=calibrate, rerun=rerun)
    # The noise is measured first, so that a miscompiled reference does not widen the tolerances.
    if calibrate:
        _calibrate(trace, run)
    with same_draws():
        trace = with_real_values(trace, subject.run_as_given())
    before = trace.parameters
    state = {n: s for n, s in trace.state.items() if not identical(s.value, before.get(n, s.value))}
    return replace(trace, state=state)


def _calibrate(trace: Trace, run: Callable[[Recorder, str | None], Trace]) -> None:
    def measure(bits: int | None, dtype: str | None) -> Exception | None:
        """Note the noise of one run. Returns the error if the model cannot run in this way."""
        try:
            with warnings_ignored():
                other = run(Recorder(bits=bits), dtype)
            _note_noise(trace, other, "gain" if bits else "rerun", 2.0 ** (bits or 0))
        except Exception as error:
            if not is_ours(error):
                return error
            warn_user(own_failure("measuring the model's rounding noise", error))
        return None

    floats = [*trace.parameters.values(), *(s.value for s in trace.calls[-1].outputs.values())]
    epsilons = [eps for x in floats if (eps := precision(x, HOST)[0])] or [EPS32]
    # Rerunning in another dtype changes random draws, and fails if the code fixes its dtypes or the
    # device has no float64. The run with rounded values is then the only estimate.
    if trace.deterministic:
        measure(None, "float64" if min(epsilons) == EPS32 else "float32")
    bits = max(1, min(_BFLOAT16_BITS, round(-math.log2(max(epsilons))) - 2))
    if (error := measure(bits, None)) is not None:
        warn_user(
            f"the model failed on rounded values ({error!r}), so tolerances may be too tight: "
            "pass rtol and atol to compare"
        )


def _first_change(first: Trace, second: Trace) -> str | None:
    """The first module whose arrays differ by more than the order of a GPU's sums explains."""
    if [call.name for call in first.calls] != [call.name for call in second.calls]:
        return MODEL
    for one, other in zip(first.calls, second.calls, strict=True):
        again = dict(other.slots())
        for place, slot in one.slots():
            a, b = slot.value, again.get(place, slot).value
            if identical(a, b):
                continue
            limit = allowance(Noise(), max(precision(a, HOST)[0], 10 * EPS32), rms(a), a.size)
            if a.shape != b.shape or rms(a, b) > limit:
                return one.name or MODEL
    return None


def _note_noise(trace: Trace, other: Trace, field: str, scale: float) -> None:
    def noted(noise: Noise, a: Array | None, b: Array | None) -> Noise:
        if a is None or b is None or a.shape != b.shape:
            return noise
        return noise._replace(**{field: rms(a, b) * scale})

    twins = {(call.name, place): slot for call in other.calls for place, slot in call.slots()}
    for call in trace.calls:
        for place, slot in call.slots():
            if (twin := twins.get((call.name, place))) is not None:
                slot.noise = noted(slot.noise, slot.value, twin.value)
                slot.grad_noise = noted(slot.grad_noise, slot.grad, twin.grad)
    for name, slot in trace.state.items():
        slot.noise = noted(slot.noise, slot.value, other.state.get(name, slot).value)
    for name, gradient in trace.gradients.items():
        noise = trace.gradient_noise.get(name, Noise())
        trace.gradient_noise[name] = noted(noise, gradient, other.gradients.get(name))
