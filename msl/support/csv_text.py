"""Writes rows as CSV in which text stays text, in a spreadsheet too."""

import csv
import io
from collections.abc import Iterable, Mapping

_FORMULA_STARTS = "=", "+", "-", "@"


def csv_text(rows: Iterable[Mapping[str, object]]) -> str:
    """A header of the rows' keys, in order of first appearance, and a line for each row.

    None and a missing key give an empty cell.
    """
    listed = list(rows)
    columns = list(dict.fromkeys(key for row in listed for key in row))
    if not columns:
        return ""
    lines: list[Iterable[object]] = [
        columns,
        *([row.get(column) for column in columns] for row in listed),
    ]
    return "".join(map(_line, lines))


def _line(cells: Iterable[object]) -> str:
    # The writer quotes the characters of its line end, so it is given both.
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(map(_cell, cells))
    return text.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: object) -> object:
    """The value, after an apostrophe if a spreadsheet would run it as a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
