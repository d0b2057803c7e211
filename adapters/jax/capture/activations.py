"""Measure each module's output, and the gradient with respect to it."""

import dataclasses
import inspect
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gradvitals.adapters.jax.backend import BACKEND
from gradvitals.adapters.jax.capture.captured import Captured
from gradvitals.adapters.jax.capture.evaluator import Evaluator, Label
from gradvitals.adapters.jax.capture.module_hooks import CaptureHook, ModuleHooks
from gradvitals.adapters.jax.capture.reducer import Reducer, Unreduced
from gradvitals.adapters.jax.capture.sites import follows
from gradvitals.adapters.jax.intercept.interceptor import intercept
from gradvitals.adapters.jax.intercept.libraries import Transform, imported_libraries, library_name
from gradvitals.adapters.jax.pytrees import joined
from gradvitals.core.backend import Array, Backend
from gradvitals.core.custom import CustomFigures, Functions
from gradvitals.core.errors import VitalsWarning, listed
from gradvitals.core.graph.sites import site_measurements
from gradvitals.core.names import Patterns, select
from gradvitals.core.schema import KINDS
from gradvitals.tracking.records import MODEL

_KINDS = ("input", "buffer", "attention", "router", "logits", "activation")
_STATIC = {"static": True}


def capture(
    function: Callable[..., Any],
    *,
    when: Any = True,
    include: Patterns = None,
    exclude: Patterns = None,
    histograms: bool = True,
    axis_name: Any = None,
    figures: Functions | None = None,
) -> Callable[..., tuple[Any, Captured]]:
    """Make a function that runs a linen, nnx or Equinox model also return activation statistics.

    Use it inside `jit`:

        (loss, grads), activations = capture(jax.value_and_grad(loss_fn))(params, batch)

    Then give the second result to `monitor.record(step, activations=activations)`.

    Args:
        function: An nnx or Equinox model, or any function that calls a model.
        when: Whether to measure. With a Python False the function runs unchanged and the second
            result is empty. With a traced False the statistics are those of empty arrays.
        include, exclude: Globs, compiled regexes or functions that choose modules by name.
        histograms: Whether to take histograms too.
        axis_name: Inside `shard_map` or `pmap`, the axes over which the batch is split.
        figures: Your own figures of each output, by name: JAX functions from an array to a number.

    Returns:
        A function with the same arguments that returns `(result, captured)`. `captured` has the
        statistics of the model's `input`, of each module's output (`activation`) in the order of
        execution and, if the function takes a gradient, of their gradients (`activation_grad`).
        It also has the figures of `attention`, each `router`, the `logits` and each `buffer`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> model = nnx.Sequential(nnx.Dropout(0.0))
    >>> _, captured = jax.jit(capture(model, histograms=False))(jnp.array([[1.0, 3.0]]))
    >>> {name: float(stats.mean) for name, stats in captured.summary().items()}
    {'layers.0': 2.0, '(model)': 2.0}
    """
    if not callable(function) or library_name(function) == "linen":
        raise TypeError(
            f"capture got a {type(function).__name__}: pass a function that runs the model, "
            "such as module.apply or jax.value_and_grad(loss_fn), or an nnx or Equinox model"
        )
    if np.ndim(when):
        raise TypeError(f"when has shape {np.shape(when)}: pass one boolean")
    custom = CustomFigures(figures)

    def captured(*args: Any, **kwargs: Any) -> tuple[Any, Captured]:
        traced = isinstance(when, jax.core.Tracer)
        if not traced and not when:
            return function(*args, **kwargs), Captured()
        evaluator = Evaluator(Reducer(histograms, axis_name, when if traced else None, custom))
        result = _run_hooked(evaluator, function, args, kwargs)
        if evaluator.missed:
            warnings.warn(
                f"{listed(dict.fromkeys(hook.module or MODEL for hook in evaluator.missed))} ran "
                "inside a while_loop or a shard_map and were not captured: use scan for the loop, "
                "and call capture inside the shard_map",
                VitalsWarning,
                stacklevel=2,
            )
        return result, rows_of(evaluator, include, exclude).captured(BACKEND)

    return captured


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """An evaluator's tables, with the names of the rows that are wanted of each kind."""

    tables: list[Array]
    names: tuple[tuple[str, tuple[tuple[int, str], ...]], ...] = dataclasses.field(metadata=_STATIC)
    description: str = dataclasses.field(metadata=_STATIC)
    reducer: Reducer = dataclasses.field(metadata=_STATIC)

    def reduced(self) -> "Rows":
        """Under a trace: with no array left to the host."""
        rows = iter(self.reducer.reduce_alike([x for x in self.tables if isinstance(x, Unreduced)]))
        tables = [next(rows) if isinstance(x, Unreduced) else x for x in self.tables]
        return dataclasses.replace(self, tables=tables)

    def captured(self, backend: Backend) -> Captured:
        """Under a trace, or on the host, where it reduces the arrays that were left to it."""
        tables = [x.rows() if isinstance(x, Unreduced) else x for x in self.tables]
        places, parts = [(table, i) for table in tables for i in range(len(table))], []
        for kind, pairs in self.names:
            rows, names = zip(*pairs, strict=True)
            if KINDS[kind].figures:
                figures = [places[row][0][places[row][1]] for row in rows]
                parts += site_measurements(kind, names, figures, backend)
            else:
                parts.append(
                    self.reducer.measurement(kind, names, _rows(tables, list(rows), backend))
                )
        return Captured(parts, self.description)


def rows_of(evaluator: Evaluator, include: Patterns, exclude: Patterns, model: str = "") -> Rows:
    """What an evaluator has measured, with its rows named from the module `model` down."""
    labels = [label for table in evaluator.tables for label in table.labels]
    modules = _modules(labels)
    if model:
        modules = {
            row: f"{x}.".removeprefix(f"{model}.")[:-1] or MODEL for row, x in modules.items()
        }
    names = _name_rows(labels, modules, include, exclude)
    return Rows(
        [table.rows for table in evaluator.tables],
        tuple((kind, tuple(rows.items())) for kind, rows in names.items()),
        _description(evaluator, labels, modules),
        evaluator.reducer,
    )


def _run_hooked(evaluator: Evaluator, function: Any, args: Any, kwargs: Any) -> Any:
    if inspect.ismethod(function) and library_name(function.__self__) == "nnx":
        # As an argument, the module has its changes of state kept.
        function, args = function.__func__, (function.__self__, *args)
    transform: Transform = evaluator.transform
    for library in imported_libraries():
        transform = library.lift(transform)

    def run(call: Any) -> Any:
        function, args, kwargs = call
        return intercept(function, ModuleHooks())(*args, **kwargs)

    return transform(run, (function, args, kwargs))


def _modules(labels: Sequence[Label]) -> dict[int, str]:
    """The module of each row but the gradients, by the row's position and in order of execution."""
    rows = [row for row, label in enumerate(labels) if not label.is_gradient]
    rows.sort(key=lambda row: labels[row].order)
    return dict(zip(rows, _module_names([labels[row] for row in rows]), strict=True))


def _name_rows(
    labels: Sequence[Label], modules: dict[int, str], include: Patterns, exclude: Patterns
) -> dict[str, dict[int, str]]:
    """For each kind, the names of its chosen rows by their position in all the tables."""
    outputs = [name for row, name in modules.items() if labels[row].hook.kind == "activation"]
    if not outputs:
        raise ValueError(
            "no module of linen, nnx or Equinox gave a floating-point output while the function "
            "ran, so there is nothing to capture: pass a function that calls the model, or hand "
            "arrays of your own to monitor.record(step, activations={...})"
        )
    if not select(outputs, include, exclude):
        raise ValueError("include and exclude leave no module to capture: widen them")
    chosen = set(select(list(modules.values()), include, exclude))
    names: dict[str, dict[int, str]] = {kind: {} for kind in _KINDS}
    for row, module in modules.items():
        hook = labels[row].hook
        if module in chosen or hook.kind in ("input", "logits"):
            names[hook.kind][row] = (module + hook.suffix).removeprefix(f"{MODEL}.")
    gradients = defaultdict(list)
    for row, label in enumerate(labels):
        if label.is_gradient:
            gradients[label.hook, label.slices].append(row)
    names["activation_grad"] = {
        row: name
        for output, name in names["activation"].items()
        for row in gradients[labels[output].hook, labels[output].slices]
    }
    return {kind: rows for kind, rows in names.items() if rows}


def _description(evaluator: Evaluator, labels: Sequence[Label], modules: dict[int, str]) -> str:
    names = defaultdict(list)
    for row, module in modules.items():
        names[labels[row].hook].append(module)
    found = follows(evaluator.unrolled(), names)
    return json.dumps({"follows": found}) if found else ""


def _module_names(labels: Sequence[Label]) -> list[str]:
    """The module of each output, with its index in any stack, as in `blocks.2.mlp`."""
    # A Python loop over a stack shows as one call for each slice.
    calls: dict[Any, list[CaptureHook]] = defaultdict(list)
    for label in labels:
        calls[label.hook.kind, label.hook.module, label.hook.suffix, label.slices].append(
            label.hook
        )
    names = []
    for label in labels:
        hook, name = label.hook, label.hook.module
        repeats = calls[hook.kind, hook.module, hook.suffix, label.slices]
        for stack in reversed(hook.stacks):
            index, count = label.slice_of(stack)
            if count != stack.length:
                index, count = repeats.index(hook) * count + index, len(repeats) * count
            if count == stack.length and (
                not stack.name or f"{name}.".startswith(f"{stack.name}.")
            ):
                name = joined(stack.name, str(index), name[len(stack.name) :].removeprefix("."))
        names.append(name or MODEL)
    return names


def _rows(tables: list[Array], positions: list[int], backend: Backend) -> Array:
    """The rows at these positions. Unused tables stay out, so that XLA drops their work."""
    owners = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    used = np.unique(owners[positions])
    available = np.flatnonzero(np.isin(owners, used))
    joined = backend.xp.concat([tables[i] for i in used])
    return joined[np.searchsorted(available, positions)]
