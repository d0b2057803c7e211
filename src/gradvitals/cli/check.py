"""Run a training script to its first update, and check the model, batch and loss that it used.

The script is stopped there, and changes no file that exists. Exits with 1 on a warning or an error,
and with 2 if the result is inconclusive.
"""

import argparse
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from gradvitals.cli import files, script
from gradvitals.cli.termination import Termination
from gradvitals.cli.workers import Worker, Workers
from gradvitals.tracking.display.terminal import console, printable
from gradvitals.tracking.ending import Ending

if TYPE_CHECKING:
    from gradvitals.tracking.checks.script import FirstStep
    from gradvitals.tracking.diagnosis import Diagnosis

HELP = "check a training script for silent wiring mistakes"
EXAMPLES = (
    "gradvitals check train.py --batch-size 8",
    "gradvitals check --causal -m package.train",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--causal",
        action=argparse.BooleanOptionalAction,
        help="whether no position may see a later one (default: inferred)",
    )
    parser.add_argument("--batch-axis", type=int, choices=(0, 1), help="1 if positions come first")
    parser.add_argument("--pad-id", type=int, help="the padding token (default: inferred)")
    parser.add_argument("--overfit", action="store_true", help="also overfit the batch on a copy")
    script.configure(parser)


def run(args: argparse.Namespace) -> int:
    target, concluding = script.Script(args), threading.RLock()
    options = {name: getattr(args, name) for name in ("causal", "batch_axis", "pad_id", "overfit")}
    overlay, workers = files.protect(), Workers(in_worker, lambda: options)

    def tidy() -> None:
        with concluding:
            workers.close()
            workers.kill()
            overlay.close()

    def conclude(found: "Diagnosis | str") -> NoReturn:
        """Exit at once. Unwinding would let the script save an untrained model, or upload it."""
        concluding.acquire()
        try:
            if isinstance(found, str):
                _complain(found)
            else:
                console(sys.__stdout__).print(found)
            script.flush()
            tidy()
        finally:
            os._exit(_status(found))

    def await_workers() -> None:
        while True:
            time.sleep(0.1)
            with concluding:
                if messages := workers.messages():
                    conclude(messages[0])

    threading.Thread(target=await_workers, daemon=True).start()
    error = target.run(Termination(tidy), workers.following(), _checking(options, conclude))
    if isinstance(error, KeyboardInterrupt):
        tidy()
        script.exit_as(error)
    how = "failed before" if Ending.of(error).stopped else "ended without"
    conclude(f"the script {how} taking the gradient of a scalar loss, so nothing was checked")


def in_worker(worker: Worker) -> contextlib.AbstractContextManager[None]:
    """Check what a worker trains, and hold it there until the script's own process has ended."""
    parent = psutil.Process(worker.parent)

    def conclude(found: "Diagnosis | str") -> NoReturn:
        worker.send(found)
        parent.wait()
        os._exit(0)

    return _checking(worker.options, conclude)


def _checking(
    options: dict[str, Any], conclude: Callable[["Diagnosis | str"], NoReturn]
) -> contextlib.AbstractContextManager[None]:
    """At the first update, calls `conclude` with the findings, or with why there are none."""

    def reached(step: "FirstStep") -> NoReturn:
        from gradvitals.tracking.checks.runner import why_failed

        script.flush()
        found: Diagnosis | str
        try:
            found = _findings(step, options)
        except Exception as error:
            found = why_failed(error)
        conclude(found)

    def follow_torch() -> Any:
        from gradvitals.adapters.torch.script.checking import ScriptChecker

        return ScriptChecker(reached)

    def follow_jax() -> Any:
        from gradvitals.adapters.jax.record.checking import first_loss

        return first_loss(reached)

    return script.entered_on_import({"torch": follow_torch, "jax": follow_jax})


def _findings(step: "FirstStep", options: dict[str, Any]) -> "Diagnosis":
    from gradvitals.tracking.checks.experiment import Options
    from gradvitals.tracking.checks.runner import run_checks, unchecked
    from gradvitals.tracking.diagnosis import Finding

    stated = {name: value for name, value in options.items() if name != "overfit"}
    found = run_checks(
        step.subject,
        Options(accumulation=step.accumulation, from_training=True, **stated),
        overfit=options["overfit"],
    )
    if passes := step.passes_without_update:
        message = (
            f"The script computed gradients {passes} times, and never called optimizer.step()."
        )
        advice = "Call optimizer.step() after backward."
        found.insert(0, Finding("not_updated", (), None, "error", message, advice))
        found.passed = tuple(kind for kind in found.passed if kind != "not_updated")
    found += unchecked(step.others, "only the model that is updated first is checked")
    return found


def _status(found: "Diagnosis | str") -> int:
    return 2 if isinstance(found, str) else 1 if found.problems else 2 if found.caveat else 0


def _complain(text: str) -> None:
    print(f"gradvitals check: error: {printable(text)}", file=sys.__stderr__)
