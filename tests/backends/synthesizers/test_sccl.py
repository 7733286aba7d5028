import gzip
import io
import json
import lzma
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, repair_file, verify_file
from tests.backends.synthesizers.schedules import chunks_of, sccl
from tests.support.building import codes
from tools.oracle.xml_interpreter import faults

STANDARD = [
    "Allgather",
    "Alltoall",
    "ReduceScatter",
    "Allreduce",
    "Broadcast",
    "Reduce",
    "Gather",
    "Scatter",
]
PAIR = sccl("Allgather", 2, [[[0, 0, 1], [1, 1, 0]]])


def random_steps(name, ranks, parts, root, random):
    """Each address is summed up a random tree, and then passed on along a random chain."""
    sources, ends, steps = {}, {}, {}
    for source, last, address in chunks_of(name, ranks, root):
        sources.setdefault(address, []).append(source)
        ends[address] = last
    for address in range(len(sources) * parts):
        holders = random.sample(sources[address // parts], len(sources[address // parts]))
        hops = [(holders[n], random.choice(holders[:n])) for n in reversed(range(1, len(holders)))]
        others = [rank for rank in range(ranks) if rank != holders[0]]
        chain = [r for r in others if r in ends[address // parts] or random.random() < 0.3]
        random.shuffle(chain)
        hops += zip([holders[0], *chain], chain, strict=False)
        for step, hop in enumerate(hops):
            steps.setdefault(step, []).append([address, *hop])
    return list(steps.values())


@settings(max_examples=12)
@given(
    st.sampled_from(STANDARD),
    st.integers(2, 4),
    st.integers(1, 2),
    st.randoms(use_true_random=False),
)
def test_any_routing_compiles_to_its_collective(saved, name, ranks, parts, random):
    root = random.randrange(ranks)
    steps = random_steps(name, ranks, parts, root, random)
    xml = repair_file(saved(sccl(name, ranks, steps, parts, root)), target="rccl").xml
    assert f'coll="{name.lower()}"' in xml
    assert faults(xml, "rccl", root=root, runs=1) == set()


DOUBLING = sccl("Allreduce", 4, [[[0, r, r ^ bit] for r in range(4)] for bit in (1, 2)])


@pytest.mark.parametrize(
    ("target", "options", "placement"),
    [
        ("msccl", {}, 'inplace="1" outofplace="0"'),
        ("msccl", {"one_placement": True}, 'inplace="0" outofplace="1"'),
        ("azure", {}, 'inplace="1" outofplace="1"'),
    ],
)
def test_the_sends_of_a_step_read_the_state_before_it(saved, target, options, placement):
    xml = repair_file(saved(DOUBLING), target=target, **options).xml
    assert placement in xml
    assert faults(xml, target) == set()


def test_a_collective_that_no_runtime_names_is_custom(saved):
    path = saved(sccl("Scan", 3, [[[0, 0, 1]], [[0, 1, 2]]]))
    prefixes = {(rank, 0): [(source, 0) for source in range(rank + 1)] for rank in range(3)}
    assert faults(repair_file(path).xml, expected=prefixes) == set()
    assert verify_file(path).sound_on == ("msccl", "mscclpp")


def test_taccl_says_which_sends_reduce_and_where_its_nodes_are(saved):
    def allreduce(second):
        steps = [[[0, 0, 1, 0, 1, "rrc"]], [[0, 1, 0, 40, 0, second]]]
        return saved(
            sccl("Allreduce", 2, steps, tag="sccl_type") | {"topology": {"ngpus_per_node": 1}}
        )

    assert faults(repair_file(allreduce(None)).xml) == set()
    assert '"port"' in repair_file(allreduce(None), target="mscclpp").text
    with pytest.raises(MslError, match="more than once"):
        repair_file(allreduce("rrc"))


@pytest.mark.parametrize("idle", [[0, 1, 0], [0, 1, 1]], ids=["back", "onto itself"])
def test_a_send_that_brings_nothing_is_left_out_aloud(saved, idle):
    compiled = repair_file(saved(sccl("Broadcast", 2, [[[0, 0, 1]], [idle]])), target="rccl")
    assert "idle-send" in codes(compiled)
    assert compiled.xml.count('type="s"') == 1


@pytest.mark.parametrize(
    ("document", "code", "words"),
    [
        (sccl("Allgather", 2, [[[0, 0, 1]]]), "wrong-result", "no send brings address 1"),
        (sccl("Broadcast", 3, [[[0, 0, 1], [0, 1, 2]]]), "unwritten", "steps[0].sends[1] sends"),
        (sccl("Reduce", 3, [[[0, 1, 0]]]), "wrong-result", "steps[0].sends[0] brings"),
        (sccl("Reduce", 3, [[[0, 1, 0], [0, 1, 2]], [[0, 2, 0]]]), "wrong-result", "count twice"),
        (sccl("Allgather", 2, [[[0, 0, 2]]]), "bad-schedule", "sends[0][2] must be an integer"),
        (sccl("Allgather", 2, [[[0, 0, True]]]), "bad-schedule", "not true"),
        (PAIR | {"output_map": {"0": [0]}}, "bad-schedule", "output_map.0 gives rank 0 other"),
        (PAIR | {"steps": None}, "bad-schedule", "lacks the key 'steps'"),
        (PAIR | {"msccl_type": "topology"}, "bad-schedule", 'must be "algorithm"'),
        (
            PAIR | {"collective": PAIR["collective"] | {"name": "Alltoall(n=2)"}},
            "bad-schedule",
            "describe allgather",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_schedule_gets_an_error_at_its_place(saved, document, code, words):
    with pytest.raises(MslError, match=re.escape(words)) as caught:
        repair_file(saved(document))
    assert caught.value.code == code
    assert caught.value.diagnostics[0].site.line > 0


def test_a_wrong_schedule_is_faulty_everywhere_but_can_be_let_through(saved):
    path = saved(sccl("Allgather", 2, [[[0, 0, 1]]]))
    assert verify_file(path).sound_on == ()
    assert codes(repair_file(path, check_result=False)) == ["partial-result"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: text.encode("utf-16"),
    ],
    ids=["gz", "xz", "utf-16"],
)
def test_the_content_decides_and_not_the_name(mslc, workdir, monkeypatch, saved, encode):
    data = encode(json.dumps(PAIR))
    (workdir / "pair.out").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    expected = repair_file(saved(PAIR)).xml
    assert mslc("compile", "pair.out").out == mslc("compile", "-").out == expected


@pytest.mark.parametrize(
    "command",
    ["verify", "emulate --size 64", "simulate --topology ring(2) --sizes 1M", "view -o page.html"],
)
def test_other_commands_take_a_schedule(mslc, saved, command):
    name, *options = command.split()
    assert mslc(name, saved(PAIR), *options).status == 0
    assert mslc(name, saved(PAIR | {"steps": []}), *options).status == 1


def test_the_compiled_file_never_replaces_the_schedule(mslc, saved):
    path = saved(PAIR)
    assert mslc("compile", path, "-o", path).status != 0
    assert json.loads(path.read_text()) == PAIR


@pytest.mark.parametrize(
    "name", ["sccl_allgather_ring4", "sccl_reduce_scatter_ring4", "taccl_alltoall_8"]
)
def test_the_published_schedules_are_sound_on_every_target(shared, name):
    report = verify_file(shared / "corpus" / "schedules" / f"{name}.json")
    assert report.sound_on == ("msccl", "azure", "rccl", "mscclpp")


def test_a_composed_allreduce_has_as_many_chunks_as_it_sends(saved):
    composed = sccl("Allreduce", 2, [[[0, 1, 0], [1, 0, 1]], [[0, 0, 1], [1, 1, 0]]])
    compiled = repair_file(saved(composed), target="rccl")
    assert 'nchunksperloop="2"' in compiled.xml
    assert faults(compiled.xml, "rccl", runs=1) == set()
    assert "taken to be 2 as in the sends" in compiled.warnings[0].message


def test_a_stray_address_does_not_divide_an_allreduce(saved):
    with pytest.raises(MslError, match="sends address 7"):
        repair_file(saved(sccl("Allreduce", 2, [[[0, 1, 0], [0, 0, 1], [7, 0, 1]]])))


def test_a_schedule_takes_a_protocol_and_instances(mslc, saved):
    xml = mslc("compile", saved(PAIR), "--protocol", "ll", "--instances", "3").out
    assert xml == repair_file(saved(PAIR), protocol="LL", instances=3).xml
    assert 'proto="LL" nchannels="3" nchunksperloop="6"' in xml
    assert faults(xml, runs=1) == set()


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"protocol": "fast"}, "bad-argument"),
        ({"instances": 0}, "bad-argument"),
        ({"instances": 1 << 40}, "limit"),
    ],
)
def test_bad_settings_are_refused(saved, settings, code):
    with pytest.raises(MslError) as caught:
        repair_file(saved(PAIR), **settings)
    assert caught.value.code == code


def test_a_compiled_file_keeps_its_own_settings(saved):
    with pytest.raises(MslError, match="has its own protocol"):
        repair_file(repair_file(saved(PAIR)), instances=2)


def test_verify_says_that_a_schedule_must_be_compiled(mslc, saved):
    assert "note[not-compiled]" in mslc("verify", saved(PAIR)).out
