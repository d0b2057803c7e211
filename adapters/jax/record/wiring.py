"""A script's gradient as the graph, as the subject of the experiments, and as a loss to replay.

The loss is the forward part of the step's own jaxpr, so the script's Python does not run again.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.arrays import is_deleted, local_values
from gradvitals.adapters.jax.check.program import Program
from gradvitals.adapters.jax.check.subject import JaxSubject
from gradvitals.adapters.jax.check.trees import Fixed
from gradvitals.adapters.jax.graph import Node, Translation, new_input
from gradvitals.adapters.jax.intercept.hooks import attachment_of
from gradvitals.adapters.jax.record import variations
from gradvitals.adapters.jax.record.detached import Detached
from gradvitals.adapters.jax.record.first import first_values
from gradvitals.adapters.jax.record.gradients import GradientMark
from gradvitals.adapters.jax.record.marks import unmapped
from gradvitals.adapters.jax.record.plan import Plan, Site, Track
from gradvitals.core.backend import Array
from gradvitals.core.graph.ops import RANDOM, Graph, upstream
from gradvitals.tracking.checks import observed
from gradvitals.tracking.checks.failures import Obstacle
from gradvitals.tracking.checks.subject import Pass, Trial

Arrays = dict[str, Any]


class Forward:
    """The loss of a track's first gradient, for one member on one device.

    It is a function of weights and a batch. One compiled program serves all its replays.
    """

    def __init__(
        self, plan: Plan, track: Track, shardings: Sequence[Any], donated: Sequence[int]
    ) -> None:
        self._plan, self._track, site = plan, track, track.gradients[0]
        self.site = site
        self._values = first_values(plan, site, shardings, len(site.members), donated)
        self.is_plain = bool(site.program) and site.runs == 1 and not (site.members or site.axes)
        """Whether its loss is that of a whole call."""
        self._program: Program | None = None
        self._has_failed = False

    def events(self, args: Sequence[Array], check: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """The kinds and data of the events that describe the wiring."""
        if self.site.program is not None:
            yield "model", observed.model_facts(self.graph, with_layers=False)
            yield "wiring", observed.graph_facts(self.graph)
            if momenta := variations.momenta(self.graph):
                yield "fact", {"momenta": momenta}
        if check:
            with jax.set_mesh(None):
                found = observed.experiments(lambda: self.subject(args), also=["padding_counted"])
            yield "checks", found

    def subject(self, args: Sequence[Array], in_any_case: bool = False) -> JaxSubject:
        """`in_any_case`, an `obstacle` still leaves the checks that change no input."""
        why = self.obstacle(args)
        obstacle = f"the model's step is not replayed, as {why}" if why else ""
        if obstacle and not (in_any_case and self.site.program):
            raise Obstacle(obstacle)
        subject = self._subject(*self.arguments(args))
        subject.obstacle = obstacle
        return subject

    def obstacle(self, args: Sequence[Array]) -> str | None:
        if self.site.program is None:
            return "its gradient's operations were not seen"
        held = [getattr(args[i], "sharding", None) for i in self._track.weights.values()]
        is_split = any(x and not x.is_fully_replicated for x in held)
        layers = [op.inputs for op in self.graph.ops if op.kind in ("product", "convolution")]
        first, is_single = next(iter(layers), ()), len(self.site.mark.names) == 1
        fixed = [x for x in itertools.chain(*layers) if x.before().is_input and not x.trained]
        scopes = map(_compat.name_stack, self._loss.jaxpr.eqns)
        obstacles = {
            "its weights are sharded": is_split and not self._track.sites[0].axes,
            # An inner loop, as in meta-learning, mixes the examples on purpose.
            "its loss takes a gradient": any("transpose(" in x for x in scopes),
            # As a generator's is. The other network's weights would be taken for the batch.
            "its input is drawn inside its loss": any(x.origins == RANDOM for x in first),
            # As an attack or an inversion does. The layers' weights would be taken for the batch.
            "it trains one array through fixed layers": is_single and len(fixed) > 1,
        }
        return next(filter(obstacles.get, obstacles), None)

    @functools.cached_property
    def _loss(self) -> "_Loss":
        return _Loss(self.site)

    @functools.cached_property
    def graph(self) -> Graph[Node]:
        found = Translation(self._loss.jaxpr, self._loss.inputs)
        return Graph(found.nodes, found.outputs[0])

    @property
    def examples(self) -> int:
        return next((x.shape[0] for x in self._loss.inputs if x.kind == "data"), 0)

    def arguments(self, args: Sequence[Array]) -> tuple[Arrays, Arrays]:
        """The weights and the batch of a call. The batch outlives it."""
        every = [*self._loss.constants, *self._values(args)]
        found: tuple[Arrays, Arrays] = jax.tree.map(every.__getitem__, self._loss.places)
        return found

    def weights(self, args: Sequence[Array]) -> Arrays:
        return self.site.mark.of_kind("param", self._values(args))

    def without_weights(self, args: Sequence[Array]) -> list[Array | None]:
        """A call's arguments, with None for those that only the weights or the update need."""
        return [x if needed else None for x, needed in zip(args, self._read[0], strict=True)]

    def mended(self, old: Sequence[Array | None], new: Sequence[Array]) -> list[Array]:
        """An earlier call's arguments, with a later one's for those that are gone.

        It is empty if the batch is among those.
        """
        gone = {i for i, x in enumerate(old) if x is None or is_deleted(x)}
        if gone and (not new or any(self._read[1][i] for i in gone)):
            return []
        return [new[i] if i in gone else x for i, x in enumerate(old)]

    @functools.cached_property
    def _read(self) -> list[list[bool]]:
        """For each argument of a call: whether the loss reads it, and whether as its data."""
        site, skipped = self.site, len(self._loss.constants)
        data = (i - skipped for i in self._loss.places[1].values() if type(i) is int)
        reads = site.mark.others(site.operands)[1:], [site.operands[i] for i in data if i >= 0]
        return [list(map(upstream(x).__contains__, self._plan.inputs)) for x in reads]

    def replay(
        self, weights: Arrays, batch: Arrays, variation: int = -1, gradients: bool = False
    ) -> Pass | None:
        """None if it cannot be done, as for lack of memory. The experiments then say why."""
        weights = {name: weights[name] for name in self._loss.places[0]}
        try:
            with jax.set_mesh(None):
                if not self._has_failed:
                    program = self._program or self._subject(weights, batch).program
                    arrays = jax.tree.leaves((weights, batch))
                    return program.run(arrays, Trial(gradients=gradients), variation)
        except Exception:
            self._has_failed = True
        return None

    def loss(self, weights: Arrays, batch: Arrays, variation: int = -1) -> float:
        found = self.replay(weights, batch, variation)
        return math.nan if found is None else found.loss

    def has_targets(self, weights: Arrays, batch: Arrays) -> bool:
        """Whether the loss reads anything that tells the examples apart."""
        given = dict(zip(self._loss.inputs, self._loss.ordered(weights, batch), strict=True))
        sources = variations.target_sources(self.graph)
        arrays = (local_values(given[x]) for x in sources if x.kind == "data")
        return any(x.kind == "random" for x in sources) or any((x != x[:1]).any() for x in arrays)

    @property
    def has_statistics(self) -> bool:
        return bool(self._program and self._program.variations[variations.RUNNING])

    @functools.cached_property
    def narrow_ops(self) -> list[Node]:
        return variations.narrow_ops(self.graph)

    def widened(self, weights: Arrays, batch: Arrays, count: int) -> float:
        """The loss with this many of the `narrow_ops` in float32."""
        with jax.set_mesh(None):
            return float(self._widened(self._loss.ordered(weights, batch), np.int32(count)))

    @functools.cached_property
    def _widened(self) -> Callable[..., Array]:
        def loss(args: list[Array], count: Array) -> Array:
            widening = variations.Widening(self.narrow_ops, count)
            return widening.run(self._loss.jaxpr, list(map(variations.widened, args)))[0].mean()

        return jax.jit(loss)

    def _subject(self, weights: Arrays, batch: Arrays) -> JaxSubject:
        subject = JaxSubject(weights, batch, self._loss, is_recorded=True)
        program = self._program = subject.program
        ways = variations.shuffling, variations.with_running_statistics
        program.variations = [way(program.graph) for way in ways]
        return subject


class _Loss:
    """The equations of a gradient that compute its loss, and its layers' running statistics."""

    def __init__(self, site: Site) -> None:
        program, mark = alone(site), site.mark
        assert isinstance(mark, GradientMark)
        self.constants = [x if isinstance(x, jax.Array) else np.asarray(x) for x in program.consts]
        every, loss = [*program.jaxpr.constvars, *program.jaxpr.invars], program.jaxpr.outvars[0]
        hooks = ((attachment_of(x), x.outvars) for x in program.eqns)
        buffers = [v[0] for x, v in hooks if x and getattr(x.hook, "kind", "") == "buffer"]
        jaxpr = program.jaxpr.replace(constvars=[], invars=every, outvars=[loss])
        in_loss = _compat.pruned(jaxpr)[1]
        self.jaxpr, read = _compat.pruned(jaxpr.replace(outvars=[loss, *buffers]))
        self._read = [i for i, x in enumerate(read) if x]

        weights = mark.of_kind("param", range(len(self.constants), len(every)))
        others = [i for i in self._read if in_loss[i] and i not in weights.values()]
        variables = dict(zip(reversed(range(len(every))), reversed(mark.variables), strict=False))
        if not all(in_loss[i] for i in weights.values()):
            # The layers that add nothing to the loss may have been given a part of the batch.
            others += [i for i in variables if not read[i] and every[i].aval.ndim > 1][::-1]
        batch: Arrays = {}
        for i in batch_among({i: every[i].aval for i in others}):
            name = variables.get(i, "input")
            batch[f"{name}-{len(batch)}" if name in batch else name] = i
        fixed = set(self._read).difference(weights.values(), batch.values())
        self.places = weights, batch | {"fixed": Fixed(sorted(fixed))}
        """Those of the weights and the batch, among the constants and then the site's operands."""
        ops = {i: new_input("weight", every[i].aval, name) for name, i in weights.items()}
        ops |= {i: new_input("data", every[i].aval) for i in batch.values()}
        self.inputs = [ops.get(i) or new_input("constant", every[i].aval) for i in self._read]

    def ordered(self, weights: Arrays, batch: Arrays) -> list[Array]:
        """The arguments of the jaxpr."""
        given = dict(zip(*map(jax.tree.leaves, (self.places, (weights, batch))), strict=True))
        return [given[i] for i in self._read]

    def __call__(self, weights: Arrays, batch: Arrays) -> Array:
        losses = jaxpr_as_fun(_compat.closed(self.jaxpr))(*self.ordered(weights, batch))[0]
        # One loss is left as it is, so that it keeps the script's line.
        return losses.mean() if losses.shape else losses


def batch_among(arrays: Mapping[int, Any]) -> list[int]:
    """The places of those arrays that have an entry for each example, or edge."""
    # The model reads its input before any mask, table or running statistic.
    first = min(arrays.values(), key=lambda x: x.ndim < 2, default=None)
    return [i for i, x in arrays.items() if x.ndim and _belongs(x, first)]


def _belongs(x: Any, main: Any) -> bool:
    """Edges are integers, singly or in pairs, and outnumber the rows of a table of features."""
    is_table = main.ndim == 2 and jnp.issubdtype(main.dtype, jnp.floating)
    are_ids = jnp.issubdtype(x.dtype, jnp.signedinteger) and min(x.shape) in (2, x.size)
    return bool(x.shape[:1] == main.shape[:1] or (is_table and are_ids and x.size > main.shape[0]))


def alone(site: Site) -> Any:
    """A gradient's jaxpr for one member on one device. It takes all the operands of the mark."""
    mark, program = site.mark, Detached(site.program.jaxpr, site.program.consts)
    assert isinstance(mark, GradientMark)

    def gradient(*operands: Array) -> list[Array]:
        each = unmapped(lambda *xs: program((), mark.arguments(xs)), site.example_levels)(*operands)
        return (
            [x.mean(range(len(site.example_levels))) for x in each] if site.example_levels else each
        )

    shapes = [list(x.shape) for x in site.operands]
    for axes in site.levels[: len(site.members)]:
        shapes = [[n for i, n in enumerate(x) if i != a] for x, a in zip(shapes, axes, strict=True)]
    with jax.set_mesh(None):
        return jax.make_jaxpr(gradient)(*map(jax.ShapeDtypeStruct, shapes, site.dtypes))
