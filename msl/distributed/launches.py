"""What MSCCL++ keeps once for a whole process, whatever the number of its Executors.

One counter, the flag, is raised by every launch of any plan. A packet is ready when it carries the
reader's flag, so ranks whose counts differ wait for ever. Barrier counters and the pointer to the
semaphores are global to the device, so two plans must never run at once.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from msl.diagnostics import Diagnostic, MslError


class Claim(NamedTuple):
    """The launches that one user of the executor will make."""

    ranks: frozenset[int] | None
    """Its group's global ranks; None for the NCCL library, which serves any group."""
    depends_on_flag: bool


class Launches:
    """Counts and orders the launches that msl makes in this process."""

    def __init__(self) -> None:
        self.count = 0
        self.claims: WeakKeyDictionary[object, Claim] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._last_eager_stream: Any = None
        self._last_captured_stream: Any = None
        self.was_last_captured = False
        """Whether the last launch raised the flag without running a kernel."""

    def check_claim(self, claim: Claim) -> None:
        """Raises MslError if these launches and those of a living user would upset a flag."""
        for other in self.claims.values():
            if other.ranks != claim.ranks and (other.depends_on_flag or claim.depends_on_flag):
                user = "MSCCL++'s NCCL library" if other.ranks is None else "another group"
                problem = (
                    f"this process already runs plans for {user}, and MSCCL++ has one packet flag "
                    "for a whole process, so packet plans could hang"
                )
                raise flag_error(problem)

    @contextmanager
    def in_order(self, is_capturing: bool) -> Iterator[Any]:
        """Gives the current stream, once it waits for the stream of the previous launch."""
        import torch

        with self._lock:
            stream = torch.cuda.current_stream()
            previous = self._last_captured_stream if is_capturing else self._last_eager_stream
            if previous is not None and previous != stream:
                with torch.cuda.stream(previous):
                    # CUDA allows no wait into or out of a capture.
                    can_wait = torch.cuda.is_current_stream_capturing() == is_capturing
                if can_wait:
                    stream.wait_stream(previous)
            yield stream
            if is_capturing:
                self._last_captured_stream = stream
            else:
                self._last_eager_stream = stream

    def record(self, is_capturing: bool) -> None:
        self.count += 1
        self.was_last_captured = is_capturing


LAUNCHES = Launches()


def flag_error(problem: str) -> MslError:
    remedy = "use plans for one group only, or only `--protocol Simple` plans in all"
    return MslError(Diagnostic("launch-count", problem, None, (remedy,)))
