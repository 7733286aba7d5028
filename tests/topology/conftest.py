import pytest

from msl import load_topology
from msl.topology.writing import machine_file_text


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """Imports a text, and checks that the machine survives being written and read again."""
    path = tmp_path_factory.mktemp("imported") / "topo"

    def load(text):
        path.write_text(text, encoding="utf-8")
        topology = load_topology(path)
        path.write_text(machine_file_text(topology), encoding="utf-8")
        assert load_topology(path).machine == topology.machine
        return topology

    return load
