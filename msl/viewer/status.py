"""What is wrong with a file, in the words that its tab, its legends and its heading share."""

from typing import Literal

from msl.backends.executable import Executable
from msl.backends.findings import Finding
from msl.diagnostics import plural
from msl.topology import Topology


class FileStatus:
    """A file's faults, warnings and notes, in that order, on its target and on `topology`."""

    def __init__(self, executable: Executable, topology: Topology | None) -> None:
        located = {finding.diagnostic: finding for finding in executable.findings}
        for hazard in executable.hazards(topology):
            located[hazard.diagnostic] = Finding(hazard.diagnostic, places=hazard.places)
        others = [located.get(each, Finding(each)) for each in executable.diagnostics(topology)]
        self.faults = list(executable.faults)
        self.warnings = [each for each in others if each.diagnostic.severity == "warning"]
        notes = [each for each in others if each.diagnostic.severity == "note"]
        self.findings = [*self.faults, *self.warnings, *notes]
        self._target = executable.target.name

    @property
    def level(self) -> Literal["fault", "warning", "verified"]:
        if self.faults:
            return "fault"
        return "warning" if self.warnings else "verified"

    @property
    def headline(self) -> str:
        """Such as `1 fault and 2 warnings on rccl`."""
        counts = " and ".join(plural(len(findings), noun) for noun, findings in self._groups())
        return f"{counts or 'verified'} on {self._target}"

    @property
    def codes(self) -> str:
        """Such as `fault: race; warning: fixed-root`; empty if there is neither."""
        return "; ".join(
            f"{noun}: {', '.join(dict.fromkeys(finding.code for finding in findings))}"
            for noun, findings in self._groups()
        )

    def _groups(self) -> list[tuple[str, list[Finding]]]:
        groups = ("fault", self.faults), ("warning", self.warnings)
        return [(noun, findings) for noun, findings in groups if findings]
