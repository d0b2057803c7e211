"""The warning category of the package, and wording that its errors share."""

import contextlib
import difflib
import dis
import importlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

OWN_FAILURE = "gradvitals failed"
"""How the message of `own_failure` begins."""


class VitalsWarning(UserWarning):
    """Something that gradvitals saw or could not do. Training goes on."""


show_warning: Callable[[str], None] | None = None
"""`gradvitals run` shows warnings itself, since a script's filters could raise or hide them."""


def warn_user(message: str) -> None:
    """Warn, pointing at the nearest caller that is neither gradvitals nor a framework."""
    if show_warning is not None:
        show_warning(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, VitalsWarning, stacklevel=level)


_LIBRARIES = {"gradvitals", "torch", "jax", "numpy", "contextlib", "weakref"}


@contextlib.contextmanager
def warnings_ignored(category: type[Warning] = Warning) -> Iterator[None]:
    """Unlike `catch_warnings`, it does not make Python forget which warnings it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, ignore := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ignore)


def own_failure(doing: str, error: BaseException) -> str:
    """The message for a failure of gradvitals itself. Every handler that survives one uses it.

    It is also logged, with its traceback, to `gradvitals.failures`, which fails the test suite.

    Args:
        doing: What failed, as in "reading the optimizer's settings".
    """
    logging.getLogger("gradvitals.failures").debug(doing, exc_info=error)
    message = (
        f"{OWN_FAILURE} while {doing} ({first_line(error)}). This is no fault of your program."
    )
    if os.environ.get("GRADVITALS_TRACEBACK"):
        return f"{message}\n{''.join(traceback.format_exception(error))}"
    return f"{message} Set GRADVITALS_TRACEBACK=1 to see where"


def explained(doing: str, error: BaseException, *foreseen: type[BaseException]) -> str:
    """Why something has failed, for a handler that goes on.

    It is an `own_failure`, unless gradvitals raised the error on purpose, the machine or the user
    has stopped it, or the error is of a `foreseen` type, as a device's lack of memory is.
    """
    if is_deliberate(error):
        return str(error)
    if isinstance(error, (OSError, MemoryError, KeyboardInterrupt, *foreseen)):
        return first_line(error)
    return own_failure(doing, error)


def first_line(error: BaseException) -> str:
    """An error in a few words, since a compiler's can fill pages."""
    text = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement of gradvitals made an error, which then explains itself."""
    if (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    ours = last.tb_frame.f_globals.get("__name__", "").partition(".")[0] == "gradvitals"
    return ours and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def joined(words: Iterable[str]) -> str:
    """Words as a list in a sentence, each once.

    >>> joined("abac")
    'a, b and c'
    """
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} and {last}" if first else last


def listed(names: Iterable[object], most: int = 5) -> str:
    """Quote the first few names and count the rest.

    >>> listed("abc", most=2)
    "'a', 'b' and 1 more"
    """
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def suggestion(wanted: str, names: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a wrong one."""
    names = list(names)
    if not names:
        return "There is nothing to choose from."
    near = difflib.get_close_matches(wanted, names, n=5, cutoff=0.4)
    return f"Did you mean {listed(near)}?" if near else f"There are {listed(names)}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}, which is not installed: pip install "gradvitals[{extra}]"',
            name=error.name,
        ) from error
