"""`check`, which loads the adapter of the model's framework when it is called."""

import sys
from collections.abc import Callable
from typing import Any

from gradvitals.core.backend import loaded_class
from gradvitals.tracking.checks.experiment import Options
from gradvitals.tracking.checks.runner import run_checks
from gradvitals.tracking.checks.subject import Subject
from gradvitals.tracking.diagnosis.verdict import Diagnosis
from gradvitals.tracking.display.terminal import console


def check(
    model: Any,
    batch: Any,
    loss: Callable[[Any, Any], Any],
    optimizer: Any = None,
    *,
    grad: Callable[[Any, Any], Any] | None = None,
    causal: bool | None = None,
    batch_axis: int | None = None,
    pad_id: int | None = None,
    accumulation: int = 1,
    pretrained: bool | None = None,
    overfit: bool | int = False,
    show: bool = True,
) -> Diagnosis:
    """Look for silent wiring mistakes, by experiments on one batch before the first step.

    It finds a missing causal mask, misaligned labels, mixed examples, counted padding, a broadcast
    loss, the wrong mode and more. The result is a list of `Finding`, as from `diagnose`. The model,
    its gradients, the optimizer and the random streams stay as they were.

    Args:
        model: A torch module. In JAX, whatever the loss takes: a tree of parameters, or an nnx or
            Equinox module. With `grad`, a tree of arrays of any Array API library.
        batch: A tree of arrays with several examples, padded if your batches are.
        loss: `loss(model, batch)` gives the scalar loss, or `(loss, predictions)`. The predictions
            default to the model's output.
        optimizer: A torch optimizer or a list of them; an optax transformation, an nnx
            optimizer or a `TrainState`.
        grad: Your own `grad(params, batch)`, which gives a tree like the parameters. It is tested
            against finite differences of the loss.
        causal: Whether no position may see a later one. By default that is expected where the
            targets are the next values of the input.
        batch_axis: 1 if the inputs have their positions first. By default it is inferred.
        pad_id: The padding token. By default it is inferred from masks, lengths or repeats.
        accumulation: How many micro-batches you accumulate. Above 1, a mismatch is a warning.
        pretrained: Whether the weights are trained already. By default it is inferred.
        overfit: Also train a copy on the batch, for 200 steps or for this many.
        show: Whether to print the result.

    >>> import torch
    >>> model, batch = torch.nn.Linear(3, 1), (torch.randn(8, 3), torch.randn(8))
    >>> def loss(model, batch):
    ...     return ((model(batch[0]) - batch[1]) ** 2).mean()
    >>> [finding.kind for finding in check(model, batch, loss, show=False).problems]
    ['loss_broadcast']
    """
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}: pass a function loss(model, batch)")
    if batch_axis not in (None, 0, 1):
        raise ValueError(f"batch_axis is {batch_axis!r}: pass 0 or 1")
    if not isinstance(overfit, int) or overfit < 0:
        raise ValueError(f"overfit is {overfit!r}: pass True, or a number of steps")
    options = Options(causal, batch_axis, pad_id, accumulation, pretrained)
    found = run_checks(
        lambda: _subject_of(model, batch, loss, optimizer, grad), options, overfit=overfit
    )
    if show:
        console().print(found)
    return found


def _subject_of(
    model: Any, batch: Any, loss: Callable[[Any, Any], Any], optimizer: Any, grad: Any = None
) -> Subject:
    is_module = isinstance(model, loaded_class("torch.nn", "Module"))
    if grad is not None:
        from gradvitals.adapters.arrays import ArraySubject

        if is_module or optimizer is not None or not callable(grad):
            raise TypeError(
                "grad is a function grad(params, batch) of a tree of arrays: "
                "pass it without a torch module or an optimizer"
            )
        return ArraySubject(model, batch, loss, grad)
    if is_module:
        from gradvitals.adapters.torch.check.subject import TorchSubject

        return TorchSubject(model, batch, loss, optimizer)
    if sys.modules.get("jax"):
        from gradvitals.adapters.jax.check.subject import JaxSubject

        return JaxSubject(model, batch, loss, optimizer)
    raise TypeError(
        f"the model is a {type(model).__name__}: pass a torch, nnx or Equinox module, a "
        "tree of JAX parameters, or any arrays with your own grad=grad(params, batch)"
    )
