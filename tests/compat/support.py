"""What the tests of the `msccl` surface share."""

import linecache
from typing import Any
from xml.etree import ElementTree

from msl.compat.collectives import Collective
from msl.compat.program import MSCCLProgram, chunk
from msl.compat.topologies import fully_connected
from msl.diagnostics import MslError
from msl.lang import Buffer, Ref

IN, OUT = Buffer.input, Buffer.output


def program_for(collective: Collective, instances: int = 1, **options: Any) -> MSCCLProgram:
    topology = fully_connected(collective.num_ranks)
    return MSCCLProgram("test", topology, collective, instances, **options)


def at(rank: int, buffer: object, index: int, size: int = 1) -> Ref:
    """`chunk`, for a range that must be there."""
    ref = chunk(rank, buffer, index, size)
    assert ref is not None
    return ref


def blamed_line(error: MslError) -> str:
    site = error.diagnostics[0].site
    assert site is not None
    return linecache.getline(site.file, site.line).strip()


def header(xml: str) -> dict[str, str]:
    return ElementTree.fromstring(xml).attrib


def step_types(xml: str) -> set[str]:
    return {step.attrib["type"] for step in ElementTree.fromstring(xml).iter("step")}
