"""Cleans a command's output of what it gathers on its way through terminals and web pages."""

import re

_DECORATION = re.compile(
    r"(?:\x1b|\^\[|\\e|\\033|\\x1b|\u241b|\ufffd)?\[[\d;]{0,12}m|[\ufeff\u200b`*]"
    r"|</?(?:pre|code)\b[^<>\n]{0,200}>"
)
_TASK_LABEL = re.compile(r"^\d{1,9}:(?![0-9a-f]{2}:)\s*")  # and not the start of a bus id


class BadTable(Exception):
    """The reason that a text cannot be read as a table, and its line, or 0 for none."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.cause = cause
        self.line = line


def plain_lines(text: str) -> list[str]:
    """The lines of `text`, without what terminals, web pages and job launchers add."""
    # Markdown tables, quotes and comments add bars and marks, and `srun -l` a task's number.
    plain = _DECORATION.sub("", text).replace("|", " ")
    return [_TASK_LABEL.sub("", line.lstrip(" \t\xa0>#").rstrip()) for line in plain.splitlines()]
