"""One call's steps and the order among them, for whatever emulates, runs or draws a plan."""

from typing import NamedTuple

from msl.backends.mscclpp.plan import Threadblock
from msl.backends.mscclpp.verifier.expand import DataStep, Expansion, OperationRun, Windows
from msl.backends.mscclpp.verifier.happens_before import EdgeKind, EventGraph, Gate, StepEvent

_PRECEDENCE = {kind: number for number, kind in enumerate(EdgeKind)}


class Edge(NamedTuple):
    """A happens-before edge from step `earlier` to step `later`, as positions in the call's steps.

    A packet, or program order without a `nop`, orders the two only element by element.
    """

    earlier: int
    later: int
    kind: EdgeKind


class OrderedCall(NamedTuple):
    """The steps of one call that move any bytes, in an order in which they can run one by one."""

    chunk_bytes: int
    windows: Windows
    """For each rank, the buffer and the chunk at which its input and its output begin."""
    steps: list[DataStep]
    edges: list[Edge]
    """From each step's nearest predecessors. Of several kinds on the way, the widest is given."""
    is_complete: bool
    """False for a call that hangs, whose `steps` are those that do run."""
    instructions: dict[Threadblock, list[OperationRun]]
    """Every run of every operation, whether or not the call gets that far."""


def ordered_call(order: EventGraph, expansion: Expansion, is_complete: bool) -> OrderedCall:
    number_of = {event: number for number, event in enumerate(order.steps)}
    nearest: dict[Gate, dict[StepEvent, EdgeKind]] = {}
    edges = []
    for event in order.events:
        if isinstance(event, Gate):
            nearest[event] = _nearest_steps(event, nearest)
            continue
        # A step that follows one of its own threadblock follows their gate through that one.
        follows_own_block = any(kind is EdgeKind.PROGRAM_ORDER for *_, kind in event.links)
        before = {} if follows_own_block else dict(nearest[event.gate])
        before.update((source, kind) for source, _, _, _, kind in event.links)
        for source, kind in before.items():
            if kind is EdgeKind.RELAXED_SIGNAL:
                kind = EdgeKind.SIGNAL
            edges.append(Edge(number_of[source], number_of[event], kind))
    steps = [event.step for event in order.steps]
    return OrderedCall(
        expansion.chunk_bytes, expansion.windows, steps, edges, is_complete, expansion.instructions
    )


def _nearest_steps(
    gate: Gate, nearest: dict[Gate, dict[StepEvent, EdgeKind]]
) -> dict[StepEvent, EdgeKind]:
    steps = dict.fromkeys(gate.finishes, EdgeKind.PROGRAM_ORDER)
    implied = gate.finishes[0].gate if gate.finishes else None
    for source, kind in gate.after.items():
        if source is not implied:
            for step, inner in nearest[source].items():
                steps.setdefault(step, max(kind, inner, key=_PRECEDENCE.__getitem__))
    return steps
