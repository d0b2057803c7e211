"""How `benchmarks/corpus` scores a result."""

import math

from benchmarks.corpus.scoring import Result, did_harm, figures
from benchmarks.corpus.script import Variant


def test_the_score():
    faulty, healthy = Variant("faulty", None, ("a", "b")), Variant("healthy", None)
    silent = Result([], [], [], 1.0, False)
    found = silent._replace(diagnosed=[("a", "")])
    assert figures(faulty, found)["true cause first"]
    for wrong in (found._replace(checked=[("x", "")]), found._replace(failed=True), silent):
        assert not figures(faulty, wrong)["true cause first"]
    for alarm in (found, silent._replace(on_the_way=["x"]), silent._replace(failed=True)):
        assert not any(figures(healthy, alarm).values())
    assert did_harm([silent._replace(error=math.inf)], [silent]) and not did_harm([found], [silent])
