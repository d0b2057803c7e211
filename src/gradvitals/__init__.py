"""What your gradients, weights and activations are doing, what is wrong and where."""

import importlib
from typing import TYPE_CHECKING, Any

from gradvitals import metrics
from gradvitals.core import backend as _backend
from gradvitals.core.clipping import ClipInfo, clip_by_global_norm, clip_by_norm, clip_by_value
from gradvitals.core.errors import VitalsWarning
from gradvitals.core.histogram import Histogram, histogram
from gradvitals.core.norms import global_norm
from gradvitals.core.origin import NonFiniteError, Origin
from gradvitals.core.stats import Stats, Summary, ratio, stats, summarize

__version__ = "0.1.0"

_backend.register("torch", "gradvitals.adapters.torch.backend")
_backend.register("jax", "gradvitals.adapters.jax.backend")

# These load on first use, which keeps the import close to NumPy's.
_LAZY = {
    "_api.comparing": ["compare", "copy_weights", "load_trace", "trace"],
    "_api.guarding": ["guard"],
    "_api.plots": [
        "plot_comparison",
        "plot_curves",
        "plot_distribution",
        "plot_grad_flow",
        "plot_heatmap",
        "report",
    ],
    "_api.watching": ["watch"],
    "tracking.comparison": ["Comparison", "Trace"],
    "tracking.diagnosis": ["Finding", "diagnose"],
    "tracking.logs": ["setup_logging"],
    "tracking.monitor": ["Monitor"],
    "tracking.records": ["Snapshot"],
    "tracking.run": ["Run", "load"],
    "tracking.store": ["RunError"],
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradvitals' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"gradvitals.{_HOMES[name]}"), name
        )
        return value
