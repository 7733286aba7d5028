"""The flags by which `mslc compile` learns the machine of a plan."""

import json

import pytest

PLAN = "--target", "mscclpp"
GATHER = """
    from msl import *

    @algorithm
    def gather(gpus_per_node: int = 8):
        with Program("gather", fully_connected(8), AllGather(8, 1, inplace=True)) as program:
            for sender in range(8):
                for receiver in set(range(8)) - {sender}:
                    chunk(sender, Buffer.input, 0).copy(receiver, Buffer.output, sender)
        return program
"""


def channel_types(outcome):
    assert outcome.status == 0, outcome.err
    return {channel["channel_type"] for channel in json.loads(outcome.out)["gpus"][0]["channels"]}


def test_a_layout_that_the_algorithm_takes_reaches_the_plan_too(mslc, script):
    assert channel_types(mslc("compile", script(GATHER), *PLAN)) == {"memory"}
    assert "port" in channel_types(mslc("compile", script(GATHER), *PLAN, "--gpus-per-node", 4))
    machine = "--topology", "fully_connected(8)", "--nodes", 2, "--gpus-per-node=4"
    assert "port" in channel_types(mslc("compile", "allreduce_hierarchical", *machine, *PLAN))


def test_xml_and_a_script_without_a_topology_can_be_given_a_machine(mslc, script):
    assert mslc("compile", "allreduce_allpairs", "-o", "old.xml").status == 0
    for source in "old.xml", script(GATHER):
        assert mslc("compile", source, *PLAN, "--switch").codes("error") == ["unsupported"]
        outcome = mslc("compile", source, *PLAN, "--switch", "--topology", "dgx_h100")
        assert "switch" in channel_types(outcome)


@pytest.mark.parametrize(("machine", "code"), [("ring(8)", "no-link"), ("amd4", "rank-mismatch")])
def test_the_machine_must_suit_the_program(mslc, script, machine, code):
    assert mslc("compile", script(GATHER), *PLAN, "--topology", machine).codes("error") == [code]


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_an_xml_target_leaves_topology_to_the_algorithm(mslc, script, order):
    words = [script(GATHER), "--topology=dgx_h100"][order]
    assert mslc("compile", *words).status == 2


@pytest.mark.parametrize(
    ("target", "name", "expected"),
    [
        ("msccl", "a.json", ["wrong-suffix"]),
        ("mscclpp", "a.XML", ["wrong-suffix"]),
        ("mscclpp", "a.json", []),
        ("rccl", "a.txt", []),
    ],
)
def test_an_output_named_for_the_other_format_is_warned_of(mslc, target, name, expected):
    outcome = mslc("compile", "allgather_ring", "--target", target, "-o", name)
    assert (outcome.status, outcome.codes("warning")) == (0, expected)
