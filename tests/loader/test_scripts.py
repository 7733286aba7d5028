import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

from msl import compile_program, load_program
from tests.support.command import program_text
from tests.support.language import refused

ALGORITHMS = """
from msl import *

def build(name, ranks):
    with Program(name, fully_connected(ranks), AllReduce(ranks)) as program:
        pass
    return program

@algorithm
def first(ranks: int = 2):
    return build("built first", ranks)
"""
SECOND = """
@algorithm
def second(size: int = 3):
    build("built second", size)
"""


def test_a_library_algorithm_is_found_by_name():
    assert load_program("allreduce_ring", ["--ranks", "3"]).topology.ranks == 3


def test_a_file_hides_a_library_algorithm_of_its_name(script):
    assert load_program(script(program_text(), "allreduce_ring")).name == "test"


def test_a_folder_does_not_hide_a_library_algorithm(workdir):
    os.mkdir("allreduce_ring")
    assert load_program("allreduce_ring").name == "allreduce_ring"


def test_a_misspelt_library_name_gets_a_suggestion(workdir):
    with refused("no-input", "did you mean allreduce_ring?"):
        load_program("allreduce-ring")


def test_a_folder_is_not_a_script(workdir):
    with refused("no-input", "cannot read"):
        load_program(workdir)


def test_a_script_runs_as_main_with_its_arguments(script):
    check = "import sys\nassert (__name__, sys.argv) == ('__main__', [__file__, 'a b'])\n"
    assert load_program(script(check + program_text()), ["a b"]).name == "test"


def test_a_script_imports_its_neighbours(script):
    script("RANKS = 5", "sub/neighbour.py")
    text = "from neighbour import RANKS\n" + program_text("pass", "AllReduce(RANKS)", "ring(RANKS)")
    assert load_program(script(text, "sub/main.py")).topology.ranks == 5


def test_a_script_can_pickle_its_own_classes(script):
    text = "import pickle\nclass Plan: pass\npickle.dumps(Plan())\n" + program_text()
    assert load_program(script(text)).name == "test"


def test_the_interpreter_is_left_as_it_was_after_a_failure(script):
    before = sys.argv[:], sys.path[:], sys.modules["__main__"]
    with refused("script-exception"):
        load_program(script(program_text("import sys; sys.path.clear(); sys.argv.clear(); 1 / 0")))
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before


@pytest.mark.parametrize("ending", ["raise SystemExit", "    raise SystemExit(0)"])
def test_a_clean_exit_keeps_the_program(script, ending):
    assert load_program(script(program_text() + ending)).name == "test"


def test_a_program_whose_block_failed_does_not_count(script):
    failed = "try:\n    with Program('bad', ring(2), AllReduce(2)): 1 / 0\nexcept Exception: pass\n"
    assert load_program(script(program_text() + failed)).name == "test"


def test_an_algorithm_is_called_with_its_flags(script):
    assert load_program(script(ALGORITHMS), ["--ranks=5"]).topology.ranks == 5


def test_an_algorithm_need_not_return_its_program(script):
    assert load_program(script(ALGORITHMS + SECOND), program="second").name == "built second"


def test_several_algorithms_need_a_choice(script):
    with refused("several-programs", "--program"):
        load_program(script(ALGORITHMS + SECOND))


@pytest.mark.parametrize("choice", ["first", "built first", 1])
def test_a_lone_algorithm_is_picked_by_its_name_or_its_programs(script, choice):
    assert load_program(script(ALGORITHMS), program=choice).name == "built first"


@pytest.mark.parametrize("choice", ["b", 2])
def test_one_of_the_programs_of_a_lone_algorithm_can_be_picked(script, choice):
    text = ALGORITHMS.replace('return build("built first", ranks)', 'build("a", 2), build("b", 2)')
    assert load_program(script(text), program=choice).name == "b"


def test_programs_of_one_name_are_told_apart_by_number(script):
    name = script(program_text() + program_text(options=", 2"))
    with refused("several-programs", "--program NUMBER"):
        load_program(name, program="test")
    assert load_program(name, program=2).instances == 2


def test_a_script_that_calls_its_own_algorithm_gives_way_to_flags(script):
    name = script(ALGORITHMS + "if __name__ == '__main__': first(7)")
    assert load_program(name).topology.ranks == 7
    assert load_program(name, ["--ranks", "3"]).topology.ranks == 3


def test_an_imported_algorithm_does_not_compete_with_the_scripts_own(script):
    text = "from msl.algorithms.allreduce_ring import allreduce_ring" + ALGORITHMS
    assert load_program(script(text)).name == "built first"


def test_a_syntax_error_in_an_imported_module_is_placed_there(script):
    script("x = 1\nfor", "broken.py")
    with refused("syntax") as caught:
        load_program(script("import broken"))
    assert "broken.py:2: " in str(caught.value)


def test_an_error_quotes_the_script_after_it_changes_directory(script):
    with refused("script-exception") as caught:
        load_program(script("import os; os.mkdir('sub'); os.chdir('sub')\n1 / 0", "wanders.py"))
    assert "    2 | 1 / 0" in str(caught.value)


def test_an_error_quotes_the_script_as_it_is_now(script):
    for statement in "1 / 0", "2 / 0":
        with refused("script-exception") as caught:
            load_program(script(statement))
        assert f"    1 | {statement}" in str(caught.value)


def test_a_script_inside_an_installed_package_still_gets_its_lines(script, workdir):
    path = workdir / script(program_text("chunk(9, Buffer.input, 0)"), "site-packages/algo.py")
    with refused("bad-rank") as caught:
        load_program(path)
    assert caught.value.diagnostics[0].site == (str(path), 3)


def test_a_script_that_prints_its_own_xml_gives_the_same_program(script, capsys):
    text = program_text().replace("):\n", ") as p:\n", 1) + "print(compile_program(p).xml, end='')"
    assert compile_program(load_program(script(text))).xml == capsys.readouterr().out


def test_a_checkout_works_without_being_installed():
    """As it must, where it hides an installed copy because Python was started in it."""
    code = (
        "import sys; sys.path += sys.argv[1:]; import msl; "
        "print(msl.load_program('allgather_ring', ['--topology', 'dgx1']).name)"
    )
    packages = Path(numpy.__file__).parents[1]
    command = [sys.executable, "-S", "-c", code, packages]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout == "allgather_ring\n", done.stderr
