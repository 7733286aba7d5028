"""Time against size as SVG, and small pages of such charts with tables."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import cycle, groupby
from typing import Literal, NamedTuple

from msl.support.units import format_size
from msl.viewer.markup import (
    INK,
    LEVEL_COLOURS,
    LINE_HEIGHT,
    MUTED,
    asset,
    document,
    element,
    escaped,
    label,
    picture,
    shortened,
    text_block,
    text_width,
    wrapped,
)

_GRID, _SHADES = "#e4e8ee", ("#edf3fa", "#faf4e8")
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
"""Okabe and Ito's, which stay apart with any colour blindness."""
_MARKERS = (
    "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0z",
    "m-3.2-3.2h6.4v6.4h-6.4z",
    "m0-4.4l4.2 7.4h-8.4z",
    "m0-4.4l4.4 4.4l-4.4 4.4l-4.4-4.4z",
    "m0 4.4l4.2-7.4h-8.4z",
)
_CROSS = "m-4-4l8 8m0-8l-8 8"
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 880, 78, 850, 30, 400
_LETTER, _LEGEND_ROW = 7, 22

Scale = Callable[[float], float]


class Series(NamedTuple):
    """A line through (bytes, microseconds); a time of None breaks it."""

    name: str
    points: Sequence[tuple[int, float | None]]
    role: Literal["schedule", "baseline", "bound"] = "schedule"
    hollow: Collection[int] = ()
    """Sizes to mark as ones at which the runtime would not select the file."""
    caveat: str = ""
    """A warning about the line. The legend gives it in full, however long the name is."""
    is_faulty: bool = False
    """Draws the line broken and with crosses, so that it cannot pass for a result."""


class SizeRange(NamedTuple):
    """A range of sizes to shade, in bytes. What lies outside the series' sizes is cut off."""

    low: int
    high: int
    label: str


class Section(NamedTuple):
    """Part of a page: a heading, a chart, a table and paragraphs, all optional plain text."""

    heading: str = ""
    series: Sequence[Series] = ()
    ranges: Sequence[SizeRange] = ()
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    notes: Sequence[str] = ()


def chart_page(title: str, sections: Sequence[Section], *, notes: Sequence[str] = ()) -> str:
    """A standalone page with no script. `notes` go under the title: say the calibration there."""
    parts = [element("h1", escaped(title)), *map(_paragraph, notes)]
    for section in sections:
        parts += [element("h2", escaped(section.heading))] if section.heading else []
        parts += [time_chart(section.series, ranges=section.ranges)] if section.series else []
        parts += [table(section.columns, section.rows)] if section.columns else []
        parts += map(_paragraph, section.notes)
    return document(title, element("main", "\n".join(parts), class_="report"), asset("base.css"))


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns whose cells mostly begin with a digit are set flush right."""
    styles = [
        "number" if 2 * sum(str(row[n])[:1].isdigit() for row in rows) > len(rows) else None
        for n in range(len(columns))
    ]

    def line(tag: str, cells: Sequence[object]) -> str:
        pairs = zip(cells, styles, strict=True)
        return element("tr", "".join(element(tag, escaped(c), class_=s) for c, s in pairs))

    body = "\n".join(line("td", row) for row in rows)
    return element("table", element("thead", line("th", columns)) + element("tbody", body))


def time_chart(
    series: Sequence[Series], *, ranges: Sequence[SizeRange] = (), title: str = ""
) -> str:
    """An `svg` element with logarithmic axes. It can be inlined, or saved as a file."""
    points = [(size, time) for line in series for size, time in line.points if _fits(size, time)]
    sizes = [size for line in series for size, _ in line.points if size > 0] or [1]
    times = [time for _, time in points if time] or [1.0]
    low, high = min(sizes) / 1.3, max(sizes) * 1.3
    fastest, slowest = min(times) / 1.5, max(times) * 1.5
    x, y = _log_scale(low, high, _LEFT, _RIGHT), _log_scale(fastest, slowest, _BOTTOM, _TOP)
    styles = list(_styles(series))
    legend, height = _legend(series, styles)
    heading = wrapped(title, _RIGHT - _LEFT)
    headroom = LINE_HEIGHT * len(heading[1:])
    parts = [
        text_block(heading, _LEFT, _TOP - 12 - headroom, font_weight=600),
        *_shades(ranges, low, high, x),
        *_size_axis(low, high, x),
        *_time_axis(fastest, slowest, y),
        *reversed([_line(line, style, x, y) for line, style in zip(series, styles, strict=True)]),
        legend,
    ]
    description = "Predicted time against size"
    return picture("\n".join(parts), _WIDTH, height, description, "chart", headroom)


def format_time(time_us: float) -> str:
    """Three significant digits, in the unit that suits."""
    # A time that rounds up to 1000 takes the next unit.
    units = (pair for pair in ((1e6, "s"), (1e3, "ms")) if time_us >= pair[0] * 0.9995)
    unit, name = next(units, (1, "\xb5s"))
    return f"{float(f'{time_us / unit:.3g}'):g} {name}"


class _Style(NamedTuple):
    """The look of one series. `marker` is an SVG path that is drawn at each point."""

    colour: str
    dashes: str | None
    marker: str | None


def _styles(series: Sequence[Series]) -> Iterator[_Style]:
    own = zip(cycle(_COLOURS), cycle(_MARKERS))
    for line in series:
        if line.role == "schedule":
            colour, marker = next(own)
            yield _Style(colour, "2 6", _CROSS) if line.is_faulty else _Style(colour, None, marker)
        elif line.role == "baseline":
            yield _Style(INK, "7 4", None)
        else:
            yield _Style(MUTED, "1 4", None)


def _fits(size: int, time: float | None) -> bool:
    """Whether a point can be drawn on logarithmic axes."""
    return size > 0 and time is not None and 0 < time < math.inf


def _log_scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * math.log(value / low) / math.log(high / low)


def _paragraph(text: str) -> str:
    return element("p", escaped(text), class_="note")


def _shortened(text: str, width: float) -> str:
    return shortened(text, int(width // _LETTER))


def _shades(ranges: Sequence[SizeRange], low: float, high: float, x: Scale) -> Iterator[str]:
    for (first, last, name), shade in zip(ranges, cycle(_SHADES), strict=False):
        if last < low or first > high:
            continue
        left, right = x(max(first, low)), x(min(last, high))
        width, hint = max(right - left, 1.0), element("title", escaped(name))
        yield element("rect", hint, x=left, y=_TOP, width=width, height=_BOTTOM - _TOP, fill=shade)
        if len(name) * _LETTER <= width:
            yield label(name, left + width / 2, _TOP + 17, fill=MUTED, font_size=12)
        elif width >= 13:
            turn = f"translate({left + width / 2 + 4:.1f} {_TOP + 7}) rotate(-90)"
            text = _shortened(name, _BOTTOM - _TOP)
            yield label(text, 0, 0, "end", transform=turn, fill=MUTED, font_size=12)


def _size_axis(low: float, high: float, x: Scale) -> Iterator[str]:
    powers = range(max(0, math.ceil(math.log2(low))), math.floor(math.log2(high)) + 1)
    stride = next((n for n in (1, 2, 5) if len(powers) <= 13 * n), 10)
    ticks = [1 << power for power in powers if power % stride == 0]
    for size in ticks or [round(math.sqrt(low * high))]:
        yield element("path", d=f"M{x(size):.1f} {_TOP}V{_BOTTOM + 5}", stroke=_GRID)
        yield label(format_size(size), x(size), _BOTTOM + 20, fill=MUTED, font_size=12)
    yield element("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", stroke=MUTED, fill="none")
    yield label("Size", (_LEFT + _RIGHT) / 2, _BOTTOM + 42)


def _time_axis(low: float, high: float, y: Scale) -> Iterator[str]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for time in (10.0**n * m for n in decades for m in ((1, 2, 5) if len(decades) < 5 else (1,))):
        if low <= time <= high:
            yield element("path", d=f"M{_LEFT + 1} {y(time):.1f}H{_RIGHT}", stroke=_GRID)
            yield label(format_time(time), _LEFT - 8, y(time) + 4, "end", fill=MUTED, font_size=12)
    turn = f"translate(16 {(_TOP + _BOTTOM) // 2}) rotate(-90)"
    yield label("Predicted time", 0, 0, transform=turn)


def _stroke(path: str, style: _Style) -> str:
    return element(
        "path",
        d=path,
        fill="none",
        stroke=style.colour,
        stroke_width=2.2 if style.marker else 1.7,
        stroke_dasharray=style.dashes,
        stroke_linecap="round",
        stroke_linejoin="round",
    )


def _marker(x: float, y: float, style: _Style, fill: str, hint: str = "") -> str:
    path = f"M{x:.1f} {y:.1f}{style.marker or _MARKERS[0]}"
    stroke = None if fill == "transparent" else style.colour
    return element("path", hint, d=path, fill=fill, stroke=stroke, stroke_width=1.3)


def _line(line: Series, style: _Style, x: Scale, y: Scale) -> str:
    path, markers = "", []
    for fits, group in groupby(sorted(line.points, key=lambda p: p[0]), lambda p: _fits(*p)):
        run = [(size, time) for size, time in group if fits and time]
        for number, (size, time) in enumerate(run):
            path += f"{'L' if number else 'M'}{x(size):.1f} {y(time):.1f}"
            words = f"{line.name}: {format_time(time)} at {format_size(size)}"
            words += f" ({line.caveat})" if line.caveat else ""
            fill = style.colour if style.marker or len(run) == 1 else "transparent"
            fill = "#fff" if size in line.hollow else fill
            markers.append(_marker(x(size), y(time), style, fill, element("title", escaped(words))))
    return element("g", _stroke(path, style) + "".join(markers), class_=line.role)


def _legend(series: Sequence[Series], styles: Sequence[_Style]) -> tuple[str, int]:
    """The legend under the axes, and the chart's height with it."""
    entries = list(zip(series, styles, strict=True))
    fills = [style.colour for style in styles]
    if any(line.hollow for line in series):
        entries.append((Series("not selected at this size", ()), _Style(MUTED, None, _MARKERS[0])))
        fills.append("#fff")
    parts, left, top, bottom = [], _LEFT, _BOTTOM + 70, _BOTTOM + 70
    for (line, style), fill in zip(entries, fills, strict=True):
        text, colour = _shortened(line.name, _RIGHT - _LEFT - 40), None
        if line.caveat:
            text += f" ({line.caveat})"
            colour = LEVEL_COLOURS["fault" if line.is_faulty else "warning"]
        rows = wrapped(text, _RIGHT - _LEFT - 40)
        width = 46 + round(max(map(text_width, rows), default=0))
        if left > _LEFT and left + width > _WIDTH:
            left, top = _LEFT, bottom + _LEGEND_ROW
        parts.append(_stroke(f"M{left} {top}h26", style))
        parts += [_marker(left + 13, top, style, fill)] if style.marker else []
        if len(rows) > 1:
            parts.append(text_block(rows, left + 34, top + 4.5, fill=colour))
        else:
            parts.append(label(text, left + 34, top + 4.5, "start", fill=colour))
        left += width
        bottom = max(bottom, top + LINE_HEIGHT * len(rows[1:]))
    return element("g", "".join(parts), class_="legend"), bottom + 18
