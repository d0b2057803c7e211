import numpy as np
import pytest
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import gradvitals as gv
from benchmarks.synthetic import names_of, troubles
from tests.plotting.helpers import HOSTILE, legend, line, logged, record, rendered, texts

SPIKE, NAN = troubles(2000)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def drawn(figure):
    return {ax.get_title("left"): {each.get_label() for each in ax.lines} for ax in figure.axes}


def cells(ax, layer=0):
    return ax.images[layer].get_array().filled(np.nan)


def test_the_usual_panels_hold_the_recorded_values(healthy):
    figure = rendered(gv.plot_curves(healthy))
    figures = ("norm", "mean", "max", "min")
    wanted = {f"{kind}/{each}" for kind in ("param", "update") for each in figures}
    wanted |= {"loss", "val/accuracy", "lr/0", "lr/1", "update/ratio", "grad/norm"}
    lines = {each.get_label(): each for ax in figure.axes for each in ax.lines}
    for key in wanted:
        np.testing.assert_array_equal(lines[key].get_data(), healthy.series(key))


def test_users_names_find_their_panels(tmp_path):
    losses = {"train/loss", "val_loss", "evalLoss"}
    accuracies = {"acc", "valid_accuracy", "test/top1", "Accuracy/test"}
    keys = [*losses, *accuracies, "loss_scale", "glossary", "accumulated", "time/loss"]
    figure = gv.plot_curves(logged(tmp_path, {key: [1.0, 2.0] for key in keys}))
    assert drawn(figure) == {"Loss": losses, "Accuracy": accuracies}


@pytest.mark.parametrize(
    ("x", "last", "ends"),
    [("steps", 29, [9, 19, 29]), ("epochs", 3, [1, 2, 3]), ("examples", 480, [160, 320, 480])],
)
def test_the_x_axis_and_its_epoch_boundaries(healthy, x, last, ends):
    (ax,) = gv.plot_curves(healthy, "loss", x=x).axes
    assert line(ax, "loss").get_xdata()[-1] == last
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == ends


def test_an_unfinished_epoch_goes_on_at_the_last_ones_pace(healthy):
    (ax,) = gv.plot_curves(gv.load(healthy.folder, until=24), "loss", x="epochs").axes
    np.testing.assert_allclose(line(ax, "loss").get_xdata(), np.arange(1, 26) / 10)


def test_what_the_axis_cannot_show_is_a_mark_and_no_gap(tmp_path):
    run = logged(tmp_path, {"loss": [1e3, np.nan, 1.0, np.inf, -np.inf, 0.0, 1e-3, np.nan]})
    (ax,) = rendered(gv.plot_curves(run)).axes
    assert ax.get_yscale() == "log" and ax.get_xlim()[1] >= 7
    places = {each.get_label(): list(each.get_xdata()) for each in ax.lines}
    assert places == {"loss": [0, 2, 6], "NaN": [1, 7], "inf": [3], "−inf": [4], "≤ 0": [5]}


@pytest.mark.parametrize("values", [[-1e308, 1e308], [1e-320, 1e308], [2.0], [np.nan], [0.0, 0.0]])
def test_extreme_curves_draw(tmp_path, values):
    (ax,) = rendered(gv.plot_curves(logged(tmp_path, {"loss": values}))).axes
    assert np.isfinite(ax.get_ylim()).all()


def test_a_thinned_curve_keeps_its_spike_its_dip_and_its_nan(long):
    (ax,) = gv.plot_curves(long, "loss").axes
    (x, y), values = line(ax, "loss").get_data(), long.series("loss").values
    assert len(x) < len(values) / 2
    assert (x[y.argmax()], y.max(), y.min()) == (SPIKE, np.nanmax(values), np.nanmin(values))
    assert list(line(ax, "NaN").get_xdata()) == [NAN]


def test_runs_are_overlaid_under_names_that_differ(tmp_path):
    runs = [logged(tmp_path / name / "run", {"loss": [1.0, 2.0]}) for name in "ab"]
    (ax,) = gv.plot_curves(runs).axes
    assert legend(ax) == ["a/run", "b/run"]
    assert len({each.get_color() for each in ax.lines}) == 2
    assert legend(gv.plot_curves({"_old": runs[0], "new": runs[1]}).axes[0]) == ["_old", "new"]


def test_keys_globs_groups_and_the_callers_axes(healthy):
    figure = gv.plot_curves(healthy, ["lr", "grad/fc*.weight/rms", ["param/norm", "update/norm"]])
    assert list(drawn(figure).values()) == [
        {"lr/0", "lr/1"},
        {"grad/fc0.weight/rms", "grad/fc1.weight/rms"},
        {"param/norm", "update/norm"},
    ]
    one, *two = Figure().subplots(3)
    assert gv.plot_curves(healthy, ["loss", "lr/0"], ax=one, log=True) is one.figure
    gv.plot_curves(healthy, ax=two)
    assert list(drawn(one.figure).values()) == [{"loss", "lr/0"}, {"loss"}, {"val/accuracy"}]
    assert one.get_yscale() == "log"


@pytest.mark.filterwarnings("ignore:Glyph")
def test_keys_stay_text(tmp_path):
    run = logged(tmp_path, {key: [1.0, 2.0] for key in HOSTILE})
    (ax,) = rendered(gv.plot_curves(run, [HOSTILE])).axes
    assert legend(ax)[:4] == HOSTILE[:4]


def test_a_heatmap_holds_each_layers_series(healthy):
    ax = rendered(gv.plot_heatmap(healthy, "update/ratio", biases=False)).axes[0]
    names = texts(ax.get_yticklabels())
    assert names == ["fc0.weight", "fc1.weight", "head.weight"]
    series = [healthy.series(f"update/{name}/ratio").values for name in names]
    np.testing.assert_allclose(cells(ax), series)


def test_a_thinned_heatmap_keeps_its_spike_and_its_nan(long):
    ax = Figure(figsize=(2, 1)).subplots()
    gv.plot_heatmap(long, ax=ax)
    values, broken = cells(ax), cells(ax, 1) == 1
    assert isinstance(ax.images[0].norm, LogNorm) and values.shape[1] < 100
    assert np.nanmax(values) == long.series(f"grad/{names_of(8)[4]}/rms").values[SPIKE]
    assert np.argwhere(broken).tolist() == [[4, NAN * values.shape[1] // 2000]]


def test_pooled_layers_keep_a_negative_spike(tmp_path):
    grads = [np.array(-50.0 if i == 77 else 1.0) for i in range(200)]
    ax = Figure(figsize=(2, 1)).subplots()
    gv.plot_heatmap(record(tmp_path, lambda _: grads, 1), "grad/mean", ax=ax)
    assert len(cells(ax)) < 50 and cells(ax).min() == -50


@pytest.mark.filterwarnings("ignore::gradvitals.VitalsWarning")
def test_a_heatmap_tells_zero_from_absent_and_broken(tmp_path):
    odd = [np.zeros(1), None, np.array([1.0, np.inf]), np.array([1e-6])]
    run = record(tmp_path, lambda step: {"a": np.ones(1), "b": odd[step]}, 4)
    ax = rendered(gv.plot_heatmap(run)).axes[0]
    np.testing.assert_allclose(cells(ax)[1], [np.nan, np.nan, np.nan, 1e-6])
    np.testing.assert_array_equal(cells(ax, 1)[1], [0, np.nan, 1, np.nan])


@pytest.mark.parametrize("signed", [False, True])
def test_a_distribution_puts_values_at_their_ticks(tmp_path, signed):
    values = np.array([0.0] * 5 + [1.2] * 3 + [-1e-4] * 2)
    run = record(tmp_path, lambda _: {"w": values, "other": np.full(4, 100.0)}, 1)
    ax = rendered(gv.plot_distribution(run, "grad/w", signed=signed)).axes[0]
    (*_, bottom, top), column = ax.images[0].get_extent(), cells(ax)[:, 0]
    ticks = dict(zip(texts(ax.get_yticklabels()), ax.get_yticks(), strict=True))

    def share(tick):
        return column[int((ticks[tick] + 1e-9 - bottom) / (top - bottom) * len(column))]

    assert (share("0"), share("1"), share("−1e−4" if signed else "1e−4")) == (0.5, 0.3, 0.2)
    assert legend(ax) == ["float16 range", "float8_e4m3fn: 40% underflow"]
    limits = [each.get_ydata()[0] for each in ax.lines if each.get_label() == "float16"]
    wanted = np.log2(
        [np.finfo(np.float16).smallest_subnormal, np.finfo(np.float16).max], dtype=float
    )
    np.testing.assert_allclose(np.array(limits[:2]) - ticks["1"], wanted)


def test_a_thinned_distribution_keeps_its_spike_and_its_nan(long):
    ax = gv.plot_distribution(long).axes[0]
    reach = np.array([np.flatnonzero(column > 0).max() for column in cells(ax).T])
    assert reach.max() >= np.median(reach) + 8
    assert reach.argmax() / len(reach) == pytest.approx(SPIKE / 2000, abs=0.02)
    assert list(line(ax, "non-finite").get_xdata()) == [NAN]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda run: gv.plot_curves(run, "grad/nrom"), KeyError, "'grad/norm'"),
        (lambda run: gv.plot_curves(run, []), ValueError, "keys is empty"),
        (lambda run: gv.plot_curves(run, x="time"), ValueError, "'examples'"),
        (lambda run: gv.plot_curves(run, x="epochs"), ValueError, "end_epoch"),
        (lambda run: gv.plot_curves(run, x="examples"), ValueError, "monitor.batch"),
        (lambda run: gv.plot_curves([]), ValueError, "no run"),
        (lambda run: gv.plot_heatmap(run, "grad/rsm"), KeyError, "'grad/rms'"),
        (lambda run: gv.plot_distribution(run, "grad/v"), KeyError, "'grad/w'"),
        (lambda run: gv.plot_distribution(run), ValueError, "histograms=True"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, call, error, words):
    with pytest.raises(error, match=words):
        call(record(tmp_path, lambda _: {"w": np.ones(1)}, histograms=False))
