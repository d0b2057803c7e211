"""The diagnosis of a run that is still being written."""

import logging
import time
from typing import Any

from gradvitals.tracking.diagnosis.engine import Examiner
from gradvitals.tracking.diagnosis.finding import Finding
from gradvitals.tracking.run import Run

_LOG = logging.getLogger("gradvitals")
_SHARE = 0.01
"""The share of the run's time that looking may take."""
_LEAST_STEPS, _GROWTH = 10, 1.02


class Live:
    """Takes the keyword arguments of `diagnose`, and reports each finding once."""

    def __init__(self, **options: Any) -> None:
        self._examiner = Examiner(**options)
        self._reported: set[str] = set()
        self._looked_at = 0
        self._rested_at = 0.0
        self._began: float | None = None

    def due(self, step: int) -> bool:
        """Whether it is worth looking again, now that the run has reached this step."""
        near = self._looked_at <= step < self._looked_at * _GROWTH + _LEAST_STEPS
        if near or time.monotonic() < self._rested_at:
            return False
        # The caller opens the run next, and that is part of the cost.
        self._looked_at, self._began = step, time.thread_time()
        return True

    def check(self, run: Run) -> list[Finding]:
        """Log and return the warnings and errors that have not been reported yet."""
        began, self._began = self._began or time.thread_time(), None
        try:
            problems = self._examiner.examine(run).problems
        finally:
            self._rested_at = time.monotonic() + (time.thread_time() - began) / _SHARE
        # A fault that spreads to more layers is the same fault.
        fresh = [f for f in problems if f.kind not in self._reported]
        self._reported.update(finding.kind for finding in fresh)
        for finding in fresh:
            level = logging.ERROR if finding.severity == "error" else logging.WARNING
            _LOG.log(level, "%s", "\n  ".join([finding.title, *finding.details()]))
        return fresh
