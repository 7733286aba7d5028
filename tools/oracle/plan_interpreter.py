"""A naive interpreter of MSCCL++ plans: the oracle for the compiler and the verifier.

It imports nothing from msl, so that a misreading of the executor there is not repeated here.
A run makes a list of calls on one executor, in one random order of all threads, ranks and proxies.
Each rank's caller fills its buffers, launches the kernel, waits for it and reads the output.

The kinds of outcome:

- ok
- refused: the loader or set-up throws, or dies, for this plan, size or machine
- crash: an access out of bounds or misaligned, or a limit that the loader does not check
- hang: some kernel never ends
- wrong: a wrong output, a store outside the output or between calls, or unbalanced counters

A race shows only as the harm that it does in some order, so try several seeds and sizes.
Inputs are random 64-bit integers, added without rounding. Loads are never reordered, so a relaxed
wait acts as a plain one; `Machine.weak_stores` tells a relaxed signal from a plain one.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tools.oracle.plan_device import (
    UNWRITTEN,
    VECTOR,
    WORD,
    Allocation,
    Block,
    Counter,
    Element,
    Scheduler,
    Step,
    Steps,
    Sum,
    SwitchSum,
    Syncer,
    Traced,
    Tree,
    Zero,
    evaluate,
    tree_of,
)
from tools.oracle.plan_kernel import Context, Launch, Pointer
from tools.oracle.plan_loader import BARRIERS, Fault, Json, Plan, Release, Threadblock, divide_up

__all__ = [
    "Call",
    "Element",
    "Machine",
    "Outcome",
    "Sum",
    "SwitchSum",
    "Tree",
    "Zero",
    "evaluate",
    "first_fault",
    "run",
    "scale_down",
    "small_sizes",
    "wrapping_size",
]

SHARED_SCRATCH_BYTES = 128 << 20
MAX_PROXY_REGIONS = 512
MAX_PORT_CHANNELS = 1024


@dataclass(frozen=True)
class Call:
    """One call of the executor, made by every rank."""

    plan: Json
    # In bytes: an allgather's output, or any other collective's input.
    size: int
    # None follows the plan's flag.
    in_place: bool | None = None
    # Whether the buffers lie in fresh allocations, which the following calls go on using.
    new_buffers: bool = False
    # For each rank, how many bytes into their allocations its buffers start.
    offsets: Sequence[int] = ()
    # For each rank, how many bytes larger than the other ranks' its allocations are.
    padding: Sequence[int] = ()
    packet_bytes: Literal[8, 16] = 16
    # Whether the data is integers, which the switch sums 4 bytes at a time.
    integers: bool = False
    root: int = 0
    # Maps (rank, output chunk) to the (rank, input chunk) terms of its sum. Without it, the
    # result of a collective that MSCCL++ does not know goes unchecked.
    expected: Mapping[tuple[int, int], Sequence[tuple[int, int]]] | None = None
    # The number of the earlier call, from 0, whose flag this one reuses, as a CUDA graph does.
    replays: int | None = None


@dataclass(frozen=True)
class Machine:
    """The GPUs and the release of MSCCL++ that the calls run on."""

    release: Release = "0.10"
    # The node of each rank. If empty, all share one.
    nodes: Sequence[int] = ()
    # The minimum number of threads that stand for a block's.
    threads: int = 4
    multiprocessors: int = 132
    # Whether a relaxed signal may overtake the stores before it.
    weak_stores: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a run ended. `trees[call][rank][word]` says how each word of output was summed."""

    kind: Literal["ok", "refused", "crash", "hang", "wrong"]
    detail: str = ""
    seed: int = 0
    trees: list[list[list[Tree]]] = field(default_factory=list, repr=False)


def run(
    calls: Sequence[Call], machine: Machine | None = None, *, seed: int = 0, trees: bool = False
) -> Outcome:
    """Makes the calls in the order of threads that the seed picks."""
    return _run(calls, machine or Machine(), seed, trees, {})


def first_fault(
    calls: Sequence[Call], machine: Machine | None = None, *, seeds: Iterable[int] = range(8)
) -> Outcome:
    """The outcome of the first seed that does not end ok, if there is one."""
    loaded: dict[int, Plan] = {}
    for seed in seeds:
        outcome = _run(calls, machine or Machine(), seed, False, loaded)
        if outcome.kind != "ok":
            return outcome
    return Outcome("ok")


def _run(
    calls: Sequence[Call], machine: Machine, seed: int, trees: bool, loaded: dict[int, Plan]
) -> Outcome:
    try:
        for call in calls:
            if id(call.plan) not in loaded:
                loaded[id(call.plan)] = Plan(call.plan, machine.release)
        job = Job([(call, loaded[id(call.plan)]) for call in calls], machine, seed, trees)
        job.run()
    except Fault as fault:
        return Outcome(fault.kind, str(fault), seed)
    return Outcome("ok", seed=seed, trees=[each.trees for each in job.collectives] if trees else [])


def small_sizes(plan: Json) -> list[int]:
    """The plan's smallest size, one that its slices cut unevenly, and one that they cut evenly.

    A size is left out if the plan does not admit it. A plan that does not load gets one size, at
    which a run says why.
    """
    try:
        loaded = Plan(plan)
    except Fault:
        return [VECTOR]
    multiple = loaded.alignment * loaded.message_chunks
    slices = {operation.slices for operation in loaded.operations()}
    smallest = max(1, divide_up(loaded.min_size, multiple))
    even = divide_up(max(smallest, 2), math.lcm(*slices)) * math.lcm(*slices)
    # An odd count also keeps spans that are a chunk apart on different threads.
    uneven = max(smallest, 2, *slices) + 1
    while math.gcd(uneven, math.lcm(2, *slices)) > 1:
        uneven += 1
    sizes = sorted({units * multiple for units in (smallest, uneven, even)})
    return [size for size in sizes if size <= loaded.max_size] or [multiple]


def scale_down(plan: Json, unit_bytes: int = 48) -> Json:
    """A copy of a plan that loads, whose passes and shares of the shared scratch are tiny.

    Pipelines get units of `unit_bytes`. A share keeps the number of units that it holds, and
    whether they fill it; without pipelines it becomes one unit. The size range shrinks likewise.
    """
    loaded = Plan(plan)
    share = loaded.share_bytes(0) if loaded.reuses_resources else 0
    unit = math.gcd(*(operation.unit_bytes for operation in loaded.operations())) or share
    widest = max((operation.slices for operation in loaded.operations()), default=1)
    small_unit = max(divide_up(unit_bytes, loaded.alignment), widest, 2) * loaded.alignment
    if unit <= small_unit:
        return plan

    def shrunk(size: int) -> int:
        units, remainder = divmod(size, unit)
        return units * small_unit + min(remainder, loaded.alignment)

    scaled = copy.deepcopy(dict(plan))
    scaled["name"] = f"{loaded.name} scaled to {small_unit}"
    chunks = loaded.message_chunks
    scaled["min_message_size"] = min(loaded.min_size, small_unit * chunks)
    max_chunk = loaded.max_size // (chunks * loaded.alignment) * loaded.alignment
    scaled["max_message_size"] = max(shrunk(max_chunk) * chunks, scaled["min_message_size"])
    for rank, gpu in enumerate(scaled["gpus"]):
        if loaded.reuses_resources and gpu["scratch_chunks"]:
            # The executor's scratch has a fixed size, so more chunks make smaller shares.
            small_share = shrunk(loaded.share_bytes(rank))
            gpu["scratch_chunks"] = divide_up(loaded.divided_bytes, small_share)
        for block in gpu["threadblocks"]:
            for operation in block["ops"]:
                if operation["name"] == "pipeline":
                    passes = operation["iter_context"]
                    operation["iter_context"] = {**passes, "unit_size": shrunk(passes["unit_size"])}
    return scaled


def wrapping_size(plan: Json) -> int:
    """For a plan from `scale_down`: a size with several passes, the last one short, that wraps.

    If the plan admits no such size, its largest.
    """
    loaded = Plan(plan)
    share = loaded.share_bytes(0) if loaded.reuses_resources else 0
    unit = max((operation.unit_bytes for operation in loaded.operations()), default=0)
    multiple = loaded.alignment * loaded.message_chunks
    units = divide_up(share + 2 * unit, loaded.alignment) + 1
    units = max(units, divide_up(loaded.min_size, multiple))
    return min(units, loaded.max_size // multiple) * multiple


class Collective:
    """One call as its callers see it: where the buffers lie, what they hold and should hold."""

    def __init__(self, number: int, call: Call, plan: Plan, flag: int) -> None:
        self.number = number
        self.call = call
        self.plan = plan
        self.flag = flag
        self.ranks = len(plan.gpus)
        self.in_place = plan.in_place if call.in_place is None else call.in_place
        self.input_bytes = self.output_bytes = call.size
        if plan.collective == "allgather":
            self.input_bytes //= self.ranks
        elif plan.collective == "reducescatter":
            self.output_bytes //= self.ranks
        elif plan.collective not in ("allreduce", "alltoall", "broadcast"):
            self.output_bytes = call.size * plan.gpus[0].output_chunks // plan.gpus[0].input_chunks
        self.chunk_bytes = [
            plan.chunk_bytes(rank, self.input_bytes, self.output_bytes)
            for rank in range(self.ranks)
        ]
        self.buffers: list[tuple[Pointer, Pointer]] = []
        self.inputs: list[list[int]] = []
        self.programs: list[list[tuple[Threadblock, list[Step]]]] = []
        self.trees: list[list[Tree]] = [[] for _ in range(self.ranks)]

    def allocation_sizes(self, rank: int) -> dict[str, int]:
        spare = max(self.call.offsets, default=0)
        if self.call.padding:
            spare += self.call.padding[rank]
        if self.in_place:
            return {"buffer": max(self.input_bytes, self.output_bytes) + spare}
        return {"input": self.input_bytes + spare, "output": self.output_bytes + spare}

    def place_buffers(self, rank: int, allocations: list[Allocation]) -> None:
        offset = self.call.offsets[rank] if self.call.offsets else 0
        source, result = Pointer(allocations[0], offset), Pointer(allocations[-1], offset)
        if self.in_place and self.plan.collective == "allgather":
            source = source.plus(rank * self.input_bytes)
        elif self.in_place and self.plan.collective == "reducescatter":
            result = result.plus(rank * self.output_bytes)
        self.buffers.append((source, result))

    def draw_inputs(self, scheduler: Scheduler, trees: bool) -> None:
        for rank in range(self.ranks):
            words = [scheduler.rng.getrandbits(64) + 1 for _ in range(self.input_bytes // WORD)]
            if trees:
                words = [Traced(word, Element(rank, index)) for index, word in enumerate(words)]
            self.inputs.append(words)

    def fill(self, rank: int) -> None:
        source, result = self.buffers[rank]
        _require_untouched([source.allocation, result.allocation], f"before call {self.number}")
        source.allocation.store(source.byte // WORD, self.inputs[rank])

    def read(self, rank: int) -> None:
        """Checks the rank's buffers, and leaves their allocations empty."""
        source, result = self.buffers[rank]
        output = _take(result, self.output_bytes)
        remaining_input = _take(source, self.input_bytes)
        self.trees[rank] = [tree_of(word) for word in output]
        place = f"call {self.number}, rank {rank}"
        wanted = self._wanted(rank)
        for index, word in wanted.items():
            if output[index] != word:
                chunk, offset = divmod(index * WORD, self.chunk_bytes[rank])
                state = "holds unwritten memory" if output[index] < 0 else "is wrong"
                raise Fault("wrong", f"{place}: byte {offset} of output chunk {chunk} {state}")
        is_checked = bool(wanted) or self.call.expected is not None
        if is_checked and not self.in_place and remaining_input != self.inputs[rank]:
            raise Fault("wrong", f"{place}: the input was overwritten")
        _require_untouched([source.allocation, result.allocation], "outside the buffers")

    def _wanted(self, rank: int) -> dict[int, int]:
        inputs = self.inputs
        if self.call.expected is not None:
            width = self.chunk_bytes[rank] // WORD
            return {
                chunk * width + word: sum(inputs[peer][at * width + word] for peer, at in terms)
                for (owner, chunk), terms in self.call.expected.items()
                if owner == rank
                for word in range(width)
            }
        part = len(inputs[rank]) // self.ranks
        parts = [words[rank * part : (rank + 1) * part] for words in inputs]
        wanted: Iterable[int] = ()
        match self.plan.collective:
            case "allreduce":
                wanted = map(sum, zip(*inputs, strict=True))
            case "reducescatter":
                wanted = map(sum, zip(*parts, strict=True))
            case "allgather":
                wanted = (word for words in inputs for word in words)
            case "alltoall":
                wanted = (word for words in parts for word in words)
            case "broadcast":
                wanted = inputs[self.call.root]
        return dict(enumerate(wanted))


def _take(buffer: Pointer, size: int) -> list[int]:
    start, words = buffer.byte // WORD, buffer.allocation.words
    return [words.pop(index, UNWRITTEN) for index in range(start, start + size // WORD)]


def _require_untouched(allocations: Iterable[Allocation], when: str) -> None:
    for allocation in allocations:
        if allocation.words:
            byte = min(allocation.words) * WORD
            raise Fault("wrong", f"byte {byte} of {allocation.name} was written {when}")


class Job:
    """Every rank's executor and caller, for one list of calls and one seed."""

    def __init__(
        self, calls: list[tuple[Call, Plan]], machine: Machine, seed: int, trees: bool
    ) -> None:
        self.machine = machine
        self.scheduler = Scheduler(seed)
        self.zero = Traced(0, Zero()) if trees else 0
        self.collectives: list[Collective] = []
        flags = itertools.count(1)
        for number, (call, plan) in enumerate(calls):
            flag = next(flags) if call.replays is None else self.collectives[call.replays].flag
            self.collectives.append(Collective(number, call, plan, flag))
        rank_counts = {collective.ranks for collective in self.collectives}
        if len(rank_counts) != 1:
            raise ValueError("A run needs at least one call, and plans for one number of ranks.")
        self.ranks = range(rank_counts.pop())
        self.contexts: dict[object, Context] = {}
        self.shared_scratch = [
            Allocation(f"rank {rank}'s shared scratch", SHARED_SCRATCH_BYTES, self.scheduler)
            for rank in self.ranks
        ]
        self.syncers = [
            [Syncer([Counter(self.scheduler) for _ in range(3)]) for _ in range(BARRIERS)]
            for _ in self.ranks
        ]
        # The step that each running thread has reached, by call, block and thread.
        self.running: dict[tuple[int, str, int], Step] = {}
        self.allocations = self._allocate_buffers()
        for collective in self.collectives:
            collective.draw_inputs(self.scheduler, trees)
            self._prepare_launches(collective)

    def run(self) -> None:
        for rank in self.ranks:
            slowness = self.scheduler.slowness("rank")
            caller = self._caller(rank, slowness)
            self.scheduler.start(caller, slowness * self.scheduler.slowness("caller"))
        self.scheduler.run()
        if self.running:
            stuck = sorted(
                {f"call {call}, {step.place}" for (call, _, _), step in self.running.items()}
            )
            raise Fault("hang", f"{len(stuck)} operations never end: {'; '.join(stuck[:8])}")
        _require_untouched(self.allocations, "after its last call")
        for context in self.contexts.values():
            _require_balance(context)

    # Set-up

    def _allocate_buffers(self) -> list[Allocation]:
        allocations: dict[str, Allocation] = {}
        generation = 0
        for collective in self.collectives:
            if collective.call.new_buffers:
                generation = collective.number
            for rank in self.ranks:
                used = []
                for role, size in collective.allocation_sizes(rank).items():
                    name = f"rank {rank}'s {role} from call {generation}"
                    allocation = allocations.setdefault(name, Allocation(name, 0, self.scheduler))
                    allocation.size = max(allocation.size, size)
                    used.append(allocation)
                collective.place_buffers(rank, used)
        return list(allocations.values())

    def _context(self, collective: Collective) -> Context:
        plan = collective.plan
        buffers = [(source.allocation, result.allocation) for source, result in collective.buffers]
        key = plan.name if plan.reuses_resources else (plan.name, *buffers)
        if key not in self.contexts:
            self._connect(plan)
            allocations: list[Sequence[Allocation]] = []
            for rank, (source, result) in enumerate(buffers):
                scratch = self.shared_scratch[rank]
                if not plan.reuses_resources:
                    size = plan.scratch_bytes(rank, source.size)
                    scratch = Allocation(f"rank {rank}'s scratch", size, self.scheduler)
                allocations.append((source, result, scratch))
            self.contexts[key] = Context(plan, allocations, self.scheduler)
            self._check_proxy_limits()
        return self.contexts[key]

    def _connect(self, plan: Plan) -> None:
        nodes = self.machine.nodes or [0 for _ in self.ranks]
        for rank, gpu in enumerate(plan.gpus):
            mapped = gpu.peers("memory").union(*(group.ranks for group in gpu.groups))
            for peer in sorted(mapped | gpu.peers("port")):
                if peer not in self.ranks:
                    raise Fault("refused", f"rank {rank} names rank {peer}, which does not exist")
                if peer in mapped and nodes[peer] != nodes[rank]:
                    raise Fault("refused", f"rank {rank} maps memory of rank {peer}, across nodes")
            for group in gpu.groups:
                if rank not in group.ranks:
                    raise Fault("refused", f"rank {rank} lists a switch group that it is not in")
                for peer in group.ranks:
                    ours = [each.ranks for each in gpu.groups if peer in each.ranks]
                    theirs = [each.ranks for each in plan.gpus[peer].groups if rank in each.ranks]
                    if ours != theirs:
                        raise Fault("hang", f"ranks {rank} and {peer} list different switch groups")
            if not 0 < len(gpu.threadblocks) <= self.machine.multiprocessors:
                raise Fault("crash", f"rank {rank} launches {len(gpu.threadblocks)} blocks")

    def _check_proxy_limits(self) -> None:
        for rank in self.ranks:
            regions = channels = 0
            for context in self.contexts.values():
                gpu = context.plan.gpus[rank]
                regions += 3 + sum(access.count("port") for _, access in gpu.remote_buffers)
                channels += len(gpu.channels["port"])
            if channels > MAX_PORT_CHANNELS or (channels and regions > MAX_PROXY_REGIONS):
                raise Fault(
                    "crash", f"rank {rank}'s proxy has {regions} regions and {channels} channels"
                )

    def _prepare_launches(self, collective: Collective) -> None:
        # A context is found by name, so it may hold an earlier call's plan.
        context = self._context(collective)
        for rank in self.ranks:
            launch = Launch(
                rank,
                context,
                next(iter(self.contexts.values())),
                self.syncers[rank],
                collective.buffers[rank],
                collective.chunk_bytes[rank],
                flag=collective.flag,
                packet_bytes=collective.call.packet_bytes,
                integers=collective.call.integers,
            )
            blocks = context.plan.gpus[rank].threadblocks
            collective.programs.append([(block, list(launch.steps(block))) for block in blocks])

    # Execution

    def _caller(self, rank: int, slowness: float) -> Steps:
        for collective in self.collectives:
            collective.fill(rank)
            yield None
            ended = Counter(self.scheduler)
            threads = 0
            for source, steps in collective.programs[rank]:
                block = Block(
                    self.scheduler,
                    self._thread_count(source, collective.plan),
                    flag=-collective.flag,
                    zero=self.zero,
                    holds_stores=self.machine.weak_stores and self.scheduler.rng.random() < 0.5,
                )
                block_slowness = slowness * self.scheduler.slowness("block")
                threads += block.threads
                for thread in range(block.threads):
                    self.scheduler.start(
                        self._thread(
                            (collective.number, source.place, thread), block, steps, ended
                        ),
                        block_slowness * self.scheduler.slowness("thread"),
                    )
            yield from ended.reach(threads)
            collective.read(rank)
            yield None

    def _thread_count(self, block: Threadblock, plan: Plan) -> int:
        """Enough for every entry of an operation, and a divisor of the real count.

        What one real thread does is then done by one thread here, so no race is invented.
        """
        count = self.machine.threads
        for operation in block.flattened():
            count = max(count, len(operation.channel_ids), len(operation.semaphore_ids))
            if operation.channel_type == "port":
                count = max(count, len(operation.destinations))
        count = min(count, plan.threads)
        while plan.threads % count:
            count += 1
        return count

    def _thread(
        self, key: tuple[int, str, int], block: Block, steps: list[Step], ended: Counter
    ) -> Steps:
        thread = key[-1]
        for step in steps:
            if step.has_work(thread):
                self.running[key] = step
                yield from step.run(block, thread)
        self.running.pop(key, None)
        if block.held:
            yield None
            block.release()
        ended.add(1)


def _require_balance(context: Context) -> None:
    for (kind, sender, receiver, ordinal), signals in context.signals.items():
        if signals.arrived.value != signals.awaited:
            raise Fault(
                "wrong",
                f"{kind} channel {ordinal} from rank {sender} to rank {receiver} is unbalanced: "
                f"{signals.arrived.value} signals and {signals.awaited} waits",
            )
    for rank, gpu in enumerate(context.plan.gpus):
        for number, semaphore in enumerate(context.semaphores[rank]):
            if semaphore.value != gpu.semaphores[number]:
                raise Fault(
                    "wrong",
                    f"semaphore {number} of rank {rank} is unbalanced: "
                    f"it starts at {gpu.semaphores[number]} and ends at {semaphore.value}",
                )
