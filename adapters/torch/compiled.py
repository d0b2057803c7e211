"""The core's plain sums through `torch.compile`, which fuses them into one pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gradvitals.adapters.torch.backend import BACKEND, TorchBackend
from gradvitals.core.backend import Backend, Sums
from gradvitals.core.errors import warn_user

_RUN = 1024
"""Rows of one width need one compilation, and are short enough to add up accurately."""
_WORTH_COMPILING = 1 << 17
_PORTABLE = Backend(BACKEND.xp)


def _row_sums(rows: Tensor) -> Tensor:
    sums = Sums(*(column.double() for column in _PORTABLE.row_sums(rows)))
    return torch.stack(sums.pooled(_PORTABLE.xp))


class CompiledBackend(TorchBackend):
    @functools.cached_property
    def _fused(self) -> Callable[[Tensor], Tensor] | None:
        return torch.compile(_row_sums, fullgraph=True, dynamic=False)

    def block_size(self, x: Tensor) -> int:
        return 1 << 25 if x.is_cpu and self._fused is not None else super().block_size(x)

    def row_sums(self, rows: Tensor) -> Sums:
        height, width = rows.shape
        if self._fused is None or height > 1 or width < _WORTH_COMPILING or rows.is_complex():
            return super().row_sums(rows)
        whole = width - width % _RUN
        runs = rows.detach()[0, :whole].contiguous().view(-1, _RUN)
        torch._dynamo.mark_dynamic(runs, 0)
        try:
            sums = self._fused(runs)
        except Exception as error:
            self._fused = None
            reason = str(error).strip().partition("\n")[0]
            warn_user(f"compile=True cannot compile here ({reason}), so the eager path is used")
            return super().row_sums(rows)
        if whole < width:
            rest = torch.stack(super().row_sums(rows[:, whole:]))
            return Sums(*torch.cat([sums, rest], 1)).pooled(self.xp)
        return Sums(*sums.unbind())


COMPILED = CompiledBackend(BACKEND.xp)
