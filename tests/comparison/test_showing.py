"""Tables, assertion messages and the plot."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from rich.console import Console

import gradvitals as gv
from tests.comparison.helpers import altered, batch, mlp, square_mean

NAME = "<b>[red]$\\oops$\x1b[2J"


@pytest.fixture(scope="module")
def result():
    wrong = altered(mlp(), "3", lambda y: y * 2)
    return gv.compare(gv.trace(mlp(), batch()), gv.trace(wrong, batch()))


def test_the_assertion_says_where_how_far_and_why(result):
    with pytest.raises(AssertionError) as raised:
        result.assert_close()
    first, hint, _ = str(raised.value).splitlines()
    assert first.startswith("First divergence: '3', output: relative error 1 (tolerance ")
    assert hint == "Hint: the candidate's output is the reference's times a constant factor of 2"


def test_a_cut_table_keeps_the_divergence_and_what_leads_to_it(result):
    lines = result.table(3).splitlines()
    rows = [(*line.split()[:2], line.split()[-1]) for line in lines[1:3]]
    assert rows == [("3", "input", "ok"), ("3", "output", "DIFFERS")]
    assert lines[4].startswith(f"3 of {len(result.checks)} rows shown")


def test_names_stay_text():
    result = gv.compare({NAME: np.ones(3), NAME * 2: np.ones(1)}, {NAME: np.zeros(3)})
    console = Console(file=io.StringIO(), width=300)
    console.print(result)
    for text in (str(result), console.file.getvalue()):
        assert "\x1b" not in text and "<b>[red]" in text
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()
    gv.plot_comparison(result).savefig(io.BytesIO())


def test_the_plot_draws_errors_and_tolerances_in_depth_order(result):
    figure = Figure()
    ax = figure.add_subplot()
    assert gv.plot_comparison(result, ax=ax) is figure
    assert [label.get_text() for label in ax.get_xticklabels()] == [*"012345", "(model)"]
    assert ax.lines[0].get_ydata()[3] == result.divergence.rel_l2
    assert ax.patches[0].get_data().values[3] == result.divergence.tolerance
    assert ax.get_title("left") == "First divergence: 3, output"


def test_the_plot_of_identical_traces_and_of_clashing_shapes():
    trace = gv.trace(mlp(), batch(), loss=square_mean)
    for result, entry in [
        (gv.compare(trace, trace), "backward tolerance"),
        (gv.compare(np.ones(2), np.ones(3)), "NaN, inf or shape differs"),
    ]:
        figure = gv.plot_comparison(result)
        figure.savefig(io.BytesIO())
        assert entry in [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_the_plots_labels_leave_out_a_long_shared_prefix():
    tree = {name: np.ones(2) for name in ("transformer.h.0.attention", "transformer.norm", "head")}
    (ax,) = gv.plot_comparison(gv.compare(tree, tree)).axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["h.0.attention", "norm", "head"]
