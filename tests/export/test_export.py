from pathlib import Path

import networkx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, SendRecv, chunk, compile_program
from msl.export import export
from tests.export.replay import SEND, SUM, decode, replay
from tests.support.building import IN, OUT, direct_alltoall, program, ring_allreduce
from tests.support.handmade import block, local, step, swap_and_add, two_ranks

FORMS = [
    ("msccl", "Simple", {}),
    ("rccl", "LL", {}),
    ("mscclpp", "Simple", {}),
    ("mscclpp", "LL", {}),
    ("mscclpp", "Simple", {"zero_copy": True}),
]


def nodes_of(exported):
    return [decode(path)[1] for path in exported.files]


def messages_in_a_row(ranks):
    graph = replay(ranks)
    for source, target in graph.edges:
        graph.edges[source, target]["weight"] = int(source[0] != target[0])
    return networkx.dag_longest_path_length(graph)


@settings(max_examples=10)
@given(st.sampled_from(FORMS), st.integers(2, 4), st.integers(1, 2))
def test_a_ring_keeps_its_bytes_and_its_depth(tmp_path_factory, form, count, instances):
    target, protocol, options = form
    built = ring_allreduce(count, instances=instances, protocol=protocol)
    size, prefix = count * 4096, tmp_path_factory.mktemp("ring") / "ring"
    exported = export(compile_program(built, target=target, **options), size, prefix)
    ranks = nodes_of(exported)
    for nodes in ranks:
        sent = sum(node["comm_size"] for node in nodes if node.type == SEND)
        assert sent == 2 * (count - 1) * size // count
    assert exported.sent_bytes == 2 * (count - 1) * size
    assert messages_in_a_row(ranks) == 2 * (count - 1)


def test_an_alltoall_has_no_sum_and_one_hop(tmp_path):
    ranks = nodes_of(export(direct_alltoall(3), "3KiB", tmp_path / "a"))
    assert [node.type for nodes in ranks for node in nodes].count(SUM) == 0
    assert messages_in_a_row(ranks) == 1


def test_a_rank_that_does_nothing_still_has_a_node_to_finish(tmp_path):
    with program(SendRecv(3, pairs=[(0, 1)])) as built:
        chunk(0, IN, 0).copy(1, OUT)
    assert list(map(len, nodes_of(export(built, 64, tmp_path / "a")))) == [1, 1, 1]


def test_a_sum_lasts_as_long_as_the_bandwidth_says(tmp_path):
    ranks = nodes_of(export(ring_allreduce(2), 4_000_000, tmp_path / "a", reduce_bandwidth=100))
    assert [node.duration for node in ranks[0] if node.type == SUM] == [20]


def test_the_replay_can_fail(tmp_path):
    first, second = nodes_of(export(ring_allreduce(2), 64, tmp_path / "a"))
    with pytest.raises(AssertionError):
        replay([first, second[:-1]])


@pytest.mark.parametrize(
    ("xml", "size", "code"),
    [
        (swap_and_add().replace('"re"', '"cpy"'), 64, "wrong-result"),
        (local(block(step("r"), step("s"), talks=True)), 64, "deadlock"),
        (swap_and_add(3), 64, "bad-size"),
        (swap_and_add(), "large", "bad-argument"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_nothing_is_written_for_a_call_that_cannot_work(tmp_path, xml, size, code):
    (tmp_path / "old.xml").write_text(xml)
    with pytest.raises(MslError) as caught:
        export(tmp_path / "old.xml", size, tmp_path / "a")
    assert caught.value.code == code
    assert [path.name for path in tmp_path.iterdir()] == ["old.xml"]


@pytest.mark.parametrize(
    "xml",
    [
        swap_and_add().replace(' ngpus="2"', ""),
        two_ranks(block(step("s", "i0"), step("r", dst="o1"), talks=True),
                  other=[block(step("s", "i0"), step("r", dst="o0"), talks=True)],
                  chunks=2, coll="allgather", inplace=0, outofplace=1),
    ],
    ids=["no ngpus", "no own block"],
)  # fmt: skip
def test_a_file_that_needs_repair_is_exported_repaired(tmp_path, xml):
    (tmp_path / "old.xml").write_text(xml)
    exported = export(tmp_path / "old.xml", 64, tmp_path / "a")
    assert exported.warnings[0].code == "repaired"
    assert (exported.messages, messages_in_a_row(nodes_of(exported))) == (2, 1)


def test_no_file_is_replaced_unless_all_can_be(tmp_path):
    (tmp_path / "a.0.et").write_text("earlier")
    (tmp_path / "a.1.et").mkdir()
    with pytest.raises(OSError):
        export(ring_allreduce(2), 64, tmp_path / "a")
    assert (tmp_path / "a.0.et").read_text() == "earlier"


def test_the_command_says_how_to_use_the_files_and_what_the_runtime_would_not_do(mslc):
    words = "export allreduce_ring --ranks 2 --format chakra --size 1GiB -o out/ring"
    status, out, errors = mslc(*words.split())
    assert (status, out) == (0, "")
    assert '"all-reduce-implementation-custom": ["out/ring"]' in errors
    assert "warning[not-selected]" in errors
    assert sorted(path.name for path in Path("out").iterdir()) == ["ring.0.et", "ring.1.et"]


def test_the_published_ring_is_reproduced_node_for_node(shared, tmp_path):
    folder = shared / "corpus" / "schedules" / "chakra"
    # The sample's sums last 7 us each.
    exported = export(folder / "custom_allreduce.xml", "1MiB", tmp_path / "a", reduce_bandwidth=19)
    for rank, path in enumerate(exported.files):
        (metadata, nodes), (published, expected) = map(
            decode, (path, folder / f"custom_allreduce.{rank}.et")
        )
        assert nodes == expected
        assert metadata.items() <= published.items()
    assert messages_in_a_row(nodes_of(exported)) == 14
