"""Endless and huge input is refused before it fills the memory."""

import gzip
import io
import os
import threading
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from msl import AllReduce, Buffer, MslError, Program, chunk, fully_connected, load_program
from msl.emulator.npy import read_array
from msl.lang import program as program_module
from msl.planner import plan_job
from msl.support import inputs
from msl.support.inputs import lines_of
from msl.topology import load_topology
from tests.support.command import program_text

READERS = {
    "script": load_program,
    "xml": inputs.read_bytes,
    "machine": load_topology,
    "job": plan_job,
    "log": lambda path: list(lines_of(path, 100 << 20)),
    "npy": lambda path: read_array(path, None),
}


@contextmanager
def pipe_of(start, repeated=b""):
    """The path of a pipe that holds `start`, and then `repeated` without end."""
    reading, writing = os.pipe()

    def feed():
        with suppress(BrokenPipeError), open(writing, "wb") as stream:
            stream.write(start)
            while repeated:
                stream.write(repeated)

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
        feeder.join()


def error_in_little_memory(read, path):
    tracemalloc.start()
    try:
        with pytest.raises(MslError) as caught:
            read(path)
        message = str(caught.value)
        assert tracemalloc.get_traced_memory()[1] < 80 << 20
    finally:
        tracemalloc.stop()
    return message


@pytest.mark.parametrize("kind", READERS)
def test_endless_and_huge_files_are_refused(kind, workdir, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 100 << 20)
    with open("huge", "wb") as file:
        file.write(b"<a>\n")
        file.truncate(200 << 20)
    with pipe_of(b"", b"<a>\n" * 65536) as pipe:
        for path in "/dev/zero", "huge", pipe:
            assert error_in_little_memory(READERS[kind], path).startswith(path)


def test_a_compressed_machine_file_is_limited_and_checked(workdir):
    (workdir / "bomb.gz").write_bytes(gzip.compress(bytes(100 << 20), 1))
    assert "limit of 1 MiB" in error_in_little_memory(load_topology, "bomb.gz")
    (workdir / "cut.gz").write_bytes(gzip.compress(b"version = 1\ngpus = 2\n")[:-9])
    assert "damaged or cut" in error_in_little_memory(load_topology, "cut.gz")


def test_an_array_cannot_declare_more_than_fits():
    with pipe_of(b"\x93NUMPY\x02\x00\xff\xff\xff\xff", bytes(65536)) as pipe:
        assert "declares a header" in error_in_little_memory(READERS["npy"], pipe)
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (1 << 58,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with pipe_of(header.getvalue(), bytes(65536)) as pipe, pytest.raises(MslError) as caught:
        read_array(pipe, None)
    assert caught.value.code == "limit"


def test_pipes_within_the_limits_are_read_whole():
    array, saved = np.arange(1 << 19).reshape(2, -1).T, io.BytesIO()
    np.save(saved, array)
    with pipe_of(saved.getvalue(), bytes(65536)) as pipe:
        assert np.array_equal(read_array(pipe, None), array)
    with pipe_of("one\r\ntwo".encode("utf-16")) as pipe:
        assert list(lines_of(pipe, 100)) == ["one\n", "two"]
    xml = b"<algo>" + b" " * (40 << 20) + b"</algo>"
    with pipe_of(xml) as pipe:
        assert inputs.read_bytes(pipe) == xml


@pytest.mark.parametrize("destination", ["1, 'spare', 0", "0"])
def test_an_endless_loop_of_wide_copies_is_stopped_at_its_line(mslc, script, destination):
    body = f"while True:\n    chunk(0, Buffer.input, 0, 4096).copy({destination})"
    outcome = mslc("compile", script(program_text(body, "AllReduce(2, 4096, inplace=True)")))
    assert outcome.err.startswith("script.py:4: error[limit]")


def test_an_endless_loop_of_reduces_is_stopped_long_before_the_limit_on_moves(monkeypatch):
    monkeypatch.setattr(program_module, "MAX_REDUCED_CHUNKS", 8)
    with Program("wide", fully_connected(2), AllReduce(2, 4, inplace=True)):
        total, addend = (chunk(rank, Buffer.input, 0, 4) for rank in range(2))
        total.reduce(addend).reduce(addend).reduce(addend)
        with pytest.raises(MslError, match="rank 0 reduces over 8 chunks"):
            total.reduce(addend)


def test_the_limit_on_moved_chunks_is_exact(monkeypatch):
    monkeypatch.setattr(program_module, "MAX_MOVED_CHUNKS", 8)
    with Program("wide", fully_connected(2), AllReduce(2, 4, inplace=True)):
        total = chunk(0, Buffer.input, 0, 4).reduce(chunk(1, Buffer.input, 0, 4))
        total.copy(0).copy(1)
        with pytest.raises(MslError, match="limit of 8"):
            chunk(0, Buffer.input, 0).copy(1)
