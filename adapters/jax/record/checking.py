"""`gradvitals check` for JAX: take the first loss that a script differentiates."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.check.subject import JaxSubject
from gradvitals.adapters.jax.record.gradients import GradientMark, Gradients
from gradvitals.adapters.jax.record.marks import Levels, Mark, as_program, has_marks
from gradvitals.adapters.jax.record.plan import Plan, Track
from gradvitals.adapters.jax.record.wiring import Forward
from gradvitals.core.backend import Array
from gradvitals.tracking.checks.script import FirstStep


@contextlib.contextmanager
def first_loss(reached: Callable[[FirstStep], None]) -> Iterator[None]:
    """Call `reached` before the first call that takes the `grad` of a scalar, however it is run."""
    active = True

    def call(compiled: _compat.Compiled, args: Sequence[Array], run: Callable[[], Any]) -> Any:
        nonlocal active

        def subject() -> JaxSubject:
            plan = Plan(compiled.jaxpr, lambda _: True)
            sites = [site for site in plan.sites if isinstance(site.mark, GradientMark)]
            # An attack on the input may come before the gradient of the weights.
            sites.sort(key=lambda site: len(site.mark.names) == 1)
            forward = Forward(plan, Track(sites, sites), compiled.shardings, ())
            return forward.subject(args, in_any_case=True)

        if active:
            active = False
            with jax.disable_jit(False), jax.set_mesh(None):
                reached(FirstStep(subject))
        return run()

    def eagerly(mark: Mark, levels: Levels, operands: Sequence[Array]) -> None:
        call(as_program(mark, levels, operands), operands, list)

    gradients = Gradients(lambda: active, eagerly, lambda _: True)
    with (
        _compat.routing_calls(lambda jaxpr: active and has_marks(jaxpr), call),
        _compat.routing_gradients(gradients.route),
    ):
        yield
