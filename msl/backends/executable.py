"""A compiled file as one target runs it, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msl.backends.findings import MACHINE_HAZARDS, Finding, Hazard
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, MslError, Site
from msl.ir.values import Contents
from msl.topology import Topology

if TYPE_CHECKING:
    from msl.backends.kernel import Kernel
    from msl.ir.dataflow import Dataflow


class Signature(NamedTuple):
    """The calls that a file is for. Sizes are in bytes, and both bounds are inclusive."""

    collective: str
    """msl's name for it; `custom` if the file does not say what it computes."""
    ranks: int
    inplace: tuple[bool, ...]
    """For each kind of call that selects the file, whether it is in place."""
    min_bytes: int
    max_bytes: int | None
    """None if there is no bound."""
    chunks: int
    """The number of chunks that a call's size is cut into."""
    root: int | None = None
    """The root of a rooted collective, if the file's program declared it."""
    runtime_call: str = ""
    """The runtime's name for the call, which tells apart two calls of one `collective`."""


class Resources(NamedTuple):
    """What a file uses of the GPU that it uses most."""

    protocol: str
    threadblocks: int
    channels: int
    scratch_chunks: int


class DefinedResult(NamedTuple):
    """What the verifier knows of a call whose outputs are defined, though they may be wrong."""

    outputs: list[Contents] | None = None
    """What each rank's output chunks end with, if that was worked out."""
    faults: tuple[Finding, ...] = ()
    """What is wrong with such a call, even if it is of a kind that the file does not serve."""
    warnings: tuple[Diagnostic, ...] = ()


class Launch(NamedTuple):
    """What a caller must know to launch a file itself, where no runtime selects it."""

    name: str
    """The key under which the executor caches the file's connections."""
    min_bytes: int
    """The smallest size that every release of the executor runs correctly."""
    size_multiple: int
    scratch_bytes: int
    """What the executor allocates for it, which plans that are safe on any tensors share."""
    uses_packets: bool
    double_scratch: bool
    uses_switch: bool
    needs_newer_release: bool
    """Whether an operation is missing or broken in the oldest release that loads the file."""
    local_pairs: frozenset[tuple[int, int]]
    """The ranks that reach each other's memory directly, and so must be in one node."""
    proxy_channels: int
    proxy_regions: int
    """With `proxy_channels`, what the busiest rank takes of its host proxy."""
    max_proxy_channels: int
    max_proxy_regions: int
    """What a proxy has for all the files of its executor."""


class Executable(ABC):
    """One file on one target. Verifying it is left until `findings` is first read."""

    def __init__(self, name: str, target: Target, warnings: tuple[Diagnostic, ...] = ()) -> None:
        self.name = name
        """The path or the program's name that the user knows it by."""
        self.target = target
        self.warnings = warnings
        """The compiler's, for a file that it made."""

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @property
    @abstractmethod
    def resources(self) -> Resources: ...

    @property
    @abstractmethod
    def site(self) -> Site | None:
        """Where the file or its program begins."""

    @abstractmethod
    def text(self) -> str:
        """The file, as the runtime loads it."""

    def text_parts(self) -> Iterator[str]:
        """`text` from start to end, in parts if the format can be written that way."""
        yield self.text()

    @abstractmethod
    def listing(self) -> Iterator[str]:
        """The file for a reader, with an operation on each line."""

    @abstractmethod
    def note(self, path: str | None) -> str:
        """Which calls the file accepts, and how to run it once it is saved at `path`."""

    @abstractmethod
    def verify(self) -> tuple[Finding, ...]:
        """The faults of the file, or if there are none, the notes on it."""

    @abstractmethod
    def hazards(self, topology: Topology | None) -> list[Hazard]:
        """What can go wrong on `topology` that verifying the file cannot rule out."""

    @abstractmethod
    def accepted_by(self) -> tuple[str, ...]:
        """The targets of its back end on which a sound file is right at every size."""

    @abstractmethod
    def on_target(self, target: str) -> "Executable":
        """The same file on another target of its back end."""

    @abstractmethod
    def why_not_selected(
        self, size: int, element_bytes: int, inplace: bool | None = None
    ) -> str | None:
        """Why a call of its own collective and ranks would not run it; None if it would."""

    @abstractmethod
    def dataflow(self, inplace: bool | None = None, chunk_bytes: int | None = None) -> "Dataflow":
        """What a call does, even if the file is faulty.

        The default is the first kind of call in the signature, at a size of the back end's choice.
        """

    @cached_property
    def kernel(self) -> "Kernel":
        """What the target's kernel does to a call beyond its `dataflow`."""
        from msl.backends.kernel import Kernel  # late, as `compile` needs none

        return Kernel()

    def release(self) -> None:  # noqa: B027
        """Frees what can be read again from its text, for one who holds many large files."""

    def on_other_targets(self) -> list["Executable"]:
        """The same file on each other target that it may be meant for.

        There are none for a file that msl has just compiled, as that was for one target.
        """
        return []

    def defined_result(self, inplace: bool) -> DefinedResult:
        """Raises MslError with the file's faults if such a call cannot be interpreted.

        By default that is so for every fault but a wrong result.
        """
        if any(fault.code != "wrong-result" for fault in self.faults):
            raise MslError(*(fault.diagnostic for fault in self.faults))
        return DefinedResult()

    def launch(self) -> Launch | None:
        """For a file without faults; None if only its runtime can launch it."""
        return None

    def rank_pairs(self) -> list[tuple[int, int]]:
        """Each sender and receiver that need a link, in order. Only the tuner asks."""
        raise NotImplementedError

    def largest_safe_size(self) -> int:
        """The largest size that the file's range could be widened to. Only the tuner asks."""
        raise NotImplementedError

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        return self.verify()

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.is_fault)

    def diagnostics(self, topology: Topology | None) -> tuple[Diagnostic, ...]:
        """Every warning and note other than the faults, as they hold on `topology`.

        Warnings come first.
        """
        hazards = [hazard.diagnostic for hazard in self.hazards(topology)]
        earlier = [*self.warnings, *(f.diagnostic for f in self.findings if not f.is_fault)]
        if topology is None:  # the compiler may have known the machine
            known = {diagnostic.code for diagnostic in self.warnings}
            hazards = [hazard for hazard in hazards if hazard.code not in known]
        replaced = {hazard.code for hazard in hazards}
        if topology is not None:
            replaced |= MACHINE_HAZARDS
        kept = [diagnostic for diagnostic in earlier if diagnostic.code not in replaced]
        return tuple(sorted([*kept, *hazards], key=lambda found: found.severity != "warning"))
