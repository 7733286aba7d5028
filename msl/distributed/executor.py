"""Runs one rank's instructions on tensors, with point-to-point messages between the rounds."""

from typing import Any

import torch

from msl.distributed.group import Link, Tensor, retyped
from msl.distributed.rounds import Round
from msl.emulator.interpreter import ArrayMemory, KernelCall, Listing
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.dataflow import interpret

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorArithmetic:
    """The Arithmetic of a call on tensors, which gives the same bits as that on NumPy arrays.

    torch cannot compute with wide unsigned types, so they are held as signed ones.
    """

    def __init__(self, call: KernelCall) -> None:
        kind = call.kernel_type
        self._op, self._limit = call.op, call.clamp_limit
        self._signed = _SIGNED[kind.itemsize]
        self.dtype: Any = self._signed if kind.kind == "u" else getattr(torch, kind.name)
        self._flip = torch.iinfo(self._signed).min if kind.kind == "u" else 0

    def copy(self, values: Tensor) -> Tensor:
        return values.clone(memory_format=torch.contiguous_format)

    def zeros_like(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values)

    def combine(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, may_clamp: bool = True
    ) -> Tensor:
        if self._op in ("sum", "prod"):
            result = (torch.add if self._op == "sum" else torch.mul)(a, b, out=out)
            if self._limit and may_clamp:
                result.nan_to_num_(nan=-self._limit, posinf=self._limit, neginf=-self._limit)
            return result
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


def execute_rank(
    link: Link, listing: Listing, rounds: list[Round], call: KernelCall, given: Tensor
) -> Tensor:
    """This rank's output for its input `given`, both as flat bytes on the link's device."""
    layout, arithmetic = listing.layouts[link.rank], TensorArithmetic(call)
    contract, rows_per_chunk, dtype = listing.contract, listing.rows_per_chunk, arithmetic.dtype
    width = call.chunk_elements // rows_per_chunk
    windows = layout.windows(
        [torch.zeros(rows, width, dtype=dtype, device=link.device) for rows in layout.sizes]
    )
    input_rows = contract.input_chunks[link.rank] * rows_per_chunk
    windows[INPUT][:input_rows] = retyped(given, dtype).view(input_rows, width)
    for stretch in call.stretches:
        views = [window[:, stretch.start : stretch.stop] for window in windows]
        memory = ArrayMemory({link.rank: views}, stretch, arithmetic)
        messages: dict[int, Tensor] = {}
        for turn in rounds:
            interpret(turn.work, memory, messages)
            _exchange(link, turn, messages, stretch.stop - stretch.start, dtype)
    output_rows = len(contract.outputs[link.rank]) * rows_per_chunk
    return retyped(windows[OUTPUT][:output_rows].view(-1), torch.uint8)


def _exchange(link: Link, turn: Round, messages: dict[int, Tensor], width: int, dtype: Any) -> None:
    """Sends and receives a round's `messages`. All those between two ranks travel as one."""
    outgoing = {
        peer: torch.cat([messages.pop(message.number) for message in sent])
        for peer, sent in turn.outgoing.items()
    }
    rows = {peer: [message.rows for message in due] for peer, due in turn.incoming.items()}
    sizes = {peer: sum(counts) * width * dtype.itemsize for peer, counts in rows.items()}
    for peer, data in link.exchange(outgoing, sizes).items():
        numbers = [message.number for message in turn.incoming[peer]]
        parts = data.view(dtype).view(-1, width).split(rows[peer])
        messages.update(zip(numbers, parts, strict=True))
