"""Aligning, comparing and copying stored arrays."""

import array_api_strict
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import gradvitals as gv
from tests.comparison.helpers import mlp


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


W, SQUARE, V = normal(3, 4), normal(4, 4), normal(4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("h.0.ln_1.weight", "params/h_0/ln1/scale"),
        ("transformer.wte.weight", "wte.embedding"),
        ("module._orig_mod.norm.running_var", "batch_stats.norm.var"),
        ("net.2.bias", "net.layers_2.bias"),
        ("attn.q_proj.bias", "model.attn.query.bias"),
        ("wpe.weight", "wpe"),
    ],
)
def test_spellings_of_one_name(ours, theirs):
    result = gv.compare({ours: V}, {theirs: V})
    assert result.ok and result.matched == {ours: theirs} and not result.notes


def test_names_beat_order():
    a = {"q": {"bias": V}, "k": {"bias": -V}}
    assert gv.compare(a, dict(reversed(a.items()))).ok


@pytest.mark.parametrize("theirs", ["layers.{}", "Dense_{}", "Fc_{}", "other{}x"])
@pytest.mark.parametrize("ours", [("0", "2", "4"), ("fc1", "fc2", "out")])
def test_equal_numbers_do_not_mislead(ours, theirs):
    a = {name: {"weight": SQUARE * i} for i, name in enumerate(ours, 1)}
    b = {theirs.format(i): {"kernel": SQUARE.T * (i + 1)} for i in range(3)}
    result = gv.compare(a, b)
    assert result.ok and "by order" in result.notes[0]


def test_a_square_kernel_is_never_transposed_to_fit():
    result = gv.compare({"fc": {"weight": SQUARE}}, {"fc": {"kernel": SQUARE}})
    assert result.first_divergence == "fc" and "transposed" in result.hints[0]
    for x in (SQUARE, W):
        assert "transposed" in gv.compare({"fc.weight": x}, {"fc.weight": x.T}).hints[0]


def test_square_weights_follow_the_oblong_ones_of_their_checkpoint():
    conv1d = {"a.weight": W, "b.weight": SQUARE}
    assert gv.compare(conv1d, {"a.kernel": W, "b.kernel": SQUARE}).ok
    assert gv.compare(conv1d, {"a.kernel": W, "b.kernel": SQUARE.T}).first_divergence == "b"


def test_overrides_by_dict_and_function():
    a = {"enc": {"x": V, "y": -V}, "extra": W}
    b = {"body": {"y": V, "x": -V}}
    table = {"enc.x": "body.y", "enc.y": "body.x"}
    assert gv.compare(a, b, names=table | {"extra": None}).ok
    for function in (table.get, table.__getitem__):
        result = gv.compare(a, b, names=function)
        assert result.matched == table and result.unmatched == ["extra"]
    assert gv.compare(a, b, names={"enc": "body"}).first_divergence == "enc.x"
    assert gv.compare(a, a | {"extra": -W}, names={"extra": None}).ok
    with pytest.raises(ValueError, match=r"'enc.z', which the reference does not. Did you mean"):
        gv.compare(a, b, names={"enc.z": "body.x"})


def test_a_missing_array_fails_and_nothing_matched_is_an_error():
    result = gv.compare({"a": V, "b": W}, {"a": V, "c": W})
    assert (result.unmatched_reference, result.unmatched_candidate) == (("b",), ("c",))
    with pytest.raises(AssertionError, match="Only in the reference: 'b'"):
        result.assert_close()
    result.assert_close(allow_unmatched=True)
    for a, b in [({"a": V}, {"b": V}), ({}, {})]:
        with pytest.raises(ValueError, match="nothing matched"):
            gv.compare(a, b)


def test_the_measures_against_float64():
    b = W + 0.01 * normal(4, 3).T
    (check,) = gv.compare(W, b).checks
    x, y = W.astype(float), b.astype(float)
    error = np.abs(x - y)
    assert check.max_abs == error.max() == error[check.where]
    assert check.rel_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(x))
    assert check.cosine == pytest.approx(np.vdot(x, y) / np.linalg.norm(x) / np.linalg.norm(y))
    assert check.snr_db == pytest.approx(10 * np.log10((x**2).sum() / (error**2).sum()))
    assert check.ulps == pytest.approx((error / np.spacing(np.abs(W))).max())


def test_only_a_dtype_excuses_an_error():
    x = normal(1000, 1000)
    narrow = x.astype(ml_dtypes.bfloat16)
    assert gv.compare(x, narrow).ok and gv.compare(x, np.nextafter(x, 9)).ok
    assert gv.compare(x * 1e-7, (x * 1e-7).astype(np.float16)).ok
    assert not gv.compare(narrow, (x * 1.004).astype(narrow.dtype)).ok
    one = x.copy()
    one[7, 9] += 5e-4
    assert gv.compare(x, one).divergence.where == (7, 9)


def test_nan_passes_only_against_nan():
    x = np.array([1.0, np.nan, np.inf])
    assert gv.compare(x, x.astype(np.float32)).ok
    for limits in ({}, {"atol": np.inf}):
        assert gv.compare(x, np.array([1.0, 1.0, -np.inf]), **limits).divergence.nonfinite == 2


def test_empty_scalar_and_complex_arrays():
    tree = {"none": np.zeros((0, 3)), "one": np.float32(2), "z": np.array([1 + 2j, 3j])}
    assert gv.compare(tree, tree).ok
    wrong = tree | {"one": np.float32(3), "z": tree["z"].conj()}
    assert gv.compare(tree, wrong).divergences == ["one", "z"]


@pytest.mark.parametrize("convert", [np.array, jnp.array, torch.tensor, array_api_strict.asarray])
def test_copying_keeps_the_targets_library_and_structure(convert):
    target = {"fc": {"kernel": convert(np.zeros((4, 3), np.float32)), "step": 3}}
    found = gv.copy_weights({"fc.weight": torch.tensor(W).double()}, target)
    new, old = found["fc"]["kernel"], target["fc"]["kernel"]
    assert type(new) is type(old) and new.dtype == old.dtype and found["fc"]["step"] == 3
    np.testing.assert_array_equal(np.from_dlpack(new), W.T)
    assert gv.compare({"fc.weight": W}, found).ok


def test_copying_refuses_to_leave_a_hole_and_then_changes_nothing():
    source, target = mlp(0).state_dict(), mlp(1)
    del source["3.bias"]
    with pytest.raises(ValueError, match=r"nothing for the target's '3.bias'"):
        gv.copy_weights(source, target)
    with pytest.raises(ValueError, match=r"'5.bias' has shape \(4,\)"):
        gv.copy_weights(source | {"5.bias": torch.zeros(4)}, target, strict=False)
    assert gv.compare(mlp(1), target).ok
    assert gv.copy_weights(source, target, strict=False) is target
    assert [check.array for check in gv.compare(mlp(0), target).failures] == ["3.bias"]
