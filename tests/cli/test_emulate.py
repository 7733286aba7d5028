import json
from pathlib import Path

import numpy as np
import pytest

from msl.emulator.numerics import element_type
from tests.support.command import program_text
from tests.support.handmade import block, step, swap_and_add, two_ranks


@pytest.fixture
def pair(script):
    return script(swap_and_add(2), "pair.xml")


def report(outcome):
    return json.loads(outcome.out, parse_constant=pytest.fail)


def test_the_report(mslc):
    assert mslc("emulate", "allreduce_one_shot", "--count", "1000", "--", "--ranks", "4") == (
        0,
        "allreduce_one_shot: allreduce on msccl, 4 ranks, LL\n"
        "call:     sum of float32, 4000 B, in place\n"
        "error:    1.25 ulps at most, against the exact result\n"
        "ranks:    agree bit for bit\n"
        "result:   ok\n",
        "",
    )


def test_a_scripts_prints_stay_off_standard_output(mslc, script):
    outcome = mslc("emulate", script(program_text() + "print('hello')\n"), "--json", "--size", "1K")
    assert (report(outcome)["ok"], outcome.err) == (True, "hello\n")


def test_without_a_target_every_runtime_that_loads_the_file_can_warn(mslc):
    ring = "allreduce_ring", "--protocol", "LL128"
    assert mslc("compile", *ring, "--target", "rccl", "--keep-protocol", "-o", "a.xml").status == 0
    assert mslc("compile", *ring, "-o", "fused.xml").status == 0
    guessed = mslc("emulate", "a.xml", "--count", "2056")
    assert (guessed.status, guessed.codes("warning")) == (0, ["wrong-at-this-size"])
    assert "on msccl" in guessed.out
    assert "rccl would return wrong data for this call" in guessed.err
    assert mslc("emulate", "a.xml", "--count", "2048").err == ""
    assert mslc("emulate", "a.xml", "--count", "2056", "--target", "msccl").err == ""
    assert mslc("emulate", "fused.xml", "--count", "2056").err == ""


def test_count_is_one_ranks_block(mslc):
    outcome = mslc("emulate", "allgather_ring", "--count", "10", "--type", "double", "--json")
    assert report(outcome)["bytes"] == 640


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--size", "20"], "20 B does not divide into 2 chunks of float32"),
        (["--size", "8"], "below the file's least size"),
        (["--size", "2K"], "above the file's largest size"),
        (["--placement", "out"], "does not serve calls out of place"),
    ],
)
def test_a_call_that_would_not_select_the_file_gets_a_note(mslc, script, flags, words):
    steps = step("cpy", "i0", "o0", 2), step("s", cnt=2), step("r", dst="s0", cnt=2)
    steps += (step("re", "s0", "o0", 2),)
    path = script(
        two_ranks(block(*steps, talks=True), chunks=2, minBytes=16, maxBytes=1025), "a.xml"
    )
    outcome = mslc("emulate", path, *flags)
    assert (outcome.status, outcome.codes("note")) == (0, ["not-selected"])
    assert words in outcome.err
    assert mslc("emulate", path, *flags, "-q").err == ""


@pytest.mark.parametrize(
    ("blocks", "code", "is_run"),
    [
        ([block(step("r", dst="s0"), step("s"), step("re", "s0"), talks=True)], "deadlock", False),
        (
            [block(step("s"), step("r", dst="s0"), talks=True), block(step("re", "s0"))],
            "race",
            False,
        ),
        ([block(step("re", "s0"))], "unwritten", False),
        ([block(step("s"), step("r"), talks=True)], "wrong-result", True),
    ],
)
def test_a_faulty_file_fails_with_its_reason(mslc, script, blocks, code, is_run):
    outcome = mslc(
        "emulate", script(two_ranks(*blocks), "bad.xml"), "--size", "1K", "--save", "out"
    )
    assert (outcome.status, set(outcome.codes("error"))) == (1, {code})
    assert outcome.out.endswith("result:   faulty\n") if is_run else outcome.out == ""
    assert not Path("out").exists()


@pytest.mark.parametrize("dtype", ["bfloat16", "uint64"])
def test_saved_arrays_come_back_as_identical(mslc, dtype):
    ring = "--json", "--", "--ranks", "11"
    first = mslc(
        "emulate", "allreduce_ring", "--type", dtype, "--count", 110, "--save", "out", *ring
    )
    inputs, outputs = (sorted(Path("out").glob(f"{name}*")) for name in ("input", "output"))
    again = mslc("emulate", "allreduce_ring", "--inputs", *inputs, "--observed", *outputs, *ring)
    assert (again.status, again.err, report(again)["observed"]["kind"]) == (0, "", "identical")
    assert report(again) | {"observed": None} == report(first)


def test_the_seed_decides_the_data(mslc, pair):
    for folder, seed in ("a", 1), ("b", 1), ("c", 2):
        mslc("emulate", pair, "--count", 8, "--seed", seed, "--save", folder)
    a, b, c = (Path(folder, "output_0.npy").read_bytes() for folder in "abc")
    assert a == b != c


def test_an_observed_error_fails_and_shows_the_elements(mslc, pair):
    np.save("in.npy", np.float32([[1, 2, 3, 4], [10, 20, 30, 40]]))
    np.save("seen.npy", np.float32([11, 22, 33, np.inf]))
    arguments = "emulate", pair, "--inputs", "in.npy", "--observed", "seen.npy"
    status, out, _ = mslc(*arguments)
    assert status == 1
    assert out.splitlines()[-3:] == [
        "observed: error: no order of the reduction could give 1 of 4 elements",
        "          rank  element  found  exact",
        "             0  [3]        inf     44",
    ]
    assert report(mslc(*arguments, "--json"))["observed"]["first_wrong"] == [
        {"rank": 0, "position": [3], "found": "inf", "exact": 44}
    ]


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda array: array,
        lambda array: array.view(np.int16),
        lambda array: array.view(np.uint16).astype(">u2"),
        lambda array: np.asfortranarray(array.astype(">f8")),
    ],
)
def test_bfloat16_is_read_however_it_was_saved(mslc, pair, saved_as):
    np.save("in.npy", saved_as(np.array([[256, 258], [1, 1]], element_type("bfloat16"))))
    assert mslc("emulate", pair, "--inputs", "in.npy", "--type", "bf16", "--save", ".").status == 0
    assert np.load("output_1.npy").view(element_type("bfloat16")).tolist() == [256, 260]


def test_files_in_a_shells_order_get_a_warning(mslc, pair):
    for rank in 10, 2:
        np.save(f"rank{rank}.npy", np.ones(2))
    outcome = mslc("emulate", pair, "--inputs", "rank10.npy", "rank2.npy")
    assert (outcome.status, outcome.codes("warning")) == (0, ["file-order"])


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_text("1, 2"), "in.npy: error[bad-array]: not an array"),
        (lambda path: path.write_bytes(b""), "in.npy: error[bad-array]: not an array"),
        (lambda path: np.save(path, np.array([{}, {}])), "in.npy: error[bad-array]: not an array"),
        (lambda path: np.save(path, np.ones(4)), "a single file needs a row for each rank"),
        (lambda path: np.save(path, np.ones((3, 4))), "got 3 inputs for 2 ranks"),
        (lambda path: np.save(path, np.full((2, 2), 0.1)), "values that float32 cannot hold"),
        (lambda path: np.save(path, np.array([["a"], ["b"]])), "values that float32 cannot hold"),
    ],
)
def test_a_bad_array_is_named(mslc, pair, write, words):
    write(Path("in.npy"))
    status, out, err = mslc("emulate", pair, "--inputs", "in.npy", "--type", "float32")
    assert (status, out) == (1, "")
    assert words in err


def test_a_size_beyond_memory_is_refused(mslc, pair):
    assert mslc("emulate", pair, "--size", "500T").codes("error") == ["limit"]


@pytest.mark.parametrize(
    "flags",
    [["--size", "1K", "--count", "4"], ["--type", "int4"], ["--seed", "-1"], ["--", "--ranks"]],
)
def test_wrong_usage(mslc, pair, flags):
    assert mslc("emulate", pair, *flags)[:2] == (2, "")


def test_saving_never_replaces_a_file_that_is_read(mslc, pair, tmp_path):
    assert mslc("emulate", pair, "--size", "64", "--save", tmp_path).status == 0
    inputs, outputs = (sorted(tmp_path.glob(f"{kind}_*.npy")) for kind in ("input", "output"))
    assert mslc("emulate", pair, "--inputs", *inputs, "--save", tmp_path).status == 0
    status, out, err = mslc(
        "emulate", pair, "--size", "64", "--observed", *outputs, "--save", tmp_path
    )
    assert (status, out) == (2, "")
    assert "would replace" in err
