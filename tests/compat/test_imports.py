import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

import msl.compat
from msl.compat.surface import MODULES
from msl.diagnostics import MslError

LANGUAGE = """MSCCLProgram chunk XML Check Buffer ThreadblockPolicy Chunk ReduceChunk Ref ChunkRef
    Instruction ir_to_xml sys dataclass field Enum defaultdict functools heapq Print
    create_scratch """
COLLECTIVES = LANGUAGE + "Collective AllReduce AllGather AllToAll ReduceScatter Broadcast SendRecv "
TOPOLOGIES = """Topology fully_connected ring line star hub_and_spoke dgx_a100 dgx1 amd4 amd8
    nvlink_only distributed_fully_connected distributed_hub_and_spoke reverse_topology
    binarize_topology """
SUPPLIED = {
    "language": LANGUAGE,
    "language.collectives": COLLECTIVES,
    "language.routines": COLLECTIVES + TOPOLOGIES + "allgather_ring_inplace allreduce_ring_inplace",
    "language.ir": "Buffer ThreadblockPolicy Instruction ir_to_xml",
    "language.chunk": "Chunk ReduceChunk",
    "language.types": "ThreadblockPolicy ReplicationPolicy",
    "topologies": TOPOLOGIES,
    "topologies.topology": "Topology",
    "topologies.generic": "Topology fully_connected ring line star hub_and_spoke",
    "topologies.nvidia": "Topology dgx1 dgx_a100 nvlink_only",
    "topologies.amd": "Topology amd4 amd8",
    "topologies.distributed": "Topology distributed_fully_connected distributed_hub_and_spoke",
    "topologies.transformers": "Topology reverse_topology binarize_topology",
    "collectives": """build_collective allgather allreduce alltoall reduce_scatter scan broadcast
        reduce gather scatter multiroot_broadcast multiroot_gather multiroot_scatter Chunk
        Collective""",
    "programs.allreduce_a100_ring": "allreduce_ring",
    "programs.allreduce_allpairs": "allreduce_allpairs",
    "programs.alltoall_a100_yifan": "alltoall_hierarchical",
    "programs.alltoall_a100_8kp1": "alltoall_three_step",
}


def run(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(source, names)
    return names


@pytest.mark.parametrize("module", SUPPLIED)
def test_a_star_import_supplies_its_names(module: str) -> None:
    assert set(SUPPLIED[module].split()) <= run(f"from msccl.{module} import *").keys()


def test_chunk_stays_the_function_whatever_is_imported_later() -> None:
    function = import_module("msccl.language").chunk
    names = run("\n".join(f"from {module} import *" for module in MODULES))
    assert names["chunk"] is import_module("msccl.language").chunk is function
    assert not {"chunk", "Buffer"} & run("from msccl.collectives import *").keys()


def test_a_star_import_leaves_a_scripts_own_rank_alone() -> None:
    assert run("rank = 3\nfrom msccl.language.routines import *")["rank"] == 3


def test_submodules_are_attributes_of_a_plain_import() -> None:
    assert import_module("msccl").topologies.generic.ring(3).name == "Ring(n=3)"


def test_enums_print_as_their_values() -> None:
    ir = import_module("msccl.language.ir")
    members = ir.Buffer.scratch, ir.ThreadblockPolicy.manual, ir.Instruction.recv_reduce_send
    assert list(map(str, members)) == ["s", "manual", "rrs"]


def test_installing_twice_changes_nothing() -> None:
    language, finders = import_module("msccl.language"), list(sys.meta_path)
    msl.compat.install()
    assert (import_module("msccl.language"), sys.meta_path) == (language, finders)
    assert msl.compat.__all__ == ["install"]


def test_it_wins_over_a_package_that_is_already_imported(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "msccl").mkdir()
    (tmp_path / "msccl" / "__init__.py").write_text("other = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != "msl.compat.finder"]
    assert import_module("msccl").other
    msl.compat.install()
    assert not hasattr(import_module("msccl"), "other")


def test_each_import_loads_only_what_it_needs() -> None:
    script = """
import sys, msl.compat
msl.compat.install()
assert {m for m in sys.modules if m.startswith("msl.")} == {"msl.compat", "msl.compat.finder"}
import msccl.topologies, msccl.collectives
assert "numpy" not in sys.modules
import msccl.language.collectives
assert not {"msl.pipeline", "msl.compat.custom"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    "source",
    [
        "import msccl; msccl.init('ndv4', 1)",
        "import msccl; msccl.Collective.alltoall",
        "from msccl.autosynth.registry import register_ef_file",
        "import msccl.strategies",
        "from msccl.language import *; MSCCLPPProgram('name')",
        "from msccl.language import *; ChannelType.sm",
        "from msccl.language import rank; rank(0)",
        "from msccl.language import *; Print()",
    ],
)
def test_what_is_left_out_says_so(source: str) -> None:
    with pytest.raises(MslError, match="msl does not provide") as caught:
        run(source)
    assert caught.value.code == "unsupported"


def test_an_unknown_module_is_an_ordinary_import_error() -> None:
    with pytest.raises(ModuleNotFoundError):
        import_module("msccl.language.nonsense")


def test_the_synthesizers_collectives_say_who_has_and_who_needs_each_chunk() -> None:
    module = import_module("msccl.collectives")
    gather = module.multiroot_gather(3, [2, 0])
    assert [c for c in gather.chunks() if gather.precondition(1, c)] == [1, 4]
    assert [c for c in gather.chunks() if gather.postcondition(0, c)] == [3, 4, 5]
    assert module.reduce_scatter(3).is_combining
    assert not module.alltoall(3).is_combining
