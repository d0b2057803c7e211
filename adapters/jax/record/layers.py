"""The layers of a plain function, which has no modules: each product with a weight, plus a bias."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.capture.module_hooks import CaptureHook
from gradvitals.adapters.jax.evaluation import Place, Rewrite
from gradvitals.adapters.jax.graph import VIEWS
from gradvitals.adapters.jax.intercept.hooks import attach
from gradvitals.core.backend import Array
from gradvitals.core.names import layer_of


class Layers(Rewrite):
    """Evaluates a gradient's jaxpr with a hook on the output of each layer.

    Args:
        weights: The values that it will be given for the weights, by name.
    """

    inlines = True

    def __init__(self, weights: Mapping[str, Array]) -> None:
        super().__init__()
        matrices = collections.Counter(layer_of(n) for n, x in weights.items() if x.ndim > 1)
        self._weights = {
            id(x): (x, layer_of(name) if matrices[layer_of(name)] == 1 else name)
            for name, x in weights.items()
        }
        self._outputs: dict[int, tuple[Array, CaptureHook]] = {}
        self._has_begun = False
        self.hooks: set[CaptureHook] = set()
        """The last hook of each layer."""

    def opens(self, place: Place, equation: Any) -> bool:
        flow = _compat.control_flow(equation)
        is_forward = "transpose(" not in _compat.name_stack(equation)
        return is_forward and isinstance(flow, _compat.Subcall) and not flow.has_custom_derivative

    def visit(self, place: Place, equation: Any, operands: list[Array]) -> Sequence[Array]:
        with _compat.source_of(equation):
            results, op = super().visit(place, equation, operands), equation.primitive.name
        if "transpose(" in _compat.name_stack(equation):
            return results
        places = [i for i, x in enumerate(operands) if id(x) in self._weights]
        earlier = next((self._outputs[id(x)] for x in operands if id(x) in self._outputs), None)
        if places == [0] and op in (*VIEWS, "transpose"):
            self._weights[id(results[0])] = results[0], self._weights[id(operands[0])][1]
            return results
        is_first, self._has_begun = not self._has_begun, self._has_begun or bool(places)
        if len(places) == 1 and op in ("dot_general", "conv_general_dilated"):
            if is_first:
                attach(operands[1 - places[0]], CaptureHook("", "", "input", unit_axis=None))
            name, axis = self._weights[id(operands[places[0]])][1], _unit_axis(equation, places[0])
            return [self._hooked(results[0], name, axis)]
        if earlier and (op == "transpose" or (op == "add" and places)):
            (x, hook), axis = earlier, earlier[1].unit_axis
            if op == "transpose" and axis is not None:
                axis = list(equation.params["permutation"]).index(axis % x.ndim) - x.ndim
            self.hooks.discard(hook)
            return [self._hooked(results[0], hook.module, axis)]
        return results

    def _hooked(self, x: Array, name: str, axis: int | None) -> Array:
        self.hooks.add(hook := CaptureHook(name, "", unit_axis=axis, has_parameters=True))
        x = attach(x, hook)
        self._outputs[id(x)] = x, hook
        return x


def _unit_axis(product: Any, weight: int) -> int | None:
    """The axis of a product that comes from its weight alone, counted from the end."""
    numbers, ndim = product.params["dimension_numbers"], product.outvars[0].aval.ndim
    if product.primitive.name == "conv_general_dilated":
        return int(numbers.out_spec[1] - ndim)
    contracted, shared = (len(axes[weight]) for axes in numbers)
    if product.invars[weight].aval.ndim - contracted - shared != 1:
        return None
    return -1 if weight else int(shared - ndim)
