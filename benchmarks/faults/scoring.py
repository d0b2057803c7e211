"""Record the recipes, once, and score the diagnosis of each run."""

import hashlib
import importlib
import json
import math
import shutil
import statistics
import warnings
from typing import NamedTuple

import gradvitals as gv
from benchmarks.faults.recipes import Recipe
from benchmarks.faults.setup import Setup

WORSE = 1.02
"""A fault is confirmed if its median validation loss is this many times its twin's."""


def recorded(setup, seed, cache):
    """The folder of a run and its last validation loss. It is trained if the cache lacks it."""
    changed = {k: v for k, v in vars(setup).items() if v != getattr(Setup, k)}
    folder = cache / f"{hashlib.sha256(repr(changed).encode()).hexdigest()[:12]}-{seed}"
    result = folder / "result.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)
        trainer = importlib.import_module(f"benchmarks.faults.{setup.framework}_training")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", gv.VitalsWarning)
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            loss = trainer.train(setup, seed, folder)
        result.write_text(json.dumps(loss))
    loss = json.loads(result.read_text())
    return folder, math.inf if math.isnan(loss) else loss


class Outcome(NamedTuple):
    recipe: Recipe
    findings: list[list[gv.Finding]]
    """The warnings and errors of each seed."""
    loss: float
    twin_loss: float | None
    early_alarms: list[set[str]]
    """For a healthy recipe, the kinds that each seed would have reported on its way."""

    @property
    def confirmed(self):
        return self.twin_loss is not None and self.loss > WORSE * self.twin_loss

    def among_first(self, count):
        return sum(self.recipe.kind in [f.kind for f in found[:count]] for found in self.findings)

    def located(self):
        """The seeds in which the finding of the true cause names the faulty layer first."""
        layer = self.recipe.layer
        return sum(
            any(
                f.kind == self.recipe.kind and f.where and f"{f.where[0]}.".startswith(f"{layer}.")
                for f in found
            )
            for found in self.findings
        )


def _early_alarms(folder, steps):
    stops = [stop for stop in (4, 10, 20, 35, 50, 75, 100, 150, 250) if stop < steps - 1]
    return {f.kind for stop in stops for f in gv.diagnose(gv.load(folder, until=stop)).problems}


def outcome(recipe, seeds, cache):
    folders, losses = zip(*(recorded(recipe.setup, seed, cache) for seed in seeds), strict=True)
    findings = [gv.diagnose(folder).problems for folder in folders]
    if recipe.twin is None:
        early = [_early_alarms(folder, recipe.setup.steps) for folder in folders]
        return Outcome(recipe, findings, statistics.median(losses), None, early)
    twin = statistics.median(recorded(recipe.twin, seed, cache)[1] for seed in seeds)
    return Outcome(recipe, findings, statistics.median(losses), twin, [])


def totals(outcomes):
    """Each figure as its hits and its runs. A fault that did no harm is not counted."""
    faulty = [o for o in outcomes if o.confirmed]
    placed = [o for o in faulty if o.recipe.layer]
    healthy = [o for o in outcomes if o.recipe.kind is None]

    def figure(group, hits):
        return sum(map(hits, group)), sum(len(o.findings) for o in group)

    def ever(o):
        return sum(bool(a or b) for a, b in zip(o.findings, o.early_alarms, strict=True))

    return {
        "true cause among the first three": figure(faulty, lambda o: o.among_first(3)),
        "true cause first": figure(faulty, lambda o: o.among_first(1)),
        "right layer first": figure(placed, Outcome.located),
        "healthy runs with an alarm": figure(healthy, lambda o: sum(map(bool, o.findings))),
        "the same, at the end or on the way": figure(healthy, ever),
    }
