"""The graph: operations of a few kinds, and ways to walk them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from types import CodeType, MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Self, TypeAlias, TypeVar

_Node = TypeVar("_Node")
AnyOp = TypeVar("AnyOp", bound="Op")
if TYPE_CHECKING:
    import typing_extensions

    _Op_co = typing_extensions.TypeVar("_Op_co", bound="Op", default="Op", covariant=True)
else:
    _Op_co = TypeVar("_Op_co", covariant=True)

Kind: TypeAlias = Literal[
    "weight",  # `name` is the parameter's, or "" if it is not one of the model's
    "data",
    "constant",
    "random",
    "view",  # the same values: a reshape, a cast or a copy. `axes` may give a permutation
    "slice",  # some of the values, at fixed places
    "join",  # several arrays as one, or one with padding
    "detach",
    "add",
    "sub",
    "mul",
    "div",
    "select",  # by a mask, which is the first input
    "exp",
    "log",
    "sigmoid",
    "round",  # to whole numbers, or to 8 bits
    "map",  # any other elementwise function
    "sum",  # or a mean or a variance, over `axes`
    "max",  # or min, over `axes`
    "choice",  # the indices or the values of a top-k, an argmax or a sort, along `axes`
    "softmax",
    "log_softmax",  # or a logsumexp
    "product",  # of its first two inputs. `options["shared"]` counts their batch axes
    "convolution",
    "recurrent",  # a whole layer, over all its positions
    "pooling",
    "fourier",
    "lookup",  # of ids, which are the last input, in a table or as one-hot vectors
    "gather",  # of the first input, by index
    "scatter",  # rows that are added by index, or a sparse product
    "attention",  # fused: of queries, keys, values and perhaps a mask
    "dropout",
    "batch_norm",  # by the batch's own statistics
    "loss",  # a library's loss function, of predictions and targets
    "opaque",  # code whose operations cannot be seen
    "other",
]
DType: TypeAlias = Literal["float", "int", "bool"]

WEIGHTS, DATA, RANDOM = 1, 2, 4
"""The bits of `Op.origins`."""
MOVES = frozenset({"view", "slice"})
ELEMENTWISE = frozenset(
    {"view", "detach", "add", "sub", "mul", "div", "select", "exp", "sigmoid", "map", "dropout"}
)
_ORIGINS = {"weight": WEIGHTS, "data": DATA, "random": RANDOM}
_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


class Place(Protocol):
    """Where in the user's program, or in a library of theirs, an operation was called."""

    @property
    def source(self) -> str | None:
        """As `file:line: code`."""

    @property
    def user_code(self) -> CodeType | None: ...


@dataclasses.dataclass(eq=False, slots=True)
class Scope:
    """A call of a module."""

    name: str | None
    """The model's is "", and that of a module outside it None."""
    class_name: str
    caller: "Scope | None" = None
    is_layer: bool = False
    """Whether it is one of the framework's own single layers, such as a softmax."""

    def stack(self) -> Iterator["Scope"]:
        """This call and those that it is inside, from the innermost."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.caller


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Op:
    """One array of a program, and the operation that makes it."""

    kind: Kind
    inputs: Sequence[Self]
    shape: tuple[int, ...]
    dtype: DType = "float"
    name: str = ""
    """The framework's name for the function."""
    axes: tuple[int, ...] = ()
    """None is negative."""
    scope: Scope | None = None
    place: Place | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=lambda: _NO_OPTIONS)
    trained: bool = True
    """Whether a gradient flows through it to a weight. Pass False where the framework cuts that."""
    origins: int = 0
    """What it is computed from."""
    users: list[Self] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        origins, fed = self.origins | _ORIGINS.get(self.kind, 0), False
        for x in self.inputs:
            x.users.append(self)  # type: ignore[arg-type]
            origins |= x.origins
            fed = fed or x.trained
        fed = fed if self.inputs else bool(origins & WEIGHTS)
        self.origins = origins
        self.trained = self.trained and fed and self.dtype == "float" and self.kind != "detach"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_activation(self) -> bool:
        return self.dtype == "float" and self.origins & (WEIGHTS | DATA) == WEIGHTS | DATA

    @property
    def is_weight(self) -> bool:
        return self.dtype == "float" and self.origins == WEIGHTS

    @property
    def module(self) -> str | None:
        """The innermost module of the model that was running."""
        names = (scope.name for scope in self.scope.stack()) if self.scope else ()
        return next((name for name in names if name is not None), None)

    @property
    def source(self) -> str:
        return (self.place and self.place.source) or ""

    def before(self, kinds: Container[str] = MOVES) -> Self:
        """The array that this one is made from by these operations on their first input."""
        op = self
        while op.kind in kinds and op.inputs:
            op = op.inputs[0]
        return op

    def after(self, kinds: Container[str] = MOVES) -> Iterator[Self]:
        """The users of this array, and of what these operations make of it."""
        return reached(self.users, lambda op: op.users if op.kind in kinds else ())


def reached(start: Iterable[_Node], step: Callable[[_Node], Iterable[_Node]]) -> Iterator[_Node]:
    """These nodes of a graph and all that `step` leads to, the nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for node in found:
        yield node
        for other in step(node):
            if other not in seen:
                seen.add(other)
                found.append(other)


def upstream(ops: Iterable[AnyOp]) -> set[AnyOp]:
    """These arrays, and all that they are computed from."""
    return set(reached(ops, lambda op: op.inputs))


def downstream(ops: Iterable[AnyOp]) -> set[AnyOp]:
    """These arrays, and all that is computed from them."""
    return set(reached(ops, lambda op: op.users))


def from_product(start: Op, also: Kind) -> list[Op]:
    """The way back from an array to a matrix product, or nothing.

    It leads through elementwise operations, and those of one more kind. A join may add one column,
    as an attention sink does.
    """
    sizes = {start.size, start.size - (also == "join") * math.prod(start.shape[:-1])}
    pending, seen = [[start]], set()
    while pending:
        *_, op = path = pending.pop()
        if op.kind == "product":
            return path
        if (op.kind in ELEMENTWISE or op.kind == also) and op not in seen:
            seen.add(op)
            operands = op.inputs[op.kind == "select" :]
            pending += [[*path, x] for x in reversed(operands) if x.size in sizes]
    return []


def applies_weights(op: Op) -> bool:
    """Whether it is a layer's own operation, in which data meet weights."""
    return op.is_activation and any(x.is_weight and x.before().shape for x in op.inputs)


class Graph(Generic[_Op_co]):
    """The operations of a step, in their order, up to its loss."""

    def __init__(self, ops: Sequence[_Op_co], loss: _Op_co) -> None:
        self.ops, self.loss = ops, loss

    @functools.cached_property
    def used(self) -> set[_Op_co]:
        """The loss, and all that it is computed from."""
        return upstream([self.loss])

    @functools.cached_property
    def live(self) -> dict[_Op_co, None]:
        """The operations that the loss's gradient passes through, in their order."""
        found = set(reached([self.loss], lambda op: (x for x in op.inputs if x.trained)))
        return dict.fromkeys(op for op in self.ops if op in found)
