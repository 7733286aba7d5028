"""Every kind of mistake, as the user meets it: through `mslc compile`."""

import re
import tracemalloc

import pytest

from tests.support.command import EXCHANGE, program_text
from tools.oracle.xml_interpreter import faults

OUT_OF_PLACE = "AllReduce(2, 4)"


@pytest.fixture
def rejected(mslc, script):
    """Checks the form that every error has, and returns its text without the quoted lines."""

    def check(text, line, code, *arguments):
        outcome = mslc("compile", script(text), *arguments)
        assert (outcome.status, outcome.out) == (1, "")
        first, quoted = outcome.err.splitlines()[:2]
        assert first.startswith(f"script.py:{line}: error[{code}]: ")
        assert quoted == f"{line:5} | {text.splitlines()[line - 1]}"
        assert "Traceback" not in outcome.err
        assert "msl/" not in outcome.err
        return re.sub(r"(?m)^ *\d+ \| .*\n", "", outcome.err)

    return check


@pytest.mark.parametrize(
    ("statement", "code", "words"),
    [
        ("chunk(2, Buffer.input, 0)", "bad-rank", "rank 2 is not among the topology's 2 ranks"),
        ("chunk(-1, Buffer.input, 0)", "bad-rank", "rank -1 is not among"),
        ("chunk(0, Buffer.input, 0).copy(2)", "bad-rank", "rank 2 is not among"),
        ("chunk(0, Buffer.input, 0).copy(-1, 'tmp')", "bad-rank", "rank -1 is not among"),
        ("chunk(0, Buffer.input, 4)", "bad-index", "input[4] is out of range: that buffer has 4"),
        ("chunk(0, Buffer.input, 3, 2)", "bad-index", "input[3:5] is out of range"),
        ("chunk(0, Buffer.input, -1)", "bad-index", "negative"),
        ("chunk(0, Buffer.input, 0).copy(1, Buffer.output, 4)", "bad-index", "rank 1 output[4]"),
        ("chunk(0, Buffer.input, 0).copy(1, Buffer.output, -1)", "bad-index", "negative"),
        ("chunk(0, Buffer.input, 0).copy(1, 'tmp', -2)", "bad-index", "negative"),
        ("chunk(0, Buffer.input, 4 / 2)", "bad-argument", "an index must be an integer"),
        ("chunk('0', Buffer.input, 0)", "bad-argument", "a rank must be an integer"),
        ("chunk(0, Buffer.input, 0, 0)", "bad-argument", "a size must be at least 1"),
        ("chunk(0, [], 0)", "bad-argument", "cannot name a buffer"),
        ("chunk(0, Buffer.output, 1).copy(1)", "unwritten", "rank 0 output[1] is read before"),
        ("chunk(0, 'tmp', 0)", "unwritten", "scratch 'tmp'[0] is used before"),
        ("chunk(0, 'input', 0)", "unwritten", "Buffer.input"),
        ("chunk(0, Buffer.output, 0).reduce(chunk(1, Buffer.input, 0))", "unwritten", "output[0]"),
        ("chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.output, 0))", "unwritten", "rank 1"),
        ("chunk(0, Buffer.input, 0).reduce(1)", "bad-argument", "takes a reference"),
        ("chunk(0, Buffer.input, 0, 4).split(3)", "size-mismatch", "3 equal parts"),
        ("chunk(0, Buffer.input, 0).copy(1, ch=-2)", "bad-argument", "ch must be at least 0"),
        ("chunk(0, Buffer.input, 0).copy(1, sendtb='a')", "bad-argument", "sendtb"),
        ("chunk(0, Buffer.input, 0).copy(1, recvtb=2**64)", "limit", "64 bits"),
    ],
)
def test_a_bad_call_is_reported_at_its_line(rejected, statement, code, words):
    assert words in rejected(program_text(f"pass\n{statement}", OUT_OF_PLACE), 4, code)


def test_a_missing_link_names_the_ranks_that_can_be_reached(rejected):
    text = program_text("chunk(0, Buffer.input, 0).copy(2)", "AllReduce(4)", "ring(4)")
    error = rejected(text, 3, "no-link")
    assert "no link from rank 0 to rank 2 in Ring(n=4)" in error
    assert "rank 0 can send to: 1, 3" in error


def test_a_reduce_of_unequal_sizes_shows_both(rejected):
    body = "chunk(0, Buffer.input, 0, 2).reduce(chunk(1, Buffer.input, 0, 3))"
    error = rejected(program_text(body, OUT_OF_PLACE), 3, "size-mismatch")
    assert "expected: 2 chunks, as in rank 0 input[0:2]" in error
    assert "found:    3 chunks, in rank 1 input[0:3]" in error


def test_a_missing_contribution_is_blamed_on_the_last_write(rejected):
    body = "pass\nchunk(0, Buffer.input, 0).copy(0, Buffer.output)"
    error = rejected(program_text(body, "AllReduce(2)"), 4, "wrong-result")
    assert "rank 0 output[0] is missing input[0] of rank 1" in error
    assert "expected: sum of input[0] over ranks 0-1" in error
    assert "found:    input[0] of rank 0" in error


def test_a_doubled_contribution_is_named(rejected):
    body = """
        c = chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0))
        chunk(1, Buffer.input, 0).reduce(c)
    """
    error = rejected(program_text(body), 4, "wrong-result")
    assert "rank 1 output[0] counts input[0] of rank 1 more than once" in error


def test_an_output_that_nothing_writes_is_blamed_on_the_program(rejected):
    error = rejected(program_text("pass", "AllGather(2)"), 2, "wrong-result")
    assert "found:    nothing (never written)" in error


def test_repeats_of_one_fault_are_grouped(rejected):
    body = "for r in range(8): chunk(r, Buffer.input, 0, 16).copy(r, Buffer.output)"
    text = program_text(body, "AllReduce(8, 16)", "fully_connected(8)")
    error = rejected(text, 3, "wrong-result")
    assert error.count("error[") == 1
    assert "127 more chunks fail in the same way" in error


def test_faults_on_many_lines_give_a_short_report_that_counts_them_all(rejected):
    body = "\n".join(f"chunk(0, Buffer.input, {i}).copy(0, Buffer.output)" for i in range(50))
    error = rejected(program_text(body, "AllReduce(2, 50)"), 3, "wrong-result")
    assert error.count("error[") == 4
    assert "96 more chunks fail as well" in error


def test_a_collective_of_another_size_than_the_topology(rejected):
    error = rejected(program_text("pass", "AllReduce(8)", "ring(4)"), 2, "rank-mismatch")
    assert "the collective has 8 ranks, but the topology Ring(n=4) has 4" in error


def test_one_threadblock_with_two_peers(rejected):
    body = """
        chunk(0, Buffer.input, 0).copy(1, sendtb=7, recvtb=0)
        chunk(0, Buffer.input, 0).copy(2, sendtb=7, recvtb=0)
    """
    text = program_text(body, "Broadcast(3, inplace=True)", "fully_connected(3)")
    error = rejected(text, 4, "threadblock-conflict")
    assert "threadblock 7" in error
    assert "script.py:3" in error


def test_two_threadblocks_on_one_connection_are_moved_apart_with_a_warning(mslc, script):
    body = """
        for i in range(2):
            c = chunk(0, Buffer.input, i).reduce(chunk(1, Buffer.input, i), i, i, ch=0)
            c.copy(1, sendtb=i, recvtb=i, ch=0)
    """
    outcome = mslc("compile", script(program_text(body, "AllReduce(2, 2, inplace=True)")))
    assert outcome.codes("warning") == ["shared-connection"]
    assert outcome.header["nchannels"] == "2"
    assert faults(outcome.out) == set()


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (3, program_text("chunk(0, Buffer.input, 0).copy(1, 'tmp', 10**9)")),
        (2, program_text(collective="AllReduce(2, 10**9)")),
        (2, program_text(collective="AllToAll(1024, 32)", topology="None")),
        (2, program_text(topology="fully_connected(10**9)")),
        (2, program_text(topology="distributed_fully_connected(dgx1(), 10**9, 1)")),
        (2, program_text(options=", instances=10**9")),
        (2, program_text(collective="Custom([10**9, 1], [[], []])")),
    ],
    ids=["scratch", "chunks", "total", "ranks", "copies", "instances", "custom"],
)
def test_a_limit_is_found_before_memory_is_spent(rejected, mslc, line, text):
    mslc("compile", "allreduce_ring")  # so that imports are not counted
    tracemalloc.start()
    try:
        rejected(text, line, "limit")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_more_instances_than_steps(rejected):
    assert "5,000 instances" in rejected(program_text(options=", 5000"), 2, "limit")


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("assert False", "AssertionError"),
        ("import no_such_module", "ModuleNotFoundError"),
        ("chunk(0, Buffer.input, 0).send(1)", "AttributeError"),
        ("chunk(0, Buffer.input)", "TypeError"),
        ("import json; json.loads('{')", "JSONDecodeError"),
        ("(f := lambda: f())()", "RecursionError"),
        ("eval('1 +')", "SyntaxError"),
        ("raise SyntaxError('mine')", "SyntaxError: mine"),
        ("raise type('Odd', (Exception,), {'__str__': None})", "Odd"),
        ("raise BaseException('mine')", "BaseException: mine"),
    ],
)
def test_an_exception_is_reported_at_the_line_of_the_script(rejected, statement, words):
    assert words in rejected(program_text(statement), 3, "script-exception")


def test_an_error_in_a_function_is_placed_in_the_innermost_frame(rejected):
    text = "def inner():\n    return {}['key']\ndef outer():\n    inner()\nouter()\n"
    assert "script.py:4: note: called from here" in rejected(text, 2, "script-exception")


@pytest.mark.parametrize("text", ["x = 1\nfor\n", "x = 1\n  y = 2\n", "x = 1\ny = (\n"])
def test_a_syntax_error(rejected, text):
    assert rejected(text, 2, "syntax").count("error[") == 1


@pytest.mark.parametrize("argument", ["3", "'giving up'"])
def test_a_script_that_exits_badly_fails_even_with_a_finished_program(rejected, argument):
    text = program_text() + f"raise SystemExit({argument})\n"
    assert argument in rejected(text, 4, "script-exit")


def test_a_call_outside_any_program(rejected):
    text = program_text() + "chunk(0, Buffer.input, 0)\n"
    assert "outside the `with` block" in rejected(text, 4, "no-program")


@pytest.mark.parametrize("text", ["", "import msl\n", "def never_called(): pass\n"])
def test_no_program(mslc, script, text):
    outcome = mslc("compile", script(text))
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("script.py: error[no-program]: ")


def test_several_programs_are_listed(rejected):
    error = rejected(program_text(name="a") + program_text(name="b"), 5, "several-programs")
    assert "--program" in error
    assert "script.py:2: note: 1: a" in error
    assert "script.py:5: note: 2: b" in error


def test_skip_result_check_lets_a_partial_program_through_with_a_warning(mslc, script):
    text = program_text(EXCHANGE, "AllReduce(2, 2, inplace=True)")
    outcome = mslc("compile", script(text), "--skip-result-check")
    assert outcome.codes("warning") == ["partial-result"]
    assert outcome.header["nchunksperloop"] == "2"
    assert faults(outcome.out) == {"result"}


def test_skip_result_check_leaves_the_other_checks_on(rejected):
    text = program_text("chunk(0, Buffer.output, 0).copy(1)", OUT_OF_PLACE)
    assert "is read before" in rejected(text, 3, "unwritten", "--skip-result-check")


def test_debug_adds_the_traceback(mslc, script):
    outcome = mslc("compile", script("1 / 0"), "--debug")
    assert (outcome.status, outcome.out) == (1, "")
    assert "Traceback" in outcome.err
    assert outcome.codes("error")[-1] == "script-exception"
