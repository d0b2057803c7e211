"""The module, source line and phase that a jaxpr's equation came from."""

import dataclasses
import linecache
import os
import re
import sys
import sysconfig
from types import CodeType
from typing import Any

from gradvitals.adapters.jax import _compat
from gradvitals.adapters.jax.intercept.calls import StackedScope, scope_in

_LIBRARY = re.compile(
    r"(site|dist)-packages[/\\](jax|jaxlib|jaxtyping|flax|equinox|optax|chex|orbax)[/\\]"
)
_OPTAX = re.compile(r"-packages[/\\]optax[/\\](losses)?")
_OURS = os.path.dirname(sys.modules["gradvitals"].__file__ or "") + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def is_user_code(code: CodeType) -> bool:
    file = code.co_filename
    standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return not (standard or file.startswith(_OURS) or _LIBRARY.search(file))


def user_line(frames: list[tuple[CodeType, int]]) -> tuple[str, int] | None:
    """The file and line of the innermost frame that is the user's."""
    for code, offset in frames:
        if is_user_code(code):
            line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
            return code.co_filename, line or 0
    return None


def source_in(frames: list[tuple[CodeType, int]]) -> str | None:
    """That line as `file:line: code`."""
    if (found := user_line(frames)) is None:
        return None
    return f"{found[0]}:{found[1]}: {linecache.getline(*found).strip()}".removesuffix(": ")


@dataclasses.dataclass(frozen=True)
class Location:
    """An equation, with the `jit`, `scan` and other equations that enclose it."""

    equation: Any
    outer: "Location | None" = None
    iteration: int | None = None
    """If the equation is a loop, the iteration that is running."""

    @property
    def equations(self) -> tuple[Any, ...]:
        """The equation, after those that hold it."""
        return *(self.outer.equations if self.outer else ()), self.equation

    @property
    def scopes(self) -> str:
        return f"{self.outer.scopes if self.outer else ''}/{_compat.name_stack(self.equation)}"

    @property
    def scope(self) -> StackedScope | None:
        return scope_in(self.scopes)

    @property
    def module(self) -> str | None:
        return scope.name if (scope := self.scope) else None

    @property
    def in_batch_norm(self) -> bool:
        return self.is_called_by("BatchNorm.__call__")

    def is_called_by(self, function: str) -> bool:
        return any(code.co_qualname == function for code, _ in self._frames())

    def is_in(self, package: str) -> bool:
        return any(f"{os.sep}{package}{os.sep}" in code.co_filename for code, _ in self._frames())

    @property
    def transposed(self) -> bool:
        return "transpose(" in self.scopes

    @property
    def differentiated(self) -> bool:
        return "jvp(" in self.scopes

    @property
    def iterations(self) -> list[tuple[str, int]]:
        own = [] if self.iteration is None else [(self.equation.primitive.name, self.iteration)]
        return (self.outer.iterations if self.outer else []) + own

    def _frames(self) -> list[tuple[CodeType, int]]:
        """The Python calls that led here, innermost first."""
        return _compat.frames(self.equation) + (self.outer._frames() if self.outer else [])

    @property
    def source(self) -> str | None:
        return source_in(self._frames())

    @property
    def line(self) -> tuple[str, int] | None:
        return user_line(self._frames())

    @property
    def user_code(self) -> CodeType | None:
        """The innermost function of the user's own."""
        return next((code for code, _ in self._frames() if is_user_code(code)), None)

    @property
    def optax_phase(self) -> str | None:
        """Either "loss" or "optimizer" if the user's line called optax, and otherwise None."""
        found = None
        for code, _ in self._frames():
            if is_user_code(code):
                break
            found = _OPTAX.search(code.co_filename) or found
        return found and ("loss" if found[1] else "optimizer")
