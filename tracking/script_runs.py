"""The runs that `gradvitals run` records of one script, and their folders."""

import contextlib
import functools
import itertools
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gradvitals.core import errors
from gradvitals.tracking.ending import Ending
from gradvitals.tracking.monitor import Monitor
from gradvitals.tracking.ranks import rank_and_world
from gradvitals.tracking.resuming import place_of
from gradvitals.tracking.run import Run
from gradvitals.tracking.storage.store import (
    FILE,
    LOCK,
    TRACES,
    RunError,
    Store,
    holds_digest,
    is_open,
)

M = TypeVar("M", bound=Monitor)


class ScriptRuns:
    """Opens a run for each model. One model's run is the folder, and several are inside it.

    If the script opens a monitor itself, these are closed, so that nothing is recorded twice.

    Args:
        folder: Gives the folder. Only the main rank asks for it.
        began: When the script started. A run that is older is not its own.
        opened: Called after any monitor has been opened.
        stated: What the diagnosis of each run is to assume.
        earlier: The folders of other runs that the script may be resuming, the likeliest first.
    """

    def __init__(
        self,
        folder: Callable[[], Path],
        began: float,
        opened: Callable[[], None],
        stated: Mapping[str, bool] | None = None,
        earlier: Sequence[str] = (),
    ) -> None:
        self._earlier = earlier
        self._wanted, self._began, self._opened, self._stated = folder, began, opened, stated
        self.by_script = False
        """Whether recording is left to the script, from now on."""
        self.rank: int | None = None
        self.names: dict[Path, str | None] = {}
        """Each run's folder with its model's name, or with None if the script chose the folder."""
        self.gaps: list[str] = []
        """Why something has not been recorded. Each run is told, also one that opens later."""
        self._existed: set[Path] = set()
        self._ours: list[Monitor] = []
        self._theirs: weakref.WeakSet[Monitor] = weakref.WeakSet()
        self._opener: threading.Thread | None = None

    @functools.cached_property
    def folder(self) -> Path:
        """The wanted folder, or one beside it if another job is writing there."""
        wanted = self._wanted()
        numbered = (wanted.with_name(f"{wanted.name}-{n}") for n in itertools.count(2))
        free = next(f for f in numbered if not f.exists()) if is_open(wanted) else wanted
        if free != wanted:
            errors.warn_user(f"another job is writing to {wanted}, so this one records into {free}")
        return free

    def look_for(self, weights: Callable[[], float]) -> None:
        """Before the first `folder_for`: take an earlier folder, if its run trained these weights.

        Args:
            weights: Gives their digest.
        """
        if "folder" in vars(self) or not self._earlier or rank_and_world()[0]:
            return
        state = {"weights": weights()}
        for folder in map(Path, self._earlier):
            for each in (folder, *(file.parent for file in folder.glob(f"*/{FILE}"))):
                is_free = holds_digest(each, state["weights"]) and not is_open(each)
                if is_free and (place := place_of(Run(each), state)) and place.is_trained:
                    self.folder = folder
                    return

    def folder_for(self, name: str, one_of_several: bool = False) -> Path:
        """Reserve a folder for a model's run. The first moves at the end, if others follow it."""
        name = self._unique(re.sub(r"[^\w+-]", "_", name)[:80] or "model")
        if rank_and_world()[0]:
            return Path(name)
        inside = one_of_several or self.names or (self.folder / name / FILE).exists()
        folder = self.folder / name if inside else self.folder
        self.names[folder] = name
        if (folder / FILE).exists():
            self._existed.add(folder)
        return folder

    def open(self, make: Callable[[Path], M], folder: Path) -> M:
        """`make(folder)`, which is closed at the end."""
        self._opener = threading.current_thread()
        try:
            made = make(folder)
        except RunError:
            # What the folder holds may be another job's.
            self.names.pop(folder, None)
            raise
        finally:
            self._opener = None
        if len(self.names) > 2:
            # A sweep would pay for dense samples and early diagnoses again with each model.
            made.cadence.head_start = 0.0
            if made.live is not None:
                made.live.postpone()
        made.note("model", {"command": "run", "assumed": self._stated or {}}, 0)
        for reason in self.gaps:
            made.missed(reason)
        self._ours = [each for each in self._ours if not each.closed] + [made]
        return made

    def missed(self, reason: str) -> None:
        """As `Monitor.missed`, where it is not known which run is concerned."""
        if reason not in self.gaps:
            self.gaps.append(reason)
            for each in self._ours:
                each.missed(reason)

    def failed(self, doing: str, error: Exception, *foreseen: type[Exception]) -> None:
        """Note an error after which recording goes on. The arguments are those of `explained`."""
        why = errors.explained(doing, error, *foreseen)
        if why.startswith(errors.OWN_FAILURE):
            errors.warn_user(why)
            why = f"{errors.OWN_FAILURE} while {doing}"
        elif not errors.is_deliberate(error):
            why = f"{doing} failed ({why})"
        self.missed(why)

    @contextlib.contextmanager
    def opening(self, made: Monitor) -> Iterator[None]:
        """The context of every monitor's constructor, whoever calls it."""
        if theirs := self._opener is not threading.current_thread():
            self.give_up("the script then opened a monitor of its own")
            errors.show_warning = None
        yield
        if theirs:
            self.names[made.folder] = None
            self._theirs.add(made)
        self.rank = made.rank
        self._opened()

    def adopt(self, names: Mapping[Path, str | None]) -> None:
        """Take over the runs of another process."""
        for folder, name in names.items():
            self.names[folder] = name and self._unique(name)

    def give_up(self, reason: str) -> None:
        """Close the runs so far, and open no more."""
        self.by_script = True
        for each in self._ours:
            if not each.closed:
                each.missed(reason)
                each.end(Ending("finished"))

    def close(self, ending: Ending) -> None:
        """The script has ended. Its own monitors stay open for its exit handlers, if those run."""
        self.by_script = True
        for each in [*self._ours, *(self._theirs if ending.state == "killed" else ())]:
            each.end(ending)
        for each in self._theirs:
            each.flush()

    def conclude(self, ending: Ending) -> list[Path]:
        """Give each run the script's ending and its final place, and return those places."""
        kept = [folder for folder in self.names if self._was_recorded(folder)]
        for folder in kept:
            _amend(folder, ending)
        # A worker may have gone on with a run that is older than this script, and lies elsewhere.
        named = (folder for folder, name in self.names.items() if name is not None)
        ours = [folder for folder in named if folder.is_relative_to(self.folder)]
        for folder in sorted(set(ours) - set(kept) - self._existed, reverse=True):
            if not (folder / FILE).exists() or not len(Run(folder).steps()):
                _remove(folder)
        placed = [self._place(f, alone=len(kept) == 1) if f in ours else f for f in kept]
        if self.names:
            _remove_if_empty(self.folder)
        return placed

    def orphans(self, ending: Ending) -> list[Path]:
        """On another rank: the runs whose main rank was killed, if no rank has claimed them yet."""
        folders = [each.folder for each in [*self._ours, *self._theirs] if ending.stopped]
        folders = [folder for folder in dict.fromkeys(folders) if self._was_recorded(folder)]
        # The launcher's signal, or the broken connection, may come just before its lock is freed.
        time.sleep(0.2 * bool(folders))
        killed = Ending("killed", "it left no word of why", rank=0)
        return [folder for folder in folders if _amend(folder, killed, only_unclosed=True)]

    def _was_recorded(self, folder: Path) -> bool:
        """Whether the script has left something to judge in a folder."""
        if not (folder / FILE).exists() or (run := Run(folder)).end.began < self._began:
            return False
        return bool(len(run.steps()) or run.end.origin or run.events("never_stepped"))

    def _place(self, folder: Path, alone: bool) -> Path:
        final = self.folder if alone else self.folder / str(self.names[folder])
        if (final / FILE).exists() or is_open(folder):
            return folder
        final.mkdir(parents=True, exist_ok=True)
        (folder / FILE).rename(final / FILE)
        with contextlib.suppress(OSError):
            (folder / TRACES).rename(final / TRACES)
        _remove(folder)
        if self.folder in folder.parent.parents:
            _remove_if_empty(folder.parent)
        return final

    def _unique(self, name: str) -> str:
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        # A file system may ignore the case of letters.
        taken = {other.casefold() for other in self.names.values() if other}
        return next(n for n in itertools.chain([name], numbered) if n.casefold() not in taken)


def _amend(folder: Path, later: Ending, only_unclosed: bool = False) -> bool:
    """Store trouble that a run's own monitor did not live to see. Returns whether it did."""

    def amended() -> Ending | None:
        stored = Run(folder).end
        unclosed = stored.state in ("running", "killed") and not stored.error
        new = stored.then(later)
        return new if later.stopped and new != stored and unclosed >= only_unclosed else None

    if is_open(folder) or amended() is None:
        return False
    # Another rank may be at it too, and holds the lock.
    with contextlib.suppress(RunError), contextlib.closing(Store(folder)) as store:
        return (ending := amended()) is not None and not store.commit([ending])
    return False


def _remove(folder: Path) -> None:
    """Remove a run that is empty or has moved, and its folder if nothing else is in it."""
    if not is_open(folder):
        for name in (FILE, f"{FILE}-journal", LOCK):
            (folder / name).unlink(missing_ok=True)
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
