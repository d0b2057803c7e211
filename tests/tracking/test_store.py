import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gradvitals as gv
from gradvitals.cli import main


def train(folder, steps, value, **options):
    with gv.Monitor(folder, every=1, diagnose=False, **options) as monitor:
        for step in steps:
            monitor.log({"loss": value}, step)
            monitor.record(step, grads={"w": np.array([value])})
            if step % 2:
                monitor.end_epoch()


def values(folder, **options):
    run = gv.load(folder, **options)
    found = run.series("loss").values.tolist()
    assert run.series("grad/w/max").values.tolist() == found
    assert len(run.epochs()) == len(found) // 2
    return found


def test_resuming_gives_one_timeline_and_keeps_the_old_one(tmp_path):
    train(tmp_path, range(4), 1.0)
    train(tmp_path, range(4, 6), 2.0)
    assert gv.load(tmp_path).timelines == 1
    with pytest.warns(gv.VitalsWarning, match="steps 2 to 5 are being recorded again"):
        train(tmp_path, range(2, 4), 3.0, start_step=2)
    assert values(tmp_path) == [1, 1, 3, 3]
    with pytest.warns(gv.VitalsWarning, match="steps 0 to 3"):
        train(tmp_path, range(1), 4.0)
    assert values(tmp_path) == [4]
    assert values(tmp_path, timeline=-2) == [1, 1, 3, 3]
    assert values(tmp_path, timeline=0) == [1, 1, 1, 1, 2, 2]
    assert values(tmp_path, timeline=0, until=1) == [1, 1]


def test_rolling_back_within_one_monitor(tmp_path):
    with pytest.warns(gv.VitalsWarning, match="steps 2 to 4"):
        train(tmp_path, [0, 1, 2, 3, 4, 2], 1.0)
    assert values(tmp_path) == [1] * 3
    assert values(tmp_path, timeline=0) == [1] * 5


def test_opening_or_adding_a_new_key_replaces_nothing(tmp_path):
    train(tmp_path, range(4), 1.0)
    gv.Monitor(tmp_path, start_step=1).close()
    with gv.Monitor(tmp_path) as monitor:
        monitor.log({"test/accuracy": 0.9}, step=2)
    assert values(tmp_path) == [1] * 4


@contextlib.contextmanager
def python(code, folder):
    start = (
        "import sys, time, numpy as np, gradvitals as gv\nm = gv.Monitor(sys.argv[1], every=1)\n"
    )
    command = [sys.executable, "-c", start + code, folder]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def test_reading_while_written_then_kill_9(tmp_path):
    code = """
for step in range(100_000):
    m.record(step, grads=[np.full(9, step + 1.0)] * 1)
    print(step, flush=True)
    time.sleep(0.005)
"""
    with python(code, tmp_path) as child:
        reached = [int(child.stdout.readline()) for _ in range(100)][-1]
        with pytest.raises(gv.RunError, match="another monitor is writing"):
            gv.Monitor(tmp_path)
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            steps = gv.load(tmp_path).steps()
            assert steps.tolist() == list(range(len(steps)))
    steps, found = gv.load(tmp_path).series("grad/0/mean")
    assert steps[-1] >= reached
    np.testing.assert_array_equal(found, np.arange(len(steps)) + 1)
    gv.Monitor(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "run.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        assert db.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_full_disk_warns_and_saving_resumes(tmp_path):
    code = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, resource.RLIM_INFINITY))
for step in range(200):
    m.record(step, grads=list(np.ones((20, 2))))
    m.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""
    with python(code, tmp_path) as child:
        _, errors = child.communicate(timeout=300)
    assert child.returncode == 0
    assert errors.count("VitalsWarning: cannot save") == 1
    assert gv.load(tmp_path).series("grad/19/rms").values.tolist() == [1] * 200


def test_what_is_no_run(tmp_path):
    train(tmp_path / "runs" / "a", [0], 1.0)
    for name in ("junk", "other", "newer"):
        shutil.copytree(tmp_path / "runs" / "a", tmp_path / name)
    (tmp_path / "junk" / "run.db").write_text("hello" * 100)
    for name, pragma in (("other", "application_id = 1"), ("newer", "user_version = 99")):
        with contextlib.closing(sqlite3.connect(tmp_path / name / "run.db")) as db:
            db.execute(f"PRAGMA {pragma}")
    for name, text in [("absent", "does not exist"), ("runs", "did you mean .*a")]:
        with pytest.raises(gv.RunError, match=text):
            gv.load(tmp_path / name)
    for name, text in [
        ("junk", "cannot be read"),
        ("other", "not written by"),
        ("newer", "upgrade"),
    ]:
        before = (tmp_path / name / "run.db").read_bytes()
        for opener in (gv.load, gv.Monitor):
            with pytest.raises(gv.RunError, match=text):
                opener(tmp_path / name)
        assert (tmp_path / name / "run.db").read_bytes() == before


def test_odd_names_stay_text(tmp_path, capsys):
    folder, name = tmp_path / "a?b#c%20", "x/y'); DROP TABLE frames; [red]\x1b[2J<b>"
    with gv.Monitor(folder) as monitor:
        monitor.record(0, grads={name: np.ones(1)})
    run = gv.load(folder)
    assert run.series(f"grad/{name}/mean").values.tolist() == [1]
    assert main(["summary", str(folder)]) == 0
    assert r"[red]\x1b[2J<b>" in capsys.readouterr().out
    assert "&lt;b&gt;" in run._repr_html_()


def test_wrong_keys_get_suggestions_and_pandas_gets_all(tmp_path):
    train(tmp_path, range(3), 2.0)
    run = gv.load(tmp_path)
    with pytest.raises(KeyError, match="Did you mean 'grad/w/norm'"):
        run.series("grad/w/nrom")
    frame = run.to_pandas()
    assert list(frame.columns) == run.keys()
    assert (
        frame["grad/w/norm"].to_dict()
        == run.to_pandas(["loss"])["loss"].to_dict()
        == {0: 2, 1: 2, 2: 2}
    )


def test_format_1_opens_whole():
    run = gv.load(Path(__file__).parents[1] / "fixtures" / "run-1")
    np.testing.assert_array_equal(run.series("loss").values, [1, np.nan, 3])
    assert gv.load(run.folder, timeline=0).series("loss").values.tolist()[2:] == [9, 9]
    assert run.table("grad")["fc.weight"]["ratio"] == 0.5
    assert run.histograms("grad").values.sum() == 6
    assert run.epochs() == [(0, 0, 1)]
    assert run.model["arrays"] == {"fc.weight": {"shape": [2], "dtype": "float64"}}


def test_the_epoch_table_pools_samples(tmp_path, capsys):
    weights, grads = np.random.default_rng(0).standard_normal((2, 6, 10))
    with gv.Monitor(tmp_path, every=1) as monitor:
        for step in range(6):
            params = {"fc": {"weight": weights[step], "bias": weights[step, :2]}}
            monitor.record(
                step, params=params, grads={"fc": {"weight": None if step == 4 else grads[step]}}
            )
            if step % 3 == 2:
                table = monitor.end_epoch(show=True)
    now, before = grads[[3, 5]], grads[:3]
    changes = now.mean() - before.mean(), now.std() - before.std()
    ratio = np.sqrt(np.mean(now**2) / np.mean(weights[3:] ** 2))
    wanted = now.mean(), now.std(), now.min(), now.max(), *changes, ratio, 0
    assert table.rows["grad"]["fc.weight"] == pytest.approx(wanted)
    assert str(gv.load(tmp_path).epoch_table(1)) == str(table)
    shown = capsys.readouterr().out.partition("Epoch 1: steps 3 to 5, 3 sampled")[2]
    assert shown.index("fc.weight") < shown.index("biases") < shown.index("fc.bias")
    assert main(["summary", str(tmp_path), "--epoch", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["grad"]["fc.weight"]["ratio"] == pytest.approx(ratio)


def test_a_short_epoch_always_has_a_sample(tmp_path):
    with gv.Monitor(tmp_path, start_step=1001) as monitor:
        for step in range(1001, 1010):
            monitor.record(step, grads=np.ones(1))
            if step % 3 == 0:
                monitor.end_epoch()
    assert gv.load(tmp_path).epoch_table().samples == 1
