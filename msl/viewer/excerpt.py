"""The part of a file that a page shows, as the data that the page's script draws.

The page calls each operation of the file's Dataflow a step.
"""

import linecache
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from msl.backends.executable import Executable
from msl.backends.findings import Finding
from msl.diagnostics import Site, plural
from msl.ir import values
from msl.ir.columns import Column, Ints, filled, totals
from msl.ir.dataflow import EDGE_KINDS, MESSAGE, MESSAGE_EDGE, PROGRAM_ORDER_EDGE
from msl.ir.schedule import NOBODY
from msl.topology import Topology
from msl.viewer.layout import columns_of
from msl.viewer.markup import legal, shortened
from msl.viewer.provenance import Provenance
from msl.viewer.ranks import absent_rank_warnings, ranks_of, shown_ranks
from msl.viewer.status import FileStatus

ELSEWHERE = -2
"""Stands in for the row of a step whose rank is not shown."""

_CONTEXT_LINES = 2
_MAX_LINE_LENGTH = 240

_Key = TypeVar("_Key", bound=Hashable)
Json = dict[str, Any]


class _Numbering(dict[_Key, int], Generic[_Key]):
    """A table that numbers keys in the order in which they are first seen."""

    def number(self, key: _Key | None) -> int:
        return NOBODY if key is None else self.setdefault(key, len(self))


class Excerpt:
    """The ranks of a file that a page shows, and the status of the whole file.

    `name` is what the page calls the file. Without `wanted`, the excerpt chooses its own ranks.
    """

    def __init__(
        self,
        executable: Executable,
        name: str,
        wanted: list[int] | None = None,
        topology: Topology | None = None,
    ) -> None:
        self.executable, self.name = executable, name
        self.dataflow = executable.dataflow()
        self.status = FileStatus(executable, topology)
        self.ranks = shown_ranks(executable, self.dataflow, wanted)
        self.warnings = absent_rank_warnings(executable, wanted, self.ranks)
        operations = self.dataflow.operations
        self._shown = np.flatnonzero(np.isin(operations.rank, self.ranks))
        self.row: Ints = np.append(filled(len(operations), ELSEWHERE), NOBODY)
        """Each operation's row among the shown steps. The last entry maps NOBODY to itself."""
        self.row[self._shown] = np.arange(len(self._shown))

    def as_json(self) -> Json:
        dataflow, status = self.dataflow, self.status
        sites: _Numbering[Site] = _Numbering()
        provenance = Provenance(dataflow, self.ranks) if dataflow.collective else None
        steps = self._steps(sites, provenance)
        attributes = {} if dataflow.has_script_sites else dataflow.attributes
        return {
            "name": legal(self.name),
            "program": legal(dataflow.name),
            "shortName": legal(shortened(dataflow.name)),
            "facts": self._facts(),
            "status": {"level": status.level, "headline": status.headline, "codes": status.codes},
            "rankCount": self.executable.signature.ranks,
            "ranks": self.ranks,
            "rowsPerChunk": dataflow.rows_per_chunk,
            "labels": list(map(legal, dataflow.labels)),
            "edgeKinds": EDGE_KINDS,
            "blocks": self._blocks(),
            "steps": steps,
            "operands": self._operands(),
            "edges": self._edges(),
            "attributes": {name: each[self._shown].tolist() for name, each in attributes.items()},
            "hasScript": dataflow.has_script_sites,
            **_sources(list(sites), quote=dataflow.has_script_sites),
            "data": _data(provenance) if provenance else None,
            "findings": [self._finding(finding) for finding in status.findings],
        }

    def _facts(self) -> list[str]:
        dataflow, signature = self.dataflow, self.executable.signature
        chunks = plural(signature.chunks, "chunk")
        if dataflow.rows_per_chunk > 1:
            chunks += f" of {dataflow.rows_per_chunk} rows"
        return [
            legal(dataflow.collective_label),
            plural(signature.ranks, "rank"),
            legal(self.executable.resources.protocol),
            chunks,
            plural(len(dataflow.threadblocks), "threadblock"),
            plural(len(dataflow.operations), "step"),
            *(each.message for each in self.warnings),
        ]

    def _blocks(self) -> Json:
        """The shown threadblocks. Each owns the next `length` steps."""
        dataflow, blocks = self.dataflow, self.dataflow.threadblocks
        lengths = totals(dataflow.operations.threadblock, len(blocks))
        columns = {"rank": blocks.rank, "id": blocks.id, "length": lengths}
        if (peers := dataflow.peers) is not None:
            columns |= {"channel": peers.channel, "from": peers.recv_peer, "to": peers.send_peer}
        return _lists(columns, np.isin(blocks.rank, self.ranks))

    def _steps(self, sites: _Numbering[Site], provenance: Provenance | None) -> Json:
        dataflow, operations, shown = self.dataflow, self.dataflow.operations, self._shown
        is_stuck = np.ones(len(operations), dtype=bool)
        is_stuck[dataflow.order] = False
        columns = {
            "label": operations.label,
            "position": operations.step,
            "count": operations.count,
            "stuck": is_stuck,
        }
        first_node = provenance.first_node if provenance else {}

        def site_numbers(statements: Ints) -> list[int]:
            return [sites.number(dataflow.sites[each]) for each in statements[shown].tolist()]

        return _lists(columns, shown) | {
            "column": np.unique(columns_of(dataflow)[shown], return_inverse=True)[1].tolist(),
            "site": site_numbers(operations.statement),
            "forwardingSite": site_numbers(operations.forwarding_statement),
            "node": [first_node.get(operation, NOBODY) for operation in shown.tolist()],
        }

    def _operands(self) -> Json:
        operands = self.dataflow.operands
        step = self.row[operands.operation]
        columns = {
            "step": step,
            "writes": operands.writes,
            "rank": operands.rank,
            "buffer": operands.buffer,
            "offset": np.where(operands.buffer == MESSAGE, 0, operands.offset),
        }
        return _lists(columns, step >= 0)

    def _edges(self) -> Json:
        """The edges that touch a shown step. A message that nothing receives goes to NOBODY."""
        dataflow, operands = self.dataflow, self.dataflow.operands
        edges = dataflow.edges.take(dataflow.edges.kind != PROGRAM_ORDER_EDGE)
        sends = operands.operation[operands.writes & (operands.buffer == MESSAGE)]
        sends = sends[dataflow.operations.count[sends] > 0]
        lost = np.setdiff1d(sends, edges.source[edges.kind == MESSAGE_EDGE])
        source = self.row[np.append(edges.source, lost)]
        target = self.row[np.append(edges.target, filled(len(lost), NOBODY))]
        kind = np.append(edges.kind, filled(len(lost), MESSAGE_EDGE))
        columns = {"source": source, "target": target, "kind": kind}
        return _lists(columns, (source >= 0) | (target >= 0))

    def _finding(self, finding: Finding) -> Json:
        diagnostic = finding.diagnostic
        # The notes that have a site are about the finding's steps, in their order.
        located = [note for note in diagnostic.notes[: len(finding.steps)] if note[0]]
        return {
            "code": diagnostic.code,
            "level": "fault" if finding.is_fault else diagnostic.severity,
            "isCycle": diagnostic.code == "deadlock" and len(finding.steps) > 1,
            "message": legal(diagnostic.message),
            "site": _site_name(diagnostic.site) if diagnostic.site else None,
            "details": list(map(legal, diagnostic.details)),
            "notes": [legal(text) for _, text in diagnostic.notes],
            "notesOnSteps": len(located),
            "steps": self.row[list(finding.steps)].tolist(),
            "places": finding.places,
            "missingRanks": sorted(set(ranks_of(finding, self.dataflow)) - set(self.ranks)),
        }


def _lists(columns: Mapping[str, Column], rows: Column) -> Json:
    return {name: column[rows].astype(np.int64).tolist() for name, column in columns.items()}


def _file_name(file: str) -> str:
    """A page gets passed around, so it does not reveal the folders of its author."""
    return legal(os.path.basename(file) if os.path.isabs(file) else file)


def _site_name(site: Site) -> str:
    return str(site._replace(file=_file_name(site.file)))


def _sources(sites: list[Site], quote: bool) -> Json:
    """Each site as (file, line), and each file's name with the lines around those sites."""
    files: _Numbering[str] = _Numbering()
    places = [(files.number(site.file), site.line) for site in sites]
    quoted: list[dict[int, str]] = [{} for _ in files]
    for site, (file, line) in zip(sites if quote else (), places, strict=False):
        is_readable = site.file in linecache.cache or os.path.isfile(site.file)  # not a pipe
        lines = linecache.getlines(site.file) if is_readable else []
        for number in range(max(1, line - _CONTEXT_LINES), line + _CONTEXT_LINES + 1):
            if number <= len(lines):
                quoted[file][number] = legal(lines[number - 1].rstrip()[:_MAX_LINE_LENGTH])
    named = zip(map(_file_name, files), quoted, strict=True)
    return {"sites": places, "sources": [{"name": name, "lines": text} for name, text in named]}


def _data(provenance: Provenance) -> Json:
    """The provenance as JSON.

    A value is a list of (set of ranks, input index, multiplicity), and a set is a list of runs.
    """
    numbers: _Numbering[values.Value] = _Numbering()
    rank_sets: _Numbering[int] = _Numbering()
    held = [numbers.number(node.value) for node in provenance.nodes]
    buffers = [
        {
            "input": [buffer.input.start, len(buffer.input)],
            "output": [buffer.output.start, len(buffer.output)],
            "expected": list(map(numbers.number, buffer.expected)),
        }
        for buffer in provenance.buffers
    ]
    sums = [[(rank_sets.number(mask), *rest) for mask, *rest in _sums(value)] for value in numbers]
    return {
        "inplace": provenance.inplace,
        "held": held,
        "parents": [node.parents for node in provenance.nodes],
        "buffers": buffers,
        "values": sums,
        "rankSets": list(map(_runs, rank_sets)),
    }


def _sums(value: values.Value) -> Iterable[tuple[int, int, int]]:
    if isinstance(value, int):
        return [(*divmod(value, 1 << values.INDEX_BITS), 1)]
    masks: dict[tuple[int, int], int] = {}
    for (rank, index), times in value:
        key = index, min(times, 1 << 53)
        masks[key] = masks.get(key, 0) | 1 << rank
    return [(mask, *key) for key, mask in sorted(masks.items())]


def _runs(mask: int) -> list[tuple[int, int]]:
    """The first and the last position of each run of set bits."""
    return [(run.start(), run.end() - 1) for run in re.finditer("1+", f"{mask:b}"[::-1])]
