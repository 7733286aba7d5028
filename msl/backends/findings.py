"""What verifying a file finds, and the hazards that it cannot rule out."""

from typing import Any, NamedTuple, Self

from msl.diagnostics import Diagnostic, plural

MACHINE_HAZARDS = {"hangs-across-nodes", "resident-threadblocks", "unsafe-protocol", "wrong-gpu"}
"""The codes of the hazards that depend on the machine."""


class Place(NamedTuple):
    """A rank, or one of its threadblocks."""

    rank: int
    threadblock: int | None = None
    """The threadblock's id in the file; None for the whole rank."""


class _FindingFields(NamedTuple):
    """The fields of a Finding. Users unpack them, so none can be added."""

    diagnostic: Diagnostic
    steps: tuple[int, ...] = ()
    """The steps concerned, as rows of the operations of the file's Dataflow."""
    safe_bytes: int | None = None
    """For a deadlock, the largest size that does not hang; 0 if there is none."""


class Finding(_FindingFields):
    """A fault, or with severity `note`, something that the verifier cannot know."""

    places: tuple[Place, ...] = ()
    """The ranks or threadblocks concerned, for a finding that is about no step."""

    def __new__(
        cls,
        diagnostic: Diagnostic,
        steps: tuple[int, ...] = (),
        safe_bytes: int | None = None,
        *,
        places: tuple[Place, ...] = (),
    ) -> Self:
        finding = super().__new__(cls, diagnostic, steps, safe_bytes)
        finding.places = places
        return finding

    def _replace(self, **changes: Any) -> Self:
        finding = super()._replace(**changes)
        finding.places = self.places
        return finding

    @property
    def code(self) -> str:
        return self.diagnostic.code

    @property
    def is_fault(self) -> bool:
        return self.diagnostic.severity == "error"

    def repeated(self, times: int, what: str) -> "Finding":
        """This finding, with a note that it stands for `times` similar ones."""
        if times <= 1:
            return self
        notes = *self.diagnostic.notes, (None, f"likewise for {plural(times - 1, f'more {what}')}")
        return self._replace(diagnostic=self.diagnostic._replace(notes=notes))

    def with_detail(self, detail: str) -> "Finding":
        details = *self.diagnostic.details, detail
        return self._replace(diagnostic=self.diagnostic._replace(details=details))

    def as_note(self) -> "Finding":
        return self._replace(diagnostic=self.diagnostic._replace(severity="note"))


class Hazard(NamedTuple):
    """A warning or a note about a file on a runtime."""

    diagnostic: Diagnostic
    is_unsafe: bool = False
    """Whether a call that the file is meant for may hang, get wrong data or never reach it."""
    places: tuple[Place, ...] = ()
    """The ranks or threadblocks concerned, if it is not about the whole file."""
