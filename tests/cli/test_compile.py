import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import program_text
from tools.oracle.xml_interpreter import faults

CHECKOUT = Path(__file__).resolve().parents[2]
ECHO = "import sys; print(sys.argv[1:])\n" + program_text()


def in_new_process(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "msl", *arguments],
        env=os.environ | {"PYTHONPATH": str(CHECKOUT)} | environment,
        capture_output=True,
        check=False,
    )


def test_standard_output_holds_sound_xml_and_nothing_else(mslc, script):
    outcome = mslc("compile", script(program_text()))
    assert outcome.out.startswith("<algo ")
    assert outcome.out.endswith("</algo>\n")
    assert faults(outcome.out) == set()


def test_the_header_has_all_ten_attributes(mslc, script):
    assert mslc("compile", script(program_text())).header == {
        "name": "test",
        "proto": "Simple",
        "nchannels": "1",
        "nchunksperloop": "1",
        "ngpus": "2",
        "coll": "allreduce",
        "inplace": "1",
        "outofplace": "0",
        "minBytes": "0",
        "maxBytes": str((128 << 20) + 1),  # msccl's bound is exclusive
    }


def test_the_note_says_when_the_runtime_selects_the_file(mslc):
    note = mslc("compile", "allreduce_ring", "--min-bytes", "1K", "--max-bytes=2 MB").err
    for words in "8 ranks", "in place", "1 KiB to 2 MiB", "divisible by 8", "MSCCL_XML_FILES=":
        assert words in note


@pytest.mark.parametrize("words", [("compile", "-q"), ("-q", "compile"), ("compile", "--quiet")])
def test_quiet_silences_the_note(mslc, words):
    outcome = mslc(*words, "allreduce_ring")
    assert (outcome.status, outcome.err) == (0, "")


def test_quiet_keeps_warnings(mslc, script):
    outcome = mslc("compile", "-q", script(program_text(name="a&b")))
    assert outcome.codes("warning") == ["name-changed"]


def test_whatever_a_script_prints_goes_to_standard_error(script):
    prints = """
import atexit, os, subprocess, sys
print("by print")
print("by the real stdout", file=sys.__stdout__)
os.write(1, b"by descriptor")
subprocess.run([sys.executable, "-S", "-c", "print('by a child')"])
"""
    done = in_new_process("compile", script(prints + program_text()))
    assert faults(done.stdout.decode()) == set()
    assert b"by " not in done.stdout
    for words in b"by print", b"by the real stdout", b"by descriptor", b"by a child":
        assert words in done.stderr


def test_what_a_script_prints_at_exit_stays_out_of_the_xml(script):
    text = "import atexit; atexit.register(print, 'goodbye')\n" + program_text()
    assert in_new_process("compile", script(text)).stdout.endswith(b"</algo>\n")


def test_a_script_may_close_its_standard_output(script):
    done = in_new_process("compile", script("import sys; sys.stdout.close()\n" + program_text()))
    assert (done.returncode, done.stdout[-8:]) == (0, b"</algo>\n")


def test_with_standard_error_closed_the_note_stays_out_of_the_xml():
    command = ["sh", "-c", '"$0" -m msl compile allreduce_ring 2>&-', sys.executable]
    assert subprocess.run(command, capture_output=True, check=True).stdout.endswith(b"</algo>\n")


def test_equal_input_gives_equal_bytes_whatever_the_hash_seed(script):
    body = """
        for r in range(4):
            total = chunk(r, Buffer.input, r)
            for peer, name in zip(range(r + 1, r + 4), ["x", ("y", 1), frozenset("abc")]):
                total.reduce(chunk(peer % 4, Buffer.input, r).copy(r, name))
            for peer in range(4):
                total.copy(peer, Buffer.output)
    """
    name = script(program_text(body, "AllReduce(4, 4)", "fully_connected(4)", options=", 2"))
    first, second = (in_new_process("compile", name, PYTHONHASHSEED=seed) for seed in "12")
    assert first.returncode == 0
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)


def test_the_process_ends_with_the_status_of_the_command(workdir):
    assert in_new_process("compile", "absent.py").returncode == 1


def test_an_output_file_gets_what_standard_output_would(mslc, workdir):
    outcome = mslc("compile", "allreduce_ring", "-o", "a b.xml")
    assert (outcome.status, outcome.out) == (0, "")
    assert os.listdir() == ["a b.xml"]
    assert (workdir / "a b.xml").read_text() == mslc("compile", "allreduce_ring", "-o", "-").out


@pytest.mark.parametrize("text", ["1 / 0", program_text("pass"), program_text(options=", 5000")])
def test_a_failed_command_leaves_an_existing_output_untouched(mslc, script, workdir, text):
    (workdir / "out.xml").write_text("precious")
    assert mslc("compile", script(text), "-o", "out.xml").status == 1
    assert (workdir / "out.xml").read_text() == "precious"
    assert sorted(os.listdir()) == ["out.xml", "script.py"]


@pytest.mark.parametrize("output", ["absent/out.xml", "."])
def test_an_output_that_cannot_be_written_is_an_error(mslc, output):
    outcome = mslc("compile", "allreduce_ring", "-o", output)
    assert (outcome.status, outcome.out, outcome.codes("error")) == (1, "", ["io"])


def test_the_output_is_relative_to_where_the_command_started(mslc, script, workdir):
    text = "import os; os.mkdir('sub'); os.chdir('sub')\n" + program_text()
    assert mslc("compile", script(text), "-o", "out.xml").status == 0
    assert (workdir / "out.xml").exists()


def test_the_output_may_not_replace_the_script(mslc, script, workdir):
    assert mslc("compile", script(program_text()), "-o", "./script.py").status == 2
    assert (workdir / "script.py").read_text() == program_text()


@pytest.mark.parametrize(
    "words",
    [
        "",
        "frobnicate",
        "compile",
        "compile --bogus allreduce_ring",
        "compile allreduce_ring -o",
        "compile allreduce_ring --target nccl",
        "compile allreduce_ring --emit pdf",
        "compile allreduce_ring --max-bytes lots",
        "compile allreduce_ring --max-bytes 0",
        "compile allreduce_ring --min-bytes=-1",
        "compile allreduce_ring --min-bytes 2M --max-bytes 1M",
        "compile allreduce_ring --ranks many",
        "compile allreduce_ring --rank 4",
        "compile allreduce_ring --max 1M",
        "compile allreduce_ring 8",
        "list extra",
        "list --js",
    ],
)
def test_wrong_usage_exits_with_2(mslc, words):
    outcome = mslc(*words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert "usage:" in outcome.err


def test_an_empty_size_range_is_refused(mslc):
    outcome = mslc("compile", "allreduce_ring", "--min-bytes", "1G")
    assert (outcome.status, outcome.out) == (1, "")
    assert "--max-bytes" in outcome.err


@pytest.mark.parametrize("words", ["--max 1", "--prog x --skip", "-ordered", "-qq", "4 -1"])
def test_words_that_only_resemble_mslc_flags_go_to_the_script(mslc, script, words):
    outcome = mslc("compile", script(ECHO), *words.split())
    assert outcome.header["name"] == "test"
    assert f"{words.split()}\n" in outcome.err


def test_everything_after_two_dashes_goes_to_the_script(mslc, script):
    theirs = ["-o", "x", "--target", "y", "--debug", "--", "-q"]
    outcome = mslc("compile", script(ECHO), "1", "--min-bytes", "8", "--", *theirs)
    assert outcome.header["minBytes"] == "8"
    assert f"{['1', *theirs]}\n" in outcome.err


def test_a_mistyped_flag_that_the_script_never_reads_gets_a_warning(mslc, script):
    outcome = mslc("compile", script(program_text()), "--max-byte", "1M")
    assert (outcome.status, outcome.codes("warning")) == (0, ["unused-arguments"])
    assert "--max-byte 1M" in outcome.err


@pytest.mark.parametrize(
    "use", ["argparse.ArgumentParser().parse_known_args()", "len(argv)", "argv.pop()", "1 in argv"]
)
def test_arguments_that_the_script_looks_at_get_no_warning(mslc, script, use):
    text = f"import argparse; from sys import argv; {use}\n" + program_text()
    outcome = mslc("compile", script(text), "-q", "--anything")
    assert (outcome.status, outcome.err) == (0, "")


def test_a_complaint_of_the_scripts_own_parser_is_wrong_usage(mslc, script):
    outcome = mslc("compile", script("import argparse; argparse.ArgumentParser().parse_args()"), 1)
    assert (outcome.status, outcome.out) == (2, "")


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--help", "compile"),
        ("--version", "mslc "),
        ("compile --help", "--skip-result-check"),
        ("compile allreduce_halving_doubling --help", "--ways"),
    ],
)
def test_help_goes_to_standard_output(mslc, words, shown):
    outcome = mslc(*words.split())
    assert (outcome.status, outcome.err) == (0, "")
    assert shown in outcome.out


@pytest.mark.parametrize(("choice", "name"), [("a", "a"), ("b", "b"), ("1", "a"), ("2", "b")])
def test_a_program_is_picked_by_name_or_by_number(mslc, script, choice, name):
    text = program_text(name="a") + program_text(name="b")
    assert mslc("compile", script(text), "--program", choice).header["name"] == name


@pytest.mark.parametrize("choice", ["0", "2", "other", ""])
def test_picking_a_program_that_is_not_there_lists_those_that_are(mslc, script, choice):
    outcome = mslc("compile", script(program_text()), "--program", choice)
    assert (outcome.status, outcome.out, outcome.codes("error")) == (1, "", ["no-program"])
    assert "1: test" in outcome.err


def test_emit_trace_shows_each_move_with_its_line(mslc, script):
    assert mslc("compile", script(program_text()), "--emit", "trace").out.splitlines()[1:] == [
        "0:input[0] += 1:input[0]  # script.py:3",
        "1:input[0] = 0:input[0]  # script.py:3",
    ]


def test_emit_schedule_shows_steps_rather_than_xml(mslc, script):
    outcome = mslc("compile", script(program_text()), "--emit", "schedule")
    assert outcome.status == 0
    assert "script.py:3" in outcome.out
    assert "<algo" not in outcome.out


SAVED_AS = pytest.mark.parametrize(
    ("start", "encoding", "newline"),
    [
        ("", "utf-8-sig", "\n"),
        ("", "utf-8", "\r\n"),
        ("", "utf-8", "\r"),
        ("", "utf-8-sig", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("\ufeff", "utf-16-be", "\n"),
        ("\ufeff# coding: utf-16", "utf-16-le", "\n"),
        ("", "utf-16-le", "\r\n"),
        ("", "utf-32", "\n"),
        ("# coding: latin-1", "latin-1", "\n"),
    ],
)


@SAVED_AS
def test_how_a_script_is_saved_does_not_change_its_xml(mslc, script, start, encoding, newline):
    text = program_text() + "assert len('é') == 1\n"
    saved = script(f"{start}\n{text}", "saved.py", encoding, newline)
    assert mslc("compile", saved)[:2] == (0, mslc("compile", script(text)).out)


@SAVED_AS
def test_an_error_quotes_its_line_however_it_is_saved(mslc, script, start, encoding, newline):
    name = script(f"{start} # one\n'é' + 1\n", "saved.py", encoding, newline)
    first, quoted = mslc("compile", name).err.splitlines()
    assert first.startswith("saved.py:2: error[script-exception]")
    assert quoted == "    2 | 'é' + 1"


@pytest.mark.parametrize(
    "content", [b"\x00\x01\x02", b"x = '\xe9'\n", b"\x1f\x8b\x08", b"\xff\xfe("]
)
def test_a_file_that_is_not_python_is_an_error_in_that_file(mslc, workdir, content):
    (workdir / "odd.py").write_bytes(content)
    outcome = mslc("compile", "odd.py")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("odd.py:")


@pytest.mark.parametrize(
    "name",
    ['a" coll="x', "<a>&amp;", "", "x" * 1000, "é" * 63, "a\nb\0", "\udc80", "back\\", "2D", "-->"],
    ids=lambda name: ascii(name[:12]),
)
def test_a_hostile_program_name_is_made_safe_with_a_warning(mslc, script, name):
    outcome = mslc("compile", script(program_text(name=name)))
    assert 0 < len(outcome.header["name"].encode()) <= 63
    assert outcome.codes("warning") == ["name-changed"]
    assert faults(outcome.out) == set()


def test_list_names_every_file_of_the_library(mslc):
    files = sorted(path.stem for path in (CHECKOUT / "algorithms").glob("[!_]*.py"))
    listed = json.loads(mslc("list", "--json").out)["algorithms"]
    assert [entry["name"] for entry in listed] == files


def test_list_gives_each_algorithm_a_summary(mslc):
    text = mslc("list").out
    for entry in json.loads(mslc("list", "--json").out)["algorithms"]:
        assert entry["summary"].endswith(".")
        assert any(entry["name"] in line and entry["summary"] in line for line in text.split("\n"))


def test_a_script_that_asks_for_its_own_xml_gets_the_commands_target(mslc, script, workdir):
    name = script("""
        from msccl.language.collectives import *
        from msccl.topologies import fully_connected
        with MSCCLProgram("own", fully_connected(2), AllReduce(2, 1, True), 1) as program:
            chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0))
        with open("own.xml", "w") as file:
            file.write(program.generate_xml())
    """)
    outcome = mslc("compile", name, "--target", "rccl", "--skip-result-check")
    assert outcome.status == 0
    assert (workdir / "own.xml").read_text() == outcome.out
