"""When the CPU kernels are used, and that they are safe beside threads and forks."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import gradvitals as gv
from tests.core.helpers import assert_describes

pytestmark = pytest.mark.filterwarnings("error::gradvitals.VitalsWarning")


def run(code):
    words = [
        sys.executable,
        "-W",
        "always",
        "-c",
        f"import sys, numpy as np, gradvitals as gv\n{code}",
    ]
    return subprocess.run(words, capture_output=True, text=True, check=True, timeout=200)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    rows = list(every.reshape(512, -1))
    with np.errstate(invalid="ignore"):
        for found, row in zip(gv.summarize(rows, compile=True).values(), rows, strict=True):
            assert_describes(found.to_dict(), row)
        assert gv.histogram(every).tally.tolist() == gv.histogram(every.astype("f8")).tally.tolist()


def test_views_and_arrays_that_no_kernel_reads(rng):
    x = rng.standard_normal((300, 40), np.float32)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1)
    views = [x, x.T, x[::-1, 0], x[::2, ::3], x.astype(">f4"), unaligned, x[:0], x[0, 0]]
    negated = torch.from_numpy(x * 1j).conj().imag
    for arrays in (views, [negated, torch.from_numpy(x)[0, 0].expand(5, 5)]):
        summary = gv.summarize(arrays, compile=True)
        for found, view in zip(summary.values(), arrays, strict=True):
            wanted = view.numpy(force=True) if torch.is_tensor(view) else np.asarray(view)
            assert_describes(found.to_dict(), wanted)
            assert gv.histogram(view).tally.tolist() == gv.histogram(wanted.copy()).tally.tolist()


def test_the_norm_does_not_depend_on_the_path(rng, monkeypatch):
    x = [rng.standard_normal(n, np.float32) for n in (3, 2_000_001)]
    gv.summarize([], compile=True)
    fused = gv.global_norm(x)
    monkeypatch.setenv("GRADVITALS_KERNELS", "0")
    assert gv.global_norm(x) == pytest.approx(fused, rel=1e-13)


def test_calls_from_several_threads(rng):
    arrays = [rng.standard_normal(1_500_000, np.float32) * n for n in range(1, 7)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: gv.summarize(x, compile=True).total(), arrays))
    for stats, x in zip(found, arrays, strict=True):
        assert_describes(stats.to_dict(), x)


def test_small_calls_compile_nothing_and_large_ones_survive_a_fork_and_the_exit():
    done = run("""
import atexit, os, torch
torch.set_num_threads(2)
x = torch.ones(1 << 22)
gv.summarize(x), gv.global_norm(x), gv.histogram(x)
assert "numba" not in sys.modules
for _ in range(8):
    assert gv.global_norm(x) == gv.global_norm(x.numpy()) == 2048
assert "numba" in sys.modules
if not (child := os.fork()):
    os._exit(int(gv.global_norm(x) != 2048))
assert os.waitpid(child, 0)[1] == 0
atexit.register(lambda: print(gv.global_norm(x).item(), gv.global_norm(x.numpy())))
""")
    assert done.stdout == "2048.0 2048.0\n"
    assert "VitalsWarning" not in done.stderr


def test_a_script_that_has_replaced_print():
    done = run("""
import builtins
builtins.print = quiet = lambda *_: None
gv.summarize(np.ones(4), compile=True)
assert builtins.print is quiet and "gradvitals.core.numba_kernels" in sys.modules
""")
    assert "VitalsWarning" not in done.stderr


@pytest.mark.parametrize(("missing", "warnings"), [("numba", 0), ("llvmlite", 1)])
def test_without_a_working_numba(missing, warnings):
    done = run(f"""
sys.modules["{missing}"] = None
for _ in range(2):
    print(gv.summarize(np.ones(4), compile=True)["array"].norm)
""")
    assert done.stdout.split() == ["2.0"] * 2
    assert done.stderr.count("VitalsWarning: the numba kernels cannot run") == warnings
