"""A model's structure, inferred from what its run recorded."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gradvitals.core.names import is_bias, layer_of
from gradvitals.tracking.diagnosis.branches import (
    Widths,
    ends_of,
    guess_follows,
    longest_paths,
    part_of,
)
from gradvitals.tracking.diagnosis.samples import by_depth
from gradvitals.tracking.records import MODEL

_LEAST_WORDS = 16  # fewer classes can equal an embedding's width by chance


def _stack_of(whole: str, first_slice: str) -> str:
    """The name that a stack's index follows."""
    pairs = zip(whole.split("."), first_slice.split("."), strict=False)
    shared = [part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return ".".join(shared[shared[:1] == ["params"] :])


class Layers:
    """The layers that have parameters, in execution order if that is known."""

    def __init__(
        self,
        model: Mapping[str, Any],
        arrays: Sequence[str],
        outputs: Sequence[str],
        stacks: Mapping[str, Sequence[str]],
    ) -> None:
        self._model, self.stacks = model, stacks
        self._described: dict[str, Any] = dict(model.get("arrays", {}))
        for whole in stacks.keys() & self._described.keys():
            each = self._described[whole] | {"shape": self.shape(whole)[1:]}
            self._described |= dict.fromkeys(stacks[whole], each)
        stacked = {_stack_of(whole, slices[0]) for whole, slices in stacks.items()}
        arrays, outputs = by_depth(arrays, stacked), by_depth(outputs, stacked)
        self.types: Mapping[str, str] = model.get("modules", {})
        self.autocast = str(model.get("autocast") or "")
        self.outputs = [name for name in outputs if ":" not in name]
        """The modules whose output was recorded, in the order they ran."""
        self.place = {name: i for i, name in enumerate(self.outputs)}
        owned: dict[str, list[str]] = {}
        for name in arrays:
            owned.setdefault(layer_of(name), []).append(name)
        # A layer with no recorded output is placed after the one that was defined before it.
        places, last = dict[str, float](), -1
        for layer in owned:
            places[layer] = last = self.place.get(layer, last)
        # A module that has weights beside its layers may use them long before it returns.
        used = list(model.get("follows", ()))
        parents = {name[: dot.start()] for name in used for dot in re.finditer(r"\.", name)}
        for before, layer in itertools.pairwise(["", *used]):
            if layer in places and layer in parents:
                places[layer] = min(places[layer], places.get(before, -1) + 0.5)
        self.arrays = {layer: owned[layer] for layer in sorted(owned, key=places.__getitem__)}
        self.matrices = [n for names in self.arrays.values() for n in names if self._is_matrix(n)]
        """The weights of two or more axes, which leaves out biases and normalisation."""
        self.weight = {layer_of(name): name for name in reversed(self.matrices)}
        self.bias = {layer_of(name): name for name in reversed(arrays) if is_bias(name)}
        parts = list(dict.fromkeys(map(part_of, self.arrays)))
        if not self.types and self.place.keys().isdisjoint(self.arrays) and parts == sorted(parts):
            # JAX sorts a tree's keys, which loses the order of definition.
            ends = ends_of({layer: self.widths(layer) for layer in self.weight})
            self.arrays = {
                n: self.arrays[n] for n in sorted(self.arrays, key=lambda n: ends.get(n, 0))
            }
        self.weighted = [layer for layer in self.arrays if layer in self.weight]
        self.following = dict(itertools.pairwise(self.arrays))

    def shape(self, array: str) -> list[int]:
        return list(self._described.get(array, {}).get("shape", ()))

    def dtype(self, array: str) -> str:
        return str(self._described.get(array, {}).get("dtype", ""))

    def _is_matrix(self, array: str) -> bool:
        return not is_bias(array) and (array not in self._described or len(self.shape(array)) > 1)

    def is_embedding(self, array: str) -> bool:
        return bool(re.search("embed|wte", self.types.get(layer_of(array), "") + array, re.I))

    @cached_property
    def predicts_tokens(self) -> bool:
        """Whether the model's classes are the rows of an embedding, as in a language model."""
        tables = filter(self.is_embedding, self.matrices)
        return (self.classes or 0) >= _LEAST_WORDS and any(
            self.classes in self.shape(n) for n in tables
        )

    def normalises(self, layer: str | None) -> bool:
        """Whether a layer is a normalisation: by its class name, or by having only 1-D weights."""
        if layer is not None and layer in self.types:
            return "Norm" in self.types[layer]
        owned = self.arrays.get(layer or "", ())
        return layer not in self.weight and len(owned) > 0 and owned[0] != layer

    def is_expert(self, layer: str) -> bool:
        """Whether a layer lies in one of several experts, which gets only some of the batch."""
        return re.search(r"experts?[._]\d", layer, re.IGNORECASE) is not None

    def widths(self, layer: str) -> Widths:
        weight, kind = self.weight.get(layer, ""), self.types.get(layer, "")
        shape = self.shape(weight)
        if len(shape) < 2 or sum(name in self.matrices for name in self.arrays[layer]) > 1:
            return Widths()
        if "embed" in (kind or weight.rpartition(".")[2]).lower() and len(shape) == 2:
            return Widths(0, shape[1])
        if not weight.endswith("weight"):
            return (
                Widths(*shape[-2:])
                if self.shape(self.bias.get(layer, weight))[-1:] == shape[-1:]
                else Widths()
            )
        transposed = kind == "Conv1D" or "Transpose" in kind
        return Widths(*shape[:2]) if transposed else Widths(shape[1], shape[0])

    def fan_in(self, weight: str) -> int:
        """How many values each output of a weight sums over, or 0 for a table that is looked up."""
        shape, widths = self.shape(weight), self.widths(layer_of(weight))
        if widths.outputs:
            return math.prod(shape) // widths.outputs if widths.inputs else 0
        return min(shape, default=0)

    @cached_property
    def follows(self) -> dict[str, list[str]]:
        """The layers that feed each one."""
        serial = [layer for layer in self.weighted if not self.is_expert(layer)]
        follows = guess_follows({layer: self.widths(layer) for layer in serial})
        for layer, before in self._model.get("follows", {}).items():
            if layer in self.arrays and all(name in self.arrays for name in before):
                follows[layer] = list(before)
        if len(self._model.get("optimizers", ())) > 1 and "" not in self.types:
            # Models with an optimizer each, as in a GAN, get the gradients of different losses.
            follows = {n: [b for b in follows[n] if part_of(b) == part_of(n)] for n in follows}
        return follows

    @cached_property
    def paths(self) -> list[list[str]]:
        """The layers with weights on the longest way to each end of the model, such as a head."""
        paths = longest_paths([name for name in self.arrays if name in self.follows], self.follows)
        return list(filter(None, ([n for n in path if n in self.weight] for path in paths)))

    @cached_property
    def unsliced(self) -> list[str]:
        """The layers of a stack whose outputs were recorded one by one, but not their weights."""
        recorded = self._model.get("follows", {})
        return [name for name in self.outputs if name in recorded and name not in self.arrays]

    @cached_property
    def output_paths(self) -> list[list[str]]:
        """As `paths`, but through the `unsliced` layers too."""
        if not self.unsliced:
            return self.paths
        recorded = self._model["follows"]
        return longest_paths([name for name in self.outputs if name in recorded], recorded)

    @cached_property
    def heads(self) -> list[str]:
        """The layers in which the model, or one of its top-level parts, ends."""
        last_of_part = {part_of(layer): layer for layer in self.weighted}.values()
        feeding = {layer for path in self.paths for layer in path[:-1]}
        ends = [path[-1] for path in self.paths if len(path) > 1 or len(self.paths) == 1]
        return [end for end in dict.fromkeys(ends) if end in last_of_part and end not in feeding]

    def feeding(self, output: str) -> list[str]:
        """The last layer with parameters that ran up to this module, and the module itself."""
        earlier = self.outputs[: self.place.get(output, -1) + 1]
        return [
            *[name for name in earlier if name in self.arrays or name in self.unsliced][-1:],
            output,
        ]

    @cached_property
    def hidden(self) -> list[str]:
        """The hidden activations: outputs that come before the last layer with weights."""
        owners = [self.place[layer] for layer in self.weighted if layer in self.place]
        if len(owners) < len(self.weighted) and not self.types:
            # The user named the activations, so assume that only the last is the output.
            return self.outputs[:-1] if len(self.outputs) >= len(self.weighted) else self.outputs
        found, source = [], ""
        for name in self.outputs[: max(owners, default=-1)]:
            source = name if name in self.arrays else source
            # What follows one of several heads is an output too, such as a generator's tanh.
            if name != MODEL and (source not in self.heads or self._is_wide(source)):
                found.append(name)
        return found

    def _is_wide(self, layer: str) -> bool:
        """Whether a layer keeps its width, as a hidden one before a detach does."""
        return len(set(self.widths(layer))) == 1

    @property
    def output(self) -> str:
        """The name of the model's own output, or "" if it was not recorded."""
        if MODEL in self.place:
            return MODEL
        return self.outputs[-1] if self.outputs and self.outputs[-1] not in self.hidden else ""

    @property
    def head_bias(self) -> str:
        """The bias of the model's last layer, or "" if it has none."""
        return self.bias.get(self.last, "") if self.last in self.weight else ""

    @cached_property
    def last(self) -> str:
        """The last layer that ran. The model may hold others, such as its own average."""
        ran = [layer for layer in self.arrays if layer in self.place] or list(self.arrays)
        return ran[-1] if ran else ""

    @cached_property
    def classes(self) -> int | None:
        """The width of the model's output."""
        if not self.weighted:
            return None
        if self.normalises(last := self.last):
            # The head is tied to the embedding.
            return max(self.shape(self.matrices[0]), default=None)
        if last in self.bias or (is_bias(last) and last not in self.weight):
            return math.prod(shape) if (shape := self.shape(self.bias.get(last, last))) else None
        weight = self.weight.get(last, "")
        shape = self.shape(weight)
        return shape[0 if weight.endswith("weight") else -1] if shape else None
