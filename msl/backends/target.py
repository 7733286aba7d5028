"""A runtime that msl writes for, and what a user can ask of a compile for it."""

from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_MAX_BYTES = 128 << 20


@dataclass(frozen=True, kw_only=True)
class Target:
    """What every runtime has. Each back end adds its own limits in a subclass."""

    name: str
    library: str
    """The project whose library loads the files."""
    architecture_family: str = "sm"
    """How the names of the GPU architectures that it has kernels for begin."""


class CompileOptions(NamedTuple):
    """What the user asks of a file. Sizes are inclusive, and None leaves a bound to msl."""

    target: str = "msccl"
    min_bytes: int | None = None
    max_bytes: int | None = None
    check_result: bool = True
    one_placement: bool = False
    recv_side: bool = False
    max_channels: int | None = None
    keep_protocol: bool = False
    is_unbounded: bool = False
    """Whether `max_bytes` only stands in for the missing bound of a file that is being repaired."""
