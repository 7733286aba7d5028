"""Random msl programs that are correct under sequential execution, and otherwise unkind.

A collective is a set of flows, each of which sums some input ranges and delivers the sum to some
output ranges. Flows take random routes and are interleaved at random. They stay correct because
every write first moves aside whatever live data is in its way.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from msl import Program

COLLECTIVES = (
    "AllReduce",
    "AllGather",
    "ReduceScatter",
    "AllToAll",
    "Broadcast",
    "Reduce",
    "Gather",
    "Scatter",
    "SendRecv",
    "Custom",
)
ROOTED = ("Broadcast", "Reduce", "Gather", "Scatter")
SHAPES = ("plain",) * 15 + ("wide", "wide", "crowded", "crowded", "long")
INPUT, OUTPUT = "Buffer.input", "Buffer.output"
SCRATCH_NAMES = ("Buffer.scratch", '"relay"', '"stage"')
MAX_THREADBLOCKS = 64
# Hints pin steps to a threadblock, so too many on one would make a step limit unavoidable.
MAX_HINTED_TRANSFERS = 16

Slot = tuple[int, int]  # Rank and index.


@dataclass
class Case:
    """A program, and what the interpreter needs to check the file compiled from it."""

    collective: str
    inplace: bool
    ranks: int
    instances: int
    protocol: str
    shape: str
    root: int
    targets: tuple[str, ...]
    # In the file's chunk units. Set wherever msccl writes coll="custom"; harmless elsewhere.
    expected: dict[Slot, list[Slot]] | None = field(repr=False)
    body: str = field(repr=False)
    problem: "RandomCollective" = field(repr=False)

    def script(self) -> str:
        names = sorted([self.collective, "Buffer", "Program", "chunk", "fully_connected"])
        return f"from msl import {', '.join(names)}\n\n{self.body}"

    @cached_property
    def program(self) -> "Program":
        """Built by running the script, so that the script cannot fail to reproduce it."""
        namespace: dict[str, Any] = {}
        exec(compile(self.script(), "<random program>", "exec"), namespace)
        program: Program = namespace["program"]
        return program


def random_program(
    rng: random.Random,
    max_ranks: int = 16,
    *,
    collective: str | None = None,
    shape: str | None = None,
) -> Case:
    """Draw a program. `collective` (of COLLECTIVES) and `shape` (of SHAPES) fix those choices."""
    name = collective or rng.choice(COLLECTIVES)
    shape = shape or rng.choice(SHAPES)
    inplace = rng.choice((False, True))
    protocol = rng.choice(("Simple", "LL", "LL128"))
    ranks, factor, instances = _draw_sizes(rng, name, shape, max_ranks)
    # Hypothesis allows too few draws for a long program, so the details hang on a single one.
    rng = random.Random(rng.getrandbits(32))

    problem = RandomCollective(rng, name, ranks, factor, inplace, shape)
    writer = Writer(rng, problem, instances, shape)
    options = "".join(f", {flag}=False" for flag in ("fuse", "chain_reduces") if rng.random() < 0.1)
    if rng.random() < 0.3:
        options += ", spread=True"
    arguments = f'"random", fully_connected({ranks}), collective, {instances}, "{protocol}"'
    lines = [
        f"collective = {problem.constructor}",
        f"with Program({arguments}{options}) as program:",
    ]
    lines += [f"    {line}" for line in writer.write() or ["pass"]]
    return Case(
        collective=name,
        inplace=inplace,
        ranks=ranks,
        instances=instances,
        protocol=protocol,
        shape=shape,
        root=problem.root,
        targets=problem.targets(),
        expected=problem.expected(instances),
        body="\n".join(lines) + "\n",
        problem=problem,
    )


def _draw_sizes(rng: random.Random, name: str, shape: str, max_ranks: int) -> tuple[int, int, int]:
    """Ranks, chunk factor and instances, never all large, lest a rank run out of elements."""
    if shape == "long":
        if rng.choice((False, False, True)):
            return 2, rng.randint(258, 280), 1
        return rng.randint(2, min(3, max_ranks)), rng.randint(66, 90), rng.randint(1, 2)
    if shape == "wide":
        return rng.randint(2, min(4, max_ranks)), rng.randint(72, 160), rng.randint(1, 4)
    ranks = rng.randint(2, min(rng.choice((4, 4, 6, 8, max_ranks)), max_ranks))
    crowded_links = ranks > 8 and name in ("AllToAll", "ReduceScatter", "AllGather")
    factor = rng.randint(1, 2 if crowded_links else 6)
    return ranks, factor, rng.randint(1, max(1, min(4, MAX_THREADBLOCKS // ranks)))


class RangeFlow(NamedTuple):
    """Input ranges of `size` chunks, and the output ranges that must end with their sum."""

    sources: list[Slot]
    destinations: list[Slot]
    size: int


class View(NamedTuple):
    """The part of a rank's storage that Buffer.input or Buffer.output names."""

    storage: str
    offset: int
    size: int


class RandomCollective:
    """One collective: its flows, its buffers and how it is spelled."""

    def __init__(
        self, rng: random.Random, name: str, ranks: int, factor: int, inplace: bool, shape: str
    ) -> None:
        self.name, self.ranks, self.factor, self.inplace = name, ranks, factor, inplace
        self.root = rng.randrange(ranks) if name in ROOTED else 0
        self.participants = list(range(ranks))
        if name == "Custom":
            self._draw_custom(rng, shape)
            return

        arguments = f"{ranks}, chunk_factor={factor}, inplace={inplace}"
        if name in ROOTED:
            arguments += f", root={self.root}"
        pairs = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
        if name == "SendRecv" and rng.random() < 0.7:
            order = rng.sample(range(ranks), ranks)
            pairs = list(pairwise(order + order[:1]))
            pairs = rng.sample(pairs, rng.choice((1, rng.randint(1, ranks))))
            arguments += f", pairs={pairs}"
            if len(pairs) == 1:
                # On azure and rccl no other rank makes a call, so none can relay.
                self.participants = sorted(pairs[0])
        self.constructor = f"{name}({arguments})"
        self.flows = [RangeFlow(*ends, factor) for ends in self._ends(pairs)]
        self.inputs, self.outputs = [0] * ranks, [0] * ranks
        for flow in self.flows:
            for sizes, slots in ((self.inputs, flow.sources), (self.outputs, flow.destinations)):
                for rank, index in slots:
                    sizes[rank] = max(sizes[rank], index + factor)

    def _ends(self, pairs: list[tuple[int, int]]) -> list[tuple[list[Slot], list[Slot]]]:
        ranks, root, k = range(self.ranks), self.root, self.factor

        def everywhere(index: int) -> list[Slot]:
            return [(rank, index) for rank in ranks]

        return {
            "AllReduce": [(everywhere(0), everywhere(0))],
            "AllGather": [([(r, 0)], everywhere(r * k)) for r in ranks],
            "ReduceScatter": [(everywhere(r * k), [(r, 0)]) for r in ranks],
            "AllToAll": [([(r, q * k)], [(q, r * k)]) for r in ranks for q in ranks],
            "Broadcast": [([(root, 0)], everywhere(0))],
            "Reduce": [(everywhere(0), [(root, 0)])],
            "Gather": [([(r, 0)], [(root, r * k)]) for r in ranks],
            "Scatter": [([(root, r * k)], [(r, 0)]) for r in ranks],
            "SendRecv": [([(source, 0)], [(destination, 0)]) for source, destination in pairs],
        }[self.name]

    def _draw_custom(self, rng: random.Random, shape: str) -> None:
        ranks = range(self.ranks)
        self.inputs = [self.factor + rng.randint(0, 3) for _ in ranks]
        if rng.random() < 0.2:
            self.inputs[rng.choice(ranks)] = 0
        holders = [rank for rank in ranks if self.inputs[rank]]
        outputs: list[list[Any]] = [[] for _ in ranks]
        self.flows = []
        for number in range(rng.randint(1, 2 if shape == "long" else self.ranks + 1)):
            size = self.factor if shape in ("wide", "long") else rng.randint(1, self.factor)
            terms = rng.choice((1, 1, 2, 2 if shape == "long" else 4))
            if shape == "crowded" and number == 0:
                size, terms = min(size, 2), rng.randint(18, 40)
            sources = [
                (rank, rng.randint(0, self.inputs[rank] - size))
                for rank in rng.choices(holders, k=terms)
            ]
            destinations = []
            for rank in rng.choices(ranks, k=rng.randint(1, 1 if shape == "long" else 3)):
                outputs[rank] += [None] * rng.choice((0, 0, 0, 1, 2))
                destinations.append((rank, len(outputs[rank])))
                for j in range(size):
                    addends = [(source, index + j) for source, index in sources]
                    outputs[rank].append(addends if terms > 1 else addends[0])
            self.flows.append(RangeFlow(sources, destinations, size))
        self.outputs = [len(row) for row in outputs]
        self.constructor = f"Custom({self.inputs}, {outputs}, inplace={self.inplace})"

    def views(self, rank: int) -> dict[str, View]:
        inputs, outputs, own_block = self.inputs[rank], self.outputs[rank], rank * self.factor
        if not self.inplace:
            return {INPUT: View(INPUT, 0, inputs), OUTPUT: View(OUTPUT, 0, outputs)}
        input_offset = own_block if self.name in ("AllGather", "Gather") else 0
        output_offset = own_block if self.name in ("ReduceScatter", "Scatter") else 0
        return {
            INPUT: View("both", input_offset, inputs),
            OUTPUT: View("both", output_offset, outputs),
        }

    def targets(self) -> tuple[str, ...]:
        if self.name == "Custom":
            return ("msccl",)
        if self.name == "SendRecv" and (self.inplace or len(self.flows) > 1):
            return ("msccl",)
        if self.name in ("Gather", "Scatter"):
            return ("msccl", "rccl")
        if self.name == "AllToAll" and self.inplace:
            return ("azure", "rccl")
        return ("msccl", "azure", "rccl")

    def expected(self, instances: int) -> dict[Slot, list[Slot]] | None:
        if self.name not in ("Gather", "Scatter", "SendRecv", "Custom"):
            return None
        return self.results(instances)

    def results(self, instances: int) -> dict[Slot, list[Slot]]:
        """The terms of each output chunk, with every chunk cut into `instances`."""

        def in_file(slot: Slot, buffer: str, slice_number: int) -> Slot:
            rank, index = slot
            return rank, (self.views(rank)[buffer].offset + index) * instances + slice_number

        return {
            in_file(destination, OUTPUT, j): [in_file(source, INPUT, j) for source in flow.sources]
            for flow in self.flows
            for destination in flow.destinations
            for j in range(flow.size * instances)
        }


@dataclass(eq=False)
class Range:
    """A range of chunks that holds some data now. Moving the data aside updates its Range."""

    rank: int
    storage: str
    index: int
    size: int

    @property
    def end(self) -> int:
        return self.index + self.size

    def overlaps(self, other: "Range") -> bool:
        same_storage = self.rank == other.rank and self.storage == other.storage
        return same_storage and self.index < other.end and other.index < self.end

    def part(self, start: int, stop: int) -> "Range":
        return Range(self.rank, self.storage, self.index + start, stop - start)


class Hints:
    """Labels and channels that can all be honoured at once.

    Every transfer has a secret channel, which `ch` may reveal. Each end of a connection has one
    label, and a label serves at most one outgoing and one incoming connection on one channel.
    """

    def __init__(self, rng: random.Random, ranks: int, instances: int) -> None:
        self.rng = rng
        self.label_rate = rng.choice((0, 0, 0.4, 1))
        self.channel_rate = rng.choice((0, 0, 0.4, 1))
        room = MAX_THREADBLOCKS // instances // ranks
        self.channels = rng.randint(1, max(1, min(3, room // 3)))
        self.pairing = rng.choice(("peer", "ring", "none") if room >= 3 else ("peer",))
        self.ranks = ranks
        self.uses: Counter[tuple[int, int]] = Counter()

    def draw(self, source: int, destination: int) -> list[str]:
        rng, ranks = self.rng, self.ranks
        channel = rng.randrange(self.channels)
        send_label = destination
        receive_label = {
            "peer": source,
            "ring": (2 * destination - source) % ranks,  # Shares with the opposite neighbour.
            "none": ranks + source,
        }[self.pairing]
        if source == destination:
            send_label = receive_label = rng.choice((source, rng.randrange(ranks)))
        send_label += 100 * channel
        receive_label += 100 * channel

        ends = {(source, send_label), (destination, receive_label)}
        if any(self.uses[end] >= MAX_HINTED_TRANSFERS for end in ends):
            return []
        hints = []
        if rng.random() < self.label_rate:
            hints.append(f"sendtb={send_label}")
        if source != destination and rng.random() < self.label_rate:
            hints.append(f"recvtb={receive_label}")
        if rng.random() < self.channel_rate:
            hints.append(f"ch={channel}")
        self.uses.update(ends if hints else ())
        return hints


class Writer:
    """Routes a problem's flows and writes the transfers down as lines of Python."""

    def __init__(
        self, rng: random.Random, problem: RandomCollective, instances: int, shape: str
    ) -> None:
        self.rng, self.problem, self.shape = rng, problem, shape
        self.hints = Hints(rng, problem.ranks, instances)
        self.views = [problem.views(rank) for rank in range(problem.ranks)]

        # Each program has habits of its own: a uniform mix would never look like a real ring.
        is_big = shape == "long" or problem.ranks > 8
        self.detour_rate = rng.choice((0, 0.05) if is_big else (0, 0.1, 0.4))
        self.split_rate = rng.choice((0, 0.2, 0.5))
        self.after_rate = rng.choice((0, 0, 0.05, 0.3))
        self.switch_rate = rng.choice((0, 0.2, 1))
        self.landing_rate = rng.choice((0, 0.3, 1))
        self.reuse_rate = rng.choice((0, 0.5, 1))
        self.trees = rng.sample(("ring", "chain", "star", "binary", "random"), rng.randint(1, 3))
        self.input_is_writable = problem.inplace or rng.random() < 0.25

        self.live: dict[int, list[Range]] = defaultdict(list)
        self.delivered: dict[int, list[Range]] = defaultdict(list)
        self.scratch_length: Counter[tuple[int, str]] = Counter()
        self.lines: list[str] = []
        self.lines_on_rank: dict[int, list[int]] = defaultdict(list)
        self.named_lines: set[int] = set()

    def write(self) -> list[str]:
        rng, problem = self.rng, self.problem
        if problem.name == "AllGather" and self.shape != "long" and rng.random() < 0.3:
            routes = [self.allgather_by_merging([self.inputs(flow)[0] for flow in problem.flows])]
        else:
            parts = [part for flow in problem.flows for part in self.cut(flow)]
            routes = [self.route(self.inputs(part), part) for part in parts]
        if self.shape == "crowded" and problem.name != "Custom":
            # No built-in sum has this many terms, so this one is delivered nowhere.
            rank = rng.choice(problem.flows).sources[0][0]
            terms = [
                (rank, rng.randrange(problem.inputs[rank])) for _ in range(rng.randint(18, 40))
            ]
            decoy = RangeFlow(terms, [], 1)
            routes.append(self.route(self.inputs(decoy), decoy))

        current = 0
        while routes:
            if current >= len(routes) or rng.random() < self.switch_rate:
                current = rng.randrange(len(routes))
            if next(routes[current], "finished") == "finished":
                del routes[current]
        return [
            f"t{number} = {line}" if number in self.named_lines else line
            for number, line in enumerate(self.lines)
        ]

    def boundaries(self, size: int, max_parts: int) -> list[tuple[int, int]]:
        cuts = self.rng.sample(range(1, size), self.rng.randint(1, min(size, max_parts)) - 1)
        return list(pairwise([0, *sorted(cuts), size]))

    def cut(self, flow: RangeFlow) -> Iterator[RangeFlow]:
        def shifted(slots: list[Slot], start: int) -> list[Slot]:
            return [(rank, index + start) for rank, index in slots]

        if self.shape == "long":
            parts = list(pairwise(range(flow.size + 1)))
        else:
            parts = self.boundaries(flow.size, 2 if self.shape == "wide" else 4)
        for start, stop in parts:
            yield RangeFlow(
                shifted(flow.sources, start), shifted(flow.destinations, start), stop - start
            )

    def resolve(self, slot: Slot, buffer: str, size: int) -> Range:
        rank, index = slot
        view = self.views[rank][buffer]
        return Range(rank, view.storage, view.offset + index, size)

    def inputs(self, flow: RangeFlow) -> list[Range]:
        ranges = [self.resolve(slot, INPUT, flow.size) for slot in flow.sources]
        for data in ranges:
            self.live[data.rank].append(data)
        return ranges

    # Routes are generators, which yield wherever another route may take a turn.

    def route(self, terms: list[Range], flow: RangeFlow) -> Iterator[None]:
        outputs = [self.resolve(slot, OUTPUT, flow.size) for slot in flow.destinations]
        start = self.rng.choice(outputs or terms).rank
        terms, parents = self.tree(terms, start)
        if len(terms) > 17 or (len(terms) > 2 and self.rng.random() < self.landing_rate / 2):
            yield from self.sum_on_one_rank(terms)
        else:
            for child in reversed(range(1, len(terms))):
                yield from self.detour(terms[child])
                self.combine(terms[parents[child]], terms[child])
                yield
        total = terms[0]

        outputs, parents = self.tree(outputs, total.rank)
        for number, output in enumerate(outputs):
            data = outputs[parents[number]] if number else total
            if number and self.rng.random() < self.detour_rate:
                data = self.duplicate(data, self.rng.choice(self.problem.participants))
            if data in self.live[data.rank]:
                yield from self.detour(data)
            self.deliver(data, output)
            yield
        self.release(total)

    def allgather_by_merging(self, inputs: list[Range]) -> Iterator[None]:
        """Neighbouring groups swap all that they have, so transfers span several blocks."""
        k = self.problem.factor
        for rank, data in enumerate(inputs):
            self.deliver(data, self.resolve((rank, rank * k), OUTPUT, k))
        groups = [[rank] for rank in range(self.problem.ranks)]
        while len(groups) > 1:
            at = self.rng.randrange(len(groups) - 1)
            left, right = groups[at : at + 2]
            for owners, receivers in ((left, right), (right, left)):
                for receiver in receivers:
                    source, output = (
                        self.resolve((rank, owners[0] * k), OUTPUT, len(owners) * k)
                        for rank in (self.rng.choice(owners), receiver)
                    )
                    self.deliver(source, output)
                    yield
            groups[at : at + 2] = [left + right]

    def tree(self, nodes: list[Range], start: int) -> tuple[list[Range], list[int]]:
        """Order the nodes from rank `start` on, and give each a parent that comes before it."""
        kind = self.rng.choice(self.trees)
        nodes = sorted(nodes, key=lambda node: (node.rank - start) % self.problem.ranks)
        if kind != "ring":
            fixed = self.rng.choice((0, 1, 1))
            nodes[fixed:] = self.rng.sample(nodes[fixed:], len(nodes[fixed:]))
        parent_by_kind: dict[str, Callable[[int], int]] = {
            "ring": lambda child: child - 1,
            "chain": lambda child: child - 1,
            "star": lambda child: 0,
            "binary": lambda child: (child - 1) // 2,
            "random": self.rng.randrange,
        }
        parent = parent_by_kind[kind]
        return nodes, [0] + [parent(child) for child in range(1, len(nodes))]

    def sum_on_one_rank(self, terms: list[Range]) -> Iterator[None]:
        """Land every term first, so that the reduces form a run that the loader may fuse."""
        total, *others = terms
        for term in others:
            if term.rank != total.rank:
                self.move(term, self.fresh_scratch(total.rank, '"terms"', term.size))
                yield
        for term in others:
            self.reduce(total, term)

    def detour(self, data: Range) -> Iterator[None]:
        while self.rng.random() < self.detour_rate:
            shift = self.rng.choice((-1, 1)) * self.rng.randint(1, max(1, data.size - 1))
            shifted = Range(data.rank, data.storage, data.index + shift, data.size)
            if data.size > 1 and self.rng.random() < 0.5 and self.is_writable(shifted):
                self.move(data, shifted)
            else:
                self.move(data, self.spare(self.rng.choice(self.problem.participants), data.size))
            yield

    def combine(self, total: Range, term: Range) -> None:
        if term.rank != total.rank and self.rng.random() < self.landing_rate:
            self.move(term, self.spare(total.rank, term.size))
        self.reduce(total, term)

    # Bookkeeping of which ranges may be written.

    def names(self, data: Range, *, remotely: bool = False) -> list[tuple[str, int]]:
        """The (buffer, index) spellings of a range."""
        if data.storage not in (INPUT, OUTPUT, "both"):
            return [(data.storage, data.index)] if data.index >= 0 else []
        # As a destination, an aliased input means the sender's block of the output.
        hides_input = remotely and self.problem.inplace and "Gather" in self.problem.name
        return [
            (buffer, data.index - view.offset)
            for buffer, view in self.views[data.rank].items()
            if view.storage == data.storage
            and view.offset <= data.index <= view.offset + view.size - data.size
            and not (hides_input and buffer == INPUT)
        ]

    def is_writable(self, place: Range, *, remotely: bool = False) -> bool:
        return (
            bool(self.names(place, remotely=remotely))
            and (place.storage != INPUT or self.input_is_writable)
            and not any(place.overlaps(output) for output in self.delivered[place.rank])
        )

    def fresh_scratch(self, rank: int, name: str, size: int) -> Range:
        return Range(rank, name, self.scratch_length[rank, name], size)

    def spare(self, rank: int, size: int) -> Range:
        """Somewhere free: in a caller's buffer, in used scratch, or at the end of scratch."""
        rng = self.rng
        name = rng.choice(SCRATCH_NAMES)
        for _ in range(4 if rng.random() < self.reuse_rate else 0):
            used_scratch = View(name, 0, self.scratch_length[rank, name] + 1)
            view = rng.choice((used_scratch, used_scratch, *self.views[rank].values()))
            index = view.offset + rng.randint(0, max(0, view.size - size))
            place = Range(rank, view.storage, index, size)
            is_free = not any(place.overlaps(data) for data in self.live[rank])
            if is_free and self.is_writable(place, remotely=True):
                return place
        place = self.fresh_scratch(rank, name, size)
        if rng.random() < 0.05:
            place.index += 1  # Leaves a hole.
        return place

    def release(self, data: Range) -> None:
        if data in self.live[data.rank]:
            self.live[data.rank].remove(data)

    def clear(self, place: Range, keeping: Range) -> None:
        """Move aside all live data in `place`, except `keeping`."""
        for data in [data for data in self.live[place.rank] if data.overlaps(place)]:
            if data is not keeping:
                refuge = self.fresh_scratch(place.rank, '"saved"', data.size)
                if refuge.overlaps(place):
                    refuge.index = place.end
                self.move(data, refuge)

    def move(self, data: Range, place: Range) -> None:
        self.clear(place, keeping=data)
        self.transfer("copy", data, place)
        self.release(data)
        data.rank, data.storage, data.index = place.rank, place.storage, place.index
        self.live[data.rank].append(data)

    def duplicate(self, data: Range, rank: int) -> Range:
        copy = data.part(0, data.size)
        self.move(copy, self.spare(rank, data.size))
        return copy

    def deliver(self, data: Range, output: Range) -> None:
        if not (data.overlaps(output) and data.index == output.index):
            self.clear(output, keeping=data)
            self.transfer("copy", data, output)
        self.release(data)
        self.delivered[output.rank].append(output)

    def reduce(self, total: Range, term: Range) -> None:
        is_shared = any(total.overlaps(data) for data in self.live[total.rank] if data is not total)
        if is_shared or not self.is_writable(total):
            self.move(total, self.spare(total.rank, total.size))
        self.transfer("reduce", term, total)
        self.release(term)

    # Spelling.

    def transfer(self, verb: str, source: Range, destination: Range) -> None:
        parts = [(0, source.size)]
        # Cutting up an overlapping copy would change its meaning.
        if self.rng.random() < self.split_rate and not source.overlaps(destination):
            parts = self.boundaries(source.size, 3)
            self.rng.shuffle(parts)
        for start, stop in parts:
            read, written = source.part(start, stop), destination.part(start, stop)
            reference = self.reference(read, within=source)
            if verb == "copy":
                head, arguments = reference, self.copy_arguments(read, written)
            else:
                head, arguments = self.reference(written, within=destination), [reference]
            ranks = sorted({source.rank, destination.rank})
            arguments += self.hints.draw(source.rank, destination.rank) + self.after(ranks)
            for rank in ranks:
                self.lines_on_rank[rank].append(len(self.lines))
            self.lines.append(f"{head}.{verb}({', '.join(arguments)})")
            key = (written.rank, written.storage)
            self.scratch_length[key] = max(self.scratch_length[key], written.end)

    def reference(self, data: Range, within: Range) -> str:
        count, remainder = divmod(within.size, data.size)
        number, misalignment = divmod(data.index - within.index, data.size)
        if count > 1 and not remainder and not misalignment and self.rng.random() < 0.3:
            return f"{self.reference(within, within)}.split({count})[{number}]"
        buffer, index = self.rng.choice(self.names(data))
        opening = f"chunk({data.rank}, {buffer}"
        if data.size == 1:
            return f"{opening}, {index})"
        if self.rng.random() < 0.05:
            return f"{opening}, {index}).group({opening}, {index + data.size - 1}))"
        return f"{opening}, {index}, {data.size})"

    def copy_arguments(self, source: Range, destination: Range) -> list[str]:
        rank, storage = destination.rank, destination.storage
        if self.rng.random() < 0.7:
            if (source.storage, source.index) == (storage, destination.index):
                return [str(rank)]
            is_scratch = storage not in (INPUT, OUTPUT, "both")
            if is_scratch and destination.index == self.scratch_length[rank, storage]:
                return [str(rank), storage]
        buffer, index = self.rng.choice(self.names(destination, remotely=source.rank != rank))
        return [str(rank), buffer, str(index)]

    def after(self, ranks: list[int]) -> list[str]:
        recent = sorted({line for rank in ranks for line in self.lines_on_rank[rank][-8:]})
        if not recent or self.rng.random() >= self.after_rate:
            return []
        chosen = self.rng.sample(recent, min(len(recent), self.rng.choice((1, 1, 2, 3))))
        self.named_lines.update(chosen)
        names = ", ".join(f"t{line}" for line in chosen)
        return [f"after={names}" if len(chosen) == 1 else f"after=[{names}]"]
