"""Find the tensors in arguments and results, and tell quickly whether one is finite."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch.backend import stored_values
from gradvitals.core.nonfinite import kind_of

_PLAIN = (Tensor, nn.Parameter)
_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16)


def named_tensors(node: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists, mappings and dataclasses, with their dotted paths."""
    if isinstance(node, Tensor):
        yield name, node
        return
    if isinstance(node, list | tuple):
        items: Any = enumerate(node)
    elif isinstance(node, Mapping):
        items = node.items()
    elif hasattr(type(node), "__dataclass_fields__"):
        items = (
            (field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)
        )
    else:
        return
    for key, child in items:
        yield from named_tensors(child, f"{name}.{key}" if name else str(key))


def tensors(node: Any) -> list[Tensor]:
    return [node] if isinstance(node, Tensor) else [x for _, x in named_tensors(node)]


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """A copy of the containers that `named_tensors` opens, with `function` of each tensor."""
    if isinstance(node, Tensor):
        return function(node)
    if not tensors(node):
        return node
    if isinstance(node, list | tuple):
        items = [map_tensors(function, child) for child in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, Mapping):
        mapping = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, child in node.items():
            mapping[key] = map_tensors(function, child)
        return mapping
    record = copy.copy(node)
    for field in dataclasses.fields(node):
        object.__setattr__(record, field.name, map_tensors(function, getattr(node, field.name)))
    return record


def named_arguments(
    module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The tensors of a module's call, named after the parameters of its `forward`."""
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args.{i}" for i in range(len(names), len(args))]
    return dict(named_tensors({**dict(zip(names, args, strict=False)), **kwargs}))


def values(x: Tensor) -> Tensor | None:
    """The floating-point values that this process holds of a tensor, dense and detached."""
    if not (x.is_floating_point() or x.is_complex()) or x.is_meta:
        return None
    # Under `is_grads_batched` the values cannot be read.
    if torch._C._functorch.is_legacy_batchedtensor(x):
        return None
    if type(x) not in _PLAIN:
        x = getattr(x, "_local_tensor", x)
        if nn.parameter.is_lazy(x):
            return None
    if x.is_nested:
        return x.detach().values()
    return x.detach().to_dense() if x.is_mkldnn else stored_values(x).detach()


def is_finite(x: Tensor) -> bool:
    held = values(x)
    if held is None:
        return True
    # A sum needs no temporary and takes a fraction of isfinite's time, but it can overflow.
    if held.dtype in _SUMMABLE:
        total = held.sum()
    else:
        total = held.abs().sum() if held.is_complex() else held.float().sum()
    return math.isfinite(total.item()) or kind_of(held) is None


def nonfinite(found: list[Tensor]) -> list[Tensor]:
    """The `values` of those tensors that are not finite."""
    return [held for x in found if not is_finite(x) and (held := values(x)) is not None]


def named_values(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """The `values` of those entries that are floating-point tensors."""
    held = {name: values(x) for name, x in named.items() if isinstance(x, Tensor)}
    return {name: x for name, x in held.items() if x is not None}
