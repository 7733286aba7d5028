"""A file's content says what it is, and only a script is ever run."""

import pytest

from tests.support.command import program_text


@pytest.mark.parametrize(
    "text", ["# important: do not edit\nflag = true\n", "open('ran', 'w')  # no import here\n"]
)
def test_text_that_only_mentions_importing_is_not_run(mslc, script, workdir, text):
    assert mslc("compile", script(text, "notes.toml")).codes("error") == ["no-program"]
    assert not (workdir / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_needs_no_suffix(mslc, script, encoding):
    assert mslc("compile", script(program_text(), "algo", encoding)).status == 0


def test_a_script_may_only_run_another(mslc, script):
    script(program_text(), "algo")
    assert mslc("compile", script("exec(open('algo').read())", "wrapper")).status == 0


@pytest.mark.parametrize(
    ("text", "code"), [("[INFO] started\n<algo/>", "not-xml"), ('[{"gpus": []}]', "not-plan")]
)
def test_a_log_line_is_not_taken_for_json(mslc, script, text, code):
    assert set(mslc("verify", script(text, "file.xml")).codes("error")) == {code}
