"""One small model in every parallel layout, and the loop that trains it."""

import contextlib
import functools
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import gradvitals as gv
from gradvitals.adapters.torch.clipping import clip_grad_norm_
from tests.distributed.ranks import WORLD

LAYOUTS = ["ddp", "fsdp", "hsdp", "tp", "fsdp+tp"]
BATCH, LIMIT = 16, 0.2


@functools.cache
def mesh(*names):
    shape = (WORLD,) if len(names) == 1 else (2, WORLD // 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def network(extra=0):
    """Its last layer has three rows, which leaves one of four ranks an empty shard."""
    torch.manual_seed(0)
    layers = {"up": nn.Linear(6, 8), "act": nn.Tanh(), "down": nn.Linear(8, 6)}
    layers |= {f"extra{i}": nn.Linear(6, 6) for i in range(extra)}
    return nn.Sequential(OrderedDict(**layers, out=nn.Linear(6, 3)))


class Setup(NamedTuple):
    model: nn.Module
    worker: int = 0
    workers: int = 1


def parallel(layout, extra=0):
    model, rank = network(extra), dist.get_rank()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout == "ddp":
        return Setup(DistributedDataParallel(model), rank, WORLD)
    if layout == "tp":
        return Setup(parallelize_module(model, mesh("tp"), plan))
    if layout == "fsdp+tp":
        parallelize_module(model, mesh("dp", "tp")["tp"], plan)
        return Setup(_shard(model, mesh("dp", "tp")["dp"]), rank // 2, 2)
    return Setup(_shard(model, mesh("dp") if layout == "fsdp" else mesh("a", "b")), rank, WORLD)


def _shard(model, over):
    fully_shard(model.up, mesh=over)
    return fully_shard(model, mesh=over)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, foreach=False)


def data(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(BATCH, 6, generator=generator), torch.randn(BATCH, 3, generator=generator)


@contextlib.contextmanager
def _unsynced(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def train(setup, optimizer, monitor, steps, *, micro=1, sync=True, spoil=None, after=None):
    """`spoil(step, x, y)` may change this worker's batch. `after(step)` follows each step."""
    model = setup.model
    for step in range(steps):
        x, y = (part.chunk(setup.workers)[setup.worker] for part in data(step))
        if spoil is not None:
            spoil(step, x, y)
        optimizer.zero_grad()
        total = 0.0
        for i, (inputs, targets) in enumerate(zip(x.chunk(micro), y.chunk(micro), strict=True)):
            with contextlib.nullcontext() if sync or i == micro - 1 else _unsynced(model):
                loss = nn.functional.mse_loss(model(inputs), targets) / micro
                loss.backward()
            total += loss.detach()
        clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        if monitor is not None:
            monitor.log({"loss": total})
        if after is not None:
            after(step)


def watched(setup, folder, steps, *, options=None, **loop):
    optimizer = adam(setup.model)
    options = {"diagnose": False} | (options or {})
    with gv.watch(setup.model, optimizer, folder, **options) as monitor:
        train(setup, optimizer, monitor, steps, **loop)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def weights(model):
    return np.concatenate([whole(p).numpy().ravel() for p in model.parameters()])


class Collectives(TorchDispatchMode):
    """The name and the bytes of each collective."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace and not any(w in str(func) for w in ("wait", "wrap")):
            tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
            self.calls.append((str(func), sum(x.nbytes for x in tensors)))
        return func(*args, **(kwargs or {}))


def assert_same_run(run, reference, kinds):
    for key in ("loss", "grad/norm", "grad_applied/norm", "update/ratio", "param/norm"):
        np.testing.assert_array_equal(run.series(key).steps, reference.series(key).steps, key)
        np.testing.assert_allclose(
            run.series(key).values, reference.series(key).values, rtol=1e-5, err_msg=key
        )
    np.testing.assert_array_equal(run.examples().values, reference.examples().values)
    for kind in kinds:
        pairs = zip(run.tables(kind), reference.tables(kind), strict=True)
        for (step, table), (_, expected) in pairs:
            assert table.names == expected.names
            for column in ("size", "nans", "infs", "zeros"):
                np.testing.assert_array_equal(table.column(column), expected.column(column), kind)
            # Rounding is relative to an array's values, not to a mean or a minimum near zero.
            size = np.where(expected.column("abs_max") > 0, expected.column("abs_max"), 1)
            for column in ("mean", "std", "min", "max", "abs_mean", "rms"):
                np.testing.assert_allclose(
                    table.column(column) / size,
                    expected.column(column) / size,
                    atol=2e-5,
                    err_msg=f"{kind} {column} at step {step}",
                )
