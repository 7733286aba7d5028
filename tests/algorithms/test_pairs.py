"""The all-pairs algorithms with their sums spread over threadblocks."""

from xml.etree import ElementTree

import pytest

from msl import compile_program
from msl.algorithms.allreduce_allpairs import allreduce_allpairs
from msl.algorithms.reduce_scatter_allpairs import reduce_scatter_allpairs
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import explain


@pytest.mark.parametrize(
    ("algorithm", "hops"), [(allreduce_allpairs, 2), (reduce_scatter_allpairs, 1)]
)
@pytest.mark.parametrize(("target", "inplace"), [("azure", True), ("rccl", False), ("rccl", True)])
@pytest.mark.parametrize(("ranks", "shards", "paired"), [(1, 2, True), (3, 4, False), (4, 1, True)])
def test_it_is_sound_and_costs_no_more(algorithm, hops, target, inplace, ranks, shards, paired):
    program = algorithm(ranks, inplace=inplace, shards=shards, paired=paired)
    xml = compile_program(program, target=target).xml
    assert explain(xml, target, runs=1) == []
    assert measure(xml).chain_hops == hops * (ranks > 1)
    assert set(measure(xml).chunks_sent) == {hops * (ranks - 1) * shards}


@pytest.mark.parametrize(("paired", "blocks"), [(True, 4), (False, 7)])
def test_each_shard_is_summed_by_its_own_threadblock(paired, blocks):
    xml = compile_program(allreduce_allpairs(4, shards=4, paired=paired)).xml
    own = ElementTree.fromstring(xml).findall("gpu[@id='1']/tb")
    assert len(own) == blocks
    assert sum(block.find("step[@type='re']") is not None for block in own) == 4
