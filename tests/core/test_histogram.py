import numpy as np
import pytest

import gradvitals as gv
from gradvitals.core.histogram import EDGES, shares_lost, shifted
from tests.core.helpers import DTYPES, INF, NAN, f32


def parts(h):
    return h.counts, h.zeros, h.nans, h.infs, h.estimated


def assert_counts(found, x):
    x = np.abs(x) if x.dtype.kind == "c" else x.astype(np.float64)
    edges, finite = EDGES[len(EDGES) // 2 :], x[np.isfinite(x)]
    negative, positive = (np.histogram(v[v > 0], edges)[0] for v in (-finite, finite))
    np.testing.assert_array_equal(found[0], np.concatenate([negative[::-1], positive]))
    assert list(found[1:]) == [np.sum(x == 0), np.isnan(x).sum(), np.isinf(x).sum(), False]


def test_every_power_of_two_and_its_neighbours(lib):
    powers = (2.0 ** np.arange(-125, 128)).astype(np.float32)
    x = np.concatenate(
        [powers, np.nextafter(powers, 0), -powers, f32(0, -0.0, NAN, INF, -INF, 1e-42)]
    )
    assert_counts(lib(lambda x: parts(gv.histogram(x)), x), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(lib, dtype):
    x = np.array([[-300, 0, 0.5], [2 - 1e-12, NAN, 3]]).astype(dtype)
    assert_counts(lib(lambda x: parts(gv.histogram(x)), x), x)


def test_histograms_merge(lib, rng):
    arrays = [
        np.asarray(rng.standard_normal(s) ** 9, np.float32) for s in [(), (0,), (7, 3), 200_000]
    ]

    def merged(arrays):
        first, *rest = map(gv.histogram, arrays)
        return parts(first.merge(*rest))

    assert_counts(lib(merged, arrays), np.concatenate(arrays, axis=None))


def test_a_sample_is_marked_and_visits_every_column(lib, rng):
    x = rng.standard_normal((4096, 64), np.float32)
    x[:, 0] = 0
    counts, zeros, *_, estimated = lib(lambda x: parts(gv.histogram(x, sample=4096)), x)
    assert estimated
    assert zeros == pytest.approx(4096, rel=0.05)
    assert np.abs(counts - gv.histogram(x).counts).max() < 0.03 * x.size


def test_shares_lost_agree_with_a_cast(rng):
    x = (2.0 ** rng.integers(-40, 30, 5000) * 1.5).astype(np.float32)
    with np.errstate(over="ignore"):
        cast = x.astype(np.float16)
    assert shares_lost(gv.histogram(x).tally, "float16") == (
        np.mean(cast == 0),
        np.isinf(cast).mean(),
    )


def test_shifting_equals_scaling(rng):
    x = rng.standard_normal(100)
    np.testing.assert_array_equal(
        shifted(gv.histogram(x * 1024).tally, 1 / 1024), gv.histogram(x).tally
    )
