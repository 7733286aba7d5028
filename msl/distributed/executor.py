"""Runs one rank's instructions on tensors, with point-to-point messages between the rounds."""

import torch

from msl.distributed.arithmetic import TensorArithmetic
from msl.distributed.links import Link, Tensor, retyped
from msl.distributed.rounds import Round
from msl.emulator.calls import Call
from msl.emulator.instructions import Listing
from msl.emulator.kernel import perform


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
