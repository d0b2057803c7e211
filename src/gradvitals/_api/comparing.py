"""Trace models, compare them and copy weights between them."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradvitals.comparison import checkpoints, storage
from gradvitals.comparison.arrays import Progress, compare_weights
from gradvitals.comparison.checkpoints import Checkpoint, lazily
from gradvitals.comparison.copying.order import Order
from gradvitals.comparison.copying.plan import Transfer
from gradvitals.comparison.copying.trial import verified
from gradvitals.comparison.dtypes import with_narrowing
from gradvitals.comparison.names import Names
from gradvitals.comparison.recording import record
from gradvitals.comparison.regrouping.fused import Fused
from gradvitals.comparison.regrouping.matching import Matching
from gradvitals.comparison.result import Comparison
from gradvitals.comparison.runs import compare_runs
from gradvitals.comparison.steps import stepping
from gradvitals.comparison.steps.trainer import Trainer
from gradvitals.comparison.tolerances import Tolerances
from gradvitals.comparison.trace import Trace
from gradvitals.comparison.traces import Options, compare_traces
from gradvitals.comparison.weights import Weights, by_name
from gradvitals.core.backend import HOST, Array, find_backend, loaded_class
from gradvitals.core.errors import VitalsWarning, listed, warnings_ignored
from gradvitals.core.tree import Leaves, flatten
from gradvitals.tracking.run import Run, with_timeline
from gradvitals.tracking.storage.store import FILE

_JAX_LIBRARIES = ("flax.linen", "flax.nnx", "equinox")


def _is_module(x: Any, *libraries: str) -> bool:
    return any(isinstance(x, loaded_class(name, "Module")) for name in libraries)


def _is_transformed(x: Any) -> bool:
    """Whether this is a wrapper such as `jax.jit(model)`. Equinox's wrappers are modules too."""
    is_wrapper = type(x).__module__.startswith("equinox._")
    return (is_wrapper or not _is_module(x, *_JAX_LIBRARIES)) and hasattr(x, "__wrapped__")


def trace(
    model: Any,
    /,
    *args: Any,
    variables: Any = None,
    loss: Callable[[Any], Any] | None = None,
    batched: bool | None = None,
    calibrate: bool = True,
    **kwargs: Any,
) -> Trace:
    """Record a model's parameters and each module's inputs and outputs, without changing the model.

    Args:
        model: A torch, linen, nnx or Equinox model, compiled or not, or a JAX function
            `apply(params, x)`. It is called with `args` and `kwargs`.
        variables: For a linen module, the variables that `init` returned. For a function, its
            parameters, unless they are the first of `args`.
        loss: A function from the model's output to a scalar. With it, gradients are recorded too.
        batched: Whether to `vmap` a JAX model that is written for one example over the first axis.
            By default an Equinox model is mapped if it cannot take the input as it is.
        calibrate: Whether to measure each array's rounding noise, which takes two more runs.
            Only the reference needs it.

    Example::

        reference = gradvitals.trace(torch_model, x, loss=lambda y: (y**2).mean())
        reference.save("torch.safetensors")
    """
    if loss is not None and not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}: pass a function of the model's output")
    given = model
    while _is_transformed(model):
        model = model.__wrapped__
    if _is_module(model, "torch.nn"):
        from gradvitals.adapters.torch.trace.runner import TorchSubject

        if variables is not None or batched is not None:
            raise TypeError("variables and batched are for JAX models: drop them for a torch one")
        return record(TorchSubject(given, model, args, kwargs, loss), calibrate=calibrate)
    if not _is_module(model, *_JAX_LIBRARIES):
        if variables is None and args and (args[1:] or kwargs):
            variables, args = args[0], args[1:]
        in_torch = any(
            isinstance(x, loaded_class("torch", "Tensor")) for x in (*args, *kwargs.values())
        )
        if variables is None or in_torch or not callable(given):
            raise TypeError(
                f"a {type(given).__name__} cannot be traced on these arguments: pass a torch, "
                "linen, nnx or Equinox module, or a JAX function as trace(apply, params, x)"
            )
    from gradvitals.adapters.jax.trace.runner import JaxSubject

    subject = JaxSubject(given, model, args, kwargs, loss, variables, batched)
    return record(subject, calibrate=calibrate)


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A lazy, ordered mapping from names to NumPy arrays.

    It reads .safetensors, sharded checkpoints with an index, .npz, and torch files weights-only.
    """

    def read_torch(file: Path) -> Checkpoint:
        from gradvitals.adapters.torch.trace.checkpoints import read_torch

        return read_torch(file)

    return checkpoints.open_checkpoint(Path(path).expanduser(), read_torch)


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read the file that `Trace.save` wrote at `path`. No framework is needed.

    Example::

        gradvitals.compare(gradvitals.load_trace("torch.safetensors"), candidate).assert_close()
    """
    return Trace(**storage.read(open_checkpoint(path), path))


def compare(
    reference: Any,
    candidate: Any,
    *,
    names: Names = None,
    rtol: float | None = None,
    atol: float | None = None,
    isolate: bool = False,
    positions: Any = None,
    candidate_positions: Any = None,
    check_dtype: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    """Find the first layer at which two traces, two trees or models, or two runs differ.

    Between traces, the result also gives the first operation that differs, with its source lines.
    Between runs, `parting` gives the first step in which a bit differs, and what differed there.

    Args:
        reference: A trace, model, tree or run, or the path of a trace, checkpoint or run.
        candidate: What to check against it. If only one is a trace, parameters are compared.
        names: A dict or function from the reference's names to the candidate's, for layers that
            are not matched automatically. An entry covers submodules too; None leaves it out.
        rtol, atol: Require `|candidate - reference| <= atol + rtol * |reference|` of every value,
            in place of the calibrated tolerances. One that is not given is then 0.
        isolate: Run the candidate again with the reference's values fed to each layer, so that
            independent mistakes all show in `divergences`.
        positions: Compare only some examples or tokens: a mask such as `attention_mask`, or an
            index into the input such as `np.s_[:, -1]`. It applies to the side with the larger
            input, or to both if they have one shape.
        candidate_positions: The candidate's own, if it has other ones than the reference.
        check_dtype: Fail where the candidate has a less precise dtype than the reference. By
            default it is judged at that precision.
        progress: Called with the number of arrays done and their total.

    >>> import numpy as np
    >>> compare({"fc": {"weight": np.eye(2, 3)}}, {"fc": {"kernel": np.eye(3, 2)}}).ok
    True
    """
    tolerances, a, b = Tolerances(rtol, atol), _open(reference), _open(candidate)
    if isinstance(a, Trace) and isinstance(b, Trace):
        options = Options(names, tolerances, isolate, check_dtype, progress)
        return compare_traces(a, b, options, positions, candidate_positions)
    if isolate or positions is not None or candidate_positions is not None:
        option = "isolate=True" if isolate else "positions="
        raise ValueError(f"{option} needs two traces: make them with gradvitals.trace")
    if isinstance(a, Run) and isinstance(b, Run):
        return compare_runs(a, b, names, tolerances)
    if isinstance(a, Run) or isinstance(b, Run):
        raise TypeError("a run holds statistics and no arrays: compare it with another run")
    result = compare_weights(Matching(a, b, names, by_value=True), tolerances, progress)
    return with_narrowing(result, check_dtype)


def compare_steps(
    reference: Mapping[str, Any],
    candidate: Mapping[str, Any],
    batches: Iterable[Any],
    *,
    names: Names = None,
    rtol: float | None = None,
    atol: float | None = None,
    total_steps: int | None = None,
) -> Comparison:
    """Compare the first optimizer steps from equal weights, and name the setting that differs.

    The steps are taken on copies, so the models and optimizers stay as they are.

    Args:
        reference, candidate: Each is a dict with a `model`, its `loss(model, batch)` and its
            `optimizer`. In JAX the model is whatever the loss takes, and the optimizer an optax
            transformation or an `nnx.Optimizer`. For torch it may also have a `scheduler`, and
            `clip`: the largest global norm, or a function of the model to call before each step.
        batches: A few batches, one for each step. Their arrays are converted for each side.
        names, rtol, atol: As for `compare`.
        total_steps: How long training is. The learning rate schedules are compared that far.
            By default it is a million steps, or 100,000 with a torch scheduler other than LambdaLR.

    Example::

        result = gradvitals.compare_steps(
            dict(model=model, loss=torch_loss, optimizer=adamw, scheduler=warmup, clip=1.0),
            dict(model=port, loss=jax_loss, optimizer=optax.adamw(schedule)),
            batches[:3],
        )
        print(result.hints)
    """
    if isinstance(batches, Mapping) or find_backend(batches) is not None:
        raise TypeError("batches is one batch: pass a list of them, such as [batch] * 3")
    trainers = _trainer(reference, "reference"), _trainer(candidate, "candidate")
    return stepping.compare_steps(*trainers, batches, names, Tolerances(rtol, atol), total_steps)


def _trainer(given: Any, side: str) -> Trainer:
    needed = {"model", "loss", "optimizer"}
    if not isinstance(given, Mapping) or not needed <= given.keys() or not callable(given["loss"]):
        raise TypeError(
            f"the {side} needs a model, a loss(model, batch) and an optimizer: pass "
            "dict(model=..., loss=..., optimizer=...)"
        )
    is_torch = _is_module(given["model"], "torch.nn")
    if unknown := given.keys() - needed - ({"scheduler", "clip"} if is_torch else set()):
        fix = "pass scheduler= or clip=" if is_torch else "chain them in the optax transformation"
        raise TypeError(
            f"the {side} has {listed(sorted(unknown))}: for a schedule or clipping, {fix}"
        )
    if is_torch:
        from gradvitals.adapters.torch.trace.trainer import TorchTrainer

        return TorchTrainer(**given)
    from gradvitals.adapters.jax.trace.trainer import JaxTrainer

    return JaxTrainer(**given)


def copy_weights(
    source: Any,
    target: Any,
    *,
    inputs: Any = None,
    model: Any = None,
    names: Names = None,
    strict: bool = True,
    transpose_kernel: bool | Collection[str] | None = None,
    fused: Fused | None = None,
) -> Any:
    """Copy parameters and running statistics to another model, converting their layouts.

    Fused projections are split or joined, and the gates of recurrent cells converted.
    With `inputs`, a run of both models verifies the copy, and decides where more than one would
    fit. Without, that raises a `ValueError` that says what to pass.
    Returns the target. torch and nnx models are changed in place; linen variables, other trees,
    Equinox models and Equinox's `(model, state)` are returned as copies.

    Args:
        source: A model, tree or trace, or the path of a checkpoint.
        target: A model or tree, in any framework.
        inputs: An example: an array, a tuple of arguments or a dict of keyword arguments. Its
            arrays are converted for each side. A source that is a trace keeps its own.
        model: With `inputs`, the linen module or `apply(params, x)` of a target that is a tree.
        names: A dict or function from the source's names to the target's, as for `compare`.
        strict: Whether to raise if one of the target's arrays gets no value.
        transpose_kernel: Whether linen's `ConvTranspose` layers have this setting, or the names of
            those that do. It is needed only where they have as many inputs as outputs.
        fused: The parts of each fused layer whose name does not give their order, such as
            `{"proj": ["q", "k", "v"]}`. That list times the number of heads interleaves them.

    >>> source, target = {"fc": {"weight": np.eye(1, 2)}}, {"fc": {"kernel": np.zeros((2, 1))}}
    >>> copy_weights(source, target)["fc"]["kernel"].tolist()
    [[1.0], [0.0]]
    """
    if isinstance(target, str | os.PathLike | Trace | Run | Checkpoint):
        raise TypeError(f"the target is a {type(target).__name__}: pass a model or a tree")
    if (model is not None) != (inputs is not None and not _is_model(target)):
        raise TypeError(
            "model= goes with inputs= and a target that is a tree: pass the tree's linen module "
            "or its apply(params, x), and leave it out otherwise"
        )
    if inputs is not None and _is_model(source):
        source = _trace_on(inputs, source)
    found, _, parts = _held(source) if _is_model(source) else (_open(source), None, {})
    if isinstance(found, Run):
        raise TypeError("a run holds statistics and no weights: pass a model or a checkpoint")
    weights, assign, modules = _held(target)
    if inputs is not None:
        weights = replace(weights, parameters=dict(weights.parameters))
    orders = Order(found, parts), Order(weights, modules)
    transfer = Transfer(orders, names, strict, transpose_kernel, fused or {})
    if inputs is None:
        return assign(transfer.unguessed())
    if not isinstance(found, Trace):
        raise TypeError("a tree or checkpoint cannot run on inputs=: pass its model, or a trace")

    def run(values: Mapping[str, Array]) -> Trace:
        with warnings_ignored(VitalsWarning):
            return _trace_on(inputs, assign(values), model, calibrate=False)

    try:
        return assign(verified(transfer, found, run))
    except BaseException:
        assign(weights.parameters)
        raise


def _trace_on(inputs: Any, holder: Any, model: Any = None, calibrate: bool = True) -> Trace:
    """A trace of a model, of Equinox's `(model, state)`, or of a tree with its `model`."""
    if _is_module(holder, "torch.nn"):
        from gradvitals.adapters.torch.trace.runner import as_tensors

        inputs = as_tensors(inputs, holder)
    else:
        from gradvitals.adapters.jax.trace.runner import as_arrays

        inputs = as_arrays(inputs)
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    args = inputs if isinstance(inputs, tuple) else () if kwargs else (inputs,)
    if model is not None:
        return trace(model, *args, variables=holder, calibrate=calibrate, **kwargs)
    if isinstance(holder, tuple):
        holder, state = holder
        args, kwargs = (args, kwargs | {"state": state}) if kwargs else ((*args, state), kwargs)
    return trace(holder, *args, calibrate=calibrate, **kwargs)


def _is_model(x: Any) -> bool:
    first = x[0] if isinstance(x, tuple) and x else x
    return _is_module(x, "torch.nn") or _is_module(first, *_JAX_LIBRARIES)


def _open(x: Any) -> Run | Weights:
    if isinstance(x, str | os.PathLike):
        path = Path(x).expanduser()
        if (
            path.name == FILE
            or (with_timeline(path)[0] / FILE).is_file()
            or any(path.glob(f"*/{FILE}"))
        ):
            return Run(path)
        x = open_checkpoint(path)
        if storage.KEY in x.metadata:
            return Trace(**storage.read(x, path, lazy=True))
    if isinstance(x, Checkpoint):
        return by_name(x)
    return x if isinstance(x, Run | Trace) else _held(x).weights


class _Held(NamedTuple):
    weights: Weights
    assign: Callable[[Mapping[str, Array]], Any]
    """Returns the model or tree with these values."""
    modules: Mapping[str, Any]


def _held(tree: Any) -> _Held:
    if _is_module(tree, "torch.nn"):
        from gradvitals.adapters.torch.naming import named_modules
        from gradvitals.adapters.torch.trace.weights import assign, weights_of

        return _Held(weights_of(tree), functools.partial(assign, tree), named_modules(tree))
    if _is_model(tree):
        from gradvitals.adapters.jax.trace.weights import arrays_of

        holder = arrays_of(tree)
        return _Held(holder.weights(), holder.assigned, holder.modules)
    leaves = flatten(tree)
    arrays, (read, like) = leaves.as_dict(), _converters(leaves)

    def rebuilt(values: Mapping[str, Array]) -> Any:
        return leaves.rebuild([like(values[n], x) if n in values else x for n, x in arrays.items()])

    return _Held(by_name(lazily(arrays, lambda name: read(arrays[name]))), rebuilt, {})


def _converters(leaves: Leaves) -> tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]:
    """Two converters: to NumPy in the same dtype, and back to another array's dtype and device."""
    backend = leaves.backend
    if backend.name == "torch":
        from gradvitals.adapters.torch.trace.checkpoints import from_numpy, to_numpy

        return to_numpy, from_numpy
    if backend.name == "jax":
        from gradvitals.adapters.jax.arrays import like

        return np.asarray, like
    return backend.to_host, lambda values, x: backend.constant(np.array(HOST.promote(values)), x)
