"""From a machine's graphs to the channels of its communicator."""

from functools import cache

from msl.nccl.limits import MAX_CHANNELS
from msl.nccl.machine import Machine
from msl.nccl.settings import Settings
from msl.nccl.trees import Channel, joined_ring, joined_tree


def channel_numbers(machine: Machine, settings: Settings) -> list[int]:
    """For each of the communicator's channels, the distinct channel that it repeats."""
    numbers = list(range(len(machine.logged_channels)))
    if not numbers:
        numbers = list(range(min(MAX_CHANNELS, 2 * machine.search_channels)))
        is_fast = machine.cc == 90 and machine.nodes > 1 and machine.ring_graph.speedintra > 45
        if is_fast and 2 * len(numbers) <= MAX_CHANNELS:
            numbers *= 2
    numbers = numbers[: settings.max_channels]
    return [numbers[c % len(numbers)] for c in range(max(len(numbers), settings.min_channels))]


def build_channels(machine: Machine, settings: Settings) -> list[Channel]:
    graphs = machine.graphs * (machine.nodes // len(machine.graphs))
    nodes = list(zip(machine.node_ranks, graphs, strict=True))

    @cache
    def distinct(number: int) -> Channel:
        if machine.logged_channels:
            return machine.logged_channels[number]
        second, search = divmod(number, machine.search_channels)
        rings = [[ranks[gpu] for gpu in node.ring.orderings[search]] for ranks, node in nodes]
        chains = [[ranks[gpu] for gpu in node.tree.orderings[search]] for ranks, node in nodes]
        patterns = [node.tree.pattern for node in graphs]
        return Channel(joined_ring(rings), joined_tree(chains, patterns, bool(second)))

    return [distinct(number) for number in channel_numbers(machine, settings)]
