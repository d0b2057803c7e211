"""What an adapter finds in a training script, for `gradvitals check`."""

from collections.abc import Callable
from typing import NamedTuple

from gradvitals.tracking.checks.subject import Subject


class FirstStep(NamedTuple):
    """A script as it was just before its first update."""

    subject: Callable[[], Subject]
    accumulation: int = 1
    passes_without_update: int = 0
    """If the script's optimizer never stepped: how many backward passes it made."""
    others: tuple[str, ...] = ()
    """The classes of the models that other optimizers train."""
