"""PyTorch: named parameters and gradients, and in-place clipping."""

from gradvitals.core.errors import require

require("torch", "torch")

from gradvitals.adapters.torch.adaptive import AGC, AutoClip, SkipOutliers, ZClip
from gradvitals.adapters.torch.clipping import clip_grad_norm_, clip_grad_value_
from gradvitals.adapters.torch.naming import named_gradients, named_parameters

__all__ = [
    "AGC",
    "AutoClip",
    "SkipOutliers",
    "ZClip",
    "clip_grad_norm_",
    "clip_grad_value_",
    "named_gradients",
    "named_parameters",
]
