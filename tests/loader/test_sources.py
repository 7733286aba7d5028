"""A file is recognized by its content, and only Python is run."""

import pytest

from tests.support.command import program_text

COMMANDS = "compile", "emulate", "simulate --topology ring(2)", "view -o page.html"
TRAP = "open('ran', 'w')"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plan.json", f'{{"a": {TRAP}}}'),
        ("plan", f'\ufeff {{"a": {TRAP}}}'),
        ("plan.py", f'{{"a": {TRAP}}}'),
        ("list.txt", f"[{TRAP}]"),
        ("job.toml", f"version = {TRAP}"),
        ("script.xml", f"import os\n{TRAP}"),
    ],
)
def test_what_is_no_script_is_not_run(mslc, script, workdir, command, name, text):
    verb, *flags = command.split()
    outcome = mslc(verb, script(text, name), *flags)
    assert outcome.status == 1
    assert "script-exception" not in outcome.err
    assert not (workdir / "ran").exists()


@pytest.mark.parametrize("name", ["algorithm", "algorithm.txt"])
def test_a_script_and_xml_are_recognized_under_any_name(mslc, script, name):
    xml = mslc("compile", script(program_text(), name)).out
    assert mslc("compile", script(xml, f"{name}.py")).out == xml
