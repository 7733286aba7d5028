"""HTML and SVG as text, in which whatever a user wrote stays text."""

import base64
import hashlib
import html
import re
from importlib.resources import files

INK, MUTED = "#1b2430", "#5b6675"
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


def picture(markup: str, width: float, height: float, description: str, kind: str) -> str:
    """An `svg` element that needs no style sheet, so that it can also be saved as a file."""
    width, height = round(width), round(height)
    return element(
        "svg",
        element("rect", width=width, height=height, fill="#fff") + markup,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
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
