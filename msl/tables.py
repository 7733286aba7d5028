"""Tables as aligned text."""

from collections.abc import Sequence


def table_text(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has `<` or `>` for each column. The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignment, widths, strict=True)).rstrip()
        for row in rows
    )
    return "\n".join(lines)
