import sys
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import HealthCheck, settings

from msl.cli import main
from tests.support.command import Outcome

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture
def shared():
    """The folder of reference data beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpus").is_dir():
        pytest.skip("needs the corpus of published files beside the checkout")
    return folder


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory. What scripts import while it is in use is forgotten after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        if name.partition(".")[0] == "msccl" or file.startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def script(workdir):
    """Writes dedented text to a file in the working directory, and returns the file's name."""

    def write(text, name="script.py", encoding="utf-8", newline="\n"):
        path = workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), encoding=encoding, newline=newline)
        return name

    return write


@pytest.fixture
def mslc(workdir, capfd):
    """Runs the command in this process, from the working directory."""

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run
