"""Rules for vanishing and exploding gradients."""

from typing import NamedTuple

import numpy as np

from gradvitals.core.backend import Array
from gradvitals.tracking.diagnosis import trends
from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.diagnosis.rules.losses import is_off_target
from gradvitals.tracking.diagnosis.rules.spikes import first_spike
from gradvitals.tracking.diagnosis.samples import Samples
from gradvitals.tracking.diagnosis.scales import CLEAR, FAR, FEW, MASTERED, MUCH, RECENT, TREND

_SMALLER_INIT = "Initialise the weights smaller, with a variance near 1/fan_in (2/fan_in for ReLU)."
_MOST_BRANCHES = 8
_STEADY = 0.7
"""The rank correlation with depth above which differences between layers count as a trend."""


class _Profile(NamedTuple):
    """The size of one kind of array by layer, from input to output."""

    kind: str
    samples: Samples
    layers: list[str]
    names: list[str]

    def growth(self, rows: Array) -> float:
        """The typical factor from the first layer to the last, or 1 if there is no steady trend."""
        found = trends.growth(trends.nanmedian(self.sizes[rows]))
        return found.factor if abs(found.agreement) >= _STEADY else 1.0

    @property
    def figure(self) -> str:
        # An output's gradient is spread over its positions, which pooling and strides change.
        return "norm" if self.kind == "activation_grad" else "rms"

    @property
    def sizes(self) -> Array:
        return self.samples.of(self.figure, self.names)

    @property
    def keys(self) -> tuple[str, ...]:
        seen = [n for n, rms in zip(self.names, trends.nanmax(self.sizes), strict=True) if rms > 0]
        return tuple(f"{self.kind}/{seen[i]}/{self.figure}" for i in (0, len(seen) // 2, -1))

    def onset(self, factor: float) -> int:
        """The step from which the trend is at least the square root of `factor`."""
        found = [trends.growth(row).factor for row in self.sizes]
        return self.samples.onset(np.log(found) / np.log(factor) >= 0.5)


def _profile(evidence: Evidence, kind: str, path: list[str], names: dict[str, str]) -> _Profile:
    samples = evidence.samples(kind)
    layers = [layer for layer in path if names.get(layer) in samples.index]
    return _Profile(kind, samples, layers, [names[layer] for layer in layers])


def _gradients(evidence: Evidence) -> list[_Profile]:
    """For each branch, the weights' gradients and the backward signal alone (outputs or biases)."""
    evidence.need("grad", "activation_grad")
    layers = evidence.layers
    paths, outputs = (
        sorted(p, key=len)[-_MOST_BRANCHES:] for p in (layers.paths, layers.output_paths)
    )
    backward = [
        _profile(evidence, "activation_grad", p, {name: name for name in p}) for p in outputs
    ]
    if not any(profile.layers for profile in backward):
        backward = [_profile(evidence, "grad", path, layers.bias) for path in paths]
    weights = [_profile(evidence, "grad", path, layers.weight) for path in paths]
    return [profile for profile in (*weights, *backward) if len(profile.layers) > FEW]


def vanishing_gradient(
    evidence: Evidence, *, factor: float = 1e4, factor_if_slow: float = 100.0
) -> Finding | None:
    """The gradient shrinks steadily from the last layer to the first."""
    progress, found = evidence.progress, []
    for profile in _gradients(evidence):
        first, now = profile.growth(np.s_[:FEW]), profile.growth(profile.samples.late)
        if now >= (
            min(factor, factor_if_slow) if progress.slow and len(profile.layers) > TREND else factor
        ):
            found.append((now, "is", profile))
        elif first >= factor and not (progress.fall > MASTERED and progress.fits):
            # Adam eventually recovers from a vanishing gradient, but only after many wasted steps.
            found.append((first, "began", profile))
    if not found or progress.thriving or evidence.pretrained:
        return None
    drop, verb, profile = max(found, key=lambda item: item[0])
    layers, each = profile.layers, drop ** (1 / (len(profile.layers) - 1))
    return Finding(
        "vanishing_gradient",
        tuple(layers[: len(layers) // 2]),
        profile.onset(drop),
        "warning",
        f"The gradient {verb} {drop:.2g} times smaller at {layers[0]} than at {layers[-1]}: it "
        f"shrinks {each:.2g} times a layer over {len(layers)} layers, so the first hardly learn.",
        "Initialise for the activation (He for ReLU, Glorot for tanh), replace sigmoids by ReLU or "
        "GELU, and give a deep stack residual connections or normalisation.",
        {"factor": drop, "factor_per_layer": each, "layers": len(layers)},
        keys=profile.keys,
    )


def exploding_gradient(
    evidence: Evidence, *, factor: float = 100.0, growth: float = 30.0, output: float = 30.0
) -> Finding | None:
    """The gradient grows steadily through the layers, or over time while the loss gets worse."""
    if not len(evidence.series("grad/norm").steps):
        evidence.need("grad")
    return (
        _along_depth(evidence, factor)
        or _at_initialisation(evidence, output)
        or _along_time(evidence, growth)
    )


def _along_depth(evidence: Evidence, factor: float) -> Finding | None:
    if not evidence.samples("grad") or evidence.pretrained:
        return None
    rises = [(1 / p.growth(np.s_[:1]), p) for p in _gradients(evidence)]
    rise, profile = max(rises, key=lambda item: item[0], default=(1.0, None))
    if profile is None or rise < factor:
        return None
    layers, each = profile.layers, rise ** (1 / (len(profile.layers) - 1))
    # Before a normalisation a weight's size does not matter, and a small one has a large gradient.
    following = map(evidence.layers.following.get, layers)
    normalised = 2 * sum(map(evidence.layers.normalises, following)) > len(layers)
    return Finding(
        "exploding_gradient",
        tuple(layers[: len(layers) // 2]),
        profile.samples.steps[0],
        "info"
        if normalised and (evidence.objective.moving or not evidence.progress.slow)
        else "warning",
        f"From the start the gradient is {rise:.3g} times larger at {layers[0]} than at "
        f"{layers[-1]}: it grows {each:.2g} times a layer over {len(layers)} layers.",
        "Add residual connections round the normalised layers." if normalised else _SMALLER_INIT,
        {"factor": rise, "factor_per_layer": each, "layers": len(layers)},
        keys=profile.keys,
    )


def _at_initialisation(evidence: Evidence, limit: float) -> Finding | None:
    """A model too shallow to show a trend, whose first output is huge and unrelated to labels."""
    outputs, layers = evidence.samples("activation"), evidence.layers
    losses, norms = evidence.series(evidence.loss_key).values, evidence.series("grad/norm").values
    if not (outputs and len(losses) and len(norms)) or evidence.pretrained:
        return None
    size, loss = outputs.of("rms", [layers.output])[0, 0], losses[0]
    # Random outputs have a cross-entropy near their size, and a squared error near its square.
    unrelated = 1 / CLEAR < loss / size < 2 * CLEAR or 1 / (1 + MUCH) < loss / size**2 < 1 + MUCH
    usual = np.fmax(evidence.progress.chance, 1.0)
    if not (size > limit and unrelated and norms[0] > CLEAR * limit and loss > FAR * usual):
        return None
    sizes = outputs.of("rms", layers.weighted)[0]
    gains = sizes / np.append(1.0, sizes[:-1])
    where = [layer for layer, gain in zip(layers.weighted, gains, strict=True) if gain > CLEAR]
    return Finding(
        "exploding_gradient",
        tuple(where),
        outputs.steps[0],
        "warning",
        f"From the start the signal grows on its way through the model, to an output of RMS "
        f"{size:.3g}, a loss of {loss:.3g} and a gradient norm of {norms[0]:.3g}.",
        _SMALLER_INIT,
        {"output_rms": size, "loss": loss, "norm": norms[0]},
        keys=("grad/norm", f"activation/{layers.output}/rms"),
    )


def _along_time(evidence: Evidence, growth: float) -> Finding | None:
    steps, norms = evidence.series("grad/norm")
    steps, norms = steps[norms > 0], norms[norms > 0]
    if len(norms) < 2:
        return None
    progress, tail = evidence.progress, max(1, min(len(norms) // 4, RECENT))
    usual = float(trends.nanmedian(norms[: int(np.clip(len(norms) // RECENT, 1, RECENT))]))
    ended = np.isfinite(evidence.broken_at)
    now = float(norms[-FEW:].max() if ended else trends.nanmedian(norms[-tail:]))
    # Gradients also grow as a network leaves a flat start, but then the loss falls.
    losses = evidence.series(evidence.loss_key).values[-tail:]
    losses = losses if progress.steps else losses[:0]
    last = trends.nanmax(losses) if ended else trends.nanmedian(losses)
    worse = last - progress.start > abs(progress.start) and (ended or not progress.fits)
    worse = worse and (ended or is_off_target(evidence, last))
    if not len(losses):
        growth **= 1 if ended else 3
    if not (now > growth * usual and (worse or not len(losses))):
        return None
    if (spike := first_spike(evidence)) and spike.rate_rose:
        return None  # `loss_spike` reports that the schedule is at fault.
    return Finding(
        "exploding_gradient",
        (),
        steps[np.argmax(norms > min(growth, FAR) * usual)],
        "error",
        f"The gradient norm grew from {usual:.3g} to {now:.3g}"
        + (f", and the loss from {progress.first:.3g} to {last:.3g}." if worse else "."),
        "Lower the learning rate tenfold, and clip the gradient norm near its early level.",
        {"early_norm": usual, "norm": now, "growth": now / usual},
        keys=("grad/norm", *filter(None, [evidence.loss_key])),
    )
