import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from msl import fully_connected
from msl.simulator.results import Baseline
from msl.tuner import predictions, search
from msl.tuner.bundle import Entry
from msl.tuner.calls import IN_PLACE
from msl.tuner.recipes import Recipe

FIRST_RELEASE = Path(__file__).with_name("bundle_v1")
PAIR = fully_connected(2)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def rows_of(manifest):
    return [row for calls in manifest["predictions"] for row in calls["sizes"]]


def logged(name="AllReduce", count=1024, datatype=7, op=0, ranks=2, send=0x7000, receive=0x7000):
    """A call as NCCL logs it under NCCL_DEBUG_SUBSYS=COLL. Type 7 is float32, and 9 is bfloat16."""
    return (
        f"node1:41:41 [0] NCCL INFO {name}: opCount 1f sendbuff {send:#x} recvbuff {receive:#x} "
        f"count {count} datatype {datatype} op {op} root 0 comm 0x55d0 [nranks={ranks}] "
        "stream 0x55e0\n"
    )


def selected(folder, target, collective, inplace, size):
    """The files that match a call of floats, by a reading of the runtimes that is not msl's."""
    found = []
    for path in sorted(Path(folder, "xml").iterdir()):
        header = next(ElementTree.iterparse(path, ["start"]))[1].attrib
        low, high, chunks = (int(header[k]) for k in ("minBytes", "maxBytes", "nchunksperloop"))
        placed = header["inplace" if inplace else "outofplace"] == "1"
        if target == "msccl":
            high, placed = high - 1, header["inplace"] == str(int(inplace))
        unit = 1 if (target, collective) == ("msccl", "allgather") else 4
        named = header["coll"].replace("_", "") == collective.replace("_", "")
        if named and placed and low <= size <= high and size % (unit * chunks) == 0:
            found.append(f"xml/{path.name}")
    return found


def recipe(name="allreduce_allpairs", topology=PAIR, target="azure", placement=IN_PLACE, **options):
    collective = "reduce_scatter" if name.startswith("reduce_scatter") else name.partition("_")[0]
    options = {"topology": None, "inplace": placement == IN_PLACE, **options}
    return Recipe("library", name, tuple(options.items()), collective, topology, target, placement)


def entry(low=0, high=1024, **options):
    return Entry(recipe(**options), low, high)


@pytest.fixture
def slow_stock(monkeypatch):
    """Makes any file worth writing, whatever the simulator's constants."""
    for module in search, predictions:
        monkeypatch.setattr(module, "baseline", lambda *_: Baseline(1e9, "made up"))


@pytest.fixture
def bundle(workdir):
    """A copy of the bundle that the first release wrote."""
    return Path(shutil.copytree(FIRST_RELEASE, workdir / "bundle"))


@pytest.fixture
def check_recipes(mslc, monkeypatch):
    """Runs each file's recipe in the bundle's folder, and compares the bytes."""

    def check(folder):
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            for file in manifest_of(".")["files"]:
                if "carried_from" in file:
                    continue
                command, *arguments = shlex.split(file["recipe"])
                outcome = mslc(*arguments)
                assert (command, outcome.status) == ("mslc", 0), outcome.err
                assert outcome.out.encode() == Path(file["path"]).read_bytes()

    return check
