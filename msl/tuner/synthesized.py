"""Candidates that are synthesized for the machine."""

from collections.abc import Sequence

from msl.tuner.calls import Calls
from msl.tuner.catalogue import Candidate


def synthesized_candidates(
    calls: Calls, protocols: Sequence[str], deadline: float, notes: list[str]
) -> list[Candidate]:
    return []
