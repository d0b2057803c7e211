"""The paths that large tensors, compilation and accelerators take."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradvitals as gv
from gradvitals.adapters import torch as gvt
from gradvitals.adapters.torch.backend import BACKEND, TorchBackend
from gradvitals.core.backend import Backend
from tests.core.helpers import assert_describes

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def tensors():
    torch.manual_seed(0)
    found = [torch.randn(n) for n in [(1100, 1001), (600, 512), (5,), (5,), (), (0,)]]
    found[1][3, :2] = torch.tensor([np.nan, 1e30])
    return [*found, found[0].T, torch.randn(400_000).sign() / 10, torch.randn(300_000).relu()]


def assert_summary(summary, arrays):
    for found, x in zip(summary.values(), arrays, strict=True):
        assert_describes(found.to_dict(), x.double().cpu().numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change", [torch.relu, torch.exp, torch.round, lambda x: -x.relu(), lambda x: x + 0.1]
)
def test_the_primitives_equal_the_portable_ones(dtype, change):
    rows = change(torch.randn(1, 256 * 200, generator=torch.Generator().manual_seed(0))).to(dtype)
    wanted = Backend(BACKEND.xp).row_sums(rows.double())
    np.testing.assert_allclose(torch.stack(BACKEND.row_sums(rows)), torch.stack(wanted), 1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_the_branch_free_path(monkeypatch, device):
    monkeypatch.setattr(TorchBackend, "on_host", lambda self, x: False)
    arrays = [x.to(device) for x in tensors()]
    summary = gv.summarize(arrays)
    assert summary.packed.device.type == device
    assert_summary(summary, arrays)
    assert (
        gv.histogram(arrays[0]).tally.tolist()
        == gv.histogram(arrays[0].cpu().numpy()).tally.tolist()
    )


def test_one_compilation_serves_all_shapes():
    arrays = tensors()
    assert_summary(gv.summarize(arrays, compile=True), arrays)
    more = [nn.Parameter(torch.randn(n)) for n in [(777, 333), (2, 300_001)]]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_summary(gv.summarize(more, compile=True), [p.detach() for p in more])
    from gradvitals.adapters.torch.compiled import COMPILED

    assert COMPILED._fused is not None


def test_without_a_compiler_it_warns_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = """
import torch, gradvitals as gv
for _ in range(2):
    print(float(gv.summarize(torch.ones(2**20), compile=True)["array"].norm))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1024.0"] * 2
    assert done.stderr.count("VitalsWarning: compile=True cannot compile") == 1


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and not function.is_view
            and not function._schema.is_mutable
        ):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_temporary_is_the_size_of_a_large_array(device):
    x = torch.ones(5000, 4000, dtype=torch.bfloat16, device=device).T
    x[0, 0] = np.nan
    with Allocations() as seen:
        gv.summarize(x), gv.global_norm(x), gv.histogram(x)
    assert seen.largest < x.numel() / 4


def train(model, optimizer, device, steps):
    clippers = [kind(model.parameters()) for kind in (gvt.AutoClip, gvt.ZClip, gvt.AGC)]
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.ones(4, 3, device=device)).square().mean()
        loss.backward()
        gvt.clip_grad_norm_(model.parameters(), 1.0)
        for clip in clippers:
            clip()
        optimizer.step()
    return loss


@pytest.mark.filterwarnings("error::gradvitals.VitalsWarning")
def test_a_device_is_never_read_and_a_step_is_one_transfer(tmp_path, monkeypatch):
    """A meta tensor raises on any read. Only the transfer, which needs values, is stood in for."""
    transfers = []

    def fetch(self, arrays):
        transfers.append(len(arrays))
        return lambda: [np.zeros(x.shape) for x in arrays]

    monkeypatch.setattr(TorchBackend, "fetch", fetch)
    model = nn.Sequential(nn.Linear(3, 40_000), nn.Tanh(), nn.Linear(40_000, 2)).to("meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gv.watch(
        model, optimizer, tmp_path, every=2, update_budget=1e5, diagnose=False
    ) as monitor:
        loss = train(model, optimizer, "meta", 3)
        assert len(transfers) == 3
        monitor.log({"loss": loss, "accuracy": gv.metrics.accuracy(*[loss[None]] * 2)})
    assert len(transfers) == 4
    assert gv.load(tmp_path).steps("activation").tolist() == [0, 2]
    for clip in (gv.clip_by_global_norm, gv.clip_by_norm, gv.clip_by_value):
        assert clip(gvt.named_gradients(model), 1.0, on_nonfinite="zero")[1].norm.is_meta


@cuda
@pytest.mark.filterwarnings("error::gradvitals.VitalsWarning")
def test_cuda_never_waits_and_agrees_with_the_cpu(tmp_path):
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gv.watch(model, optimizer, tmp_path / device) as monitor:
            torch.cuda.set_sync_debug_mode("error")
            try:
                monitor.log({"loss": train(model, optimizer, device, 3)})
            finally:
                torch.cuda.set_sync_debug_mode("default")
    on_cpu, on_cuda = gv.load(tmp_path / "cpu"), gv.load(tmp_path / "cuda")
    for key in ("loss", "grad/norm", "grad/0.weight/std", "activation/1/spread"):
        np.testing.assert_allclose(
            on_cuda.series(key).values, on_cpu.series(key).values, 1e-4, 1e-7
        )
    assert on_cuda.series("memory/peak_allocated").values[0] > 0
