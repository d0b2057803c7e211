"""What the second program writes of one model: a row for each update, and some samples."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradvitals.adapters.jax._compat import varying_axes
from gradvitals.adapters.jax.backend import BACKEND
from gradvitals.adapters.jax.difference import Difference, values_of
from gradvitals.adapters.jax.mapped import MappedBackend, find_replicas
from gradvitals.adapters.jax.record.activations import activations
from gradvitals.adapters.jax.record.gradients import GradientMark
from gradvitals.adapters.jax.record.marks import unmapped
from gradvitals.adapters.jax.record.plan import Site, Track
from gradvitals.adapters.jax.sampling.format import Sample, SampleFormat
from gradvitals.adapters.jax.sampling.packed import PackedArrays
from gradvitals.adapters.jax.sampling.sampler import Arrays, Sampler
from gradvitals.adapters.jax.sampling.stacks import Stacked, find_stacks
from gradvitals.core.backend import HOST, Array, Backend
from gradvitals.core.cadence import follow_norm, is_due
from gradvitals.core.custom import CustomFigures
from gradvitals.core.measurement import Measurement, measure
from gradvitals.core.norms import combined, each_norm

Log: TypeAlias = dict[str, Any]
"""Arrays by name. An absent one stands for zeros. Members come first, after any row or slot."""

KEPT = ("held", "replicas", "compared")
"""The entries that pass from one call to the next."""
_FEWEST_SAMPLES, _ALARMS = 32, 8
_MOST_ROWS = 1 << 14
"""Arrays times members times samples in one call, beyond the fewest. That is some 60 MB."""
_MOST_DEFERRED = 1 << 29
"""A program's values times its samples, up to which the host gets the arrays: about a tenth."""


class Measured(NamedTuple):
    sample: Sample
    drifted: Array
    """For each array, whether its replicas differ."""
    arrays: dict[str, Arrays]
    """Those of each kind, if they are left to the host."""


class Logbook:
    """Writes the log of one track, under a trace.

    Args:
        apart: Whether each device trains a model of its own, and not a replica or a shard.
        size: How many values the program computes.
    """

    def __init__(self, track: Track, apart: bool, size: int) -> None:
        self.track, self.apart, site = track, apart, track.sites[0]
        self.members = math.prod([*site.members, *(site.axes.values() if apart else ())])
        self.format = SampleFormat(track.mark.names, True, {})
        arrays = track.mark.identity.description["arrays"]
        self.stacks = find_stacks({name: tuple(x["shape"]) for name, x in arrays.items()})
        room = max(_MOST_ROWS // (self.members * len(arrays)), _FEWEST_SAMPLES)
        self.planned = min(int(is_due(np.arange(track.runs), None).sum()), room)
        """How many scheduled samples there is room for."""
        self._slots = min(self.planned + _ALARMS, track.runs)
        devices = jax.process_count() if track.runs == 1 else jax.device_count()
        is_near = jax.default_backend() == "cpu" and devices == 1
        is_mapped = any(x.axes for x in (*track.sites, *track.gradients))
        self._defers = is_near and not is_mapped and size * self._slots <= _MOST_DEFERRED
        """Whether samples are reduced on the host, which saves most of the compiling."""

    def measurements(self, measured: Measured, stacks: Mapping[str, Stacked]) -> list[Measurement]:
        """Those of one member's sample, on the host."""
        sample = jax.tree.map(lambda x: x.astype(np.float64), measured.sample)
        sample = sample._replace(stacks=stacks, slices=sample.slices if stacks else None)
        parts = [] if measured.arrays else list(self.format.measurements(sample))
        for kind, arrays in measured.arrays.items():
            parts.append(measure(kind, list(arrays), list(arrays.values()), HOST))
            if names := [x for name, cut in stacks.items() for x in cut.names(name)]:
                cuts = [x for n, cut in stacks.items() for x in np.moveaxis(arrays[n], cut.axis, 0)]
                ones = {"slice": [1.0] * len(names)}
                parts.append(measure(kind, names, cuts, HOST, with_histograms=False, extras=ones))
        return [*parts, self.format.optimizer_state(sample)]

    def add_gradient(self, log: Log, site: Site, operands: Sequence[Array]) -> Log:
        assert isinstance(site.mark, GradientMark)
        loss = unmapped(lambda *x, mark=site.mark: mark.loss(x), site.levels)(*operands)
        loss = gathered(site, jnp.real(loss).astype(float))
        loss = loss if self.apart else loss.mean(0)
        if loss.size % self.members:
            loss = jnp.broadcast_to(loss.mean(), self.members)
        total = log.get("loss", 0) + loss.reshape(self.members, -1).mean(1)
        log = log | {"loss": total, "losses": _count(log, "losses") + 1}
        if site.program is None or site is not self.track.gradients[0]:
            return log

        def capture() -> Any:
            found = activations(
                site, operands, () if self.apart else tuple(site.axes), self._defers
            )
            return (
                jax.tree.map(functools.partial(self._shared, site), found) if self.apart else found
            )

        steps = _count(log, "steps")
        return self._keep(log, "activations", log["wanted"][steps], capture, steps)

    def add_step(
        self, log: Log, site: Site, operands: Sequence[Array], later: Mapping[int, Array]
    ) -> Log:
        """Log one run of a site. `later` has the values of `Site.later`."""
        log, given = dict(log), _by_member(site, operands, later)
        replicas, held = None, log.get("held", {})
        if site.axes and not self.apart and self.track.measures_arrays:
            log |= self._compare_devices(log, site, given)
            replicas = log["replicas"]
        row, grads = _each(site, functools.partial(self._row, site), given, held, replicas)
        row = {key: self._shared(site, x) for key, x in row.items()}
        if site.mark.holds_gradient:
            log["held"] = grads
        if "loss" in log:
            row["loss"], row["losses"] = log["loss"] / log["losses"], log["losses"]
            log |= {key: jnp.zeros_like(log[key]) for key in ("loss", "losses")}
        row = {key: jnp.broadcast_to(x, self.members).astype(float) for key, x in row.items()}
        runs, steps, stepped = _count(log, "runs"), _count(log, "steps"), row["stepped"].max() > 0
        log["rows"] = _written(log.get("rows"), row, runs, self.track.runs)
        log |= {"runs": runs + 1, "steps": steps + stepped}
        if not self.track.measures_arrays:
            return log

        def sample() -> Any:
            found = _each(site, functools.partial(self._sample, site), given, grads, replicas)
            return jax.tree.map(functools.partial(self._shared, site), found)

        log, alarm = self._follow(log, row["grad/norm"], stepped)
        due = stepped & (log["wanted"][steps] | alarm)
        log = self._keep(log, "samples", due, sample, steps)
        return log | {"slot": _count(log, "slot") + due}

    def _follow(self, log: Log, norm: Array, stepped: Array) -> tuple[Log, Array]:
        """The log with this norm, and whether it is so unusual as to take a spare slot."""
        old = log.get("peak", jnp.zeros_like(norm)), log.get("broken", norm < 0)
        peak, finite, alarms = follow_norm(old[0], ~old[1], norm, jnp.where)
        alarm = stepped & alarms.any() & (_count(log, "alarms") < _ALARMS)
        peak, broken = jnp.where(stepped, peak, old[0]), jnp.where(stepped, ~finite, old[1])
        return log | {
            "peak": peak,
            "broken": broken,
            "alarms": _count(log, "alarms") + alarm,
        }, alarm

    def _keep(self, log: Log, key: str, due: Array, take: Callable[[], Any], step: Array) -> Log:
        """The log with `take()` in the current slot, beside the number of steps so far."""
        slot = _count(log, "slot")
        if self.track.runs == 1:
            return log | {key: _written(None, (step + 1, take()), slot, 1)}
        # As a jitted function it is traced once, for its shapes and for the branch.
        entry = jax.jit(lambda: (step + 1, take()))
        if (slots := log.get(key)) is None:
            shapes = entry.eval_shape()
            slots = jax.tree.map(lambda x: jnp.zeros((self._slots, *x.shape), x.dtype), shapes)
        filled = lax.cond(due, lambda: _written(slots, entry(), slot, self._slots), lambda: slots)
        return log | {key: filled}

    def _row(self, site: Site, given: "_Step", held: Arrays, replicas: Any) -> Any:
        grads, stepped = site.mark.gradient(given.operands, held)
        row = {"stepped": jnp.asarray(stepped), **site.mark.scalars(given.operands)}
        row |= site.mark.unless_counted(given.operands) if "count" not in row else {}
        if self.track.measures_arrays:
            backend = self._backend(site, replicas)
            norms = each_norm(list(grads.values()), 2.0, backend)
            row["grad/norm"] = combined(norms, 2.0, backend).value
        return row, grads

    def _sample(self, site: Site, given: "_Step", grads: Arrays, replicas: Any) -> Measured:
        weights, backend = site.mark.of_kind("param", given.operands), self._backend(site, replicas)
        kinds = {"grad": grads, "param": weights, "update": given.changed}
        figures = site.mark.figures(given.operands, weights) if weights else None
        zeros = jnp.zeros((len(kinds), len(grads)))
        further = zeros if figures is None else figures.T
        if self._defers:
            if weights and given.changed:
                kinds["update"] = {
                    n: values_of(Difference(x, weights[n])) for n, x in given.changed.items()
                }
            arrays = {kind: x for kind, x in kinds.items() if x}
            return Measured(Sample(None, further, None, {}, None), zeros[0], arrays)
        packed = {kind: PackedArrays.of(arrays) for kind, arrays in kinds.items() if arrays}
        # On one CPU the reductions are loops already.
        loops = jax.default_backend() != "cpu" or jax.device_count() > 1
        sampler = Sampler(self.format, self.stacks, CustomFigures(None), loops=loops)
        sample = sampler.sample(packed, backend)
        return Measured(sample._replace(stacks={}, further=further), sample.further[0], {})

    def _backend(self, site: Site, replicas: Array | None) -> Backend:
        return BACKEND if replicas is None else MappedBackend(tuple(site.axes), replicas)

    def _shared(self, site: Site, x: Array) -> Array:
        """Results that lead with the members, as the same array on every device."""
        return gathered(site, x).reshape(-1, *x.shape[1:]) if self.apart else on_device(site, x)

    def _compare_devices(self, log: Log, site: Site, given: "_Step") -> Log:
        """On the first step, find which arrays are replicas, or that the devices train apart."""
        backend = MappedBackend(tuple(site.axes))
        grads, weights = (site.mark.of_kind(kind, given.operands) for kind in ("grad", "param"))
        is_split = np.array([bool(varying_axes(x)) for x in grads.values()])

        def compare() -> Array:
            if backend.tracked:
                return jnp.asarray(~is_split)
            if self.track.synchronised:
                return find_replicas(backend, weights, grads)
            # Equal weights with other gradients lack their pmean. Other updates make a sweep.
            same = [
                backend.agree(list((x or grads).values())).all() for x in (weights, given.changed)
            ]
            same_grads = backend.agree(list(grads.values())).all()
            return jnp.full(len(grads), jnp.where(same_grads, same[1], same[0]))

        # One flag cannot say that an array is a replica along one axis and a shard along another.
        tangled = not backend.tracked and sum(size > 1 for size in site.axes.values()) > 1
        is_first = "replicas" not in log
        flags = (
            compare() if is_first else lax.cond(log["compared"], lambda: log["replicas"], compare)
        )
        return {"replicas": flags, "compared": jnp.bool_(True), "tangled": jnp.bool_(tangled)}


class _Step(NamedTuple):
    operands: Sequence[Array]
    changed: Arrays
    """The new weights, or the updates if the weights were not seen."""


def _by_member(site: Site, operands: Sequence[Array], later: Mapping[int, Array]) -> _Step:
    """A step's arrays. Under `vmap` they lead with one axis, over the members."""
    mark, count, members = site.mark, len(operands), site.members
    places = mark.of_kind("param", range(count))
    moved = any(i >= count for i in later)
    new = [later.get(count + n, operands[i]) for n, i in enumerate(places.values()) if moved]
    arrays = [*(later.get(i, x) for i, x in enumerate(operands)), *new]
    if site.levels:
        levels = tuple(
            (*axes, *(axes[i] for i in places.values() if moved)) for axes in site.levels
        )
        arrays = unmapped(lambda *xs: list(xs), levels)(*arrays)
        arrays = [x.reshape(math.prod(members), -1, *x.shape[len(levels) :]) for x in arrays]
        # The gradients of the examples are averaged. Everything else is the same for them.
        mean = len(mark.names) * (members != site.mapped)
        arrays = [x.mean(1) if i < mean else x[:, 0] for i, x in enumerate(arrays)]
    weights, changed = (mark.of_kind(kind, arrays) for kind in ("param", "update"))
    if weights and changed:
        changed = {name: (w + changed[name]).astype(w.dtype) for name, w in weights.items()}
    return _Step(arrays[:count], changed or dict(zip(mark.names, arrays[count:], strict=False)))


def _each(site: Site, function: Callable[..., Any], given: _Step, held: Arrays, shared: Any) -> Any:
    """Apply a function to each member. `held` and the results lead with the members."""
    if site.levels:
        return jax.vmap(function, (0, 0, None))(given, held, shared)
    found = function(given, {name: x[0] for name, x in held.items()}, shared)
    return jax.tree.map(lambda x: x[None], found)


def gathered(site: Site, x: Array) -> Array:
    if not site.axes:
        return x[None]
    return MappedBackend(tuple(site.axes)).gather(x.astype(float)).astype(x.dtype)


def on_device(site: Site, x: Array, device: Any = 0) -> Array:
    """One device's array, on all of them."""
    if not (axes := tuple(site.axes)):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = on_device(site, jax.random.key_data(x), device)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return lax.psum(jnp.where(lax.axis_index(axes) == device, x, 0), axes).astype(x.dtype)


def _count(log: Log, key: str) -> Array:
    return log.get(key, jnp.int32(0))


def _written(buffers: Any, entry: Any, index: Array, length: int) -> Any:
    if length == 1:
        return jax.tree.map(lambda x: x[None], entry)
    if buffers is None:
        buffers = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), entry)
    return jax.tree.map(
        lambda b, x: lax.dynamic_update_index_in_dim(b, x, index, 0), buffers, entry
    )
