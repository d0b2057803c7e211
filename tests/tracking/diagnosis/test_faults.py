"""One seed of part of the corpus's tuning suite: a fault of each kind, and tempting setups."""

import pytest

import gradvitals as gv
from benchmarks.corpus import script
from benchmarks.corpus.scoring import diagnosed, early_alarms
from benchmarks.corpus.scripts import small, small_variants
from gradvitals.tracking.diagnosis.engine import RULES

ALSO = ("stop_gradient, JAX", "most channels dead, functional ReLU", "damaged weights")
FAULTY = [v for v in (*small.SCRIPT.values(), *small_variants.SCRIPT.values()) if v.kinds]
QUICK = list({v.kinds: v for v in reversed(FAULTY) if v.train.framework == "torch"}.values())
QUICK += [small.SCRIPT[name] for name in (*ALSO, "float16 without a scaler")]
HEALTHY = {
    name: small.SCRIPT[name].train.but(steps=120)
    for name in ("GAN on digits", "an actor and a critic", "Q-learning")
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script.options, "library", True)
    return tmp_path / "run"


pytestmark = pytest.mark.filterwarnings(
    "ignore::gradvitals.VitalsWarning", "ignore:Detected call of `lr_scheduler"
)


def test_the_subset_has_every_kind_that_has_no_tests_of_its_own():
    own = ("attention", "optimizer", "wiring", "state", "order", "evaluation", "resumes")
    kinds = {rule.__name__ for rule in RULES if not rule.__module__.endswith(own)}
    kinds -= {"replica_drift", "posterior_collapse", "data_modified"}
    kinds |= {"stale_gradient", "overfitting"}
    assert {variant.kinds[0] for variant in QUICK} >= kinds


@pytest.mark.parametrize("variant", QUICK, ids=lambda variant: variant.name)
def test_the_true_cause_comes_first_with_its_layer(variant, folder):
    variant.train()
    run = gv.load(folder)
    found = gv.diagnose(run).problems
    assert found[0].kind in variant.kinds and len(found) <= 3
    assert not variant.place or f"{found[0].where[0]}.".startswith(f"{variant.place}.")
    for finding in found:
        assert finding.step is not None and finding.evidence and finding.advice
        assert finding.keys and all(key in run for key in finding.keys)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_alarm_at_its_end_or_on_its_way(name, folder):
    HEALTHY[name]()
    assert not diagnosed([folder]) and not early_alarms([folder])
