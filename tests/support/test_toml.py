import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError
from msl.support.toml import TomlFile, as_toml, check_integer, check_items, check_table, inside

TEXT = """\
a = '''
[b]
c = 1'''  # [d]
when = 2020-01-01 10:00:00
[b]
"x.y" . z = { c = "\\" ] }", d = [
  1,  # c = 2
  [2, 3],
] }
c = 3
[[nics]]
[[nics]]
name = ""
[nics.more]
Two-Words = true
"""


@pytest.mark.parametrize(
    ("path", "line"),
    [
        (("a",), 1),
        (("b",), 5),
        (("b", "c"), 10),
        (("b", "missing"), 5),
        (("b", "x.y", "z", "c"), 6),
        (("b", "x.y", "z", "d", 1, 0), 8),
        (("nics", 0, "name"), 11),
        (("nics", 1, "name"), 13),
        (("nics", 1, "more", "two-words"), 15),
        (("d",), 0),
    ],
)
def test_a_path_leads_to_its_line(path, line):
    file = TomlFile("a.toml", TEXT, "bad", str.lower)
    assert file.parse("test file")
    assert file.line(*path) == line


@given(st.dictionaries(st.text("a.=#[]{}\"'\\\n "), st.text("a.=#[]{},\"'\\\n "), min_size=1))
def test_no_text_misleads_the_search_for_a_line(table):
    text = "\n".join(f"{json.dumps(key)} = [{json.dumps(value)}]" for key, value in table.items())
    file = TomlFile("a.toml", text, "bad")
    assert [file.line(key, 0) for key in table] == list(range(1, len(table) + 1))


def test_an_error_has_the_path_the_line_and_the_value():
    file = TomlFile("a.toml", '[t]\nlist = [\n1,\n"x"]', "bad")
    table = file.parse("test file")["t"]
    with pytest.raises(MslError) as caught, file.checking("t"), inside("list"):
        check_items(table["list"], "integers", lambda item: check_integer(item, 1, 2000))
    wanted = 'a.toml:4: error[bad]: t.list[1] must be an integer from 1 to 2,000, not "x"'
    assert str(caught.value) == wanted
    with pytest.raises(MslError, match=r"2: .* t.list is not a known key; did you mean 'lists'"):  # noqa: SIM117
        with file.checking("t"):
            check_table(table, ["lists"])


def test_any_value_can_be_shown():
    assert as_toml([True, "\x1b\x9b"]) == '[true, "\\u001b "]'
    assert as_toml([1 << 100_000]) == "a list that cannot be shown"
    assert len(as_toml("x" * 1000)) == 60
