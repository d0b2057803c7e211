"""Read a marked jaxpr: which models it trains, how often, and which of its results show that."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.evaluation import Place
from gradvitals.adapters.jax.graph import CASTS, VIEWS, Node, Translation, new_input
from gradvitals.adapters.jax.record.gradients import GradientMark
from gradvitals.adapters.jax.record.marks import Levels, Mark, Shapes, mark_of
from gradvitals.core.graph.ops import downstream, reached, upstream

_UPDATING = {*VIEWS, "carried", "add", "sub", "mul", "select_n", "max", "min", "clamp", "relu"}
"""What lies between a weight and its next value."""
_COLLECTIVES = ("psum", "all_gather", "all_to_all", "reduce_scatter", "ppermute")
_MOST_WHILE_STEPS = 1 << 16


class Unrecordable(Exception):
    """Its message is a clause for `Monitor.missed`."""


@dataclasses.dataclass(eq=False)
class Site:
    """A mark, where it stands in a program."""

    mark: Mark
    levels: Levels
    operands: list[Node]
    dtypes: list[Any]
    place: Place
    around: tuple[Any, ...]
    """The equations that hold it."""
    later: dict[int, Node] = dataclasses.field(default_factory=dict)
    """In an update by hand, operands that are computed after the mark. New weights come last."""

    @functools.cached_property
    def flows(self) -> list[Any]:
        return list(map(_compat.control_flow, self.around))

    @functools.cached_property
    def is_counted(self) -> bool:
        """Whether it runs exactly `runs` times in each call."""
        return not any(isinstance(x, _compat.Cond | _compat.While) for x in self.flows)

    @functools.cached_property
    def runs(self) -> int:
        scans = math.prod(x.length for x in self.flows if isinstance(x, _compat.Scan))
        is_endless = any(isinstance(x, _compat.While) for x in self.flows)
        return max(scans, _MOST_WHILE_STEPS) if is_endless else scans

    @functools.cached_property
    def axes(self) -> dict[Hashable, int]:
        """The axes of the `shard_map` or `pmap` that it runs in, with their sizes."""
        maps = [x for x in self.flows if isinstance(x, _compat.ShardMap)]
        return {a: n for x in maps for a, n in x.mesh.shape.items() if a in x.axes}

    @functools.cached_property
    def mapped(self) -> tuple[int, ...]:
        """The size of each `vmap` round it."""
        shapes, sizes = [list(x.shape) for x in self.operands], []
        for axes in self.levels:
            pairs = zip(shapes, axes, strict=True)
            sizes.append(max(shape.pop(axis) for shape, axis in pairs if axis is not None))
        return tuple(sizes)

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        """The part of `mapped` that is over models. The rest is over examples."""
        if not isinstance(self.mark, GradientMark):
            return self.mapped
        weights = [self.mark.of_kind("param", axes).values() for axes in self.levels]
        counts = [i + 1 for i, axes in enumerate(weights) if set(axes) != {None}]
        return self.mapped[: max(counts, default=0)]

    @property
    def example_levels(self) -> Levels:
        return self.levels[len(self.members) :]

    @functools.cached_property
    def program(self) -> Any:
        """A gradient's own jaxpr, unless it needs the named axis of a `vmap` round it."""
        program = self.mark.program if isinstance(self.mark, GradientMark) else None
        return program if program and _compat.named_axes(program) <= self.axes.keys() else None

    def nodes(self, kind: str) -> dict[str, Node]:
        return self.mark.of_kind(kind, self.operands)


@dataclasses.dataclass(eq=False)
class Track:
    """The steps that one model makes in a program, or the gradients that it gets there."""

    sites: list[Site]
    gradients: list[Site]
    """Those whose losses are the steps'."""
    measures_arrays: bool = True
    """False for a gradient that an optimizer takes in another program."""
    synchronised: bool = False
    """Whether the devices exchange anything on the way to the gradient."""
    born_here: bool = False
    """Whether the program makes the weights itself, so that each call trains a new model."""
    weights: dict[str, int] = dataclasses.field(default_factory=dict)
    """Where the weights are in the list of the program's arguments and then its results."""
    new_weights: dict[str, int] = dataclasses.field(default_factory=dict)
    grads: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def mark(self) -> Mark:
        return self.sites[0].mark

    @property
    def members(self) -> tuple[int, ...]:
        return self.sites[0].members

    @functools.cached_property
    def largest(self) -> str:
        """The name of the largest array that the program moves, by which a model is followed."""
        nodes = self.sites[0].nodes("grad")
        return max(self.new_weights or nodes, key=lambda name: math.prod(nodes[name].shape))

    @functools.cached_property
    def runs(self) -> int:
        return sum(site.runs for site in self.sites)

    @functools.cached_property
    def is_counted(self) -> bool:
        return all(site.is_counted for site in self.sites)


class Plan(Translation):
    """The tracks of a program.

    Args:
        is_optimized: Whether an optimizer has been made for weights of these shapes, or, given
            None, for any.
    """

    def __init__(self, program: Any, is_optimized: Callable[[Shapes | None], bool]) -> None:
        self.program = _compat.without_callbacks(program)
        """The step as the script traced it, with its marks and the hooks of its modules."""
        self.sites: list[Site] = []
        self.inputs = [new_input("constant", x) for x in program.in_avals]
        super().__init__(self.program, self.inputs, whole=True)
        ends = [*self.inputs, *self.outputs]
        self._places = {node.behind(VIEWS): i for i, node in enumerate(ends)}
        self.sites = [site for site in self.sites if site.runs]
        self.tracks = self._tracks(is_optimized)
        for track in self.tracks:
            self._locate(track)

    @functools.cached_property
    def size(self) -> int:
        """About how many values it computes, with one iteration of each loop."""
        # Outside jit, a gradient's equations are only in its mark.
        eager = (x.program.eqns for x in self.sites if x.program and not self.outputs)
        made = (v.aval for equations in eager for x in equations for v in x.outvars)
        return sum(math.prod(getattr(x, "shape", ())) for x in (*self.nodes, *made))

    def position_of(self, node: Node) -> int | None:
        """Which result, or else which argument, has a node's value, if one does."""
        return self._places.get(node.behind(VIEWS))

    def added_to(self, result: int) -> int | None:
        """The argument of which the result at a position is the sum with something else."""
        total = self.outputs[result - len(self.inputs)].behind(CASTS)
        terms = [x.behind(CASTS) for x in total.inputs if total.name == "add"]
        given = [x for x in terms if x in self.inputs and x.shape == total.shape]
        return self.inputs.index(given[0]) if given else None

    def _apply(self, equation: Any, inputs: list[Node], at: Any) -> list[Node]:
        if mark := mark_of(equation):
            levels, dtypes = equation.params["levels"], [x.aval.dtype for x in equation.invars]
            around = at.outer.equations[:-1]
            self.sites.append(Site(mark, levels, inputs, dtypes, at.position, around))
        return super()._apply(equation, inputs, at)

    def _tracks(self, is_optimized: Callable[[Shapes | None], bool]) -> list[Track]:
        tracks: list[Track] = []
        gradients = [site for site in self.sites if isinstance(site.mark, GradientMark)]
        made = {node: site for site in gradients for node in site.nodes("grad").values()}
        ends = made.keys() | {x for site in self.sites for x in site.nodes("update").values()}
        feeding = {}
        for site in (x for x in self.sites if x not in gradients):
            start = site.nodes("grad").values()
            found = reached(start, lambda x: () if x in ends else x.inputs)
            feeding[site] = list(dict.fromkeys(made[x] for x in found if x in made))
        fed = {gradient for found in feeding.values() for gradient in found}
        for site in (x for x in self.sites if x not in fed):
            by_hand = site in gradients and not is_optimized(site.mark.identity.shapes)
            if by_hand and _attacks(site, is_optimized):
                continue
            if by_hand and not (self._follow_by_hand(site) or self._returns_gradient(site)):
                continue
            by_hand = by_hand and (bool(site.later) or not is_optimized(None))
            losses = feeding.get(site, [site])
            if track := next((x for x in tracks if _continues(x, site)), None):
                track.sites.append(site)
                track.gradients += [x for x in losses if x not in track.gradients]
            else:
                tracks.append(Track([site], losses, by_hand or site in feeding))
        return tracks

    def _returns_gradient(self, site: Site) -> bool:
        """Whether a gradient leaves the program, to be applied elsewhere."""
        found = reached(site.nodes("grad").values(), _summed)
        return not self.outputs or not set(self.outputs).isdisjoint(found)

    def _follow_by_hand(self, site: Site) -> bool:
        """Find the averaged gradients and the new weights. Returns whether weights are updated."""
        grads, outputs = site.nodes("grad"), set(self.outputs)
        moved = downstream(grads.values()) - set(grads.values())
        new = {}
        for name, weight in site.nodes("param").items():
            later = (x for x in _later(root_of(weight)) if x in moved and x.name in ("add", "sub"))
            new[name] = next(later, None)
        # An input that is moved along its gradient, as in adversarial training, is not kept.
        kept = [x for x in new.values() if x is not None]
        stored = outputs.union(*(x.inputs for x in self.nodes if x.name in ("carried", "swap")))
        if all(stored.isdisjoint(_later(node)) for node in kept):
            return False
        if any(_scope(x.equations[:-1]) != _scope(site.around) for x in kept):
            raise Unrecordable("weights were updated by hand outside the loop of their gradient")
        for i, (name, node) in enumerate(grads.items()):
            if (averaged := _averaged(node)) is not node:
                site.later[i] = averaged
            if (after := new[name]) is not None and after.shape == site.nodes("param")[name].shape:
                site.later[len(site.operands) + i] = after
        return True

    def _locate(self, track: Track) -> None:
        site, arguments = track.sites[0], set(self.inputs)
        grads = [site.later.get(i, x) for i, x in enumerate(site.nodes("grad").values())]
        track.synchronised = any(x.name.startswith(_COLLECTIVES) for x in upstream(grads))
        moved = downstream([*grads, *site.nodes("update").values()]) - set(grads)
        results = {node: i for i, node in enumerate(self.outputs, len(self.inputs))}
        is_step = bool(site.later) or not isinstance(site.mark, GradientMark)
        for name, weight in site.nodes("param").items():
            if (root := root_of(weight)) in arguments:
                track.weights[name] = self.inputs.index(root)
            after = (results[x] for x in _later(root) if x in results and x in moved)
            if is_step and (position := next(after, None)) is not None:
                track.new_weights[name] = position
        places = {name: self.position_of(x) for name, x in site.nodes("grad").items()}
        track.grads = {name: i for name, i in places.items() if i is not None}
        if weights := site.nodes("param").values():
            given = [x for x in upstream(weights) if x in arguments or x.name == "get"]
            size = max(math.prod(x.shape) for x in weights)
            track.born_here = all(math.prod(x.shape) < size for x in given) and not track.weights


def root_of(weight: Node) -> Node:
    """What a weight is before the loops round it, and before any cast."""
    while weight.name in VIEWS or (weight.name == "carried" and len(weight.inputs) == 1):
        weight = weight.inputs[0]
    return weight


def _attacks(site: Site, is_optimized: Callable[[Shapes], bool]) -> bool:
    """Whether a gradient is of one array, with all of a trained model's weights held fixed."""
    fixed = tuple(sorted(x.shape for x in site.mark.others(site.operands)[1:]))
    return len(site.mark.names) == 1 and is_optimized(fixed)


def _later(weight: Node) -> Iterator[Node]:
    """What may be a weight's next values, the nearest first."""

    def step(node: Node) -> Iterable[Node]:
        size = math.prod(node.shape)
        grows = ("sharded", "broadcast_in_dim")
        users = (x for x in node.users if x.name in _UPDATING)
        return (x for x in users if x.name in grows or math.prod(x.shape) == size)

    return reached([weight], step)


def _summed(gradient: Node) -> Iterable[Node]:
    passes = {*_UPDATING, "div", "reduce_sum", "add_any", "transpose"}
    return (x for x in gradient.users if x.name in passes or x.name.startswith(_COLLECTIVES))


def _averaged(gradient: Node) -> Node:
    """A gradient after its `psum` or `pmean`."""
    total = next((x for x in gradient.users if x.name.startswith("psum")), None)
    if total is None or total.shape != gradient.shape:
        return gradient
    means = (x for x in total.users if x.name == "div" and x.inputs[1].is_input)
    return next(means, total)


def _scope(equations: Iterable[Any]) -> list[int]:
    """The equations among these that the replay does not inline."""
    return [id(x) for x in equations if not isinstance(_compat.control_flow(x), _compat.Subcall)]


def _continues(track: Track, site: Site) -> bool:
    """Whether a site makes a further step of a track's model, of the same kind."""
    first = track.sites[0]

    def kind(site: Site) -> Any:
        mark, state = site.mark, [site.operands[i].shape for i in site.mark.state]
        return type(mark), mark.kinds, mark.identity.description, state, site.mapped, site.axes

    if kind(first) != kind(site) or bool(first.later) != bool(site.later):
        return False
    pairs = zip(first.nodes("param").values(), site.nodes("param").values(), strict=True)
    return any(b in _later(root_of(a)) for a, b in pairs)
