"""Translate a jaxpr into the graph, with its functions and loops opened."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.evaluation import Key, Place, evaluate
from gradvitals.adapters.jax.intercept.calls import StackedScope
from gradvitals.adapters.jax.intercept.hooks import PRIMITIVE, Attachment, attachment_of
from gradvitals.adapters.jax.location import Location
from gradvitals.core.backend import Array
from gradvitals.core.graph.ops import DATA, WEIGHTS, DType, Kind, Op, reached

CASTS = frozenset(
    ["convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"]
)
"""The primitives that leave every value in its place."""
VIEWS = CASTS | {"squeeze", "broadcast_in_dim", "reshape", "sharded"}

_NAMES: dict[Kind, str] = {
    "random": "random_bits",
    "view": f"{' '.join(VIEWS)} transpose copy_p all_gather {PRIMITIVE}",
    "slice": "slice dynamic_slice split",
    "join": "concatenate pad",
    "detach": "stop_gradient",
    "add": "add add_any",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "select": "select_n",
    "exp": "exp",
    "log": "log",
    "sigmoid": "logistic",
    "round": "round floor ceil sign",
    "map": "tanh abs neg max min clamp pow integer_pow square sqrt rsqrt relu softplus log_sigmoid",
    "sum": "reduce_sum psum",
    "max": "reduce_max reduce_min",
    "choice": "top_k argmax argmin sort",
    "product": "dot_general",
    "convolution": "conv_general_dilated",
    "pooling": "reduce_window reduce_window_max reduce_window_min reduce_window_sum",
    "fourier": "fft",
    "lookup": "_one_hot",
    "gather": "gather take_along_axis",
    "scatter": "scatter-add scatter_add bcoo_dot_general",
    "opaque": "cond while shard_map",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_WHOLE = ("_one_hot", "take_along_axis", "relu", "softplus", "log_sigmoid")
"""The functions of JAX's own that count as one operation."""
_OPERANDS = {"take_along_axis": 2, "_uniform": 3}


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node(Op):
    """Its `name` is "carried" if it passes into or out of a loop or out of a `cond`, and "sharded"
    if into or out of a `shard_map`. Arguments and constants have no `place`."""

    place: Location | None = None
    position: Place = ()
    output: int = 0
    arguments: Sequence["Node"] = ()
    """Its equation's own operands. What enters a body has none."""
    loops: tuple[tuple[int, _compat.Scan], ...] = ()
    """Each `scan` that it is in, after the length of that one's position."""
    array_dtype: Any = None
    value: Array | None = None
    """That of a constant."""

    @property
    def key(self) -> Key:
        return self.position, self.output

    @property
    def is_input(self) -> bool:
        return self.place is None

    @property
    def is_entering(self) -> bool:
        return self.name in ("carried", "sharded") and not self.arguments

    @property
    def equations(self) -> tuple[Any, ...]:
        """Its equation, after those that hold it."""
        return self.place.equations if self.place else ()

    def behind(self, names: Container[str]) -> "Node":
        """The value that this one comes from by these primitives on their first operand."""
        node = self
        while node.name in names:
            node = node.inputs[0]
        return node


def hook_of(op: Op) -> Attachment | None:
    found: Attachment | None = op.options.get("hook")
    return found


def new_input(kind: Kind, x: Any, name: str = "") -> Node:
    dtype: Any = getattr(x, "dtype", type(x))
    return Node(kind, (), getattr(x, "shape", ()), _dtype(dtype), name, array_dtype=dtype)


def can_compute(wanted: Iterable[Node]) -> bool:
    """Whether each is one value, as what is computed in the body of a loop is not."""
    return not any(
        node.is_entering
        or any(x.primitive.name in ("scan", "while", "shard_map") for x in node.equations[:-1])
        for node in reached(wanted, lambda node: node.arguments)
    )


class _At(NamedTuple):
    position: Place = ()
    outer: Location | None = None
    loops: tuple[tuple[int, _compat.Scan], ...] = ()


class Translation:
    """The operations of a program's forward pass, in their order.

    Args:
        is_input: For a program that closes over its arrays, tells the hooks on the model's inputs.
            Other floats are taken for weights unless the loss uses them first. Such a program
            is only measured, so `cond` and functions with a custom derivative are opened too.
        unrolled: The scans that are followed through every iteration, and not only one.
        whole: Whether to keep the backward pass, open every body, and give each operation all its
            operands. That is for following values, and not for the recognisers.
    """

    def __init__(
        self,
        program: Any,
        inputs: Sequence[Node],
        is_input: Callable[[Attachment], bool] | None = None,
        unrolled: Container[Place] = (),
        whole: bool = False,
    ) -> None:
        self.nodes, self._unrolled, self._whole = list(inputs), unrolled, whole
        self._is_input, self._in_loss = is_input, False
        self.outputs = self._open(program, inputs, _At())

    def extend(self, program: Any, args: Sequence[Node]) -> list[Node]:
        """Add the operations of a jaxpr that has run beside this one. Returns its results."""
        return self._open(program, args, _At((-1,)))

    def compute(self, wanted: Iterable[Node], given: Mapping[Node, Array]) -> dict[Node, Array]:
        """Compute some values, and only what they need. `can_compute` must hold of them."""
        needed = set(reached(wanted, lambda node: node.arguments))
        values = {node: node.value for node in needed if node.is_input} | dict(given)
        results: dict[Place, list[Array]] = {}
        for node in (x for x in self.nodes if x in needed and not x.is_input):
            if node.position not in results:
                operands = [values[x] for x in node.arguments]
                results[node.position] = _compat.bind(node.equations[-1], operands)
            values[node] = results[node.position][node.output]
        return values

    def _open(self, program: Any, args: Sequence[Node], at: _At) -> list[Node]:
        def apply(number: int, equation: Any, inputs: list[Node]) -> Sequence[Node]:
            if not self._whole and "transpose(" in _compat.name_stack(equation):
                return [new_input("constant", v.aval) for v in equation.outvars]
            here = _At((*at.position, number), Location(equation, at.outer), at.loops)
            return self._apply(equation, inputs, here)

        return evaluate(program, args, apply, self._constant)

    def _constant(self, variable: Any, x: Any) -> Node:
        kind: Kind = "constant"
        if self._is_input is not None and variable.aval.shape:
            kind = "weight" if _dtype(variable.aval.dtype) == "float" else "data"
        node = new_input(kind, variable.aval)
        is_number = isinstance(variable, Literal) and not (node.shape or np.iscomplexobj(x))
        node.options, node.value = {"number": float(x)} if is_number else {}, x
        return node

    def _apply(self, equation: Any, inputs: list[Node], at: _At) -> list[Node]:
        opens_all = self._whole or self._is_input is not None
        match flow := _compat.control_flow(equation):
            case _compat.Subcall() if (name := _name(equation)) not in _WHOLE:
                if opens_all or not flow.has_custom_derivative:
                    results = self._open(flow.body, inputs, at)
                    if name == "_uniform" and inputs[1].options.get("number") == 0:
                        results[0].options = {"from_zero": True}
                    return results
            case _compat.Scan() if flow.length or self._whole:
                return self._scan(flow, equation, inputs, at)
            case _compat.Cond() if opens_all:
                branches = [
                    self._open(branch, inputs[1:], at._replace(position=(*at.position, i)))
                    for i, branch in enumerate(flow.branches)
                ]
                sources = ([inputs[0], *x] for x in zip(*branches, strict=True))
                return self._add("select", "carried", equation.outvars, sources, at, inputs)
            case _compat.While() | _compat.ShardMap() if self._whole:
                name = "carried" if isinstance(flow, _compat.While) else "sharded"
                variables = _compat.closed(flow.body).jaxpr.invars
                given = zip(inputs[len(inputs) - len(variables) :])
                outputs = self._open(flow.body, self._add("view", name, variables, given, at), at)
                return self._add("view", name, equation.outvars, zip(outputs), at)
        name, (kind, read, axes, options) = _name(equation), _meaning(equation, inputs)
        if name == "max" and any(x.options.get("number") == 0 for x in inputs):
            name = "relu"
        if self._is_input is not None and "hook" in options and self._is_input(options["hook"]):
            kind, read, self._in_loss = "data", [], True
        each = [inputs if self._whole else read] * len(equation.outvars)
        return self._add(kind, name, equation.outvars, each, at, inputs, axes, options)

    def _scan(self, scan: _compat.Scan, equation: Any, inputs: list[Node], at: _At) -> list[Node]:
        inside = at._replace(loops=(*at.loops, (len(at.position), scan)))
        state, carry = list(inputs), slice(scan.num_consts, scan.num_consts + scan.num_carry)
        variables = _compat.closed(scan.body).jaxpr.invars
        for _ in range(scan.length if at.position in self._unrolled else 1):
            args = self._add("slice", "carried", variables, zip(state), inside)
            # From the second iteration on, the carry may depend on all that the loop reads.
            for x in () if self._whole else args[carry]:
                if x.dtype == "float":
                    x.origins = x.origins | max(y.origins & WEIGHTS for y in inputs)
                    x.origins |= max(y.origins & DATA for y in inputs)
                    x.trained = any(y.trained for y in inputs)
            outputs = self._open(scan.body, args, inside)
            state[carry] = outputs[: scan.num_carry]
        for x, later in () if self._whole else zip(args[carry], state[carry], strict=True):
            x.inputs = [*x.inputs, later]
            later.users.append(x)
            # A stack of layers runs along its weights instead.
            x.options = {"recurs": any(y.origins & DATA for y in inputs[carry.stop :])}
        return self._add("join", "carried", equation.outvars, zip(outputs), at, inputs)

    def _add(
        self,
        kind: Kind,
        name: str,
        variables: Sequence[Any],
        sources: Iterable[Sequence[Node]],
        at: _At,
        arguments: Sequence[Node] = (),
        axes: tuple[int, ...] = (),
        options: Mapping[str, Any] | None = None,
    ) -> list[Node]:
        """A node for each variable, whose inputs are the next of `sources`."""
        assert at.outer is not None
        start, scope = len(self.nodes), None if self._whole else at.outer.scope
        if scope is None and kind == "sum" and not self._whole and at.outer.in_batch_norm:
            # JAX had traced the model before its modules could be followed.
            scope = StackedScope(None, "BatchNorm")
        is_loss = self._in_loss and scope is None and kind not in ("view", "slice")
        for i, (variable, inputs) in enumerate(zip(variables, sources, strict=True)):
            for x in inputs if is_loss else ():
                x.origins = DATA if x.is_weight and not x.before().users[1:] else x.origins
            shape, dtype = (
                getattr(variable.aval, "shape", ()),
                getattr(variable.aval, "dtype", None),
            )
            node = Node(kind, inputs, shape, _dtype(dtype), name, axes, scope, at.outer)
            node.options, node.arguments, node.array_dtype = options or {}, arguments, dtype
            node.position, node.output, node.loops = at.position, i, at.loops
            self.nodes.append(node)
        return self.nodes[start:]


def _name(equation: Any) -> str:
    """The primitive's, or that of a function. One with a custom derivative is jitted inside."""
    flow = _compat.control_flow(equation)
    if not isinstance(flow, _compat.Subcall):
        return str(equation.primitive.name)
    inner = _compat.closed(flow.body).jaxpr.eqns if flow.has_custom_derivative else []
    name = _compat.function_name(inner[0] if len(inner) == 1 else equation)
    # JAX moves the constant part of a function out of a loop, under the same name.
    return name if len(equation.invars) >= _OPERANDS.get(name, 1) else "part"


@functools.cache
def _dtype(dtype: Any) -> DType:
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        return "bool" if dtype is not None and jnp.issubdtype(dtype, jnp.bool) else "int"
    return "float"


def _meaning(
    equation: Any, inputs: list[Node]
) -> tuple[Kind, Sequence[Node], tuple[int, ...], Mapping[str, Any]]:
    """An equation's kind, inputs, axes and options."""
    name, params = _name(equation), equation.params
    kind = _KINDS.get(name, "other")
    if kind == "random":
        key = inputs[0].inputs[0] if inputs[0].name == "random_wrap" else inputs[0]
        return kind, (), (), {"key": key}
    if kind == "mul" and any(x.options.get("number") == 0 for x in inputs):
        return "constant", (), (), {}
    if kind in ("add", "sub", "mul", "div"):
        numbers = (x.before(("view",)).options.get("number") for x in inputs)
        return kind, inputs, (), {"constant": next((x for x in numbers if x is not None), None)}
    if fused := _compat.fused_attention(equation):
        given = inputs[: 3 + fused.has_bias]
        return "attention", given, fused.axes, {"scale": fused.scale, "causal": fused.causal}
    if kind == "view":
        dtype, hook = params.get("new_dtype"), attachment_of(equation)
        if dtype is not None and dtype.itemsize == 1 and dtype.kind != "b":
            kind = "round" if inputs[0].dtype == "float" else kind
        return (
            kind,
            inputs[:1],
            tuple(params.get("permutation", ())),
            {"hook": hook} if hook else {},
        )
    if kind in ("sum", "max", "choice"):
        last = [params.get("axis", params.get("dimension", -1))]
        ndim, axes = len(inputs[0].shape), params.get("axes", last)
        own = tuple(axis % ndim for axis in axes if not isinstance(axis, str))
        return kind, inputs, own, {"best": name in ("top_k", "argmax")}
    is_column = name == "slice" and equation.outvars[0].aval.shape[2:] == (1,)
    if is_column and Location(equation).is_called_by("ctc_loss_with_forward_probs"):
        return kind, inputs, (), {"blank": params["start_indices"][2]}
    if kind == "product":
        summed, (shared, _) = params["dimension_numbers"]
        return kind, inputs, (), {"shared": len(shared), "summed": summed}
    if name == "gather" and _looks_up(equation, *inputs):
        kind = "lookup"
    elif name == "_one_hot" and equation.outvars[0].aval.shape[:-1] != inputs[0].shape:
        kind = "other"
    return kind, inputs, (), {}


def _looks_up(equation: Any, table: Op, ids: Op) -> bool:
    shape, numbers = equation.outvars[0].aval.shape, equation.params["dimension_numbers"]
    is_table = table.dtype == "float" and len(table.shape) == 2 and not table.origins & DATA
    by_rows = is_table and numbers.start_index_map[0] == 0 and shape[-1:] == table.shape[-1:]
    return bool(by_rows and shape[: len(ids.shape) - 1] == ids.shape[:-1])
