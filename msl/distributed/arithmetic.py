"""The emulator's arithmetic, on torch tensors of any device."""

from typing import Any

import torch

from msl.distributed.links import Tensor
from msl.emulator.calls import Call
from msl.emulator.kernel import HALF_MAX

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorArithmetic:
    """torch cannot compute with wide unsigned types, so they are held as signed ones."""

    def __init__(self, call: Call) -> None:
        self._op, self._clamps, kind = call.op, call.clamps, call.kernel_type
        self._signed = _SIGNED[kind.itemsize]
        self.dtype: Any = self._signed if kind.kind == "u" else getattr(torch, kind.name)
        self._flip = torch.iinfo(self._signed).min if kind.kind == "u" else 0

    def copy(self, values: Tensor) -> Tensor:
        return values.clone(memory_format=torch.contiguous_format)

    def combine(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        if self._op in ("sum", "prod"):
            result = (torch.add if self._op == "sum" else torch.mul)(a, b, out=out)
            return result.nan_to_num_(-HALF_MAX, HALF_MAX, -HALF_MAX) if self._clamps else result
        first, second = self._ordinals(a), self._ordinals(b)
        b_wins = second < first if self._op == "min" else second > first
        if self.dtype.is_floating_point:
            b_wins = (b_wins | a.isnan()) & ~b.isnan()
        result = torch.where(b_wins, b, a)
        return result if out is None else out.copy_(result)

    def comparable(self, values: Tensor) -> Tensor:
        """Unsigned values as signed ones in the same order, if order matters; its own inverse."""
        return values ^ self._flip if self._flip and self._op in ("min", "max") else values

    def _ordinals(self, values: Tensor) -> Tensor:
        if not self.dtype.is_floating_point:
            return self.comparable(values)
        signed = values.view(self._signed)
        return torch.where(signed < 0, signed ^ torch.iinfo(self._signed).max, signed)
