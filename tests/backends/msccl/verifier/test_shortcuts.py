"""The verifier's shortcuts change no finding, even on files too small to need them."""

import random
import re

import numpy as np
import pytest

from msl import compile_program, verify_file
from msl.backends.msccl import execution
from msl.backends.msccl.verifier.happens_before import HappensBefore
from msl.backends.msccl.verifier.races import Races
from msl.ir import reachability
from tests.support.handmade import block, step, two_ranks
from tools.oracle.programs import random_program
from tools.oracle.xml_mutations import MUTATIONS


def findings(folder, files, target):
    found = []
    for xml in files:
        (path := folder / "file.xml").write_text(xml)
        found += verify_file(path, target=target).findings[target]
    return found


def test_order_by_data_flow_or_one_wait_is_found_by_the_full_search_too(tmp_path, monkeypatch):
    rng, files = random.Random(0), []
    for _ in range(10):
        program = random_program(rng, 4, collective="AllReduce", shape="plain").program
        xml = re.sub(r'proto="\w+"', 'proto="LL"', compile_program(program, target="msccl").xml)
        files += (mutate(xml, rng) for mutate in MUTATIONS)
    monkeypatch.setattr(reachability, "_ORIGINS_PER_PASS", 2)
    quick = findings(tmp_path, files, "rccl")
    assert {"race", "unfenced-send"} <= {finding.code for finding in quick}
    for owner, name in (Races, "_feeds"), (HappensBefore, "_by_one_wait"):
        monkeypatch.setattr(owner, name, lambda _, first, second: np.zeros(len(first), dtype=bool))
    assert findings(tmp_path, files, "rccl") == quick


@pytest.mark.parametrize("protocol", ["Simple", "LL"])
def test_bisection_finds_the_first_size_that_hangs(tmp_path, monkeypatch, protocol):
    rng, files = random.Random(protocol), []
    for _ in range(15):
        counts = [rng.randint(1, 30) for _ in range(2)]
        steps = [step(kind, dst="s0", cnt=count) for kind in "sr" for count in counts]
        files.append(two_ranks(block(*steps, talks=True), chunks=32, proto=protocol))
    bisected = findings(tmp_path, files, "msccl")
    assert len({each.safe_bytes for each in bisected if each.code == "deadlock"}) > 4
    monkeypatch.setattr(execution, "bisect_left", lambda *_, key: 0)
    assert findings(tmp_path, files, "msccl") == bisected
