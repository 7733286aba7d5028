import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import dgx1, nvlink_only
from tests.support.language import refused


def printed(table, gap="\t", underline=("\x1b[4m", "\x1b[0m"), newline="\n", glue=False):
    def cell(row, column):
        count = table[row][column]
        return " X " if row == column else f"NV{count}" if count else "SYS"

    every = range(len(table))
    titles = gap.join([*(f"GPU{n}" for n in every), "CPU Affinity", "GPU NUMA ID"])
    rows = [gap.join([f"GPU{r}", *(cell(r, c) for c in every)]) for r in every]
    rows = [f"{row}{'' if glue else gap}0-31{gap}N/A" for row in rows]
    legend = ["", "Legend:", "  X    = Self", "  NV#  = a bonded set of # NVLinks"]
    return newline.join([gap + titles.join(underline), *rows, *legend])


@st.composite
def tables(draw):
    every = range(draw(st.integers(1, 5)))
    half = {(r, c): draw(st.sampled_from([0, 1, 12, 18])) for r in every for c in range(r)}
    return [[half.get((max(r, c), min(r, c)), 0) for c in every] for r in every]


@given(
    tables(),
    st.sampled_from(["\t", " ", "    "]),
    st.sampled_from([("\x1b[4m", "\x1b[0m"), ("[4m", "[0m"), ("", "")]),
    st.sampled_from(["\n", "\r\n", "\n  "]),
    st.booleans(),
)
def test_the_table_is_read_however_it_was_pasted(table, gap, underline, newline, glue):
    assert nvlink_only(printed(table, gap, underline, newline, glue)).links == table


def test_gpus_with_numbers_of_two_digits_are_read():
    table = [[6 * (row != column) for column in range(16)] for row in range(16)]
    assert nvlink_only(printed(table)).links == table


@pytest.mark.parametrize(
    "text",
    [
        "",
        "topo.txt",
        "\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX",
        "\tGPU0\tGPU1\nGPU0\tX\tNV1",
        printed([[0, 1], [2, 0]]),
    ],
    ids=["empty", "a path", "p2p", "cut short", "asymmetric"],
)
def test_other_text_is_refused(text):
    with refused("bad-topology", "nvidia-smi topo -m"):
        nvlink_only(text)


def test_a_missing_nvidia_smi_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with refused("bad-topology", "pass its text"):
        nvlink_only()


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("h200x8-ansi", 8, lambda a, b: 18),
        ("dgx1-mlx5", 8, lambda a, b: dgx1().link(a, b)),
        ("a100-pairs-spaces", 8, lambda a, b: 12 * (a ^ b == 1)),
        ("h100x4-spaces", 4, lambda a, b: 6),
        ("pcie8-no-nvlink", 8, lambda a, b: 0),
        ("2gpu-header-trimmed", 2, lambda a, b: 3),
    ],
)
def test_the_output_of_real_machines_is_read(shared, name, ranks, expected):
    text = (shared / "corpus" / "topo" / f"smi-{name}.txt").read_text(encoding="utf-8")
    every = range(ranks)
    assert nvlink_only(text).links == [[expected(a, b) * (a != b) for a in every] for b in every]


def test_a_host_called_gpu0_is_not_taken_for_the_header():
    text = "root@GPU0:~# nvidia-smi topo -m\nGPU0 X NV2\nGPU1 NV2 X\n"
    assert nvlink_only(text).link(0, 1) == 2


LINKED = printed([[0, 4], [4, 0]])
OTHER_OUTPUT = {
    "p2p": " \tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tOK\tX\n\nLegend:\n  X = Self\n  OK = Status Ok",
    "p2p unknown": "GPU0 GPU1\nGPU0 X U\nGPU1 U X",
    "p2p with other cells": "GPU0 GPU1\nGPU0 X N/A\nGPU1 N/A X",
    "a prompt like a tag": "<system> $ exit",
    "nvme": "\tNVMe0\tNVMe1\nGPU0\tPHB\tSYS\nGPU1\tSYS\tPHB",
    "pcie only": "$ nvidia-smi topo -mp\n" + printed([[0, 0], [0, 0]]),
    "nvlink": "GPU 0: A card (UUID: GPU-1)\n\t Link 0: 25 GB/s",
    "bandwidths": "   D\\D     0      1\n     0 900.1  11.2\n     1  11.3 901.5",
}


@pytest.mark.parametrize("other", OTHER_OUTPUT.values(), ids=OTHER_OUTPUT)
def test_other_output_around_the_table_is_passed_over(imported, other):
    for text in f"{other}\n{LINKED}", f"{LINKED}\n{other}":
        assert imported(text).machine == imported(LINKED).machine


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("GPU 0: NVIDIA B200 (UUID: GPU-1)", ("sm_100", 148, 50)),
        ("|   0  NVIDIA H100 PCIe    On  | 00000000:17:00.0 Off |", ("sm_90", 114, 25)),
        ("GPU 0: NVIDIA A100-SXM4-80GB\nGPU 1: NVIDIA Z9", (None, None, 25)),
        ("GPU 0: NVIDIA RTX A4000", (None, None, 25)),
    ],
)
def test_a_product_name_beside_the_table_gives_the_model(imported, line, expected):
    machine = imported(f"{line}\n{LINKED}").machine
    assert (machine.architecture, machine.multiprocessors, machine.link_bandwidth) == expected


def test_a_gpu_sends_through_all_its_nearest_ports(imported):
    text = "GPU0 NIC0 NIC1 NIC2\nGPU0 X PIX SYS PIX\n\nNIC0: rocep1s0\nNIC1: ibp2s0\nNIC2: rocep3s0"
    node = imported(text)
    assert [(nic.name, nic.bandwidth) for nic in node.machine.nics if nic.gpus] == [
        ("NIC0+NIC2", 50)
    ]
    assert node.machine.network == "roce"
    assert "bonded ports have 25 GB/s each" in str(node.joined(2).warnings[0])
