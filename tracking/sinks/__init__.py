"""Places other than the run's own store to which a monitor sends each step."""

from gradvitals.tracking.sinks.protocol import Sink

__all__ = ["Sink"]
