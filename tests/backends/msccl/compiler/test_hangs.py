import re

import pytest

from msl import AllReduce, chunk, compile_program
from tests.support.building import IN, TARGETS, codes, exchange, program, ring_allreduce, sound
from tools.oracle.xml_interpreter import faults

MIB = 1 << 20


def max_bytes(compiled):
    return int(re.search(r'maxBytes="(\d+)"', compiled.xml)[1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("protocol", "width"), [("Simple", 2), ("Simple", 30), ("LL", 8)])
def test_a_ring_of_wide_ranges_is_safe_at_every_size(target, protocol, width):
    compiled, figures = sound(ring_allreduce(4, width=width, protocol=protocol), target)
    assert codes(compiled) == []
    assert figures.chain_hops == 6


def test_a_ring_whose_ranges_fit_the_fifo_stays_fused():
    assert sound(ring_allreduce(4, width=7, protocol="LL"))[1].steps == 28


def test_a_ring_a_little_too_wide_is_halved_and_stays_fused():
    _, figures = sound(ring_allreduce(4, width=2))
    assert (figures.steps, figures.channels, figures.waits) == (2 * 28, 2, 0)


def test_a_crowded_ring_is_spread_over_channels_and_stays_fused():
    _, figures = sound(ring_allreduce(4, laps=3))
    assert (figures.steps, figures.channels) == (3 * 28, 3)


def test_a_crowded_ring_without_spare_channels_is_unfused():
    assert sound(ring_allreduce(3, laps=2, instances=32))[1].channels == 32


def test_a_manual_placement_gets_its_largest_safe_size():
    compiled, figures = sound(exchange(4), every_size=False)
    assert codes(compiled) == ["size-limited"]
    assert figures.threadblocks == 2
    assert max_bytes(compiled) == 8 * MIB + 1
    one_size_more = compiled.xml.replace(str(8 * MIB + 1), str(8 * MIB + 9))
    assert faults(one_size_more) == {"deadlock"}


def test_a_manual_placement_that_is_safe_where_asked_is_left_alone():
    compiled, figures = sound(exchange(4), every_size=False, max_bytes=4 * MIB)
    assert (codes(compiled), figures.threadblocks) == ([], 2)


@pytest.mark.parametrize("asked", [{"max_bytes": 8 * MIB + 8}, {"min_bytes": 16 * MIB}])
def test_asking_for_more_repairs_the_placement(asked):
    compiled, _ = sound(exchange(4), **asked)
    assert codes(compiled) == ["placement-repaired"]
    assert max_bytes(compiled) == asked.get("max_bytes", 128 * MIB) + 1


def test_a_placement_that_is_never_safe_is_repaired():
    hints = {"sendtb": 0, "recvtb": 0}
    assert codes(sound(ring_allreduce(3, laps=2, hints=hints))[0]) == ["placement-repaired"]


def test_without_spare_threadblocks_a_repair_takes_turns_instead():
    with program(AllReduce(4, 4, inplace=True), instances=16) as built:
        pairs = [(src, dst) for src in range(4) for dst in range(4) if src != dst]
        received = [chunk(s, IN, 0, 4).copy(d, "in", sendtb=d, recvtb=s) for s, d in pairs]
        for c in received:
            chunk(c.rank, IN, 0, 4).reduce(c, sendtb=c.rank)
    compiled, figures = sound(built, "rccl", max_bytes=1 << 32)
    assert codes(compiled) == ["placement-repaired"]
    assert figures.max_threadblocks_per_rank == 64


@pytest.mark.parametrize(("target", "piece"), [("azure", 32768), ("rccl", 16384)])
def test_the_bound_stays_within_the_loop_counter(target, piece):
    compiled = compile_program(ring_allreduce(2, protocol="LL"), target=target, max_bytes=1 << 50)
    assert max_bytes(compiled) == 65536 * piece * 2
    assert codes(compiled) == ["size-limited"]
