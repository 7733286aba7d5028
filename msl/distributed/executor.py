"""Runs one rank's instructions on tensors, with point-to-point messages between the rounds."""

from typing import Any

import torch

from msl.distributed.group import Link, Tensor, retyped
from msl.distributed.trials import Round
from msl.emulator.interpreter import HALF_MAX, Call, Listing, perform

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


def execute_rank(
    link: Link, listing: Listing, rounds: list[Round], call: Call, given: Tensor
) -> Tensor:
    """This rank's output for its input `given`, both as flat bytes on the link's device."""
    layout, arithmetic = listing.layouts[link.rank], TensorArithmetic(call)
    width, kind = call.chunk_elements, arithmetic.dtype
    memory = [
        torch.zeros(chunks, width, dtype=kind, device=link.device) for chunks in layout.chunks
    ]
    (buffer, first), chunks = layout.input, listing.contract.input_chunks[link.rank]
    memory[buffer][first : first + chunks] = retyped(given, kind).view(chunks, width)
    for stretch in call.stretches:
        buffers = [whole[:, stretch.start : stretch.stop] for whole in memory]
        held: dict[int, Tensor] = {}
        for turn in rounds:
            for number in turn.work:
                instruction = listing.instructions[number]
                message = held.pop(instruction.sender, None)
                if (
                    sent := perform(instruction, buffers, message, stretch, arithmetic)
                ) is not None:
                    held[number] = sent
            _exchange(link, listing, turn, held, stretch.stop - stretch.start, kind)
    (buffer, first), chunks = layout.output, len(listing.contract.outputs[link.rank])
    return retyped(memory[buffer][first : first + chunks].view(-1), torch.uint8)


def _exchange(
    link: Link, listing: Listing, turn: Round, held: dict[int, Tensor], width: int, kind: Tensor
) -> None:
    """All of a round's messages between two ranks travel as one."""
    outgoing = {
        peer: torch.cat([held.pop(n) for n in sent]) for peer, sent in turn.outgoing.items()
    }
    chunks = {
        peer: [listing.instructions[n].chunks for n in sent] for peer, sent in turn.incoming.items()
    }
    sizes = {peer: sum(counts) * width * kind.itemsize for peer, counts in chunks.items()}
    for peer, data in link.exchange(outgoing, sizes).items():
        messages = data.view(kind).view(-1, width).split(chunks[peer])
        held.update(zip(turn.incoming[peer], messages, strict=True))
