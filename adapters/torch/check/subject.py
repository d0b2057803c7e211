"""A PyTorch model, batch and loss as the `Subject` of the checks."""

import collections
import contextlib
import copy
import math
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradvitals.adapters.torch import _compat, isolation
from gradvitals.adapters.torch.autograd import behind, leaves_of, operands_of
from gradvitals.adapters.torch.check.batch import Batch
from gradvitals.adapters.torch.check.modes import sets_mode
from gradvitals.adapters.torch.check.recorded import RecordedSubject, gradients_of
from gradvitals.adapters.torch.check.sandbox import Sandbox
from gradvitals.adapters.torch.check.surroundings import alone
from gradvitals.adapters.torch.check.trials import Reading, noise_like
from gradvitals.adapters.torch.guard.context import Guard
from gradvitals.adapters.torch.guard.rerun import is_small, why_no_rerun
from gradvitals.adapters.torch.hooks import Hooks
from gradvitals.adapters.torch.naming import named_modules, named_parameters, unwrap
from gradvitals.adapters.torch.patching import Patch
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.record.operations import Record, outputs_of
from gradvitals.adapters.torch.record.tape import Tape
from gradvitals.core.errors import warnings_ignored
from gradvitals.core.graph.links import Site
from gradvitals.core.graph.ops import Op
from gradvitals.core.origin import NonFiniteError, Origin
from gradvitals.tracking.checks.failures import as_user, is_ours
from gradvitals.tracking.checks.subject import (
    MODE_IS_ARGUMENT,
    Parameter,
    Pass,
    Trial,
    split_result,
)
from gradvitals.tracking.diagnosis.evidence import MissingData


class TorchSubject:
    """Calls `loss(model, batch)` once, on stand-ins for the model's tensors, and replays that.

    It calls it again only for a trial that a replay cannot make: one in eval mode or on other
    shapes, one that changes a value that the program reads, or one of a step that was not all seen.
    """

    optimizer_freezes = False

    def __init__(
        self, model: nn.Module, batch: Any, loss: Callable[..., Any], optimizer: Any = None
    ) -> None:
        self._model, self._wrapped = unwrap(model), model
        self._batch, self._loss = Batch(batch), loss
        if obstacle := why_no_rerun(self._model):
            raise ValueError(f"check cannot run this model: {obstacle} Check it before wrapping")
        if any(map(nn.parameter.is_lazy, self._model.parameters())):
            raise ValueError("the model has lazy parameters: run one batch through it first")
        self._optimizers = _as_optimizers(optimizer)
        self._modules, self._real = named_modules(self._model), named_parameters(self._model)
        self._devices = isolation.devices_of(self._model.modules())
        self.inputs = self._batch.inputs
        self._told_mode = self._own_gradient = self._draws_in_python = False
        self._recorded = recorded = self._record_first()
        self.modules, self.from_library = recorded.modules, recorded.from_library
        self.precision, self.parameters = recorded.precision, self._with_optimizers()

    def _record_first(self) -> RecordedSubject:
        with self._isolated(Trial()) as params:
            streams = isolation.random_state(())
            record, loss, stated = self._record(Trial(), params, Tape({}, as_user, all_reads=True))
            self._draws_in_python = str(isolation.random_state(())) != str(streams)
            hooked = record.tape and record.tape.has_hooks
            custom = any(map(_compat.custom_function, behind([loss.grad_fn])))
            self._own_gradient = bool(hooked or custom)
            graph = record.graph(loss)
            return RecordedSubject(
                record, loss.detach(), graph, self._modules, params, stated, True
            )

    def _with_optimizers(self) -> dict[str, Parameter]:
        groups = [pair for each in self._optimizers for pair in _rates(each)]
        optimized = {id(p) for group, rate in groups if rate != 0 for p in group["params"]}
        return {
            name: p._replace(optimized=id(self._real[name]) in optimized if groups else None)
            for name, p in self._recorded.parameters.items()
        }

    def run(self, trial: Trial) -> Pass:
        recorded = self._recorded
        if trial.mode == "eval" and all(map(self._follows_mode, recorded.reading.sites)):
            return Pass(math.nan)
        beyond_replay = (
            (trial.gradients and self._own_gradient)
            or (trial.seed and self._draws_in_python)
            or not trial.inputs.keys() <= recorded.inputs.keys()
        )
        if not beyond_replay:
            try:
                with _without_cudnn_rnns(self._model):
                    return recorded.run(trial)
            except Exception as error:
                if is_ours(error):
                    raise
        return self._call_again(trial)

    def _follows_mode(self, site: Site) -> bool:
        """Whether a site is none of a mode's, or is in one of torch's layers that heed it."""
        if site.kind not in ("dropout", "batch_statistics") or site.module is None:
            return True
        module = self._modules[site.module]
        is_layer = type(module).__module__.startswith("torch.nn.")
        return is_layer and getattr(module, "track_running_stats", True)

    def _call_again(self, trial: Trial) -> Pass:
        recorded, couplings, values = self._recorded, list[Tensor](), dict[Op, Tensor]()
        tape = Tape(recorded.reading.edits(trial, couplings), as_user)
        with self._isolated(trial) as params, contextlib.ExitStack() as restore:
            record, loss, stated = self._record(trial, params, tape, values)
            if trial.mode == "eval" and self._told_mode:
                raise MissingData(MODE_IS_ARGUMENT)
            lengths = {len(x) for x in self.inputs.values() if x.ndim}
            tape.drop_idle_calls(graph := record.graph(loss))
            reading = Reading(graph, tape, stated, lengths)
            values |= tape.inputs | values | {reading.graph.loss: loss}
            found, _ = reading.observe(trial, [(op, values[op]) for op in reading.wanted(trial)])
            found.couplings, found.sites = couplings, [*found.sites, *recorded.idle]
            found.names = {op: op.name for op in tape.inputs if op.kind == "data"}
            values.clear()
            if trial.gradients:
                for x in leaves_of(loss):
                    restore.callback(setattr, x, "grad", x.grad)
                    x.grad = None
                trainable = {n: params[n] for n, p in self.parameters.items() if p.trainable}
                found.gradients = gradients_of(loss, recorded.scale, trainable)
        return found

    def _record(
        self,
        trial: Trial,
        params: dict[str, nn.Parameter],
        tape: Tape,
        values: dict[Op, Tensor] | None = None,
    ) -> tuple[Record, Tensor, list[Op]]:
        """Call the loss. Returns its record, its value, and the other arrays that it returned."""
        seen = None if values is None else lambda _, tensors: values.update(tensors)
        record = Record({id(p): name for name, p in params.items()}, seen=seen, tape=tape)
        names = {id(_compat.call_identity(m)): name for name, m in self._modules.items()}
        thread = threading.get_ident()

        def enter(call: Call) -> None:
            if threading.get_ident() == thread and not _compat.in_backward():
                name = names.get(id(_compat.call_identity(call.module)))
                self._told_mode |= (
                    name is not None and not record.depth and sets_mode(call.args, call.kwargs)
                )
                record.enter(name, call)

        batch, tensors = self._batch.replacing(trial.inputs)
        for name, x in tensors.items():
            record.add_input(x, "data", name)
        record.has_batch = len(tensors) == len(self.inputs)
        with Hooks() as hooks, contextlib.closing(record):
            # The loss function may begin by switching back.
            for module in self._wrapped.eval().modules() if trial.mode != "given" else ():
                hooks.add(Patch(module, "train", lambda _, *a, module=module, **k: module))
            hooks.follow(None, enter, record.leave)
            record.activate(True)
            returned = as_user(self._loss, self._wrapped, batch)
            loss, rest = split_result(returned)
        stated = [op for x in outputs_of(rest) if (op := record.known(x)) and op.shape]
        return record, loss, stated

    def _own_loss(self) -> Tensor:
        returned = as_user(self._loss, self._wrapped, self._batch.replacing({})[0])
        loss: Tensor = split_result(returned)[0]
        return loss

    def origin(self) -> Origin | None:
        try:
            with self._isolated(Trial()) as params, Guard(self._model, operations=True):
                loss = self._own_loss()
                if loss.requires_grad:
                    as_user(loss.backward, inputs=[p for p in params.values() if p.requires_grad])
        except NonFiniteError as error:
            return error.origin
        return None

    def fit(self) -> Generator[float, None, None]:
        def closure() -> Tensor:
            for p in trained:
                p.grad = None
            loss = self._own_loss()
            as_user(loss.backward, inputs=trained)
            return loss

        with self._isolated(Trial(), copies=True) as params:
            trained = [p for p in params.values() if p.requires_grad]
            optimizers = [self._copy_optimizer(each, params) for each in self._optimizers]
            optimizers = optimizers or [
                torch.optim.Adam(trained, 3e-3 if is_small(self._model) else 1e-4)
            ]
            while True:
                yield float(closure().detach())
                for each in optimizers:
                    as_user(each.step, *[closure] * isinstance(each, torch.optim.LBFGS))

    def _copy_optimizer(self, optimizer: Optimizer, params: dict[str, nn.Parameter]) -> Any:
        memo: dict[int, Any] = {id(self._real[name]): p for name, p in params.items()}
        memo[id(optimizer.state)] = collections.defaultdict(dict)
        copied = copy.deepcopy(optimizer, memo)
        for group, rate in _rates(copied):
            group["lr"] = rate
        return copied

    @contextlib.contextmanager
    def _isolated(self, trial: Trial, copies: bool = False) -> Iterator[dict[str, nn.Parameter]]:
        """Give the model new parameters, in its own ones' memory unless they are `copies`."""

        def stand_in(name: str, p: Tensor) -> nn.Parameter:
            x = p.data + 0.05 * noise_like(p, name) if name in trial.shaken else p.data
            return nn.Parameter(x.clone() if copies or x.is_inference() else x, p.requires_grad)

        def convert(x: Tensor) -> Tensor:
            if id(x) in given:
                return given[id(x)]
            copied = x.detach().clone()
            # `Parameter(...).to(device)` is no parameter, and no leaf either.
            sources = operands_of(x.grad_fn)
            is_stray = all(id(getattr(n, "variable", self)) not in known for n in sources)
            return nn.Parameter(copied) if x.requires_grad and is_stray else copied

        with contextlib.ExitStack() as restore, contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(Sandbox(restore))
            params = {name: stand_in(name, p) for name, p in self._real.items()}
            given = {id(self._real[name]): p for name, p in params.items()}
            known, state = {*given, id(self)}, isolation.model_state(self._wrapped)
            stack.enter_context(isolation.isolated(state, isolation.keeping_ties(convert)))
            stack.enter_context(alone(self._wrapped))
            stack.enter_context(_without_cudnn_rnns(self._model))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(warnings_ignored())
            if _compat.compiler_is_loaded():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for _ in range(trial.seed):
                isolation.advance_random_state(self._devices)
            yield params


@contextlib.contextmanager
def _without_cudnn_rnns(model: nn.Module) -> Iterator[None]:
    """They refuse a backward pass in eval mode, and their dropout's state cannot be restored."""
    cudnn, enabled = torch.backends.cudnn, torch.backends.cudnn.enabled
    cudnn.enabled = enabled and not any(isinstance(m, nn.RNNBase) for m in model.modules())
    try:
        yield
    finally:
        cudnn.enabled = enabled


def _rates(optimizer: Optimizer) -> list[tuple[dict[str, Any], Any]]:
    """Each group with its rate after a warm-up, which begins at zero."""
    groups = optimizer.param_groups
    rates = [group.get("initial_lr", group.get("lr")) for group in groups]
    # One that is written by hand leaves only the rate that the optimizer was made with.
    rates = rates if any(rates) else [optimizer.defaults.get("lr")] * len(groups)
    return list(zip(groups, rates, strict=True))


def _as_optimizers(given: Any) -> list[Optimizer]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for each in listed:
        if not isinstance(each, Optimizer):
            raise TypeError(f"the optimizer is a {type(each).__name__}: pass a torch optimizer")
    # Accelerate wraps them.
    return [getattr(each, "optimizer", each) for each in listed]
