"""Heartbeats in the job's store, so that a rank that waits in vain can tell who is to blame.

The peer that it waits for is usually just waiting too.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from msl.diagnostics import MslError, spans
from msl.distributed.settings import first_line, rank_failure

_BEATS_TO_MISS = 10


class _Beat(NamedTuple):
    """A rank's latest heartbeat: a timestamp, how many waits it has begun, and its state."""

    timestamp: str = ""
    waits: str = ""
    state: str = "left"
    """working, waiting, blocked (by another's fault), left, or `failed` and why."""


class Watch:
    """One rank's heartbeat, and its diagnosis of the others when a wait fails.

    `members` are the group's ranks in the whole job, of which this is number `rank`.
    """

    def __init__(self, store: Any, members: list[int], rank: int, timeout: float) -> None:
        self._store, self._members, self._rank, self._timeout = store, members, rank, timeout
        self._period = max(0.25, len(members) / 256)
        self._state, self._waits = "working", 0
        self._over = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._state != "blocked":
            self._state = "left" if error is None else f"failed: {first_line(error)}"
        self._over.set()
        self._heart.join(self._period * _BEATS_TO_MISS)

    @contextmanager
    def waiting(self, peers: Iterable[int] = ()) -> Iterator[None]:
        """Turns the backend's errors into one that names the rank at fault."""
        self._state = "waiting"
        self._waits += 1
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            self._state = "blocked"
            raise self._blame(set(peers), time.monotonic() - start, error) from error
        self._state = "working"

    def _key(self, rank: int) -> str:
        return f"msl/heartbeat/{self._members[rank]}"

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store has gone, which `_blame` finds out for itself
            while True:
                is_last = self._over.is_set()
                beat = f"{time.monotonic_ns()} {self._waits} {self._state}"
                self._store.set(self._key(self._rank), beat)
                if is_last:
                    return
                self._over.wait(self._period)

    def _roll_call(self) -> dict[int, _Beat]:
        keys = {rank: self._key(rank) for rank in range(len(self._members)) if rank != self._rank}
        return {
            rank: _Beat(*self._store.get(key).decode().split(" ", 2))
            if self._store.check([key])
            else _Beat()
            for rank, key in keys.items()
        }

    def _blame(self, peers: set[int], waited: float, error: RuntimeError) -> MslError:
        window = self._period * _BEATS_TO_MISS
        calls: list[dict[int, _Beat]] = []

        def listen() -> None:
            with suppress(RuntimeError):
                calls.append(self._roll_call())
                time.sleep(window)
                calls.append(self._roll_call())

        listener = threading.Thread(target=listen, daemon=True)  # the store itself may be stuck
        listener.start()
        listener.join(3 * window)
        whom = f" for {_named(peers)}" if peers else ""
        details = f"rank {self._rank} waited {waited:.1f} s{whom}", first_line(error)
        if len(calls) < 2:
            words = "the job's store does not answer, so its host, rank 0 or the launcher, is lost"
            return rank_failure(words, *details)
        return rank_failure(self._culprit(calls[0], calls[1], peers), *details)

    def _culprit(self, before: dict[int, _Beat], after: dict[int, _Beat], peers: set[int]) -> str:
        for rank, beat in after.items():
            if beat.state.startswith("failed"):
                return f"rank {rank} {beat.state}"
        inside = [rank for rank, beat in after.items() if beat.state in ("working", "waiting")]
        if silent := [rank for rank in inside if after[rank] == before[rank]]:
            return f"{_named(silent)} died or stopped"
        busy = [rank for rank in inside if after[rank].state == "working"]
        if stuck := [rank for rank in busy if after[rank].waits == before[rank].waits]:
            return f"{_named(stuck)} got stuck, or needed over the timeout of {self._timeout:g} s"
        if absent := {rank for rank, beat in after.items() if beat.state == "left"}:
            return f"{_named(absent & peers or absent)} did not take part in this call"
        return f"rank {self._rank} could not communicate, though every rank is alive"


def _named(ranks: Iterable[int]) -> str:
    numbers = list(ranks)
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {spans(numbers)}"
