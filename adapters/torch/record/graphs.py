"""See inside compiled code, through the graphs that the compiler has made of it.

A copy is kept of each graph that Dynamo hands to its backend. The compiled code runs as it is. A
listener may first `interpret` the copy, which runs torch's operations and none of the user's code.
"""

import contextlib
import functools
import operator
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor, fx, nn

from gradvitals.adapters.patching import replace
from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.record import calls
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.record.contained import Containment
from gradvitals.adapters.torch.record.lines import is_users
from gradvitals.adapters.torch.record.operations import Record
from gradvitals.core.errors import first_line, own_failure, warn_user
from gradvitals.tracking.variables import locals_of

_INLINED = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
"""The operators that only call their first argument, a graph, on the others."""
_LEFT_OUT = ("print", "_print", "_set_grad_enabled", "register_hook")
_PATH = re.compile(r"\['([^']*)'\]|\[(-?\d+)\]|\.([^.\[]+)")
_UNKNOWN = object()


class _Frame(NamedTuple):
    """One call of a module in a graph."""

    key: str
    path: str
    """How the compiled function reaches the module, as in "L['self'].blocks.0"."""


class _Step(NamedTuple):
    node: fx.Node
    stack: tuple[_Frame, ...]


class Graph:
    """The operations of a graph and of its checkpointed parts, in one list.

    Args:
        backend: What has compiled it, if that may compile another graph beside it.
    """

    def __init__(self, module: fx.GraphModule, code: types.CodeType, backend: Any) -> None:
        self.function, self.backend = (code.co_filename, code.co_name), backend
        self._nodes, self.steps = fx.Graph(), list[_Step]()
        count = sum(node.op == "placeholder" for node in module.graph.nodes)
        self.inputs = [self._nodes.placeholder(f"x{i}") for i in range(count)]
        self.steps.append(_Step(self._nodes.output(self._add(module, self.inputs)), ()))
        self.last_use = {x: i for i, s in enumerate(self.steps) for x in s.node.all_input_nodes}
        self.paths = {frame.path for step in self.steps for frame in step.stack}

    def _add(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        given, copies = iter(inputs), dict[fx.Node, Any]()
        for node in module.graph.nodes:
            args: Any = fx.node.map_arg(node.args, copies.__getitem__)
            name = getattr(node.target, "__name__", node.target)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                copies[node] = next(given)
            elif node.op == "get_attr":
                copies[node] = operator.attrgetter(str(node.target))(module)
            elif node.op == "call_function" and name in _INLINED:
                copies[node] = self._add(args[0], args[1:])
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                copies[node] = args[0][args[1]]
            elif name in _LEFT_OUT:
                copies[node] = None
            else:
                kwargs: Any = fx.node.map_arg(node.kwargs, copies.__getitem__)
                copies[node] = self._nodes.create_node(node.op, node.target, args, kwargs)
                example = node.meta.get("example_value")
                holds = "tensor" if isinstance(example, Tensor) else type(example).__name__
                copies[node].meta = {"lines": node.stack_trace or "", "holds": holds}
                stack = node.meta.get("nn_module_stack", {}).items()
                self.steps.append(_Step(copies[node], tuple(_Frame(k, v[0]) for k, v in stack)))


class GraphCall:
    """A graph that is about to run."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], frame: types.FrameType) -> None:
        self.graph, self.inputs, self._frame = graph, inputs, frame
        self.on_outputs: list[Callable[[Sequence[Any]], object]] = []
        """These are called with what the compiled code then returns."""

    @functools.cached_property
    def modules(self) -> dict[str, nn.Module]:
        """The modules that are called in it, by their paths. Blocks of one class share a graph."""
        frames = (frame for frame, _ in traceback.walk_stack(self._frame))
        own = (f for f in frames if (f.f_code.co_filename, f.f_code.co_name) == self.graph.function)
        if (frame := next(own, None)) is None:
            return {}
        scopes = {"L[": locals_of(frame), "G[": frame.f_globals}
        found = {path: _resolve(path, scopes.get(path[:2])) for path in self.graph.paths}
        running = () if (call := calls.current()) is None else [c.module for c in call.stack()]
        return {
            path: module
            for path, module in found.items()
            if module is not None and all(module is not other for other in running)
        }

    def interpret(
        self, record: Record, enter: Callable[[Call], None], leave: Callable[[Call], None]
    ) -> str:
        """Run the operations on copies into a record, and report the modules' calls.

        A module's output is the last array that it hands on, and its arguments are not known.

        Returns:
            Why an operation was left out with all that depends on it, or "" if none was.
        """
        graph, modules, trouble = self.graph, self.modules, ""
        values = {n: _stand_in(x, record) for n, x in zip(graph.inputs, self.inputs, strict=True)}
        running: list[tuple[_Frame, Call, list[fx.Node]]] = []
        with _contained() as contained:
            for i, (node, stack) in enumerate(graph.steps):
                frames = [frame for frame in stack if frame.path in modules]
                while [frame for frame, _, _ in running] != frames[: len(running)]:
                    _, call, made = running.pop()
                    arrays = (values[x] for x in reversed(made) if x in values)
                    call.output = next(filter(_is_output, arrays), None)
                    call.returned = call.output is not None
                    leave(call)
                for frame in frames[len(running) :]:
                    caller = running[-1][1] if running else None
                    running.append((frame, Call(modules[frame.path], (), {}, caller), []))
                    enter(running[-1][1])
                if node.op == "output":
                    self._link_outputs(fx.node.map_arg(node.args[0], values.__getitem__), record)
                    break
                try:
                    values[node] = _evaluate(node, values, contained, record)
                except Exception as error:
                    values[node], trouble = _UNKNOWN, trouble or first_line(error)
                for _, _, made in running:
                    made.append(node)
                for x in (*node.all_input_nodes, node):
                    if graph.last_use.get(x, i) == i and not (x is node and _is_in_place(node)):
                        del values[x]
        return trouble

    def _link_outputs(self, copies: Any, record: Record) -> None:
        ops = [record.known(x) if isinstance(x, Tensor) else None for x in copies]

        def link(outputs: Sequence[Any]) -> None:
            for x, op in zip(outputs, ops, strict=True):
                if op is not None:
                    record.link(x, op)

        self.on_outputs.append(link)


@contextlib.contextmanager
def _contained() -> Iterator[Containment]:
    """A block without gradients. It gives the context for each operation."""
    with _compat.outside_selective_checkpoint(), torch.no_grad(), contextlib.ExitStack() as restore:
        # The real pass would reuse this one's casts of the weights, which have no gradient.
        restore.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield Containment(restore)


def _evaluate(
    node: fx.Node, values: dict[fx.Node, Any], contained: Containment, record: Record
) -> Any:
    if any(values[x] is _UNKNOWN for x in node.all_input_nodes):
        raise ValueError("its weights or inputs are sharded, or of a tensor subclass")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = node.target
    if node.op == "call_method":
        function, args = getattr(args[0], function), args[1:]
    elif node.op == "call_module" or is_users(function):
        raise ValueError(f"{getattr(function, '__name__', function)} would have to run twice")
    with contained, record.interpreting():
        return function(*args, **kwargs)


def _is_in_place(node: fx.Node) -> bool:
    return bool(node.kwargs.get("inplace")) or str(node.target).endswith("_")


def _is_output(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0 and x.is_floating_point()


def _stand_in(x: Any, record: Record) -> Any:
    if not isinstance(x, Tensor):
        return x
    if type(x) not in (Tensor, nn.Parameter):
        return _UNKNOWN
    # Batch norm updates its running statistics without declaring that it writes.
    copy = nn.Parameter(x.data, False) if isinstance(x, nn.Parameter) else x.detach().clone()
    record.link(copy, record.op_of(x))
    return copy


def _resolve(path: str, at: Any) -> nn.Module | None:
    """Follow a path from a frame's variables, through plain storage alone, so that no code runs."""
    for key, index, attribute in _PATH.findall(path):
        if attribute:
            children = _compat.own_modules(at) if isinstance(at, nn.Module) else {}
            at = children.get(attribute, getattr(at, "__dict__", {}).get(attribute))
        elif type(at) in (list, tuple):
            at = at[int(index)]
        else:
            at = at.get(int(index) if index else key) if hasattr(at, "get") else None
    return at if isinstance(at, nn.Module) else None


_listeners: list[Callable[[GraphCall], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[GraphCall], None]) -> Iterator[None]:
    """Call `listener` before each graph that was compiled since `keep_graphs`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def keep_graphs() -> None:
    """From now on, keep a copy of each graph that is compiled. This does not import Dynamo."""

    def install(_: object) -> None:
        with contextlib.suppress(_compat.UnsupportedTorchError):
            replace(*_compat.backend_call(), _compile)

    wrapt.register_post_import_hook(install, _compat.BACKEND_CALLER)


def _compile(compile_graph: Any, output: Any, /, module: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        # The backend changes the graph.
        code = _compat.compiled_code(output)
        graph = None if code is None else Graph(module, code, _compat.backend_of(output))
    except Exception as error:
        warn_user(own_failure("copying a compiled graph", error))
        graph = None
    compiled = compile_graph(output, module, *args, **kwargs)
    if graph is None:
        return compiled

    def run(*inputs: Any) -> Any:
        if not _listeners:
            return compiled(*inputs)
        call = GraphCall(graph, inputs, sys._getframe(1))
        for listener in list(_listeners):
            listener(call)
        outputs = compiled(*inputs)
        for notify in call.on_outputs:
            notify(outputs)
        return outputs

    return run
