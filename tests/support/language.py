"""What the tests of the language share."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from msl import Buffer, MslError, Program, compile_program, fully_connected
from msl.ir.collectives import Collective

IN, OUT = Buffer.input, Buffer.output


def program_for(collective: Collective, instances: int = 1, protocol: str = "LL", **options):
    topology = fully_connected(collective.ranks)
    return Program("test", topology, collective, instances, protocol, **options)


@contextmanager
def refused(code: str, words: str = "") -> Iterator[pytest.ExceptionInfo[MslError]]:
    """Expects an error with `code`, whose own words, not the line it quotes, include `words`."""
    with pytest.raises(MslError) as caught:
        yield caught
    first = caught.value.diagnostics[0]
    assert first.code == code, str(caught.value)
    assert words in "\n".join([first.message, *first.details])


def quoted_line(diagnostic) -> str:
    return linecache.getline(*diagnostic.site).strip()


def warning_codes(program: Program, **options) -> list[str]:
    return [warning.code for warning in compile_program(program, **options).warnings]


def header(xml: str) -> dict[str, str]:
    return ElementTree.fromstring(xml).attrib
