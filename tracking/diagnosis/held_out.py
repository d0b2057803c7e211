"""How the model has done in the script's evaluations, and in its tests after training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.diagnosis.scales import CLEAR, LITTLE, SETTLED

NOISE_OF_ACCURACY = 0.02


def skill(evidence: Evidence, scores: Mapping[str, Any]) -> float:
    """How a model that fits its training data did in an evaluation: from 0, a guess, to 1."""
    progress, chance = evidence.progress, evidence.progress.chance / evidence.objective.factor
    if evidence.objective.kind != "classes":
        held = float(scores.get("val_loss", "nan")) if progress.thriving else np.nan
        # The loss may fall so fast that only its very first value is an untrained model's.
        return 0.0 if progress.start < held < (1 + LITTLE) * progress.first else progress.kept(held)
    if not progress.end < progress.chance / CLEAR:
        return np.nan
    right = float(scores.get("val_accuracy", np.exp(-float(scores.get("val_loss", "nan")))))
    return float((right - np.exp(-chance)) / -np.expm1(-chance))


def ends_with_trained_weights(evidence: Evidence) -> bool:
    lasts = last_weights(evidence)[-1:]
    return any(x["step"] is not None or (x["way"] or 0) > 1 - LITTLE for x in lasts)


def setback(evidence: Evidence) -> str:
    """A clause, if all that the script tests after training is far worse than its validation.

    A script that tries pruning or corrupted data begins with a test that does well.
    """
    tests = [x for x in evidence.after_training("eval_inputs") if x.get("is_extra")]
    if not tests or any(x.get("examples", 0) < SETTLED for x in tests):
        return ""
    said = []
    for key, name in (("val_accuracy", "an accuracy"), ("val_loss", "a loss")):
        own = [float(x[key]) for x in tests if key in x]
        steps, values = evidence.series(key)
        # An only score may be the test's own.
        if len(own) == len(tests) and len(usual := values[-1:]) and steps[0] < evidence.last_step:
            if key == "val_accuracy":
                far = max(own) < usual[0] - LITTLE
            else:
                far = min(own) > usual[0] + max(abs(usual[0]), LITTLE * evidence.progress.scale)
            text = f"the test after training has {name} of {own[-1]:.3g}"
            said.append(f"{text}, where validation had {usual[0]:.3g}" * bool(far))
    return said[0] if said and all(said) else ""


def last_weights(evidence: Evidence) -> list[dict[str, Any]]:
    """The `Place` of each set of weights that was evaluated after the last step."""
    return next(iter(evidence.after_training("last_weights")), [])
