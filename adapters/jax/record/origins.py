"""Find where a step's first NaN or inf was born, by repeating the call that made it."""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradvitals.adapters.jax.nonfinite.search import origin_in, value_of_input
from gradvitals.adapters.jax.record.first import fetched
from gradvitals.adapters.jax.record.logbook import Log, gathered, on_device
from gradvitals.adapters.jax.record.marks import unmapped
from gradvitals.adapters.jax.record.plan import Plan, Site, Track
from gradvitals.adapters.jax.record.program import Program
from gradvitals.adapters.jax.record.replay import Replay
from gradvitals.adapters.jax.record.wiring import alone, batch_among
from gradvitals.core.backend import Array
from gradvitals.core.origin import Origin
from gradvitals.tracking.loop.failsafe import survived

_KEPT_CALLS, _MOST_BYTES = 4, 64 << 20
_EARLIER = "The step was repeated with the weights of the last sample, as its own were donated."


class Suspects:
    """Keeps the arguments of the last few calls, if they are small, until their results are read.

    Of those that a call donates, it has the copies that it made on the last sampled step.
    """

    def __init__(self) -> None:
        self._kept: collections.deque[list[Array]] = collections.deque()
        self._copies = weakref.WeakKeyDictionary[Program, dict[int, Array]]()

    def add(
        self, program: Program, args: Sequence[Array], logs: Sequence[Log]
    ) -> list[Callable[[], tuple[int, Origin] | None]]:
        """Take a call before it runs. Returns a search for each of its tracks."""
        kept, tracks = list[Array](), program.plan.tracks
        is_exact = any(logs) or not program.donated

        def search(track: Track, args: Sequence[Array]) -> tuple[int, Origin] | None:
            with survived("looking for the origin of a NaN"):
                if args and (found := _find(program.plan, track, program.shardings, args)):
                    return found if is_exact else (found[0], found[1].noted(_EARLIER))
            return None

        if program.size > _MOST_BYTES:
            found = [
                search(x, args if _is_spoilt(log) else ())
                for x, log in zip(tracks, logs, strict=True)
            ]
            return [lambda x=x: x for x in found]  # type: ignore[misc]
        donated = [i for i in program.donated if isinstance(args[i], jax.Array)]
        if any(logs):
            self._copies[program] = {i: copy_of(args[i]) for i in donated}
        if (copies := self._copies.get(program, {})).keys() >= set(donated):
            kept += args
            for i in donated:
                kept[i] = copies[i]
        self._kept.append(kept)
        if len(self._kept) > _KEPT_CALLS:
            self._kept.popleft().clear()
        return [functools.partial(search, track, kept) for track in tracks]


def copy_of(x: Array) -> Array:
    return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)


def _is_spoilt(log: Log) -> bool:
    rows = log.get("rows", {})
    return not all(np.isfinite(rows[key]).all() for key in rows.keys() & {"loss", "grad/norm"})


@dataclasses.dataclass
class _Trap:
    """A logbook that keeps the operands of the first gradient or loss that is not finite."""

    track: Track

    def add_gradient(self, log: Log, site: Site, operands: Sequence[Array]) -> Log:
        def is_bad(*operands: Array) -> Array:
            arrays = *site.mark.of_kind("grad", operands).values(), site.mark.others(operands)[0]
            return ~functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in arrays))

        if site is not self.track.gradients[0]:
            return log
        flags, members = unmapped(is_bad, site.levels)(*operands), site.members
        flags = gathered(site, flags.reshape(*members, -1).any(-1))
        device, *member = jnp.unravel_index(flags.argmax(), flags.shape)
        each = unmapped(lambda *xs: xs, site.levels[: len(members)])(*map(jnp.asarray, operands))
        found = [flags.argmax(), *(on_device(site, x[tuple(member)], device) for x in each)]
        if "caught" not in log:
            return {"caught": flags.any(), "values": found}
        kept = jax.lax.cond(log["caught"], lambda: log["values"], lambda: found)
        return {"caught": log["caught"] | flags.any(), "values": kept}

    def add_step(self, log: Log, *_: object) -> Log:
        return log


def _find(
    plan: Plan, track: Track, shardings: Sequence[Any], args: Sequence[Array]
) -> tuple[int, Origin] | None:
    """The first member, counted over the devices too, whose gradient is spoilt, and the origin."""
    if not track.gradients or (site := track.gradients[0]).program is None:
        return None

    def trapped(*args: Array) -> list[Array]:
        log = Replay(plan, [_Trap(track)])(args, [{}])[1][0]
        return [log["caught"], *log["values"]]

    caught, member, *operands = fetched(trapped, shardings, args)
    if not caught:
        return None
    mark, first = site.mark, 2 * len(site.mark.names) + 1
    batch = batch_among(dict(enumerate(operands[first:], first)))
    weights = mark.of_kind("param", operands)
    # The gradients and the loss are not read, and may hold anything.
    names = [*mark.names, *weights, "loss", *["input"] * len(operands[first:])]
    given = [
        value_of_input(x, name, i in batch, False)
        for i, (x, name) in enumerate(zip(operands, names, strict=True))
    ]
    sizes = {len(operands[i]) for i in batch}
    with jax.set_mesh(None):
        origin = origin_in(alone(site), given, ["", *mark.names], sizes)
    # Weights that came in spoilt were so after an earlier step, which has its own event.
    if origin is None or (origin.phase == "input" and origin.arrays[:1] != ("input",)):
        return None
    return int(member), origin
