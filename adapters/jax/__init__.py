"""JAX: pytrees, activations and the origin of a NaN."""

import importlib
from typing import TYPE_CHECKING, Any

from gradvitals.core.errors import require

require("jax", "jax")

__all__ = ["capture", "find_nonfinite"]

if TYPE_CHECKING:
    from gradvitals.adapters.jax.activations import capture
    from gradvitals.adapters.jax.nonfinite import find_nonfinite
else:
    # The core imports this package for its backend, which needs neither.
    _HOMES = {"capture": "activations", "find_nonfinite": "nonfinite"}

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
