"""Take optimizer steps on a copy of a torch model, for a comparison."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from gradvitals.adapters.torch import isolation
from gradvitals.adapters.torch.trace.checkpoints import from_numpy, to_numpy
from gradvitals.adapters.torch.trace.runner import as_tensors, backward, snapshot
from gradvitals.adapters.torch.trace.weights import (
    assign,
    saved_state,
    split_attention,
    tied_names,
    weights_of,
)
from gradvitals.comparison.steps.trainer import Arrays
from gradvitals.core.backend import Array
from gradvitals.core.errors import warnings_ignored


def _copy(x: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(x) if isinstance(x, nn.Parameter) else x.detach().clone()


class TorchTrainer:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Any],
        optimizer: Any,
        scheduler: Any = None,
        clip: float | Callable[[nn.Module], Any] | None = None,
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"the torch model's optimizer is a {type(optimizer).__name__}: pass the "
                "torch.optim.Optimizer that holds its parameters"
            )
        held = {p for group in optimizer.param_groups for p in group["params"]}
        if not held <= set(model.parameters()):
            raise ValueError("the optimizer holds parameters of another model: pass this one's own")
        self._model, self._loss, self._clip = model, loss, clip
        self._given = optimizer, scheduler
        # LambdaLR's rate depends on the step alone. The others build on the step before.
        self._leaps = type(scheduler) is torch.optim.lr_scheduler.LambdaLR
        self.horizon = 1_000_000 if self._leaps or scheduler is None else 100_000
        # A deep copy of the model would lose its compiled code, or share it with the original.
        own = isolation.keeping_ties(_copy)
        self._state = snapshot(model, own)
        self._copies = {id(p): own(p) for p in model.parameters()}
        tensors = saved_state(model)
        tied = tied_names(tensors)
        self._tensors = {n: own(x) for n, x in tensors.items() if x.requires_grad and n not in tied}
        weights = weights_of(model)
        self.weights = dataclasses.replace(weights, parameters=dict(weights.parameters))
        self.trainable = list(split_attention(self._tensors, model))
        self.restart()

    @contextlib.contextmanager
    def _holding(self, values: Arrays) -> Iterator[nn.Module]:
        """The model, on copies of its state that last from one step to the next."""
        with isolation.isolated(self._state, lambda x: x):
            yield assign(self._model, values)
            self._state = isolation.model_state(self._model)

    def restart(self) -> None:
        self._optimizer, self._scheduler = copy.deepcopy(self._given, dict(self._copies))

    def gradients(self, values: Arrays, batch: Any) -> tuple[float, dict[str, Array]]:
        with self._holding(values) as model, torch.enable_grad():
            model.zero_grad()
            loss = backward(self._loss(model, as_tensors(batch, model)))
        found = {name: to_numpy(x.grad) for name, x in self._tensors.items() if x.grad is not None}
        return loss, split_attention(found, model)

    def update(self, values: Arrays, gradients: Arrays) -> dict[str, Array]:
        with self._holding(values) as model, torch.no_grad():
            for name, x in self._tensors.items():
                x.grad = torch.zeros_like(x)
                parts = split_attention({name: x.grad}, model)
                for part in parts.keys() & gradients.keys():
                    parts[part].copy_(from_numpy(gradients[part], x))
                if parts.keys().isdisjoint(gradients):
                    x.grad = None
            if callable(self._clip):
                self._clip(model)
            elif self._clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), self._clip)
            self._optimizer.step()
        self._advance(1)
        return split_attention({name: to_numpy(x) for name, x in self._tensors.items()}, model)

    def _advance(self, steps: int) -> None:
        if self._leaps and steps:
            self._scheduler.last_epoch, steps = self._scheduler.last_epoch + steps - 1, 1
        # A copied scheduler warns that it does not recognise its copied optimizer's `step`.
        with warnings_ignored(UserWarning):
            for _ in range(0 if self._scheduler is None else steps):
                self._scheduler.step()

    def rates(self, steps: Sequence[int]) -> Iterator[Array]:
        self.restart()
        groups = self._optimizer.param_groups
        group_of = {p: i for i, group in enumerate(groups) for p in group["params"]}
        columns = [
            group_of.get(x, len(groups))
            for name, x in self._tensors.items()
            for _ in split_attention({name: x}, self._model)
        ]
        for before, step in zip([0, *steps], steps, strict=False):
            try:
                self._advance(step - before)
            except (ValueError, IndexError, AssertionError, ArithmeticError):
                # As OneCycleLR does, a schedule may refuse a step past its last.
                return
            yield np.array([*(float(group.get("lr") or 0) for group in groups), 0])[columns]
