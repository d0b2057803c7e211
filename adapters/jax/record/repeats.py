"""Find what should differ from step to step and does not: random draws and running statistics."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.arrays import local_values
from gradvitals.adapters.jax.graph import VIEWS, Node, hook_of
from gradvitals.adapters.jax.intercept.hooks import PRIMITIVE
from gradvitals.adapters.jax.location import source_in
from gradvitals.adapters.jax.record.anatomy import Anatomy
from gradvitals.adapters.jax.record.plan import Plan, Site
from gradvitals.core.backend import Array
from gradvitals.core.digest import digest
from gradvitals.core.graph.ops import downstream, reached, upstream
from gradvitals.tracking.life.randomness import Randomness
from gradvitals.tracking.records import MODEL

DRAW = "random_bits"
_STEPS = 11
"""How many are compared. Reading their keys waits for the device, as their samples do anyway."""
_MOST_READ = 1 << 22
_UNSEEN = ("get", "swap", "pure_callback")
"""What these give may change though their operands do not."""
_AVERAGING = {*VIEWS, PRIMITIVE, "add", "mul", "select_n", "carried", "stop_gradient"}


class Repeat(NamedTuple):
    what: Literal["noise", "batch", "statistics"]
    module: str | None
    source: str | None
    inputs: tuple[Node, ...] = ()
    """The arguments that decide it."""


class Repeats:
    """Compares the first steps of one gradient by the arguments that decide each `Repeat`.

    Args:
        runs: How many steps a call makes. If one, any loop round the gradient accumulates it.
    """

    def __init__(self, site: Site, anatomy: Anatomy, runs: int) -> None:
        self._site, self._anatomy, self._steps = site, anatomy, 0
        self._runs = 1 if runs == 1 else site.runs
        entering = anatomy.entering.shape if anatomy.entering else ()
        self._lengths = set(entering[len(site.members) :][:1])
        self._own = [*self._draws(), *self._statistics()]
        self._outside = collections.defaultdict[Repeat, list[Hashable]](list)
        self._histories = collections.defaultdict[Repeat, Randomness](Randomness)

    @property
    def is_over(self) -> bool:
        return self._steps >= _STEPS

    def drawn(self, plan: Plan, args: Sequence[Array]) -> None:
        """Note a call between two steps that draws random numbers."""
        for draw in (x for x in plan.nodes if x.name == DRAW):
            is_shuffle = (
                _shuffles(draw) or "_shuffle" in plan.program.jaxpr.debug_info.func_src_info
            )
            if is_shuffle or self._is_per_example(draw, 0):
                causes = upstream([draw])
                given = [x for x, node in zip(args, plan.inputs, strict=True) if node in causes]
                source = draw.source or source_in(_compat.current_frames())
                repeat = Repeat("batch" if is_shuffle else "noise", None, source)
                self._outside[repeat].append(_fingerprint(given))

    def step(self, args: Sequence[Array], step: int) -> dict[str, Any]:
        """Note a call that makes this step, and perhaps more. Returns the facts that it proves."""
        value, batch = functools.partial(self._anatomy.value, args=args), self._anatomy.batch
        seen = {x: _fingerprint(map(value, x.inputs)) for x in self._own}
        for x in (x for x in self._own if x.what == "statistics"):
            # With the same batch on each step, those that are kept may stay the same too.
            is_initial = all(np.ptp(local_values(y)) == 0 for y in map(value, x.inputs))
            seen[x] = seen[x] if is_initial else object()
        for x, keys in self._outside.items():
            # One order may serve a whole epoch, with another part of it on each step.
            seen[x] = *keys, x.what == "batch" and _fingerprint(map(value, batch))
        found, runs = {}, min(self._runs, _STEPS)
        for x in dict.fromkeys([*seen, *self._histories]):
            history = self._histories[x]
            for i in range(1 if x in self._outside else runs):
                if history.wants_more and (fact := history.add(step + i, seen.get(x))):
                    found[x] = fact
        # Beside noise that does change, a fixed draw between the steps is for a preview.
        if any(x.what == "noise" and x not in found for x in seen):
            found = {x: f for x, f in found.items() if x.what != "noise" or x in self._own}
        self._outside.clear()
        self._steps += runs
        layers = dict.fromkeys(x.module or MODEL for x in found if x.what == "statistics")
        draws = [fact | {"source": x.source} for x, fact in found.items() if x.what != "statistics"]
        facts = {"frozen_statistics": list(layers), "repeated_randomness": next(iter(draws), None)}
        return {key: fact for key, fact in facts.items() if fact}

    def _draws(self) -> Iterator[Repeat]:
        """Noise for each example, and the choice of examples. Fixed random features are neither."""
        anatomy, members = self._anatomy, len(self._site.members)
        draws = [x for x in anatomy.plan.nodes if x.name == DRAW and x in anatomy.nodes]
        random, choosing = downstream(draws), set[Node]()
        for x in (x for x in anatomy.plan.nodes if x.name == "gather" and x in anatomy.nodes):
            table, places = x.inputs
            picks = (
                self._is_per_example(x, members)
                and table.shape[members:][:1] != x.shape[members:][:1]
            )
            if picks and places in random and x not in anatomy.moved:
                causes = list(reached([places], lambda x: x.inputs))
                choosing.update(causes)
                yield from self._repeat("batch", next(y for y in causes if y.name == DRAW), causes)
        for x in (x for x in draws if x not in choosing):
            same_size = reached([x], lambda x: (y for y in x.users if y.shape == x.shape))
            projects = any(
                y.name == "dot_general" and y.inputs[1] is z and y.inputs[0].shape != z.shape
                for z in same_size
                for y in z.users
                if y not in anatomy.moved
            )
            # A draw that only weighs the loss's terms may be a fixed split of the data.
            is_noise = self._is_per_example(x, members) and x in anatomy.body
            if is_noise and not (projects or _shuffles(x)):
                yield from self._repeat("noise", x, upstream([x]))

    def _statistics(self) -> Iterator[Repeat]:
        for x, terms, old in running_statistics(self._anatomy.plan):
            module = getattr((hook_of(x) or (None,))[0], "module", None)
            for found in self._repeat("statistics", x, terms):
                yield found._replace(module=module, inputs=tuple(old))

    def _is_per_example(self, node: Node, members: int) -> bool:
        return not self._lengths.isdisjoint(node.shape[members:][:1])

    def _repeat(
        self, what: Literal["noise", "batch", "statistics"], node: Node, causes: Iterable[Node]
    ) -> Iterator[Repeat]:
        """A suspect, unless it is made once for all of a loop's steps or the loop changes it."""
        loops = {
            id(equation): flow.num_consts
            if isinstance(flow, _compat.Scan)
            else flow.num_body_consts
            for equation, flow in zip(self._site.around, self._site.flows, strict=True)
            if isinstance(flow, _compat.Scan | _compat.While) and self._runs > 1
        }
        causes = list(causes)
        entering = (x for x in causes if x.name == "carried" and id(x.equations[-1]) in loops)
        changes = any(x.output >= loops[id(x.equations[-1])] for x in entering)
        changes = changes or any(x.name in _UNSEEN for x in causes)
        if not changes and loops.keys() <= set(map(id, node.equations)):
            given = tuple(x for x in causes if x.is_input and x.value is None)
            module = node.place.module if node.place else None
            yield Repeat(what, module, node.source or None, given)


def running_statistics(plan: Plan) -> Iterator[tuple[Node, list[Node], list[Node]]]:
    """Each buffer that is moved towards a batch's statistics, with its terms and its old values."""
    for x in (x for x in plan.nodes if x.name == PRIMITIVE):
        if getattr((hook_of(x) or (None,))[0], "kind", "") == "buffer":
            terms = list(reached([x], lambda x: x.inputs if x.name in _AVERAGING else ()))
            old = [y for y in terms if y.is_input and y.shape]
            if old and any(y.name == "add" for y in terms):
                yield x, terms, old


def _shuffles(draw: Node) -> bool:
    return any(_compat.function_name(x) == "_shuffle" for x in draw.equations)


def _fingerprint(arrays: Iterable[Array]) -> Hashable:
    """Equal for equal arrays, unless they are too large to read, may be written to, or hold NaN."""

    def of(x: Array) -> Hashable:
        if isinstance(x, jax.Ref) or math.prod(getattr(x, "shape", ())) > _MOST_READ:
            return object()
        values = local_values(x)
        return object() if np.isnan(values).any() else digest(values)

    return tuple(map(of, arrays))
