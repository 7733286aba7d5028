"""Randomized trials of msl's MSCCL++ back end against the naive interpreter of plans.

Each takes a random generator and a folder, asserts what must hold, and returns words to tally.
"""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from msl import Compiled, MslError, compile_program, verify_file
from msl.backends.mscclpp.executable import PlanExecutable
from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier import verify
from msl.backends.mscclpp.verifier.waves import order
from msl.ir.collectives import Collective
from tools.oracle.plan_interpreter import (
    Call,
    Machine,
    Outcome,
    first_fault,
    scale_down,
    small_sizes,
    wrapping_size,
)
from tools.oracle.plan_loader import Release
from tools.oracle.plan_mutations import mutate
from tools.oracle.programs import Case, random_program

_MAX_INTERPRETED_BYTES = 150_000
"""Of a plan's text. Larger plans are left to the verifier, as the interpreter is slow."""
_UNTESTED_CONDITIONS = {
    "relaxed-exit",
    "unfenced-store",
    "release",
    "first-context",
    "empty-launch",
}
_CHANGES_OF_ORDER = (
    *("drop_nop", "drop_flush", "drop_handshake", "relax", "move_synchronisation"),
    *("change_initial_value", "swap_operations", "swap_channels", "repeat_operation"),
)


def interpret(
    plan: Mapping[str, Any],
    rng: random.Random,
    nodes: list[int],
    *,
    root: int = 0,
    expected: dict[tuple[int, int], list[tuple[int, int]]] | None = None,
    seeds: int = 1,
) -> Outcome:
    """Runs a plan of msl's as a framework would: sizes, buffers and offsets change in each call."""
    operations = json.dumps(plan["gpus"])
    has_pipeline = '"pipeline"' in operations
    plan = scale_down(plan) if has_pipeline else plan
    sizes = small_sizes(plan) + ([wrapping_size(plan)] if has_pipeline else [])
    ranks, calls = len(plan["gpus"]), []
    for _ in range(3):
        offsets = [16 * rng.randrange(4) for _ in range(ranks)]
        calls.append(
            Call(
                plan,
                rng.choice(sizes),
                new_buffers=True,
                offsets=offsets if plan["reuse_resources"] else offsets[:1] * ranks,
                packet_bytes=rng.choice((8, 16)),
                root=root,
                expected=expected,
            )
        )
    # A multicast store on its own is new in 0.10.
    releases: list[Release] = ["0.10"] if '"gstore"' in operations else ["0.9", "0.10"]
    machine = Machine(release=rng.choice(releases), nodes=nodes, weak_stores=True)
    return first_fault(calls, machine, seeds=[rng.getrandbits(16) for _ in range(seeds)])


def plan_program_trial(rng: random.Random, folder: Path, max_ranks: int = 16) -> list[str]:
    """A correct program compiles to a plan, on one node or several, that the interpreter runs."""
    case = random_program(rng, max_ranks)
    compiled, nodes, options = _compile(case, rng)
    plan = json.loads(compiled.text)
    form = (
        "packets"
        if plan["protocol"] == "LL"
        else "staged"
        if plan["reuse_resources"]
        else "zero copy"
    )
    outcomes = [form, "several nodes" if any(nodes) else "one node"]
    outcomes += (warning.code for warning in compiled.warnings)
    if '"pipeline"' in compiled.text:
        outcomes.append("pipeline")
    if len(compiled.text) <= _MAX_INTERPRETED_BYTES:
        instances = plan["gpus"][0]["input_chunks"] // case.program.collective.largest_buffer
        expected = case.problem.results(instances) if plan["collective"] == "custom" else None
        outcome = interpret(plan, rng, nodes, root=case.root, expected=expected)
        assert outcome.kind == "ok", f"with {options}: {outcome}\n{case.script()}"
        outcomes.append("interpreted")
    return outcomes


def plan_mutation_trial(
    rng: random.Random, folder: Path, max_ranks: int = 4, orders: int = 6
) -> list[str]:
    """The interpreter finds no fault in a changed plan that the verifier passes.

    The converse is only tallied, because a race shows only in an order in which it does harm.
    """
    collective = rng.choice(("AllReduce", "AllGather", "ReduceScatter", "AllToAll"))
    case = random_program(rng, max_ranks, collective=collective, shape="plain")
    compiled, _, _ = _compile(case, rng)
    good, path, outcomes = json.loads(compiled.text), folder / "mutant.json", []
    for _ in range(6):
        name, mutant = mutate(good, rng)
        path.write_text(json.dumps(mutant))
        findings = verify_file(path).findings["mscclpp"]
        is_faulty = any(finding.is_fault for finding in findings)
        if not is_faulty and _UNTESTED_CONDITIONS & {finding.code for finding in findings}:
            outcomes.append("sound under a condition")
            continue
        outcome = _interpret_plainly(mutant, rng, seeds=orders)
        assert is_faulty or outcome.kind == "ok", f"{name}: {outcome}\n{json.dumps(mutant)}"
        if not is_faulty:
            outcomes.append("sound for both")
        elif outcome.kind == "ok":
            outcomes.append(f"faulty for the verifier alone: {findings[0].code}")
        else:
            outcomes.append("faulty for both")
    return outcomes


def plan_wave_trial(
    rng: random.Random, folder: Path, max_ranks: int = 5, mutants: int = 20
) -> list[str]:
    """The proof with arrays changes no finding, in a compiled plan or in changed ones.

    A change that it accepts is kept, so that later ones start from plans that msl would not write.
    """
    case = random_program(rng, max_ranks, shape=rng.choice(("plain", None)))
    compiled, _, _ = _compile(case, rng)
    executable = compiled._executable  # the text does not say what a custom plan must compute
    assert isinstance(executable, PlanExecutable)
    plan, collective = json.loads(compiled.text), executable.verifier.collective
    outcomes = [f"compiled: {doubt_of_waves(plan, collective) or 'proved'}"]
    for _ in range(mutants if len(compiled.text) <= _MAX_INTERPRETED_BYTES else 0):
        # Most other changes spoil the result, which hides what they do to the order.
        names = _CHANGES_OF_ORDER if rng.random() < 0.5 else []
        _, mutant = mutate(plan, rng, names)
        doubt = doubt_of_waves(mutant, collective)
        outcomes.append(f"changed: {doubt or 'proved'}")
        plan = plan if doubt else mutant
    return outcomes


def doubt_of_waves(plan: Mapping[str, Any], collective: Collective | None = None) -> str | None:
    """What the proof with arrays cannot show, however small the plan. The replay must agree."""
    text = json.dumps(plan)
    read = read_plan(text.encode(), "plan.json")
    proving, replaying = (verify.PlanVerifier(read, collective) for _ in range(2))
    with (
        mock.patch.object(verify, "_MIN_WAVE_INSTRUCTIONS", 0),
        mock.patch.object(order, "_MIN_RUNS_PER_WAVE", 1),
    ):
        found = proving.findings(), proving.synchronizes_all_ranks
    with mock.patch.object(verify, "_MIN_WAVE_INSTRUCTIONS", verify.MAX_INSTRUCTIONS + 1):
        assert found == (replaying.findings(), replaying.synchronizes_all_ranks), text
    doubt = None if read.faults else proving.wave_prover.doubt
    return doubt or ("the plan loads" if any(each.is_fault for each in found[0]) else None)


def _interpret_plainly(plan: Mapping[str, Any], rng: random.Random, seeds: int) -> Outcome:
    """Three equal calls at each size, on the same buffers, which meets any plan's conditions."""
    outcome = first_fault([Call(plan, small_sizes(plan)[0])], seeds=[0])
    if outcome.kind != "ok":
        return outcome
    has_pipeline = '"pipeline"' in json.dumps(plan)
    plan = scale_down(plan) if has_pipeline else plan
    for size in small_sizes(plan) + ([wrapping_size(plan)] if has_pipeline else []):
        chosen = [rng.getrandbits(16) for _ in range(seeds)]
        if (outcome := first_fault([Call(plan, size)] * 3, seeds=chosen)).kind != "ok":
            break
    return outcome


def _compile(case: Case, rng: random.Random) -> tuple[Compiled, list[int], dict[str, Any]]:
    """The plan under random options, with each rank's node and those options."""
    divisors = [size for size in range(1, case.ranks) if case.ranks % size == 0]
    per_node = rng.choice((case.ranks, rng.choice(divisors)))
    options: dict[str, Any] = {"gpus_per_node": per_node}
    if case.protocol == "Simple":
        options["zero_copy"] = rng.random() < 0.3
        # A large bound forces a pipeline, in which every chunk has operations of its own.
        if case.shape in ("plain", "crowded") and rng.random() < 0.5:
            options["max_bytes"] = rng.choice((1 << 20, 1 << 30))
    try:
        compiled = compile_program(case.program, target="mscclpp", **options)
    except MslError as error:
        raise AssertionError(f"with {options}, refused:\n{error}\n{case.script()}") from error
    return compiled, [rank // per_node for rank in range(case.ranks)], options
