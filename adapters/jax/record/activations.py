"""Measure the layers of one gradient, as `capture` does, from its own jaxpr."""

import math
from collections.abc import Container, Hashable, Sequence

import jax
from jax.extend.core import jaxpr_as_fun

from gradvitals.adapters.jax.capture.activations import Rows, rows_of
from gradvitals.adapters.jax.capture.evaluator import Evaluator, hooks_in
from gradvitals.adapters.jax.capture.module_hooks import CaptureHook
from gradvitals.adapters.jax.capture.reducer import Reducer
from gradvitals.adapters.jax.record.gradients import GradientMark
from gradvitals.adapters.jax.record.layers import Layers
from gradvitals.adapters.jax.record.marks import unmapped
from gradvitals.adapters.jax.record.plan import Site
from gradvitals.core.backend import Array
from gradvitals.core.custom import CustomFigures
from gradvitals.tracking.loop.failsafe import survived

_NO_FIGURES = CustomFigures(None)


def activations(
    site: Site, operands: Sequence[Array], axes: tuple[Hashable, ...], defers: bool
) -> Rows | None:
    """Compute a site's gradient once more, and measure its layers. The members come first.

    Args:
        axes: Those of the devices that share the batch.
        defers: Whether to leave the arrays to the host.
    """
    count, found = len(site.members), None
    with survived("measuring the activations"):
        found = unmapped(lambda *xs: _of_member(site, xs, axes, defers), site.levels[:count])(
            *operands
        )
    flat: Rows | None = jax.tree.map(
        lambda x: x.reshape(math.prod(site.members), *x.shape[count:]), found
    )
    return flat


def _of_member(
    site: Site, operands: Sequence[Array], axes: tuple[Hashable, ...], defers: bool
) -> Rows | None:
    mark, own = site.mark, set[CaptureHook]()
    assert isinstance(mark, GradientMark)
    evaluator = Evaluator(Reducer(True, axes or None, None, _NO_FIGURES), defers=True)
    has_modules = bool(hooks_in(site.program.eqns))

    def gradient(*operands: Array) -> None:
        if has_modules:
            jaxpr_as_fun(site.program)(*mark.arguments(operands))
        else:
            layers = Layers(mark.of_kind("param", operands))
            layers.run(site.program, mark.arguments(operands))
            own.update(layers.hooks)

    evaluator.transform(lambda xs: unmapped(gradient, site.example_levels)(*xs), operands)
    if has_modules:
        # A teacher, a target network or the other half of a GAN is not this model.
        own.update(x.hook for table in evaluator.tables for x in table.labels if x.is_gradient)
    # Modules are named after the first model that is called, which may be another.
    roots = {hook.module.partition(".")[0] for hook in own}
    model = roots.pop() if len(roots) == 1 and has_modules else ""
    model = "" if any(model in name.split(".") for name in mark.names) else model
    evaluator.tables = [x for x in evaluator.tables if _is_own(x.labels[0].hook, own, model)]
    if not own:
        return None
    found = rows_of(evaluator, None, None, model)
    return found if defers else found.reduced()


def _is_own(hook: CaptureHook, outputs: Container[CaptureHook], model: str) -> bool:
    if hook.kind == "activation":
        return hook in outputs
    return not model or hook.kind == "logits" or hook.module.partition(".")[0] == model
