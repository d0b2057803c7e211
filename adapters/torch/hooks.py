"""Module hooks that stay out of pickles, copies and compiled graphs."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


class _Hidden:
    """Stands in as a hook dict's `__reduce_ex__`, so that a copy of the dict lacks our hooks."""

    def __init__(self, hooks: OrderedDict[int, Any]) -> None:
        self.hooks = hooks
        self.ids: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in self.hooks.items() if item[0] not in self.ids]
        return OrderedDict, (), None, None, iter(items)


class Hooks:
    """Hooks that are removed together."""

    def __init__(self) -> None:
        self._handles: list[tuple[RemovableHandle, list[Any]]] = []

    def __bool__(self) -> bool:
        return bool(self._handles)

    def before(self, module: nn.Module, call: Callable[[Any, Any], None]) -> None:
        """Call `call(args, kwargs)` before the module's forward."""

        def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                call(args, kwargs)

        if not isinstance(module, torch.jit.ScriptModule):
            handle = module.register_forward_pre_hook(hook, with_kwargs=True)
            self._hide(handle, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)

    def after(self, module: nn.Module, call: Callable[[Any], None]) -> None:
        """Call `call(output)` after the module's forward."""

        def hook(_: nn.Module, args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                call(output)

        if not isinstance(module, torch.jit.ScriptModule):
            self._hide(module.register_forward_hook(hook), module._forward_hooks)

    def add(self, handle: RemovableHandle) -> None:
        """Take charge of a tensor's or an optimizer's hook, which torch never copies."""
        self._handles.append((handle, []))

    def remove(self) -> None:
        for handle, dicts in self._handles:
            handle.remove()
            for hooks in dicts:
                hidden = vars(hooks)["__reduce_ex__"]
                hidden.ids.discard(handle.id)
                if not hidden.ids:
                    del vars(hooks)["__reduce_ex__"]
        self._handles.clear()

    def _hide(self, handle: RemovableHandle, *dicts: Any) -> None:
        for hooks in dicts:
            vars(hooks).setdefault("__reduce_ex__", _Hidden(hooks)).ids.add(handle.id)
        self._handles.append((handle, list(dicts)))
