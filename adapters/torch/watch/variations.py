"""The ways in which a control changes the calls of a step as it replays them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradvitals.adapters.torch import isolation
from gradvitals.adapters.torch.record.tape import Step, flat_tensors, without_dropout
from gradvitals.adapters.torch.tensors import map_tensors
from gradvitals.core.graph.losses import body
from gradvitals.core.graph.ops import WEIGHTS, Graph, Op
from gradvitals.tracking.checks.failures import as_user

Variation: TypeAlias = Callable[[Step, Any, Any], Any]
"""Makes a recorded call, given its arguments and keywords."""

NARROW = frozenset({torch.float16, torch.bfloat16})
_LEAST_TARGETS = 8


def as_recorded(step: Step, args: Any, kwargs: Any) -> Any:
    return as_user(step.function, *args, **kwargs)


def with_running_statistics(step: Step, args: Any, kwargs: Any) -> Any:
    tracks = step.results and step.results[0].kind == "batch_norm" and args[1] is not None
    switched = tracks and "training" in kwargs
    return as_recorded(step, args, kwargs | {"training": False} if switched else kwargs)


class Shuffling:
    """Gives the loss each example's predictions in the place of another's."""

    def __init__(self, graph: Graph) -> None:
        self._body, self._live = body(graph), graph.live
        self._has_targets = self._has_moved = False

    @property
    def is_control(self) -> bool:
        """Whether it found predictions, and the loss reads what tells the examples apart."""
        return self._has_targets and self._has_moved

    def __call__(self, step: Step, args: Any, kwargs: Any) -> Any:
        if step.results and step.results[0] not in self._body and step.results[0] in self._live:
            moved = functools.partial(self._moved, iter(step.operands))
            args, kwargs = map_tensors(moved, (args, kwargs))
        return as_recorded(step, args, kwargs)

    def _moved(self, operands: Iterator[Op], x: Tensor) -> Tensor:
        op = next(operands)
        axis = next((axis for axis, length in enumerate(x.shape) if length > 1), None)
        if axis is None or x.layout is not torch.strided:
            return x
        if op.origins and not op.origins & WEIGHTS and x.numel() >= _LEAST_TARGETS:
            self._has_targets |= bool((x != x.narrow(axis, 0, 1)).any())
        if not (op in self._body and op.is_activation):
            return x
        self._has_moved = True
        cycle = torch.randperm(x.shape[axis], generator=torch.Generator().manual_seed(0))
        return x.index_select(axis, cycle.roll(1)[cycle.argsort()].to(x.device))


class Widening:
    """Makes the calls before a position in float32. Its first replay has to be `until(0)`.

    Dropout is off, since a GPU draws other masks for another dtype.
    """

    def __init__(self) -> None:
        self._dtypes: dict[int, list[torch.dtype]] = {}

    def until(self, position: int) -> Variation:
        return functools.partial(self._call, position)

    def _call(self, position: int, step: Step, args: Any, kwargs: Any) -> Any:
        given = flat_tensors(args, kwargs)
        dtypes = iter(self._dtypes.setdefault(step.position, [x.dtype for x in given]))
        if step.results:
            args, kwargs = without_dropout(step.results[0], args, kwargs)
        if step.position >= position or not step.results or step.results[0].kind == "random":
            return as_recorded(step, *map_tensors(lambda x: x.to(next(dtypes)), (args, kwargs)))
        args, kwargs = map_tensors(lambda x: x.to(_wide(x.dtype)), (args, kwargs))
        if step.results[0].name in ("half", "bfloat16"):
            return args[0].float()
        with isolation.autocasting({x.device.type for x in given}, {}):
            return as_recorded(step, map(_wide, args), {k: _wide(x) for k, x in kwargs.items()})


def _wide(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value
