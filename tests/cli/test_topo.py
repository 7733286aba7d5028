import json

import pytest

from msl.topology import machine_names

PASTE = "GPU0 GPU1\nGPU0 X NV4\nGPU1 NV4 X\n"
SCRIPT = """
    from msl import AllGather, Buffer, Program, Topology, algorithm, chunk

    @algorithm
    def direct(topology: Topology | None = None):
        with Program("direct", topology, AllGather(topology.ranks, 1, inplace=True)):
            for src in range(topology.ranks):
                for dst in topology.destinations(src):
                    chunk(src, Buffer.input, 0).copy(dst, Buffer.output, src)
"""


@pytest.mark.parametrize("machine", [*machine_names(), "ring(4)", "star(1)"])
def test_every_machine_is_shown(mslc, machine):
    ranks = json.loads(mslc("topo", machine, "--json").out)["ranks"]
    status, out, _ = mslc("topo", machine, "--nodes", 2)
    assert status == 0
    assert f"{2 * ranks} GPUs in 2 nodes" in out


def test_list_names_the_machines(mslc):
    listed = json.loads(mslc("list", "--json").out)["machines"]
    assert [machine["name"] for machine in listed] == machine_names()
    assert all(machine["summary"] in mslc("list").out for machine in listed)


def test_a_conversion_keeps_the_summary_and_the_warnings(mslc, script):
    assert mslc("topo", script(PASTE, "paste.txt"), "-o", "box.toml")[:2] == (0, "")
    status, out, errors = mslc("topo", "box.toml")
    assert (status, out) == mslc("topo", "paste.txt")[:2]
    assert "link_bandwidth is assumed to be 25" in errors


def test_a_failure_leaves_the_output_alone(mslc, script, workdir):
    status, out, errors = mslc("topo", "dgx3", "-o", script("kept", "box.toml"))
    assert (status, out, (workdir / "box.toml").read_text()) == (1, "", "kept")
    assert "error[bad-topology]" in errors


@pytest.mark.parametrize(
    "arguments", [[], ["dgx1", "--nodes", "0"], ["paste.txt", "-o", "./paste.txt"]]
)
def test_wrong_usage_exits_2(mslc, script, arguments):
    script(PASTE, "paste.txt")
    assert mslc("topo", *arguments)[0] == 2


def test_an_algorithm_takes_a_machine_and_nodes(mslc, script):
    paste = script(PASTE, "paste.txt")
    status, out, errors = mslc("compile", script(SCRIPT), "--topology", paste, "--nodes", 2)
    assert (status, 'ngpus="4"' in out) == (0, True)
    assert "nics is assumed" in errors
    assert mslc("compile", "script.py", "--nodes", 2)[0] == 2
    assert "is no machine" in mslc("compile", "script.py", "--topology", "dgx3")[2]


def test_an_algorithm_keeps_its_own_nodes(mslc, script):
    own = script(SCRIPT.replace("None = None", "None = None, nodes: int = 1"))
    assert 'ngpus="3"' in mslc("compile", own, "--topology", "ring(3)", "--nodes", 2).out
