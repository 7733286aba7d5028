"""MSCCLang's enums. Each prints as its value."""

from enum import Enum


class _Printable(Enum):
    def __str__(self) -> str:
        return str(self.value)


class ThreadblockPolicy(_Printable):
    """Whether `sendtb` and `recvtb` place steps, or the compiler does."""

    auto = "auto"
    manual = "manual"


class ReplicationPolicy(_Printable):
    """How MSCCL++ lays out instances. msl picks a layout that is right for the program."""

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
