"""Rules that need no more than logged numbers."""

import numpy as np
import pytest

import gradvitals as gv
from gradvitals.tracking.diagnosis.doubts import doubt
from gradvitals.tracking.diagnosis.evidence import Evidence
from gradvitals.tracking.diagnosis.live import Live
from tests.tracking.diagnosis.helpers import falling, kinds, logged


@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("loss", "val_loss"),
        ("train/loss", "eval_loss"),
        ("train_loss_step", "val/loss"),
        ("Loss/train", "Loss/test"),
    ],
)
def test_overfitting_is_found_under_the_usual_names(tmp_path, train, held):
    curve = {step: 1 + ((step - 100) / 150) ** 2 for step in range(0, 300, 20)}
    series = {train: falling(300), held: curve, "loss_scale": [8.0] * 300}
    (finding,) = gv.diagnose(logged(tmp_path, **series)).problems
    assert (finding.kind, finding.keys) == ("overfitting", (held, train))
    assert abs(finding.step - 100) <= 20


def test_one_bad_evaluation_is_not_overfitting(tmp_path):
    curve = {step: 0.5 + 100 / (step + 100) for step in range(0, 300, 20)} | {280: 2.0}
    assert kinds(logged(tmp_path, loss=falling(300), val_loss=curve)) == []


@pytest.mark.parametrize("offset", [0.0, -5.0])
def test_a_spike_is_found_at_its_step(tmp_path, offset):
    loss = falling(400) + offset
    loss[300:306] += 3
    (finding,) = gv.diagnose(logged(tmp_path, loss=loss)).problems
    assert (finding.kind, finding.step) == ("loss_spike", 300)


def test_the_heavy_tail_of_a_small_loss_is_no_spike(tmp_path):
    noise = np.random.default_rng(0).lognormal(0, 1, 3000)
    loss = 2.3 * np.exp(-np.arange(3000) / 100) + 0.01 * noise
    assert kinds(logged(tmp_path, loss=loss)) == []


@pytest.mark.parametrize(
    ("level", "steps", "expected"),
    [(2.3, 400, ["loss_not_decreasing"]), (2.3, 60, []), (0.01, 400, [])],
)
def test_a_flat_loss_is_a_fault_if_it_is_high_and_has_had_time(tmp_path, level, steps, expected):
    loss = level * (1 + 0.01 * np.random.default_rng(0).normal(size=steps))
    assert kinds(logged(tmp_path, loss=loss)) == expected


@pytest.mark.parametrize(("scale", "expected"), [(1024.0, []), (1.0, ["nonfinite"])])
def test_a_scalers_overflow_is_routine_until_the_scale_is_spent(tmp_path, scale, expected):
    norms = np.where(np.arange(40) % 13 == 0, np.inf, 1.0)
    series = {"grad/norm": norms, "loss_scale": [scale] * 40, "skipped": np.isinf(norms)}
    assert kinds(logged(tmp_path, loss=falling(40), **series)) == expected


def test_a_blow_up_comes_before_the_nan_that_it_ends_in(tmp_path):
    growth = np.concatenate([np.ones(30), 10.0 ** np.arange(1, 9), np.full(5, np.nan)])
    found = gv.diagnose(logged(tmp_path, loss=growth, **{"grad/norm": growth})).problems
    assert [(f.kind, f.severity) for f in found] == [
        ("exploding_gradient", "error"),
        ("nonfinite", "error"),
    ]
    assert found[0].step in (30, 31) and found[1].step == 38


def test_replicas_that_differ_are_named(tmp_path):
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        for step in range(4):
            monitor.log({"replica/drift": float(step >= 2)}, step=step)
            if step == 2:
                monitor.note("replica_drift", {"arrays": ["fc.weight"]}, step=step)
    (finding,) = gv.diagnose(tmp_path).problems
    assert (finding.kind, finding.where, finding.step) == ("replica_drift", ("fc",), 2)
    assert kinds(gv.load(tmp_path, until=1)) == []


@pytest.mark.parametrize("summed", [False, True])
def test_a_gradient_that_is_a_running_sum_shows_in_its_norm(tmp_path, summed):
    random = np.random.default_rng(0)
    grads = random.normal(size=(100, 200))
    norms = np.linalg.norm(grads.cumsum(0) if summed else grads, axis=1)
    loss = falling(100) * random.lognormal(0, 0.2, 100)
    found = kinds(logged(tmp_path, loss=loss, **{"grad/norm": norms}))
    assert found == ["stale_gradient"] * summed


def test_one_hard_batch_early_on_is_no_spike(tmp_path):
    loss = 1.3 + 0.1 * np.random.default_rng(0).normal(size=60)
    loss[26] = 2.7
    assert kinds(logged(tmp_path, loss=loss)) == []


def test_a_leap_of_the_rate_is_blamed_for_the_gradients_that_follow(tmp_path):
    loss, norms, rates = falling(150), np.ones(150), np.full(150, 1e-3)
    loss[121:], norms[121:], rates[120:123] = 30, 200, 0.3
    series = {"loss": loss, "grad/norm": norms, "lr/0": rates}
    first = gv.diagnose(logged(tmp_path, **series)).problems[0]
    assert (first.kind, first.step, first.where) == ("schedule_mismatch", 120, ())
    assert "loss_spike" in first.consequences


@pytest.mark.parametrize("first", [5, 20, 37])
def test_corrupt_batches_are_found_before_the_loss_has_settled(tmp_path, first):
    loss = falling(100)
    loss[first::40] = 8e4
    (finding,) = gv.diagnose(logged(tmp_path, loss=loss)).problems
    assert (finding.kind, finding.step) == ("loss_spike", first)


@pytest.mark.parametrize(("earlier", "expected"), [(1e-4, ["schedule_mismatch"]), (2e-2, [])])
def test_a_leap_that_harms_a_little_is_told_from_a_warm_restart(tmp_path, earlier, expected):
    loss, rates = falling(200), np.full(200, 1e-4)
    loss[181:] += 0.3
    rates[:50], rates[180:] = earlier, 2e-2
    assert kinds(logged(tmp_path, **{"loss": loss, "lr/0": rates})) == expected


@pytest.mark.parametrize(
    ("last", "expected"), [([2.7, 2.8, 2.9, 2.95], ["overfitting"]), ([2.8, 2.7, 2.9, 2.9], [])]
)
def test_a_small_rise_is_overfitting_only_if_it_is_steady(tmp_path, last, expected):
    curve = dict(zip(range(20, 160, 20), [2.8, 2.6, 2.62, *last], strict=True))
    assert kinds(logged(tmp_path, loss=np.linspace(3.4, 1, 150), val_loss=curve)) == expected


@pytest.mark.parametrize(("end", "expected"), [(-1e15, ["gradient_ascent"]), (-2e3, [])])
def test_a_loss_may_be_negative_but_needs_a_bound(tmp_path, end, expected):
    assert kinds(logged(tmp_path, loss=500 + np.geomspace(-1, end, 100))) == expected


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (np.linspace(2.2, 1.8, 10), ["not_updated"]),
        (np.linspace(2.2, 0.3, 10), []),
        (1.8 + 0.4 * 0.5 ** np.arange(10), []),
    ],
)
def test_a_slow_average_is_told_from_a_model_that_generalises_little(tmp_path, held, expected):
    curve = dict(zip(range(29, 300, 30), held, strict=True))
    assert kinds(logged(tmp_path, loss=falling(300), val_loss=curve)) == expected


@pytest.mark.parametrize("worse", [False, True])
def test_a_loss_that_climbs_back_is_told_from_a_curriculum(tmp_path, worse):
    loss = np.append(falling(100), np.linspace(0.2, 1.8, 200))
    curve = {step: (loss if worse else falling(300))[step] for step in range(19, 300, 20)}
    assert kinds(logged(tmp_path, loss=loss, val_loss=curve)) == ["loss_not_decreasing"] * worse


@pytest.mark.parametrize(
    ("every", "times", "lost"), [(20, 4, True), (150, 4, False), (150, 9, True)]
)
def test_a_few_long_stages_may_each_have_an_optimizer(tmp_path, every, times, lost):
    logged(tmp_path, loss=falling(every * (times + 1)))
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        for stage in range(times):
            monitor.note("fact", {"optimizer_replaced": True}, every * (stage + 1))
    assert kinds(tmp_path) == ["state_lost"] * lost


@pytest.mark.parametrize(("pace", "expected"), [(0.03, ["schedule_mismatch"]), (0.5, [])])
def test_a_rate_may_go_early_if_the_loss_has_converged(tmp_path, pace, expected):
    rates = 0.97 ** np.arange(200)
    loss = 0.8 + 1.5 * np.exp(-pace * np.cumsum(rates)) + falling(200) - falling(200, 0)
    assert kinds(logged(tmp_path, **{"loss": loss, "lr/0": rates})) == expected


@pytest.mark.parametrize(
    ("decay", "slowly", "wrong"), [(0.8, 1, True), (0.8, 0, False), (0.0, 1, False)]
)
def test_a_decay_that_is_over_at_once_while_the_loss_falls_on(tmp_path, decay, slowly, wrong):
    steps = np.arange(300)
    rates = np.maximum(decay ** np.maximum(steps - 5, 0), 0.01)
    loss = 0.05 + 2 * np.exp(-steps / 3) + slowly * np.exp(-steps / 80)
    found = kinds(logged(tmp_path, **{"loss": loss, "lr/0": rates}))
    assert found == ["schedule_mismatch"] * wrong


@pytest.mark.parametrize(("pace", "wrong"), [(70, True), (10, False)])
def test_a_run_may_end_in_its_warm_up_only_if_it_has_converged(tmp_path, pace, wrong):
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        monitor.note("model", {"optimizer_groups": [{"initial_lr": 0.01, "arrays": []}]}, 0)
        for step in range(300):
            monitor.log({"loss": 0.02 + np.exp(-step / pace), "lr/0": 3e-6 * (step + 1)}, step=step)
    assert kinds(tmp_path) == ["schedule_mismatch"] * wrong


@pytest.mark.parametrize(("accuracy", "advice"), [(0.35, "tokens alike"), (0.6, "Keep the")])
def test_early_stopping_is_no_advice_if_validation_was_never_good(tmp_path, accuracy, advice):
    held = {step: 1.32 + step / 250 for step in range(10, 300, 50)}
    logged(
        tmp_path, loss=0.6 * falling(300), val_loss=held, val_accuracy=dict.fromkeys(held, accuracy)
    )
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        call = {"function": "cross_entropy", "reduction": "mean", "classes": 4}
        monitor.note("model", {"losses": [call]}, 0)
    (finding,) = gv.diagnose(tmp_path).problems
    assert finding.kind == "overfitting" and advice in finding.advice


@pytest.mark.parametrize(("step", "doubted"), [(0, False), (290, True)])
def test_an_evaluation_is_compared_with_the_training_of_its_time(tmp_path, step, doubted):
    loss = falling(300)
    evidence = Evidence(gv.load(logged(tmp_path, loss=loss, val_loss={step: loss[0]})))
    assert ("far above" in doubt(evidence)) == doubted
    assert ("validation loss of step 0 was" in evidence.learnt) != doubted


@pytest.mark.parametrize(("end", "wrong"), [(12, True), (150, False)])
def test_a_flat_loss_has_not_converged_if_the_rate_went_at_once(tmp_path, end, wrong):
    steps = np.arange(300)
    rates = np.where(steps < end, 0.01, 1e-6)
    loss = 0.12 + 0.15 * np.exp(-steps / 3)
    assert kinds(logged(tmp_path, **{"loss": loss, "lr/0": rates})) == ["schedule_mismatch"] * wrong


def test_a_relapse_is_measured_from_chance_and_not_from_a_poor_start(tmp_path):
    loss = np.concatenate([np.linspace(2.8, 0.9, 20), np.linspace(0.9, 1.5, 100), [1.5] * 180])
    held = dict(zip(range(19, 300, 40), np.linspace(0.05, 1.55, 8), strict=True))
    logged(tmp_path, loss=loss, val_loss=held)
    with gv.Monitor(tmp_path, diagnose=False) as monitor:
        call = {"function": "cross_entropy", "reduction": "mean", "classes": 5}
        monitor.note("model", {"losses": [call]}, 0)
    assert kinds(tmp_path) == ["loss_not_decreasing"]


@pytest.mark.parametrize(("pace", "doubted"), [(5, True), (100, False)])
def test_an_early_control_holds_while_the_loss_stands_still(tmp_path, pace, doubted):
    loss = 3 + 2 * np.exp(-np.arange(300) / pace)
    with gv.Monitor(logged(tmp_path, loss=loss), diagnose=False) as monitor:
        monitor.note("fact", {"control": {"loss": loss[60], "shuffled": loss[60]}}, 60)
    assert ("learnt little" in doubt(Evidence(gv.load(tmp_path)))) == doubted


def test_a_slow_start_is_no_alarm_on_the_way_and_no_doubt_at_the_end(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, 600)
    loss = np.log(10) * np.minimum(1, np.exp((420 - np.arange(600)) / 50)) + noise
    with gv.Monitor(logged(tmp_path, loss=loss), diagnose=False) as monitor:
        monitor.note("fact", {"control": {"loss": loss[400], "shuffled": loss[400]}}, 400)
    flat = gv.load(tmp_path, until=300)
    assert [len(Live().check(flat, final)) for final in (False, True)] == [0, 1]
    assert not doubt(Evidence(gv.load(tmp_path)))


def test_a_rule_of_ours_that_fails_leaves_the_others_a_verdict(tmp_path, monkeypatch, own_failures):
    run = gv.load(logged(tmp_path, loss=np.append(falling(299), np.nan)))
    monkeypatch.setattr("gradvitals.tracking.diagnosis.rules.losses._relapse", None)
    found = gv.diagnose(run)
    assert [finding.kind for finding in found.problems] == ["nonfinite"]
    assert "failed while looking for loss_not_decreasing" in found.caveat
    own_failures.clear()


def test_a_loss_that_shuffling_lowers_has_no_such_control(tmp_path):
    with gv.Monitor(logged(tmp_path, loss=falling(300)), diagnose=False) as monitor:
        monitor.note("fact", {"control": {"loss": 0.15, "shuffled": 0.02}}, 200)
    evidence = Evidence(gv.load(tmp_path))
    assert not doubt(evidence) and "Shuffling" not in evidence.learnt


@pytest.mark.parametrize(("rise", "wrong"), [(1e-4, False), (0.05, True)])
def test_momentum_on_a_plateau_is_no_ascent(tmp_path, rise, wrong):
    loss = 0.69 + rise * np.arange(20)
    with gv.Monitor(logged(tmp_path, loss=loss[:12]), diagnose=False) as monitor:
        for step in (2, 6, 11):
            control = {"loss": loss[step], "after": loss[step + 1], "slope": rise}
            monitor.note("fact", {"control": control}, step)
    assert kinds(tmp_path) == ["gradient_ascent"] * wrong


@pytest.mark.parametrize(("shuffled", "is_doubted"), [(10.02, True), (12.0, False)])
def test_a_short_run_has_to_use_its_inputs(tmp_path, shuffled, is_doubted):
    with gv.Monitor(logged(tmp_path, loss=np.linspace(10.7, 9.5, 24)), diagnose=False) as monitor:
        monitor.note("fact", {"control": {"loss": 10.0, "shuffled": shuffled}}, 10)
    assert ("from its inputs" in doubt(Evidence(gv.load(tmp_path)))) == is_doubted
