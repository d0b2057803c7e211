"""A model that a script trains, from call to call, and the runs that are written of it."""

import contextlib
import dataclasses
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils

from gradvitals.adapters.jax.record.digests import StepDigests, numerics
from gradvitals.adapters.jax.record.logbook import KEPT, Log, Logbook
from gradvitals.adapters.jax.record.marks import Identity
from gradvitals.adapters.jax.record.program import Events, Steps
from gradvitals.adapters.jax.sampling.stacks import with_slices
from gradvitals.core.backend import HOST, Array
from gradvitals.core.measurement import Measurement
from gradvitals.core.origin import Origin
from gradvitals.tracking import life
from gradvitals.tracking.life.evaluation import Evaluations
from gradvitals.tracking.life.spikes import Spikes
from gradvitals.tracking.monitor import Monitor
from gradvitals.tracking.records import Event
from gradvitals.tracking.resuming import DIGEST
from gradvitals.tracking.writing.cadence import Cadence

OpenMonitors: TypeAlias = Callable[[str, int, float | None], Sequence[Monitor]]
"""Takes a model's name, number of members and digest of the weights. It may give fewer monitors."""
Locate: TypeAlias = Callable[[], tuple[int, Origin] | None]
"""Finds the first member whose gradient a call has spoilt, and where."""
_MOST_RENEWALS = 64


def weakly(x: Any) -> Callable[[], Any]:
    """A reference that does not keep an array alive."""
    with contextlib.suppress(TypeError):
        return weakref.ref(x)
    return lambda: None


class Model:
    """One model, or the members of one `vmap`.

    Every host of a job must run the same programs, so nothing here depends on a monitor.
    """

    def __init__(self, identity: Identity, open_monitors: OpenMonitors) -> None:
        self.identity, self._open_monitors = identity, open_monitors
        self.monitors: Sequence[Monitor] = ()
        self.step: int | None = None
        """The next step to be written."""
        self.ahead = 0
        """How many steps have begun and are not written yet."""
        self.made = 0
        """How many steps its last call made."""
        self.apart = False
        self.first = self.latest = weakly(None)
        """The largest array of its first weights, and of its newest."""
        self.probes: list[Array] = []
        """Those after its first and its last call."""
        self.kept: Log = {}
        self.wiring: Events = []
        self.facts: dict[str, Any] = {}
        """Those of `life` that wait for the next step."""
        self.spikes: dict[int, float] = {}
        """The losses of the steps that stand out, and wait to be explained."""
        self._spikes = Spikes()
        self.evaluations: list[Evaluations] = []
        """One for each monitor."""
        self._cadence, self._count, self._digests = Cadence(None), -1.0, StepDigests()
        self._losses: list[Array] = []
        self._broken: set[int] = set()
        self._searched, self._remembers, self._renewals = False, False, 0

    @property
    def next_step(self) -> int:
        return (self.step or 0) + self.ahead

    @property
    def is_due(self) -> bool:
        """Whether the next step is sampled."""
        return self.step is None or self._cadence.due(self.next_step)

    def is_latest(self, weights: Array | None) -> bool:
        return weights is not None and self.latest() is weights

    def wanted(self, logbook: Logbook) -> Array:
        """Which of the next steps to sample."""
        first, count = self.next_step, logbook.track.runs
        if count == 1:
            return np.array([self.is_due, False])
        wanted = np.isin(np.arange(count + 1), self._cadence.among(first, count, logbook.planned))
        wanted[0] |= self.step is None
        return wanted

    def request(self) -> None:
        """Sample the next step."""
        self._cadence.request()

    def write(self, steps: Steps, gradients: Sequence[Steps], locate: Locate) -> None:
        """Write a call's steps. `gradients` are the earlier calls that it took its own from."""
        log, rows, began = steps.log, steps.rows, time.perf_counter()
        self.kept |= {key: log[key] for key in KEPT if key in log}
        self.probes = [*self.probes[:1], steps.seen.probe] if steps.seen.probe is not None else []
        samples = _by_step(log.get("samples"), int(log.get("slot", 0)))
        activations = _by_step(log.get("activations"))
        if samples:
            self._cadence.sampled()
        members, made = steps.logbook.members, 0
        for earlier in gradients:
            for i in range(len(earlier.rows["stepped"])):
                self._digests.add(earlier.digests, i)
            for loss in earlier.rows.get("loss", ()):
                self._losses.append(loss if len(loss) == members else np.full(members, loss.mean()))
            activations = activations or _by_step(earlier.log.get("activations"))
        for i in range(len(rows["stepped"])):
            row = {key: x[i] for key, x in rows.items()}
            self._digests.add(steps.digests, i)
            if not self._ends_step(row, steps):
                continue
            is_last = i == len(rows["stepped"]) - 1
            self._submit(steps, row, samples.get(made), is_last, locate)
            if made in samples and (captured := activations.get(made)):
                for member, monitor in enumerate(self.monitors):
                    monitor.write(
                        jax.tree.map(lambda x, i=member: x[i % len(x)], captured).captured(HOST)
                    )
            made += 1
        self.made = made
        # Hosts would measure different times, and must sample the same steps.
        if samples and made and jax.process_count() == 1:
            seconds = time.perf_counter() - began + sum(x.seconds for x in (*gradients, steps))
            self._cadence.gap = self._cadence.charge((self.step or 1) - 1, seconds)

    def add_updates(self, updates: Measurement) -> None:
        """Add the change of the weights to the last step."""
        for monitor in self.monitors[:1]:
            monitor.submit((self.step or 1) - 1, {}, [updates], order=list(self._arrays))

    @property
    def _arrays(self) -> Any:
        return self.identity.description["arrays"]

    def _ends_step(self, row: dict[str, Array], steps: Steps) -> bool:
        """Whether a row is the last of its step. It is left with that step's scalars."""
        stepped, count = row.pop("stepped").any(), row.pop("count", np.zeros(1)).max()
        loss, fresh = row.pop("loss", None), row.pop("fresh", None)
        self._losses += [loss] if row.pop("losses", np.ones(1)).any() and loss is not None else []
        if steps.logbook.track.mark.accumulates and not steps.log:
            stepped = count != self._count
        before, self._count = self._count, count
        if not stepped:
            return False
        if self._losses:
            row["loss"], self._losses = sum(self._losses) / len(self._losses), []
        if self.step is None:
            self.step = self._begin(steps.logbook.members, max(int(count) - 1, 0))
        # An update that is skipped or discarded leaves the count as it was.
        is_kept = not np.any(row.get("skipped")) and np.isfinite(row.get("grad/norm", 0)).all()
        may_be_discarded = count == before and steps.logbook.track.members
        if is_kept and (fresh is not None or count) and not may_be_discarded:
            self._follow_state(count == 1 if fresh is None else fresh.all())
        if "loss" in row and self._spikes.add(value := float(row["loss"][0])):
            self.spikes[self.step] = value
        facts, self.facts = self.facts, {}
        for monitor in self.monitors if facts else ():
            life.note(monitor, self.step, **facts)
        # What is known on every step decides on an extra sample.
        if (level := row.get("grad/norm" if "grad/norm" in steps.seen.row else "loss")) is not None:
            self._cadence.follow_late(float(np.abs(level).max()))
        return True

    def _begin(self, members: int, count: int) -> int:
        """Open the runs. Returns the first step: where they had these weights, or the count."""
        state = self._digests.start()
        self.monitors = self._open_monitors(self.identity.name, members, state.get("weights"))
        self.evaluations = list(map(Evaluations, self.monitors))
        step = next((x.resumes_at(state) for x in self.monitors), None) or count
        if jax.process_count() > 1:
            with jax.set_mesh(None):
                step = int(multihost_utils.broadcast_one_to_all(np.int32(step)))
        for monitor in self.monitors:
            monitor.describe_model(self.identity.description)
            for kind, data in (*self.wiring, ("settings", numerics())):
                monitor.note(kind, data, step)
        return step

    def _follow_state(self, is_new: bool) -> None:
        """Take whether the optimizer's state came into a step as `init` makes it."""
        if is_new and self._remembers and self._renewals < _MOST_RENEWALS:
            self._renewals += 1
            self.facts["optimizer_replaced"] = True
        # Without a count, a momentum of zeros may also come from gradients of zeros.
        self._remembers = self._remembers or not is_new or self._count > 0

    def _submit(
        self, steps: Steps, row: dict[str, Array], measured: Any, is_last: bool, locate: Locate
    ) -> None:
        step, logbook = self.step or 0, steps.logbook
        self.step = step + 1
        if is_last:
            self.kept.pop("held", None)
        held = {}
        if is_last and steps.seen.damage is not None:
            held = _damaged(steps, self._arrays)
            row["nonfinite_weights"] = sum(
                (x > 0 for x in held.values()), np.zeros(logbook.members)
            )
        broken = {i for x in held.values() for i in np.flatnonzero(x).tolist()} - self._broken
        if broken:
            self._broken |= broken
            self.request()
        located = None
        levels = (row[key] for key in ("loss", "grad/norm") if key in row)
        if not self._searched and (broken or not math.isfinite(sum(x.sum() for x in levels))):
            self._searched, located = True, locate()
        replicas = self.kept.get("replicas") if logbook.track.sites[0].axes else None
        stacks = logbook.stacks if replicas is None or replicas.all() else {}
        digests = self._digests.end_step(is_last)
        for member, monitor in enumerate(self.monitors[: logbook.members]):
            scalars = {key: float(x[member]) for key, x in row.items()}
            scalars |= {DIGEST + part: x[member % len(x)] for part, x in digests.items()}
            if scalars.get("skipped"):
                scalars.pop("grad_applied/norm", None)
            # The monitor itself reports a gradient that is not finite.
            is_new = member in broken and np.isfinite(scalars.get("grad/norm", 0))
            events = [_nonfinite_event(step, member, held)] if is_new else []
            if located and located[0] % logbook.members == member:
                self._broken.add(member)
                origin = dataclasses.replace(located[1], step=step)
                events = [Event(step, "nonfinite", origin.to_dict())]
                monitor.warn("nonfinite", str(origin))
            if measured is None:
                monitor.submit(step, scalars, [], events)
                continue
            own = jax.tree.map(lambda x, i=member: x[i], measured)
            parts = logbook.measurements(own, stacks)
            if replicas is not None and replicas.any():
                names = {logbook.format.names[i] for i in np.flatnonzero(own.drifted)}
                scalars["replica/drift"] = float(len(names))
                arrays = [name for name in self._arrays if name in names]
                events += [Event(step, "replica_drift", {"arrays": arrays})] if arrays else []
            monitor.submit(step, scalars, parts, events, with_slices(self._arrays, stacks))


def _nonfinite_event(step: int, member: int, held: dict[str, Array]) -> Event:
    value: Any = "nan" if any(x[member] > 1 for x in held.values()) else "inf"
    names = tuple(name for name, x in held.items() if x[member])
    detail = "These weights held it after this step. Rerun with --guard to see its origin."
    origin = Origin(value=value, step=step, arrays=names, detail=detail)
    return Event(step, "nonfinite", origin.to_dict())


def _damaged(steps: Steps, order: Iterable[str]) -> dict[str, Array]:
    """The rows of `Seen.damage` that show some, for each member, whatever the devices hold."""
    damage, members = steps.seen.damage, steps.logbook.members
    if damage is None or not damage.any():
        return {}
    found = dict(zip(steps.logbook.track.mark.names, damage, strict=True))
    return {
        name: np.full(members, x.max()) if x.size % members else x.reshape(-1, members).max(0)
        for name in order
        if (x := found[name]).any()
    }


def _by_step(slots: Any, count: int | None = None) -> dict[int, Any]:
    """The filled slots of a log's entry, by the number of the call's steps before each."""
    if slots is None:
        return {}
    numbers, entries = slots
    return {
        int(number) - 1: jax.tree.map(lambda x, i=i: x[i], entries)
        for i, number in enumerate(numbers[:count])
        if number
    }
