"""What a sink has to do."""

from typing import Protocol, runtime_checkable

from gradvitals.tracking.records import Snapshot


@runtime_checkable
class Sink(Protocol):
    """Receives steps on the main rank, from a thread of the monitor's.

    A step comes once the next has begun. It comes again if more is logged for it after that, and
    steps go back when training does. An exception becomes one warning.

    A sink with a true attribute `synchronous` instead gets each part of a step at once, on the
    training thread, which then waits for the device.
    """

    def write(self, snapshot: Snapshot) -> None: ...

    def close(self) -> None: ...
