"""One thing that is wrong with a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Severity: TypeAlias = Literal["error", "warning", "info"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """What is wrong, where, since when, on what evidence, and what to try."""

    kind: str
    where: tuple[str, ...]
    """The layers or arrays, the likeliest cause first. Empty if it concerns the whole run."""
    step: int | None
    """The first step that shows it."""
    severity: Severity
    message: str
    advice: str
    evidence: Mapping[str, float] = dataclasses.field(default_factory=dict)
    consequences: tuple[str, ...] = ()
    """The kinds of the findings that follow from this one, and were folded into it."""
    keys: tuple[str, ...] = ()
    """The run's series that show it best."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
