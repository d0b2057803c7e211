"""The findings that both `gradvitals.check` and an ordinary run can give, worded once.

Each is about the whole run until `Finding.at` gives it a place.
"""

import re
from collections.abc import Sequence

from gradvitals.core.errors import listed
from gradvitals.tracking.diagnosis.finding import Finding

BEGINS_HIGH = re.compile(r"\w*T5|Switch|Udop|Pop2Piano|Funnel")
"""The models whose published initialisation gives a first loss far above chance."""
_MISALIGNED = {
    0: (
        "the token at its own position, so the model only has to copy its input",
        "Shift the targets by one: predict tokens[:, 1:] from tokens[:, :-1].",
    ),
    2: (
        "the token after the next one: the labels are shifted twice",
        "Shift once. The causal models of transformers do it themselves: pass labels=input_ids.",
    ),
    -1: (
        "the token before it, which the model has already seen",
        "Shift the other way: predict tokens[:, 1:] from tokens[:, :-1].",
    ),
}


def labels_misaligned(by: int, share: float, positions: int) -> Finding:
    seen, advice = _MISALIGNED[by]
    message = f"At {share:.0%} of {positions} positions the target is {seen}."
    evidence = {"shift": by, "share": share, "positions": positions}
    return Finding("labels_misaligned", (), None, "error", message, advice, evidence)


def padding_counted(padded: int, counted: int) -> Finding:
    return Finding(
        "padding_counted",
        (),
        None,
        "warning",
        f"{padded} of the {counted} positions that add to the loss are padding. They are easy to "
        "predict, so the loss looks better than the model is.",
        "Weight the loss by the padding mask. In PyTorch, set those labels to -100.",
        {"padded": padded, "counted": counted, "share": padded / counted},
    )


def loss_broadcast(how: str, evidence: dict[str, float]) -> Finding:
    return Finding(
        "loss_broadcast",
        (),
        None,
        "error",
        f"{how}, so each prediction is compared with every target and the model learns only their "
        "mean."
        + " Giving each example another's target leaves the gradient as it is."
        * ("gradient_change" in evidence),
        "Give both the same shape, as with predictions.squeeze(-1).",
        evidence,
    )


def softmax_over_examples(examples: int) -> Finding:
    return Finding(
        "examples_mixed",
        (),
        None,
        "error",
        f"The loss takes a softmax over the {examples} examples, and not over the classes.",
        "Take the softmax over the last axis.",
        {"examples": examples},
    )


def double_softmax(function: str) -> Finding:
    return Finding(
        "double_softmax",
        (),
        None,
        "warning",
        f"The loss gets the result of a {function}, between 0 and 1, and applies {function} again. "
        "It cannot fall far, and confident mistakes get almost no gradient.",
        f"Remove the first {function}, and give the loss the logits.",
    )


def active_in_eval_mode(dropout: bool) -> Finding:
    return Finding(
        "wrong_mode",
        (),
        None,
        "warning",
        "Dropout is still active in eval mode."
        if dropout
        else "In eval mode the model still normalises by each batch's own statistics.",
        "Use a registered Dropout module, or pass the model's mode: training=self.training."
        if dropout
        else "Use a registered BatchNorm module that tracks running statistics.",
    )


def unregistered_parameter(shapes: Sequence[object]) -> Finding:
    return Finding(
        "unregistered_parameter",
        (),
        None,
        "error",
        f"The model computes with {len(shapes)} trainable arrays that are not among its parameters "
        f"({listed(shapes)}), so they are not trained, saved or moved.",
        "Make layers in __init__, keep them in a ModuleList or ModuleDict, and make a tensor a "
        "Parameter after any .to().",
        {"arrays": len(shapes)},
    )


def trains_in_eval_mode(layers: Sequence[str]) -> Finding:
    return Finding(
        "wrong_mode",
        tuple(layers),
        None,
        "warning",
        "The model trains in eval mode, so its layers drop nothing out, or normalise by "
        "running statistics that are never updated.",
        "Call model.train() before training, after from_pretrained and after each evaluation. "
        "Where the mode is an argument, such as deterministic or inference, pass False.",
        {"layers": len(layers)},
    )


def initial_loss(loss: float, classes: int, chance: float) -> Finding:
    return Finding(
        "initial_loss",
        (),
        None,
        "warning",
        f"The cross-entropy starts at {loss:.3g}, where a uniform guess among {classes} classes "
        f"scores {chance:.3g}: the model is confidently wrong.",
        "Initialise the last layer smaller. If it is tied to an embedding, initialise that with a "
        "standard deviation near 0.02.",
        {"loss": loss, "uniform_loss": chance},
    )


def uniform_noise() -> Finding:
    return Finding(
        "uniform_noise",
        (),
        None,
        "warning",
        "The noise that the model is trained with is uniform from 0 to 1, where a diffusion or a "
        "VAE assumes a normal with mean 0.",
        "Draw it with torch.randn_like, and not rand_like. In JAX use jax.random.normal.",
    )
