"""Keep a library's custom autograd function as one operation, where its own cannot be replayed.

Such a function runs a kernel that no mode sees, as flash attention and fused losses do.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.record.building import Builder
from gradvitals.adapters.torch.record.lines import is_users
from gradvitals.adapters.torch.record.tape import Diverged, flat_tensors
from gradvitals.adapters.torch.tensors import map_tensors
from gradvitals.core.graph.ops import DATA, WEIGHTS, Op
from gradvitals.tracking.checks.failures import as_user

_VALUES = Tensor, type(None), bool, int, float, str, torch.dtype, torch.device
_records = weakref.WeakKeyDictionary[Builder, Callable[..., Any]]()
_routing = contextlib.ExitStack()


def follow(record: Builder, safely: Callable[..., Any]) -> None:
    """Show a record the functions that are applied while it is on the stack of modes."""
    if not _records:
        _routing.close()
        _routing.enter_context(_compat.routing_custom_functions(_apply))
    _records[record] = safely


def forget(record: Builder) -> None:
    if _records.pop(record, None) and not _records:
        _routing.close()


def _apply(apply: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    records = [x for x in _compat.function_modes() if isinstance(x, Builder) and x in _records]
    # An object among the arguments may hold state, which a replay would change.
    is_pure = records and _is_value((*args, *kwargs.values()))
    if not is_pure or is_users(inspect.unwrap(cls.forward)):
        return apply(*args, **kwargs)
    with _compat.disable_torch_function():
        ends = [(_records[x], _records[x](_begin)(x, cls, args, kwargs)) for x in records]
    result = apply(*args, **kwargs)
    with _compat.disable_torch_function():
        for safely, end in ends:
            if end is not None:
                safely(end)(result)
    return result


def _begin(record: Builder, cls: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    """Gives what takes the call's result."""
    tape, given = record.tape, flat_tensors(args, kwargs)
    operands = list(map(record.op_of, given)) if record.concerns(given) else []
    if tape is None or not any(op.origins & WEIGHTS for op in operands):
        return None
    ops, steps, obstacle, raw = len(record.ops), len(tape.steps), tape.obstacle, tape.raw_accesses

    def end(result: Any) -> None:
        made = [record.known(x) for x in flat_tensors((result,)) if x.is_floating_point()]
        if tape.raw_accesses == raw and all(op and op.origins & WEIGHTS for op in made):
            return
        record.remove_since(ops)
        tape.steps[steps:], tape.obstacle = [], obstacle
        for x, op in zip(given, operands, strict=True):
            record.link(x, op)
        ways = [_guard(cls.__name__, op, x) for op, x in zip(operands, given, strict=True)]
        whole = functools.partial(_guarded, cls.apply, ways)
        record.add_whole(cls.__name__, whole, args, kwargs, result)

    return end


def _guard(name: str, op: Op, recorded: Tensor) -> Callable[[Tensor], Tensor]:
    """What a replay does to an argument. A kernel may write to it, and checks no index."""
    if op.dtype != "int" or op.origins != DATA or not op.size:
        return (lambda x: x) if op.is_weight else torch.clone
    known = recorded.flatten().clone()

    def checked(x: Tensor) -> Tensor:
        # Values that rise may be the offsets of sequences, and cannot be put in another order.
        are_offsets = (known.diff() >= 0).all()
        fits = ((x >= 0) & (x <= known.max())) | torch.isin(x, known)
        if not (torch.equal(x.flatten(), known) if are_offsets else fits.all()):
            raise Diverged(name)
        return x.clone()

    return checked


def _guarded(apply: Any, ways: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    each = iter(ways)
    args, kwargs = map_tensors(lambda x: next(each)(x), (args, kwargs))
    return as_user(apply, *args, **kwargs)


def _is_value(x: Any) -> bool:
    return isinstance(x, _VALUES) or (isinstance(x, tuple | list) and all(map(_is_value, x)))
