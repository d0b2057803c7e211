"""What the CSV and JSON Lines sinks share: a file of one line a step that follows a resume."""

import abc
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradvitals.core.names import Patterns
from gradvitals.tracking.records import Snapshot
from gradvitals.tracking.sinks.files import append, replacing
from gradvitals.tracking.sinks.rows import Row
from gradvitals.tracking.sinks.selection import KeyFilter, Thinning, begins_timeline


class LineSink(abc.ABC):
    """Appends rows. Those of steps that are recorded again move to a file beside this one."""

    def __init__(
        self,
        dir: str | os.PathLike[str],
        name: str,
        every: int | None,
        include: Patterns,
        exclude: Patterns,
    ) -> None:
        self.path = Path(dir).expanduser().absolute() / name
        if self.path.parent.is_file():
            raise NotADirectoryError(f"{dir} is a file: pass a folder, and a file's name as name=")
        self._thin, self._keys = Thinning(every), KeyFilter(include, exclude)
        self._file: io.FileIO | None = None
        self._surveyed = False
        self._earlier: dict[str, int] = {}
        """Each name's last step in the rows that a resume may yet replace."""

    def write(self, snapshot: Snapshot) -> None:
        if not self._surveyed or begins_timeline(snapshot):
            self._survey()
        row = Row.of(self._thin(snapshot), self._keys)
        if self._earlier:
            self._leave_earlier(row, bool(snapshot.tables) or "grad/norm" in snapshot.scalars)
        if line := self._format(row):
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = io.FileIO(self.path, "a")
            append(self._file, line.encode())

    def close(self) -> None:
        self._release()
        self._surveyed = False

    @abc.abstractmethod
    def _name(self, key: str) -> str:
        """What the file calls a key."""

    @abc.abstractmethod
    def _format(self, row: Row) -> str:
        """A row's line, or "" if it has nothing to say."""

    @abc.abstractmethod
    def _parse(self, line: str) -> tuple[int, Iterable[str]]:
        """A line's step, and the names that have a value in it."""

    def _read_header(self, lines: Iterator[str]) -> str:
        """Take the header from the start of the file, if the format has one."""
        return ""

    def _release(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _lines(self) -> Iterator[str]:
        """The file's whole lines."""
        if self.path.exists():
            with open(self.path, "rb") as file:
                yield from (line.decode() for line in file if line.endswith(b"\n"))

    def _survey(self) -> None:
        """Learn what the file holds, and drop a last line that a crash cut short."""
        self._release()
        self._surveyed, self._earlier = False, {}
        lines, size = self._lines(), self.path.stat().st_size if self.path.exists() else 0
        try:
            whole = len(self._read_header(lines).encode())
            for line in lines:
                step, names = self._parse(line)
                self._earlier |= {n: step for n in names if self._earlier.get(n, -1) < step}
                whole += len(line.encode())
            if size and not whole and not self.path.read_bytes().startswith(b'{"step":'):
                raise ValueError("it has no whole line")
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{self.path} holds something other than this sink's rows: "
                "pass another folder, or another name="
            ) from error
        if whole < size:
            os.truncate(self.path, whole)
        self._surveyed = True

    def _leave_earlier(self, row: Row, training: bool) -> None:
        """As in the run, new keys at an old step, from a later evaluation, replace nothing."""
        if row.step > max(self._earlier.values()):
            self._earlier = {}
        elif training or any(self._earlier.get(self._name(k), -1) >= row.step for k in row.values):
            self._set_aside(row.step)
            self._earlier = {}

    def _set_aside(self, step: int) -> None:
        self._release()
        names = (self.path.with_stem(f"{self.path.stem}.replaced-{n}") for n in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        with replacing(self.path) as kept, replacing(aside) as replaced:
            lines = self._lines()
            header = self._read_header(lines)
            kept.write(header)
            replaced.write(header)
            for line in lines:
                (kept if self._parse(line)[0] < step else replaced).write(line)
