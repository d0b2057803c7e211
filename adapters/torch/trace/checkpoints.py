"""Convert tensors to and from NumPy, and read torch checkpoints with `weights_only=True`."""

import functools
import pickle
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from gradvitals.adapters.torch.tensors import dotted, tensors_with_path
from gradvitals.comparison.checkpoints import Checkpoint, Entry
from gradvitals.core.backend import Array
from gradvitals.core.errors import warnings_ignored
from gradvitals.core.tree import ROOT

_BITS = {1: torch.uint8, 2: torch.int16}


def to_numpy(x: Tensor) -> Array:
    """A copy on the host, in the tensor's own dtype even where that is bfloat16 or float8."""
    x = x.detach()
    if x.is_meta:
        raise ValueError("a tensor on the meta device has no values: load the weights first")
    if hasattr(x, "full_tensor"):
        x = x.full_tensor()
    if x.is_quantized:
        x = x.dequantize()
    if x.is_nested:
        x = x.to_padded_tensor(0.0)
    if x.layout is not torch.strided:
        x = x.to_dense()
    x = x.to("cpu", copy=True, memory_format=torch.contiguous_format)
    narrow = getattr(ml_dtypes, str(x.dtype).removeprefix("torch."), None)
    if narrow is None or not x.is_floating_point():
        return x.numpy(force=True)
    return x.view(_BITS[x.element_size()]).numpy().view(narrow)


def from_numpy(values: Array, like: Tensor) -> Tensor:
    """A new tensor with the dtype and device of `like`."""
    native = values.dtype.type.__module__ == "numpy"
    copied = np.array(values, dtype=None if native else np.float32, order="C")
    return torch.from_numpy(copied).to(like.device, like.dtype)


def read_torch(path: Path) -> Checkpoint:
    """The tensors of a file from `torch.save`, by dotted path. Other values are left out."""
    try:
        with warnings_ignored():
            tree = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        found = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and found:
            raise ValueError(
                f"{path} holds a pickled {found[1]}, and only weights are ever loaded: "
                "save model.state_dict() instead"
            ) from None
        raise ValueError(
            f"{path} is truncated, or not a torch file that holds only weights "
            f"({type(error).__name__}): save model.state_dict() again"
        ) from error
    try:
        found_tensors = list(tensors_with_path(tree))
    except RecursionError:
        raise ValueError(f"{path} is nested without end: save a flat state_dict") from None
    entries = {}
    for keys, x in found_tensors:
        name = dotted(keys) or ROOT
        if name in entries:
            raise ValueError(f"{path} holds two tensors named {name!r}: rename one of their keys")
        entries[name] = Entry(tuple(x.shape), functools.partial(to_numpy, x))
    return Checkpoint(entries)
