"""What kind of loss a run has, which decides what its curve can show."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.layers import Layers
from gradvitals.tracking.diagnosis.samples import Samples
from gradvitals.tracking.diagnosis.scales import (
    FAR,
    LAST_DIGITS,
    MUCH,
    NEAR,
    ROUNDING,
    ROUNDING_16,
    SHORT,
)
from gradvitals.tracking.run import Series

_BATCHES_DIFFER = 2.5  # the loss function was seen on one rank and one micro-batch
_GAN_BETA = 0.5  # DCGAN's first beta
_ROLES = {"actor", "critic", "policy", "discriminator", "teacher"}
_LOGGED = _ROLES | {"reward", "rewards", "return", "returns", "episode", "episodic", "advantage"}
_CLASSES = _ROLES | {"agent", "dqn", "qnet", "qnetwork", "generator", "gan", "byol"}

Sampler = Callable[[str], Samples]


class Objective(NamedTuple):
    kind: Literal["classes", "error", "score", "other", "unknown"] = "unknown"
    """A cross-entropy; a regression's mean error; either of them, on one output; none of them, as
    far as can be seen; or anything, as the model was not recorded."""
    chance: float = math.nan
    """The cross-entropy of a uniform guess."""
    moving: str = ""
    """If the loss need not fall, because its targets change as the model learns: what shows it."""
    factor: float = 1.0
    """By which the program multiplies its loss function. `chance` includes it."""


def objective_of(
    model: Mapping[str, Any], keys: Sequence[str], layers: Layers, loss: Series, samples: Sampler
) -> Objective:
    stated = _stated(model, layers, samples)
    # A mean cross-entropy of three or more classes has fixed labels, whatever the model is called.
    if stated and stated.chance > 1:
        return stated
    moving = _moving(model, keys, layers, loss, samples)
    called = [str(call.get("function")) for call in model.get("losses", ())]
    entropic = bool(called) and all("cross_entropy" in function for function in called)
    found = stated or _inferred(layers, loss, samples, entropic)
    if found.kind == "score" and model.get("logarithmic") is False:
        found = Objective("other")
    return found._replace(moving=moving)


def with_factor(
    found: Objective, model: Mapping[str, Any], loss: Series, gave: Sequence[tuple[int, Any]]
) -> Objective:
    """Allow for a constant between what the loss function `gave` and the loss that is logged."""
    factors = [loss.values[loss.steps == step] / float(value) for step, value in gave]
    factor = trends.nanmedian(np.concatenate([np.empty(0), *factors]))
    if not factor > 0 or 1 / _BATCHES_DIFFER < factor < _BATCHES_DIFFER:
        return found
    calls = [(call["function"], call["reduction"]) for call in model.get("losses", ())]
    kind = "error" if calls == [("mse_loss", "mean")] else found.kind
    return Objective(kind, found.chance * factor, found.moving, float(factor))


def _stated(model: Mapping[str, Any], layers: Layers, samples: Sampler) -> Objective | None:
    """From the loss function that was called, if there was one and it took the mean."""
    calls = {
        (c.get("function"), c.get("reduction"), c.get("classes")) for c in model.get("losses", ())
    }
    if len(calls) != 1:
        return None
    function, reduction, classes = calls.pop()
    if reduction != "mean":
        return None
    if function in ("cross_entropy", "nll_loss") and classes:
        return Objective("classes", math.log(max(classes, 2)))
    if "binary_cross_entropy" in str(function):
        return Objective("classes", math.log(2)) if _is_binary(layers, samples) else None
    return None


def _is_binary(layers: Layers, samples: Sampler) -> bool:
    """Whether a binary loss can be of the outputs. A generator's passes through its critic."""
    grads, outputs, head = samples("activation_grad"), samples("activation"), layers.weighted[-1:]
    if layers.classes == 1 or not (grads and outputs):
        return True
    # Logits near 0 have a slope of a half.
    slope = (grads.of("abs_mean", head) * grads.of("size", head))[0]
    return not ((outputs.of("rms", head)[0] < 0.5) & (np.abs(slope - 0.5) > NEAR)).any()


def _inferred(layers: Layers, loss: Series, samples: Sampler, entropic: bool) -> Objective:
    """From the output's gradient. `entropic` says that only cross-entropies were called."""
    width = layers.classes
    if width is None:
        return Objective()
    if width > 1 and _takes_softmax(layers, samples):
        # A cross-entropy cannot be further from chance than its logits are from each other.
        reach = 2 * samples("activation").of("abs_max", [layers.output])[:1, 0]
        if len(reach) and (loss.values[:1] > (1 + MUCH) * math.log(width) + reach).any():
            return Objective("other")
        return Objective("classes", math.log(width))
    if (
        not entropic
        and 1 / (1 + MUCH)
        < trends.nanmedian(squared_error_shares(layers, loss, samples))
        < 1 + MUCH
    ):
        return Objective("error")
    even = (np.abs(loss.values[:1] / math.log(2) - 1) < NEAR).any()
    if width == 1 or (even and _is_binary(layers, samples)):
        return Objective("score", math.log(2))
    return Objective("other")


def _takes_softmax(layers: Layers, samples: Sampler) -> bool:
    """Whether the gradient sums to zero over the outputs. It is taken to if nothing shows it."""
    last, found = layers.last, []
    precise = "16" not in layers.dtype(layers.weight.get(last, "")) + layers.autocast
    for kind, name in (
        ("activation_grad", layers.output),
        ("activation_grad", last if last in layers.weight else ""),
        ("grad", layers.head_bias),
    ):
        mean, size = (
            samples(kind).of(figure, [name])[:SHORT, 0] for figure in ("mean", "abs_mean")
        )
        if len(share := (np.abs(mean) / size)[size > 0]):
            # The gradient of a batch that has been learnt is all rounding.
            found.append(np.median(share) < (ROUNDING if precise else ROUNDING_16))
    return any(found) or not found


def squared_error_shares(layers: Layers, loss: Series, samples: Sampler) -> Array:
    """At each sample, the mean squared error that the output's gradient implies, over the loss."""
    grads = samples("activation_grad")
    if not (grads and len(loss.steps)):
        return np.empty(0)
    rms, size = (grads.of(figure, [layers.output])[:, 0] for figure in ("rms", "size"))
    return (rms * size / 2) ** 2 / np.interp(grads.steps, *loss)


def _words(names: Iterable[str]) -> set[str]:
    return {w.lower() for name in names for w in re.findall(r"[A-Z]*[a-z]+|[A-Z]+(?![a-z])", name)}


def _moving(
    model: Mapping[str, Any], keys: Sequence[str], layers: Layers, loss: Series, samples: Sampler
) -> str:
    if observed := model.get("targets_move"):
        return str(observed)
    # Names are the last resort, for a run that has not seen how its loss is computed.
    if "targets_move" not in model and (named := _named(keys, layers)):
        return f"the run names its {min(named)}"
    if _frozen_weights_move(samples("param")):
        return "weights that no gradient trains change, as a teacher's do"
    momenta = [(group.get("betas") or [None])[0] for group in model.get("optimizer_groups", ())]
    if any(beta is not None and beta <= _GAN_BETA for beta in momenta):
        return "Adam has the low momentum of adversarial training"
    scores = [head for head in layers.heads if layers.widths(head).outputs == 1]
    labelled = any("cross_entropy" in str(c.get("function")) for c in model.get("losses", ()))
    rivals = len(model.get("optimizers", ())) > 1
    if scores and len(layers.heads) > 1 and (rivals or not labelled):
        return "one of its heads gives a single score, as a critic does"
    halves = np.array_split(loss.values, 2)
    if len(loss.values) >= SHORT and all(NEAR < np.mean(half < 0) < 1 - NEAR for half in halves):
        return "it keeps changing sign"
    if _one_output_each(layers, samples("activation_grad")):
        return "each example trains one output, as in Q-learning"
    return ""


def _named(keys: Sequence[str], layers: Layers) -> set[str]:
    parts = [name for name in (*layers.types, *layers.weighted) if name.count(".") < 2]
    roots = [""] if "" in layers.types else [name for name in layers.types if "." not in name]
    classes = [layers.types[name] for name in roots]
    return (_words(keys) & _LOGGED) | (_words(parts) & _ROLES) | (_words(classes) & _CLASSES)


def _frozen_weights_move(params: Samples) -> bool:
    sizes = params["rms"][:, trends.nanmax(params["trainable"]) == 0]
    return bool(sizes.size and (np.ptp(sizes, axis=0) > FAR * LAST_DIGITS * sizes[0]).mean() > 0.5)


def _one_output_each(layers: Layers, grads: Samples) -> bool:
    zeros, size, low, high = (grads.of(f, [layers.output]) for f in ("zeros", "size", "min", "max"))
    sparse = np.abs((size - zeros) * (layers.classes or 0) / size - 1) < ROUNDING
    # The gradient of a log-likelihood is as sparse, but it has one sign.
    return bool((layers.classes or 0) > 1 and sparse.all() and (low < 0).any() and (high > 0).any())
