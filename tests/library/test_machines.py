import pytest

from msl import Topology, load_topology
from msl.backends import registry
from msl.backends.target import Target
from msl.lang.program import trace_of
from msl.library.machines import machine_and_rings
from msl.library.names import library_algorithm


def default_rings(instances=1):
    many_links = Topology("many links", [[0, 40], [40, 0]])
    return len(machine_and_rings(many_links, None, None, instances)[1])


def test_the_default_rings_fit_the_channels_of_the_default_targets():
    channels = min(target.channels for target in registry.DEFAULT_TARGETS.values())
    assert default_rings() == channels
    assert default_rings(instances=4) == channels // 4


def test_a_further_target_does_not_change_the_default_rings(monkeypatch):
    before = default_rings()
    narrow = Target(name="narrow", library="narrow", channels=1, max_steps=4, max_elements=16)
    monkeypatch.setitem(registry.TARGETS, narrow.name, narrow)
    assert default_rings() == before > 1


@pytest.mark.parametrize(
    ("name", "instances", "rings", "words"),
    [
        ("allreduce_ring", 2, None, None),
        ("allreduce_ring", 4, None, "4 instances leave room for only 5 of the 8 rings"),
        ("allreduce_ring", 4, 5, None),
        ("allgather_ring", 4, None, None),
        ("reduce_scatter_ring", 8, None, "8 instances leave room for only 4 of the 8 rings"),
    ],
)
def test_rings_are_never_dropped_without_a_word(name, instances, rings, words):
    program = library_algorithm(name)(
        topology=load_topology("dgx_h100", 4), instances=instances, rings=rings
    )
    found = [each.message for each in trace_of(program).warnings if each.code == "dropped-rings"]
    assert [message.partition(",")[0] for message in found] == ([words] if words else [])
