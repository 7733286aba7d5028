import re
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, repair_file
from tests.backends.synthesizers.schedules import hop, teccl
from tests.support.building import codes
from tools.oracle.xml_interpreter import faults

GPUS = 2, 5, 7
RING = [
    (chunk, GPUS[first], GPUS[(first + n) % 3], GPUS[(first + n + 1) % 3], n)
    for chunk in range(2)
    for first in range(3)
    for n in range(2)
]


def alltoall(routes):
    """Chunk 2 of vertex 2, which is for vertex 7, takes `routes`. All others go straight."""
    pairs = [pair for pair in permutations(GPUS, 2) if pair != (2, 7)]
    return [(GPUS.index(b), a, a, b, 0, 1.0) for a, b in pairs] + [(2, 2, *way) for way in routes]


def sound(path, coll, chunks):
    compiled = repair_file(path)
    assert f'nchunksperloop="{chunks}" ngpus="3" coll="{coll}"' in compiled.xml
    assert faults(compiled.xml, runs=1) == set()
    return compiled


def sent_chunks(xml, sender, receiver):
    gpu = re.search(rf'(?s)<gpu id="{sender}".*?</gpu>', xml)[0]
    blocks = "".join(re.findall(rf'(?s)send="{receiver}".*?</tb>', gpu))
    return sum(map(int, re.findall(r'type="(?:s|rcs)".*? cnt="(\d+)"', blocks)))


def test_vertices_become_ranks_aloud(saved):
    (said,) = sound(saved(teccl(RING, key="6-Flows")), "allgather", 6).warnings
    assert "vertices 2, 5, 7 are ranks 0-2" in said.details


def test_flows_are_ordered_by_their_data(saved):
    sound(saved(teccl([(*flow[:4], 0) for flow in reversed(RING)])), "allgather", 6)


def test_what_leaves_a_switch_comes_from_the_gpu_that_fed_it(saved):
    flows = [(0, gpu, gpu, 0, 0) for gpu in GPUS]
    flows += [(0, a, 0, b, 1) for a, b in permutations(GPUS, 2)]
    compiled = sound(saved(teccl(flows)), "allgather", 3)
    assert {sent_chunks(compiled.xml, a, b) for a, b in permutations(range(3), 2)} == {1}


@settings(max_examples=5)
@given(st.fractions(0, 1, max_denominator=12))
def test_a_split_chunk_keeps_its_shares(saved, share):
    direct, relayed = round(float(share), 6), round(float(1 - share), 6)
    routes = [(2, 7, 0, direct), (2, 5, 1, relayed), (5, 7, 2, relayed)]
    compiled = sound(saved(teccl(alltoall(routes))), "alltoall", 3 * share.denominator)
    assert sent_chunks(compiled.xml, 0, 2) == share.numerator
    assert codes(compiled) == ["inferred"]


def test_shares_without_a_small_denominator_are_rounded_aloud(saved):
    routes = [(2, 7, 0, 0.9962), (2, 5, 0, 0.0038), (5, 7, 1, 0.0038)]
    assert "rounded" in codes(sound(saved(teccl(alltoall(routes))), "alltoall", 3 * 64))


def test_a_hop_that_two_shares_make_may_be_listed_once(saved):
    shared, first, second = (2, 5, 0, 0.5), (5, 7, 1, 0.5), (5, 7, 2, 0.5)
    paths = [[[way[2], hop(*way)] for way in (shared, last)] for last in (first, second)]
    sound(saved(teccl(alltoall([shared, first, second]), {(7, 2, 2): paths})), "alltoall", 6)
    with pytest.raises(MslError, match=r"only 0\.5 reaches"):
        repair_file(saved(teccl(alltoall([shared, first]), {(7, 2, 2): paths})))


@pytest.mark.parametrize(
    ("document", "code", "words"),
    [
        (teccl(RING[1:]), "unwritten", "7-Flows[0] sends chunk 0 from 2 on from 5"),
        (teccl(RING[:-1]), "wrong-result", "no send brings chunk 1 from 7"),
        (teccl(RING, {(9, 0, 2): [], (5, 0, 2): []}), "wrong-result", "never written"),
        (teccl(alltoall([])), "wrong-result", "no send brings chunk 2 from 2"),
        (teccl(alltoall([(2, 5, 0, 1.0)])), "wrong-result", "only 0 reaches"),
        (teccl(alltoall([(2, 7, 0, 1.0), (2, 7, 1, 0.5)])), "unwritten", "that much"),
        (teccl([(10**8, 0, 0, 1, 0)]), "limit", "over msl's limits"),
        (teccl([]), "bad-schedule", "is empty"),
        ({"7-Flows": ["Chunk 0 went home"]}, "bad-schedule", "7-Flows[0] must be such as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_schedule_gets_an_error_at_its_place(saved, document, code, words):
    with pytest.raises(MslError, match=re.escape(words)) as caught:
        repair_file(saved(document))
    assert caught.value.code == code
    assert caught.value.diagnostics[0].site.line > 0


@pytest.mark.parametrize("name", ["allgather_ndv2", "alltoall"])
def test_the_published_schedules_compile(shared, name):
    xml = repair_file(shared / "corpus" / "schedules" / f"teccl_{name}.json", target="rccl").xml
    assert f'ngpus="15" coll="{name.partition("_")[0]}"' in xml
    assert faults(xml, "rccl", runs=1) == set()
