"""Runs the examples in the docs, page by page and in order.

A Python or JSON block is saved if a comment `<!-- file: NAME -->` precedes it; any other Python
block is run. In a console block each `$ mslc` line is run, and must print the lines after it; `...`
is any text. It must fail if those lines show an error, and succeed otherwise.
"""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(python|json|console)\n(.*?)```", re.DOTALL)
PUBLIC_PACKAGES = ["msl"] + [
    f"msl.{name}"
    for name in [
        "calibration",
        "distributed",
        "emulator",
        "export",
        "parallel",
        "phases",
        "planner",
        "simulator",
        "synthesis",
        "tuner",
        "viewer",
    ]
]
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]


def matches(shown, printed):
    pattern = ".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n|\.\.\.", shown)))
    return re.fullmatch(pattern, printed, re.DOTALL) is not None


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_do_what_the_page_shows(page, mslc, script):
    for file, language, text in BLOCK.findall(page.read_text()):
        if file:
            script(text, file)
        elif language == "python":
            exec(compile(text, page.name, "exec"), {})
        elif language == "console":
            commands = re.findall(r"(?m)^\$ mslc (.*)\n((?:[^$].*\n)*)", text)
            assert len(commands) == text.count("$ ")
            for arguments, shown in commands:
                status, out, errors = mslc(*shlex.split(arguments))
                assert matches(shown, errors + out), f"mslc {arguments} printed:\n{errors}{out}"
                assert (status != 0) == ("error[" in shown), f"mslc {arguments} exited {status}"


def test_the_comparison_can_fail():
    assert matches("a\n...\nd\n", "a\nb\nc\nd\n")
    assert not matches("a\n...\nd\n", "a\nb\nc\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text(errors="replace")
        headings = re.findall(r"(?m)^#+ (.*)", text)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


def names_in_code(text):
    """The identifiers in backticks or in a Python block, other than attributes of objects.

    `msl.tuner.tune` counts for `tune`, but `a.reduce(b)` does not count for a function `reduce`.
    """
    blocks = [code for _, language, code in BLOCK.findall(text) if language == "python"]
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text))
    code = re.sub(r"#.*|\"[^\"\n]*\"", "", "\n".join(blocks + spans))
    code = re.sub(r"mslc .*", "", code)
    for package in reversed(PUBLIC_PACKAGES):
        code = code.replace(f"{package}.", " ")
    return set(re.findall(r"(?<![\w./-])[A-Za-z_]\w*(?![\w-])", code))


def test_only_code_documents_a_name():
    text = "Prose.one and two, `a.three`, `--four`, `mslc five`, `six(x)` and `msl.tuner.seven`."
    assert names_in_code(text) == {"a", "six", "x", "seven"}


@pytest.mark.parametrize("package", PUBLIC_PACKAGES)
def test_every_public_name_is_documented(package):
    documented = set().union(*(names_in_code(page.read_text()) for page in PAGES))
    assert set(import_module(package).__all__) - documented == set()
