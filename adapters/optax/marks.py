"""The mark of one call of an optax transformation's `update`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradvitals.adapters.jax import pytrees
from gradvitals.adapters.jax.backend import BACKEND, is_array
from gradvitals.adapters.jax.record.detached import Detached
from gradvitals.adapters.jax.record.marks import Mark
from gradvitals.adapters.jax.sampling.sampler import Arrays
from gradvitals.adapters.optax.settings import UpdateRules
from gradvitals.adapters.optax.states import (
    accumulator,
    arrays_of,
    clippers_in,
    multi_steps_state,
    step_scalars,
    substates,
)
from gradvitals.core.backend import Array

_CYCLING = ("ApplyEvery", "ReduceLROnPlateauState")
"""The states whose `count` starts again by itself."""


class Update(NamedTuple):
    """The arguments of a call of `update`, and the state that it returned."""

    grads: Any
    state: Any
    params: Any
    extra: dict[str, Any]
    new_state: Any


class UpdateMark(Mark):
    """Its other operands are the arrays of an `Update`, and the tracers that `update` closes over.

    It outlives the trace in which it was made, so it holds the update as a jaxpr.
    """

    def read(self, update: Callable[..., Any], call: Update, with_settings: bool) -> list[Array]:
        """Learn how the call works. Returns the tracers that it closes over."""
        arrays, self._rebuild = pytrees.partition(call, is_array)
        self._count, first = len(arrays), len(self.kinds) * len(self.names)
        new_state = pytrees.partition(call.new_state, is_array)[0]
        start = first + len(arrays) - len(new_state)
        clippers = clippers_in(substates(call.new_state))[0]
        records = {id(x) for clipper in clippers for x in (clipper.counts, clipper.last)}
        self.state = [start + i for i, x in enumerate(new_state) if not x.ndim or id(x) in records]
        old = first + len(pytrees.partition(call.grads, is_array)[0])
        if len(pytrees.partition(call.state, is_array)[0]) == len(new_state):
            places = {id(x): (old + i, start + i) for i, x in enumerate(new_state)}
            parts = _carried(call.new_state, places.keys() - records)
            self.carried = {part: [places[x] for x in ids] for part, ids in parts.items()}
        if (multi_steps := multi_steps_state(substates(call.state))) is not None:
            self.accumulates, self._add = True, accumulator(update)
            # Within a chain, what it has accumulated may have been clipped or scaled.
            outermost = call.state, getattr(call.state, "inner_state", None)
            self.holds_gradient = all(multi_steps is not x for x in outermost)
        self._update: Detached | None = None
        if not with_settings:
            return []

        def traced(*arrays: Array) -> None:
            given = self._rebuild(*arrays)
            update(given.grads, given.state, given.params, **given.extra)

        try:
            self._update, closed_over = Detached.of(jax.make_jaxpr(traced)(*arrays))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return []  # Outside jit, a transformation may read values.
        return closed_over

    def gradient(self, operands: Sequence[Array], held: Arrays) -> tuple[Arrays, Any]:
        grads, call = self.of_kind("grad", operands), self._call(operands)
        old, new = (multi_steps_state(substates(x)) for x in (call.state, call.new_state))
        if old is None or new is None:
            return grads, True
        if self.holds_gradient:
            held = {
                n: jnp.where(old.mini_step > 0, held.get(n, 0), jnp.zeros_like(BACKEND.promote(g)))
                for n, g in grads.items()
            }
        else:
            held = arrays_of(old.acc_grads)
        totals = {name: self._add(g, held[name], n_acc=old.mini_step) for name, g in grads.items()}
        stepped = new.gradient_step != old.gradient_step
        taken = stepped | (new.mini_step != old.mini_step)
        return {
            n: jnp.where(taken, x, held[n]).astype(held[n].dtype) for n, x in totals.items()
        }, stepped

    def scalars(self, operands: Sequence[Array]) -> dict[str, Array]:
        call = self._call(operands)
        parts = substates(call.new_state)
        scalars = step_scalars(parts, list(self.of_kind("update", operands).values()))
        if "lr/0" not in scalars and any(_is_schedule(part.state) for part in parts):
            # The old state may have been donated.
            state = jax.tree.map(_one_step_back, call.new_state, is_leaf=_is_schedule)
            rates = self._rules(operands, call._replace(state=state)).scheduled_rates()
            scalars |= {f"lr/{i}": rate for i, rate in enumerate(rates)}
        for state, _, _ in parts:
            if isinstance(state, optax.MultiStepsState):
                return scalars | {"count": state.gradient_step}
            if isinstance(state, optax.contrib.SAMState):
                break  # Its optimizers take turns, so neither counts the steps.
            if type(state).__name__ in _CYCLING:
                continue
            if "count" in getattr(state, "_fields", ()) and jnp.shape(state.count) == ():
                return scalars | {"count": state.count}
        return scalars

    def unless_counted(self, operands: Sequence[Array]) -> dict[str, Array]:
        parts = [part.state for part in substates(self._call(operands).state)]
        momenta = jax.tree.leaves([x for x in parts if isinstance(x, optax.TraceState)])
        return {"fresh": ~max(momenta, key=jnp.size).any()} if momenta else {}

    def figures(self, operands: Sequence[Array], weights: Arrays) -> Array:
        rules = self._rules(operands, call := self._call(operands))
        return rules.figures(self.names, call.new_state, rules.gradients(self.names), weights)

    def _call(self, operands: Sequence[Array]) -> Update:
        call: Update = self._rebuild(*self.others(operands)[: self._count])
        return call

    def _rules(self, operands: Sequence[Array], call: Update) -> UpdateRules:
        def update(grads: Any, state: Any, params: Any) -> None:
            if self._update is not None:
                given = call._replace(grads=grads, state=state, params=params)
                arrays = pytrees.partition(given, is_array)[0]
                self._update(self.others(operands)[self._count :], arrays)

        return UpdateRules(update, call.grads, call.state, call.params)


def _carried(state: Any, ids: set[int]) -> dict[str, list[int]]:
    """Among these ids, the first count, the schedule's, and two arrays of each kind of moment."""
    parts, found = [part.state for part in substates(state)], dict[str, list[int]]()
    ids = ids - {id(x) for part in parts for x in jax.tree.leaves(getattr(part, "acc_grads", ()))}
    for part in (x for x in parts if type(x).__name__ not in _CYCLING):
        for field in getattr(part, "_fields", ()):
            arrays = [x for x in jax.tree.leaves(getattr(part, field)) if id(x) in ids]
            if field == "count" and arrays:
                kind = "schedule" if "Schedule" in type(part).__name__ else "count"
                found.setdefault(kind, [id(arrays[0])])
            elif moments := [x for x in arrays if x.ndim and x.size and BACKEND.is_counted(x)]:
                ends = (id(pick(moments, key=jnp.size)) for pick in (min, max))
                found["moments"] = list(dict.fromkeys([*found.get("moments", ()), *ends]))
    return found


def _is_schedule(state: Any) -> bool:
    return isinstance(state, optax.ScaleByScheduleState)


def _one_step_back(state: Any) -> Any:
    return state._replace(count=jnp.maximum(state.count - 1, 0)) if _is_schedule(state) else state
