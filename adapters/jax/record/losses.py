"""A script's loss as a function of its weights and its batch, which the experiments need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradvitals.adapters.jax import _compat, pytrees
from gradvitals.adapters.jax.backend import is_array
from gradvitals.adapters.jax.check.modules import Modules
from gradvitals.adapters.jax.check.subject import JaxSubject
from gradvitals.adapters.jax.intercept.interceptor import intercept
from gradvitals.adapters.jax.record.detached import Detached
from gradvitals.adapters.streams import python_streams_kept
from gradvitals.core.backend import Array
from gradvitals.tracking.checks.script import FirstStep
from gradvitals.tracking.variables import user_variables


class Loss(NamedTuple):
    """Its arguments are the arrays of the weights, and then the tracers that it closes over."""

    program: Detached
    rebuild: Callable[..., Any]
    """Makes the tree of the weights from their arrays."""
    names: Sequence[str]
    """What the script calls each of the program's constants."""

    def first_step(self, arguments: Sequence[Array]) -> FirstStep:
        """What `check` takes, from the values of the arguments."""
        count = len(self.program.jaxpr.invars)
        given = iter(arguments[count:])
        constants = [next(given) if x is None else x for x in self.program.constants]
        places = batch_among(constants, self.names)

        def loss(weights: Any, batch: dict[str, Array]) -> Array:
            chosen = [batch[places[i]] if i in places else x for i, x in enumerate(constants)]
            arrays = pytrees.partition(weights, is_array)[0]
            return mean_of(self.program._replace(constants=chosen)((), arrays)[0])

        batch = {name: jnp.asarray(constants[i]) for i, name in places.items()}
        weights = self.rebuild(*arguments[:count])
        return FirstStep(lambda: JaxSubject(weights, batch, loss, is_recorded=True))


def mean_of(losses: Array) -> Array:
    """One loss is left as it is, so that it keeps the script's line."""
    return losses.mean() if losses.shape else losses


def traced_loss(
    function: Callable[[Any], Any], weights: Any, has_aux: bool
) -> tuple[Loss, list[Array]]:
    """Trace the function whose gradient is being taken. Returns its arguments too."""
    arrays, rebuild = pytrees.partition(jax.tree.map(jnp.asarray, weights), is_array)

    def scalar(call: Callable[[Any], Any], *arrays: Array) -> Any:
        result = call(rebuild(*arrays))
        return result[0] if has_aux else result

    with python_streams_kept():
        try:
            traced = jax.make_jaxpr(scalar, 0)(intercept(function, Modules()), *arrays)
        except Exception:
            # Some models cannot be followed. If the error is the script's, it comes again.
            traced = jax.make_jaxpr(scalar, 0)(function, *arrays)
    program, closed_over = Detached.of(_compat.without_callbacks(traced))
    names = {id(value): name for name, value in reversed(list(user_variables()))}
    loss = Loss(program, rebuild, [names.get(id(x), "input") for x in traced.consts])
    return loss, [*arrays, *closed_over]


def batch_among(constants: list[Any], names: Sequence[str]) -> dict[int, str]:
    """The places and names of the constants that have an entry for each example, or edge."""
    # The model reads its input before any mask, table or running statistic.
    first = min(constants, key=lambda x: x.ndim < 2, default=None)
    places: dict[int, str] = {}
    for i, (x, name) in enumerate(zip(constants, names, strict=True)):
        if x.ndim and first is not None and _belongs(x, first):
            places[i] = f"{name}-{i}" if name in places.values() else name
    return places


def _belongs(x: Any, main: Any) -> bool:
    """Edges are integers, singly or in pairs, and outnumber the rows of a table of features."""
    is_table = main.ndim == 2 and jnp.issubdtype(main.dtype, jnp.floating)
    are_ids = jnp.issubdtype(x.dtype, jnp.signedinteger) and min(x.shape) in (2, x.size)
    return bool(x.shape[:1] == main.shape[:1] or (is_table and are_ids and x.size > main.shape[0]))
