from msl import Topology
from msl.backends import registry
from msl.backends.target import Target
from msl.library.machines import machine_and_rings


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
