"""Runs a custom collective's `check`, and turns what it says into a diagnostic."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from msl.compat.mistakes import raising_site
from msl.diagnostics import Diagnostic, Site, plural

_MOST_LINES = 5
_LONGEST_LINE = 200


class Verdict(NamedTuple):
    """What a check returned and printed. One that raises has failed, at `raised_at`."""

    passed: bool | None
    printed: str
    raised_at: Site | None = None

    def error(self, collective_name: str, site: Site | None) -> Diagnostic:
        lines = [line for line in self.printed.splitlines() if line.strip()]
        shown = [
            line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."
            for line in lines[:_MOST_LINES]
        ]
        if len(lines) > len(shown):
            shown.append(f"and {plural(len(lines) - len(shown), 'more line')}")
        message = f"the result fails {collective_name}.check()"
        return Diagnostic("wrong-result", message, self.raised_at or site, tuple(shown))


def run_check(check: Callable[[], object]) -> Verdict:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            result = check()
        return Verdict(None if result is None else bool(result), printed.getvalue())
    except Exception as error:
        # Checks fail by `assert`, and by reading the fields of a slot that is empty or a sum.
        cause = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
        return Verdict(False, f"{cause}\n{printed.getvalue()}", raising_site(error.__traceback__))
