"""What machine files and job files share: parsing, the version, and finding a key's line."""

import re
import tomllib
from typing import Any

from msl.diagnostics import Site
from msl.text_files import Refusal, line_at
from msl.topology.file_values import Mistake, shown


def parse_toml(text: str, file: str, kind: str, refusal: Refusal) -> dict[str, Any]:
    """`kind` is such as "machine file"."""
    if deep := re.search(r"(?:\.(?:[^.\n\"'=,#]|\"[^\"\n]*+\"|'[^'\n]*+')++){32}", text):
        site = Site(file, line_at(text, deep.start()))
        raise refusal("this key has too many dots", site)  # tomllib's time is quadratic in them
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        site = Site(file, int(place[1]) if place else 0)
        raise refusal(f"this {kind} is not valid TOML: {cause}", site) from None


def check_version(version: Any, expected: int, kind: str) -> None:
    if version is None:
        raise Mistake(f"is missing; a {kind} begins with `version = {expected}`")
    if type(version) is not int:
        raise Mistake(f"is {shown(version)}; it must be a whole number, without quotes")
    if version != expected:
        raise Mistake(f"is {shown(version)}, but this msl reads version {expected}")


def key_line(text: str, key: str, first_line: int = 1) -> int:
    """The first line, from `first_line` on, that sets `key` or opens its table; 0 if none does."""
    pattern = re.compile(rf"""[ \t\[]*+["']?{re.escape(key[:200])}["']?[ \t]*[=.\]]""")
    lines = enumerate(text.split("\n")[first_line - 1 :], first_line)
    return next((number for number, line in lines if pattern.match(line)), 0)
