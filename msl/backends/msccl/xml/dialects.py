"""Translates what no runtime loads, such as SCCL's XML of 2021, into the tags of today."""

from dataclasses import dataclass

from msl.backends.msccl.xml.builder import (
    OLD_ELEMENT,
    Document,
    DocumentBuilder,
    InvalidElement,
    c_number,
)
from msl.diagnostics import Site, warning
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.schedule import NOP, READS_SRC, STEP_TYPES, WRITES_DST

_IN_ALGO, _IN_GPU, _IN_BLOCK = ["algo"], ["algo", "gpu"], ["algo", "gpu", "tb"]
_COPYING_BLOCK = str((1 << 31) - 1)
"""The id of the threadblock that stands for a rank's `copy` elements. Repair renumbers it."""
_NO_WAIT = {"depid": "-1", "deps": "-1"}
_NO_OPERANDS = {
    "srcbuf": "i", "srcoff": "-1", "dstbuf": "o", "dstoff": "-1", "cnt": "0", "hasdep": "0",
}  # fmt: skip
_STEP_ATTRIBUTES = {"s", *_NO_WAIT, *_NO_OPERANDS}
_USUAL = {
    "gpu": {"i_chunks": "0", "o_chunks": "0"},
    "tb": {"send": "-1", "recv": "-1", "chan": "0"},
    "step": {"cnt": "1", "hasdep": "0"},
}
"""The values of attributes that a file may leave out. Repair works out `hasdep` anyway."""


@dataclass
class _Copy:
    """A run of `copy` elements for adjacent chunks."""

    source: int
    destination: int
    line: int
    chunks: int = 1


class DialectReader:
    """A TagHandler that makes the Document of a file that is to be repaired.

    An `op` is a step with one operand. A `copy` takes a chunk from the input to the output before
    any step runs. An attribute may be left out if it is unused or has its usual value.
    """

    def __init__(self, file: str) -> None:
        self._file, self._builder = file, DocumentBuilder(file, for_repair=True)
        self._open: list[str] = []
        self._output_chunks: int | None = None
        self._copies: list[_Copy] = []
        """Those of the present rank."""
        self._has_blocks = False
        self._first_copy_line = self._gpu_line = self._steps_in_block = 0
        self._supplied: dict[str, tuple[dict[str, str], int]] = {}
        """For each kind of element, the usual values that were supplied, and the first line."""

    def start(self, name: str, attributes: dict[str, str], line: int) -> None:
        if self._open == _IN_BLOCK:
            if name == "op":
                name, attributes = "step", self._step_of_op(attributes, line)
            if name == "step":
                attributes = self._completed(attributes, line)
        elif self._open == _IN_GPU:
            if name == "copy" and attributes.keys() >= {"i_off", "o_off"}:
                self._add_copy(attributes, line)
            elif name == "tb":
                self._close_copies()
                self._has_blocks, self._steps_in_block = True, 0
                attributes = self._with_usual(name, attributes, line)
        elif self._open == _IN_ALGO and name == "gpu":
            attributes.setdefault("s_chunks", "0")  # repair declares as much as the steps use
            declared = attributes.get("o_chunks")
            self._output_chunks = None if declared is None else c_number(declared)
            attributes = self._with_usual(name, attributes, line)
            self._copies, self._has_blocks, self._gpu_line = [], False, line
        self._open.append(name)
        self._builder.start(name, attributes, line)

    def end(self) -> bool:
        if self._open == _IN_GPU:
            self._close_copies()
            if not (self._has_blocks or self._copies):  # an idle rank still has to be launched
                self._builder.start("tb", {"id": "0"} | _USUAL["tb"], self._gpu_line)
                self._builder.end()
        self._open.pop()
        return self._builder.end()

    def take_steps(self, text: str, position: int, line: int) -> tuple[int, int]:
        if self._open != _IN_BLOCK or self._copies:  # a first step may have to wait for those
            return position, line
        end, line = self._builder.take_steps(text, position, line)
        if (last_block := text.rfind("<tb ", position, end)) >= 0:
            position, self._steps_in_block = last_block, 0
        self._steps_in_block += text.count("\n", position, end)
        return end, line

    def document(self) -> Document:
        document = self._builder.document()
        steps = document.schedule.steps
        nops = steps.type == NOP  # those that were read in bulk still have their own operands
        steps.src_buffer[nops], steps.dst_buffer[nops], steps.count[nops] = INPUT, OUTPUT, 0
        steps.src_offset[nops] = steps.dst_offset[nops] = -1
        document.remarks = [each for each in document.remarks if each.code != OLD_ELEMENT]
        if self._first_copy_line:
            message = "each <copy>, which the runtimes ignore, is made before its rank's steps"
            site = Site(self._file, self._first_copy_line)
            document.remarks.append(warning("repaired", message, site))
        for name, (usual, line) in self._supplied.items():
            values = " ".join(f'{key}="{value}"' for key, value in usual.items())
            message = f"where <{name}> lacks them, it is taken to have {values}"
            document.remarks.append(warning("inferred", message, Site(self._file, line)))
        return document

    def _with_usual(self, name: str, attributes: dict[str, str], line: int) -> dict[str, str]:
        if attributes.keys() >= _USUAL[name].keys():
            return attributes
        missing = {key: value for key, value in _USUAL[name].items() if key not in attributes}
        self._supplied.setdefault(name, ({}, line))[0].update(missing)
        return attributes | missing

    def _step_of_op(self, op: dict[str, str], line: int) -> dict[str, str]:
        """Scratch lies after the output, and whatever has its usual value is left out."""
        if op.get("type") == "nop":
            op = {"buf": "i", "off": "-1"} | op
        if missing := [name for name in ("step", "type", "buf", "off") if name not in op]:
            raise InvalidElement(line, f"<op> lacks the attribute {missing[0]!r}")
        buffer, offset = op["buf"], c_number(op["off"])
        if buffer == "o" and self._output_chunks is not None and offset >= self._output_chunks:
            buffer, offset = "s", offset - self._output_chunks
        operands = dict.fromkeys(["srcbuf", "dstbuf"], buffer)
        operands |= dict.fromkeys(["srcoff", "dstoff"], str(offset))
        return {"s": op["step"], "cnt": "1", "hasdep": "0"} | _NO_WAIT | op | operands

    def _completed(self, step: dict[str, str], line: int) -> dict[str, str]:
        if step.get("type") == "nop":
            step |= _NO_OPERANDS
        if not step.keys() >= _STEP_ATTRIBUTES:
            step = self._with_usual("step", step, line)
            step = {"s": str(self._steps_in_block)} | _unused_attributes(step) | step
        # A first step that has a wait already follows one that has none, and so the copies.
        if not self._steps_in_block and self._copies and c_number(step.get("depid", "")) < 0:
            step |= {"depid": _COPYING_BLOCK, "deps": str(len(self._copies) - 1)}
        self._steps_in_block += 1
        return step

    def _add_copy(self, copy: dict[str, str], line: int) -> None:
        if self._has_blocks:
            raise InvalidElement(line, "a <copy> must come before its rank's threadblocks")
        source, destination = c_number(copy["i_off"]), c_number(copy["o_off"])
        last = self._copies[-1] if self._copies else None
        if last and source - last.source == destination - last.destination == last.chunks:
            last.chunks += 1
        else:
            self._copies.append(_Copy(source, destination, line))
        self._first_copy_line = self._first_copy_line or line

    def _close_copies(self) -> None:
        """Gives the builder the threadblock of the rank's copies, ahead of the first real one."""
        if self._has_blocks or not self._copies:
            return
        block = {"id": _COPYING_BLOCK, "send": "-1", "recv": "-1", "chan": "0"}
        self._builder.start("tb", block, self._copies[0].line)
        for number, copy in enumerate(self._copies):
            step = {
                "s": str(number), "type": "cpy", "cnt": str(copy.chunks), "hasdep": "1",
                "srcbuf": "i", "srcoff": str(copy.source),
                "dstbuf": "o", "dstoff": str(copy.destination),
            }  # fmt: skip
            self._builder.start("step", step | _NO_WAIT, copy.line)
            self._builder.end()
        self._builder.end()


def _unused_attributes(step: dict[str, str]) -> dict[str, str]:
    """Values for the wait of a step that names none, and for an operand that its type ignores."""
    unused: dict[str, str] = {}
    if all(c_number(step.get(key, "-1")) < 0 for key in _NO_WAIT):
        unused |= _NO_WAIT
    if (kind := step.get("type")) in STEP_TYPES:
        for operand, is_used in ("src", READS_SRC), ("dst", WRITES_DST):
            if not is_used[STEP_TYPES.index(kind)]:
                unused |= {f"{operand}buf": "i", f"{operand}off": "0"}
    return unused
