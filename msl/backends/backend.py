"""What a format must provide: its targets, a reader, a compiler and its runtimes' hazards."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msl.backends.executable import Executable
from msl.backends.findings import Hazard
from msl.backends.target import CompileOptions, Target
from msl.diagnostics import Diagnostic
from msl.ir.trace import Trace
from msl.topology import Topology


class Environment(NamedTuple):
    """The environment variables that make a runtime load a bundle."""

    paths: dict[str, list[str]]
    """Each variable that holds a list of paths, which are given relative to the bundle."""
    values: dict[str, str]
    unset: list[str]


class Backend(ABC):
    """One file format, and the runtimes that load it."""

    targets: Mapping[str, Target]
    suffix: str
    """The usual ending of its files' names."""
    tuned_protocols: tuple[str, ...] = ()
    """The protocols that the tuner tries. With none, `tune` and `plan` reject its targets."""

    @abstractmethod
    def recognizes(self, start: str) -> bool:
        """Whether a file is in this format, given its first characters other than white space."""

    @abstractmethod
    def read(
        self, data: bytes, file: str, targets: Sequence[str], max_bytes: int | None = None
    ) -> Iterator[Executable]:
        """The file on each of `targets` in turn. `max_bytes` replaces the file's own bound.

        Raises MslError if the data has no meaning in this format.
        """

    @abstractmethod
    def lift(self, data: bytes, file: str, options: CompileOptions) -> tuple[Trace, CompileOptions]:
        """What a file computes, and `options` completed with its own sizes and placements."""

    @abstractmethod
    def check_early(self, trace: Trace, options: CompileOptions) -> None:
        """Raises MslError if no program with this trace's settings and first moves can compile."""

    @abstractmethod
    def compile(self, trace: Trace, options: CompileOptions) -> Executable:
        """A file that is not yet verified. Raises MslError if the target cannot run `trace`."""

    def runtime_hazards(self, target: str, topology: Topology | None) -> list[Diagnostic]:
        """The warnings and notes that hold for any file that is deployed on `target`."""
        return []

    def protocol_hazards(
        self, target: str, protocol: str, collective: str, topology: Topology | None
    ) -> list[Hazard]:
        """The hazards of any file with this protocol and collective."""
        return []

    # Only a back end that has `tuned_protocols` needs the following methods.

    def environment(self, target: str, files: Sequence[str]) -> Environment:
        """What makes `target` load `files`, which are paths inside a bundle."""
        raise NotImplementedError

    def environment_script(self, manifest: dict[str, Any]) -> str:
        """The text of a bundle's env.sh, which checks the runtime and sets the environment."""
        raise NotImplementedError

    def with_size_range(
        self, target: str, data: bytes, min_bytes: int | None, max_bytes: int | None
    ) -> bytes:
        """A file's content with other inclusive bounds, and no other change. None keeps a bound."""
        raise NotImplementedError
