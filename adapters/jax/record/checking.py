"""`gradvitals check` for JAX: take the first loss that a script differentiates."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.record.first import first_values
from gradvitals.adapters.jax.record.gradients import GradientMark, Gradients
from gradvitals.adapters.jax.record.marks import Levels, Mark, as_program, has_marks
from gradvitals.adapters.jax.record.plan import Plan
from gradvitals.core.backend import Array
from gradvitals.tracking.checks.script import FirstStep


@contextlib.contextmanager
def first_loss(reached: Callable[[FirstStep], None]) -> Iterator[None]:
    """Call `reached` before the first call that takes the `grad` of a scalar, however it is run."""
    active = True

    def call(compiled: _compat.Compiled, args: Sequence[Array], run: Callable[[], Any]) -> Any:
        nonlocal active
        if active and (step := _first_of(compiled, args)):
            active = False
            with jax.disable_jit(False), jax.set_mesh(None):
                reached(step)
        return run()

    def eagerly(mark: Mark, levels: Levels, operands: Sequence[Array]) -> None:
        call(as_program(mark, levels, operands), operands, list)

    gradients = Gradients(lambda: active, eagerly, None)
    with (
        _compat.routing_calls(lambda jaxpr: active and has_marks(jaxpr), call),
        _compat.routing_gradients(gradients.route),
    ):
        yield


def _first_of(compiled: _compat.Compiled, args: Sequence[Array]) -> FirstStep | None:
    """The first gradient of a call. If it cannot be repeated, its subject raises the reason."""
    try:
        plan = Plan(compiled.jaxpr, lambda _: True)
        for site in plan.sites:
            if isinstance(mark := site.mark, GradientMark) and mark.function is not None:
                if isinstance(mark.function, Exception):
                    raise mark.function
                values = first_values(plan, site, compiled.shardings, len(site.levels))(args)
                with jax.set_mesh(None):
                    return mark.function.first_step(mark.others(values)[1:])
    except Exception as error:

        def subject(error: Exception = error) -> Any:
            raise error

        return FirstStep(subject)
    return None
