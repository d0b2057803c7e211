import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    """These programs are tiny and run a few times, so compiling is nearly all that they cost."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
