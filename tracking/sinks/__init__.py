"""Places other than the run's own store to which a monitor sends each step.

Making a sink creates no file and touches no run, so every rank can make the same ones.
"""

from gradvitals.tracking.sinks.console import ConsoleSink
from gradvitals.tracking.sinks.csv import CSVSink
from gradvitals.tracking.sinks.jsonl import JSONLinesSink
from gradvitals.tracking.sinks.protocol import Sink
from gradvitals.tracking.sinks.tensorboard import TensorBoardSink
from gradvitals.tracking.sinks.wandb import WandbSink

__all__ = ["CSVSink", "ConsoleSink", "JSONLinesSink", "Sink", "TensorBoardSink", "WandbSink"]
