"""What every command does alike."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import msl.cli
from msl.cli.commands import COMMANDS

CHECKOUT = Path(__file__).resolve().parents[2]

WRITERS = [
    "compile allreduce_ring --topology lab.toml -o",
    "compile allreduce_ring --topology=lab.toml -o",
    "topo lab.toml -o",
    "synth allgather --topology lab.toml -o",
    "simulate allreduce_ring --topology lab.toml --trace",
    "view allreduce_ring --topology lab.toml -o",
    "view allreduce_ring -o PLACE -- --topology lab.toml",
]
FOLDER_WRITERS = [
    "tune allgather --topology lab.toml -o",
    "plan job.toml -o",
    "emulate allreduce_ring --save",
]
READERS = ["compile", "verify", "emulate", "run", "simulate --topology dgx1", "view -o a.html"]


def writing_to(command, place):
    words = shlex.split(command if "PLACE" in command else f"{command} PLACE")
    return [place if word == "PLACE" else word for word in words]


@pytest.mark.parametrize("command", WRITERS)
def test_no_output_replaces_the_machine_file(mslc, workdir, command):
    assert mslc("topo", "dgx_a100", "-o", "lab.toml").status == 0
    before = (workdir / "lab.toml").read_text()
    status, out, err = mslc(*writing_to(command, "./lab.toml"))
    assert (status, out, (workdir / "lab.toml").read_text()) == (2, "", before)
    assert "the output would replace lab.toml" in err


@pytest.mark.parametrize("command", WRITERS + FOLDER_WRITERS)
def test_an_empty_output_name_is_wrong_usage(mslc, command):
    status, out, err = mslc(*writing_to(command, ""))
    assert (status, out) == (2, "")
    assert "the name is empty" in err


@pytest.mark.parametrize("command", FOLDER_WRITERS)
def test_a_folder_cannot_go_to_standard_output(mslc, workdir, command):
    assert mslc(*writing_to(command, "-")).status == 2
    assert list(workdir.iterdir()) == []


@pytest.mark.parametrize("command", [*READERS, "topo", "plan", "emulate allreduce_ring --inputs"])
def test_an_unreadable_file_gets_one_error(mslc, workdir, command):
    (workdir / "folder").mkdir()
    error = "folder: error[no-input]: cannot read the file: Is a directory\n"
    assert mslc(*command.split(), "folder") == (1, "", error)


def test_targets_and_protocols_ignore_case(mslc):
    command = "synth All-Gather --topology ring(2) --target RCCL --protocol ll128 --json"
    report = json.loads(mslc(*command.split(), "--keep-protocol").out)
    assert (report["target"], report["protocol"]) == ("rccl", "LL128")


def test_json_holds_a_diagnostic_in_one_form(mslc):
    mslc("compile", "allreduce_ring", "--ranks", "3", "-o", "a.xml")
    [verdict] = json.loads(mslc("verify", "a.xml", "--target", "rccl", "--json").out)
    emulation = json.loads(mslc("emulate", "a.xml", "--target", "rccl", "--json").out)
    finding = verdict["findings"][0]
    del finding["target"], finding["safe_bytes"]
    assert finding in emulation["diagnostics"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_what_commands_share(mslc, name):
    status, out, err = mslc(name, "--help")
    text = " ".join(out.split())
    assert (status, err) == (0, "")
    assert "--quiet" in text and "--debug" in text
    assert ("--json" in text) == (name not in ("compile", "view", "export"))
    assert ("powers of 1024" in text) == ("SIZE" in text or "--sizes" in text)
    passes_flags_on = name in ("emulate", "run", "simulate", "view", "export")
    assert ("go to the algorithm" in text) == passes_flags_on


def test_a_misspelt_command_gets_a_suggestion(mslc):
    status, out, err = mslc("verfiy")
    assert (status, out) == (2, "")
    assert err.endswith("did you mean verify?\n")


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("list >&-", "error[io]: the output: "),
        ("--help >&-", "error[io]: the output: "),
        ("compile allreduce_ring >&-", "error[io]: the output: "),
        ("compile allreduce_ring -q -o /dev/null >&- <&-", ""),
        ("topo - <&-", "this file is empty"),
    ],
)
def test_a_closed_stream_is_an_ordinary_error(command, error):
    words = ["sh", "-c", f'"$0" -m msl {command}', sys.executable]
    done = subprocess.run(words, capture_output=True, text=True, cwd=CHECKOUT)
    assert (done.returncode, bool(done.stderr)) == (int(bool(error)), bool(error))
    assert error in done.stderr and "Traceback" not in done.stderr


def test_any_number_of_workers_gives_the_same_report(mslc):
    command = shlex.split("tune allgather --topology ring(2) --quick --sizes 1K -q -o b --workers")
    assert mslc(*command, 10**18) == mslc(*command, 1)


def test_every_module_with_a_main_is_a_command():
    modules = Path(msl.cli.__file__).parent.glob("*.py")
    with_main = {file.stem for file in modules if "\ndef main(" in file.read_text(encoding="utf-8")}
    assert with_main - {"main"} == set(COMMANDS)
