"""Log the operations of a compiled graph, whose code shows only its outputs.

The graph is compiled once more, by the same backend, with every result as an output. That copy runs
on copies of the inputs, beside the step, which runs its own code as ever.
"""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from gradvitals.adapters.torch import _compat, isolation
from gradvitals.adapters.torch.record import kinds
from gradvitals.adapters.torch.record.graphs import Graph, GraphCall
from gradvitals.adapters.torch.record.lines import is_users
from gradvitals.adapters.torch.tensors import is_plain
from gradvitals.adapters.torch.trace.step import Place, StepRecord, is_readable, place_among
from gradvitals.comparison.step_traces.log import COMPILED
from gradvitals.core.errors import first_line, warn_user

_WHOLE = "the compiled graph"
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_SPELLINGS = {"iadd": "add", "isub": "sub", "imul": "mul", "truediv": "div", "itruediv": "div"}
"""The graph holds Python's operators, where a function mode sees torch's methods."""
_opened = weakref.WeakKeyDictionary[Graph, Callable[..., Any]]()


def add_graph(record: StepRecord, call: GraphCall, names: Mapping[int, str], place: Place) -> None:
    """Log a graph that is about to run, and then its outputs. `names` are by `call_identity`."""
    log, graph, given = record.log, call.graph, _inputs(call)
    made = {key: record.operand(x, place) for key, x in given.items() if is_readable(x)}
    saved, values = list(made.values()), _values(graph, given)
    modules = {path: names.get(id(_compat.call_identity(m))) for path, m in call.modules.items()}
    places: dict[Any, Place] = {}

    def fields(node: Any, inputs: list[int]) -> dict[str, Any]:
        own = places.get(node, place)
        phase = record.phase(inputs, own.module is not None)
        return own._asdict() | {"inputs": inputs, "phase": phase}

    for node, stack in graph.steps[:-1]:
        named = (name for frame in reversed(stack) if (name := modules.get(frame.path)) is not None)
        lines = [(file, int(n)) for file, n in _FRAME.findall(node.meta["lines"])][::-1]
        own = place_among(next(named, place.module), lines)
        places[node] = own if own.source else place._replace(module=own.module)
        if is_readable(x := values.get(node)):
            name = kinds.kind_of(kinds.name_of(node.target) or str(node.target))[0]
            name = _SPELLINGS.get(name, name) + COMPILED
            made[node] = log.made(x, name, **fields(node, list(_operands(node, made))))

    def add_outputs(outputs: Sequence[Any]) -> None:
        with record.unseen():
            results, nodes = [], cast(Any, graph.steps[-1].node.args[0])
            for x, node in zip(outputs, nodes, strict=True):
                if is_readable(x):
                    inputs = [made[node]] if node in made else saved
                    results.append(log.made(x, _WHOLE, role="compiled", **fields(node, inputs)))
            for x in filter(is_readable, given.values()):
                # It may have been written to, as by an optimizer.
                log.position(x, _WHOLE, role="compiled", **fields(None, saved))
            for x in filter(is_readable, outputs):
                record.follow(x.grad_fn, place, [*saved, *results])

    call.on_outputs.append(record.safely(add_outputs))


def _arguments(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _key(argument: Any) -> Any:
    return id(argument) if isinstance(argument, Tensor) else argument


def _inputs(call: GraphCall) -> dict[Any, Any]:
    """A graph's arguments by their nodes, and by their ids the tensors that it holds itself."""
    held = (x for step in call.graph.steps for x in _arguments(step.node) if isinstance(x, Tensor))
    return dict(zip(call.graph.inputs, call.inputs, strict=True)) | {id(x): x for x in held}


def _operands(node: fx.Node, made: Mapping[Any, int]) -> Iterator[int]:
    """Those of a node that are arrays, also behind a tuple of them."""
    for x in _arguments(node):
        if isinstance(x, fx.Node | Tensor) and _key(x) in made:
            yield made[_key(x)]
        elif isinstance(x, fx.Node) and x.meta.get("holds", "int") not in ("int", "SymInt", "Size"):
            yield from _operands(x, made)


def _values(graph: Graph, given: Mapping[Any, Any]) -> dict[fx.Node, Tensor]:
    """The result of each operation, or none if the graph cannot run beside the step."""
    arrays = [x for x in given.values() if isinstance(x, Tensor)]
    nodes = [step.node for step in graph.steps[:-1] if step.node.meta["holds"] == "tensor"]
    if graph.backend is None or not all(map(is_plain, arrays)):
        return {}
    if any(_has_effects(step.node) for step in graph.steps):
        return {}
    with contextlib.ExitStack() as restore:
        streams = isolation.streams_of({"cpu", *(str(x.device) for x in arrays)})
        restore.callback(isolation.set_streams, streams)
        # A checkpoint round the graph counts the tensors that are saved for the backward pass.
        restore.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        try:
            inputs = list(map(_copy, given.values()))
            if graph not in _opened:
                _opened[graph] = graph.backend(_with_outputs(graph, given, nodes), inputs)
            isolation.set_streams(streams)
            return dict(zip(nodes, _opened[graph](*inputs), strict=False))
        except Exception as error:
            why = first_line(error)
            warn_user(f"a compiled graph is traced as one operation, as its copy failed: {why}")
            return {}


def _has_effects(node: fx.Node) -> bool:
    """Whether a second run would show: it is the user's own Python, or reaches other ranks."""
    return node.op == "call_module" or is_users(node.target) or "c10d" in str(node.target)


def _copy(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad).clone() if isinstance(x, Tensor) else x


def _with_outputs(graph: Graph, given: Iterable[Any], nodes: Sequence[fx.Node]) -> fx.GraphModule:
    """A copy that takes all that is given, and returns the nodes' results before its own."""
    copy, kept, wanted = fx.Graph(), [], set(nodes)
    copies = {key: copy.placeholder(f"x{i}") for i, key in enumerate(given)}

    def copied(arguments: Any) -> Any:
        return fx.node.map_aggregate(
            arguments, lambda x: copies[_key(x)] if isinstance(x, fx.Node | Tensor) else x
        )

    for node, _ in graph.steps[:-1]:
        copies[node] = copy.create_node(node.op, node.target, *copied((node.args, node.kwargs)))
        if node in wanted:
            # A later operation may write to it.
            kept.append(copy.call_method("clone", (copy.call_method("detach", (copies[node],)),)))
    copy.output((*kept, *copied(graph.steps[-1].node.args[0])))
    return fx.GraphModule(torch.nn.Module(), copy)
