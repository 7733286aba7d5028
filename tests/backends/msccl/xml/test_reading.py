import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError, compile_program, repair_file, verify_file
from msl.backends.msccl.xml import reader
from msl.backends.msccl.xml.builder import c_number
from msl.backends.msccl.xml.reader import read_xml
from msl.backends.msccl.xml.writer import to_xml
from msl.support import inputs
from tests.support.handmade import swap_and_add
from tools.oracle.programs import random_program

GOOD = swap_and_add()
HANGS = swap_and_add(3)

REJECTED = {
    "an XML declaration": lambda xml: '<?xml version="1.0" encoding="UTF-16"?>\n' + xml,
    "an XML declaration ": lambda xml: '\n<?xml version="1.0" ?>' + xml,
    "a byte-order mark ": lambda xml: "\ufeff<!-- x --y -->" + xml.replace("<gpu", '<gpu a="b&c"'),
    "a DOCTYPE": lambda xml: "<!DOCTYPE algo>\n" + xml,
    "a byte-order mark": lambda xml: "\ufeff" + xml,
    "a tab between tags": lambda xml: xml.replace("<step", "\t<step"),
    "a tab inside a tag": lambda xml: xml.replace(" cnt=", "\tcnt="),
    "lacks the attribute 'cnt'": lambda xml: xml.replace(" cnt=", " \tcnt="),
    "a line break inside a tag": lambda xml: xml.replace(" cnt=", "\r\n cnt="),
    "spaces around `=`": lambda xml: xml.replace("cnt=", "cnt = "),
    "single quotes": lambda xml: xml.replace('"', "'"),
    "text between tags": lambda xml: xml + "Rank 0 chunk 1 is incorrect\n",
    "a comment": lambda xml: "<!--a=b-->" + xml,
    "over 255 bytes": lambda xml: xml.replace("<algo", f'<algo note="{"x" * 256}"'),
    "it keeps 16": lambda xml: xml.replace(" cnt=", " " * 12 + "cnt="),
    "UTF-16": lambda xml: xml.encode("utf-16"),
    "UTF-16 ": lambda xml: xml.encode("utf-16-be"),
}
ACCEPTED = {
    "CRLF": lambda xml: xml.replace("\n", "\r\n"),
    "CR": lambda xml: xml.replace("\n", "\r"),
    "one line": lambda xml: xml.replace("\n", ""),
    "comments": lambda xml: "<!-- a=b -- <c> -->" + xml.replace("</tb>", "</tb><!---->"),
    "space before the end": lambda xml: xml.replace("/>", " />"),
    "long form": lambda xml: xml.replace("/>", "></step>"),
    "unknown element": lambda xml: xml.replace("<tb ", "<note><step/></note><tb "),
    "raw markup in a value": lambda xml: xml.replace("<algo", "<algo note=\"a & <b> 'é'\""),
    "a wrong name closing a skipped element": lambda xml: xml.replace("<tb ", "<a></b><tb "),
    "first attribute wins": lambda xml: xml.replace("/>", ' cnt="50"/>'),
    "octal and hex": lambda xml: xml.replace('s_chunks="40"', 's_chunks="0x28"'),
    "a second algo": lambda xml: xml + xml,
    "gzip": lambda xml: gzip.compress(xml.encode()),
    "xz": lambda xml: lzma.compress(xml.encode()),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file.xml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def faults_of(path):
    return [f for f in verify_file(path, target="msccl").findings["msccl"] if f.is_fault]


@pytest.mark.parametrize("cause", REJECTED)
def test_what_the_scanner_rejects_is_a_loading_fault_and_is_still_analysed(saved, cause):
    lexical, hang = faults_of(saved(REJECTED[cause](HANGS)))
    assert (lexical.code, hang.code) == ("load", "deadlock")
    assert cause.strip() in lexical.diagnostic.message


@pytest.mark.parametrize("form", ACCEPTED)
def test_what_the_scanner_accepts_is_no_fault(saved, form):
    assert faults_of(saved(ACCEPTED[form](GOOD))) == []
    assert [finding.code for finding in faults_of(saved(ACCEPTED[form](HANGS)))] == ["deadlock"]


@pytest.mark.parametrize("form", REJECTED | ACCEPTED)
def test_every_form_compiles_to_the_same_clean_file(saved, form):
    clean = repair_file(saved(GOOD)).xml
    assert repair_file(saved((REJECTED | ACCEPTED)[form](GOOD))).xml == clean


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
def test_lines_are_right_far_into_a_file(saved, prefix):
    *_, hang = faults_of(saved(prefix + HANGS.replace("<gpu", "\n" * 70000 + "<gpu", 1)))
    assert hang.diagnostic.site.line == 70004


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        ("", "not-xml", "empty"),
        ("\ufeff \n", "not-xml", "empty"),
        ("print('hello')\n", "not-xml", "not XML"),
        (b"\x89PNG\r\n\x1a\n", "not-xml", "not XML"),
        (GOOD[:400], "not-xml", "cut short"),
        (GOOD.replace("</algo>", ""), "not-xml", "cut short"),
        (gzip.compress(GOOD.encode(), mtime=0)[:-20], "not-xml", "damaged or cut"),
        (lzma.compress(GOOD.encode())[:-40], "not-xml", "damaged or cut"),
        ('<system version="1"/>', "not-msccl", "no top-level <algo>"),
        (GOOD.replace('ngpus="2"', 'ngpus="2000000000"'), "limit", "ranks"),
        (GOOD.replace('nchunksperloop="1"', 'nchunksperloop="1000000000"'), "limit", "chunks"),
        (GOOD.replace('s_chunks="40"', 's_chunks="1000000000"'), "limit", "scratch"),
        ("<a>" * 100000, "limit", "nesting"),
        ("\ufeff" + "<a>" * 100000, "limit", "nesting"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_unreadable_input_gets_one_line(saved, content, code, words):
    with pytest.raises(MslError, match=words) as caught:
        verify_file(saved(content))
    assert caught.value.code == code
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_the_size_limit_counts_decompressed_bytes(saved, monkeypatch, pack):
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 1 << 16)
    with pytest.raises(MslError, match="over the limit of 64 KiB"):
        verify_file(saved(pack(GOOD.encode() + b" " * (1 << 16))))


def test_a_large_compressed_file_is_read_whole(saved, monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE", 64)
    monkeypatch.setattr(inputs, "_DECOMPRESSED_MEMORY", 200)
    assert faults_of(saved(gzip.compress(GOOD.encode()))) == []


def test_too_many_elements_are_refused(saved, monkeypatch):
    monkeypatch.setattr(reader, "MAX_TAGS", 10)
    with pytest.raises(MslError, match="16 tags"):
        verify_file(saved(GOOD))


def test_external_entities_are_not_read(saved, tmp_path):
    (tmp_path / "extra.xml").write_text('<gpu id="0" i_chunks="1" o_chunks="1" s_chunks="1"/>')
    doctype = f'<!DOCTYPE algo [<!ENTITY extra SYSTEM "{(tmp_path / "extra.xml").as_uri()}">]>'
    [finding] = faults_of(saved(doctype + GOOD.replace("</algo>", "&extra;</algo>")))
    assert "DOCTYPE" in finding.diagnostic.message


@pytest.mark.parametrize(
    ("text", "number"),
    [("010", 8), ("0x10", 16), ("abc", 0), (" -7px", -7), ("09", 0), ("9" * 99, 2**63 - 1)],
)
def test_numbers_are_read_as_c_reads_them(text, number):
    assert c_number(text) == number


@given(st.randoms(use_true_random=True))
def test_reading_and_writing_again_gives_the_same_text(rng):
    xml = compile_program(random_program(rng, 6, shape="plain").program).xml
    assert to_xml(read_xml(xml.encode(), "file.xml").schedule) == xml
