"""Find other models of a watched one's class: its best checkpoint, its average, or a new one."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gradvitals.adapters.torch.hooks import Hooks
from gradvitals.adapters.torch.naming import named_modules, named_parameters, unwrap
from gradvitals.adapters.torch.record.calls import Call
from gradvitals.adapters.torch.watch.models import Models, prefixed


class Copies:
    """A copy is found when it loads weights, or else at its first call.

    Args:
        follow: Places hooks on the modules of one, which have the watched model's names.
    """

    def __init__(
        self, safely: Callable[..., Any], follow: Callable[[Hooks, Mapping[str, nn.Module]], None]
    ) -> None:
        self._safely, self._follow = safely, follow
        self._classes, self.hooks = Hooks(), Hooks()
        self._prefixes: dict[type, str] = {}
        self._trained: dict[str, tuple[int, ...]] = {}
        self._met = weakref.WeakValueDictionary[int, nn.Module]()
        self._streak, self._last_step = 0, -2
        self.found = weakref.WeakSet[nn.Module]()

    def learn(
        self, models: Models, trained: dict[str, tuple[int, ...]], network: str | None
    ) -> None:
        """Take the watched models, the shapes of the weights that they train, and `network_of`."""
        modules = models.named(named_modules)
        own = {name: m for name, m in modules.items() if name == network} | dict(models.members)
        self._prefixes = {type(unwrap(model)): prefix for prefix, model in own.items()}
        self._trained = trained
        # A wrapper may hold the network's average too.
        parts = (m for name, m in modules.items() if name in own or not self._is_alike(m))
        self._met.update({id(module): module for module in parts})
        self._classes.remove()
        for kind in self._prefixes:
            self._classes.follow(kind, self._safely(self._called))

    def weights_of(self, module: nn.Module) -> dict[str, nn.Parameter]:
        """Those that the watched model trains, under its names for them."""
        if (prefix := self._prefixes.get(type(module := unwrap(module)))) is None:
            return {}
        named = ((prefixed(prefix, name), p) for name, p in named_parameters(module).items())
        return {name: p for name, p in named if self._trained.get(name) == p.shape}

    def add(self, module: nn.Module) -> None:
        """Follow it, if it has the class of a watched model."""
        prefix = self._prefixes.get(type(module := unwrap(module)))
        if prefix is not None and id(module) not in self._met:
            self.found.add(module)
            modules = named_modules(module).items()
            self._met.update({id(m): m for _, m in modules})
            self._follow(self.hooks, {prefixed(prefix, name): m for name, m in modules})

    def makes_targets(self, step: int) -> bool:
        """Note a copy's call. One that is called on every step is a teacher or a target network."""
        gap, self._last_step = step - self._last_step, step
        self._streak = self._streak + gap if gap <= 1 else 0
        if self._streak > 1:
            self.hooks.remove()
        return self._streak > 1

    def holding(self, part: nn.Module) -> nn.Module:
        """The copy that a module belongs to."""
        return next((copy for copy in self.found if part in copy.modules()), part)

    def remove(self) -> None:
        self._classes.remove()
        self.hooks.remove()

    def _called(self, call: Call) -> None:
        if id(module := call.module) not in self._met:
            if self._is_alike(module):
                self.add(module)
            self._met[id(module)] = module

    def _is_alike(self, module: nn.Module) -> bool:
        return self.weights_of(module).keys() == self._trained.keys()
