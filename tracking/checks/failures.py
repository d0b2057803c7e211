"""Why an experiment gave no answer: the user's code refused it, or gradvitals failed."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from gradvitals.core.errors import is_deliberate
from gradvitals.tracking.diagnosis.evidence import MissingData

R = TypeVar("R")
_EXPERIMENTING = tuple(
    f"gradvitals.{name}"
    for name in (
        *("tracking.checks.", "adapters.torch.check.", "adapters.arrays"),
        *(f"adapters.torch.record.{name}" for name in ("operations", "tape", "contained")),
    )
)


class Obstacle(MissingData):
    """A check applies to this model and cannot be made, so finding nothing is inconclusive."""


def as_user(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call the user's code, or make a call on its behalf. What that raises is not our failure."""
    return function(*args, **kwargs)


def is_ours(error: BaseException) -> bool:
    """Whether an error is a fault in gradvitals. The checks' code also runs inside the user's."""
    frames = [
        frame
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_EXPERIMENTING)
    ]
    return not (is_deliberate(error) or (frames and frames[-1].f_code is as_user.__code__))
