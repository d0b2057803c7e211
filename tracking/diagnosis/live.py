"""The diagnosis of a run that is still being written."""

from typing import Any

from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.run import Run


class Live:
    """Takes the keyword arguments of `diagnose`, and reports each finding once."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def due(self, step: int) -> bool:
        """Whether it is worth looking again, now that the run has reached this step."""
        return False

    def check(self, run: Run) -> list[Finding]:
        """Log and return the warnings and errors that have not been reported yet."""
        return []
