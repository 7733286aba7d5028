"""The decisions of the set-up, with venv and pip replaced by a fake that installs nothing."""

import ast
import importlib.util
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tools import bootstrap
from tools.test import pytest_arguments

PROJECT = '[project]\noptional-dependencies = { test = ["pytest"], synth = ["scipy"] }\n'


class FakeEnvironment(bootstrap.VirtualEnvironment):
    def __init__(self, checkout, failing=None):
        super().__init__(str(checkout))
        self.commands, self.failing = [], failing

    def _call(self, *command):
        if "venv" in command:
            Path(self.python).parent.mkdir(exist_ok=True)
            Path(self.python).touch()
        self.commands.append(command)
        return int(self.failing in command)


def prepare(checkout, *extras, optional=()):
    """The modules that one run calls on."""
    environment = FakeEnvironment(checkout)
    environment.prepare(extras, optional)
    return [command[command.index("-m") + 1] for command in environment.commands]


WHOLE_SETUP = ["venv", "pip", "compileall"]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b" / "pyproject.toml").write_text(PROJECT)
    return tmp_path / "a b"


def test_the_second_run_does_nothing(checkout):
    assert [prepare(checkout), prepare(checkout)] == [WHOLE_SETUP, []]


def test_an_extra_is_added_once_to_what_is_there(checkout):
    prepare(checkout)
    assert [prepare(checkout, "test"), prepare(checkout, "test")] == [["pip"], []]


@pytest.mark.parametrize("name", ["pyproject.toml", ".venv/mslc.json"])
def test_a_changed_project_or_a_damaged_record_starts_afresh(checkout, name):
    prepare(checkout)
    (checkout / ".venv" / "leftover").touch()
    (checkout / name).write_text("# changed")
    assert prepare(checkout) == WHOLE_SETUP
    assert not (checkout / ".venv" / "leftover").exists()


def test_a_moved_checkout_starts_afresh(checkout):
    prepare(checkout)
    assert prepare(shutil.move(checkout, checkout.with_name("moved"))) == WHOLE_SETUP


def test_an_unfinished_setup_is_done_again(checkout):
    with pytest.raises(bootstrap.SetupError, match="pip install failed"):
        FakeEnvironment(checkout, failing="--editable").prepare()
    assert prepare(checkout) == WHOLE_SETUP


def test_an_unfinished_extra_is_retried_and_spoils_nothing_else(checkout):
    with pytest.raises(bootstrap.SetupError):
        FakeEnvironment(checkout, failing="pytest").prepare(["test"])
    assert [prepare(checkout), prepare(checkout, "test")] == [[], ["pip"]]


def test_the_usual_set_up_includes_the_solvers(checkout, monkeypatch):
    environment = FakeEnvironment(checkout)
    monkeypatch.setattr(bootstrap, "VirtualEnvironment", lambda checkout: environment)
    bootstrap.prepared_python()
    assert environment.commands[-1][-1] == "scipy"
    assert prepare(checkout, "synth") == []


def test_an_optional_extra_that_fails_is_left_until_it_is_needed(checkout, capsys):
    FakeEnvironment(checkout, failing="scipy").prepare(optional=["synth"])
    assert "going on without the synth extra" in capsys.readouterr().err
    assert [prepare(checkout, optional=["synth"]), prepare(checkout, "synth")] == [[], ["pip"]]


@pytest.mark.parametrize(
    ("command", "needed"),
    [
        ("mslc.py compile synth", []),
        ("mslc.py -q synth allgather", ["synth"]),
        ("test.py", ["synth", "test"]),
    ],
)
def test_each_entry_point_requires_what_it_uses(workdir, monkeypatch, command, needed):
    asked = []
    monkeypatch.setattr(bootstrap, "run_module", lambda *_, extras: asked.append(extras))
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(Path(bootstrap.__file__).with_name(sys.argv[0])), run_name="__main__")
    assert asked == [needed]


def test_a_venv_that_the_user_made_is_never_emptied(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv" / "precious").touch()
    prepare(checkout)
    (checkout / "pyproject.toml").write_text("# changed")
    prepare(checkout)
    assert (checkout / ".venv" / "precious").exists()


def test_of_several_runs_at_once_only_one_sets_up(checkout):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(prepare, [checkout] * 4)) == [[], [], [], WHOLE_SETUP]


@pytest.mark.parametrize("module", ["venv", "ensurepip"])
def test_a_missing_module_is_explained(checkout, monkeypatch, module):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == module else name)
    with pytest.raises(bootstrap.SetupError, match=f"lacks the `{module}` module.*apt-get install"):
        prepare(checkout)


def test_an_old_python_is_told_so(monkeypatch):
    monkeypatch.setattr(bootstrap, "OLDEST_PYTHON", (3, 99))
    with pytest.raises(SystemExit, match=r"Python 3\.99 or newer is needed"):
        bootstrap.prepared_python()


@pytest.mark.parametrize("name", ["bootstrap.py", "mslc.py", "test.py"])
def test_an_old_python_can_parse_the_entry_points(name):
    text = Path(bootstrap.__file__).with_name(name).read_text()
    assert ast.parse(text, feature_version=(3, 6)).body


def test_paths_for_pytest_are_relative_to_the_working_directory(workdir):
    (workdir / "lang").mkdir()
    found = pytest_arguments(["lang::one", "-k", "lang", "tests"])
    assert found == ["-n", "auto", f"{workdir / 'lang'}::one", "-k", "lang", "tests"]
