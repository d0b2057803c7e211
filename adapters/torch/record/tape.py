"""Keep the calls of a step, and replay them on other values, with none of the user's code."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import isolation
from gradvitals.adapters.torch.record.kinds import READS, name_of
from gradvitals.adapters.torch.record.lines import is_users
from gradvitals.adapters.torch.tensors import map_tensors, tensors
from gradvitals.core.graph.ops import WEIGHTS, Graph, Op, Scope

Edit: TypeAlias = Callable[[Any, Any, Any, Any], Any]
"""Takes a call's function, arguments, keywords and result, and gives the result to go on with."""

_SETTINGS = frozenset({type(None), bool, int, float, str, slice, torch.dtype, torch.Size})
_DEVICES = ("cpu", "cuda", "mps", "xpu")
_HOLE = torch.empty(0)
_SMALL = 1 << 20
"""A constant up to this size is copied, since the step may go on to change it."""


class Diverged(Exception):
    """The program had read a value that is now another, so it might have gone another way."""


class Mark(NamedTuple):
    """The arrays that entered or left a module."""

    scope: Scope
    entering: bool
    ops: list[Op]


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    position: int
    function: Any
    arguments: Any
    """`(args, kwargs)`, with an empty tensor in the place of each tensor."""
    operands: Sequence[Op]
    results: Sequence[Op]
    writes: bool
    with_gradient: bool
    autocast: tuple[list[str], dict[str, torch.dtype]]
    read: Any = None
    """If it has no results: the value that it gave the program."""


def flat_tensors(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
    """The tensors among the arguments of a call."""
    found = []
    for x in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(x, Tensor):
            found.append(x)
        elif type(x) not in _SETTINGS:
            found += tensors(x)
    return found


class Tape:
    """The calls that a `Record` has seen.

    Args:
        edits: What to do to the results of some calls as they are made, by their positions.
        make_call: Makes a call on the user's behalf.
        all_reads: Whether values that the program reads outside any module count as steering it.
    """

    def __init__(
        self,
        edits: Mapping[int, Edit] | None = None,
        make_call: Callable[..., Any] = lambda function, *args, **kwargs: function(*args, **kwargs),
        all_reads: bool = False,
    ) -> None:
        self.steps: list[Step] = []
        self.inputs: dict[Op, Tensor] = {}
        self.marks: list[Mark] = []
        self.dtypes: set[torch.dtype] = set()
        self.obstacle = ""
        """Why it cannot be replayed, if that is known."""
        self.raw_accesses = 0
        """How often the program has taken a tensor's memory, or written to it with `out`."""
        self.has_hooks = False
        """Whether the program has put a hook on a tensor, which a replay leaves out."""
        self._edits, self._make_call, self._all_reads = edits or {}, make_call, all_reads
        self._memory: dict[Op, Op] = {}
        """For a view, or a result that was written in place: the array that owns the memory."""
        self._streams = isolation.streams_of(["cpu"])
        self._keywords: Any = None

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def mark(self, scope: Scope, entering: bool, ops: Sequence[Op | None]) -> None:
        self.marks.append(Mark(scope, entering, [op for op in ops if op and op.shape]))

    def drop_idle_calls(self, graph: Graph) -> None:
        """Forget the outermost calls that add nothing to the loss, as when an agent acts.

        Their arguments are then no part of the batch.
        """
        fed = {scope for op in graph.used if op.inputs and op.scope for scope in op.scope.stack()}
        if any(scope.name is not None for scope in fed):
            idle = [mark for mark in self.marks if fed.isdisjoint(mark.scope.stack())]
            self.marks = [mark for mark in self.marks if not fed.isdisjoint(mark.scope.stack())]
            for op in {op for mark in idle for op in mark.ops if op.kind == "data"} - graph.used:
                op.name = ""

    def add_input(self, op: Op, x: Tensor) -> None:
        if (
            op.kind == "opaque"
            or type(x) not in (Tensor, nn.Parameter)
            or x.is_nested
            or x.device.type not in _DEVICES
        ):
            self.refuse("a part of it is hidden in a kernel, a subclass or compiled code")
            self.inputs[op] = x
            return
        self._streams |= isolation.streams_of({str(x.device)} - self._streams.keys())
        copied = op.kind != "weight" and (op.name or op.size <= _SMALL)
        self.inputs[op] = x.detach().clone().requires_grad_(x.requires_grad) if copied else x

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Make a call of the user's."""
        generator = kwargs.get("generator")
        self.raw_accesses += "out" in kwargs or name_of(function) in ("data_ptr", "numpy")
        self._keywords = kwargs | {"generator": generator.clone_state()} if generator else None
        result = self._make_call(function, *args, **kwargs)
        edit = self._edits.get(len(self.steps))
        return result if edit is None else edit(function, args, kwargs, result)

    def add(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        operands: Sequence[Op],
        results: Sequence[Op],
        writes: bool,
        with_gradient: bool,
    ) -> Step:
        arguments = map_tensors(lambda _: _HOLE, (args, self._keywords or kwargs))
        given, self._keywords = flat_tensors(args, kwargs), None
        self.dtypes.update(x.dtype for x in given)
        device = given[0].device.type if given else "cpu"
        autocast = [device], isolation.autocast_state([device])
        step = Step(
            len(self.steps), function, arguments, operands, results, writes, with_gradient, autocast
        )
        self.steps.append(step)
        if is_users(function):
            self.refuse(f"it calls {name_of(function)}, which is your own code")
        elif (torch.backends.cudnn.enabled if device == "cuda" else device != "cpu") and any(
            op.kind == "recurrent" and "rate" in op.options for op in results
        ):
            self.refuse("a recurrent layer's dropout has a state that could not be restored")
        for op in results:
            if writes or (operands and op.kind in ("view", "slice", "detach")):
                self._memory[op] = self._owner(operands[0])
        return step

    def add_read(
        self, function: Any, args: Any, kwargs: Any, result: Any, operands: list[Op], inside: bool
    ) -> None:
        """A call that made no tensor, and may have steered the program. `inside` is of a module."""
        name, computed = name_of(function), [op for op in operands if op.origins & WEIGHTS]
        self.has_hooks |= name == "register_hook"
        # A float that is computed from the weights is read to be logged.
        steers = inside and not (computed and computed[0].dtype == "float")
        if READS.fullmatch(name) and (steers or (self._all_reads and not computed)):
            self.add(function, args, kwargs, operands, (), False, False).read = np.array(result)

    @contextlib.contextmanager
    def drawing(self, seed: int) -> Iterator[None]:
        """In this block the random numbers are the recorded step's, unless there is a seed."""
        with contextlib.ExitStack() as restore:
            restore.callback(isolation.set_streams, isolation.streams_of(self._streams))
            isolation.set_streams(self._streams)
            for device in self._streams:
                torch.rand(7 * seed, device=device)
            yield

    def replay(
        self,
        input_for: Callable[[Op], Tensor],
        wanted: Collection[Op],
        call: Callable[[Step, Any, Any], Any],
        saves_after: Op | bool = False,
    ) -> Generator[tuple[Op, Tensor], None, None]:
        """Make the calls that some results need, and yield each of those as it is made.

        Args:
            input_for: Gives the tensor to use for one of `self.inputs`.
            call: `call(step, args, kwargs)` makes a call.
            saves_after: From which result on a backward pass is possible, or True for all.
        """
        steps = self.needed(wanted)
        last_use = {op: i for i, step in steps.items() for op in step.operands}
        values = {op: input_for(op) for op in self.inputs if op in last_use or op in wanted}
        yield from [(op, values[op]) for op in wanted if op in values]
        differentiates = any(step.function is torch.autograd.grad for step in steps.values())
        with contextlib.ExitStack() as unsaved:
            # Under `no_grad` torch would choose other kernels, which round differently.
            if saves_after is not True and not differentiates:
                unsaved.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(lambda _: None, Tensor)
                )
            for i, step in steps.items():
                values.update(zip(step.results, _repeat(step, values, call), strict=True))
                for op in step.results:
                    if op is saves_after:
                        unsaved.close()
                    if op in wanted:
                        yield op, values[op]
                for op in (*step.operands, *step.results):
                    if last_use.get(op, i) == i:
                        values.pop(op, None)

    def written(self) -> set[Op]:
        """The arrays whose memory a call writes to."""
        return {self._owner(step.operands[0]) for step in self.steps if step.writes}

    def _owner(self, op: Op) -> Op:
        return self._memory.get(op, op)

    def needed(self, wanted: Collection[Op]) -> dict[int, Step]:
        """The calls behind some results, with those that read, draw, or write to their memory."""
        needed, memory, found = set(wanted), set(map(self._owner, wanted)), {}
        for i, step in reversed(list(enumerate(self.steps))):
            writes = step.writes and self._owner(step.operands[0]) in memory
            if writes or not step.results or _draws(step) or not needed.isdisjoint(step.results):
                needed.update(step.operands)
                memory.update(map(self._owner, step.operands))
                found[i] = step
        return dict(reversed(found.items()))


def stand_in(op: Op, x: Tensor, is_written: bool, requires_grad: bool) -> Tensor:
    """A new leaf for an input of a replay. It is a copy if a call may write to it."""
    # Batch norm updates its running statistics without declaring that it writes.
    copied = is_written or x.is_inference() or (op.kind != "weight" and len(op.shape) < 2)
    x = (x.detach().clone() if copied else x.data).requires_grad_(requires_grad)
    # A leaf that requires a gradient could not be changed in place.
    return x.clone() if op.kind == "data" and is_written else x


def without_dropout(op: Op, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of the call that made `op`, with any rate of dropout set to 0."""
    place, name = op.options.get("rate_at", (len(args), None))
    args = tuple(0.0 if i == place else x for i, x in enumerate(args))
    return args, {key: 0.0 if key == name else x for key, x in kwargs.items()}


def _repeat(step: Step, values: Mapping[Op, Tensor], call: Any) -> list[Tensor]:
    operands = iter(step.operands)
    args, kwargs = map_tensors(lambda _: values[next(operands)], step.arguments)
    if generator := kwargs.get("generator"):
        kwargs = kwargs | {"generator": generator.clone_state()}
    with isolation.autocasting(*step.autocast), torch.set_grad_enabled(step.with_gradient):
        result = call(step, args, kwargs)
    if step.results:
        return flat_tensors(args[:1] if result is None else (result,))
    if not np.array_equal(np.array(result), step.read, equal_nan=step.read.dtype.kind == "f"):
        raise Diverged(name_of(step.function))
    return []


def _draws(step: Step) -> bool:
    return step.results[0].kind == "random" or "rate" in step.results[0].options
