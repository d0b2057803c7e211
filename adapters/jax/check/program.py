"""The user's loss for one mode and shape of batch, compiled with the trial as an argument."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.check import values
from gradvitals.adapters.jax.check.modules import Modules, modules_in
from gradvitals.adapters.jax.evaluation import Key, Place, Rewrite
from gradvitals.adapters.jax.graph import Node, Translation
from gradvitals.adapters.jax.intercept.hooks import attachment_of
from gradvitals.core.backend import Array
from gradvitals.core.graph.links import Links
from gradvitals.core.graph.losses import body
from gradvitals.core.graph.ops import Graph
from gradvitals.core.wiring import on_host, part_of
from gradvitals.tracking.checks.subject import LOCATING_WIDTH, Pass, Trial

_SMALL = 1 << 24
"""Arrays up to this size are read on the host, where no operation has to be compiled. A program
of fewer values would take longer to optimise than all its trials take to run."""


Arrays: TypeAlias = dict[Key, Any]
Change: TypeAlias = Callable[[Array, Mapping[Node, Array]], Array]
"""Gives another value for an operand, from that and the program's arguments."""


class _Switches(NamedTuple):
    gradients: bool
    held: bool
    steady: bool
    seed: np.uint32
    variation: np.int32


class Program:
    """A jaxpr with all that the checks read from it.

    Args:
        inputs: Its arguments, of which the named weights take a gradient.
    """

    def __init__(self, jaxpr: Any, modules: Modules, inputs: Sequence[Node]) -> None:
        jaxpr = _compat.without_callbacks(jaxpr)
        translation = Translation(jaxpr, inputs)
        loss, *returned = translation.outputs
        self.graph = Graph(translation.nodes, loss)
        self.modules = modules if modules.classes else modules_in(translation.nodes)
        self._jaxpr, self.inputs = jaxpr, inputs
        self._predictions = values.find_predictions(self.graph, returned)
        self._model_inputs = values.find_model_inputs(self.graph)
        lengths = {op.shape[0] for op in inputs if op.kind == "data" and op.shape}
        self._links = Links(self.graph, self._predictions and self._predictions.op, lengths)
        # Of two tables whose rows are multiplied, only the last is taken to give the predictions.
        model = self._links.before | body(self.graph)
        lookups = (op for op in Links(self.graph, None, ()).lookups if op in model)
        self._lookups = list(filter(values.is_outside_loops, lookups))
        self._draws = [op for op in self.graph.ops if op.kind == "random"]
        self.sites = self._links.sites
        self.variations: Sequence[Mapping[Key, Change]] = ()
        """Ways to change some operands. Set them before the first run."""
        size = sum(op.size * math.prod(x.length for _, x in op.loops) for op in self.graph.ops)
        self._compiled = jax.jit(
            self._compute,
            static_argnames=("differentiable", "locating"),
            compiler_options=_compat.QUICK_TO_COMPILE if size < _SMALL else None,
        )

    def run(self, arrays: Sequence[Array], trial: Trial, variation: int = -1) -> Pass:
        flags = trial.gradients, bool(trial.held), trial.mode == "steady"
        switches = _Switches(*flags, np.uint32(trial.seed), np.int32(variation))
        # One executable serves most trials, so that all of them round alike.
        differentiable = not trial.outputs and trial.mode != "eval"
        loss, kept, read, gradients = self._compiled(
            arrays, self._jaxpr.consts, self._extras(trial), switches, differentiable, trial.outputs
        )
        predictions, lookups, received = jax.tree.map(near, read)
        found = Pass(float(loss), predictions, lookups, received, self.sites, graph=self.graph)
        found.couplings = [np.asarray(kept[op.key]) for op in self._links.couplings]
        if trial.outputs:
            found.outputs = self._in_order(jax.tree.map(on_host, kept))
        if trial.gradients:
            weights, found.predictions_gradient = jax.tree.map(near, gradients)
            pairs = zip(self.trained, weights, strict=True)
            found.gradients = {op.name: g if op in self.graph.live else None for op, g in pairs}
        return found

    @functools.cached_property
    def trained(self) -> list[Node]:
        """In the order of their first use."""
        places = {op: i for i, op in enumerate(self.graph.ops)}
        trained = [op for op in self.inputs if op.kind == "weight" and op.name]
        return sorted(trained, key=lambda op: min(map(places.__getitem__, uses_of(op)), default=-1))

    @functools.cached_property
    def _layers(self) -> dict[Node, str]:
        return values.find_outputs(self.graph, self._links.before)

    def _extras(self, trial: Trial) -> Arrays:
        """For each array that a trial can change: zeros, or its held value, or its noise."""
        extras = {
            op.key: np.zeros((*(x.length for _, x in op.loops), *op.shape), op.array_dtype)
            for op in (*self._links.couplings, *self._lookups)
        }
        extras |= dict(zip((op.key for op in self._links.couplings), trial.held, strict=False))
        for number, mask in trial.noise.items():
            op = self._lookups[number]
            mask = mask.reshape(mask.shape + (1,) * (len(op.shape) - mask.ndim))
            noise = mask * np.random.default_rng(0).standard_normal(op.shape, np.float32)
            extras[op.key] = noise.astype(op.array_dtype)
        return extras

    def _compute(
        self,
        arrays: Sequence[Array],
        constants: Sequence[Array],
        extras: Arrays,
        switches: _Switches,
        differentiable: bool,
        locating: bool,
    ) -> Any:
        given = dict(zip(self.inputs, arrays, strict=True))
        tap, kept = self._predictions, self._kept(locating)
        program = ClosedJaxpr(self._jaxpr.jaxpr, constants)

        def forward(weights: list[Array], shift: Array) -> tuple[Array, Arrays]:
            inputs = given | dict(zip(self.trained, weights, strict=True))
            run = _Run(self._edits(switches, shift), self._changes(switches, inputs), kept, extras)
            return jnp.reshape(run.run(program, list(inputs.values()))[0], ()), run.kept

        # The gradient of a zero that is added to the predictions is theirs.
        shift = tap and jnp.zeros(tap.op.shape, tap.op.array_dtype)
        arguments = [given[op] for op in self.trained], shift
        if not differentiable:
            loss, found = forward(*arguments)
            return loss, found, self._read(found, given, locating), None
        loss, backward, found = jax.vjp(forward, *arguments, has_aux=True)
        weights, shifted = lax.cond(
            switches.gradients,
            lambda: backward(jnp.ones_like(loss)),
            lambda: jax.tree.map(jnp.zeros_like, arguments),
        )
        couplings = {op.key: found[op.key] for op in self._links.couplings}
        gradients = weights, tap and _leading(tap.leading, shifted)
        return loss, couplings, self._read(found, given, locating), gradients

    def _edits(self, switches: _Switches, shift: Array) -> list[tuple[Node, Callable[..., Array]]]:
        """What a trial does to each result, given that and its extra."""

        def with_noise(x: Array, noise: Array) -> Array:
            size = jnp.sqrt(jnp.mean(jnp.square(x.astype(jnp.float32))))
            return x + lax.stop_gradient(size).astype(x.dtype) * noise

        links, salt = self._links, switches.seed * np.uint32(0x9E3779B9)
        edits: list[tuple[Any, Callable[..., Array]]] = [
            (links.couplings, lambda x, held: jnp.where(switches.held, held, x)),
            (self._lookups, with_noise),
            (links.masks, lambda x, _: x | switches.steady),
            (self._draws, lambda x, _: x ^ salt.astype(x.dtype)),
            ([self._predictions.op] if self._predictions else [], lambda x, _: x + shift),
        ]
        return [(op, edit) for ops, edit in edits for op in dict.fromkeys(ops)]

    def _changes(
        self, switches: _Switches, given: Mapping[Node, Array]
    ) -> list[tuple[Key, Callable[[Array], Array]]]:
        def changed(number: int, change: Change, x: Array) -> Array:
            return jnp.where(switches.variation == number, change(x, given), x)

        return [
            (key, functools.partial(changed, number, change))
            for number, changes in enumerate(self.variations)
            for key, change in changes.items()
        ]

    def _kept(self, locating: bool) -> dict[Key, Callable[[Array], Array]]:
        def layer_output(op: Node, x: Array) -> Array:
            return part_of(_leading(values.tap(op).leading, x), LOCATING_WIDTH)

        taps = [*self._model_inputs, *filter(None, [self._predictions])]
        read = [*(tap.op for tap in taps), *(op.inputs[-1] for op in self._lookups)]
        whole = [op for op in read if op.place and not locating] + self._links.couplings
        kept: dict[Key, Any] = dict.fromkeys((op.key for op in whole), lambda x: x)
        layers = self._layers if locating else ()
        return kept | {op.key: functools.partial(layer_output, op) for op in layers}

    def _read(self, found: Arrays, given: Mapping[Node, Array], locating: bool) -> Any:
        """The predictions, the ids of the lookups and the model's inputs."""
        if locating:
            return None, [], None

        def read(op: Node, leading: tuple[int, ...] = ()) -> Array:
            return _leading(leading, given[op] if op in given else found[op.key])

        lookups = [
            read(op.inputs[1])[..., 0] if op.inputs[1:] else read(op.inputs[0])
            for op in self._lookups
        ]
        received = [read(*tap) for tap in self._model_inputs]
        return self._predictions and read(*self._predictions), lookups, received

    def _in_order(self, kept: Arrays) -> list[tuple[str, Array]]:
        """The layers' outputs, those in loops once for each iteration."""
        found = []
        for op, name in self._layers.items():
            loops = op.loops
            for iteration in itertools.product(*(range(x.length) for _, x in loops)):
                when = list(op.key[0])
                for (depth, _), i in reversed(list(zip(loops, iteration, strict=True))):
                    when.insert(depth, i)
                # A loop's own result comes after its iterations.
                found.append(([*when, np.inf], name, kept[op.key][iteration]))
        return [(name, x) for _, name, x in sorted(found, key=lambda each: each[0])]


class _Run(Rewrite):
    """Edits some results, changes some operands, and keeps what is `wanted` of some results."""

    def __init__(
        self,
        edits: Sequence[tuple[Node, Callable[..., Array]]],
        changes: Sequence[tuple[Key, Callable[[Array], Array]]],
        wanted: Mapping[Key, Callable[[Array], Array]],
        extras: Arrays,
    ) -> None:
        self._edits, self._changes = collections.defaultdict(list), collections.defaultdict(list)
        for op, edit in edits:
            self._edits[op.key].append(edit)
        for key, change in changes:
            self._changes[key].append(change)
        super().__init__(key[0] for key in (*self._edits, *self._changes, *wanted))
        self._wanted, self.extras = wanted, extras

    def visit(self, place: Place, equation: Any, operands: list[Array]) -> Sequence[Array]:
        with _compat.context_of(equation):
            for i in range(len(operands)):
                for change in self._changes.get((place, i), ()):
                    operands[i] = change(operands[i])
            is_hook = attachment_of(equation) is not None
            results = list(operands if is_hook else super().visit(place, equation, operands))
            for i in range(len(results)):
                for edit in self._edits.get((place, i), ()):
                    results[i] = edit(results[i], self.extras.get((place, i)))
            if equation.primitive.name == "top_k":
                # Its indices may have been replaced.
                axis = equation.params.get("axis", -1)
                results[0] = jnp.take_along_axis(operands[0], results[1], axis)
            for i in (i for i in range(len(results)) if (place, i) in self._wanted):
                self.kept[place, i] = self._wanted[place, i](results[i])
        return results


def uses_of(op: Node) -> list[Node]:
    """The operations that compute with an array, or with a view of it."""
    return [x for x in op.after() if x.kind not in ("view", "slice")]


def near(x: Array) -> Array:
    """An array where the checks can read it soonest."""
    return on_host(x) if x.size <= _SMALL else x


def _leading(axes: tuple[int, ...], x: Array) -> Array:
    return jnp.moveaxis(x, axes, range(len(axes)))
