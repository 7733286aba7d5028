"""MSCCLang's program, with its enumerations and the XML that a script can ask of it."""

import sys
from collections.abc import Hashable
from enum import Enum
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from msl.compat import collectives, errors, unsupported
from msl.compat.collectives import Chunk, Collective, as_native, overrides
from msl.diagnostics import Diagnostic, MslError, Site, bad_call, script_site
from msl.ir import collectives as native
from msl.ir.trace import Moves, Sites
from msl.ir.values import mismatches
from msl.lang import Buffer, Ref
from msl.lang import chunk as native_chunk
from msl.lang.memory import Store
from msl.lang.program import (
    Program,
    is_collecting,
    open_program,
    outside_program,
    trace_of,
)
from msl.topology import Topology

if TYPE_CHECKING:
    from msl.compat.custom import CustomCollective

ChunkRef = Ref


class LoweredProgram:
    """The result of `lower()`, which only `ir_to_xml` can use."""

    def __init__(self, xml: str) -> None:
        self.xml = xml

    @property
    def gpus(self) -> NoReturn:
        raise unsupported.missing_name("lower().gpus", unsupported.INTERNALS)


class _Printable(Enum):
    """An enumeration that prints as its value, as MSCCLang's do."""

    def __str__(self) -> str:
        return str(self.value)


class ThreadblockPolicy(_Printable):
    """The choice between placing steps by `sendtb` and `recvtb`, and leaving it to the compiler."""

    auto = "auto"
    manual = "manual"


class ReplicationPolicy(_Printable):
    """MSCCL++'s layouts of instances. msl ignores it, and picks a layout that is correct."""

    duplicated = "duplicated"
    interleaved = "interleaved"


class Instruction(_Printable):
    """The types of step, as the XML spells them."""

    nop = "nop"
    start = "st"
    send = "s"
    recv = "r"
    copy = "cpy"
    reduce = "re"
    recv_copy_send = "rcs"
    recv_reduce_copy = "rrc"
    recv_reduce_send = "rrs"
    recv_reduce_copy_send = "rrcs"


class MSCCLProgram(Program):
    """A Program with the arguments, attributes and methods that MSCCLang gives it.

    `interleaved_replication` and `check_xml` change nothing: msl lays instances out so that the
    result is right, and always verifies the file.
    """

    collective: Any
    """The script's own object; `_collective` is msl's."""

    def __init__(
        self,
        name: str,
        topo: Topology,
        collective: Collective | native.Collective,
        instances: int,
        protocol: str = "Simple",
        threadblock_policy: ThreadblockPolicy = ThreadblockPolicy.auto,
        interleaved_replication: bool = True,
        instr_fusion: bool = True,
        check_xml: bool = True,
        dependence_nop: bool = False,
    ) -> None:
        if not isinstance(threadblock_policy, ThreadblockPolicy):
            choices = "ThreadblockPolicy.auto or ThreadblockPolicy.manual"
            problem = f"threadblock_policy must be {choices}, not {threadblock_policy!r}"
            raise bad_call("bad-argument", problem)
        traced, self._custom = _for_tracing(collective)
        # These scripts were written for a compiler that gives most chains a channel of their own.
        options = {"fuse": instr_fusion, "chain_reduces": dependence_nop, "spread": True}
        super().__init__(name, topo, traced, instances, protocol, **options)
        self.topo = topo
        self.collective = collective
        self.num_ranks = topo.ranks
        self.threadblock_policy = threadblock_policy
        self.interleaved_replication = interleaved_replication
        self.instr_fusion = instr_fusion
        self.check_xml = check_xml
        self.dependence_nop = dependence_nop
        # No method of the program, as a cycle would keep its buffers alive while it is compiled.
        self._chunk_at = (
            self._custom.layout.chunk_at if self._custom else partial(_input_chunk, traced)
        )
        self.buffers = collectives.view(self._windows, self._chunk_at)
        self._pinned = self._unset_is_label = threadblock_policy is ThreadblockPolicy.manual
        self._empty_refs: dict[Site | None, Ref] = {}
        self._failed_check_after: int | None = None  # the statements before a failed check
        self._passed_check_after: int | None = None
        if self._custom:
            self._custom.layout.arrange(self._memory)
            # Replaced on this object only, so that other programs make no extra call.
            vars(self).update(_route=self._custom_route)
            if overrides(self.collective, "get_buffer_index", Collective):
                vars(self).update(_ref=self._aliased_ref, _destination=self._aliased_destination)

    def check(self) -> bool | None:
        """Whether the buffers now hold the collective's result; None if it has no check."""
        statements = self._recording.statements
        passed = self._custom.passes(self, statements) if self._custom else self._holds_result()
        self._failed_check_after = statements if passed is False else None
        self._passed_check_after = statements if passed else None
        if passed is False and not is_collecting():
            print(self._result_error(), file=sys.stderr)
        return passed

    def generate_xml(self) -> str:
        """The program's verified XML."""
        return _compiled_xml(self)

    def lower(self) -> LoweredProgram:
        """The compiled program, for `ir_to_xml`."""
        return LoweredProgram(_compiled_xml(self))

    @property
    def instr_dag(self) -> NoReturn:
        raise unsupported.missing_name("instr_dag", unsupported.INTERNALS)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if error is None:
            return
        explained: MslError | None = errors.explained(error, self._empty_refs)
        gave_up = isinstance(error, AssertionError) or (
            isinstance(error, SystemExit) and error.code
        )
        if gave_up and self._failed_check_after == self._recording.statements and is_collecting():
            # After `assert Check()`, mslc never compiles the program, so nothing else says why.
            explained = self._result_error()
        if explained:
            raise explained from None

    def _holds_result(self) -> bool:
        return not any(
            mismatches(self._collective.ends_with(rank), self._memory.contents(rank, Buffer.output))
            for rank in self._windows
        )

    def _result_error(self) -> MslError | None:
        try:
            self._trace(check_result=True)
        except MslError as error:
            return error
        return None

    def _postcondition(
        self, moves: Moves, sites: Sites, check_result: bool
    ) -> tuple[Moves, native.Collective, list[Diagnostic]]:
        statements = self._recording.statements
        if not self._custom:
            if self._passed_check_after == statements:
                return moves, self._collective, []
            return super()._postcondition(moves, sites, check_result)
        return self._custom.postcondition(self, statements, self._site, moves, check_result)

    def _custom_route(self, rank: int, index: int) -> tuple[int, int, int, int]:
        start = self._chunk_at(rank, index)
        return start.origin_rank, start.origin_index, start.dst_rank, start.dst_index

    def _aliased_ref(self, rank: int, buffer: Hashable, index: int, size: int) -> Ref:
        if _is_position(rank) and rank < self.num_ranks and _is_position(index):
            buffer, index = self.collective.get_buffer_index(rank, buffer, index)
        return super()._ref(rank, buffer, index, size)

    def _aliased_destination(
        self, source: Ref, rank: int, buffer: Hashable, index: int | None
    ) -> tuple[Store, int]:
        if _is_position(rank) and rank < self.num_ranks and _is_position(index):
            buffer = source.buffer if buffer is None else buffer
            # A gather's copy to "the input" means the sender's block of the output.
            owner = source.rank if buffer is Buffer.input else rank
            buffer, index = self.collective.get_buffer_index(owner, buffer, index)
        return super()._destination(source, rank, buffer, index)

    def _not_a_ref(self, value: Any, use: str) -> MslError:
        if value is None and self._empty_refs:
            return errors.empty_chunk_used(self._empty_refs, script_site())
        if use == "reduce" and isinstance(value, SupportsIndex):
            return errors.old_dialect("reduce", script_site())
        return super()._not_a_ref(value, use)


def chunk(rank: int, buffer: Hashable, index: int, size: int = 1) -> Ref | None:
    """A reference to `size` chunks from `index`, or None if the first of them is empty."""
    program = open_program()
    if not isinstance(program, MSCCLProgram):
        return native_chunk(rank, buffer, index, size)
    ref = program._ref(rank, buffer, index, size)
    held = ref._store.values
    if ref.index < len(held) and held[ref.index] is not None:
        return ref
    site = script_site()
    program._empty_refs.pop(site, None)
    program._empty_refs[site] = ref
    return None


def XML() -> None:
    """Prints the open program's XML, except under mslc, which prints it when the block ends."""
    program = _msccl_program("XML()")
    if not is_collecting():
        sys.stdout.write(program.generate_xml())


def Check() -> bool | None:
    """Whether the open program has computed its collective so far."""
    return _msccl_program("Check()").check()


def ir_to_xml(program: LoweredProgram, *arguments: object, **options: object) -> str:
    """The text of a lowered program. The options of msccl-tools are accepted and change nothing."""
    if not isinstance(program, LoweredProgram):
        raise bad_call("bad-argument", f"ir_to_xml takes what lower() returned, not {program!r}")
    return program.xml


def _compiled_xml(program: Program) -> str:
    from msl.pipeline import compile_trace, script_options

    options = script_options.get()()
    compiled = compile_trace(trace_of(program, options.check_result), options)
    if not is_collecting():  # mslc reports them when it compiles the program itself
        for warning in compiled.warnings:
            print(warning, file=sys.stderr)
    return compiled.xml


def _msccl_program(call: str) -> MSCCLProgram:
    program = open_program()
    if program is None:
        raise outside_program(call)
    if not isinstance(program, MSCCLProgram):
        problem = f"{call} belongs in an MSCCLProgram; mslc checks and prints a Program unasked"
        raise bad_call("bad-argument", problem)
    return program


def _for_tracing(collective: object) -> tuple[native.Collective, "CustomCollective | None"]:
    """Returns msl's form of a collective, and the adapter for one that the script defines."""
    if isinstance(collective, native.Collective):
        return collective, None
    if not isinstance(collective, Collective):
        problem = "the collective must be a Collective of msccl.language.collectives"
        raise bad_call("bad-argument", f"{problem}, not {collective!r}")
    if built_in := as_native(collective):
        return built_in, None
    from msl.compat.custom import CustomCollective

    custom = CustomCollective(collective)
    return custom.layout.for_tracing(), custom


def _input_chunk(collective: native.Collective, rank: int, index: int) -> Chunk:
    return Chunk(rank, index, *collective.destination(rank, index))


def _is_position(value: object) -> bool:
    return hasattr(value, "__index__") and value.__index__() >= 0
