import io
import json
import sys

from tests.support.handmade import swap_and_add

GOOD, HANGS = swap_and_add(maxBytes=1 << 20), swap_and_add(3)


def test_a_sound_file_exits_0_and_names_its_runtimes(mslc, script):
    status, out, _ = mslc("verify", script(GOOD, "good.xml"))
    assert (status, out) == (0, "good.xml: ok on msccl, azure, rccl\n")


def test_one_runtime_is_enough_unless_a_target_is_named(mslc, script):
    file = script(GOOD.replace(' outofplace="0"', ""), "old.xml")
    status, out, _ = mslc("verify", file)
    assert status == 0
    assert "old.xml:1: error[load]: <algo> lacks outofplace (on azure, rccl)" in out
    assert out.endswith("old.xml: ok on msccl; faulty on azure, rccl\n")
    assert mslc("verify", file, "--target", "rccl")[0] == 1


def test_max_bytes_replaces_the_files_bound(mslc, script):
    file = script(HANGS, "hangs.xml")
    assert mslc("verify", "--max-bytes", "3MiB", file)[0] == 0
    status, out, _ = mslc("verify", "--max-bytes", "4MiB", file)
    assert status == 1
    assert "hangs.xml:4: error[deadlock]: calls hang above 3 MiB" in out


def test_every_file_is_verified_even_after_an_unreadable_one(mslc, script):
    status, out, errors = mslc("verify", "absent.xml", script(GOOD, "good.xml"))
    assert status == 1
    assert errors.startswith("absent.xml: error[no-input]")
    assert "good.xml: ok" in out


def test_json_has_a_record_for_each_file(mslc, script):
    files = script(GOOD, "good.xml"), script(HANGS, "hangs.xml"), script("", "empty.xml")
    status, out, _ = mslc("verify", "--json", "--target", "azure", *files)
    good, hangs, empty = json.loads(out)
    assert status == 1
    assert (good["sound"], good["targets"], good["findings"]) == (True, {"azure": True}, [])
    [finding] = hangs["findings"]
    assert (finding["code"], finding["line"], finding["safe_bytes"]) == ("deadlock", 4, 3 << 20)
    assert [related["line"] for related in finding["related"]] == [4, 11]
    assert (empty["sound"], empty["error"]["code"]) == (False, "not-xml")


def test_quiet_leaves_out_what_cannot_be_known(mslc, script):
    file = script(GOOD.replace("allreduce", "custom"), "custom.xml")
    assert "note[unknown-result]" in mslc("verify", file)[1]
    assert "note[" not in mslc("verify", "-q", file)[1]


def test_both_commands_read_standard_input(mslc, monkeypatch):
    for command, printed in ("verify", "<stdin>: ok"), ("compile", "<algo "):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(GOOD.encode())))
        assert mslc(command, "-")[1].startswith(printed)


def test_a_file_is_repaired_in_its_place_whatever_its_name(mslc, script):
    file = script(HANGS, "schedule")
    assert mslc("compile", file, "--target", "rccl", "-o", file)[0] == 0
    assert mslc("verify", file, "--target", "rccl")[0] == 0


def test_a_warning_that_quotes_the_file_does_not_stop_its_repair_in_place(mslc, script):
    # A script that may replace a file makes the process record every file that it opens.
    assert mslc("compile", script("pass", "empty.py"), "-o", script(GOOD, "old.xml"))[0] == 1
    file = script(HANGS, "hangs.xml")
    status, _, err = mslc("compile", file, "--target", "rccl", "-o", file)
    assert status == 0 and "<step " in err


def test_xml_takes_no_arguments(mslc, script):
    assert mslc("compile", script(GOOD, "good.xml"), "--ranks", "4")[0] == 2
