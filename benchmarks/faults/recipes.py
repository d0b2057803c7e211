"""Every recipe: the faulty ones, their healthy twins, and those that tempt a false alarm."""

from typing import NamedTuple

from benchmarks.faults import held_out, tuning
from benchmarks.faults.setup import Setup

TUNING, HELD_OUT = "tuning", "held-out"
_HALVES = {TUNING: tuning, HELD_OUT: held_out}


class Recipe(NamedTuple):
    name: str
    half: str
    setup: Setup
    kind: str | None = None
    """The true cause, or None for a healthy recipe."""
    twin: Setup | None = None
    """The same training without the fault."""
    layer: str | None = None


FAULTY = [
    Recipe(name, half, twin.but(**changes), kind, twin, layer)
    for half, module in _HALVES.items()
    for kind, name, twin, changes, layer in module.FAULTY
]
TEMPTING = [
    Recipe(name, half, setup) for half, module in _HALVES.items() for name, setup in module.TEMPTING
]


def _twins():
    """Twins are healthy recipes too, of the half that first uses them."""
    found = {}
    for recipe in FAULTY:
        found.setdefault(recipe.twin, Recipe(f"twin of {recipe.name}", recipe.half, recipe.twin))
    return list(found.values())


RECIPES = FAULTY + TEMPTING + _twins()
