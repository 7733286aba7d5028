import re
from itertools import combinations

import pytest

from msl import load_topology
from msl.topology.writing import machine_file_text
from tests.support.language import refused
from tests.topology.test_nvidia_smi import printed

HALVES = (0,) * 4 + (1,) * 4
PAIRS = (0, 1), (2, 3), (4, 5), (6, 7)


def mesh(gpus, width):
    return tuple((a, b, width) for a, b in combinations(range(gpus), 2))


ANSWERS = {
    "smi-h200x8-ansi.txt": {
        "switch_links": (18,) * 8,
        "links": (),
        "numa": HALVES,
        "nic_of": [f"NIC{n}" for n in (4, 1, 0, 3, 6, 7, 5, 2)],
    },
    "smi-dgx1-mlx5.txt": {
        "switch_links": (),
        "links": load_topology("dgx1").machine.links,
        "nic_of": [f"mlx5_{gpu // 2}" for gpu in range(8)],
    },
    "smi-a100-pairs-spaces.txt": {
        "links": tuple((*pair, 12) for pair in PAIRS),
        "numa": HALVES,
        "nics": (),
    },
    "smi-h100x4-spaces.txt": {
        "links": mesh(4, 6),
        "numa": (3, 1, 7, 5),
        "nic_of": [f"NIC{n}" for n in range(4)],
    },
    "smi-pcie8-no-nvlink.txt": {"fabric": None, "numa": (0, 0, 0, 1, 2, 2, 2, 3), "ports": 2},
    "smi-2gpu-header-trimmed.txt": {"links": mesh(2, 3), "nics": (), "numa": ()},
    "nccl-b200x8-nvswitch.xml": {
        "switch_links": (18,) * 8,
        "links": (),
        "numa": HALVES,
        "speeds": [12.5] * 4 + [25] + [50] * 8,
        "nic_of": [f"mlx5_{n}" for n in range(5, 13)],
    },
    "rccl-mi300x8.xml": {
        "links": mesh(8, 1),
        "numa": HALVES,
        "multiprocessors": 304,
        "speeds": [50] * 8,
        "nic_of": [f"mlx5_{n}" for n in range(8)],
    },
    "nccl-azure-ndv4.xml": {
        "gpus": 8,
        "pcie_switches": PAIRS,
        "pcie_bandwidth": 32,
        "speeds": [None] * 8,
        "open": {"gpus", "multiprocessors", "fabric", "nics", "nic_bandwidth"},
    },
}

SAVED = {
    "as it is": str.encode,
    "spaces": lambda text: text.expandtabs().encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "indented": lambda text: re.sub("(?m)^", "    ", text).encode(),
    "prompts": lambda text: f"me@box:~$ cat topo\n{text}\nme@box:~$ ".encode(),
    "angled prompt": lambda text: f"<me@box> $ cat topo\n{text}".encode(),
    "pre": lambda text: f"<pre>{text.rstrip()}</pre>".encode(),
    "cut legend": lambda text: text.partition("ion traversing")[0].encode(),
}

DUMP = """<system version="1"><cpu numaid="0">
<pci busid="a"><gpu rank="1" sm="80"><nvlink target="b" count="4"/></gpu></pci>
<pci busid="b"><gpu rank="0" sm="80"><nvlink target="a" count="4"/></gpu></pci>
</cpu></system>"""


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ANSWERS)
def test_real_descriptions_give_their_known_answers(shared, tmp_path, name, form):
    path = tmp_path / "topo"
    path.write_bytes(SAVED[form]((shared / "corpus" / "topo" / name).read_text(encoding="utf-8")))
    topology = load_topology(path)
    machine = topology.machine
    unsourced = {key for key, origin in machine.origins.items() if origin.status != "source"}
    found = machine._asdict() | {
        "nic_of": [n.name for gpu in range(8) for n in machine.nics if gpu in n.gpus],
        "speeds": [nic.bandwidth for nic in machine.nics],
        "ports": len(machine.nics),
        "open": unsourced - {"pcie_latency", "network_latency"},
    }
    assert {key: found[key] for key in ANSWERS[name]} == ANSWERS[name]
    assert all(topology.link(*pair) for pair in combinations(range(topology.ranks), 2))
    path.write_text(machine_file_text(topology), encoding="utf-8")
    assert load_topology(path).machine == machine


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("hello", "describes no machine"),
        (printed([[0, 1], [1, 0]]) + "\n" + printed([[0, 1], [1, 0]]), "second table"),
        ("GPU0 GPU1\nGPU0 X OK\nGPU1 OK X", "-p2p"),
        ("GPU0 GPU1\nGPU0 X\nNV1\nGPU1 NV1 X", "wrapped"),
        ("GPU0 GPU1\nGPU0 X NV12 0-3\nGPU1 NV1 X 0-3", "the way back"),
        ("GPU0 GPU1\nGPU0 X NV120\nGPU1 NV120 X", "glued"),
        (printed([[0, 1], [1, 0]], newline=" "), "on one line"),
        ("GPU0 X NV1 GPU1 NV1 X", "on one line"),
        ("box: GPU0 X NV1\nbox: GPU1 NV1 X", "starts with 'box:'"),
        ("0: GPU0 X NV1\n1: GPU0 X NV1", "second table"),
        (DUMP + "\n" + DUMP, "second topology dump"),
        ("<algo/>", "not <algo>"),
        ("<system/>", "0 GPUs"),
        (DUMP[:-5], "well-formed"),
        ('<!DOCTYPE system [<!ENTITY a "b">]>' + DUMP, "entities"),
        (DUMP.replace('rank="1"', 'rank="0"'), "two GPUs have rank 0"),
        (DUMP.replace('count="4"', 'count="four"'), "count='four'"),
    ],
)
def test_an_unclear_description_is_refused_with_its_cause(script, text, words):
    with refused("bad-topology", words):
        load_topology(script(text, "topo"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (printed([[0, 2, 2], [2, 0, 2], [2, 2, 0]]), "a switch would print the same"),
        (printed([[0, 12], [12, 0]]), "a switch would print the same"),
        (printed([[0, 18], [18, 0]]), "a switch would print the same"),
        (DUMP.replace('rank="0"', 'rank="9"'), "renumbered"),
        (DUMP.replace('count="4"', 'count="2"', 1), "ends disagree"),
        (DUMP.replace('target="a"', 'target="c"'), "left out"),
    ],
)
def test_a_guess_is_reported(script, text, words):
    assert words in str(load_topology(script(text, "topo")).warnings[0])
