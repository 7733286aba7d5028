import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError
from msl.diagnostics import file_error, printable
from msl.support.inputs import decode_text, lines_of, read_bytes, read_text
from msl.support.safe_xml import line_of, parse_xml

UNMARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


# These pin `json.detect_encoding`, which Python does not document.
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", UNMARKED)
@given(rest=st.text())
def test_unicode_is_decoded_with_or_without_a_mark(encoding, mark, rest):
    assert decode_text(f"{mark}# {rest}".encode(encoding)) == f"# {rest}"


def test_windows_text_keeps_its_letters():
    assert decode_text('name = "Café – 1"'.encode("cp1252")) == 'name = "Café – 1"'  # noqa: RUF001


def test_a_cut_character_is_replaced():
    assert decode_text("abc".encode("utf-16")[:-1]) == "ab\ufffd"


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("encoding", [*UNMARKED, "utf-8-sig", "utf-16", "utf-32"])
def test_the_readers_agree(workdir, pack, encoding):
    data = "<a>\r\n\xa0é</a>".encode(encoding)
    (workdir / "file").write_bytes(pack(data))
    assert read_bytes("file") == data
    assert read_text("file", "a test file", "bad") == "<a>\n é</a>"
    assert list(lines_of("file", 1000)) == ["<a>\n", " é</a>"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_the_limit_is_exact_and_counts_decompressed_bytes(workdir, pack):
    (workdir / "log").write_bytes(pack(b"x" * 1024))
    assert list(lines_of("log", 1024)) == ["x" * 1024]
    with pytest.raises(MslError, match="over the limit of 1023 B"):
        list(lines_of("log", 1023))


def test_a_file_error_is_a_value_error_and_does_not_quote_the_file(script):
    error = file_error("bad", "it is wrong", script("secret", "a.txt"), 1, "try this")
    assert isinstance(error, MslError) and isinstance(error, ValueError)
    assert str(error) == "a.txt:1: error[bad]: it is wrong\n      try this"


def test_printable_text_has_no_control_characters():
    assert printable("é\x1b[0m\n") == "é [0m "
    assert printable("a\tb", "_") == "a_b"


def test_xml_is_parsed_without_its_entities_or_its_declared_encoding(script):
    head = '<?xml version="1.0" encoding="UTF-16"?>'
    entity = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{script("secret", "a.txt")}">]>'
    root = parse_xml(f'{head}{entity}\n<a xmlns="x" b="é">&e;</a>', "a.xml", "bad")
    assert (root.tag, root.get("b"), root.text, line_of(root)) == ("a", "é", None, 2)
    with pytest.raises(MslError, match=r"a.xml:2: error\[bad\]: this is not well-formed"):
        parse_xml("<a>\n</b>", "a.xml", "bad")
