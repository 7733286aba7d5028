"""The hardware that a plan runs on: memory, counters, threads and the proxy, in a random order.

Memory holds 4-byte words. Data is a positive integer, so that sums are exact. A packet's flag is
the negated number of its call, and a word that nothing has written is UNWRITTEN.
"""

import heapq
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, NamedTuple

WORD = 4
VECTOR = 16
UNWRITTEN = -(1 << 256)


@dataclass(frozen=True)
class Element:
    """Word `index` of a rank's input."""

    rank: int
    index: int


@dataclass(frozen=True)
class Zero:
    """Where a sum of packets starts. Adding it turns -0.0 into 0.0."""


@dataclass(frozen=True)
class Sum:
    """One addition, rounded to the data type."""

    left: "Tree"
    right: "Tree"


@dataclass(frozen=True)
class SwitchSum:
    """A sum made by the switch in an unknown order. Its terms are in the group's order."""

    terms: tuple["Tree", ...]


# None stands for a word that does not come from any input.
Tree = Element | Zero | Sum | SwitchSum | None


def evaluate(
    tree: Tree, inputs: Sequence[Any], zero: Any = 0, plus: Callable[[Any, Any], Any] = add
) -> Any:
    """The tree's value, where `inputs[rank][index]` is what that word of the input holds."""
    match tree:
        case Element(rank, index):
            return inputs[rank][index]
        case Zero():
            return zero
        case Sum(left, right):
            return plus(evaluate(left, inputs, zero, plus), evaluate(right, inputs, zero, plus))
        case SwitchSum(terms):
            return reduce(plus, [evaluate(term, inputs, zero, plus) for term in terms])
    raise ValueError("The word does not come from the inputs.")


class Traced(int):
    """A word that remembers the additions that made it."""

    tree: Tree

    def __new__(cls, value: int, tree: Tree) -> "Traced":
        word = super().__new__(cls, value)
        word.tree = tree
        return word

    def __add__(self, other: int) -> "Traced":
        return Traced(int(self) + int(other), Sum(self.tree, tree_of(other)))


def tree_of(word: int) -> Tree:
    return word.tree if isinstance(word, Traced) else None


# An agent yields None where others may overtake it, or the list in which it sleeps until woken.
Sleepers = list["Agent"]
Steps = Iterator[Sleepers | None]


class Agent(NamedTuple):
    """A thread, a connection's proxy or a rank's caller."""

    steps: Steps
    slowness: float


class Scheduler:
    """Runs agents in virtual time. The seed decides who is slow, and by orders of magnitude."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._now = 0
        self._ready: list[tuple[int, float, Agent]] = []
        # A step's delay has a heavy tail, so that an agent can stall at any one point.
        self._tail = -self.rng.choice((0.2, 1.0, 1.0, 3.0))
        self._starved_share = {
            level: self.rng.choice((0.0, 0.0, 0.15, 0.5))
            for level in ("rank", "block", "thread", "caller")
        }
        self._starved_share["proxy"] = self.rng.choice((0.0, 0.5, 1.0))

    def slowness(self, level: str) -> float:
        """A factor for one rank, block, thread, caller or proxy."""
        if self.rng.random() < self._starved_share[level]:
            return 10 ** self.rng.uniform(2, 7)
        return 1.0

    def start(self, steps: Steps, slowness: float) -> None:
        heapq.heappush(self._ready, self._turn(Agent(steps, 16 * slowness)))

    def wake(self, sleepers: Sleepers) -> None:
        for agent in sleepers:
            heapq.heappush(self._ready, self._turn(agent))
        sleepers.clear()

    def _turn(self, agent: Agent) -> tuple[int, float, Agent]:
        chance = 1.0 - self.rng.random()
        return self._now + int(agent.slowness * chance**self._tail), chance, agent

    def run(self) -> None:
        """Returns once every agent has ended or is asleep."""
        ready = self._ready
        while ready:
            self._now, _, agent = heapq.heappop(ready)
            for sleepers in agent.steps:
                if sleepers is not None:
                    sleepers.append(agent)
                    break
                turn = self._turn(agent)
                if ready and ready[0] < turn:
                    heapq.heappush(ready, turn)
                    break
                self._now = turn[0]


class Allocation:
    """One allocation of device memory. It stores only the words that were written."""

    def __init__(self, name: str, size: int, scheduler: Scheduler) -> None:
        self.name = name
        self.size = size
        self.words: dict[int, int] = {}
        self.spinning: dict[int, Sleepers] = {}
        self._scheduler = scheduler

    def load(self, start: int, count: int) -> list[int]:
        get = self.words.get
        return [get(index, UNWRITTEN) for index in range(start, start + count)]

    def store(self, start: int, words: Sequence[int]) -> None:
        self.words.update(enumerate(words, start))
        if self.spinning:
            for index in range(start, start + len(words)):
                if index in self.spinning:
                    self._scheduler.wake(self.spinning.pop(index))


class Counter:
    """An integer that threads spin on."""

    def __init__(self, scheduler: Scheduler, value: int = 0) -> None:
        self.value = value
        self.sleepers: Sleepers = []
        self._scheduler = scheduler

    def add(self, amount: int) -> None:
        self.value += amount
        self._scheduler.wake(self.sleepers)

    def reach(self, value: int) -> Steps:
        while self.value < value:
            yield self.sleepers


@dataclass
class Signals:
    """One direction of a channel."""

    arrived: Counter
    awaited: int = 0


@dataclass
class Syncer:
    """A barrier among blocks. Successive uses take three counters in turn."""

    counters: list[Counter]
    current: int = 0


class Operand(NamedTuple):
    """Where a transfer's elements start, in words, and whether they are packets."""

    allocation: Allocation
    start: int
    is_packets: bool = False


class Proxy:
    """Serves one connection's requests in order, at its own pace."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._requests: deque[Request] = deque()
        self._idle: Sleepers = []
        self._queued = 0
        self.served = Counter(scheduler)
        scheduler.start(self._serve(), scheduler.slowness("proxy"))

    def queue(self, request: "Request") -> int:
        """Returns the value that `served` has once the request is complete."""
        self._requests.append(request)
        self._queued += 1
        self._scheduler.wake(self._idle)
        return self._queued

    def _serve(self) -> Steps:
        while True:
            while not self._requests:
                yield self._idle
            request = self._requests.popleft()
            if request.copy:
                yield from self._copy(*request.copy)
            if request.signals:
                yield None
                request.signals.arrived.add(1)
            self.served.add(1)

    def _copy(self, source: Operand, destination: Operand, words: int) -> Steps:
        width = VECTOR // WORD
        offsets = list(range(0, words, width))
        self._scheduler.rng.shuffle(offsets)
        for offset in offsets:
            yield None
            data = source.allocation.load(source.start + offset, min(width, words - offset))
            yield None
            destination.allocation.store(destination.start + offset, data)


class Request(NamedTuple):
    """What a thread asks of a port: to copy so many words, to signal, and to wait for both."""

    proxy: Proxy
    copy: tuple[Operand, Operand, int] | None = None
    signals: Signals | None = None
    flushes: bool = False


@dataclass
class Block:
    """A running threadblock."""

    scheduler: Scheduler
    threads: int
    flag: int
    zero: int
    # Whether plain stores stay hidden from other blocks until something releases them.
    holds_stores: bool
    held: dict[tuple[Allocation, int], int] = field(default_factory=dict)
    at_nop: Sleepers = field(default_factory=list)

    def load(self, allocation: Allocation, start: int, count: int) -> list[int]:
        words = allocation.load(start, count)
        if self.held:
            return [self.held.get((allocation, at), word) for at, word in enumerate(words, start)]
        return words

    def store(self, allocation: Allocation, start: int, words: list[int]) -> None:
        if self.holds_stores:
            self.held.update(((allocation, at), word) for at, word in enumerate(words, start))
        else:
            allocation.store(start, words)

    def release(self) -> None:
        for (allocation, index), word in self.held.items():
            allocation.store(index, [word])
        self.held.clear()


@dataclass
class Step:
    """Part of an operation, with its addresses worked out. Each thread runs it by itself."""

    place: str

    def has_work(self, thread: int) -> bool:
        return True

    def run(self, block: Block, thread: int) -> Steps:
        raise NotImplementedError


class Nop(Step):
    """A barrier among the block's threads."""

    def run(self, block: Block, thread: int) -> Steps:
        if len(block.at_nop) + 1 < block.threads:
            yield block.at_nop
        else:
            block.scheduler.wake(block.at_nop)


@dataclass
class Barrier(Step):
    """Thread 0's part in a barrier among blocks."""

    syncer: Syncer
    blocks: int

    def has_work(self, thread: int) -> bool:
        return thread == 0

    def run(self, block: Block, thread: int) -> Steps:
        yield None
        block.release()
        counters = self.syncer.counters
        turn = (self.syncer.current + 1) % len(counters)
        counters[(turn + 1) % len(counters)].value = 0
        counters[turn].add(1)
        yield None
        while counters[turn].value != self.blocks:
            yield counters[turn].sleepers
        self.syncer.current = turn


@dataclass
class Increment(Step):
    """Thread j adds one to counter j: a memory channel's signal, or a semaphore's release."""

    counters: list[Counter]
    releases: bool

    def has_work(self, thread: int) -> bool:
        return thread < len(self.counters)

    def run(self, block: Block, thread: int) -> Steps:
        yield None
        if self.releases:
            block.release()
        self.counters[thread].add(1)


@dataclass
class Wait(Step):
    """Thread j waits for the next signal on channel j."""

    channels: list[Signals]

    def has_work(self, thread: int) -> bool:
        return thread < len(self.channels)

    def run(self, block: Block, thread: int) -> Steps:
        yield None
        signals = self.channels[thread]
        signals.awaited += 1
        yield from signals.arrived.reach(signals.awaited)


@dataclass
class Acquire(Step):
    """Thread j takes one from semaphore j, and waits if that leaves it in debt."""

    semaphores: list[Counter]

    def has_work(self, thread: int) -> bool:
        return thread < len(self.semaphores)

    def run(self, block: Block, thread: int) -> Steps:
        yield None
        semaphore = self.semaphores[thread]
        before = semaphore.value
        semaphore.value -= 1
        if before <= 0:
            yield from semaphore.reach(before)


@dataclass
class Requests(Step):
    """Thread j queues request j."""

    requests: list[Request]

    def has_work(self, thread: int) -> bool:
        return thread < len(self.requests)

    def run(self, block: Block, thread: int) -> Steps:
        yield None
        block.release()
        request = self.requests[thread]
        ticket = request.proxy.queue(request)
        if request.flushes:
            yield from request.proxy.served.reach(ticket)


@dataclass
class Transfer(Step):
    """Sums the sources in order and stores to every destination, `width` words at a time."""

    sources: list[Operand]
    destinations: list[Operand]
    elements: int
    width: int
    starts_from_zero: bool = False
    is_switch_sum: bool = False

    def has_work(self, thread: int) -> bool:
        return thread < self.elements

    def run(self, block: Block, thread: int) -> Steps:
        width = self.width
        for element in range(thread, self.elements, block.threads):
            offset = element * width
            terms = [[block.zero] * width] if self.starts_from_zero else []
            for allocation, start, is_packets in self.sources:
                yield None
                if is_packets:
                    first = start + 2 * offset
                    while (late := _late_flag(allocation, first, width, block.flag)) is not None:
                        yield allocation.spinning.setdefault(late, [])
                    terms.append(allocation.load(first, 2 * width)[::2])
                else:
                    terms.append(block.load(allocation, start + offset, width))
            total = terms[0] if len(terms) == 1 else self._sum(terms)
            for allocation, start, is_packets in self.destinations:
                yield None
                if is_packets:
                    block.release()
                    packet = [word for data in total for word in (data, block.flag)]
                    allocation.store(start + 2 * offset, packet)
                else:
                    block.store(allocation, start + offset, total)

    def _sum(self, terms: list[list[int]]) -> list[int]:
        columns = zip(*terms, strict=True)
        if self.is_switch_sum and isinstance(terms[0][0], Traced):
            return [
                Traced(sum(map(int, column)), SwitchSum(tuple(map(tree_of, column))))
                for column in columns
            ]
        return [reduce(add, column) for column in columns]


def _late_flag(allocation: Allocation, start: int, width: int, flag: int) -> int | None:
    """Where the packet lacks its flag. Plain data might equal the flag, so here it always does."""
    for index in range(start + 1, start + 2 * width, 2):
        word = allocation.words.get(index, UNWRITTEN)
        if word != flag and word < 0:
            return index
    return None
