"""Trace models, compare them and copy weights between them."""

import os
from pathlib import Path

from gradvitals.tracking.comparison import checkpoints
from gradvitals.tracking.comparison.checkpoints import Checkpoint


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A lazy, ordered mapping from names to NumPy arrays.

    It reads .safetensors, sharded checkpoints with an index, .npz, and torch files weights-only.
    """

    def read_torch(file: Path) -> Checkpoint:
        from gradvitals.adapters.torch.checkpoints import read_torch

        return read_torch(file)

    return checkpoints.open_checkpoint(path, read_torch)
