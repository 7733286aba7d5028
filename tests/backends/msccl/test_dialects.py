"""The `copy` and `op` elements that SCCL wrote in 2021."""

import re

import pytest

from msl import MslError, repair_file, verify_file
from tests.support.building import codes
from tests.support.handmade import block, step, two_ranks
from tools.oracle.xml_interpreter import faults


def allgather(talking, header=""):
    """Two ranks with two chunks each. `talking` gives the steps for two offsets in the output."""
    gpus = (
        f'<gpu id="{rank}" i_chunks="2" o_chunks="4">\n'
        f'<copy i_off="0" o_off="{2 * rank}"/><copy i_off="1" o_off="{2 * rank + 1}"/>\n'
        f'<tb id="0" send="{1 - rank}" recv="{1 - rank}" chan="0">\n'
        f"{talking(2 * rank, 2 - 2 * rank)}</tb></gpu>\n"
        for rank in range(2)
    )
    return f'<algo name="old" nchannels="1"{header}>\n{"".join(gpus)}</algo>'


def steps(own, other):
    send, receive = step("s", f"o{own}", cnt=2), step("r", dst=f"o{other}", cnt=2)
    return f'<step s="0" {send}/><step s="1" {receive}/>'


def ops(own, other):
    return (
        '<op step="0" type="nop"/>'
        f'<op step="1" type="s" buf="o" off="{own}" cnt="2"/>'
        f'<op step="2" type="r" buf="o" off="{other}"  cnt="2"/>'
    )


def ops_through_scratch(own, other):
    """Each rank also has its peer hold a chunk, and gets it back."""
    return ops(own, other) + (
        '<op step="3" type="s" buf="i" off="0"/><op step="4" type="r" buf="o" off="4"/>'
        f'<op step="5" type="s" buf="o" off="4"/><op step="6" type="r" buf="o" off="{own}"/>'
    )


@pytest.fixture
def saved(tmp_path):
    def save(xml):
        (tmp_path / "old.xml").write_text(xml)
        return tmp_path / "old.xml"

    return save


@pytest.mark.parametrize("talking", [steps, ops, ops_through_scratch])
def test_copies_come_before_the_steps_that_send_them(saved, talking):
    compiled = repair_file(saved(allgather(talking)))
    assert 'coll="allgather" inplace="0"' in compiled.xml
    assert faults(compiled.xml, runs=1) == set()
    assert "repaired" in codes(compiled) and "old-element" not in codes(compiled)


@pytest.mark.parametrize("inplace", [0, 1])
def test_verify_ignores_copies_as_the_runtimes_do_and_says_so(saved, inplace):
    header = f' proto="LL" ngpus="2" nchunksperloop="4" coll="allgather" inplace="{inplace}"'
    path = saved(allgather(steps, header).replace('o_chunks="4"', 'o_chunks="4" s_chunks="0"'))
    report = verify_file(path, target="msccl")
    assert bool(report.sound_on) == bool(inplace)
    assert "old-element" in [finding.code for finding in report.findings["msccl"]]
    assert faults(repair_file(path).xml, runs=1) == set()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('o_off="1"', 'o_off="9"', "out of bounds"),
        (' buf="o"', "", "<op> lacks the attribute 'buf'"),
        ("</tb>", '</tb><copy i_off="0" o_off="0"/>', "must come before"),
    ],
)
def test_a_faulty_element_is_an_error(saved, old, new, words):
    xml = allgather(ops, ' coll="allgather" inplace="0"').replace(old, new, 1)
    with pytest.raises(MslError, match=words):
        repair_file(saved(xml))


SUM = two_ranks(
    block(step("s"), step("r", dst="s0", hasdep=1), talks=True),
    block(step("re", "s0", wait=(0, 1))),
)


@pytest.mark.parametrize(
    ("left_out", "is_said"),
    [
        (r' hasdep="."', True),
        (r' cnt="1"', True),
        (r' chan="0"| (send|recv)="-1"', True),
        (r' [io]_chunks="1"', True),
        (r' s="."', False),
        (r' dep(id|s)="-1"', False),
        (r'(?<=type="r") srcbuf="i" srcoff="0"', False),
    ],
)
def test_an_attribute_that_is_unused_or_usual_may_be_left_out(saved, left_out, is_said):
    whole = repair_file(saved(SUM)).xml
    path = saved(re.sub(left_out, "", SUM))
    assert verify_file(path).sound_on == ()
    compiled = repair_file(path)
    assert (compiled.xml, codes(compiled)) == (whole, ["inferred"] * is_said)


@pytest.mark.parametrize("left_out", [' depid="0"', ' deps="1"', ' dstbuf="s"', ' srcbuf="s"'])
def test_an_attribute_that_is_needed_is_not_guessed(saved, left_out):
    with pytest.raises(MslError, match="<step> lacks the attribute"):
        repair_file(saved(SUM.replace(left_out, "")))


def test_a_rank_without_threadblocks_does_nothing(saved):
    idle = '<gpu id="2" i_chunks="0" o_chunks="0" s_chunks="0"/></algo>'
    xml = SUM.replace('ngpus="2"', 'ngpus="3"').replace("</algo>", idle)
    assert faults(repair_file(saved(xml.replace("allreduce", "custom"))).xml, runs=1) == set()
    with pytest.raises(MslError, match=r"missing input\[0\] of rank 2"):
        repair_file(saved(xml))
