"""Translate a call of a torch function into a kind of operation of the graph."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradvitals.core.graph.ops import Kind

_NAMES: dict[Kind, str] = {
    "constant": r"(zeros|ones|empty|full)_like|new(_\w+)?|zero|fill",
    "random": r"rand\w*|bernoulli|uniform|normal",
    "view": "view(_as)?|reshape(_as)?|(un)?flatten|(un)?squeeze|expand(_as)?|broadcast_to|ravel|"
    "m?T|t|transpose|permute|swap(axes|dims)|move(axis|dim)|contiguous|clone|"
    "to|type(_as)?|cpu|cuda|float|double|half|bfloat16|long|int|bool|requires_grad|as_tensor",
    "slice": r"getitem|narrow|select|chunk|unbind|(tensor_)?split\w*",
    "join": r"(con)?cat\w*|[hv]?stack|pad",
    "detach": "detach|data",
    "add": "[ir]?add",
    "sub": "[ir]?sub(tract)?",
    "mul": "[ir]?mul(tiply)?",
    "div": "[ir]?(true_?)?div(ide)?",
    "select": "where|masked_fill",
    "exp": "exp",
    "log": "log",
    "sigmoid": "sigmoid|special_expit",
    "round": r"round|floor|ceil|trunc|sign|bucketize|\w*quant\w*",
    "map": r"[ir]?pow|abs|neg|square|r?sqrt|tanh|relu|softplus|cl(amp\w*|ip)|m(ax|in)imum",
    "sum": "sum|(var_|std_)?mean|var|std",
    "max": "a?max|a?min|aminmax",
    "choice": "topk|(arg)?sort|argmax|argmin",
    "softmax": "softmax",
    "log_softmax": "log_softmax|logsumexp",
    "scatter": r"(index|scatter)_(add|reduce)|(sparse_|sp)\w*mm",
    "product": "r?matmul|b?mm|(badd|add)b?mm|einsum|linear",
    "convolution": r"conv(_transpose)?\dd|convolution",
    "recurrent": "lstm|gru|rnn_tanh|rnn_relu",
    "pooling": r"\w*pool\w*|unfold",
    "fourier": r"fft_\w+",
    "lookup": "embedding|one_hot",
    "gather": "gather|index_select|take_along_dim|masked_select",
    "attention": "scaled_dot_product_attention",
    "dropout": r"\w*dropout\w*",
    "batch_norm": "batch_norm",
    "loss": r"\w+_loss\w*|\w*cross_entropy\w*|kl_div",
}
_PATTERNS = {kind: re.compile(names) for kind, names in _NAMES.items()}
READS = re.compile(r"item|tolist|numpy|equal|allclose|is_nonzero|__(bool|int|float|index|array)__")
"""The functions that hand a tensor's values to Python."""
_RATES = {"attention": (4, "dropout_p"), "dropout": (1, "p")}
_NOTHING: Mapping[str, Any] = {}


class Meaning(NamedTuple):
    kind: Kind
    inputs: Sequence[Tensor]
    axes: tuple[int, ...] = ()
    options: Mapping[str, Any] = _NOTHING


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], place: int, *names: str) -> Any:
    """An argument that may be given by position or by name, or None."""
    if place < len(args):
        return args[place]
    return next((kwargs[name] for name in names if name in kwargs), None)


def name_of(function: Any) -> str:
    """The name of a function, or of the attribute that it reads or sets."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name in ("__get__", "__set__") else name)


@functools.cache
def kind_of(name: str) -> tuple[str, Kind]:
    """A function's plain name, and its usual kind."""
    name = name.partition(".")[0].strip("_")
    return name, next((kind for kind, names in _PATTERNS.items() if names.fullmatch(name)), "other")


def meaning(name: str, kind: Kind, args: Any, kwargs: Any, given: list[Tensor]) -> Meaning:
    """What a call does.

    Args:
        name, kind: From `kind_of`.
        given: The tensors among its arguments.
    """
    if kind == "constant" or (kind == "random" and name != "bernoulli"):
        return Meaning(kind, (), (), {"from_zero": name in ("rand", "rand_like")})
    if not given:
        return Meaning("constant", ())
    x = given[0]
    if any(each.layout is not torch.strided for each in given):
        return Meaning("scatter" if kind == "product" else "other", given)
    if kind == "view":
        narrows = x.is_floating_point() and any(map(_is_byte, (*args, *kwargs.values())))
        return Meaning("round" if narrows else kind, given[:1])
    if kind in ("sum", "max", "choice", "softmax", "log_softmax"):
        return _along_axes(name, kind, args, kwargs, given)
    if kind == "slice" and given[1:]:
        is_table = isinstance(x, nn.Parameter) and x.ndim == 2 and args[1] is given[1]
        return Meaning("lookup" if is_table and given[1].dtype != torch.bool else "gather", given)
    if kind in ("lookup", "select"):
        # The ids come last, and a mask first.
        return Meaning(
            kind, sorted(given, key=lambda y: y.is_floating_point() == (kind == "select"))
        )
    if kind == "product" and not given[1:]:
        return Meaning("other", given)
    if kind == "product":
        factors = [*given[1:], x] if "add" in name else given
        return Meaning(kind, factors, (), {"shared": max(y.ndim for y in factors[:2]) - 2})
    if kind == "batch_norm":
        # With one example it normalises weights or instances.
        own = argument(args, kwargs, 5, "training") and len(x) > 1
        return Meaning(kind if own else "other", given)
    if kind in ("add", "sub", "mul", "div") and not given[1:]:
        constant = next((y for y in args if isinstance(y, int | float)), None)
        return Meaning(kind, given, (), {"constant": constant})
    if name == "grad":
        return Meaning(kind, given, (), {"cuts": not kwargs.get("create_graph")})
    if kind == "loss":
        return _loss(name, args, kwargs, given)
    if kind in _RATES or kind == "recurrent":
        return _dropping(name, kind, args, kwargs, given)
    return Meaning(kind, given, (), {"observes": True} if "obs_fake" in name else _NOTHING)


def _is_byte(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value.itemsize == 1 and value is not torch.bool


def _along_axes(name: str, kind: Kind, args: Any, kwargs: Any, given: list[Tensor]) -> Meaning:
    ndim, dim = given[0].ndim, argument(args, kwargs, 1 + (name == "topk"), "dim", "axis")
    if given[1:] or not ndim:
        return Meaning("view" if name in ("sum", "mean") else "map", given)
    if dim is None and name in ("topk", "sort", "argsort"):
        dim = -1
    elif dim is None and name.endswith("softmax"):
        dim = int(ndim not in (1, 3))
    listed = [dim] if type(dim) is int else dim if isinstance(dim, list | tuple) else range(ndim)
    best = name in ("argmax", "max", "topk") and argument(args, kwargs, 3, "largest") is not False
    axes = tuple(axis % ndim for axis in listed)
    return Meaning(kind, given, axes, {"best": best and len(axes) == 1})


def _loss(name: str, args: Any, kwargs: Any, given: list[Tensor]) -> Meaning:
    options = {"reduction": kwargs.get("reduction", "mean"), "projects": name.startswith("linear_")}
    options["ignored"] = None if given[-1].is_floating_point() else kwargs.get("ignore_index")
    options |= {"blank": kwargs.get("blank", 0)} if name == "ctc_loss" else {}
    axis = given[0].ndim - 1 if options["projects"] else min(given[0].ndim - 1, 1)
    takes_softmax = name in ("cross_entropy", "linear_cross_entropy") and axis >= 0
    # The weights of the classes are no targets.
    inputs = [x for x in given if x is not kwargs.get("weight")]
    return Meaning("loss", inputs, (axis,) * takes_softmax, options)


def _dropping(name: str, kind: Kind, args: Any, kwargs: Any, given: list[Tensor]) -> Meaning:
    """An operation with a rate of dropout. `rate_at` says which argument that is."""
    at = _RATES.get(kind) or (5 if isinstance(args[3], bool) else 6, "dropout")
    active = kind == "attention" or argument(args, kwargs, at[0] + 1, "training", "train")
    rate = argument(args, kwargs, *at) if active else 0
    options = {"rate": rate, "rate_at": at} if rate else {}
    if kind != "attention":
        return Meaning("view" if kind == "dropout" and not rate else kind, given, (), options)
    names = "query", "key", "value", "attn_mask"
    inputs = [x for i, n in enumerate(names) if (x := argument(args, kwargs, i, n)) is not None]
    causal, scale = argument(args, kwargs, 5, "is_causal"), argument(args, kwargs, 6, "scale")
    options |= {"causal": bool(causal), "scale": scale, "grouped": kwargs.get("enable_gqa")}
    return Meaning(kind, inputs, (), options)
