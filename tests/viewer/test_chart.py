import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree, html

from msl.viewer.chart import Section, Series, SizeRange, chart_page, format_time, time_chart
from msl.viewer.markup import text_width, wrapped

SVG = {"s": "http://www.w3.org/2000/svg"}
MARKUP = '</svg><img src=x onerror="alert(1)"><!-- & \x00\ud800'


def lines(chart, role="schedule"):
    paths = etree.fromstring(chart).xpath(f"s:g[@class='{role}']/s:path[1]/@d", namespaces=SVG)
    return [re.findall(r"([ML])([\d.]+) ([\d.]+)", path) for path in paths]


def texts(chart):
    return etree.fromstring(chart).xpath("//s:text/text()", namespaces=SVG)


def test_equal_ratios_are_equal_distances():
    [line] = lines(time_chart([Series("a", [(1 << 10, 1.0), (1 << 20, 100.0), (1 << 15, 10.0)])]))
    (x0, y0), (x1, y1), (x2, y2) = [(float(x), float(y)) for _, x, y in line]
    assert x0 < x1 and x1 - x0 == pytest.approx(x2 - x1, abs=0.2)
    assert y0 > y1 and y1 - y0 == pytest.approx(y2 - y1, abs=0.2)


def test_a_point_lies_on_the_grid_lines_that_name_it():
    chart = time_chart([Series("a", [(1024, 3.0), (4096, 10.0), (1 << 16, 70.0)])])
    labels = {label.text: label for label in etree.fromstring(chart).iterfind("s:text", SVG)}
    _, x, y = lines(chart)[0][1]
    assert float(labels["4 KiB"].get("x")) == pytest.approx(float(x), abs=0.1)
    assert float(labels["10 \xb5s"].get("y")) == pytest.approx(float(y), abs=5)


def test_a_size_that_hangs_breaks_the_line():
    [line] = lines(time_chart([Series("a", [(1, 1.0), (2, 2.0), (4, None), (8, 3.0), (16, 4.0)])]))
    assert [move for move, _, _ in line] == ["M", "L", "M", "L"]


def test_ranges_are_labelled_and_those_outside_are_left_out():
    ranges = [SizeRange(0, 1 << 15, "ll.xml"), SizeRange(1 << 40, 1 << 41, "far.xml")]
    shown = texts(time_chart([Series("a", [(1024, 1.0), (1 << 20, 9.0)])], ranges=ranges))
    assert "ll.xml" in shown and "far.xml" not in shown


@given(
    st.lists(st.tuples(st.integers(0, 1 << 45), st.none() | st.floats(0, 1e12).map(math.floor))),
    st.text(),
)
def test_any_points_stay_inside_a_well_formed_chart(points, name):
    chart = time_chart([Series(name, points)], ranges=[SizeRange(0, 4096, name)])
    [line] = lines(chart)
    assert len(line) == sum(bool(size and time) for size, time in points)
    assert all(78 <= float(x) <= 850 and 20 <= float(y) <= 400 for _, x, y in line)


@given(st.text(st.characters(exclude_categories=["Cc"]), max_size=300), st.integers(40, 900))
def test_wrapping_loses_nothing_and_every_line_fits(text, width):
    rows = wrapped(text, width)
    assert "".join(rows) == text and all(text_width(row) <= width for row in rows)


def test_the_legend_keeps_the_caveat_of_a_long_name():
    chart = time_chart([Series("x" * 300, [(1, 1.0)], caveat="fault: race", is_faulty=True)])
    [legend] = etree.fromstring(chart).xpath("s:g[@class='legend']", namespaces=SVG)
    assert "".join(legend.itertext()).endswith("x\u2026 (fault: race)")


def test_markup_stays_text_on_a_page():
    series, ranges = [Series(MARKUP, [(1, 1.0), (9, 2.0)])], [SizeRange(1, 9, MARKUP)]
    section = Section(MARKUP, series, ranges, [MARKUP], [[MARKUP]], [MARKUP])
    page = html.fromstring(chart_page(MARKUP, [section], notes=[MARKUP]).encode())
    assert page.xpath("//img | //script | //comment()") == []
    for tag in "h1", "h2", "th", "td", "p":
        assert page.findtext(f".//{tag}") == MARKUP[:-2] + "\ufffd\ufffd"


@pytest.mark.parametrize(
    ("time_us", "text"),
    [(0.25, "0.25 \xb5s"), (12.34, "12.3 \xb5s"), (999.7, "1 ms"), (2.5e9, "2500 s")],
)
def test_times_have_three_digits(time_us, text):
    assert format_time(time_us) == text
