"""Plans under `emulate`, `run` and `view`."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

from msl import MslError, compile_program, load_program
from msl.emulator import emulate
from msl.emulator.numerics import bits
from tools.oracle.plan_interpreter import (
    Call,
    Machine,
    evaluate,
    run,
    scale_down,
    small_sizes,
    wrapping_size,
)

FORMS = [
    ("allreduce_one_shot --ranks 4 --protocol LL", {}),
    ("allreduce_allpairs --ranks 4 --protocol LL --instances 3", {}),
    ("allreduce_allpairs --ranks 4 --protocol Simple --instances 3", {}),
    ("allreduce_allpairs --ranks 4 --protocol Simple", {"max_bytes": 1 << 30}),
    ("allreduce_ring --ranks 4 --protocol Simple", {"zero_copy": True}),
    ("allreduce_ring --ranks 4 --protocol LL", {"gpus_per_node": 2}),
    ("reduce_scatter_ring --ranks 3 --protocol Simple", {"gpus_per_node": 1}),
]


def plan_of(command, **options):
    name, *arguments = command.split()
    program = load_program(name, arguments)
    return json.loads(compile_program(program, target="mscclpp", **options).text)


def saved(plan, folder):
    path = folder / "plan.json"
    path.write_text(json.dumps(plan, indent=1))
    return path


def without(plan, name):
    """The plan with no operation of this name on rank 0."""
    for block in plan["gpus"][0]["threadblocks"]:
        block["ops"] = [operation for operation in block["ops"] if operation["name"] != name]
    return plan


@pytest.mark.parametrize(("command", "options"), FORMS)
def test_emulation_adds_in_the_order_that_the_interpreter_does(command, options, tmp_path):
    plan = plan_of(command, **options)
    sizes = small_sizes(plan)
    if "max_bytes" in options:
        plan = scale_down(plan)
        sizes = [wrapping_size(plan)]
    ranks = len(plan["gpus"])
    machine = Machine(nodes=[rank // options.get("gpus_per_node", ranks) for rank in range(ranks)])
    for size in sizes:
        inputs = np.random.default_rng(size).standard_normal((ranks, size // 4), np.float32)
        inputs[:, ::5] = -0.0  # a sum of packets starts from zero, which loses the sign
        emulation = emulate(saved(plan, tmp_path), list(inputs))
        (trees,) = run([Call(plan, size)], machine, trees=True).trees
        for output, words in zip(emulation.outputs, trees, strict=True):
            wanted = np.float32([evaluate(word, inputs, np.float32(0)) for word in words])
            assert bits(output).tolist() == bits(wanted).tolist()


@pytest.mark.parametrize(("dtype", "lowest"), [("float16", -65504), ("bfloat16", -np.inf)])
def test_a_nan_turns_into_the_lowest_value_which_is_not_held_against_the_plan(
    dtype, lowest, tmp_path
):
    path = saved(plan_of("allreduce_one_shot --ranks 2 --protocol LL"), tmp_path)
    emulation = emulate(path, [np.float32([np.nan] + [1] * 7), np.zeros(8)], dtype=dtype)
    assert emulation.outputs[0].astype(np.float32).tolist() == [lowest] + [1] * 7
    assert emulation.ok
    wrong = emulation.outputs[0].copy()
    wrong[1] = -np.inf
    assert emulation.diagnose([wrong, wrong]).kind == "error"


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ({"op": "max"}, "unsupported", "does not run the operator max"),
        ({"dtype": "int64"}, "unsupported", "does not run the type int64"),
        ({"size": 1 << 26}, "bad-size", "throws for a call of 64 MiB: it is above"),
        ({"inputs": [np.ones(5, np.float32)] * 2}, "bad-size", "a multiple of 16 bytes"),
        ({"inplace": False}, "bad-argument", "a plan for calls in place only"),
    ],
)
def test_a_call_that_the_executor_cannot_run_is_an_error(call, code, words, tmp_path):
    path = saved(plan_of("allreduce_one_shot --ranks 2 --protocol LL"), tmp_path)
    with pytest.raises(MslError, match=words) as raised:
        emulate(path, **call)
    assert raised.value.code == code


@pytest.mark.parametrize(("missing", "code"), [("signal", "deadlock"), ("nop", "race")])
def test_a_faulty_plan_is_drawn_but_not_run(missing, code, mslc, workdir):
    plan = plan_of("allreduce_allpairs --ranks 2 --protocol Simple", max_bytes=1 << 20)
    path = saved(without(plan, missing), workdir)
    for command in "emulate", "run":
        outcome = mslc(command, path)
        assert outcome.status == 1
        assert code in outcome.codes("error")
    assert code in mslc("view", path, "-o", "page.html").err
    assert "rres" in (workdir / "page.html").read_text()


def test_a_plans_name_stays_text_on_its_page(mslc, workdir):
    plan = plan_of("allgather_allpairs --ranks 2 --protocol LL") | {"name": "<img src=x>"}
    assert mslc("view", saved(plan, workdir), "-o", "page.html").status == 0
    page = (workdir / "page.html").read_text()
    assert "&lt;img src=x" in page
    assert "<img" not in page


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_processes_get_the_emulators_bits_from_a_plan_with_remote_operands(mslc, workdir):
    plan = plan_of("allreduce_allpairs --ranks 3 --protocol Simple --instances 2", zero_copy=True)
    status, out, err = mslc("run", saved(plan, workdir), "--sizes", "144,3K", "--type", "bfloat16")
    assert status == 0, err
    rows = [row.split() for row in out.splitlines()[3:-2]]
    assert [(row[0], *row[-2:]) for row in rows] == [("144", "0", "same"), ("3072", "0", "same")]


@pytest.mark.parametrize("name", ["allreduce_recursive_doubling", "allreduce_one_shot"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_agree_even_where_the_first_addition_clamps(name, ranks, tmp_path):
    path = saved(plan_of(f"{name} --ranks {ranks} --protocol LL"), tmp_path)
    inputs = np.full((ranks, 8), -1000, np.float16)
    np.fill_diagonal(inputs, np.inf)
    assert emulate(path, list(inputs)).ranks_agree


def test_emulation_says_that_the_result_of_an_unknown_collective_is_not_checked(mslc, workdir):
    plan = plan_of("allgather_allpairs --ranks 2 --protocol LL --no-inplace", max_bytes=1 << 20)
    assert mslc("emulate", saved(plan, workdir)).codes("warning") == []
    unknown = saved(plan | {"collective": "mine"}, workdir)
    assert mslc("emulate", unknown).codes("warning") == ["unknown-result"]
