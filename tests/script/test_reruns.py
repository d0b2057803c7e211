"""Some of the corpus's pairs of runs, and what the command line does around them."""

import pytest

import gradvitals as gv
from benchmarks.corpus.reruns.cases import CASES, HERE, Bench, Traced
from tests import processes

QUICK = [
    case
    for case in CASES
    if (case.script, case.change) == ("ranks", "summed")
    or (case.script == "loop" and case.change in ("forward", "unseeded", "scaler"))
    if not isinstance(case, Traced)
]


def in_process(words, folder):
    done = processes.launch(*words, folder=folder)
    return done.status, done.out + done.err


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("reruns"), in_process)


@pytest.mark.parametrize("case", QUICK, ids=lambda c: f"{type(c).__name__}-{c.script}-{c.change}")
def test_the_step_and_the_cause_are_right(bench, case):
    assert bench.mistake(case) is None


def test_with_no_folder_the_earlier_run_of_the_script_is_found(launch, tmp_path):
    command = "gradvitals", "run", "--no-check", HERE / "loop.py", "--steps"
    launch(*command, 30)
    (first,) = (tmp_path / "runs").iterdir()
    launch(*command, 20)
    assert "resumed at step 30" in launch(*command, 40, "--resume", "step-30").err
    lengths = {folder: len(gv.load(folder).steps()) for folder in (tmp_path / "runs").iterdir()}
    assert (lengths.pop(first), list(lengths.values())) == (40, [20])
