"""The registry, and what a back end gets by default."""

import pytest

from msl import MslError, load_topology
from msl.backends import registry
from msl.backends.backend import Backend
from msl.backends.target import Target


class PlainBackend(Backend):
    """A back end that has only what every one must have."""

    suffix = ".plain"
    recognizes = read = lift = check_early = compile = None

    def __init__(self):
        self.targets = {"plain": Target(name="plain", library="plain")}


@pytest.fixture
def plain(monkeypatch):
    backend = PlainBackend()
    monkeypatch.setattr(registry, "BACKENDS", (*registry.BACKENDS, backend))
    monkeypatch.setitem(registry.TARGETS, "plain", backend.targets["plain"])
    return backend.targets["plain"]


@pytest.mark.parametrize(
    ("machine", "name"), [("dgx_a100", "msccl"), ("dgx_h100", "azure"), ("mi300x", "rccl")]
)
def test_the_default_target_is_the_first_with_kernels_for_the_machine(machine, name):
    assert registry.default_target(load_topology(machine)).name == name


def test_the_target_of_another_back_end_is_never_a_default(plain):
    machine = load_topology("dgx_b200")
    assert plain.runs_on(machine)
    assert registry.default_target(machine) is None
    assert list(registry.DEFAULT_TARGETS) == ["msccl", "azure", "rccl"]


def test_a_back_end_has_no_hazards_unless_it_names_some(plain):
    machine, rccl = load_topology("mi300x"), registry.target_named("rccl")
    assert registry.runtime_hazards(plain, machine) == []
    assert registry.protocol_hazards("LL128", "allreduce", plain, machine) == []
    assert "shared-scratch" in [each.code for each in registry.runtime_hazards(rccl, machine)]
    assert registry.protocol_hazards("LL128", "allreduce", rccl, machine)[0].is_unsafe


def test_a_back_end_cannot_be_tuned_unless_it_says_how(plain):
    assert registry.tunable_target("azure").name == "azure"
    with pytest.raises(MslError, match="cannot tune or plan for the target plain") as caught:
        registry.tunable_target("plain")
    assert caught.value.code == "unsupported"


def test_which_collectives_look_for_a_file():
    able = [name for name, each in registry.DEFAULT_TARGETS.items() if each.selects("gather")]
    assert able == ["rccl"]
