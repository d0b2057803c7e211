"""Decide whether a Triton kernel can run, and check each against the portable code before use."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradvitals.adapters.torch.devices import TorchDevices, capturing_graph, move
from gradvitals.core.backend import HOST, Array, quiet
from gradvitals.core.blocks import reduce_in_blocks
from gradvitals.core.cpu import SWITCH, kernels_allowed
from gradvitals.core.digest import Part, in_blocks
from gradvitals.core.errors import first_line, warn_user
from gradvitals.core.histogram import TALLY
from gradvitals.core.moments import MOMENTS
from gradvitals.core.stats import FIELDS, Stats
from gradvitals.core.units import profile_in_blocks

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Triton reads this when it is imported. Its interpreter can only follow addresses on the host.
_INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
_failed: set[torch.device] = set()
_checked: set[tuple[str, torch.device, torch.dtype]] = set()


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _is_recent(device: torch.device) -> bool:
    """Triton's atomics do not compile below compute capability 7.0."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return not is_nvidia or torch.cuda.get_device_capability(device) >= (7, 0)


def interpreting() -> bool:
    """Whether CPU tensors take the path of accelerators, through Triton's interpreter."""
    return _INTERPRETED and _installed() and kernels_allowed()


def available(device: torch.device) -> bool:
    """Whether kernels may be launched on a device now."""
    return (
        device.type == ("cpu" if _INTERPRETED else "cuda")
        and device not in _failed
        and _installed()
        and kernels_allowed()
        and _is_recent(device)
        and not torch.compiler.is_compiling()
        and not capturing_graph()
    )


def run(name: str, tensors: Sequence[Tensor], *arguments: Any) -> Any:
    """Call a function of `launch`. If it cannot be used, warn once and return None."""
    device = tensors[0].device
    if not available(device):
        return None
    try:
        function = getattr(importlib.import_module(f"{__package__}.launch"), name)
        for dtype in {x.dtype for x in tensors}:
            if (name, device, dtype) not in _checked:
                # On a thread of its own, the check is outside the user's autocast and dispatch
                # modes, to which its NaNs and operations would look like the model's.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(_check, name, function, device, dtype).result()
                _checked.add((name, device, dtype))
        return function(tensors, *arguments)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        _failed.add(device)
        reason = first_line(error)
        warn_user(
            f"the Triton kernels cannot be used on {device} ({reason}), so slower PyTorch "
            f"operations are. The results stay right. {SWITCH}=0 silences this"
        )
        return None


@quiet
def _check(name: str, function: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless a kernel agrees with the portable code, run in NumPy, on awkward values."""
    if name == "add_digests":
        _check_digests(function, device)
        return
    noise = torch.from_numpy(np.random.default_rng(0).standard_normal(20_000, np.float32))
    limits = torch.finfo(dtype)
    odd = noise.new_tensor([0.0, np.nan, np.inf, -np.inf, limits.max / 2, limits.tiny])
    made = [noise, noise + 100, torch.cat([odd, noise]), noise * (limits.tiny * 64)]
    made = [x.to(dtype) for x in made]
    moved = [move(x, device) for x in made]
    tensors, arrays = (
        [*xs, xs[0][1:], xs[1][::3]] for xs in (moved, [x.float().numpy() for x in made])
    )

    def on_host(x: Tensor) -> Array:
        return TorchDevices(Tensor.numpy).fetch([x.double()])()[0]

    slack: Array = 0.0
    if name == "moment_records":
        found, wanted = (
            np.stack([getattr(Stats(records), field) for field in FIELDS])
            for records in (on_host(function(tensors)), reduce_in_blocks(MOMENTS, arrays, HOST))
        )
        slack = np.outer(np.equal(FIELDS, "mean"), 1e-6 * wanted[FIELDS.index("rms")])
    elif name == "histogram_records":
        found, wanted = on_host(function(tensors)), reduce_in_blocks(TALLY, arrays, HOST)
    elif name == "multiply_":
        factor = move(noise.new_tensor([0.5, 0.3], dtype=torch.float64), device)
        wanted = (made[2].float() * 0.5 * 0.3).to(dtype).double().numpy()
        found, slack = on_host(function([moved[2].clone()], factor)[0]), limits.tiny
    else:
        # The last two are split: by their positions, and by their examples.
        bounds, shapes = (-1.0, 1.0, 2.0), [(2, 10, 20, 50), (1, 2, 2500, 4), (1, 10_000, 2)]
        shapes = shapes[:1] if _INTERPRETED else shapes
        profiles = (profile_in_blocks(arrays[0].reshape(s), bounds, HOST) for s in shapes)
        wanted = np.concatenate([profile.per_unit for profile in profiles], None)
        found = np.concatenate(
            [on_host(function([moved[0].view(s)], bounds)) for s in shapes], None
        )
        slack = 1e-4
    if not np.allclose(found, wanted, rtol=1e-5, atol=slack, equal_nan=True):
        raise RuntimeError(f"{name} gave wrong values for {dtype} in its self-check")


def _check_digests(function: Any, device: torch.device) -> None:
    noise = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, 5000)
    arrays = [noise.view(dtype) for dtype in ("i1", "i2", "i4", "i8")]
    moved = [move(torch.from_numpy(x), device) for x in arrays]
    rows = [(x.data_ptr(), len(x), 1, x.itemsize, i, 7, 100, i) for i, x in enumerate(moved)]
    table = function([moved[2].new_zeros((4, 2))], rows)
    wanted = in_blocks([Part(i, x, 7, 100, i) for i, x in enumerate(arrays)], 4, HOST)
    if not np.array_equal(TorchDevices(Tensor.numpy).fetch([table])()[0], wanted):
        raise RuntimeError("add_digests gave wrong values in its self-check")
