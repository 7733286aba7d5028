"""Real files, with verdicts and hangs that were established elsewhere."""

import csv
import re

import pytest

from msl import MslError, repair_file, verify_file
from tools.oracle.metrics import measure
from tools.oracle.trials import fault_kinds
from tools.oracle.xml_interpreter import faults

SLICES = 4


def listed_files(shared):
    folder = shared / "corpus" / "xml"
    rows = re.findall(
        r"^\| `(\S+)` \|[^|]*\|[^|]*\| (\w+) \| ([^|]*) \|",
        (folder / "README.md").read_text(),
        re.M,
    )
    assert len(rows) == len(list(folder.glob("*.xml*")))
    return [
        (folder / name, target, set() if kinds.startswith("ok") else set(kinds.split(", ")))
        for name, target, kinds in rows
    ]


@pytest.mark.parametrize("part", range(SLICES))
def test_each_file_has_the_expected_faults(shared, part):
    files = listed_files(shared)[part::SLICES]
    assert {p.name: fault_kinds(p, target) for p, target, _ in files} == {
        p.name: v for p, _, v in files
    }


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_small_sound_files_move_to_every_runtime(shared, target):
    small = [p for p, _, kinds in listed_files(shared) if not kinds and p.suffix == ".xml"]
    assert len(small) > 10
    for path in small:
        xml = repair_file(path, target=target).xml
        assert faults(xml, target, runs=1, ll_send_rule=True) == set(), path.name
        assert measure(xml).chunks_sent == measure(path.read_text()).chunks_sent


def test_files_without_a_meaning_are_not_repaired(shared):
    for name, code in ("tools-alltonext_2in.xml", "race"), ("tools-ar_1.xml", "load"):
        with pytest.raises(MslError, match="cannot be repaired") as caught:
            repair_file(shared / "corpus" / "xml" / name)
        assert caught.value.code == code


def test_real_hangs_are_found_at_their_size_and_cured(shared, tmp_path):
    folder = shared / "corpus" / "measured"
    hangs = list(csv.DictReader((folder / "hangs.csv").read_text().splitlines()))
    assert hangs
    for hang in hangs:
        path = folder / "programs" / f"{hang['program']}.xml.gz"
        good, bad = int(hang["last_ok_bytes"]), int(hang["first_hang_bytes"])
        assert fault_kinds(path, "rccl", max_bytes=good) == set()
        assert fault_kinds(path, "rccl", max_bytes=bad) == {"deadlock"}
        cured = tmp_path / "cured.xml"
        cured.write_text(repair_file(path, target="rccl", max_bytes=bad).xml)
        assert f'maxBytes="{bad}"' in cured.read_text()
        assert verify_file(cured, target="rccl").sound_on == ("rccl",)
        assert faults(cured.read_text(), "rccl", runs=1) == set()
