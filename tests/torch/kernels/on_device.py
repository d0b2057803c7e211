"""Tests of the accelerators' path. test_triton.py runs them interpreted, and on a GPU if any."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from triton.runtime.jit import KernelInterface

import gradvitals as gv
from benchmarks.counting import Operations, with_gradients
from gradvitals.adapters import torch as gvt
from gradvitals.adapters.torch.backend import BACKEND
from gradvitals.core.backend import HOST
from gradvitals.core.units import profile_in_blocks, unit_figures
from tests.core.helpers import assert_describes

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.filterwarnings("error::gradvitals.VitalsWarning")


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that Triton is asked to launch."""
    found, launcher = [], KernelInterface.__getitem__
    monkeypatch.setattr(
        KernelInterface,
        "__getitem__",
        lambda k, grid: found.append(k.fn.__name__) or launcher(k, grid),
    )
    return found


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


def wide(x):
    return x.detach().cpu().to_dense().double().numpy()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout(dtype, launches):
    x = noise(40, 30, 25, dtype=dtype)
    troubled = x.clone()
    troubled[20, 3, :4] = torch.tensor([np.nan, np.inf, 0, torch.finfo(dtype).max])
    flat = x.view(-1)
    views = [x, troubled, x + 50, x * 0, x.permute(2, 0, 1), flat[1:], flat[3::7], x[::2, 1:, ::3]]
    views += [x[0, 0].expand(9, 25), flat[5].expand(3, 4), flat[:0], flat[7], x.double()]
    views += [x[0].relu().to_sparse()]
    for found, view in zip(gv.summarize(views).values(), views, strict=True):
        assert_describes(found.to_dict(), wide(view))
        assert gv.histogram(view).tally.tolist() == gv.histogram(wide(view)).tally.tolist()
    assert {"moment_partials", "tally"} <= set(launches)
    finite = [x, *views[2:]]
    wanted = np.sqrt(sum((wide(view) ** 2).sum() for view in finite))
    assert float(gv.global_norm(finite)) == pytest.approx(wanted, rel=1e-6)


def test_counts_beyond_2_to_the_24():
    x = torch.zeros(2**24 + 3, dtype=torch.bfloat16, device=DEVICE)
    x[:2] = torch.tensor([np.nan, 3])
    found = gv.stats(x).to_dict()
    assert (found["zeros"], found["nans"], found["norm"]) == (2**24 + 1, 1, pytest.approx(3))


def test_one_launch_for_each_dtype_and_few_operations(launches):
    counted = []
    for count in (2, 12):
        tensors = [nn.Parameter(noise(n + 1, 3, dtype=d)) for n in range(count) for d in DTYPES[:2]]
        launches.clear()
        with Operations() as seen:
            gv.summarize(tensors)
        counted.append(seen.calls)
    assert launches == ["moment_partials"] * 2 + ["merge_moments"]
    assert counted[0] == counted[1] <= 40


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limit", [1.0, 1e-3, np.inf])
def test_clipping_rounds_once(dtype, limit):
    large = torch.finfo(dtype).max / 8
    grads = [noise(9000, dtype=dtype) * large, noise(20, 7, dtype=dtype).T, noise(5, 6)[:, ::2]]
    before, params = list(map(wide, grads)), with_gradients(grads)
    norm, version = np.sqrt(sum((x**2).sum() for x in before)), grads[0]._version
    gvt.clip_grad_norm_(params, limit)
    assert grads[0]._version > version or limit == np.inf
    for grad, x in zip(grads, before, strict=True):
        info = torch.finfo(grad.dtype)
        wanted = x * min(limit / norm, 1)
        np.testing.assert_allclose(wide(grad), wanted, info.eps / 2 + 1e-7, info.tiny * info.eps)


def test_a_nan_poisons_no_other_gradient():
    params = with_gradients([noise(2) * 9, noise(1) * np.nan])
    assert gvt.clip_grad_norm_(params, 1).isnan()
    assert torch.equal(params[0].grad, noise(2) * 9)


@pytest.mark.parametrize(("shape", "axis"), [((70, 40), -1), ((5, 19, 40), -1), ((6, 9, 7, 5), 1)])
def test_unit_figures(shape, axis, launches):
    x = noise(*shape, dtype=torch.bfloat16).movedim(axis, -1)
    x[..., 0], x[..., 1], x[..., 2], x[..., 3] = 0, -5, x[..., 4], x[..., 3].sign()
    x = x.movedim(-1, axis)
    wanted = unit_figures(wide(x), axis, (-1.0, 1.0))
    assert wanted[:6].all()
    np.testing.assert_allclose(wide(unit_figures(x, axis, (-1.0, 1.0))), wanted, 1e-5)
    assert "unit_profile" in launches


@pytest.mark.parametrize("shape", [(9001, 6), (3, 2100, 6)])
def test_a_long_activation_is_split_among_programs(shape, launches):
    x = noise(*shape) + torch.linspace(0, 9, shape[0], device=DEVICE).view(
        -1, *[1] * len(shape[1:])
    )
    x[..., 0], x[..., 1], x[..., 2] = 0.3, x[..., 1] * 1e30, x[..., 3]
    x.view(-1, 6)[-1, 4] = np.nan
    limits = -1.0, 1.0, 3.0
    found = wide(BACKEND.unit_profile(x[None], limits))
    with np.errstate(all="ignore"):
        wanted = profile_in_blocks(wide(x[None]), limits, HOST).per_unit
    np.testing.assert_allclose(found[:5], wanted[:5], 1e-5, 1e-6)
    assert (found[..., 2] == found[..., 3]).all() and launches[-1] == "merge_profiles"


def train(folder, depth, width, batch, launches):
    """A watched step's operations and kernel launches beyond those of a plain one, and its run."""
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    model, x = nn.Sequential(*layers).to(DEVICE), noise(batch, width)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        launches.clear()
        with Operations() as seen:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return seen.launches + len(launches)

    plain = step()
    with gv.watch(model, optimizer, folder, every=1, diagnose=False):
        return step() - plain, gv.load(folder)


def test_a_sampled_step_needs_a_few_launches_for_each_module(tmp_path, launches):
    def added(depth, width):
        return train(tmp_path / f"{depth}-{width}", depth, width, 8, launches)[0]

    small = added(2, 8)
    assert added(3, 8) - small <= 2 * 6
    assert added(2, 160) <= small + 4


def test_a_watched_run_agrees_with_the_portable_code(tmp_path, monkeypatch, launches):
    train(tmp_path / "fused", 2, 24, 50, launches)
    assert {"moment_partials", "tally", "unit_profile"} <= set(launches)
    monkeypatch.setenv("GRADVITALS_KERNELS", "0")
    train(tmp_path / "portable", 2, 24, 50, launches)
    assert not launches
    fused, portable = gv.load(tmp_path / "fused"), gv.load(tmp_path / "portable")
    for kind in portable.kinds:
        found, wanted = fused.table(kind), portable.table(kind)
        np.testing.assert_allclose(found.data, wanted.data, 1e-5, 1e-6 * wanted.column("rms").max())
        np.testing.assert_array_equal(fused.histograms(kind)[1], portable.histograms(kind)[1])


def test_a_kernel_that_computes_wrongly_is_dropped_with_one_warning():
    code = f"""
import torch, triton.language as tl, gradvitals as gv
tl.sqrt = tl.abs
for _ in range(2):
    print(round(float(gv.stats(torch.tensor([3.0, 4.0], device="{DEVICE}")).norm), 5))
"""
    words = [sys.executable, "-W", "always", "-c", code]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["5.0"] * 2
    assert done.stderr.count("gave wrong values for torch.float32 in its self-check") == 1
