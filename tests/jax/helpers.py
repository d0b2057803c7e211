import numpy as np


def assert_describes(figures, values, tolerance=1e-5):
    """Compare `Stats`, or a row of a table, with NumPy in float64."""
    figures, values = getattr(figures, "to_dict", lambda: figures)(), np.float64(values)
    assert figures["size"] == values.size
    got = [figures[name] for name in ("mean", "std", "min", "max")]
    expected = [values.mean(), values.std(), values.min(), values.max()]
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(values).max())


def norm_of(arrays):
    return np.sqrt(sum((np.float64(x) ** 2).sum() for x in arrays))
