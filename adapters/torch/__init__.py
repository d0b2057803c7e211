"""PyTorch: named parameters and gradients, watching, guarding and in-place clipping."""

from gradvitals.core.errors import require

require("torch", "torch")

from gradvitals.adapters.torch.naming import named_gradients, named_parameters

__all__ = ["named_gradients", "named_parameters"]
