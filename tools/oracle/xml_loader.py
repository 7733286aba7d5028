"""What a runtime makes of MSCCL XML text before any kernel runs.

This is half of the test oracle, so it imports nothing from msl.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

SENDS = {"s", "rcs", "rrs", "rrcs"}
RECEIVES = {"r", "rcs", "rrs", "rrc", "rrcs"}
READS_SOURCE = {"s", "rrs", "rrc", "rrcs", "cpy", "re"}
WRITES_DESTINATION = {"r", "rcs", "rrc", "rrcs", "cpy", "re"}
STEP_TYPES = SENDS | RECEIVES | {"cpy", "re", "nop"}

MAX_COUNT = 71
MAX_OFFSET = 32767
MAX_CHANNELS = 32  # Some GPUs give rccl more, but a file cannot count on it.
MAX_PEERS_PER_CHANNEL = 32
MAX_ELEMENTS_PER_RANK = 4095
MAX_CHILDREN = 1024


class Runtime(NamedTuple):
    """What one runtime accepts, and its limits. The dicts are by protocol."""

    step_types: set[str]
    collectives: set[str]
    max_steps: int
    max_threadblocks: int
    max_depid: int
    piece_bytes: dict[str, int]
    max_fused_reduces: dict[str, int]


_EVERYWHERE = {"allreduce", "allgather", "alltoall", "broadcast", "reduce"}
_NCCL_PIECE_BYTES = {"Simple": 2097152, "LL": 32768, "LL128": 576000}
_NCCL_FUSED_REDUCES = {"Simple": 15, "LL": 17, "LL128": 17}
RUNTIMES = {
    "msccl": Runtime(
        step_types=STEP_TYPES,
        collectives=_EVERYWHERE | {"reduce_scatter", "custom"},
        max_steps=256,
        max_threadblocks=216,
        max_depid=127,
        piece_bytes=_NCCL_PIECE_BYTES,
        max_fused_reduces=_NCCL_FUSED_REDUCES,
    ),
    "azure": Runtime(
        step_types=STEP_TYPES,
        collectives=_EVERYWHERE | {"reducescatter", "send", "recv", "alltoallv"},
        max_steps=64,
        max_threadblocks=1024,
        max_depid=127,
        piece_bytes=_NCCL_PIECE_BYTES,
        max_fused_reduces=_NCCL_FUSED_REDUCES,
    ),
    "rccl": Runtime(
        step_types={"s", "r", "cpy", "re", "nop"},
        collectives=_EVERYWHERE
        | {"reducescatter", "gather", "scatter", "send", "recv", "alltoallv"},
        max_steps=64,
        max_threadblocks=64,
        max_depid=63,
        piece_bytes={"Simple": 2097152, "LL": 16384, "LL128": 50176},
        max_fused_reduces={"Simple": 64, "LL": 64, "LL128": 64},
    ),
}


class Unloadable(Exception):
    """The file is so broken that running it would mean nothing."""


def require(condition: object, detail: str) -> None:
    if not condition:
        raise Unloadable(detail)


_NAME = r"[\w.:-]+"
_TAG = re.compile(
    rf'[ \r\n]*(?:<!--[ \r\n].*?-->|</({_NAME})>|<({_NAME})((?: +{_NAME}="[^"]*")*) *(/?)>)',
    re.DOTALL,
)
_ATTRIBUTE = re.compile(rf'({_NAME})="([^"]*)"| (?= )')
_C_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))")


@dataclass
class XmlElement:
    """An XML element, with the attributes that the runtime's reader keeps."""

    tag: str
    attributes: dict[str, str]
    children: list["XmlElement"] = field(default_factory=list)

    def named(self, tag: str) -> list["XmlElement"]:
        return [child for child in self.children if child.tag == tag]

    def text(self, name: str) -> str:
        if name not in self.attributes:
            raise Unloadable(f"<{self.tag}> lacks {name}")
        return self.attributes[name]

    def integer(self, name: str, default: int | None = None) -> int:
        """Read as C's strtol does, where 010 is 8 and nonsense is 0."""
        if default is not None and name not in self.attributes:
            return default
        match = _C_INTEGER.match(self.text(name))
        if not match:
            return 0
        sign, hexadecimal, octal, decimal = match.groups()
        base = 16 if hexadecimal else 8 if octal else 10
        return int(sign + (hexadecimal or octal or decimal), base)


def scan(text: str) -> XmlElement:
    """Parse the subset of XML that the runtimes read; the result holds the top-level elements."""
    stack = [XmlElement("", {})]
    position, end = 0, len(text.rstrip(" \r\n"))
    while position < end:
        match = _TAG.match(text, position)
        if not match:
            raise Unloadable(f"the reader stops at {text[position : position + 40]!r}")
        position = match.end()
        closed, opened, attribute_text, childless = match.groups()
        if closed:
            require(stack.pop().tag == closed, f"</{closed}> closes another element")
        elif opened:
            require(stack[-1].tag != "step", "a step has a child")
            # A doubled space matches with an empty name, and so takes one of the 16 slots.
            kept = _ATTRIBUTE.findall(attribute_text)[:16]
            if len(attribute_text.encode()) > 255:
                require(all(len(value.encode()) <= 255 for _, value in kept), "overlong value")
            element = XmlElement(opened, dict(reversed(kept)))
            stack[-1].children.append(element)
            if not childless:
                stack.append(element)
    require(len(stack) == 1, f"<{stack[-1].tag}> is never closed")
    return stack[0]


class ChunkAddress(NamedTuple):
    """A chunk's position in a rank's buffer `i`, `o` or `s`."""

    buffer: str
    offset: int


@dataclass
class XmlOperation:
    """A step, or a run of fused `re` steps, with the waits of the nops before it."""

    where: str
    type: str
    sources: list[ChunkAddress]
    destination: ChunkAddress | None
    count: int
    waits: list[tuple[int, int]]
    publishes: bool
    counter: int = -1

    @property
    def operands(self) -> list[ChunkAddress]:
        return [*self.sources, self.destination] if self.destination else self.sources


@dataclass
class XmlThreadblock:
    """One `<tb>`. `send` and `recv` are its peers, or -1."""

    rank: int
    id: int
    send: int
    recv: int
    channel: int
    operations: list[XmlOperation] = field(default_factory=list)

    @property
    def outgoing(self) -> tuple[int, int, int]:
        return (self.rank, self.send, self.channel)

    @property
    def incoming(self) -> tuple[int, int, int]:
        return (self.recv, self.rank, self.channel)


class Algorithm:
    """A loaded file. `breaches` lists the broken limits that still leave it a meaning."""

    def __init__(self, text: str, target: str) -> None:
        self.target = target
        self.runtime = RUNTIMES[target]
        self.breaches: list[str] = []
        self.threadblocks: list[XmlThreadblock] = []

        document = scan(text)
        require(document.named("algo"), "no top-level <algo>")
        algo = document.named("algo")[0]
        self._limit(target == "msccl" or document.children[0] is algo, "<algo> is not first")
        self._read_header(algo)
        gpus = algo.named("gpu")
        ids = sorted(gpu.integer("id") for gpu in gpus)
        require(len(ids) == self.ranks and ids == list(range(self.ranks)), "gpu ids are wrong")
        for gpu in gpus:
            self._read_gpu(gpu)
        self._check_connections()

    def _limit(self, respected: object, detail: str) -> None:
        if not respected:
            self.breaches.append(detail)

    def _read_header(self, algo: XmlElement) -> None:
        self.protocol = algo.text("proto")
        self.channels = algo.integer("nchannels")
        self.chunks_per_loop = algo.integer("nchunksperloop")
        self.ranks = algo.integer("ngpus")
        spelling = algo.text("coll")
        self.collective = spelling.replace("_", "")
        require(self.protocol in self.runtime.piece_bytes, f"no protocol {self.protocol}")
        require(spelling in self.runtime.collectives, f"no call selects coll={spelling}")
        require(self.chunks_per_loop > 0, "nchunksperloop is not positive")
        require(0 < self.ranks <= MAX_CHILDREN, "ngpus is out of range")

        whole = self.chunks_per_loop
        if self.collective in ("allgather", "reducescatter", "alltoall"):
            require(whole % self.ranks == 0, "nchunksperloop is not a multiple of ngpus")
        self.input_chunks, self.output_chunks = {
            "allgather": (whole // self.ranks, whole),
            "reducescatter": (whole, whole // self.ranks),
            "gather": (whole, whole * self.ranks),
            "scatter": (whole * self.ranks, whole),
        }.get(self.collective, (whole, whole))

        if self.target == "msccl":
            self._read_msccl_selection(algo)
        else:
            self._read_azure_or_rccl_selection(algo)
        require(self.placements, "no placement selects the file")
        if self.largest_bytes is not None:
            selectable = self.largest_bytes // whole * whole >= max(self.smallest_bytes, 1)
            self._limit(selectable, "no size selects the file")

    def _read_msccl_selection(self, algo: XmlElement) -> None:
        name, is_alltoall = algo.text("name"), self.collective == "alltoall"
        self._limit(not (is_alltoall and name == "2D"), "built-in code runs instead of the file")
        in_place = algo.integer("inplace") and not is_alltoall
        self.placements = ["in place" if in_place else "out of place"]
        self.smallest_bytes = algo.integer("minBytes", 0)
        self.largest_bytes: int | None = algo.integer("maxBytes", 134217728) - 1
        self._limit(self.smallest_bytes >= 0, "minBytes is negative")
        threads = algo.integer("nthreads", 0)
        self._limit(threads % 32 == 0, "nthreads is not a multiple of 32")
        if self.protocol == "Simple":
            self._limit(threads & (threads - 1) == 0, "nthreads is not a power of two")
        self.max_waits = threads or 256

    def _read_azure_or_rccl_selection(self, algo: XmlElement) -> None:
        self.placements = []
        if algo.integer("inplace") and self.collective not in ("send", "recv"):
            self.placements.append("in place")
        if algo.integer("outofplace"):
            self.placements.append("out of place")
        self.smallest_bytes = algo.integer("minBytes")
        self.largest_bytes = algo.integer("maxBytes") or None
        self._limit(self.channels <= MAX_CHANNELS, f"nchannels is {self.channels}")
        self.max_waits = 256

    def _read_gpu(self, gpu: XmlElement) -> None:
        rank, blocks = gpu.integer("id"), gpu.named("tb")
        declared = {buffer: gpu.integer(f"{buffer}_chunks") for buffer in "ios"}
        actual = {"i": self.input_chunks, "o": self.output_chunks, "s": declared["s"]}
        require(declared["s"] >= 0, f"rank {rank}: s_chunks is negative")
        if self.target == "msccl":
            for buffer in "io":
                fits = declared[buffer] in (0, actual[buffer])
                self._limit(fits, f"rank {rank}: {buffer}_chunks disagrees with nchunksperloop")

        ids = sorted(block.integer("id") for block in blocks)
        require(ids == list(range(len(ids))), f"rank {rank}: threadblock ids are not dense")
        fits = 1 <= len(ids) <= self.runtime.max_threadblocks
        self._limit(fits, f"rank {rank} has {len(ids)} threadblocks")
        elements = 1 + self.ranks + sum(1 + len(block.named("step")) for block in blocks)
        self._limit(elements <= MAX_ELEMENTS_PER_RANK, f"rank {rank} has {elements} elements")

        for element in blocks:
            block_id, send, recv, channel = map(element.integer, ("id", "send", "recv", "chan"))
            block = XmlThreadblock(rank, block_id, send, recv, channel)
            where = f"rank {rank} tb {block.id}"
            for peer in (block.send, block.recv):
                require(-1 <= peer < self.ranks and peer != rank, f"{where}: peer {peer}")
            fits = 0 <= block.channel < min(self.channels, MAX_CHANNELS)
            self._limit(fits, f"{where}: chan is {block.channel}")
            steps = element.named("step")
            self._limit(len(steps) <= self.runtime.max_steps, f"{where} has {len(steps)} steps")
            self._read_steps(block, steps, declared)
            for operation in block.operations:
                self._check_operation(block, operation, actual)
            self.threadblocks.append(block)

    def _read_steps(
        self, block: XmlThreadblock, steps: list[XmlElement], declared: dict[str, int]
    ) -> None:
        waits: list[tuple[int, int]] = []
        open_run = None
        reduces_so_far = 0
        for position, step in enumerate(steps):
            where = f"rank {block.rank} tb {block.id} step {position}"
            kind = step.text("type")
            source = ChunkAddress(step.text("srcbuf"), step.integer("srcoff"))
            destination = ChunkAddress(step.text("dstbuf"), step.integer("dstoff"))
            count, depid, deps, hasdep = map(step.integer, ("cnt", "depid", "deps", "hasdep"))
            require(kind in STEP_TYPES, f"{where}: no type {kind}")
            require(source.buffer in declared and destination.buffer in declared, f"{where}: buf")
            self._limit(kind in self.runtime.step_types, f"{where}: no kernel runs {kind}")
            self._limit(0 <= step.integer("s") < self.runtime.max_steps, f"{where}: s")
            self._limit(depid <= self.runtime.max_depid, f"{where}: depid is {depid}")
            if depid >= 0:
                waits.append((depid, deps))
            if kind == "nop":
                continue

            require(count >= 0 and hasdep in (0, 1), f"{where}: bad cnt or hasdep")
            self._limit(count <= MAX_COUNT, f"{where}: cnt is {count}")
            sources = [source] if kind in READS_SOURCE else []
            written = destination if kind in WRITES_DESTINATION else None
            operation = XmlOperation(where, kind, sources, written, count, waits, bool(hasdep))
            for buffer, offset in operation.operands:
                fits = offset <= MAX_OFFSET and (kind == "rrc" or offset < declared[buffer])
                self._limit(fits, f"{where}: offset {offset} of {buffer} is refused")

            run = (destination, source.buffer) if kind == "re" else None
            if run and run == open_run and depid == -1:
                # Waits from nops inside the run stay pending, for the next operation.
                fused = block.operations[-1]
                fused.sources.append(source)
                fused.count, fused.publishes = count, bool(hasdep)
            else:
                require(depid >= 0 or not waits, f"{where} follows a nop but has no wait")
                block.operations.append(operation)
                waits = []
            reduces_so_far += kind == "re"
            open_run = None if hasdep or reduces_so_far == 16 else run

        counter = 0
        for operation in block.operations:
            counter += max(len(operation.waits), 1)
            if operation.type == "re" and operation.count:
                counter += len(operation.sources) - 1
            operation.counter = counter - 1

    def _check_operation(
        self, block: XmlThreadblock, operation: XmlOperation, sizes: dict[str, int]
    ) -> None:
        where = operation.where
        require(operation.type not in SENDS or block.send >= 0, f"{where}: no send peer")
        require(operation.type not in RECEIVES or block.recv >= 0, f"{where}: no recv peer")
        for buffer, offset in operation.operands if operation.count else []:
            inside = offset >= 0 and offset + operation.count <= sizes[buffer]
            require(inside, f"{where} runs outside {buffer}")
        fused = len(operation.sources)
        fits = fused <= self.runtime.max_fused_reduces[self.protocol]
        self._limit(fits, f"{where}: {fused} reduces are fused")
        self._limit(len(operation.waits) <= self.max_waits, f"{where}: more waits than threads")

    def _check_connections(self) -> None:
        senders = Counter(block.outgoing for block in self.threadblocks if block.send >= 0)
        receivers = Counter(block.incoming for block in self.threadblocks if block.recv >= 0)
        peers: dict[str, int] = defaultdict(int)
        for connection in senders | receivers:
            sender, receiver, channel = connection
            require(
                senders[connection] == receivers[connection] == 1,
                f"{sender} -> {receiver} on channel {channel} is declared by "
                f"{senders[connection]} sending and {receivers[connection]} receiving threadblocks",
            )
            peers[f"rank {sender} sends on channel {channel}"] += 1
            peers[f"rank {receiver} receives on channel {channel}"] += 1
        for use, count in peers.items():
            self._limit(count <= MAX_PEERS_PER_CHANNEL, f"{use} with {count} peers")
