"""What an adapter supplies for `gradvitals.check`: a way to run the user's loss under changes."""

import dataclasses
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from gradvitals.core.backend import Array, find_backend
from gradvitals.core.graph.links import Site
from gradvitals.core.graph.ops import Graph, Op
from gradvitals.core.origin import Origin

MODE_IS_ARGUMENT = "the loss function tells the model its mode, so eval mode cannot be tried"
LOCATING_WIDTH = 4
"""How many units the sketch of a layer's output keeps."""


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    values: Array
    """See `gradvitals.core.wiring.some_values`."""
    trainable: bool
    optimized: bool | None
    """Whether the optimizer changes it, or None without an optimizer."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """How one pass differs from the user's own. Equal trials draw equal random numbers."""

    inputs: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """Host arrays to put in the batch, cast to the dtypes and devices of those they replace."""
    noise: Mapping[int, Array] = dataclasses.field(default_factory=dict)
    """By the number of a lookup, a mask of its ids. Their vectors get noise of their own size."""
    shaken: Collection[str] = ()
    """Parameters that get noise of 0.05, which is the same for one name in every trial."""
    held: Sequence[Array] = ()
    """The `couplings` of an earlier pass, to be used in place of those that this one computes."""
    mode: Literal["given", "steady", "eval"] = "given"
    """With "steady", the adapter turns off dropout and batch statistics as far as it can."""
    seed: int = 0
    gradients: bool = False
    outputs: bool = False


@dataclasses.dataclass
class Pass:
    """One run of the loss. Arrays are the framework's unless they are said to be sketches."""

    loss: float
    predictions: Array | None = None
    lookups: Sequence[Array] = ()
    """The ids of each embedding lookup, in order."""
    model_inputs: Sequence[Array] | None = None
    """The arrays that were themselves arguments of the model, or None if no call can be seen."""
    sites: Sequence[Site] = ()
    couplings: Sequence[Array] = ()
    """The values through which examples and positions meet on purpose: batch statistics, a
    router's choices, the largest value of a whole array."""
    predictions_gradient: Array | None = None
    gradients: Mapping[str, Array | None] = dataclasses.field(default_factory=dict)
    """With `Trial.gradients`, of each trainable parameter. None if it is outside the graph."""
    outputs: Sequence[tuple[str, Array]] = ()
    """With `Trial.outputs`, sketches of values in their order, each under the name of the module
    or the line that computed it."""
    graph: Graph | None = None
    """Its operations, if they can be seen."""
    names: Mapping[Op, str] = dataclasses.field(default_factory=dict)
    """For those of them that are arrays of the batch, their names among `Subject.inputs`."""
    labels: Array | None = None
    """Those of a fused loss, whose hidden states then stand for the `predictions`."""


def input_name(path: str) -> str:
    """The name of an array of the batch, from its dotted path."""
    return path if path[:1].isalpha() else f"batch.{path}".rstrip(".")


def split_result(result: Any) -> tuple[Array, Any]:
    """The loss, and whatever else the user's loss function returned."""
    loss, *rest = result if isinstance(result, tuple | list) and result else [result]
    if (backend := find_backend(loss)) is None or backend.size(loss) != 1:
        found = type(loss).__name__ if backend is None else f"array of shape {tuple(loss.shape)}"
        raise TypeError(
            f"the loss function returned a {found}: return the scalar array that you "
            "differentiate, or (loss, predictions)"
        )
    return backend.xp.reshape(loss, ()), rest[0] if len(rest) == 1 else rest


class Subject(Protocol):
    """A model, a batch and a loss. No method changes any of them, or a global random stream."""

    inputs: dict[str, Array]
    """The batch's arrays on the host, by their paths."""
    parameters: dict[str, Parameter]
    modules: dict[str, str]
    """The name of each module's class."""
    from_library: bool
    """Whether a library of architectures defines the model, which may then have unused parts."""
    precision: float
    """The machine epsilon of the narrowest float type that the model computes in."""
    optimizer_freezes: bool
    """Whether the framework's way to freeze a layer is to have the optimizer leave it out."""

    def run(self, trial: Trial) -> Pass:
        """One pass. It raises `MissingData` if the model cannot be put in the trial's mode."""

    def origin(self) -> Origin | None:
        """Where the user's own pass first makes a NaN or an inf."""

    def fit(self) -> Generator[float, None, None]:
        """Train a copy on the batch, and yield the loss of each step."""


@runtime_checkable
class OwnGradient(Protocol):
    """A `Subject` whose gradient the user computes. Weights and gradients are on the host."""

    weights: dict[str, Array]

    @property
    def eps(self) -> float:
        """The machine epsilon of the type that the two methods compute in."""

    def loss_at(self, weights: Mapping[str, Array]) -> float: ...

    def gradients_at(self, weights: Mapping[str, Array]) -> dict[str, Array | None]: ...
