"""Builds a Schedule from a stream of tags, as the runtimes' loaders do."""

import re
from array import array
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from msl.backends.msccl.xml.plain_steps import PLAIN_STEPS, WORD_CODES, PlainRun, read_plain_steps
from msl.backends.msccl.xml.writer import BUFFER_LETTERS
from msl.diagnostics import Diagnostic, Site, file_error, printable
from msl.ir.columns import Ints, expand, filled, ints, offsets, sort_order, totals
from msl.ir.schedule import NOBODY, NOP, STEP_TYPES, Blocks, Gpus, Schedule, Steps
from msl.ir.trace import FileSites
from msl.support.units import MAX_BUFFER_CHUNKS, MAX_MOVED_CHUNKS, MAX_RANKS, MAX_TOTAL_CHUNKS

MAX_DEPTH = 64
MAX_RANK_STEPS = 1 << 16
MAX_SKIPPED_ELEMENTS = 1 << 20

OLD_ELEMENT = "old-element"
"""The code of the note on an element that only SCCL and TACCL give a meaning."""

_NESTING = "algo", "gpu", "tb", "step"
_OLD_ELEMENTS = (2, "copy"), (3, "op")
_STAND_INS = {
    "proto": "Simple",
    "nchannels": "1",
    "nchunksperloop": "1",
    "ngpus": str(MAX_RANKS),
    "coll": "custom",
    "inplace": "0",
}
"""The attributes of `algo` that every loader needs, with what a repair starts from without them."""
_GPU = itemgetter("i_chunks", "o_chunks", "s_chunks")
_BLOCK = itemgetter("id", "send", "recv", "chan")
_STEP_NUMBERS = itemgetter("s", "srcoff", "dstoff", "cnt", "depid", "deps", "hasdep")
_STEP_WORDS = itemgetter("type", "srcbuf", "dstbuf")
# The integers that are stored for each threadblock and each step while the file is read.
_BLOCK_FIELDS = 8
_STEP_FIELDS = 11
_MAX_UNREAD_STEPS = 1 << 12


class InvalidElement(Exception):
    """The error for an element that every loader rejects, and whose intent is unknown."""

    def __init__(self, line: int, reason: str, *details: str) -> None:
        super().__init__(line, reason)
        self.line, self.reason, self.details = line, reason, details


@dataclass(eq=False, repr=False)
class Document:
    """A schedule, and what else about its file decides whether a runtime loads it."""

    schedule: Schedule
    algo_attributes: frozenset[str]
    algo_is_first: bool
    step_numbers: Ints
    """The `s` attributes, which order nothing but are range-checked."""
    remarks: list[Diagnostic]
    """Faults and notes that hold on every runtime."""


class _Numbers(dict[str, int]):
    """A cache of attribute values as C's `strtol` reads them: `010` is 8, and `abc` is 0.

    `surprises` collects the values that a person would read differently.
    """

    def __init__(self) -> None:
        super().__init__()
        self.surprises: list[str] = []

    def __missing__(self, text: str) -> int:
        value = self[text] = (c_number(text) + (1 << 31)) % (1 << 32) - (1 << 31)
        if str(value) != text.strip().removeprefix("+"):
            self.surprises.append(text)
        return value


def c_number(text: str) -> int:
    """Returns what `strtol(text, NULL, 0)` returns in C."""
    match = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))", text, re.ASCII)
    if not match:
        return 0
    base = 16 if match[2] else 8 if match[3] else 10
    value = int((match[2] or match[3] or match[4]).lstrip("0")[:30] or "0", base)
    return max(-value, -(1 << 63)) if match[1] == "-" else min(value, (1 << 63) - 1)


class DocumentBuilder:
    """A TagHandler that collects the elements that the loaders read, and makes a Document.

    With `for_repair`, it lets pass an `algo` that lacks what the rest of the file can supply.
    """

    def __init__(self, file: str, for_repair: bool = False) -> None:
        self._file, self._for_repair = file, for_repair
        self._given: frozenset[str] = frozenset()
        self._algo: dict[str, str] = {}
        self._algo_line = 0
        self._algo_is_first = False
        self._depth = 0
        self._known_depth = 0  # how many of the open elements the loader reads
        self._elements = self._skipped = self._gpu_elements = 0
        self._rank = NOBODY
        self._gpus: dict[int, tuple[int, ...]] = {}
        self._blocks, self._steps = array("q"), array("q")
        self._unread_runs: list[PlainRun] = []
        """The runs of plain steps that follow `_steps`."""
        self._unread_places: list[int] = []
        """For each threadblock that those runs open, its place among all in the file."""
        self._unread_steps = self._block_count = 0
        self._numbers = _Numbers()
        self._remarks: dict[str, Diagnostic] = {}

    def start(self, name: str, attributes: dict[str, str], line: int) -> None:
        level = self._depth
        self._depth += 1
        self._elements += 1
        if level >= MAX_DEPTH:
            self._check_limit("levels of nesting", self._depth, MAX_DEPTH, line)
        if level != self._known_depth or level == len(_NESTING) or name != _NESTING[level]:
            self._skipped += 1
            self._check_limit("skipped elements", self._skipped, MAX_SKIPPED_ELEMENTS, line)
            if level == self._known_depth == len(_NESTING):
                self._remark("child", "error", "an element inside <step> crashes the loader", line)
            elif level == self._known_depth and (level, name) in _OLD_ELEMENTS:
                message = f"the runtimes ignore <{name}>; `mslc compile` carries it out"
                note = Diagnostic(OLD_ELEMENT, message, Site(self._file, line), severity="note")
                self._remarks.setdefault(name, note)
        else:
            try:
                if _READERS[level](self, attributes, line):
                    self._known_depth += 1
            except KeyError as missing:
                raise InvalidElement(line, f"<{name}> lacks the attribute {missing}") from None
            if self._numbers.surprises:
                text = self._numbers.surprises.pop()
                message = f"the runtimes read the number {text[:40]!r} as {self._numbers[text]}"
                self._remark("number", "note", message, line)

    def end(self) -> bool:
        self._depth -= 1
        was_known = self._known_depth > self._depth
        if was_known:
            self._known_depth -= 1
        return was_known

    def take_steps(self, text: str, position: int, line: int) -> tuple[int, int]:
        if self._depth == self._known_depth == _NESTING.index("step"):
            while run := PLAIN_STEPS.match(text, position):
                position, lines = run.end(), run[0].count("\n")
                self._unread_runs.append(PlainRun(run[0], line + 1, lines, self._rank))
                blocks = run[0].count("</")
                self._unread_places += range(self._block_count, self._block_count + blocks)
                self._block_count += blocks
                self._unread_steps += lines - 2 * blocks
                line += lines
                if self._unread_steps + len(self._unread_places) > _MAX_UNREAD_STEPS:
                    self._read_runs()
        return position, line

    def _read_runs(self) -> None:
        if self._unread_runs:
            steps, blocks = read_plain_steps(self._unread_runs, len(self._steps) // _STEP_FIELDS)
            self._steps.frombytes(steps.tobytes())
            self._blocks.frombytes(np.column_stack([blocks, ints(self._unread_places)]).tobytes())
            self._unread_runs, self._unread_places, self._unread_steps = [], [], 0

    def _read_algo(self, attributes: dict[str, str], line: int) -> bool:
        if self._algo:
            self._remark("algo", "note", "only the first <algo> of a file is used", line)
            return False
        missing = [name for name in _STAND_INS if name not in attributes]
        if missing and not self._for_repair:
            remedy = f"`mslc compile` on this file infers {', '.join(missing)}"
            raise InvalidElement(line, f"<algo> lacks the attribute {missing[0]!r}", remedy)
        self._algo, self._given = _STAND_INS | attributes, frozenset(attributes)
        self._algo_line = line
        self._algo_is_first = self._elements == 1
        numbers = "ngpus", "nchunksperloop", "nchannels", "inplace", "outofplace", "nthreads"
        for name in filter(attributes.get, numbers):
            self._number(name)  # so that an odd spelling is remarked on at this line
        if (ranks := self._number("ngpus")) < 1:
            raise InvalidElement(line, f"ngpus is {ranks}, but must be above 0")
        if "ngpus" in attributes:
            self._check_buffers()
        return True

    def _check_buffers(self) -> None:
        ranks, chunks, line = self._number("ngpus"), self._number("nchunksperloop"), self._algo_line
        self._check_limit("ranks", ranks, MAX_RANKS, line)
        if self._algo["coll"] in ("gather", "scatter"):
            chunks *= ranks
        self._check_limit("chunks in a buffer", chunks, 2 * MAX_BUFFER_CHUNKS, line)
        self._check_limit("chunks over all ranks", ranks * chunks, MAX_TOTAL_CHUNKS, line)

    def _count_ranks_and_chunks(self) -> None:
        """Takes a missing `ngpus` or `nchunksperloop` from the `gpu` elements."""
        if "ngpus" not in self._given:
            self._algo["ngpus"] = str(max(self._gpus, default=0) + 1)
        if "nchunksperloop" not in self._given:
            chunks = max((max(gpu[:2]) for gpu in self._gpus.values()), default=0)
            if self._algo["coll"] in ("gather", "scatter"):
                chunks //= self._number("ngpus")
            self._algo["nchunksperloop"] = str(chunks)
        self._check_buffers()

    def _read_gpu(self, attributes: dict[str, str], line: int) -> bool:
        rank = self._rank = self._numbers[attributes["id"]]
        self._gpu_elements += 1
        if self._gpu_elements > MAX_RANKS:
            self._remark(
                "gpus", "error", f"over {MAX_RANKS:,} <gpu> elements crash the loader", line
            )
        if rank in self._gpus:
            raise InvalidElement(line, f"there is a second <gpu> with id {rank}")
        if not 0 <= rank < self._number("ngpus"):
            self._remark("gpu", "note", f"no rank has id {rank}, so this <gpu> is ignored", line)
            return False
        self._gpus[rank] = (*map(self._numbers.__getitem__, _GPU(attributes)), line)
        self._check_limit("scratch chunks", self._gpus[rank][2], MAX_MOVED_CHUNKS, line)
        return True

    def _read_block(self, attributes: dict[str, str], line: int) -> bool:
        numbers = map(self._numbers.__getitem__, _BLOCK(attributes))
        first_step = len(self._steps) // _STEP_FIELDS + self._unread_steps
        self._blocks.extend([self._rank, *numbers, line, first_step, self._block_count])
        self._block_count += 1
        return True

    def _read_step(self, attributes: dict[str, str], line: int) -> bool:
        words = _STEP_WORDS(attributes)
        if words not in WORD_CODES:
            raise InvalidElement(line, _unknown_word(*words))
        numbers = map(self._numbers.__getitem__, _STEP_NUMBERS(attributes))
        self._read_runs()
        self._steps.fromlist([*WORD_CODES[words], *numbers, line])
        return True

    def document(self) -> Document:
        if not self._algo:
            raise file_error(
                "not-msccl", "this is not MSCCL XML: it has no top-level <algo>", self._file
            )
        self._read_runs()
        self._count_ranks_and_chunks()
        ranks = self._number("ngpus")
        absent = 0, 0, 0, self._algo_line
        inputs, outputs, scratch, gpu_lines = np.array(
            [self._gpus.get(rank, absent) for rank in range(ranks)], dtype=np.int64
        ).T
        blocks, block_lines, rows = self._sorted_blocks()
        table = np.frombuffer(self._steps, dtype=np.int64).reshape(-1, _STEP_FIELDS)
        kind, src_buffer, dst_buffer, numbers, src, dst, count, block, step, flag, lines = (
            column[rows] for column in table.T
        )
        real = kind != NOP
        if (bad := real & (flag != 0) & (flag != 1)).any():
            self._remark("hasdep", "error", "hasdep must be 0 or 1", int(lines[bad.argmax()]))
        busiest = int(totals(blocks.rank, ranks, blocks.length + 1).max())
        self._check_limit("threadblocks and steps on one rank", busiest, MAX_RANK_STEPS)
        self._check_limit("scratch chunks", int(np.maximum(scratch, 0).sum()), MAX_MOVED_CHUNKS)
        self._check_limit("chunks moved", int(count[real].clip(0).sum()), 2 * MAX_MOVED_CHUNKS)
        steps = Steps(
            kind, src_buffer, src, dst_buffer, dst, count, block, step, real & (flag != 0),
            statement=np.arange(len(kind)), forwarding_statement=filled(len(kind), NOBODY),
        )  # fmt: skip
        algo = self._algo
        inplace = bool(self._number("inplace"))
        schedule = Schedule(
            name=_printable(algo.get("name", "unnamed")),
            protocol=_printable(algo["proto"]),
            channels=self._number("nchannels"),
            chunks_per_loop=self._number("nchunksperloop"),
            coll=_printable(algo["coll"]),
            inplace=inplace,
            outofplace=bool(self._number("outofplace")) if "outofplace" in algo else not inplace,
            min_bytes=self._size("minBytes") or 0,
            max_bytes=self._size("maxBytes"),
            gpus=Gpus(inputs, outputs, scratch),
            blocks=blocks,
            steps=steps,
            sites=FileSites(self._file, lines),
            threads=self._number("nthreads") if "nthreads" in algo else 0,
            site=Site(self._file, self._algo_line),
            gpu_lines=gpu_lines,
            block_lines=block_lines,
        )
        remarks = list(self._remarks.values())
        return Document(schedule, self._given, self._algo_is_first, numbers, remarks)

    def _sorted_blocks(self) -> tuple[Blocks, Ints, Ints]:
        """The blocks by rank and id, their lines, and their steps' places in the file."""
        table = np.frombuffer(self._blocks, dtype=np.int64).reshape(-1, _BLOCK_FIELDS)
        rank, number, send, recv, channel, lines, first, _ = table[sort_order(table[:, -1])].T
        length = np.diff(first, append=len(self._steps) // _STEP_FIELDS)
        order = sort_order(rank, number)
        block, position = expand(length[order])
        rows = offsets(length)[order][block] + position
        return Blocks(rank, number, send, recv, channel, length).take(order), lines[order], rows

    def _number(self, attribute: str) -> int:
        return self._numbers[self._algo[attribute]]

    def _size(self, attribute: str) -> int | None:
        if (text := self._algo.get(attribute)) is None:
            return None
        if str(size := c_number(text)) != text.strip():
            message = f"the runtimes read {attribute}={text[:40]!r} as {size}"
            self._remark(attribute, "note", message, self._algo_line)
        return size

    def _check_limit(self, what: str, found: int, maximum: int, line: int = 0) -> None:
        if found > maximum:
            message = f"{found:,} {what} are over msl's limit of {maximum:,}"
            raise file_error("limit", message, self._file, line)

    def _remark(self, kind: str, severity: str, message: str, line: int) -> None:
        """Keeps the first remark of each kind."""
        remark = Diagnostic("load", message, Site(self._file, line))
        if severity == "note":
            remark = remark._replace(code="odd-xml", severity="note")
        self._remarks.setdefault(kind, remark)


# One for each level of _NESTING. Each returns whether the loader reads the element's children.
_READERS = (
    DocumentBuilder._read_algo,
    DocumentBuilder._read_gpu,
    DocumentBuilder._read_block,
    DocumentBuilder._read_step,
)


def _unknown_word(kind: str, src: str, dst: str) -> str:
    if kind not in STEP_TYPES:
        return f"type={_printable(kind)!r} is none of {', '.join(STEP_TYPES)}"
    name, buffer = ("dstbuf", dst) if src in tuple(BUFFER_LETTERS) else ("srcbuf", src)
    return f"{name}={_printable(buffer)!r} is none of {', '.join(BUFFER_LETTERS)}"


def _printable(value: str) -> str:
    """A value that is safe to print in a message."""
    return printable(value[:255], "_")
