"""JAX: pytrees, activations and the origin of a NaN."""

from gradvitals.core.errors import require

require("jax", "jax")
