"""What a format must provide: its targets, a reader and a compiler."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from msl.backends.executable import Executable
from msl.backends.target import CompileOptions, Target
from msl.ir.trace import Trace


class Backend(ABC):
    """One file format, and the runtimes that load it."""

    targets: Mapping[str, Target]
    suffix: str
    """The usual ending of its files' names."""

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
    def check_early(self, trace: Trace, options: CompileOptions) -> None:
        """Raises MslError if no program with this trace's settings could be compiled."""

    @abstractmethod
    def compile(self, trace: Trace, options: CompileOptions) -> Executable:
        """A file that is not yet verified. Raises MslError if the target cannot run `trace`."""
