"""The built-in machines, read from the files in `msl.topologies`."""

from msl.topology.links import Topology


def dgx1() -> Topology:
    """The NVLinks of a DGX-1 with V100s, numbered as `nvidia-smi` numbers its GPUs."""
    return _machine("dgx1")


def dgx_a100() -> Topology:
    """The 8 GPUs of a DGX A100, each with 12 NVLinks into the switch fabric."""
    return _machine("dgx_a100")


def amd4() -> Topology:
    """Four AMD GPUs in a square."""
    return _machine("amd4")


def amd8() -> Topology:
    """Eight AMD GPUs, all linked, some pairs more strongly."""
    return _machine("amd8")


def _machine(name: str) -> Topology:
    import tomllib
    from importlib.resources import files

    table = tomllib.loads((files("msl.topologies") / f"{name}.toml").read_text(encoding="utf-8"))
    return Topology(table["name"], table["links"], node_count=1)
