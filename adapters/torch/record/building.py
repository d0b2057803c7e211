"""Build the graph from calls of torch functions, by following the tensors between them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.autograd import operands_of
from gradvitals.adapters.torch.record import kinds, lines
from gradvitals.adapters.torch.record.tape import Tape, flat_tensors
from gradvitals.core.graph.ops import DATA, WEIGHTS, DType, Graph, Kind, Op, Scope, reached

Seen: TypeAlias = Callable[[Op, dict[Op, Tensor]], None]
"""Takes each new operation, and the tensors that it has read and made."""

_MOST_OPS = 200_000
"""It stops there, since a backward pass may never come."""
_MOST_DATA = 1 << 24
"""A larger array that is no argument of the model is a data set, and no batch."""


class Builder:
    """It keeps no activation alive. No function mode may be in force while it works.

    Args:
        weights: The names of the model's parameters, by their ids.
        tape: Gets what is needed to replay the operations.
        with_lines: Whether to find the line of each.
    """

    def __init__(
        self, weights: Mapping[int, str], seen: Seen | None, tape: Tape | None, with_lines: bool
    ) -> None:
        self.ops: list[Op] = []
        self.weights: dict[Op, Tensor] = {}
        self.tape = tape
        self.scope: Scope | None = None
        self.caller: int | None = None
        """The id of the frame that has called the outermost module."""
        self.has_batch = False
        """Whether all data have been given to `add_input`, so that other inputs are constants."""
        self._names, self._seen, self._with_lines = weights, seen, with_lines
        self._made: dict[int, tuple[weakref.ref[Tensor], Op]] = {}
        self._floats: dict[int, tuple[float, Op]] = {}
        """What `item` has read of trained values. Holding each keeps its id its own."""
        self._has_run = False

    def graph(self, loss: Tensor) -> Graph:
        with _compat.disable_torch_function():
            return Graph(self.ops, self.op_of(loss))

    def known(self, x: Tensor) -> Op | None:
        made = self._made.get(id(x))
        return made[1] if made is not None and made[0]() is x else None

    def link(self, x: Tensor, op: Op) -> None:
        """From now on `x` is the result of this operation."""
        self._made[id(x)] = weakref.ref(x), op

    def versions(self) -> set[tuple[int, int]]:
        """The ids of the known tensors that do not train, each with a count of the writes to it."""
        known = (made() for made, op in self._made.values() if not op.trained)
        with _compat.disable_torch_function():
            counted = [x for x in known if x is not None and not x.is_inference()]
            return set(_compat.versions(counted))

    def forget_changed(self, versions: set[tuple[int, int]]) -> None:
        """What was written to while the record was off is a new input, as a GAN's labels are."""
        for key, _ in self.versions() - versions:
            del self._made[key]

    def op_of(self, x: Tensor, name: str = "") -> Op:
        """The operation that made a tensor. One that was not seen being made becomes an input."""
        op = self.known(x)
        if op is None and (base := _compat.view_base(x)) is not None and base.shape == x.shape:
            # A custom autograd function has passed its argument through.
            op = self.known(base) if x.stride() == base.stride() and x.requires_grad else None
        if op is None:
            return self.new_input(x, name)
        if not op.trained and _is_custom(x, op):
            if not op.origins & WEIGHTS and op.kind != "data":
                # Its kernel has written to memory that was only seen being allocated.
                return self.add_input(x, "opaque")
            # It gives a gradient to what has none, as to a sign.
            for each in list(reached([op], lambda y: () if y.trained else y.inputs)):
                each.trained = bool(each.origins & WEIGHTS)
        return op

    def add_input(self, x: Tensor, kind: Kind, name: str = "") -> Op:
        op = Op(kind, (), _shape(x), _dtype(x), name, (), self.scope, self._line())
        op.origins |= WEIGHTS | DATA if kind == "opaque" else 0
        op.trained = x.requires_grad and bool(op.origins & WEIGHTS)
        self.ops.append(op)
        self.link(x, op)
        if kind == "weight":
            self.weights[op] = x
        if self.tape is not None:
            self.tape.add_input(op, x)
        return op

    def new_input(self, x: Tensor, name: str) -> Op:
        """Add a tensor that was not seen being made, as the kind of input that it seems to be."""
        if self._is_weight(x):
            return self.add_input(x, "weight", self._names.get(id(x), ""))
        if self.scope is None and (x.grad_fn is None or name or not self._has_run):
            is_data = not self.has_batch and (name or x.numel() <= _MOST_DATA)
            return self.add_input(x, "data", name) if is_data else self.add_input(x, "constant")
        if not x.requires_grad:
            return self.add_input(x, "constant")
        # A parameter that has been moved or replicated is no leaf.
        is_weight = all(hasattr(node, "variable") for node in operands_of(x.grad_fn))
        return self.add_input(x, "weight" if is_weight else "opaque")

    def concerns(self, given: list[Tensor]) -> bool:
        """Whether to record a call. Outside the modules a program also loads data and logs."""
        ours = (self.known(x) or self._is_weight(x) for x in given)
        return self.scope is not None or not given or any(ours)

    def add_call(self, function: Any, args: Any, kwargs: Any, result: Any, trained: bool) -> None:
        """Add a call that has returned. The function may be a module, which is then not opened."""
        if _compat.in_functorch_transform() or _compat.is_tracing() or len(self.ops) > _MOST_OPS:
            if self.tape is not None:
                self.tape.refuse("a part of it could not be recorded")
            return
        name, kind = kinds.kind_of(kinds.name_of(function))
        sets = result is None and name in ("setitem", "data", "requires_grad")
        made, given = flat_tensors(args[:1] if sets else (result,)), flat_tensors(args, kwargs)
        is_module = isinstance(function, nn.Module) or name == "forward"
        is_read = name == "grad" and function.__name__ != name
        # What the program makes of its own lists and arrays is data, whenever it does so.
        loads = self.scope is None and not given and name in ("tensor", "as_tensor", "asarray")
        if is_read or loads or not (is_module or self.concerns(given)):
            return
        if not made:
            self._add_without_results(function, args, kwargs, result, given)
            return
        operands = [self.op_of(x) for x in given]
        found = kinds.meaning(
            name, "other" if sets and name == "data" else kind, args, kwargs, given
        )
        same = [] if is_module else [x for x in made if any(x is y for y in given)]
        written = [] if name == "requires_grad" else same
        if written and found.kind == "view" and _shape(made[0]) == operands[0].shape:
            return
        results = self._results(name, found, made, trained, WEIGHTS * is_module)
        if self.tape is not None:
            self.tape.add(function, args, kwargs, operands, tuple(results), bool(written), trained)
        for x, op in zip(made, results, strict=True):
            # A weight that is clamped or updated is still that weight.
            if not (same and operands[0].kind == "weight" and x is given[0]):
                self.link(x, op)
        values = dict(zip([*operands, *results], [*given, *made], strict=True))
        results += filter(None, (self._write_through(x, values) for x in written))
        if self._seen is not None:
            for op in results:
                self._seen(op, values)

    def add_whole(self, name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Add a call whose operations cannot be seen, and that changes none of its arguments."""
        given, made = flat_tensors(args, kwargs), flat_tensors((result,))
        operands = [self.op_of(x) for x in given]
        results = self._results(name, kinds.Meaning("opaque", given), made, has_gradient(), 0)
        if self.tape is not None:
            self.tape.add(function, args, kwargs, operands, results, False, has_gradient())
        for x, op in zip(made, results, strict=True):
            self.link(x, op)

    def remove_since(self, count: int) -> None:
        """Take back the operations after the first few. The inputs stay."""
        later = self.ops[count:]
        self.ops[count:] = [op for op in later if self.tape and op in self.tape.inputs]
        for op in later:
            for x in op.inputs:
                x.users.remove(op)

    def _add_without_results(
        self, function: Any, args: Any, kwargs: Any, result: Any, given: list[Tensor]
    ) -> None:
        if self.tape is None:
            return
        operands = [self.op_of(x) for x in given]
        if type(result) is float and operands and operands[0].trained:
            self._floats[id(result)] = result, operands[0]
        if "distributed" not in (getattr(function, "__module__", None) or ""):
            self.tape.add_read(function, args, kwargs, result, operands, self.scope is not None)
        elif any(op.trained for op in operands):
            self.tape.refuse("the model exchanges its activations with other ranks")
        else:
            # What has come from other ranks stays as it was.
            for x in given:
                self.add_input(x, "constant")

    def _results(
        self, name: str, found: kinds.Meaning, made: Sequence[Tensor], trained: bool, origins: int
    ) -> list[Op]:
        inputs, results, self._has_run = [self.op_of(x) for x in found.inputs], [], True
        read = self._floats.get(id(found.options.get("constant")))
        if read and found.kind == "add" and not made[0].ndim:
            inputs.append(Op("detach", read[1:], (), "float", "item", (), self.scope, self._line()))
        shared = name, found.axes, self.scope, self._line(), found.options, trained, origins
        for x in made:
            # A maximum along an axis comes with its indices.
            chooses = found.kind == "max" and x is not made[0] and not x.is_floating_point()
            kind = "choice" if chooses else found.kind
            results.append(Op(kind, inputs, _shape(x), _dtype(x), *shared))
        self.ops += results
        return results

    def _write_through(self, view: Tensor, values: dict[Op, Tensor]) -> Op | None:
        """What is written to a view is also in its base."""
        base = _compat.view_base(view)
        if base is None or (old := self.known(base)) is None or old.is_weight:
            return None
        inputs = [old, self.op_of(view)]
        self.ops.append(op := Op("other", inputs, old.shape, old.dtype, "write", (), self.scope))
        values[old] = values[op] = base
        self.link(base, op)
        if self.tape is not None:
            self.tape.add(lambda x, _: x, (base, view), {}, inputs, [op], True, True)
        return op

    def _is_weight(self, x: Tensor) -> bool:
        return id(x) in self._names or isinstance(x, nn.Parameter)

    def _line(self) -> lines.Line | None:
        return lines.running_line(self.caller if self.scope else None) if self._with_lines else None


def has_gradient() -> bool:
    """Inside a custom autograd function, as in checkpointing, the gradient is only put off."""
    return torch.is_grad_enabled() or _compat.in_custom_function()


def _is_custom(x: Tensor, op: Op) -> bool:
    """Whether a custom autograd function made an operand, which may have been written to since."""
    try:
        node = x.grad_fn
    except RuntimeError:
        # It is a view that was made without gradients, of a tensor that has been changed since.
        return False
    earlier = operands_of(node)[:1] if node is not None and op.kind == "detach" else []
    return any(map(_compat.custom_function, [node, *earlier]))


def _shape(x: Tensor) -> tuple[int, ...]:
    return () if x.is_nested or nn.parameter.is_lazy(x) else tuple(x.shape)


def _dtype(x: Tensor) -> DType:
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return "float"
    return "bool" if x.dtype is torch.bool else "int"
