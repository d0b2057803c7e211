"""What a script does round its steps: its evaluations, and what it fails to renew between steps."""

import collections
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.evaluation import equations_in
from gradvitals.adapters.jax.record.anatomy import Anatomy
from gradvitals.adapters.jax.record.chains import Chain, Chains
from gradvitals.adapters.jax.record.closures import Closure
from gradvitals.adapters.jax.record.evaluations import Evaluation, Score, Training
from gradvitals.adapters.jax.record.loading import Loads
from gradvitals.adapters.jax.record.marks import Shapes, in_own_step
from gradvitals.adapters.jax.record.models import Model
from gradvitals.adapters.jax.record.plan import Plan, Track
from gradvitals.adapters.jax.record.program import Program
from gradvitals.adapters.jax.record.recorder import Recorder
from gradvitals.adapters.jax.record.repeats import DRAW, Repeats
from gradvitals.core.backend import Array
from gradvitals.tracking import life
from gradvitals.tracking.life.weights import Place
from gradvitals.tracking.variables import place

_MOST_CHAINS = 64
"""Of how many kinds of chain the program is remembered."""
_MOST_READ = 32
"""Of how many batches of an evaluation the inputs are brought to the host, and then a few."""


class _Batch(NamedTuple):
    role: Evaluation
    split: Hashable
    scores: dict[Score, tuple[Array, Array]]
    is_own: bool
    """False if it had other weights than those being trained, such as their average."""
    way: float | None
    """That of their `Place`."""


class Surroundings:
    """Takes each step after the recorder has begun it, and the other calls that it `wants`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.loads = recorder, Loads()
        self._gradients = weakref.WeakKeyDictionary[Program, list[tuple[Training, Repeats]]]()
        self._trainings: dict[Shapes, Training] = {}
        self._first: Repeats | None = None
        """That of the first gradient. Draws between steps are followed until it is over."""
        self._roles = weakref.WeakKeyDictionary[Any, Evaluation | Plan | None]()
        self._batches = collections.defaultdict[Model, list[_Batch]](list)
        self._chains, self._chained = Chains(self._take), dict[Hashable, Evaluation | None]()
        self._closures = weakref.WeakKeyDictionary[Any, Closure]()

    def step(self, program: Program, jaxpr: Any, args: Sequence[Array]) -> None:
        """Note a call that takes gradients."""
        if program not in self._gradients:
            self._gradients[program], self._closures[jaxpr] = [], Closure(jaxpr)
            for track in (x for x in program.plan.tracks if x.gradients):
                self._gradients[program].append(self._study(program.plan, track))
        if self.loads.open:
            self.loads.see(program.plan.program, args, is_step=True)
            for track in (x for x in program.plan.tracks if x.gradients):
                for model in self._recorder.lineage.served_by(track.mark.identity.shapes)[-1:]:
                    self.loads.trained(model, track, args)
        for training, repeats in self._gradients[program]:
            models = self._recorder.lineage.served_by(training.shapes)
            is_due = bool(models) and models[-1].is_due
            if training.anatomy.entering:
                training.follow(self._trainings.get(training.shapes), args, is_due)
                self._trainings[training.shapes] = training
            if is_due and (fact := self._stale(jaxpr)):
                models[-1].facts["stale_closure"] = fact
            if is_due and len(models[-1].evaluations) == 1:
                models[-1].evaluations[0].train_on(training.anatomy.inputs(args))
            if not repeats.is_over:
                facts = repeats.step(args, models[-1].next_step if models else 0)
                for model in models[-1:]:
                    model.facts |= facts
                if repeats.is_over and repeats is self._first:
                    self._route_anew()

    def wants(self, jaxpr: Any) -> bool:
        """Whether to see the calls of a program that takes no gradient."""
        if in_own_step():
            return False
        if jaxpr not in self._roles:
            self._roles[jaxpr] = None
            self._roles[jaxpr] = self._role_of(jaxpr)
        has_role = self._roles[jaxpr] is not None
        return has_role or self._chains.wants(jaxpr) or self.loads.wants(jaxpr)

    def call(
        self, compiled: _compat.Compiled, args: Sequence[Array], results: Sequence[Array]
    ) -> None:
        """Note a call of such a program."""
        role = self._roles.get(compiled.jaxpr)
        self.loads.see(compiled.jaxpr, args)
        if isinstance(role, Evaluation):
            self._chains.end()
            self._evaluate(role, place(), args, results)
            if fact := self._stale(compiled.jaxpr):
                for model in self._recorder.lineage.served_by(role.shapes)[-1:]:
                    for monitor in model.monitors[:1]:
                        life.note(monitor, model.next_step - 1, stale_closure=fact)
            return
        if role is not None and self._first is not None:
            self._first.drawn(role, args)
        self._chains.add(compiled, args, results)

    def flush(self, is_last: bool = False) -> None:
        """Write the evaluations since the last step."""
        self._chains.end()
        while self._batches:
            model, batches = self._batches.popitem()
            each = model.evaluations
            if not is_last and self._recorder.lineage.awaits_model(model.identity.shapes):
                # Untrained weights are then those of the next model, as its baseline.
                for member in each:
                    member.discard_untrained({x.split for x in batches if x.way == 0})
                batches = [x for x in batches if x.way != 0]
            for role, split, scores, is_own, _ in batches:
                for score, arrays in scores.items():
                    for member, x in zip(each, score.values(*arrays, len(each)), strict=False):
                        member.in_training_mode = role.dropouts
                        depth = 0 if score is role.loss else None
                        member.add(split, x, role.examples, depth=depth, is_own=is_own)
            for member in each:
                member.finish(model.next_step - 1, is_last)

    def finish(self) -> None:
        self.flush(is_last=True)
        self.loads.finish()

    def _stale(self, jaxpr: Any) -> dict[str, Any] | None:
        """The first call notes what the program has closed over, and later ones compare."""
        if jaxpr not in self._closures:
            self._closures[jaxpr] = Closure(jaxpr)
        return self._closures[jaxpr].stale()

    def _take(self, chain: Chain) -> bool:
        if (key := chain.key()) not in self._chained:
            self._chained = dict(list(self._chained.items())[-_MOST_CHAINS:])
            self._chained[key] = self._evaluation_in(chain.program())
        if (role := self._chained[key]) is not None:
            self._evaluate(role, chain.split, *chain.arrays())
        return role is not None and role.is_scored

    def _evaluate(
        self, role: Evaluation, split: Hashable, args: Sequence[Array], results: Sequence[Array]
    ) -> None:
        training = self._trainings[role.shapes]
        models = self._recorder.lineage.served_by(role.shapes)
        if not models or role.repeats_batch(args, training):
            return
        given = set(map(id, role.constants or args))
        model = next((x for x in models if id(x.latest()) in given), models[-1])
        is_own = not role.constants if model.latest() is None else id(model.latest()) in given
        self._recorder.settle()
        self.loads.evaluated(model)
        ends, batches = [*args, *results], self._batches[model]
        if len(model.evaluations) == 1 and (len(batches) < _MOST_READ or not len(batches) % 8):
            model.evaluations[0].evaluate_on(split, role.anatomy.inputs(args))
        scores = {x: x.arrays(ends) for x in (role.loss, role.accuracy) if x}
        last = batches[-1] if batches else None
        is_new = last is None or (last.role, last.split, last.is_own) != (role, split, is_own)
        found = Place(way=None if is_new or last is None else last.way)
        if is_new and len(each := model.evaluations) == 1 and len(each[0].weights) < _MOST_READ:
            heads = training.heads_among(role.constants or role.read(args))
            places = [training.course.place(x, model.next_step - 1) for x in heads]
            found = next((x for x in reversed(places) if x.way is not None), Place())
            # The models of a sweep share a course, whose latest weights are the last one's.
            found = Place(way=1.0) if id(model.latest()) in given else found
            # A comparison of before and after tests both on the same data.
            tests = (x for x in batches if each[0].is_new(x.split))
            if found.way != 0 or role.examples not in {x.role.examples for x in tests}:
                each[0].weights.append(found)
        batches.append(_Batch(role, split, scores, is_own, found.way))

    def _study(self, plan: Plan, track: Track) -> tuple[Training, Repeats]:
        anatomy = Anatomy.of(plan, site := track.gradients[0])
        training, repeats = Training(site, anatomy), Repeats(site, anatomy, track.runs)
        if self._first is None or (anatomy.entering and training.shapes not in self._trainings):
            self._first = self._first or repeats
            self._chains.look_for(training.shapes)
            self._route_anew()
        return training, repeats

    def _route_anew(self) -> None:
        self._roles.clear()
        self._chained.clear()
        _compat.route_anew()

    def _role_of(self, jaxpr: Any) -> Evaluation | Plan | None:
        """An evaluation, or the plan of a program that draws random numbers for the steps."""
        if (found := self._evaluation_in(jaxpr)) is not None:
            # One that gives only the model's outputs begins a chain.
            return found if found.is_scored else None
        is_open = self._first is not None and not self._first.is_over
        draws = is_open and any(x.primitive.name == DRAW for x in equations_in(jaxpr.eqns))
        return Plan(jaxpr.replace(), lambda _: False) if draws else None

    def _evaluation_in(self, jaxpr: Any) -> Evaluation | None:
        avals = [*jaxpr.in_avals, *map(jax.typeof, jaxpr.consts)]
        if not (models := [x for x in self._trainings.values() if x.weights_among(avals)]):
            return None
        # The script's jaxpr is the weak key of the result, so only a copy is kept.
        plan = Plan(jaxpr.replace(), lambda _: False)
        return next(filter(None, (Evaluation.of(plan, x) for x in models)), None)
