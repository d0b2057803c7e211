"""What the checks read from a recorded pass, and how a trial changes its operations."""

import functools
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvitals.adapters.torch.record.kinds import argument, name_of
from gradvitals.adapters.torch.record.tape import Edit, Mark, Tape
from gradvitals.core.graph.links import Links, Site, is_classification, unregistered
from gradvitals.core.graph.losses import fused_loss
from gradvitals.core.graph.ops import Graph, Op
from gradvitals.core.wiring import sketch
from gradvitals.tracking.checks.subject import LOCATING_WIDTH, Pass, Trial


def noise_like(x: Tensor, name: str) -> Tensor:
    """Standard normal values that depend only on the name, drawn without any global stream."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(x.shape, generator=generator, device="cpu").to(x)


class Reading:
    """The arrays of one graph that make up a `Pass`.

    Args:
        stated: What the loss function returned beside the loss.
        lengths: The lengths of the batch's first axes.
    """

    def __init__(
        self, graph: Graph, tape: Tape, stated: Sequence[Op], lengths: Collection[int]
    ) -> None:
        self.graph, self.tape = graph, tape
        marks = [mark for mark in tape.marks if mark.scope.name is not None]
        fused, stated = fused_loss(graph), [op for op in stated if op.trained]
        self.predictions = fused[0] if fused else _predictions(graph, marks, stated)
        self._labels = fused[1] if fused else None
        self.links = Links(graph, self.predictions, lengths)
        self.sites = self.links.sites + [
            Site("unregistered", op.module, op.source, str(op.shape)) for op in unregistered(graph)
        ]
        self.called = list(dict.fromkeys(mark.scope.name or "" for mark in marks))
        self._inputs = next((m.ops for m in marks if m.entering and m.scope.name == ""), None)
        ids = (op.inputs[-1] for op in self.links.lookups)
        self._copied = {*ids, *(self._inputs or ()), *filter(None, [self._labels])}
        # A change that arrives at a module was made by its caller's own code.
        owned = [(m.scope.caller if m.entering else m.scope, _floats(m.ops)) for m in marks]
        self._layers = [(s.name, ops[0]) for s, ops in owned if ops and s and s.name is not None]

    def wanted(self, trial: Trial) -> set[Op]:
        found = {self.graph.loss, *self._copied}
        found.update(op for _, op in self._layers if trial.outputs)
        return found | {self.predictions or self.graph.loss}

    def observe(self, trial: Trial, made: Iterable[tuple[Op, Tensor]]) -> tuple[Pass, list[Tensor]]:
        """Read the `wanted` arrays as they are made.

        Returns:
            The pass without its gradients, and the loss and any predictions to differentiate.
        """
        found, kept = Pass(0.0, sites=self.sites, graph=self.graph), dict[Op, Any]()
        layers, sketches = {op for _, op in self._layers if trial.outputs}, dict[Op, Any]()
        ends: list[Tensor] = []
        for op, x in made:
            if op in layers and x.layout is torch.strided:
                sketches[op] = sketch(x.detach(), LOCATING_WIDTH)
            if op in self._copied:
                kept[op] = x.detach().to_dense().clone()
            if op is self.predictions:
                # The hook holds the pass, which therefore must not hold the hooked tensor.
                found.predictions, ends = x.detach(), [x]
                if trial.gradients and x.requires_grad:
                    x.register_hook(lambda g: setattr(found, "predictions_gradient", g))
            if op is self.graph.loss:
                loss = x
        found.loss = float(loss.detach())
        found.lookups = [kept[op.inputs[-1]] for op in self.links.lookups]
        found.labels = self._labels and kept[self._labels]
        found.model_inputs = None if self._inputs is None else [kept[op] for op in self._inputs]
        found.outputs = [(name, sketches[op]) for name, op in self._layers if op in sketches]
        return found, [loss, *ends]

    def edits(self, trial: Trial, couplings: list[Tensor]) -> dict[int, Edit]:
        """What a trial does to each call. The values of the couplings are added to the list."""
        held = dict(zip(self.links.couplings, trial.held, strict=False))
        by_op: dict[Op, Any] = {
            op: functools.partial(_hold, op, held.get(op), couplings) for op in self.links.couplings
        }
        for number, mask in trial.noise.items():
            op = self.links.lookups[number]
            by_op[op] = functools.partial(_disturb, op, mask)
        return {
            i: functools.partial(_if_same, step.function, by_op[op], place)
            for i, step in enumerate(self.tape.steps)
            for place, op in enumerate(step.results)
            if op in by_op
        }


def _floats(ops: Iterable[Op]) -> list[Op]:
    """The arrays that could be predictions, the likeliest first."""
    return sorted((op for op in ops if op.dtype == "float"), key=lambda op: not op.trained)


def _predictions(graph: Graph, marks: Sequence[Mark], stated: list[Op]) -> Op | None:
    if len(stated) == 1:
        return stated[0]
    # An auxiliary loss may come before the cross-entropy.
    losses = [op for op in graph.ops if op.kind == "loss" and op.inputs[0].trained]
    loss = max(losses, key=is_classification, default=None)
    earlier = set(graph.ops[: graph.ops.index(losses[0])] if losses else graph.ops)
    outputs = [(m.scope, _floats(m.ops)) for m in marks if not m.entering and _floats(m.ops)]
    own = [ops for scope, ops in outputs if scope.name == ""]
    returned = next((ops for ops in own if ops[0].trained), own[-1] if own else [])
    latest = [ops[0] for scope, ops in outputs if scope.name and ops[0] in earlier][-1:]
    scored = [loss.inputs[0]] if loss else []
    # A model may return its hidden states too, or only those, or the loss of each token.
    classes = scored[0].shape[1] if loss and is_classification(loss) else None
    tables = [op.inputs[0].shape[0] for op in graph.ops if op.kind == "lookup" and op.inputs[1:]]
    fitting = [*stated, *returned, *latest, *(scored if classes in tables else ())]
    logits = [op for op in fitting if op.trained and classes in op.shape[1:]]
    return next(iter(logits or [*stated, *returned, *scored, *latest]), None)


def _if_same(
    recorded: Any, edit: Any, place: int, function: Any, args: Any, kwargs: Any, result: Any
) -> Any:
    """A pass that is made anew may have taken another way."""
    return edit(place, args, kwargs, result) if name_of(function) == name_of(recorded) else result


def _disturb(op: Op, mask: Any, _: int, args: Any, kwargs: Any, result: Tensor) -> Tensor:
    """Give the vectors of some ids noise of their own size."""
    chosen = torch.as_tensor(mask.copy(), device=result.device)[..., None]
    if not op.inputs[1:]:
        return torch.where(chosen, result.roll(1, -1), result)
    size = result.detach().float().square().mean().sqrt()
    return torch.where(chosen, result + size * noise_like(result, "lookup"), result)


def _hold(
    op: Op,
    held: Tensor | None,
    couplings: list[Tensor],
    place: int,
    args: Any,
    kwargs: Mapping[str, Any],
    result: Any,
) -> Any:
    """Note the value of a coupling, and go on with an earlier pass's if there is one."""
    x = argument(args, kwargs, 0, "input")
    if op.kind == "batch_norm":
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        value = torch.stack(torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    elif "observes" in op.options:
        value = x.new_zeros(1)
    else:
        value = (result if isinstance(result, Tensor) else result[place]).detach().clone()
    couplings.append(value)
    if held is None or held.shape != value.shape:
        return result
    if op.kind == "batch_norm":
        affine = [argument(args, kwargs, i, name) for i, name in ((3, "weight"), (4, "bias"))]
        weight, bias = (a if a is None else a.to(held) for a in affine)
        eps = argument(args, kwargs, 7, "eps") or 1e-5
        return torch.batch_norm(
            x.to(held), weight, bias, held[1], held[0], False, 0, eps, False
        ).to(result)
    if "observes" in op.options:
        return x  # Its scale comes from the batch and cannot be set, so it is left out.
    if isinstance(result, Tensor):
        return held.clone()
    parts = [*result[:place], held.clone(), *result[place + 1 :]]
    if op.kind == "choice":
        indices = held if held.ndim == x.ndim else held.unsqueeze(op.axes[0])
        parts[0] = x.gather(op.axes[0], indices).view(held.shape)
    return type(result)(parts)
