"""HTML and SVG as text, in which whatever a user wrote stays text."""

import base64
import hashlib
import html
import re
import textwrap
import unicodedata
from importlib.resources import files

INK, MUTED = "#1b2430", "#5b6675"
LEVEL_COLOURS = {"fault": "#b83a00", "warning": "#7d5400"}
LINE_HEIGHT = 17
_FONT = "Inter, 'Helvetica Neue', Helvetica, Arial, 'Liberation Sans', sans-serif"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def legal(text: str) -> str:
    """`text` without the characters that XML or UTF-8 cannot hold."""
    return _NOT_IN_XML.sub("\ufffd", text)


def escaped(text: object) -> str:
    return html.escape(legal(str(text)))


def element(name: str, markup: str = "", /, **attributes: object) -> str:
    """`font_size=1` is written as `font-size="1"`, and None leaves an attribute out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escaped(_short(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{written}>{markup}</{name}>"


def label(text: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> str:
    return element("text", escaped(text), x=x, y=y, text_anchor=anchor, **attributes)


def shortened(text: str, letters: int = 120) -> str:
    return text if len(text) <= letters else text[: max(0, letters - 1)] + "\u2026"


def text_width(text: str) -> float:
    """A generous estimate at the pictures' font size, as the reader's font is not known."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" or letter in "MWmw@" for letter in text)
    capitals = sum(letter.isupper() or letter.isdigit() for letter in text)
    return 7.2 * len(text) + 6 * wide + 2.5 * capitals


def wrapped(text: str, width: float) -> list[str]:
    """Lines no wider than `width`, which joined give `text` again."""
    for columns in range(int(width / 7), 1, -1):
        lines = textwrap.wrap(text, columns, drop_whitespace=False, break_on_hyphens=False)
        if all(text_width(line) <= width for line in lines):
            return lines
    return list(text)


def text_block(lines: list[str], x: float, y: float, **attributes: object) -> str:
    """A `text` element of several lines, the first of which is at `y`."""
    rows = (
        element("tspan", escaped(line), x=x, y=y + number * LINE_HEIGHT)
        for number, line in enumerate(lines)
    )
    return element("text", "".join(rows), **attributes)


def picture(
    markup: str, width: float, height: float, description: str, kind: str, headroom: int = 0
) -> str:
    """An `svg` element that needs no style sheet, so that it can also be saved as a file.

    It reaches `headroom` above y = 0, for a heading of several lines.
    """
    width, height = round(width), round(height) + headroom
    return element(
        "svg",
        element("rect", y=-headroom, width=width, height=height, fill="#fff") + markup,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 {-headroom} {width} {height}",
        width=width,
        height=height,
        class_=kind,
        role="img",
        aria_label=description,
        font_family=_FONT,
        font_size=13,
        fill=INK,
    )


def asset(name: str) -> str:
    return files("msl.viewer").joinpath(name).read_text(encoding="utf-8")


def document(title: str, body: str, style: str, script: str = "") -> str:
    """A whole page. Its policy lets the browser fetch nothing and run no script but `script`.

    It is all ASCII, so it comes through any pipe, locale or wrongly declared encoding.
    """
    script = re.sub("[\x80-\uffff]", lambda match: f"\\u{ord(match[0]):04x}", script)
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        element("title", escaped(title)),
        element("style", style),
        "</head>",
        element("body", body + (element("script", script) if script else "")),
        "</html>\n",
    ]
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _short(value: object) -> object:
    return f"{round(value, 2):g}" if isinstance(value, float) else value
