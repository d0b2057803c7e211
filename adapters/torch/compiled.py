"""The core's plain sums through `torch.compile`, which fuses them into one pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gradvitals.adapters.torch.backend import BACKEND, TorchBackend
from gradvitals.core.backend import Backend, Sums
from gradvitals.core.errors import warn_user

_RUN = 512
"""Rows of one width need one compilation, and are short enough to add up accurately."""
_WORTH_COMPILING = 1 << 17
_PORTABLE = Backend(BACKEND.xp)


def _row_sums(rows: Tensor) -> Tensor:
    return torch.stack(_PORTABLE.row_sums(rows))


class CompiledBackend(TorchBackend):
    @functools.cached_property
    def _fused(self) -> Callable[[Tensor], Tensor] | None:
        return torch.compile(_row_sums, fullgraph=True, dynamic=False)

    def block_size(self, x: Tensor) -> int:
        return 1 << 23 if x.is_cpu and self._fused is not None else super().block_size(x)

    def row_sums(self, rows: Tensor) -> Sums:
        height, width = rows.shape
        if self._fused is None or height > 1 or width < _WORTH_COMPILING or rows.is_complex():
            return super().row_sums(rows)
        whole = width - width % _RUN
        runs = rows[0, :whole].contiguous().view(-1, _RUN).detach()
        torch._dynamo.mark_dynamic(runs, 0)
        try:
            parts = [self._fused(runs)]
        except Exception as error:
            self._fused = None
            reason = str(error).strip().partition("\n")[0]
            warn_user(f"compile=True cannot compile here ({reason}), so the eager path is used")
            return super().row_sums(rows)
        if whole < width:
            parts.append(torch.stack(super().row_sums(rows[:, whole:])))
        return Sums(*(torch.cat(parts, 1) if len(parts) > 1 else parts[0])).pooled(self.xp)


COMPILED = CompiledBackend(BACKEND.xp)
