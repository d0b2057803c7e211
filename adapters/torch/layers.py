"""What a module's type tells: its channel axis, the bounds of its output, its weight's layout."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.naming import named_modules


class LayerType(NamedTuple):
    channel_axis: int | None = None
    """The axis of the channels or units. None if the layer does not care, as ReLU does not."""
    bounds: tuple[float, float] | None = None
    """The limits at which the output saturates."""
    weight_layout: str = ""
    """A letter for each axis of the weight: o for output, i for input and s for spatial."""


_TANH = (-1.0, 1.0)
_SPATIAL = (
    *("MaxPool", "AvgPool", "LPPool", "MaxUnpool", "FractionalMaxPool"),
    *("AdaptiveMaxPool", "AdaptiveAvgPool", "InstanceNorm"),
    *("ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad"),
)
_TYPES: dict[type, LayerType] = {
    nn.Linear: LayerType(-1, weight_layout="oi"),
    **dict.fromkeys((nn.Embedding, nn.RNNBase, nn.MultiheadAttention), LayerType(-1)),
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell), LayerType(-1, _TANH)),
    **dict.fromkeys((nn.GroupNorm, nn.Upsample), LayerType(1)),
    **dict.fromkeys((nn.Sigmoid, nn.Hardsigmoid), LayerType(bounds=(0.0, 1.0))),
    **dict.fromkeys((nn.Tanh, nn.Softsign), LayerType(bounds=_TANH)),
    # ReLU6 is a Hardtanh, but its zeros are not saturation.
    nn.ReLU6: LayerType(),
    # These also take input without a batch axis, so the axis is counted from the end.
    **{
        getattr(nn, f"{name}{n}d"): LayerType(-1 - n)
        for name in _SPATIAL
        for n in (1, 2, 3)
        if hasattr(nn, f"{name}{n}d")
    },
}


def layer_type(module: Any) -> LayerType:
    """The facts about a module's type, or about its nearest base class that is known."""
    if isinstance(module, nn.RNN | nn.RNNCell):
        return LayerType(-1, _TANH if module.nonlinearity == "tanh" else None)
    for cls in type(module).__mro__:
        if cls in _TYPES:
            return _TYPES[cls]
        if cls.__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's dense layer
            return LayerType(-1, weight_layout="io")
    if _compat.is_convolution(module):
        n = len(module.kernel_size)
        return LayerType(-1 - n, weight_layout=("io" if module.transposed else "oi") + "s" * n)
    if _compat.is_batch_or_instance_norm(module):
        return LayerType(1)
    if isinstance(module, nn.Hardtanh):
        return LayerType(bounds=(module.min_val, module.max_val))
    # Their subclasses are often channels-first, as ConvNeXt's is.
    if type(module) in (nn.LayerNorm, nn.RMSNorm) and len(module.normalized_shape) == 1:
        return LayerType(-1)
    return LayerType()


def channel_axis(module: nn.Module, ndim: int) -> int | None:
    """The channel or unit axis of a module's input or output, counted from the end.

    >>> channel_axis(nn.MaxPool1d(2), 3), channel_axis(nn.ReLU(), 3)
    (-2, None)
    """
    axis = layer_type(module).channel_axis
    if axis is None or not -ndim <= axis < ndim:
        return None
    return axis if axis < 0 else axis - ndim


def is_batch_norm(module: nn.Module) -> bool:
    return any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


def active_layers(modules: Mapping[str, nn.Module], training: bool = True) -> list[str]:
    """The layers in this mode that would act otherwise in the other."""
    return [name for name, m in modules.items() if m.training == training and _heeds_mode(m)]


def _heeds_mode(module: nn.Module) -> bool:
    """Whether it is a dropout, or a batch normalisation that is being trained."""
    if "Dropout" in type(module).__name__:
        return bool(getattr(module, "p", 0))
    return is_batch_norm(module) and any(p.requires_grad for p in module.parameters())


def unset_statistics(module: nn.Module) -> list[str]:
    """The layers in it whose running statistics are still as they were made."""
    return [
        name
        for name, layer in named_modules(module).items()
        if _compat.is_batch_or_instance_norm(layer)
        and isinstance(variance := layer.running_var, Tensor)
        and bool((variance == 1).all())
    ]
