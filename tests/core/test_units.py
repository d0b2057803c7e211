import numpy as np
import pytest

from gradvitals.core.units import UNIT_FIGURES, unit_figures
from tests.core.helpers import NAN


def figures(lib, x, *how):
    return dict(zip(UNIT_FIGURES, lib(lambda x: unit_figures(x, *how), x), strict=True))


@pytest.mark.parametrize("axis", [-1, 1])
def test_each_kind_of_unit_is_counted(lib, rng, axis):
    x = rng.uniform(-0.9, 0.9, (16, 3, 10)).astype("f4")
    x[..., :2], x[..., 2], x[..., 3] = 0, np.sign(x[..., 2]) * 0.99, -4 - x[..., 3] ** 2
    x[..., 5] = x[..., 7] = x[..., 9]
    found = figures(lib, np.moveaxis(x, -1, axis), axis, (-1.0, 1.0))
    spread = np.sqrt(x.astype("f8").var(axis=0).mean())
    wanted = {"dead": 0.2, "saturated": 0.2, "negative": 0.3, "extreme": 0.1, "identical": 0.3}
    assert found == pytest.approx(wanted | {"spread": spread, "simplex": 0}, rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_wide_layers_at_any_scale(lib, rng, scale):
    x = rng.standard_normal((40, 30_000), "f4")
    found = figures(lib, x * np.float32(scale))
    assert found["spread"] / scale == pytest.approx(np.sqrt(x.astype("f8").var(0).mean()), rel=1e-5)
    assert found["identical"] == found["dead"] == found["saturated"] == 0


def test_probabilities_and_nan(lib, rng):
    assert figures(lib, rng.dirichlet(np.ones(5), 8).astype("f4"))["simplex"] == 1
    x = np.zeros((5000, 2), "f4")
    x[7, 0] = NAN
    assert figures(lib, x)["dead"] == 0.5
