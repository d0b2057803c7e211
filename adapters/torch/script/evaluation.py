"""Find the calls with which a script evaluates its model.

Such a call is not looked into. What the script then does with its output is recorded, and compared
with what it did in training.
"""

import collections
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import _compat
from gradvitals.adapters.torch.hooks import Hooks
from gradvitals.adapters.torch.layers import active_layers, unset_statistics
from gradvitals.adapters.torch.naming import named_modules, named_parameters, unwrap
from gradvitals.adapters.torch.record import lines
from gradvitals.adapters.torch.record.calls import Call, Listener
from gradvitals.adapters.torch.script.copies import Copies
from gradvitals.adapters.torch.script.scoring import Scoring
from gradvitals.adapters.torch.script.weights import Weights
from gradvitals.adapters.torch.tensors import tensors
from gradvitals.adapters.torch.watch.models import prefixed
from gradvitals.adapters.torch.watch.watcher import Watcher
from gradvitals.core.graph.forms import Losses
from gradvitals.core.graph.layers import entry_of, modules_around, network_of
from gradvitals.core.graph.losses import loss_calls
from gradvitals.core.graph.ops import Graph, Op, applies_weights
from gradvitals.tracking.life.evaluation import Evaluations
from gradvitals.tracking.variables import place

_MOST_CALLS = 8
"""How many one batch may take to come to its loss."""
_PATIENCE = 256
"""A line whose calls have led to no loss this often is acting or generating, and is left alone."""


@dataclasses.dataclass
class _Batch:
    record: Scoring
    site: Hashable
    split: Hashable
    of_copy: bool
    wrong_mode: list[str]
    """The layers that are in training mode, and would act otherwise in eval mode."""
    examples: int = 1
    calls: int = 0


class Evaluator:
    """Follows the calls of a watched model that are no part of its training.

    Args:
        trained: Is given each of the other calls, when it has returned.
    """

    def __init__(self, watcher: Watcher, trained: Callable[[Call], None]) -> None:
        self._watcher, self._safely = watcher, watcher.recorder.failsafe.hook
        self._trained, self._evaluations = self._safely(trained), Evaluations(watcher)
        self._entries, self._others = Hooks(), Hooks()
        self._copies = Copies(self._safely, self._follow)
        self._names: list[str] = []
        """The modules that the script calls in training."""
        self._inner: str | None = None
        """The network inside them, which an evaluation may call without its wrapper."""
        self._training: Call | None = None
        self._followed = weakref.WeakValueDictionary[int, nn.Module]()
        self._has_own = self._has_loaded = False
        """Whether the model itself has been evaluated since the last step, and any has loaded."""
        self.weights = Weights(watcher, self._copies)
        self._baselines: dict[int, bool] = {}
        """`_is_baseline`, for the modules that have been called since the last step or load."""
        self._inspected: set[int] = set()
        """Those of them whose running statistics have been read, which waits for the device."""
        self._known: dict[str, Losses] = {}
        """What training does to the output of each module that is followed."""
        self._is_cross_entropy, self._thread = False, threading.get_ident()
        self._accumulates, self._last_pass = False, -1
        self._batch: _Batch | None = None
        self._call: Call | None = None
        self._misses: dict[Hashable, float] = collections.defaultdict(float)

    def learn(self, graph: Graph) -> None:
        """Take a training step's graph: which modules the script calls, and what its loss is."""
        called = dict.fromkeys(entry_of(op) for op in graph.live if applies_weights(op))
        self._names = [name for name in called if name is not None]
        network = network_of(graph)
        self._inner = None if network in self._names else network
        self._known = dict.fromkeys(self._names, _losses(graph, self._names))
        self._known |= {name: _losses(graph, [name]) for name in filter(None, [self._inner])}
        calls = [(call["function"], call["reduction"]) for call in loss_calls(graph)]
        self._is_cross_entropy = calls == [("cross_entropy", "mean")]
        trained = {op.name: op.shape for op in graph.live if op.kind == "weight" and op.name}
        models, self._thread = self._watcher.recorder.models, threading.get_ident()
        self._entries.remove()
        self._follow(self._entries, models.named(named_modules))
        self._copies.learn(models, trained, network)
        self.weights.learn(trained)

    def loaded(self, module: nn.Module) -> list[str]:
        """A model has loaded weights. Returns those of them that the watched one trains."""
        self._has_loaded, self._baselines, self._inspected = True, {}, set()
        self.weights.loaded()
        self._copies.add(module)
        trained = set(map(id, self._copies.weights_of(module).values()))
        return [name for name, p in named_parameters(unwrap(module)).items() if id(p) in trained]

    def finish(self, step: int, loss: Tensor | None = None) -> None:
        """Store the evaluation that came after a step, if any did. `loss` is the next one's."""
        if self._batch is not None and loss is not None and self._batch.record.known(loss):
            self._batch.record.scores.clear()
        self._end_batch()
        if loss is None:
            self.weights.finish(step)
        else:
            self._accumulates |= self._last_pass == self._watcher.step
            self._last_pass, self._has_own, self._has_loaded = self._watcher.step, False, False
            self._baselines, self._inspected = {}, set()
            self.weights.goes_on(step if self._evaluations else None)
        if self._evaluations:
            self._evaluations.finish(step, is_last=loss is None)

    def stand_back(self) -> None:
        """Take the mode off, as a model is about to be traced or exported."""
        if self._batch is not None and threading.get_ident() == self._thread:
            self._batch.record.close()

    def remove(self) -> None:
        self._end_batch()
        self._entries.remove()
        self._copies.remove()

    def _follow(self, hooks: Hooks, modules: Mapping[str, nn.Module]) -> None:
        for name in filter(modules.__contains__, self._known):
            enter = functools.partial(self._enter, name, hooks is not self._entries)
            hooks.follow(modules[name], self._safely(enter), self._leave)
            self._followed[id(modules[name])] = modules[name]

    def _enter(self, name: str, of_copy: bool, call: Call) -> None:
        loop, is_first = self._watcher.loop, name == self._names[0]
        if self._call is not None or threading.get_ident() != self._thread or loop.updating:
            return
        if (is_inner := name == self._inner) and self._training is not None:
            return
        if torch.is_grad_enabled() and (call.module.training or loop.passes.in_eval_mode):
            self._training = self._training or call
            self._end_batch()
            if of_copy:
                # It is a model of its own, as that of the next fold.
                self._copies.hooks.remove()
                if not self._has_own:
                    self._evaluations.discard()
            elif is_first and loop.sampler.due and not _compat.in_functorch_transform():
                self._evaluations.train_on(tensors((call.args, call.kwargs)))
            return
        frame, inputs = next(lines.user_frames(), None), tensors((call.args, call.kwargs))
        site, batch = frame and (frame.f_code, frame.f_lineno), self._batch
        # With a gradient for its input, the call is an attack or a saliency map.
        attacks = (is_first or is_inner) and any(x.requires_grad for x in inputs)
        skipped = attacks or _is_transformed()
        if of_copy and self._copies.makes_targets(self._watcher.step):
            self.weights.keep_targets()
            skipped = True
        elif of_copy:
            skipped = skipped or self._is_baseline(call.module)
        elif not skipped:
            self._has_own = True
            self._evaluations.weights += filter(None, [self.weights.of_own()])
        skipped = skipped or self._misses[site] > _PATIENCE
        is_over = batch and (
            batch.record.scores or batch.record.closed or batch.calls >= _MOST_CALLS
        )
        if skipped or is_over:
            self._end_batch()
        if skipped:
            return
        batch = self._batch = self._batch or self._begin_batch(site, of_copy, name, call.module)
        batch.calls, self._call = batch.calls + 1, call
        if is_first or is_inner:
            batch.examples = next((len(x) for x in inputs if x.ndim and not x.is_nested), 0) or 1
        if is_first:
            self._evaluations.evaluate_on(batch.split, inputs)
        # The model runs without the mode, and without listeners on its parts.
        self._others.remove()
        batch.record.enter(name, call, whole=True)

    def _is_baseline(self, module: nn.Module) -> bool:
        """Whether a copy that is evaluated beside the model is an untrained one, or another's."""
        if id(module) not in self._baselines:
            place = self.weights.of(self._copies.holding(module), is_called=True)
            self._baselines[id(module)] = self._has_own and not (place.way or self._has_loaded)
            self._evaluations.weights += [] if self._baselines[id(module)] else [place]
        return self._baselines[id(module)]

    def _begin_batch(self, site: Hashable, of_copy: bool, name: str, module: nn.Module) -> _Batch:
        parts = named_modules(module) if module.training else {}
        active = [prefixed(name, n) for n in active_layers(parts)]
        if of_copy and not module.training and id(module) not in self._inspected:
            self._inspected.add(id(module))
            if unset := set(unset_statistics(module)):
                own = self._watcher.recorder.models.named(named_modules).get(name, module)
                unset -= set(unset_statistics(own))
                self._evaluations.unset = sorted(prefixed(name, n) for n in unset)
        known = self._known[name]
        classifies = self._is_cross_entropy and len(known) == 1
        record = Scoring(self._safely, known, classifies, self._accumulates)
        record.activate(True)
        return _Batch(record, site, place(), of_copy, active)

    def _leave(self, call: Call) -> None:
        if call is self._training:
            self._training = None
        if call is self._call and self._batch is not None:
            self._call = None
            self._batch.record.leave(call)
            listener = Listener(self._safely(self._other_called), traced=self.stand_back)
            self._others.add(listener.attach(None))
        elif call.returned and call.module.training and torch.is_grad_enabled():
            self._trained(call)

    def _other_called(self, call: Call) -> None:
        """Another model must not run under the mode, which turns off torch's fused layers."""
        is_model = call.compiled or next(call.module.parameters(), None) is not None
        if (
            is_model
            and id(call.module) not in self._followed
            and threading.get_ident() == self._thread
        ):
            self._end_batch()

    def _end_batch(self) -> None:
        batch, self._batch, self._call = self._batch, None, None
        if batch is None:
            return
        batch.record.close()
        self._others.remove()
        self._misses[batch.site] += -math.inf if batch.record.scores else batch.calls
        for mean, line, depth, terms in batch.record.scores:
            weight, is_own = terms or batch.examples, not batch.of_copy
            self._evaluations.add(batch.split, mean, weight, line=line, depth=depth, is_own=is_own)
            self._evaluations.in_training_mode = batch.wrong_mode


def _losses(graph: Graph, modules: Collection[str]) -> Losses:
    def is_output(op: Op) -> bool:
        return op.is_activation and any(name in modules for name in modules_around(op))

    return Losses(graph.live, graph.loss, is_output)


def _is_transformed() -> bool:
    """Whether the caller is being compiled, vectorised or differentiated."""
    compiled = _compat.active_compiler()() is not None
    return compiled or _compat.in_functorch_transform() or _compat.in_backward()
