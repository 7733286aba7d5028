"""Writing a file loses nothing."""

import gzip
import lzma
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import compile_program, load_program
from msl.support.outputs import write_whole
from msl.viewer import view
from tests.support.command import program_text

CHECKOUT = Path(__file__).resolve().parents[1]
UNPACK = {".gz": gzip.decompress, ".GZ": gzip.decompress, ".xz": lzma.decompress, ".xml": bytes}


@given(st.lists(st.sampled_from("<a \r\n\0é😀")).map("".join), st.sampled_from(list(UNPACK)))
def test_the_ending_alone_decides_the_bytes(text, ending):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name + ending) for name in ("one", "other")]
        for path in paths:
            write_whole(str(path), text)
        assert paths[0].read_bytes() == paths[1].read_bytes()
        assert UNPACK[ending](paths[0].read_bytes()) == text.encode()
        assert sorted(Path(folder).iterdir()) == paths


def test_gzip_output_holds_no_time(workdir):
    write_whole("a.gz", "text")
    assert (workdir / "a.gz").read_bytes()[4:8] == bytes(4)


def test_a_replaced_file_keeps_its_mode_and_its_links(workdir):
    (workdir / "a").write_text("old")
    (workdir / "a").chmod(0o640)
    (workdir / "link").symlink_to("a")
    write_whole("link", "new")
    assert (workdir / "a").read_text() == "new"
    assert (workdir / "a").stat().st_mode & 0o777 == 0o640


def test_any_thread_can_write(workdir):
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_whole, "abcd", "1234"))
    assert [(workdir / name).read_text() for name in "abcd"] == list("1234")


@pytest.mark.parametrize("name", ["out/", "out/.", "out/.."])
def test_a_folders_name_makes_no_file(workdir, name):
    with pytest.raises(IsADirectoryError, match="names a folder"):
        write_whole(name, "text")
    assert os.listdir() == []


def test_a_page_is_not_saved_over_what_it_was_made_from(script, workdir):
    script("", "imported.py")
    script("import imported\n" + program_text())
    script(compile_program(load_program("script.py")).xml, "a.xml")
    script("version = 1\ngpus = 2\n", "lab.toml")
    script("kept", "locked.html")
    os.chmod("locked.html", 0o444)
    page = view("script.py", "a.xml", topology="lab.toml")
    for name in "script.py", "imported.py", "a.xml", "lab.toml", "locked.html":
        before = (workdir / name).read_bytes()
        with pytest.raises(OSError, match=r"is an input|read-only"):
            page.save(name)
        assert (workdir / name).read_bytes() == before
    for _ in range(2):
        page.save("page.html")


SIGNALLED = """
import os, sys, threading, time
import numpy
from msl.emulator.npy import write_arrays
from msl.support.outputs import write_whole

def signalled(*paths, replace=os.replace):
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(0.05)
    replace(*paths)

threading.Thread(target=time.sleep, args=[60], daemon=True).start()
os.replace = signalled
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
@pytest.mark.parametrize(
    ("call", "left"),
    [
        ("write_whole('a.xml', 'text')", ["a.xml"]),
        ("write_arrays('.', {'a': numpy.eye(2)})", ["a_0.npy", "a_1.npy"]),
    ],
)
def test_a_signal_ends_the_process_and_leaves_no_temporary_file(workdir, number, call, left):
    def as_in_a_terminal():
        signal.signal(number, signal.SIG_DFL)

    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED + call, str(int(number))],
        env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
        preexec_fn=as_in_a_terminal,
        capture_output=True,
        check=False,
    )
    assert done.returncode == -number
    assert sorted(os.listdir()) == left
