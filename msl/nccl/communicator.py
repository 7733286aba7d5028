"""A communicator's channels, and the plan that it makes for each call."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from msl.nccl.channels import build_channels, channel_numbers
from msl.nccl.machine import Machine
from msl.nccl.settings import read_settings
from msl.nccl.trees import Channel
from msl.nccl.tuning import MODELLED, Candidate, candidates

WARP = 32
_SLOW_RING = 12
"""GB/s up to which a Simple ring gets half the threads."""


class Plan(NamedTuple):
    """How one call runs: on the first `channels` channels, each with `threads` threads."""

    algorithm: str
    protocol: str
    channels: int
    threads: int
    time_us: float


class Communicator:
    """`collective` is one of `MODELLED`, and `size` is in bytes, as nccl-tests prints it."""

    def __init__(self, machine: Machine, env: Mapping[str, object] | None = None) -> None:
        self.machine = machine
        self.env = {**dict(machine.logged_settings), **(env or {})}
        self.settings = read_settings(self.env, machine.switch_algorithms)
        self.channel_count = len(channel_numbers(machine, self.settings))

    @cached_property
    def channels(self) -> list[Channel]:
        return build_channels(self.machine, self.settings)

    @cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        machine, settings, count = self.machine, self.settings, self.channel_count
        return {name: candidates(machine, settings, name, count) for name in MODELLED}

    def fastest(self, collective: str, size: int) -> Candidate:
        return min(self.candidates[collective], key=lambda candidate: candidate.time_us(size))

    def plan(self, collective: str, size: int) -> Plan:
        best = self.fastest(collective, size)
        channels, (threads, threshold) = self.channel_count, self._threads(best)
        while size < channels * threads * threshold:
            if channels > 1:
                channels -= 1
            elif threads % 128 == 0:
                threads //= 2
            else:
                break
        if best.protocol == "Simple":  # warps that only synchronize
            threads += WARP if best.algorithm == "Ring" else 4 * WARP
        threads = max(threads, 3 * WARP)
        return Plan(best.algorithm, best.protocol, channels, threads, best.time_us(size))

    def _threads(self, chosen: Candidate) -> tuple[int, int]:
        """The most threads in a channel, and the bytes that are worth a thread."""
        machine, is_ring = self.machine, chosen.algorithm == "Ring"
        if chosen.protocol == "LL":
            return 512, 8 * (machine.ranks if is_ring else 1)
        if chosen.protocol == "LL128":
            return 640, 8
        is_slow = machine.ring_graph.speedintra * machine.search_channels <= _SLOW_RING
        return (256 if is_ring and is_slow else 512), 64
