"""A JAX model, batch and loss as the `Subject` of the checks."""

import functools
import zlib
from collections.abc import Callable, Generator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradvitals.adapters.jax.arrays import like
from gradvitals.adapters.jax.check import optimizers
from gradvitals.adapters.jax.check.modules import Modules, mark_of
from gradvitals.adapters.jax.check.program import Program, near, uses_of
from gradvitals.adapters.jax.check.trees import BatchTree, Key, ModelTree, in_eval_mode
from gradvitals.adapters.jax.graph import Node, new_input
from gradvitals.adapters.jax.intercept.interceptor import intercept
from gradvitals.adapters.jax.nonfinite import find_nonfinite
from gradvitals.adapters.streams import python_streams_kept
from gradvitals.core.backend import Array
from gradvitals.core.graph.links import Site, names_batch_norm
from gradvitals.core.graph.ops import DATA, WEIGHTS, Kind
from gradvitals.core.origin import Origin
from gradvitals.core.wiring import on_host, some_values
from gradvitals.tracking.checks.failures import Obstacle, as_user
from gradvitals.tracking.checks.subject import (
    MODE_IS_ARGUMENT,
    Parameter,
    Pass,
    Trial,
    split_result,
)
from gradvitals.tracking.diagnosis.evidence import MissingData


class JaxSubject:
    """Traces `loss(model, batch)` on copies, and runs the jaxpr.

    Args:
        is_recorded: Whether the loss evaluates a script's jaxpr, whose mode and shapes are fixed.
    """

    from_library = False
    optimizer_freezes = True
    obstacle = ""
    """Why its batch cannot be changed, if it cannot."""

    def __init__(
        self,
        model: Any,
        batch: Any,
        loss: Callable[..., Any],
        optimizer: Any = None,
        is_recorded: bool = False,
    ) -> None:
        self._model, self._batch = ModelTree(model), BatchTree(batch)
        self._loss, self._is_recorded = functools.partial(as_user, loss), is_recorded
        self._optimizer = None if optimizer is None else optimizers.as_optimizer(optimizer)
        self._trained = self._model.trained(getattr(optimizer, "wrt", None))
        self._arrays = {**self._model.arrays, **self._batch.arrays}
        self._programs: dict[Any, Program] = {}
        self._shaken: dict[str, Array] = {}
        self.inputs = {
            name: on_host(self._batch.arrays[key]) for name, key in self._batch.names.items()
        }
        own = self.program = self._program(self._arrays, evaluated=False)
        self.modules = own.modules.classes
        dtypes = {op.array_dtype for op in own.graph.ops if op.is_activation}
        # Accelerators compute float32 products with fewer bits.
        narrowest = {"cpu": jnp.float64, "gpu": jnp.float16}.get(
            jax.default_backend(), jnp.bfloat16
        )
        self.precision = max(float(jnp.finfo(dtype).eps) for dtype in (*dtypes, narrowest))
        optimized = self._optimizer and optimizers.updated(
            self._optimizer, self._model, self._trained
        )
        self.parameters = {
            name: Parameter(
                self._arrays[key].shape,
                some_values(near(self._arrays[key])),
                True,
                None if optimized is None else name in optimized,
            )
            for name, key in self._trained.items()
        }
        own.sites += [*self._idle(own), *self._unregistered(own)]

    def run(self, trial: Trial) -> Pass:
        if self.obstacle and (trial.inputs or trial.noise):
            raise Obstacle(self.obstacle)
        arrays = dict(self._arrays)
        for name, x in trial.inputs.items():
            key = self._batch.names[name]
            arrays[key] = like(x, arrays[key])
        arrays |= {self._trained[name]: self._shake(name) for name in trial.shaken}
        own = self.program
        if trial.mode == "eval" and self._is_recorded:
            raise MissingData(
                "the script's step shows the model only in the mode that it trains in"
            )
        if self._is_recorded and any(x.shape != self._arrays[k].shape for k, x in arrays.items()):
            raise MissingData("a step cannot be replayed on other shapes")
        if trial.mode == "eval" and (own.modules.told_mode or not self._model.has_mode):
            raise MissingData(MODE_IS_ARGUMENT)
        program = self._program(arrays, trial.mode == "eval")
        with jax.debug_nans(False), jax.debug_infs(False):
            found = program.run(list(arrays.values()), trial)
        ops = dict(zip(arrays, program.inputs, strict=True))
        found.names = {ops[key]: name for name, key in self._batch.names.items()}
        if trial.mode == "eval":
            # A function that drops out whenever it gets a key is turned off by passing none.
            found.sites = [s for s in found.sites if self._can_be_switched(s, program.modules)]
        return found

    def origin(self) -> Origin | None:
        def loss(weights: dict[str, Array], batch: Any) -> Array:
            return self._loss_at({self._trained[name]: x for name, x in weights.items()}, batch)

        weights = {name: self._arrays[key] for name, key in self._trained.items()}
        with python_streams_kept():
            return find_nonfinite(jax.value_and_grad(loss), weights, self._batch.rebuild({}))

    def fit(self) -> Generator[float, None, None]:
        batch = self._batch.rebuild({})
        with python_streams_kept():
            yield from optimizers.fit(
                self._optimizer, self._model, lambda w: self._loss_at(w, batch)
            )

    def _loss_at(self, weights: Mapping[Key, Array], batch: Any) -> Array:
        # The copy of the batch may hold random streams, which the loss advances.
        batch = jax.tree.map(lambda x: x, batch)
        return split_result(self._loss(self._model.rebuild(weights), batch))[0]

    def _program(self, arrays: dict[Any, Array], evaluated: bool) -> Program:
        key = evaluated, *(x.shape for x in arrays.values())
        if key not in self._programs:
            self._programs[key] = self._trace(arrays, evaluated)
        return self._programs[key]

    def _trace(self, arrays: dict[Any, Array], evaluated: bool) -> Program:
        modules = Modules()

        def flat(*traced: Array) -> list[Array]:
            given = dict(zip(arrays, traced, strict=True))
            model = self._model.rebuild(given)
            model = in_eval_mode(model) if evaluated else model
            loss, rest = split_result(
                intercept(self._loss, modules)(model, self._batch.rebuild(given))
            )
            return [loss, *(x for x in jax.tree.leaves(rest) if isinstance(x, jax.core.Tracer))]

        try:
            with python_streams_kept():
                jaxpr = jax.make_jaxpr(flat)(*arrays.values())
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            error.add_note(
                "gradvitals.check traces the loss, so it must work under jax.jit. If you compute "
                "the gradient yourself, pass that function as grad=."
            )
            raise
        data, weights = set(self._batch.names.values()), self._model.weights
        kinds: dict[Any, Kind] = {k: "data" if k in data else "weight" for k in (*weights, *data)}
        names = {key: name for name, key in self._trained.items()}
        inputs = {
            k: new_input(kinds.get(k, "constant"), x, names.get(k, "")) for k, x in arrays.items()
        }
        program = Program(jaxpr, modules, list(inputs.values()))
        if not self._programs:
            for op in filter(_is_frozen, inputs.values()):
                op.name = ""
            self._trained = {op.name: self._trained[op.name] for op in program.trained}
        return program

    def _shake(self, name: str) -> Array:
        if name not in self._shaken:
            x = self._arrays[self._trained[name]]
            noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(x.shape)
            self._shaken[name] = like(on_host(x) + 0.05 * noise, x)
        return self._shaken[name]

    def _idle(self, program: Program) -> list[Site]:
        """The layers that are in eval mode, if none of their kind is in training mode."""
        active, names = {site.kind for site in program.sites}, []
        if "dropout" not in active:
            names += [name for name in self.modules if name in program.modules.dropouts]
        if not active & {"dropout", "batch_statistics"}:
            norms = [name for name, cls in self.modules.items() if names_batch_norm(cls)]
            names += [name for name in norms if self._is_new(program, name)]
        # What runs inside a `cond` or a `shard_map` cannot be judged.
        seen = {found[0].module for op in program.graph.ops if (found := mark_of(op))}
        return [Site("idle", name, "") for name in names if name in seen]

    def _is_new(self, program: Program, layer: str) -> bool:
        """Whether it trains, and each array that it reads is as it was made: all one value.

        Statistics that have been estimated are often frozen on purpose.
        """
        given = dict(zip(program.inputs, self._arrays.values(), strict=True))
        read = {x.before() for op in program.graph.ops if op.module == layer for x in op.inputs}
        own = [x for x in read if x.is_input and x.shape and x.kind != "data"]
        arrays = (on_host(x) for op in own if (x := given.get(op, op.value)) is not None)
        return any(x.name for x in own) and all(x.min() == x.max() for x in arrays)

    def _unregistered(self, program: Program) -> list[Site]:
        """The layers that a model calls and does not hold, so that their weights are constants."""
        found = {
            op.module: Site("unregistered", op.module, op.source, op.module or "")
            for op in program.graph.ops
            if op.kind in ("product", "convolution") and op.module in program.modules.strays
            if any(not x.origins & (WEIGHTS | DATA) for x in op.inputs)
        }
        return list(found.values())

    def _can_be_switched(self, site: Site, modules: Modules) -> bool:
        return site.kind != "dropout" or site.module in modules.dropouts or not modules.given_key


def _is_frozen(op: Node) -> bool:
    """Whether an array is only a mask, or goes only into `stop_gradient`."""
    uses = uses_of(op)
    return bool(uses) and not any(x.trained for x in uses)
