"""What every command that writes a file must leave alone."""

import gzip
import lzma
import os
import py_compile

import pytest

from tests.support.command import program_text

WRITERS = [
    "compile allreduce_ring --ranks 2 -o",
    "view allreduce_ring --ranks 2 -o",
    "simulate allreduce_ring --topology dgx_a100 --sizes 1K --trace",
    "topo dgx_a100 -o",
    "synth allgather --topology ring(3) --method greedy -o",
]
SCRIPT_RUNNERS = [
    "compile script.py -o",
    "view script.py -o",
    "simulate script.py --topology fully_connected(2) --sizes 1K --trace",
]
READS = {
    "import helper": "helper.py",
    "import runpy; runpy.run_path('helper.py')": "helper.py",
    "from importlib.machinery import SourceFileLoader\n"
    "SourceFileLoader('other', 'helper.py').get_code('other')": "helper.py",
    "import msl; msl.load_topology('lab.toml')": "lab.toml",
    "import pathlib; pathlib.Path('data.txt').read_text()": "data.txt",
    "import numpy; numpy.loadtxt('data.txt')": "link.txt",
    "import os; os.chdir('sub'); os.close(os.open('../data.txt', os.O_RDONLY))": "data.txt",
}


@pytest.mark.parametrize("command", SCRIPT_RUNNERS)
@pytest.mark.parametrize(("statement", "output"), READS.items())
def test_nothing_that_a_script_read_is_replaced(mslc, script, workdir, command, statement, output):
    py_compile.compile(script("RANKS = 2\n", "helper.py"))
    script("version = 1\ngpus = 2\n", "lab.toml")
    os.symlink(script("1 2\n", "data.txt"), "link.txt")
    os.mkdir("sub")
    script(f"{statement}\n{program_text()}")
    before = (workdir / output).read_bytes()
    status, _, err = mslc(*command.split(), output)
    assert status == 1
    assert f"{output}: the output would replace this file, which is an input" in err
    assert (workdir / output).read_bytes() == before


def test_what_only_an_earlier_command_read_is_replaced(mslc, script, workdir):
    script("old", "a.xml")
    reader = script(f"open('a.xml').close()\n{program_text()}", "reader.py")
    assert mslc("compile", reader, "-o", "a.xml").status == 1
    assert mslc("compile", script(program_text()), "-o", "a.xml").status == 0
    assert (workdir / "a.xml").read_text().startswith("<algo")


@pytest.mark.parametrize("command", WRITERS)
def test_a_read_only_file_is_kept(mslc, script, workdir, command):
    os.chmod(script("kept", "out"), 0o444)
    status, _, err = mslc(*command.split(), "out")
    assert status == 1
    assert "out: the file is read-only" in err
    assert (workdir / "out").read_text() == "kept"


@pytest.mark.parametrize("command", WRITERS)
def test_a_folders_name_is_not_taken_for_a_file(mslc, command):
    status, _, err = mslc(*command.split(), "out/")
    assert status == 2
    assert "'out/' names a folder" in err
    assert os.listdir() == []


@pytest.mark.parametrize("command", WRITERS)
def test_output_is_compressed_as_its_name_says(mslc, workdir, command):
    for name in "out", "out.gz", "out.xz":
        assert mslc(*command.split(), name).status == 0
    plain = (workdir / "out").read_bytes()
    assert gzip.decompress((workdir / "out.gz").read_bytes()) == plain
    assert lzma.decompress((workdir / "out.xz").read_bytes()) == plain


@pytest.mark.parametrize("name", ["lab.toml.gz", "lab.toml.xz"])
def test_a_compressed_machine_file_is_read_back(mslc, name):
    assert mslc("topo", "dgx1", "-o", name).status == 0
    assert mslc("topo", name, "-o", "-").out == mslc("topo", "dgx1", "-o", "-").out != ""


def test_compressed_xml_is_repaired_in_place_and_stays_compressed(mslc, workdir):
    assert mslc("compile", "allreduce_ring", "-o", "a.xml").codes("warning") == []
    assert mslc("compile", "a.xml", "-o", "a.xml.gz").status == 0
    outcome = mslc("compile", "a.xml.gz", "-o", "a.xml.gz", "-q", "--max-bytes", "1023")
    assert (outcome.status, outcome.codes("warning")) == (0, ["compressed"])
    assert b'maxBytes="1024"' in gzip.decompress((workdir / "a.xml.gz").read_bytes())


@pytest.mark.parametrize("stage", ["trace", "schedule"])
def test_xml_is_not_replaced_by_an_earlier_stage(mslc, workdir, stage):
    mslc("compile", "allreduce_ring", "-o", "a.xml")
    assert "would replace" in mslc("compile", "a.xml", "--emit", stage, "-o", "a.xml").err
    assert (workdir / "a.xml").read_text().startswith("<algo")


def test_a_frontiers_folder_may_end_in_a_slash(mslc):
    outcome = mslc("synth", "allgather", "--topology", "ring(3)", "--frontier", "-o", "out/")
    assert outcome.status == 0
    assert os.listdir("out")


def test_no_array_is_saved_if_one_is_read_only(mslc, script, workdir):
    os.chmod(script("kept", "saved/output_1.npy"), 0o444)
    status, _, err = mslc("emulate", script(program_text()), "--save", "saved/")
    assert status == 1
    assert "output_1.npy: the file is read-only" in err
    assert os.listdir("saved") == ["output_1.npy"]


def test_no_array_is_saved_over_a_scripts_data(mslc, script, workdir):
    script("kept", "saved/input_0.npy")
    name = script(f"open('saved/input_0.npy').close()\n{program_text()}")
    assert "is an input" in mslc("emulate", name, "--save", "saved").err
    assert (workdir / "saved/input_0.npy").read_text() == "kept"
