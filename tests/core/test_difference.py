import numpy as np
import pytest

from gradvitals.core.difference import difference, outside
from tests.core.helpers import INF, NAN, f32


@pytest.mark.parametrize(("size", "scale"), [(50, 1e-25), (50, 1e25), (1_100_000, 1)])
def test_against_float64(lib, rng, size, scale):
    a = rng.standard_normal(size, "f4") * np.float32(scale)
    b = a + rng.standard_normal(size, "f4") * np.float32(scale / 100)
    found = lib(difference, a, b)
    ulps = np.max(np.abs(a.astype("f8") - b) / np.spacing(np.abs(a)))
    a, b = a.astype("f8"), b.astype("f8")
    error = np.linalg.norm(a - b) / np.linalg.norm(a)
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    wanted = [
        np.abs(a - b).max(),
        np.abs(a - b).argmax(),
        error,
        cosine,
        -20 * np.log10(error),
        ulps,
        0,
    ]
    np.testing.assert_allclose(found, wanted, rtol=2e-6)


def test_nonfinite_positions(lib):
    a, b = f32(NAN, INF, INF, 1, 2), f32(NAN, INF, -INF, NAN, 2)
    found, count = lib(lambda a, b: (difference(a, b), outside(a, b, 0, 0)), a, b)
    assert (found.nonfinite, count, found.max_abs, found.snr_db) == (2, 2, 0, INF)


def test_ulps_are_those_of_the_coarser_dtype(lib):
    assert lib(difference, f32(1, 4), np.array([1, 4 + 2**-4], "bfloat16")).ulps == 2
