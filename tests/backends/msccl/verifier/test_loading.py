import pytest

from tests.support.handmade import block, local, step, swap_and_add, two_ranks

GOOD = swap_and_add()
COPY = step("cpy", dst="s0")


def adds(count, **last):
    return [COPY, *[step("re", dst="s0")] * (count - 1), step("re", dst="s0", **last)]


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_a_good_file_has_no_fault(findings_of, target):
    assert findings_of(GOOD, target) == []


@pytest.mark.parametrize(
    ("old", "new", "target", "words"),
    [
        ('proto="Simple"', 'proto="simple"', "msccl", "none of Simple, LL, LL128"),
        ('coll="allreduce"', 'coll="reducescatter"', "msccl", "is none of"),
        ('coll="allreduce"', 'coll="custom"', "rccl", "is none of"),
        ('nchunksperloop="1"', 'nchunksperloop="0"', "msccl", "must be above 0"),
        ('maxBytes="268435456"', 'maxBytes="0"', "msccl", "never selected"),
        ('minBytes="0"', 'minBytes="999999999"', "azure", "never selected"),
        ('inplace="1"', 'inplace="0"', "azure", "both 0"),
        (' outofplace="0"', "", "azure", "lacks outofplace"),
        (' name="test"', "", "msccl", "lacks name"),
        ('inplace="1"', 'inplace="1" nthreads="96"', "msccl", "power of two"),
        ('nchannels="2"', 'nchannels="33"', "azure", "over 32"),
        ('ngpus="2"', 'ngpus="3"', "msccl", "rank 2 has no threadblock"),
        ('i_chunks="1"', 'i_chunks="2"', "msccl", "must be 0 or 1"),
        ('i_chunks="1"', 'i_chunks="0"', "rccl", "declares 0 chunks of input"),
        ('<tb id="0"', '<tb id="1"', "msccl", "should have id 0"),
        ('send="1"', 'send="0"', "msccl", "not another of the 2 ranks"),
        ('send="1"', 'send="-1"', "msccl", "has no send peer"),
        ('chan="0"', 'chan="2"', "msccl", "outside the 2 channels"),
        ('chan="0"', 'chan="1"', "msccl", "declares the other end"),
        (' s="2"', ' s="64"', "azure", "s=64 is outside 0 to 63"),
        ('cnt="1"', 'cnt="72"', "msccl", "outside 0 to 71"),
        ('hasdep="0"', 'hasdep="2"', "msccl", "must be 0 or 1"),
        ('depid="-1"', 'depid="1"', "msccl", "does not exist"),
        ('srcoff="0"', 'srcoff="-1"', "msccl", "out of bounds"),
        ('type="re"', 'type="ra"', "msccl", "type='ra' is none of"),
        ('type="r"', 'type="rrc"', "rccl", "has no kernel"),
        ('srcbuf="i"', 'srcbuf="x"', "msccl", "srcbuf='x' is none of"),
        (' deps="-1"', "", "msccl", "lacks the attribute 'deps'"),
        ('<gpu id="1"', '<gpu id="0"', "msccl", "second <gpu>"),
        ("<algo", "<note/><algo", "rccl", "first element"),
        ('hasdep="0"/>', 'hasdep="0"><x/></step>', "msccl", "crashes the loader"),
    ],
)
def test_each_rule_can_fail(findings_of, old, new, target, words):
    assert old in GOOD
    found = [
        f for f in findings_of(GOOD.replace(old, new, 1), target) if words in f.diagnostic.message
    ]
    assert [finding.code for finding in found[:1]] == ["load"]
    assert found[0].diagnostic.site.line >= 1


@pytest.mark.parametrize(
    ("blocks", "one_more", "target"),
    [
        ([block(*[COPY] * 256)], [block(*[COPY] * 257)], "msccl"),
        ([block(*[COPY] * 64)], [block(*[COPY] * 65)], "azure"),
        ([block()] * 216, [block()] * 217, "msccl"),
        ([block()] * 64, [block()] * 65, "rccl"),
        ([block(*adds(15))], [block(*adds(16))], "msccl"),
    ],
)
def test_limits_are_exact(findings_of, blocks, one_more, target):
    def loading(blocks):
        return [f for f in findings_of(two_ranks(*blocks), target) if f.code == "load"]

    assert loading(blocks) == []
    assert len(loading(one_more)) == 1


def test_the_element_limit_is_exact(findings_of):
    def with_steps(count):
        nops = [step("nop")] * 255
        blocks = [block(*nops)] * 15 + [block(*nops[: count - 15 * 255])]
        return [finding.diagnostic.message for finding in findings_of(local(*blocks))]

    assert with_steps(4095 - 3 - 16) == []
    assert with_steps(4096 - 3 - 16) == ["rank 0 reads 4,096 XML elements, over the limit of 4,095"]


@pytest.mark.parametrize(("awaited", "faults"), [(127, 0), (128, 1)])
def test_depid_is_eight_signed_bits(findings_of, awaited, faults):
    blocks = [block()] * 130
    blocks[awaited] = block(step("cpy", dst="s0", hasdep=1))
    blocks[129] = block(step("cpy", "s0", "s1", wait=(awaited, 0)))
    assert len(findings_of(local(*blocks))) == faults


def test_two_threadblocks_may_not_share_a_connection_even_if_one_is_idle(findings_of):
    [finding] = findings_of(
        GOOD.replace("</gpu>", '<tb id="1" send="1" recv="-1" chan="0"/></gpu>', 1)
    )
    assert "two threadblocks corrupt one connection" in finding.diagnostic.message


def test_a_step_after_a_waiting_nop_needs_its_own_wait(findings_of):
    [finding] = findings_of(
        local(block(step("cpy", dst="s1", hasdep=1)), block(step("nop", wait=(0, 0)), COPY))
    )
    assert "must have a wait of its own" in finding.diagnostic.message


def test_the_loader_cuts_a_run_once_at_sixteen(findings_of):
    assert findings_of(local(block(*adds(33)), proto="LL")) == []
    [finding] = findings_of(local(block(*adds(34)), proto="LL"))
    assert "a run of 18" in finding.diagnostic.message


def test_unequal_counts_in_a_run_are_pointed_out(findings_of):
    xml = local(block(step("cpy", dst="s0", cnt=2), *adds(2, cnt=2)[1:]), chunks=2)
    assert "fused-count" in [note.code for note in findings_of(xml, notes=True)]
