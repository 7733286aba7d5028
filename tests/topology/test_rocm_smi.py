import json
import re
from itertools import combinations

import pytest

from msl import load_topology
from tests.support.language import refused

CHAIN = (0, 1, 1), (1, 2, 1)


def table(title, near, far, pcie, own="0"):
    """Four GPUs: xGMI joins 0 to 1 and 1 to 2, and GPU 3 has only PCIe."""
    rows = [[own, near, far, pcie], [near, own, near, pcie], [far, near, own, pcie]]
    rows.append([pcie, pcie, pcie, own])
    lines = ["".join(f"{cell:<13}" for cell in [f"GPU{n}", *row]) for n, row in enumerate(rows)]
    return "\n".join([f"==== {title} ====", "       GPU0   GPU1   GPU2   GPU3", *lines, "", ""])


WEIGHTS = table("Weight between two GPUs", "15", "30", "72")
HOPS = table("Hops between two GPUs", "1", "1", "3")
TYPES = table("Link Type between two GPUs", "XGMI", "XGMI", "PCIE")
ACCESS = table("Link accessibility between two GPUs", "True", "True", "False", "True")
RATES = table("Bandwidth", "50000-200000", "0-0", "N/A", "N/A")
NUMA = "".join(f"GPU[{n}]\t\t: (Topology) Numa Node: {n // 3}\n" for n in range(4))
WHOLE = "=== ROCm System Management Interface ===\n" + WEIGHTS + HOPS + TYPES + NUMA


def as_json():
    pairs = {}
    for a, b in combinations(range(4), 2):
        between = f"between DRM devices {a} and {b}"
        pairs[f"(Topology) Weight {between}"] = str(72 if b == 3 else 15 * (b - a))
        pairs[f"(Topology) Link type {between}"] = "PCIE" if b == 3 else "XGMI"
    cards = {f"card{n}": {"(Topology) Numa Node": str(n // 3)} for n in range(4)}
    return json.dumps(cards | {"system": pairs})


LAYOUTS = {
    "whole": WHOLE,
    "another order": NUMA + ACCESS + TYPES + WEIGHTS,
    "a table twice": WHOLE + TYPES,
    "hops for weights": table("Hops between two GPUs", "1", "2", "3") + TYPES + NUMA,
    "heavier links": table("Weight between two GPUs", "20", "40", "72") + TYPES + NUMA,
    "no bandwidth known": WHOLE + table("Bandwidth", "0-0", "0-0", "N/A", "N/A"),
    "weights alone": WEIGHTS + NUMA,
    "affinity alone": WHOLE.replace("Node", "Affinity"),
    "quoted": re.sub("(?m)^", "> ", WHOLE),
    "commented": re.sub("(?m)^", "# ", WHOLE),
    "double spaced": WHOLE.replace("\n", "\n\n"),
    "after a variable": f"name=box\n$ rocm-smi --showtopo\n{WHOLE}$ ",
    "json": as_json(),
    "amd-smi": re.sub(r"GPU(\d)", r"0000:\g<1>c:00.0", WEIGHTS + TYPES).replace(
        "between two GPUs", "TABLE:"
    )
    + NUMA,
}


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_machine(imported, text):
    machine = imported(text).machine
    assert (machine.gpus, machine.fabric, machine.links) == (4, "xgmi", CHAIN)
    assert machine.numa == (0, 0, 0, 1)


def test_link_types_alone_are_taken_as_direct_with_a_warning(imported):
    node = imported(TYPES)
    assert node.machine.links == ((0, 1, 1), (0, 2, 1), (1, 2, 1))
    assert "no weights" in str(node.warnings[0])


def test_the_bandwidth_table_counts_the_links(imported):
    machine = imported(WHOLE + RATES).machine
    assert (machine.links, machine.link_bandwidth) == (((0, 1, 4), (1, 2, 4)), 50)
    assert machine.origins["link_bandwidth"].status == "source"


def test_a_product_name_gives_the_model(imported):
    machine = imported(WHOLE + "GPU[0]\t: Card Series: \tAMD Instinct MI325X\n").machine
    assert (machine.architecture, machine.multiprocessors) == ("gfx942", 304)
    assert machine.link_bandwidth == 64


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["GFX Version: gfx9010"], ("gfx90a", None, 50)),
        (["GFX Version: gfx9402"], ("gfx942", None, 64)),
        (["Card Series: N/A", "Card Model: 0x74a1"], ("gfx942", 304, 64)),
        (["Card series: 0x738c", "Card model: 0x0c34"], ("gfx908", 120, 46)),
    ],
)
def test_a_gpu_is_known_by_its_codes(imported, lines, expected):
    machine = imported(WHOLE + "".join(f"GPU[0]\t: {line}\n" for line in lines)).machine
    assert (machine.architecture, machine.multiprocessors, machine.link_bandwidth) == expected


def test_a_partition_has_not_its_models_multiprocessors(imported):
    text = WHOLE.replace("15", "13") + "GPU[0]\t: Card Series: \tAMD Instinct MI300X\n"
    assert imported(text).multiprocessors is None


def test_a_machine_without_xgmi_or_numa_nodes_is_read(imported):
    machine = imported(TYPES.replace("XGMI", "PCIE") + NUMA.replace(": 1", ": -1")).machine
    assert (machine.fabric, machine.numa, machine.architecture) == (None, (), "gfx")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HOPS, "no table of link types"),
        (TYPES[: TYPES.rindex("GPU3")], "4 columns and 3 rows"),
        (TYPES.replace("PCIE", "\nPCIE", 1), "cut or wrapped"),
        (TYPES.replace("XGMI", "PCIE", 1), "and also"),
        (TYPES.replace("XGMI", "XGM", 1), "cannot be 'XGM'"),
        (TYPES.replace("\nGPU1", "\nGPU7"), "GPU1 is missing"),
        (TYPES + TYPES.replace("XGMI", "PCIE"), "second link type table"),
        (re.sub("(?m)^", "box: ", TYPES), "starts with 'box:'"),
        (WHOLE[: WHOLE.index("GPU0", WHOLE.index("Link Type"))], "has no rows"),
        (as_json().replace("Weight between DRM devices 1 and 2", ""), "1 and 2 is missing"),
    ],
    ids=lambda value: value[-24:],
)
def test_damaged_text_is_refused_with_its_cause(script, text, words):
    with refused("bad-topology", words):
        load_topology(script(text, "topo"))
