"""What the tests of the command line share."""

import re
from textwrap import dedent, indent
from typing import NamedTuple
from xml.etree import ElementTree

EXCHANGE = """
chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0)).copy(1)
"""


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def header(self) -> dict[str, str]:
        """The attributes of `algo` in the XML that a successful command printed."""
        assert self.status == 0, self.err
        return ElementTree.fromstring(self.out).attrib

    def codes(self, severity: str) -> list[str]:
        return re.findall(rf"^\S.*?: {severity}\[([a-z-]+)\]: ", self.err, re.MULTILINE)


def program_text(
    body: str = EXCHANGE,
    collective: str = "AllReduce(2, inplace=True)",
    topology: str = "fully_connected(2)",
    name: str = "test",
    options: str = "",
) -> str:
    """A script whose `with` statement is line 2, so that `body` starts on line 3."""
    opening = f"with Program({name!a}, {topology}, {collective}{options}):"
    return f"from msl import *\n{opening}\n{indent(dedent(body).strip(), '    ')}\n"
