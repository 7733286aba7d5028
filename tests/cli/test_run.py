import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support.handmade import block, step, swap_and_add, two_ranks

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")


@needs_torch
def test_a_table_by_size_and_placement(mslc):
    arguments = "--target", "rccl", "--sizes", "1K,1000", "--type", "half", "--", "--ranks", 4
    status, out, err = outcome = mslc("run", "reduce_scatter_ring", *arguments, "--no-inplace")
    title, heading, _, *rows = out.splitlines()[:-2]
    assert status == 0, err
    assert title == "reduce_scatter_ring: reduce_scatter for rccl, 4 ranks on gloo and cpu"
    assert " ".join(heading.split()) == "size count type op place time algbw busbw #wrong bits"
    assert {tuple(row.split()[:4] + row.split()[-2:]) for row in rows} == {
        ("1024", "128", "float16", "sum", "0", "same"),
        ("1000", "125", "float16", "sum", "0", "same"),
    }
    assert outcome.codes("error") == []


@needs_torch
def test_it_joins_the_job_of_a_launcher_and_finds_a_wrong_file(script):
    path = script(two_ranks(block(step("s"), step("r"), talks=True)), "swap.xml")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    job["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    command = [sys.executable, "-m", "msl", "run", path, "--sizes", "400", "--json"]
    ranks = [
        subprocess.Popen(command, env=os.environ | job | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    first, second = (rank.communicate()[0] for rank in ranks)
    report = json.loads(first)
    assert ([rank.returncode for rank in ranks], second, report["ok"]) == ([1, 1], b"", False)
    assert [(row["bytes"], row["wrong"], row["same_bits"]) for row in report["rows"]] == [
        (400, 200, True)
    ]


@needs_torch
@pytest.mark.parametrize(
    ("variables", "flags", "words"),
    [
        ({"WORLD_SIZE": "3"}, [], "allreduce_ring is for 8 ranks, but the job has 3"),
        ({"LOCAL_RANK": "x"}, [], "LOCAL_RANK must be an integer, not 'x'"),
        ({"RANK": "8"}, [], "RANK is 8, but WORLD_SIZE is only 8"),
        ({}, ["--backend", "pigeon"], "has no backend 'pigeon'"),
    ],
)
def test_a_bad_job_is_refused_before_it_is_joined(mslc, monkeypatch, variables, flags, words):
    monkeypatch.delattr("torch.distributed.init_process_group")
    job = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (job | variables).items():
        monkeypatch.setenv(name, value)
    status, out, err = mslc("run", "allreduce_ring", *flags)
    assert (status, out) == (1, "")
    assert words in err


@needs_torch
def test_a_file_that_would_hang_starts_no_process(mslc, script, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    outcome = mslc("run", script(swap_and_add(3), "swap.xml"), "--sizes", "12M")
    assert (outcome.status, outcome.out, outcome.codes("error")) == (1, "", ["deadlock"])


def test_without_torch_it_says_what_to_install(mslc, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, out, err = mslc("run", "allreduce_ring")
    assert (status, out) == (1, "")
    assert "pip install torch" in err


def test_importing_the_package_leaves_torch_alone():
    code = "import sys, msl.cli.run, msl.cli.emulate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("flags", [["--timeout", "0"], ["--timeout", "nan"], ["--sizes", "1K,x"]])
def test_wrong_usage(mslc, flags):
    assert mslc("run", "allreduce_ring", *flags)[:2] == (2, "")
