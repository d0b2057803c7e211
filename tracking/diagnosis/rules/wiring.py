"""Rules for wiring mistakes, from the `wiring` and `checks` events that `watch` records."""

import math
import re
from collections.abc import Callable

import numpy as np

from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis import wiring_findings as worded
from gradvitals.tracking.diagnosis.evidence import Evidence, MissingData, NotApplicable
from gradvitals.tracking.diagnosis.finding import Finding, Severity
from gradvitals.tracking.diagnosis.mistakes import is_users
from gradvitals.tracking.diagnosis.scales import CLEAR, EQUAL, FAR, LITTLE, LONG
from gradvitals.tracking.records import MODEL
from gradvitals.tracking.run import EMPTY

_CAUSAL = 0.55  # a causal mask lowers the entropy of equal weights by 0.6 to 1
EXPERIMENTS = (
    "labels_misaligned",
    "future_leak",
    "examples_mixed",
    "padding_leak",
    "input_ignored",
    "wrong_mode",
    "wrong_loss_input",
    "bounded_output",
    "uniform_noise",
)
"""The checks that need only the model, which `check=True` runs."""

_NOT_RUN = "the experiments of gradvitals.check have not run"
_RECURRENT = re.compile(r"LSTM|GRU|RNN")


def _run_them(evidence: Evidence) -> str:
    return evidence.advice(
        "Call gradvitals.check on one batch, or pass check=True to watch.",
        jax="Call gradvitals.check on one batch.",
        script="Run gradvitals check on the script.",
    )


def inspected(evidence: Evidence) -> int:
    """Of how many steps the run has seen the graph."""
    return sum("mistakes" in e.data or "broadcast" in e.data for e in evidence.run.events("wiring"))


def has_graph(evidence: Evidence) -> bool:
    return any("mistakes" in event.data for event in evidence.run.events("wiring"))


def _need_wiring(evidence: Evidence) -> None:
    if not inspected(evidence):
        raise MissingData("the run did not see its loss being computed", _run_them(evidence))


def _need_modules(evidence: Evidence) -> None:
    _need_wiring(evidence)
    if evidence.run.model.get("framework") == "jax":
        raise MissingData(
            "a jaxpr does not show the state of its modules", "Call gradvitals.check."
        )


def shown(evidence: Evidence, kind: str) -> list[Finding]:
    """The mistake of this kind that a step's graph has shown, or else an experiment."""
    found = ((step, f) for step, some in evidence.observed("mistakes") for f in some)
    own = [Finding.from_dict(f).at(step=step) for step, f in found if f["kind"] == kind]
    own += [f for f in _proved(evidence, kind) or () if f.severity != "info"]
    keys, loss = tuple(filter(None, [evidence.loss_key])), evidence.series(evidence.loss_key).values
    figures = {"first_loss": loss[0], "last_loss": loss[-1]} if len(loss) else {}
    return [f.at(step=f.step, keys=keys, evidence=f.evidence or figures) for f in own[:1]]


def of_graph(kind: str) -> Callable[[Evidence], list[Finding]]:
    """The rule of a kind that only the graph can show."""

    def rule(evidence: Evidence) -> list[Finding]:
        if not has_graph(evidence):
            raise MissingData("the run has not stored the graph of a step", _run_them(evidence))
        return shown(evidence, kind)

    rule.__name__ = kind
    return rule


def _proved(evidence: Evidence, kind: str) -> list[Finding] | None:
    """The findings of an experiment, which are empty if it passed. None if it has not run."""
    for event in reversed(evidence.run.events("checks")):
        found = [Finding.from_dict(f) for f in event.data.get("findings", ()) if f["kind"] == kind]
        if found or kind in event.data.get("passed", ()):
            return [f.at(step=event.step if f.checked else None) for f in found]
    return None


def _experiment(kind: str) -> Callable[[Evidence], list[Finding]]:
    """The rule of a kind that only an experiment can find."""

    def rule(evidence: Evidence) -> list[Finding]:
        if (found := _proved(evidence, kind)) is None:
            raise MissingData(_NOT_RUN, _run_them(evidence))
        return found

    rule.__name__ = kind
    return rule


input_ignored = _experiment("input_ignored")


def padding_leak(evidence: Evidence) -> list[Finding]:
    """The content of padded positions changes the predictions at real ones. If a convolution or a
    recurrent layer reads it at a text's edge, that is a note unless the model learns slowly."""
    is_meant = not evidence.progress.slow
    found = _experiment("padding_leak")(evidence)
    return [f.at(severity="info") if is_meant and "local" in f.evidence else f for f in found]


def examples_mixed(evidence: Evidence) -> list[Finding]:
    """One example's prediction depends on another example, or the loss's softmax runs along the
    batch."""
    found = _experiment("examples_mixed")(evidence)
    # A doubt about which axis holds the examples is settled if nothing is learnt from the inputs.
    progress = evidence.progress
    failing = progress.stalled or (progress.steps >= LONG and progress.slow and progress.blank)
    if found and found[0].checked and found[0].severity == "info" and failing:
        return [found[0].at(step=found[0].step, severity="warning")]
    return found


def _is_causal(evidence: Evidence, length: int) -> bool | None:
    """Whether each position sees only earlier ones, by its attention or else by its layers."""
    if len(entropies := evidence.samples("attention")["uniform_entropy"][:1].ravel()):
        # Under a causal mask it is about log(length) - 1. Padding lowers it too, but by less.
        masked = math.log(length) - entropies
        if (np.abs(masked) < EQUAL).all():
            return False
        if (masked > _CAUSAL).all() and not evidence.observed("padding"):
            return True
    recurrent = [n for n, cls in evidence.layers.types.items() if n and _RECURRENT.fullmatch(cls)]
    one_way = not any("_reverse" in name for name in evidence.run.model.get("arrays", ()))
    return (len(recurrent) == 1 and one_way) or None


def labels_misaligned(evidence: Evidence) -> Finding | list[Finding] | None:
    """The targets are the input's tokens unshifted, shifted twice or shifted the wrong way.
    Or they are masks that have been flipped or rotated apart from their images."""
    proved = _proved(evidence, "labels_misaligned")
    if proved is not None and all(finding.checked for finding in proved):
        return proved
    _need_wiring(evidence)
    if not (shifts := evidence.observed("shift")):
        raise NotApplicable
    step, shift = shifts[0]
    # A masked language model's targets are mostly its inputs too.
    if (
        any(s["by"] != shift["by"] for _, s in shifts)
        or shift["by"] == 1
        or shift["share"] < 1 - 2 * EQUAL
    ):
        return None
    found = worded.labels_misaligned(shift["by"], shift["share"], shift["positions"])
    if shift["by"] == 2 or _is_causal(evidence, shift["length"]):
        return found.at(step=step)
    message = f"{found.message} That is right for an autoencoder."
    return found.at(step=step, severity="info", message=message)


def future_leak(evidence: Evidence) -> Finding | list[Finding]:
    """A later token changes an earlier prediction, so the model can read its targets."""
    if (proved := _proved(evidence, "future_leak")) is not None:
        return proved
    attention = evidence.samples("attention")
    recurrent = any(map(_RECURRENT.search, evidence.layers.types.values()))
    for step, shift in evidence.observed("shift")[:1]:
        # An encoder-decoder's encoder, and a prefix, are unmasked by design.
        plain = shift["by"] == 1 and shift["sequences"] == 1 and shift["counted"] > 1 - LITTLE
        if plain and not recurrent and _is_causal(evidence, shift["length"]) is False:
            return Finding(
                "future_leak",
                attention.names,
                step,
                "warning",
                f"The targets are the next tokens, and every query attends to all "
                f"{shift['length']} positions, so the model can read what it is to predict.",
                "Give attention a causal mask (is_causal=True). gradvitals.check proves a leak.",
                {"positions": shift["length"]},
            )
    raise MissingData(_NOT_RUN, _run_them(evidence))


def label_leak(evidence: Evidence, *, share: float = 0.05) -> Finding | None:
    """A language model's loss is too good to be true, and no experiment has ruled out a leak."""
    layers, shifts = evidence.layers, evidence.observed("shift")
    if not evidence.run.kinds:
        raise NotApplicable
    progress = evidence.progress
    if not layers.predicts_tokens or (evidence.run.events("wiring") and not shifts):
        raise NotApplicable
    evidence.need_loss()
    if _proved(evidence, "future_leak") == []:
        return None
    for _, shift in shifts[:1]:
        causal = _is_causal(evidence, shift["length"])
        # Masked attention with shifted targets cannot leak, and an autoencoder is meant to copy.
        if (shift["by"] == 1 and causal and evidence.samples("attention")) or causal is False:
            return None
    if not progress.end < share * progress.chance < progress.start / FAR:
        return None
    # A leak lowers the validation loss too. Learning by heart does not.
    if (evidence.series(evidence.validation_key).values[-1:] > progress.chance / 4).any():
        return None
    steps, loss = evidence.series(evidence.loss_key)
    return evidence.about_loss(
        "label_leak",
        steps[np.argmax(loss < 2 * share * progress.chance)],
        f"The loss fell from {progress.first:.3g} to {progress.end:.2g}, which is too good to be "
        "true for text. Unless the data are synthetic or learnt by heart, the model can see its "
        "targets.",
        f"Look for a missing causal mask or unshifted labels. {_run_them(evidence)}",
        {"last_loss": progress.end, "uniform_loss": progress.chance},
    )


def padding_counted(evidence: Evidence) -> Finding | list[Finding] | None:
    """Padded positions add to the loss."""
    if (proved := _proved(evidence, "padding_counted")) is not None:
        return proved
    _need_wiring(evidence)
    if not (found := evidence.observed("padding")):
        raise NotApplicable
    if not all(facts["padded"] for _, facts in found):
        return None
    padded, counted = (sum(facts[key] for _, facts in found) for key in ("padded", "counted"))
    # One batch of text can end in a run of equal characters by chance.
    severity = "warning" if len(found) >= inspected(evidence) else "info"
    return worded.padding_counted(padded, counted).at(step=found[0][0], severity=severity)


def eos_masked(evidence: Evidence) -> Finding | None:
    """The token that ends each text is also the padding, and is left out of the loss with it."""
    if not (found := evidence.observed("ends")):
        raise NotApplicable
    if len(found) < inspected(evidence) or any(facts["taught"] for _, facts in found):
        return None
    step, facts = found[0]
    return Finding(
        "eos_masked",
        (),
        step,
        # Texts with no end appended may well be meant.
        "warning" if all(facts["appended"] for _, facts in found) else "info",
        f"Token {facts['token']} follows each text, and the loss never counts it or any other end. "
        "So the model is never taught to stop.",
        "Pad with another id than the end of text, or mask the labels by the attention mask, and "
        "not by the pad id.",
        {"token": facts["token"]},
    )


def unregistered_parameter(evidence: Evidence) -> Finding | None:
    """The model uses a trainable tensor that is not among its parameters."""
    _need_modules(evidence)
    if not (found := evidence.observed("unregistered")):
        return None
    arrays = found[0][1]
    where = filter(None, (array["place"] for array in arrays))
    shapes = [tuple(array["shape"]) for array in arrays]
    return worded.unregistered_parameter(shapes).at(where, evidence.run.events("wiring")[0].step)


def wrong_mode(evidence: Evidence) -> Finding | list[Finding] | None:
    """The model trains in eval mode, or is evaluated in training mode."""
    trained = evidence.observed("trained_in_eval_mode")
    if len(trained) >= min(2, len(evidence.run.steps("param"))) and trained:
        step, layers = trained[0]
        return worded.trains_in_eval_mode(layers).at(step=step)
    if problems := [f for f in _proved(evidence, "wrong_mode") or () if f.checked]:
        return problems
    for step, site in evidence.observed("active_in_eval_mode"):
        where = filter(None, [site["module"] or MODEL, site["source"]])
        severity = "warning" if is_users(site["source"]) else "info"
        return worded.active_in_eval_mode(site["kind"] == "dropout").at(
            where, step, severity=severity
        )
    if not (evaluated := evidence.observed("evaluated_in_train_mode")):
        _need_modules(evidence)
        return None
    step, layers = evaluated[0]
    # A GAN's samples are usually drawn in training mode.
    functions = {loss["function"] for loss in evidence.run.model.get("losses", ())}
    validates = evidence.validation_key is not None or functions & {"cross_entropy", "nll_loss"}
    return Finding(
        "wrong_mode",
        tuple(layers),
        step,
        "warning" if validates and not evidence.observed("sampled_repeatedly") else "info",
        "The model is run without gradients, as for evaluation, while in training mode. So these "
        "layers still drop units out, or use and learn that batch's statistics.",
        evidence.advice(
            "Call model.eval() before evaluating, and model.train() afterwards.",
            jax="Evaluate with deterministic=True, model.eval() or eqx.nn.inference_mode.",
        ),
        {"layers": len(layers)},
    )


def repeated_batch(evidence: Evidence, *, times: float = 4) -> Finding | None:
    """The same data come again and again, on every rank, or from every worker of a loader. Or a
    sampler draws only a few examples."""
    for step, ranks in evidence.observed("ranks_with_one_batch"):
        return _repeated(
            step,
            "warning",
            f"All {ranks} ranks got the same batch, so they do the work of one.",
            "Use a DistributedSampler, or seed each rank's data differently.",
            {"ranks": ranks},
        )
    for step, drew in evidence.observed("narrow_sampler"):
        return _repeated(
            step,
            "warning",
            f"The sampler's first {drew['drawn']} draws of an epoch were of only "
            f"{drew['distinct']} of the dataset's {drew['of']:,} examples.",
            "Give WeightedRandomSampler a weight for each example, and not for each class.",
            drew,
        )
    if not (found := evidence.observed("batches")):
        raise MissingData("too few batches were seen", "watch and monitor.batch(x) compare 24.")
    facts, step = found[0][1], int(evidence.run.steps()[0])
    repeats, passes, dataset = facts["repeats"], facts["passes"], facts.get("dataset")
    if 1 < repeats < passes and facts["copied"] and facts["workers"] == repeats:
        return _repeated(
            step,
            "warning",
            f"Each batch comes {repeats} times in a row, once from each worker of the loader.",
            "Shard an IterableDataset by get_worker_info(), and seed each worker differently.",
            {"repeats": repeats},
        )
    cycle = facts.get("cycle", int(repeats == passes))
    # A step may hold several micro-batches. A cycle of several steps is an epoch.
    accumulates = cycle > 1 and "micro_batches" in evidence.scalar_keys
    first = evidence.run.digests().get("batch", EMPTY).values[:2] if accumulates else ()
    if not (cycle == 1 or len(set(first)) == 1) or 0 < (dataset or 0) <= facts["examples"]:
        return None
    sure = dataset >= times * facts["examples"] if dataset else facts["copied"] and facts["tokens"]
    return _repeated(
        step,
        # A script may overfit one batch first, to see that it can.
        "warning" if sure and evidence.is_last else "info",
        f"The first {passes} forward passes got only the same {facts['examples']} examples"
        + (f", of {dataset:,}." if dataset else ".")
        + " That is right for full-batch training." * (not sure),
        evidence.advice(
            "Look for next(iter(loader)), or a seed that is set inside the loop.",
            jax="Look for a key or an index of the batch that does not advance.",
        ),
        {"repeats": repeats, "examples": facts["examples"]},
    )


def _repeated(
    step: int, severity: Severity, message: str, advice: str, figures: dict[str, float]
) -> Finding:
    return Finding("repeated_batch", (), step, severity, message, advice, figures)


def initial_loss(evidence: Evidence, *, excess: float = 4.0) -> Finding | None:
    """An untrained classifier starts far from a uniform guess, and pays for it."""
    losses, logits = evidence.run.model.get("losses", ()), evidence.samples("logits")
    if [loss["function"] for loss in losses] != ["cross_entropy"] or not logits:
        raise NotApplicable
    steps, values = evidence.need_loss()
    chance, entropy = math.log(losses[0]["classes"]), trends.nanmax(logits["entropy"][0])
    # A loss that is summed is large too, but then the predictions are not confident.
    confident = entropy < chance / CLEAR and losses[0]["reduction"] == "mean"
    if steps[0] or not confident or values[0] <= chance + min(chance + 1, excess):
        return None
    by_design = evidence.pretrained or worded.BEGINS_HIGH.match(evidence.layers.types.get("", ""))
    severity = "info" if by_design or evidence.progress.thriving else "warning"
    # A head that is tied to the embedding has no weights of its own.
    head = [name for name in evidence.layers.outputs if name != MODEL] or evidence.layers.weighted
    found = worded.initial_loss(values[0], losses[0]["classes"], chance)
    return found.at(head[-1:], 0, severity=severity, keys=(str(evidence.loss_key),))
