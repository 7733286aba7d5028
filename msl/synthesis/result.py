"""The results of synthesis: an algorithm with its predicted bandwidth, and a frontier of them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from msl.backends.registry import protocol_hazards, target_named
from msl.backends.target import Target
from msl.diagnostics import plural
from msl.ir.collectives import COLLECTIVES, Collective, Rooted
from msl.ir.trace import DefaultProtocol
from msl.lang import Program
from msl.synthesis.transfers import Phases, build_program
from msl.topology import Topology

if TYPE_CHECKING:
    from msl.bounds.lower_bound import Bound


class Synthesized:
    """An algorithm for `collective` on `topology`, found by `method`.

    `chunks`, `steps` and `rounds` count both halves of an allreduce; `rounds` is None unless the
    method is exact. `algbw` is the GB/s at which the busiest link is full, and `gap` the fraction
    by which that is below `bound.algbw`. `timed_out` says that the time limit ended the search.
    """

    def __init__(
        self,
        collective: str,
        topology: Topology,
        root: int,
        method: str,
        phases: Phases,
        rounds: int | None,
        bound: "Bound",
        timed_out: bool,
        target: Target | None = None,
    ) -> None:
        self.collective = collective
        self.topology = topology
        self.root = root if issubclass(COLLECTIVES[collective], Rooted) else None
        self.method = method
        self.chunks = phases.present[0].chunks * (
            topology.ranks if collective == "allreduce" else 1
        )
        self.steps = sum(half.steps for half in phases.present)
        self.rounds = rounds
        self.bound = bound
        self.timed_out = timed_out
        self._phases = phases
        self._target = target_named("msccl") if target is None else target

    @cached_property
    def algbw(self) -> float:
        from msl.synthesis.network import busiest_wire_time

        time = busiest_wire_time(self.topology, *self._phases.endpoints())
        return self._collective(inplace=False).chunks_per_loop / time

    @property
    def gap(self) -> float:
        return round(1 - self.algbw / float(self.bound.algbw), 9) + 0.0

    def program(
        self, *, protocol: str | None = None, instances: int = 1, inplace: bool | None = None
    ) -> Program:
        """A new Program, for `compile_program`.

        `protocol` defaults to Simple, or to LL128 where Simple could hang across nodes. `inplace`
        defaults to True, but for an alltoall.
        """
        if protocol is None:
            hazards = protocol_hazards("Simple", self.collective, self._target, self.topology)
            may_hang = any(hazard.diagnostic.code == "hangs-across-nodes" for hazard in hazards)
            protocol = DefaultProtocol("LL128") if may_hang else "Simple"
        collective = self._collective(self.collective != "alltoall" if inplace is None else inplace)
        name = f"{self.collective}_{self.method}_c{self.chunks}_s{self.steps}"
        return build_program(name, self.topology, collective, self._phases, instances, protocol)

    def _collective(self, inplace: bool) -> Collective:
        kind, ranks = COLLECTIVES[self.collective], self.topology.ranks
        if issubclass(kind, Rooted):
            return kind(ranks, self.chunks, inplace, self.root or 0)
        return kind(ranks, self.chunks, inplace)

    def as_json(self) -> dict[str, Any]:
        return {
            "collective": self.collective,
            "topology": self.topology.name,
            "ranks": self.topology.ranks,
            "root": self.root,
            "method": self.method,
            "chunks": self.chunks,
            "steps": self.steps,
            "rounds": self.rounds,
            "algbw": self.algbw,
            "bound": {
                "algbw": float(self.bound.algbw),
                "hops": self.bound.hops,
                "latency_us": self.bound.latency_us,
                "certificate": self.bound.certificate.as_json(),
            },
            "gap": self.gap,
            "timed_out": self.timed_out,
        }

    def __str__(self) -> str:
        sizes = [plural(self.chunks, "chunk"), plural(self.steps, "step")]
        sizes += [plural(self.rounds, "round")] if self.rounds else []
        return (
            f"{self.collective} on {self.topology.name} by {self.method}: {', '.join(sizes)}\n"
            f"  {self.algbw:.5g} GB/s by link load; the bound is {float(self.bound.algbw):.5g} "
            f"GB/s and {plural(self.bound.hops, 'step')}; gap {self.gap:.1%}"
        )

    def __repr__(self) -> str:
        return f"<Synthesized {str(self).splitlines()[0]}>"


def phases_of(result: Synthesized) -> Phases:
    """The transfers of a result. This is not part of the public interface."""
    return result._phases


class Frontier(NamedTuple):
    """The Pareto frontier of steps against bandwidth.

    Each of `points` has more steps than the one before it, and fewer rounds for each chunk.
    `proved` says that no schedule within the limits of the search beats one of them.
    """

    points: tuple[Synthesized, ...]
    proved: bool
    timed_out: bool
