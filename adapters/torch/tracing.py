"""Run a torch model for a trace, on copies of its state, so that the model stays as it was."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from gradvitals.adapters.torch import layers
from gradvitals.adapters.torch.checkpoints import from_numpy, to_numpy
from gradvitals.adapters.torch.naming import named_modules, unwrap
from gradvitals.core.backend import Array
from gradvitals.tracking.comparison.recorder import Probe, Recorder
from gradvitals.tracking.comparison.trace import Call, Side, Trace

Visit = Callable[[str, Tensor], Tensor]


def _mapped(visit: Visit, node: Any, key: str = "") -> Any:
    """`node` with its tensors replaced. A container in which none changed is the same object."""
    if isinstance(node, Tensor):
        return visit(key or "0", node)
    fields = dataclasses.is_dataclass(node) and not isinstance(node, type | Mapping)
    old: dict[Any, Any]
    if fields:
        old = {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
    elif isinstance(node, MutableMapping):
        old = dict(node.items())
    elif isinstance(node, list | tuple):
        old = dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    else:
        return node
    new = {k: _mapped(visit, x, f"{key}.{k}" if key else str(k)) for k, x in old.items()}
    changed = {k: x for k, x in new.items() if x is not old[k]}
    if not changed:
        return node
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(list(new.values()))
    rebuilt: Any = copy.copy(node)
    for k, x in changed.items():
        if fields:
            object.__setattr__(rebuilt, k, x)
        else:
            rebuilt[k] = x
    return rebuilt


class _Tap(torch.autograd.Function):
    """A copy that reports its value and gradient. A hook on a view is lost to in-place writes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probe: Probe) -> Tensor:
        ctx.probe = probe
        new = probe.value(to_numpy(x))
        return x.clone() if new is None else from_numpy(new, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        new = ctx.probe.gradient(to_numpy(grad))
        return grad if new is None else from_numpy(new, grad), None


class _Hooks:
    def __init__(self, recorder: Recorder, dtype: torch.dtype | None) -> None:
        self.recorder, self.dtype = recorder, dtype
        self._open: list[tuple[Call, list[tuple[Tensor, Tensor, int]]]] = []

    def _visitor(self, call: Call, side: Side, module: nn.Module) -> Callable[..., Tensor]:
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def visit(key: str, x: Tensor, replace: bool = True) -> Tensor:
            # Attention is often given one tensor three times, and checks that it is one.
            if id(x) not in seen:
                probe = Probe(self.recorder, call, side, key, layers.channel_axis(module, x.ndim))
                seen[id(x)] = x, self._tapped(x, probe, replace)
            return seen[id(x)][1] if replace else x

        return visit

    def _tapped(self, x: Tensor, probe: Probe, replace: bool) -> Tensor:
        if self.dtype is not None and x.is_floating_point():
            x = x.to(self.dtype)
        replace = replace and x.layout is torch.strided and not x.is_nested
        if replace and x.requires_grad and torch.is_grad_enabled():
            probe.differentiable = True
            tapped: Tensor = _Tap.apply(x, probe)
            return tapped
        new = probe.value(to_numpy(x))
        return from_numpy(new, x) if replace and new is not None else x

    def before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        call, copies = self.recorder.enter(name), []
        self._open.append((call, copies))
        visit = self._visitor(call, "input", module)

        def argument(key: Any, node: Any) -> Any:
            # The module may add to a list or dict that its caller keeps, so those stay themselves.
            replace = isinstance(node, Tensor | tuple)
            new = _mapped(functools.partial(visit, replace=replace), node, str(key))
            if isinstance(node, Tensor) and new is not node:
                copies.append((node, new, new._version))
            return new

        args = tuple(argument(i, node) for i, node in enumerate(args))
        return args, {key: argument(key, node) for key, node in kwargs.items()}

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        call, copies = self._open.pop()
        new = _mapped(self._visitor(call, "output", module), output)
        self.recorder.leave(call)
        for original, given, version in copies:
            # The caller of an in-place module may go on with the tensor that it passed.
            if given._version != version and not (original.is_leaf and original.requires_grad):
                original.copy_(new if output is given else given)
        return new


def _copied(node: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """An argument that the model is free to change, as it does a cache."""
    if hasattr(node, "__dict__") and not callable(node) and not isinstance(node, Tensor | Mapping):
        with contextlib.suppress(RuntimeError, TypeError):
            node = copy.deepcopy(node)
    return _mapped(lambda _, x: convert(x), node)


def _state(attributes: dict[str, Any], convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """A module's attributes, with tensors converted and its containers its own."""
    return {
        key: _mapped(
            lambda _, x: convert(x), copy.copy(x) if isinstance(x, dict | list | set) else x
        )
        for key, x in attributes.items()
    }


def _once(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A conversion under which tied tensors stay tied."""
    done: dict[int, Tensor] = {}

    def converted(x: Tensor) -> Tensor:
        if id(x) not in done:
            done[id(x)] = convert(x)
        return done[id(x)]

    return converted


def _like(x: Tensor, values: Tensor, requires_grad: bool) -> Tensor:
    if isinstance(x, nn.Parameter):
        return nn.Parameter(values, requires_grad and (x.is_floating_point() or x.is_complex()))
    return values


class TorchSubject:
    def __init__(
        self, model: nn.Module, args: Any, kwargs: Any, loss: Callable[[Any], Any] | None
    ) -> None:
        self.model, self.loss = unwrap(model), loss
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            raise TypeError("TorchScript modules take no hooks: trace the model before scripting")
        weights = layers.weights_of(self.model)
        self.weights = dataclasses.replace(weights, parameters=dict(weights.parameters))
        # A model that was frozen whole for inference still has gradients to compare.
        thaw = not any(p.requires_grad for p in self.model.parameters())
        with torch.inference_mode(False):
            keep = _once(lambda x: _like(x, x.detach().clone(), thaw or x.requires_grad))
            self.states = [(m, _state(vars(m), keep)) for m in self.model.modules()]
            self.args = [_copied(node, keep) for node in args]
            self.kwargs = {key: _copied(node, keep) for key, node in kwargs.items()}
        self.devices = sorted(
            {x.device for x in layers.stored(model).values() if not x.is_cpu}, key=str
        )
        self.random = self._random_state()
        self.output_dtypes: dict[str, torch.dtype] = {}

    def _random_state(self) -> list[Tensor]:
        others = (torch.get_device_module(d).get_rng_state(d) for d in self.devices)
        return [torch.get_rng_state(), *others]

    def _set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self.devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def _as_traced(self, convert: Callable[[Tensor], Tensor], reseed: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.callback(self._set_random_state, self._random_state())
            self._set_random_state(self.random)
            for device in [torch.device("cpu"), *self.devices] if reseed else []:
                torch.rand(7, device=device)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module, state in self.states:
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", _state(state, convert))
            stack.enter_context(torch.set_grad_enabled(self.loss is not None))
            yield

    def run(self, recorder: Recorder, *, dtype: str | None = None, reseed: bool = False) -> Trace:
        other = None if dtype is None else getattr(torch, dtype)

        @_once
        def convert(x: Tensor) -> Tensor:
            floating = x.is_floating_point()
            values = x.detach().to(other if other and floating else x.dtype, copy=True)
            if recorder.bits and floating and isinstance(x, nn.Parameter):
                values = from_numpy(recorder.rounded(to_numpy(x)), x)
            return _like(x, values, x.requires_grad)

        with self._as_traced(convert, reseed):
            args = [_copied(node, convert) for node in self.args]
            kwargs = {key: _copied(node, convert) for key, node in self.kwargs.items()}
            if self.loss and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
                args[0].requires_grad_()
            hooks = _Hooks(recorder, other)
            with contextlib.ExitStack() as stack:
                for name, module in named_modules(self.model).items():
                    before = functools.partial(hooks.before, name)
                    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(hooks.after))
                output = self.model(*args, **kwargs)
            loss, gradients = (None, {}) if reseed else self._backward(output)
        weights = vars(self.weights)
        return Trace(
            **weights, framework="torch", calls=recorder.calls, loss=loss, gradients=gradients
        )

    def _backward(self, output: Any) -> tuple[float | None, dict[str, Array]]:
        if self.loss is None:
            return None, {}
        # The loss holds targets of its own, which stay in the first run's dtype.
        output = _mapped(lambda key, x: x.to(self.output_dtypes.setdefault(key, x.dtype)), output)
        loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
            raise ValueError(f"loss returned {found}: return a scalar tensor, such as a mean")
        if loss.requires_grad:
            loss.backward()
        tensors = layers.stored(self.model)
        first = {id(x): name for name, x in reversed(tensors.items())}
        gradients = {
            name: to_numpy(torch.zeros_like(x) if x.grad is None else x.grad)
            for name, x in tensors.items()
            if x.requires_grad and first[id(x)] == name
        }
        return float(loss.detach()), layers.unfused(gradients, self.model)
